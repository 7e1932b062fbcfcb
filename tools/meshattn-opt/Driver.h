//===- Driver.h - mlir-opt's driver, checking input and output ------------===//

#ifndef MESHATTN_TOOLS_OPT_DRIVER_H
#define MESHATTN_TOOLS_OPT_DRIVER_H

#include "meshattn/Compiler/Parse.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "output/OutputFiles.h"
#include "llvm/Support/InitLLVM.h"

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
  if (!input) {
    llvm::errs() << error << "\n";
    return mlir::failure();
  }
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  llvm::SourceMgr noSources;
  mlir::SourceMgrDiagnosticHandler printer(noSources, &context);
  std::unique_ptr<llvm::MemoryBuffer> source = checkSource(*input, &context);
  if (!source)
    return mlir::failure();

  // Upstream would empty an existing file first, and remove it on failure.
  std::string output;
  llvm::raw_string_ostream stream(output);
  mlir::LogicalResult result =
      mlir::MlirOptMain(stream, std::move(source), registry, config);
  try {
    if (succeeded(result) || outputName == "-")
      writeFile(outputName, output);
    return result;
  } catch (const std::runtime_error &failure) {
    llvm::errs() << "meshattn-opt: error: " << failure.what() << "\n";
    return mlir::failure();
  }
}

} // namespace meshattn

#endif // MESHATTN_TOOLS_OPT_DRIVER_H
