#include "meshattn/Dialect/Tile/IR/Tile.h"

#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace meshattn;
using namespace meshattn::tile;

/// `(%argument: type, ...) { ... }`
static ParseResult parseBody(OpAsmParser &parser, Region &region,
                             ArrayAttr *names = nullptr) {
  SmallVector<OpAsmParser::Argument> given;
  if (parser.parseArgumentList(given, AsmParser::Delimiter::Paren,
                               /*allowType=*/true) ||
      parser.parseRegion(region, given))
    return failure();
  if (names)
    *names = parser.getBuilder().getStrArrayAttr(llvm::map_to_vector(
        given, [](const auto &one) { return one.ssaName.name.drop_front(); }));
  GridOp::ensureTerminator(region, parser.getBuilder(),
                           parser.getEncodedSourceLoc(parser.getNameLoc()));
  return success();
}

static void printBody(OpAsmPrinter &printer, Operation *, Region &region) {
  printer << "(";
  llvm::interleaveComma(region.getArguments(), printer, [&](BlockArgument one) {
    printer.printRegionArgument(one);
  });
  printer << ") ";
  printer.printRegion(region, /*printEntryBlockArgs=*/false,
                      region.front().back().getNumOperands() > 0);
}

/// A body whose arguments keep their names.
static ParseResult parseNamed(OpAsmParser &parser, ArrayAttr &names,
                              Region &region) {
  return parseBody(parser, region, &names);
}

static void printNamed(OpAsmPrinter &printer, Operation *op, ArrayAttr,
                       Region &region) {
  printBody(printer, op, region);
}

/// `[%index * %stride, ...]`
static ParseResult
parseTerms(OpAsmParser &parser,
           SmallVectorImpl<OpAsmParser::UnresolvedOperand> &indices,
           SmallVectorImpl<OpAsmParser::UnresolvedOperand> &strides) {
  return parser.parseCommaSeparatedList(
      AsmParser::Delimiter::Square, [&]() -> ParseResult {
        if (indices.size() > strides.size())
          return parser.emitError(parser.getCurrentLocation(),
                                  "only the last index may have no stride");
        return failure(parser.parseOperand(indices.emplace_back()) ||
                       (succeeded(parser.parseOptionalStar()) &&
                        parser.parseOperand(strides.emplace_back())));
      });
}

static void printTerms(OpAsmPrinter &printer, Operation *, ValueRange indices,
                       ValueRange strides) {
  printer << "[";
  llvm::interleaveComma(llvm::seq(indices.size()), printer, [&](size_t term) {
    printer << indices[term];
    if (term < strides.size())
      printer << " * " << strides[term];
  });
  printer << "]";
}

#include "meshattn/Dialect/Tile/IR/TileDialect.cpp.inc"
#include "meshattn/Dialect/Tile/IR/TileEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "meshattn/Dialect/Tile/IR/TileAttrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "meshattn/Dialect/Tile/IR/TileTypes.cpp.inc"
#define GET_OP_CLASSES
#include "meshattn/Dialect/Tile/IR/TileOps.cpp.inc"

void TileDialect::initialize() {
  addAttributes<LanesAttr, MmaAttr, ScratchAttr, SharedAttr>();
  addTypes<PointerType, TokensType>();
  addOperations<
#define GET_OP_LIST
#include "meshattn/Dialect/Tile/IR/TileOps.cpp.inc"
      >();
}

Shape tile::shapeOf(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type ? Shape{type.getDimSize(0), type.getDimSize(1)} : Shape{1, 1};
}

std::optional<Shape> tile::commonShape(ValueRange values) {
  Shape common = {1, 1};
  for (Value value : values)
    for (auto [side, own] : llvm::zip(common, shapeOf(value))) {
      if (side != 1 && own != 1 && side != own)
        return std::nullopt;
      side = own == 1 ? side : own;
    }
  return common;
}

Attribute tile::layoutOf(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type ? type.getEncoding() : Attribute();
}

