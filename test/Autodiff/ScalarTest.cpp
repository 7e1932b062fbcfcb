// Each derivative rule against central differences, in an interpreter on f64.

#include "meshattn/Autodiff/Scalar.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>

using namespace mlir;
using testing::ElementsAre;

namespace {

using Numbers = std::vector<double>;
using Meanings = std::map<std::string, double (*)(const Numbers &)>;
#define IS(...) [](const Numbers &v) -> double { return __VA_ARGS__; }

const Meanings kUnary = {
    {"arith.negf", IS(-v[0])},
    {"math.absf", IS(std::abs(v[0]))},
    {"math.sqrt", IS(std::sqrt(v[0]))},
    {"math.rsqrt", IS(1 / std::sqrt(v[0]))},
    {"math.cbrt", IS(std::cbrt(v[0]))},
    {"math.exp", IS(std::exp(v[0]))},
    {"math.exp2", IS(std::exp2(v[0]))},
    {"math.expm1", IS(std::expm1(v[0]))},
    {"math.log", IS(std::log(v[0]))},
    {"math.log2", IS(std::log2(v[0]))},
    {"math.log10", IS(std::log10(v[0]))},
    {"math.log1p", IS(std::log1p(v[0]))},
    {"math.sin", IS(std::sin(v[0]))},
    {"math.cos", IS(std::cos(v[0]))},
    {"math.tan", IS(std::tan(v[0]))},
    {"math.asin", IS(std::asin(v[0]))},
    {"math.acos", IS(std::acos(v[0]))},
    {"math.atan", IS(std::atan(v[0]))},
    {"math.sinh", IS(std::sinh(v[0]))},
    {"math.cosh", IS(std::cosh(v[0]))},
    {"math.tanh", IS(std::tanh(v[0]))},
    {"math.erf", IS(std::erf(v[0]))},
    {"math.erfc", IS(std::erfc(v[0]))},
    {"math.floor", IS(std::floor(v[0]))},
    {"math.ceil", IS(std::ceil(v[0]))},
    {"math.round", IS(std::round(v[0]))},
    {"math.roundeven", IS(std::nearbyint(v[0]))},
    {"math.trunc", IS(std::trunc(v[0]))},
};

const Meanings kBinary = {
    {"arith.addf", IS(v[0] + v[1])},
    {"arith.subf", IS(v[0] - v[1])},
    {"arith.mulf", IS(v[0] * v[1])},
    {"arith.divf", IS(v[0] / v[1])},
    {"arith.remf", IS(std::fmod(v[0], v[1]))},
    {"arith.maximumf", IS(std::max(v[0], v[1]))},
    {"arith.minimumf", IS(std::min(v[0], v[1]))},
    {"arith.maxnumf", IS(std::fmax(v[0], v[1]))},
    {"arith.minnumf", IS(std::fmin(v[0], v[1]))},
    {"math.powf", IS(std::pow(v[0], v[1]))},
    {"math.atan2", IS(std::atan2(v[0], v[1]))},
};

/// Casts do not round here, so that differences stay accurate.
const Meanings kOthers = {
    {"math.fma", IS(std::fma(v[0], v[1], v[2]))},
    {"math.fpowi", IS(std::pow(v[0], v[1]))},
    {"arith.select", IS(v[0] != 0 ? v[1] : v[2])},
    {"arith.extf", IS(v[0])},
    {"arith.truncf", IS(v[0])},
    {"arith.sitofp", IS(v[0])},
    {"arith.fptosi", IS(std::trunc(v[0]))},
    {"arith.subi", IS(v[0] - v[1])},
    {"arith.andi", IS(v[0] != 0 && v[1] != 0)},
    {"arith.ori", IS(v[0] != 0 || v[1] != 0)},
    {"arith.xori", IS((v[0] != 0) != (v[1] != 0))},
};

double interpret(Operation &op, const Numbers &operands) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (auto real = dyn_cast<FloatAttr>(constant.getValue()))
      return real.getValueAsDouble();
    return cast<IntegerAttr>(constant.getValue()).getValue().getSExtValue();
  }
  if (auto test = dyn_cast<arith::CmpFOp>(op))
    return arith::applyCmpPredicate(test.getPredicate(), APFloat(operands[0]),
                                    APFloat(operands[1]));
  std::string name = op.getName().getStringRef().str();
  for (const Meanings *meanings : {&kUnary, &kBinary})
    if (meanings->contains(name))
      return meanings->at(name)(operands);
  return kOthers.at(name)(operands);
}

