#include "Target/Cpu/Vectors.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

using namespace elementary;

static bool hasFeature(const Target &target, StringRef feature) {
  return llvm::is_contained(target.features, feature);
}

RegisterBlock::RegisterBlock(const Target &target)
    : hasPairInstructions(hasFeature(target, "avx512bf16")),
      hasVnni(hasFeature(target, "avx512vnni")),
      isAmd(target.processor.starts_with("znver")) {
  bool isAvx512 = hasFeature(target, "avx512f");
  int64_t narrower = hasFeature(target, "avx") ? 8 : 4;
  lanes = isAvx512 ? 16 : narrower;
  vectors = isAvx512 ? 4 : 2;
}

RegisterBlock::RegisterBlock(const Target &target, Type left, Type right)
    : RegisterBlock(target) {
  // AMD's cores run `vdpbf16ps` as often as an FMA, and Intel's do not.
  bool gains = hasPairInstructions && isAmd;
  auto fits = [](Type type) {
    return type.isBF16() || type.getIntOrFloatBitWidth() == 8;
  };
  if ((gains || target.processor == kEmulatedBf16) && fits(left) && fits(right))
    wordSteps = 2;
}

RegisterBlock RegisterBlock::withRows(int64_t most) const {
  RegisterBlock narrow = *this;
  if (rows() > most) {
    narrow.vectors = most / lanes;
    narrow.columns = 16 / narrow.vectors;
  }
  return narrow;
}

static bool isByte(Expr values) {
  return values.elementType().getIntOrFloatBitWidth() == 8;
}

Expr RegisterBlock::toOperand(Expr values) const {
  Emitter &emit = values.emitter();
  Type f32 = emit.getF32Type(), bf16 = emit.getBF16Type();
  if (!isPaired())
    return values.to(f32);
  if (values.elementType().isInteger(16))
    return values;
  if (isByte(values) && values.lanes() == 2 * lanes) {
    // One shuffle takes the high halves of both vectors.
    Expr halves =
        values.to(f32).bitcast(withLanes(emit.getI16Type(), 4 * lanes));
    return shuffle(someLanes(halves, 0, 2 * lanes),
                   someLanes(halves, 2 * lanes, 2 * lanes),
                   [](int64_t i) { return 2 * i + 1; });
  }
  if (isByte(values))
    return (bitsOf(values.to(f32)) >> 16).to(emit.getI16Type());
  if (values.elementType().isF32() && hasPairInstructions)
    values = emit.make<x86vector::CvtPackedF32ToBF16Op>(withLanes(bf16, lanes),
                                                        values.value());
  return values.to(bf16).bitcast(emit.getI16Type());
}

static Expr asWords(Expr halves) {
  return halves.bitcast(
      VectorType::get({halves.lanes() / 2}, halves.emitter().getF32Type()));
}

Expr RegisterBlock::packAcross(ArrayRef<Expr> steps) const {
  Emitter &emit = steps.front().emitter();
  if (!isPaired())
    return toOperand(steps.front());
  if (isByte(steps.front()) || steps.front().lanes() == 1) {
    // A byte's f32 is exact in its high half.
    auto high = [&](Expr step) {
      return isByte(step) ? bitsOf(step.to(emit.getF32Type()))
                          : toOperand(step).zeroExtend(emit.getI32Type()) << 16;
    };
    return floatOf((high(steps.front()) >> 16) | high(steps.back()));
  }
  Expr first = toOperand(steps.front());
  SmallVector<int64_t> sources;
  for (int64_t lane = 0; lane < first.lanes(); ++lane)
    sources.append({lane, first.lanes() + lane});
  return asWords(emit.make<vector::ShuffleOp>(
      first.value(), toOperand(steps.back()).value(), sources));
}

Expr RegisterBlock::packAlong(Expr steps) const {
  if (steps.elementType().isInteger(16))
    return asWords(steps);
  return isPaired() ? asWords(toOperand(steps)) : toOperand(steps);
}

