#include "meshattn/Artifact/Emit.h"
#include "meshattn/Compiler/Passes.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Spmd/IR/Scan.h"
#include "meshattn/Loops/Nest.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_SELECTENTRYPASS
#define GEN_PASS_DEF_VERIFYCOMPILABLEPASS
#include "meshattn/Compiler/Passes.h.inc"

static constexpr int64_t kMaxRank = 8;

static LogicalResult verifyTensor(Type type, Location location) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor ||
      (tensor.getEncoding() && !isa<spmd::SizesAttr>(tensor.getEncoding())))
    return emitError(location) << type << " is not a plain ranked tensor";
  if (!isArtifactElementType(tensor.getElementType()))
    return emitError(location)
           << type << " has an element type other than f64, f32, f16, bf16, "
           << "f8E4M3FN, i1, i8, i32 and i64";
  int64_t elements = 1;
  for (Size stated : shapeOf(tensor)) {
    int64_t size = stated.typical();
    if (size < 0 && !stated.isConstant())
      return emitError(location)
             << type << " has a negative size at the typical sizes";
    if (size > kMaxElements / elements)
      return emitError(location)
             << type << " has more than 2^42 elements"
             << (tensor.hasStaticShape() ? "" : " at the typical sizes")
             << ", which is the limit";
    elements *= std::max<int64_t>(size, 1);
  }
  return success();
}

/// f64 is for captures and their gradients, which are only moved and mapped.
static bool addsUpDoubles(Operation *op) {
  auto nest = dyn_cast<linalg::LinalgOp>(op);
  if (nest ? nest.getNumReductionLoops() == 0
           : !isa<spmd::AllReduceOp, spmd::ReduceScatterOp>(op))
    return false;
  return llvm::any_of(op->getResultTypes(), [](Type type) {
    return getElementTypeOrSelf(type).isF64();
  });
}

/// Only what the runtime and the caller see has a limit on its dimensions.
static LogicalResult verifyPort(Type type, Location location) {
  if (failed(verifyTensor(type, location)))
    return failure();
  if (cast<ShapedType>(type).getRank() > kMaxRank)
    return emitError(location) << type << " has more than " << kMaxRank
                               << " dimensions, which is the limit";
  return success();
}

/// MLIR checks an attribute only if its prefix is a dialect's name, so a slip
/// in the prefix would leave the tensor unsharded without a word.
static LogicalResult verifyAttributes(func::FuncOp function, ArrayAttr ports) {
  if (!ports)
    return success();
  for (auto port : ports.getAsRange<DictionaryAttr>()) {
    for (NamedAttribute attribute : port) {
      if (!attribute.getNameDialect() ||
          (isa<spmd::ShardingAttr>(attribute.getValue()) &&
           attribute.getName() != spmd::SpmdDialect::kSharding))
        return function.emitError()
               << "unknown attribute '" << attribute.getName().getValue()
               << "'; a sharding is written 'spmd.sharding'";
      if (isa<exec::ExecDialect>(attribute.getNameDialect()) &&
          (attribute.getName() != kStrides || function.getName() != "main"))
        return function.emitError()
               << "cannot have '" << attribute.getName().getValue()
               << "'; strides are written '" << kStrides << "', on @main";
      if (attribute.getName() == spmd::SpmdDialect::kGlobalType &&
          failed(verifyPort(cast<TypeAttr>(attribute.getValue()).getValue(),
                            function.getLoc())))
        return failure();
    }
  }
  return success();
}

/// Returns `@main`, once its signature is one that an artifact can hold.
static FailureOr<func::FuncOp> findEntry(ModuleOp module) {
  for (auto function : module.getOps<func::FuncOp>())
    if (failed(verifyAttributes(function, function.getArgAttrsAttr())) ||
        failed(verifyAttributes(function, function.getResAttrsAttr())))
      return failure();
  auto entry = module.lookupSymbol<func::FuncOp>("main");
  if (!entry || entry.isExternal())
    return emitError(module.getLoc())
           << "the program defines no function @main";
  for (BlockArgument argument : entry.getArguments())
    if (failed(verifyPort(argument.getType(), argument.getLoc())))
      return failure();
  for (Type type : entry.getResultTypes())
    if (failed(verifyPort(type, entry.getLoc())))
      return failure();
  return entry;
}

