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

void Point::copy(Pointer source, Pointer target, Expr present, Expr bit) const {
  Emitter &emit = present.emitter();
  tile::CopyOp::create(emit, source.address, target.address, coordinates.back(),
                       limit, present, bit.value() ? bit : emit.boolean(false),
                       target.element.getIntOrFloatBitWidth() / 8);
}

Extents sizes(Names names) {
  return [names = llvm::to_vector(names)](const Arguments &arguments) {
    return llvm::map_to_vector<4>(
        names, [&](StringRef name) { return arguments[name]; });
  };
}

std::unique_ptr<Kernel> gridKernel(Grid grid, Program program) {
  struct GridKernel final : Kernel {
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
  auto kernel = std::make_unique<GridKernel>();
  kernel->grid = std::move(grid);
  kernel->body = std::move(program);
  return kernel;
}

Pointer unitsOf(const Arguments &arguments, StringRef name, int64_t unit,
                Expr row) {
  return arguments.buffer(name, row.emitter().getIntegerType(8 * unit)) +
         row * arguments["inner"];
}

Expr integerAt(const Arguments &arguments, StringRef name, Expr index) {
  return arguments.buffer(name, index.emitter().getI32Type())
      .load(index)
      .to(index.type());
}

Expr accumulate(Expr count, Expr shares, function_ref<Expr(Expr, Expr)> step,
                int64_t width) {
  Expr all = forTiles(tile::Side::Columns, count, shares,
                      [&](Expr indices, const Exprs &earlier) {
                        return Exprs{step(indices, earlier[0])};
                      })[0];
  all.value().getDefiningOp<tile::ForOp>().setWidth(width);
  return all;
}

Expr dotRows(Pointer left, Pointer right, Expr count, int64_t width) {
  auto add = [](Expr a, Expr b, Expr sum) {
    return fma(a.to(sum.type()), b.to(sum.type()), sum);
  };
  auto step = [&](Expr at, Expr sums) {
    Expr factors = left.load(at);
    return map(add, factors, right.load(at), sums);
  };
  return reduce(
      tile::Combiner::Sum,
      accumulate(count, splatRow(count.emitter().f32(0)), step, width), {});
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