/// Defines %r from %x, %y and %zero, all of type !t.
class Function {
public:
  explicit Function(const std::string &body, const std::string &type = "f64") {
    context.loadDialect<arith::ArithDialect, func::FuncDialect,
                        math::MathDialect, scf::SCFDialect>();
    ScopedDiagnosticHandler handler(
        &context, [&](Diagnostic &diagnostic) { error += diagnostic.str(); });
    module = parseSourceString<ModuleOp>(
        "!t = " + type + " func.func @f(%x: !t, %y: !t, %g: !t) -> !t { " +
            "%zero = arith.constant 0.0 : !t " + body + " return %r : !t }",
        &context);
    if (!module)
      return;
    op = cast<func::FuncOp>(module->getBody()->front());
    Block &block = op.front();
    auto builder = OpBuilder::atBlockTerminator(&block);
    FailureOr<SmallVector<Value>> found = meshattn::autodiff::pullBack(
        builder, block.getArguments().take_front(2), block.back().getOperands(),
        block.getArgument(2));
    if (succeeded(found) && succeeded(verify(op)))
      cotangents = *found;
  }

  /// The cotangents of x and y, if that of the result is `g`.
  Numbers slopes(double x, double y, double g = 1) {
    EXPECT_EQ(error, "");
    Numbers result;
    for (Value cotangent : cotangents)
      result.push_back(evaluate(cotangent, x, y, g));
    return result;
  }

  /// Checks wherever on a grid the function is a number.
  void checkAgainstDifferences() {
    constexpr double kStep = 1e-6, kCotangent = -1.7;
    ASSERT_EQ(error, "");
    auto at = [&](double x, double y) {
      return evaluate(op.front().back().getOperand(0), x, y, 0);
    };
    int checked = 0;
    for (double x : {-2.3, -0.61, 0.13, 0.83, 3.7}) {
      for (double y : {-1.9, 0.39, 2.9}) {
        if (std::isnan(at(x, y)))
          continue;
        Numbers rises = {at(x + kStep, y) - at(x - kStep, y),
                         at(x, y + kStep) - at(x, y - kStep)};
        for (auto [slope, rise] :
             llvm::zip_equal(slopes(x, y, kCotangent), rises)) {
          double expected = kCotangent * rise / (2 * kStep);
          EXPECT_NEAR(slope, expected, 1e-7 * std::max(1.0, std::abs(expected)))
              << "at " << x << ", " << y;
        }
        ++checked;
      }
    }
    EXPECT_GE(checked, 6);
  }

  std::string error;

private:
  double evaluate(Value wanted, double x, double y, double g) {
    DenseMap<Value, double> values;
    for (auto [argument, value] :
         llvm::zip(op.getArguments(), Numbers{x, y, g}))
      values[argument] = value;
    for (Operation &step : op.front().without_terminator()) {
      Numbers operands;
      for (Value operand : step.getOperands())
        operands.push_back(values.at(operand));
      values[step.getResult(0)] = interpret(step, operands);
    }
    return values.at(wanted);
  }

  MLIRContext context{MLIRContext::Threading::DISABLED};
  OwningOpRef<ModuleOp> module;
  func::FuncOp op;
  SmallVector<Value> cotangents;
};

std::vector<std::string> bodies() {
  std::vector<std::string> all = {
      "%r = math.fma %x, %y, %x : !t",
      "%n = arith.constant -3 : i32 %r = math.fpowi %x, %n : !t, i32",
      "%c = arith.cmpf olt, %x, %y : !t %r = arith.select %c, %x, %y : !t",
      ("%n = arith.fptosi %x : !t to i32 %w = arith.sitofp %n : i32 to !t "
       "%r = arith.mulf %w, %x : !t"),
      // One value reaches the result by three paths, two of them guarded.
      ("%s = math.sin %x : !t %m = arith.maxnumf %s, %y : !t "
       "%n = arith.minnumf %s, %zero : !t %r = math.fma %m, %n, %s : !t")};
  for (const auto &entry : kUnary)
    all.push_back("%r = " + entry.first + " %x : !t");
  for (const auto &entry : kBinary)
    all.push_back("%r = " + entry.first + " %x, %y : !t");
  return all;
}

