// PTX's state spaces, and how a generic address picks one. Global addresses are
// generic as they are; each other space has a 4 GiB window below them all.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_STATESPACE_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_STATESPACE_H

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {

/// A space's value is the number of its window. Constants are global memory.
enum class Space : uint8_t { Global, Shared, Local, Parameter, Generic };

inline uint64_t windowOf(Space space) {
  return static_cast<uint64_t>(space) << 32;
}

inline Space spaceOf(uint64_t genericAddress) {
  return genericAddress < windowOf(Space::Generic)
             ? static_cast<Space>(genericAddress >> 32)
             : Space::Global;
}

inline Space decodeSpace(Decoder &d) {
  if (!d.choose({"global", "const"}).empty())
    return Space::Global;
  // Only mbarriers are reached in other blocks. Any other access to an address
  // from `mapa` is out of bounds.
  if (!d.choose({"shared", "shared::cta", "shared::cluster"}).empty())
    return Space::Shared;
  if (!d.choose({"param", "param::entry"}).empty())
    return Space::Parameter;
  return d.accept("local") ? Space::Local : Space::Generic;
}

struct Location {
  Space space; // Never generic.
  uint64_t address;

  Location(Space written, uint64_t at)
      : space(written == Space::Generic ? spaceOf(at) : written),
        address(written == Space::Generic ? at - windowOf(space) : at) {}

  uint64_t sharedAddress() const {
    if (space != Space::Shared)
      fail(CUDA_ERROR_ILLEGAL_ADDRESS, "the address is not in shared memory");
    return address;
  }
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_STATESPACE_H
