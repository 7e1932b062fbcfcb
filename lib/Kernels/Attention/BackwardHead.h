//===- BackwardHead.h - The steps of attention's backward pass ------------===//
//
// The weights are recomputed from the log-sum-exp, so pairs may come in any
// order, as tiles or one at a time. A row with a large log-sum-exp is left out
// like padding: see PairGrads.cpp.
//
// Zero times NaN is NaN, so rows that must add nothing are loaded as zeros, and
// K and V as finite numbers. A query that saw an element which was not finite
// has a log-sum-exp or a delta that is not. Its weights are made NaN, which
// reaches its own gradient and those of the keys that it sees.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H

#include "Kernels/Attention/Head.h"

#include <numbers>

namespace meshattn::kernels {

inline void addCaptureGradients(Signature &parameters,
                                AttentionDeclaration op) {
  for (int64_t number : captureGradsOf(op))
    parameters.add(Parameter::Kind::Output, {gradientOfCapture(number)})
        .add(Parameter::Kind::Integer, {gradientOfCapture(number) + "_parts"});
}

inline void addGradients(Signature &parameters, AttentionDeclaration op) {
  parameters.add(Parameter::Kind::Output,
                 {"dq", "dk", "dv", onlyIf(op.getBiasGrad(), "dbias"),
                  onlyIf(op.getAlibiGrad(), "dslopes")});
  addCaptureGradients(parameters, op);
}

/// The local query heads, `[first, second)`, that read a KV head and are not
/// padding. There may be none, with `second` the lesser. All are i64.
inline std::pair<Expr, Expr> realGroup(const Slice &kv) {
  const Arguments &arguments = kv.arguments;
  Expr first = (arguments["kv_head_offset"] + kv.head) * arguments["group"] -
               arguments["head_offset"];
  Expr end = min(first + arguments["group"],
                 min(arguments["heads"], arguments["real_heads"]));
  return {max(first, 0), select(kv.batch < arguments["real_batch"], end, 0)};
}

/// If the i1 `isDue` holds, gives `body` in turn each entry of a list whose
/// slot is in this one of the `stripes`, and that slot.
inline void visitStripe(const Slice &kv, Expr list, Expr stripe, Expr isDue,
                        llvm::function_ref<void(Expr entry, Expr slot)> body) {
  auto slotOf = [&](Expr at) { return kv.slotsOf(list, at).to(at.type()); };
  auto isOwn = [&](Expr at) {
    Expr slot = slotOf(at);
    return (slot >= 0) & ((slot & (kv.arguments["stripes"] - 1)) == stripe);
  };
  visit(
      kv.emit.i64(0), select(isDue, kv.arguments["length"], 0), isOwn,
      [&](Expr at, Expr) { body(at, slotOf(at)); }, /*ordered=*/true);
}

class BackwardHead : public Head {
public:
  /// If it `fuses`, weights take one FMA and `exp2`, and shifts are in base 2.
  BackwardHead(const Slice &slice, bool fuses)
      : Head(slice), fuses(fuses && !altersScores()) {}

  Expr ofQueries(llvm::StringRef name, Expr queries) const {
    Expr count = arguments["queries"];
    return statistic(name, queries, count).read(count, 0);
  }

  /// The cotangents of the log-sum-exp, or 0 if there are none.
  Expr lseGrads(Expr queries) const {
    return op.getDlse() ? ofQueries("dlse", queries) : emit.f32(0);
  }

  /// What the steps need of each query's log-sum-exp and delta, as f32. They
  /// make all of its results 0 unless it `contributes`: it exists, is not
  /// padding, saw a key and is not large. It also `lendsRows` if its output and
  /// cotangents are finite.
  struct Terms {
    Expr shift, delta, lendsRows, contributes;
  };
  Terms terms(const TokenTile &queries) const {
    Exprs given = {ofQueries("lse", queries.indices), queries.segment(),
                   ofQueries("delta", queries.indices)};
    Exprs all = mapAll(given, [&](const Exprs &x) -> Exprs {
      Expr lse = x[0], delta = x[2];
      // With a sink, even padding has a finite log-sum-exp. An infinite shift
      // takes any weight to 0.
      Expr shift = select((x[1] >= 0) & !isPastLimit(lse),
                          fuses ? lse * kLog2e : lse, kInfinity);
      shift = select(isFinite(delta) | (shift == kInfinity), shift, NAN);
      return {shift, select(isFinite(shift), delta, 0), isFinite(shift),
              shift != kInfinity};
    });
    return {named("terms", all[0]), all[1], all[2], all[3]};
  }

  struct Weights {
    /// Before dropout, and what the forward pass multiplied V by.
    Expr softmax, applied;
    Scores scores;
  };
  /// From products of queries and keys. The i1 `full` says they need no mask.
  Weights weigh(const Pairs &pairs, Expr products, Expr shift,
                Expr full) const {
    Scores scores =
        fuses ? Scores{products} : score(pairs, products, /*withSlopes=*/true);
    auto lower = [&](Expr score, Expr by) {
      if (fuses)
        return fma(score, scale * kLog2e, -by);
      // A score of -inf hides its key, even from a shift that is NaN.
      return op.getBias() || !op.getScoreMod().empty()
                 ? select(score == -kInfinity, score, score - by)
                 : score - by;
    };
    Expr softmax = map([&](Expr x) { return fastExp2(x, fuses ? 1 : kLog2e); },
                       hide(pairs, map(lower, scores.values, shift), full));
    return {named("weights", softmax), drop(pairs, softmax), scores};
  }

