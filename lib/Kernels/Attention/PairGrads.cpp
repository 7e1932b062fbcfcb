#include "Kernels/Attention/PairGrads.h"

#include "Kernels/Attention/Softmax.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

Expr relativeWeight(const Layout &layout, Expr score, Expr max) {
  return select(score >= max, 1, layout.exp2(score - max, std::numbers::log2e));
}

void addTo(Pointer sums, Expr terms) {
  Expr earlier = sums.load(0, terms.lanes()).to(terms.elementType());
  sums.store(0, (earlier + terms).to(sums.element));
}

RowTotals RowTotals::empty(Emitter &emit) {
  return {emit.f32(kMinusInfinity), emit.f32(0), emit.f32(0)};
}

Pointer RowTotals::place(const BackwardHead &head, Expr query, Operand part) {
  const Arguments &arguments = head.arguments;
  Expr slice =
      (part * arguments["batch"] + head.batch) * arguments["heads"] + head.head;
  return arguments.buffer("totals", query.emitter().getF32Type()) +
         (slice * arguments["queries"] + query) * 3;
}

RowTotals RowTotals::load(Pointer place) {
  return {place.load(0), place.load(1), place.load(2)};
}

void RowTotals::store(Pointer place) const {
  for (auto [index, value] : llvm::enumerate(values()))
    place.store(index, value.to(place.element));
}

// Where one side has all of the weight, the mean is exactly that side's.
RowTotals RowTotals::join(const Layout &layout, const RowTotals &other) const {
  Type type = sum.type();
  Expr top = kernels::max(max, other.max);
  auto weigh = [&](const RowTotals &side) {
    return side.sum.to(type) * relativeWeight(layout, side.max, top).to(type);
  };
  Expr own = weigh(*this), others = weigh(other), total = own + others;
  Expr joined = mean * (own / total) + other.mean.to(type) * (others / total);
  return {top, total, select(total == 0, 0, joined)};
}

std::string BackwardPass::name() const {
  return kind.str() + config.suffix() + (config.sinks ? "_sinks" : "");
}

std::vector<Parameter> BackwardPass::withTotals(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  SmallVector<Parameter> all = {{"totals", Input}, {"parts", Integer}};
  if (config.sinks)
    all.push_back({"sinks", Input});
  if (config.sinks && !config.alibi)
    all.push_back({"total_heads", Integer});
  llvm::append_range(all, own);
  return config.parametersWith(all);
}

BackwardPass::Row BackwardPass::rowOf(const BackwardHead &head,
                                      Expr query) const {
  Emitter &emit = query.emitter();
  auto fromTotals = [&]() -> Exprs {
    auto addPart = [&](Expr part, const Exprs &known) {
      RowTotals next = RowTotals::load(RowTotals::place(head, query, part));
      return RowTotals::of(known).join(head.layout, next).values();
    };
    RowTotals all =
        RowTotals::of(emit.loop(0, head.arguments["parts"], 1,
                                RowTotals::empty(emit).values(), addPart));
    Expr isEmpty = all.sum == 0;
    if (config.sinks)
      all = all.join(head.layout, {perHead(head.arguments, "sinks", head.head),
                                   emit.f32(1), emit.f32(0)});
    return {all.max, select(isEmpty, 0, all.sum),
            all.mean - head.lseGrads({Fragment::of(query)}).at(0)};
  };
  auto fromLse = [&]() -> Exprs {
    BackwardHead::Terms terms = head.terms({Fragment::of(query)});
    Expr adds = head.isReal() & head.contributes(query);
    return {terms.shift.at(0), select(adds, emit.f32(1), 0), terms.delta.at(0)};
  };
  Exprs row =
      emit.choose(head.isReal() & head.isLarge(query), fromTotals, fromLse);
  return {query, row[0], row[1], row[2]};
}

Expr BackwardPass::product(const BackwardHead &head, const Span &span,
                           Expr query, Expr key) const {
  return span.dot(head.q[query], head.k[key],
                  key.emitter().i64(config.headSize));
}

Expr BackwardPass::weightGrad(const BackwardHead &head, const Span &span,
                              Expr query, Expr key) const {
  return span.dot(head.dout[query], head.v[key],
                  key.emitter().i64(config.valueSize));
}

BackwardPass::PairGrads BackwardPass::gradsOf(const BackwardHead &head,
                                              const Span &span, const Row &row,
                                              Expr key) const {
  Emitter &emit = key.emitter();
  Expr query = row.query;
  Coordinates rows{Fragment::of(query)}, columns{Fragment::of(key)};
  auto tags = [&] { return head.tags(rows, columns); };
  auto zeros = [&] { return Exprs(4, emit.f32(0)); };
  auto weigh = [&](Expr score) {
    return select(score == kMinusInfinity, 0,
                  relativeWeight(head.layout, score, row.max) / row.sum);
  };
  auto compute = [&] {
    BackwardHead::Weights weights = head.weigh(
        Fragment::of(product(head, span, query, key)), weigh, rows, tags);
    auto differentiate = [&]() -> Exprs {
      BackwardHead::Gradients grads = head.differentiate(
          weights, Fragment::of(weightGrad(head, span, query, key)),
          Fragment::of(row.delta));
      return {weights.applied.at(0), grads.products.at(0) * head.scale,
              grads.terms.at(0),
              config.alibiGrad ? head.slopeGrads(grads, rows, tags).at(0)
                               : emit.f32(0)};
    };
    return emit.choose(weights.softmax.at(0) != 0, differentiate, zeros);
  };
  TileClass pair =
      head.classify(head.queries.bounds(query, 1), head.keys.bounds(key, 1));
  Exprs all = emit.choose(pair.visible & (row.sum != 0), compute, zeros);
  return {all[0], all[1], all[2], all[3]};
}

} // namespace meshattn::kernels