TEST(ScalarRules, MatchDifferences) {
  for (const std::string &body : bodies()) {
    SCOPED_TRACE(body);
    Function(body).checkAgainstDifferences();
  }
}

TEST(ScalarRules, TakeAnyFloatType) {
  for (const char *type : {"f32", "f16", "bf16"})
    for (const std::string &body : bodies())
      EXPECT_EQ(Function(body, type).error, "") << body;
  Function("%a = arith.truncf %x : !t to f16 %b = arith.mulf %a, %a : f16 "
           "%r = arith.extf %b : f16 to !t")
      .checkAgainstDifferences();
}

TEST(ScalarRules, NothingComesFromTheBranchNotTaken) {
  Function guarded(
      "%c = arith.cmpf ogt, %x, %zero : !t %s = math.sqrt %x : !t "
      "%p = arith.mulf %s, %y : !t %r = arith.select %c, %p, %x : !t");
  EXPECT_THAT(guarded.slopes(-1, 3), ElementsAre(1, 0));
  EXPECT_THAT(guarded.slopes(0, 3), ElementsAre(1, 0));
  EXPECT_THAT(guarded.slopes(4, 3), ElementsAre(0.75, 2));

  // Both uses of the logarithm are guarded, and one twice over.
  Function nested(
      "%l = math.log %x : !t %m = arith.maxnumf %l, %y : !t "
      "%c = arith.cmpf ogt, %x, %zero : !t %n = arith.select %c, %l, %m : !t "
      "%r = arith.minnumf %n, %zero : !t");
  EXPECT_THAT(nested.slopes(0, -2), ElementsAre(0, 1));
  EXPECT_THAT(nested.slopes(-1, 2), ElementsAre(0, 0));
  EXPECT_THAT(nested.slopes(0.5, 2), ElementsAre(2, 0));

  Function clamped("%m = arith.maximumf %x, %zero : !t %r = math.sqrt %m : !t");
  EXPECT_THAT(clamped.slopes(-1, 0), ElementsAre(0, 0));
}

TEST(ScalarRules, Corners) {
  EXPECT_THAT(Function("%r = arith.maximumf %x, %y : !t").slopes(2, 2),
              ElementsAre(0.5, 0.5));
  EXPECT_THAT(Function("%r = math.absf %x : !t").slopes(0, 0),
              ElementsAre(0, 0));
  Function power("%r = math.powf %x, %y : !t");
  EXPECT_THAT(power.slopes(0, 0), ElementsAre(0, 0));
  EXPECT_THAT(power.slopes(0, 1), ElementsAre(1, 0));
  EXPECT_THAT(power.slopes(0, 2), ElementsAre(0, 0));
  EXPECT_EQ(power.slopes(-3, 2)[0], -6);
  EXPECT_THAT(
      Function("%n = arith.constant 0 : i32 %r = math.fpowi %x, %n : !t, i32")
          .slopes(0, 0),
      ElementsAre(0, 0));
}

TEST(ScalarRules, RefuseWhatTheyCannotDifferentiate) {
  EXPECT_EQ(Function("%r = math.acosh %x : !t").error,
            "'math.acosh' op has no derivative rule");
  EXPECT_EQ(Function("%i = arith.bitcast %x : !t to i64 "
                     "%r = arith.bitcast %i : i64 to !t")
                .error,
            "'arith.bitcast' op has no derivative rule");
  EXPECT_EQ(Function("%i = arith.bitcast %x : !t to i64 "
                     "%r = math.fpowi %y, %i : !t, i64")
                .error,
            "'math.fpowi' op cannot be differentiated through 'i64'");
  EXPECT_EQ(
      Function("%r = scf.execute_region -> !t { scf.yield %x : !t }").error,
      "'scf.execute_region' op has no derivative rule");
  // An op that does not lie between an input and the result needs no rule.
  EXPECT_EQ(Function("%c = math.acosh %zero : !t %unused = math.acosh %x : !t "
                     "%r = arith.mulf %c, %x : !t")
                .error,
            "");
}

} // namespace
