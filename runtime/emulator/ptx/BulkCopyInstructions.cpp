// The tensor memory accelerator: `cp.async.bulk` and `cp.reduce.async.bulk`,
// with and without a tensor map.
//
// A load moves its bytes and tells its mbarrier at once. That it is
// asynchronous shows in the race detector, which lets no warp near the bytes
// until it has waited for the phase that they counted towards.

#include "emulator/TensorMap.h"
#include "emulator/ptx/StateSpace.h"

namespace meshattn::emulator {
namespace {

/// The side of a copy that is in global memory.
struct Region {
  std::vector<Run> runs; // The parts that are in bounds.
  uint64_t size = 0;
  unsigned swizzleBytes = kGranule;
  Type element = kB32;
  bool fillsWithNaN = false;
};

TensorMap readTensorMap(Warp &warp, uint64_t address) {
  const Launch &launch = warp.block->launch;
  Location at(Space::Generic, address);
  const std::byte *bytes = nullptr;
  if (at.space == Space::Global)
    bytes = launch.memory.resolve(address, sizeof(cuda::CUtensorMap),
                                  launch.device);
  else if (at.space == Space::Parameter &&
           at.address + sizeof(cuda::CUtensorMap) <= launch.parameters.size())
    bytes = &launch.parameters[at.address];
  else
    fail(CUDA_ERROR_ILLEGAL_ADDRESS,
         "a tensor map must be a parameter or in global memory");
  checkAlignment(at.address, TensorMap::kAlignment);
  TensorMap map;
  std::memcpy(&map, bytes, sizeof map);
  if (map.signature != TensorMap::kSignature)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "cuTensorMapEncodeTiled did not write this tensor map");
  return map;
}

using Corner = std::array<int64_t, TensorMap::kMaxRank>;

Region boxAt(const Launch &launch, const TensorMap &map, const Corner &corner) {
  int64_t element = map.element.bytes(), rowBytes = map.box[0] * element;
  if (corner[0] * element % kGranule)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the innermost coordinate, ",
         corner[0], ", is not a multiple of 16 bytes");
  uint64_t rows = 1;
  for (unsigned axis = 1; axis < map.rank; ++axis)
    rows *= map.box[axis];
  Region region{
      {}, rows * rowBytes, map.swizzleBytes, map.element, map.fillsWithNaN};
  if (region.size > kMaxSharedBytes)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a box of ", region.size,
         " bytes does not fit in shared memory");

  int64_t first = std::max<int64_t>(corner[0], 0),
          end = std::min<int64_t>(corner[0] + map.box[0], map.sizes[0]);
  for (uint32_t row = 0; row < rows && first < end; ++row) {
    uint64_t address = map.address + first * element;
    bool isInside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; ++axis) {
      uint64_t index = corner[axis] + rest % map.box[axis];
      rest /= map.box[axis];
      isInside &= index < map.sizes[axis];
      address += index * map.strides[axis];
    }
    auto size = static_cast<uint32_t>((end - first) * element);
    if (isInside)
      region.runs.push_back(
          {launch.memory.resolve(address, size, launch.device),
           static_cast<uint32_t>(row * rowBytes +
                                 (first - corner[0]) * element),
           size});
  }
  return region;
}

/// The operands that name a region: `[map, {coordinates}]`, or an address and a
/// size.
class GlobalOperand {
public:
  GlobalOperand(Decoder &d, size_t index, size_t sizeIndex, bool isTarget)
      : isTarget(isTarget) {
    d.require("global");
    if (!d.accept("tensor")) {
      address = d.address(index);
      size = d.source(sizeIndex, kB32);
      return;
    }
    d.accept("tile");
    std::string_view rank = d.choose({"1d", "2d", "3d", "4d", "5d"});
    if (rank.empty())
      d.unknown();
    std::tie(address, coordinates) = d.indexedAddress(index, rank[0] - '0');
  }

  bool isTensor() const { return !size; }
  /// What the address in shared memory must be a multiple of.
  unsigned alignment() const { return isTensor() ? 128 : kGranule; }

  Region at(Warp &warp, unsigned lane) const {
    const Launch &launch = warp.block->launch;
    uint64_t start = address.at(warp, lane);
    if (size) {
      uint32_t bytes = warp.row(*size)[lane];
      if (bytes % kGranule)
        fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a bulk copy of ", bytes,
             " bytes, which is not a multiple of 16");
      checkAlignment(start, kGranule);
      if (!bytes)
        return {};
      return {{{launch.memory.resolve(start, bytes, launch.device), 0, bytes}},
              bytes};
    }
    TensorMap map = readTensorMap(warp, start);
    if (map.rank != coordinates.size())
      fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the tensor map has ", +map.rank,
           " dimensions, not ", coordinates.size());
    Corner corner{};
    for (unsigned axis = 0; axis < map.rank; ++axis) {
      corner[axis] = static_cast<int32_t>(warp.row(coordinates[axis])[lane]);
      if (isTarget && corner[axis] < 0)
        fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a store cannot start at ",
             corner[axis], " in dimension ", axis);
    }
    return boxAt(launch, map, corner);
  }

private:
  bool isTarget;
  Address address{};
  std::optional<Reg> size;
  std::vector<Reg> coordinates;
};

void takeCacheHint(Decoder &d) {
  if (d.accept("L2::cache_hint"))
    d.source(d.operandCount() - 1, kB64);
}

