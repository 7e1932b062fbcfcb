#include "emulator/ptx/Warp.h"

#include <atomic>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

namespace meshattn::emulator {

namespace {

Dim3 coordinates(uint64_t linear, const Dim3 &size) {
  return {static_cast<uint32_t>(linear % size[0]),
          static_cast<uint32_t>(linear / size[0] % size[1]),
          static_cast<uint32_t>(linear / size[0] / size[1])};
}

/// Makes the unparked path with the least program counter current, merged with
/// all others at the same place.
void choosePath(Warp &warp) {
  std::vector<Warp::Path> &paths = warp.otherPaths;
  if (warp.path.lanes)
    paths.push_back(warp.path);
  Warp::Path next =
      *std::ranges::min_element(paths, {}, [](const Warp::Path &path) {
        return std::tuple(path.parked, path.yields, path.pc);
      });
  if (next.parked)
    fail(CUDA_ERROR_LAUNCH_FAILED, "warp deadlock: lanes ",
         hex(warp.path.lanes), " wait here for lanes that wait elsewhere");
  std::erase_if(paths, [&](const Warp::Path &path) {
    if (path.pc == next.pc)
      next.lanes |= path.lanes;
    return path.pc == next.pc;
  });
  warp.path = {next.pc, next.lanes};
}

/// Whether the lanes that `lanes` name in their member masks are all here.
bool haveConverged(Warp &warp, Reg members, LaneMask lanes) {
  if (lanes == kAllLanes)
    return true;
  LaneMask needed = 0;
  forEachLane(lanes, [&](unsigned lane) { needed |= warp.row(members)[lane]; });
  needed &= warp.live;
  if (needed & ~warp.path.lanes)
    return false;
  if (needed & ~lanes)
    fail(CUDA_ERROR_LAUNCH_FAILED, "warp deadlock: lanes ",
         hex(needed & ~lanes), " must take part, but their guard is false");
  return true;
}

/// Runs clusters one after another, reusing their storage.
class ClusterRunner {
public:
  explicit ClusterRunner(const Launch &launch)
      : counts(launch.kernel.code.size()), launch(launch),
        kernel(launch.kernel) {
    for (unsigned rank = 0; rank < kernel.clusterBlocks; ++rank) {
      cluster.blocks.push_back({launch, cluster, rank});
      Block &block = cluster.blocks.back();
      block.warps.resize((volume(launch.blockSize) + kLanes - 1) / kLanes);
      for (Warp &warp : block.warps)
        warps.push_back(&warp);
    }
  }

  void run(uint64_t linear) {
    firstBlock = linear * kernel.clusterBlocks;
    cluster.agents = kMaxWarps;
    cluster.barrierPhase = 0;
    cluster.arrived = cluster.released = {};
    timeouts = 0;
    for (Block &block : cluster.blocks)
      resetBlock(block);

    // A turn is bounded so that a warp may poll for another's work.
    constexpr unsigned kLongTurn = 1 << 16, kShortTurn = 1 << 9;
    std::minstd_rand random(launch.seed * 0x9e3779b9 + linear);
    for (size_t next = 0;;) {
      Warp *warp = findRunnable(launch.seed ? random() : next);
      if (!warp && timeOutPolls())
        continue;
      if (!warp)
        break;
      next = warp->id + 1;
      try {
        runWarp(*warp, launch.seed ? 1 + random() % kShortTurn : kLongTurn);
      } catch (const Failure &failure) {
        failAt(*warp, failure.status, failure.what());
      }
    }
    checkAllExited();
  }

  std::vector<uint64_t> counts;

private:
  Dim3 positionOf(const Block &block) const {
    return coordinates(firstBlock + block.rank, launch.gridSize);
  }

  void resetBlock(Block &block) {
    block.shared.reset(kernel.staticSharedBytes + launch.dynamicSharedBytes,
                       warps.size());
    block.barriers = {};
    block.mbarriers.clear();
    block.stores = {};
    block.warpgroups.assign(
        volume(launch.blockSize) / (kWarpsPerGroup * kLanes), {});
    block.spareRegisters = 0;
    block.visits = {};
    for (unsigned index = 0; index < block.warps.size(); ++index)
      resetWarp(block, index);
  }

  void resetWarp(Block &block, unsigned index) {
    Warp &warp = block.warps[index];
    auto id = static_cast<unsigned>(block.rank * block.warps.size() + index);
    Dim3 position = positionOf(block);
    warp = {&block, index, id, std::move(warp.registers),
            std::move(warp.local)};
    warp.registers.resize(kernel.registerBytes);
    warp.local.resize(size_t{kernel.localBytes} * kLanes);
    poison(warp.registers);
    poison(warp.local);
    for (const Kernel::Constant &constant : kernel.constants)
      for (unsigned lane = 0; lane < kLanes; ++lane)
        warp.set(constant.reg, lane, constant.value);
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      uint32_t linear = index * kLanes + lane;
      if (linear >= volume(launch.blockSize))
        break;
      warp.live |= 1U << lane;
      ThreadPosition thread{coordinates(linear, launch.blockSize),
                            launch.blockSize,
                            position,
                            launch.gridSize,
                            block.rank,
                            kernel.clusterBlocks,
                            linear,
                            launch.dynamicSharedBytes};
      for (const Kernel::Special &special : kernel.specials)
        warp.set(special.reg, lane, special.value(thread));
    }
    warp.path = {0, warp.live};
    warp.watch.reset(kernel);
    warp.registerCount = kernel.registersAtEntry;
    warp.tick();
  }

