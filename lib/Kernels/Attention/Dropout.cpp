#include "Kernels/Attention/Dropout.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace meshattn::kernels {

using Words = std::array<Expr, 2>;

/// From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
static Words threefry(const Words &key, const Words &counter) {
  constexpr int kRounds = 13;
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  constexpr int32_t kParity = 0x1bd11bda;
  Expr schedule[] = {key[0], key[1], key[0] ^ key[1] ^ kParity};
  Expr x = counter[0] + key[0], y = counter[1] + key[1];
  for (int round = 1; round <= kRounds; ++round) {
    int by = kRotations[(round - 1) % std::size(kRotations)];
    x = x + y;
    Expr high = y << by, low = y >> (32 - by);
    y = (high | low) ^ x;
    if (round % 4 == 0) {
      int injection = round / 4;
      x = x + schedule[injection % 3];
      y = y + (schedule[(injection + 1) % 3] + injection);
    }
  }
  return {x, y};
}

Dropout::Dropout(const Slice &slice) {
  Emitter &emit = slice.batch.emitter();
  Type i32 = emit.getI32Type();
  Pointer seed = slice.arguments.buffer("seed", i32);
  Words words = {seed.load(0), seed.load(1)};
  key = mapAll(slice.globalHead(), [&](const Exprs &head) {
    return llvm::to_vector<4>(threefry(words, {slice.globalBatch(), head[0]}));
  });
  Expr rate = slice.arguments["dropout"].to(emit.getF32Type());
  threshold = (rate * 0x1p32).to(emit.getI64Type()).to(i32);
  keptScale = 1 / (1 - rate);
}

Expr Dropout::apply(const Pairs &pairs, Expr weights) const {
  auto dropOne = [&](Expr weight, Expr low, Expr high, Expr queryIndex,
                     Expr keyIndex) {
    Expr hash = threefry({low, high}, {queryIndex, keyIndex})[0];
    Expr isKept = hash.emitter().make<arith::CmpIOp>(arith::CmpIPredicate::uge,
                                                     hash, threshold);
    return select(isKept, weight * keptScale, 0);
  };
  return map(dropOne, weights, key[0], key[1],
             pairs.queries.tag(tile::Plane::Index),
             pairs.keys.tag(tile::Plane::Index));
}

} // namespace meshattn::kernels
