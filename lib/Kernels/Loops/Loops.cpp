//   target[kept...] = combine over reduced... of function(in0[...], in1[...])
//
// Every place in memory is linear in the loops. One loop, the vector loop, goes
// along the rows that the program computes on:
//
//   map             the last kept loop, and nothing is reduced
//   column_reduce   the last kept loop, so each column has a total of its own
//   row_reduce      the last reduced loop, so columns are combined at the end
//
// The order of a reduction depends only on the sizes, so runs are bit-equal.

#include "Kernels/Grid.h"
#include "Kernels/Loops/LoopConfig.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

using Shape = LoopConfig::Shape;

/// A boolean takes a byte. Narrow floats move as bits, since a processor that
/// lacks them would convert each in a call.
Type storedType(Type element) {
  if (element.isF32())
    return element;
  return IntegerType::get(element.getContext(),
                          std::max(8U, element.getIntOrFloatBitWidth()));
}

/// Writes the program. Its `places` say where each stream is, in some turn of
/// the loops so far.
class Nest {
public:
  Nest(const LoopConfig &config, const Arguments &arguments)
      : config(config), arguments(arguments), emit(arguments.emitter()),
        combiner(
            *tile::symbolizeCombiner(stringifyReduction(config.reduction))) {}

  void build(Point point) {
    Exprs places;
    for (const LoopConfig::Stream &stream : config.streams)
      places.push_back(
          arguments[stream.access == Access::Parameter ? stream.name
                                                       : stream.offset()]);
    for (unsigned loop = 0; loop + 1 < config.kept; ++loop)
      places = advance(places, loop, point[loop]);
    part = point.coordinates[0];
    if (config.shape == Shape::Rows)
      return point.forEach([&](Expr item) {
        part = config.kept == 1 ? item : part;
        reduceRow(advance(places, config.kept - 1, item));
      });
    Exprs fixed = config.shape == Shape::Map ? enter(places) : Exprs();
    auto write = [&](Expr turns) {
      auto add = [&](const Exprs &inner, Expr totals) {
        return evaluate(inner, enter(inner), turns, totals);
      };
      Expr results = config.shape == Shape::Map
                         ? evaluate(places, fixed, turns)
                         : fold(places, config.kept, config.loops,
                                splat(identity(), turns), add);
      address(places, places.size() - 1, turns).write(encode(results));
    };
    point.forRows(write, config.width());
  }

private:
  void reduceRow(const Exprs &places) {
    auto addRow = [&](const Exprs &inner, Expr earlier) {
      Exprs fixed = enter(inner);
      auto add = [&](Expr turns, Expr totals) {
        return evaluate(inner, fixed, turns, totals);
      };
      return accumulate(sizeOf(config.loops - 1), earlier, add, config.width());
    };
    Expr shares = fold(places, config.kept, config.loops - 1,
                       splatRow(identity()), addRow);
    buffer(places, places.size() - 1)
        .store(0, encode(reduce(combiner, shares, {})));
  }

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

  /// Carries a row through the loops from `loop` up to `end`.
  Expr fold(const Exprs &places, unsigned loop, unsigned end, Expr initial,
            function_ref<Expr(const Exprs &, Expr)> body) {
    if (loop == end)
      return body(places, initial);
    return emit.loop(0, sizeOf(loop), 1, initial, [&](Expr turn, Exprs sofar) {
      return Exprs{
          fold(advance(places, loop, turn), loop + 1, end, sofar[0], body)};
    })[0];
  }

  Pointer buffer(const Exprs &places, size_t number) const {
    const LoopConfig::Stream &stream = config.streams[number];
    return arguments.buffer(stream.name, storedType(stream.element)) +
           places[number];
  }

  Address address(const Exprs &places, size_t number, Expr turns) const {
    const LoopConfig::Stream &stream = config.streams[number];
    return Address(buffer(places, number))
        .at(turns, stream.access == Access::Strided
                       ? arguments[stream.stride(config.vectorLoop())]
                       : Expr());
  }

