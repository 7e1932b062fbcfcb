// Integer, bit and predicate instructions, and those that only move bits.
// Whatever can overflow is computed unsigned, where C++ wraps as PTX does.

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {
namespace {

/// Calls `build` with a value of the unsigned type as wide as `type`.
template <typename Build>
Action withWidth(Decoder &d, Type type, Build build) {
  if (type.bits == 16)
    return build(uint16_t{});
  if (type.bits == 32)
    return build(uint32_t{});
  if (type.bits == 64)
    return build(uint64_t{});
  d.unknown();
}

/// Calls `build` with a value of the integer type that `type` names.
template <typename Build>
Action withInteger(Decoder &d, Type type, Build build) {
  return withWidth(d, type, [&]<typename U>(U) {
    return type.kind == Type::Signed ? build(std::make_signed_t<U>{})
                                     : build(U{});
  });
}

template <typename T>
constexpr unsigned kBits = 8 * sizeof(T);

/// An operation that is the same for signed and unsigned, on predicates too.
template <typename Operation, typename... Arity>
Action wrapping(Decoder &d) {
  Type type = d.type();
  auto build = [&]<typename T>(T) {
    return lanewise<T, std::conditional_t<true, T, Arity>...>(
        d, [](auto... values) {
          WordOf<T> result = Operation()(static_cast<WordOf<T>>(values)...);
          return fromWord<T>(result);
        });
  };
  return type == kPred ? build(bool{}) : withWidth(d, type, build);
}

template <typename Operation>
constexpr Rule kUnary = wrapping<Operation, void>;
template <typename Operation>
constexpr Rule kBinary = wrapping<Operation, void, void>;

/// An operation on two values that depends on their sign.
template <auto Operation>
Action signAware(Decoder &d) {
  return withInteger(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T, T>(d, Operation);
  });
}

/// An operation on each half of a word, if the opcode has such a type.
template <typename Operation>
Action onHalves(Decoder &d, Operation operation) {
  std::string_view type = d.choose({"s16x2", "u16x2"});
  if (type.empty())
    return {};
  d.requireTarget(90);
  Type half{type == "s16x2" ? Type::Signed : Type::Unsigned, 16};
  return lanewise<uint32_t, uint32_t, uint32_t>(d, [=](uint32_t a, uint32_t b) {
    auto apply = [&](uint32_t x, uint32_t y) -> uint32_t {
      return 0xffff & operation(static_cast<int32_t>(extend(x, half)),
                                static_cast<int32_t>(extend(y, half)));
    };
    return apply(a >> 16, b >> 16) << 16 | apply(a, b);
  });
}

template <typename Operation>
Action addOrSubtract(Decoder &d) {
  if (Action halves = d.name() == "add" ? onHalves(d, std::plus()) : Action())
    return halves;
  if (!d.accept("sat"))
    return kBinary<Operation>(d);
  d.require("s32");
  return lanewise<int32_t, int32_t, int32_t>(d, [](int64_t a, int64_t b) {
    return std::clamp<int64_t>(Operation()(a, b), INT32_MIN, INT32_MAX);
  });
}

/// The whole product, in a type that holds it.
template <typename T>
auto fullProduct(T a, T b) {
  if constexpr (sizeof(T) == 8)
    return static_cast<__uint128_t>(a) * static_cast<__uint128_t>(b);
  else
    return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
}

/// `mul` is `mad` with an addend of zero.
Action multiply(Decoder &d) {
  std::string_view part = d.choose({"lo", "hi", "wide"});
  Type type = d.type();
  auto build = [&]<typename R, typename T>(R, T, auto product) {
    Reg addend = d.name() == "mad" ? d.source(3, typeOf<R>())
                                   : d.constant(0, sizeof(R) == 8);
    return mapLanes<R, T, T, R>(
        d.target(0, typeOf<R>()),
        {d.source(1, type), d.source(2, type), addend}, [=](T a, T b, R c) {
          return product(a, b) + static_cast<WordOf<R>>(c);
        });
  };
  if (part == "lo")
    return withWidth(d, type, [&]<typename T>(T value) {
      return build(value, value, std::multiplies<WordOf<T>>());
    });
  return withInteger(d, type, [&]<typename T>(T value) -> Action {
    if (part == "hi")
      return build(value, value,
                   [](T a, T b) { return fullProduct(a, b) >> kBits<T>; });
    if constexpr (sizeof(T) < 8)
      if (part == "wide")
        return build(std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>{},
                     value, [](T a, T b) { return fullProduct(a, b); });
    d.unknown();
  });
}

// PTX leaves division by zero unspecified; the host must not trap on it.
constexpr auto kDivide = []<typename T>(T a, T b) -> T {
  if (b == 0)
    return static_cast<T>(-1);
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? -toWord(a) : a / b;
};
constexpr auto kRemainder = []<typename T>(T a, T b) -> T {
  return toWord(a) - toWord(kDivide(a, b)) * toWord(b);
};
constexpr auto kMinimum = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto kMaximum = [](auto a, auto b) { return a < b ? b : a; };

template <auto Operation>
Action extremum(Decoder &d) {
  bool rectifies = d.accept("relu");
  auto operation = [=](int32_t a, int32_t b) {
    return std::max(Operation(a, b), rectifies ? 0 : INT32_MIN);
  };
  if (Action halves = onHalves(d, operation))
    return halves;
  if (!rectifies)
    return signAware<Operation>(d);
  d.requireTarget(90);
  d.require("s32");
  return lanewise<int32_t, int32_t, int32_t>(d, operation);
}

Action absolute(Decoder &d) {
  return withWidth(d, d.type(), [&]<typename U>(U) {
    return lanewise<U, U>(
        d, [](U a) -> U { return a >> (kBits<U> - 1) ? -a : a; });
  });
}

// Shifts clamp their amount to the width.
template <typename T>
T shiftLeft(T value, uint32_t amount) {
  return amount < kBits<T> ? toWord(value) << amount : 0;
}
template <typename T>
T shiftRight(T value, uint32_t amount) {
  if (std::is_signed_v<T> || amount < kBits<T>)
    return value >> std::min(amount, kBits<T> - 1);
  return 0;
}

Action shift(Decoder &d) {
  if (d.name() == "shl")
    return withWidth(d, d.type(), [&]<typename T>(T) {
      return lanewise<T, T, uint32_t>(
          d, [](T a, uint32_t n) { return shiftLeft(a, n); });
    });
  return withInteger(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T, uint32_t>(
        d, [](T a, uint32_t n) { return shiftRight(a, n); });
  });
}

