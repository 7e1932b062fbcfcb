//===- Forward.cpp - The forward schedule for mma.sync --------------------===//
//
// A block takes one tile of queries of one head. It lists the tiles of keys
// that it can see, and then keeps two buffers in turn busy and filling:
//
//   products    Q K(i)     P V(i)     Q K(i+1)   P V(i+1)
//   cp.async    V(i)       K(i+1)     V(i+1)     K(i+2)
//
// One barrier stands between columns. It both publishes the buffer that has
// filled and frees the one that was read.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Gpu/Forward.h"

#include "Kernels/Gpu/Backend.h"
#include "Kernels/Gpu/Warp.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// What a block may have on sm_86 and sm_89, the least of any supported GPU.
constexpr int64_t kMaxSharedBytes = 99 << 10;
/// How many bytes of K and V the running blocks should share in the L2 cache.
constexpr int64_t kCacheBytes = 16 << 20;
constexpr int64_t kWordBytes = 4;
/// The size of `Notes`, rounded up to keep what follows aligned.
constexpr int64_t kNoteWords = 8;

struct Tiling {
  /// The greatest head or value size that the registers have room for.
  int64_t maxSize;
  int64_t warps, warpRows, keys;

  int64_t queries() const { return warps * warpRows; }
  int64_t threads() const { return warps * kWarpSize; }
};

// In order of preference. With 32 rows a warp uses each operand that it loads
// twice, and two blocks of four warps share a multiprocessor. With more keys
// than these, ptxas spills.
constexpr Tiling kTensorCoreTilings[] = {
    {96, 4, 32, 64}, {128, 4, 32, 32}, {256, 8, 16, 64}, {256, 8, 16, 32}};
constexpr Tiling kFmaTilings[] = {
    {64, 4, 32, 32}, {256, 8, 16, 32}, {256, 4, 16, 32}, {256, 4, 16, 16}};

/// A token's staged tags are its position, its segment and perhaps its index,
/// in a vector of a size that one instruction can move.
constexpr int64_t kShortTags = 2, kLongTags = 4;

int64_t keyTagFields(const ForwardConfig &config) {
  return config.needsKeyIndices() ? kLongTags : kShortTags;
}

/// Offsets in shared memory. Q is at 0, and at the end the output is.
struct SharedPlan {
  SharedPlan(const ForwardConfig &config, const Tiling &tiling) {
    int64_t keyPitch = SharedTile::pitchOf(config.type, config.headSize);
    int64_t valuePitch = SharedTile::pitchOf(config.type, config.valueSize);
    k = tiling.queries() * keyPitch;
    v = k + tiling.keys * keyPitch;
    queryTags = v + tiling.keys * valuePitch;
    keyTags = queryTags + tiling.queries() * kShortTags * kWordBytes;
    notes = keyTags + tiling.keys * keyTagFields(config) * kWordBytes;
    visits = notes + kNoteWords * kWordBytes;
    counts = visits + tiling.threads() * kWordBytes;
    bytes = std::max(counts + tiling.warps * kWordBytes,
                     config.finalizes ? tiling.queries() * valuePitch : 0);
  }

  int64_t k, v, queryTags, keyTags, notes, visits, counts, bytes;
};

Tiling tilingFor(const ForwardConfig &config) {
  return *llvm::find_if(
      config.type.isF32() ? kFmaTilings : kTensorCoreTilings,
      [&](const Tiling &tiling) {
        return std::max(config.headSize, config.valueSize) <= tiling.maxSize &&
               SharedPlan(config, tiling).bytes <= kMaxSharedBytes;
      });
}

/// A block's batch row, head and first query, as i32.
struct Assignment {
  Expr batch, head, firstQuery;
};

