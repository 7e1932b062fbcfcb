//===- Nvptx.h - Kernels as PTX -------------------------------------------===//
//
// A kernel's `gpu.module` states its chip as `#nvvm.target`. PTX is made in
// process by LLVM's NVPTX back end. Nothing calls libdevice, so no CUDA toolkit
// is needed, and the driver assembles the text for whichever GPU it finds.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_NVPTX_H
#define MESHATTN_LIB_TARGET_GPU_NVPTX_H

#include "Target/Target.h"

namespace meshattn::kernels::gpu {

/// As LLVM names them.
struct Chip {
  llvm::StringLiteral name, features;
};

/// What NVIDIA's chips share: all but their names and schedules.
class NvptxBackend : public Backend {
public:
  /// The oldest that has all that `kernel` uses.
  virtual Chip chipOf(const ScheduledKernel &kernel) const = 0;
  void buildEntry(mlir::ModuleOp code, const ScheduledKernel &kernel,
                  const Target &target, Emitter &emit,
                  llvm::function_ref<void(const Entry &)> body) const final;
  void buildLowering(mlir::OpPassManager &passes) const final;
  mlir::FailureOr<std::string> emitImage(mlir::ModuleOp code) const final;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_NVPTX_H
