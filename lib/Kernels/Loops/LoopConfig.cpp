#include "Kernels/Loops/LoopConfig.h"

#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// A GPU passes 4 KiB to a kernel.
constexpr size_t kMostParameters = 512;

using Shape = LoopConfig::Shape;

template <typename Op>
LoopConfig read(Op op) {
  LoopConfig config{.function = UserFunction(op.getFunction()),
                    .isWide = op.getWide()};
  config.loops = config.kept = op.getKept();
  if constexpr (!std::is_same_v<Op, MapOp>) {
    config.shape = isa<RowReduceOp>(*op) ? Shape::Rows : Shape::Columns;
    config.reduction = op.getReduction();
    config.loops += op.getReduced();
    config.isSplit = op.getSplit();
  }
  LoopConfig::Stream target{
      "target", op.getScatters() ? Access::Strided : Access::Contiguous,
      op.getType()};
  for (auto [number, letter, element] :
       llvm::enumerate(op.getAccess(), op.getFunction().getArgumentTypes())) {
    LoopConfig::Stream own{"in" + std::to_string(number),
                           static_cast<Access>(letter), element};
    config.streams.push_back(own.access == Access::Target ? target : own);
  }
  config.streams.push_back(target);
  return config;
}

LogicalResult verifyLoops(auto op) {
  Region &function = op.getFunction();
  if (function.empty())
    return op.emitOpError() << "needs a function";
  if (failed(UserFunction::verify(function, "function")))
    return failure();
  Type target = op.getType(),
       result = UserFunction(function).result().getType();
  if (result != target && !(result.isFloat() && target.isFloat()))
    return op.emitOpError()
           << "has a function whose result is not of its 'type'";
  if (op.getAccess().size() != function.getNumArguments())
    return op.emitOpError() << "needs a letter of 'access' for each argument";
  for (auto [letter, type] :
       llvm::zip(op.getAccess(), function.getArgumentTypes())) {
    if (letter == 't' && (!isa<MapOp>(*op) || type != target))
      return op.emitOpError()
             << "can read its target only in a map, and as its 'type'";
    if (StringRef("iop").contains(letter) && !type.isInteger(64))
      return op.emitOpError() << "has a counter or a parameter that is no i64";
  }
  LoopConfig config = read(op);
  if (config.isSplit && config.vectorLoop() == 0)
    return op.emitOpError() << "cannot 'split' over its vector loop";
  if (config.parameters().size() > kMostParameters)
    return op.emitOpError()
           << "reads " << function.getNumArguments() << " values in "
           << config.loops << " loops, which takes more than the limit of "
           << kMostParameters << " parameters";
  return success();
}

} // namespace

LogicalResult MapOp::verifyRegions() { return verifyLoops(*this); }
LogicalResult ColumnReduceOp::verifyRegions() { return verifyLoops(*this); }
LogicalResult RowReduceOp::verifyRegions() { return verifyLoops(*this); }

LoopConfig LoopConfig::of(Declaration op) {
  return TypeSwitch<Operation *, LoopConfig>(op)
      .Case<MapOp, ColumnReduceOp, RowReduceOp>(
          [](auto op) { return read(op); });
}

std::string LoopConfig::name() const {
  const Stream &target = streams.back();
  std::string access;
  for (const Stream &stream : llvm::drop_end(streams))
    access += static_cast<char>(stream.name == target.name ? Access::Target
                                                           : stream.access);
  std::string identity = llvm::formatv(
      "{0} {1} {2} {3} {4} {5} {6} {7} {8}", function.hash(), access,
      shape == Shape::Map ? "" : stringifyReduction(reduction), target.element,
      kept, loops, isWide, isSplit, target.access == Access::Strided);
  constexpr std::array kKinds = {"map", "column_reduce", "row_reduce"};
  return llvm::formatv("{0}_{1:x-16}", kKinds[static_cast<size_t>(shape)],
                       llvm::xxh3_64bits(identity));
}

std::vector<Parameter> LoopConfig::parameters() const {
  using enum Parameter::Kind;
  std::vector<Parameter> buffers, integers;
  for (unsigned loop = 0; loop < loops; ++loop)
    integers.push_back({size(loop), Integer});
  for (const Stream &stream : streams) {
    bool isTarget = stream.name == streams.back().name;
    if (isTarget && &stream != &streams.back())
      continue;
    if (stream.isBuffer())
      buffers.push_back({stream.name, isTarget ? Output : Input});
    if (stream.access == Access::Parameter) {
      integers.push_back({stream.name, Integer});
      continue;
    }
    integers.push_back({stream.offset(), Integer});
    for (unsigned loop = 0; loop < (isTarget ? kept : loops); ++loop)
      integers.push_back({stream.stride(loop), Integer});
  }
  integers.push_back({"grain", Integer});
  if (isSplit)
    integers.push_back({"shortfall", Integer});
  llvm::append_range(buffers, integers);
  return buffers;
}

} // namespace meshattn::kernels
