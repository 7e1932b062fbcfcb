//===- Plugin.cpp - Our dialects and passes, for stock mlir-opt -----------===//
//
// The tool must link the same shared libMLIR as we do, so that both sides see
// one pass registry and one identity for each type.
//
//===----------------------------------------------------------------------===//

#include "meshattn/Compiler/Registration.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "meshattn", MESHATTN_VERSION,
          [](mlir::DialectRegistry *registry) {
            meshattn::registerDialects(*registry);
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "meshattn", MESHATTN_VERSION,
          meshattn::registerPasses};
}
