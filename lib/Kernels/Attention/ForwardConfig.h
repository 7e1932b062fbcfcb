//===- ForwardConfig.h - What specialises a forward kernel ----------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H

#include "Kernels/Attention/AttentionConfig.h"

namespace meshattn::kernels {

/// A descriptor, checked.
struct ForwardConfig : AttentionConfig {
  /// Reads a descriptor of any `kind` and any head size. Gives nothing after a
  /// diagnostic.
  static std::optional<ForwardConfig>
  parse(mlir::DictionaryAttr descriptor,
        llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

  /// What follows the kind in a kernel's name, with its underscore.
  std::string suffix() const;
  /// Those of the `forward` kernel: inputs, outputs and then scalars.
  std::vector<Parameter> parameters() const;

  bool sinks = false;
  bool accumulates = false;
  bool finalizes = false;
};

/// Returns the `forward` kernel of a descriptor, or null after a diagnostic.
std::unique_ptr<Kernel>
getForwardKernel(mlir::DictionaryAttr descriptor,
                 llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_FORWARDCONFIG_H
