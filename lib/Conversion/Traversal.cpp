#include "Conversion/Traversal.h"

#include "Kernels/Loops/Loops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>
#include <numeric>

using namespace mlir;

namespace meshattn {
namespace {

using kernels::Access;
using kernels::kWideTurns;
using Kind = Traversal::Source::Kind;

/// How many turns of a loop a CPU's vector holds.
constexpr int64_t kVectorTurns = 16;

/// When to reduce in parts, and into how many.
struct Splitting {
  /// The results that keep a large GPU busy.
  int64_t wantedResults;
  /// A part has enough terms to make storing its total cheap.
  int64_t leastTerms;
};
constexpr Splitting kRowSplitting = {1 << 12, 1024};
constexpr Splitting kColumnSplitting = {1 << 17, 32};
/// Fewer parts are not worth a second launch.
constexpr int64_t kLeastParts = 8;
/// A reduction over a run-time size is split as for this many terms. That costs
/// a short run one small launch, and without it a long one would use one core.
constexpr int64_t kLongestRun = 1 << 20;

int64_t partsOf(Splitting rule, int64_t results, int64_t terms) {
  return std::min(rule.wantedResults / results, terms / rule.leastTerms);
}

/// A transpose goes by strips of one vector, this long, so that few lines are
/// in use at once and each is used whole.
constexpr int64_t kStripLength = 256;
/// A CPU task takes a multiple of this many columns, or whole rows.
constexpr int64_t kLeastColumns = 256;

struct Loop {
  /// The loop over pieces of this many turns. The last may be short.
  Loop pieces(Size turns) const {
    return {ceilDiv(size, turns), stridesBy(turns)};
  }
  Shape stridesBy(Size turns) const {
    return llvm::map_to_vector<4>(strides,
                                  [&](Size stride) { return stride * turns; });
  }
  int64_t typical() const { return std::max<int64_t>(size.typical(), 1); }
  /// A choice that suits long runs costs short ones little, but not conversely.
  double ample() const {
    return static_cast<double>(
        std::max<int64_t>(typicalAtLeast(size, kStripLength), 1));
  }

  Size size;
  /// Each source's, and then the target's.
  Shape strides;
};

using Loops = SmallVector<Loop>;

/// At the typical sizes.
int64_t turnsOf(ArrayRef<Loop> loops) {
  int64_t turns = 1;
  for (const Loop &loop : loops)
    turns *= loop.typical();
  return turns;
}

/// Makes one loop of any two where one goes on just as the other ends.
void joinLoops(Loops &loops) {
  for (Loop &outer : loops) {
    for (Loop &inner : loops) {
      if (&outer == &inner || inner.stridesBy(inner.size) != outer.strides)
        continue;
      inner.size *= outer.size;
      loops.erase(&outer);
      return joinLoops(loops);
    }
  }
}

void moveToBack(Loops &loops, Loop *loop) {
  std::rotate(loop, loop + 1, loops.end());
}

class Schedule {
public:
  explicit Schedule(const Traversal &traversal)
      : sources(traversal.sources), combiner(traversal.combiner),
        target(traversal.target) {
    for (auto [number, size] : llvm::enumerate(traversal.sizes)) {
      Loop loop{size};
      for (const Traversal::Source &source : sources)
        loop.strides.push_back(
            source.kind == Kind::Parameter ? 0 : source.place.strides[number]);
      bool isKept = number < traversal.rank;
      loop.strides.push_back(isKept ? traversal.target.strides[number] : 0);
      if (size != 1)
        (isKept ? kept : reduced).push_back(loop);
    }
    joinLoops(kept);
    joinLoops(reduced);
    // A reduction of one term still starts from its identity.
    if (reduced.empty() && combiner != loops::Combiner::None)
      reduced.push_back(once());
    if (kept.empty())
      kept.push_back(once());
  }