std::pair<Shape, Shape> tile::sidesOf(DotOp op) {
  Shape left = shapeOf(op.getLeft()), right = shapeOf(op.getRight());
  bool turnsLeft = op.getLeftTransposed(), turnsRight = op.getRightTransposed();
  return {{left[turnsLeft], right[!turnsRight]},
          {left[!turnsLeft], right[turnsRight]}};
}

void KernelOp::getAsmBlockArgumentNames(Region &region,
                                        OpAsmSetValueNameFn setName) {
  for (auto [argument, name] : llvm::zip(
           region.getArguments(), getNames().getAsValueRange<StringAttr>()))
    setName(argument, name);
}

static LogicalResult verifyRegion(Region &region, TypeRange takes,
                                  TypeRange yields) {
  Operation *op = region.getParentOp();
  if (!llvm::equal(region.getArgumentTypes(), takes))
    return op->emitOpError() << "needs a region that takes (" << takes << ")";
  if (!llvm::equal(region.front().back().getOperandTypes(), yields))
    return op->emitOpError() << "needs a region that yields (" << yields << ")";
  return success();
}

/// The region takes indices, `more`, and what is carried.
template <typename Loop>
static LogicalResult verifyLoop(Loop op, Type more) {
  ValueRange given = op.getRegion().getArguments();
  if (given.empty() || isMatrix(given[0]) ||
      !getElementTypeOrSelf(given[0]).isSignlessInteger())
    return op.emitOpError("needs a region that takes a row or a column of "
                          "indices first");
  if (!llvm::equal(op.getInits().getTypes(), op.getResultTypes()))
    return op.emitOpError("needs results of the types that it starts from");
  SmallVector<Type> takes = {given[0].getType()};
  if (more)
    takes.push_back(more);
  llvm::append_range(takes, op.getResultTypes());
  return verifyRegion(op.getRegion(), takes, op.getResultTypes());
}

LogicalResult GridOp::verifyRegions() {
  return verifyRegion(getRegion(), getOperandTypes(), {});
}

LogicalResult ForOp::verifyRegions() { return verifyLoop(*this, {}); }

LogicalResult ForVisibleOp::verifyRegions() {
  Builder types(getContext());
  Type i1 = types.getI1Type();
  if (failed(verifyRegion(getClassify(),
                          SmallVector<Type>(8, types.getI32Type()), {i1, i1})))
    return failure();
  return verifyLoop(*this, i1);
}

static LogicalResult verifyItem(Operation *op, Value item) {
  auto grid = op->getParentOfType<GridOp>();
  if (!grid ||
      !llvm::is_contained(grid.getBody()->getArguments().take_back(), item))
    return op->emitOpError("needs the last coordinate of a tile.grid");
  return success();
}

LogicalResult CopyOp::verify() { return verifyItem(*this, getItem()); }

LogicalResult AlongOp::verifyRegions() {
  ValueRange given = getBody()->getArguments();
  if (given.size() != 1 || shapeOf(given[0])[0] != 1 ||
      !getElementTypeOrSelf(given[0]).isInteger(64))
    return emitOpError("needs a region that takes an i64, or a row of them");
  return verifyItem(*this, getItem());
}

LogicalResult VisitOp::verifyRegions() {
  Type i64 = getType();
  return failure(
      failed(verifyRegion(getTest(), i64, IntegerType::get(getContext(), 1))) ||
      failed(verifyRegion(getRegion(), {i64, i64}, {})));
}

LogicalResult ApplyOp::verifyRegions() {
  return verifyRegion(getRegion(), getOperandTypes(), getResultTypes());
}

SmallVector<Type> tile::elementsOf(ValueRange tiles) {
  return llvm::map_to_vector(
      tiles, [](Value tile) { return getElementTypeOrSelf(tile); });
}

