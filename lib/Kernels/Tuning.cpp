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

std::optional<Tuning> tuningOf(mlir::DictionaryAttr values) {
  if (!values)
    return std::nullopt;
  Tuning tuning;
  for (mlir::NamedAttribute entry : values)
    tuning[entry.getName().str()] =
        llvm::cast<mlir::IntegerAttr>(entry.getValue()).getInt();
  return tuning;
}

} // namespace meshattn::kernels
