#include "Kernels/Grid.h"

using namespace mlir;

namespace meshattn::kernels {

static void along(const Point &point, Type type, int64_t width,
                  function_ref<void(Expr)> body) {
  Expr item = point.coordinates.back();
  auto op = tile::AlongOp::create(item.emitter(), item, point.limit, width);
  buildRegion(item.emitter(), op.getRegion(), type, [&](const Exprs &given) {
    body(given[0]);
    return Exprs();
  });
}

void Point::forEach(function_ref<void(Expr)> body) const {
  along(*this, coordinates.back().type(), 1, body);
}

void Point::forRows(function_ref<void(Expr)> body, int64_t width) const {
  along(*this, RankedTensorType::get({1, kOpen}, coordinates.back().type()),
        width, body);
}

void Point::copyRow(const Arguments &arguments, int64_t bytes, Expr from,
                    Expr to, Expr present, Expr bit) const {
  Emitter &emit = arguments.emitter();
  Type unit = emit.getIntegerType(8 * bytes);
  Expr source = rowOf(arguments, "source", unit, from).address;
  Expr target = rowOf(arguments, "target", unit, to).address;
  tile::CopyOp::create(emit, source, target, coordinates.back(), limit, present,
                       bit.value() ? bit : emit.boolean(false), bytes);
}

Extents sizes(Names names) {
  return [names = llvm::to_vector(names)](const Arguments &arguments) {
    return llvm::map_to_vector<4>(
        names, [&](StringRef name) { return arguments[name]; });
  };
}

std::unique_ptr<Kernel> gridKernel(Grid grid, Program program) {
  struct GridKernel final : Kernel {
    GridKernel(Grid grid, Program body)
        : grid(std::move(grid)), body(std::move(body)) {}
    std::string name() const override { return grid.name; }
    std::vector<Parameter> parameters() const override {
      return grid.parameters;
    }
    Attribute work(MLIRContext *context) const override {
      return GridAttr::get(context, grid.bytes, grid.item, /*grain=*/false,
                           grid.parameters.back().name == "blocks");
    }
    Exprs extents(const Arguments &arguments) const override {
      return grid.extents(arguments);
    }
    void build(const Arguments &arguments, ArrayRef<Expr> at) const override {
      body(arguments, {at});
    }

    Grid grid;
    Program body;
  };
  return std::make_unique<GridKernel>(std::move(grid), std::move(program));
}

Pointer rowOf(const Arguments &arguments, StringRef name, Type element,
              Expr row) {
  return arguments.buffer(name, element) + row * arguments["inner"];
}

Expr integerAt(const Arguments &arguments, StringRef name, Expr index) {
  return arguments.buffer(name, index.emitter().getI32Type())
      .load(index)
      .to(index.type());
}

Expr foldOver(Operand begin, Expr end, Expr initial, Fold step) {
  auto body = [&](Expr at, Exprs total) { return Exprs{step(at, total[0])}; };
  return end.emitter().loop(begin, end, 1, initial, body)[0];
}

void forColumns(Expr count, function_ref<void(Expr)> body) {
  forTiles(tile::Side::Columns, count, {}, [&](Expr indices, const Exprs &) {
    body(indices);
    return Exprs();
  });
}

Expr accumulate(Expr count, Expr shares, Fold step, int64_t width) {
  auto body = [&](Expr at, Exprs total) { return Exprs{step(at, total[0])}; };
  Expr all = forTiles(tile::Side::Columns, count, shares, body)[0];
  all.value().getDefiningOp<tile::ForOp>().setWidth(width);
  return all;
}

Expr reduceRow(tile::Combiner combiner, Pointer row, Expr count, Expr identity,
               Fold step, int64_t width) {
  auto take = [&](Expr at, Expr own) { return map(step, row.load(at), own); };
  return reduce(combiner, accumulate(count, splatRow(identity), take, width),
                {});
}

Expr dotRows(Pointer left, Pointer right, Expr count, int64_t width) {
  auto add = [](Expr a, Expr b, Expr sum) {
    return fma(a.to(sum.type()), b.to(sum.type()), sum);
  };
  auto step = [&](Expr at, Expr sums) {
    Expr factors = left.load(at);
    return map(add, factors, right.load(at), sums);
  };
  Expr zeros = splatRow(count.emitter().f32(0));
  return reduce(tile::Combiner::Sum, accumulate(count, zeros, step, width), {});
}

Expr addWidened(Expr terms, Expr sums) {
  return map(std::plus<Expr>(), sums, terms.to(sums.elementType()));
}

Expr visit(Expr begin, Expr end, function_ref<Expr(Expr)> test,
           function_ref<void(Expr, Expr)> body, bool ordered) {
  Emitter &emit = begin.emitter();
  Type i64 = emit.getI64Type();
  auto op = tile::VisitOp::create(emit, i64, begin, end, ordered);
  buildRegion(emit, op.getTest(), i64,
              [&](const Exprs &given) { return Exprs{test(given[0])}; });
  buildRegion(emit, op.getRegion(), {i64, i64}, [&](const Exprs &given) {
    if (body)
      body(given[0], given[1]);
    return Exprs();
  });
  return emit.wrap(op);
}

} // namespace meshattn::kernels