Action funnelShift(Decoder &d) {
  bool left = d.choose({"l", "r"}) == "l",
       clamps = d.choose({"clamp", "wrap"}) == "clamp";
  d.require("b32");
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [=](uint64_t low, uint64_t high, uint32_t amount) {
        amount = clamps ? std::min(amount, 32U) : amount & 31;
        uint64_t both = high << 32 | low;
        return left ? both << amount >> 32 : both >> amount;
      });
}

Action extractField(Decoder &d) {
  return withInteger(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T, uint32_t, uint32_t>(
        d, [](T a, uint8_t start, uint8_t length) {
          uint32_t spare = kBits<T> - std::min<uint32_t>(length, kBits<T>);
          return shiftRight(shiftLeft(shiftRight(a, start), spare), spare);
        });
  });
}

Action insertField(Decoder &d) {
  return withWidth(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T, T, uint32_t, uint32_t>(
        d, [](T field, T base, uint8_t start, uint8_t length) {
          T mask = shiftLeft<T>(shiftLeft<T>(1, length) - 1, start);
          return (base & ~mask) | (shiftLeft(field, start) & mask);
        });
  });
}

Action permuteBytes(Decoder &d) {
  d.require("b32");
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [](uint32_t low, uint32_t high, uint32_t selectors) {
        uint32_t result = 0;
        for (unsigned at = 0; at < 32; at += 8, selectors >>= 4) {
          uint32_t byte =
              (selectors & 4 ? high : low) >> 8 * (selectors & 3) & 0xff;
          result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << at;
        }
        return result;
      });
}

