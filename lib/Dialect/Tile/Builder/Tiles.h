//===- Tiles.h - Writing a tile program -----------------------------------===//
//
// An `Expr` may be a tile. Most of these also take scalars, and then emit
// scalar code, so one statement of a step serves a tile and a single pair.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_DIALECT_TILE_BUILDER_TILES_H
#define MESHATTN_LIB_DIALECT_TILE_BUILDER_TILES_H

#include "Dialect/Tile/Builder/Emit.h"
#include "meshattn/Dialect/Tile/IR/Tile.h"

namespace meshattn::kernels {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// A side that the target chooses.
constexpr int64_t kOpen = mlir::ShapedType::kDynamic;

using Body = llvm::function_ref<Exprs(Exprs)>;
/// Fills `region` with what `body` emits for arguments of these types, and
/// returns what that does.
Exprs buildBlock(Emitter &emit, mlir::Region &region, mlir::TypeRange types,
                 Body body);
/// Likewise, and yields it.
Exprs buildRegion(Emitter &emit, mlir::Region &region, mlir::TypeRange types,
                  Body body);
/// What a value is called where the program is printed.
Expr named(llvm::StringRef name, Expr value);

/// Applies `function` to the scalars at each place.
Exprs mapAll(llvm::ArrayRef<Expr> values, Body function);
template <typename Function, std::same_as<Expr>... Rest>
Expr map(Function function, Rest... values) {
  return mapAll({values...}, [&](const Exprs &all) {
    const Expr *next = all.begin();
    return Exprs{std::apply(function, std::tuple{Rest(*next++)...})};
  })[0];
}
/// A tile of `value`, with the shape of `like`, or a row of `width` for each of
/// its indices.
Expr splat(Expr value, Expr like, int64_t width = 0);
/// One row of `value`. If it is open, a `tile.for` must come to carry it.
Expr splatRow(Expr value, int64_t width = kOpen);
/// A `tile.apply` of a copy of `function`, which ends in any op of its results.
Exprs applyCopy(Emitter &emit, mlir::Block &function,
                llvm::ArrayRef<Expr> inputs);

/// `sum * decay + left * right`; see `tile.dot`.
struct Dot {
  Expr left, right, sum = {}, decay = {}, scores = {};
  bool leftTransposed = false, rightTransposed = false;
};
Expr dot(const Dot &product);
/// Gives a value for each of a tile's `kept`, or for a row or column a scalar.
Expr reduce(tile::Combiner combiner, Expr input, std::optional<tile::Side> kept,
            Expr total = {}, Expr decay = {});

/// One step of that, on scalars. A maximum passes over a `term` that is NaN.
Expr combine(tile::Combiner combiner, Expr total, Expr term);

/// `body` takes the indices, which are the tile's `side`, and what is carried.
Exprs forTiles(tile::Side side, Expr count, llvm::ArrayRef<Expr> initial,
               llvm::function_ref<Exprs(Expr, Exprs)> body);

/// `2^(x * factor)`, as `tile.exp2`.
Expr fastExp2(Expr x, double factor);
/// An i1, for an f32 that is neither NaN nor infinite.
Expr isFinite(Expr value);

/// Places in a buffer: one, or a tile of them.
struct Address {
  Address() = default;
  Address(Pointer first) : first(first) {}
  /// Adds a term. Only the last may have no stride.
  Address at(Expr index, Expr stride = {}) const;
  /// For an address whose indices are scalars.
  Pointer pointer() const;

  /// With an `end`, the last index may reach past it.
  Expr read(Expr end = {}, Operand fill = 0) const;
  void write(Expr value, Expr end = {}) const;
  void add(Expr value, Expr contended) const;
  /// A row of `width` from each place; see `tile.load`.
  Expr load(int64_t width, Expr step = {}, Expr mask = {},
            bool finite = false) const;
  void store(Expr value, bool adds = false, Expr mask = {}) const;

  Pointer first;
  llvm::SmallVector<mlir::Value> indices, strides;
};

/// Bounds are stored for runs of this many tokens.
constexpr int64_t kRunLength = 16;

/// The least and greatest tags of some tokens, as i32. Padding counts as
/// segment -1.
struct Bounds {
  Expr minPosition, maxPosition, minSegment, maxSegment;

  /// Of these tokens and the others.
  Bounds join(const Bounds &other) const;
  Exprs values() const {
    return {minPosition, maxPosition, minSegment, maxSegment};
  }
  static Bounds of(llvm::ArrayRef<Expr> values) {
    return {values[0], values[1], values[2], values[3]};
  }
  Bounds with(llvm::ArrayRef<Expr> values) const { return of(values); }
};

/// A pair of tiles is skipped unless `visible`, needs no mask if `full`, and is
/// otherwise partial. Both are i1, and err towards partial.
struct TileClass {
  Expr visible, full;
};

/// A `!tile.tokens`, and some of them.
struct TokenTile {
  Expr tag(tile::Plane plane) const;
  Expr position() const { return tag(tile::Plane::Position); }
  Expr segment() const { return tag(tile::Plane::Segment); }
  /// Of the run that a single token is in.
  Bounds bounds() const;

  Expr tokens, indices;
};

/// A `tile.for_visible`. `body` takes the tokens, whether they need no mask,
/// and what is carried.
Exprs forVisible(
    Expr tokens, const TokenTile &held, Expr part, Expr parts,
    llvm::function_ref<TileClass(Bounds rows, Bounds columns)> classify,
    llvm::ArrayRef<Expr> initial,
    llvm::function_ref<Exprs(TokenTile, Expr, Exprs)> body);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_DIALECT_TILE_BUILDER_TILES_H
