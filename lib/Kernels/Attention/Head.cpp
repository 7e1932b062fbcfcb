#include "Kernels/Attention/Head.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels {

Expr perHead(const Arguments &arguments, StringRef name, Expr head) {
  auto clamp = [&](Expr own) {
    Expr global = max(arguments["head_offset"] + own, 0);
    return min(global, arguments["total_heads"] - 1);
  };
  return Address(arguments.buffer(name, head.emitter().getF32Type()))
      .at(map(clamp, head))
      .read();
}

Expr tokensOf(const Arguments &arguments, StringRef side, Expr batch) {
  Emitter &emit = batch.emitter();
  auto own = [&](StringRef what) { return arguments[(side + what).str()]; };
  return named(
      (side + "_tokens").str(),
      emit.make<tile::TokensOp>(own("_tags"), own("_bounds"),
                                min(batch, own("_tag_rows") - 1),
                                arguments[side == "q" ? "queries" : "keys"]));
}

Expr kvHeadOf(const Arguments &arguments, Expr head) {
  // On a GPU, dividing an i64 is a call.
  Expr global = Slice{arguments, head, head}.globalHead();
  global = global / arguments["group"].to(global.type());
  // A padded query head maps past the last KV head, and may read any.
  Expr local = global.to(head.type()) - arguments["kv_head_offset"];
  return named("kv_head", max(min(local, arguments["kv_heads"] - 1), 0));
}

Address stridedRows(const Arguments &arguments, StringRef name,
                    const std::string &strides, Type element, Expr batch,
                    Expr head, Expr tokens) {
  return Address(arguments.buffer(name, element))
      .at(batch, arguments[strides + "_batch_stride"])
      .at(head, arguments[strides + "_head_stride"])
      .at(tokens, arguments[strides + "_token_stride"]);
}

Address denseRows(Pointer tensor, std::array<Expr, 3> place, Expr count,
                  Expr heads, int64_t size) {
  auto [batch, head, tokens] = place;
  Expr stride = heads * size;
  return Address(tensor)
      .at(batch, count * stride)
      .at(head, count.emitter().i64(size))
      .at(tokens, stride);
}

Head::Head(const AttentionConfig &config, const Slice &slice)
    : Slice(slice), shared(config) {
  Type f32 = batch.emitter().getF32Type();
  scale = arguments["scale"].to(f32);
  if (config.alibi)
    slope = perHead(arguments, "alibi_slopes", head);
  if (config.softcap) {
    cap = arguments["softcap"].to(f32);
    capScale = scale / cap;
  }
  if (config.dropout)
    dropout.emplace(slice);
}

Address Head::statistic(StringRef name, Expr tokens, Expr count) const {
  return Address(arguments.buffer(name, scale.type()))
      .at(map([&](Expr own) { return batch * arguments["heads"] + own; }, head),
          count)
      .at(tokens);
}

Expr Head::distances(const Pairs &pairs) const {
  // The one difference that overflows, 2^31, keeps its size.
  return map(
      [&](Expr query, Expr key) { return abs((query - key).to(scale.type())); },
      pairs.queries.position(), pairs.keys.position());
}

Head::Scores Head::score(const Pairs &pairs, Expr products,
                         bool withSlopes) const {
  Scores scores;
  if (shared.softcap) {
    auto saturate = [&](Expr product) {
      return product.emitter().make<math::TanhOp>((product * capScale).value());
    };
    products = map(saturate, products);
    if (withSlopes)
      scores.capSlopes = map([](Expr t) { return fma(t, -t, 1); }, products);
  }
  Expr &values = scores.values;
  values =
      map([&](Expr x) { return x * (shared.softcap ? cap : scale); }, products);

  auto addBias = [&](Expr score, Expr bias) {
    bias = bias.to(scale.type());
    // A bias of -inf hides even a key whose product is NaN.
    return select(bias == -kInfinity, 0, score) + bias;
  };
  if (shared.bias)
    values = map(
        addBias, values,
        pairs.elements("bias", arguments.buffer("bias", shared.bias)).read());
  auto penalize = [](Expr score, Expr distance, Expr own) {
    return fma(distance, -own, score);
  };
  if (shared.alibi)
    values = map(penalize, values, distances(pairs), slope);
  if (shared.scoreFunction) {
    Exprs both = mapAll({values, globalBatch(), globalHead(),
                         pairs.queries.position(), pairs.keys.position()},
                        [&](const Exprs &given) {
                          return shared.scoreFunction->apply(given, withSlopes);
                        });
    values = both.front();
    scores.functionSlopes = both.back();
  }
  return scores;
}

Expr Head::hide(const Pairs &pairs, Expr scores, Expr full,
                function_ref<Expr()> unmasked) const {
  auto masked = [&] {
    return Exprs{shared.visibility.hide(pairs, unmasked ? unmasked() : scores)};
  };
  if (matchPattern(full.value(), m_Zero()))
    return masked()[0];
  return scores.emitter().choose(
      full, [&] { return Exprs{scores}; }, masked)[0];
}

} // namespace meshattn::kernels