/// Heads are taken in sections whose K and V fit in the cache together. In a
/// section the last queries go first, since a causal mask leaves them most
/// work.
Assignment assign(const ForwardConfig &config, const Tiling &tiling,
                  const Entry &entry) {
  Emitter &emit = entry.block.emitter();
  auto size = [&](StringRef name) {
    return entry.arguments[name].to(emit.getI32Type());
  };
  int64_t keyBytes = (config.headSize + config.valueSize) *
                     config.type.getIntOrFloatBitWidth() / 8;
  Expr cached = max(kCacheBytes / keyBytes / max(size("keys"), 1), 1);
  Expr allHeads = size("batch") * size("heads");
  Expr section = min(cached.to(emit.getI64Type()) * entry.arguments["group"],
                     allHeads.to(emit.getI64Type()))
                     .to(emit.getI32Type());

  Expr tiles = ceilDiv(size("queries"), tiling.queries());
  Expr firstHead = entry.block / (section * tiles) * section;
  Expr place = entry.block - firstHead * tiles;
  Expr width = min(section, allHeads - firstHead);
  Expr head = firstHead + place % width;
  return {head / size("heads"), head % size("heads"),
          (tiles - 1 - place / width) * tiling.queries()};
}

/// What a block needs only before and after its main loop. The loop has no
/// register to spare, so this waits in shared memory.
struct Notes {
  static Notes read(Pointer words) {
    return {{words.load(0), words.load(1), words.load(2)},
            {words.load(3), words.load(4), words.load(5), words.load(6)}};
  }
  void write(Pointer words) const {
    int64_t index = 0;
    for (Expr word :
         {work.batch, work.head, work.firstQuery, queries.minPosition,
          queries.maxPosition, queries.minSegment, queries.maxSegment})
      words.store(index++, word);
  }

  Assignment work;
  Bounds queries;
};

/// A visible tile of keys, in a word: its first key, and flags in the low bits.
struct Visit {
  static constexpr int64_t kPartial = 1, kPadded = 2;

  static Visit of(Expr firstKey, Expr isPartial, Expr isPadded) {
    Type i32 = firstKey.type();
    return {firstKey | isPartial.to(i32) * kPartial |
            isPadded.to(i32) * kPadded};
  }
  Expr firstKey() const { return word & ~(kPartial | kPadded); }
  Expr isPartial() const { return (word & kPartial) != 0; }
  Expr isPadded() const { return (word & kPadded) != 0; }

  Expr word;
};

/// What a thread carries from one tile of keys to the next.
struct Running {
  Tile accumulator;
  SoftmaxState softmax;

  Exprs values() const {
    Exprs all = accumulator.values();
    all.append(softmax.values());
    return all;
  }
  Running with(ArrayRef<Expr> values) const {
    return {accumulator.with(values),
            softmax.with(values.drop_front(accumulator.values().size()))};
  }
};

class Block {
public:
  Block(Emitter &emit, const Entry &entry, const ForwardConfig &config,
        const Tiling &tiling)
      : emit(emit), arguments(entry.arguments), config(config), tiling(tiling),
        plan(config, tiling), scratch(entry.scratch),
        team{entry.thread, tiling.threads()},
        work(assign(config, tiling, entry)),
        warp(entry.thread, tiling.warpRows, config.type), head(headOf(work)),
        q(scratch, config.type, tiling.queries(), config.headSize),
        k(scratch + plan.k, config.type, tiling.keys, config.headSize),
        v(scratch + plan.v, config.type, tiling.keys, config.valueSize) {}

  void run();

private:
  Expr listVisits(Expr firstKey);
  Running attend(Running state, Expr index, Expr count);
  Tile weigh(SoftmaxState &state, const Tile &scores) const;
  void finish(const Running &state);

  ForwardHead headOf(const Assignment &which) const {
    Type i64 = emit.getI64Type();
    return {config, arguments, warp, which.batch.to(i64), which.head.to(i64)};
  }
  Pointer words(int64_t offset) const {
    return (scratch + offset).as(emit.getI32Type());
  }
  Expr countOf(const Tokens &tokens) const {
    return tokens.count().to(emit.getI32Type());
  }
  Visit visitAt(Expr index) const { return {words(plan.visits).load(index)}; }
  void fetchKeys(Expr index, Expr count);

  Expr readTags(const Tokens &tokens, Expr first, int64_t fields);
  void stageTags(int64_t offset, Expr tags, Expr condition);
  Tags stagedTags(int64_t offset, const Coordinates &tokens, int64_t fields);

  Emitter &emit;
  const Arguments &arguments;
  const ForwardConfig &config;
  Tiling tiling;
  SharedPlan plan;
  Pointer scratch;
  Team team;
  Assignment work;
  Warp warp;
  ForwardHead head;
  SharedTile q, k, v;
};

