//===- BackwardConfig.h - What specialises a backward kernel --------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H

#include "Kernels/Attention/AttentionConfig.h"

namespace meshattn::kernels {

/// A descriptor, checked.
struct BackwardConfig : AttentionConfig {
  /// Reads a descriptor of any `kind` and any head size. Gives nothing after a
  /// diagnostic.
  static std::optional<BackwardConfig>
  parse(mlir::DictionaryAttr descriptor,
        llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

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

/// Returns the `backward` kernel of a descriptor, or null after a diagnostic.
std::unique_ptr<Kernel>
getBackwardKernel(mlir::DictionaryAttr descriptor,
                  llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_BACKWARDCONFIG_H
