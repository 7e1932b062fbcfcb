// What a warp knows to have happened: a vector clock, which barriers join.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_CLOCK_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_CLOCK_H

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace meshattn::emulator {

inline constexpr unsigned kMaxWarps = 32;

/// The end of some asynchronous work. An agent is anything whose work ends in
/// order: a warp's wgmma groups, a thread's bulk groups, an mbarrier's phases.
/// Agents below `kMaxWarps` are the warps. Counts start at 1.
struct Completion {
  uint32_t agent = 0, count = 0;
  bool operator==(const Completion &) const = default;
};

struct Clock {
  /// For each warp, its latest time that is known to have passed.
  std::array<uint32_t, kMaxWarps> times{};
  /// The same, but with a `fence.proxy.async` since.
  std::array<uint32_t, kMaxWarps> fenced{};
  /// For each agent, its latest count that has been waited for.
  std::vector<uint32_t> counts;

  bool hasSeen(Completion end) const {
    return end.count <= (end.agent < counts.size() ? counts[end.agent] : 0);
  }
  void see(Completion end) {
    counts.resize(std::max<size_t>(counts.size(), end.agent + 1));
    counts[end.agent] = std::max(counts[end.agent], end.count);
  }
  void join(const Clock &other) {
    for (unsigned warp = 0; warp < kMaxWarps; ++warp) {
      times[warp] = std::max(times[warp], other.times[warp]);
      fenced[warp] = std::max(fenced[warp], other.fenced[warp]);
    }
    counts.resize(std::max(counts.size(), other.counts.size()));
    for (size_t agent = 0; agent < other.counts.size(); ++agent)
      counts[agent] = std::max(counts[agent], other.counts[agent]);
  }
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_CLOCK_H
