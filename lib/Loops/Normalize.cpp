#include "Loops/Importer.h"
#include "Loops/Linalg.h"
#include "Loops/Split.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"
#include "meshattn/Loops/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn::loops {

#define GEN_PASS_DEF_NORMALIZEPASS
#include "meshattn/Loops/Passes.h.inc"

namespace {

ArrayRef<int64_t> shapeOf(Value value) {
  return cast<ShapedType>(value.getType()).getShape();
}

bool isStatic(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? tensor.hasStaticShape() &&
                      tensor.getElementType().isIntOrIndexOrFloat()
                : !isa<ShapedType>(type);
}

/// What `tensor` is a reshape of, if that is several reshapes away, and
/// otherwise null. Starting from there keeps every chain of them short.
Value distantSource(Value tensor) {
  constexpr int kMostReshapes = 4;
  int reshapes = 0;
  for (; isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
             tensor.getDefiningOp()) &&
         isStatic(tensor.getDefiningOp()->getOperand(0).getType());
       ++reshapes)
    tensor = tensor.getDefiningOp()->getOperand(0);
  return reshapes < kMostReshapes ? Value() : tensor;
}

/// Each rewrite gives null, and leaves at most unused ops, where it does not
/// apply.
class Rewriter {
public:
  explicit Rewriter(Operation *op)
      : op(op), builder(op), location(op->getLoc()) {}

  Value rewrite(OpResult result) {
    return TypeSwitch<Operation *, Value>(op)
        .Case([&](linalg::LinalgOp linalg) {
          return rewriteLinalg(builder, linalg, result.getResultNumber());
        })
        .Case<arith::ConstantOp, tensor::EmptyOp, tensor::SplatOp,
              tensor::GenerateOp, tensor::ExtractSliceOp, tensor::InsertSliceOp,
              tensor::ConcatOp, tensor::PadOp, tensor::ReshapeOp>(
            [&](auto op) { return rewrite(op); })
        .Case<tensor::ExpandShapeOp, tensor::CollapseShapeOp>([&](auto op) {
          Value source = distantSource(op.getSrc());
          return source ? reshaped(source) : Value();
        })
        .Case([](tensor::CastOp cast) { return cast.getSource(); })
        .Default([&](Operation *) { return rewriteElementwise(result); });
  }

  /// The op's scalar, by way of a tensor of one element.
  Value stored() {
    NestBuilder nest(builder, location, {});
    Value term =
        Importer(nest, builder.getEmptyAffineMap()).import(op->getResult(0));
    if (!term)
      return {};
    return tensor::ExtractOp::create(builder, location, nest.finish(term),
                                     ValueRange());
  }

private:
  ArrayRef<int64_t> shape() { return shapeOf(op->getResult(0)); }
  AffineMap identity() {
    return builder.getMultiDimIdentityMap(shape().size());
  }

  Value fill(Value scalar) {
    NestBuilder nest(builder, location, shape());
    Value term = Importer(nest, identity()).import(scalar);
    return term ? nest.finish(term) : Value();
  }

  Value rewrite(arith::ConstantOp constant) {
    auto splat = dyn_cast<SplatElementsAttr>(constant.getValue());
    return splat ? buildFill(builder, location, shape(),
                             splat.getSplatValue<TypedAttr>())
                 : Value();
  }

  Value rewrite(tensor::EmptyOp empty) {
    return buildFill(builder, location, shape(),
                     builder.getZeroAttr(empty.getType().getElementType()));
  }

  Value rewrite(tensor::SplatOp splat) { return fill(splat.getInput()); }

  Value rewrite(tensor::GenerateOp generate) {
    NestBuilder nest(builder, location, shape());
    Importer importer(nest, identity());
    Block &block = generate.getBody().front();
    for (BlockArgument index : block.getArguments())
      importer.mapping.map(index, nest.counter(index.getArgNumber()));
    Value term = importer.import(block.getTerminator()->getOperand(0));
    return term ? nest.finish(term) : Value();
  }

