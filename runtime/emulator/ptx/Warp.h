// The state that instructions act on: a warp, and the block around it.
//
// Lanes that have diverged form paths. The path with the least program counter
// runs, and paths merge when they meet. A path that reaches an instruction
// needing lanes from elsewhere parks there until they arrive or exit.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H

#include "emulator/ptx/Launch.h"
#include "emulator/ptx/SharedMemory.h"

#include <bit>
#include <cstring>

namespace meshattn::emulator {

template <typename T>
using Lanes = std::array<T, kLanes>;

template <typename Visit>
void forEachLane(LaneMask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(static_cast<unsigned>(std::countr_zero(lanes)));
}

struct Block;

struct Warp {
  struct Path {
    uint32_t pc;
    LaneMask lanes;
    bool parked = false;
  };
  /// One lane's `cp.async`, issued and not landed.
  struct Copy {
    const std::byte *source;
    uint32_t target, group;
    unsigned line;
    uint8_t size, sourceSize, lane;
  };

  Block *block = nullptr;
  unsigned index = 0;
  std::vector<std::byte> registers, local;

  uint32_t current = 0; // The instruction being run.
  Path path{};          // Its `pc` is the next one.
  std::vector<Path> otherPaths;
  LaneMask live = 0;
  bool blocked = false;

  Clock clock;
  std::vector<Copy> copies;
  Lanes<uint32_t> committedGroups{};

  /// `Word` is `uint64_t` for a wide register, else `uint32_t`.
  template <typename Word = uint32_t>
  Word *row(Reg reg) {
    return reinterpret_cast<Word *>(&registers[reg.offset]);
  }
  uint64_t get(Reg reg, unsigned lane) {
    return reg.wide ? row<uint64_t>(reg)[lane] : row(reg)[lane];
  }
  void set(Reg reg, unsigned lane, uint64_t value) {
    if (reg.wide)
      row<uint64_t>(reg)[lane] = value;
    else
      row(reg)[lane] = value;
  }
  template <typename Word>
  void setRow(Reg reg, const Lanes<Word> &values, LaneMask lanes) {
    Word *target = row<Word>(reg);
    if (lanes == kAllLanes)
      std::memcpy(target, values.data(), sizeof values);
    else
      forEachLane(lanes, [&](unsigned lane) { target[lane] = values[lane]; });
  }
  /// The lanes in which `predicate` is true.
  LaneMask ballot(Reg predicate) {
    const uint32_t *values = row(predicate);
    LaneMask lanes = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes |= (values[lane] & 1) << lane;
    return lanes;
  }

  unsigned line() const;
  Accessor accessor(LaneMask lanes) const {
    return {clock, index, lanes, line()};
  }
  /// Starts a new time, so that what follows is not covered by past barriers.
  void tick() { ++clock.times[index]; }

  void branch(LaneMask lanes, uint32_t target);
  void exit(LaneMask lanes);
};

/// One of the block's named barriers, in its current phase.
struct Barrier {
  /// Gives a waiting warp the counts of threads that arrived and voted true.
  using Resume = std::function<void(unsigned threads, unsigned votes)>;
  unsigned expectedWarps = 0; // Zero for all that have not exited.
  unsigned arrivedWarps = 0, threads = 0, votes = 0;
  Clock clock;
  std::vector<std::pair<Warp *, Resume>> waiters;
};

struct Block {
  const Launch &launch;
  std::vector<Warp> warps;
  SharedMemory shared;
  std::array<Barrier, 16> barriers;

  /// Ends the phase of every barrier that has all its warps.
  void releaseBarriers();
};

inline unsigned Warp::line() const {
  return block->launch.kernel.lines[current].number;
}

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H
