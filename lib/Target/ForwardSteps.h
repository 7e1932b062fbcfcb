//===- ForwardSteps.h - A forward program, cut at its products ------------===//
//
// A schedule owns the loops, the two products and the movement of rows, and
// runs:
//
//   ForwardSteps head(program, arguments, layout, point);
//   state = head.at(rows).initial();
//   acc = program.accumulates ? rows of head.acc : 0;
//   for each tile of keys that head.classify finds visible:
//     pair = head.at(rows, tags).atKeys(columns);
//     scores = pair.score(dot(q, k), full);
//     decay = pair.raise(state, pair.peak(scores));
//     acc = acc * decay + dot(pair.apply(pair.weigh(state, scores)), v);
//   rows of head.result = head.at(rows).finish(state).output(acc);
//
// It must zero the rows of V that are not `keys.isReal`, and their scales.
// Padded rows of Q and K may hold anything. For hidden rows that hold NaN, see
// Redo.h.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_FORWARDSTEPS_H
#define MESHATTN_LIB_TARGET_FORWARDSTEPS_H

#include "Target/Attention.h"
#include "mlir/Transforms/RegionUtils.h"

namespace meshattn::kernels {

struct ForwardProgram : AttentionProgram {
  explicit ForwardProgram(tile::KernelOp op) : AttentionProgram(op) {
    if (passing && quantized && k)
      for (auto read : passing.getRegion().getOps<tile::ReadOp>())
        if (read.getIndices() == k.getIndices())
          scales.push_back(read);
  }

  /// A tile's rows and keys, where its sums are, and where Q, K and V are.
  /// Weights pass through `weights` on their way to V, unless that is null.
  struct Layouts {
    int64_t rows, keys;
    mlir::Attribute sums, q, k, v, weights = {};
  };
  /// Fails after a diagnostic if the program is of another form.
  mlir::LogicalResult assignLayouts(const Layouts &layouts) const {
    bool decodes = has(Trait::Decodes);
    std::string index = decodes ? "" : " %0";
    std::string outline =
        (decodes ? "grid batch splits kv_heads{for{load q;"
                 : "grid batch heads{for queries{load q %0;") +
        (accumulates ? "load acc %0;for_visible %0 load"
                     : "for_visible" + index + " 0") +
        "( 0)?{load k" + index +
        ";dot.right_transposed load load;reduce.max;reduce.sum %4;load v" +
        index + ";dot load %2; dot reduce}" +
        (finalizes ? "write;store out" : "write;write;store acc") + index +
        ";}}";
    auto isRight = [&] {
      return scales.size() == (quantized ? 2 : 0) && dots[1].getDecay() &&
             dots[1].getDecay() == reductions[1].getDecay() &&
             bool(passing.getParts()) == decodes &&
             stores[0].getElement() ==
                 (finalizes ? type : dots[1].getType().getElementType());
    };
    if (failed(require("forward", outline, isRight)))
      return mlir::failure();
    assign(layouts.rows, layouts.keys, layouts.sums,
           {{q, layouts.q}, {k, layouts.k}, {v, layouts.v}});
    if (layouts.weights)
      tile::convertLayout(dots[1].getLeftMutable(), layouts.weights);
    return mlir::success();
  }

  /// In the loop over the keys, the i1 that says that a tile needs no mask.
  mlir::Value isFull() const { return passing.getRegion().getArgument(1); }
  /// The tiles with a value for each row that the loop over the keys takes.
  llvm::SetVector<mlir::Value> rowValues() const {
    llvm::SetVector<mlir::Value> used;
    mlir::getUsedValuesDefinedAbove(passing.getRegion(), used);
    used.insert(passing.getHeldIndices());
    used.remove_if([&](mlir::Value value) {
      return !tile::isTile(value) || value.getDefiningOp() == q;
    });
    return used;
  }

  /// If the cache is quantized, the scales of K and of V.
  mutable llvm::SmallVector<tile::ReadOp> scales;
};

/// A value for each row. Until `total`, `sum` is this thread's share.
struct SoftmaxState {
  Fragment max, sum;

