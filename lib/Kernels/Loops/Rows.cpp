// A norm or a softmax goes over each row several times. Here one item does so,
// and finds its row in the cache after the first:
//
//   for each row
//     for each stage       a total along the row, or a value for all of it
//     for each element     the stages that give elements
//
// A stage's function takes the inputs, and then the totals and values so far.

#include "Kernels/Loops/Streams.h"
#include "Kernels/UserFunction.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

Stage stageOf(char letter) { return static_cast<Stage>(llvm::toLower(letter)); }

Type resultOf(Region &function) {
  return function.front().back().getOperand(0).getType();
}

class Rows : Streams {
public:
  explicit Rows(RowsOp op)
      : Streams(op.getKept(), 1, /*isAlongRows=*/true, op.getWide()), op(op) {
    addInputs(op.getAccess(), op.getStage0().getArgumentTypes());
    for (auto [number, letter] : llvm::enumerate(op.getStages()))
      if (llvm::isUpper(letter))
        streams.push_back({"target" + std::to_string(streams.size() - inputs),
                           Access::Contiguous, resultOf(op->getRegion(number)),
                           kept});
  }

  std::string name() const {
    std::string identity = llvm::formatv("{0} {1} {2} {3}", op.getAccess(),
                                         op.getStages(), kept, op.getWide());
    for (size_t number : llvm::seq(op.getStages().size()))
      identity += " " + std::to_string(hashFunction(op->getRegion(number)));
    return llvm::formatv("rows_{0:x-16}", llvm::xxh3_64bits(identity));
  }

  Kernel kernel() const {
    auto own = std::make_shared<Rows>(*this);
    return {std::bind_front(&Rows::name, own), parameters(/*isSplit=*/false),
            work(op.getContext()), extents(),
            std::bind_front(&Rows::build, own)};
  }

  static LogicalResult verify(RowsOp op);

private:
  void build(const Arguments &arguments, ArrayRef<Expr> point) const {
    Turn turn = start(arguments, point);
    Point{point}.forEach(
        [&](Expr item) { runStages(advance(turn, kept - 1, item)); });
  }
  void runStages(const Turn &turn) const;
  Expr valueOf(const Turn &turn, Stage stage, Region &function,
               Exprs known) const;

  mutable RowsOp op;
};

/// Of a stage that has one for the row.
Expr Rows::valueOf(const Turn &turn, Stage stage, Region &function,
                   Exprs known) const {
  Emitter &emit = turn.arguments->emitter();
  // It reads no input that varies, so any value stands for one.
  if (stage == Stage::Row) {
    for (auto [value, stream] :
         llvm::zip(known, ArrayRef(streams).take_front(inputs)))
      if (stream.access == Access::Contiguous ||
          stream.access == Access::Strided)
        value = emit.constant(stream.stored(), 0);
    return apply(function, known, emit.i32(0));
  }
  using enum tile::Combiner;
  tile::Combiner combiner =
      stage == Stage::Sum ? Sum : (stage == Stage::Max ? Max : Product);
  Stream result{.element = resultOf(function)};
  Expr shares = accumulate(
      turn[sizeName(vectorLoop)],
      splatRow(identityOf(emit, combiner, result.element)),
      [&](Expr turns, Expr totals) {
        return apply(function, read(turn, known, turns), turns, totals,
                     combiner);
      },
      width);
  return result.decode(result.encode(reduce(combiner, shares)));
}

void Rows::runStages(const Turn &turn) const {
  Exprs known = enter(turn);
  // Each stage that gives elements, and its target.
  SmallVector<std::pair<Region *, size_t>> maps;
  size_t target = inputs;
  for (auto [letter, function] : llvm::zip(op.getStages(), op->getRegions())) {
    if (stageOf(letter) == Stage::Element) {
      maps.emplace_back(&function, target++);
      continue;
    }
    known.push_back(valueOf(turn, stageOf(letter), function, known));
    if (llvm::isUpper(letter))
      store(turn, target++, {}, known.back());
  }
  if (maps.empty())
    return;
  auto write = [&](Expr turns) {
    Exprs values = read(turn, known, turns);
    for (auto [function, number] : maps) {
      Exprs own(ArrayRef(values).take_front(function->getNumArguments()));
      store(turn, number, turns, apply(*function, own, turns));
    }
  };
  forTiles(tile::Side::Columns, turn[sizeName(vectorLoop)], write);
  Emitter &emit = turn.arguments->emitter();
  cast<tile::ForOp>(*std::prev(emit.getInsertionPoint())).setWidth(width);
}

LogicalResult Rows::verify(RowsOp op) {
  StringRef stages = op.getStages();
  if (stages.size() > kMostStages || llvm::none_of(stages, llvm::isUpper) ||
      stages.find_first_not_of("spmrSPMRE") != StringRef::npos)
    return op.emitOpError() << "needs as 'stages' at most " << kMostStages
                            << " of the letters spmrSPMRE, with a capital";
  SmallVector<Type> known(op.getStage0().getArgumentTypes());
  if (failed(verifyInputs(op, op.getAccess(), known)))
    return failure();
  for (size_t number : llvm::seq(kMostStages)) {
    Region &function = op->getRegion(number);
    if (function.empty() != (number >= stages.size()))
      return op.emitOpError() << "needs a function for each of its 'stages'";
    if (function.empty())
      continue;
    if (failed(verifyFunction(function, "stage")))
      return failure();
    Stage stage = stageOf(stages[number]);
    if (!llvm::equal(function.getArgumentTypes(), known))
      return op.emitOpError() << "needs stage " << number
                              << " to take the inputs, and then the totals and "
                                 "values of the stages before";
    for (auto [letter, input] :
         llvm::zip(op.getAccess(), function.getArguments()))
      if (stage == Stage::Row && StringRef("csi").contains(letter) &&
          !input.use_empty())
        return op.emitOpError() << "has one value a row in stage " << number
                                << ", which reads what varies along the row";
    if (stage != Stage::Element)
      known.push_back(resultOf(function));
  }
  return Rows(op).verifyParameters(op, /*isSplit=*/false);
}

} // namespace

LogicalResult RowsOp::verifyRegions() { return Rows::verify(*this); }
Kernel RowsOp::getKernel() { return Rows(*this).kernel(); }

} // namespace meshattn::kernels
