// Inside the emulator a broken rule is an exception. The exported entry points
// catch it and turn it into the status that CUDA or NCCL would return.

#ifndef MESHATTN_RUNTIME_EMULATOR_FAILURE_H
#define MESHATTN_RUNTIME_EMULATOR_FAILURE_H

#include "cuda/DriverApi.h"

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace meshattn::emulator {

using enum cuda::CUresult;

struct Failure : std::runtime_error {
  Failure(cuda::CUresult status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  cuda::CUresult status;
};

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string hex(uint64_t value) { return concat("0x", std::hex, value); }

/// Out of line and by value, so that a check costs a hot loop only its branch.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void
fail(cuda::CUresult status,
     Parts... parts) { // NOLINT(performance-*)
  throw Failure(status, concat(parts...));
}

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_FAILURE_H
