//===- Knobs.h - A tuning, as the members of a struct ---------------------===//

#ifndef MESHATTN_LIB_TARGET_HOPPER_KNOBS_H
#define MESHATTN_LIB_TARGET_HOPPER_KNOBS_H

#include "meshattn/Kernels/Target.h"
#include "llvm/Support/FormatVariadic.h"

namespace meshattn::kernels::gpu::hopper {

/// One name of a tuning, its member, and the values that it may have.
template <typename Tiling>
struct Knob {
  llvm::StringLiteral name;
  int64_t Tiling::*member;
  int64_t least, most, step = 1;
};

/// Something that a tiling needs, and how much of it there is.
struct Need {
  int64_t wanted;
  llvm::StringRef what;
  int64_t available;
};

template <typename Tiling, size_t Count>
Tiling tilingOf(const Tuning &tuning, const Knob<Tiling> (&knobs)[Count]) {
  Tiling tiling{};
  for (const auto &knob : knobs)
    tiling.*knob.member = tuning.at(knob.name.str());
  return tiling;
}

Tuning tuningOf(const auto &tiling, const auto &knobs) {
  Tuning tuning;
  for (const auto &knob : knobs)
    tuning[knob.name.str()] = tiling.*knob.member;
  return tuning;
}

/// Why no kernel has a tiling, or nothing if one does.
using Flaw = std::optional<std::string>;

Flaw outOfRange(const auto &tiling, const auto &knobs) {
  for (auto [name, member, least, most, step] : knobs) {
    int64_t value = tiling.*member;
    if (value < least || value > most)
      return llvm::formatv("'{0}' is {1}, but must be from {2} to {3}", name,
                           value, least, most);
    if (value % step != 0)
      return llvm::formatv("'{0}' is {1}, but must be a multiple of {2}", name,
                           value, step);
  }
  return std::nullopt;
}

inline Flaw firstUnmet(llvm::ArrayRef<Need> needs) {
  for (auto [wanted, what, available] : needs)
    if (wanted > available)
      return llvm::formatv("these tiles need {0} {1}, but there are {2}",
                           wanted, what, available);
  return std::nullopt;
}

} // namespace meshattn::kernels::gpu::hopper

#endif // MESHATTN_LIB_TARGET_HOPPER_KNOBS_H
