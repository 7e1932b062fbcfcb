//   target[kept...] = combine over reduced... of function(in0[...], in1[...])
//
// Every place in memory is linear in the loops. One loop, the vector loop, goes
// across a CPU's lanes and a GPU's neighbouring threads:
//
//   map             the last kept loop, and nothing is reduced
//   column_reduce   the last kept loop, so each lane has a total of its own
//   row_reduce      the last reduced loop, so lanes are combined at the end
//
// The order of a reduction depends only on the sizes, so runs are bit-equal.

#include "Kernels/Loops/LoopConfig.h"
#include "Kernels/Loops/Pack.h"
#include "Kernels/Parallel.h"
#include "Target/Gpu/Entry.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <cmath>

using namespace mlir;

namespace meshattn::kernels {
namespace {

using Shape = LoopConfig::Shape;

/// How many totals of columns a CPU task keeps at once, in its first cache.
constexpr int64_t kTileColumns = 1024;

/// A boolean takes a byte. Narrow floats move as bits, since a processor that
/// lacks them would convert each in a call.
Type storedType(Type element) {
  if (element.isF32())
    return element;
  return IntegerType::get(element.getContext(),
                          std::max(8U, element.getIntOrFloatBitWidth()));
}

Expr decode(Expr stored, Type element) {
  return element.isInteger(1) ? stored != 0 : stored.bitcast(element);
}

Expr encode(Expr value, Type element) {
  if (element.isFloat() && value.elementType() != element)
    value = value.to(value.emitter().getF32Type());
  value = value.to(element);
  Type stored = storedType(element);
  return element.isFloat() ? value.bitcast(stored) : value.to(stored);
}

/// Emits the work of one run of the grid.
class Run {
public:
  Run(const LoopConfig &config, Emitter &emit, const Arguments &arguments,
      const Span &span)
      : config(config), emit(emit), arguments(arguments), span(span),
        isTask(span.stretch().has_value()),
        lanes(isTask ? kVectorTurns : config.width()) {}

  void run(ArrayRef<Expr> coordinates) {
    Exprs places;
    for (const LoopConfig::Stream &stream : config.streams)
      places.push_back(
          arguments[stream.access == Access::Parameter ? stream.name
                                                       : stream.offset()]);
    for (auto [loop, turn] : llvm::enumerate(coordinates))
      places = advance(places, loop, turn);
    if (!coordinates.empty())
      part = coordinates[0];
    if (config.shape == Shape::Map)
      map(places);
    else if (config.shape == Shape::Rows)
      span.forEach([&](Expr item) {
        if (coordinates.empty())
          part = item;
        reduceRow(advance(places, config.kept - 1, item));
      });
    else if (isTask)
      reduceColumnsInTiles(places);
    else
      forEachPack([&](const Pack &pack) { reduceColumns(places, pack); });
  }

private:
  /// Where each stream is at the start of the vector loop, and the values of
  /// those that stay there.
  struct Row {
    Exprs places, fixed;
  };

  void map(const Exprs &places) {
    Row row = enter(places);
    forEachPack(
        [&](const Pack &pack) { store(places, pack, evaluate(row, pack)); });
  }

  void reduceRow(const Exprs &places) {
    Expr shares = fold(
        places, config.kept, config.loops - 1, identity(),
        [&](const Exprs &inner, Expr sofar) {
          Row row = enter(inner);
          Expr size = sizeOf(config.loops - 1);
          Expr first = isTask ? emit.i64(0) : *span.warpLane() * lanes;
          int64_t step = isTask ? lanes : lanes * gpu::kWarpSize;
          return emit.loop(first, size, step, sofar, [&](Expr at, Exprs total) {
            return Exprs{accumulate(total[0], row, packAt(at, size))};
          })[0];
        });
    Expr total = span.reduce(
        shares, [&](Expr left, Expr right) { return combine(left, right); });
    span.once([&] {
      buffer(places, config.streams.size() - 1)
          .store(0, encode(total, config.streams.back().element));
    });
  }

  void reduceColumns(const Exprs &places, const Pack &pack) {
    Expr totals = fold(places, config.kept, config.loops, identity(),
                       [&](const Exprs &inner, Expr sofar) {
                         return accumulate(sofar, enter(inner), pack);
                       });
    store(places, pack, encode(totals, config.streams.back().element));
  }

