#include "Conversion/Term.h"

#include "Loops/OperandsFirst.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace meshattn {
namespace {

using loops::Nest;
using Kind = Traversal::Source::Kind;

class Importer {
public:
  Importer(const Nest &nest, Term &term)
      : nest(nest), function(term.function), sources(term.sources),
        body(nest.op->getLoc(), nest.op) {
    body.setInsertionPointToEnd(&function);
    auto isComputed = [&](Value value) {
      return isa<OpResult>(value) &&
             value.getDefiningOp()->getParentOp() == nest.op;
    };
    func::ReturnOp::create(
        body,
        loops::mapOperandsFirst(nest.term, mapping, isComputed,
                                [&](Value value) { return build(value); }));
  }

private:
  Type imported(Type type) { return type.isIndex() ? body.getI64Type() : type; }

  Value argument(Value like, const Traversal::Source &source) {
    sources.push_back(source);
    return function.addArgument(imported(like.getType()), like.getLoc());
  }

  Value counter(linalg::IndexOp op) {
    Value &known = counters[op.getDim()];
    Strided index{{}, Shape(nest.sizes.size())};
    index.strides[op.getDim()] = 1;
    return known ? known : known = argument(op, {Kind::Counter, index});
  }

  Value build(Value value) {
    for (const Nest::Input &input : nest.inputs)
      if (input.element == value)
        return argument(
            value,
            {Kind::Tensor, Strided::of(input.tensor()).indexed(input.map)});
    Operation *op = value.getDefiningOp();
    if (!op || op->getParentOp() != nest.op)
      return argument(value, {Kind::Parameter, {value}});
    if (auto index = dyn_cast<linalg::IndexOp>(op))
      return counter(index);
    if (auto constant = dyn_cast<arith::ConstantIndexOp>(op))
      return arith::ConstantIntOp::create(body, constant.value(), 64);

    if (isa<arith::IndexCastOp, arith::IndexCastUIOp>(op))
      return convertScalarToDtype(
          body, body.getLoc(), mapping.lookup(op->getOperand(0)),
          imported(value.getType()), isa<arith::IndexCastUIOp>(op));
    Operation *copy = body.clone(*op, mapping);
    copy->setDiscardableAttrs(body.getDictionaryAttr({}));
    for (Value result : copy->getResults())
      result.setType(imported(result.getType()));
    return mapping.lookup(value);
  }

  const Nest &nest;
  Block &function;
  SmallVector<Traversal::Source> &sources;
  ImplicitLocOpBuilder body;
  IRMapping mapping;
  DenseMap<uint64_t, Value> counters;
};

} // namespace

Term::Term(const Nest &nest) { Importer importer(nest, *this); }

Value beforeReshapes(Value tensor) {
  while (isReshape(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

} // namespace meshattn
