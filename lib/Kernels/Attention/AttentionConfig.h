//===- AttentionConfig.h - What specialises an attention kernel -----------===//
//
// A feature that a declaration leaves out costs its kernel nothing: no
// parameter, no register and no branch. The features' sizes and tensors are
// parameters. What the forward and the backward pass have in common is here.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H

#include "Kernels/Attention/Visibility.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

struct AttentionConfig {
  static AttentionConfig of(AttentionDeclaration op);

  /// Whether a score is more than a scaled product.
  bool altersScores() const { return softcap || scoresNeedTags(); }
  /// Whether even a tile with no mask needs its tokens' tags for its scores.
  bool scoresNeedTags() const { return bias || alibi || scoreFunction; }

  /// f32, f16 or bf16.
  mlir::Type type;
  int64_t headSize = 0;
  int64_t valueSize = 0;
  Visibility visibility;
  bool softcap = false;
  /// The element type of the bias, if there is one.
  mlir::Type bias;
  bool alibi = false;
  std::optional<UserFunction> scoreFunction;
  bool dropout = false;

  std::string sharedSuffix() const;
  /// With a pass's `own` traits.
  AttentionWorkAttr work(Trait own, mlir::Type stored, mlir::Type writes) const;
  /// Puts a pass's `own` parameters after the shared ones of their kind.
  std::vector<Parameter> withShared(llvm::ArrayRef<Parameter> own) const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H
