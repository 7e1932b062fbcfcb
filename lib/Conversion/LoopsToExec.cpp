#include "Conversion/Contraction.h"
#include "Conversion/RowGroup.h"
#include "Conversion/Term.h"
#include "meshattn/Conversion/Passes.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Loops/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_CONVERTLOOPSTOEXECPASS
#include "meshattn/Conversion/Passes.h.inc"

namespace {

using loops::Nest;
using Kind = Traversal::Source::Kind;

/// The argument in whose buffer the program leaves `result`, or null.
Value homeOf(Value result) {
  for (OpOperand &use : result.getUses()) {
    Operation *user = use.getOwner();
    if (isReshape(user))
      if (Value home = homeOf(user->getResult(0)))
        return home;
    if (auto exit = dyn_cast<func::ReturnOp>(user))
      if (std::optional<unsigned> alias =
              spmd::aliasedArgument(exit.getParentOp(), use.getOperandNumber()))
        return exit.getParentOp().getArgument(*alias);
  }
  return {};
}

/// Whether anything after `op`, which is in its block, reads `tensor`.
bool isReadAfter(Value tensor, Operation *op) {
  return llvm::any_of(tensor.getUsers(), [&](Operation *user) {
    if (isReshape(user) || isView(user))
      return isReadAfter(user->getResult(0), op);
    return op->isBeforeInBlock(op->getBlock()->findAncestorOpInBlock(*user));
  });
}

/// The source that an update of an aliased argument can write over, or null.
Traversal::Source *findUpdated(const Nest &nest, Traversal &traversal) {
  Value home = nest.isMap() ? homeOf(nest.result()) : Value();
  auto readsHome = [&](const Traversal::Source &source) {
    return source.kind == Kind::Tensor &&
           beforeReshapes(source.place.buffer) == home;
  };
  if (!home || llvm::count_if(traversal.sources, readsHome) != 1 ||
      isReadAfter(home, nest.op))
    return nullptr;
  Traversal::Source *source = llvm::find_if(traversal.sources, readsHome);
  return source->place.buffer.getType() == nest.result().getType() &&
                 source->place.isInStepWith(traversal.target, nest.sizes)
             ? source
             : nullptr;
}

/// Each conversion gives the op's result, or null after a diagnostic.
class Converter {
public:
  Converter(KernelTable &table, Operation *op)
      : table(table), op(op), builder(op->getLoc(), op) {}

  Value convert(const Nest &nest) {
    if (llvm::is_contained(nest.sizes, 0))
      return fill(nest.result().getType(),
                  loops::identityOf(nest.combiner, nest.term.getType()));
    Term term(nest);
    Traversal traversal{nest.sizes, nest.rank(), nest.combiner, term.sources,
                        Strided::dense(nest.result())};
    if (Traversal::Source *updated = findUpdated(nest, traversal)) {
      updated->kind = Kind::Target;
      traversal.target.buffer = updated->place.buffer;
    } else {
      traversal.target.buffer = createDestination(
          builder, nest.result(),
          llvm::map_to_vector(term.sources,
                              [](const Traversal::Source &source) {
                                return source.place.buffer;
                              }));
    }
    return traversal.launch(table, op, term.function);
  }

  /// The nest that only this insertion reads, and so is computed in its place.
  static std::optional<Nest> nestWithin(tensor::InsertSliceOp insertion) {
    std::optional<Nest> nest = Nest::of(insertion.getSource().getDefiningOp());
    if (!nest || !nest->isMap() || !nest->op->hasOneUse() ||
        nest->op->getBlock() != insertion->getBlock())
      return std::nullopt;
    return nest;
  }

