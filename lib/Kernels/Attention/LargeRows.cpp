//===- LargeRows.cpp - Gradients of rows with a large log-sum-exp ---------===//
//
// `exp(score - lse)` is off by the rounding of `lse`, which at -1e9 is all of
// the row's sum. So `backward` leaves out the rows that are
// `BackwardHead::isLarge`. `row_totals` adds those up again, and
// `large_row_grads` adds their gradients to the others'.
//
// Both work a pair at a time with the same arithmetic, so a row's weights sum
// to 1 and its delta fits them, however its scores were rounded. Where no row
// is large, they only read the log-sum-exp.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Attention/PairGrads.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

using enum Parameter::Kind;

/// An item is so many tokens, as most take one comparison.
constexpr int64_t kItemTokens = 64, kItemBytes = GridAttr::kTaskBytes / 32;

Pointer markOf(const Arguments &arguments, Expr batch, Expr head) {
  return arguments.buffer("marks", head.emitter().getF32Type()) +
         (batch * arguments["heads"] + head);
}

/// Takes `step` through `count` tokens, but for the runs that `maySee` rules
/// out.
Exprs forEachVisible(Expr count, function_ref<Expr(Expr token)> maySee,
                     const Exprs &initial,
                     function_ref<Exprs(Expr token, Exprs earlier)> step) {
  Emitter &emit = count.emitter();
  return emit.loop(
      0, count, kRunLength, initial, [&](Expr first, const Exprs &earlier) {
        Expr end = select(maySee(first), min(first + kRunLength, count), first);
        return emit.loop(first, end, 1, earlier, step);
      });
}

Exprs forEachKey(const PairHead &head, Expr query, const Exprs &initial,
                 function_ref<Exprs(Expr key, Exprs earlier)> step) {
  return forEachVisible(head.arguments["keys"],
                        std::bind_front(&PairHead::maySee, &head, query),
                        initial, step);
}

/// The sum of the magnitudes of a dot product's terms, which bounds its error.
Expr magnitude(const Address &left, const Address &right, int64_t size) {
  Emitter &emit = left.first.address.emitter();
  Type f32 = emit.getF32Type();
  return emit.loop(0, size, 1, emit.f32(0), [&](Expr index, Exprs sum) {
    return Exprs{sum[0] + abs(left.at(index).read().to(f32) *
                              right.at(index).read().to(f32))};
  })[0];
}

/// A whole row's totals, from those of some of its keys, which are led by
/// `top`. They are taken for all of it if they account for its log-sum-exp and
/// its delta, as far as the rounding of those can tell.
RowTotals withOtherKeys(const PairHead &head, Expr query, const RowTotals &own,
                        Expr top) {
  constexpr double kFewRoundings = 0x1p-21;
  const PairConfig &config = head.config;
  Expr lse = head.ofQueries("lse", query);
  Expr mean = head.ofQueries("delta", query) + head.lseGrads(query);
  Expr scoreSize =
      magnitude(head.q(query), head.ofKey("k", top), config.headSize) *
      abs(head.scale);
  Expr slack = (scoreSize + abs(lse)) * kFewRoundings;
  // Delta was made from the rounded output, and the forward pass's weights.
  Expr meanSlack =
      magnitude(head.dout(query), head.ofKey("v", top), config.valueSize) *
      ((config.type.isF32() ? kFewRoundings : 0x1p-7) +
       slack * (1 - 1 / own.sum));
  Expr isWhole =
      (lse - own.max - query.emitter().make<tile::LogOp>(own.sum) <= slack) &
      (abs(mean - own.mean) <= meanSlack);
  Expr peak = max(lse, own.max);
  Expr sum =
      max(relativeWeight(lse, peak), relativeWeight(own.max, peak) * own.sum);
  return {select(isWhole, own.max, peak), select(isWhole, own.sum, sum),
          select(isWhole, own.mean, mean)};
}

RowTotals addKeys(const PairHead &head, Expr query, const RowTotals &earlier) {
  Emitter &emit = query.emitter();
  Type f32 = emit.getF32Type(), f64 = emit.getF64Type();
  // The totals, and the key with the greatest score.
  Exprs all = {earlier.max, earlier.sum.to(f64), earlier.mean.to(f64),
               emit.i64(0)};
  all = forEachKey(head, query, all, [&](Expr key, const Exprs &known) {
    Expr score;
    BackwardHead::Weights weights = head.weigh(
        head.pair(query, key), head.product(query, key), [&](Expr own) {
          score = own;
          return select(own == -kInfinity, 0, emit.f32(1));
        });
    Expr kept = weights.applied;
    Expr term = select(kept == 0, 0, kept * head.weightGrad(query, key));
    Exprs next =
        RowTotals::of(known).join({score, weights.softmax, term}).values();
    next.push_back(select(score > known[0], key, known.back()));
    return next;
  });
  RowTotals own{all[0], all[1].to(f32), all[2].to(f32)};
  return RowTotals::of(emit.choose(
      (head.arguments["estimates"] != 0) & (own.sum != 0),
      [&] { return withOtherKeys(head, query, own, all.back()).values(); },
      [&] { return own.values(); }));
}

