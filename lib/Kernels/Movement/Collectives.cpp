// These put tensors in the form that a collective sends, and back, and reduce
// what it brings. `unpack` is the inverse of `pack`, and `fold` the transpose
// of `spread`.

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Grid.h"
#include "Kernels/Movement/TokenOrder.h"

using namespace mlir;

namespace meshattn::kernels {

/// `pack` and `unpack`, which walk the same chunks and copy opposite ways.
static Kernel reorder(Operation *op, int64_t unit) {
  bool packs = isa<PackOp>(op);
  auto extents = [=](const Arguments &arguments) -> Exprs {
    return {arguments[packs ? "pieces" : "devices"], arguments["outer"],
            Chunk::count(arguments), arguments["chunk"] * arguments["inner"]};
  };
  auto program = [=](const Arguments &arguments, Point point) {
    Expr piece = point[0], outer = point[1];
    Chunk chunk(arguments, packs ? piece + arguments["first_piece"] : piece,
                point[2]);
    Expr natural = outer * arguments["size"] + chunk.global;
    Expr packed =
        (piece * arguments["outer"] + outer) * arguments["local"] + chunk.local;
    Expr real = chunk.real * arguments["inner"];
    if (packs)
      point.below(chunk.length * arguments["inner"])
          .copyRow(arguments, unit, natural, packed, real);
    else
      point.below(real).copyRow(arguments, unit, packed, natural, real);
  };
  return gridKernel(op, joinWords(packs ? "pack" : "unpack", unit),
                    {{"source"},
                     {"target"},
                     {"outer", "inner", onlyIf(packs, "first_piece"),
                      onlyIf(packs, "pieces")},
                     kOrder},
                    extents, program, unit);
}

Kernel PackOp::getKernel() { return reorder(*this, getUnit()); }

Kernel UnpackOp::getKernel() { return reorder(*this, getUnit()); }

static Signature spreadSignature() {
  return Signature({"source"}, {"target"},
                   {"outer", "inner", "kv_heads", "pieces", "width",
                    "heads_per_piece", "group", "head_offset",
                    "kv_head_offset"});
}

/// The first KV head that a piece of the query heads reads, before clamping.
static Expr firstHeadOf(const Arguments &arguments, Expr piece) {
  Expr firstQuery =
      arguments["head_offset"] + piece * arguments["heads_per_piece"];
  return firstQuery / arguments["group"] - arguments["kv_head_offset"];
}

Kernel SpreadOp::getKernel() {
  int64_t unit = getUnit();
  auto program = [=](const Arguments &arguments, Point point) {
    Expr outer = point[0], piece = point[1], place = point[2];
    Expr heads = arguments["kv_heads"];
    Expr head = max(min(firstHeadOf(arguments, piece) + place, heads - 1), 0);
    Expr row =
        (outer * arguments["pieces"] + piece) * arguments["width"] + place;
    point.copyRow(arguments, unit, outer * heads + head, row,
                  arguments["inner"]);
  };
  return gridKernel(*this, joinWords("spread", unit), spreadSignature(),
                    sizes({"outer", "pieces", "width", "inner"}), program,
                    unit);
}

static void foldHeads(const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Expr outer = point[0], head = point[1];
  Expr heads = arguments["kv_heads"], pieces = arguments["pieces"];
  Expr width = arguments["width"];
  Type f32 = emit.getF32Type();
  point.forRows([&](Expr items) {
    auto addPiece = [&](Expr piece, Expr earlier) {
      // The first and last heads also fill the places that were clamped.
      Expr own = head - firstHeadOf(arguments, piece);
      Expr begin = select(head == 0, 0, max(own, 0));
      Expr end = select(head == heads - 1, width, min(own + 1, width));
      return foldOver(begin, end, earlier, [&](Expr place, Expr sums) {
        Expr row = (outer * pieces + piece) * width + place;
        return addWidened(rowOf(arguments, "source", f32, row).load(items),
                          sums);
      });
    };
    Expr sums = foldOver(0, pieces, splat(emit.f32(0), items), addPiece);
    rowOf(arguments, "target", f32, outer * heads + head).store(items, sums);
  });
}

Kernel FoldOp::getKernel() {
  return gridKernel(*this, "fold", spreadSignature(),
                    sizes({"outer", "kv_heads", "inner"}), foldHeads,
                    2 * sizeof(float));
}

Kernel CombineOp::getKernel() {
  // A bool takes a byte, and either reduction of bools is "or".
  bool isBool = getType().isInteger(1), sums = getReduction() == Reduction::Sum;
  Type stored = isBool ? IntegerType::get(getContext(), 8) : getType();
  auto step = [=](Expr left, Expr right) {
    if (!stored.isFloat())
      return sums && !isBool ? left + right : max(left, right);
    left = left.to(left.emitter().getF32Type());
    right = right.to(left.type());
    return (sums ? left + right : elementary::greater(left, right)).to(stored);
  };
  auto program = [=](const Arguments &arguments, Point point) {
    Pointer target = arguments.buffer("target", stored);
    point.forRows([&](Expr items) {
      Expr terms = arguments.buffer("source", stored).load(items);
      target.store(items, map(step, target.load(items), terms));
    });
  };
  return gridKernel(
      *this, joinWords("combine", sums ? "sum" : "max", getType()),
      {{"source"}, {"target"}, {"count", "blocks"}}, sizes({"count"}), program,
      stored.getIntOrFloatBitWidth() / 8);
}

} // namespace meshattn::kernels
