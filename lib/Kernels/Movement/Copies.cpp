// These put tensors in the form that a collective sends, and back. `unpack` is
// the inverse of `pack`, and `fold` the transpose of `spread`.

#include "Kernels/Movement/TokenOrder.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// `pack` and `unpack`, which walk the same chunks and copy opposite ways.
class Reorder final : public ParallelKernel {
public:
  Reorder(bool packs, unsigned unit)
      : ParallelKernel(unit), packs(packs), unit(unit) {}
  std::string name() const override {
    return llvm::formatv("{0}_{1}", packs ? "pack" : "unpack", unit);
  }
  std::vector<Parameter> parameters() const override {
    if (packs)
      return signature({"source"}, {"target"},
                       {"outer", "inner", "first_piece", "pieces"}, kOrder);
    return signature({"source"}, {"target"}, {"outer", "inner"}, kOrder);
  }

private:
  StringRef pieces() const { return packs ? "pieces" : "devices"; }
  Exprs extents(const Arguments &arguments) const override {
    return {arguments[pieces()], arguments["outer"], Chunk::count(arguments),
            arguments["chunk"] * arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer(pieces()) * integer("outer") * Chunk::itemCount(integer) *
           integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr piece = coordinates[0], outer = coordinates[1];
    Expr inner = arguments["inner"];
    Chunk chunk(arguments, packs ? piece + arguments["first_piece"] : piece,
                coordinates[2]);
    Expr natural = outer * arguments["size"] + chunk.global;
    Expr packed =
        (piece * arguments["outer"] + outer) * arguments["local"] + chunk.local;
    auto at = [&](StringRef buffer, Expr item) {
      return (arguments.buffer(buffer, emit.getI8Type()) + item * inner * unit)
          .address;
    };
    span.below((packs ? chunk.length : chunk.real) * inner)
        .copy(at("target", packs ? packed : natural),
              at("source", packs ? natural : packed), unit, chunk.real * inner);
  }

  bool packs;
  unsigned unit;
};

std::vector<Parameter> spreadSignature() {
  return signature({"source"}, {"target"},
                   {"outer", "inner", "kv_heads", "pieces", "width",
                    "heads_per_piece", "group", "head_offset",
                    "kv_head_offset"});
}

/// The first KV head that a piece of the query heads reads, before clamping.
Expr firstHeadOf(const Arguments &arguments, Expr piece) {
  Expr firstQuery =
      arguments["head_offset"] + piece * arguments["heads_per_piece"];
  return firstQuery / arguments["group"] - arguments["kv_head_offset"];
}

class Spread final : public ParallelKernel {
public:
  explicit Spread(unsigned unit) : ParallelKernel(unit), unit(unit) {}
  std::string name() const override {
    return llvm::formatv("spread_{0}", unit);
  }
  std::vector<Parameter> parameters() const override {
    return spreadSignature();
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["outer"], arguments["pieces"], arguments["width"],
            arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("outer") * integer("pieces") * integer("width") *
           integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr outer = coordinates[0], piece = coordinates[1], place = coordinates[2];
    Expr inner = arguments["inner"], heads = arguments["kv_heads"];
    Expr head = firstHeadOf(arguments, piece) + place;
    auto at = [&](StringRef buffer, Expr row) {
      return (arguments.buffer(buffer, emit.getI8Type()) + row * inner * unit)
          .address;
    };
    Expr group = outer * arguments["pieces"] + piece;
    span.copy(at("target", group * arguments["width"] + place),
              at("source", outer * heads + max(min(head, heads - 1), 0)), unit,
              inner);
  }

  unsigned unit;
};

class Fold final : public ParallelKernel {
public:
  Fold() : ParallelKernel(2 * sizeof(float)) {}
  std::string name() const override { return "fold"; }
  std::vector<Parameter> parameters() const override {
    return spreadSignature();
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["outer"], arguments["kv_heads"], arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("outer") * integer("kv_heads") * integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f32 = emit.getF32Type();
    Expr outer = coordinates[0], head = coordinates[1];
    Expr inner = arguments["inner"], heads = arguments["kv_heads"];
    Expr pieces = arguments["pieces"], width = arguments["width"];
    Pointer sums =
        arguments.buffer("target", f32) + (outer * heads + head) * inner;
    span.forEachVector([&](Expr item, int64_t lanes) {
      sums.store(item, emit.f32(0).broadcast(lanes));
    });
    emit.loop(0, pieces, 1, [&](Expr piece) {
      // The first and last heads also fill the places that were clamped.
      Expr own = head - firstHeadOf(arguments, piece);
      Expr begin = select(head == 0, 0, max(own, 0));
      Expr end = select(head == heads - 1, width, min(own + 1, width));
      emit.loop(begin, end, 1, [&](Expr place) {
        Pointer copy = arguments.buffer("source", f32) +
                       ((outer * pieces + piece) * width + place) * inner;
        span.forEachVector([&](Expr item, int64_t lanes) {
          Expr sum = sums.load(item, lanes);
          sums.store(item, sum + copy.load(item, lanes));
        });
      });
    });
  }
};

} // namespace

std::unique_ptr<Kernel> PackOp::getKernel() {
  return std::make_unique<Reorder>(/*packs=*/true, getUnit());
}

std::unique_ptr<Kernel> UnpackOp::getKernel() {
  return std::make_unique<Reorder>(/*packs=*/false, getUnit());
}

std::unique_ptr<Kernel> SpreadOp::getKernel() {
  return std::make_unique<Spread>(getUnit());
}

std::unique_ptr<Kernel> FoldOp::getKernel() { return std::make_unique<Fold>(); }

} // namespace meshattn::kernels