Expr RegisterBlock::multiplyPairs(Expr left, Expr right, Expr sums) const {
  Emitter &emit = sums.emitter();
  if (sums.elementType().isInteger()) {
    Type pairs = withLanes(emit.getI16Type(), 2 * lanes);
    return emit.wrap(
        LLVM::CallIntrinsicOp::create(
            emit, sums.type(),
            emit.getStringAttr("llvm.x86.avx512.vpdpwssd.512"),
            unwrap({sums, left.bitcast(pairs), right.bitcast(pairs)}))
            .getResult(0));
  }
  if (hasPairInstructions) {
    Type pairs = withLanes(emit.getBF16Type(), 2 * lanes);
    return emit.make<x86vector::DotBF16Op>(sums.type(), sums.value(),
                                           left.bitcast(pairs).value(),
                                           right.bitcast(pairs).value());
  }
  auto high = [](Expr words) { return floatOf(bitsOf(words) & ~0xffff); };
  auto low = [](Expr words) { return floatOf(bitsOf(words) << 16); };
  sums = fma(high(left), high(right), sums);
  return fma(low(left), low(right), sums);
}

Expr VectorLayout::exp2(Expr x, double factor) const {
  // The minimax fit of 2^r on [-1/2, 1/2] that is 1 at 0, within 1e-7.
  static constexpr double kPower[] = {
      0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1};
  // Adding this rounds to an integer, and leaves it, biased, in the low bits.
  constexpr double kRound = (3 << (kMantissaBits - 1)) + kExponentBias;
  // Lesser powers become 0, so that neither they nor their products with V are
  // subnormal, which is slow.
  constexpr double kLeast = -100;
  Expr rounded = fma(x, factor, kRound);
  Expr rest = fma(x, factor, kRound - rounded);
  Expr power =
      polynomial(rest, kPower) * floatOf(bitsOf(rounded) << kMantissaBits);
  return select(x < kLeast / factor, 0, power);
}

Expr VectorLayout::log(Expr x) const { return elementary::log(x); }

void VectorLayout::add(Pointer to, Expr value, Expr contended) const {
  Emitter &emit = value.emitter();
  emit.when(
      contended,
      [&] {
        LLVM::AtomicRMWOp::create(emit, LLVM::AtomicBinOp::fadd,
                                  to.address.value(), value.value(),
                                  LLVM::AtomicOrdering::monotonic);
      },
      [&] { to.store(0, to.load() + value); });
}

Expr differ(Pointer left, Pointer right) {
  return left.address.emitter().make<LLVM::ICmpOp>(
      LLVM::ICmpPredicate::ne, left.address.value(), right.address.value());
}

/// Of each two lanes that differ in `bit`, takes the one that `side` names from
/// `low`, and then the same one from `high`.
static Expr interleave(Expr low, Expr high, int64_t bit, int64_t side) {
  SmallVector<int64_t> sources;
  for (int64_t lane = 0; lane < low.lanes(); ++lane)
    sources.push_back((lane & bit ? low.lanes() : 0) + (lane & ~bit) + side);
  return low.emitter().make<vector::ShuffleOp>(low.value(), high.value(),
                                               sources);
}

Exprs transpose(Exprs vectors) {
  // Each round swaps one bit of the vector's index with that of the lane's.
  auto count = static_cast<int64_t>(vectors.size());
  for (int64_t bit = 1; bit < count; bit *= 2) {
    Exprs before = vectors;
    for (int64_t i = 0; i < count; ++i)
      vectors[i] = interleave(before[i & ~bit], before[i | bit], bit, i & bit);
  }
  return vectors;
}

Expr sumLanes(Exprs vectors) {
  // Each round is one of a transposition, and adds the two halves.
  for (int64_t bit = 1; vectors.size() > 1; bit *= 2) {
    Exprs before = std::exchange(vectors, {});
    for (size_t i = 0; i < before.size(); i += 2) {
      Expr near = interleave(before[i], before[i + 1], bit, 0);
      vectors.push_back(near + interleave(before[i], before[i + 1], bit, bit));
    }
  }
  return vectors.front();
}

} // namespace meshattn::kernels::cpu
