//===- Driver.h - mlir-opt's driver, with a limit on nesting --------------===//

#ifndef MESHATTN_TOOLS_OPT_DRIVER_H
#define MESHATTN_TOOLS_OPT_DRIVER_H

#include "meshattn/Compiler/Parse.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/ToolOutputFile.h"

namespace meshattn {

inline mlir::LogicalResult runOptimizer(int argc, char **argv,
                                        mlir::DialectRegistry &registry) {
  auto [inputName, outputName] = mlir::registerAndParseCLIOptions(
      argc, argv, "meshattn optimizer driver\n", registry);
  auto config = mlir::MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return mlir::MlirOptMain(argc, argv, inputName, outputName, registry);

  llvm::InitLLVM process(argc, argv);
  std::string error;
  auto input = mlir::openInputFile(inputName, &error);
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  llvm::SourceMgr noSources;
  mlir::SourceMgrDiagnosticHandler printer(noSources, &context);
  if (input && failed(verifyNesting(*input, &context)))
    return mlir::failure();
  auto output = input ? mlir::openOutputFile(outputName, &error) : nullptr;
  if (!output) {
    llvm::errs() << error << "\n";
    return mlir::failure();
  }
  if (failed(
          mlir::MlirOptMain(output->os(), std::move(input), registry, config)))
    return mlir::failure();
  output->keep();
  return mlir::success();
}

} // namespace meshattn

#endif // MESHATTN_TOOLS_OPT_DRIVER_H
