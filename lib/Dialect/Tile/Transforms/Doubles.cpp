#include "Dialect/Tile/Transforms/Doubles.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include <bit>
#include <limits>
#include <numbers>

using namespace mlir;

namespace meshattn::kernels::doubles {
namespace {

using elementary::bitsOf, elementary::clamp, elementary::copySign,
    elementary::floatOf, elementary::kRoundWide, elementary::polynomial;

constexpr int64_t kMantissaBits = 52, kExponentBias = 1023;
/// Each is the sum of its parts.
constexpr double kLn2[] = {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
constexpr double kPi[] = {0x1.921fb54442d18p+1, 0x1.1a62633145c07p-53,
                          -0x1.f1976b7ed8fbcp-109};

/// The sum of a number and a much smaller one, which has twice the digits.
struct Pair {
  Expr high, low;
};

/// Exact, if `large` is 0 or at least as large as `small`.
Pair add(Expr large, Expr small) {
  Expr sum = large + small;
  return {sum, small - (sum - large)};
}

Pair multiply(const Pair &x, Expr y) {
  Expr product = x.high * y;
  return {product, fma(x.low, y, fma(x.high, y, -product))};
}

Expr like(Expr x, double number) {
  return x.emitter().constant(x.type(), number);
}

/// The terms of e^x from the power `first` to `last`, over x^first.
Expr restOfExp(Expr x, int first, int last) {
  SmallVector<double> series;
  double factorial = 1;
  for (int power = 1; power <= last; ++power)
    if (factorial *= power; power >= first)
      series.insert(series.begin(), 1 / factorial);
  return polynomial(x, series);
}

/// The last rounding is nearly all of its error, so a power that f64 can hold
/// comes out exact.
Expr expOfPair(const Pair &given) {
  Expr x = clamp(given.high, 800);
  Expr rounded = fma(x, std::numbers::log2e, kRoundWide);
  Expr n = rounded - kRoundWide;
  Expr rest = fma(n, -kLn2[0], x);
  Expr low = fma(n, -kLn2[1], select(x == given.high, given.low, 0));
  Expr square = rest * rest * restOfExp(rest, 2, 14);
  Pair linear = add(like(x, 1), rest);
  Expr size =
      linear.high + (square + fma(low, linear.high + square, linear.low));
  // Two factors reach both the subnormal numbers and infinity.
  Expr biased = bitsOf(rounded) -
                (std::bit_cast<int64_t>(kRoundWide) - 2 * kExponentBias);
  Expr half = biased >> 1;
  return size * floatOf(half << kMantissaBits) *
         floatOf((biased - half) << kMantissaBits);
}

/// `n * log(2)`.
Pair timesLn2(Expr n) {
  return multiply({like(n, kLn2[0]), like(n, kLn2[1])}, n);
}

/// For a positive, finite x = 2^e m with m within a factor of sqrt(2) of 1: e,
/// and log(m) = 2 atanh((m - 1) / (m + 1)).
std::pair<Expr, Pair> splitLog(Expr x) {
  constexpr auto kOffset = std::bit_cast<int64_t>(1.0) -
                           std::bit_cast<int64_t>(std::numbers::sqrt2 / 2);
  Expr isSubnormal = x < std::numeric_limits<double>::min();
  Expr bits = bitsOf(select(isSubnormal, x * 0x1p54, x));
  Expr e = ((bits + kOffset) >> kMantissaBits) - kExponentBias;
  Expr above = floatOf(bits - (e << kMantissaBits)) - 1;
  Pair divisor = add(like(x, 2), above);
  Expr z = above / divisor.high;
  Expr zLow = fma(-z, divisor.low, fma(-z, divisor.high, above)) / divisor.high;
  // A power magnifies the error, so the first two terms are pairs.
  Pair cube = multiply(multiply({z, zLow * 3}, z), z);
  Expr third = cube.high * (1. / 3);
  Expr thirdLow = (fma(third, -3, cube.high) + cube.low) * (1. / 3);
  SmallVector<double> series;
  for (int power = 25; power >= 5; power -= 2)
    series.push_back(1. / power);
  Pair sum = add(z, third);
  sum = add(sum.high, fma(cube.high * (z * z), polynomial(z * z, series),
                          sum.low + (zLow + thirdLow)));
  e = select(isSubnormal, e - 54, e).to(x.emitter().getI32Type());
  return {e.to(x.elementType()), {sum.high * 2, sum.low * 2}};
}

/// `usual` for a positive, finite x, and otherwise what any logarithm is.
Expr withEndsOfLog(Expr x, Expr usual) {
  Expr special = select(x == 0, -kInfinity, select(x < 0, NAN, x));
  return select((x > 0) & (x < kInfinity), usual, special);
}

Pair logAsPair(Expr x) {
  auto [e, fraction] = splitLog(x);
  Pair whole = timesLn2(e), sum = add(whole.high, fraction.high);
  sum = add(sum.high, sum.low + (whole.low + fraction.low));
  return {withEndsOfLog(x, sum.high), sum.low};
}

/// The high word of the product of two unsigned i64.
Expr highProduct(Expr a, Expr b) {
  constexpr int64_t kHalf = 0xFFFFFFFF;
  Expr first = (a >> 32) * (b & kHalf) + (((a & kHalf) * (b & kHalf)) >> 32);
  Expr second = (a & kHalf) * (b >> 32) + (first & kHalf);
  return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32);
}

/// `x / pi`, less an even number, as two words in units of 2^-127, for a finite
/// x from 2^40 up. That is an integer times a power of two, so only 192 bits of
/// 1 / pi bear on the result.
std::pair<Expr, Expr> halfTurnsOfLarge(Expr x) {
  // The first word is the integer part.
  static constexpr uint64_t kInversePi[] = {0,
                                            0x517CC1B727220A94,
                                            0xFE13ABE8FA9A6EE0,
                                            0x6DB14ACC9E21C820,
                                            0xFF28B1D5EF5DE2B0,
                                            0xDB92371D2126E970,
                                            0x0324977504E8C90E,
                                            0x7F0EF58E5894D39F,
                                            0x74411AFA975DA242,
                                            0x74CE38135A2FBF20,
                                            0x9CC8EB1CC1A99CFA,
                                            0x4E422FC5DEFC941D,
                                            0x8FFC4BFFEF02CC07,
                                            0xF79788C5AD05368F,
                                            0xB69B3F6793E584DB,
                                            0xA7A31FB34F2FF516,
                                            0xBA93DD63F5F2F8BD,
                                            0x9E839CFBC5294975,
                                            0x35FDAFD88FC6AE84,
                                            0x2B0198237E3DB5D5};
  Expr bits = bitsOf(abs(x));
  constexpr int64_t kLeadingOne = int64_t{1} << kMantissaBits;
  Expr whole = (bits & (kLeadingOne - 1)) | kLeadingOne;
  Expr skipped = (bits >> kMantissaBits) - (kExponentBias + kMantissaBits - 63);
  Exprs words;
  for (size_t first = 0; first < 4; ++first) {
    Expr word = x.emitter().i64(static_cast<int64_t>(kInversePi[first]));
    for (size_t next = 1; next + 3 < std::size(kInversePi); ++next)
      word = select(skipped >= 64 * next, kInversePi[first + next], word);
    words.push_back(word);
  }
  Expr shift = skipped & 63;
  auto window = [&](unsigned first) {
    return (words[first] << shift) | ((words[first + 1] >> 1) >> (63 - shift));
  };
  Expr part = whole * window(1);
  Expr low = part + highProduct(whole, window(2));
  Expr carries =
      x.emitter().make<arith::CmpIOp>(arith::CmpIPredicate::ult, low, part);
  return {whole * window(0) + highProduct(whole, window(1)) +
              carries.to(low.type()),
          low};
}

/// `sin(x + phase * pi)`, for an x that is not negative and a phase of 0 or
/// 0.5.
Expr sine(Expr x, double phase) {
  Expr rounded = fma(x, std::numbers::inv_pi, phase) + kRoundWide;
  Expr rest = x, n = (rounded - kRoundWide) - phase;
  for (double part : kPi)
    rest = fma(n, -part, rest);
  Expr sign = bitsOf(rounded) << 63;

  constexpr int64_t kQuarterTurn = int64_t{1} << 62;
  Expr isLarge = (x >= 0x1p40) & (x < kInfinity);
  auto [turns, lowWord] = halfTurnsOfLarge(x);
  turns = turns + (phase == 0 ? 0 : kQuarterTurn);
  Expr fraction = fma((lowWord >> 1).to(x.elementType()), 0x1p-62,
                      (turns << 1).to(x.elementType()));
  rest = select(isLarge, fraction * (kPi[0] * 0x1p-64), rest);
  sign = select(isLarge, ((turns + kQuarterTurn) >> 63) << 63, sign);

  SmallVector<double> series = {-1. / 6};
  for (int power = 5; power <= 23; power += 2)
    series.insert(series.begin(), -series.front() / (power * (power - 1)));
  Expr square = rest * rest;
  Expr size = fma(rest * square, polynomial(square, series), rest);
  return floatOf(bitsOf(clamp(size, 1)) ^ sign);
}

} // namespace

Expr exp(Expr x) { return expOfPair({x, like(x, 0)}); }
Expr exp2(Expr x) { return expOfPair(timesLn2(x)); }

Expr expm1(Expr x) {
  Expr small = copySign(fma(x * x, restOfExp(x, 2, 20), x), x);
  return select(abs(x) < 1, small, exp(x) - 1);
}

Expr log(Expr x) { return logAsPair(x).high; }

Expr log2(Expr x) {
  auto [e, fraction] = splitLog(x);
  return withEndsOfLog(x, fma(fraction.high, std::numbers::log2e, e));
}

Expr log1p(Expr x) { return elementary::log1pFrom(x, log(x + 1)); }

Expr pow(Expr x, Expr y) {
  return elementary::powFrom(x, y, expOfPair(multiply(logAsPair(abs(x)), y)));
}

// erf(x) = 2 / sqrt(pi) x e^(-x^2) (1 + 2 x^2 / 3 + (2 x^2)^2 / (3 * 5) + ...),
// in which nothing cancels. From 6 on it rounds to 1.
Expr erf(Expr x) {
  SmallVector<double> series;
  long double term = 2 * std::numbers::inv_sqrtpi_v<long double>;
  for (int odd = 3; odd < 210; odd += 2) {
    series.insert(series.begin(), static_cast<double>(term));
    term = term * 2 / odd;
  }
  Expr square = x * x;
  Expr near = clamp(x * exp(-square) * polynomial(square, series), 1);
  return select(square >= 36, copySign(like(x, 1), x), near);
}

Expr sin(Expr x) {
  Expr size = sine(abs(x), 0);
  return select(x < 0, -size, select(x == 0, x, size));
}

Expr cos(Expr x) { return select(x == 0, 1, sine(abs(x), 0.5)); }

Expr tanh(Expr x) {
  Expr grown = expm1(clamp(abs(x), 20) * 2);
  return copySign(grown / (grown + 2), x);
}

} // namespace meshattn::kernels::doubles
