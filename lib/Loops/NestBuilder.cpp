#include "meshattn/Loops/Nest.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn::loops {

NestBuilder::NestBuilder(OpBuilder &builder, Location location,
                         ArrayRef<int64_t> sizes, unsigned rank)
    : body(location, builder.getContext()), builder(builder), sizes(sizes),
      rank(rank) {
  body.setInsertionPointToEnd(&region.emplaceBlock());
}

Value NestBuilder::read(Value tensor, AffineMap map) {
  for (auto [element, known, knownMap] :
       llvm::zip_equal(region.getArguments(), tensors, maps))
    if (known == tensor && knownMap == map)
      return element;
  tensors.push_back(tensor);
  maps.push_back(map);
  return region.addArgument(getElementTypeOrSelf(tensor), body.getLoc());
}

Value NestBuilder::read(Value tensor) { return read(tensor, resultMap()); }

Value NestBuilder::copy(Value element) {
  return UnrealizedConversionCastOp::create(body, element.getType(), element)
      .getResult(0);
}

Value NestBuilder::counter(unsigned loop) {
  return linalg::IndexOp::create(body, loop);
}

AffineMap NestBuilder::resultMap() const {
  AffineMap all = builder.getMultiDimIdentityMap(sizes.size());
  return AffineMap::get(sizes.size(), 0, all.getResults().take_front(rank),
                        builder.getContext());
}

Value NestBuilder::evaluate(AffineExpr expression) {
  LinearIndex index = *LinearIndex::of(expression, sizes.size());
  Value sum = arith::ConstantIndexOp::create(body, index.offset);
  for (auto [loop, stride] : llvm::enumerate(index.strides)) {
    if (stride == 0)
      continue;
    Value step = arith::ConstantIndexOp::create(body, stride);
    sum = body.createOrFold<arith::AddIOp>(
        body.createOrFold<arith::MulIOp>(counter(loop), step), sum);
  }
  return sum;
}

Value NestBuilder::replay(const Nest &nest, AffineMap loops) {
  return nest.replay(
      body,
      [&](const Nest::Input &input) {
        return read(input.tensor(), input.map.compose(loops));
      },
      [&](unsigned loop) { return evaluate(loops.getResult(loop)); });
}

void NestBuilder::dropUnused(Value term) {
  Block &block = region.front();
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (op.use_empty() && !llvm::is_contained(op.getResults(), term))
      op.erase();
  for (unsigned number = block.getNumArguments(); number-- > 0;) {
    if (!block.getArgument(number).use_empty() ||
        block.getArgument(number) == term)
      continue;
    block.eraseArgument(number);
    tensors.erase(tensors.begin() + number);
    maps.erase(maps.begin() + number);
  }
}

/// Linalg reads each loop's size from the dimensions that it indexes bare.
void NestBuilder::writeMaps() {
  llvm::SmallBitVector isSized(sizes.size());
  isSized.set(0, rank);
  for (auto [tensor, map] : llvm::zip_equal(tensors, maps)) {
    SmallVector<AffineExpr> indices(map.getResults());
    for (auto [index, size] : llvm::zip_equal(
             indices, cast<ShapedType>(tensor.getType()).getShape())) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      if (loop && sizes[loop.getPosition()] == size)
        isSized.set(loop.getPosition());
      else if (loop)
        index = index % size;
    }
    map = AffineMap::get(sizes.size(), 0, indices, builder.getContext());
  }
  // One tensor for all the loops could pass the limits on a tensor's shape.
  for (int loop : isSized.flip().set_bits())
    read(tensor::EmptyOp::create(builder, body.getLoc(), ArrayRef(sizes[loop]),
                                 builder.getI1Type()),
         AffineMap::get(sizes.size(), 0, builder.getAffineDimExpr(loop)));
}

Value NestBuilder::finish(Value term, Combiner combiner) {
  Location location = body.getLoc();
  auto type =
      RankedTensorType::get(ArrayRef(sizes).take_front(rank), term.getType());
  bool reduces = rank < sizes.size();
  for (auto alias : region.getOps<UnrealizedConversionCastOp>()) {
    alias->replaceAllUsesWith(alias.getInputs());
    if (term == alias.getResult(0))
      term = alias.getInputs().front();
  }
  dropUnused(term);
  if (llvm::is_contained(sizes, 0) && !tensors.empty())
    return buildFill(builder, location, type.getShape(),
                     identityOf(combiner, term.getType()));
  if (!reduces && isa<BlockArgument>(term) && tensors.size() == 1 &&
      maps.front().isIdentity() && tensors.front().getType() == type)
    return tensors.front();

  writeMaps();
  maps.push_back(resultMap());
  Value sofar = region.addArgument(term.getType(), location);
  linalg::YieldOp::create(
      body, reduces ? combine(body, location, combiner, sofar, term) : term);
  Value initial;
  if (reduces)
    initial = arith::ConstantOp::create(
        builder, location,
        SplatElementsAttr::get(type, identityOf(combiner, term.getType())));
  else
    initial = tensor::EmptyOp::create(builder, location, type, ValueRange());
  SmallVector<utils::IteratorType> iterators(rank,
                                             utils::IteratorType::parallel);
  iterators.resize(sizes.size(), utils::IteratorType::reduction);
  auto generic = linalg::GenericOp::create(builder, location, type, tensors,
                                           initial, maps, iterators);
  generic.getRegion().takeBody(region);
  return generic.getResult(0);
}

Value buildFill(OpBuilder &builder, Location location, ArrayRef<int64_t> shape,
                TypedAttr element) {
  NestBuilder nest(builder, location, shape);
  return nest.finish(arith::ConstantOp::create(nest.body, element));
}

Value buildInsertion(OpBuilder &builder, Location location, Value source,
                     Value destination, ArrayRef<int64_t> offsets,
                     ArrayRef<int64_t> strides) {
  return tensor::InsertSliceOp::create(
      builder, location, source, destination, ValueRange(), ValueRange(),
      ValueRange(), offsets, cast<ShapedType>(source.getType()).getShape(),
      strides);
}

} // namespace meshattn::loops
