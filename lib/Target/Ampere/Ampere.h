//===- Ampere.h - Schedules for cp.async and mma.sync ---------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_AMPERE_H
#define MESHATTN_LIB_TARGET_AMPERE_AMPERE_H

#include "Target/Gpu/Nvptx.h"

namespace meshattn::kernels::gpu::ampere {

const Backend &backend();
std::unique_ptr<Schedule> scheduleGrid(GridAttr work);

MaybeSchedule scheduleMatmul(MatmulWorkAttr work);

} // namespace meshattn::kernels::gpu::ampere

#endif // MESHATTN_LIB_TARGET_AMPERE_AMPERE_H
