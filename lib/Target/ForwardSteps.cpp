#include "Target/ForwardSteps.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {
/// What the loop carries, and the arguments of its region before those.
enum Carried : uint8_t { kAccumulator, kMax, kSum };
enum Argument : uint8_t { kColumns, kFull, kCarried };
} // namespace

ForwardProgram::ForwardProgram(tile::KernelOp op) : AttentionProgram(op) {
  if (passing && quantized)
    for (auto read : passing.getRegion().getOps<tile::ReadOp>())
      if (k && read.getIndices() == k.getIndices())
        scales.push_back(read);
}

LogicalResult ForwardProgram::assignLayouts(const Layouts &layouts) const {
  if (failed(require(
          dots.size() == 2 && reductions.size() == 2 && stores.size() == 1 &&
              loads.size() == (accumulates ? 4 : 3) &&
              scales.size() == (quantized ? 2 : 0) && passing &&
              passing->getNumResults() == 3 && tile::DotOp(dots[1]).getDecay(),
          "forward")))
    return failure();
  assign(layouts.rows, layouts.keys, layouts.sums,
         {{q, layouts.q}, {k, layouts.k}, {v, layouts.v}});
  if (layouts.weights)
    tile::convertLayout(dots[1]->getOpOperand(0), layouts.weights);
  return success();
}

ForwardSteps::ForwardSteps(const ForwardProgram &program,
                           const Arguments &arguments, const Layout &layout,
                           ArrayRef<Expr> point)
    : AttentionSteps(program, arguments, layout, point), program(program),
      arguments(arguments), point(point),
      loop(program.passing->getRegion(0).front()), products(program.dots[0]),
      mixed(program.dots[1]), peaks(program.reductions[0]),
      sums(program.reductions[1]), store(program.stores[0]) {
  rowCount = scalar(program.held->getOperand(0));
  kvHead = scalar(Terms(program.k).indices[1]);
  q = rows(program.q, program.type);
  if (program.accumulates)
    acc = rows(program.loads[1], emit.getF32Type());
  result = rows(store, store.getElement());
}

ForwardSteps ForwardSteps::at(const Coordinates &rows,
                              const TagSource &tags) const {
  ForwardSteps own = withTags(tags);
  own.bind(program.held->getRegion(0).getArgument(0), rows);
  visitUsedValuesDefinedAbove(*loop.getParent(), [&](OpOperand *use) {
    if (use->get().getDefiningOp() != program.q)
      own.coordinates(use->get());
  });
  return own;
}

ForwardSteps ForwardSteps::atKeys(const Coordinates &columns) const {
  ForwardSteps own = *this;
  own.bind(loop.getArgument(kColumns), columns);
  return own;
}

ForwardSteps ForwardSteps::withTags(const TagSource &tags) const {
  ForwardSteps own = *this;
  own.takeTagsFrom(tags);
  return own;
}

ForwardSteps ForwardSteps::withScale(unsigned which,
                                     const Fragment &scales) const {
  ForwardSteps own = *this;
  if (program.quantized)
    own.bind(program.scales[which]->getResult(0), scales);
  return own;
}

Coordinates ForwardSteps::queryIndices() const {
  return Scope(*this).coordinates(
      tile::ForVisibleOp(program.passing).getHeldIndices());
}

Pointer ForwardSteps::rowOf(const Terms &terms, Type element,
                            unsigned row) const {
  Scope own(*this);
  return own.start(terms, element) + own.offsets(terms).at(row);
}

Fragment
ForwardSteps::derive(Value wanted,
                     ArrayRef<std::pair<Value, Fragment>> given) const {
  Scope own(*this);
  for (const auto &[value, fragment] : given)
    own.bind(value, fragment);
  return own[wanted];
}

SoftmaxState ForwardSteps::initial() const {
  ValueRange first = tile::ForVisibleOp(program.passing).getInits();
  Expr leads = layout.leadsRow(emit);
  return {derive(first[kMax], {}),
          map([&](Expr sum) { return select(leads, sum, 0); },
              derive(first[kSum], {}))};
}

Fragment ForwardSteps::score(const Fragment &given, Expr full) const {
  return derive(peaks->getOperand(0),
                {{products->getResult(0), given},
                 {loop.getArgument(kFull), Fragment::of(full)}});
}

Fragment ForwardSteps::peak(const Fragment &scores,
                            const std::optional<Fragment> &earlier) const {
  auto maximum = [&](Expr a, Expr b) { return layout.maximum(a, b); };
  Fragment greatest = reduceRows(scores, maximum);
  return earlier ? map(maximum, greatest, *earlier) : greatest;
}

Fragment ForwardSteps::raise(SoftmaxState &state, const Fragment &peak) const {
  auto whole = [&](Expr share) {
    return layout.reduceAcrossThreads(
        share, [&](Expr a, Expr b) { return layout.maximum(a, b); });
  };
  return decay(state,
               derive(loop.back().getOperand(kMax),
                      {{peaks->getResult(0), map(whole, peak)},
                       {loop.getArgument(kCarried + +kMax), state.max}}));
}

Fragment ForwardSteps::raiseTo(SoftmaxState &state, const Fragment &max) const {
  return decay(state, peak(max, state.max));
}

Fragment ForwardSteps::decay(SoftmaxState &state, const Fragment &max) const {
  Fragment by = derive(tile::DotOp(mixed).getDecay(),
                       {{loop.getArgument(kCarried + +kMax), state.max},
                        {loop.back().getOperand(kMax), max}});
  state = {max, state.sum * by};
  return by;
}

Fragment ForwardSteps::weigh(SoftmaxState &state,
                             const Fragment &scores) const {
  Fragment weights =
      derive(sums->getOperand(0), {{peaks->getOperand(0), scores},
                                   {loop.back().getOperand(kMax), state.max}});
  state.sum = state.sum + reduceRows(weights, std::plus<Expr>());
  return weights;
}

Fragment ForwardSteps::apply(const Fragment &weights) const {
  return derive(mixed->getOperand(0), {{sums->getOperand(0), weights}});
}

SoftmaxState ForwardSteps::total(const SoftmaxState &state) const {
  auto whole = [&](Expr sum) {
    return layout.reduceAcrossThreads(sum, std::plus<Expr>());
  };
  return {state.max, map(whole, state.sum)};
}

ForwardSteps ForwardSteps::finish(const SoftmaxState &state,
                                  Expr writes) const {
  ForwardSteps own = *this;
  ValueRange last = program.passing->getResults();
  own.bind(last[kMax], state.max);
  own.bind(last[kSum], total(state).sum);
  // What `output` needs of each row.
  if (auto scaling =
          tile::StoreOp(store).getValue().getDefiningOp<tile::MapOp>())
    for (Value input : scaling.getInputs())
      if (input != last[kAccumulator])
        own.coordinates(input);
  Expr leads = layout.leadsRow(emit);
  emit.when(writes.value() ? leads & writes : leads, [&] {
    for (auto write : store->getBlock()->getOps<tile::WriteOp>())
      own.run(write);
  });
  return own;
}

Fragment ForwardSteps::output(const Fragment &accumulator) const {
  return derive(tile::StoreOp(store).getValue(),
                {{program.passing->getResult(kAccumulator), accumulator}});
}

std::optional<double> ForwardSteps::scoreLimit() const {
  auto fuses = [](tile::ExpOp exp) {
    return WalkResult(failure(exp.getFused()));
  };
  if (!layout.fusesScale() || !loop.walk(fuses).wasInterrupted())
    return std::nullopt;
  return program.type.isF16() ? 0x1p24 : 0x1p28;
}

} // namespace meshattn::kernels
