//===- Backward.cpp - The backward schedule for mma.sync ------------------===//
//
// A block keeps one tile of K and V in shared memory, and its dK and dV in
// registers. For each head it lists the tiles of queries that see those keys,
// and takes each in two parts, with a barrier before either:
//
//   products    S' = K Q'   dP' = V dO'   dV += P' dO  |  dK += dS' Q
//                                                      |  dQ' += K' dS'
//   cp.async    Q(i+1), into the other of two buffers  |  dO(i+1)
//
// Scores are transposed (') so that a warp's rows are keys. P' and dS' then go
// into its dV and dK without leaving its registers, and only dQ needs the other
// warps' dS'. Where a key's dK and dV are too wide for one warp, two share it,
// and P' also goes through shared memory, at the cost of a third barrier.
//
// Above size 256, the warps that share a key also share the depth of S' and
// dP'. They add up their shares through shared memory, after which each has all
// of P' and dS'. To make room, V stays in registers and Q has one buffer:
//
//   products    S'   dP'  |  dV   dK  |  dQ'
//   cp.async              |           |  Q(i+1)   dO(i+1)
//
//===----------------------------------------------------------------------===//

#include "Target/Ampere/Ampere.h"
#include "Target/Ampere/Products.h"
#include "Target/Gpu/BackwardGrid.h"
#include "Target/Gpu/TokenTable.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

struct Tiling {
  int64_t threads() const { return warps * kWarpSize; }
  int64_t listCapacity() const { return std::min(threads(), 4 * kWarpSize); }
  /// How many ways the queries of a tile of dQ are dealt out. The warps that
  /// share a query cover one line of K at a time, so none reads past the end of
  /// its rows.
  int64_t queryWays(Type type) const {
    return queries == kSquare
               ? 1
               : std::max<int64_t>(warps / (panelWidth(type) / kStep), 1);
  }
  /// How many warps share the depth of a score.
  int64_t depthWays() const { return isWide ? ways : 1; }
  /// How many warps have different scores of a key.
  int64_t scoreWays() const { return isWide ? 1 : ways; }

  /// The greatest sum of head and value size that the registers have room for.
  int64_t maxSizes;
  int64_t warps, keys, queries;
  /// How many warps share a key.
  int64_t ways;
  /// Whether it leaves no registers for anything but causal and window masks.
  bool isTight = false;
  bool isWide = false;
};

// In order of preference. Twice the keys make half the traffic to dQ, and with
// 32 keys a warp uses each operand that it loads twice.
constexpr Tiling kTensorCoreTilings[] = {{128, 4, 128, 32, 1, /*isTight=*/true},
                                         {128, 8, 128, 64, 1},
                                         {256, 8, 128, 32, 1},
                                         {512, 8, 64, 32, 2},
                                         {512, 8, 64, 16, 2}};
constexpr Tiling kFmaTilings[] = {{128, 4, 64, 32, 1},
                                  {256, 4, 32, 32, 2},
                                  {512, 4, 32, 16, 2},
                                  {512, 2, 16, 16, 2}};

// For every size above kMaxHeadSize.
constexpr Tiling kWideTensorCoreTiling = {0, 8, 32, 16, 4, false, true};
constexpr Tiling kWideFmaTiling = {0, 8, 16, 8, 8, false, true};

/// How far a block has come.
struct Cursor {
  Expr firstKey;
  /// Where the list of queries starts.
  Expr head, firstQuery;
  /// An i1: whether any query has seen the keys.
  Expr hasKeys;
};

struct Buffers {
  SharedTile scores(int64_t count) {
    return memory.tile(config.type, tiling.keys, tiling.queries, count,
                       tile::Form::Narrow);
  }
  SharedTile rowsOf(int64_t tokens, int64_t width, int64_t count = 1) {
    return memory.dealtTile(config.type, tokens, width, tiling.depthWays(),
                            count);
  }
  /// On its way to registers, V passes through the room of what follows it.
  SharedTile queries() {
    if (tiling.isWide)
      memory.bytes -= v.rows * v.pitch;
    return rowsOf(tiling.queries, config.headSize, tiling.isWide ? 1 : 2);
  }
  Shares shares() {
    return {memory, tiling.isWide ? tiling.keys : 0, tiling.queries,
            tiling.ways};
  }
  SharedMemory &pastKeys() {
    memory.bytes = std::max(memory.bytes, keyBytes);
    return memory;
  }