  struct Gradients {
    /// Of the products times `scale`, which they have yet to be multiplied by.
    Expr products;
    /// Of the bias, and of any other term added to the scores.
    Expr terms;
    /// Of the scores as the softmax takes them.
    Expr scores;
  };
  /// `weightGrads` are the products of dO and V.
  Gradients differentiate(const Pairs &pairs, const Weights &weights,
                          Expr weightGrads, Expr delta, Expr full) const {
    auto throughSoftmax = [&](Expr weight, Expr applied, Expr grad, Expr mean) {
      return op.getDropout() ? fma(applied, grad, weight * -mean)
                             : weight * (grad - mean);
    };
    Expr terms = map(throughSoftmax, weights.softmax, weights.applied,
                     weightGrads, delta);

    // A key that has all of its row's weight has that row's `dlse`, or 0, as
    // its gradient. Otherwise that would be the difference of two equal sums,
    // which were rounded differently, and delta's through the output's type.
    // This allows for the exponent's rounding, and stays below the type's.
    double whole = 1 - (op.getType().isF32() ? 0x1p-22 : 0x1p-14);
    auto settle = [&](Expr grad, Expr weight, Expr lone) {
      return select(weight >= whole, lone, grad);
    };
    auto settleLoneKeys = [&] {
      return map(settle, terms, weights.softmax,
                 lseGrads(pairs.queries.indices));
    };
    // A full tile shows each query several keys, unless their scores are -inf.
    terms = scoresNeedTags(op)
                ? settleLoneKeys()
                : branch(full, [&] { return terms; }, settleLoneKeys);

    Expr scores = terms;
    if (!op.getScoreMod().empty())
      terms = map(throughFunction, terms, weights.scores.functionSlopes);
    if (!op.getSoftcap())
      return {terms, terms, scores};
    return {map(std::multiplies(), terms, weights.scores.capSlopes), terms,
            scores};
  }

  /// What each pair adds to the gradient of ALiBi's slope.
  Expr slopeGrads(const Pairs &pairs, const Gradients &grads) const {
    // Written so that the scores' distances need not stay in registers.
    auto term = [&](Expr grad, Expr query, Expr key) {
      return grad * -abs((key - query).to(f32));
    };
    return map(term, grads.terms, pairs.queries.position(),
               pairs.keys.position());
  }

  void addBiasGrads(const Pairs &pairs, Expr grads) const {
    auto repeats = [&](llvm::StringRef stride, llvm::StringRef size) {
      return (arguments[stride] == 0) & (arguments[size] > 1);
    };
    // What is no token has a gradient of 0, and so adds nothing.
    elements(pairs, "bias", arguments.buffer("dbias", f32))
        .add(grads, repeats("bias_batch_stride", "batch") |
                        repeats("bias_head_stride", "heads") |
                        repeats("bias_query_stride", "queries") |
                        repeats("bias_key_stride", "keys"));
  }

  /// The queries of all the heads take turns at the parts of each gradient.
  /// With `ownsPart`, nothing else adds to these queries' parts meanwhile.
  void addCaptureGrads(const Pairs &pairs, const Scores &scores,
                       const Gradients &grads, bool ownsPart = false) const {
    Expr heads = arguments["heads"], queries = arguments["queries"];
    for (const auto &[place, slopes] : scores.captureSlopes) {
      std::string name = gradientOfCapture(place.number());
      Expr parts = arguments[name + "_parts"];
      Expr first = (batch * heads + head) * queries;
      // A tile counts in i32, whose division takes fewer registers. If that
      // wraps, there are more queries than parts, and any part will do.
      auto partOf = [&](Expr query) {
        mlir::Type type = query.type();
        return emit
            .make<mlir::arith::RemUIOp>((first.to(type) + query).value(),
                                        parts.to(type).value())
            .to(i32);
      };
      // A part of a query's own is as private as its row of dQ.
      Expr isShared = parts < arguments["batch"] * heads * queries;
      // The branch also keeps these addresses out of registers until now.
      emit.when(!place.isEmpty, [&] {
        Address part =
            Address(arguments.buffer(name, f32))
                .at(map(partOf, pairs.queries.indices), place.elements);
        place.within(part).add(map(throughFunction, grads.scores, slopes),
                               ownsPart ? emit.boolean(false) : isShared);
      });
    }
  }

  static constexpr double kLog2e = std::numbers::log2e;

protected:
  /// Up to the limit, the rounding of a log-sum-exp is within the floor of the
  /// type's tolerance.
  Expr isPastLimit(Expr lse) const {
    mlir::Type type = op.getType();
    return abs(lse) > (type.isF32() ? 0x1p5 : type.isF16() ? 0x1p10 : 0x1p12);
  }

private:
  /// A function's slope may be anything where it or the mask hides a pair.
  static Expr throughFunction(Expr grad, Expr slope) {
    return select(grad == 0, 0, grad * slope);
  }

  bool fuses;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDHEAD_H