  /// The same sums, but a row at a time, which is the order that a CPU fetches.
  void reduceColumnsInTiles(const Exprs &places) {
    Type address = LLVM::LLVMPointerType::get(emit.getContext());
    Expr stack = emit.make<LLVM::StackSaveOp>(address);
    Pointer totals{emit.make<LLVM::AllocaOp>(address, totalType(),
                                             emit.i64(kTileColumns).value(),
                                             /*alignment=*/64),
                   totalType()};
    auto [begin, end] = turns();
    emit.loop(begin, end, kTileColumns, [&](Expr first) {
      Expr last = min(first + kTileColumns, end);
      auto forEachTotal = [&](function_ref<void(const Pack &, Pointer)> body) {
        emit.loop(first, last, lanes, [&](Expr at) {
          body(packAt(at, last), totals + (at - first));
        });
      };
      forEachTotal(
          [&](const Pack &, Pointer total) { total.store(0, identity()); });
      fold(places, config.kept, config.loops, identity(),
           [&](const Exprs &inner, Expr unused) {
             Row row = enter(inner);
             forEachTotal([&](const Pack &pack, Pointer total) {
               Expr terms = evaluate(row, pack);
               total.store(0, combine(total.load(0, lanes), terms));
             });
             return unused;
           });
      forEachTotal([&](const Pack &pack, Pointer total) {
        store(places, pack,
              encode(total.load(0, lanes), config.streams.back().element));
      });
    });
    LLVM::StackRestoreOp::create(emit, stack.value());
  }

  //===--------------------------------------------------------------------===//
  // Loops
  //===--------------------------------------------------------------------===//

  Exprs advance(Exprs places, unsigned loop, Expr turns) const {
    for (auto [place, stream] : llvm::zip_equal(places, config.streams))
      if (stream.access != Access::Parameter &&
          (loop < config.kept || &stream != &config.streams.back()))
        place = place + arguments[stream.stride(loop)] * turns;
    return places;
  }

  /// Of a reduced loop.
  Expr sizeOf(unsigned loop) const {
    Expr size = arguments[LoopConfig::size(loop)];
    if (!config.isSplit || loop != config.kept)
      return size;
    Expr isLast = part == arguments[LoopConfig::size(0)] - 1;
    return select(isLast, size - arguments["shortfall"], size);
  }

  /// Carries a value through the loops from `loop` up to `end`.
  Expr fold(const Exprs &places, unsigned loop, unsigned end, Expr initial,
            function_ref<Expr(const Exprs &, Expr)> body) {
    if (loop == end)
      return body(places, initial);
    return emit.loop(0, sizeOf(loop), 1, initial, [&](Expr turn, Exprs sofar) {
      return Exprs{
          fold(advance(places, loop, turn), loop + 1, end, sofar[0], body)};
    })[0];
  }

  /// Those of the last kept loop that fall to a CPU task.
  std::pair<Expr, Expr> turns() const {
    auto [begin, end] = *span.stretch();
    return {begin * config.width(), end * config.width()};
  }

  Pack packAt(Expr first, Expr end) const {
    if (isTask)
      return {first, lanes, min(end - first, lanes)};
    return {first, lanes, std::nullopt, /*isAligned=*/true};
  }

  void forEachPack(function_ref<void(const Pack &)> body) {
    if (!isTask)
      return span.forEach([&](Expr item) { body(packAt(item * lanes, {})); });
    auto [begin, end] = turns();
    emit.loop(begin, end, lanes, [&](Expr at) { body(packAt(at, end)); });
  }

  //===--------------------------------------------------------------------===//
  // Terms
  //===--------------------------------------------------------------------===//

  Pointer buffer(const Exprs &places, size_t number) const {
    const LoopConfig::Stream &stream = config.streams[number];
    return arguments.buffer(stream.name, storedType(stream.element)) +
           places[number];
  }

  std::optional<Expr> strideOf(const LoopConfig::Stream &stream) const {
    if (stream.access != Access::Strided)
      return std::nullopt;
    return arguments[stream.stride(config.vectorLoop())];
  }

  Row enter(const Exprs &places) const {
    Row row{places, Exprs(places.size() - 1)};
    for (auto [number, value] : llvm::enumerate(row.fixed)) {
      const LoopConfig::Stream &stream = config.streams[number];
      if (stream.access == Access::Broadcast)
        value = decode(buffer(places, number).load(), stream.element);
      else if (!stream.isBuffer() && stream.access != Access::Counter)
        value = places[number];
    }
    return row;
  }

  /// The function's arguments.
  Exprs read(const Row &row, const Pack &pack) const {
    Exprs values = row.fixed;
    SmallVector<size_t> loaded;
    for (auto [number, value] : llvm::enumerate(values)) {
      if (config.streams[number].access == Access::Counter)
        value = (row.places[number] + pack.first) +
                laneNumbers(emit, emit.getI64Type(), lanes);
      else if (!value.value())
        loaded.push_back(number);
    }
    Exprs stored = pack.eitherWay([&](const Pack &known) {
      return llvm::map_to_vector(loaded, [&](size_t number) {
        return known.load(buffer(row.places, number),
                          strideOf(config.streams[number]));
      });
    });
    for (auto [number, bits] : llvm::zip_equal(loaded, stored))
      values[number] = decode(bits, config.streams[number].element);
    return values;
  }