  Value rewriteElementwise(OpResult result) {
    if (!isa_and_present<arith::ArithDialect, math::MathDialect>(
            op->getDialect()) ||
        !OpTrait::hasElementwiseMappableTraits(op))
      return {};
    NestBuilder nest(builder, location, shape());
    IRMapping mapping;
    for (Value operand : op->getOperands()) {
      Value element = isa<TensorType>(operand.getType())
                          ? nest.read(operand)
                          : Importer(nest, identity()).import(operand);
      if (!element)
        return {};
      mapping.map(operand, element);
    }
    Operation *scalar = nest.body.clone(*op, mapping);
    scalar->setDiscardableAttrs(builder.getDictionaryAttr({}));
    for (Value value : scalar->getResults())
      value.setType(getElementTypeOrSelf(value));
    return nest.finish(scalar->getResult(result.getResultNumber()));
  }

  Value rewrite(tensor::ExtractSliceOp slice) {
    if (op->getNumOperands() != 1)
      return {};
    llvm::SmallBitVector dropped = slice.getDroppedDims();
    SmallVector<AffineExpr> indices;
    unsigned loop = 0;
    for (auto [dim, offset, stride] :
         llvm::enumerate(slice.getStaticOffsets(), slice.getStaticStrides()))
      indices.push_back(
          dropped[dim] ? builder.getAffineConstantExpr(offset)
                       : builder.getAffineDimExpr(loop++) * stride + offset);
    NestBuilder nest(builder, location, shape());
    return nest.finish(nest.read(
        slice.getSource(), AffineMap::get(loop, 0, indices, op->getContext())));
  }

  Value rewrite(tensor::InsertSliceOp slice) {
    if (op->getNumOperands() != 2 ||
        shapeOf(slice.getSource()).size() == shape().size())
      return {};
    NestBuilder nest(builder, location, slice.getStaticSizes());
    Value source = nest.finish(nest.read(
        slice.getSource(), identity().dropResults(slice.getDroppedDims())));
    return buildInsertion(builder, location, source, slice.getDest(),
                          slice.getStaticOffsets(), slice.getStaticStrides());
  }

  Value insertAt(Value source, Value destination, ArrayRef<int64_t> offsets) {
    return buildInsertion(builder, location, source, destination, offsets,
                          SmallVector<int64_t>(offsets.size(), 1));
  }

  Value rewrite(tensor::ConcatOp concat) {
    Value whole = tensor::EmptyOp::create(builder, location, concat.getType(),
                                          ValueRange());
    SmallVector<int64_t> offsets(shape().size());
    for (Value part : concat.getInputs()) {
      whole = insertAt(part, whole, offsets);
      offsets[concat.getDim()] += shapeOf(part)[concat.getDim()];
    }
    return whole;
  }

  Value rewrite(tensor::PadOp pad) {
    auto isNegative = [](int64_t size) { return size < 0; };
    Value scalar = pad.getConstantPaddingValue();
    if (!scalar || llvm::any_of(pad.getStaticLow(), isNegative) ||
        llvm::any_of(pad.getStaticHigh(), isNegative))
      return {};
    Value border = fill(scalar);
    return border ? insertAt(pad.getSource(), border, pad.getStaticLow())
                  : Value();
  }

  Value rewrite(tensor::ReshapeOp reshape) {
    Value source = distantSource(reshape.getSource());
    return reshaped(source ? source : reshape.getSource());
  }

  Value reshaped(Value value) {
    auto from = cast<RankedTensorType>(value.getType());
    auto to = cast<RankedTensorType>(op->getResult(0).getType());
    // The groups of dimensions that hold equally many elements on both sides.
    SmallVector<int64_t> common;
    SmallVector<ReassociationIndices> joined, split;
    int64_t source = 0;
    int64_t target = 0;
    while (from.getNumElements() > 1 &&
           (source < from.getRank() || target < to.getRank())) {
      int64_t left = 1;
      int64_t right = 1;
      joined.emplace_back();
      split.emplace_back();
      while (left == 1 || left != right) {
        if (left <= right) {
          left *= from.getDimSize(source);
          joined.back().push_back(source++);
        } else {
          right *= to.getDimSize(target);
          split.back().push_back(target++);
        }
      }
      for (; source < from.getRank() && from.getDimSize(source) == 1; ++source)
        joined.back().push_back(source);
      for (; target < to.getRank() && to.getDimSize(target) == 1; ++target)
        split.back().push_back(target);
      common.push_back(left);
    }
    if (from.getNumElements() == 0)
      return buildFill(builder, location, shape(),
                       builder.getZeroAttr(to.getElementType()));
    if (from.getShape() != ArrayRef(common))
      value = tensor::CollapseShapeOp::create(
          builder, location, from.clone(common), value, joined);
    if (to.getShape() != ArrayRef(common))
      value =
          tensor::ExpandShapeOp::create(builder, location, to, value, split);
    return value;
  }

