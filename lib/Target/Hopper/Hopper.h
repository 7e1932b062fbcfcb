//===- Hopper.h - Schedules for TMA and wgmma -----------------------------===//
//
// These are the tuned forms. A launch that suits none runs as on Ampere.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_HOPPER_H
#define MESHATTN_LIB_TARGET_HOPPER_HOPPER_H

#include "Target/Attention.h"
#include "Target/Gpu/Nvptx.h"

namespace meshattn::kernels::gpu::hopper {

const Backend &backend();

std::vector<Tuning> matmulTunings(MatmulWorkAttr work);
MaybeSchedule scheduleMatmul(MatmulWorkAttr work, const Tuning &tuning);

/// The maps of Q, K and V, for tiles of so many tokens.
std::vector<TensorMap> mapOperands(IntegerLookup integer,
                                   const AttentionWork &work, int64_t queries,
                                   int64_t keys);
std::vector<Tuning> forwardTunings(const AttentionWork &work);
std::vector<Tuning> backwardTunings(const AttentionWork &work);
MaybeSchedule tuneForward(const AttentionWork &work, const Tuning &tuning);
MaybeSchedule tuneBackward(const AttentionWork &work, const Tuning &tuning);

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_HOPPER_H
