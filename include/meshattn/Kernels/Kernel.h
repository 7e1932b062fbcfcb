//===- Kernel.h - What the rest of the compiler knows about a kernel ------===//
//
// A kernel is named by a descriptor: a dictionary of the few things that
// specialise its code. Sizes, strides and offsets are run-time parameters, so
// one kernel serves every shape. Kernels know nothing of meshes.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_KERNELS_KERNEL_H
#define MESHATTN_KERNELS_KERNEL_H

#include "meshattn/Kernels/Target.h"
#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <memory>
#include <string>
#include <vector>

namespace meshattn::kernels {

struct Parameter {
  /// Buffers are passed as addresses, integers as i64 and reals as f64.
  enum class Kind : uint8_t { Input, Output, Integer, Real };
  std::string name;
  Kind kind;
};

/// What one block (on the CPU, one task) needs.
struct Resources {
  unsigned threads = 1;
  /// Dynamic shared memory on a GPU, private memory on the CPU.
  unsigned scratchBytes = 0;
};

/// The integer parameter that counts a kernel's phases, if it has any.
constexpr llvm::StringLiteral kPhase = "phase";

/// Looks up an integer parameter of a launch by name.
using IntegerLookup = llvm::function_ref<int64_t(llvm::StringRef)>;

class Kernel {
public:
  virtual ~Kernel() = default;

  /// Returns the kernel that `descriptor` names, or null after a diagnostic.
  static std::unique_ptr<Kernel>
  get(mlir::DictionaryAttr descriptor,
      llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

  /// The entry point: an identifier that differs between descriptors.
  virtual std::string name() const = 0;

  /// In calling order, buffers first. They are the same on every target.
  virtual std::vector<Parameter> parameters() const = 0;

  virtual Resources resources(const Target &target) const = 0;

  /// How many blocks a launch takes. It reads only sizes, never offsets.
  virtual int64_t blockCount(const Target &target,
                             IntegerLookup integer) const = 0;

  /// How many launches in a row do the work, with `kPhase` at 0, 1 and so on.
  /// It too reads only sizes.
  virtual int64_t phaseCount(const Target &, IntegerLookup) const { return 1; }

  /// Generates the code, in the vector dialect or the gpu and nvgpu dialects.
  virtual mlir::OwningOpRef<mlir::ModuleOp>
  generate(mlir::MLIRContext *context, const Target &target) const = 0;
};

/// Adds the dialects, extensions and translations that kernels need.
void registerKernelDialects(mlir::DialectRegistry &registry);

/// Loads them. A pass may not, so its owner calls this first.
void loadKernelDialects(mlir::MLIRContext *context);

/// Lowers generated code in place and returns its image: an ELF shared object
/// or PTX text. Reports failure as a diagnostic. It may be called from several
/// threads at once.
mlir::FailureOr<std::string> compileImage(mlir::ModuleOp code,
                                          const Target &target);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_KERNEL_H
