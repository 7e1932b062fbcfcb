// The operations of atomics and reductions.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_COMBINE_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_COMBINE_H

#include "emulator/ptx/Numbers.h"

#include <cstddef>
#include <mutex>

namespace meshattn::emulator {

/// Works on values that `extend` has widened.
using Combine = uint64_t (*)(uint64_t, uint64_t, Type);

/// The operation that a modifier such as `max` names on `type`, or null.
Combine findCombine(std::string_view name, Type type);

/// Held while updating memory atomically, as blocks run on several threads.
std::mutex &atomicsMutex();

/// Combines `size` bytes of `values` into `target`, element by element.
void combineInto(std::byte *target, const std::byte *values, size_t size,
                 Combine combine, Type type);
/// The same, but as global memory does it: without subnormal f32 numbers.
void combineIntoGlobal(std::byte *target, const std::byte *values, size_t size,
                       Combine combine, Type type);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_COMBINE_H
