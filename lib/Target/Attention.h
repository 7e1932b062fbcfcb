//===- Attention.h - What attention's schedules take from a program -------===//
//
// Both passes hold some tokens and loop over the tiles that those can see. A
// schedule finds its loads, products and stores here, and gets all that lies
// between them as steps on its own fragments, whose rows are always queries.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_ATTENTION_H
#define MESHATTN_LIB_TARGET_ATTENTION_H

#include "Target/Schedule.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

/// A `#kernel.attention`.
struct AttentionWork {
  explicit AttentionWork(mlir::Attribute work);

  /// Whether it has any of these.
  bool has(Trait some) const { return bitEnumContainsAny(traits, some); }
  /// Whether even a tile with no mask reads its tokens' tags.
  bool alwaysNeedsTags() const { return has(Trait::AlwaysTags); }
  bool needsQueryIndices() const { return has(Trait::RowIndices); }
  bool needsKeyIndices() const { return has(Trait::ColumnIndices); }
  int64_t widest() const { return std::max(headSize, valueSize); }
  /// How many rows to size a forward pass's grid for. In decoding, padded query
  /// heads give the last KV head more, so a block must stride over its tiles.
  Expr usualRows(const Arguments &sizes) const;

  mlir::Type type, stored, writes;
  int64_t headSize, valueSize;
  Trait traits;
  bool accumulates, finalizes, deterministic, quantized, strided;
};

struct AttentionProgram : AttentionWork {
  explicit AttentionProgram(tile::KernelOp op);

  tile::KernelOp op;
  /// The loops over the tiles that stay, and over those that pass.
  tile::ForOp held;
  tile::ForVisibleOp passing;
  /// These are in the order in which the program has them.
  llvm::SmallVector<tile::LoadOp> loads;
  llvm::SmallVector<tile::DotOp> dots;
  llvm::SmallVector<tile::ReduceOp> reductions;
  llvm::SmallVector<tile::StoreOp> stores;
  tile::LoadOp q, k, v;

protected:
  /// Says so, unless the program `isRight` for `pass`.
  mlir::LogicalResult require(bool isRight, llvm::StringRef pass) const;
  /// `placed` has the layouts of some loads and products.
  void assign(int64_t queries, int64_t keys, mlir::Attribute usual,
              llvm::ArrayRef<std::pair<mlir::Operation *, mlir::Attribute>>
                  placed) const;
};

/// Gives one tag of a tile's queries or of its keys, from wherever the schedule
/// keeps them.
using TagSource = std::function<Fragment(bool ofQueries, tile::Plane)>;

/// A scope at one point of the grid, with that point's scalars emitted.
class AttentionSteps : public Scope {
public:
  TileClass classify(const Bounds &queryBounds, const Bounds &keyBounds) const;

  Tokens queries, keys;
  /// Unless the keys are a cache's.
  Rows k, v;

protected:
  AttentionSteps(const AttentionProgram &program, const Arguments &arguments,
                 const Layout &layout, llvm::ArrayRef<Expr> point);
  void takeTagsFrom(const TagSource &tags);

private:
  const AttentionProgram &shared;
  mlir::Value queryTokens;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_ATTENTION_H