/// `dp4a` multiplies bytes by bytes, and `dp2a` halves by two of the bytes.
Action dotProduct(Decoder &d) {
  unsigned terms = d.name() == "dp4a" ? 4 : 2;
  std::string_view half = terms == 2 ? d.choose({"lo", "hi"}) : "lo";
  Type left = d.type(), right = d.type();
  for (Type type : {left, right})
    if (half.empty() || type.bits != 32 || type.isFloat())
      d.unknown();
  left.bits = 32 / terms;
  right.bits = 8;
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [=, skipped = half == "hi" ? 16 : 0](uint32_t a, uint32_t b,
                                              uint32_t sum) {
        for (unsigned i = 0; i < terms; ++i)
          sum += extend(a >> i * left.bits, left) *
                 extend(b >> (skipped + 8 * i), right);
        return sum;
      });
}

Action truthTable(Decoder &d) {
  d.require("b32");
  uint64_t table = d.immediate(4);
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [=](uint32_t a, uint32_t b, uint32_t c) {
        uint32_t result = 0;
        for (unsigned row = 0; row < 8; ++row)
          if (table >> row & 1)
            result |=
                (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        return result;
      });
}

template <auto Count>
Action countBits(Decoder &d) {
  return withWidth(d, d.type(), [&]<typename T>(T) {
    return lanewise<uint32_t, T>(d, Count);
  });
}
constexpr auto kLeadingZeros = [](auto a) { return std::countl_zero(a); };
constexpr auto kPopulation = [](auto a) { return std::popcount(a); };

Action reverseBits(Decoder &d) {
  return withWidth(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T>(d, [](T a) {
      T result = 0;
      for (unsigned bit = 0; bit < kBits<T>; ++bit, a >>= 1)
        result = result << 1 | (a & 1);
      return result;
    });
  });
}

Action findLeadingBit(Decoder &d) {
  bool asShift = d.accept("shiftamt");
  Type type = d.type();
  return withWidth(d, type, [&]<typename T>(T) {
    return lanewise<uint32_t, T>(d, [=](T a) -> uint32_t {
      if (type.kind == Type::Signed && a >> (kBits<T> - 1))
        a = ~a;
      return asShift && a ? std::countl_zero(a) : std::bit_width(a) - 1;
    });
  });
}

Action select(Decoder &d) {
  return withWidth(d, d.type(), [&]<typename T>(T) {
    return lanewise<T, T, T, bool>(
        d, [](T a, T b, bool first) { return first ? a : b; });
  });
}

Action compare(Decoder &d) {
  uint32_t orders = decodeComparison(d);
  auto resultType = d.name() == "set" ? std::optional(d.type()) : std::nullopt;
  Type type = d.type();
  return finishComparison(d, resultType, [&](Reg result) {
    return withInteger(d, type, [&]<typename T>(T) {
      return mapLanes<bool, T, T>(
          result, {d.source(1, type), d.source(2, type)},
          [=](T a, T b) { return orderOf(a, b) & orders; });
    });
  });
}

/// `mov` between one register and a list of its parts, least significant first.
Action moveParts(Decoder &d, Type type) {
  bool packs = d.termCount(1) > 1;
  size_t count = d.termCount(packs);
  Type part{Type::Bits, static_cast<uint8_t>(type.bits / count)};
  if ((count != 2 && count != 4) || part.bits < 8)
    d.unknown();
  if (packs && count == 2 && type.bits == 32) {
    std::vector<Reg> halves = d.sources(1, part, 2);
    return mapLanes<uint32_t, uint16_t, uint16_t>(
        d.target(0, type), {halves[0], halves[1]},
        [](uint32_t low, uint32_t high) { return high << 16 | low; });
  }
  if (packs)
    return [part, whole = d.target(0, type),
            parts = d.sources(1, part, count)](Warp &warp, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) {
        uint64_t value = 0;
        for (size_t i = 0; i < parts.size(); ++i)
          value |= extend(warp.get(parts[i], lane), part) << i * part.bits;
        warp.set(whole, lane, value);
      });
    };
  return [part, parts = d.targets(0, part, count),
          whole = d.source(1, type)](Warp &warp, LaneMask lanes) {
    for (size_t i = 0; i < parts.size(); ++i) {
      Lanes<uint32_t> values;
      for (unsigned lane = 0; lane < kLanes; ++lane)
        values[lane] = warp.get(whole, lane) >> i * part.bits;
      warp.setRow(parts[i], values, lanes);
    }
  };
}