  const AttentionWork &config;
  const Tiling &tiling;
  SharedMemory memory = {};
  SharedTile k = rowsOf(tiling.keys, config.headSize);
  SharedTile v = rowsOf(tiling.keys, config.valueSize);
  int64_t keyBytes = memory.bytes;
  SharedTile qs = queries();
  SharedTile dout = rowsOf(tiling.queries, config.valueSize);
  SharedTile stagedGrads = scores(1),
             stagedWeights = scores(tiling.scoreWays() > 1);
  Shares scoreShares = shares(), gradShares = shares();
  TokenTable terms{pastKeys(), tiling.queries, kLendsRows + 1};
  TagTable queryTags{memory, tiling.queries, config.needsQueryIndices()};
  TagTable keyTags{memory, tiling.keys, config.needsKeyIndices()};
  Noted<BackwardWork> work{memory};
  Noted<Cursor> progress{memory};
  WorkList list{memory, tiling.listCapacity()};
};

class Block : Thread, Buffers {
public:
  Block(const Entry &entry, const BackwardProgram &program,
        const Tiling &tiling)
      : Thread{entry}, Buffers{program, tiling, {scratch}}, program(program) {}

  void run(const BackwardWork &assigned) {
    emit.when(thread == 0, [&] { work.write(assigned); });
    startAt(assigned, assigned.keys.first);
    if (!config.deterministic)
      return takeKeys();
    auto next = [&] {
      takeKeys();
      BackwardWork own = work.read();
      startAt(own, cursor().firstKey + own.keys.step);
    };
    carry().loopWhile([&] { return cursor().firstKey < size("keys"); }, next);
  }

private:
  Cursor cursor() const {
    Cursor at = progress.read();
    return {at.firstKey, at.head, at.firstQuery, at.hasKeys != 0};
  }

  void moveTo(const Cursor &next) const {
    barrier(emit);
    emit.when(thread == 0, [&] { progress.write(next); });
    barrier(emit);
  }

  void startAt(const BackwardWork &own, Expr firstKey) const {
    moveTo({firstKey, own.heads.first, own.queries.first, emit.boolean(false)});
  }

  /// Moves past a list of `count` tiles.
  void advance(Expr count) const {
    Cursor at = cursor();
    BackwardWork own = work.read();
    Expr next = at.firstQuery + own.queries.step * tiling.listCapacity();
    Expr stays = next < size("queries");
    moveTo({at.firstKey, select(stays, at.head, at.head + own.heads.step),
            select(stays, next, own.queries.first), at.hasKeys | (count > 0)});
  }

  BackwardSteps group() const {
    BackwardWork own = work.read();
    return {program, arguments, warp, own.batch, own.kvHead};
  }

  /// Keys that no query sees, as in half the steps of a causal ring, are not
  /// read, and nothing is added to their gradients.
  void takeKeys() {
    dk = keyPatch.zeros();
    dv = valuePatch.zeros();
    auto hasHeads = [&] { return cursor().head < work.read().endHead; };
    carry(dk, dv).loopWhile(hasHeads, [&] {
      Cursor at = cursor();
      BackwardSteps head = group().ofHead(at.head);
      Expr count = listQueries(head, at);
      walk(head, count);
      advance(count);
    });

    emit.when(cursor().hasKeys | static_cast<bool>(config.writes), [&] {
      BackwardSteps head = group();
      Expr firstKey = cursor().firstKey;
      addKeyGrads(keyPatch, head.keyGrads(dk), head.dk(), firstKey);
      addKeyGrads(valuePatch, dv, head.dv(), firstKey);
    });
  }

