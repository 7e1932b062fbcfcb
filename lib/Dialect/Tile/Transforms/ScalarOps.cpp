#include "Dialect/Tile/Transforms/ScalarOps.h"

#include "Dialect/Tile/Transforms/Doubles.h"
#include "Dialect/Tile/Transforms/Elementary.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Support/DebugStringHelper.h"
#include "llvm/ADT/StringSwitch.h"

#include <cmath>

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// One op of the function, and its operands in the kernel.
struct Step {
  Expr operator[](unsigned index) const { return operands[index]; }
  int64_t width() const { return type.getIntOrFloatBitWidth(); }

  /// The same op on `others`, without any flags that it had.
  Expr on(ArrayRef<Expr> others) const {
    NamedAttrList kept;
    if (Attribute predicate = op->getAttr("predicate"))
      kept.set("predicate", predicate);
    Operation *copy = emit.create(emit.getLoc(), op->getName().getIdentifier(),
                                  unwrap(others), type, kept);
    SmallVector<Value> folded;
    if (failed(emit.tryFold(copy, folded)) || folded.empty())
      return emit.wrap(copy->getResult(0));
    copy->erase();
    return emit.wrap(folded[0]);
  }

  Emitter &emit;
  Operation *op;
  /// Any float among these is f32 or f64.
  Type type;
  Exprs operands;
};

Expr constant(const Step &step) {
  TypedAttr value = cast<arith::ConstantOp>(step.op).getValue();
  if (auto real = dyn_cast<FloatAttr>(value))
    return step.emit.constant(step.type, real.getValueAsDouble());
  return step.emit.make<arith::ConstantOp>(value);
}

template <Expr (*Function)(Expr), Expr (*OfDouble)(Expr) = Function>
Expr apply(const Step &step) {
  return (step.type.isF64() ? OfDouble : Function)(step[0]);
}

Expr power(const Step &step) {
  return (step.type.isF64() ? doubles::pow
                            : elementary::pow)(step[0], step[1].to(step.type));
}

/// Processors trap on a divisor of 0, and on -1 with the least dividend.
Expr safeDivisor(Expr by) { return select((by == 0) | (by == -1), 1, by); }

Expr quotient(const Step &step) {
  Expr whole = step[0] / safeDivisor(step[1]);
  return select(step[1] == 0, 0, select(step[1] == -1, -whole, whole));
}

Expr remainder(const Step &step) { return step[0] % safeDivisor(step[1]); }

Expr floorQuotient(const Step &step) {
  Expr whole = quotient(step), rest = remainder(step);
  return select((rest != 0) & ((rest ^ step[1]) < 0), whole - 1, whole);
}

Expr ceilQuotient(const Step &step) {
  Expr whole = quotient(step), rest = remainder(step);
  return select((rest != 0) & ((rest ^ step[1]) >= 0), whole + 1, whole);
}

Expr divideUnsigned(const Step &step) {
  Expr isZero = step[1] == 0;
  return select(isZero, 0, step.on({step[0], select(isZero, 1, step[1])}));
}

Expr shift(const Step &step) {
  int64_t most = step.width() - 1;
  Expr isShort = (step[1] >= 0) & (step[1] <= most);
  if (isa<arith::ShRSIOp>(step.op))
    return step.on({step[0], select(isShort, step[1], most)});
  return select(isShort, step.on({step[0], step[1] & most}), 0);
}

Expr toInteger(const Step &step) {
  bool isSigned = isa<arith::FPToSIOp>(step.op);
  double limit = std::ldexp(1.0, step.width() - isSigned);
  Expr x = step[0], zero = step.emit.constant(x.type(), 0);
  double greatest = limit * (1 - (x.type().isF64() ? 0x1p-53 : 0x1p-24));
  Expr inside = select(x < limit, x, greatest);
  return step.on(isSigned
                     ? select(x > -limit, inside, select(x < 0, -limit, zero))
                     : select(x > 0, inside, zero));
}

Expr extremum(const Step &step) {
  Expr x = step[0], y = step[1];
  bool hasF16 = llvm::any_of(*step.op->getBlock(), [](Operation &op) {
    return llvm::any_of(op.getOperandTypes(), llvm::IsaPred<Float16Type>);
  });
  if (isa<arith::MinimumFOp, arith::MinNumFOp>(step.op))
    return hasF16 ? elementary::lesser(x, y) : min(x, y);
  return hasF16 ? elementary::greater(x, y) : max(x, y);
}

Expr extremumOrNaN(const Step &step) {
  Expr isUnordered = step.emit.make<arith::CmpFOp>(arith::CmpFPredicate::UNO,
                                                   step[0], step[1]);
  return select(isUnordered, NAN, extremum(step));
}

