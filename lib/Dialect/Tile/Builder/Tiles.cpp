#include "Dialect/Tile/Builder/Tiles.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace meshattn::kernels {

using tile::Shape;

/// Of scalars alone, a scalar.
static Type broadcastType(ValueRange values, Type element) {
  if (llvm::none_of(values, tile::isTile))
    return element;
  return RankedTensorType::get(*tile::commonShape(values), element);
}

static Type indicesOf(Emitter &emit, bool areRows) {
  return RankedTensorType::get(areRows ? Shape{kOpen, 1} : Shape{1, kOpen},
                               emit.getI32Type());
}

Exprs buildBlock(Emitter &emit, Region &region, TypeRange types, Body body) {
  OpBuilder::InsertionGuard guard(emit);
  Block *block = emit.createBlock(
      &region, {}, types, SmallVector<Location>(types.size(), emit.getLoc()));
  return body(emit.wrapAll(block->getArguments()));
}

Exprs buildRegion(Emitter &emit, Region &region, TypeRange types, Body body) {
  return buildBlock(emit, region, types, [&](const Exprs &given) {
    Exprs results = body(given);
    tile::YieldOp::create(emit, unwrap(results));
    return results;
  });
}

Expr named(StringRef name, Expr value) {
  value.value().setLoc(NameLoc::get(value.emitter().getStringAttr(name)));
  return value;
}

Exprs mapAll(ArrayRef<Expr> values, Body function) {
  Emitter &emit = values.front().emitter();
  SmallVector<Value> tiles =
      llvm::filter_to_vector(unwrap(values), tile::isTile);
  if (tiles.empty())
    return function(Exprs(values));
  auto elementOf = [](Value value) { return getElementTypeOrSelf(value); };
  Region region;
  Exprs results = buildRegion(
      emit, region, llvm::map_to_vector(tiles, elementOf), [&](Exprs elements) {
        const Expr *next = elements.begin();
        return function(llvm::map_to_vector(values, [&](Expr value) {
          return tile::isTile(value) ? *next++ : value;
        }));
      });
  auto op = tile::MapOp::create(
      emit,
      llvm::map_to_vector(
          results, [&](Expr one) { return broadcastType(tiles, one.type()); }),
      tiles);
  op.getRegion().takeBody(region);
  return emit.wrapAll(op.getResults());
}

Expr splat(Expr value, Expr like, int64_t width) {
  if (!tile::isTile(like))
    return value;
  Shape shape = width ? Shape{kOpen, width} : tile::shapeOf(like);
  return value.emitter().make<tile::SplatOp>(
      RankedTensorType::get(shape, value.type()), value, like.value());
}

Expr splatRow(Expr value, int64_t width) {
  return value.emitter().make<tile::SplatOp>(
      RankedTensorType::get({1, width}, value.type()), value, ValueRange());
}

Exprs applyCopy(Emitter &emit, Block &function, ArrayRef<Expr> inputs) {
  auto op = tile::ApplyOp::create(emit, function.back().getOperandTypes(),
                                  unwrap(inputs));
  buildRegion(emit, op.getRegion(), op.getOperandTypes(), [&](Exprs given) {
    IRMapping values;
    values.map(function.getArguments(), unwrap(given));
    for (Operation &step : function.without_terminator())
      emit.clone(step, values);
    return llvm::map_to_vector<4>(
        function.back().getOperands(),
        [&](Value one) { return emit.wrap(values.lookup(one)); });
  });
  return emit.wrapAll(op.getResults());
}

Expr dot(const Dot &product) {
  Emitter &emit = product.left.emitter();
  auto op =
      tile::DotOp::create(emit, emit.getF32Type(), product.left, product.right,
                          product.sum, product.decay, product.scores,
                          product.leftTransposed, product.rightTransposed);
  op->getResult(0).setType(
      RankedTensorType::get(tile::sidesOf(op).first, emit.getF32Type()));
  return emit.wrap(op);
}

Expr reduce(tile::Combiner combiner, Expr input, std::optional<tile::Side> kept,
            Expr total, Expr decay) {
  Type type = input.elementType();
  if (Shape shape = tile::shapeOf(input); kept) {
    shape[kept == tile::Side::Rows] = 1;
    type = RankedTensorType::get(shape, type);
  }
  return input.emitter().make<tile::ReduceOp>(type, combiner, input, total,
                                              decay);
}

Expr combine(tile::Combiner combiner, Expr total, Expr term) {
  if (combiner == tile::Combiner::Max)
    return select(term > total, term, total);
  return combiner == tile::Combiner::Sum ? total + term : total * term;
}

