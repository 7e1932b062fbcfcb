//===- KeyRing.h - A cache's keys on their way through shared memory ------===//
//
// The ring has a stage for each tile of keys that is in use or in flight, and a
// tile has a slice of 16 keys for each warp. A warp copies its own slice: each
// lane finds where one key is, and hands that to the lanes that move its rows.
//
//   stage   | K V scales | K V scales | ...  | tags |
//             slice 0      slice 1
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_KEYRING_H
#define MESHATTN_LIB_TARGET_AMPERE_KEYRING_H

#include "Target/ForwardSteps.h"
#include "Target/Gpu/Patch.h"
#include "Target/Gpu/TokenTable.h"
#include "Target/Gpu/WorkList.h"

namespace meshattn::kernels::gpu {

class KeyRing {
public:
  KeyRing(const AttentionWork &config, Pointer start, Team team,
          int64_t stages);
  static int64_t stageBytes(const AttentionWork &config, int64_t warps);

  /// Some keys of the `turn`th tile, as they are stored. A key that is not real
  /// has zeros for its rows and scales.
  struct Slice {
    SharedTile k, v;
    /// If the cache is quantized: a field for K's scale, and one for V's.
    TokenTable scales;
  };
  Slice slice(Expr turn, Expr index) const;
  /// The tags of all of that tile, which its reader must write.
  TagTable tags(Expr turn) const;

  /// A lane's key. Finding it may read global memory.
  struct Located {
    ForwardSteps steps;
    Expr isReal;
  };
  Located locate(const ForwardSteps &head, Visit visit) const;
  /// Starts to copy in the `turn`th tile.
  void fetch(Expr turn, Located own) const;

private:
  Pointer sliceStart(Expr turn, Expr index) const;

  const AttentionWork &config;
  Pointer start;
  Team team, warpTeam;
  int64_t stages, warps;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_KEYRING_H
