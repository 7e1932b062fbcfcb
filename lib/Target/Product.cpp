#include "Target/Product.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace meshattn::kernels {

/// The first such op in the body of `parent`, if there is a parent.
template <typename Op>
static Op firstIn(Operation *parent) {
  if (!parent)
    return {};
  auto ops = parent->getRegion(0).getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

MatmulProgram::MatmulProgram(tile::KernelOp kernel)
    : kernel(kernel), grid(firstIn<tile::GridOp>(kernel)),
      rows(firstIn<tile::ForOp>(grid)), columns(firstIn<tile::ForOp>(rows)),
      depth(firstIn<tile::ForOp>(columns)),
      store(firstIn<tile::StoreOp>(columns)), dot(firstIn<tile::DotOp>(depth)),
      a(dot ? dot.getLeft().getDefiningOp<tile::LoadOp>() : nullptr),
      b(dot ? dot.getRight().getDefiningOp<tile::LoadOp>() : nullptr) {}

/// Whether `op` takes a whole matrix whose sides are those two loops'.
static bool covers(auto op, tile::ForOp down, tile::ForOp across,
                   bool isTransposed = false) {
  std::array sides = {down.getRegion().getArgument(0),
                      across.getRegion().getArgument(0)};
  if (isTransposed)
    std::swap(sides[0], sides[1]);
  return op.getStrides().size() == op.getIndices().size() &&
         llvm::equal(op.getIndices().take_back(2), sides) &&
         llvm::none_of(op.getIndices().drop_back(2), tile::isTile) &&
         !op.getMask();
}

/// Where `m` is grouped, the row of `out` at which a point's rows start.
static Value firstRowOf(tile::StoreOp store) {
  ValueRange strides = store.getStrides();
  return strides.size() == 3 && strides[0] == strides[1] ? store.getIndices()[0]
                                                         : Value();
}

/// What the program needs to be one that `work` describes, or null.
static const char *lackOf(MatmulProgram p, MatmulWorkAttr work) {
  if (!p.store || !p.a || !p.b || p.rows.getNumResults() > 0 ||
      p.columns.getNumResults() > 0)
    return "loops over rows and columns, which store a product of two loads";
  auto zeros = p.depth.getNumResults() == 1
                   ? p.depth.getInits()[0].getDefiningOp<tile::SplatOp>()
                   : nullptr;
  if (!zeros || !matchPattern(zeros.getValue(), m_AnyZeroFloat()) ||
      zeros.getLike().size() != 2 || p.dot.getNumOperands() != 3 ||
      p.dot.getSum() != p.depth.getRegion().getArgument(1) ||
      p.depth.getBody()->back().getOperand(0) != p.dot ||
      p.store.getValue() != p.depth.getResult(0) || p.store.getAdds())
    return "to store the plain sum of its products";
  if (p.dot.getLeftTransposed() != work.getATransposed() ||
      p.dot.getRightTransposed() != work.getBTransposed() ||
      p.a.getType().getElementType() != work.getA() ||
      p.b.getType().getElementType() != work.getB() ||
      p.store.getElement() != work.getOut() ||
      p.grid.getNumOperands() !=
          work.getBatchDims() + (work.getGrouped() != Grouped::No))
    return "the types, the transpositions and the grid of its work";
  bool groupsRows = work.getGrouped() == Grouped::M;
  if (!covers(p.a, p.rows, p.depth, work.getATransposed()) ||
      !covers(p.b, p.depth, p.columns, work.getBTransposed()) ||
      !covers(p.store, p.rows, p.columns) || p.a.getStep() || p.b.getStep() ||
      p.a.getFinite() || p.b.getFinite() ||
      (groupsRows && !firstRowOf(p.store)))
    return "to load and store plain matrices, by the indices of its loops";
  auto size = [&](StringRef wanted) -> Value {
    for (auto [name, argument] :
         llvm::zip(p.kernel.getNames().getAsValueRange<StringAttr>(),
                   p.kernel.getRegion().getArguments()))
      if (name == wanted && argument.getType().isSignlessInteger(64))
        return argument;
    return {};
  };
  if (p.columns.getCount() != size("n") ||
      (groupsRows ? !size("m") || !size("groups")
                  : p.rows.getCount() != size("m")))
    return "'m' rows and 'n' columns, by which a launch is sized";
  std::array<Operation *, 10> own = {p.kernel, p.grid,  p.rows, p.columns,
                                     zeros,    p.depth, p.a,    p.b,
                                     p.dot,    p.store};
  WalkResult others = p.kernel.walk([&](Operation *op) {
    return WalkResult(
        success(llvm::is_contained(own, op) || isa<tile::YieldOp>(op) ||
                ((isMemoryEffectFree(op) || isa<tile::ReadOp>(op)) &&
                 llvm::none_of(op->getOperands(), tile::isTile) &&
                 llvm::none_of(op->getResults(), tile::isTile))));
  });
  return others.wasInterrupted() ? "its other ops only to compute scalars"
                                 : nullptr;
}

LogicalResult MatmulSchedule::assignLayouts(tile::KernelOp kernel) const {
  MatmulProgram p(kernel);
  if (const char *lack = lackOf(p, work))
    return kernel.emitOpError("is not a matrix product: it needs ") << lack;
  auto size = [&](Operation *loop) {
    return loop == p.depth ? depth : (loop == p.rows ? rows : columns);
  };
  auto layout = [&](Operation *op) {
    return op == p.dot ? sumLayout : (op == p.a ? aLayout : bLayout);
  };
  // Any sides that another schedule has stated give way.
  for (Value tile : {Value(p.a), Value(p.b), p.depth.getInits()[0]})
    tile.setType(
        RankedTensorType::get({kOpen, kOpen}, getElementTypeOrSelf(tile)));
  tile::assignLayouts(kernel, {size, layout, sumLayout});
  return success();
}

/// How a launch cuts its matrices: the size of a tile, and how many there are.
struct MatmulSchedule::Cut {
  Expr rows, columns, down, across, matrices;
};

// The last extent of grouped rows counts their runs. Run r has the tiles from
// number `first(r) / rows + r` on, which leaves room for them however the runs
// fall, and needs no prefix sum.
MatmulSchedule::Cut MatmulSchedule::cut(const Arguments &sizes,
                                        ArrayRef<Expr> extents) const {
  Expr m = sizes["m"], matrices = m.emitter().i64(1);
  bool groupsRows = work.getGrouped() == Grouped::M;
  for (Expr extent : extents.drop_back(groupsRows))
    matrices = matrices * extent;
  auto [height, width] = tileSize(sizes, matrices);
  return {height, width,
          groupsRows ? m / height + extents.back() : ceilDiv(m, height),
          ceilDiv(sizes["n"], width), matrices};
}

Expr MatmulSchedule::blockCount(const Arguments &sizes,
                                ArrayRef<Expr> extents) const {
  Cut tiles = cut(sizes, extents);
  return tiles.down * tiles.across * tiles.matrices;
}

Exprs MatmulSchedule::extentsOf(MatmulProgram program,
                                const Arguments &arguments) const {
  Scope scope(program.kernel, arguments, *arithmetic);
  return llvm::map_to_vector(program.grid.getExtents(),
                             [&](Value one) { return scope.scalar(one); });
}

Expr MatmulSchedule::tileCount(MatmulProgram program,
                               const Arguments &arguments) const {
  return blockCount(arguments, extentsOf(program, arguments));
}

MatmulPlace MatmulSchedule::placeOf(MatmulProgram program,
                                    const Arguments &arguments,
                                    Expr block) const {
  Emitter &emit = block.emitter();
  Type i64 = emit.getI64Type();
  Exprs point = extentsOf(program, arguments);
  Cut tiles = cut(arguments, point);
  Expr down = tiles.down.to(block.type());
  Expr across = tiles.across.to(block.type());
  Expr matrix = block / (down * across), tile = block % (down * across);
  Expr bandTop = tile / (across * band) * band;
  Expr inBand = tile - bandTop * across, height = min(down - bandTop, band);
  Expr slot = (bandTop + inBand % height).to(i64);
  Expr column = (inBand / height).to(i64) * tiles.columns;
  bool groupsRows = work.getGrouped() == Grouped::M;
  for (Expr &index :
       llvm::reverse(MutableArrayRef(point).drop_back(groupsRows))) {
    Expr extent = index.to(block.type());
    index = matrix % extent;
    matrix = matrix / extent;
  }
  auto scope = [&] {
    return Scope(program.kernel, arguments, *arithmetic, point);
  };
  if (!groupsRows)
    return {scope(), slot * tiles.rows, column, tiles.rows, tiles.columns};

  // Finds the last run whose tiles start at or before this one.
  Exprs found = emit.loopWhile(
      {emit.i64(0), point.back(), emit.i64(0)},
      [](const Exprs &known) { return known[0] + 1 < known[1]; },
      [&](const Exprs &known) -> Exprs {
        Expr run = point.back() = (known[0] + known[1]) >> 1;
        Expr first = scope().scalar(firstRowOf(program.store)).to(i64);
        Expr start = first / tiles.rows + run, isPassed = start <= slot;
        return {select(isPassed, run, known[0]),
                select(isPassed, known[1], run),
                select(isPassed, start, known[2])};
      });
  point.back() = found[0];
  return {scope(), (slot - found[2]) * tiles.rows, column, tiles.rows,
          tiles.columns};
}

void MatmulSchedule::withTile(
    MatmulProgram program, const Entry &entry,
    function_ref<void(const MatmulTile &)> body) const {
  auto [scope, row, column, height, width] =
      placeOf(program, entry.arguments, entry.block);
  auto matrixOf = [&](const Terms &terms, Type element, bool isTransposed) {
    ValueRange strides = terms.strides.take_back(2);
    return Matrix{scope.start(terms, element),
                  scope.scalar(strides[isTransposed]),
                  scope.scalar(strides[!isTransposed])};
  };
  auto [a, b, dot] = std::tuple(program.a, program.b, program.dot);
  MatmulTile own{matrixOf(a, getElementTypeOrSelf(a), dot.getLeftTransposed())
                     .from(row, 0),
                 matrixOf(b, getElementTypeOrSelf(b), dot.getRightTransposed())
                     .from(0, column),
                 matrixOf(program.store, program.store.getElement(), false)
                     .from(row, column),
                 min(scope.scalar(program.rows.getCount()) - row, height),
                 min(scope.scalar(program.columns.getCount()) - column, width),
                 scope.scalar(program.depth.getCount())};
  entry.emit.when(own.rows > 0, [&] { body(own); });
}

} // namespace meshattn::kernels
