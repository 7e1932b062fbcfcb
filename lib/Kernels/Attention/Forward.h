//===- Forward.h - Attention's forward pass, less its schedule ------------===//
//
// What attention means is here and in Head.h, once. A target owns the loops,
// the two matrix products and the movement of rows, and runs:
//
//   ForwardHead head(config, arguments, layout, batch, h);
//   state = head.start(rows);
//   acc = config.accumulates ? rows of head.acc : 0;
//   for each tile of keys:
//     pair = head.classify(head.queries.bounds(..), head.keys.bounds(..));
//     if pair.visible:
//       scores = head.score(dot(q, k), rows, columns, pair.full);
//       [weights, correction] = head.softmax.update(state, scores);
//       acc = acc * correction + dot(head.drop(weights, tags), v);
//   total = head.finish(state, rows);
//   rows of head.result = head.output(total, acc);
//
// Zero times NaN is NaN, so the target must zero each row of V that is not
// `head.keys.isReal`. Padded rows of Q and K may hold anything.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_FORWARD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_FORWARD_H

#include "Kernels/Attention/ForwardConfig.h"
#include "Kernels/Attention/Head.h"
#include "Kernels/Attention/Softmax.h"

namespace meshattn::kernels {

/// The steps for one query head of one batch row.
class ForwardHead : public AttentionHead {
public:
  /// `batch` and `head` are local indices, as i64.
  ForwardHead(const ForwardConfig &config, const Arguments &arguments,
              const Layout &layout, Expr batch, Expr head);

  /// The state before any key: the incoming partial's, or that of empty rows.
  SoftmaxState start(const Coordinates &rows) const;

  TileClass classify(const Bounds &queryBounds, const Bounds &keyBounds) const;

  /// Turns products of queries and keys into what `softmax` takes. `full` is an
  /// i1 that holds only if `classify` said so of tiles that contain this one.
  Fragment score(const Fragment &products, const Coordinates &rows,
                 const Coordinates &columns, Expr full) const;
  /// Likewise, for a target that keeps its own copy of the tags.
  Fragment score(const Fragment &products, const Coordinates &rows,
                 TagSource tags, Expr full) const;

  /// Stores the log-sum-exp, or the partial's maximum and sum, and returns the
  /// state that `output` takes.
  SoftmaxState finish(const SoftmaxState &state, const Coordinates &rows) const;
  /// What belongs in `result`, still as f32, for some columns of accumulator.
  Fragment output(const SoftmaxState &total, const Fragment &accumulator) const;

  /// If the scale is fused, the magnitude of a row's maximum past which its
  /// rounding may take the weights out of their type's range.
  std::optional<double> scoreLimit() const;

  /// The partial's rows, unless the kernel neither reads nor writes one.
  Rows acc;
  /// The rows of `out` if the kernel finalizes, and otherwise `acc`.
  Rows result;
  Softmax softmax;

private:
  /// The softmax can apply the scale only if it keeps the order of scores, and
  /// keeps -inf. Any other is applied along with the mask.
  Expr canDeferScale() const;
  std::optional<Expr> pendingScale() const;

  const ForwardConfig &config;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_FORWARD_H