  Value launch(KernelTable &table, Operation *origin, Block &function,
               int64_t longest) {
    chooseVectorLoop();
    if (reduced.empty()) {
      std::optional<Schedule> edge = tileTranspose();
      Value written = launchOnce(table, origin, function);
      if (!written || !edge)
        return written;
      edge->target.buffer = written;
      return edge->launchOnce(table, origin, function);
    }
    Traversal rest{.rank = static_cast<unsigned>(kept.size()),
                   .combiner = combiner,
                   .target = target};
    rest.target.strides.clear();
    for (const Loop &loop : kept) {
      rest.sizes.push_back(loop.size);
      rest.target.strides.push_back(loop.strides.back());
    }
    int64_t most = split(longest);
    skipEmptyRows();
    if (most == 0)
      return launchOnce(table, origin, function);

    // The parts' totals are dense, and the second launch combines them.
    auto sizes =
        llvm::map_to_vector(kept, [](const Loop &loop) { return loop.size; });
    for (auto [loop, stride] : llvm::zip_equal(kept, stridesOf(sizes)))
      loop.strides.back() = stride;
    Size results = productOf(rest.sizes);
    Size parts = productOf(ArrayRef(sizes).drop_back(rest.rank));
    OpBuilder builder(origin);
    Type element = getElementTypeOrSelf(target.buffer);
    if (element.isFloat())
      element = builder.getF32Type();
    target = {createDestination(builder, origin->getLoc(),
                                tensorOf({parts, results}, element))};
    Strided totals{launchOnce(table, origin, function), stridesOf(rest.sizes)};
    if (!totals.buffer)
      return {};
    totals.strides.push_back(results);
    rest.sizes.push_back(parts);
    rest.sources.push_back({Kind::Tensor, totals});
    Block identity;
    buildIdentity(identity, origin->getLoc(), element);
    return Schedule(rest).launch(table, origin, identity, most);
  }

  /// The last `targets` of the sources are written.
  FailureOr<ValueRange> launchRows(KernelTable &table, Operation *origin,
                                   StringRef stages,
                                   ArrayRef<Block *> functions,
                                   size_t targets) {
    isAlongRows = true;
    size_t inputs = sources.size() - targets;
    Launch launch(table, origin, "rows");
    launch.specialize("stages", StringAttr::get(origin->getContext(), stages));
    for (size_t stage : llvm::seq(kernels::kMostStages))
      launch.function(stage < functions.size() ? functions[stage] : nullptr);
    addInputs(launch, Builder(origin), inputs);
    for (size_t number : llvm::seq(targets))
      addTarget(launch, "target" + std::to_string(number), inputs + number);
    return launch.scalar("grain", grain()).build();
  }

private:
  /// A loop of one turn, along which every buffer may as well be contiguous.
  Loop once() const {
    Loop loop{1, Shape(sources.size() + 1)};
    for (auto [number, stride] : llvm::enumerate(loop.strides))
      stride = isInMemory(number) ? 1 : 0;
    return loop;
  }

  bool isInMemory(size_t stream) const {
    return stream == sources.size() || sources[stream].kind == Kind::Tensor ||
           sources[stream].kind == Kind::Target;
  }

  static bool isStrided(Size stride) { return stride != 0 && stride != 1; }

  /// About how many loads a term takes the time of, with `loop` in the lanes.
  double costAlong(const Loop &loop, bool isKept) const {
    constexpr double kStridedCost = 8, kRowCost = 8;
    auto costOf = [](Size stride) {
      return isStrided(stride) ? kStridedCost
                               : static_cast<double>(stride.fixed());
    };
    double terms = 1;
    for (const Loop &each : reduced)
      terms *= each.ample();
    double cost = 2 + (isKept ? costOf(loop.strides.back()) / terms : 0);
    for (size_t source = 0; source < sources.size(); ++source)
      if (isInMemory(source))
        cost += costOf(loop.strides[source]);
    cost *=
        std::ceil(loop.ample() / kVectorTurns) * kVectorTurns / loop.ample();
    return cost + (isKept ? 0 : kRowCost * kVectorTurns / terms);
  }

  void chooseVectorLoop() {
    Loop *best = &kept.back();
    double least = costAlong(*best, /*isKept=*/true);
    for (Loops *loops : {&kept, &reduced}) {
      for (Loop &loop : llvm::reverse(*loops)) {
        if (double cost = costAlong(loop, loops == &kept); cost < least) {
          least = cost;
          best = &loop;
          isAlongRows = loops == &reduced;
        }
      }
    }
    moveToBack(isAlongRows ? reduced : kept, best);
  }

  /// Where a buffer is strided along the vector loop and contiguous along
  /// another, makes a strip of those two the innermost loops. Gives what
  /// is left after the last whole strip, if that is known only at run time.
  std::optional<Schedule> tileTranspose() {
    auto crosses = [&](const Loop &loop) {
      return llvm::any_of(llvm::seq(loop.strides.size()), [&](size_t stream) {
        return isInMemory(stream) && loop.strides[stream] == 1 &&
               isStrided(kept.back().strides[stream]);
      });
    };
    Loop *across = llvm::find_if(kept, crosses);
    if (across == kept.end())
      return std::nullopt;
    std::rotate(across, across + 1, kept.end() - 1);
    std::optional<Schedule> edge;
    if (Size &size = kept.back().size;
        !size.isConstant() && !size.isMultipleOf(kVectorTurns)) {
      Size whole = size / kVectorTurns * kVectorTurns;
      edge.emplace(*this).skipTurns(whole);
      size = whole;
    }
    for (int64_t most : {kStripLength, kVectorTurns}) {
      Loop &loop = kept.end()[most == kStripLength ? -2 : -1];
      int64_t side = std::gcd(loop.size.factor(), most);
      if (side < kVectorTurns || side == loop.size)
        continue;
      Loop outer = loop.pieces(side);
      loop.size = side;
      kept.insert(kept.end() - 2, outer);
    }
    return edge;
  }

