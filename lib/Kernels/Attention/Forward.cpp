//===- Forward.cpp - Attention's forward pass -----------------------------===//
//
// Decoding is the same program with other rows and other keys. Its rows are the
// (query, head) pairs that read one KV head, so that they share one read of it.
// Its keys are the slots of a cache, split among the points of the grid, each
// of which leaves a partial.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Attention/Head.h"
#include "Kernels/Attention/Softmax.h"
#include "Kernels/Cache/Cache.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "meshattn/Kernels/Splits.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// The local query heads that read one KV head, as i32. There may be none.
struct Group {
  /// This inverts `kvHeadOf`, which clamps.
  Group(const Arguments &arguments, Expr kvHead) {
    auto size = [&](StringRef name) {
      return arguments[name].to(kvHead.type());
    };
    auto firstReader = [&](Expr which) {
      Expr global = (size("kv_head_offset") + which) * size("group");
      return max(min(global - size("head_offset"), size("heads")), 0);
    };
    first = select(kvHead == 0, 0, firstReader(kvHead));
    Expr next = kvHead + 1;
    count = select(next == size("kv_heads"), size("heads"), firstReader(next)) -
            first;
  }

  Expr first, count;
};

class Forward final : public Kernel {
public:
  explicit Forward(ForwardOp op)
      : config(AttentionConfig::of(op)), sinks(op.getSinks()),
        accumulates(op.getAccumulates()), finalizes(op.getFinalizes()) {}
  explicit Forward(DecodeOp op)
      : config(AttentionConfig::of(op)), cache(CacheFormat::of(op)) {}

  std::string name() const override {
    return (cache ? "decode" : "forward") + config.sharedSuffix() +
           (sinks ? "_sinks" : "") + (accumulates ? "_resumed" : "") +
           (finalizes ? "" : "_partial") + (cache ? cache->formatSuffix() : "");
  }

  std::vector<Parameter> parameters() const override {
    using enum Parameter::Kind;
    std::vector<Parameter> own;
    if (sinks)
      own.push_back({"sinks", Input});
    if (sinks && !config.alibi)
      own.push_back({"total_heads", Integer});
    if (accumulates || !finalizes)
      for (const char *name : {"acc", "max", "sum"})
        own.push_back({name, finalizes ? Input : Output});
    if (finalizes)
      own.insert(own.end(), {{"out", Output}, {"lse", Output}});
    if (cache)
      own.push_back({"splits", Integer});
    return config.withShared(cache ? cache->withFormat(own, Input) : own);
  }

  Attribute work(MLIRContext *) const override {
    Trait own = bitEnumSet(Trait(), Trait::Accumulates, accumulates);
    own = bitEnumSet(own, Trait::Finalizes, finalizes);
    own = bitEnumSet(own, Trait::Decodes, bool(cache));
    own = bitEnumSet(own, Trait::Strided, cache && cache->strided);
    return config.work(own,
                       cache ? cache->storedType(config.type) : config.type,
                       /*writes=*/{});
  }

  Exprs extents(const Arguments &sizes) const override {
    if (cache)
      return {sizes["batch"], sizes["splits"], sizes["kv_heads"]};
    return {sizes["batch"], sizes["heads"]};
  }

  void build(const Arguments &arguments, ArrayRef<Expr> point) const override;

private:
  /// What the rows of one point of the grid share.
  struct Point {
    Expr batch, split, kvHead, queries, keys;
    function_ref<TileClass(Bounds, Bounds)> classify;
  };
  void attend(const Point &point, const Head &head, Expr rows) const;

  AttentionConfig config;
  std::optional<CacheFormat> cache;
  bool sinks = false, accumulates = false, finalizes = false;
};

void Forward::build(const Arguments &arguments, ArrayRef<Expr> point) const {
  Emitter &emit = point[0].emitter();
  Expr batch = named("b", point[0]), which = named("h", point.back());
  Expr queries = tokensOf(arguments, "q", batch);
  Expr keys = tokensOf(arguments, "kv", batch);
  auto classify = [&](Expr head, const Bounds &rows, const Bounds &columns) {
    return config.visibility.classify({arguments, batch, head}, rows, columns);
  };
  if (!cache) {
    Head head(config, {arguments, batch, which});
    Expr kvHead = kvHeadOf(arguments, which);
    forTiles(tile::Side::Rows, arguments["queries"], {},
             [&](Expr rows, const Exprs &) {
               attend({batch,
                       {},
                       kvHead,
                       queries,
                       keys,
                       std::bind_front(classify, which)},
                      head, named("rows", rows));
               return Exprs();
             });
    return;
  }

  Type i64 = emit.getI64Type();
  Group group(arguments, which.to(emit.getI32Type()));
  // Only a mask function tells the heads apart.
  auto classifyAll = [&](const Bounds &rows,
                         const Bounds &columns) -> TileClass {
    if (!config.visibility.function)
      return classify(which, rows, columns);
    Exprs all =
        emit.loop(0, group.count, 1, {emit.boolean(false), emit.boolean(true)},
                  [&](Expr member, const Exprs &known) -> Exprs {
                    TileClass own =
                        classify((group.first + member).to(i64), rows, columns);
                    return {known[0] | own.visible, known[1] & own.full};
                  });
    return {all[0], all[1]};
  };
  Expr count =
      (group.count * arguments["queries"].to(group.count.type())).to(i64);
  forTiles(tile::Side::Rows, count, {}, [&](Expr rows, const Exprs &) {
    Exprs pair = mapAll(rows, [&](const Exprs &row) -> Exprs {
      return {row[0] / group.count,
              (group.first + row[0] % group.count).to(i64)};
    });
    attend({batch, named("split", point[1]), which, queries, keys, classifyAll},
           {config, {arguments, batch, pair[1]}}, pair[0]);
    return Exprs();
  });
}

