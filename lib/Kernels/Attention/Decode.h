//===- Decode.h - Attention over a cache, less its schedule ---------------===//
//
// Decoding is the forward pass of Forward.h with other rows and other keys. A
// tile's rows are the (query, head) pairs that read one KV head, so that they
// share one read of it, and its keys are the slots of a cache. A target runs:
//
//   own = argumentsOfSplit(config, arguments, split);
//   GroupRows rows(own, kvHead);
//   Cache cache(config, own, batch);
//   ForwardHead head(config, own, layout, batch, rows.head(row));  each row
//   for every `splits`-th tile of keys, from tile `split` on:
//     slot = cache.locate(key);                                    each key
//     products = dot(q, cache.k.at(slot, kvHead)) * its scale;
//     weights = as in Forward.h;
//     acc += dot(weights * the values' scales, cache.v.at(slot, kvHead));
//
// A head's own `k` and `v` mean nothing here. A slot that is not
// `head.keys.isReal` may hold anything, and so may its scales: the target must
// take zeros for its row of V and for that row's scale.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_DECODE_H
#define MESHATTN_LIB_KERNELS_ATTENTION_DECODE_H

#include "Kernels/Attention/DecodeConfig.h"
#include "Kernels/Attention/Forward.h"

namespace meshattn::kernels {

/// The arguments, with `acc`, `max` and `sum` at the partial of `split`, an
/// i64. A ForwardHead refers to them, so they must outlive it.
Arguments argumentsOfSplit(const DecodeConfig &config,
                           const Arguments &arguments, Expr split);

/// The rows that read one local KV head: each query in turn, with each of the
/// group's local heads. Everything has the type of `kvHead`, i32 or i64.
class GroupRows {
public:
  GroupRows(const Arguments &arguments, Expr kvHead);

  /// How many rows to size a grid for. Padded query heads give the last KV head
  /// more, so a block must stride over the tiles of rows up to `count`.
  static int64_t usualCount(IntegerLookup integer);
  /// Likewise, as an i64.
  static Expr usualCount(const Arguments &arguments);

  /// It may be 0.
  Expr count() const { return rowCount; }
  /// These two take a row below `count`.
  Expr query(Expr row) const { return row / headCount; }
  Expr head(Expr row) const { return firstHead + row % headCount; }

  Expr firstHead, headCount;

private:
  Expr rowCount;
};

/// Where a key is: what a batch stride and a token stride multiply, as i64.
struct Slot {
  Expr page, token;
};

/// One of a cache's tensors. Strides are i64.
struct CacheTensor {
  Expr offset(const Slot &slot) const {
    return slot.page * pageStride + slot.token * tokenStride;
  }
  Pointer head(Expr kvHead) const {
    return first + kvHead.to(headStride.type()) * headStride;
  }
  /// A row's first element, or a scale.
  Pointer at(const Slot &slot, Expr kvHead) const {
    return head(kvHead) + offset(slot);
  }

  Pointer first;
  Expr pageStride, tokenStride, headStride;
  /// The constant 1 unless the cache is strided.
  Expr dimStride;
};

/// The keys and values of one batch row.
class Cache {
public:
  /// `batch` is a local index, as an i64.
  Cache(const CacheFormat &config, mlir::Type stored,
        const Arguments &arguments, Expr batch);
  Cache(const DecodeConfig &config, const Arguments &arguments, Expr batch)
      : Cache(config, config.storedType(), arguments, batch) {}

  /// Any key that is not negative, as an i32 or i64, gives a slot that exists:
  /// those past the end give the last. It may only run where there are keys.
  Slot locate(Expr key) const;

  CacheTensor k, v;
  /// Only if the cache is quantized.
  CacheTensor kScales, vScales;

private:
  bool isPaged;
  Expr batch;
  Pointer pages;
  /// These are i32.
  Expr lastKey, pageSlots, lastPage;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_DECODE_H