  /// Returns how many tiles are listed, and brings the keys for the first ever.
  Expr listQueries(const BackwardSteps &head, Cursor at) const {
    Expr own = at.firstQuery + thread * work.read().queries.step;
    Bounds queries = head.queries.bounds(own, tiling.queries);
    Bounds keys = head.keys.bounds(at.firstKey, tiling.keys);
    Expr count = list.fill(team, own, queries, head.classify(queries, keys));
    emit.when((count > 0) & !at.hasKeys, [&] {
      k.fetch(team, head.k, head.keys, at.firstKey, keys.minSegment < 0);
      keyTags.copy(thread, head.keys, at.firstKey);
    });
    emit.when((count > 0) & ((!at.hasKeys) | tiling.isWide), [&] {
      v.fetch(team, head.v, head.keys, at.firstKey, keys.minSegment < 0);
    });
    return count;
  }

  void walk(const BackwardSteps &head, Expr count) {
    // K and V have just been sent for.
    auto cap = [&] {
      awaitCopies(emit);
      capNonFinite(scratch.as(config.type), keyBytes, kChunkBytes, thread,
                   team.size);
    };
    LeftFactor values = v;
    if (tiling.isWide) {
      emit.when(count > 0, cap);
      barrier(emit);
      values = keep(valuePatch, v, config.type);
      barrier(emit);
    }
    fetchQueries(head, emit.i32(0), count);
    fetchCotangents(head, emit.i32(0), count, [] {});
    if (!tiling.isWide)
      emit.when((count > 0) & !cursor().hasKeys, cap);
    if (program.sumsKeyTerms)
      keyTerms = Fragment::filled(dk.rows(), 1, emit.f32(0));
    carry(dk, dv, keyTerms).loop(0, count, 1, [&](Expr index) {
      // Tables leave no registers for what is the same in every step.
      BackwardSteps own =
          worksOnTables(config) ? group().ofHead(cursor().head) : head;
      tiling.isWide ? wideStep(own, values, index, count)
                    : step(own, index, count);
    });
    if (program.sumsKeyTerms)
      emit.when(count > 0, [&] { addKeyTerms(); });
  }

  void step(const BackwardSteps &head, Expr index, Expr count) {
    Visit visit = list[index];
    SharedTile q = qs[index & 1];
    awaitCopies(emit);
    clearEmptyRows(q);
    fetchQueries(head, index + 1, count);
    auto [weights, grads] = differentiate(
        head, visit, [&] { return multiply(scorePatch, k, transposed(q)); },
        [&] { return multiply(scorePatch, v, transposed(dout)); });
    scorePatch.stage(grads, stagedGrads);
    bool isShared = tiling.ways > 1;
    if (isShared) {
      scorePatch.stage(weights, stagedWeights);
      barrier(emit);
    }
    dv = multiply(valuePatch, isShared ? stagedWeights : LeftFactor(weights),
                  dout, dv);

    barrier(emit);
    fetchCotangents(head, index + 1, count, [&] {
      // The additions to dQ drain under the last product.
      addQueryGrads(head, visit);
      dk =
          multiply(keyPatch, isShared ? stagedGrads : LeftFactor(grads), q, dk);
    });
  }

  void wideStep(const BackwardSteps &head, const LeftFactor &values, Expr index,
                Expr count) {
    Visit visit = list[index];
    awaitCopies(emit);
    clearEmptyRows(qs);
    scoreShares.put(team, multiplyShare(scorePatch, k, transposed(qs),
                                        keyPatch.columnStrip));
    gradShares.put(team, multiplyShare(scorePatch, values, transposed(dout),
                                       valuePatch.columnStrip));

    barrier(emit);
    auto [weights, grads] = differentiate(
        head, visit, [&] { return scoreShares.total(team, scorePatch); },
        [&] { return gradShares.total(team, scorePatch); });
    emit.when(isFirstWay, [&] { scorePatch.stage(grads, stagedGrads); });
    dv = multiply(valuePatch, weights, dout, dv);
    dk = multiply(keyPatch, grads, qs, dk);

    barrier(emit);
    fetchQueries(head, index + 1, count);
    fetchCotangents(head, index + 1, count,
                    [&] { addQueryGrads(head, visit); });
  }

