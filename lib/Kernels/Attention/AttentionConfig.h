//===- AttentionConfig.h - What specialises an attention kernel -----------===//
//
// A feature that a descriptor leaves out costs its kernel nothing: no
// parameter, no register and no branch. The features' sizes and tensors are
// parameters. What the forward and the backward pass have in common is here.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H
#define MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H

#include "Kernels/Attention/Visibility.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

/// Takes a descriptor's entries one at a time. Each member gives false after a
/// diagnostic.
class DescriptorReader {
public:
  /// `pass` is what diagnostics call the kernel.
  DescriptorReader(mlir::DictionaryAttr descriptor, llvm::StringRef pass,
                   llvm::function_ref<mlir::InFlightDiagnostic()> emitError);

  bool has(llvm::StringRef name) const { return bool(unread.get(name)); }
  bool type(llvm::StringRef name, mlir::Type &type);
  bool size(llvm::StringRef name, int64_t &size);
  bool flag(llvm::StringRef name, bool &flag);
  /// These two may be absent.
  bool option(llvm::StringRef name, bool &flag);
  bool function(llvm::StringRef name, mlir::FunctionType type,
                std::optional<UserFunction> &function);
  /// Says what `name` must be, unless `holds`.
  bool require(bool holds, llvm::StringRef name, const llvm::Twine &what) const;
  /// Checks that every entry has been taken.
  bool finish() const;

private:
  mlir::NamedAttrList unread;
  llvm::StringRef pass;
  llvm::function_ref<mlir::InFlightDiagnostic()> emitError;
};

struct AttentionConfig {
  /// Whether the fused kernels take these head sizes. If not, it says so.
  bool
  checkFits(llvm::StringRef pass,
            llvm::function_ref<mlir::InFlightDiagnostic()> emitError) const;

  /// Whether a score is more than a scaled product.
  bool altersScores() const { return softcap || scoresNeedTags(); }
  /// Whether even a tile with no mask needs its tokens' tags for its scores.
  bool scoresNeedTags() const { return bias || alibi || scoreFunction; }
  /// Likewise, for its scores or for dropout.
  bool alwaysNeedsTags() const { return scoresNeedTags() || dropout; }
  bool needsQueryIndices() const { return dropout; }
  bool needsKeyIndices() const { return bias || visibility.tensor || dropout; }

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

protected:
  bool readShared(DescriptorReader &reader);
  std::string sharedSuffix() const;
  /// Puts a pass's `own` parameters after the shared ones of their kind.
  std::vector<Parameter> withShared(llvm::ArrayRef<Parameter> own) const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_ATTENTIONCONFIG_H
