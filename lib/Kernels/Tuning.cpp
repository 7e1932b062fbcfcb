#include "meshattn/Kernels/Tuning.h"

#include "meshattn/Kernels/Kernel.h"

using namespace mlir;

namespace meshattn::kernels {

std::string suffixOf(const Tuning &tuning) {
  std::string text;
  for (const auto &[name, value] : tuning)
    text += "_" + name + std::to_string(value);
  return text;
}

std::optional<Tuning>
Kernel::completeTuning(const Target &target, const Tuning &changes,
                       function_ref<InFlightDiagnostic()> emitError) const {
  std::vector<Tuning> known = tunings(target);
  if (known.empty()) {
    emitError() << "kernel " << name() << " has no tuned form on "
                << target.name();
    return std::nullopt;
  }
  Tuning tuning = known.front();
  for (const auto &[key, value] : changes) {
    if (!tuning.contains(key)) {
      InFlightDiagnostic error = emitError();
      error << "kernel " << name() << " has no '" << key << "' to tune, only ";
      llvm::interleaveComma(llvm::make_first_range(tuning), error);
      return std::nullopt;
    }
    tuning[key] = value;
  }
  return tuning;
}

} // namespace meshattn::kernels
