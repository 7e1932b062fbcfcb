// Branches, barriers, and instructions that exchange values between lanes.

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {
namespace {

Action branch(Decoder &d) {
  bool isUniform = d.accept("uni");
  return [isUniform, target = d.labels(0)[0]](Warp &warp, LaneMask lanes) {
    if (isUniform && lanes != warp.path.lanes)
      fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a branch marked uniform diverges");
    warp.branch(lanes, target);
  };
}

Action branchByIndex(Decoder &d) {
  d.require("idx");
  d.accept("uni");
  return [index = d.source(0, kB32), targets = d.labels(1)](Warp &warp,
                                                            LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint32_t choice = warp.row(index)[lane];
      if (choice >= targets.size())
        fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "index ", choice,
             " is past the branch targets");
      warp.branch(1U << lane, targets[choice]);
    });
  };
}

Action exit(Decoder &d) {
  d.accept("uni");
  return [](Warp &warp, LaneMask lanes) { warp.exit(lanes); };
}

Action trap(Decoder &) {
  return [](Warp &, LaneMask) {
    fail(CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped");
  };
}

Action sleep(Decoder &d) {
  d.source(0, d.type());
  return [](Warp &, LaneMask) {};
}

/// A stream's kernels never overlap here, so those before this one have ended.
Action orderGrids(Decoder &d) {
  d.requireTarget(90);
  if (d.choose({"launch_dependents", "wait"}).empty())
    d.unknown();
  return [](Warp &, LaneMask) {};
}

/// The member mask of a `.sync` instruction, which is its last operand.
class Members {
public:
  explicit Members(Decoder &d) : reg(d.source(d.operandCount() - 1, kB32)) {
    d.require("sync");
    d.converge(reg);
  }

  /// Those of the running `lanes` that `lane` works with.
  LaneMask of(Warp &warp, unsigned lane, LaneMask lanes) const {
    LaneMask members = warp.row(reg)[lane];
    if (!(members >> lane & 1))
      fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "lane ", lane,
           " is not in its member mask");
    return members & lanes;
  }

private:
  Reg reg;
};

Barrier &arrive(Warp &warp, uint32_t id, uint32_t expectedThreads) {
  Block &block = *warp.block;
  if (id >= block.barriers.size() || expectedThreads % kLanes)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "there is no barrier ", id, " for ",
         expectedThreads, " threads");
  Barrier &barrier = block.barriers[id];
  unsigned expectedWarps = expectedThreads / kLanes;
  auto orAll = [&](size_t warps) { return warps ? warps : block.warps.size(); };
  if (barrier.arrivedWarps &&
      orAll(barrier.expectedWarps) != orAll(expectedWarps))
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "warps disagree on the thread count of barrier ", id);
  // A barrier counts arrivals, not warps, so one warp may count twice. But no
  // order of the warps may move a second arrival into another phase.
  bool isAgain = barrier.lastArrivals[warp.id];
  if ((isAgain || barrier.lastHadRepeat) &&
      !std::ranges::equal(barrier.lastArrivals, warp.clock.times,
                          std::less_equal()))
    fail(CUDA_ERROR_LAUNCH_FAILED, isAgain ? "the" : "another",
         " warp arrives again at barrier ", id,
         ", whose last phase may not have ended");
  barrier.hasRepeat |= barrier.arrivals[warp.id] != 0;
  barrier.arrivals[warp.id] = warp.clock.times[warp.id];
  barrier.expectedWarps = expectedWarps;
  ++barrier.arrivedWarps;
  barrier.clock.join(warp.clock);
  warp.tick();
  return barrier;
}

Action barrier(Decoder &d) {
  if (d.accept("warp"))
    return [members = Members(d)](Warp &warp, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) { members.of(warp, lane, lanes); });
      warp.tick();
    };
  if (d.accept("cluster"))
    return meetCluster(d);
  d.accept("cta");
  d.accept("aligned");
  d.convergeWholeWarp();
  std::string_view kind = d.choose({"sync", "arrive", "red"});
  if (kind.empty())
    d.unknown();
  bool waits = kind != "arrive", reduces = kind == "red";
  std::string_view operation = reduces ? d.choose({"popc", "and", "or"}) : "";
  bool counts = operation == "popc", needsAll = operation == "and";
  Reg result = reduces ? d.target(0, d.type()) : Reg();
  Condition vote = reduces ? d.condition(d.operandCount() - 1)
                           : Condition{d.constant(0), false};
  Reg id = d.source(reduces, kB32);
  Reg threads = d.operandCount() > (reduces ? 3 : 1)
                    ? d.source(reduces + 1, kB32)
                    : d.constant(0);
  return [=](Warp &warp, LaneMask lanes) {
    unsigned first = std::countr_zero(lanes);
    Barrier &state =
        arrive(warp, warp.row(id)[first], warp.row(threads)[first]);
    state.threads += std::popcount(lanes);
    state.votes += std::popcount(vote.ballot(warp) & lanes);
    Barrier::Resume resume;
    if (reduces)
      resume = [=, &warp](unsigned arrived, unsigned votes) {
        Lanes<uint32_t> values;
        values.fill(counts ? votes : needsAll ? votes == arrived : votes > 0);
        warp.setRow(result, values, lanes);
      };
    if (waits) {
      state.waiters.emplace_back(&warp, std::move(resume));
      warp.blocked = true;
    }
    warp.block->releaseBarriers();
  };
}

