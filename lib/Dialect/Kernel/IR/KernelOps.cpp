#include "meshattn/Dialect/Kernel/IR/KernelOps.h"

#include "meshattn/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "meshattn/Dialect/Kernel/IR/KernelDialect.cpp.inc"
#include "meshattn/Dialect/Kernel/IR/KernelEnums.cpp.inc"
#include "meshattn/Dialect/Kernel/IR/KernelInterfaces.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "meshattn/Dialect/Kernel/IR/KernelAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Kernel/IR/KernelOps.cpp.inc"

void meshattn::kernels::KernelDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "meshattn/Dialect/Kernel/IR/KernelAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "meshattn/Dialect/Kernel/IR/KernelOps.cpp.inc"
      >();
}
