//===- DecodeConfig.h - What specialises a decode kernel ------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H

#include "Kernels/Attention/ForwardConfig.h"

namespace meshattn::kernels {

/// How a cache is stored, for the kernels that read it and that write it.
struct CacheFormat {
  static CacheFormat of(auto op) {
    return {op.getQuantized(), op.getPaged(), op.getStrided()};
  }
  std::string formatSuffix() const;
  /// Puts the parameters that the format brings among a kernel's `own`. Any
  /// scales are of the kind `scales`.
  std::vector<Parameter> withFormat(std::vector<Parameter> own,
                                    Parameter::Kind scales) const;

  bool quantized = false;
  bool paged = false;
  bool strided = false;
};

/// A forward pass that neither accumulates nor finalizes, over a cache.
struct DecodeConfig : ForwardConfig, CacheFormat {
  /// Those of the `decode` kernel, in calling order.
  std::vector<Parameter> cacheParameters() const;
  /// The element type of `k` and `v`.
  mlir::Type storedType() const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
