//===- ForwardConfig.h - What specialises a forward kernel ----------------===//
//
// A feature that a descriptor leaves out costs its kernel nothing: no
// parameter, no register and no branch. The features' sizes and tensors are
// parameters.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_COMMON_FORWARDCONFIG_H
#define MESHATTN_LIB_KERNELS_COMMON_FORWARDCONFIG_H

#include "Kernels/Common/Visibility.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

/// A descriptor, checked.
struct ForwardConfig {
  /// Reads a descriptor of any `kind` and any head size. Gives nothing after a
  /// diagnostic.
  static std::optional<ForwardConfig>
  parse(mlir::DictionaryAttr descriptor,
        llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

  /// What follows the kind in a kernel's name, with its underscore.
  std::string suffix() const;
  /// Those of the `forward` kernel: inputs, outputs and then scalars.
  std::vector<Parameter> parameters() const;

  /// Whether a score is more than a scaled product.
  bool altersScores() const { return softcap || scoresNeedTags(); }
  /// Whether even a tile with no mask needs its tokens' tags.
  bool scoresNeedTags() const { return bias || alibi || scoreFunction; }
  bool needsKeyIndices() const { return bias || visibility.tensor; }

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
  bool sinks = false;
  bool accumulates = false;
  bool finalizes = false;
};

/// Returns the `forward` kernel of a descriptor, or null after a diagnostic.
std::unique_ptr<Kernel>
getForwardKernel(mlir::DictionaryAttr descriptor,
                 llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_COMMON_FORWARDCONFIG_H
