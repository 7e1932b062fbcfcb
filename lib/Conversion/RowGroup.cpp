#include "Conversion/RowGroup.h"

#include "Conversion/Term.h"
#include "Kernels/Loops/Loops.h"
#include "Loops/Split.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"

#include <deque>

using namespace mlir;

namespace meshattn {
namespace {

using kernels::Stage;
using loops::Nest;
using Source = Traversal::Source;

/// A shorter row would leave most of a vector empty.
constexpr int64_t kShortestRow = 12;
/// How far a group looks for its next member.
constexpr size_t kMostSkipped = 32;

/// Those of more than one turn, from `begin` up to `end`.
SmallVector<unsigned> loopsOf(const Nest &nest, unsigned begin, unsigned end) {
  return llvm::filter_to_vector(llvm::seq(begin, end), [&](unsigned loop) {
    return nest.sizes[loop] != 1;
  });
}

/// For an op that only reshapes and views read.
void eraseWithViews(Operation *op) {
  while (!op->use_empty())
    eraseWithViews(*op->user_begin());
  op->erase();
}

/// A nest whose strides are over its group's loops.
struct Member : Term {
  explicit Member(const Nest &nest) : Term(nest), nest(nest) {}

  Nest nest;
  Stage stage = Stage::Row;
  Strided target;
  /// For each source, the member that gives it, or null.
  SmallVector<Member *> givers;
};

class Group {
public:
  /// Gathers members from `first` on, if it reduces rows.
  Group(const Nest &first, function_ref<bool(const Nest &)> isApart);

  bool isWorthALaunch() const { return members.size() > 1; }
  /// Adds the ops that it erases to `replaced`.
  LogicalResult replace(KernelTable &table, DenseSet<Operation *> &replaced);

private:
  bool fit(Member &member) const;
  bool add(const Nest &nest);
  Member *memberOf(Operation *op) {
    auto found = llvm::find_if(
        members, [&](Member &member) { return member.nest.op == op; });
    return found == members.end() ? nullptr : &*found;
  }
  std::optional<size_t> numberOf(const Source &source) const;
  bool isReadOutside(Value tensor);
  void buildStage(Block &function, Member &member,
                  ArrayRef<Member *> earlier) const;