  /// The registers have room for only so many of dQ's columns at once.
  void addQueryGrads(const BackwardSteps &head, Visit visit) const {
    int64_t most = tiling.isWide ? 128 : config.headSize;
    for (int64_t first = 0; first < config.headSize; first += most) {
      int64_t count = std::min(most, config.headSize - first);
      Patch patch(team, count, tiling.queries, tiling.queryWays(config.type));
      patch = patch.trimmed();
      Fragment sums = multiply(
          patch, transposed(k.slice(tile::Side::Columns, first, count)),
          stagedGrads);
      Rows dq = head.dq();
      patch.store(head.queryGrads(sums), {dq.first + first, dq.stride},
                  visit.first(), size("queries"), Put::Add,
                  /*transposed=*/true);
    }
  }

  /// Returns P' and dS', given what finds S' and dP', and adds to the gradients
  /// of the scores' other terms.
  std::pair<Fragment, Fragment>
  differentiate(const BackwardSteps &head, Visit visit,
                function_ref<Fragment()> scores,
                function_ref<Fragment()> weightGrads) {
    Coordinates places = scorePatch.columns(emit.i32(0));
    Coordinates rows{scorePatch.columns(visit.first()).indices.transposed()};
    auto tags = [&](bool ofQueries, tile::Plane plane) {
      return (ofQueries ? queryTags.read(places, plane)
                        : keyTags.read(scorePatch.rows(emit.i32(0)), plane))
          .transposed();
    };
    auto term = [&](QueryTerm which) {
      return terms.readFloats(places, which).transposed();
    };
    Fragment products = scores().transposed();
    BackwardSteps pair =
        head.weigh(rows, tags, products, term(kShift), !visit.isPartial());
    products = weightGrads().transposed();
    auto grads = pair.differentiate(rows, products, term(kDelta));
    if (program.sumsKeyTerms)
      keyTerms =
          keyTerms + reduceRows(grads.keyTerms.transposed(), std::plus());
    return {grads.weights.transposed(), grads.products.transposed()};
  }

  /// Warps that share a key take turns, so that its sum has one order.
  void addKeyTerms() const {
    Cursor at = cursor();
    Pointer target = group().ofHead(at.head).keySums();
    Fragment keys = scorePatch.rows(at.firstKey).indices;
    Expr ownTurn = thread / (team.size / tiling.ways);
    Fragment sums = map(
        [&](Expr own) { return warp.reduceAcrossThreads(own, std::plus()); },
        keyTerms);
    emit.loop(emit.i32(0), tiling.scoreWays(), 1, [&](Expr turn) {
      for (auto [key, sum] : zip_equal(keys.values(), sums.values()))
        emit.when(warp.leadsRow(emit) & (turn == ownTurn) &
                      (key < size("keys")),
                  [&] { reduceInto(target + key, sum); });
      barrier(emit);
    });
  }

  void addKeyGrads(const Patch &patch, const Fragment &grads,
                   const Rows &target, Expr first) const {
    Expr end = size("keys");
    auto alone = [&] {
      patch.store(patch.load(target, first, end) + grads, target, first, end);
    };
    if (config.writes)
      patch.store(grads, target, first, end);
    else if (config.deterministic)
      alone();
    else
      emit.when(work.read().heads.step == 1, alone,
                [&] { patch.store(grads, target, first, end, Put::Add); });
  }

  void fetchQueries(const BackwardSteps &head, Expr index, Expr count) const {
    emit.when(index < count, [&] {
      Visit visit = list[index];
      (tiling.isWide ? qs : qs[index & 1])
          .fetch(team, head.q, head.queries, visit.first(), visit.isPadded());
    });
  }

  /// Brings dO, the terms and any tags for entry `index`, under `meanwhile`.
  void fetchCotangents(const BackwardSteps &head, Expr index, Expr count,
                       function_ref<void()> meanwhile) const {
    Expr exists = index < count;
    Visit visit{emit.i32(0)};
    carry(visit.word).when(exists, [&] { visit = list[index]; });
    emit.when(exists, [&] {
      dout.fetch(team, head.dout, head.queries, visit.first(),
                 visit.isPadded());
    });
    PendingRow writeTags = queryTags.fetch(
        thread, exists & (visit.isPartial() | config.alwaysNeedsTags()),
        head.queries, visit.first());
    PendingRow writeTerms = terms.fetchAlways(thread, exists, [&](Expr place) {
      auto own = head.terms({Fragment::of(visit.first() + place)});
      return Exprs{own.shift.at(0), own.delta.at(0),
                   own.lendsRows.at(0).to(place.type())};
    });
    meanwhile();
    writeTerms();
    writeTags();
  }

