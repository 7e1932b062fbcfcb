//===- Forward.h - The forward kernel for Hopper --------------------------===//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_FORWARD_H
#define MESHATTN_LIB_TARGET_HOPPER_FORWARD_H

#include "Target/Hopper/ForwardTiling.h"

namespace meshattn::kernels::gpu::hopper {

class ForwardBuffers;

/// Returns the kernel, or null after a diagnostic about the tuning.
std::unique_ptr<Kernel> getForward(const ForwardConfig &config,
                                   const Tuning &tuning,
                                   ErrorEmitter emitError);

// Its two roles.
void produceForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Producer &producer);
void consumeForward(const Entry &entry, const ForwardBuffers &buffers,
                    const Consumer &consumer);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_FORWARD_H
