//===- Compile.h - From a program to an artifact --------------------------===//

#ifndef MESHATTN_COMPILER_COMPILE_H
#define MESHATTN_COMPILER_COMPILE_H

#include "meshattn/Kernels/TuningTable.h"
#include "meshattn/Planner/Plan.h"
#include "mlir/IR/BuiltinOps.h"

namespace meshattn {

class KernelCache;

/// How far to go, and so what `Compiled::output` holds.
enum class Stage : uint8_t {
  /// Nothing. No kernel is generated.
  Plan,
  /// The per-device program, as text.
  Partitioned,
  /// The kernels' vector, or gpu and nvgpu, IR as text.
  Kernels,
  /// Each kernel's PTX, one module after another.
  Ptx,
  /// The bytes of an artifact.
  Artifact,
  /// A tuning table, with an entry for each tuning that is worth timing.
  Tunings,
  /// The per-device program as JSON: artifacts and collectives on values.
  Steps,
};

struct CompileOptions {
  /// By default the host's processor.
  kernels::Target target;
  Stage stage = Stage::Artifact;
  /// Prices every candidate for the plan. Stage::Plan implies it.
  bool explain = false;
  /// With none, every kernel is built.
  KernelCache *cache = nullptr;
  /// `@main` also takes the cotangent of each float result, and also returns
  /// the gradient of each float argument.
  bool grad = false;
  /// With no entry for it, a kernel has its default tuning.
  kernels::TuningTable tuning;
};

struct Compiled {
  Plan plan;
  std::string output;
};

/// Compiles `@main`. The module is left as it was. Its context needs
/// `registerDialects`, and receives the diagnostics.
mlir::FailureOr<Compiled> compile(mlir::ModuleOp module,
                                  CompileOptions options);

} // namespace meshattn

#endif // MESHATTN_COMPILER_COMPILE_H
