// Four warps that must run the same wgmma and setmaxnreg instructions. They do
// so at their own pace: the first to reach a step logs it, and the others are
// compared with the log.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_WARPGROUP_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_WARPGROUP_H

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>

namespace meshattn::emulator {

inline constexpr unsigned kWarpsPerGroup = 4;

class Warpgroup {
public:
  struct Step {
    unsigned line;
    /// What must be equal: the instruction, and the operands that are shared.
    std::array<uint64_t, 4> values;
  };

  void take(unsigned warp, const Step &step);
  uint64_t stepsOf(unsigned warp) const { return taken[warp % kWarpsPerGroup]; }
  uint64_t stepsOfAll() const { return dropped; }
  void checkAllTaken() const;

private:
  std::deque<Step> log; // The steps that only some warps have taken.
  uint64_t dropped = 0;
  std::array<uint64_t, kWarpsPerGroup> taken{};
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_WARPGROUP_H