Action move(Decoder &d) {
  if (d.termCount(0) > 1 || d.termCount(1) > 1)
    return moveParts(d, d.type());
  return kUnary<std::identity>(d);
}

} // namespace

uint32_t decodeComparison(Decoder &d) {
  static constexpr std::pair<std::string_view, uint32_t> kOperators[] = {
      {"eq", Equal},
      {"ne", Less | Greater},
      {"lt", Less},
      {"le", Less | Equal},
      {"gt", Greater},
      {"ge", Greater | Equal},
      {"lo", Less},
      {"ls", Less | Equal},
      {"hi", Greater},
      {"hs", Greater | Equal},
      {"num", Less | Equal | Greater},
      {"nan", Unordered}};
  for (auto [name, orders] : kOperators) {
    if (d.accept(name))
      return orders;
    if (d.accept(std::string(name) + "u"))
      return orders | Unordered;
  }
  d.unknown();
}

Action finishComparison(Decoder &d, std::optional<Type> resultType,
                        const std::function<Action(Reg)> &compare) {
  std::string_view logic = d.choose({"and", "or", "xor"});
  if (!resultType && logic.empty() && d.termCount(0) == 1)
    return compare(d.target(0, kPred));

  Condition other =
      logic.empty() ? Condition{d.constant(1), false} : d.condition(3);
  uint32_t truth = !resultType            ? 1
                   : *resultType == kF32  ? toWord(1.0F)
                   : *resultType == kF16  ? Half::from(1).bits
                   : *resultType == kBF16 ? BFloat::from(1).bits
                                          : ~0U;
  Reg plain = d.scratch();
  return
      [=, first = compare(plain), isOr = logic == "or", isXor = logic == "xor",
       results = d.targetAndPredicate(0, resultType.value_or(kPred))](
          Warp &warp, LaneMask lanes) {
        first(warp, lanes);
        LaneMask holds = warp.ballot(plain), with = other.ballot(warp);
        auto combine = [&](LaneMask a) {
          return isOr ? a | with : isXor ? a ^ with : a & with;
        };
        forEachLane(lanes, [&](unsigned lane) {
          warp.set(results.first, lane, combine(holds) >> lane & 1 ? truth : 0);
          warp.set(results.second, lane, combine(~holds) >> lane & 1);
        });
      };
}

void addIntegerRules(Rules &rules) {
  rules.insert({{"add", addOrSubtract<std::plus<>>},
                {"sub", addOrSubtract<std::minus<>>},
                {"mul", multiply},
                {"mad", multiply},
                {"dp2a", dotProduct},
                {"dp4a", dotProduct},
                {"div", signAware<kDivide>},
                {"rem", signAware<kRemainder>},
                {"min", extremum<kMinimum>},
                {"max", extremum<kMaximum>},
                {"abs", absolute},
                {"neg", kUnary<std::negate<>>},
                {"and", kBinary<std::bit_and<>>},
                {"or", kBinary<std::bit_or<>>},
                {"xor", kBinary<std::bit_xor<>>},
                {"not", kUnary<std::bit_not<>>},
                {"cnot", kUnary<std::logical_not<>>},
                {"shl", shift},
                {"shr", shift},
                {"shf", funnelShift},
                {"bfe", extractField},
                {"bfi", insertField},
                {"prmt", permuteBytes},
                {"lop3", truthTable},
                {"clz", countBits<kLeadingZeros>},
                {"popc", countBits<kPopulation>},
                {"brev", reverseBits},
                {"bfind", findLeadingBit},
                {"selp", select},
                {"setp", compare},
                {"set", compare},
                {"mov", move}});
}

} // namespace meshattn::emulator
