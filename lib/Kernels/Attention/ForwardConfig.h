//===- ForwardConfig.h - What specialises a forward kernel ----------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H

#include "Kernels/Attention/AttentionConfig.h"

namespace meshattn::kernels {

struct ForwardConfig : AttentionConfig {
  /// Of a kernel that makes a partial.
  static ForwardConfig of(auto op) {
    return {AttentionConfig::of(op), /*sinks=*/false, op.getAccumulates()};
  }

  /// What follows the kind in a kernel's name, with its underscore.
  std::string suffix() const;
  /// Those of the `forward` kernel: inputs, outputs and then scalars.
  std::vector<Parameter> parameters() const;

  bool sinks = false;
  bool accumulates = false;
  bool finalizes = false;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H