static bool isDenseConstant(Operation *op) {
  auto constant = dyn_cast<arith::ConstantOp>(op);
  return constant && isa<DenseIntOrFPElementsAttr>(constant.getValue());
}

static LogicalResult verifyCompilable(Block &block, bool isPerDevice) {
  for (BlockArgument argument : block.getArguments()) {
    if (!isa<TensorType>(argument.getType()))
      continue;
    if (failed(verifyTensor(argument.getType(), argument.getLoc())))
      return failure();
    if (!hasSizes(argument.getType()))
      return emitError(argument.getLoc())
             << argument.getType() << " has a '?' with no size";
  }
  for (Operation &op : block.without_terminator()) {
    if (isa<scf::ForOp, arith::FloorDivSIOp>(op)) {
      bool isLoop = isa<scf::ForOp>(op);
      if (getConstantIntValue(op.getOperand(isLoop ? 2 : 1)).value_or(0) < 1)
        return op.emitOpError() << "needs a " << (isLoop ? "step" : "divisor")
                                << " that is a positive constant";
    }
    // Index arithmetic is checked as it is emitted.
    if (isa<arith::ArithDialect>(op.getDialect()) ||
        isa<spmd::IndexOp, spmd::SizeOp>(op))
      if (op.getResult(0).getType().isIntOrIndex())
        continue;
    if (isPerDevice && isa<scf::ForOp, scf::IfOp>(op)) {
      for (Region &region : op.getRegions())
        if (!region.empty() &&
            failed(verifyCompilable(region.front(), isPerDevice)))
          return failure();
      continue;
    }
    if (auto scan = dyn_cast<spmd::ScanOp>(op);
        scan && failed(verifyCompilable(*scan.getBody(), isPerDevice)))
      return failure();
    if (isa<linalg::LinalgOp>(op) && !loops::Nest::of(&op))
      return op.emitOpError()
             << "has no kernel: that takes " << loops::Nest::kForm;
    if (addsUpDoubles(&op))
      return op.emitOpError()
             << "reduces in f64, which has no kernel; convert to f32 first";
    if (!isa<spmd::SpmdDialect, attn::AttnDialect>(op.getDialect()) &&
        !isa<linalg::LinalgOp, tensor::EmptyOp, tensor::ExpandShapeOp,
             tensor::CollapseShapeOp>(op) &&
        !loops::isPlainSlice(&op) && !loops::isPlainInsertion(&op) &&
        !isDenseConstant(&op) && !(isPerDevice && isa<exec::LaunchOp>(op)))
      return op.emitOpError()
             << "has no kernel; a program is made of attn, "
                "spmd, linalg and static tensor ops, and calls";
    for (Type type : op.getResultTypes()) {
      if (failed(verifyTensor(type, op.getLoc())))
        return failure();
      if (!hasSizes(type))
        return op.emitOpError()
               << "gives " << type << ", whose '?' has no size";
    }
  }
  return success();
}

namespace {

struct SelectEntryPass : impl::SelectEntryPassBase<SelectEntryPass> {
  void runOnOperation() override {
    FailureOr<func::FuncOp> entry = findEntry(getOperation());
    if (failed(entry))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      function.setVisibility(function == *entry
                                 ? SymbolTable::Visibility::Public
                                 : SymbolTable::Visibility::Private);
    markAllAnalysesPreserved();
  }
};

struct VerifyCompilablePass
    : impl::VerifyCompilablePassBase<VerifyCompilablePass> {
  void runOnOperation() override {
    auto entry = getOperation().lookupSymbol<func::FuncOp>("main");
    if (entry && !entry.isExternal() &&
        failed(verifyCompilable(entry.front(),
                                entry->hasAttr(spmd::SpmdDialect::kPerDevice))))
      return signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace meshattn
