#include "Target/NonFinite.h"

#include "Target/Fragment.h"

using namespace mlir;

namespace meshattn::kernels {

void capNonFinite(Pointer floats, int64_t bytes, int64_t vectorBytes,
                  Expr thread, int64_t threads) {
  Emitter &emit = thread.emitter();
  auto type = cast<FloatType>(floats.element);
  unsigned width = type.getWidth();
  uint32_t sign = 1U << (width - 1);
  uint32_t unit = 1U << (type.getFPMantissaWidth() - 1), infinity = sign - unit;
  // 2^64, or the greatest f16.
  uint32_t large = std::min(infinity - 1, (127 + 64) * unit);
  auto inEach = [&](uint32_t bits) {
    return static_cast<int32_t>(width == 32 ? bits : bits << 16 | bits);
  };
  // An exponent of all ones carries into the place of the sign.
  auto carries = [&](Expr words) {
    return (words & inEach(infinity)) + inEach(unit);
  };

  Pointer words = floats.as(emit.getI32Type());
  int64_t lanes = vectorBytes / 4, end = bytes / 4, step = threads * lanes;
  auto look = [&](Expr at, const Exprs &known) {
    return Exprs{known[0] | carries(words.load(at, lanes, vectorBytes))};
  };
  Expr found = emit.loop(thread * lanes, end, step,
                         emit.i32(0).broadcast(lanes), look)[0];
  found = reduceLanes(found, [](Expr a, Expr b) { return a | b; });
  emit.when((found & inEach(sign)) != 0, [&] {
    emit.loop(thread * lanes, end, step, [&](Expr at) {
      Expr own = words.load(at, lanes, vectorBytes);
      Expr marks = carries(own) & inEach(sign);
      Expr magnitudes = marks - (marks >> (width - 1));
      words.store(at, own ^ ((own ^ inEach(large)) & magnitudes), vectorBytes);
    });
    keepLastLoopRolled(emit);
  });
}

} // namespace meshattn::kernels