  /// To carry the state through a loop or a branch, as for a Fragment.
  Exprs values() const { return flatten({max, sum}); }
  SoftmaxState with(llvm::ArrayRef<Expr> values) const {
    return {max.with(values), sum.with(values.drop_front(max.rows()))};
  }
};

class ForwardSteps : public AttentionSteps {
public:
  ForwardSteps(const ForwardProgram &program, const Arguments &arguments,
               const Layout &layout, llvm::ArrayRef<Expr> point)
      : AttentionSteps(program, arguments, layout, point), program(program),
        arguments(arguments), point(point) {}

  /// This also emits what depends on nothing else. Without `tags`, those are
  /// read from memory.
  ForwardSteps at(const Coordinates &rows, const TagSource &tags = {}) const {
    ForwardSteps own = withTags(tags);
    own.bind(program.held.getRegion().getArgument(0), rows);
    mlir::visitUsedValuesDefinedAbove(passing.getRegion(), [&](auto *use) {
      if (use->get().getDefiningOp() != program.q)
        own.coordinates(use->get());
    });
    return own;
  }
  ForwardSteps atKeys(const Coordinates &columns) const {
    ForwardSteps own = *this;
    own.bind(loop.getArgument(kColumns), columns);
    return own;
  }
  /// With tags, or with scale number `which`, from where the schedule has them.
  ForwardSteps withTags(const TagSource &tags) const {
    ForwardSteps own = *this;
    own.takeTagsFrom(tags);
    return own;
  }
  ForwardSteps withScale(unsigned which, const Fragment &scales) const {
    ForwardSteps own = *this;
    if (program.quantized)
      own.bind(program.scales[which], scales);
    return own;
  }

  /// In decoding, how many splits share this batch row's keys, as an i64.
  Expr splits() const { return Scope(*this).scalar(passing.getParts()); }
  /// The queries of the rows.
  Coordinates queryIndices() const {
    return Scope(*this).coordinates(passing.getHeldIndices());
  }
  /// Where a load's or a store's row is, for one row or one key.
  Pointer rowOf(const Terms &terms, mlir::Type type, unsigned row = 0) const {
    Scope own(*this);
    return own.start(terms, type) + own.offsets(terms).at(row);
  }
  /// How far apart a row's elements are, or null if they are neighbours.
  Expr stepOf(tile::LoadOp load) const {
    return load.getStep() ? Scope(*this).scalar(load.getStep()) : Expr();
  }

  /// The state before any key: the incoming partial's, or that of empty rows.
  SoftmaxState initial() const {
    Expr leads = layout.leadsRow(emit);
    return {derive(passing.getInits()[kMax], {}),
            map([&](Expr sum) { return select(leads, sum, 0); },
                derive(passing.getInits()[kSum], {}))};
  }
  /// `full` is an i1 that holds only if `classify` said so of tiles that
  /// contain this one.
  Fragment score(const Fragment &products, Expr full) const {
    return derive(scores, {{program.dots[0], products},
                           {program.isFull(), Fragment::of(full)}});
  }
  auto maximum() const { return std::bind_front(&Layout::maximum, &layout); }
  /// The greatest score of each row that this thread holds, or `earlier`.
  Fragment peak(const Fragment &some,
                const std::optional<Fragment> &earlier = {}) const {
    Fragment greatest = reduceRows(some, maximum());
    return earlier ? map(maximum(), greatest, *earlier) : greatest;
  }
  /// These raise the maximum to a peak, or to another state's maximum, and
  /// return what to multiply the accumulator by.
  Fragment raise(SoftmaxState &state, const Fragment &peak) const {
    Fragment whole = across(peak, maximum());
    return decay(state, derive(newMax, {{peaks, whole}, {oldMax, state.max}}));
  }
  Fragment raiseTo(SoftmaxState &state, const Fragment &max) const {
    return decay(state, peak(max, state.max));
  }
  /// A row may keep its maximum until a peak is more than `margin` above it,
  /// since any number near its scores serves to subtract from them. This i1
  /// says whether one of this thread's peaks is so far above.
  Expr outgrows(const SoftmaxState &state, const Fragment &peak,
                double margin) const {
    Expr any = emit.boolean(false);
    Fragment raised = derive(newMax, {{peaks, peak}, {oldMax, state.max}});
    for (auto [now, before] : llvm::zip(raised.values(), state.max.values()))
      any = any | (now - before > margin);
    return any;
  }
  /// Raises just the rows that have outgrown their maximum, so that no row's
  /// rounding depends on another's scores.
  Fragment raisePast(SoftmaxState &state, const Fragment &peak,
                     double margin) const {
    auto choose = [&](Expr now, Expr before) {
      return select(now - before > margin, now, before);
    };
    Fragment whole = across(peak, maximum());
    Fragment raised = derive(newMax, {{peaks, whole}, {oldMax, state.max}});
    return decay(state, map(choose, raised, state.max));
  }
  /// Returns the weights of some of a tile's scores, and adds them to `sum`.
  Fragment weigh(SoftmaxState &state, const Fragment &some) const {
    Fragment own = derive(weights, {{scores, some}, {newMax, state.max}});
    state.sum = state.sum + reduceRows(own, std::plus<Expr>());
    return own;
  }
  /// What multiplies V, for some weights.
  Fragment apply(const Fragment &some) const {
    return derive(program.dots[1].getLeft(), {{weights, some}});
  }

