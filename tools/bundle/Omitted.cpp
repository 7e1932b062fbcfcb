//===- Omitted.cpp - Stand-ins for what LLVM calls and the wheel omits ----===//

#include "llvm/Plugins/PassPlugin.h"
#include "llvm/Support/ErrorHandling.h"

#include <cstdlib>
#include <random>

/// LLD starts every back end, which it uses only to link bitcode. The build
/// sends the calls for those that we omit here.
extern "C" void meshattnSkipBackend() {}

/// Linking bitcode also asks for Polly, where LLVM was built with it.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  llvm::reportFatalInternalError("meshattn's linker takes no bitcode");
}

/// LLVM names temporary files with this, the one function of glibc 2.36 that
/// the wheel would need. Many GPU hosts have Ubuntu 22.04, and so 2.35.
extern "C" uint32_t arc4random() noexcept { return std::random_device()(); }
