//===- Cache.h - Where a cache's keys and values are ----------------------===//

#ifndef MESHATTN_LIB_KERNELS_CACHE_CACHE_H
#define MESHATTN_LIB_KERNELS_CACHE_CACHE_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

/// How a cache is stored, for the kernels that read it and that write it.
struct CacheFormat {
  static CacheFormat of(auto op) {
    return {op.getQuantized(), op.getPaged(), op.getStrided()};
  }

  std::string formatSuffix() const;
  /// Puts the parameters that the format brings among a kernel's `own`. Any
  /// scales are of the kind `scales`.
  std::vector<Parameter> withFormat(std::vector<Parameter> own,
                                    Parameter::Kind scales) const;
  /// The element type of `k` and `v`, for keys of `type`.
  mlir::Type storedType(mlir::Type type) const;

  bool quantized = false;
  bool paged = false;
  bool strided = false;
};

/// Where some keys, or one, are in a batch row's part of a cache.
class Slots {
public:
  /// `batch` is a local index, as an i64. Any i32 key that is not negative gives
  /// a slot that exists: those past the end give the last.
  Slots(const CacheFormat &format, const Arguments &arguments, Expr batch,
        Expr keys);

  /// The rows of "k" or of "v" in one KV head, and their scales if the cache is
  /// quantized.
  Address rows(const std::string &name, mlir::Type type, Expr kvHead) const;
  Address scales(const std::string &name, Expr kvHead) const;
  /// From one element of such a row to the next, or null if they are neighbours.
  Expr step(const std::string &name) const;

private:
  Address in(Pointer tensor, const std::string &strides, Expr kvHead) const;

  CacheFormat format;
  const Arguments &arguments;
  Expr pool, pages, tokens;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_CACHE_CACHE_H