  /// The bounds do not tell which queries lend no rows, which may be NaN.
  void clearEmptyRows(const SharedTile &q) const {
    auto isEmpty = [&](Expr place) {
      return terms.readWords({Fragment::of(place)}, kLendsRows).at(0) == 0;
    };
    // Each warp looks at every query, so all reach the barrier or none.
    Expr lane = thread % std::min(tiling.queries, kWarpSize);
    Expr found = isEmpty(lane);
    for (int64_t first = kWarpSize; first < tiling.queries; first += kWarpSize)
      found = found | isEmpty(lane + first);
    emit.when(inAnyLane(found), [&] {
      q.clear(team, isEmpty);
      dout.clear(team, isEmpty);
      barrier(emit);
    });
  }

  const BackwardProgram &program;
  Team team{thread, tiling.threads()};
  /// The warps that have different scores.
  Team scorers{tiling.isWide ? thread % (team.size / tiling.ways) : thread,
               team.size / tiling.depthWays()};
  Expr isFirstWay = tiling.isWide ? thread < scorers.size : Expr();
  Warp warp{thread, config.type, isFirstWay};
  /// Of S', dK and dV.
  Patch scorePatch =
      Patch(scorers, tiling.keys, tiling.queries, tiling.scoreWays()).trimmed();
  Patch keyPatch{team, tiling.keys, config.headSize, tiling.ways};
  Patch valuePatch{team, tiling.keys, config.valueSize, tiling.ways};
  /// The last is this thread's share of its keys' further sums, if any.
  Fragment dk, dv, keyTerms;
};

class Backward final : public BackwardGrid {
public:
  Backward(const AttentionWork &work, const Tiling &tiling)
      : BackwardGrid(work, tiling.keys, tiling.queries), tiling(tiling) {}

  Resources resources() const override {
    return {tiling.threads(), Buffers{config, tiling}.memory.bytes};
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    auto across = [&](int64_t ways, bool transposed) {
      return inWarps(op, tiling.warps / ways, ways, transposed);
    };
    Attribute shared = inShared(op, tile::Form::Rows),
              sums = across(tiling.ways, false);
    return BackwardProgram(op).assignLayouts(
        {tiling.queries, tiling.keys, across(tiling.ways, true), sums, sums,
         across(tiling.queryWays(config.type), true),
         inShared(op, tile::Form::Rows, tiling.isWide ? 1 : 2), shared, shared,
         shared,
         /*holdsKeys=*/tiling.scoreWays() == 1});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    allowAllRegisters(entry.emit);
    BackwardProgram program(op);
    Block(entry, program, tiling).run(assign(program, {entry}));
  }

private:
  Tiling tiling;
};

} // namespace

std::unique_ptr<Schedule> ampere::scheduleBackward(const AttentionWork &work) {
  if (work.widest() > kMaxHeadSize)
    return std::make_unique<Backward>(
        work, work.type.isF32() ? kWideFmaTiling : kWideTensorCoreTiling);
  using enum Trait;
  bool isPlain = !work.has(LongScore | AlwaysTags | MaskReads | LongMask);
  int64_t sizes = llvm::alignToPowerOf2(work.headSize, kStep) +
                  llvm::alignToPowerOf2(work.valueSize, kStep);
  for (const Tiling &tiling :
       work.type.isF32() ? ArrayRef(kFmaTilings) : ArrayRef(kTensorCoreTilings))
    if (sizes <= tiling.maxSizes && (isPlain || !tiling.isTight) &&
        (tiling.queries <= 32 || !worksOnTables(work)) &&
        Buffers{work, tiling}.memory.bytes <= kMaxSharedBytes)
      return std::make_unique<Backward>(work, tiling);
  llvm_unreachable("the last tiling takes any size up to kMaxHeadSize");
}

} // namespace meshattn::kernels::gpu
