#include "Dialect/Tile/Transforms/ScalarOps.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Support/DebugStringHelper.h"

#include <cmath>

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// One op of the function, and its operands in the kernel.
struct Step {
  Emitter &emit;
  Operation *op;
  /// All have the same lanes, and floats are f32.
  Exprs operands;

  Expr operator[](unsigned index) const { return operands[index]; }
  /// The element type that the op works in.
  Type element() const {
    Type type = importType(emit, op->getResult(0).getType());
    return type.isFloat() ? emit.getF32Type() : type;
  }
  int64_t width() const { return element().getIntOrFloatBitWidth(); }
};

Expr constant(const Step &step) {
  TypedAttr value = cast<arith::ConstantOp>(step.op).getValue();
  if (auto real = dyn_cast<FloatAttr>(value))
    return step.emit.f32(real.getValueAsDouble());
  return step.emit.constant(step.element(),
                            cast<IntegerAttr>(value).getValue().getSExtValue());
}

// These three make the same op again, without any flags that it had.
template <typename Op>
Expr binary(const Step &step) {
  return step.emit.make<Op>(step[0].value(), step[1].value());
}

template <typename Op>
Expr compare(const Step &step) {
  return step.emit.make<Op>(cast<Op>(step.op).getPredicate(), step[0], step[1]);
}

template <typename Op>
Expr convert(const Step &step) {
  return step.emit.make<Op>(withLanes(step.element(), step[0].lanes()),
                            step[0].value());
}

template <Expr (*Function)(Expr)>
Expr apply(const Step &step) {
  return Function(step[0]);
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

template <typename Op>
Expr divideUnsigned(const Step &step) {
  Expr isZero = step[1] == 0;
  Expr by = select(isZero, 1, step[1]);
  return select(isZero, 0, step.emit.make<Op>(step[0].value(), by.value()));
}

Expr isShortShift(const Step &step) {
  return (step[1] >= 0) & (step[1] <= step.width() - 1);
}

Expr shiftLeft(const Step &step) {
  return select(isShortShift(step), step[0] << (step[1] & (step.width() - 1)),
                0);
}

Expr shiftRight(const Step &step) {
  Expr by = select(isShortShift(step), step[1], step.width() - 1);
  return step.emit.make<arith::ShRSIOp>(step[0].value(), by.value());
}

Expr shiftRightUnsigned(const Step &step) {
  return select(isShortShift(step), step[0] >> (step[1] & (step.width() - 1)),
                0);
}

Expr toUnsigned(const Step &step) {
  float limit = std::ldexp(1.0F, step.width());
  Expr x = step[0];
  Expr inside = select(x < limit, x, std::nextafter(limit, 0.0F));
  return step.emit.make<arith::FPToUIOp>(withLanes(step.element(), x.lanes()),
                                         select(x > 0, inside, 0).value());
}

Expr toInteger(const Step &step) {
  float limit = std::ldexp(1.0F, step.width() - 1);
  Expr x = step[0];
  Expr inside = select(x < limit, x, std::nextafter(limit, 0.0F));
  return select(x > -limit, inside, select(x < 0, -limit, x.emitter().f32(0)))
      .to(step.element());
}

/// Whether the op gives a float, in a function that has any f16.
bool mayBeNarrowed(const Step &step) {
  return step.element().isFloat() &&
         llvm::any_of(*step.op->getBlock(), [](Operation &op) {
           return llvm::any_of(op.getOperandTypes(),
                               llvm::IsaPred<Float16Type>);
         });
}

Expr minimum(const Step &step) {
  return mayBeNarrowed(step) ? elementary::lesser(step[0], step[1])
                             : min(step[0], step[1]);
}

Expr maximum(const Step &step) {
  return mayBeNarrowed(step) ? elementary::greater(step[0], step[1])
                             : max(step[0], step[1]);
}

template <Expr (*Extremum)(const Step &)>
Expr orNaN(const Step &step) {
  Expr isUnordered = step.emit.make<arith::CmpFOp>(arith::CmpFPredicate::UNO,
                                                   step[0], step[1]);
  return select(isUnordered, NAN, Extremum(step));
}

struct Rule {
  llvm::StringLiteral name;
  Expr (*emit)(const Step &);
};

constexpr Rule kRules[] = {
    {"arith.constant", constant},
    {"arith.addi", binary<arith::AddIOp>},
    {"arith.subi", binary<arith::SubIOp>},
    {"arith.muli", binary<arith::MulIOp>},
    {"arith.divsi", quotient},
    {"arith.floordivsi", floorQuotient},
    {"arith.ceildivsi", ceilQuotient},
    {"arith.remsi", remainder},
    {"arith.divui", divideUnsigned<arith::DivUIOp>},
    {"arith.remui", divideUnsigned<arith::RemUIOp>},
    {"arith.minui", binary<arith::MinUIOp>},
    {"arith.maxui", binary<arith::MaxUIOp>},
    {"arith.minsi", minimum},
    {"arith.maxsi", maximum},
    {"arith.andi", binary<arith::AndIOp>},
    {"arith.ori", binary<arith::OrIOp>},
    {"arith.xori", binary<arith::XOrIOp>},
    {"arith.shli", shiftLeft},
    {"arith.shrsi", shiftRight},
    {"arith.shrui", shiftRightUnsigned},
    {"arith.cmpi", compare<arith::CmpIOp>},
    {"arith.addf", binary<arith::AddFOp>},
    {"arith.subf", binary<arith::SubFOp>},
    {"arith.mulf", binary<arith::MulFOp>},
    {"arith.divf", binary<arith::DivFOp>},
    {"arith.negf", [](const Step &s) { return -s[0]; }},
    {"arith.minimumf", orNaN<minimum>},
    {"arith.maximumf", orNaN<maximum>},
    {"arith.minnumf", minimum},
    {"arith.maxnumf", maximum},
    {"arith.cmpf", compare<arith::CmpFOp>},
    {"arith.select", [](const Step &s) { return select(s[0], s[1], s[2]); }},
    {"arith.extf", [](const Step &s) { return s[0]; }},
    {"arith.truncf", [](const Step &s) { return s[0]; }},
    {"arith.sitofp", convert<arith::SIToFPOp>},
    {"arith.uitofp", convert<arith::UIToFPOp>},
    {"arith.fptosi", toInteger},
    {"arith.fptoui", toUnsigned},
    {"arith.extsi", convert<arith::ExtSIOp>},
    {"arith.extui", convert<arith::ExtUIOp>},
    {"arith.trunci", convert<arith::TruncIOp>},
    {"math.absf", apply<abs>},
    {"math.absi", apply<abs>},
    {"math.exp", apply<elementary::exp>},
    {"math.exp2", apply<elementary::exp2>},
    {"math.expm1", apply<elementary::expm1>},
    {"math.log1p", apply<elementary::log1p>},
    {"math.erf", apply<elementary::erf>},
    {"math.log", apply<elementary::log>},
    {"math.log2", apply<elementary::log2>},
    {"math.tanh", apply<elementary::tanh>},
    {"math.sqrt", apply<elementary::sqrt>},
    {"math.rsqrt", [](const Step &s) { return 1 / elementary::sqrt(s[0]); }},
    {"math.sin", apply<elementary::sin>},
    {"math.cos", apply<elementary::cos>},
    {"math.floor", apply<elementary::floor>},
    {"math.ceil", [](const Step &s) { return -elementary::floor(-s[0]); }},
    {"math.trunc", apply<elementary::trunc>},
    {"math.round", apply<elementary::round>},
    {"math.roundeven", apply<elementary::roundEven>},
    {"math.copysign",
     [](const Step &s) { return elementary::copySign(s[0], s[1]); }},
    {"math.fma", [](const Step &s) { return fma(s[0], s[1], s[2]); }},
    {"math.isnan", [](const Step &s) { return s[0] != s[0]; }},
    {"math.isinf", [](const Step &s) { return abs(s[0]) == INFINITY; }},
    {"math.isfinite", [](const Step &s) { return abs(s[0]) < INFINITY; }},
    {"math.fpowi",
     [](const Step &s) { return elementary::pow(s[0], s[1].to(s.element())); }},
    {"math.powf", [](const Step &s) { return elementary::pow(s[0], s[1]); }},
};

const Rule *ruleFor(Operation &op) {
  const Rule *rule = llvm::find_if(kRules, [&](const Rule &candidate) {
    return candidate.name == op.getName().getStringRef();
  });
  return rule == std::end(kRules) ? nullptr : rule;
}

} // namespace