  Value convert(tensor::InsertSliceOp insertion) {
    RankedTensorType type = insertion.getSourceType();
    Value destination = insertion.getDest();
    if (isEmpty(type))
      return destination;
    // An empty tensor may have been shared with other ops.
    if (destination.getDefiningOp<tensor::EmptyOp>())
      destination = empty(destination.getType());
    Strided target = Strided::dense(destination).sliced(insertion);
    std::optional<Nest> nest = nestWithin(insertion);
    if (!nest)
      return copy(insertion.getSource(), target);
    Term term(*nest);
    // An update of a part reads it as the target, or the whole would be copied.
    for (Traversal::Source &source : term.sources)
      if (source.kind == Kind::Tensor && source.place.buffer == destination &&
          source.place.isInStepWith(target, nest->sizes))
        source.kind = Kind::Target;
    return map(type, term.sources, term.function, target);
  }

  Value copy(Value source, Type type) {
    return isEmpty(type) ? empty(type)
                         : copy(source, Strided::dense(empty(type)));
  }

  Value convert(arith::ConstantOp constant) {
    auto value = cast<DenseElementsAttr>(constant.getValue());
    if (value.empty())
      return empty(value.getType());
    if (value.isSplat())
      return fill(value.getType(), value.getSplatValue<TypedAttr>());
    return finish(Launch(table, op, "constant")
                      .specialize("value", value)
                      .output("target", value.getType()));
  }

  Value convert(attn::EmbedOp embed) {
    ShapedType type = embed.getInput().getType();
    return finish(lookup("lookup", embed, type)
                      .runs(productOf(shapeOf(embed.getIds())),
                            rowElements(type) * exec::elementBytes(type))
                      .output("target", embed.getType()));
  }

  Value convert(attn::EmbedGradOp grad) {
    ShapedType type = grad.getType();
    Value zeros = fill(tensorOf(shapeOf(type), builder.getF32Type()),
                       builder.getF32FloatAttr(0));
    Value sums =
        finish(lookup("add_rows", grad, type)
                   .specialize("type", TypeAttr::get(type.getElementType()))
                   .scalar("outer", productOf(shapeOf(grad.getIds())))
                   .scalar("inner", rowElements(type))
                   .output("target", zeros));
    return sums.getType() == type ? sums : copy(sums, type);
  }

private:
  static bool isEmpty(Type type) {
    return llvm::is_contained(shapeOf(type), 0);
  }

  static Size rowElements(ShapedType table) {
    return stridesOf(shapeOf(table)).front();
  }

  template <typename Op>
  Launch lookup(StringRef kind, Op lookup, ShapedType rows) {
    Launch launch(table, op, kind);
    launch
        .specialize("ids", TypeAttr::get(getElementTypeOrSelf(lookup.getIds())))
        .input("source", lookup.getInput())
        .input("ids", lookup.getIds())
        .scalar("rows", sizeOf(rows, 0))
        .scalar("total_rows", lookup.getRows().value_or(sizeOf(rows, 0)));
    if (Value first = lookup.getFirst())
      return launch.scalar("first", first);
    return launch.scalar("first", Size(0));
  }

  static Value finish(Launch &launch) {
    FailureOr<ValueRange> results = launch.build();
    return failed(results) ? Value() : results->front();
  }

  Value empty(Type type) {
    return createDestination(builder, op->getLoc(), type);
  }

  /// Over each element of `type`.
  Value map(Type type, ArrayRef<Traversal::Source> sources, Block &function,
            const Strided &target) {
    Shape sizes = shapeOf(type);
    return Traversal{sizes, static_cast<unsigned>(sizes.size()),
                     loops::Combiner::None, llvm::to_vector(sources), target}
        .launch(table, op, function);
  }

  Value copy(Value source, const Strided &target) {
    Block identity;
    buildIdentity(identity, op->getLoc(), getElementTypeOrSelf(source));
    return map(source.getType(), {{Kind::Tensor, Strided::of(source)}},
               identity, target);
  }

  Value fill(ShapedType type, TypedAttr element) {
    if (isEmpty(type))
      return empty(type);
    Block function;
    ImplicitLocOpBuilder body = builder;
    body.setInsertionPointToEnd(&function);
    func::ReturnOp::create(
        body, arith::ConstantOp::create(body, element).getResult());
    return map(type, {}, function, Strided::dense(empty(type)));
  }

