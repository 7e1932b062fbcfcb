// Cuts a product into tiles, and deals those out to tasks. Both go by the sizes
// alone, so results are bit-equal on any number of threads.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/MatmulTask.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// The multiplications that are worth a task, which take a few microseconds.
constexpr int64_t kTaskWork = 1 << 20;

/// About the multiplications that take as long as one matrix of a launch, if
/// that is short. Moving an element counts for several.
Expr workOf(const Arguments &sizes) {
  auto side = [&](StringRef name) { return min(sizes[name], 1 << 16) + 16; };
  return side("m") * side("n") * side("k");
}

class Tiles final : public MatmulSchedule {
public:
  Tiles(MatmulWorkAttr work, const RegisterBlock &block)
      : MatmulSchedule(work, std::make_unique<VectorLayout>(), /*band=*/1),
        block(block), scratch(work, block) {
    MLIRContext *context = work.getContext();
    bool few = work.getFewRows();
    rows = few ? kFewRows : kTileRows;
    columns = kWidestTile;
    depth = (few ? kFewRowsWords : kSlabWords) * block.wordSteps;
    sumLayout = scratch.sumsAlong(context, tile::Side::Columns);
    Attribute panels = scratch.operandsIn(context, tile::Form::Panels);
    aLayout = !few && work.getATransposed()
                  ? panels
                  : scratch.operandsIn(context, tile::Form::Rows);
    bLayout = few ? sumLayout : panels;
  }

  Resources resources() const override { return scratch.resources(); }

  void lower(tile::KernelOp kernel, const Entry &entry) const override {
    withTile(MatmulProgram(kernel), entry, [&](const MatmulTile &tile) {
      MatmulTask task(work, tile, block, scratch, entry.scratch);
      work.getFewRows() ? multiplyFewRows(task) : multiplyPacked(task);
    });
  }

private:
  /// Large tiles run faster, and small ones keep more cores busy.
  std::array<Expr, 2> tileSize(const Arguments &sizes,
                               Expr matrices) const override {
    Expr m = sizes["m"], n = sizes["n"];
    // Rows tend to be in different groups, and each group has tiles of its own.
    if (work.getGrouped() == Grouped::M)
      matrices = min(m, sizes["groups"]);
    // Adds pieces of at least `least`, until the launch has `tiles`.
    auto cut = [&](Expr whole, Expr pieces, Expr others, int64_t least,
                   int64_t tiles) {
      Expr wanted = min((tiles - 1) / max(matrices * others, 1),
                        workOf(sizes) / kTaskWork / others);
      // An even number suits any even number of cores.
      return max(max(min(wanted + 1, whole / least) / 2 * 2, pieces), 1);
    };
    auto sizeOf = [](Expr whole, Expr pieces, int64_t unit) {
      return roundUp(max(ceilDiv(whole, pieces), 1), unit);
    };
    if (work.getFewRows()) {
      Expr height = m.emitter().i64(kFewRows);
      Expr down = max(ceilDiv(m, height * max(matrices, 1)), 1);
      // Stored by rows, B leaves memory in runs as long as a tile is wide.
      if (!work.getBTransposed())
        return {height,
                sizeOf(n, cut(n, ceilDiv(n, kWidestTile), down, 64, 4), 64)};
      Expr most = min(kTaskWork / max(sizes["k"], 1) + 1, kWidestTile);
      return {height,
              sizeOf(n, cut(n, ceilDiv(n, most), down, 8, 16), block.lanes)};
    }
    // With a short depth, the time goes in writing `out`, best in long runs.
    Expr widest =
        min(max(depth / max(sizes["k"], 1), 1) * kTileColumns, kWidestTile);
    Expr across = max(ceilDiv(n, widest), 1);
    // Rows pay for packing B, so the last cut comes only for want of columns.
    Expr down = cut(m, ceilDiv(m, kTileRows), across, 192, 16);
    across = cut(n + block.rows() / 2, across, down, block.rows(), 8);
    down = cut(m, down, across, 24, 4);
    return {sizeOf(m, down, kStripRows), sizeOf(n, across, block.rows())};
  }

  RegisterBlock block;
  MatmulScratch scratch;
};

/// A task takes one tile, or several small matrices.
class Tasks final : public Schedule {
public:
  Tasks(MatmulWorkAttr work, const RegisterBlock &block) : tiles(work, block) {}

  Resources resources() const override { return tiles.resources(); }
  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return ceilDiv(tiles.blockCount(sizes, extents), share(sizes));
  }
  LogicalResult assignLayouts(tile::KernelOp kernel) const override {
    return tiles.assignLayouts(kernel);
  }
  void lower(tile::KernelOp kernel, const Entry &entry) const override {
    Expr count = share(entry.arguments), first = entry.block * count;
    Expr all = tiles.tileCount(MatmulProgram(kernel), entry.arguments);
    entry.emit.loop(first, min(first + count, all), 1, [&](Expr tile) {
      Entry own = entry;
      own.block = tile;
      tiles.lower(kernel, own);
    });
  }

private:
  static Expr share(const Arguments &sizes) {
    return kTaskWork / workOf(sizes) + 1;
  }

  Tiles tiles;
};

} // namespace

MaybeSchedule scheduleMatmul(MatmulWorkAttr work, const Target &target) {
  return std::make_unique<Tasks>(
      work, RegisterBlock(target, work.getA(), work.getB()));
}

} // namespace meshattn::kernels::cpu