  /// What is known of the function's arguments at the start of the vector loop.
  Exprs enter(const Exprs &places) const {
    Exprs fixed(llvm::drop_end(places));
    for (auto [number, value] : llvm::enumerate(fixed))
      if (config.streams[number].access == Access::Broadcast)
        value = buffer(places, number).load();
    return fixed;
  }

  /// The function's values in these `turns`, combined with any `totals`.
  Expr evaluate(const Exprs &places, Exprs inputs, Expr turns,
                Expr totals = {}) const {
    for (auto [number, value] : llvm::enumerate(inputs))
      if (Access access = config.streams[number].access;
          access == Access::Contiguous || access == Access::Strided)
        value = address(places, number, turns).read();
    inputs.append({turns, totals.value() ? totals : identity()});
    return mapAll(inputs, [&](Exprs values) {
      Expr total = values.pop_back_val(), turn = values.pop_back_val();
      for (auto [value, stream] : llvm::zip(values, config.streams))
        if (stream.access == Access::Counter)
          value = value + turn.to(value.type());
        else
          value = stream.element.isInteger(1) ? value != 0
                                              : value.bitcast(stream.element);
      Expr term = applyCopy(emit, config.function.body(), values)[0];
      return Exprs{totals.value()
                       ? combine(combiner, total, term.to(total.type()))
                       : term};
    })[0];
  }

  Expr encode(Expr results) const {
    Type element = config.streams.back().element, stored = storedType(element);
    auto one = [&](Expr value) {
      if (!element.isFloat())
        return value.to(element).to(stored);
      if (value.type() != element)
        value = value.to(emit.getF32Type()).to(element);
      return value.bitcast(stored);
    };
    return map(one, results);
  }

  /// Floats are reduced in f32, and narrow integers in i32.
  Expr identity() const {
    Type element = config.streams.back().element;
    unsigned bits = element.isInteger(64) ? 64 : 32;
    Type type =
        element.isFloat() ? Type(emit.getF32Type()) : emit.getIntegerType(bits);
    if (config.reduction != Reduction::Max)
      return emit.constant(type, config.reduction == Reduction::Sum ? 0 : 1);
    return type.isFloat() ? emit.f32(-kInfinity)
                          : emit.constant(type, llvm::minIntN(bits));
  }

  const LoopConfig &config;
  const Arguments &arguments;
  Emitter &emit;
  tile::Combiner combiner;
  /// The turn of the first loop, which numbers the parts of a split reduction.
  Expr part;
};

struct Loops final : Kernel {
  explicit Loops(Declaration op) : config(LoopConfig::of(op)) {}
  std::string name() const override { return config.name(); }
  std::vector<Parameter> parameters() const override {
    return config.parameters();
  }

  Attribute work(MLIRContext *context) const override {
    constexpr int64_t kTypicalTermBytes = 16, kTypicalTotalBytes = 1024;
    return GridAttr::get(
        context,
        config.shape == Shape::Map ? kTypicalTermBytes : kTypicalTotalBytes,
        config.shape == Shape::Rows ? Item::Long : Item::Single,
        /*grain=*/true, /*blocks=*/false);
  }
  Exprs extents(const Arguments &arguments) const override {
    Exprs sizes;
    for (unsigned loop = 0; loop < config.kept; ++loop)
      sizes.push_back(arguments[LoopConfig::size(loop)]);
    if (config.shape != Shape::Rows)
      sizes.back() = sizes.back() >> llvm::Log2_64(config.width());
    return sizes;
  }
  void build(const Arguments &arguments, ArrayRef<Expr> point) const override {
    Nest(config, arguments).build({point});
  }

  LoopConfig config;
};

} // namespace

std::unique_ptr<Kernel> MapOp::getKernel() {
  return std::make_unique<Loops>(*this);
}

std::unique_ptr<Kernel> ColumnReduceOp::getKernel() {
  return std::make_unique<Loops>(*this);
}

std::unique_ptr<Kernel> RowReduceOp::getKernel() {
  return std::make_unique<Loops>(*this);
}

} // namespace meshattn::kernels