void Block::run() {
  Bounds queryBounds = head.queries.bounds(work.firstQuery, tiling.queries());
  q.fetch(team, head.q, head.queries, work.firstQuery,
          queryBounds.minSegment < 0);
  stageTags(plan.queryTags, readTags(head.queries, work.firstQuery, kShortTags),
            team.thread < tiling.queries());
  emit.when(team.thread == 0,
            [&] { Notes{work, queryBounds}.write(words(plan.notes)); });
  mlir::gpu::BarrierOp::create(emit);

  Running state{config.accumulates
                    ? warp.load(head.acc, config.valueSize, work.firstQuery,
                                countOf(head.queries))
                    : warp.zeros(config.valueSize),
                head.start(warp.rows(work.firstQuery))};
  auto attendToList = [&](Expr firstKey, const Exprs &before) {
    Expr count = listVisits(firstKey);
    fetchKeys(emit.i32(0), count);
    return emit.loop(0, count, 1, before, [&](Expr index, const Exprs &held) {
      return attend(state.with(held), index, count).values();
    });
  };
  finish(state.with(emit.loop(0, countOf(head.keys), team.size * tiling.keys,
                              state.values(), attendToList)));
}

/// Each thread classes one of the tiles from `firstKey` on, and the visible
/// ones are listed in order. Returns how many there are.
Expr Block::listVisits(Expr firstKey) {
  Notes notes = Notes::read(words(plan.notes));
  Expr ownKey = firstKey + team.thread * tiling.keys;
  Bounds keyBounds = headOf(notes.work).keys.bounds(ownKey, tiling.keys);
  TileClass pair = head.classify(notes.queries, keyBounds);

  Expr lane = team.thread % kWarpSize, ownWarp = team.thread / kWarpSize;
  Expr ballot =
      emit.make<NVVM::VoteSyncOp>(emit.getI32Type(), emit.i32(-1), pair.visible,
                                  NVVM::VoteSyncKind::ballot);
  auto countBits = [&](Expr bits) {
    return emit.make<math::CtPopOp>(bits.value());
  };
  emit.when(lane == 0,
            [&] { words(plan.counts).store(ownWarp, countBits(ballot)); });
  mlir::gpu::BarrierOp::create(emit);

  Expr place = countBits(ballot & ((1 << lane) - 1));
  Expr total = emit.i32(0);
  for (int64_t other = 0; other < tiling.warps; ++other) {
    Expr count = words(plan.counts).load(other);
    place = place + select(other < ownWarp, count, 0);
    total = total + count;
  }
  emit.when(pair.visible, [&] {
    Visit visit = Visit::of(ownKey, !pair.full, keyBounds.minSegment < 0);
    words(plan.visits).store(place, visit.word);
  });
  mlir::gpu::BarrierOp::create(emit);
  return total;
}

void Block::fetchKeys(Expr index, Expr count) {
  emit.when(index < count, [&] {
    Visit visit = visitAt(index);
    k.fetch(team, head.k, head.keys, visit.firstKey(), visit.isPadded());
  });
}

Running Block::attend(Running state, Expr index, Expr count) {
  Visit visit = visitAt(index);
  awaitCopies(emit);
  v.fetch(team, head.v, head.keys, visit.firstKey(), visit.isPadded());
  // Tags also arrive under the first product, if this tile needs them.
  int64_t fields = keyTagFields(config);
  Expr bringsTags = (visit.isPartial() | config.scoresNeedTags()) &
                    (team.thread < tiling.keys);
  Exprs tags = emit.choose(
      bringsTags,
      [&] { return Exprs{readTags(head.keys, visit.firstKey(), fields)}; },
      [&] {
        return Exprs{emit.constant(withLanes(emit.getI32Type(), fields), 0)};
      });
  Tile products = warp.dot(q, k);
  stageTags(plan.keyTags, tags[0], bringsTags);

  awaitCopies(emit);
  fetchKeys(index + 1, count);
  auto staged = [&] {
    return std::pair{
        stagedTags(plan.queryTags, warp.rows(emit.i32(0)), kShortTags),
        stagedTags(plan.keyTags, warp.columns(tiling.keys), fields)};
  };
  Tile scores = head.score(products, warp.rows(work.firstQuery), staged,
                           !visit.isPartial());
  Tile correction =
      head.softmax.raise(state.softmax, head.softmax.peak(scores));
  Tile earlier = warp.rescale(state.accumulator, correction);
  state.accumulator = warp.accumulate(earlier, weigh(state.softmax, scores), v);
  return state;
}

