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
  explicit AttentionWork(mlir::Attribute work)
      : stated(llvm::cast<AttentionWorkAttr>(work)) {}

  /// Whether it has any of these.
  bool has(Trait some) const { return (stated.getTraits() & some) != Trait(); }
  /// Whether even a tile with no mask reads its tokens' tags.
  bool alwaysNeedsTags() const { return has(Trait::AlwaysTags); }
  bool needsQueryIndices() const { return has(Trait::RowIndices); }
  bool needsKeyIndices() const { return has(Trait::ColumnIndices); }
  int64_t widest() const { return std::max(headSize, valueSize); }
  /// How many rows to size a forward pass's grid for. In decoding, padded query
  /// heads give the last KV head more, so a block must stride over its tiles.
  Expr usualRows(const Arguments &sizes) const {
    if (!has(Trait::Decodes))
      return sizes["queries"];
    return sizes["queries"] * min(sizes["group"], sizes["heads"]);
  }

  AttentionWorkAttr stated;
  mlir::Type type = stated.getType(), stored = stated.getStored(),
             writes = stated.getWrites();
  int64_t headSize = stated.getHeadSize(), valueSize = stated.getValueSize();
  bool accumulates = has(Trait::Accumulates), finalizes = has(Trait::Finalizes),
       deterministic = has(Trait::Deterministic), quantized = stored != type,
       strided = has(Trait::Strided);
};

/// Its ops are `mutable` only because MLIR gives them no const accessors.
struct AttentionProgram : AttentionWork {
  explicit AttentionProgram(tile::KernelOp op)
      : AttentionWork(op.getWork()), op(op) {
    op.walk([&](tile::ForOp loop) { held = loop; });
    op.walk([&](tile::ForVisibleOp loop) { passing = loop; });
    op.walk([&](tile::LoadOp load) { loads.push_back(load); });
    op.walk([&](tile::DotOp dot) { dots.push_back(dot); });
    op.walk([&](tile::ReduceOp reduce) { reductions.push_back(reduce); });
    op.walk([&](tile::StoreOp store) { stores.push_back(store); });
    if (dots.size() < 2)
      return;
    q = dots[0].getLeft().getDefiningOp<tile::LoadOp>();
    k = dots[0].getRight().getDefiningOp<tile::LoadOp>();
    v = dots[1].getRight().getDefiningOp<tile::LoadOp>();
  }

  tile::KernelOp op;
  /// The loops over the tiles that stay, and over those that pass.
  mutable tile::ForOp held;
  mutable tile::ForVisibleOp passing;
  /// These are in the order in which the program has them.
  mutable llvm::SmallVector<tile::LoadOp> loads;
  mutable llvm::SmallVector<tile::DotOp> dots;
  mutable llvm::SmallVector<tile::ReduceOp> reductions;
  mutable llvm::SmallVector<tile::StoreOp> stores;
  mutable tile::LoadOp q, k, v;

protected:
  /// Says so, unless the program has the `outline` of `pass`, which is a
  /// regular expression, and then `isRight`.
  mlir::LogicalResult require(llvm::StringRef pass, const std::string &outline,
                              llvm::function_ref<bool()> isRight) const;

  /// `placed` has the layouts of some loads and products.
  void assign(int64_t queries, int64_t keys, mlir::Attribute usual,
              llvm::DenseMap<mlir::Operation *, mlir::Attribute> placed) const {
    auto size = [&](mlir::Operation *loop) {
      return (loop == held) == has(Trait::Differentiates) ? keys : queries;
    };
    auto layoutOf = [&](mlir::Operation *one) { return placed[one]; };
    tile::assignLayouts(op, {size, layoutOf, usual});
  }
};

/// Gives one tag of a tile's queries or of its keys, from wherever the schedule
/// keeps them.
using TagSource = std::function<Fragment(bool ofQueries, tile::Plane)>;

/// A scope at one point of the grid, with that point's scalars emitted.
class AttentionSteps : public Scope {
public:
  TileClass classify(const Bounds &queryBounds, const Bounds &keyBounds) const {
    Exprs ends = queryBounds.values();
    ends.append(keyBounds.values());
    Exprs pair = flatten(Scope(*this).run(
        passing->getRegion(1), llvm::map_to_vector(ends, Fragment::of)));
    return {pair[0], pair[1]};
  }

  Tokens queries, keys;
  /// Unless the keys are a cache's.
  Rows k, v;

protected:
  AttentionSteps(const AttentionProgram &program, const Arguments &arguments,
                 const Layout &layout, llvm::ArrayRef<Expr> point)
      : Scope(program.op, arguments, layout, point), passing(program.passing) {
    runScalars(*program.held->getBlock());
    runScalars(*program.held.getBody());
    bool holdsKeys = program.has(Trait::Differentiates);
    queryTokens = holdsKeys ? passing.getTokens() : passing.getHeld();
    queries = tokens(queryTokens);
    keys = tokens(holdsKeys ? passing.getHeld() : passing.getTokens());
    k = rows(program.k, program.stored);
    v = rows(program.v, program.stored);
  }

  void takeTagsFrom(const TagSource &tags) {
    if (tags)
      staged = [tags, own = queryTokens](auto *op) -> std::optional<Fragment> {
        if (auto tag = llvm::dyn_cast<tile::TagOp>(op))
          return tags(tag.getTokens() == own, tag.getPlane());
        return std::nullopt;
      };
  }

  using Binding = std::pair<mlir::Value, Fragment>;
  /// The value of `wanted`, given these others.
  Fragment derive(mlir::Value wanted, llvm::ArrayRef<Binding> given) const {
    Scope own(*this);
    for (const auto &[value, fragment] : given)
      own.bind(value, fragment);
    return own[wanted];
  }

  mutable tile::ForVisibleOp passing;
  mlir::Block &loop = passing.getRegion().front();
  mlir::Value queryTokens;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_ATTENTION_H
