//===- ForwardWork.h - What every GPU's forward schedule has --------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
#define MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H

#include "Target/ForwardSteps.h"
#include "Target/Gpu/Patch.h"
#include "Target/Gpu/WorkList.h"

namespace meshattn::kernels::gpu {

/// A tile of queries, by its batch row, head and first query, as i32.
struct Assignment {
  Expr batch, head, firstQuery;
};

/// The `index`th to be started of the tiles of `rows` queries. The last queries
/// go first, since a causal mask leaves them most work. A tile may be of
/// several heads, which are `packed`.
inline Assignment assign(const AttentionWork &config, const Thread &own,
                         int64_t rows, Expr index, int64_t packed = 1) {
  int64_t keyBytes =
      (config.headSize + config.valueSize) * bytesOf(config.type);
  Expr cached = max(kCacheBytes / keyBytes / max(own.size("keys"), 1), 1);
  auto inPacks = [&](Expr count) {
    return packed > 1 ? ceilDiv(count, packed) : count;
  };
  Expr heads = inPacks(own.size("heads")), allHeads = own.size("batch") * heads;
  Expr group = inPacks(own.arguments["group"]);
  Expr section = min(cached.to(group.type()) * group, allHeads.to(group.type()))
                     .to(index.type());
  Expr tiles = ceilDiv(own.size("queries"), rows);
  auto [slice, turn] = slotOf(index, allHeads, tiles, section);
  return {slice / heads, slice % heads * packed, (tiles - 1 - turn) * rows};
}

/// What a thread carries from one tile of keys to the next. Its members are for
/// whole warps, and for `head`'s rows from `first` on, of which `patch` gives
/// each warp whole ones.
struct Running {
  /// Any incoming partial.
  static Running start(const Patch &patch, const ForwardSteps &head,
                       Expr first) {
    Expr end = head.queries.count().to(first.type());
    return {head.program.accumulates ? patch.load(head.acc, first, end)
                                     : patch.zeros(),
            head.at(patch.rows(first)).initial()};
  }

  /// After the last key, redoes what hidden keys or scores past `scoreLimit`
  /// have spoilt. A thread takes up to `width` of its columns at once, a
  /// multiple of 4 that the spare registers limit. `tileKeys` is as for `Redo`.
  void mend(const Patch &patch, const ForwardSteps &head, Expr first,
            int64_t width, Expr tileKeys = {});

  /// Mends the rows and writes their statistics. It stores a partial, and
  /// leaves a final output to `send`.
  void finish(const Patch &patch, const ForwardSteps &head, Expr first,
              int64_t width, llvm::function_ref<void(const Fragment &)> send) {
    mend(patch, head, first, width);
    Fragment output =
        head.at(patch.rows(first)).finish(softmax).output(accumulator);
    if (head.program.finalizes)
      return send(output);
    patch.store(output, head.result, first,
                head.queries.count().to(first.type()));
  }

  auto fields() { return std::tie(accumulator, softmax.max, softmax.sum); }

  Fragment accumulator;
  SoftmaxState softmax;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
