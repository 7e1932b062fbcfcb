#include "Target/Ampere/Decode.h"

#include "Target/Ampere/DecodeBlock.h"
#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/Warp.h"

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

/// Blocks that start together read neighbouring heads of the same keys.
void forEachTile(const DecodeConfig &config, const Entry &entry,
                 int64_t tileRows,
                 function_ref<void(const DecodeWork &)> body) {
  Emitter &emit = entry.block.emitter();
  Expr rest = entry.block;
  auto digit = [&](Expr count) {
    count = count.to(rest.type());
    return std::exchange(rest, rest / count) % count;
  };
  Expr tiles =
      ceilDiv(GroupRows::usualCount(entry.arguments).to(rest.type()), tileRows);
  Expr tile = digit(tiles);
  Expr kvHead = digit(entry.arguments["kv_heads"]);
  Expr split = digit(entry.arguments["splits"]);
  Arguments own =
      argumentsOfSplit(config, entry.arguments, split.to(emit.getI64Type()));
  GroupRows rows(own, kvHead);
  emit.loop(tile * tileRows, rows.count(), tiles * tileRows, [&](Expr first) {
    body({own, rest.to(emit.getI64Type()), kvHead, split, rows, first});
  });
}

/// For any head size. One warp takes one row, a key at a time, with the row's
/// elements across its lanes.
void attendByWarp(const Entry &entry, const DecodeConfig &config,
                  const DecodeWork &work) {
  Emitter &emit = entry.thread.emitter();
  Type f32 = emit.getF32Type();
  ThreadLayout layout;
  Expr lane = entry.thread, query = work.rows.query(work.firstRow);
  ForwardHead head = work.head(config, layout, work.rows.head(work.firstRow));
  Cache cache(config, work.arguments, work.batch);
  Coordinates row{Fragment::of(query)};
  auto columnOf = [&](unsigned index) { return lane + index * kWarpSize; };
  Running initial{
      Fragment::filled(1, llvm::divideCeilSigned(config.valueSize, kWarpSize),
                       emit.f32(0)),
      head.start(row)};

  auto attend = [&](Expr key, Running state) {
    kernels::Slot slot = cache.locate(key);
    auto element = [&](const CacheTensor &tensor, Expr column) {
      return tensor.at(slot, work.kvHead)
          .load(column.to(work.batch.type()) * tensor.dimStride)
          .to(f32);
    };
    auto scaled = [&](Expr value, const CacheTensor &scales) {
      return config.quantized ? value * scales.at(slot, work.kvHead).load()
                              : value;
    };
    Expr share =
        emit.loop(lane, config.headSize, kWarpSize, emit.f32(0),
                  [&](Expr column, const Exprs &sum) {
                    return Exprs{fma(head.q[query].load(column).to(f32),
                                     element(cache.k, column), sum[0])};
                  })[0];
    Expr product = reduceAcrossLanes(share, kWarpSize,
                                     [](Expr a, Expr b) { return a + b; });
    auto tags = [&] { return head.tags(row, {Fragment::of(key)}); };
    Fragment score = head.score(Fragment::of(scaled(product, cache.kScales)),
                                row, tags, emit.boolean(false));
    Softmax::Update update = head.softmax.update(state.softmax, score);
    Expr weight = scaled(head.drop(update.weights, tags).at(0), cache.vScales);
    Fragment terms(
        1, state.accumulator.columns(), [&](unsigned, unsigned index) {
          Expr value =
              element(cache.v, min(columnOf(index), config.valueSize - 1));
          return select(score.at(0) == kMinusInfinity, 0, value * weight);
        });
    state.accumulator = state.accumulator * update.correction + terms;
    return state.values();
  };
  Running total = initial.with(
      emit.loop(work.split, work.size("keys"), work.size("splits"),
                initial.values(), [&](Expr key, const Exprs &held) {
                  return emit.choose(
                      head.keys.isReal(key),
                      [&] { return attend(key, initial.with(held)); },
                      [&] { return held; });
                }));
  emit.when(lane == 0, [&] { head.finish(total.softmax, row); });
  Coordinates{
      Fragment(1, total.accumulator.columns(),
               [&](unsigned, unsigned index) { return columnOf(index); })}
      .store(head.acc[query], emit.i32(config.valueSize), total.accumulator);
}

int64_t rowsOfBlock(const DecodeConfig &config) {
  std::optional tiling = DecodeTiling::of(config);
  return tiling ? tiling->side() : 1;
}

} // namespace

Resources decodeResources(const DecodeConfig &config, const Target &) {
  std::optional tiling = DecodeTiling::of(config);
  if (!tiling)
    return {kWarpSize, 0};
  return {static_cast<unsigned>(tiling->threads()),
          static_cast<unsigned>(tiling->bytes)};
}

int64_t decodeBlockCount(const DecodeConfig &config, const Target &,
                         IntegerLookup integer) {
  return integer("batch") * integer("splits") * integer("kv_heads") *
         llvm::divideCeilSigned(GroupRows::usualCount(integer),
                                rowsOfBlock(config));
}

OwningOpRef<ModuleOp> generateDecode(MLIRContext *context, const Kernel &kernel,
                                     const DecodeConfig &config,
                                     const Target &target) {
  std::optional tiling = DecodeTiling::of(config);
  auto body = [&](Emitter &emit, const Entry &entry) {
    allowAllRegisters(emit);
    forEachTile(config, entry, rowsOfBlock(config),
                [&](const DecodeWork &work) {
                  if (tiling)
                    attendByBlock(entry, config, *tiling, work);
                  else
                    attendByWarp(entry, config, work);
                });
  };
  return buildKernel(context, kernel, decodeResources(config, target), body);
}

} // namespace meshattn::kernels::gpu