Action load(Decoder &d) {
  bool multicasts = d.accept("multicast::cluster");
  if (!d.accept("shared::cluster") && (multicasts || !d.accept("shared::cta")))
    d.unknown();
  takeCacheHint(d);
  GlobalOperand source(d, 1, 2, /*isTarget=*/false);
  size_t last = source.isTensor() ? 2 : 3;
  Reg ranks = multicasts ? d.source(last + 1, Type{Type::Bits, 16}) : Reg();
  return [=, target = d.address(0), signal = d.address(last)](Warp &warp,
                                                              LaneMask lanes) {
    Block &block = *warp.block;
    forEachLane(lanes, [&](unsigned lane) {
      Region region = source.at(warp, lane);
      std::vector<std::byte> tile(region.size);
      if (region.fillsWithNaN)
        poison(tile);
      for (const Run &run : region.runs) {
        block.stores.checkSettled(run.global, run.size, /*isAtomic=*/false);
        std::memcpy(&tile[run.offset], run.global, run.size);
      }

      uint64_t start = target.at(warp, lane);
      checkAlignment(start, source.alignment());
      Accessor by = warp.accessor(1U << lane);
      auto deliver = [&](Block &to, uint64_t mbarrier) {
        Mbarrier &barrier = warp.useMbarrier(mbarrier, lane);
        std::byte *shared = to.shared.accessAsync(
            by, AsyncKind::BulkLoad,
            Footprint::of(start, region.size, region.swizzleBytes),
            barrier.completion());
        for (uint32_t at = 0; at < region.size; at += kGranule)
          std::memcpy(shared + swizzle(start + at, region.swizzleBytes),
                      &tile[at], kGranule);
        barrier.trackCopy(by);
        if (&to != &block)
          barrier.publish(by);
        barrier.expectBytes(by, -static_cast<int64_t>(region.size));
      };
      uint64_t mbarrier = signal.at(warp, lane);
      if (mbarrier != Cluster::offsetOf(mbarrier))
        fail(CUDA_ERROR_ILLEGAL_ADDRESS,
             "this instruction cannot take an address from mapa");
      if (!multicasts)
        return deliver(block, mbarrier);
      // Each block has the bytes, and its own mbarrier, at the same offsets.
      forEachLane(warp.row(ranks)[lane] & 0xffff, [&](unsigned rank) {
        uint64_t remote = block.cluster.addressIn(rank, mbarrier);
        deliver(block.cluster.blocks[rank], remote);
      });
    });
    if (multicasts)
      warp.tick();
  };
}

Action store(Decoder &d, bool reduces) {
  d.require("shared::cta");
  takeCacheHint(d);
  GlobalOperand target(d, 0, 2, /*isTarget=*/true);
  std::string operation;
  std::optional<Type> element; // A tensor map has its own.
  if (reduces) {
    operation =
        d.choose({"add", "min", "max", "inc", "dec", "and", "or", "xor"});
    if (!target.isTensor()) {
      d.accept("noftz");
      element = d.type();
    }
    if (!findCombine(operation, element.value_or(kS32)))
      d.unknown();
  }
  return [=, source = d.address(1)](Warp &warp, LaneMask lanes) {
    Block &block = *warp.block;
    forEachLane(lanes, [&](unsigned lane) {
      Region region = target.at(warp, lane);
      Type type = element.value_or(region.element);
      Combine combine = findCombine(operation, type);
      if (reduces && (!combine || type.bits < (type.isFloat() ? 16 : 32)))
        fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the emulator cannot '", operation,
             "' this tensor's elements");

      uint64_t start = source.at(warp, lane);
      checkAlignment(start, target.alignment());
      Accessor by = warp.accessor(1U << lane);
      Completion completion = block.stores.join(
          warp.thread(lane), by.line, [&] { return block.newAgent(); });
      const std::byte *shared = block.shared.accessAsync(
          by, AsyncKind::BulkStore,
          Footprint::of(start, region.size, region.swizzleBytes), completion);
      std::vector<std::byte> tile(region.size);
      for (uint32_t at = 0; at < region.size; at += kGranule)
        std::memcpy(&tile[at],
                    shared + swizzle(start + at, region.swizzleBytes),
                    kGranule);
      block.stores.issue({std::move(region.runs), std::move(tile), combine,
                          type, completion, by.line});
    });
  };
}

Action prefetch(Decoder &d) {
  d.require("L2");
  takeCacheHint(d);
  return [source = GlobalOperand(d, 0, 1, /*isTarget=*/false)](Warp &warp,
                                                               LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) { source.at(warp, lane); });
  };
}

} // namespace

Action copyBulk(Decoder &d) {
  d.requireTarget(90);
  if (d.accept("commit_group"))
    return [](Warp &warp, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) {
        warp.block->stores.commit(warp.thread(lane));
      });
    };
  if (d.accept("wait_group"))
    return [onlyReads = d.accept("read"),
            pending = d.immediate(0)](Warp &warp, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) {
        warp.block->stores.wait(warp.thread(lane), pending, onlyReads,
                                warp.clock);
      });
    };
  if (d.accept("prefetch"))
    return prefetch(d);
  if (d.accept("mbarrier::complete_tx::bytes"))
    return load(d);
  d.require("bulk_group");
  return store(d, d.accept("reduce"));
}

} // namespace meshattn::emulator
