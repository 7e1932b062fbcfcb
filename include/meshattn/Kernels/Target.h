//===- Target.h - The machine that kernels are generated for --------------===//

#ifndef MESHATTN_KERNELS_TARGET_H
#define MESHATTN_KERNELS_TARGET_H

#include "llvm/Support/Error.h"

#include <map>

namespace meshattn::kernels {

struct Target {
  enum class Kind : uint8_t { Cpu, Sm80, Sm90 };

  /// `name` is "cpu", "sm_80" or "sm_90". For "cpu", `processor` is an LLVM
  /// processor name such as "x86-64-v3", or empty for the host.
  static llvm::Expected<Target> get(llvm::StringRef name,
                                    llvm::StringRef processor = "");

  bool isGpu() const { return kind != Kind::Cpu; }
  llvm::StringRef name() const;

  Kind kind = Kind::Cpu;
  /// For the CPU: LLVM's triple and processor, and the instruction set
  /// extensions that kernels may use, sorted, by LLVM's names ("avx2").
  std::string triple;
  std::string processor;
  std::vector<std::string> features;
};

/// Choices that change only a kernel's speed, by name: tile sizes, stages and
/// the like. A switch is 0 or 1.
using Tuning = std::map<std::string, int64_t>;

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_TARGET_H
