#include "Target/Attention.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/Regex.h"

using namespace mlir;

namespace meshattn::kernels {

/// What `op` takes, in a word, if a schedule relies on that: a buffer, a count,
/// zeros, a loop's argument, or what another of the schedule's ops gave.
static std::string linkOf(tile::KernelOp program, Operation *op, Value value) {
  if (auto convert = value.getDefiningOp<tile::ConvertOp>())
    value = convert.getInput();
  if (auto splat = value.getDefiningOp<tile::SplatOp>())
    return matchPattern(splat.getValue(), m_PosZeroFloat()) ? " 0" : "";
  if (Operation *source = value.getDefiningOp())
    return isa<tile::LoadOp, tile::DotOp, tile::ReduceOp>(source)
               ? " " + source->getName().stripDialect().str()
               : "";
  auto argument = cast<BlockArgument>(value);
  unsigned number = argument.getArgNumber();
  if (argument.getOwner() != program.getBody())
    return tile::isTile(value) ? " %" + std::to_string(number) : "";
  if (!isa<tile::PointerType>(value.getType()) &&
      !isa<tile::GridOp, tile::ForOp>(op))
    return "";
  return " " + cast<StringAttr>(program.getNames()[number]).str();
}

/// The ops that a schedule stands in for, or that it must run in their place.
static std::string outlineOf(tile::KernelOp program) {
  using namespace tile;
  std::string text;
  program.walk([&](Operation *op, const WalkStage &stage) {
    bool isLoop =
        isa<GridOp, ForOp, ForVisibleOp>(op) ||
        (isa<scf::ForOp>(op) && llvm::any_of(op->getResults(), isTile));
    if (isLoop && stage.isAfterAllRegions()) {
      for (Value carried : op->getRegion(0).front().back().getOperands())
        text += linkOf(program, op, carried);
      text += "}";
    }
    if (!stage.isBeforeAllRegions() ||
        (!isLoop && !isa<LoadOp, DotOp, ReduceOp, StoreOp>(op) &&
         !hasSingleEffect<MemoryEffects::Write>(op)))
      return;
    text += op->getName().stripDialect();
    for (NamedAttribute flag : op->getAttrDictionary())
      if (isa<UnitAttr>(flag.getValue()))
        text += "." + flag.getName().str();
    if (auto reduce = dyn_cast<ReduceOp>(op))
      text += "." + stringifyEnum(reduce.getCombiner()).str();
    for (Value operand : op->getOperands())
      text += isa<WriteOp, AddOp>(op) ? "" : linkOf(program, op, operand);
    text += isLoop ? "{" : ";";
  });
  return text;
}

LogicalResult AttentionProgram::require(StringRef pass,
                                        const std::string &outline,
                                        function_ref<bool()> isRight) const {
  auto isOf = [](tile::LoadOp load, int64_t width, Type element) {
    return load.getIndices().size() >= 3 && tile::shapeOf(load)[1] == width &&
           load.getType().getElementType() == element;
  };
  std::string own = outlineOf(op);
  // Braces and dots stand for themselves.
  std::string pattern = "^";
  for (char letter : outline)
    pattern += StringRef("{}.").contains(letter) ? std::string{'[', letter, ']'}
                                                 : std::string{letter};
  if (llvm::Regex(pattern + "$").match(own) && isOf(q, headSize, type) &&
      isOf(k, headSize, stored) && isOf(v, valueSize, stored) && isRight())
    return success();
  InFlightDiagnostic error =
      op->emitOpError("does not have the loops, loads and products of the ")
      << pass << " pass that its work states";
  error.attachNote() << "it has " << own;
  error.attachNote() << "its schedule takes " << outline;
  return error;
}

} // namespace meshattn::kernels
