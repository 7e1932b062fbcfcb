//===- Compiler.h - Compiling from text, without an MLIR context ----------===//
//
// For a caller that has no MLIR of its own. One that has uses Registration.h
// and Compile.h in its own context instead.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_COMPILER_COMPILER_H
#define MESHATTN_COMPILER_COMPILER_H

#include "meshattn/Compiler/Compile.h"
#include "meshattn/Compiler/KernelCache.h"

namespace meshattn {

struct Message {
  enum class Severity : uint8_t { Error, Warning, Remark };
  Severity severity;
  /// "file:line:column", or empty.
  std::string location;
  std::string text;
};

/// Any number of threads may use one compiler at once.
class Compiler {
public:
  explicit Compiler(CacheOptions cache = CacheOptions::fromEnvironment())
      : kernelCache(std::move(cache)) {}

  /// Compiles `@main` of a module in text or bytecode, whose file name for
  /// messages is `name`. A failure reports exactly one error. `report` may be
  /// null. The options' cache defaults to this compiler's.
  std::optional<Compiled>
  compile(llvm::StringRef source, llvm::StringRef name, CompileOptions options,
          llvm::function_ref<void(const Message &)> report);

  KernelCache &cache() { return kernelCache; }

private:
  /// A context never frees the types that it has seen, and every new length
  /// brings some. So one serves a number of compilations, then is dropped.
  struct Context {
    std::unique_ptr<mlir::MLIRContext> mlir;
    unsigned uses = 0;
  };
  Context borrow();
  void giveBack(Context context);

  KernelCache kernelCache;
  std::mutex mutex;
  std::vector<Context> idle;
};

} // namespace meshattn

#endif // MESHATTN_COMPILER_COMPILER_H