  /// Adds up the threads' shares.
  SoftmaxState total(const SoftmaxState &state) const {
    return {state.max, across(state.sum, std::plus<Expr>())};
  }
  /// Writes the rows' statistics, if any i1 `writes` holds, and returns the
  /// steps that `output` is for.
  ForwardSteps finish(const SoftmaxState &state, Expr writes = {}) const {
    ForwardSteps own = *this;
    own.bind(passing->getResult(kMax), state.max);
    own.bind(passing->getResult(kSum), total(state).sum);
    // What `output` needs of each row.
    if (auto scaling = store.getValue().getDefiningOp<tile::MapOp>())
      for (mlir::Value input : scaling.getInputs())
        if (input != mixed)
          own.coordinates(input);
    Expr leads = layout.leadsRow(emit);
    emit.when(writes.value() ? leads & writes : leads, [&] {
      for (auto write : store->getBlock()->getOps<tile::WriteOp>())
        own.run(write);
    });
    return own;
  }
  /// What belongs in `result`, still as f32, for some columns of accumulator.
  Fragment output(const Fragment &accumulator) const {
    return derive(store.getValue(), {{mixed, accumulator}});
  }

  /// If exponents are fused, the magnitude of a row's maximum past which its
  /// rounding may take the weights out of their type's range.
  std::optional<double> scoreLimit() const {
    bool fuses = false;
    loop.walk([&](tile::ExpOp exp) { fuses |= exp.getFused(); });
    if (!fuses || !layout.fusesScale())
      return std::nullopt;
    return program.type.isF16() ? 0x1p24 : 0x1p28;
  }

  using Scope::layout;
  const ForwardProgram &program;
  const Arguments &arguments;
  Exprs point;
  /// As i64. There may be no rows.
  Expr rowCount = scalar(program.held.getCount()),
       kvHead = scalar(program.k.getIndices()[1]);
  /// Unless it decodes. `acc` is the incoming partial's, if there is one.
  Rows q = rows(program.q, program.type),
       acc = program.accumulates ? rows(program.loads[1], emit.getF32Type())
                                 : Rows(),
       result = rows(program.stores[0], program.stores[0].getElement());

private:
  /// What the loop carries, and the arguments of its region before those.
  enum Carried : uint8_t { kAccumulator, kMax, kSum };
  enum Argument : uint8_t { kColumns, kFull, kCarried };

  Fragment across(const Fragment &shares, Combiner combine) const {
    auto whole = [&](Expr x) { return layout.reduceAcrossThreads(x, combine); };
    return map(whole, shares);
  }
  Fragment decay(SoftmaxState &state, const Fragment &max) const {
    Fragment by = derive(program.dots[1].getDecay(),
                         {{oldMax, state.max}, {newMax, max}});
    state = {max, state.sum * by};
    return by;
  }

  tile::StoreOp &store = program.stores[0];
  mlir::Value scores = program.reductions[0].getInput(),
              peaks = program.reductions[0],
              weights = program.reductions[1].getInput(),
              oldMax = loop.getArgument(kCarried + +kMax),
              newMax = loop.back().getOperand(kMax),
              mixed = passing->getResult(kAccumulator);
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_FORWARDSTEPS_H
