// Loads, stores, atomics and asynchronous copies. Every access is checked.

#include "emulator/ptx/StateSpace.h"

#include <mutex>

namespace meshattn::emulator {
namespace {

constexpr unsigned kMaxAccessBytes = 16;

void checkBounds(const char *space, uint64_t address, unsigned size,
                 size_t limit) {
  if (address > limit || size > limit - address)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds access: ", size,
         " bytes at offset ", address, " of ", limit, " bytes of ", space);
}

/// The bytes of a global or local location.
std::byte *resolve(Warp &warp, unsigned lane, Location at, unsigned size) {
  const Launch &launch = warp.block->launch;
  std::byte *bytes = nullptr;
  if (at.space == Space::Global) {
    bytes = launch.memory.resolve(at.address, size, launch.device);
  } else if (at.space == Space::Local) {
    size_t frame = launch.kernel.localBytes;
    checkBounds("local memory", at.address, size, frame);
    bytes = &warp.local[lane * frame + at.address];
  } else {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "kernel parameters are read-only");
  }
  checkAlignment(at.address, size);
  return bytes;
}

const std::byte *read(Warp &warp, unsigned lane, Location at, unsigned size) {
  if (at.space == Space::Shared)
    return warp.block->shared.read(warp.accessor(1U << lane), at.address, size);
  if (at.space != Space::Parameter)
    return resolve(warp, lane, at, size);
  const std::vector<std::byte> &parameters = warp.block->launch.parameters;
  checkBounds("parameters", at.address, size, parameters.size());
  checkAlignment(at.address, size);
  return &parameters[at.address];
}

/// `memcpy` of a power of two, without the call.
void copyElement(void *target, const void *source, unsigned size) {
  if (size == 4)
    std::memcpy(target, source, 4);
  else if (size == 8)
    std::memcpy(target, source, 8);
  else if (size == 2)
    std::memcpy(target, source, 2);
  else
    std::memcpy(target, source, size);
}

uint64_t loadElement(const std::byte *bytes, Type type) {
  uint64_t value = 0;
  copyElement(&value, bytes, type.bytes());
  return extend(value, type);
}

/// Takes the modifiers that steer caches or order memory, neither of which is
/// modelled, and a cache-policy operand, which comes last. Returns the number
/// of other operands.
size_t takeHints(Decoder &d) {
  size_t count = d.operandCount();
  if (d.accept("L2::cache_hint"))
    d.source(--count, kB64);
  d.ignore({"L1::", "L2::"});
  d.choose({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.choose({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  d.choose({"cta", "gpu", "sys"});
  d.accept("nc");
  return count;
}

struct Transfer {
  Space space;
  Type type;
  unsigned count, size;

  explicit Transfer(Decoder &d)
      : space(decodeSpace(d)), type(d.type()), count(d.accept("v4")   ? 4
                                                     : d.accept("v2") ? 2
                                                                      : 1),
        size(count * type.bytes()) {
    if (size == 0 || size > kMaxAccessBytes)
      d.unknown();
    takeHints(d);
    d.allowWiderRegisters();
  }
};

Action load(Decoder &d) {
  Transfer t(d);
  return [t, targets = d.targets(0, t.type, t.count),
          address = d.address(1)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      const std::byte *bytes =
          read(warp, lane, {t.space, address.at(warp, lane)}, t.size);
      for (Reg target : targets) {
        warp.set(target, lane, loadElement(bytes, t.type));
        bytes += t.type.bytes();
      }
    });
  };
}

Action store(Decoder &d) {
  Transfer t(d);
  return [t, address = d.address(0),
          sources = d.sources(1, t.type, t.count)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      std::array<std::byte, kMaxAccessBytes> bytes;
      for (size_t i = 0; i < t.count; ++i) {
        uint64_t value = warp.get(sources[i], lane);
        copyElement(&bytes[i * t.type.bytes()], &value, t.type.bytes());
      }
      Location at(t.space, address.at(warp, lane));
      if (at.space == Space::Shared)
        warp.block->shared.write(warp.accessor(1U << lane), at.address,
                                 bytes.data(), t.size);
      else
        copyElement(resolve(warp, lane, at, t.size), bytes.data(), t.size);
    });
  };
}

Action convertAddress(Decoder &d) {
  bool toSpace = d.accept("to");
  uint64_t window = windowOf(decodeSpace(d));
  d.require("u64");
  return lanewise<uint64_t, uint64_t>(d, [=](uint64_t address) {
    return toSpace ? address - window : address + window;
  });
}

Action isInSpace(Decoder &d) {
  return lanewise<bool, uint64_t>(d,
                                  [space = decodeSpace(d)](uint64_t address) {
                                    return spaceOf(address) == space;
                                  });
}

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

uint64_t flushSubnormal(uint64_t word) {
  return toWord(
      flushBelow(fromWord<float>(word), std::numeric_limits<float>::min()));
}

