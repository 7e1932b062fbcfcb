//===- DecodeConfig.h - What specialises a decode kernel ------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H

#include "Kernels/Attention/ForwardConfig.h"

namespace meshattn::kernels {

/// How a cache is stored, for the kernels that read it and that write it.
struct CacheFormat {
  /// Gives false after a diagnostic.
  bool readFormat(DescriptorReader &reader);
  std::string formatSuffix() const;
  /// Puts the parameters that the format brings among a kernel's `own`. Any
  /// scales are of the kind `scales`.
  std::vector<Parameter> withFormat(std::vector<Parameter> own,
                                    Parameter::Kind scales) const;

  bool quantized = false;
  bool paged = false;
  bool strided = false;
};

/// A descriptor, checked. It is that of a forward pass which neither
/// accumulates nor finalizes, and says how the keys and values are stored.
struct DecodeConfig : ForwardConfig, CacheFormat {
  /// Gives false after a diagnostic.
  bool read(DescriptorReader &reader);

  /// Those of the `decode` kernel, in calling order.
  std::vector<Parameter> cacheParameters() const;
  /// The element type of `k` and `v`.
  mlir::Type storedType() const;
};

/// Returns the `decode` kernel of a descriptor, or null after a diagnostic.
std::unique_ptr<Kernel>
getDecodeKernel(mlir::DictionaryAttr descriptor,
                llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DECODECONFIG_H
