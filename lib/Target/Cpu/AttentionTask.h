//===- AttentionTask.h - What attention's schedules on the CPU share ------===//
//
// Each has a `Scratch`, whose members take their regions in order, and a task
// that works in those.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_ATTENTIONTASK_H
#define MESHATTN_LIB_TARGET_CPU_ATTENTIONTASK_H

#include "Target/Attention.h"
#include "Target/Cpu/Panels.h"

namespace meshattn::kernels::cpu {

constexpr int64_t kColumns = RegisterBlock::kColumns;

/// Whole runs of bounds, and whole register blocks.
constexpr int64_t kTileUnit = 96;
static_assert(kTileUnit % kRunLength == 0 && kTileUnit % kColumns == 0);

/// A product over tokens takes whole turns of its loop.
constexpr int64_t kStepUnit = 2 * Panels::kUnroll;
static_assert(kRunLength % kStepUnit == 0);

/// How many tokens of `floats` each fit in `bytes`, in whole units.
inline int64_t fitting(int64_t bytes, int64_t floats, int64_t unit,
                       int64_t most) {
  int64_t tokens = bytes / (floats * int64_t{sizeof(float)});
  return std::clamp(tokens - tokens % unit, unit, most);
}

/// Into how many pieces to cut the `tokens` of each of some `slices`: no more
/// than makes `tasks` in all, and none shorter than `length`. It may be 0. This
/// depends on sizes alone, so results do not depend on the number of threads.
inline Expr piecesFor(int64_t tasks, Expr slices, Expr tokens, int64_t length) {
  return min(tokens / length, (slices + (tasks - 1)) / max(slices, 1));
}

/// A launch's `tasks`, of which a core takes several in a row if they are
/// short. Neighbouring heads are often neighbours in memory too.
struct Blocks {
  static constexpr int64_t kTokens = 2048, kLeast = 32;

  const Arguments &sizes;
  Expr tasks;
  Expr each = max(
      min(kTokens / max(sizes["queries"] + sizes["keys"], 1), tasks / kLeast),
      1);

  Expr count() const { return ceilDiv(tasks, each); }
  /// `body` also takes the task that follows in this block, or else the same.
  void forEachTask(Expr block, auto body) const {
    Expr end = min((block + 1) * each, tasks);
    block.emitter().loop(block * each, end, 1, [&](Expr task) {
      body(task, min(task + 1, end - 1));
    });
  }
};

/// Those of no tokens, to join others to.
inline Bounds noBounds(Emitter &emit) {
  Expr low = emit.i32(INT32_MIN), high = emit.i32(INT32_MAX);
  return {high, low, high, low};
}

struct AttentionPlan : ScratchPlan {
  AttentionPlan(const AttentionWork &config, const RegisterBlock &block)
      : ScratchPlan(block), config(config), block(block) {}

  AttentionWork config;
  RegisterBlock block;
  int64_t headSize = config.headSize, valueSize = config.valueSize;
  mlir::MLIRContext *context = config.type.getContext();
  mlir::Attribute alongRows = sumsAlong(context, tile::Side::Rows),
                  alongColumns = sumsAlong(context, tile::Side::Columns),
                  inPanels = operandsIn(context, tile::Form::Panels),
                  inRows = operandsIn(context, tile::Form::Rows);
};

/// Taller strips are no faster, and idle more lanes in short sequences, in
/// short documents and along a mask's edge.
constexpr int64_t kStripRows = 32;

/// `plan`, for strips of at most `rows`.
inline AttentionPlan inStripsOf(int64_t rows, const AttentionPlan &plan) {
  return {plan.config, plan.block.withRows(rows)};
}

std::unique_ptr<Schedule> scheduleForward(const AttentionPlan &plan);
std::unique_ptr<Schedule> scheduleDecode(const AttentionPlan &fewRows,
                                         const AttentionPlan &manyRows);
std::unique_ptr<Schedule> scheduleBackward(const AttentionPlan &plan);

template <typename Scratch>
struct AttentionSchedule : Schedule, Scratch {
  explicit AttentionSchedule(const AttentionPlan &plan) : Scratch{plan} {}
  Resources resources() const final { return Scratch::resources(); }

  VectorLayout layout;
};

template <typename Scratch>
struct AttentionTask : Scratch {
  AttentionTask(const Scratch &scratch, Pointer base)
      : Scratch(scratch), emit(base.address.emitter()), base(base),
        panels(scratch.block, at(scratch.staging), scratch.staging.stride) {}

  Pointer at(Region region, Operand row = 0) const {
    return region.at(base, row);
  }
  Pointer integers(Region region, Operand row = 0) const {
    return at(region, row).as(emit.getI64Type());
  }
  /// Where `token` is in a region whose rows are panels.
  Pointer panel(Region region, Expr token) const {
    return at(region, token / panels.rows()) + token % panels.rows();
  }

  /// A cursor is an i64 that counts the rows that have been prefetched, so that
  /// they arrive a few lines at a time, whichever strips are visible.
  void rewind(Region cursor) const { integers(cursor).store(0, emit.i64(0)); }
  /// Calls `body` with the next number, if that is below `end`.
  void advance(Region cursor, Expr end, auto body) const {
    Expr count = integers(cursor).load();
    emit.when(count < end, [&] {
      integers(cursor).store(0, count + 1);
      body(count);
    });
  }
  /// A token's rows of K and V, or of two tensors of their widths.
  void prefetchRows(const Rows &ofK, const Rows &ofV, Expr token) const {
    panels.prefetchRow(ofK[token], this->headSize);
    panels.prefetchRow(ofV[token], this->valueSize);
  }

  Emitter &emit;
  Pointer base;
  Panels panels;
};

/// Leaves out the invisible runs at either end of a tile. Tokens are i64, and
/// count from the tile's first.
struct RunRange {
  static constexpr int64_t kRunBits = llvm::ConstantLog2<kRunLength>();

  /// `classify` takes the first token of each run below `length`.
  static RunRange find(Expr length, auto classify) {
    Emitter &emit = length.emitter();
    auto extend = [&](Expr token, const Exprs &known) -> Exprs {
      TileClass pair = classify(token);
      return {select(pair.visible, min(known[0], token), known[0]),
              select(pair.visible, token + kRunLength, known[1]),
              known[2] | (pair.full.to(token.type()) << (token >> kRunBits))};
    };
    Exprs none = {length, emit.i64(0), emit.i64(0)};
    Exprs found = emit.loop(0, length, kRunLength, none, extend);
    return {found[0], found[1], found[2]};
  }

  /// Without most of a last run that reaches past `tokens`.
  RunRange within(Expr tokens) const {
    return {begin, min(end, ceilDiv(tokens, kStepUnit) * kStepUnit), fullRuns};
  }

  Expr isVisible() const { return end > 0; }
  /// Whether the run of `token` needs no mask.
  Expr isFull(Expr token) const {
    return ((fullRuns >> (token >> kRunBits)) & 1) != 0;
  }
  /// The range, widened to whole register blocks.
  Expr blockBegin(const RegisterBlock &block) const {
    return begin - begin % block.columns;
  }
  Expr blockEnd(const RegisterBlock &block) const {
    return ceilDiv(end, block.columns) * block.columns;
  }

  /// Whole runs, unless cut `within`. If none is visible, `begin` is the tile's
  /// length and `end` 0.
  Expr begin, end;
  /// A bit for each run.
  Expr fullRuns;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_ATTENTIONTASK_H
