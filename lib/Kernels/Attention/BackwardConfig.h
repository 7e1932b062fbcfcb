//===- BackwardConfig.h - What specialises a backward kernel --------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H

#include "Kernels/Attention/AttentionConfig.h"

namespace meshattn::kernels {

struct BackwardConfig : AttentionConfig {
  static BackwardConfig of(auto op) {
    return {AttentionConfig::of(op),
            op.getDeterministic(),
            op.getDlse(),
            op.getBiasGrad(),
            op.getAlibiGrad(),
            op.getWrites().value_or(nullptr)};
  }

  /// What follows the kind in a kernel's name, with its underscore.
  std::string suffix() const;
  /// The inputs and scalars of every kernel of the backward pass, and its
  /// `own` parameters, in calling order.
  std::vector<Parameter> parametersWith(llvm::ArrayRef<Parameter> own) const;

  bool deterministic = false;
  /// Whether the log-sum-exp has a cotangent.
  bool dlse = false;
  bool biasGrad = false;
  bool alibiGrad = false;
  /// If not null, dK and dV have this type, and are written and not added to.
  mlir::Type writes;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H
