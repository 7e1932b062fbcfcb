#include "Kernels/Common/Elementwise.h"

#include "Kernels/Common/Elementary.h"
#include "Kernels/Common/Parallel.h"
#include "Kernels/Common/UserFunction.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

class Combine final : public ParallelKernel {
public:
  Combine(Type type, bool sums)
      : ParallelKernel(llvm::divideCeil(type.getIntOrFloatBitWidth(), 8)),
        type(type), sums(sums) {}
  std::string name() const override {
    return llvm::formatv("combine_{0}_{1}", sums ? "sum" : "max", type);
  }
  std::vector<Parameter> parameters() const override {
    return signature({"source"}, {"target"}, {"count", "blocks"});
  }
  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return integer("blocks");
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["count"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("count");
  }
  std::optional<Expr> chosenBlocks(const Arguments &arguments) const override {
    return arguments["blocks"];
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    // A bool takes a byte, and either reduction of bools is "or".
    bool isBool = type.isInteger(1);
    Type stored = isBool ? emit.getI8Type() : type;
    Type wide = type.isFloat() ? emit.getF32Type() : stored;
    Pointer source = arguments.buffer("source", stored);
    Pointer target = arguments.buffer("target", stored);
    span.forEachVector([&](Expr item, int64_t lanes) {
      Expr left = target.load(item, lanes).to(wide);
      Expr right = source.load(item, lanes).to(wide);
      Expr result = sums && !isBool ? left + right : greater(left, right);
      target.store(item, result.to(stored));
    });
  }

  Expr greater(Expr left, Expr right) const {
    return type.isFloat() ? elementary::greater(left, right) : max(left, right);
  }

  Type type;
  bool sums;
};

/// The bytes that one call of a function reads and writes.
int64_t bytesOf(FunctionType type) {
  unsigned bits = type.getResult(0).getIntOrFloatBitWidth();
  for (Type input : type.getInputs())
    bits += input.getIntOrFloatBitWidth();
  return bits / 8;
}

class Elementwise final : public ParallelKernel {
public:
  Elementwise(UserFunction function, FunctionType type)
      : ParallelKernel(bytesOf(type)), function(std::move(function)),
        type(type) {}
  std::string name() const override {
    return llvm::formatv("elementwise_{0:x-16}", function.hash());
  }
  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = signature({}, {"target"}, {"count"});
    for (unsigned number = 0; number < type.getNumInputs(); ++number)
      all.insert(all.begin() + number, {input(number), Parameter::Kind::Input});
    return all;
  }

private:
  static std::string input(size_t number) {
    return "in" + std::to_string(number);
  }
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["count"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("count");
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    Pointer target = arguments.buffer("target", type.getResult(0));
    span.forEachVector([&](Expr item, int64_t lanes) {
      Exprs given;
      for (auto [number, element] : llvm::enumerate(type.getInputs()))
        given.push_back(
            arguments.buffer(input(number), element).load(item, lanes));
      target.store(
          item, function.evaluate(emit, span.layout(), given).broadcast(lanes));
    });
  }

  UserFunction function;
  FunctionType type;
};

} // namespace

std::unique_ptr<Kernel> getCombine(DictionaryAttr descriptor,
                                   ErrorEmitter emitError) {
  auto isElement = [](Type type) {
    return isKernelFloat(type) ||
           llvm::any_of(std::array{1, 8, 32, 64}, [&](unsigned width) {
             return type.isSignlessInteger(width);
           });
  };
  auto type = descriptor.getAs<TypeAttr>("type");
  if (!type || !isElement(type.getValue())) {
    emitError() << "kernel " << descriptor
                << " needs a 'type' of f32, f16, bf16, i1, i8, i32 or i64";
    return nullptr;
  }
  auto reduction = descriptor.getAs<StringAttr>("reduction");
  if (!reduction || (reduction != "sum" && reduction != "max")) {
    emitError() << "kernel " << descriptor
                << R"( needs a 'reduction' of "sum" or "max")";
    return nullptr;
  }
  return std::make_unique<Combine>(type.getValue(), reduction == "sum");
}

std::unique_ptr<Kernel> getElementwise(DictionaryAttr descriptor,
                                       ErrorEmitter emitError) {
  auto refuse = [&](const Twine &cause) {
    emitError() << "an elementwise kernel's 'function' " << cause;
    return nullptr;
  };
  auto text = descriptor.getAs<StringAttr>("function");
  if (!text)
    return refuse("must be a string");
  llvm::Expected<UserFunction> function = UserFunction::parse(text);
  if (!function)
    return refuse(llvm::toString(function.takeError()));
  FunctionType type = function->type(descriptor.getContext());
  if (!llvm::all_of(type.getInputs(), isKernelFloat) ||
      !isKernelFloat(type.getResult(0)))
    return refuse("must take and return f32, f16 or bf16");
  return std::make_unique<Elementwise>(*function, type);
}

} // namespace meshattn::kernels
