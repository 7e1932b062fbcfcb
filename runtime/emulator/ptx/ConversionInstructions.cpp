// `cvt`. The common forms have loops that vectorise. All others go through
// `long double`, which holds every source value exactly, so they round once.

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {
namespace {

using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

/// The second letter of the modifier: n, z, m or p; `a` rounds ties away.
Exact roundToInteger(Exact value, char mode) {
  switch (mode) {
  case 'z':
    return std::trunc(value);
  case 'm':
    return std::floor(value);
  case 'p':
    return std::ceil(value);
  case 'a':
    return std::round(value);
  default:
    return std::rint(value);
  }
}

struct FloatFormat {
  int digits, minExponent, maxExponent; // As in `std::numeric_limits`.

  static FloatFormat of(Type type) {
    if (type.kind == Type::BFloat)
      return {8, -125, 128};
    if (type == kF64)
      return {53, -1021, 1024};
    return type == kF32 ? FloatFormat{24, -125, 128} : FloatFormat{11, -13, 16};
  }

  Exact round(Exact value, char mode, bool staysFinite) const {
    if (std::isnan(value) || (std::isinf(value) && !staysFinite))
      return value;
    int exponent = 0;
    std::frexp(value, &exponent);
    int quantum = std::max(exponent, minExponent) - digits;
    Exact rounded =
        std::ldexp(roundToInteger(std::ldexp(value, -quantum), mode), quantum);
    Exact greatest = std::ldexp(1 - std::ldexp(Exact{1}, -digits), maxExponent);
    if (std::abs(rounded) <= greatest)
      return rounded;
    bool inward = staysFinite || mode == 'z' || mode == (value > 0 ? 'm' : 'p');
    return std::copysign(
        inward ? greatest : std::numeric_limits<Exact>::infinity(), value);
  }
};

struct Conversion {
  Type from, to; // `to` is one half of a packed result.
  FloatFormat format;
  char mode;
  bool toInteger, flushes, saturates, rectifies, staysFinite;

  Exact flush(Exact value, Type type) const {
    return flushes && type == kF32
               ? flushBelow<Exact>(value, std::numeric_limits<float>::min())
               : value;
  }

  Exact decode(uint64_t bits) const {
    if (from == kF64)
      return fromWord<double>(bits);
    if (from == kF32)
      return fromWord<float>(bits);
    auto low = static_cast<uint16_t>(bits);
    if (from.isFloat())
      return from == kF16 ? Half{low}.value() : BFloat{low}.value();
    if (from.kind == Type::Signed)
      return static_cast<int64_t>(extend(bits, from));
    return extend(bits, from);
  }

  uint64_t encodeInteger(Exact value) const {
    if (std::isnan(value))
      return from == kF64 || to.bits == 64
                 ? extend(uint64_t{1} << (to.bits - 1), to)
                 : 0;
    bool isSigned = to.kind == Type::Signed;
    Exact limit = std::ldexp(Exact{1}, to.bits - isSigned);
    value = std::clamp(value, isSigned ? -limit : 0, limit - 1);
    return isSigned ? static_cast<int64_t>(value)
                    : static_cast<uint64_t>(value);
  }

  uint64_t encodeFloat(Exact value) const {
    value = flush(format.round(value, mode, staysFinite), to);
    if (saturates)
      value = value > 0 ? std::min<Exact>(value, 1) : 0;
    if (rectifies && value < 0)
      value = 0;
    if (to == kF64)
      return toWord(static_cast<double>(value));
    auto single = static_cast<float>(value);
    return to == kF32   ? toWord(single)
           : to == kF16 ? Half::from(single).bits
                        : BFloat::from(single).bits;
  }

  uint64_t operator()(uint64_t bits) const {
    Exact value = flush(decode(bits), from);
    if (toInteger)
      value = roundToInteger(value, mode);
    return to.isFloat() ? encodeFloat(value) : encodeInteger(value);
  }
};

Action resizeInteger(Reg target, Reg source, Type from, Type to) {
  auto build = [&]<typename Result, typename Argument>(Result, Argument) {
    return mapLanes<Result, Argument>(target, {source}, [=](uint64_t value) {
      return extend(extend(value, from), to);
    });
  };
  auto into = [&](auto result) {
    return source.wide ? build(result, uint64_t{}) : build(result, uint32_t{});
  };
  return target.wide ? into(uint64_t{}) : into(uint32_t{});
}

/// Rounding to nearest between f32 and `Format`, or no action.
template <typename Format>
Action convertHalves(Reg target, Reg low, Reg high, Type from, Type to) {
  if (to == kF32)
    return mapLanes<float, uint16_t>(
        target, {low}, [](uint16_t bits) { return Format{bits}.value(); });
  if (from != kF32)
    return {};
  return mapLanes<uint32_t, float, float>(
      target, {low, high}, [](float a, float b) {
        return uint32_t{Format::from(b).bits} << 16 | Format::from(a).bits;
      });
}

Action findFastPath(const Conversion &c, Reg target, Reg low, Reg high) {
  if (!c.from.isFloat() && !c.to.isFloat() && !c.saturates)
    return resizeInteger(target, low, c.from, c.to);
  if (c.mode != 'n' || c.toInteger || c.flushes || c.saturates || c.rectifies ||
      c.staysFinite || target.wide || low.wide)
    return {};
  if (c.from == kS32 && c.to == kF32)
    return mapLanes<float, int32_t>(target, {low}, std::identity());
  if (c.from == kF16 || c.to == kF16)
    return convertHalves<Half>(target, low, high, c.from, c.to);
  if (c.from == kBF16 || c.to == kBF16)
    return convertHalves<BFloat>(target, low, high, c.from, c.to);
  return {};
}

Action convert(Decoder &d) {
  d.allowWiderRegisters();
  std::string_view rounding =
      d.choose({"rn", "rz", "rm", "rp", "rna", "rni", "rzi", "rmi", "rpi"});
  bool isTf32 = d.accept("tf32");
  Type result = isTf32 ? kF32 : d.type(), from = d.type();
  Type to = result.packed ? Type{result.kind, 16} : result;
  if (from.packed)
    d.unknown();
  Conversion conversion{.from = from,
                        .to = to,
                        .format = isTf32 ? FloatFormat{11, -125, 128}
                                         : FloatFormat::of(to),
                        .mode = rounding.empty()    ? 'n'
                                : rounding == "rna" ? 'a'
                                                    : rounding[1],
                        .toInteger = rounding.ends_with('i'),
                        .flushes = d.accept("ftz"),
                        .saturates = d.accept("sat"),
                        .rectifies = d.accept("relu"),
                        .staysFinite = d.accept("satfinite")};
  // A packed result takes its high half from the first source.
  Reg target = d.target(0, result), low = d.source(result.packed ? 2 : 1, from);
  Reg high = result.packed ? d.source(1, from) : d.constant(0);
  if (Action fast = findFastPath(conversion, target, low, high))
    return fast;
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t bits = conversion(warp.get(low, lane));
      if (result.packed)
        bits |= conversion(warp.get(high, lane)) << 16;
      warp.set(target, lane, bits);
    });
  };
}

} // namespace

void addConversionRules(Rules &rules) { rules.insert({"cvt", convert}); }

} // namespace meshattn::emulator