Exprs forTiles(tile::Side side, Expr count, ArrayRef<Expr> initial,
               function_ref<Exprs(Expr, Exprs)> body) {
  Emitter &emit = count.emitter();
  SmallVector<Value> inits = unwrap(initial);
  SmallVector<Type> types(ValueRange(inits).getTypes());
  auto op = tile::ForOp::create(emit, types, count, inits);
  types.insert(types.begin(), indicesOf(emit, side == tile::Side::Rows));
  buildRegion(emit, op.getRegion(), types, [&](const Exprs &given) {
    return body(given[0], Exprs(llvm::drop_begin(given)));
  });
  return emit.wrapAll(op.getResults());
}

Exprs forVisible(Expr tokens, const TokenTile &held, Expr part, Expr parts,
                 function_ref<TileClass(Bounds, Bounds)> classify,
                 ArrayRef<Expr> initial,
                 function_ref<Exprs(TokenTile, Expr, Exprs)> body) {
  Emitter &emit = tokens.emitter();
  SmallVector<Value> inits = unwrap(initial);
  SmallVector<Type> types(ValueRange(inits).getTypes());
  auto op = tile::ForVisibleOp::create(emit, types, tokens, held.tokens,
                                       held.indices, part, parts, inits);
  buildRegion(emit, op.getClassify(), SmallVector<Type>(8, emit.getI32Type()),
              [&](const Exprs &ends) {
                TileClass pair = classify(
                    Bounds::of(ends), Bounds::of(ArrayRef(ends).drop_front(4)));
                return Exprs{pair.visible, pair.full};
              });
  types.insert(
      types.begin(),
      {indicesOf(emit, tile::shapeOf(held.indices)[0] == 1), emit.getI1Type()});
  buildRegion(emit, op.getRegion(), types, [&](const Exprs &given) {
    return body({tokens, given[0]}, named("full", given[1]),
                Exprs(llvm::drop_begin(given, 2)));
  });
  return emit.wrapAll(op.getResults());
}

Expr fastExp2(Expr x, double factor) {
  return x.emitter().make<tile::Exp2Op>(x, APFloat(factor));
}

Expr isFinite(Expr value) { return abs(value) < kInfinity; }

Address Address::at(Expr index, Expr stride) const {
  Address longer = *this;
  longer.indices.push_back(index);
  if (stride.value())
    longer.strides.push_back(stride);
  return longer;
}

Pointer Address::pointer() const {
  Emitter &emit = first.address.emitter();
  Expr offset = emit.i64(0);
  for (auto [term, index] : llvm::enumerate(emit.wrapAll(indices)))
    offset = offset + index.to(offset.type()) * (term < strides.size()
                                                     ? emit.wrap(strides[term])
                                                     : emit.i64(1));
  return first + offset;
}

Expr Address::read(Expr end, Operand fill) const {
  Emitter &emit = first.address.emitter();
  return emit.make<tile::ReadOp>(
      broadcastType(indices, first.element), first.address, indices, strides,
      end, end.value() ? fill.as(emit, first.element) : Expr());
}

void Address::write(Expr value, Expr end) const {
  tile::WriteOp::create(value.emitter(), first.address, indices, strides, value,
                        end);
}

void Address::add(Expr value, Expr contended) const {
  tile::AddOp::create(value.emitter(), first.address, indices, strides, value,
                      contended);
}

Expr Address::load(int64_t width, Expr step, Expr mask, bool finite) const {
  int64_t rows = llvm::any_of(indices, tile::isTile) ? kOpen : 1;
  return first.address.emitter().make<tile::LoadOp>(
      RankedTensorType::get({rows, width}, first.element), first.address,
      indices, strides, step, mask, finite);
}

void Address::store(Expr value, bool adds, Expr mask) const {
  tile::StoreOp::create(value.emitter(), first.address, indices, strides, value,
                        mask, first.element, adds);
}

Bounds Bounds::join(const Bounds &other) const {
  return {min(minPosition, other.minPosition),
          max(maxPosition, other.maxPosition),
          min(minSegment, other.minSegment), max(maxSegment, other.maxSegment)};
}

Expr TokenTile::tag(tile::Plane plane) const {
  Emitter &emit = tokens.emitter();
  return emit.make<tile::TagOp>(
      broadcastType(indices.value(), emit.getI32Type()), plane, tokens,
      indices);
}

Bounds TokenTile::bounds() const {
  Emitter &emit = tokens.emitter();
  return Bounds::of(emit.wrapAll(
      tile::BoundsOp::create(emit, tokens, indices.to(emit.getI64Type()))
          .getResults()));
}

} // namespace meshattn::kernels
