//===- BackwardGrid.h - Which block takes which part of a backward pass ---===//
//
// A block holds dK and dV for one tile of keys while it walks over the queries
// of a KV head's group. All tiles of keys add to the same dQ, in one of two
// ways:
//
//   default         Each tile has its own block, and they add in any order.
//                   Where that makes too few blocks, several share a group,
//                   unless the kernel writes dK and dV.
//   deterministic   The tiles of either side are dealt into n stripes, and a
//                   block takes a stripe of keys. In each of n launches it
//                   meets another stripe of queries, which no other block does.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H
#define MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H

#include "Target/BackwardSteps.h"
#include "Target/Gpu/WorkList.h"

namespace meshattn::kernels::gpu {

/// Every `step`th from `first` on.
struct Stripe {
  Expr first, step;
};

/// A block's work, as i32. A main loop has no register to spare, so this waits
/// in shared memory.
struct BackwardWork {
  Expr batch;
  /// Its query heads, which are below `endHead`. There may be none.
  Stripe heads;
  Expr endHead;
  /// The tokens that its tiles start at. Unless the kernel is deterministic,
  /// there is just one tile of keys.
  Stripe keys, queries;
  Expr kvHead;
};

/// The fields of a table of queries' terms.
enum QueryTerm : uint8_t { kShift, kDelta, kLendsRows };

/// Whether the score function reads arrays and also takes many registers, as it
/// does if they get gradients. A bias, unlike them, is read by the key's index.
inline bool worksOnTables(const AttentionWork &work) {
  return work.has(Trait::ScoreReads) && work.has(Trait::LongScore) &&
         !work.needsKeyIndices();
}

class BackwardGrid : public Schedule {
public:
  /// It takes the tokens in a tile.
  BackwardGrid(const AttentionWork &config, int64_t keys, int64_t queries)
      : config(config), keys(keys), queries(queries) {}

  Expr phaseCount(const Arguments &sizes) const final {
    if (!config.deterministic)
      return sizes.emitter().i64(1);
    return partsFor(
        sizes["batch"] * sizes["kv_heads"], kEvenBlocks,
        min(ceilDiv(sizes["keys"], keys), ceilDiv(sizes["queries"], queries)));
  }

  Expr blockCount(const Arguments &sizes, llvm::ArrayRef<Expr>) const final {
    Expr count = sizes["batch"] * sizes["kv_heads"];
    count = count * (config.deterministic ? phaseCount(sizes)
                                          : ceilDiv(sizes["keys"], keys));
    if (!config.deterministic && !config.writes)
      count = count * partsFor(count, kUnevenBlocks,
                               min(sizes["group"], sizes["heads"]));
    return select(min(sizes["queries"], sizes["keys"]) == 0, 0, count);
  }

protected:
  BackwardWork assign(const BackwardProgram &program, const Thread &own) const {
    Emitter &emit = own.emit;
    auto work = [&](Expr slice, Stripe heads, Stripe ownKeys,
                    Stripe ownQueries) -> BackwardWork {
      Expr batch = slice / own.size("kv_heads");
      Expr kvHead = slice % own.size("kv_heads");
      ThreadLayout layout;
      BackwardSteps group(program, own.arguments, layout, batch, kvHead);
      heads.first = heads.first + group.firstHead.to(slice.type());
      Expr endHead = group.endHead.to(slice.type());
      return {batch, heads, endHead, ownKeys, ownQueries, kvHead};
    };
    Expr slices = own.size("batch") * own.size("kv_heads");
    if (config.deterministic) {
      Expr stripes = own.blocks / slices, stripe = own.block % stripes;
      Expr met = (stripe + own.size(kPhase)) % stripes;
      return work(own.block / stripes, {emit.i32(0), emit.i32(1)},
                  {stripe * keys, stripes * keys},
                  {met * queries, stripes * queries});
    }

    Expr tiles = ceilDiv(own.size("keys"), keys);
    Expr shares = own.blocks / (slices * tiles);
    // The blocks of a share read the same Q and dO, and add to the same dQ.
    int64_t queryBytes =
        (config.headSize + config.valueSize) * bytesOf(config.type) +
        config.headSize * kWordBytes;
    Expr cached = kCacheBytes / queryBytes / own.size("queries") /
                  ceilDiv(min(own.size("group"), own.size("heads")), shares);
    // A causal mask leaves the first keys most work.
    auto [slice, turn] =
        slotOf(own.block, slices * shares, tiles, max(cached, 1));
    return work(slice / shares, {slice % shares, shares},
                {turn * keys, tiles * keys}, {emit.i32(0), emit.i32(queries)});
  }

  AttentionWork config;

private:
  /// Enough for each multiprocessor to even out long and short ones.
  static constexpr int64_t kUnevenBlocks = 1024;
  /// Stripes are alike, and each further one is another pass over dK and dV.
  static constexpr int64_t kEvenBlocks = 256;

  /// Into how many parts, up to `most`, to cut `blocks` to have `wanted`.
  static Expr partsFor(Expr blocks, int64_t wanted, Expr most) {
    return max(min((wanted - 1) / max(blocks, 1) + 1, most), 1);
  }

  int64_t keys, queries;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_BACKWARDGRID_H
