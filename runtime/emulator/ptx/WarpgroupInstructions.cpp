// `wgmma` and `setmaxnreg`.
//
// A wgmma is computed when it is issued. That it is asynchronous shows in the
// checks: `RegisterWatch` guards its registers and the race detector its
// operands in shared memory, until the wait that covers it.

#include "emulator/ptx/Decoder.h"
#include "emulator/ptx/WarpProduct.h"

namespace meshattn::emulator {
namespace {

constexpr unsigned kRowsPerWarp = 16;

/// Checks that the whole warpgroup runs this instruction, with these values.
Warpgroup &takeStep(Warp &warp, LaneMask lanes,
                    const std::array<uint64_t, 4> &values) {
  requireWholeWarp(lanes);
  std::vector<Warpgroup> &groups = warp.block->warpgroups;
  if (warp.index / kWarpsPerGroup >= groups.size())
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "the block ends before this warp's warpgroup does");
  Warpgroup &group = groups[warp.index / kWarpsPerGroup];
  group.take(warp.index, {warp.line(), values});
  return group;
}

template <typename Word>
Word uniformValue(Warp &warp, Reg reg) {
  const Word *values = warp.row<Word>(reg);
  Word differences = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    differences |= values[lane] ^ values[0];
  if (differences)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "the lanes differ in a descriptor or in scale-d");
  return values[0];
}

struct Product {
  explicit Product(Decoder &d);
  void operator()(Warp &warp, LaneMask lanes) const;

  Type element{};
  unsigned columns;
  std::vector<Reg> accumulator, fragments;
  Reg a, b, accumulates;
  bool negates, isAKMajor, isBKMajor;
};

Product::Product(Decoder &d) : columns(2 * d.termCount(0)) {
  bool isF32 = d.type() == kF32;
  element = d.type();
  if (!isF32 || (element != kF16 && element != kBF16) || d.type() != element)
    d.unknown();
  if (columns % 8 || columns > 256 || !d.accept(concat("m64n", columns, "k16")))
    d.error(concat("cannot have ", columns / 2, " accumulator registers"));

  accumulator = d.targets(0, kF32, columns / 2);
  if (d.termCount(1) > 1)
    fragments = d.sources(1, kB32, 4);
  d.holdInFlight(fragments);
  a = fragments.empty() ? d.source(1, kB64) : d.constant(0, true);
  b = d.source(2, kB64);
  accumulates = d.source(3, kPred);

  size_t next = 4;
  auto isSet = [&](int64_t unset, int64_t set) {
    auto value = static_cast<int64_t>(d.immediate(next++));
    if (value != unset && value != set)
      d.error(concat("needs ", unset, " or ", set, " as operand ", next));
    return value == set;
  };
  negates = isSet(1, -1);
  negates ^= isSet(1, -1);
  isAKMajor = !fragments.empty() || !isSet(0, 1);
  isBKMajor = !isSet(0, 1);
}

void Product::operator()(Warp &warp, LaneMask lanes) const {
  auto left = uniformValue<uint64_t>(warp, a),
       right = uniformValue<uint64_t>(warp, b);
  bool keepsSums = uniformValue<uint32_t>(warp, accumulates) & 1;
  takeStep(warp, lanes, {warp.current, left, right, keepsSums});
  Accessor by = warp.accessor(lanes);
  warp.watch.multiply(accumulator, fragments, by.line);

  Block &block = *warp.block;
  WarpProduct product{.element = element,
                      .accumulator = accumulator,
                      .fragments = fragments,
                      .accumulates = keepsSums,
                      .negates = negates};
  auto read = [&](uint64_t descriptor, unsigned first, unsigned extent,
                  bool isKMajor) {
    const SharedMatrix &matrix =
        block.matrices.get(descriptor, first, extent, isKMajor);
    product.shared =
        block.shared.accessAsync(by, AsyncKind::Product, matrix.footprint,
                                 {warp.id, warp.watch.openGroup()});
    return &matrix;
  };
  // A warp reads only its own rows of A. The manual is silent on that, but
  // FlashAttention-4 relies on it.
  unsigned firstRow = warp.index % kWarpsPerGroup * kRowsPerWarp;
  product.a = fragments.empty() ? read(left, firstRow, kRowsPerWarp, isAKMajor)
                                : nullptr;
  product.b = read(right, 0, columns, isBKMajor);
  product.run(warp);
}