  /// The terms, ready to be stored by a map or combined by a reduction.
  Expr evaluate(const Row &row, const Pack &pack) const {
    auto call = [&](ArrayRef<Expr> values) {
      Expr term = config.function.evaluate(emit, span.layout(), values);
      return config.shape == Shape::Map
                 ? encode(term, config.streams.back().element)
                 : term.to(totalType());
    };
    Exprs values = read(row, pack);
    if (isTask)
      return call(values).broadcast(lanes);
    Exprs terms;
    for (int64_t lane = 0; lane < lanes; ++lane)
      terms.push_back(call(llvm::map_to_vector(values, [&](Expr value) {
        return value.lanes() == 1 ? value : value.lane(lane);
      })));
    return join(terms);
  }

  void store(const Exprs &places, const Pack &pack, Expr values) const {
    pack.eitherWay([&](const Pack &known) {
      known.store(buffer(places, places.size() - 1),
                  strideOf(config.streams.back()), values);
      return Exprs();
    });
  }

  Type totalType() const {
    Type element = config.streams.back().element;
    if (element.isFloat())
      return emit.getF32Type();
    return element.isInteger(64) ? element : emit.getI32Type();
  }

  Expr identity() const {
    Type type = withLanes(totalType(), lanes);
    if (config.reduction != Reduction::Max)
      return emit.constant(type, config.reduction == Reduction::Sum ? 0 : 1);
    if (totalType().isFloat())
      return emit.constant(type, -INFINITY);
    return emit.constant(type,
                         llvm::minIntN(totalType().getIntOrFloatBitWidth()));
  }

  /// A maximum passes over a `term` that is NaN.
  Expr combine(Expr total, Expr term) const {
    if (config.reduction == Reduction::Max)
      return select(term > total, term, total);
    return config.reduction == Reduction::Sum ? total + term : total * term;
  }

  Expr accumulate(Expr totals, const Row &row, const Pack &pack) const {
    Expr terms = evaluate(row, pack);
    return combine(totals, pack.eitherWay([&](const Pack &known) {
      return Exprs{known.count ? select(known.mask(), terms, identity())
                               : terms};
    })[0]);
  }

  const LoopConfig &config;
  Emitter &emit;
  const Arguments &arguments;
  const Span &span;
  bool isTask;
  int64_t lanes;
  /// The turn of the first loop, which numbers the parts of a split reduction.
  Expr part;
};

class Loops final : public ParallelKernel {
public:
  explicit Loops(LoopConfig config)
      : ParallelKernel(/*itemBytes=*/1, ownerOf(config.shape)),
        config(std::move(config)) {}
  std::string name() const override { return config.name(); }
  std::vector<Parameter> parameters() const override {
    return config.parameters();
  }

private:
  static Owner ownerOf(Shape shape) {
    if (shape == Shape::Map)
      return Owner::Thread;
    return shape == Shape::Rows ? Owner::Warp : Owner::BusyThread;
  }
  /// The results in an item.
  int64_t itemWidth() const {
    return config.shape == Shape::Rows ? 1 : config.width();
  }

  Exprs extents(const Arguments &arguments) const override {
    Exprs sizes;
    for (unsigned loop = 0; loop < config.kept; ++loop)
      sizes.push_back(arguments[LoopConfig::size(loop)]);
    sizes.back() = sizes.back() >> llvm::Log2_64(itemWidth());
    return sizes;
  }
  int64_t itemCount(IntegerLookup integer) const override {
    int64_t results = 1;
    for (unsigned loop = 0; loop < config.kept; ++loop)
      results *= integer(LoopConfig::size(loop));
    return results / itemWidth();
  }
  StringRef grain() const override { return "grain"; }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Run(config, emit, arguments, span).run(coordinates);
  }

  LoopConfig config;
};

} // namespace

std::unique_ptr<Kernel> MapOp::getKernel() {
  return std::make_unique<Loops>(LoopConfig::of(*this));
}

std::unique_ptr<Kernel> ColumnReduceOp::getKernel() {
  return std::make_unique<Loops>(LoopConfig::of(*this));
}

std::unique_ptr<Kernel> RowReduceOp::getKernel() {
  return std::make_unique<Loops>(LoopConfig::of(*this));
}

} // namespace meshattn::kernels