  /// Of the last kept loop.
  void skipTurns(Size turns) {
    Shape skipped = kept.back().stridesBy(turns);
    for (auto [source, elements] : llvm::zip(sources, skipped))
      source.place.offset += elements;
    target.offset += skipped.back();
    kept.back().size = kept.back().size - turns;
  }

  /// Turns the outermost reduced turns into kept loops at the front, if there
  /// are too few results to share out. Gives about how many parts that makes,
  /// or 0. The innermost run-time size is taken to be `longest`.
  int64_t split(int64_t longest) {
    Splitting rule = isAlongRows ? kRowSplitting : kColumnSplitting;
    auto lengths = llvm::map_to_vector(reduced, std::mem_fn(&Loop::typical));
    for (size_t loop : llvm::reverse(llvm::seq(reduced.size()))) {
      if (!reduced[loop].size.isConstant()) {
        lengths[loop] = longest;
        break;
      }
    }
    int64_t parts = partsOf(rule, turnsOf(kept), llvm::product_of(lengths));
    if (parts < kLeastParts)
      return 0;
    int64_t pieces = parts;
    for (const int64_t *length = lengths.begin(); *length <= pieces; ++length) {
      pieces /= *length;
      kept.insert(kept.begin(), reduced.front());
      reduced.erase(reduced.begin());
    }
    Loop &loop = reduced.front();
    int64_t unit = &loop == &vectorLoop() ? kVectorTurns : 1;
    // No run has more pieces, and a short one has fewer.
    Size least = ceilDiv(rule.leastTerms,
                         turnsOf(ArrayRef(reduced).drop_front()) * unit);
    Size turns = max(ceilDiv(loop.size, pieces * unit), least) * unit;
    if (!loop.size.isAtMost(turns)) {
      kept.insert(kept.begin(), loop.pieces(turns));
      shortfall = kept.front().size * turns - loop.size;
      loop.size = turns;
    }
    return parts;
  }

  /// What is the same all along a row is read before it. Where the row is
  /// empty, that tensor may be too, so a loop of at most one turn goes around
  /// it.
  void skipEmptyRows() {
    if (!isAlongRows || Size(1).isAtMost(vectorLoop().size))
      return;
    for (auto [number, source] : llvm::enumerate(sources)) {
      if (accessOf(number) != Access::Broadcast)
        continue;
      Size read = 1, held = productOf(shapeOf(source.place.buffer));
      for (const Loop &loop : llvm::concat<Loop>(kept, reduced))
        read *= loop.strides[number] == 0 ? 1 : loop.size;
      if (!read.isAtMost(held)) {
        reduced.insert(reduced.end() - 1,
                       {min(vectorLoop().size, 1), Shape(sources.size() + 1)});
        return;
      }
    }
  }

  const Loop &vectorLoop() const {
    return (isAlongRows ? reduced : kept).back();
  }

  Access accessOf(size_t source) const {
    Size stride = vectorLoop().strides[source];
    switch (sources[source].kind) {
    case Kind::Parameter:
      return Access::Parameter;
    case Kind::Target:
      return Access::Target;
    case Kind::Counter:
      return stride == 0 ? Access::OuterCounter : Access::Counter;
    case Kind::Tensor:
      break;
    }
    if (isStrided(stride))
      return Access::Strided;
    return stride == 0 ? Access::Broadcast : Access::Contiguous;
  }

  const Strided &placeOf(size_t stream) const {
    return stream == sources.size() ? target : sources[stream].place;
  }

  /// Whether the vector loop comes in aligned groups of `kWideTurns`.
  bool isWide() const {
    const Loop &along = vectorLoop();
    int64_t bits = along.size.factor() |
                   (&along == reduced.begin() ? shortfall.factor() : 0);
    for (auto [stream, stride] : llvm::enumerate(along.strides)) {
      if (stride != 1 || !isInMemory(stream))
        continue;
      bits |= placeOf(stream).offset.factor();
      for (const Loop &loop : llvm::concat<const Loop>(kept, reduced))
        if (&loop != &along && loop.size != 1)
          bits |= loop.strides[stream].factor();
    }
    return bits % kWideTurns == 0;
  }

