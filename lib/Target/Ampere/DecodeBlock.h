//===- DecodeBlock.h - The decode schedule for mma.sync -------------------===//
//
// A block takes one split of one KV head's keys, for up to 64 of the rows that
// read it. A warp multiplies 16 rows by a slice of 16 keys at a time. How the
// warps share a tile's four slices depends on how many rows there are:
//
//   rows       warp 0         warp 1         warp 2         warp 3
//   to 16      slice 0        slice 1        slice 2        slice 3
//   to 32      slices 0, 2    slices 0, 2    slices 1, 3    slices 1, 3
//   to 64      all            all            all            all
//
// One barrier a tile publishes its stage of the ring and frees the one before.
// Warps that have the same rows merge their partials at the end.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_AMPERE_DECODEBLOCK_H
#define MESHATTN_LIB_TARGET_AMPERE_DECODEBLOCK_H

#include "Kernels/Attention/Decode.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Patch.h"

namespace meshattn::kernels::gpu {

/// A block's warps, and its offsets in shared memory. The ring is at 0, and at
/// the end the warps' partials are.
struct DecodeTiling {
  DecodeTiling(const DecodeConfig &config, int64_t warps, int64_t stages);
  /// Nothing for heads that are too large for a warp's registers.
  static std::optional<DecodeTiling> of(const DecodeConfig &config);

  int64_t threads() const { return warps * kWarpSize; }
  /// The rows of a tile, and its keys.
  int64_t side() const { return warps * kStep; }

  int64_t warps, stages, warpQueryBytes, q, list, bytes;
};

/// What a block does for one tile of rows.
struct DecodeWork {
  /// They have this split's outputs.
  const Arguments &arguments;
  /// An i64. The others are i32.
  Expr batch;
  Expr kvHead, split;
  GroupRows rows;
  Expr firstRow;

  Expr size(llvm::StringRef name) const {
    return arguments[name].to(split.type());
  }
  ForwardHead head(const DecodeConfig &config, const Layout &layout,
                   Expr index) const {
    return {config, arguments, layout, batch, index.to(batch.type())};
  }
};

void attendByBlock(const Entry &entry, const DecodeConfig &config,
                   const DecodeTiling &tiling, const DecodeWork &work);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_AMPERE_DECODEBLOCK_H
