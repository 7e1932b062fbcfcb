// `mbarrier`, and the `cp.async` that arrives on one.

#include "emulator/ptx/StateSpace.h"

namespace meshattn::emulator {
namespace {

/// The operand that names an mbarrier, and the modifiers that go with it.
class Place {
public:
  /// Only an instruction that returns nothing `reachesOthers` in the cluster.
  Place(Decoder &d, size_t index, bool reachesOthers = false)
      : reachesOthers(reachesOthers && d.accept("shared::cluster")),
        space(this->reachesOthers ? Space::Shared : decodeSpace(d)),
        address(d.address(index)) {
    d.require("b64");
    d.choose({"cta", "cluster"});
  }
  uint64_t offset(Warp &warp, unsigned lane) const {
    uint64_t at = Location(space, address.at(warp, lane)).sharedAddress();
    if (!reachesOthers && at != Cluster::offsetOf(at))
      fail(CUDA_ERROR_ILLEGAL_ADDRESS,
           "this instruction cannot take an address from mapa");
    return at;
  }
  Mbarrier &find(Warp &warp, unsigned lane) const {
    return warp.useMbarrier(offset(warp, lane), lane);
  }

private:
  bool reachesOthers;
  Space space;
  Address address;
};

Action initialise(Decoder &d) {
  return [place = Place(d, 0), count = d.source(1, kB32)](Warp &warp,
                                                          LaneMask lanes) {
    Block &block = *warp.block;
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t offset = place.offset(warp, lane);
      block.shared.createMbarrier(warp.accessor(1U << lane), offset);
      block.mbarriers.try_emplace(offset, offset, block.newAgent(),
                                  warp.row(count)[lane]);
    });
  };
}

Action invalidate(Decoder &d) {
  return [place = Place(d, 0)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t offset = place.offset(warp, lane);
      place.find(warp, lane).checkCopiesWaitedFor();
      warp.block->shared.destroyMbarrier(warp.accessor(1U << lane), offset);
      warp.block->mbarriers.erase(offset);
    });
  };
}

Action countBytes(Decoder &d, int64_t sign) {
  d.requireTarget(90);
  d.accept("relaxed");
  return [sign, place = Place(d, 0, /*reachesOthers=*/true),
          count = d.source(1, kB32)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      place.find(warp, lane)
          .expectBytes(warp.accessor(1U << lane), sign * warp.row(count)[lane]);
    });
  };
}

/// The state that an arrival returns is the number of its phase.
Action arrive(Decoder &d, bool drops) {
  d.accept("release");
  bool expects = d.accept("expect_tx"), staysOpen = d.accept("noComplete");
  Reg count = expects || staysOpen || d.operandCount() > 2 ? d.source(2, kB32)
                                                           : d.constant(1);
  if (expects)
    d.requireTarget(90);
  return [=, state = d.target(0, kB64),
          place = Place(d, 1, d.isSink(0))](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      Mbarrier &barrier = place.find(warp, lane);
      Accessor by = warp.accessor(1U << lane);
      uint32_t phase = barrier.phase(), value = warp.row(count)[lane];
      if (expects)
        barrier.expectBytes(by, value);
      barrier.arrive(by, expects ? 1 : value, drops);
      if (staysOpen && barrier.phase() != phase)
        fail(CUDA_ERROR_LAUNCH_FAILED, "a .noComplete arrival ends the phase");
      warp.set(state, lane, phase);
    });
    warp.tick();
  };
}

void acquire(Warp &warp, Mbarrier &barrier, LaneMask lanes) {
  const Clock &released = barrier.observe(warp.accessor(lanes));
  warp.clock.join(released);
  for (Warp &issuer : warp.block->warps)
    if (!issuer.copies.empty())
      issuer.landCopies(released, [&](const Warp::Copy &copy) {
        return copy.isSeenBy(released);
      });
}

/// A wait that fails also puts the warp to sleep until the phase ends, so a
/// loop around it does not spin.
Action wait(Decoder &d) {
  d.accept("acquire");
  bool byParity = d.accept("parity");
  if (d.operandCount() > 3)
    d.source(3, kB32); // A time limit.
  return [byParity, result = d.target(0, kPred), place = Place(d, 1),
          wanted = d.source(2, byParity ? kB32 : kB64)](Warp &warp,
                                                        LaneMask lanes) {
    const Mbarrier *incomplete = nullptr;
    std::optional<std::pair<uint64_t, uint64_t>> last;
    bool hasEnded = false;
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t phase = warp.get(wanted, lane);
      if (std::pair query(place.offset(warp, lane), phase); query != last) {
        last = query;
        Mbarrier &barrier = place.find(warp, lane);
        if (byParity ? phase > 1 : barrier.phase() - phase > 1)
          fail(CUDA_ERROR_LAUNCH_FAILED, "cannot wait for ",
               byParity ? "parity " : "phase ", phase, " of ",
               barrier.describe());
        hasEnded = (barrier.phase() ^ phase) & 1;
        if (hasEnded)
          acquire(warp, barrier, lanes);
        else
          incomplete = &barrier;
      }
      warp.set(result, lane, hasEnded);
    });
    if (incomplete)
      warp.sleep({[incomplete, phase = incomplete->phase()] {
                    return incomplete->phase() != phase;
                  },
                  [incomplete] { return incomplete->describe(); },
                  /*timesOut=*/true});
  };
}

Action mbarrier(Decoder &d) {
  if (d.accept("init"))
    return initialise(d);
  if (d.accept("inval"))
    return invalidate(d);
  if (std::string_view name = d.choose({"arrive", "arrive_drop"});
      !name.empty())
    return arrive(d, name == "arrive_drop");
  if (d.accept("expect_tx"))
    return countBytes(d, 1);
  if (d.accept("complete_tx"))
    return countBytes(d, -1);
  if (d.accept("try_wait"))
    d.requireTarget(90);
  else
    d.require("test_wait");
  return wait(d);
}

} // namespace

Action arriveAfterCopies(Decoder &d) {
  d.require("arrive");
  return [isExpected = d.accept("noinc"), place = Place(d, 0)](Warp &warp,
                                                               LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      Mbarrier &barrier = place.find(warp, lane);
      Accessor by = warp.accessor(1U << lane);
      for (Warp::Copy &copy : warp.copies)
        if (copy.lane == lane && !copy.tracker.count)
          copy.tracker = barrier.completion();
      if (!isExpected)
        barrier.addArrival(by);
      barrier.arrive(by, 1);
    });
    warp.tick();
  };
}

void addMbarrierRules(Rules &rules) { rules.insert({"mbarrier", mbarrier}); }

} // namespace meshattn::emulator
