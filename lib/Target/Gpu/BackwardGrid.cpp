#include "Target/Gpu/BackwardGrid.h"

#include "Target/Gpu/Warp.h"
#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// Enough for each multiprocessor to even out long and short ones.
constexpr int64_t kUnevenBlocks = 1024;
/// Stripes are alike, and each further one is another pass over dK and dV.
constexpr int64_t kEvenBlocks = 256;

/// Into how many parts, up to `most`, to cut `blocks` to have `wanted`.
static Expr partsFor(Expr blocks, int64_t wanted, Expr most) {
  return max(min((wanted - 1) / max(blocks, 1) + 1, most), 1);
}

BackwardWork BackwardWork::read(Pointer place) {
  Pointer words = place.as(place.address.emitter().getI32Type());
  return {words.load(0),
          words.load(8),
          {words.load(1), words.load(2)},
          words.load(3),
          {words.load(4), words.load(5)},
          {words.load(6), words.load(7)}};
}

static void writeWords(Pointer place, ArrayRef<Expr> words) {
  Type i32 = place.address.emitter().getI32Type();
  for (auto [index, word] : llvm::enumerate(words))
    place.as(i32).store(index, word.to(i32));
}

void BackwardWork::write(Pointer place) const {
  writeWords(place, {batch, heads.first, heads.step, endHead, keys.first,
                     keys.step, queries.first, queries.step, kvHead});
}

Cursor Cursor::startOf(const BackwardWork &work, Expr firstKey) {
  return {firstKey, work.heads.first, work.queries.first,
          work.batch.emitter().boolean(false)};
}

Cursor Cursor::read(Pointer place) {
  Pointer words = place.as(place.address.emitter().getI32Type());
  return {words.load(0), words.load(1), words.load(2), words.load(3) != 0};
}

void Cursor::write(Pointer place) const {
  writeWords(place, {firstKey, head, firstQuery, hasKeys});
}

Expr BackwardGrid::phaseCount(const Arguments &sizes) const {
  if (!config.deterministic)
    return sizes["keys"].emitter().i64(1);
  return partsFor(
      sizes["batch"] * sizes["kv_heads"], kEvenBlocks,
      min(ceilDiv(sizes["keys"], keys), ceilDiv(sizes["queries"], queries)));
}

Expr BackwardGrid::blockCount(const Arguments &sizes) const {
  Expr count =
      sizes["batch"] * sizes["kv_heads"] *
      (config.deterministic ? phaseCount(sizes) : ceilDiv(sizes["keys"], keys));
  if (!config.deterministic && !config.writes)
    count = count *
            partsFor(count, kUnevenBlocks, min(sizes["group"], sizes["heads"]));
  return select(min(sizes["queries"], sizes["keys"]) == 0, 0, count);
}

BackwardWork BackwardGrid::assign(const BackwardProgram &program,
                                  const Entry &entry) const {
  Emitter &emit = entry.block.emitter();
  Type i32 = emit.getI32Type();
  auto size = [&](StringRef name) { return entry.arguments[name].to(i32); };
  auto work = [&](Expr slice, Stripe heads, Stripe ownKeys,
                  Stripe ownQueries) -> BackwardWork {
    Expr batch = slice / size("kv_heads"), kvHead = slice % size("kv_heads");
    ThreadLayout layout;
    BackwardSteps group(program, entry.arguments, layout, batch, kvHead);
    heads.first = heads.first + group.firstHead.to(i32);
    return {batch, kvHead, heads, group.endHead.to(i32), ownKeys, ownQueries};
  };
  Expr slices = size("batch") * size("kv_heads");
  if (config.deterministic) {
    Expr stripes = entry.blocks / slices, own = entry.block % stripes;
    Expr met = (own + size(kPhase)) % stripes;
    return work(entry.block / stripes, {emit.i32(0), emit.i32(1)},
                {own * keys, stripes * keys},
                {met * queries, stripes * queries});
  }

  Expr tiles = ceilDiv(size("keys"), keys);
  Expr shares = entry.blocks / (slices * tiles);
  // The blocks of a share read the same Q and dO, and add to the same dQ.
  int64_t queryBytes = (config.headSize + config.valueSize) *
                           config.type.getIntOrFloatBitWidth() / 8 +
                       config.headSize * kWordBytes;
  Expr cached = kCacheBytes / queryBytes / size("queries") /
                ceilDiv(min(size("group"), size("heads")), shares);
  // A causal mask leaves the first keys most work.
  Slot slot = slotOf(entry.block, slices * shares, tiles, max(cached, 1));
  return work(slot.slice / shares, {slot.slice % shares, shares},
              {slot.turn * keys, tiles * keys},
              {emit.i32(0), emit.i32(queries)});
}

} // namespace meshattn::kernels::gpu
