//===- Main.cpp - MLIR's language server with meshattn's dialects ---------===//

#include "meshattn/Compiler/Registration.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Tools/mlir-lsp-server/MlirLspServerMain.h"

extern "C" int meshattnLspServerMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  meshattn::registerDialects(registry);
  registry.insert<mlir::bufferization::BufferizationDialect,
                  mlir::memref::MemRefDialect>();
  return mlir::failed(mlir::MlirLspServerMain(argc, argv, registry));
}
