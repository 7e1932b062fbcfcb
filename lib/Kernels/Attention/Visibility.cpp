#include "Kernels/Attention/Visibility.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <limits>

using namespace mlir;

namespace meshattn::kernels {

namespace {
enum TagPlane : uint8_t { kIndex, kPosition, kSegment, kPlaneCount };
constexpr int64_t kBoundsPerRun = 4;

/// The first and last positions that a query can see, which saturate.
class Window {
public:
  explicit Window(const Arguments &arguments)
      : left(reach(arguments["window_left"])),
        right(reach(arguments["window_right"])) {}

  Expr first(Expr position) const {
    return max(position, kLeast + left) - left;
  }
  Expr last(Expr position) const {
    return min(position, kGreatest - right) + right;
  }

private:
  static constexpr int32_t kLeast = std::numeric_limits<int32_t>::min();
  static constexpr int32_t kGreatest = std::numeric_limits<int32_t>::max();

  /// As an unsigned i32, whose greatest value spans all positions.
  static Expr reach(Expr size) {
    constexpr int64_t kAll = std::numeric_limits<uint32_t>::max();
    return min(size, kAll).to(size.emitter().getI32Type());
  }

  Expr left, right;
};
} // namespace

OldTokens::OldTokens(const Arguments &arguments, StringRef side, Expr count,
                     Expr batch)
    : tokenCount(count) {
  Type i32 = count.emitter().getI32Type();
  Expr row = min(batch, arguments[(side + "_tag_rows").str()] - 1);
  tagPlanes = arguments.buffer((side + "_tags").str(), i32) +
              row * count * int{kPlaneCount};
  runBounds =
      arguments.buffer((side + "_bounds").str(), i32) +
      row * ceilDiv(count.to(i32), kRunLength).to(row.type()) * kBoundsPerRun;
}

Fragment OldTokens::indices(const Coordinates &tokens) const {
  return tokens.load(tagPlanes, tokenCount, -1);
}

Fragment OldTokens::segments(const Coordinates &tokens) const {
  return tokens.load(tagPlanes + tokenCount * int{kSegment}, tokenCount, -1);
}

Expr OldTokens::isReal(Expr token) const {
  return segments({Fragment::filled(1, 1, token)}).at(0) >= 0;
}

Tags OldTokens::tags(const Coordinates &tokens, bool withIndex) const {
  return {tokens.load(tagPlanes + tokenCount * int{kPosition}, tokenCount, 0),
          segments(tokens), withIndex ? indices(tokens) : Fragment()};
}

Bounds OldTokens::bounds(Expr first, int64_t length) const {
  Emitter &emit = first.emitter();
  Expr firstRun = first >> llvm::ConstantLog2<kRunLength>();
  Expr runCount = ceilDiv(tokenCount.to(first.type()), kRunLength);
  auto load = [&](Expr run) -> Bounds {
    Expr stored = runBounds.load(min(run, runCount - 1) * kBoundsPerRun,
                                 kBoundsPerRun, /*alignment=*/16);
    Expr exists = run < runCount;
    return {stored.lane(0), stored.lane(1), select(exists, stored.lane(2), -1),
            select(exists, stored.lane(3), -1)};
  };
  Bounds initial = load(firstRun);
  if (length <= kRunLength)
    return initial;
  auto joinRun = [&](Expr step, const Exprs &known) {
    return Bounds::of(known).join(load(firstRun + step)).values();
  };
  return Bounds::of(emit.loop(emit.constant(first.type(), 1),
                              length / kRunLength, 1, initial.values(),
                              joinRun));
}

std::pair<Expr, Expr> Slice::global() const {
  Type i32 = batch.emitter().getI32Type();
  return {(arguments["batch_offset"] + batch).to(i32),
          (arguments["head_offset"] + head).to(i32)};
}

int64_t Pairs::lanes() const {
  return std::max(rows.lanes, keys.position.at(0).lanes());
}

void Pairs::forEachElement(
    const std::string &name, Pointer tensor,
    function_ref<void(unsigned, unsigned, int64_t, Pointer)> visit) const {
  Type i64 = batch.emitter().getI64Type();
  auto stride = [&](const char *dimension) {
    return arguments[name + "_" + dimension + "_stride"];
  };
  Pointer plane = tensor + (batch * stride("batch") + head * stride("head"));
  SmallVector<Pointer> starts;
  for (Expr first : rows.indices.values())
    for (int64_t lane = 0; lane < rows.lanes; ++lane)
      starts.push_back(plane +
                       min((first + lane).to(i64), arguments["queries"] - 1) *
                           stride("query"));
  int64_t keyLanes = keys.index.at(0).lanes();
  Exprs offsets;
  for (Expr index : keys.index.values())
    for (int64_t lane = 0; lane < keyLanes; ++lane)
      offsets.push_back(
          max(keyLanes == 1 ? index : index.lane(lane), 0).to(i64) *
          stride("key"));
  for (unsigned row = 0; row < rows.indices.rows(); ++row)
    for (unsigned column = 0; column < keys.index.columns(); ++column)
      for (int64_t lane = 0; lane < lanes(); ++lane)
        visit(row, column, lane,
              starts[row * rows.lanes + lane % rows.lanes] +
                  offsets[column * keyLanes + lane % keyLanes]);
}

Fragment Pairs::read(const std::string &name, Type element) const {
  Emitter &emit = batch.emitter();
  // A processor may have no way to move a narrow float but as an integer.
  Type bits = emit.getIntegerType(element.getIntOrFloatBitWidth());
  Exprs values;
  SmallVector<Value> gathered;
  auto gather = [&](unsigned, unsigned, int64_t lane, Pointer from) {
    gathered.push_back(from.load());
    if (lane < lanes() - 1)
      return;
    Expr all = lanes() == 1 ? emit.wrap(gathered.front())
                            : emit.make<vector::FromElementsOp>(
                                  withLanes(bits, lanes()), gathered);
    values.push_back(all.bitcast(element));
    gathered.clear();
  };
  forEachElement(name, arguments.buffer(name, bits), gather);
  unsigned columns = keys.index.columns();
  return {rows.indices.rows(), columns, [&](unsigned row, unsigned column) {
            return values[row * columns + column];
          }};
}

Fragment Pairs::apply(const UserFunction &function,
                      const std::optional<Fragment> &scores) const {
  auto [globalBatch, globalHead] = global();
  auto call = [&](unsigned row, unsigned column) {
    Exprs given;
    if (scores)
      given.push_back(scores->at(row, column));
    given.append({globalBatch, globalHead, queries.position.at(row),
                  keys.position.at(0, column)});
    return function(layout, given).broadcast(lanes());
  };
  return {queries.position.rows(), keys.position.columns(), call};
}

std::pair<Fragment, Fragment>
Pairs::differentiate(const UserFunction &function,
                     const Fragment &scores) const {
  auto [globalBatch, globalHead] = global();
  Exprs derivatives;
  auto call = [&](Expr score, Expr query, Expr key) {
    UserFunction::Differential result = function.differentiate(
        layout, {score, globalBatch, globalHead, query, key});
    derivatives.push_back(result.derivative);
    return result.value;
  };
  Fragment results = map(call, scores, queries.position, keys.position);
  return {results, results.with(derivatives)};
}

TileClass Visibility::classify(const Slice &slice, const Bounds &queries,
                               const Bounds &keys) const {
  Expr lowest = max(max(queries.minSegment, keys.minSegment), 0);
  Expr visible = lowest <= min(queries.maxSegment, keys.maxSegment);
  Expr full = visible & (min(queries.minSegment, keys.minSegment) ==
                         max(queries.maxSegment, keys.maxSegment));
  if (causal) {
    visible = visible & (keys.minPosition <= queries.maxPosition);
    full = full & (keys.maxPosition <= queries.minPosition);
  }
  if (window) {
    Window reach(slice.arguments);
    visible = visible & (keys.maxPosition >= reach.first(queries.minPosition)) &
              (keys.minPosition <= reach.last(queries.maxPosition));
    full = full & (keys.minPosition >= reach.first(queries.maxPosition)) &
           (keys.maxPosition <= reach.last(queries.minPosition));
  }
  if (function) {
    auto [batch, head] = slice.global();
    Range holds = function->range(slice.layout,
                                  {{batch, batch},
                                   {head, head},
                                   {queries.minPosition, queries.maxPosition},
                                   {keys.minPosition, keys.maxPosition}});
    visible = visible & holds.greatest;
    full = full & holds.least;
  }
  if (tensor)
    full = full.emitter().boolean(false);
  return {visible, full};
}

Fragment Visibility::mask(const Pairs &pairs) const {
  const Tags &queries = pairs.queries, &keys = pairs.keys;
  // The side with fewer tokens gives its padding a segment that no tag has,
  // which leaves one comparison for each pair.
  Fragment querySegments = queries.segment, keySegments = keys.segment;
  Fragment &fewer = querySegments.values().size() <= keySegments.values().size()
                        ? querySegments
                        : keySegments;
  constexpr int32_t kNoSegment = std::numeric_limits<int32_t>::min();
  fewer = map([&](Expr id) { return select(id < 0, kNoSegment, id); }, fewer);
  auto sees = [&](Expr querySegment, Expr keySegment, Expr queryPosition,
                  Expr keyPosition) {
    Expr visible = querySegment == keySegment;
    if (causal)
      visible = visible & (keyPosition <= queryPosition);
    return visible;
  };
  Fragment mask =
      map(sees, querySegments, keySegments, queries.position, keys.position);
  auto require = [&](const Fragment &condition) {
    mask = map([](Expr a, Expr b) { return a & b; }, mask, condition);
  };
  if (window) {
    Window reach(pairs.arguments);
    auto isInside = [&](Expr query, Expr key) {
      Expr inside = key >= reach.first(query);
      return causal ? inside : inside & (key <= reach.last(query));
    };
    require(map(isInside, queries.position, keys.position));
  }
  if (tensor)
    require(map([](Expr byte) { return byte != 0; },
                pairs.read("mask", pairs.batch.emitter().getI8Type())));
  if (function)
    require(pairs.apply(*function));
  return mask;
}

} // namespace meshattn::kernels
