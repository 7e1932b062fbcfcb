#include "emulator/ptx/Combine.h"

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {
namespace {

template <typename Format>
uint64_t addHalves(uint64_t a, uint64_t b, Type type) {
  uint64_t sum = 0;
  for (unsigned at = 0; at < type.bits; at += 16) {
    auto value = [&](uint64_t word) {
      return Format{static_cast<uint16_t>(word >> at)}.value();
    };
    sum |= uint64_t{Format::from(value(a) + value(b)).bits} << at;
  }
  return sum;
}

uint64_t add(uint64_t a, uint64_t b, Type type) {
  if (type == kF64)
    return toWord(fromWord<double>(a) + fromWord<double>(b));
  if (type == kF32)
    return toWord(fromWord<float>(a) + fromWord<float>(b));
  if (type.isFloat())
    return type.kind == Type::BFloat ? addHalves<BFloat>(a, b, type)
                                     : addHalves<Half>(a, b, type);
  return a + b;
}

bool isLess(uint64_t a, uint64_t b, Type type) {
  return type.kind == Type::Signed
             ? static_cast<int64_t>(a) < static_cast<int64_t>(b)
             : a < b;
}

/// The adder in the L2 cache has no subnormal numbers.
void addFlushing(std::byte *target, const std::byte *values, size_t size) {
  auto flush = [](float value) {
    return flushBelow(value, std::numeric_limits<float>::min());
  };
  for (size_t at = 0; at < size; at += sizeof(float)) {
    float a = 0, b = 0;
    std::memcpy(&a, target + at, sizeof a);
    std::memcpy(&b, values + at, sizeof b);
    a = flush(flush(a) + flush(b));
    std::memcpy(target + at, &a, sizeof a);
  }
}

} // namespace

Combine findCombine(std::string_view name, Type type) {
  using Word = uint64_t;
  static constexpr std::pair<std::string_view, Combine> kOperations[] = {
      {"add", add},
      {"min", [](Word a, Word b, Type t) { return isLess(a, b, t) ? a : b; }},
      {"max", [](Word a, Word b, Type t) { return isLess(a, b, t) ? b : a; }},
      {"and", [](Word a, Word b, Type) { return a & b; }},
      {"or", [](Word a, Word b, Type) { return a | b; }},
      {"xor", [](Word a, Word b, Type) { return a ^ b; }},
      {"exch", [](Word, Word b, Type) { return b; }},
      {"inc", [](Word a, Word b, Type) { return a >= b ? 0 : a + 1; }},
      {"dec",
       [](Word a, Word b, Type) { return a == 0 || a > b ? b : a - 1; }}};
  for (auto [known, combine] : kOperations)
    if (known == name && (!type.isFloat() || name == "add"))
      return combine;
  return nullptr;
}

Combine decodeCombine(Decoder &d, Type type) {
  Combine combine = findCombine(
      d.choose({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec"}),
      type);
  if (!combine)
    d.unknown();
  return combine;
}

std::mutex &atomicsMutex() {
  static std::mutex mutex;
  return mutex;
}

void combineIntoGlobal(std::byte *target, const std::byte *values, size_t size,
                       Combine combine, Type type) {
  if (type == kF32)
    addFlushing(target, values, size);
  else
    combineInto(target, values, size, combine, type);
}

void combineInto(std::byte *target, const std::byte *values, size_t size,
                 Combine combine, Type type) {
  for (size_t at = 0; at < size; at += type.bytes()) {
    uint64_t a = 0, b = 0;
    std::memcpy(&a, target + at, type.bytes());
    std::memcpy(&b, values + at, type.bytes());
    a = combine(extend(a, type), extend(b, type), type);
    std::memcpy(target + at, &a, type.bytes());
  }
}

} // namespace meshattn::emulator
