//===- Head.h - One head's tokens, rows and scores ------------------------===//
//
// What the forward and the backward pass share: where a head's rows are, which
// tiles it skips, and the terms of a score. The backward pass thus recomputes
// exactly the scores that the forward pass saw.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H
#define MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H

#include "Kernels/Attention/AttentionConfig.h"
#include "Kernels/Attention/Dropout.h"

namespace meshattn::kernels {

/// The element of `alibi_slopes` or `sinks` for a local query head.
Expr perHead(const Arguments &arguments, llvm::StringRef name, Expr head);

/// Gives the tags of a tile's queries and of its keys, with the indices that
/// the config needs. Unless `config.alwaysNeedsTags()`, it runs only where the
/// mask does.
using TagSource = llvm::function_ref<std::pair<Tags, Tags>()>;

/// One query head of one batch row.
class AttentionHead : public Slice {
public:
  TileClass classify(const Bounds &queryBounds, const Bounds &keyBounds) const;
  /// Reads the tags of a tile's queries and keys from memory.
  std::pair<Tags, Tags> tags(const Coordinates &rows,
                             const Coordinates &columns) const;
  /// Zeros the weights that any dropout drops, and scales the rest.
  Fragment drop(const Fragment &weights, TagSource tags) const;

  OldTokens queries, keys;
  /// The local KV head that this one reads, as an i64.
  Expr kvHead;
  Rows q, k, v;
  /// An f32.
  Expr scale;

protected:
  /// `batch` and `head` are local indices, as i64.
  AttentionHead(const AttentionConfig &config, const Arguments &arguments,
                const Layout &layout, Expr batch, Expr head);

  /// Whether scores stay unscaled until the exponent's FMA.
  bool fusesScale() const;
  /// Head `which` of the tensor `name`, with the strides named for `strides`.
  Rows stridedRows(llvm::StringRef name, const std::string &strides,
                   Expr which) const;
  /// Head `which` of `heads` in a dense f32 tensor with rows of `size`.
  Rows denseRows(llvm::StringRef name, const OldTokens &tokens, Expr heads,
                 Expr which, int64_t size, mlir::Type element = {}) const;
  /// This head's part of an f32 tensor with one element for each of `tokens`.
  Pointer statistic(llvm::StringRef name, const OldTokens &tokens) const;

  Pairs pairs(const Coordinates &rows, TagSource tags) const;
  /// With a softcap, scores are these times `cap`.
  Fragment saturations(const Fragment &products) const;
  /// What ALiBi's slope multiplies.
  Fragment distances(const Pairs &pairs) const;
  /// Adds the bias and ALiBi's term, where there are such.
  Fragment addTerms(Fragment scores, const Pairs &pairs) const;
  /// `scores` if `full`, and otherwise what `unmasked` gives, or `scores` if it
  /// is null, with -inf for hidden pairs.
  Fragment hide(const Fragment &scores, const Coordinates &rows, TagSource tags,
                Expr full,
                llvm::function_ref<Fragment()> unmasked = nullptr) const;

  /// The softcap, if there is one.
  Expr cap;

private:
  const AttentionConfig &shared;
  /// ALiBi's slope, and the scale over the softcap, where there are such.
  Expr slope, capScale;
  std::optional<Dropout> dropout;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_HEAD_H
