#include "Kernels/Common/UserFunction.h"

#include "Kernels/Common/Elementary.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <cmath>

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

} // namespace meshattn::kernels
