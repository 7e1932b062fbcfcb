//===- CacheReader.h - Streaming a cache's tiles from memory --------------===//
//
// A core reads memory fastest from several places at once, each in the order of
// its addresses, as that is what its own prefetcher follows. So what is
// prefetched is cut by key into eight streams, which take turns a row at a
// time. It is the next KV head's part of the tile. But where a token's heads
// are neighbours, it is the next tile of all the task's heads, and tiles are
// short enough that two stay in the second-level cache.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_CACHEREADER_H
#define MESHATTN_LIB_TARGET_CPU_CACHEREADER_H

#include "Target/Cpu/CacheTile.h"
#include "Target/Cpu/Scratch.h"
#include "Target/ForwardSteps.h"

namespace meshattn::kernels::cpu {

/// The reader's part of a task's scratch.
struct ReaderScratch : ScratchPlan {
  ReaderScratch(const AttentionWork &config, const RegisterBlock &block);

  RowFormat kFormat, vFormat;
  /// The i64 offsets of two tiles, and those to prefetch.
  Region tables, ahead;
  Region zeros;
  /// A tile's scales, and its rows if they are staged.
  Region kScales, vScales, k, v;
};

/// The KV heads of a task, as i64.
struct HeadRange {
  Expr first, end;
  /// How many the launch's tasks have, but for the last.
  Expr usual;
};

class CacheReader {
public:
  /// `steps` are those of the task's first head.
  CacheReader(const ForwardSteps &steps, const ReaderScratch &scratch,
              Pointer base, const HeadRange &heads);

  /// Finds the slots of the tile from `firstKey` on, in `table`: 0 or 1.
  void list(Expr firstKey, Expr table) const;
  /// K and V of one head in the tile that `table` lists. Any scales go to
  /// scratch. `nextTable` lists the tile that will be read after it.
  std::pair<CacheTile, CacheTile> open(Expr kvHead, Expr table, Expr nextTable,
                                       Expr begin, Expr end) const;

  /// An i64, of whole runs. It is the same in all the tasks of a launch.
  Expr tileKeys;

private:
  /// The tensors that have offsets of their own.
  enum Tensor : uint8_t { kK, kV, kScales };

  Pointer offsets(Expr table, Tensor tensor) const;
  Pointer ahead(Tensor tensor) const;
  void listAhead(Expr kvHead, Expr nextHead, Expr table) const;

  Emitter &emit;
  const ForwardSteps &steps;
  const ForwardProgram &config;
  const ReaderScratch &scratch;
  Pointer base;
  HeadRange heads;
  /// K, V and their scales, less the terms of the keys.
  struct Source {
    /// The i64 `kvHead` counts from the launch's first.
    Pointer head(Expr kvHead) const { return first + kvHead * headStride; }

    Pointer first;
    Expr headStride;
  };
  Source sourceOf(const Terms &terms, mlir::Type element) const;
  Source k, v;
  /// An i1: whether to prefetch all of the heads together.
  Expr readsAcross;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_CACHEREADER_H
