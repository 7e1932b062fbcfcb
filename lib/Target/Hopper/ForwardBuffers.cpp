#include "Target/Hopper/ForwardBuffers.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

/// The planner runs at most one item ahead, or it would claim work that another
/// block could start sooner.
constexpr int64_t kItemStages = 2;
constexpr int64_t kItemWords = 5;
/// Enough to hide a search through the bounds of a long row.
constexpr int64_t kStepStages = 8;

ForwardPlan::ForwardPlan(const AttentionWork &config,
                         const ForwardTiling &tiling)
    : queryStage(
          tiling.queries *
          SharedTile::pitchOf(
              config.type, std::max(config.headSize,
                                    config.finalizes ? config.valueSize : 0))),
      bytes(tiling.queryStages * queryStage) {
  auto take = [&](int64_t size) {
    return std::exchange(
        bytes, bytes + llvm::divideCeilSigned(size, Mbarrier::kBytes) *
                           Mbarrier::kBytes);
  };
  int64_t ring = tiling.stages * tiling.keys;
  k = take(ring * SharedTile::pitchOf(config.type, config.headSize));
  v = take(ring * SharedTile::pitchOf(config.type, config.valueSize));
  queryTags = take(TagTable::bytesOf(tiling.queryStages * tiling.queries,
                                     config.needsQueryIndices()));
  keyTags = take(TagTable::bytesOf(ring, config.needsKeyIndices()));
  itemWords = take(kItemStages * kItemWords * kWordBytes);
  stepWords = take(kStepStages * kWordBytes);
  keyStepWords = take(tiling.stages * kWordBytes);
  items = take(Pipeline::bytesOf(kItemStages));
  steps = take(Pipeline::bytesOf(kStepStages));
  queries = take(Pipeline::bytesOf(tiling.queryStages));
  keys = take(Pipeline::bytesOf(tiling.stages));
  values = take(Pipeline::bytesOf(tiling.stages));
  landing = take(Mbarrier::kBytes);
}

ForwardBuffers::ForwardBuffers(const ForwardProgram &config,
                               const ForwardTiling &tiling, Pointer scratch)
    : config(config), tiling(tiling), plan(config, tiling), scratch(scratch),
      items(scratch + plan.items, kItemStages),
      steps(scratch + plan.steps, kStepStages),
      queries(scratch + plan.queries, tiling.queryStages),
      keys(scratch + plan.keys, tiling.stages),
      values(scratch + plan.values, tiling.stages),
      landing{scratch + plan.landing} {}

void ForwardBuffers::initialize() const {
  constexpr int64_t kLoaders = 3;
  int64_t consumers = tiling.roles().consumerWarps();
  items.initialize(1, kLoaders + consumers);
  steps.initialize(1, 2);
  for (const Pipeline &tiles : {queries, keys, values})
    tiles.initialize(1, consumers);
  landing.initialize(1);
}

Exprs ForwardBuffers::readItems(ArrayRef<Expr> initial,
                                function_ref<Exprs(Expr, Exprs)> body) const {
  Emitter &emit = scratch.address.emitter();
  // The cursor goes last among the values.
  Exprs carried(initial);
  carried.push_back(emit.i32(0));
  return emit.loopWhile(
      carried,
      [&](const Exprs &held) {
        items.wait(held.back());
        return item(held.back()).state != int{Item::kEnd};
      },
      [&](Exprs held) {
        Expr cursor = held.pop_back_val();
        Exprs next = body(cursor, held);
        items.release(cursor);
        // Were the elected lane's branch the turn's last, LLVM would send both
        // sides to the loop's head, and ptxas would take the warp for
        // divergent.
        syncWarp(emit);
        next.push_back(items.next(cursor));
        return next;
      });
}

Pointer ForwardBuffers::words(int64_t offset) const {
  return (scratch + offset).as(scratch.address.emitter().getI32Type());
}

Pointer ForwardBuffers::itemWords(Expr cursor) const {
  return words(plan.itemWords) + items.stage(cursor) * kItemWords;
}

Item ForwardBuffers::item(Expr cursor) const {
  Pointer own = itemWords(cursor);
  return {{own.load(0), own.load(1), own.load(2)}, own.load(3), own.load(4)};
}

void ForwardBuffers::setWork(Expr cursor, const Assignment &work,
                             Expr kvHead) const {
  int64_t index = 0;
  for (Expr word : {work.batch, work.head, work.firstQuery, kvHead})
    itemWords(cursor).store(index++, word);
}

void ForwardBuffers::setState(Expr cursor, Item::State state) const {
  itemWords(cursor).store(kItemWords - 1, cursor.emitter().i32(state));
}

Pointer ForwardBuffers::step(Expr cursor) const {
  return words(plan.stepWords) + steps.stage(cursor);
}

Pointer ForwardBuffers::keyStep(Expr cursor) const {
  return words(plan.keyStepWords) + keys.stage(cursor);
}

TagTable ForwardBuffers::keyTags(Expr cursor, Team team) const {
  bool hasIndices = config.needsKeyIndices();
  return {scratch + plan.keyTags +
              keys.stage(cursor) * TagTable::bytesOf(tiling.keys, hasIndices),
          team, tiling.keys, hasIndices};
}

TagTable ForwardBuffers::queryTags(Expr cursor, Team team) const {
  bool hasIndices = config.needsQueryIndices();
  return {scratch + plan.queryTags +
              queries.stage(cursor) *
                  TagTable::bytesOf(tiling.queries, hasIndices),
          team, tiling.queries, hasIndices};
}

SharedTile ForwardBuffers::q(Expr cursor) const {
  return {scratch + queries.stage(cursor) * plan.queryStage, config.type,
          tiling.queries, config.headSize, tile::Form::Panels};
}

SharedTile ForwardBuffers::k(Expr cursor) const {
  return SharedTile::inPanels(scratch + plan.k, config.type, tiling.keys,
                              config.headSize)[keys.stage(cursor)];
}

SharedTile ForwardBuffers::v(Expr cursor) const {
  return SharedTile::inPanels(scratch + plan.v, config.type, tiling.keys,
                              config.valueSize)[values.stage(cursor)];
}

SharedTile ForwardBuffers::out(Expr cursor) const {
  return {scratch + queries.stage(cursor) * plan.queryStage, config.type,
          tiling.queries, config.valueSize, tile::Form::Panels};
}

} // namespace meshattn::kernels::gpu::hopper
