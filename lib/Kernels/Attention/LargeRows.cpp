// `exp(score - lse)` is off by the rounding of `lse`, which at -1e9 is all of
// the row's sum. So the fused kernels leave out the rows that are
// `BackwardHead::isLarge`. `row_totals` adds those up again, and
// `large_row_grads` adds their gradients to the others'.
//
// Both work a pair at a time with the same arithmetic, so a row's weights sum
// to 1 and its delta fits them, however its scores were rounded. Where no row
// is large, they only read the log-sum-exp.

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Attention/PairGrads.h"
#include "Kernels/Attention/Softmax.h"
#include "Target/Gpu/Entry.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numeric>

using namespace mlir;

namespace meshattn::kernels {
namespace {

using enum Parameter::Kind;

/// Most items are one comparison.
constexpr int64_t kTaskItems = 2048;

Pointer markOf(const Arguments &arguments, Expr batch, Expr head) {
  return arguments.buffer("marks", head.emitter().getF32Type()) +
         (batch * arguments["heads"] + head);
}

using Step = function_ref<Exprs(Expr token, Exprs earlier)>;

/// Takes `step` through `tokens`, but for the runs that are not `isVisible`.
Exprs forEachVisible(const Tokens &tokens,
                     function_ref<Expr(const Bounds &)> isVisible,
                     const Exprs &initial, Step step) {
  Emitter &emit = tokens.count().emitter();
  auto visitRun = [&](Expr first, const Exprs &earlier) {
    Expr end = select(isVisible(tokens.bounds(first, kRunLength)),
                      min(first + kRunLength, tokens.count()), first);
    return emit.loop(first, end, 1, earlier, step);
  };
  return emit.loop(0, tokens.count(), kRunLength, initial, visitRun);
}

Exprs forEachKey(const BackwardHead &head, Expr query, const Exprs &initial,
                 Step step) {
  Bounds own = head.queries.bounds(query, 1);
  auto isVisible = [&](const Bounds &keys) {
    return head.classify(own, keys).visible;
  };
  return forEachVisible(head.keys, isVisible, initial, step);
}

/// The sum of the magnitudes of a dot product's terms, which bounds its error.
Expr magnitude(Pointer left, Pointer right, int64_t size) {
  Emitter &emit = left.address.emitter();
  Type f32 = emit.getF32Type();
  return emit.loop(0, size, 1, emit.f32(0), [&](Expr index, Exprs sum) {
    Expr term = left.load(index).to(f32) * right.load(index).to(f32);
    return Exprs{sum[0] + abs(term)};
  })[0];
}

/// An item is a row.
class Totals final : public BackwardPass {
public:
  explicit Totals(const PairConfig &config)
      : BackwardPass("row_totals", config, kTaskItems) {}
  std::vector<Parameter> parameters() const override {
    return config.parametersWith({{"totals", Output},
                                  {"marks", Output},
                                  {"resumes", Integer},
                                  {"estimates", Integer}});
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["heads"], arguments["queries"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("heads") * integer("queries");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    BackwardHead head(config, arguments, span.layout(), coordinates[0],
                      coordinates[1]);
    span.forEach([&](Expr query) {
      emit.when(head.isReal() & head.isLarge(query), [&] {
        Pointer place = RowTotals::place(head, query);
        emit.when(arguments["resumes"] == 0,
                  [&] { RowTotals::empty(emit).store(place); });
        // Rows that a finite mask hides are mostly padding, which has none.
        emit.when(hasCotangent(head, query), [&] {
          markOf(arguments, head.batch, head.head).store(0, emit.f32(1));
          addKeys(head, span, query, place);
        });
      });
    });
  }

  Expr hasCotangent(const BackwardHead &head, Expr query) const {
    Emitter &emit = query.emitter();
    auto look = [&](Expr index, Exprs found) {
      Expr element = head.dout[query].load(index).to(emit.getF32Type());
      return Exprs{found[0] | (element != 0)};
    };
    return emit.loop(0, config.valueSize, 1,
                     head.lseGrads({Fragment::of(query)}).at(0) != 0, look)[0];
  }

  RowTotals totalsOfPair(const BackwardHead &head, const Span &span, Expr query,
                         Expr key) const {
    Emitter &emit = query.emitter();
    Coordinates rows{Fragment::of(query)};
    auto tags = [&] { return head.tags(rows, {Fragment::of(key)}); };
    Expr score;
    auto weighAlone = [&](Expr own) {
      score = own;
      return select(own == kMinusInfinity, 0, emit.f32(1));
    };
    BackwardHead::Weights weights = head.weigh(
        Fragment::of(product(head, span, query, key)), weighAlone, rows, tags);
    Expr kept = weights.applied.at(0);
    return {score, weights.softmax.at(0),
            select(kept == 0, 0, kept * weightGrad(head, span, query, key))};
  }

  void addKeys(const BackwardHead &head, const Span &span, Expr query,
               Pointer place) const {
    Emitter &emit = query.emitter();
    Type f32 = emit.getF32Type(), f64 = emit.getF64Type();
    RowTotals earlier = RowTotals::load(place);
    // The totals, and the key with the greatest score.
    Exprs all = {earlier.max, earlier.sum.to(f64), earlier.mean.to(f64),
                 emit.i64(0)};
    all = forEachKey(head, query, all, [&](Expr key, const Exprs &known) {
      RowTotals pair = totalsOfPair(head, span, query, key);
      Exprs next = RowTotals::of(known).join(head.layout, pair).values();
      next.push_back(select(pair.max > known[0], key, known.back()));
      return next;
    });
    RowTotals own{all[0], all[1].to(f32), all[2].to(f32)};
    emit.when((head.arguments["estimates"] != 0) & (own.sum != 0),
              [&] { withOtherKeys(head, query, own, all.back()).store(place); },
              [&] { own.store(place); });
  }

  /// A whole row's totals, from those of some of its keys, which are led by
  /// `top`. They are taken for all of it if they account for its log-sum-exp
  /// and its delta, as far as the rounding of those can tell.
  RowTotals withOtherKeys(const BackwardHead &head, Expr query,
                          const RowTotals &own, Expr top) const {
    constexpr double kFewRoundings = 0x1p-21;
    Expr lse = head.statistic("lse", head.queries).load(query);
    Expr mean = head.statistic("delta", head.queries).load(query) +
                head.lseGrads({Fragment::of(query)}).at(0);
    Expr scoreSize = magnitude(head.q[query], head.k[top], config.headSize) *
                     abs(head.scale);
    Expr slack = (scoreSize + abs(lse)) * kFewRoundings;
    // Delta was made from the rounded output, and the forward pass's weights.
    Expr meanSlack =
        magnitude(head.dout[query], head.v[top], config.valueSize) *
        ((config.type.isF32() ? kFewRoundings : 0x1p-7) +
         slack * (1 - 1 / own.sum));
    Expr isWhole = (lse - own.max - head.layout.log(own.sum) <= slack) &
                   (abs(mean - own.mean) <= meanSlack);

    Expr peak = max(lse, own.max);
    Expr sum = max(relativeWeight(head.layout, lse, peak),
                   relativeWeight(head.layout, own.max, peak) * own.sum);
    return {select(isWhole, own.max, peak), select(isWhole, own.sum, sum),
            select(isWhole, own.mean, mean)};
  }
};

/// An item is a query of a head, or after those a key of a KV head.
class Grads final : public BackwardPass {
public:
  explicit Grads(const PairConfig &config)
      : BackwardPass("large_row_grads", config, 2 * kTaskItems) {}
  std::vector<Parameter> parameters() const override {
    SmallVector<Parameter> own = {
        {"marks", Input}, {"dq", Output}, {"dk", Output}, {"dv", Output}};
    if (config.biasGrad)
      own.push_back({"dbias", Output});
    if (config.alibiGrad)
      own.push_back({"dslopes", Output});
    return withTotals(own);
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], max(arguments["heads"], arguments["kv_heads"]),
            arguments["queries"] + arguments["keys"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * std::max(integer("heads"), integer("kv_heads")) *
           (integer("queries") + integer("keys"));
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr batch = coordinates[0], which = coordinates[1];
    Expr queries = arguments["queries"];
    auto isAnyMarked = [&](Expr first, Expr end) {
      return emit.loop(first, end, 1, emit.boolean(false),
                       [&](Expr head, Exprs found) -> Exprs {
                         return {found[0] |
                                 (markOf(arguments, batch, head).load() != 0)};
                       })[0];
    };
    emit.when(isAnyMarked(which, min(which + 1, arguments["heads"])), [&] {
      BackwardHead head(config, arguments, span.layout(), batch, which);
      span.below(queries).forEach([&](Expr query) {
        emit.when(head.isLarge(query), [&] { addToQuery(head, span, query); });
      });
    });
    auto [first, last] = BackwardHead::group(arguments, batch, which);
    Expr end = select(which < arguments["kv_heads"], last, first);
    emit.when(isAnyMarked(first, end), [&] {
      BackwardHead head(config, arguments, span.layout(), batch, first);
      span.forEach([&](Expr item) {
        emit.when(item >= queries,
                  [&] { addToKey(head, end, span, item - queries); });
      });
    });
  }

