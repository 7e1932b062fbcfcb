#include "meshattn/Autodiff/Scalar.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/StringSwitch.h"

#include <numbers>

using namespace mlir;

namespace meshattn::autodiff {
namespace {

using enum arith::CmpFPredicate;

/// A float whose operators build ops, so that a rule reads as its formula.
struct Real {
  ImplicitLocOpBuilder *builder;
  Value value;

  template <typename Op, typename... Operands>
  Real apply(Operands... others) const {
    return {builder, builder->createOrFold<Op>(value, like(others).value...)};
  }
  Real like(Real other) const { return other; }
  Real like(double number) const {
    return {builder,
            arith::ConstantOp::create(
                *builder, builder->getFloatAttr(value.getType(), number))};
  }
  Value is(arith::CmpFPredicate test, auto other) const {
    return arith::CmpFOp::create(*builder, test, value, like(other).value);
  }
  /// This where `condition` holds, and elsewhere `other`.
  Real where(Value condition, auto other) const {
    return {builder, arith::SelectOp::create(*builder, condition, value,
                                             like(other).value)};
  }

  Real operator-() const { return apply<arith::NegFOp>(); }
  Real operator+(auto other) const { return apply<arith::AddFOp>(other); }
  Real operator-(auto other) const { return apply<arith::SubFOp>(other); }
  Real operator*(auto other) const { return apply<arith::MulFOp>(other); }
  Real operator/(auto other) const { return apply<arith::DivFOp>(other); }
};

/// A cotangent that counts only where an i1 holds, if there is one. Elsewhere
/// it is left to become anything, and is dropped when it is next added up.
struct Cotangent {
  Cotangent(Real amount, Value counts = {}) : amount(amount), counts(counts) {}
  Real settled() const { return counts ? amount.where(counts, 0.0) : amount; }

  Real amount;
  Value counts;
};

/// One operand of an op whose result has the cotangent `g`.
struct Edge {
  Real operand(unsigned number) const {
    return {g.builder, op->getOperand(number)};
  }
  Real x() const { return operand(index); }
  /// Of two operands.
  Real other() const { return operand(1 - index); }
  Real result() const { return {g.builder, op->getResult(0)}; }