Action atomic(Decoder &d) {
  takeHints(d);
  d.accept("noftz");
  Space space = decodeSpace(d);
  Type type = d.type();
  bool swaps = !type.isFloat() && d.accept("cas");
  Combine combine = swaps ? nullptr : decodeCombine(d, type);
  size_t first = d.name() == "atom";
  Reg result = first ? d.target(0, type) : d.scratch();
  Address address = d.address(first);
  Reg operand = d.source(first + 1, type),
      replacement = d.source(first + 1 + swaps, type);
  return [=](Warp &warp, LaneMask lanes) {
    // Blocks run on several host threads.
    static std::mutex mutex;
    std::scoped_lock lock(mutex);
    forEachLane(lanes, [&](unsigned lane) {
      Location at(space, address.at(warp, lane));
      std::byte *bytes =
          at.space == Space::Shared
              ? warp.block->shared.updateAtomically(warp.accessor(1U << lane),
                                                    at.address, type.bytes())
              : resolve(warp, lane, at, type.bytes());
      uint64_t old = loadElement(bytes, type),
               value = extend(warp.get(operand, lane), type);
      uint64_t updated = old;
      // The adder in the L2 cache has no subnormal numbers.
      if (type == kF32 && at.space == Space::Global)
        updated = flushSubnormal(
            add(flushSubnormal(old), flushSubnormal(value), type));
      else if (!swaps)
        updated = combine(old, value, type);
      else if (old == value)
        updated = warp.get(replacement, lane);
      copyElement(bytes, &updated, type.bytes());
      warp.set(result, lane, old);
    });
  };
}

void commitCopies(Warp &warp, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { ++warp.committedGroups[lane]; });
}

/// Lands all but the `pending` newest groups. Only now is the source read.
void waitForCopies(Warp &warp, LaneMask lanes, uint64_t pending) {
  std::erase_if(warp.copies, [&](const Warp::Copy &copy) {
    if (!(lanes >> copy.lane & 1) ||
        copy.group + pending >= warp.committedGroups[copy.lane])
      return false;
    std::byte *target = warp.block->shared.landCopy(
        {warp.clock, warp.index, 1U << copy.lane, copy.line}, copy.target,
        copy.size);
    std::fill(std::copy_n(copy.source, copy.sourceSize, target),
              target + copy.size, std::byte{});
    return true;
  });
}

Action issueCopy(Decoder &d) {
  bool bypassesL1 = d.accept("cg");
  if (d.choose({"shared", "shared::cta"}).empty())
    d.unknown();
  d.require("global");
  bool hasFourth = takeHints(d) > 3;
  Address target = d.address(0), source = d.address(1);
  uint64_t size = d.immediate(2);
  if (size != 16 && (bypassesL1 || (size != 4 && size != 8)))
    d.error(concat("cannot copy ", size, " bytes"));
  // The fourth operand is a size, or a predicate that says to read nothing.
  bool isFlag = hasFourth && d.isPredicate(3);
  Reg extent =
      hasFourth ? d.source(3, isFlag ? kPred : kB32) : d.constant(size);
  return [=](Warp &warp, LaneMask lanes) {
    const Launch &launch = warp.block->launch;
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t sourceSize = warp.row(extent)[lane];
      if (isFlag)
        sourceSize = sourceSize & 1 ? 0 : size;
      if (sourceSize > size)
        fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the source size ", sourceSize,
             " exceeds the copy size ", size);
      uint64_t from = source.at(warp, lane), to = target.at(warp, lane);
      const std::byte *bytes = nullptr;
      if (sourceSize) {
        bytes = launch.memory.resolve(from, sourceSize, launch.device);
        checkAlignment(from, size);
      }
      Accessor by = warp.accessor(1U << lane);
      warp.block->shared.beginCopy(by, to, size);
      warp.copies.push_back(
          {bytes, static_cast<uint32_t>(to), warp.committedGroups[lane],
           by.line, static_cast<uint8_t>(size),
           static_cast<uint8_t>(sourceSize), static_cast<uint8_t>(lane)});
    });
  };
}

Action copyAsync(Decoder &d) {
  d.require("async");
  if (d.accept("commit_group"))
    return commitCopies;
  if (d.accept("wait_group"))
    return [pending = d.immediate(0)](Warp &warp, LaneMask lanes) {
      waitForCopies(warp, lanes, pending);
    };
  if (d.accept("wait_all"))
    return [](Warp &warp, LaneMask lanes) {
      commitCopies(warp, lanes);
      waitForCopies(warp, lanes, 0);
    };
  return issueCopy(d);
}

/// Fences and prefetches change nothing where every access is seen at once.
Action hint(Decoder &d) {
  d.choose({"sc", "gl", "L1", "L2"});
  takeHints(d);
  if (d.name() == "prefetch") {
    decodeSpace(d);
    d.address(0);
  }
  return [](Warp &, LaneMask) {};
}

Action createPolicy(Decoder &d) {
  d.require("fractional");
  d.ignore({"L2::"});
  d.require("b64");
  if (d.operandCount() > 1)
    d.source(1, kF32);
  return mapLanes<uint64_t, uint64_t>(d.target(0, kB64), {d.constant(0, true)},
                                      std::identity());
}

} // namespace

Combine decodeCombine(Decoder &d, Type type) {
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
  for (auto [name, combine] : kOperations)
    if ((!type.isFloat() || name == "add") && d.accept(name))
      return combine;
  d.unknown();
}

void addMemoryRules(Rules &rules) {
  rules.insert({{"ld", load},
                {"ldu", load},
                {"st", store},
                {"cvta", convertAddress},
                {"isspacep", isInSpace},
                {"atom", atomic},
                {"red", atomic},
                {"cp", copyAsync},
                {"fence", hint},
                {"membar", hint},
                {"prefetch", hint},
                {"createpolicy", createPolicy}});
}

} // namespace meshattn::emulator
