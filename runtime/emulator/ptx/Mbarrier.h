// An mbarrier, with the rules that keep its phases apart.
//
// A wait names a phase only by its parity, so it is right only if the barrier
// can be neither a phase ahead nor a phase behind. Both are checked against the
// warps' clocks, and so in every schedule at once: work in a phase must follow
// a wait for the one before, and a phase must end after every such wait.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_MBARRIER_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_MBARRIER_H

#include "emulator/ptx/SharedMemory.h"

namespace meshattn::emulator {

class Mbarrier {
public:
  Mbarrier(uint32_t address, uint32_t agent, uint32_t arrivals);

  /// How many phases have ended.
  uint32_t phase() const { return ended; }
  /// The end of the current phase.
  Completion completion() const { return {agent, ended + 1}; }

  /// With `drops`, later phases expect `count` fewer arrivals.
  void arrive(const Accessor &by, uint32_t count, bool drops = false);
  /// Makes the current phase wait for one more arrival.
  void addArrival(const Accessor &by);
  /// Adds to the bytes that the phase waits for; `count` may be negative.
  void expectBytes(const Accessor &by, int64_t count);
  /// Notes that a copy, which someone must wait for, ends with this phase.
  void trackCopy(const Accessor &by);
  /// Has the phase release what precedes a copy, as its `complete_tx` does.
  void publish(const Accessor &by) { arrived.join(by.clock); }
  /// A successful wait for the last phase. Returns what that phase released.
  const Clock &observe(const Accessor &by);

  void checkCopiesWaitedFor() const;
  /// What the current phase lacks.
  std::string describe() const;

private:
  struct Observation {
    uint32_t time = 0;
    unsigned line = 0;
  };

  void enter(const Accessor &by);
  void endPhaseIfComplete();

  uint32_t address, agent, expected, pending, ended = 0;
  int64_t bytes = 0;
  Clock arrived, released;
  /// Each warp's latest time that precedes the end of the current phase.
  std::array<uint32_t, kMaxWarps> before{};
  /// Each warp's latest wait for the last phase.
  std::array<Observation, kMaxWarps> observations{};
  uint32_t phasesObserved = 0, phasesWithCopies = 0;
  unsigned copyLine = 0;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_MBARRIER_H