  static bool isGpu(const Span &span) { return !span.stretch(); }

  /// Into how many equal pieces to cut rows of these sizes, so that a thread's
  /// registers hold the sums of one piece of each.
  static int64_t pieceCount(const Span &span, int64_t size, int64_t other = 0) {
    constexpr int64_t kSums = 64;
    int64_t common = isGpu(span) ? std::gcd(size, other) : 1, pieces = 1;
    while (pieces < common &&
           (common % pieces != 0 || (size + other) / pieces > kSums))
      ++pieces;
    return pieces;
  }

  /// `sums` plus `factor` times a piece of `row`, which is not read for 0.
  static Expr addScaled(Expr sums, Expr factor, Pointer row, Expr piece) {
    int64_t width = sums.lanes();
    auto add = [&] {
      Expr elements = row.load(piece * width, width).to(factor.type());
      return Exprs{fma(elements, factor, sums)};
    };
    return sums.emitter().choose(factor != 0, add,
                                 [&] { return Exprs{sums}; })[0];
  }

  void addToQuery(const BackwardHead &head, const Span &span,
                  Expr query) const {
    Emitter &emit = query.emitter();
    int64_t pieces = pieceCount(span, config.headSize);
    int64_t width = config.headSize / pieces;
    Row row = rowOf(head, query);
    emit.loop(0, select(row.sum != 0, emit.i64(pieces), 0), 1, [&](Expr piece) {
      auto addKey = [&](Expr key, Exprs sums) {
        PairGrads grads = gradsOf(head, span, row, key);
        if (config.biasGrad)
          addToBias(head, span, query, key, select(piece == 0, grads.bias, 0));
        return Exprs{addScaled(sums[0], grads.product, head.k[key], piece)};
      };
      addTo(head.dq()[query] + piece * width,
            forEachKey(head, query, {emit.f32(0).broadcast(width)}, addKey)[0]);
    });
  }

