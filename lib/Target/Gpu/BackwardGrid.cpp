#include "Target/Gpu/BackwardGrid.h"

#include "Kernels/Attention/Backward.h"
#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// Enough for each multiprocessor to even out long and short ones.
constexpr int64_t kUnevenBlocks = 1024;
/// Stripes are alike, and each further one is another pass over dK and dV.
constexpr int64_t kEvenBlocks = 256;

/// Into how many parts, up to `most`, to cut `blocks` to have `wanted`.
static int64_t partsFor(int64_t blocks, int64_t wanted, int64_t most) {
  int64_t parts = llvm::divideCeilSigned(wanted, std::max<int64_t>(blocks, 1));
  return std::max<int64_t>(std::min(parts, most), 1);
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

int64_t BackwardGrid::phaseCount(IntegerLookup integer) const {
  if (!config.deterministic)
    return 1;
  return partsFor(
      integer("batch") * integer("kv_heads"), kEvenBlocks,
      std::min(llvm::divideCeilSigned(integer("keys"), keys),
               llvm::divideCeilSigned(integer("queries"), queries)));
}

int64_t BackwardGrid::blockCount(IntegerLookup integer) const {
  if (integer("queries") == 0 || integer("keys") == 0)
    return 0;
  int64_t slices = integer("batch") * integer("kv_heads");
  if (config.deterministic)
    return slices * phaseCount(integer);
  int64_t tiles = slices * llvm::divideCeilSigned(integer("keys"), keys);
  if (config.writes)
    return tiles;
  return tiles * partsFor(tiles, kUnevenBlocks,
                          std::min(integer("group"), integer("heads")));
}

BackwardWork BackwardGrid::assign(const Entry &entry) const {
  Emitter &emit = entry.block.emitter();
  Type i32 = emit.getI32Type(), i64 = emit.getI64Type();
  auto size = [&](StringRef name) { return entry.arguments[name].to(i32); };
  auto work = [&](Expr slice, Stripe heads, Stripe ownKeys,
                  Stripe ownQueries) -> BackwardWork {
    Expr batch = slice / size("kv_heads"), kvHead = slice % size("kv_heads");
    auto [first, end] =
        BackwardHead::group(entry.arguments, batch.to(i64), kvHead.to(i64));
    heads.first = heads.first + first.to(i32);
    return {batch, kvHead, heads, end.to(i32), ownKeys, ownQueries};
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
