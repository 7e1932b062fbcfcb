//===- DecodeConfig.h - What specialises a decode kernel ------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H

#include "Kernels/Attention/ForwardConfig.h"
#include "Kernels/Cache/Cache.h"

namespace meshattn::kernels {

/// A forward pass that neither accumulates nor finalizes, over a cache.
struct DecodeConfig : ForwardConfig, CacheFormat {
  /// Those of the `decode` kernel, in calling order.
  std::vector<Parameter> cacheParameters() const;
  /// The element type of `k` and `v`.
  mlir::Type storedType() const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