  /// The items of a CPU task.
  int64_t grain() const {
    auto bytes = static_cast<int64_t>(sizeof(float) * (sources.size() + 1));
    int64_t results = llvm::divideCeilSigned(
        kernels::GridAttr::kTaskBytes / bytes, turnsOf(reduced));
    if (isAlongRows)
      return results;
    int64_t row = vectorLoop().typical();
    if (!reduced.empty() && row <= 4 * kLeastColumns)
      results = llvm::divideCeilSigned(results, row) * row;
    else
      results = llvm::divideCeilSigned(results, kLeastColumns) * kLeastColumns;
    return isWide() ? results / kWideTurns : results;
  }

  StringRef kind() const {
    if (reduced.empty())
      return "map";
    return isAlongRows ? "row_reduce" : "column_reduce";
  }

  void describe(Launch &launch, Builder builder, Type element) const {
    launch.specialize("type", TypeAttr::get(element));
    if (!isAlongRows && vectorLoop().strides.back() != 1)
      launch.enable("scatters");
    if (shortfall != 0)
      launch.enable("split").scalar("shortfall", shortfall);
    if (reduced.empty())
      return;
    using enum kernels::Reduction;
    kernels::Reduction reduction = combiner == loops::Combiner::Sum   ? Sum
                                   : combiner == loops::Combiner::Max ? Max
                                                                      : Product;
    launch.specialize("reduced", builder.getI64IntegerAttr(std::ssize(reduced)))
        .specialize("reduction",
                    builder.getAttr<kernels::ReductionAttr>(reduction));
  }

  void addPlace(Launch &launch, const std::string &name, size_t stream,
                ArrayRef<Loop> loops) const {
    launch.scalar(name + "_offset", placeOf(stream).offset);
    for (auto [number, loop] : llvm::enumerate(loops))
      launch.scalar(kernels::strideName(name, number), loop.strides[stream]);
  }

  /// Gives it the loops, and the first `count` sources.
  void addInputs(Launch &launch, Builder builder, size_t count) const {
    Loops all = kept;
    all.append(reduced);
    for (auto [number, loop] : llvm::enumerate(all))
      launch.scalar(kernels::sizeName(number), loop.size);
    std::string access;
    for (auto [number, source] :
         llvm::enumerate(ArrayRef(sources).take_front(count))) {
      access += static_cast<char>(accessOf(number));
      std::string name = "in" + std::to_string(number);
      if (source.kind == Kind::Tensor)
        launch.input(name, source.place.buffer);
      if (source.kind == Kind::Parameter)
        launch.scalar(builder.getStringAttr(name).getValue(),
                      source.place.buffer);
      else if (source.kind != Kind::Target)
        addPlace(launch, name, number, all);
    }
    launch.specialize("access", builder.getStringAttr(access))
        .specialize("kept", builder.getI64IntegerAttr(std::ssize(kept)))
        .enable("wide", isWide());
  }

  void addTarget(Launch &launch, const std::string &name, size_t stream) const {
    addPlace(launch, name, stream, kept);
    launch.output(name, placeOf(stream).buffer);
  }

  Value launchOnce(KernelTable &table, Operation *origin,
                   Block &function) const {
    Launch launch(table, origin, kind());
    describe(launch, Builder(origin), getElementTypeOrSelf(target.buffer));
    addInputs(launch, Builder(origin), sources.size());
    addTarget(launch, "target", sources.size());
    FailureOr<ValueRange> results =
        launch.function(&function).scalar("grain", grain()).build();
    return failed(results) ? Value() : results->front();
  }

  SmallVector<Traversal::Source> sources;
  loops::Combiner combiner;
  Strided target;
  /// The vector loop is the last of one of these.
  Loops kept, reduced;
  bool isAlongRows = false;
  /// The turns that the first reduced loop lacks in the last part.
  Size shortfall = 0;
};

} // namespace

Value Traversal::launch(KernelTable &table, Operation *origin,
                        Block &function) const {
  return Schedule(*this).launch(table, origin, function, kLongestRun);
}

FailureOr<ValueRange> Traversal::launchRows(KernelTable &table,
                                            Operation *origin, StringRef stages,
                                            ArrayRef<Block *> functions,
                                            ArrayRef<Strided> targets) const {
  Traversal all = *this;
  all.target = {{}, Shape(rank)};
  for (const Strided &place : targets)
    all.sources.push_back({Kind::Tensor, place});
  return Schedule(all).launchRows(table, origin, stages, functions,
                                  targets.size());
}

bool Traversal::splitsRows(int64_t rows, int64_t length) {
  return partsOf(kRowSplitting, rows, length) >= kLeastParts;
}

void buildIdentity(Block &block, Location location, Type element) {
  OpBuilder builder(element.getContext());
  builder.setInsertionPointToEnd(&block);
  func::ReturnOp::create(builder, location,
                         block.addArgument(element, location));
}

} // namespace meshattn
