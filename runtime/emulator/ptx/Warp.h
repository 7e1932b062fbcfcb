// The state that instructions act on: a warp, and the block around it.
//
// Lanes that have diverged form paths. The path with the least program counter
// runs, and paths merge when they meet. A path that reaches an instruction
// needing lanes from elsewhere parks there until they arrive or exit.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H

#include "emulator/ptx/BulkStores.h"
#include "emulator/ptx/Launch.h"
#include "emulator/ptx/MatrixDescriptor.h"
#include "emulator/ptx/Mbarrier.h"
#include "emulator/ptx/RegisterWatch.h"
#include "emulator/ptx/Warpgroup.h"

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
struct Cluster;

struct Warp {
  struct Path {
    uint32_t pc;
    LaneMask lanes;
    bool parked = false;
    bool yields = false; // It has polled in vain, so other paths go first.
  };
  /// One lane's `cp.async`, issued and not landed.
  struct Copy {
    const std::byte *source;
    uint32_t target, group;
    unsigned line;
    uint8_t size, sourceSize, lane;
    Completion tracker; // The mbarrier phase that waits for it, if any.

    bool isSeenBy(const Clock &clock) const {
      return tracker.count && clock.hasSeen(tracker);
    }
  };
  /// Why a warp sleeps, other than at a named barrier.
  struct Wait {
    std::function<bool()> tryToEnd;
    std::function<std::string()> describe;
    bool timesOut = false; // It also ends when no warp can run.
  };

  Block *block = nullptr;
  unsigned index = 0; // In its block.
  unsigned id = 0;    // In its cluster, and so in clocks.
  std::vector<std::byte> registers, local;

  uint32_t current = 0; // The instruction being run.
  Path path{};          // Its `pc` is the next one.
  std::vector<Path> otherPaths;
  LaneMask live = 0;
  bool blocked = false;
  std::optional<Wait> wait;

  Clock clock;
  std::vector<Copy> copies;
  Lanes<uint32_t> committedGroups{};

  RegisterWatch watch;
  /// The warpgroup's step that committed each wgmma group in flight.
  std::deque<uint64_t> commitSteps;
  uint32_t registerCount = 0;
  std::vector<uint32_t> resizeTimes; // Of each `setmaxnreg`.

  /// Its arrivals at the cluster's barrier, and its waits there.
  uint32_t clusterArrivals = 0, clusterWaits = 0;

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
  unsigned thread(unsigned lane) const { return index * kLanes + lane; }
  Accessor accessor(LaneMask lanes) const { return {clock, id, lanes, line()}; }
  /// Starts a new time, so that what follows is not covered by past barriers.
  void tick() { ++clock.times[id]; }

  void branch(LaneMask lanes, uint32_t target);
  void exit(LaneMask lanes);
  void sleep(Wait reason) {
    blocked = !reason.tryToEnd();
    if (blocked)
      wait = std::move(reason);
  }
  /// `address` may be from `mapa`.
  Mbarrier &useMbarrier(uint64_t address, unsigned lane);
  /// Lands the `copies` that are due, as writes at this warp's time in `when`.
  /// Only now is a source read.
  void landCopies(const Clock &when,
                  const std::function<bool(const Copy &)> &isDue);
};

/// One of the block's named barriers, in its current phase.
struct Barrier {
  /// Gives a waiting warp the counts of threads that arrived and voted true.
  using Resume = std::function<void(unsigned threads, unsigned votes)>;
  unsigned expectedWarps = 0; // Zero for all that have not exited.
  unsigned arrivedWarps = 0, threads = 0, votes = 0;
  Clock clock;
  std::vector<std::pair<Warp *, Resume>> waiters;
  /// When each warp arrived, or zero: in this phase, and in the last.
  std::array<uint32_t, kMaxWarps> arrivals{}, lastArrivals{};
  /// Whether some warp arrived twice.
  bool hasRepeat = false, lastHadRepeat = false;
};

struct Block {
  const Launch &launch;
  Cluster &cluster;
  unsigned rank;
  std::vector<Warp> warps;
  SharedMemory shared;
  std::array<Barrier, 16> barriers;
  std::map<uint64_t, Mbarrier> mbarriers; // By address.
  BulkStores stores;
  std::vector<Warpgroup> warpgroups;
  SharedMatrices matrices;
  uint32_t spareRegisters = 0; // The pool of `setmaxnreg`, in rows of 32.
  /// When each warp of another block last used an mbarrier here, and where.
  struct Visit {
    uint32_t time = 0;
    unsigned line = 0;
  };
  std::array<Visit, kMaxWarps> visits{};

  uint32_t newAgent();
  bool hasExited() const { return std::ranges::none_of(warps, &Warp::live); }
  /// Ends the phase of every barrier that has all its warps.
  void releaseBarriers();
  /// Checks, as the last warp exits, that no work is left in flight.
  void finish();
};

/// Blocks that run together. Without `.reqnctapercluster` there is one.
struct Cluster {
  /// An address from `mapa` has its block's rank, plus 1, above these bits.
  static constexpr unsigned kOffsetBits = 24;
  static uint64_t offsetOf(uint64_t address) {
    return address % (1U << kOffsetBits);
  }
  uint64_t addressIn(uint64_t rank, uint64_t address) const;

  /// Ends the barrier's phase if every warp has arrived or exited.
  void releaseBarrier();

  std::deque<Block> blocks;
  uint32_t agents = kMaxWarps, barrierPhase = 0;
  Clock arrived, released;
};

inline uint32_t Block::newAgent() { return cluster.agents++; }

inline unsigned Warp::line() const {
  return block->launch.kernel.lines[current].number;
}

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_WARP_H