  /// Its last loop goes along a row.
  Traversal all;
  SmallVector<Type> inputTypes;
  std::deque<Member> members;
  size_t ops = 0;
  /// The other ops that need a member's result, and so must follow the launch.
  SetVector<Operation *> followers;
};

Group::Group(const Nest &first, function_ref<bool(const Nest &)> isApart) {
  for (unsigned loop : loopsOf(first, 0, first.rank()))
    all.sizes.push_back(first.sizes[loop]);
  all.rank = all.sizes.size();
  int64_t rows = std::max<int64_t>(productOf(all.sizes).typical(), 1);
  SmallVector<unsigned> along =
      loopsOf(first, first.rank(), first.sizes.size());
  if (along.size() != 1 || llvm::is_contained(first.sizes, 0))
    return;
  Size length = all.sizes.emplace_back(first.sizes[along.front()]);
  if (!length.isConstant() || length.fixed() < kShortestRow ||
      Traversal::splitsRows(rows, length.fixed()) || !add(first))
    return;
  size_t skipped = 0;
  for (Operation *op = first.op->getNextNode(); op && skipped < kMostSkipped;
       op = op->getNextNode(), ++skipped) {
    std::optional<Nest> nest = Nest::of(op);
    if (nest && !isApart(*nest) && add(*nest)) {
      skipped = 0;
      continue;
    }
    // Launches and collectives keep their order.
    if (!nest && !isReshape(op) && !isView(op) &&
        (op->getNumRegions() > 0 ||
         llvm::any_of(op->getOperandTypes(), llvm::IsaPred<TensorType>)))
      return;
    if (llvm::any_of(op->getOperands(), [&](Value operand) {
          Operation *giver = operand.getDefiningOp();
          return memberOf(giver) || followers.contains(giver);
        }))
      followers.insert(op);
  }
}

/// Finds its stage and its strides, if its loops are the group's.
bool Group::fit(Member &member) const {
  const Nest &nest = member.nest;
  SmallVector<unsigned> own = loopsOf(nest, 0, nest.sizes.size());
  size_t kept = loopsOf(nest, 0, nest.rank()).size();
  if (kept < all.rank || own.size() > all.sizes.size() ||
      (kept > all.rank && !nest.isMap()))
    return false;
  for (auto [loop, size] : llvm::zip(own, all.sizes))
    if (nest.sizes[loop] != size)
      return false;
  if (kept > all.rank)
    member.stage = Stage::Element;
  else if (own.size() > kept)
    member.stage = nest.combiner == loops::Combiner::Sum   ? Stage::Sum
                   : nest.combiner == loops::Combiner::Max ? Stage::Max
                                                           : Stage::Product;
  auto overGroup = [&](Strided &place) {
    Shape strides(all.sizes.size());
    for (auto [stride, loop] : llvm::zip(strides, own))
      stride = loop < place.strides.size() ? place.strides[loop] : 0;
    place.strides = strides;
    return strides.back() == 0 || strides.back() == 1;
  };
  member.target = Strided::dense(nest.result());
  overGroup(member.target);
  return llvm::all_of(member.sources,
                      [&](Source &source) { return overGroup(source.place); });
}

std::optional<size_t> Group::numberOf(const Source &source) const {
  for (auto [number, known] : llvm::enumerate(all.sources))
    if (known.kind == source.kind &&
        known.place.buffer == source.place.buffer &&
        known.place.isInStepWith(source.place, all.sizes))
      return number;
  return std::nullopt;
}

bool Group::add(const Nest &nest) {
  size_t own = nest.op->getRegion(0).front().getOperations().size();
  if (members.size() == kernels::kMostStages || ops + own > loops::kMostOps)
    return false;
  Member &member = members.emplace_back(nest);
  bool fits = fit(member), belongs = members.size() == 1;
  bool reduces = member.stage != Stage::Row && member.stage != Stage::Element;
  size_t inputs = all.sources.size();
  for (const Source &source :
       fits ? ArrayRef(member.sources) : ArrayRef<Source>()) {
    Operation *op = source.kind == Source::Kind::Tensor
                        ? beforeReshapes(source.place.buffer).getDefiningOp()
                        : nullptr;
    Member *giver = member.givers.emplace_back(memberOf(op));
    fits &= giver ? source.place.isInStepWith(giver->target, all.sizes)
                  : !followers.contains(op);
    bool isShared = !giver && numberOf(source);
    belongs |= giver || (reduces && isShared);
    inputs += !giver && !isShared;
  }
  if (!fits || !belongs || inputs > loops::kMostInputs) {
    members.pop_back();
    return false;
  }
  for (auto [source, giver, argument] :
       llvm::zip(member.sources, member.givers, member.function.getArguments()))
    if (!giver && !numberOf(source)) {
      all.sources.push_back(source);
      inputTypes.push_back(argument.getType());
    }
  ops += own;
  return true;
}

bool Group::isReadOutside(Value tensor) {
  return llvm::any_of(tensor.getUsers(), [&](Operation *user) {
    return isReshape(user) || isView(user) ? isReadOutside(user->getResult(0))
                                           : !memberOf(user);
  });
}

/// Elements that it needs of other members are computed again.
void Group::buildStage(Block &function, Member &member,
                       ArrayRef<Member *> earlier) const {
  ImplicitLocOpBuilder body(member.nest.op->getLoc(), member.nest.op);
  body.setInsertionPointToEnd(&function);
  for (Type type : inputTypes)
    function.addArgument(type, body.getLoc());
  DenseMap<Member *, Value> values;
  for (Member *other : earlier)
    values[other] = function.addArgument(
        other->function.back().getOperand(0).getType(), body.getLoc());
  auto build = [&](auto &self, Member &own) -> Value {
    if (Value known = values.lookup(&own))
      return known;
    Block &term = own.function;
    IRMapping mapping;
    for (auto [argument, source, giver] :
         llvm::zip(term.getArguments(), own.sources, own.givers))
      mapping.map(argument,
                  giver ? self(self, *giver)
                        : Value(function.getArgument(*numberOf(source))));
    for (Operation &op : llvm::drop_end(term))
      body.clone(op, mapping);
    return values[&own] = mapping.lookup(term.back().getOperand(0));
  };
  Value value = build(build, member);
  // A reduction of one term still starts from its identity.
  if (loops::Combiner combiner = member.nest.combiner;
      member.stage == Stage::Row && !member.nest.isMap())
    value =
        loops::combine(body, body.getLoc(), combiner,
                       arith::ConstantOp::create(
                           body, loops::identityOf(combiner, value.getType())),
                       value);
  func::ReturnOp::create(body, value);
}

LogicalResult Group::replace(KernelTable &table,
                             DenseSet<Operation *> &replaced) {
  Operation *last = members.back().nest.op;
  OpBuilder builder(last);
  auto buffers = llvm::map_to_vector(
      all.sources, [](const Source &source) { return source.place.buffer; });
  std::string stages;
  std::deque<Block> functions;
  SmallVector<Member *> earlier;
  SmallVector<Strided> targets;
  SmallVector<Value> stored;
  for (Member &member : members) {
    bool isStored = isReadOutside(member.nest.result());
    if (member.stage == Stage::Element && !isStored)
      continue;
    char letter = static_cast<char>(member.stage);
    stages += isStored ? llvm::toUpper(letter) : letter;
    buildStage(functions.emplace_back(), member, earlier);
    if (member.stage != Stage::Element)
      earlier.push_back(&member);
    if (!isStored)
      continue;
    stored.push_back(member.nest.result());
    targets.push_back(member.target);
    targets.back().buffer = createDestination(builder, stored.back(), buffers);
  }
  FailureOr<ValueRange> results = all.launchRows(
      table, last, stages, llvm::to_vector(llvm::make_pointer_range(functions)),
      targets);
  if (failed(results))
    return failure();
  for (Operation *op : llvm::reverse(followers))
    if (op->isBeforeInBlock(last))
      op->moveAfter(last);
  for (auto [old, result] : llvm::zip_equal(stored, *results))
    old.replaceAllUsesWith(result);
  for (Member &member : members)
    member.nest.op->dropAllReferences();
  for (Member &member : members) {
    replaced.insert(member.nest.op);
    eraseWithViews(member.nest.op);
  }
  return success();
}

} // namespace

LogicalResult convertRowGroups(KernelTable &table, Operation *root,
                               function_ref<bool(const Nest &)> isApart) {
  SmallVector<Operation *> nests;
  root->walk([&](linalg::GenericOp op) { nests.push_back(op); });
  DenseSet<Operation *> replaced;
  for (Operation *op : nests) {
    std::optional<Nest> nest =
        replaced.contains(op) ? std::nullopt : Nest::of(op);
    if (!nest || nest->isMap())
      continue;
    Group group(*nest, isApart);
    if (group.isWorthALaunch() && failed(group.replace(table, replaced)))
      return failure();
  }
  return success();
}

} // namespace meshattn
