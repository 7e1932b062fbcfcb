//===- DecodeConfig.h - What specialises a decode kernel ------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_DECODECONFIG_H
#define MESHATTN_LIB_KERNELS_COMMON_DECODECONFIG_H

#include "Kernels/Common/ForwardConfig.h"

namespace meshattn::kernels {

/// A descriptor, checked. It is that of a forward pass which neither
/// accumulates nor finalizes, and says how the keys and values are stored.
struct DecodeConfig : ForwardConfig {
  /// Gives false after a diagnostic.
  bool read(DescriptorReader &reader);

  /// Those of the `decode` kernel, in calling order.
  std::vector<Parameter> cacheParameters() const;
  /// The element type of `k` and `v`.
  mlir::Type storedType() const;

  bool quantized = false;
  bool paged = false;
  bool strided = false;
};

/// Returns the `decode` kernel of a descriptor, or null after a diagnostic.
std::unique_ptr<Kernel>
getDecodeKernel(mlir::DictionaryAttr descriptor,
                llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_DECODECONFIG_H