/// A group cannot end before all four warps have committed it.
void waitForProducts(Warp &warp, const Warpgroup &group, uint64_t pending) {
  warp.watch.wait(pending);
  warp.clock.see({warp.id, warp.watch.finishedGroups()});
  uint64_t steps = 0;
  for (; warp.commitSteps.size() > pending; warp.commitSteps.pop_front())
    steps = warp.commitSteps.front();
  warp.sleep({[&group, steps] { return group.stepsOfAll() >= steps; },
              [] { return "the rest of the warpgroup"; }});
}

Action wgmma(Decoder &d) {
  d.requireTarget(90, /*isSpecific=*/true);
  d.convergeAligned();
  if (d.accept("mma_async"))
    return Product(d);
  if (d.accept("fence"))
    return [](Warp &warp, LaneMask lanes) {
      takeStep(warp, lanes, {warp.current});
      warp.watch.fence();
    };
  if (d.accept("commit_group"))
    return [](Warp &warp, LaneMask lanes) {
      warp.commitSteps.push_back(
          takeStep(warp, lanes, {warp.current}).stepsOf(warp.index));
      warp.watch.commit();
    };
  d.require("wait_group");
  return [pending = d.immediate(0)](Warp &warp, LaneMask lanes) {
    waitForProducts(warp, takeStep(warp, lanes, {warp.current}), pending);
  };
}

/// Checks that the warpgroup has synchronised since its last `setmaxnreg`.
void checkResizeOrder(Warp &warp) {
  unsigned first = warp.index / kWarpsPerGroup * kWarpsPerGroup;
  size_t count = warp.resizeTimes.size();
  for (unsigned index = first; count && index < first + kWarpsPerGroup;
       ++index) {
    const std::vector<uint32_t> &times = warp.block->warps[index].resizeTimes;
    if (times.size() < count ||
        times[count - 1] > warp.clock.times[warp.block->warps[index].id])
      fail(CUDA_ERROR_LAUNCH_FAILED,
           "the warpgroup has not synchronised since its last setmaxnreg");
  }
  warp.resizeTimes.push_back(warp.clock.times[warp.id]);
}

Action setRegisterCount(Decoder &d) {
  d.requireTarget(90, /*isSpecific=*/true);
  d.convergeAligned();
  d.require("u32");
  bool grows = d.accept("inc");
  if (!grows)
    d.require("dec");
  uint64_t count = d.immediate(0);
  if (count < 24 || count > 256 || count % 8)
    d.error("needs a multiple of 8 from 24 to 256");
  d.requireRegisterLimit();
  return [=](Warp &warp, LaneMask lanes) {
    // Warps with different roles may each have their own copy of it.
    takeStep(warp, lanes, {UINT64_MAX, grows, count});
    // Triton's worker loop repeats a request with no barrier in between.
    if (count == warp.registerCount)
      return;
    checkResizeOrder(warp);
    if (grows ? count < warp.registerCount : count > warp.registerCount)
      fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "cannot ", grows ? "raise" : "lower",
           " a thread's ", warp.registerCount, " registers to ", count);
    auto resize = [&warp, count] {
      uint32_t &pool = warp.block->spareRegisters;
      if (pool + warp.registerCount < count)
        return false;
      pool += warp.registerCount - count;
      warp.registerCount = count;
      return true;
    };
    warp.sleep({resize, [&warp, count] {
                  return concat(kLanes * (count - warp.registerCount),
                                " registers from a pool of ",
                                kLanes * warp.block->spareRegisters);
                }});
  };
}

} // namespace

void addWarpgroupRules(Rules &rules) {
  rules.insert({{"wgmma", wgmma}, {"setmaxnreg", setRegisterCount}});
}

} // namespace meshattn::emulator
