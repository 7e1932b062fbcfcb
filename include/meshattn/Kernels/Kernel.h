//===- Kernel.h - What the rest of the compiler knows about a kernel ------===//
//
// An op of the kernel dialect declares a kernel, which knows nothing of meshes.
//
// Every target has a plain kernel. A tuned one is another way to do the same
// work, on one target alone. The compiler puts it in the plain one's place
// wherever a launch's sizes and strides suit its tensor maps.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_KERNELS_KERNEL_H
#define MESHATTN_KERNELS_KERNEL_H

#include "meshattn/Kernels/Target.h"
#include "meshattn/Kernels/TensorMap.h"
#include "meshattn/Kernels/Tuning.h"
#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace meshattn::kernels {

struct Parameter {
  /// Buffers are passed as addresses, integers as i64 and reals as f64. A
  /// tensor map is 128 bytes, passed by value.
  enum class Kind : uint8_t { Input, Output, Integer, Real, TensorMap };
  std::string name;
  Kind kind;
};

using Names = llvm::ArrayRef<llvm::StringRef>;

/// Parameters in calling order. The integers may come in several lists.
std::vector<Parameter> signature(Names inputs, Names outputs, Names integers,
                                 Names moreIntegers = {});

/// What one block (on the CPU, one task) needs.
struct Resources {
  unsigned threads = 1;
  /// Dynamic shared memory on a GPU, private memory on the CPU.
  unsigned scratchBytes = 0;
  /// Not 0 for a persistent kernel, which does all of its work on any number of
  /// blocks from 1 to its `blockCount`. The runtime launches at most this many
  /// for each multiprocessor that it does not leave to a collective.
  unsigned blocksPerMultiprocessor = 0;
};

/// The integer parameter that counts a kernel's phases, if it has any.
constexpr llvm::StringLiteral kPhase = "phase";

/// The output that holds a tuned kernel's counters, if it has any: i32s that
/// are zero at the start of each launch, and so of each phase.
constexpr llvm::StringLiteral kCounters = "counters";

/// Looks up an integer parameter of a launch by name.
using IntegerLookup = llvm::function_ref<int64_t(llvm::StringRef)>;

using ErrorEmitter = llvm::function_ref<mlir::InFlightDiagnostic()>;

class Kernel {
public:
  virtual ~Kernel() = default;

  /// The entry point: an identifier that differs between declarations.
  virtual std::string name() const = 0;

  /// In calling order: buffers, scalars, tensor maps. They are the same on
  /// every target. A tuned kernel has its plain kernel's, and may add tensor
  /// maps and `kCounters`.
  virtual std::vector<Parameter> parameters() const = 0;

  virtual Resources resources(const Target &target) const = 0;

  /// How many blocks a launch takes. It reads only sizes, never offsets.
  virtual int64_t blockCount(const Target &target,
                             IntegerLookup integer) const = 0;

  /// How many launches in a row do the work, with `kPhase` at 0, 1 and so on.
  /// It too reads only sizes.
  virtual int64_t phaseCount(const Target &, IntegerLookup) const { return 1; }

  /// How many `kCounters` a launch needs. It too reads only sizes.
  virtual int64_t counterCount(IntegerLookup) const { return 1; }

  /// Describes each tensor map among the parameters, in their order, from sizes
  /// and strides. It need not check that the hardware can take them.
  virtual std::vector<TensorMap> tensorMaps(IntegerLookup) const { return {}; }

  /// The tunings that are worth timing on `target`, the default first, all with
  /// the same names. With none, this kernel has no tuned form there.
  virtual std::vector<Tuning> tunings(const Target &) const { return {}; }

  /// Returns the tuned form, or null after a diagnostic that says which value
  /// it cannot take. The tuning has exactly the default's names, but its values
  /// come from a user.
  virtual std::unique_ptr<Kernel> tuned(const Target &, const Tuning &,
                                        ErrorEmitter) const {
    return nullptr;
  }

  /// The default tuning with some `changes`, or nothing after a diagnostic.
  std::optional<Tuning> completeTuning(const Target &target,
                                       const Tuning &changes,
                                       ErrorEmitter emitError) const;

  /// Generates the code, in the vector dialect or the gpu and nvgpu dialects.
  virtual mlir::OwningOpRef<mlir::ModuleOp>
  generate(mlir::MLIRContext *context, const Target &target) const = 0;
};

/// Adds the dialects, extensions and translations that kernels need.
void registerKernelDialects(mlir::DialectRegistry &registry);

/// Loads them. A pass may not, so its owner calls this first.
void loadKernelDialects(mlir::MLIRContext *context);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_KERNEL_H
