//===- Slots.h - Where the rows of a tile of keys are ---------------------===//
//
// A tile is a table of its keys' offsets, which the program's own addresses
// give. So pages of any size, or a list of keys, cost the products nothing.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_SLOTS_H
#define MESHATTN_LIB_TARGET_CPU_SLOTS_H

#include "Target/ForwardSteps.h"

namespace meshattn::kernels::cpu {

/// The offset of a padded key.
constexpr int64_t kNoOffset = INT64_MIN;

/// Some rows of one tensor. `offsets` has an i64 for each, which counts
/// elements from `first`.
struct TileRows {
  Pointer first, offsets;

  /// Nothing may be read there if the key is padding.
  Pointer operator[](Expr key) const { return first + offsets.load(key); }
  Expr isReal(Expr key) const { return offsets.load(key) != kNoOffset; }
  Pointer rowOr(Expr key, Pointer zeros) const {
    return {select(isReal(key), (*this)[key].address, zeros.address),
            first.element};
  }
};

/// The tensors that have offsets of their own.
enum Tensor : uint8_t { kK, kV, kScales, kTensors };

/// The tables of two tiles, 0 and 1, so that one can be prefetched under the
/// work on the other.
struct SlotTables {
  /// The size of those with `room` for so many keys.
  static int64_t floats(int64_t room) { return 2 * (2 * room) * int{kTensors}; }

  Pointer offsets(Expr table, int tensor) const {
    return first + (table * int{kTensors} + tensor) * room;
  }

  /// Finds the slots of keys `[begin, end)` of the tile from `firstKey` on, and
  /// of a few beside those.
  void list(const ForwardSteps &steps, Expr firstKey, Expr begin, Expr end,
            Expr table) const {
    constexpr int64_t kLanes = kRunLength / 2;
    const ForwardProgram &program = steps.program;
    end.emitter().loop(begin & -kLanes, end, kLanes, [&](Expr key) {
      Coordinates keys{Fragment::of(firstKey + key), kLanes};
      ForwardSteps own = steps.atKeys(keys);
      Expr isReal = steps.keys.tag(tile::Plane::Segment, keys).at(0) >= 0;
      auto note = [&](int tensor, const Terms &terms) {
        offsets(table, tensor)
            .store(key, select(isReal, own.offsets(terms).at(0), kNoOffset));
      };
      note(kK, program.k);
      note(kV, program.v);
      if (program.quantized)
        note(kScales, program.scales[0]);
    });
  }

  /// To i64.
  Pointer first;
  int64_t room;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_SLOTS_H
