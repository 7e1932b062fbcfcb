#include "Target/Hopper/BackwardBlock.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

void Feed::initialize(const Roles &roles) const {
  copies.initialize(/*writers=*/1, roles.consumerWarps());
  checks.initialize(kGroupWarps, roles.consumerWarps());
}

void Note::write(Stop stop) const {
  Pointer words = start.as(stop.head.type());
  words.store(0, stop.visit.word);
  words.store(1, stop.head);
}

Stop Note::read() const {
  Expr words =
      start.as(start.address.emitter().getI32Type()).load(0, 2, Stop::kBytes);
  return {{uniform(words.lane(0))}, uniform(words.lane(1))};
}

BackwardBlock::BackwardBlock(const Entry &entry, const BackwardProgram &config,
                             const BackwardTiling &tiling)
    : emit(entry.block.emitter()), entry(entry), config(config), tiling(tiling),
      plan(config, tiling), grid{config, tiling.keys, tiling.queries},
      k(entry.scratch, config.type, tiling.keys, plan.headWidth,
        tile::Form::Panels),
      v(entry.scratch + plan.v, config.type, tiling.keys, plan.valueWidth,
        tile::Form::Panels),
      q(entry.scratch + plan.q, config.type, tiling.queries, plan.headWidth,
        tile::Form::Panels),
      dout(entry.scratch + plan.dout, config.type, tiling.queries,
           plan.valueWidth, tile::Form::Panels),
      keyFeed(entry.scratch + plan.keyBarriers, 1),
      queryFeed(entry.scratch + plan.queryBarriers, tiling.stages),
      cotangentFeed(entry.scratch + plan.cotangentBarriers,
                    tiling.cotangentStages) {}

Expr BackwardBlock::size(StringRef name) const {
  return entry.arguments[name].to(emit.getI32Type());
}

void BackwardBlock::initialize(const Roles &roles) const {
  for (const Feed &feed : {keyFeed, queryFeed, cotangentFeed})
    feed.initialize(roles);
  grid.assign(config, entry).write(entry.scratch + plan.work);
}

BackwardWork BackwardBlock::work() const {
  return BackwardWork::read(entry.scratch + plan.work);
}

Note BackwardBlock::note(Expr stage, Team team) const {
  Pointer start = entry.scratch + plan.notes + stage * plan.noteBytes;
  return {start,
          {start + plan.noteTerms, team, tiling.queries, kQueryTermCount},
          {start + plan.noteTags, team, tiling.queries,
           config.needsQueryIndices()}};
}

std::optional<TagTable> BackwardBlock::keyTags(Team team) const {
  if (!plan.stagesKeyTags)
    return std::nullopt;
  return TagTable(entry.scratch + plan.keyTags, team, tiling.keys,
                  config.needsKeyIndices());
}

void BackwardBlock::forEachKeyTile(
    const BackwardWork &work, ArrayRef<Expr> initial,
    function_ref<Exprs(Expr, Exprs)> body) const {
  if (config.deterministic)
    emit.loop(work.keys.first, size("keys"), work.keys.step, initial, body);
  else
    body(work.keys.first, Exprs(initial));
}

} // namespace meshattn::kernels::gpu::hopper
