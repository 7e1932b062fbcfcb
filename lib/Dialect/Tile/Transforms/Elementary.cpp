#include "Dialect/Tile/Transforms/Elementary.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <bit>
#include <limits>
#include <numbers>

using namespace mlir;

namespace meshattn::kernels::elementary {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

static bool isWide(Expr x) {
  return x.elementType().getIntOrFloatBitWidth() == 64;
}

/// The least float from which all are integers.
static double firstWhole(Expr x) { return isWide(x) ? 0x1p52 : 0x1p23; }

Expr bitsOf(Expr x) {
  return x.bitcast(x.emitter().getIntegerType(isWide(x) ? 64 : 32));
}
Expr floatOf(Expr bits) {
  Emitter &emit = bits.emitter();
  return bits.bitcast(isWide(bits) ? emit.getF64Type() : emit.getF32Type());
}

static Expr widen(Expr x) { return x.to(x.emitter().getF64Type()); }
static Expr narrow(Expr x) { return x.to(x.emitter().getF32Type()); }

static Expr signOf(Expr x) {
  return bitsOf(x) & (isWide(x) ? INT64_MIN : INT32_MIN);
}

Expr clamp(Expr x, double limit) {
  return select(x > limit, limit, select(x < -limit, -limit, x));
}

Expr polynomial(Expr x, ArrayRef<double> coefficients) {
  Expr sum = x.emitter().constant(x.type(), coefficients.front());
  for (double coefficient : coefficients.drop_front())
    sum = fma(sum, x, coefficient);
  return sum;
}

Expr lesser(Expr x, Expr y) {
  return select(x <= kInfinity, select(y < x, y, x), y);
}
Expr greater(Expr x, Expr y) {
  return select(x >= -kInfinity, select(x < y, y, x), y);
}

Expr floor(Expr x) {
  Expr hasFraction = abs(x) < firstWhole(x);
  Type integer = x.emitter().getIntegerType(isWide(x) ? 64 : 32);
  Expr whole = select(hasFraction, x, 0).to(integer).to(x.elementType());
  return select(hasFraction & (whole != x), select(whole > x, whole - 1, whole),
                x);
}

Expr copySign(Expr size, Expr sign) {
  return floatOf(bitsOf(abs(size)) | signOf(sign));
}

Expr trunc(Expr x) { return copySign(floor(abs(x)), x); }

Expr round(Expr x) {
  Expr whole = floor(abs(x));
  return copySign(select(abs(x) - whole >= 0.5, whole + 1, whole), x);
}

Expr roundEven(Expr x) {
  double large = firstWhole(x);
  return copySign(select(abs(x) < large, (abs(x) + large) - large, x), x);
}

Expr sqrt(Expr x) { return x.emitter().make<math::SqrtOp>(x.value()); }

/// e^x for |x| up to log(2) / 2, by its series.
static Expr expNearZero(Expr x) {
  SmallVector<double> series = {1};
  for (int power = 1; power <= (x.elementType().isF64() ? 10 : 7); ++power)
    series.insert(series.begin(), series.front() / power);
  return polynomial(x, series);
}

/// `x * 2^n`, for `rounded = n + kRound`. Two factors reach both the subnormal
/// numbers and infinity.
static Expr timesPowerOfTwo(Expr x, Expr rounded) {
  Expr biased = bitsOf(rounded) -
                (std::bit_cast<int32_t>(float{kRound}) - 2 * kExponentBias);
  Expr half = biased >> 1;
  return x * floatOf(half << kMantissaBits) *
         floatOf((biased - half) << kMantissaBits);
}

Expr exp(Expr x) {
  // Its multiples are exact.
  constexpr double kShortLn2 = 355. / 512;
  x = clamp(x, 110);
  Expr rounded = fma(x, std::numbers::log2e, kRound);
  Expr n = rounded - kRound;
  Expr rest = fma(n, kShortLn2 - std::numbers::ln2, fma(n, -kShortLn2, x));
  return timesPowerOfTwo(expNearZero(rest), rounded);
}

Expr exp2(Expr x) {
  x = clamp(x, 160);
  Expr rounded = x + kRound;
  Expr rest = (x - (rounded - kRound)) * std::numbers::ln2;
  return timesPowerOfTwo(expNearZero(rest), rounded);
}

Expr expm1(Expr x) {
  SmallVector<double> series = {0.5};
  for (int power = 3; power <= 11; ++power)
    series.insert(series.begin(), series.front() / power);
  Expr small = copySign(fma(x * x, polynomial(x, series), x), x);
  return select(abs(x) < 1, small, exp(x) - 1);
}

/// `log2(x) * factor`, worked out in `type`.
static Expr logarithm(Expr x, double factor, Type type) {
  // With x = 2^e m and m within a factor of sqrt(2) of 1,
  // log(m) = 2 atanh((m - 1) / (m + 1)), whose series converges fast.
  constexpr auto kOffset =
      std::bit_cast<int32_t>(1.0F) -
      std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  Expr isSubnormal = x < std::numeric_limits<float>::min();
  Expr bits = bitsOf(select(isSubnormal, x * 0x1p24, x));
  Expr e = ((bits + kOffset) >> kMantissaBits) - kExponentBias;
  Expr m = floatOf(bits - (e << kMantissaBits)).to(type);
  Expr z = (m - 1) / (m + 1);
  SmallVector<double> series;
  for (int power = type.isF64() ? 15 : 9; power > 0; power -= 2)
    series.push_back(2 * std::numbers::log2e * factor / power);
  Expr result = fma(select(isSubnormal, e - 24, e).to(type), factor,
                    z * polynomial(z * z, series));
  Expr special = select(x == 0, -kInfinity, select(x < 0, kNaN, x));
  return select((x > 0) & (x < kInfinity), result, special.to(type));
}

Expr log(Expr x) { return logarithm(x, std::numbers::ln2, x.elementType()); }
Expr log2(Expr x) { return logarithm(x, 1, x.elementType()); }

Expr log1pFrom(Expr x, Expr ofSum) {
  // The second term makes up for the rounding of the sum.
  Expr sum = x + 1;
  Expr lost =
      select((sum > 0) & (x < 2 * firstWhole(x)), (x - (sum - 1)) / sum, 0);
  return select(sum == 1, x, ofSum + lost);
}

Expr log1p(Expr x) { return log1pFrom(x, log(x + 1)); }

// The exponent magnifies the logarithm's error, so both are in f64. That also
// makes a power exact where f32 can hold it.
Expr pow(Expr x, Expr y) {
  Type f64 = x.emitter().getF64Type();
  Expr exponent = clamp(logarithm(abs(x), 1, f64) * widen(y), 160);
  Expr rounded = exponent + (kRoundWide + 1023);
  Expr rest = (exponent - (rounded - (kRoundWide + 1023))) * std::numbers::ln2;
  return powFrom(x, y,
                 narrow(expNearZero(rest) * floatOf(bitsOf(rounded) << 52)));
}

Expr powFrom(Expr x, Expr y, Expr size) {
  size = select((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1, size);

  Expr isWhole = floor(y) == y;
  Expr isOdd = isWhole & (floor(y * 0.5) != y * 0.5);
  Expr result = floatOf(bitsOf(size) | select(isOdd, signOf(x), 0));
  return select((x < 0) & (x > -kInfinity) & !isWhole, kNaN, result);
}

Expr erf(Expr x) {
  // Fits of erf(x) / x - 1 in x^2 up to 1, and from there to 4 of
  // log(1 - erf(x)) in x - 1.
  static constexpr double kNear[] = {-0.000563134155, 0.00491753274,
                                     -0.0267112961,   0.112801796,
                                     -0.376123261,    0.128379122};
  static constexpr double kFar[] = {-0.00115724491, 0.00904581521,
                                    -0.0410446299,  -0.843220329,
                                    -2.63895928,    -1.8496056};
  Expr size = abs(x);
  Expr small = fma(size, polynomial(x * x, kNear), size);
  Expr large = 1 - exp(polynomial(select(size > 4, 4, size) - 1, kFar));
  return copySign(select(size < 1, small, large), x);
}

/// `x / pi`, less an even number, for a finite x from 2^24 up. That is an
/// integer times a power of two, so only 64 bits of 1 / pi bear on the result.
static Expr halfTurnsOfLarge(Expr x) {
  static constexpr uint64_t kInversePi[] = {
      0x517CC1B727220A94, 0xFE13ABE8FA9A6EE0, 0x6DB14ACC9E21C820};
  Emitter &emit = x.emitter();
  Expr bits = bitsOf(abs(x)).to(emit.getI64Type());
  constexpr int64_t kLeadingOne = int64_t{1} << kMantissaBits;
  Expr whole = (bits & (kLeadingOne - 1)) | kLeadingOne;
  Expr skipped = (bits >> kMantissaBits) - (kExponentBias + kMantissaBits + 1);
  auto word = [&](unsigned number) {
    Expr early =
        emit.constant(bits.type(), static_cast<int64_t>(kInversePi[number]));
    return select(skipped < 64, early, kInversePi[number + 1]);
  };
  Expr shift = skipped & 63;
  Expr window = (word(0) << shift) | ((word(1) >> 1) >> (63 - shift));
  Expr turns = widen(((whole * window) >> 32).to(emit.getI32Type())) * 0x1p-31;
  return select(x < 0, -turns, turns);
}

/// `sin(x + phase * pi)`. In f64, taking away the whole half turns loses
/// nothing that f32 would show.
static Expr sine(Expr x, double phase) {
  static constexpr double kSeries[] = {1. / 6227020800, -1. / 39916800,
                                       1. / 362880,     -1. / 5040,
                                       1. / 120,        -1. / 6};
  Expr turns = select((abs(x) >= 0x1p24) & (abs(x) < kInfinity),
                      halfTurnsOfLarge(x) + phase,
                      fma(widen(x), std::numbers::inv_pi, phase));
  Expr rounded = turns + kRoundWide;
  Expr rest = narrow((turns - (rounded - kRoundWide)) * std::numbers::pi);
  Expr square = rest * rest;
  Expr size = fma(rest * square, polynomial(square, kSeries), rest);
  Expr sign = bitsOf(rounded).to(x.emitter().getI32Type()) << 31;
  return floatOf(bitsOf(clamp(size, 1)) ^ sign);
}

Expr sin(Expr x) { return sine(x, 0); }
Expr cos(Expr x) { return select(x == 0, 1, sine(x, 0.5)); }

Expr tanh(Expr x) {
  // A fit of (tanh(x) - x) / x^3 in x^2, for |x| up to kSmall.
  static constexpr double kFit[] = {-0.00570494262, 0.020639048, -0.0537397032,
                                    0.133314421, -0.333332819};
  constexpr double kSmall = 0.625;
  Expr square = x * x;
  Expr small = fma(x * square, polynomial(square, kFit), x);
  Expr decay = fastExp2(-abs(x), 2 * std::numbers::log2e);
  Expr large = fma(
      decay, x.emitter().make<tile::ReciprocalOp>(fma(decay, -0.5, -0.5)), 1);
  return select(abs(x) < kSmall, small, floatOf(bitsOf(large) | signOf(x)));
}

} // namespace meshattn::kernels::elementary