LogicalResult MapOp::verifyRegions() {
  std::optional shape = commonShape(getInputs());
  if (!shape || getInputs().empty() || getResults().empty() ||
      llvm::any_of(getResults(), [&](Value v) { return shapeOf(v) != shape; }))
    return emitOpError("needs tiles that broadcast to its results' shape");
  Attribute layout = layoutOf(getResult(0));
  for (Value input : llvm::make_filter_range(getInputs(), isMatrix))
    if (layoutOf(input) != layout ||
        isa_and_present<ScratchAttr, SharedAttr>(layout))
      return emitOpError() << "needs one layout in registers, but has "
                           << input.getType() << "; add a tile.convert";
  return verifyRegion(getRegion(), elementsOf(getInputs()),
                      elementsOf(getResults()));
}

/// Takes in a map of the same block whose only use this is, so that the two run
/// an element at a time. A map that only passes tiles on goes.
LogicalResult MapOp::canonicalize(MapOp op, PatternRewriter &rewriter) {
  Block *body = op.getBody();
  if (llvm::equal(body->back().getOperands(), body->getArguments()) &&
      llvm::equal(op.getOperandTypes(), op.getResultTypes())) {
    rewriter.replaceOp(op, op.getInputs());
    return success();
  }
  for (OpOperand &use : op->getOpOperands()) {
    auto before = use.get().getDefiningOp<MapOp>();
    if (!before || !before->hasOneUse() || before->getNextNode() != op ||
        shapeOf(use.get()) != shapeOf(op.getResult(0)))
      continue;
    unsigned place = use.getOperandNumber();
    Operation *yield = before.getBody()->getTerminator();
    unsigned result = cast<OpResult>(use.get()).getResultNumber();
    rewriter.modifyOpInPlace(op, [&] {
      SmallVector<Value> arguments;
      for (Type type : elementsOf(before.getInputs()))
        arguments.push_back(body->addArgument(type, op.getLoc()));
      rewriter.inlineBlockBefore(before.getBody(), &body->front(), arguments);
      rewriter.replaceAllUsesWith(body->getArgument(place),
                                  yield->getOperand(result));
      body->eraseArgument(place);
      op.getInputsMutable().erase(place);
      op.getInputsMutable().append(before.getInputs());
    });
    rewriter.eraseOp(yield);
    rewriter.eraseOp(before);
    return success();
  }
  return failure();
}

LogicalResult DotOp::verify() {
  auto [shape, depths] = sidesOf(*this);
  if (depths[0] != depths[1] || shape != shapeOf(getResult()))
    return emitOpError() << "cannot multiply " << getLeft().getType() << " by "
                         << getRight().getType() << " to give " << getType();
  if (!getType().getElementType().isF32() ||
      (getSum() && getSum().getType() != getType()))
    return emitOpError("needs a sum and a result of one f32 type");
  if (getDecay() && (!getSum() || shapeOf(getDecay()) != Shape{shape[0], 1}))
    return emitOpError("needs a sum to decay, and a factor for each row");
  return success();
}

LogicalResult ReduceOp::verify() {
  if (isMatrix(getResult()) ||
      commonShape({getInput(), getResult()}) != shapeOf(getInput()))
    return emitOpError() << "cannot reduce " << getInput().getType() << " to "
                         << getType();
  if (getTotal() ? getTotal().getType() != getType() : bool(getDecay()))
    return emitOpError("needs a total of its result's type");
  return success();
}

LogicalResult ReadOp::verify() {
  if (commonShape(getIndices()) != shapeOf(getResult()))
    return emitOpError("needs indices that broadcast to its result's shape");
  return success();
}

OpFoldResult ConvertOp::fold(FoldAdaptor) {
  if (auto before = getInput().getDefiningOp<ConvertOp>()) {
    setOperand(before.getInput());
    return getResult();
  }
  return getInput().getType() == getType() ? getInput() : OpFoldResult();
}

OpFoldResult OffsetOp::fold(FoldAdaptor) {
  return matchPattern(getCount(), m_Zero()) ? getBase() : OpFoldResult();
}
