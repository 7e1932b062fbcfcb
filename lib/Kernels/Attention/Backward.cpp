// Attention's backward pass. A tile of keys stays, with the sums of its
// gradients, while the queries of each head in its group pass.

#include "Kernels/Attention/BackwardHead.h"

using namespace mlir;

namespace meshattn::kernels {

/// Adds one head's terms to `sums`, which are dK and dV.
static Exprs addHead(const BackwardHead &head, Expr queryTokens,
                     const TokenTile &keys, Expr k, Expr v, Exprs sums) {
  AttentionDeclaration op = head.op;
  if (op.getAlibiGrad())
    sums.push_back(splat(head.emit.f32(0), keys.indices));
  auto step = [&](TokenTile queries, Expr full, Exprs next) {
    Pairs pairs{queries, keys, /*holdsKeys=*/true};
    Expr rows = named("rows", queries.indices);
    BackwardHead::Terms terms = head.terms(queries);
    auto load = [&](const std::string &name, int64_t size) {
      Address from = head.rows(name, rows);
      return named(name + "_tile", from.load(size, {}, terms.lendsRows));
    };
    Expr q = load("q", op.getHeadSize());
    Expr dout = load("dout", op.getValueSize());

    Expr products = dot({.left = q, .right = k, .rightTransposed = true});
    auto weights = head.weigh(pairs, products, terms.shift, full);
    products = dot({.left = dout, .right = v, .rightTransposed = true});
    auto grads =
        head.differentiate(pairs, weights, products, terms.delta, full);
    if (op.getBiasGrad())
      head.addBiasGrads(pairs, grads.terms);
    head.addCaptureGrads(pairs, weights.scores, grads);

    auto addToKeys = [](Expr &sum, Expr by, Expr own) {
      sum = dot({.left = by, .right = own, .sum = sum, .leftTransposed = true});
    };
    addToKeys(next[1], weights.applied, dout);
    addToKeys(next[0], named("grads", grads.products), q);
    head.denseRows("dq", rows)
        .store(map(std::multiplies(), dot({grads.products, k}), head.scale),
               /*adds=*/true, terms.contributes);
    if (op.getAlibiGrad())
      next[2] = reduce(tile::Combiner::Sum, head.slopeGrads(pairs, grads),
                       tile::Side::Columns, next[2]);
    return next;
  };
  sums = forVisible(queryTokens, keys, {}, {},
                    std::bind_front(&Slice::classify, &head), sums, step);
  if (op.getAlibiGrad())
    head.statistic("dslopes", keys.indices, head.arguments["keys"])
        .add(sums.pop_back_val(), /*contended=*/head.emit.boolean(false));
  return sums;
}

static void backward(BackwardOp op, const Arguments &arguments,
                     ArrayRef<Expr> at) {
  Slice kv{op, arguments, named("b", at[0]), named("kv_head", at[1])};
  Expr queries = kv.tokens("q"), keys = kv.tokens("kv");
  Expr scale = arguments["scale"].to(kv.f32), zero = kv.emit.f32(0);
  auto [first, end] = realGroup(kv);
  forTiles(tile::Side::Columns, arguments["keys"], [&](Expr columns) {
    auto load = [&](const std::string &name, int64_t size) {
      Address from = kv.rows(name, columns);
      return named(name + "_tile", from.load(size, {}, {}, /*finite=*/true));
    };
    Expr k = load("k", op.getHeadSize()), v = load("v", op.getValueSize());
    Exprs sums = {splat(zero, columns, op.getHeadSize()),
                  splat(zero, columns, op.getValueSize())};
    sums = kv.emit.loop(first, end, 1, sums, [&](Expr h, const Exprs &before) {
      BackwardHead head(kv.withHead(named("h", h)), !op.getType().isF32());
      return addHead(head, queries, {keys, named("columns", columns)}, k, v,
                     before);
    });
    sums[0] = map(std::multiplies(), sums[0], scale);
    kv.denseRows("dk", columns).store(sums[0], /*adds=*/!op.getWrites());
    kv.denseRows("dv", columns).store(sums[1], /*adds=*/!op.getWrites());
  });
}

Kernel BackwardOp::getKernel() {
  Kernel kernel = attentionKernel(*this, "backward");
  addGradients(kernel.parameters.add(Parameter::Kind::Integer, {kPhase}),
               *this);
  if (getFinalizes() && !getType().isF32())
    kernel.parameters.add(Parameter::Kind::Output,
                          {"dq_sums", "dk_sums", "dv_sums"});
  kernel.extents = sizes({"batch", "kv_heads"});
  kernel.build = std::bind_front(backward, *this);
  return kernel;
}

bool keysFillGpu(int64_t batch, int64_t keys, int64_t kvHeads) {
  // Four waves on an H100, so that the longest block is not the last to end.
  constexpr int64_t kBlocks = 512, kTileKeys = 128;
  return batch * kvHeads * llvm::divideCeilSigned(keys, kTileKeys) >= kBlocks;
}

} // namespace meshattn::kernels
