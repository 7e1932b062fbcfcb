// Holds a warp to wgmma's rules for registers: a `wgmma.fence` must come
// between any other access and a wgmma, and a wait between a wgmma and any
// other access. Only wgmmas of one shape may pass an accumulator along freely.
//
// PTX's registers are virtual, and compilers copy them around a wgmma in the
// knowledge that ptxas will coalesce the copies. So a `mov` between registers
// is a renaming here, and its target inherits the state of its source.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_REGISTERWATCH_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_REGISTERWATCH_H

#include "emulator/ptx/Program.h"

namespace meshattn::emulator {

/// What an instruction does with registers.
struct RegisterUse {
  enum Role : uint8_t { Plain, Move, Product };
  Role role = Plain;
  /// A product's `writes` are all the registers that it holds while in flight.
  std::vector<Reg> reads, writes;
};

/// Makes the instructions that touch a wgmma's registers report to the warp's
/// watch. `uses` is parallel to the kernel's code.
void watchRegisters(Kernel &kernel, std::span<const RegisterUse> uses);

class RegisterWatch {
public:
  void reset(const Kernel &kernel);

  void read(Reg reg, unsigned line);
  void write(Reg reg, unsigned line);
  /// `source` is absent for a constant.
  void rename(Reg target, std::optional<Reg> source);

  void fence() { ++fences; }
  /// A wgmma; `a` is empty if that operand is in shared memory.
  void multiply(std::span<const Reg> accumulator, std::span<const Reg> a,
                unsigned line);
  void commit() { ++committed; }
  /// Waits for all but the `pending` newest groups.
  void wait(uint64_t pending);

  /// Groups count from 1.
  uint32_t openGroup() const { return committed + 1; }
  uint32_t finishedGroups() const { return finished; }
  void checkAllWaitedFor() const;

private:
  struct Access {
    uint32_t fence = 0; // The number of the fence that follows, or 0 for none.
    unsigned line = 0;
  };
  struct State {
    Access access, write;
    uint32_t group = 0;  // If the latest access is a wgmma's.
    uint16_t length = 0; // Of that wgmma's accumulator, if this is part of it.
  };

  State &state(Reg reg) { return states[reg.offset / (4 * kLanes)]; }
  void checkIdle(const State &state) const;
  void checkFenced(const State &state) const;

  std::vector<State> states;
  uint32_t fences = 0, committed = 0, finished = 0, lastGroup = 0;
  unsigned lastLine = 0;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_REGISTERWATCH_H
