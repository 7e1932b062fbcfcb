#include "emulator/ptx/Mbarrier.h"

namespace meshattn::emulator {

constexpr int64_t kMaxCount = (1 << 20) - 1;

Mbarrier::Mbarrier(uint32_t address, uint32_t agent, uint32_t arrivals)
    : address(address), agent(agent), expected(arrivals), pending(arrivals) {
  if (arrivals == 0 || arrivals > kMaxCount)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "an mbarrier cannot expect ", arrivals,
         " arrivals");
}

void Mbarrier::enter(const Accessor &by) {
  if (!by.clock.hasSeen({agent, ended}))
    fail(CUDA_ERROR_LAUNCH_FAILED, "the mbarrier at offset ", address,
         " is in phase ", ended, ", but no wait for phase ", ended - 1,
         " is ordered before this instruction");
  for (unsigned warp = 0; warp < kMaxWarps; ++warp)
    before[warp] = std::max(before[warp], by.clock.times[warp]);
}

void Mbarrier::arrive(const Accessor &by, uint32_t count, bool drops) {
  enter(by);
  if (count == 0 || count > pending)
    fail(CUDA_ERROR_LAUNCH_FAILED, count, " arrival(s) at ", describe());
  arrived.join(by.clock);
  pending -= count;
  expected -= drops ? count : 0;
  endPhaseIfComplete();
}

void Mbarrier::expectBytes(const Accessor &by, int64_t count) {
  enter(by);
  bytes += count;
  if (std::abs(bytes) > kMaxCount)
    fail(CUDA_ERROR_LAUNCH_FAILED, "too many bytes for ", describe());
  endPhaseIfComplete();
}

void Mbarrier::addArrival(const Accessor &by) {
  enter(by);
  ++pending;
}

void Mbarrier::trackCopy(const Accessor &by) {
  phasesWithCopies = ended + 1;
  copyLine = by.line;
}

void Mbarrier::endPhaseIfComplete() {
  if (pending || bytes)
    return;
  for (unsigned warp = 0; warp < kMaxWarps; ++warp)
    if (observations[warp].time > before[warp])
      fail(CUDA_ERROR_LAUNCH_FAILED, "phase ", ended,
           " of the mbarrier at offset ", address, " can end before warp ",
           warp, "'s wait at PTX line ", observations[warp].line,
           ", which would then miss its phase");
  observations = {};
  arrived.see(completion());
  released = arrived;
  pending = expected;
  ++ended;
}

const Clock &Mbarrier::observe(const Accessor &by) {
  observations[by.warp] = {by.clock.times[by.warp], by.line};
  phasesObserved = ended;
  return released;
}

void Mbarrier::checkCopiesWaitedFor() const {
  if (phasesWithCopies > phasesObserved)
    fail(CUDA_ERROR_LAUNCH_FAILED, "the copy at PTX line ", copyLine,
         " has not been waited for");
}

std::string Mbarrier::describe() const {
  return concat("the mbarrier at offset ", address, " (phase ", ended,
                " lacks ", pending, " arrivals and ", bytes, " bytes)");
}

} // namespace meshattn::emulator
