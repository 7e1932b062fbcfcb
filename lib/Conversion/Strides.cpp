#include "Conversion/Strides.h"

#include "Conversion/Traversal.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_CONVERTSTRIDESTONESTSPASS
#include "meshattn/Conversion/Passes.h.inc"

static ArrayRef<int64_t> shapeOf(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

/// `op`, if it is a nest that only moves the elements of one tensor.
static std::optional<loops::Nest> asCopy(Operation *op) {
  std::optional<loops::Nest> nest = loops::Nest::of(op);
  if (nest && nest->isMap() && nest->inputs.size() == 1 &&
      nest->term == nest->inputs.front().element)
    return nest;
  return std::nullopt;
}

Strided Strided::dense(Value tensor) {
  return {tensor, computeStrides(shapeOf(tensor))};
}

Strided Strided::sourceOf(Value tensor) {
  Strided result = dense(tensor);
  std::optional<loops::Nest> copy = asCopy(tensor.getDefiningOp());
  if (!copy)
    return result;
  const loops::Nest::Input &input = copy->inputs.front();
  loops::LinearIndex place = flatten(input.map, input.tensor().getType());
  auto argument = dyn_cast<BlockArgument>(input.tensor());
  if (!argument || !isa<func::FuncOp>(argument.getOwner()->getParentOp()) ||
      place.offset != 0)
    return result;
  result.buffer = argument;
  // A dimension of 1 keeps its dense stride, which suits a tensor map.
  for (auto [size, stride, own] :
       llvm::zip_equal(shapeOf(tensor), result.strides, place.strides))
    if (size != 1)
      stride = own;
  return result;
}

Strided Strided::sourceOfRows(Value tensor) {
  constexpr int64_t kAlignment = 16;
  int64_t unit = kAlignment / exec::elementBytes(tensor.getType());
  auto isAligned = [&](int64_t elements) { return elements % unit == 0; };
  Strided source = sourceOf(tensor);
  if (source.strides.back() == 1 &&
      (!isAligned(shapeOf(tensor).back()) ||
       llvm::all_of(ArrayRef(source.strides).drop_back(), isAligned)))
    return source;
  return dense(tensor);
}

Strided Strided::targetOfRows(Value tensor) {
  std::optional<loops::Nest> copy =
      asCopy(tensor.hasOneUse() ? *tensor.user_begin() : nullptr);
  if (!copy)
    return dense(tensor);
  AffineMap map = copy->inputs.front().map;
  unsigned last = copy->rank() - 1;
  if (!map.isPermutation() || map.getDimPosition(last) != last ||
      !llvm::equal(map.compose(copy->sizes), shapeOf(tensor)))
    return dense(tensor);
  return {copy->result(), map.compose(computeStrides(copy->sizes))};
}

void Strided::describeRows(Launch &launch, StringRef name) const {
  for (auto [dim, stride] :
       llvm::zip(std::array{"batch", "token", "head"}, strides))
    launch.scalar(name + "_" + dim + "_stride", stride);
}

namespace {

using spmd::SpmdDialect;

/// An argument or a result that has strides.
class Port {
public:
  Port(func::FuncOp function, bool isResult, unsigned number, Value tensor,
       DictionaryAttr attributes)
      : function(function), isResult(isResult), number(number), tensor(tensor),
        attributes(attributes) {}

  /// Makes it a flat buffer, and gives that buffer's attributes.
  FailureOr<DictionaryAttr> flatten() {
    if (failed(verify()))
      return failure();
    auto type = cast<RankedTensorType>(tensor.getType());
    if (failed(isResult ? write(type) : read(type)))
      return failure();
    spmd::Mesh mesh = spmd::Mesh::of(function);
    attributes.erase(kStrides);
    attributes.set(SpmdDialect::kGlobalType,
                   TypeAttr::get(type.clone({span * mesh.size()})));
    if (mesh.isDeclared()) {
      SmallVector<spmd::AxisAttr> axes;
      for (spmd::MeshAxisAttr axis : mesh.axes())
        axes.push_back(
            spmd::AxisAttr::get(function.getContext(), axis.getName(), 1, 0));
      attributes.set(SpmdDialect::kSharding,
                     mesh.shardingAttr({mesh.resolve(axes)}));
    }
    return attributes.getDictionary(function.getContext());
  }

private:
  /// As for any tensor of a program.
  static constexpr int64_t kMaxSpan = int64_t{1} << 42;

  InFlightDiagnostic emitError() {
    return mlir::emitError(isResult ? function.getLoc() : tensor.getLoc())
           << (isResult ? "result " : "argument ") << number << " of @"
           << function.getName() << ": ";
  }

  bool isAliased() {
    return llvm::any_of(llvm::seq(function.getNumResults()), [&](unsigned n) {
      std::optional<unsigned> alias = spmd::aliasedArgument(function, n);
      return alias && number == (isResult ? n : *alias);
    });
  }

  LogicalResult verify() {
    auto type = dyn_cast<RankedTensorType>(tensor.getType());
    auto written = dyn_cast<DenseI64ArrayAttr>(attributes.get(kStrides));
    if (!function->hasAttr(SpmdDialect::kPerDevice))
      return emitError() << "it has strides, and must be partitioned first";
    if (!type || !type.hasStaticShape() || type.getRank() == 0)
      return emitError() << "only a tensor with static dimensions has strides";
    if (!written || written.size() != type.getRank())
      return emitError() << "'" << kStrides << "' must be an array<i64> of "
                         << type.getRank() << " strides, but is "
                         << attributes.get(kStrides);
    if (isAliased())
      return emitError() << "it is updated in place, so it cannot have strides";
    span = type.getNumElements() > 0 ? 1 : 0;
    for (auto [size, stride] :
         llvm::zip_equal(type.getShape(), written.asArrayRef())) {
      if (stride < 0)
        return emitError() << "its stride " << stride << " is negative";
      strides.push_back(span > 0 && size > 1 ? stride : 0);
      if (strides.back() > (kMaxSpan - span) / std::max<int64_t>(size - 1, 1))
        return emitError() << "its strides span more than 2^42 elements, "
                              "which is the limit";
      span += (size - 1) * strides.back();
    }
    return success();
  }

  /// The copy comes before every collective, so it changes none of them.
  LogicalResult read(RankedTensorType type) {
    auto builder = OpBuilder::atBlockBegin(&function.front());
    SmallVector<OpOperand *> uses(llvm::make_pointer_range(tensor.getUses()));
    tensor.setType(type.clone({span}));
    AffineExpr place = builder.getAffineConstantExpr(0);
    for (auto [dim, stride] : llvm::enumerate(strides))
      place = place + builder.getAffineDimExpr(dim) * stride;
    loops::NestBuilder copy(builder, tensor.getLoc(), type.getShape());
    Value dense = copy.finish(
        copy.read(tensor, AffineMap::get(strides.size(), 0, place)));
    for (OpOperand *use : uses)
      use->set(dense);
    return success();
  }

  LogicalResult write(RankedTensorType type) {
    auto order = llvm::to_vector(llvm::seq<unsigned>(strides.size()));
    // A dimension of 1 stays in its place.
    auto moved = llvm::filter_to_vector(
        order, [&](unsigned dim) { return type.getDimSize(dim) > 1; });
    SmallVector<unsigned> sorted = moved;
    llvm::sort(sorted, [&](unsigned left, unsigned right) {
      return strides[left] > strides[right];
    });
    int64_t elements = 1;
    for (auto [place, dim] : llvm::reverse(llvm::zip_equal(moved, sorted))) {
      if (span > 0 && strides[dim] != elements)
        return emitError() << "its strides must be those of a shard, " << type
                           << ", that is dense in some order of its dimensions";
      elements *= type.getDimSize(dim);
      order[place] = dim;
    }

    Operation *exit = function.front().getTerminator();
    OpBuilder builder(exit);
    auto map = AffineMap::getPermutationMap(order, builder.getContext());
    loops::NestBuilder copy(builder, exit->getLoc(),
                            map.compose(type.getShape()));
    Value flat = copy.finish(copy.read(tensor, inversePermutation(map)));
    if (type.getRank() > 1)
      flat = tensor::CollapseShapeOp::create(
          builder, exit->getLoc(), flat,
          llvm::to_vector<2>(llvm::seq(type.getRank())));
    exit->setOperand(number, flat);
    return success();
  }

  func::FuncOp function;
  bool isResult;
  unsigned number;
  Value tensor;
  NamedAttrList attributes;
  /// Those that matter; the others are 0.
  SmallVector<int64_t> strides;
  /// From the first element to the last.
  int64_t span = 0;
};

LogicalResult flattenPorts(func::FuncOp function) {
  SmallVector<DictionaryAttr> arguments, results;
  function.getAllArgAttrs(arguments);
  function.getAllResultAttrs(results);
  auto isStrided = [](DictionaryAttr port) { return port.contains(kStrides); };
  if (llvm::none_of(arguments, isStrided) && llvm::none_of(results, isStrided))
    return success();
  if (!function.getBody().hasOneBlock())
    return function.emitOpError() << "has strides, so it must be one block";
  Operation *exit = function.front().getTerminator();
  for (bool isResult : {false, true}) {
    for (auto [number, port] :
         llvm::enumerate(isResult ? results : arguments)) {
      // The shardings are settled, and a counterpart may be about to be flat.
      NamedAttrList kept(port);
      kept.erase(SpmdDialect::kLike);
      port = kept.getDictionary(function.getContext());
      if (!isStrided(port))
        continue;
      Value tensor =
          isResult ? exit->getOperand(number) : function.getArgument(number);
      FailureOr<DictionaryAttr> flat =
          Port(function, isResult, number, tensor, port).flatten();
      if (failed(flat))
        return failure();
      port = *flat;
    }
  }
  function.setFunctionType(Builder(function).getFunctionType(
      function.front().getArgumentTypes(), exit->getOperandTypes()));
  function.setAllArgAttrs(arguments);
  function.setAllResultAttrs(results);
  return success();
}

struct ConvertStridesToNestsPass
    : impl::ConvertStridesToNestsPassBase<ConvertStridesToNestsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(flattenPorts(function)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace meshattn
