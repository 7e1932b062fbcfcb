//===- Main.cpp - mlir-opt with meshattn's dialects and passes ------------===//

#include "Driver.h"
#include "meshattn/Compiler/Registration.h"
#include "mlir/InitAllDialects.h"
#include "mlir/InitAllExtensions.h"
#include "mlir/InitAllPasses.h"

extern "C" int meshattnOptMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::registerAllDialects(registry);
  mlir::registerAllExtensions(registry);
  mlir::registerAllPasses();
  meshattn::registerDialects(registry);
  meshattn::registerPasses();
  return mlir::asMainReturnCode(meshattn::runOptimizer(argc, argv, registry));
}