  Operation *op;
  OpBuilder builder;
  Location location;
};

/// Whether a use needs the op as it is written, and not only its elements.
bool isStructural(OpOperand &use) {
  Operation *user = use.getOwner();
  if (std::optional<Nest> nest = Nest::of(user))
    return llvm::none_of(nest->inputs, [&](const Nest::Input &input) {
      return input.operand == &use;
    });
  auto writer = dyn_cast<DestinationStyleOpInterface>(user);
  return use.get().getDefiningOp<tensor::EmptyOp>() && writer &&
         !isa<linalg::LinalgOp>(user) && writer.isDpsInit(&use);
}

void normalizeOne(Operation *op) {
  if (op->getNumResults() == 0 ||
      !llvm::all_of(op->getResultTypes(), llvm::IsaPred<RankedTensorType>) ||
      !llvm::all_of(op->getResultTypes(), isStatic) ||
      !llvm::all_of(op->getOperandTypes(), isStatic) || Nest::of(op))
    return;
  if (auto softmax = dyn_cast<linalg::SoftmaxOp>(op)) {
    Operation *before = op->getPrevNode();
    OpBuilder builder(op);
    op->replaceAllUsesWith(*softmax.decomposeOperation(builder));
    SmallVector<Operation *> parts;
    for (Operation *part = op->getPrevNode(); part != before;
         part = part->getPrevNode())
      parts.push_back(part);
    llvm::for_each(llvm::reverse(parts), normalizeOne);
    return;
  }
  bool isSource = isa<arith::ConstantOp, tensor::EmptyOp>(op);
  auto moves = [&](OpOperand &use) { return !isSource || !isStructural(use); };
  for (OpResult result : op->getResults())
    if (llvm::any_of(result.getUses(), moves))
      if (Value normal = Rewriter(op).rewrite(result))
        result.replaceUsesWithIf(normal, moves);
}

/// Whether its block gives tensors, and is not a function of scalars.
bool isAmongTensors(Operation *op) {
  return llvm::any_of(op->getBlock()->back().getOperandTypes(),
                      llvm::IsaPred<TensorType>);
}

/// Each nest that uses a scalar takes in the code behind it, so a long chain is
/// stored at intervals. `lengths` counts the ops since then.
void storeIfLong(Operation *op, DenseMap<Value, int64_t> &lengths) {
  constexpr int64_t kLongestChain = 16;
  if (op->getNumResults() != 1 || !Importer::isComputed(op->getResult(0)) ||
      !isAmongTensors(op))
    return;
  Value scalar = op->getResult(0);
  int64_t length = 1;
  for (Value operand : op->getOperands())
    length = std::max(length, 1 + lengths.lookup(operand));
  if (length <= kLongestChain || scalar.getType().isIndex())
    lengths[scalar] = length;
  else if (Value stored = Rewriter(op).stored())
    scalar.replaceAllUsesWith(stored);
}

bool holdsScalarFunctions(Operation *op) {
  return isa<linalg::LinalgOp, kernels::Declaration>(op);
}

/// In order, without those in functions of scalars.
SmallVector<Operation *> opsWithin(Operation *root) {
  SmallVector<Operation *> ops;
  root->walk<WalkOrder::PreOrder>([&](Operation *op) {
    ops.push_back(op);
    return holdsScalarFunctions(op) ? WalkResult::skip()
                                    : WalkResult::advance();
  });
  return ops;
}

struct NormalizePass : impl::NormalizePassBase<NormalizePass> {
  void runOnOperation() override { normalize(getOperation()); }
};

} // namespace

void normalize(Operation *root) {
  DenseMap<Value, int64_t> lengths;
  for (Operation *op : opsWithin(root)) {
    storeIfLong(op, lengths);
    normalizeOne(op);
  }
  for (Operation *op : opsWithin(root))
    if (std::optional<Nest> nest = Nest::of(op->use_empty() ? nullptr : op))
      splitIfLarge(*nest);
  eraseUnused(root);
}

void eraseUnused(Operation *root) {
  for (Region &region : root->getRegions()) {
    for (Block &block : region) {
      for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
        if (op.getNumResults() > 0 && isOpTriviallyDead(&op))
          op.erase();
        else if (!holdsScalarFunctions(&op))
          eraseUnused(&op);
      }
    }
  }
}

} // namespace meshattn::loops