Type importType(Builder &kernel, Type type) {
  if (type.isF32())
    return kernel.getF32Type();
  if (type.isF16())
    return kernel.getF16Type();
  if (type.isBF16())
    return kernel.getBF16Type();
  for (unsigned width : {1, 8, 32, 64})
    if (type.isSignlessInteger(width))
      return kernel.getIntegerType(width);
  return {};
}

llvm::Error checkReplayable(Operation *op) {
  if (!ruleFor(*op))
    return llvm::createStringError("cannot use '" +
                                   op->getName().getStringRef() + "'");
  Builder builder(op);
  if (Type result = op->getResult(0).getType(); !importType(builder, result))
    return llvm::createStringError("cannot use the type " +
                                   debugString(result));
  if (auto narrowing = dyn_cast<arith::TruncFOp>(op);
      narrowing && narrowing.getRoundingmode())
    return llvm::createStringError("cannot choose a rounding mode");
  return llvm::Error::success();
}

Expr replay(Emitter &emit, Operation *op, ArrayRef<Expr> operands) {
  int64_t lanes = 1;
  for (Expr operand : operands)
    lanes = std::max(lanes, operand.lanes());
  Step step{emit, op, {}};
  for (Expr operand : operands) {
    if (operand.elementType().isFloat())
      operand = operand.to(emit.getF32Type());
    step.operands.push_back(operand.broadcast(lanes));
  }
  return ruleFor(*op)->emit(step).to(
      importType(emit, op->getResult(0).getType()));
}

} // namespace meshattn::kernels
