#include "Target/Ampere/KeyRing.h"

#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

constexpr int64_t kScaleFields = 2;

/// Rows of 32 or 64 bytes share lines, so that no copy moves only zeros.
tile::Form formOf(Type element, int64_t width) {
  int64_t bytes = width * bytesOf(element);
  return bytes == 32 || bytes == 64 ? tile::Form::Narrow : tile::Form::Rows;
}

SharedTile tileAt(Pointer start, Type element, int64_t width) {
  return {start, element, kStep, width, formOf(element, width)};
}

int64_t pitchOf(Type element, int64_t width) {
  return SharedTile::pitchOf(element, width, formOf(element, width));
}

/// Offsets in a slice. K is at 0.
struct SlicePlan {
  explicit SlicePlan(const AttentionWork &config)
      : v(kStep * pitchOf(config.stored, config.headSize)),
        scales(v + kStep * pitchOf(config.stored, config.valueSize)),
        bytes(scales + (config.quantized
                            ? TokenTable::bytesOf(kStep, kScaleFields)
                            : 0)) {}

  int64_t v, scales, bytes;
};

} // namespace

KeyRing::KeyRing(const AttentionWork &config, Pointer start, Team team,
                 int64_t stages)
    : config(config), start(start), team(team),
      warpTeam{team.thread % kWarpSize, kWarpSize}, stages(stages),
      warps(team.size / kWarpSize) {}

int64_t KeyRing::stageBytes(const AttentionWork &config, int64_t warps) {
  int64_t tags = TagTable::bytesOf(warps * kStep, config.needsKeyIndices());
  return warps * SlicePlan(config).bytes +
         llvm::divideCeilSigned(tags, kLineBytes) * kLineBytes;
}

Pointer KeyRing::sliceStart(Expr turn, Expr index) const {
  return start + (turn % stages * stageBytes(config, warps) +
                  index * SlicePlan(config).bytes);
}

KeyRing::Slice KeyRing::slice(Expr turn, Expr index) const {
  SlicePlan plan(config);
  Pointer first = sliceStart(turn, index);
  return {tileAt(first, config.stored, config.headSize),
          tileAt(first + plan.v, config.stored, config.valueSize),
          {first + plan.scales, warpTeam, kStep, kScaleFields}};
}

TagTable KeyRing::tags(Expr turn) const {
  return {sliceStart(turn, turn.emitter().i32(warps)), team, warps * kStep,
          config.needsKeyIndices()};
}

KeyRing::Located KeyRing::locate(const ForwardSteps &head, Visit visit) const {
  Emitter &emit = team.thread.emitter();
  Expr key =
      visit.first() + team.thread / kWarpSize * kStep + team.thread % kStep;
  ForwardSteps own = head.atKeys({Fragment::of(key)});
  for (Value index : Terms(head.program.k).indices)
    own.coordinates(index);
  return {own,
          emit.choose(
              visit.isPadded(), [&] { return Exprs{head.keys.isReal(key)}; },
              [&] { return Exprs{emit.boolean(true)}; })[0]};
}

void KeyRing::fetch(Expr turn, Located own) const {
  ForwardSteps &steps = own.steps;
  const ForwardProgram &program = steps.program;
  Expr warp = team.thread / kWarpSize, lane = warpTeam.thread;
  Expr areReal = ballot(own.isReal);
  auto copy = [&](const SharedTile &tile, tile::LoadOp load) {
    Expr offset = steps.offsets(load).at(0);
    Pointer head = steps.start(load, config.stored);
    auto source = [&](Expr row) -> SharedTile::Source {
      return {head + valueOfLane(offset, row), (areReal >> row & 1) != 0};
    };
    tile.gather(tile.chunksOf(warpTeam), source,
                config.strided ? steps.scalar(load.getStep()) : Expr());
  };
  Slice target = slice(turn, warp);
  copy(target.k, program.k);
  copy(target.v, program.v);
  if (!config.quantized)
    return;
  // Half of the lanes bring K's scales, and half V's.
  Type f32 = lane.emitter().getF32Type();
  Pointer scales = steps.start(program.scales[0], f32);
  scales.address = select(lane < kStep, scales.address,
                          steps.start(program.scales[1], f32).address);
  Pointer table = sliceStart(turn, warp) + SlicePlan(config).scales;
  startWordCopy(table.as(f32) + lane,
                scales + steps.offsets(program.scales[0]).at(0), own.isReal);
}

} // namespace meshattn::kernels::gpu