/// Visits, in turn, those of an item's `each` tokens that are below `count`.
void visitItem(Expr item, int64_t each, Expr count,
               function_ref<Expr(Expr)> test, function_ref<void(Expr)> body) {
  visit(
      item * each, min(item * each + each, count), test,
      [&](Expr token, Expr) { body(token); }, /*ordered=*/true);
}

void totalRows(const PairConfig &config, const Arguments &arguments,
               Point point) {
  Emitter &emit = arguments.emitter();
  PairHead head(config, {arguments, point[0], point[1]});
  auto total = [&](Expr query) {
    Pointer place = head.totalsOf(query);
    Exprs earlier = emit.choose(
        arguments["resumes"] == 0,
        [&] { return RowTotals::empty(emit).values(); },
        [&] { return RowTotals::load(place).values(); });
    // Rows that a finite mask hides are mostly padding, which has no cotangent.
    auto isSet = [&](Expr index) {
      return head.dout(query).at(index).read().to(emit.getF32Type()) != 0;
    };
    Expr hasCotangent =
        (visit(emit.i64(0), emit.i64(config.valueSize), isSet) > 0) |
        (head.lseGrads(query) != 0);
    auto add = [&] {
      markOf(arguments, head.batch, head.head).store(0, emit.f32(1));
      return addKeys(head, query, RowTotals::of(earlier)).values();
    };
    RowTotals::of(emit.choose(hasCotangent, add, [&] {
      return earlier;
    })).store(place);
  };
  point.forEach([&](Expr item) {
    visitItem(item, kItemTokens, arguments["queries"],
              std::bind_front(&PairHead::isLarge, &head), total);
  });
}

/// The items are a head's queries, and after those a KV head's keys.
class RowGrads {
public:
  explicit RowGrads(LargeRowGradsOp op)
      : config(PairConfig::of(op)), everyRow(op.getEveryRow()),
        each(everyRow ? 1 : kItemTokens) {}

  void operator()(const Arguments &arguments, Point point) const {
    Emitter &emit = arguments.emitter();
    Expr batch = point[0], which = point[1], queries = arguments["queries"];
    Expr queryItems = ceilDiv(queries, each);
    auto isAnyMarked = [&](Expr first, Expr end) {
      if (everyRow)
        return first < end;
      return emit.loop(first, end, 1, emit.boolean(false),
                       [&](Expr head, Exprs found) -> Exprs {
                         return {found[0] |
                                 (markOf(arguments, batch, head).load() != 0)};
                       })[0];
    };
    emit.when(isAnyMarked(which, min(which + 1, arguments["heads"])), [&] {
      PairHead head(config, {arguments, batch, which});
      point.below(queryItems).forEach([&](Expr item) {
        visitItem(
            item, each, queries, [&](Expr query) { return takes(head, query); },
            [&](Expr query) { addToQuery(head, query); });
      });
    });
    auto [first, last] = realGroup(arguments, batch, which);
    Expr end = select(which < arguments["kv_heads"], last, first);
    emit.when(isAnyMarked(first, end), [&] {
      point.forEach([&](Expr item) {
        Expr key = (item - queryItems) * each;
        emit.loop(key, select(key < 0, key, min(key + each, arguments["keys"])),
                  1, [&](Expr own) {
                    addToKey({arguments, batch, which}, first, end, own);
                  });
      });
    });
  }

  PairConfig config;
  bool everyRow;
  int64_t each;

private:
  /// The registers hold the sums of so many columns at once.
  static constexpr int64_t kPiece = 1024;

  Expr takes(const PairHead &head, Expr query) const {
    return everyRow ? query.emitter().boolean(true) : head.isLarge(query);
  }

  /// Sums over all rows are long, and would drift in f32.
  Expr zeros(Emitter &emit, int64_t size, int64_t first) const {
    return splatRow(
        emit.constant(everyRow ? emit.getF64Type() : emit.getF32Type(), 0),
        std::clamp<int64_t>(size - first, 1, kPiece));
  }

  /// `sums` plus `factor` times the columns of `row` from `first` on, which are
  /// not read for 0.
  static Expr addScaled(Expr sums, Expr factor, const Address &row,
                        int64_t first) {
    auto add = [&] {
      auto addOne = [&](Expr element, Expr sum) {
        return fma(element.to(factor.type()).to(sum.type()),
                   factor.to(sum.type()), sum);
      };
      return Exprs{map(
          addOne, Address(row.pointer() + first).load(tile::shapeOf(sums)[1]),
          sums)};
    };
    return sums.emitter().choose(factor != 0, add,
                                 [&] { return Exprs{sums}; })[0];
  }

