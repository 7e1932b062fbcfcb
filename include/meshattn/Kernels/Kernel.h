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

  /// `address` for a buffer or a tensor map.
  mlir::Type type(mlir::Type address) const;

  std::string name;
  Kind kind;
};

using Names = llvm::ArrayRef<llvm::StringRef>;

/// Parameters in calling order. The integers may come in several lists, and an
/// empty name is left out.
std::vector<Parameter> signature(Names inputs, Names outputs, Names integers,
                                 Names moreIntegers = {});

/// What one block (on the CPU, one task) needs.
struct Resources {
  int64_t threads = 1;
  /// Dynamic shared memory on a GPU, private memory on the CPU.
  int64_t scratchBytes = 0;
  /// Not 0 for a persistent kernel, which does all of its work on any number of
  /// blocks from 1 to its `blockCount`. The runtime launches at most this many
  /// for each multiprocessor that it does not leave to a collective.
  int64_t blocksPerMultiprocessor = 0;
};

/// The integer parameter that counts a kernel's phases, if it has any.
constexpr llvm::StringLiteral kPhase = "phase";

/// The output that holds a tuned kernel's counters, if it has any: i32s that
/// are zero at the start of each launch, and so of each phase.
constexpr llvm::StringLiteral kCounters = "counters";

/// Looks up an integer parameter of a launch by name.
using IntegerLookup = llvm::function_ref<int64_t(llvm::StringRef)>;

using ErrorEmitter = llvm::function_ref<mlir::InFlightDiagnostic()>;

class Arguments;
class Expr;

/// What a declaration stands for. It must not outlive that.
class Kernel {
public:
  virtual ~Kernel() = default;

  /// An identifier that differs between declarations.
  virtual std::string name() const = 0;
  /// In calling order: buffers, and then scalars.
  virtual std::vector<Parameter> parameters() const = 0;

  /// What a target chooses its schedule by.
  virtual mlir::Attribute work(mlir::MLIRContext *context) const = 0;
  /// Those of the program's `tile.grid`, as i64. They depend only on sizes.
  virtual llvm::SmallVector<Expr, 4> extents(const Arguments &sizes) const = 0;
  /// Emits what the program does at one `point` of the grid.
  virtual void build(const Arguments &arguments,
                     llvm::ArrayRef<Expr> point) const = 0;

  /// A module that holds the tile program.
  mlir::OwningOpRef<mlir::ModuleOp> program(mlir::MLIRContext *context) const;
};

/// Adds the dialects, extensions and translations that kernels need.
void registerKernelDialects(mlir::DialectRegistry &registry);

/// Loads them. A pass may not, so its owner calls this first.
void loadKernelDialects(mlir::MLIRContext *context);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_KERNEL_H
