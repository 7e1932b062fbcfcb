//===- Matmul.cpp - The matrix product ------------------------------------===//
//
//   out[m, n] = sum over k of a[m, k] * b[k, n]
//
// Any sizes and strides give the right result: a declaration only says which
// of them to be fast for. A tile of `out` takes the whole of its sums, so runs
// are bit-equal. A point of the grid is one matrix of a batch, or one group.
//
//===----------------------------------------------------------------------===//

#include "Dialect/Tile/Builder/Tiles.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Support/DebugStringHelper.h"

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

struct MatmulKernel final : Kernel {
  explicit MatmulKernel(MatmulWorkAttr kind) : kind(kind) {}

  Attribute work(MLIRContext *) const override { return kind; }

  std::string name() const override {
    std::string text =
        "matmul_" + debugString(kind.getA()) +
        (kind.getATransposed() ? "t_" : "_") + debugString(kind.getB()) +
        (kind.getBTransposed() ? "t_" : "_") + debugString(kind.getOut()) +
        (kind.getFewRows() ? "_few" : "");
    if (kind.getBatchDims() > 0)
      text += "_" + batchName(kind.getBatchDims());
    if (kind.getGrouped() != Grouped::No)
      text += ("_grouped_" + stringifyGrouped(kind.getGrouped())).str();
    return text;
  }

  std::vector<Parameter> parameters() const override {
    SmallVector<StringRef> inputs{"a", "b"}, ofGroups;
    if (kind.getGrouped() != Grouped::No) {
      inputs.push_back("offsets");
      ofGroups = {"groups", "group_stride"};
    }
    std::vector<Parameter> all = signature(
        inputs, {"out"},
        {"m", "n", "k", "a_offset", "a_m_stride", "a_k_stride", "b_offset",
         "b_k_stride", "b_n_stride", "out_m_stride", "out_n_stride"},
        ofGroups);
    for (size_t dim : llvm::seq(kind.getBatchDims())) {
      all.push_back({batchName(dim), Parameter::Kind::Integer});
      for (const char *buffer : {"a_", "b_", "out_"})
        all.push_back(
            {buffer + batchName(dim) + "_stride", Parameter::Kind::Integer});
    }
    return all;
  }

  Exprs extents(const Arguments &sizes) const override {
    if (kind.getGrouped() != Grouped::No)
      return {sizes["groups"] + (kind.getGrouped() == Grouped::M ? 2 : 0)};
    Exprs batch;
    for (size_t dim : llvm::seq(kind.getBatchDims()))
      batch.push_back(sizes[batchName(dim)]);
    return batch;
  }

  Matrices matricesAt(const Arguments &arguments, ArrayRef<Expr> point) const {
    Matrices own{arguments.buffer("a", kind.getA()) + arguments["a_offset"],
                 arguments.buffer("b", kind.getB()) + arguments["b_offset"],
                 arguments.buffer("out", kind.getOut()), arguments["m"],
                 arguments["k"]};
    for (size_t dim : llvm::seq(kind.getBatchDims()))
      for (auto [name, matrix] :
           {std::pair{"a_", &own.a}, {"b_", &own.b}, {"out_", &own.out}})
        *matrix = matrix->at(point[dim],
                             arguments[name + batchName(dim) + "_stride"]);
    if (kind.getGrouped() == Grouped::M)
      selectRows(own, arguments, named("run", point[0]));
    if (kind.getGrouped() == Grouped::K)
      selectDepth(own, arguments, named("group", point[0]));
    return own;
  }

  void build(const Arguments &arguments, ArrayRef<Expr> point) const override {
    Matrices own = matricesAt(arguments, point);
    Emitter &emit = own.rows.emitter();
    // A factor is loaded the way round that it lies in memory.
    using Term = std::pair<Expr, StringRef>;
    auto within = [&](const Address &matrix, Term down, Term across,
                      bool isTransposed = false) {
      if (isTransposed)
        std::swap(down, across);
      return matrix.at(down.first, arguments[down.second])
          .at(across.first, arguments[across.second]);
    };
    auto multiply = [&](Expr rows, Expr columns) {
      auto addSlab = [&](Expr steps, const Exprs &sums) -> Exprs {
        named("steps", steps);
        Address a = within(own.a, {rows, "a_m_stride"}, {steps, "a_k_stride"},
                           kind.getATransposed());
        Address b = within(own.b, {steps, "b_k_stride"},
                           {columns, "b_n_stride"}, kind.getBTransposed());
        return {dot({.left = named("left", a.load(kOpen)),
                     .right = named("right", b.load(kOpen)),
                     .sum = named("sum", sums[0]),
                     .leftTransposed = kind.getATransposed(),
                     .rightTransposed = kind.getBTransposed()})};
      };
      Expr zeros = emit.make<tile::SplatOp>(
          RankedTensorType::get({kOpen, kOpen}, emit.getF32Type()), emit.f32(0),
          unwrap({rows, columns}));
      Expr sums = forTiles(tile::Side::Columns, own.depth, zeros, addSlab)[0];
      within(own.out, {rows, "out_m_stride"}, {columns, "out_n_stride"})
          .store(sums);
      return Exprs();
    };
    forTiles(tile::Side::Rows, own.rows, {}, [&](Expr rows, const Exprs &) {
      return forTiles(tile::Side::Columns, arguments["n"], {},
                      [&](Expr columns, const Exprs &) {
                        return multiply(named("rows", rows),
                                        named("columns", columns));
                      });
    });
  }

  MatmulWorkAttr kind;
};

} // namespace

std::unique_ptr<Kernel> MatmulOp::getKernel() {
  return std::make_unique<MatmulKernel>(
      MatmulWorkAttr::get(getContext(), getAType(), getBType(), getType(),
                          getATransposed(), getBTransposed(), getFewRows(),
                          getBatchDims().value_or(0), getGrouped()));
}

} // namespace meshattn::kernels
