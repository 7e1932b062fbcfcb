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
    block->cluster.releaseBarrier();
    if (block->hasExited())
      block->finish();
  }
}

Mbarrier &Warp::useMbarrier(uint64_t address, unsigned lane) {
  Block *owner = block;
  if (uint64_t above = address >> Cluster::kOffsetBits;
      above && above <= block->cluster.blocks.size()) {
    owner = &block->cluster.blocks[above - 1];
    address = Cluster::offsetOf(address);
  }
  if (owner != block) {
    if (owner->hasExited())
      fail(CUDA_ERROR_LAUNCH_FAILED, "block ", owner->rank,
           " of the cluster has exited");
    owner->visits[id] = {clock.times[id], line()};
  }
  auto found = owner->mbarriers.find(address);
  if (found == owner->mbarriers.end())
    fail(CUDA_ERROR_LAUNCH_FAILED,
         "no mbarrier has been initialised at offset ", address);
  owner->shared.useMbarrier(accessor(1U << lane), address);
  return found->second;
}

void Warp::landCopies(const Clock &when,
                      const std::function<bool(const Copy &)> &isDue) {
  std::erase_if(copies, [&](const Copy &copy) {
    if (!isDue(copy))
      return false;
    std::byte *target = block->shared.landCopy(
        {when, id, 1U << copy.lane, copy.line}, copy.target, copy.size,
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

uint64_t Cluster::addressIn(uint64_t rank, uint64_t address) const {
  if (rank >= blocks.size())
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "a cluster of ", blocks.size(),
         " has no block ", rank);
  return (rank + 1) << kOffsetBits | offsetOf(address);
}

void Cluster::releaseBarrier() {
  bool hasArrival = false;
  for (const Block &block : blocks)
    for (const Warp &warp : block.warps) {
      if (warp.live && warp.clusterArrivals == barrierPhase)
        return;
      hasArrival |= warp.clusterArrivals > barrierPhase;
    }
  released = arrived;
  barrierPhase += hasArrival;
}

void Block::finish() {
  Clock known;
  for (const Warp &warp : warps)
    known.join(warp.clock);
  for (unsigned id = 0; id < kMaxWarps; ++id)
    if (visits[id].time > known.times[id])
      fail(CUDA_ERROR_LAUNCH_FAILED,
           "the block can exit before the cluster's warp ", id,
           " uses its shared memory at PTX line ", visits[id].line);
  for (const Warpgroup &group : warpgroups)
    group.checkAllTaken();
  for (const auto &[address, barrier] : mbarriers)
    barrier.checkCopiesWaitedFor();
  stores.finish();
}

} // namespace meshattn::emulator
