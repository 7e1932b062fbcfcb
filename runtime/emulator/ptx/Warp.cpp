#include "emulator/ptx/Warp.h"

namespace meshattn::emulator {

void Warp::branch(LaneMask lanes, uint32_t target) {
  if (lanes == path.lanes) {
    path.pc = target;
    return;
  }
  path.lanes &= ~lanes;
  otherPaths.push_back({target, lanes});
}

void Warp::exit(LaneMask lanes) {
  live &= ~lanes;
  path.lanes &= ~lanes;
  for (Path &other : otherPaths)
    other.parked = false;
  if (!live) {
    blocked = true;
    watch.checkAllWaitedFor();
    block->releaseBarriers();
    if (std::ranges::none_of(block->warps, &Warp::live))
      block->finish();
  }
}

Mbarrier &Warp::useMbarrier(uint64_t address, unsigned lane) {
  auto found = block->mbarriers.find(address);
  if (found == block->mbarriers.end())
    fail(CUDA_ERROR_LAUNCH_FAILED,
         "no mbarrier has been initialised at offset ", address);
  block->shared.useMbarrier(accessor(1U << lane), address);
  return found->second;
}

void Warp::landCopies(const Clock &when,
                      const std::function<bool(const Copy &)> &isDue) {
  std::erase_if(copies, [&](const Copy &copy) {
    if (!isDue(copy))
      return false;
    std::byte *target = block->shared.landCopy(
        {when, index, 1U << copy.lane, copy.line}, copy.target, copy.size,
        /*needsFence=*/!copy.isSeenBy(when));
    std::fill(std::copy_n(copy.source, copy.sourceSize, target),
              target + copy.size, std::byte{});
    return true;
  });
}

void Block::releaseBarriers() {
  auto liveWarps = static_cast<unsigned>(
      std::ranges::count_if(warps, [](const Warp &warp) { return warp.live; }));
  for (Barrier &barrier : barriers) {
    unsigned needed = barrier.expectedWarps ? barrier.expectedWarps : liveWarps;
    if (barrier.arrivedWarps == 0 || barrier.arrivedWarps < needed)
      continue;
    // Exiting counts as arriving at a barrier of the whole block.
    for (const Warp &warp : warps)
      if (!warp.live && !barrier.expectedWarps)
        barrier.clock.join(warp.clock);
    for (auto &[warp, resume] : barrier.waiters) {
      warp->clock.join(barrier.clock);
      warp->blocked = false;
      if (resume)
        resume(barrier.threads, barrier.votes);
    }
    barrier = {.lastArrivals = barrier.arrivals,
               .lastHadRepeat = barrier.hasRepeat};
  }
}

void Block::finish() {
  for (const Warpgroup &group : warpgroups)
    group.checkAllTaken();
  for (const auto &[address, barrier] : mbarriers)
    barrier.checkCopiesWaitedFor();
  stores.finish();
}

} // namespace meshattn::emulator