  Operation *op;
  unsigned index;
  Real g;
};

Cotangent ofSelect(const Edge &e) {
  ImplicitLocOpBuilder &builder = *e.g.builder;
  Value taken = e.op->getOperand(0);
  if (e.index == 2)
    taken = arith::XOrIOp::create(builder, taken,
                                  arith::ConstantIntOp::create(builder, 1, 1));
  return {e.g, taken};
}

Cotangent ofExtremum(const Edge &e) {
  return {(e.g * 0.5).where(e.x().is(OEQ, e.other()), e.g),
          e.x().is(OEQ, e.result())};
}

/// `g` times the sign of `x`.
Cotangent timesSign(Real g, Real x) {
  return {(-g).where(x.is(OLT, 0.0), g), x.is(UNE, 0.0)};
}

/// Each formula is 0 times infinity at a point where the power is constant.
Cotangent ofPower(const Edge &e) {
  Real base = e.operand(0), exponent = e.operand(1);
  if (e.index == 0)
    return {e.g * (exponent * base.apply<math::PowFOp>(exponent - 1.0)),
            exponent.is(UNE, 0.0)};
  return {e.g * (e.result() * base.apply<math::LogOp>()), base.is(UNE, 0.0)};
}

Cotangent ofIntegerPower(const Edge &e) {
  ImplicitLocOpBuilder &builder = *e.g.builder;
  Value power = e.op->getOperand(1);
  Value less = arith::SubIOp::create(
      builder, power,
      arith::ConstantIntOp::create(builder, power.getType(), 1));
  Real factor{&builder,
              arith::SIToFPOp::create(builder, e.g.value.getType(), power)};
  Real lower{&builder, math::FPowIOp::create(builder, e.x().value, less)};
  return {e.g * (factor * lower), factor.is(UNE, 0.0)};
}

template <typename Inverse>
Cotangent ofCast(const Edge &e) {
  return Real{e.g.builder,
              Inverse::create(*e.g.builder, e.x().value.getType(), e.g.value)};
}

/// `1 - x^2`, without cancellation near 1.
Real oneLessSquare(Real x) { return (x.like(1.0) - x) * (x + 1.0); }

Real erfSlope(Real x) {
  return (-(x * x)).apply<math::ExpOp>() * (2 * std::numbers::inv_sqrtpi);
}

using Rule = Cotangent (*)(const Edge &);

/// Null if the op has none.
Rule ruleFor(Operation *op) {
  using std::numbers::ln2, std::numbers::ln10;
#define RULE(...) [](const Edge &e) -> Cotangent { return __VA_ARGS__; }
  return llvm::StringSwitch<Rule>(op->getName().getStringRef())
      .Case("arith.addf", RULE(e.g))
      .Case("arith.subf", RULE(e.index == 0 ? e.g : -e.g))
      .Case("arith.negf", RULE(-e.g))
      .Case("arith.mulf", RULE(e.g * e.other()))
      .Case("arith.divf",
            RULE((e.index == 0 ? e.g : -e.g * e.result()) / e.operand(1)))
      .Case("arith.remf",
            RULE(e.index == 0 ? e.g : e.g * ((e.result() - e.other()) / e.x())))
      .Case("arith.select", ofSelect)
      .Case("arith.maximumf", ofExtremum)
      .Case("arith.minimumf", ofExtremum)
      .Case("arith.maxnumf", ofExtremum)
      .Case("arith.minnumf", ofExtremum)
      .Case("arith.extf", ofCast<arith::TruncFOp>)
      .Case("arith.truncf", ofCast<arith::ExtFOp>)
      .Case("math.fma", RULE(e.index == 2 ? e.g : e.g * e.other()))
      .Case("math.absf", RULE(timesSign(e.g, e.x())))
      .Case("math.sqrt", RULE(e.g * 0.5 / e.result()))
      .Case("math.rsqrt", RULE(e.g * -0.5 * e.result() / e.x()))
      .Case("math.cbrt", RULE(e.g / (e.result() * e.result() * 3.0)))
      .Case("math.powf", ofPower)
      .Case("math.fpowi", ofIntegerPower)
      .Case("math.exp", RULE(e.g * e.result()))
      .Case("math.exp2", RULE(e.g * ln2 * e.result()))
      .Case("math.expm1", RULE(e.g * e.x().apply<math::ExpOp>()))
      .Case("math.log", RULE(e.g / e.x()))
      .Case("math.log2", RULE(e.g / (e.x() * ln2)))
      .Case("math.log10", RULE(e.g / (e.x() * ln10)))
      .Case("math.log1p", RULE(e.g / (e.x() + 1.0)))
      .Case("math.sin", RULE(e.g * e.x().apply<math::CosOp>()))
      .Case("math.cos", RULE(-e.g * e.x().apply<math::SinOp>()))
      .Case("math.tan", RULE(e.g * (e.result() * e.result() + 1.0)))
      .Case("math.asin", RULE(e.g / oneLessSquare(e.x()).apply<math::SqrtOp>()))
      .Case("math.acos",
            RULE(-e.g / oneLessSquare(e.x()).apply<math::SqrtOp>()))
      .Case("math.atan", RULE(e.g / (e.x() * e.x() + 1.0)))
      .Case("math.atan2", RULE((e.index == 0 ? e.g : -e.g) * e.other() /
                               (e.x() * e.x() + e.other() * e.other())))
      .Case("math.sinh", RULE(e.g * e.x().apply<math::CoshOp>()))
      .Case("math.cosh", RULE(e.g * e.x().apply<math::SinhOp>()))
      .Case("math.tanh", RULE(e.g * oneLessSquare(e.result())))
      .Case("math.erf", RULE(e.g * erfSlope(e.x())))
      .Case("math.erfc", RULE(-e.g * erfSlope(e.x())))
      .Default(nullptr);
#undef RULE
}

/// Whether the op's result is constant between its jumps.
bool isStepFunction(Operation *op) {
  return isa<arith::CmpFOp, arith::FPToSIOp, arith::FPToUIOp, math::FloorOp,
             math::CeilOp, math::RoundOp, math::RoundEvenOp, math::TruncOp,
             math::IsNaNOp, math::IsInfOp, math::IsFiniteOp, math::IsNormalOp>(
      op);
}

/// The values that move with `inputs`. An integer may, if it holds a float's
/// bits, so that such a path is refused and not taken for a constant.
DenseSet<Value> findVarying(ArrayRef<Operation *> ops, ValueRange inputs) {
  DenseSet<Value> varying(inputs.begin(), inputs.end());
  auto readsVarying = [&](Operation *op) {
    return llvm::any_of(op->getOperands(),
                        [&](Value value) { return varying.contains(value); })
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  for (Operation *op : ops)
    if (!isStepFunction(op) && op->walk(readsVarying).wasInterrupted())
      varying.insert(op->result_begin(), op->result_end());
  return varying;
}

} // namespace

FailureOr<SmallVector<Value>> pullBack(OpBuilder &outer, ValueRange inputs,
                                       ValueRange outputs,
                                       ValueRange cotangents) {
  SmallVector<Operation *> ops;
  for (Operation &op : llvm::make_range(outer.getInsertionBlock()->begin(),
                                        outer.getInsertionPoint()))
    ops.push_back(&op);
  DenseSet<Value> varying = findVarying(ops, inputs);

  ImplicitLocOpBuilder builder(outer.getUnknownLoc(), outer);
  DenseMap<Value, Cotangent> sums;
  auto addTo = [&](Value value, const Cotangent &term) {
    auto [entry, isFirst] = sums.try_emplace(value, term);
    if (isFirst)
      return;
    Cotangent &sum = entry->second;
    Value counts;
    if (sum.counts && term.counts)
      counts = builder.createOrFold<arith::OrIOp>(sum.counts, term.counts);
    Real earlier = sum.settled();
    sum = {earlier + term.settled(), counts};
  };
  for (auto [output, cotangent] : llvm::zip_equal(outputs, cotangents))
    if (varying.contains(output))
      addTo(output, Real{&builder, cotangent});

  for (Operation *op : llvm::reverse(ops)) {
    if (llvm::none_of(op->getResults(), [&](Value result) {
          return sums.contains(result) && !llvm::is_contained(inputs, result);
        }))
      continue;
    Rule rule = ruleFor(op);
    if (!rule)
      return op->emitOpError("has no derivative rule");
    builder.setLoc(op->getLoc());
    Cotangent whole = sums.at(op->getResult(0));
    for (OpOperand &operand : op->getOpOperands()) {
      if (!varying.contains(operand.get()))
        continue;
      if (Type type = operand.get().getType(); !isa<FloatType>(type))
        return op->emitOpError("cannot be differentiated through ") << type;
      Cotangent term = rule({op, operand.getOperandNumber(), whole.amount});
      if (whole.counts && term.counts)
        term.counts =
            builder.createOrFold<arith::AndIOp>(whole.counts, term.counts);
      else if (whole.counts)
        term.counts = whole.counts;
      addTo(operand.get(), term);
    }
  }

  return llvm::map_to_vector(inputs, [&](Value input) {
    builder.setLoc(input.getLoc());
    return sums.contains(input) ? sums.at(input).settled().value
                                : Real{&builder, input}.like(0.0).value;
  });
}

} // namespace meshattn::autodiff
