//===- Tuning.h - The choices that change only a kernel's speed -----------===//

#ifndef MESHATTN_KERNELS_TUNING_H
#define MESHATTN_KERNELS_TUNING_H

#include "meshattn/Kernels/Target.h"

#include "mlir/IR/BuiltinAttributes.h"

#include <cstdint>
#include <map>
#include <string>

namespace meshattn::kernels {

/// Tile sizes, stages and the like, by name. A switch is 0 or 1.
using Tuning = std::map<std::string, int64_t>;

/// What a tuning adds to a kernel's name, such as "_keys128_stages2".
std::string suffixOf(const Tuning &tuning);

/// From a dictionary of integers. Null gives nothing.
std::optional<Tuning> tuningOf(mlir::DictionaryAttr values);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_TUNING_H