using Rule = Expr (*)(const Step &);

Rule ruleFor(Operation *op) {
  using namespace elementary;
  return llvm::StringSwitch<Rule>(op->getName().getStringRef())
      .Cases({"arith.addi",  "arith.subi",   "arith.muli",   "arith.minui",
              "arith.maxui", "arith.minsi",  "arith.maxsi",  "arith.andi",
              "arith.ori",   "arith.xori",   "arith.cmpi",   "arith.addf",
              "arith.subf",  "arith.mulf",   "arith.divf",   "arith.negf",
              "arith.cmpf",  "arith.select", "arith.sitofp", "arith.uitofp",
              "arith.extsi", "arith.extui",  "arith.trunci", "math.absf",
              "math.sqrt",   "math.fma"},
             [](const Step &s) { return s.on(s.operands); })
      .Cases({"arith.extf", "arith.truncf"},
             [](const Step &s) { return s[0].to(s.type); })
      .Case("arith.constant", constant)
      .Case("arith.divsi", quotient)
      .Case("arith.floordivsi", floorQuotient)
      .Case("arith.ceildivsi", ceilQuotient)
      .Case("arith.remsi", remainder)
      .Cases({"arith.divui", "arith.remui"}, divideUnsigned)
      .Cases({"arith.shli", "arith.shrsi", "arith.shrui"}, shift)
      .Cases({"arith.minnumf", "arith.maxnumf"}, extremum)
      .Cases({"arith.minimumf", "arith.maximumf"}, extremumOrNaN)
      .Cases({"arith.fptosi", "arith.fptoui"}, toInteger)
      .Case("math.absi", apply<abs>)
      .Case("math.exp", apply<exp, doubles::exp>)
      .Case("math.exp2", apply<exp2, doubles::exp2>)
      .Case("math.expm1", apply<expm1, doubles::expm1>)
      .Case("math.log1p", apply<log1p, doubles::log1p>)
      .Case("math.erf", apply<erf, doubles::erf>)
      .Case("math.log", apply<log, doubles::log>)
      .Case("math.log2", apply<log2, doubles::log2>)
      .Case("math.tanh", apply<tanh, doubles::tanh>)
      .Case("math.sin", apply<sin, doubles::sin>)
      .Case("math.cos", apply<cos, doubles::cos>)
      .Case("math.floor", apply<floor>)
      .Case("math.trunc", apply<trunc>)
      .Case("math.round", apply<round>)
      .Case("math.roundeven", apply<roundEven>)
      .Case("math.rsqrt", [](const Step &s) { return 1 / sqrt(s[0]); })
      .Case("math.ceil", [](const Step &s) { return -floor(-s[0]); })
      .Case("math.copysign", [](const Step &s) { return copySign(s[0], s[1]); })
      .Case("math.isnan", [](const Step &s) { return s[0] != s[0]; })
      .Case("math.isinf", [](const Step &s) { return abs(s[0]) == INFINITY; })
      .Case("math.isfinite", [](const Step &s) { return isFinite(s[0]); })
      .Cases({"math.powf", "math.fpowi"}, power)
      .Default(nullptr);
}

} // namespace

bool isReplayable(Type type) {
  return isa<Float64Type, Float32Type, Float16Type, BFloat16Type>(type) ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 32U, 64U}, type.getIntOrFloatBitWidth()));
}

llvm::Error checkReplayable(Operation *op) {
  if (!ruleFor(op))
    return llvm::createStringError("cannot use '" +
                                   op->getName().getStringRef() + "'");
  if (Type result = op->getResult(0).getType(); !isReplayable(result))
    return llvm::createStringError("cannot use the type " +
                                   debugString(result));
  if (auto narrowing = dyn_cast<arith::TruncFOp>(op);
      narrowing && narrowing.getRoundingmode())
    return llvm::createStringError("cannot choose a rounding mode");
  if (isa<arith::TruncFOp>(op) && op->getOperand(0).getType().isF64() &&
      !op->getResult(0).getType().isF32())
    return llvm::createStringError("can narrow f64 only to f32");
  return llvm::Error::success();
}

Expr replay(Emitter &emit, Operation *op, ArrayRef<Expr> operands) {
  auto widen = [&](Type type) {
    return type.isFloat() && !type.isF64() ? emit.getF32Type() : type;
  };
  Type result = op->getResult(0).getType();
  Step step{emit, op, widen(result), {}};
  for (Expr operand : operands)
    step.operands.push_back(operand.to(widen(operand.type())));
  return ruleFor(op)(step).to(result);
}

} // namespace meshattn::kernels
