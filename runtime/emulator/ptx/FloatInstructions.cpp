// Floating-point arithmetic. The `.approx` forms but tanh's are computed to
// full accuracy, which is within their bounds but not bit-equal to hardware.

#include "emulator/ptx/Decoder.h"

#include <cfenv>

namespace meshattn::emulator {
namespace {

/// Runs `action` under the host rounding mode that the opcode names.
Action withRounding(std::string_view name, Action action) {
  if (name != "rz" && name != "rm" && name != "rp")
    return action;
  int mode = name == "rz"   ? FE_TOWARDZERO
             : name == "rm" ? FE_DOWNWARD
                            : FE_UPWARD;
  return [mode, action = std::move(action)](Warp &warp, LaneMask lanes) {
    std::fesetround(mode);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

/// `.ftz`, `.sat` and `.relu`, as arithmetic that leaves other values alone.
template <typename T>
struct Limits {
  T least; // Magnitudes below it become zero.
  bool saturates, rectifies;

  Limits(Decoder &d, T leastNormal)
      : least(d.accept("ftz") ? leastNormal : 0), saturates(d.accept("sat")),
        rectifies(d.accept("relu")) {}
  bool isPlain() const { return least == 0 && !saturates && !rectifies; }
  T input(T value) const { return flushBelow(value, least); }
  T output(T value) const {
    value = input(value);
    if (saturates)
      return value > 0 ? std::min<T>(value, 1) : 0;
    return rectifies && value < 0 ? 0 : value;
  }
};

template <typename T, typename Ignored>
using Repeat = T;

/// 16-bit arithmetic is rare, so it shares one slow loop. It is done in double,
/// where products are exact.
using WideOperation = double (*)(double, double, double);

template <typename Format>
Action halfArithmetic(Decoder &d, Type type, size_t arity,
                      WideOperation operation) {
  Limits<double> limits(d, Format::kLeastNormal);
  std::array<Reg, 3> sources;
  for (size_t i = 0; i < sources.size(); ++i)
    sources[i] = d.source(std::min(i + 1, arity), type);
  return mapLanes<uint32_t, uint32_t, uint32_t, uint32_t>(
      d.target(0, type), sources, [=](uint32_t a, uint32_t b, uint32_t c) {
        uint32_t result = 0;
        for (unsigned at = 0; at < type.bits; at += 16) {
          auto value = [&](uint32_t word) {
            return limits.input(
                Format{static_cast<uint16_t>(word >> at)}.value());
          };
          double exact = limits.output(operation(value(a), value(b), value(c)));
          result |= uint32_t{Format::from(narrowToOdd(exact)).bits} << at;
        }
        return result;
      });
}

/// `Operation` takes one value for each type in `Arity`.
template <auto Operation, typename... Arity>
Action arithmetic(Decoder &d) {
  std::string_view rounding =
      d.choose({"rn", "rz", "rm", "rp", "approx", "full"});
  Type type = d.type();
  auto build = [&]<typename T>(T) {
    Limits<T> limits(d, std::numeric_limits<T>::min());
    if constexpr (std::is_same_v<T, float>)
      if (limits.isPlain())
        return lanewise<T, Repeat<T, Arity>...>(d, Operation);
    return lanewise<T, Repeat<T, Arity>...>(d, [=](Repeat<T, Arity>... values) {
      return limits.output(Operation(limits.input(values)...));
    });
  };
  if (type == kF32)
    return withRounding(rounding, build(0.0F));
  if (type == kF64)
    return withRounding(rounding, build(0.0));
  WideOperation wide = [](double a, double b, double c) {
    if constexpr (sizeof...(Arity) == 1)
      return Operation(a);
    else if constexpr (sizeof...(Arity) == 2)
      return Operation(a, b);
    else
      return Operation(a, b, c);
  };
  return type.kind == Type::BFloat
             ? halfArithmetic<BFloat>(d, type, sizeof...(Arity), wide)
             : halfArithmetic<Half>(d, type, sizeof...(Arity), wide);
}

template <auto Operation>
constexpr Rule kUnary = arithmetic<Operation, void>;
template <auto Operation>
constexpr Rule kBinary = arithmetic<Operation, void, void>;

constexpr auto kFusedMultiplyAdd = [](auto a, auto b, auto c) {
  return std::fma(a, b, c);
};
constexpr auto kCopySign = [](auto sign, auto a) {
  return std::copysign(a, sign);
};
constexpr auto kAbs = [](auto a) { return std::abs(a); };
constexpr auto kReciprocal = [](auto a) { return 1 / a; };
constexpr auto kSqrt = [](auto a) { return std::sqrt(a); };
constexpr auto kReciprocalSqrt = [](auto a) { return 1 / std::sqrt(a); };
constexpr auto kExp2 = [](auto a) { return std::exp2(a); };
constexpr auto kLog2 = [](auto a) { return std::log2(a); };
constexpr auto kSin = [](auto a) { return std::sin(a); };
constexpr auto kCos = [](auto a) { return std::cos(a); };
/// It errs by all of the 2^-11 that we take as its bound, up or down as a hash
/// of the argument's magnitude says, since a softcap multiplies that error.
constexpr auto kTanh = []<typename T>(T a) {
  T exact = std::tanh(a);
  if (!std::is_same_v<T, float> || !std::isnormal(a))
    return exact;
  constexpr T kError = 0x1p-11 - 0x1p-22;
  uint32_t hash = static_cast<uint32_t>(toWord(std::abs(a))) * 0x9e3779b9U;
  return exact * (hash >> 31 ? 1 + kError : 1 - kError);
};

/// -0 is less than +0. A NaN loses to a number unless `KeepsNaN`.
template <bool IsMax, bool KeepsNaN>
constexpr auto kExtremum = []<typename T>(T a, T b) {
  T tie = fromWord<T>(IsMax ? toWord(a) & toWord(b) : toWord(a) | toWord(b));
  T ordered = a == b ? tie : (a > b) == IsMax ? a : b;
  return std::isnan(a)   ? (KeepsNaN ? a : b)
         : std::isnan(b) ? (KeepsNaN ? b : a)
                         : ordered;
};

template <bool IsMax>
Action extremum(Decoder &d) {
  return d.accept("NaN") ? kBinary<kExtremum<IsMax, true>>(d)
                         : kBinary<kExtremum<IsMax, false>>(d);
}

template <typename Format>
Action compareHalves(Decoder &d, Type type, uint32_t orders, Reg result,
                     unsigned at, Limits<float> limits) {
  return mapLanes<bool, uint32_t, uint32_t>(
      result, {d.source(1, type), d.source(2, type)},
      [=](uint32_t a, uint32_t b) {
        auto value = [&](uint32_t word) {
          return limits.input(
              Format{static_cast<uint16_t>(word >> at)}.value());
        };
        return orderOf(value(a), value(b)) & orders;
      });
}

Action compare(Decoder &d) {
  uint32_t orders = decodeComparison(d);
  auto resultType = d.name() == "set" ? std::optional(d.type()) : std::nullopt;
  Type type = d.type();
  bool isHalf = type.kind == Type::Float && (type.bits == 16 || type.packed);
  Limits<float> limits(d, isHalf ? Half::kLeastNormal : BFloat::kLeastNormal);
  auto halves = isHalf ? compareHalves<Half> : compareHalves<BFloat>;
  if (type.packed) {
    if (resultType)
      d.unknown();
    std::vector<Reg> results = d.targets(0, kPred, 2);
    return [low = halves(d, type, orders, results[0], 0, limits),
            high = halves(d, type, orders, results[1], 16, limits)](
               Warp &warp, LaneMask lanes) {
      low(warp, lanes);
      high(warp, lanes);
    };
  }
  return finishComparison(d, resultType, [&](Reg result) {
    if (type.bits == 16)
      return halves(d, type, orders, result, 0, limits);
    auto build = [&]<typename T>(T least) {
      return mapLanes<bool, T, T>(
          result, {d.source(1, type), d.source(2, type)}, [=](T a, T b) {
            return orderOf(flushBelow(a, least), flushBelow(b, least)) & orders;
          });
    };
    return type == kF32 ? build(limits.least) : build(0.0);
  });
}

Action classify(Decoder &d) {
  constexpr unsigned kFinite =
      1 << FP_ZERO | 1 << FP_NORMAL | 1 << FP_SUBNORMAL;
  unsigned classes = d.accept("finite")       ? kFinite
                     : d.accept("infinite")   ? 1 << FP_INFINITE
                     : d.accept("number")     ? kFinite | 1 << FP_INFINITE
                     : d.accept("notanumber") ? 1 << FP_NAN
                     : d.accept("normal")
                         ? 1 << FP_ZERO | 1 << FP_NORMAL
                         : (d.require("subnormal"), 1 << FP_SUBNORMAL);
  auto test = [=](auto a) { return classes >> std::fpclassify(a) & 1; };
  return d.type() == kF64 ? lanewise<bool, double>(d, test)
                          : lanewise<bool, float>(d, test);
}

} // namespace

void addFloatRules(Rules &rules) {
  Rule fma = arithmetic<kFusedMultiplyAdd, void, void, void>;
  rules.insert({{"add", kBinary<std::plus<>{}>},
                {"sub", kBinary<std::minus<>{}>},
                {"mul", kBinary<std::multiplies<>{}>},
                {"div", kBinary<std::divides<>{}>},
                {"fma", fma},
                {"mad", fma},
                {"neg", kUnary<std::negate<>{}>},
                {"abs", kUnary<kAbs>},
                {"copysign", kBinary<kCopySign>},
                {"min", extremum<false>},
                {"max", extremum<true>},
                {"rcp", kUnary<kReciprocal>},
                {"sqrt", kUnary<kSqrt>},
                {"rsqrt", kUnary<kReciprocalSqrt>},
                {"ex2", kUnary<kExp2>},
                {"lg2", kUnary<kLog2>},
                {"sin", kUnary<kSin>},
                {"cos", kUnary<kCos>},
                {"tanh", kUnary<kTanh>},
                {"setp", compare},
                {"set", compare},
                {"testp", classify}});
}

} // namespace meshattn::emulator
