#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

class Combine final : public ParallelKernel {
public:
  Combine(Type type, bool sums)
      : ParallelKernel(llvm::divideCeil(type.getIntOrFloatBitWidth(), 8)),
        type(type), sums(sums) {}
  std::string name() const override {
    return llvm::formatv("combine_{0}_{1}", sums ? "sum" : "max", type);
  }
  std::vector<Parameter> parameters() const override {
    return signature({"source"}, {"target"}, {"count", "blocks"});
  }
  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return integer("blocks");
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["count"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("count");
  }
  std::optional<Expr> chosenBlocks(const Arguments &arguments) const override {
    return arguments["blocks"];
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    // A bool takes a byte, and either reduction of bools is "or".
    bool isBool = type.isInteger(1);
    Type stored = isBool ? emit.getI8Type() : type;
    Type wide = type.isFloat() ? emit.getF32Type() : stored;
    Pointer source = arguments.buffer("source", stored);
    Pointer target = arguments.buffer("target", stored);
    span.forEachVector([&](Expr item, int64_t lanes) {
      Expr left = target.load(item, lanes).to(wide);
      Expr right = source.load(item, lanes).to(wide);
      Expr result = sums && !isBool ? left + right : greater(left, right);
      target.store(item, result.to(stored));
    });
  }

  Expr greater(Expr left, Expr right) const {
    return type.isFloat() ? elementary::greater(left, right) : max(left, right);
  }

  Type type;
  bool sums;
};

} // namespace

std::unique_ptr<Kernel> CombineOp::getKernel() {
  return std::make_unique<Combine>(getType(), getReduction() == Reduction::Sum);
}

} // namespace meshattn::kernels