void Forward::attend(const Point &point, const Head &head, Expr rows) const {
  const Arguments &arguments = head.arguments;
  Emitter &emit = rows.emitter();
  Type type = config.type;
  TokenTile queries{point.queries, rows};
  Expr count = arguments["queries"];
  auto own = [&](StringRef name, StringRef strides, Expr which, Expr tokens) {
    return stridedRows(arguments, name, strides.str(), type, head.batch, which,
                       tokens);
  };
  // The splits' partials are stacked as if they were further batch rows.
  Head stacked = head;
  if (cache)
    stacked.batch = point.split * arguments["batch"] + head.batch;
  auto statistic = [&](StringRef name) {
    return stacked.statistic(name, rows, count);
  };
  auto partial = [&] {
    return denseRows(arguments.buffer("acc", emit.getF32Type()),
                     {stacked.batch, head.head, rows}, count,
                     arguments["heads"], config.valueSize);
  };

  // The softmax can apply the scale only if it keeps the order of scores, and
  // keeps -inf. Any other is applied along with the mask.
  bool defers = !config.altersScores();
  Expr canDefer = head.scale >= std::numeric_limits<float>::min();
  Expr deferred = defers ? select(canDefer, head.scale, 1) : Expr();
  auto classify = [&](const Bounds &rowBounds, const Bounds &columnBounds) {
    TileClass pair = point.classify(rowBounds, columnBounds);
    return TileClass{pair.visible, defers ? pair.full & canDefer : pair.full};
  };

  Expr q =
      named("q_tile", own("q", "q", head.head, rows).load(config.headSize));
  Exprs start = accumulates ? Exprs{partial().load(config.valueSize),
                                    statistic("max").read(count, -kInfinity),
                                    statistic("sum").read(count, 0)}
                            : Exprs{splat(emit.f32(0), rows, config.valueSize),
                                    splat(emit.f32(-kInfinity), rows),
                                    splat(emit.f32(0), rows)};

  auto step = [&](TokenTile keys, Expr full, const Exprs &carried) -> Exprs {
    named("columns", keys.indices);
    Pairs pairs{head, queries, keys};
    std::optional<Slots> slots;
    if (cache)
      slots.emplace(*cache, arguments, head.batch, keys.indices);
    auto load = [&](const std::string &name, int64_t size) {
      return named(
          name + "_tile",
          slots ? slots->rows(name, type, point.kvHead)
                      .load(size, slots->step(name))
                : own(name, name, point.kvHead, keys.indices).load(size));
    };
    auto dequantize = [&](const std::string &name, Expr values) {
      if (!cache || !cache->quantized)
        return values;
      return map(std::multiplies(), values,
                 slots->scales(name, point.kvHead).read());
    };

    Expr products = dequantize(
        "k", named("products", dot({.left = q,
                                    .right = load("k", config.headSize),
                                    .rightTransposed = true})));
    auto scaleNow = [&] {
      return emit.choose(
          canDefer, [&] { return Exprs{products}; },
          [&] { return Exprs{head.score(pairs, products).values}; })[0];
    };
    Expr scores = named(
        "scores",
        defers ? head.hide(pairs, products, full, scaleNow)
               : head.hide(pairs, head.score(pairs, products).values, full));
    Softmax softmax{named("row_max", carried[1]), named("row_sum", carried[2])};
    auto [weights, decay] = softmax.update(scores, deferred);
    weights = dequantize("v", head.drop(pairs, weights));
    return {dot({weights, load("v", config.valueSize),
                 named("mixed", carried[0]), decay, scores}),
            softmax.max, softmax.sum};
  };
  Exprs last =
      forVisible(point.keys, queries, point.split,
                 cache ? arguments["splits"] : Expr(), classify, start, step);

  // This NaN reaches the output and the log-sum-exp through any later merge.
  auto spoil = [](Expr sum, Expr index) {
    return select(index == kInvalidIndex, NAN, sum);
  };
  Softmax total{last[1], map(spoil, last[2], queries.tag(tile::Plane::Index))};
  if (!finalizes) {
    statistic("max").write(total.max, count);
    statistic("sum").write(total.sum, count);
    return partial().store(last[0]);
  }
  Expr lse =
      total.finish(sinks ? perHead(arguments, "sinks", head.head) : Expr());
  statistic("lse").write(lse, count);
  own("out", "out", head.head, rows).store(total.normalize(last[0], type));
}

} // namespace

std::unique_ptr<Kernel> ForwardOp::getKernel() {
  return std::make_unique<Forward>(*this);
}

std::unique_ptr<Kernel> DecodeOp::getKernel() {
  return std::make_unique<Forward>(*this);
}

int64_t decodeSplits(int64_t batch, int64_t queries, int64_t heads,
                     int64_t kvHeads, int64_t keys) {
  // Enough blocks to fill the largest GPU a few times over, unless a split's
  // keys would no longer pay for writing its partial and merging it.
  constexpr int64_t kBlocks = 512, kBlockRows = 64;
  constexpr int64_t kLeastKeys = 256, kMostSplits = 128;
  int64_t blocks =
      batch *
      std::max(kvHeads, llvm::divideCeilSigned(queries * heads, kBlockRows));
  int64_t wanted = kBlocks / std::max<int64_t>(blocks, 1);
  return std::clamp<int64_t>(std::min(wanted, keys / kLeastKeys), 1,
                             kMostSplits);
}

} // namespace meshattn::kernels
