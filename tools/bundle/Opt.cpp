//===- Opt.cpp - The wheel's meshattn-opt ---------------------------------===//
//
// All of upstream's dialects and passes would double the wheel, so it has those
// that our pipelines use.
//
//===----------------------------------------------------------------------===//

#include "../meshattn-opt/Driver.h"
#include "meshattn/Compiler/Registration.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Transforms/Passes.h"

extern "C" int meshattnOptMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  meshattn::registerDialects(registry);
  // These appear only between passes, so the compiler never has to parse them.
  registry.insert<mlir::bufferization::BufferizationDialect,
                  mlir::memref::MemRefDialect>();
  meshattn::registerPasses();
  mlir::registerCanonicalizer();
  return mlir::asMainReturnCode(meshattn::runOptimizer(argc, argv, registry));
}