Action shuffle(Decoder &d) {
  std::string_view name = d.choose({"up", "down", "bfly", "idx"});
  if (name.empty())
    d.unknown();
  d.require("b32");
  return [mode = name[0], members = Members(d),
          results = d.targetAndPredicate(0, kB32), value = d.source(1, kB32),
          selector = d.source(2, kB32),
          bounds = d.source(3, kB32)](Warp &warp, LaneMask lanes) {
    Lanes<uint32_t> values, inRange;
    forEachLane(lanes, [&](unsigned lane) {
      auto self = static_cast<int>(lane);
      auto b = static_cast<int>(warp.row(selector)[lane] & 31);
      auto c = static_cast<int>(warp.row(bounds)[lane] & 0x1f1f);
      int segment = c >> 8, start = self & segment,
          limit = start | (c & 31 & ~segment);
      int from = mode == 'u'   ? self - b
                 : mode == 'd' ? self + b
                 : mode == 'b' ? self ^ b
                               : start | (b & ~segment);
      inRange[lane] = mode == 'u' ? from >= limit : from <= limit;
      if (!inRange[lane])
        from = self;
      // The value of a lane that does not take part is undefined.
      if (members.of(warp, lane, lanes) >> from & 1)
        values[lane] = warp.row(value)[from];
      else
        poison(std::as_writable_bytes(std::span(&values[lane], 1)));
    });
    warp.setRow(results.first, values, lanes);
    warp.setRow(results.second, inRange, lanes);
  };
}

Action vote(Decoder &d) {
  std::string_view mode = d.choose({"all", "any", "uni", "ballot"});
  if (mode.empty())
    d.unknown();
  return [members = Members(d), result = d.target(0, d.type()),
          condition = d.condition(1), isBallot = mode == "ballot",
          isAny = mode == "any",
          isUniform = mode == "uni"](Warp &warp, LaneMask lanes) {
    LaneMask ballot = condition.ballot(warp);
    forEachLane(lanes, [&](unsigned lane) {
      LaneMask voters = members.of(warp, lane, lanes), yes = ballot & voters;
      warp.set(result, lane,
               isBallot ? yes
               : isAny  ? yes != 0
                        : yes == voters || (isUniform && !yes));
    });
  };
}

Action reduce(Decoder &d) {
  Type type = d.type();
  if (type.bits != 32 || type.isFloat())
    d.unknown();
  return [type, combine = decodeCombine(d, type), members = Members(d),
          result = d.target(0, type),
          value = d.source(1, type)](Warp &warp, LaneMask lanes) {
    Lanes<uint32_t> totals;
    LaneMask lastGroup = 0;
    uint64_t total = 0;
    forEachLane(lanes, [&](unsigned lane) {
      LaneMask group = members.of(warp, lane, lanes);
      if (std::exchange(lastGroup, group) != group) {
        total = extend(warp.row(value)[lane], type);
        forEachLane(group & ~(1U << lane), [&](unsigned other) {
          total = combine(total, extend(warp.row(value)[other], type), type);
        });
      }
      totals[lane] = total;
    });
    warp.setRow(result, totals, lanes);
  };
}

/// The manual promises the same lane for the same members, but not which one.
Action elect(Decoder &d) {
  d.requireTarget(90);
  return [members = Members(d),
          results = d.targetAndPredicate(0, kB32)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      LaneMask group = members.of(warp, lane, lanes);
      unsigned leader = warp.block->launch.seed % 2 ? std::bit_width(group) - 1
                                                    : std::countr_zero(group);
      warp.set(results.first, lane, leader);
      warp.set(results.second, lane, lane == leader);
    });
  };
}

Action activeMask(Decoder &d) {
  d.require("b32");
  return [result = d.target(0, kB32)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) { warp.set(result, lane, lanes); });
  };
}

} // namespace

void addControlRules(Rules &rules) {
  rules.insert({{"bra", branch},
                {"brx", branchByIndex},
                {"ret", exit},
                {"exit", exit},
                {"trap", trap},
                {"nanosleep", sleep},
                {"griddepcontrol", orderGrids},
                {"bar", barrier},
                {"barrier", barrier},
                {"shfl", shuffle},
                {"vote", vote},
                {"redux", reduce},
                {"elect", elect},
                {"activemask", activeMask}});
}

} // namespace meshattn::emulator
