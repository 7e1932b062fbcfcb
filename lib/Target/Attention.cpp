#include "Target/Attention.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::kernels {

AttentionWork::AttentionWork(Attribute work) {
  auto own = cast<AttentionWorkAttr>(work);
  type = own.getType();
  stored = own.getStored();
  writes = own.getWrites();
  headSize = own.getHeadSize();
  valueSize = own.getValueSize();
  traits = own.getTraits();
  accumulates = has(Trait::Accumulates);
  finalizes = has(Trait::Finalizes);
  deterministic = has(Trait::Deterministic);
  quantized = stored != type;
  strided = has(Trait::Strided);
}

Expr AttentionWork::usualRows(const Arguments &sizes) const {
  if (!has(Trait::Decodes))
    return sizes["queries"];
  return sizes["queries"] * min(sizes["group"], sizes["heads"]);
}

AttentionProgram::AttentionProgram(tile::KernelOp op)
    : AttentionWork(op.getWork()), op(op) {
  op.walk([&](Operation *inner) {
    llvm::TypeSwitch<Operation *>(inner)
        .Case([&](tile::ForOp loop) { held = loop; })
        .Case([&](tile::ForVisibleOp loop) { passing = loop; })
        .Case([&](tile::LoadOp load) { loads.push_back(load); })
        .Case([&](tile::DotOp dot) { dots.push_back(dot); })
        .Case([&](tile::ReduceOp reduce) { reductions.push_back(reduce); })
        .Case([&](tile::StoreOp store) { stores.push_back(store); });
  });
  if (dots.size() < 2)
    return;
  q = dots[0].getLeft().getDefiningOp<tile::LoadOp>();
  k = dots[0].getRight().getDefiningOp<tile::LoadOp>();
  v = dots[1].getRight().getDefiningOp<tile::LoadOp>();
}

LogicalResult AttentionProgram::require(bool isRight, StringRef pass) const {
  auto isOf = [](tile::LoadOp load, int64_t width, Type element) {
    return load && load.getIndices().size() >= 3 &&
           tile::shapeOf(load)[1] == width &&
           load.getType().getElementType() == element;
  };
  auto isInLoop = [&](tile::DotOp dot) {
    return dot->getParentOp() == passing;
  };
  if (isRight && held && passing && held->isAncestor(passing) &&
      llvm::all_of(dots, isInLoop) && isOf(q, headSize, type) &&
      isOf(k, headSize, stored) && isOf(v, valueSize, stored))
    return success();
  return op->emitOpError() << "does not have the loops, loads and products of "
                           << "the " << pass << " pass that its work states";
}

void AttentionProgram::assign(
    int64_t queries, int64_t keys, Attribute usual,
    ArrayRef<std::pair<Operation *, Attribute>> placed) const {
  DenseMap<Operation *, Attribute> layouts(placed.begin(), placed.end());
  auto size = [&](Operation *loop) {
    return (loop == held) == has(Trait::Differentiates) ? keys : queries;
  };
  tile::assignLayouts(
      op, {size, [&](Operation *one) { return layouts.lookup(one); }, usual});
}

AttentionSteps::AttentionSteps(const AttentionProgram &program,
                               const Arguments &arguments, const Layout &layout,
                               ArrayRef<Expr> point)
    : Scope(program.op, arguments, layout, point), shared(program) {
  runScalars(*program.held->getBlock());
  runScalars(program.held->getRegion(0).front());
  tile::ForVisibleOp loop = program.passing;
  bool holdsKeys = program.has(Trait::Differentiates);
  queryTokens = holdsKeys ? loop.getTokens() : loop.getHeld();
  queries = tokens(queryTokens);
  keys = tokens(holdsKeys ? loop.getHeld() : loop.getTokens());
  k = rows(program.k, program.stored);
  v = rows(program.v, program.stored);
}

TileClass AttentionSteps::classify(const Bounds &queryBounds,
                                   const Bounds &keyBounds) const {
  Exprs ends = queryBounds.values();
  ends.append(keyBounds.values());
  Exprs pair = flatten(Scope(*this).run(
      shared.passing->getRegion(1), llvm::map_to_vector(ends, Fragment::of)));
  return {pair[0], pair[1]};
}

void AttentionSteps::takeTagsFrom(const TagSource &tags) {
  if (tags)
    staged = [tags,
              own = queryTokens](Operation *op) -> std::optional<Fragment> {
      if (auto tag = dyn_cast<tile::TagOp>(op))
        return tags(tag.getTokens() == own, tag.getPlane());
      return std::nullopt;
    };
}

} // namespace meshattn::kernels