/// `Softmax::weigh`, for 16 keys at a time. Left alone, ptxas puts off the row
/// sums until the end, and spills to keep their terms. So one score of each
/// slice has zero times the sum so far added to it.
Tile Block::weigh(SoftmaxState &state, const Tile &scores) const {
  constexpr unsigned kSlice = 4;
  SmallVector<Tile> slices;
  for (unsigned first = 0; first < scores.columns(); first += kSlice) {
    Tile slice(scores.rows(), kSlice, [&](unsigned row, unsigned column) {
      Expr score = scores.at(row, first + column);
      return first > 0 && column == 0 ? fma(state.sum.at(row), 0, score)
                                      : score;
    });
    slices.push_back(head.softmax.weigh(state, slice));
  }
  return {scores.rows(), scores.columns(), [&](unsigned row, unsigned column) {
            return slices[column / kSlice].at(row, column % kSlice);
          }};
}

void Block::finish(const Running &state) {
  Assignment noted = Notes::read(words(plan.notes)).work;
  ForwardHead steps = headOf(noted);
  // Q is still on its way if no key was visible.
  awaitCopies(emit);
  SoftmaxState total = steps.finish(state.softmax, warp.rows(noted.firstQuery));
  Tile output = steps.output(total, state.accumulator);
  Expr end = countOf(head.queries);
  if (!config.finalizes) {
    warp.store(output, steps.result, config.valueSize, noted.firstQuery, end);
    return;
  }
  SharedTile staged(scratch, config.type, tiling.queries(), config.valueSize);
  warp.stage(output, staged);
  mlir::gpu::BarrierOp::create(emit);
  staged.write(team, steps.result, noted.firstQuery, end);
}

/// The tags of this thread's token in the tile from `first` on, as a vector.
Expr Block::readTags(const Tokens &tokens, Expr first, int64_t fields) {
  bool isLong = fields == kLongTags;
  Tags tags = tokens.tags({Tile::of(first + team.thread)}, isLong);
  SmallVector<Value> all = {tags.position.at(0), tags.segment.at(0)};
  if (isLong)
    all.resize(fields, tags.index.at(0));
  return emit.make<vector::FromElementsOp>(withLanes(emit.getI32Type(), fields),
                                           all);
}

void Block::stageTags(int64_t offset, Expr tags, Expr condition) {
  emit.when(condition, [&] {
    words(offset).store(team.thread * tags.lanes(), tags,
                        tags.lanes() * kWordBytes);
  });
}

Tags Block::stagedTags(int64_t offset, const Coordinates &tokens,
                       int64_t fields) {
  auto load = [&](Expr token) {
    return words(offset).load(token * fields, fields, fields * kWordBytes);
  };
  Tile tags = map(load, tokens.indices);
  auto field = [&](int64_t index) {
    return map([&](Expr all) { return all.lane(index); }, tags);
  };
  return {field(0), field(1), fields == kLongTags ? field(2) : Tile()};
}

} // namespace

Resources forwardResources(const ForwardConfig &config, const Target &) {
  Tiling tiling = tilingFor(config);
  return {static_cast<unsigned>(tiling.threads()),
          static_cast<unsigned>(SharedPlan(config, tiling).bytes)};
}

int64_t forwardBlockCount(const ForwardConfig &config, const Target &,
                          IntegerLookup integer) {
  return integer("batch") * integer("heads") *
         llvm::divideCeilSigned(integer("queries"),
                                tilingFor(config).queries());
}

OwningOpRef<ModuleOp> generateForward(MLIRContext *context,
                                      const Kernel &kernel,
                                      const ForwardConfig &config,
                                      const Target &target) {
  return buildKernel(context, kernel, forwardResources(config, target),
                     [&](Emitter &emit, const Entry &entry) {
                       Block(emit, entry, config, tilingFor(config)).run();
                     });
}

} // namespace meshattn::kernels::gpu
