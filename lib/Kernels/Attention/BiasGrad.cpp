//===- BiasGrad.cpp - A broadcast bias's gradient, in a fixed order -------===//
//
// An item is an element of the bias: one index of each dimension, or all of
// them where its stride is 0. It adds up the pairs that share it.
//
//===----------------------------------------------------------------------===//

#include "Kernels/Attention/PairGrads.h"

using namespace mlir;

namespace meshattn::kernels {

/// Each one's size and stride.
static constexpr std::pair<StringLiteral, StringLiteral> kDimensions[] = {
    {"batch", "bias_batch_stride"},
    {"heads", "bias_head_stride"},
    {"queries", "bias_query_stride"},
    {"keys", "bias_key_stride"}};

static void addUpElement(const PairConfig &config, const Arguments &arguments,
                         Exprs element) {
  Emitter &emit = arguments.emitter();
  Type f32 = emit.getF32Type(), f64 = emit.getF64Type();
  auto over = [&](unsigned dimension, const Exprs &before,
                  function_ref<Exprs(Expr, Exprs)> body) {
    auto [size, stride] = kDimensions[dimension];
    Expr first = element[dimension];
    return emit.loop(first,
                     select(arguments[stride] == 0, arguments[size], first + 1),
                     1, before, body);
  };
  // The loops carry the sum, and the key's global index, which the batch rows
  // where the key is padding do not know.
  auto addHead = [&](const PairHead &head, const Exprs &before) {
    return over(2, before, [&](Expr query, const Exprs &earlier) {
      PairHead::Row row = head.rowOf(query);
      return over(3, earlier, [&](Expr key, Exprs known) -> Exprs {
        return {
            known[0] + head.gradsOf(row, key).bias.to(f64),
            max(known[1], TokenTile{head.keys, key}.tag(tile::Plane::Index))};
      });
    });
  };
  Exprs found =
      over(0, {emit.constant(f64, 0), emit.i32(0)},
           [&](Expr batch, const Exprs &before) {
             return over(1, before, [&](Expr head, const Exprs &earlier) {
               return addHead({config, {arguments, batch, head}}, earlier);
             });
           });
  element.back() = found[1];
  Address sum(arguments.buffer("dbias", f32));
  for (auto [index, dimension] : llvm::zip_equal(element, kDimensions))
    sum = sum.at(index, arguments[dimension.second]);
  // Padding has no element of its own, and adds 0.
  sum.add(found[0].to(f32), /*contended=*/emit.boolean(false));
}

std::unique_ptr<Kernel> BiasGradOp::getKernel() {
  PairConfig config = PairConfig::of(*this);
  auto extents = [](const Arguments &sizes) {
    return llvm::map_to_vector<4>(kDimensions, [&](auto dimension) {
      return select(sizes[dimension.second] == 0, 1, sizes[dimension.first]);
    });
  };
  return gridKernel({config.name("bias_grad"),
                     config.withTotals({{"dbias", Parameter::Kind::Output}}),
                     extents, GridAttr::kTaskBytes / 64, Item::Long},
                    [config](const Arguments &arguments, Point point) {
                      point.forEach([&](Expr key) {
                        addUpElement(config, arguments,
                                     {point[0], point[1], point[2], key});
                      });
                    });
}

} // namespace meshattn::kernels