  static void addToBias(const BackwardHead &head, const Span &span, Expr query,
                        Expr key, Expr grad) {
    Coordinates rows{Fragment::of(query)};
    auto tags = [&] { return head.tags(rows, {Fragment::of(key)}); };
    head.addBiasGrads({Fragment(), Fragment::of(grad)}, rows, tags,
                      [&](Pointer to, Expr value) {
                        if (isGpu(span))
                          gpu::reduceInto(to, value);
                        else
                          LLVM::AtomicRMWOp::create(
                              value.emitter(), LLVM::AtomicBinOp::fadd,
                              to.address.value(), value.value(),
                              LLVM::AtomicOrdering::monotonic);
                      });
  }

  /// `keyHead` is the first of the heads below `endHead` that read the key.
  void addToKey(const BackwardHead &keyHead, Expr endHead, const Span &span,
                Expr key) const {
    Emitter &emit = key.emitter();
    int64_t pieces = pieceCount(span, config.headSize, config.valueSize);
    int64_t keyWidth = config.headSize / pieces;
    int64_t valueWidth = config.valueSize / pieces;
    emit.loop(0, pieces, 1, [&](Expr piece) {
      auto addHead = [&](Expr which, const Exprs &sums) {
        return addQueries(
            {config, keyHead.arguments, keyHead.layout, keyHead.batch, which},
            span, key, piece, sums);
      };
      Exprs sums = emit.loop(
          keyHead.head, endHead, 1,
          {emit.f32(0).broadcast(keyWidth), emit.f32(0).broadcast(valueWidth)},
          addHead);
      addTo(keyHead.dk()[key] + piece * keyWidth, sums[0]);
      addTo(keyHead.dv()[key] + piece * valueWidth, sums[1]);
    });
  }

  /// Adds to `sums`, a piece of dK and one of dV.
  Exprs addQueries(const BackwardHead &head, const Span &span, Expr key,
                   Expr piece, Exprs sums) const {
    Emitter &emit = key.emitter();
    Bounds own = head.keys.bounds(key, 1);
    auto isVisible = [&](const Bounds &queries) {
      return head.classify(queries, own).visible;
    };
    auto addQuery = [&](Expr query, const Exprs &known) {
      auto add = [&]() -> Exprs {
        PairGrads grads = gradsOf(head, span, rowOf(head, query), key);
        return {addScaled(known[0], grads.product, head.q[query], piece),
                addScaled(known[1], grads.weight, head.dout[query], piece),
                known[2] + grads.slope};
      };
      return emit.choose(head.isLarge(query), add, [&] { return known; });
    };
    sums.push_back(emit.f32(0));
    sums = forEachVisible(head.queries, isVisible, sums, addQuery);
    Expr slope = sums.pop_back_val();
    if (config.alibiGrad)
      addTo(head.dslopes() + key, select(piece == 0, slope, 0));
    return sums;
  }
};

} // namespace

std::unique_ptr<Kernel> RowTotalsOp::getKernel() {
  return std::make_unique<Totals>(PairConfig::of(*this));
}

std::unique_ptr<Kernel> LargeRowGradsOp::getKernel() {
  return std::make_unique<Grads>(PairConfig::of(*this));
}

} // namespace meshattn::kernels
