#include "Kernels/Common/UserFunction.h"

#include "Kernels/Common/Elementary.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <cmath>
#include <limits>

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// One op of the function, and its operands in the kernel.
struct Step {
  Emitter &emit;
  const Layout &layout;
  Operation *op;
  /// All have the same lanes.
  Exprs operands;

  Expr operator[](unsigned index) const { return operands[index]; }
  /// The result's element type, in the kernel's context.
  Type element() const {
    Type type = op->getResult(0).getType();
    return type.isF32() ? Type(emit.getF32Type())
                        : emit.getIntegerType(type.getIntOrFloatBitWidth());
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

Expr toInteger(const Step &step) {
  float limit = std::ldexp(1.0F, step.width() - 1);
  Expr x = step[0];
  Expr inside = select(x < limit, x, std::nextafter(limit, 0.0F));
  return select(x > -limit, inside, select(x < 0, -limit, x.emitter().f32(0)))
      .to(step.element());
}

template <Expr (*Choose)(Operand, Operand)>
Expr extremum(const Step &step) {
  return Choose(step[0], step[1]);
}

template <Expr (*Choose)(Operand, Operand)>
Expr extremumOrNaN(const Step &step) {
  Expr isUnordered = step.emit.make<arith::CmpFOp>(arith::CmpFPredicate::UNO,
                                                   step[0], step[1]);
  return select(isUnordered, NAN, Choose(step[0], step[1]));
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
    {"arith.remsi", remainder},
    {"arith.minsi", extremum<min>},
    {"arith.maxsi", extremum<max>},
    {"arith.andi", binary<arith::AndIOp>},
    {"arith.ori", binary<arith::OrIOp>},
    {"arith.xori", binary<arith::XOrIOp>},
    {"arith.shli", shiftLeft},
    {"arith.shrsi", shiftRight},
    {"arith.cmpi", compare<arith::CmpIOp>},
    {"arith.addf", binary<arith::AddFOp>},
    {"arith.subf", binary<arith::SubFOp>},
    {"arith.mulf", binary<arith::MulFOp>},
    {"arith.divf", binary<arith::DivFOp>},
    {"arith.negf", [](const Step &s) { return -s[0]; }},
    {"arith.minimumf", extremumOrNaN<min>},
    {"arith.maximumf", extremumOrNaN<max>},
    {"arith.minnumf", extremum<min>},
    {"arith.maxnumf", extremum<max>},
    {"arith.cmpf", compare<arith::CmpFOp>},
    {"arith.select", [](const Step &s) { return select(s[0], s[1], s[2]); }},
    {"arith.sitofp", convert<arith::SIToFPOp>},
    {"arith.uitofp", convert<arith::UIToFPOp>},
    {"arith.fptosi", toInteger},
    {"arith.extsi", convert<arith::ExtSIOp>},
    {"arith.extui", convert<arith::ExtUIOp>},
    {"arith.trunci", convert<arith::TruncIOp>},
    {"math.absf", apply<elementary::abs>},
    {"math.absi", apply<elementary::abs>},
    {"math.exp", apply<elementary::exp>},
    {"math.exp2", apply<elementary::exp2>},
    {"math.log", apply<elementary::log>},
    {"math.log2", apply<elementary::log2>},
    {"math.tanh",
     [](const Step &s) { return elementary::tanh(s[0], s.layout); }},
    {"math.sqrt", apply<elementary::sqrt>},
    {"math.rsqrt", [](const Step &s) { return 1 / elementary::sqrt(s[0]); }},
    {"math.sin", apply<elementary::sin>},
    {"math.cos", apply<elementary::cos>},
    {"math.floor", apply<elementary::floor>},
    {"math.ceil", [](const Step &s) { return -elementary::floor(-s[0]); }},
    {"math.powf", [](const Step &s) { return elementary::pow(s[0], s[1]); }},
};

const Rule *ruleFor(Operation &op) {
  const Rule *rule = llvm::find_if(kRules, [&](const Rule &candidate) {
    return candidate.name == op.getName().getStringRef();
  });
  return rule == std::end(kRules) ? nullptr : rule;
}

bool isSupported(Type type) {
  return type.isF32() || type.isSignlessInteger(1) ||
         type.isSignlessInteger(32) || type.isSignlessInteger(64);
}

std::string textOf(Type type) { return llvm::formatv("{0}", type); }

//===----------------------------------------------------------------------===//
// Ranges
//===----------------------------------------------------------------------===//

// Those of i32 and i64 are kept in i64, where nothing here overflows. One that
// leaves i32 may have wrapped, and becomes the unknown range, which reaches
// past i32 on both sides.
constexpr int64_t kLeast = std::numeric_limits<int32_t>::min();
constexpr int64_t kGreatest = std::numeric_limits<int32_t>::max();

Expr isKnown(const Range &x) {
  return (x.least >= kLeast) & (x.greatest <= kGreatest);
}

Range unknownUnless(Expr holds, const Range &x) {
  return {select(holds, x.least, kLeast - 1),
          select(holds, x.greatest, kGreatest + 1)};
}

Range negation(const Range &x) { return {!x.greatest, !x.least}; }
Range both(const Range &x, const Range &y) {
  return {x.least & y.least, x.greatest & y.greatest};
}
Range either(const Range &x, const Range &y) {
  return {x.least | y.least, x.greatest | y.greatest};
}
Range atMost(const Range &x, const Range &y) {
  return {x.greatest <= y.least, x.least <= y.greatest};
}

std::optional<Range> comparison(arith::CmpIOp op, const Range &x,
                                const Range &y) {
  if (op.getLhs().getType().isInteger(1))
    return std::nullopt;
  using enum arith::CmpIPredicate;
  switch (op.getPredicate()) {
  case sle:
    return atMost(x, y);
  case sge:
    return atMost(y, x);
  case sgt:
    return negation(atMost(x, y));
  case slt:
    return negation(atMost(y, x));
  case eq:
    return both(atMost(x, y), atMost(y, x));
  case ne:
    return negation(both(atMost(x, y), atMost(y, x)));
  default:
    return std::nullopt;
  }
}

/// For an op that gives an i1.
std::optional<Range> truthRange(Operation *op, ArrayRef<Range> x) {
  if (auto test = dyn_cast<arith::CmpIOp>(op))
    return comparison(test, x[0], x[1]);
  if (isa<arith::AndIOp>(op))
    return both(x[0], x[1]);
  if (isa<arith::OrIOp>(op))
    return either(x[0], x[1]);
  if (isa<arith::XOrIOp>(op))
    return both(either(x[0], x[1]), negation(both(x[0], x[1])));
  if (isa<arith::SelectOp>(op))
    return either(both(x[0], x[1]), both(negation(x[0]), x[2]));
  return std::nullopt;
}

/// For a division, a remainder or a right shift, by one positive number.
Range divisionRange(Step step, const Range &x, const Range &by) {
  auto at = [&](Expr (*rule)(const Step &), Expr dividend) {
    step.operands = {dividend.to(step.element()), by.least.to(step.element())};
    return rule(step).to(dividend.type());
  };
  auto *rule = ruleFor(*step.op)->emit;
  Range ends{at(rule, x.least), at(rule, x.greatest)};
  if (isa<arith::RemSIOp>(step.op)) {
    Expr rises = at(quotient, x.least) == at(quotient, x.greatest);
    ends = {select(rises, ends.least, select(x.least < 0, 1 - by.least, 0)),
            select(rises, ends.greatest, by.least - 1)};
  }
  return unknownUnless(isKnown(x) & (by.least == by.greatest) & (by.least > 0),
                       ends);
}

/// For an op that gives an i32 or an i64, before any wrapping.
std::optional<Range> integerRange(const Step &step, ArrayRef<Range> x) {
  Operation *op = step.op;
  if (isa<arith::AddIOp>(op))
    return Range{x[0].least + x[1].least, x[0].greatest + x[1].greatest};
  if (isa<arith::SubIOp>(op))
    return Range{x[0].least - x[1].greatest, x[0].greatest - x[1].least};
  if (isa<arith::MulIOp>(op)) {
    Expr a = x[0].least * x[1].least, b = x[0].least * x[1].greatest;
    Expr c = x[0].greatest * x[1].least, d = x[0].greatest * x[1].greatest;
    return Range{min(min(a, b), min(c, d)), max(max(a, b), max(c, d))};
  }
  if (isa<arith::MinSIOp>(op))
    return Range{min(x[0].least, x[1].least),
                 min(x[0].greatest, x[1].greatest)};
  if (isa<arith::MaxSIOp>(op))
    return Range{max(x[0].least, x[1].least),
                 max(x[0].greatest, x[1].greatest)};
  if (isa<math::AbsIOp>(op))
    return Range{max(max(x[0].least, -x[0].greatest), 0),
                 max(-x[0].least, x[0].greatest)};
  if (isa<arith::DivSIOp, arith::FloorDivSIOp, arith::RemSIOp, arith::ShRSIOp>(
          op))
    return divisionRange(step, x[0], x[1]);
  if (isa<arith::SelectOp>(op)) {
    auto pick = [&](Expr ifTrue, Expr ifFalse, Expr ifEither) {
      return select(x[0].least, ifTrue,
                    select(x[0].greatest, ifEither, ifFalse));
    };
    return Range{
        pick(x[1].least, x[2].least, min(x[1].least, x[2].least)),
        pick(x[1].greatest, x[2].greatest, max(x[1].greatest, x[2].greatest))};
  }
  if (isa<arith::ExtSIOp, arith::TruncIOp>(op) &&
      !op->getOperand(0).getType().isInteger(1))
    return x[0];
  return std::nullopt;
}

Range rangeOf(const Step &step, ArrayRef<Range> operands) {
  Emitter &emit = step.emit;
  bool isTruth = step.element().isInteger(1);
  std::optional<Range> range;
  if (isa<arith::ConstantOp>(step.op)) {
    Expr value =
        isTruth ? constant(step) : constant(step).to(emit.getI64Type());
    range = {value, value};
  } else {
    range =
        isTruth ? truthRange(step.op, operands) : integerRange(step, operands);
  }
  if (isTruth)
    return range ? *range : Range{emit.boolean(false), emit.boolean(true)};
  return range ? unknownUnless(isKnown(*range), *range)
               : Range{emit.i64(kLeast - 1), emit.i64(kGreatest + 1)};
}

} // namespace

/// The function has a context of its own, since descriptors are read in passes,
/// which may not load dialects.
struct UserFunction::Parsed {
  MLIRContext context{MLIRContext::Threading::DISABLED};
  OwningOpRef<Operation *> op;
  uint64_t hash = 0;
};

llvm::Expected<UserFunction> UserFunction::parse(StringRef text,
                                                 FunctionType type) {
  auto parsed = std::make_shared<Parsed>();
  MLIRContext &context = parsed->context;
  context
      .loadDialect<arith::ArithDialect, func::FuncDialect, math::MathDialect>();
  std::string cause;
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (cause.empty())
      cause = diagnostic.str();
  });
  parsed->op = parseSourceString(text.str(), &context);
  if (!parsed->op)
    return llvm::createStringError("cannot be read: " + cause);

  auto function = dyn_cast<func::FuncOp>(*parsed->op);
  if (!function || textOf(function.getFunctionType()) != textOf(type) ||
      !function.getBody().hasOneBlock() ||
      !isa<func::ReturnOp>(function.front().back()))
    return llvm::createStringError("must be a one-block function of type " +
                                   textOf(type));
  for (Operation &op : function.front().without_terminator()) {
    if (!ruleFor(op))
      return llvm::createStringError("cannot use '" +
                                     op.getName().getStringRef() + "'");
    if (Type result = op.getResult(0).getType(); !isSupported(result))
      return llvm::createStringError("cannot use the type " + textOf(result));
  }
  parsed->hash = llvm::xxh3_64bits(text);
  UserFunction result;
  result.parsed = parsed;
  return result;
}

