#include "Kernels/Attention/PairGrads.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

Expr relativeWeight(Expr score, Expr max) {
  return select(score >= max, 1, fastExp2(score - max, std::numbers::log2e));
}

RowTotals RowTotals::empty(Emitter &emit) {
  return {emit.f32(-kInfinity), emit.f32(0), emit.f32(0)};
}

RowTotals RowTotals::load(Pointer place) {
  return {place.load(0), place.load(1), place.load(2)};
}

void RowTotals::store(Pointer place) const {
  for (auto [index, value] : llvm::enumerate(values()))
    place.store(index, value.to(place.element));
}

// Where one side has all of the weight, the mean is exactly that side's.
RowTotals RowTotals::join(const RowTotals &other) const {
  Type type = sum.type();
  Expr top = kernels::max(max, other.max);
  auto weigh = [&](const RowTotals &side) {
    return side.sum.to(type) * relativeWeight(side.max, top).to(type);
  };
  Expr own = weigh(*this), others = weigh(other), total = own + others;
  Expr joined = mean * (own / total) + other.mean.to(type) * (others / total);
  return {top, total, select(total == 0, 0, joined)};
}

std::vector<Parameter> PairConfig::withTotals(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  SmallVector<Parameter> all = {{"totals", Input}, {"parts", Integer}};
  if (sinks)
    all.push_back({"sinks", Input});
  if (sinks && !alibi)
    all.push_back({"total_heads", Integer});
  llvm::append_range(all, own);
  return parametersWith(all);
}

PairHead::PairHead(const PairConfig &config, const Slice &slice)
    : BackwardHead(config, slice), config(config),
      queries(tokensOf(arguments, "q", batch)),
      keys(tokensOf(arguments, "kv", batch)),
      kvHead(kvHeadOf(arguments, head)) {}

Expr PairHead::isReal() const {
  return (batch < arguments["real_batch"]) & (head < arguments["real_heads"]);
}

Address PairHead::ofKey(const std::string &name, Expr key) const {
  return stridedRows(arguments, name, name, config.type, batch, kvHead, key);
}

Pointer PairHead::totalsOf(Expr query, Operand part) const {
  Expr slice = (part * arguments["batch"] + batch) * arguments["heads"] + head;
  return arguments.buffer("totals", scale.type()) +
         (slice * arguments["queries"] + query) * 3;
}

Expr PairHead::product(Expr query, Expr key) const {
  return dotRows(q(query).pointer(), ofKey("k", key).pointer(),
                 key.emitter().i64(config.headSize));
}

Expr PairHead::weightGrad(Expr query, Expr key) const {
  return dotRows(dout(query).pointer(), ofKey("v", key).pointer(),
                 key.emitter().i64(config.valueSize));
}

PairHead::Row PairHead::rowOf(Expr query) const {
  Emitter &emit = query.emitter();
  auto fromTotals = [&]() -> Exprs {
    auto addPart = [&](Expr part, const Exprs &known) {
      return RowTotals::of(known)
          .join(RowTotals::load(totalsOf(query, part)))
          .values();
    };
    RowTotals all = RowTotals::of(emit.loop(
        0, arguments["parts"], 1, RowTotals::empty(emit).values(), addPart));
    Expr isEmpty = all.sum == 0;
    if (config.sinks)
      all = all.join(
          {perHead(arguments, "sinks", head), emit.f32(1), emit.f32(0)});
    return {all.max, select(isEmpty, 0, all.sum), all.mean - lseGrads(query)};
  };
  auto fromLse = [&]() -> Exprs {
    Terms own = terms({queries, query});
    return {own.shift, select(isReal() & own.contributes, emit.f32(1), 0),
            own.delta};
  };
  Exprs row = emit.choose(isLarge(query), fromTotals, fromLse);
  return {query, row[0], row[1], row[2]};
}

PairHead::Grads PairHead::gradsOf(const Row &row, Expr key) const {
  Emitter &emit = key.emitter();
  Pairs both = pair(row.query, key);
  auto zeros = [&] { return Exprs(4, emit.f32(0)); };
  auto compute = [&] {
    Weights weights = weigh(both, product(row.query, key), [&](Expr score) {
      return select(score == -kInfinity, 0,
                    relativeWeight(score, row.max) / row.sum);
    });
    auto finish = [&]() -> Exprs {
      Gradients grads =
          differentiate(both, weights, weightGrad(row.query, key), row.delta,
                        /*full=*/emit.boolean(false));
      return {weights.applied, grads.products * scale, grads.terms,
              config.alibiGrad ? slopeGrads(both, grads) : emit.f32(0)};
    };
    return emit.choose(weights.softmax != 0, finish, zeros);
  };
  Exprs all =
      emit.choose(maySee(row.query, key) & (row.sum != 0), compute, zeros);
  return {all[0], all[1], all[2], all[3]};
}

} // namespace meshattn::kernels