  Warp *findRunnable(size_t first) {
    for (size_t step = 0; step < warps.size(); ++step) {
      Warp &warp = *warps[(first + step) % warps.size()];
      if (warp.wait && warp.wait->tryToEnd())
        wake(warp);
      if (!warp.blocked)
        return &warp;
    }
    return nullptr;
  }

  static void wake(Warp &warp) {
    warp.wait.reset();
    warp.blocked = false;
  }

  /// When no warp can run, those that poll an mbarrier get to do something
  /// else, or to let their other lanes run. Returns false once that has been in
  /// vain so often that the block counts as deadlocked.
  bool timeOutPolls() {
    constexpr unsigned kMaxTimeouts = 256;
    uint64_t phases = 0;
    for (const Block &block : cluster.blocks)
      for (const auto &[address, barrier] : block.mbarriers)
        phases += barrier.phase();
    if (std::exchange(phasesAtTimeout, phases) != phases)
      timeouts = 0;
    if (++timeouts > kMaxTimeouts)
      return false;
    bool wakesAny = false;
    for (Warp *each : warps)
      if (Warp &warp = *each; warp.wait && warp.wait->timesOut) {
        wake(warp);
        wakesAny = true;
        for (Warp::Path &other : warp.otherPaths)
          other.yields = false;
        warp.path.yields = !warp.otherPaths.empty();
      }
    return wakesAny;
  }

  void runWarp(Warp &warp, unsigned turn) {
    for (; turn && !warp.blocked; --turn) {
      if (!warp.otherPaths.empty())
        choosePath(warp);
      warp.current = warp.path.pc;
      const Instruction &instruction = kernel.code[warp.current];
      LaneMask lanes = warp.path.lanes;
      if (instruction.guard)
        lanes &= warp.ballot(*instruction.guard) ^
                 (instruction.guardNegated ? kAllLanes : 0);
      if (instruction.members &&
          !haveConverged(warp, *instruction.members, lanes)) {
        warp.path.parked = true;
        continue;
      }
      ++warp.path.pc;
      if (lanes) {
        ++counts[warp.current];
        instruction.action(warp, lanes);
      }
    }
  }

  void checkAllExited() const {
    const Warp *first = nullptr;
    std::string waits, last;
    for (const Warp *each : warps) {
      const Warp &warp = *each;
      if (!warp.live)
        continue;
      std::string place =
          concat("at line ", warp.line(),
                 warp.wait ? " for " + warp.wait->describe() : "");
      waits += place == last ? concat(", as does warp ", warp.id)
                             : concat(first ? "; " : "", "warp ", warp.id,
                                      " waits ", place);
      last = place;
      first = first ? first : &warp;
    }
    if (first)
      failAt(*first, CUDA_ERROR_LAUNCH_FAILED, "barrier deadlock: " + waits);
  }

  [[noreturn]] void failAt(const Warp &warp, cuda::CUresult status,
                           const std::string &message) const {
    const SourceLine &line = kernel.lines[warp.current];
    Dim3 position = positionOf(*warp.block);
    fail(status,
         concat("kernel '", kernel.name, "', PTX line ", line.number, " (",
                line.opcode, "), block (", position[0], ", ", position[1], ", ",
                position[2], "), warp ", warp.id, ": ", message));
  }

  const Launch &launch;
  const Kernel &kernel;
  Cluster cluster;
  std::vector<Warp *> warps; // By id.
  uint64_t firstBlock = 0;
  unsigned timeouts = 0; // Since an mbarrier last ended a phase.
  uint64_t phasesAtTimeout = 0;
};

} // namespace

std::vector<uint64_t> runGrid(const Launch &launch) {
  // The blocks of a cluster count as one here.
  const uint64_t blockCount =
      volume(launch.gridSize) / launch.kernel.clusterBlocks;
  std::atomic<uint64_t> nextBlock = 0;
  std::mutex mutex;
  std::vector<uint64_t> counts(launch.kernel.code.size());
  // The least block's failure wins, so the message does not depend on timing.
  std::exception_ptr failure;
  uint64_t failedBlock = blockCount;

  auto work = [&] {
    uint64_t block = 0;
    try {
      ClusterRunner runner(launch);
      while ((block = nextBlock++) < blockCount)
        runner.run(launch.seed % 2 ? blockCount - 1 - block : block);
      std::scoped_lock lock(mutex);
      std::ranges::transform(counts, runner.counts, counts.begin(),
                             std::plus());
    } catch (...) {
      nextBlock = blockCount;
      std::scoped_lock lock(mutex);
      if (block < failedBlock) {
        failedBlock = block;
        failure = std::current_exception();
      }
    }
  };
  {
    constexpr uint64_t kMaxThreads = 16;
    static const uint64_t kCores = std::thread::hardware_concurrency();
    std::vector<std::jthread> threads;
    while (threads.size() + 1 < std::min({blockCount, kCores, kMaxThreads}))
      threads.emplace_back(work);
    work();
  }
  if (failure)
    std::rethrow_exception(failure);
  return counts;
}

} // namespace meshattn::emulator