uint64_t UserFunction::hash() const { return parsed->hash; }

Expr UserFunction::operator()(const Layout &layout,
                              ArrayRef<Expr> arguments) const {
  Block &body = parsed->op.get()->getRegion(0).front();
  DenseMap<Value, Expr> values;
  for (auto [argument, value] : llvm::zip_equal(body.getArguments(), arguments))
    values[argument] = value;
  for (Operation &op : body.without_terminator()) {
    Step step{arguments.front().emitter(), layout, &op, {}};
    int64_t lanes = 1;
    for (Value operand : op.getOperands())
      lanes = std::max(lanes, values.at(operand).lanes());
    for (Value operand : op.getOperands())
      step.operands.push_back(values.at(operand).broadcast(lanes));
    values[op.getResult(0)] = ruleFor(op)->emit(step);
  }
  return values.at(body.getTerminator()->getOperand(0));
}

Range UserFunction::range(const Layout &layout,
                          ArrayRef<Range> arguments) const {
  Emitter &emit = arguments.front().least.emitter();
  Type i64 = emit.getI64Type();
  Block &body = parsed->op.get()->getRegion(0).front();
  // A float has no entry.
  DenseMap<Value, Range> ranges;
  for (auto [argument, range] : llvm::zip_equal(body.getArguments(), arguments))
    ranges[argument] = {range.least.to(i64), range.greatest.to(i64)};
  for (Operation &op : body.without_terminator()) {
    if (op.getResult(0).getType().isF32())
      continue;
    SmallVector<Range> operands;
    for (Value operand : op.getOperands())
      operands.push_back(ranges.lookup(operand));
    ranges[op.getResult(0)] = rangeOf({emit, layout, &op, {}}, operands);
  }
  return ranges.at(body.getTerminator()->getOperand(0));
}

} // namespace meshattn::kernels
