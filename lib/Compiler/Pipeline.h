//===- Pipeline.h - The compiler's passes, in order -----------------------===//
//
// `compile` runs the phases one at a time, and reads the program between them.
// `--meshattn-pipeline` runs them all.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_COMPILER_PIPELINE_H
#define MESHATTN_LIB_COMPILER_PIPELINE_H

#include "meshattn/Compiler/Compile.h"
#include "mlir/Pass/PassManager.h"

namespace meshattn {

/// In the order in which they run.
enum class Phase : uint8_t {
  /// To a global program whose shardings and strategies are known.
  Plan,
  /// To a per-device program.
  Partition,
  /// To launches and collectives on tensors.
  Convert,
  /// To commands on planned buffers.
  Bufferize,
  /// To the target's tuned kernels, where they suit.
  Tune,
  /// To tile programs.
  Generate,
  /// To kernels in the vector, or the gpu, nvgpu and nvvm, dialects.
  Schedule,
  /// To kernels in the LLVM and NVVM dialects.
  Lower,
};

llvm::StringRef nameOf(Phase phase);

/// The planner's passes add to `plan`, if there is one.
void buildPhase(mlir::OpPassManager &passes, Phase phase,
                const CompileOptions &options, Plan *plan);

/// Names all the phases in a row `meshattn-pipeline`.
void registerWholePipeline();

/// Gives `passes` the printing that `options` asks for, and times them under
/// `timing`, which must outlive their runs.
mlir::LogicalResult instrument(mlir::PassManager &passes,
                               const CompileOptions &options,
                               mlir::TimingScope &timing);

} // namespace meshattn

#endif // MESHATTN_LIB_COMPILER_PIPELINE_H