  KernelTable &table;
  Operation *op;
  ImplicitLocOpBuilder builder;
};

/// Whether the op computes a tensor, and is of a dialect that this pass takes.
bool needsKernel(Operation *op) {
  if (isa<attn::EmbedOp, attn::EmbedGradOp, exec::ViewOp>(op))
    return true;
  return isa_and_present<arith::ArithDialect, linalg::LinalgDialect,
                         math::MathDialect, tensor::TensorDialect>(
             op->getDialect()) &&
         llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>) &&
         !isa<tensor::EmptyOp>(op) && !isReshape(op);
}

bool isInserted(const Nest &nest) {
  if (!nest.op->hasOneUse() || !loops::isPlainInsertion(*nest.op->user_begin()))
    return false;
  std::optional<Nest> within = Converter::nestWithin(
      cast<tensor::InsertSliceOp>(*nest.op->user_begin()));
  return within && within->op == nest.op;
}

LogicalResult convertOp(KernelTable &table, Operation *op) {
  Converter converter(table, op);
  auto constant = dyn_cast<arith::ConstantOp>(op);
  Value result;
  if (std::optional<Nest> nest = Nest::of(op)) {
    if (isInserted(*nest))
      return success();
    result = converter.convert(*nest);
  } else if (loops::isPlainInsertion(op)) {
    result = converter.convert(cast<tensor::InsertSliceOp>(op));
  } else if (isView(op)) {
    result = converter.copy(op->getResult(0), op->getResult(0).getType());
  } else if (constant && isa<DenseIntOrFPElementsAttr>(constant.getValue())) {
    result = converter.convert(constant);
  } else if (auto embed = dyn_cast<attn::EmbedOp>(op)) {
    result = converter.convert(embed);
  } else if (auto grad = dyn_cast<attn::EmbedGradOp>(op)) {
    result = converter.convert(grad);
  } else {
    return op->emitOpError()
           << "has no kernel, as it is no nest, insertion, dense constant or "
              "lookup; --loops-normalize rewrites the ops that can be";
  }
  if (!result)
    return failure();
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
  return success();
}

/// Views wait for the launches that can go past them. Constants go last, since
/// most are only where a reduction starts.
enum class Turn : uint8_t { First, View, Constant };

Turn turnOf(Operation *op) {
  auto isStart = [](OpOperand &use) {
    auto nest = dyn_cast<linalg::GenericOp>(use.getOwner());
    return nest && nest.isDpsInit(&use) && Nest::of(nest);
  };
  if (isa<arith::ConstantOp>(op) || llvm::any_of(op->getUses(), isStart))
    return Turn::Constant;
  return isView(op) ? Turn::View : Turn::First;
}

struct ConvertLoopsToExecPass
    : impl::ConvertLoopsToExecPassBase<ConvertLoopsToExecPass> {
  void runOnOperation() override {
    KernelTable table(getOperation());
    // Contractions go first, since they may leave nests that copy an operand.
    loops::eraseUnused(getOperation());
    auto contract = [&](linalg::GenericOp op) {
      std::optional<Nest> nest = Nest::of(op);
      return nest ? WalkResult(convertContraction(table, *nest))
                  : WalkResult::advance();
    };
    if (getOperation().walk(contract).wasInterrupted())
      return signalPassFailure();
    loops::eraseUnused(getOperation());
    // These may write over a buffer, which a group does not.
    auto isApart = [](const Nest &nest) {
      return isInserted(nest) || (nest.isMap() && homeOf(nest.result()));
    };
    if (failed(convertRowGroups(table, getOperation(), isApart)))
      return signalPassFailure();
    for (Turn turn : {Turn::First, Turn::View, Turn::Constant}) {
      loops::eraseUnused(getOperation());
      SmallVector<Operation *> ops;
      getOperation().walk([&](Operation *op) {
        if (needsKernel(op) && turnOf(op) <= turn)
          ops.push_back(op);
      });
      // A view that only another view reads needs no copy.
      if (turn == Turn::View)
        std::ranges::reverse(ops);
      for (Operation *op : ops) {
        if (op->use_empty())
          op->erase();
        else if (failed(convertOp(table, op)))
          return signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace meshattn