  void addToQuery(const PairHead &head, Expr query) const {
    Emitter &emit = query.emitter();
    PairHead::Row row = head.rowOf(query);
    emit.when(row.sum != 0, [&] {
      for (int64_t first = 0; first < config.headSize; first += kPiece) {
        auto addKey = [&](Expr key, Exprs sums) {
          PairHead::Grads grads = head.gradsOf(row, key);
          if (config.biasGrad && first == 0)
            head.addBiasGrads(head.pair(query, key), grads.bias);
          return Exprs{
              addScaled(sums[0], grads.product, head.ofKey("k", key), first)};
        };
        Address(head.dq(query).pointer() + first)
            .store(forEachKey(head, query,
                              {zeros(emit, config.headSize, first)}, addKey)[0],
                   /*adds=*/true);
      }
    });
  }

  /// `slice` has the KV head that the heads from `firstHead` up to `endHead`
  /// read.
  void addToKey(const Slice &slice, Expr firstHead, Expr endHead,
                Expr key) const {
    const Arguments &arguments = slice.arguments;
    Emitter &emit = key.emitter();
    std::array sizes = {config.headSize, config.valueSize};
    for (int64_t first = 0; first < std::max(sizes[0], sizes[1]);
         first += kPiece) {
      auto addHead = [&](Expr which, Exprs sums) {
        PairHead head(config, {arguments, slice.batch, which});
        auto addQuery = [&](Expr query, const Exprs &known) {
          auto add = [&] {
            PairHead::Grads grads = head.gradsOf(head.rowOf(query), key);
            Exprs next = {known[0], known[1],
                          known[2] + grads.slope.to(known[2].type())};
            if (first < sizes[0])
              next[0] =
                  addScaled(known[0], grads.product, head.q(query), first);
            if (first < sizes[1])
              next[1] =
                  addScaled(known[1], grads.weight, head.dout(query), first);
            return next;
          };
          return emit.choose(takes(head, query), add, [&] { return known; });
        };
        sums.push_back(emit.constant(emit.getF64Type(), 0));
        sums = forEachVisible(
            arguments["queries"],
            [&](Expr query) { return head.maySee(query, key); }, sums,
            addQuery);
        Expr slope = sums.pop_back_val().to(emit.getF32Type());
        if (config.alibiGrad && first == 0)
          head.statistic("dslopes", key, arguments["keys"])
              .add(slope, emit.boolean(false));
        return sums;
      };
      Exprs sums = emit.loop(
          firstHead, endHead, 1,
          {zeros(emit, sizes[0], first), zeros(emit, sizes[1], first)},
          addHead);
      for (auto [name, size, sum] :
           llvm::zip(std::array{"dk", "dv"}, sizes, sums))
        if (first < size)
          Address(
              keyGrads(config, arguments, name, slice.batch, slice.head, key)
                  .pointer() +
              first)
              .store(sum, /*adds=*/true);
    }
  }
};

} // namespace

std::unique_ptr<Kernel> RowTotalsOp::getKernel() {
  PairConfig config = PairConfig::of(*this);
  auto extents = [](const Arguments &sizes) -> Exprs {
    return {sizes["batch"], sizes["heads"],
            ceilDiv(sizes["queries"], kItemTokens)};
  };
  return gridKernel({config.name("row_totals"),
                     config.parametersWith({{"totals", Output},
                                            {"marks", Output},
                                            {"resumes", Integer},
                                            {"estimates", Integer}}),
                     extents, kItemBytes, Item::Long},
                    std::bind_front(totalRows, config));
}

std::unique_ptr<Kernel> LargeRowGradsOp::getKernel() {
  RowGrads grads(*this);
  SmallVector<Parameter> own = {
      {"marks", Input}, {"dq", Output}, {"dk", Output}, {"dv", Output}};
  if (getBiasGrad())
    own.push_back({"dbias", Output});
  if (getAlibiGrad())
    own.push_back({"dslopes", Output});
  auto extents = [each = grads.each](const Arguments &sizes) -> Exprs {
    return {sizes["batch"], max(sizes["heads"], sizes["kv_heads"]),
            ceilDiv(sizes["queries"], each) + ceilDiv(sizes["keys"], each)};
  };
  return gridKernel(
      {grads.config.name(getEveryRow() ? "row_grads" : "large_row_grads"),
       grads.config.withTotals(own), extents, kItemBytes / 2, Item::Long},
      grads);
}

} // namespace meshattn::kernels
