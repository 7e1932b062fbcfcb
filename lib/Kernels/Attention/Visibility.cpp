#include "Kernels/Attention/Visibility.h"

#include "Kernels/Attention/Ranges.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {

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

Expr Slice::globalBatch() const {
  return (arguments["batch_offset"] + batch).to(batch.emitter().getI32Type());
}

Expr Slice::globalHead() const {
  Type i32 = batch.emitter().getI32Type();
  return map([&](Expr own) { return (arguments["head_offset"] + own).to(i32); },
             head);
}

Address Pairs::elements(const std::string &name, Pointer tensor) const {
  auto stride = [&](const char *dimension) {
    return arguments[name + "_" + dimension + "_stride"];
  };
  auto clampQuery = [&](Expr query) {
    return min(query, arguments["queries"].to(query.type()) - 1);
  };
  return Address(tensor)
      .at(batch, stride("batch"))
      .at(head, stride("head"))
      .at(map(clampQuery, queries.indices), stride("query"))
      .at(map([](Expr index) { return max(index, 0); },
              keys.tag(tile::Plane::Index)),
          stride("key"));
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
    Expr batch = slice.globalBatch(), head = slice.globalHead();
    Range holds =
        rangeOf(function->body(), {{batch, batch},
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

Expr Visibility::hide(const Pairs &pairs, Expr scores) const {
  Emitter &emit = scores.emitter();
  // The side that stays gives its padding a segment that no tag has, which
  // leaves one comparison for each pair.
  constexpr int32_t kNoSegment = std::numeric_limits<int32_t>::min();
  Expr held = map([&](Expr id) { return select(id < 0, kNoSegment, id); },
                  (pairs.holdsKeys ? pairs.keys : pairs.queries).segment());
  Expr passing = (pairs.holdsKeys ? pairs.queries : pairs.keys).segment();
  Expr bytes = emit.constant(emit.getI8Type(), 1);
  if (tensor)
    bytes = pairs.elements("mask", pairs.arguments.buffer("mask", bytes.type()))
                .read();
  auto hideOne = [&](Expr score, Expr segment, Expr other, Expr query, Expr key,
                     Expr byte, Expr head) {
    Expr visible = segment == other;
    if (causal)
      visible = visible & (key <= query);
    if (window) {
      Window reach(pairs.arguments);
      visible = visible & (key >= reach.first(query));
      if (!causal)
        visible = visible & (key <= reach.last(query));
    }
    visible = visible & (byte != 0);
    if (function)
      visible = visible & (*function)({pairs.globalBatch(), head, query, key});
    return select(visible, score, -kInfinity);
  };
  return map(hideOne, scores, held, passing, pairs.queries.position(),
             pairs.keys.position(), bytes,
             function ? pairs.globalHead() : bytes);
}

} // namespace meshattn::kernels
