// Loads, stores, atomics and asynchronous copies. Every access is checked.

#include "emulator/ptx/StateSpace.h"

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
std::byte *resolve(Warp &warp, unsigned lane, Location at, unsigned size,
                   bool isAtomic = false) {
  const Launch &launch = warp.block->launch;
  std::byte *bytes = nullptr;
  if (at.space == Space::Global) {
    bytes = launch.memory.resolve(at.address, size, launch.device);
    warp.block->stores.checkSettled(bytes, size, isAtomic);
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
  d.choose({"cta", "cluster", "gpu", "sys"});
  d.accept("nc");
  return count;
}

struct Transfer {
  Space space;
  Type type;
  unsigned count, size;

  explicit Transfer(Decoder &d)
      : space(decodeSpace(d)), type(d.type()), count(d.accept("v8")   ? 8
                                                     : d.accept("v4") ? 4
                                                     : d.accept("v2") ? 2
                                                                      : 1),
        size(count * type.bytes()) {
    if (size == 0 || size > kMaxAccessBytes)
      d.unknown();
    takeHints(d);
    if (d.name() != "atom" && d.name() != "red")
      d.allowWiderRegisters();
  }

  using Bytes = std::array<std::byte, kMaxAccessBytes>;
  Bytes gather(Warp &warp, unsigned lane, std::span<const Reg> sources) const {
    Bytes bytes;
    for (size_t i = 0; i < count; ++i) {
      uint64_t value = warp.get(sources[i], lane);
      copyElement(&bytes[i * type.bytes()], &value, type.bytes());
    }
    return bytes;
  }
  void scatter(Warp &warp, unsigned lane, const std::byte *bytes,
               std::span<const Reg> targets) const {
    for (Reg target : targets) {
      warp.set(target, lane, loadElement(bytes, type));
      bytes += type.bytes();
    }
  }
};

Action load(Decoder &d) {
  Transfer t(d);
  return [t, targets = d.targets(0, t.type, t.count),
          address = d.address(1)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      t.scatter(warp, lane,
                read(warp, lane, {t.space, address.at(warp, lane)}, t.size),
                targets);
    });
  };
}

Action store(Decoder &d) {
  Transfer t(d);
  return [t, address = d.address(0),
          sources = d.sources(1, t.type, t.count)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      Transfer::Bytes bytes = t.gather(warp, lane, sources);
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

Action atomic(Decoder &d) {
  d.accept("noftz");
  Transfer t(d);
  if (t.count > 1) {
    d.requireTarget(90);
    if (!t.type.isFloat() || t.type == kF64 || t.space == Space::Shared)
      d.unknown();
  }
  bool swaps = !t.type.isFloat() && d.accept("cas");
  Combine combine = swaps ? nullptr : decodeCombine(d, t.type);
  size_t first = d.name() == "atom";
  return [=,
          results = first ? d.targets(0, t.type, t.count) : std::vector<Reg>(),
          address = d.address(first),
          operands = d.sources(first + 1, t.type, t.count),
          replacements = d.sources(first + 1 + swaps, t.type, t.count)](
             Warp &warp, LaneMask lanes) {
    std::scoped_lock lock(atomicsMutex());
    forEachLane(lanes, [&](unsigned lane) {
      Location at(t.space, address.at(warp, lane));
      bool isShared = at.space == Space::Shared;
      std::byte *bytes =
          isShared ? warp.block->shared.updateAtomically(
                         warp.accessor(1U << lane), at.address, t.size)
                   : resolve(warp, lane, at, t.size, /*isAtomic=*/true);
      Transfer::Bytes old, values = t.gather(warp, lane, operands);
      copyElement(old.data(), bytes, t.size);
      if (!swaps)
        (isShared ? combineInto : combineIntoGlobal)(bytes, values.data(),
                                                     t.size, combine, t.type);
      else if (std::memcmp(bytes, values.data(), t.size) == 0)
        copyElement(bytes, t.gather(warp, lane, replacements).data(), t.size);
      t.scatter(warp, lane, old.data(), results);
    });
  };
}

void commitCopies(Warp &warp, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { ++warp.committedGroups[lane]; });
}

/// Lands all but the `pending` newest groups.
void waitForCopies(Warp &warp, LaneMask lanes, uint64_t pending) {
  warp.landCopies(warp.clock, [&](const Warp::Copy &copy) {
    return (lanes >> copy.lane & 1) &&
           copy.group + pending < warp.committedGroups[copy.lane];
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
        warp.block->stores.checkSettled(bytes, sourceSize, /*isAtomic=*/false);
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
  if (d.accept("bulk"))
    return copyBulk(d);
  if (d.accept("mbarrier"))
    return arriveAfterCopies(d);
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

/// Shows the async proxy every write to shared memory that the warp knows of.
Action fenceProxy(Decoder &d) {
  d.requireTarget(90);
  d.require("async");
  if (decodeSpace(d) == Space::Global)
    return [](Warp &, LaneMask) {};
  return [](Warp &warp, LaneMask) {
    warp.clock.fenced = warp.clock.times;
    warp.tick();
  };
}

/// Other fences and prefetches change nothing: every access is seen at once.
Action hint(Decoder &d) {
  if (d.accept("proxy"))
    return fenceProxy(d);
  d.choose({"sc", "gl", "L1", "L2", "mbarrier_init", "tensormap"});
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
