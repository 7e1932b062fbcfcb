// The arithmetic of one warp's quarter of a wgmma: 16 rows by N columns by 16.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_WARPPRODUCT_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_WARPPRODUCT_H

#include "emulator/ptx/Warp.h"

namespace meshattn::emulator {

struct WarpProduct {
  Type element; // f16 or bf16; the accumulator is f32.
  std::span<const Reg> accumulator;
  std::span<const Reg> fragments; // A, unless it is `a`.
  const SharedMatrix *a, *b;      // Of A, only the warp's rows.
  const std::byte *shared;
  bool accumulates, negates;

  void run(Warp &warp) const;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_WARPPRODUCT_H
