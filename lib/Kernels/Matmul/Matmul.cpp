//===- Matmul.cpp - The matrix product ------------------------------------===//
//
//   out[m, n] = sum over k of a[m, k] * b[k, n]
//
// Any sizes and strides give the right result: a declaration only says which
// of them to be fast for. A tile of `out` takes the whole of its sums, so runs
// are bit-equal. A point of the grid is one matrix of a batch, or one group.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Grid.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

std::string batchName(size_t dim) { return "batch" + std::to_string(dim); }

/// One point's own product.
struct Matrices {
  Address a, b, out;
  Expr rows, depth;
};

/// Clamped, so that no offsets lead outside a buffer.
Expr offsetOf(const Arguments &arguments, Expr group, Expr limit) {
  Pointer offsets = arguments.buffer("offsets", group.emitter().getI32Type());
  return min(max(offsets.load(group).to(limit.type()), 0), limit);
}

/// Run r is group r - 1. The first and the last run are the rows that no group
/// owns, whose sums have no terms.
void selectRows(Matrices &own, const Arguments &arguments, Expr run) {
  Expr groups = arguments["groups"], m = own.rows, group = run - 1;
  Expr first =
      named("first", select(run > 0, offsetOf(arguments, max(group, 0), m), 0));
  Expr end = select(run <= groups, offsetOf(arguments, min(run, groups), m), m);
  own.a = own.a.at(first, arguments["a_m_stride"]);
  own.b = own.b.at(named("group", group), arguments["group_stride"]);
  own.out = own.out.at(first, arguments["out_m_stride"]);
  own.rows = max(end - first, 0);
  own.depth = select((run > 0) & (run <= groups), own.depth, 0);
}

void selectDepth(Matrices &own, const Arguments &arguments, Expr group) {
  Expr first = named("first", offsetOf(arguments, group, own.depth));
  own.a = own.a.at(first, arguments["a_k_stride"]);
  own.b = own.b.at(first, arguments["b_k_stride"]);
  own.out = own.out.at(group, arguments["group_stride"]);
  own.depth = max(offsetOf(arguments, group + 1, own.depth) - first, 0);
}

Matrices matricesAt(MatmulWorkAttr kind, const Arguments &arguments,
                    ArrayRef<Expr> point) {
  Matrices own{arguments.buffer("a", kind.getA()) + arguments["a_offset"],
               arguments.buffer("b", kind.getB()) + arguments["b_offset"],
               arguments.buffer("out", kind.getOut()), arguments["m"],
               arguments["k"]};
  for (size_t dim : llvm::seq(kind.getBatchDims()))
    for (auto [name, matrix] :
         {std::pair{"a_", &own.a}, {"b_", &own.b}, {"out_", &own.out}})
      *matrix =
          matrix->at(point[dim], arguments[name + batchName(dim) + "_stride"]);
  if (kind.getGrouped() == Grouped::M)
    selectRows(own, arguments, named("run", point[0]));
  if (kind.getGrouped() == Grouped::K)
    selectDepth(own, arguments, named("group", point[0]));
  return own;
}

void multiply(MatmulWorkAttr kind, const Arguments &arguments,
              ArrayRef<Expr> point) {
  Matrices own = matricesAt(kind, arguments, point);
  Emitter &emit = arguments.emitter();
  // A factor is loaded the way round that it lies in memory.
  using Term = std::pair<Expr, StringRef>;
  auto within = [&](const Address &matrix, Term down, Term across,
                    bool isTransposed = false) {
    if (isTransposed)
      std::swap(down, across);
    return matrix.at(down.first, arguments[down.second])
        .at(across.first, arguments[across.second]);
  };
  auto fillTile = [&](Expr rows, Expr columns) {
    auto addSlab = [&](Expr steps, Expr sums) {
      named("steps", steps);
      Address a = within(own.a, {rows, "a_m_stride"}, {steps, "a_k_stride"},
                         kind.getATransposed());
      Address b = within(own.b, {steps, "b_k_stride"}, {columns, "b_n_stride"},
                         kind.getBTransposed());
      return dot({.left = named("left", a.load(kOpen)),
                  .right = named("right", b.load(kOpen)),
                  .sum = named("sum", sums),
                  .leftTransposed = kind.getATransposed(),
                  .rightTransposed = kind.getBTransposed()});
    };
    Expr zeros = emit.make<tile::SplatOp>(
        RankedTensorType::get({kOpen, kOpen}, emit.getF32Type()), emit.f32(0),
        unwrap({named("rows", rows), named("columns", columns)}));
    within(own.out, {rows, "out_m_stride"}, {columns, "out_n_stride"})
        .store(kernels::accumulate(own.depth, zeros, addSlab));
  };
  forTiles(tile::Side::Rows, own.rows, [&](Expr rows) {
    forTiles(tile::Side::Columns, arguments["n"],
             std::bind_front(fillTile, rows));
  });
}

} // namespace

Kernel MatmulOp::getKernel() {
  size_t dims = getBatchDims().value_or(0);
  Grouped grouped = getGrouped();
  bool hasGroups = grouped != Grouped::No;
  auto factor = [](Type type, bool isTransposed) {
    return joinWords(type) + (isTransposed ? "t" : "");
  };
  std::string name = joinWords(
      "matmul", factor(getAType(), getATransposed()),
      factor(getBType(), getBTransposed()), getType(),
      onlyIf(getFewRows(), "few"), onlyIf(dims > 0, batchName(dims)),
      hasGroups ? joinWords("grouped", stringifyGrouped(grouped)) : "");
  Signature all({"a", "b", onlyIf(hasGroups, "offsets")}, {"out"},
                {"m", "n", "k", "a_offset", "a_m_stride", "a_k_stride",
                 "b_offset", "b_k_stride", "b_n_stride", "out_m_stride",
                 "out_n_stride", onlyIf(hasGroups, "groups"),
                 onlyIf(hasGroups, "group_stride")});
  for (size_t dim : llvm::seq(dims)) {
    all.add(Parameter::Kind::Integer, {batchName(dim)});
    for (StringRef buffer : {"a", "b", "out"})
      all.addStrides(buffer, {batchName(dim)});
  }
  auto extents = [=](const Arguments &sizes) {
    if (hasGroups)
      return Exprs{sizes["groups"] + (grouped == Grouped::M ? 2 : 0)};
    auto sizeOf = [&](size_t dim) { return sizes[batchName(dim)]; };
    return llvm::map_to_vector<4>(llvm::seq(dims), sizeOf);
  };
  auto work = MatmulWorkAttr::get(getContext(), getAType(), getBType(),
                                  getType(), getATransposed(), getBTransposed(),
                                  getFewRows(), dims, grouped);
  return {[=] { return name; }, all, work, extents,
          std::bind_front(multiply, work)};
}

} // namespace meshattn::kernels
