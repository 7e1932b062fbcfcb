//===- PairGrads.h - The backward pass on one query and one key -----------===//
//
// BackwardHead's steps on scalars, for kernels whose items each own what they
// add to. They mean exactly what the tiles do, and also take the rows that
// those leave out.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H
#define MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H

#include "Kernels/Attention/BackwardHead.h"
#include "Kernels/Grid.h"

namespace meshattn::kernels {

/// `exp(score - max)`, which is at most 1, and is 1 even if both are -inf.
Expr relativeWeight(Expr score, Expr max);

/// A row's greatest score, the sum of its weights relative to that, and the
/// mean under them of the products of dO and V. As f32.
struct RowTotals {
  Expr max, sum, mean;

  /// Of no keys.
  static RowTotals empty(Emitter &emit);
  static RowTotals load(Pointer place);
  void store(Pointer place) const;
  /// Of these keys and the others. The sum and the mean keep their type.
  RowTotals join(const RowTotals &other) const;

  Exprs values() const { return {max, sum, mean}; }
  static RowTotals of(llvm::ArrayRef<Expr> values) {
    return {values[0], values[1], values[2]};
  }
};

/// What `backward` has, and whether the rows have `sinks`.
struct PairConfig : BackwardConfig {
  static PairConfig of(auto op) {
    return {BackwardConfig::of(op), op.getSinks()};
  }

  std::string name(llvm::StringRef kind) const {
    return kind.str() + suffix() + (sinks ? "_sinks" : "");
  }
  /// The parameters of a kernel that calls `rowOf`.
  std::vector<Parameter> withTotals(llvm::ArrayRef<Parameter> own) const;

  bool sinks = false;
};

/// Tokens are local indices, as i64.
class PairHead : public BackwardHead {
public:
  PairHead(const PairConfig &config, const Slice &slice);

  Pairs pair(Expr query, Expr key) const {
    return {*this, {queries, query}, {keys, key}};
  }
  /// Whether neither the head nor its batch row is padding.
  Expr isReal() const;
  Expr isLarge(Expr query) const {
    return isReal() & BackwardHead::isLarge({queries, query});
  }
  Expr maySee(Expr query, Expr key) const {
    return classify(TokenTile{queries, query}.bounds(),
                    TokenTile{keys, key}.bounds())
        .visible;
  }
  /// A key's row of "k" or "v".
  Address ofKey(const std::string &name, Expr key) const;
  /// Where the parameter `totals` has those of a query in part number `part`.
  Pointer totalsOf(Expr query, Operand part = 0) const;

  /// Of a query and a key, and of its cotangent and the key's value.
  Expr product(Expr query, Expr key) const;
  Expr weightGrad(Expr query, Expr key) const;

  /// A weight is `exp(score - max) / sum`. `sum` is 0 if the row adds nothing.
  struct Row {
    Expr query, max, sum, delta;
  };
  Row rowOf(Expr query) const;

  /// As f32: the weight after dropout, and the gradients of the product of the
  /// query and the key, of the bias, and of the slope.
  struct Grads {
    Expr weight, product, bias, slope;
  };
  /// All are exactly 0 for a pair that has no weight, whatever its rows hold.
  Grads gradsOf(const Row &row, Expr key) const;

  const PairConfig &config;
  Expr queries, keys, kvHead;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H
