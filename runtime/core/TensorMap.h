//===- TensorMap.h - What an artifact's tensor map may be -----------------===//
//
// The rules are the CUDA driver's, checked on loading so that a map is never
// refused in the middle of a run.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_TENSORMAP_H
#define MESHATTN_RUNTIME_CORE_TENSORMAP_H

#include "artifact_generated.h"

namespace meshattn::runtime {

inline constexpr size_t kMaxTensorMaps = 16;
inline constexpr size_t kMaxMapDimensions = 5;
/// Of a map's address, and of its strides.
inline constexpr int64_t kMapAlignment = 16;

/// Fails unless the driver can encode it. Its type has been checked.
void checkTensorMap(const format::TensorMap &map);

/// Whether every element of a checked map lies within so many bytes.
bool liesWithin(const format::TensorMap &map, uint64_t bytes);

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_TENSORMAP_H
