//===- Backward.cpp - Attention's backward pass ---------------------------===//
//
// A tile of keys stays, with the sums of its gradients, while the queries of
// each head in its group pass.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Attention/BackwardHead.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "meshattn/Kernels/Splits.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

class Backward final : public Kernel {
public:
  explicit Backward(BackwardOp op) : config(BackwardConfig::of(op)) {}

  std::string name() const override { return "backward" + config.suffix(); }

  std::vector<Parameter> parameters() const override {
    using enum Parameter::Kind;
    SmallVector<Parameter> own = {{"dq", Output},
                                  {"dk", Output},
                                  {"dv", Output},
                                  {kPhase.str(), Integer}};
    if (config.biasGrad)
      own.push_back({"dbias", Output});
    if (config.alibiGrad)
      own.push_back({"dslopes", Output});
    return config.parametersWith(own);
  }

  Attribute work(MLIRContext *) const override {
    return config.work(bitEnumSet(Trait::Differentiates, Trait::Deterministic,
                                  config.deterministic),
                       config.type, config.writes);
  }

  Exprs extents(const Arguments &sizes) const override {
    return {sizes["batch"], sizes["kv_heads"]};
  }

  void build(const Arguments &arguments, ArrayRef<Expr> point) const override {
    Emitter &emit = point[0].emitter();
    Expr batch = named("b", point[0]), kvHead = named("kv_head", point[1]);
    Expr queries = tokensOf(arguments, "q", batch);
    Expr keys = tokensOf(arguments, "kv", batch);
    Expr scale = arguments["scale"].to(emit.getF32Type());
    auto [first, end] = realGroup(arguments, batch, kvHead);
    forTiles(tile::Side::Columns, arguments["keys"], {},
             [&](Expr columns, const Exprs &) {
               auto load = [&](const std::string &name, int64_t size) {
                 return named(name + "_tile",
                              stridedRows(arguments, name, name, config.type,
                                          batch, kvHead, columns)
                                  .load(size, {}, {}, /*finite=*/true));
               };
               Held held{{keys, named("columns", columns)},
                         load("k", config.headSize),
                         load("v", config.valueSize)};
               Exprs sums = emit.loop(
                   first, end, 1,
                   {splat(emit.f32(0), columns, config.headSize),
                    splat(emit.f32(0), columns, config.valueSize)},
                   [&](Expr head, const Exprs &before) {
                     bool fuses =
                         !config.type.isF32() && !config.altersScores();
                     return addHead(
                         {config, {arguments, batch, named("h", head)}, fuses},
                         queries, held, before);
                   });
               sums[0] = map([&](Expr sum) { return sum * scale; }, sums[0]);
               for (auto [name, sum] : llvm::zip(std::array{"dk", "dv"}, sums))
                 keyGrads(config, arguments, name, batch, kvHead, columns)
                     .store(sum, /*adds=*/!config.writes);
               return Exprs();
             });
  }

private:
  struct Held {
    TokenTile keys;
    Expr k, v;
  };

  /// Adds one head's terms to `sums`, which are dK and dV.
  Exprs addHead(const BackwardHead &head, Expr tokens, const Held &held,
                Exprs sums) const {
    Emitter &emit = tokens.emitter();
    if (config.alibiGrad)
      sums.push_back(splat(emit.f32(0), held.keys.indices));
    auto step = [&](TokenTile queries, Expr full, Exprs next) {
      Pairs pairs{head, queries, held.keys, /*holdsKeys=*/true};
      Expr rows = named("rows", queries.indices);
      BackwardHead::Terms terms = head.terms(queries);
      Expr q = named("q_tile",
                     head.q(rows).load(config.headSize, {}, terms.lendsRows));
      Expr dout = named("dout_tile", head.dout(rows).load(config.valueSize, {},
                                                          terms.lendsRows));

      BackwardHead::Weights weights = head.weigh(
          pairs, dot({.left = q, .right = held.k, .rightTransposed = true}),
          terms.shift, full);
      BackwardHead::Gradients grads = head.differentiate(
          pairs, weights,
          dot({.left = dout, .right = held.v, .rightTransposed = true}),
          terms.delta, full);
      if (config.biasGrad)
        head.addBiasGrads(pairs, grads.terms);

      next[1] = dot(
          {weights.applied, dout, next[1], {}, {}, /*leftTransposed=*/true});
      next[0] = dot({named("grads", grads.products),
                     q,
                     next[0],
                     {},
                     {},
                     /*leftTransposed=*/true});
      head.dq(rows).store(map([&](Expr sum) { return sum * head.scale; },
                              dot({grads.products, held.k})),
                          /*adds=*/true, terms.contributes);
      if (config.alibiGrad)
        next[2] = reduce(tile::Combiner::Sum, head.slopeGrads(pairs, grads),
                         tile::Side::Columns, next[2]);
      return next;
    };
    sums = forVisible(tokens, held.keys, {}, {},
                      std::bind_front(&Head::classify, &head), sums, step);
    if (config.alibiGrad)
      head.statistic("dslopes", held.keys.indices, head.arguments["keys"])
          .add(sums.pop_back_val(), /*contended=*/emit.boolean(false));
    return sums;
  }

  BackwardConfig config;
};

} // namespace

std::unique_ptr<Kernel> BackwardOp::getKernel() {
  return std::make_unique<Backward>(*this);
}

bool keysFillGpu(int64_t batch, int64_t keys, int64_t kvHeads) {
  // Four waves on an H100, so that the longest block is not the last to end.
  constexpr int64_t kBlocks = 512, kTileKeys = 128;
  return batch * kvHeads * llvm::divideCeilSigned(keys, kTileKeys) >= kBlocks;
}

} // namespace meshattn::kernels
