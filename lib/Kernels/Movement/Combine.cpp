#include "Dialect/Tile/Transforms/Elementary.h"
#include "Kernels/Grid.h"

using namespace mlir;

namespace meshattn::kernels {

std::unique_ptr<Kernel> CombineOp::getKernel() {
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
      {llvm::formatv("combine_{0}_{1}", sums ? "sum" : "max", getType()),
       signature({"source"}, {"target"}, {"count", "blocks"}), sizes({"count"}),
       stored.getIntOrFloatBitWidth() / 8},
      program);
}

} // namespace meshattn::kernels
