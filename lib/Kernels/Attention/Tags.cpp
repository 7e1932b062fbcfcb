// `tags` says what each token of a piece is, and `bounds` sums that up for each
// run of tokens. `Slice` reads both.

#include "Kernels/Attention/Slice.h"
#include "Kernels/Movement/TokenOrder.h"

using namespace mlir;

namespace meshattn::kernels {

static void writeTags(TagsOp op, const Arguments &arguments, Point point) {
  constexpr int32_t kMaxPosition = 1 << 30;
  Emitter &emit = arguments.emitter();
  Type i32 = emit.getI32Type();
  Expr row = point[0], piece = arguments["piece"], plane = arguments["local"];
  Chunk chunk(arguments, piece, point[1]);
  Expr offset = arguments["position_offset"], end = arguments["size"];
  Expr hasBadLength;
  if (op.getLengths()) {
    Expr length = integerAt(arguments, "lengths", row);
    hasBadLength = (length < 0) | (length > arguments["keys"]);
    // With every key in sight, the NaN also reaches all of the gradients.
    length = select(hasBadLength, arguments["keys"], length);
    if (op.getLengths() == Side::Keys)
      end = min(end, length);
    else
      offset = offset + length - arguments["keys"];
  }
  Expr exists = (piece >= 0) & (piece < arguments["devices"]);
  Pointer tags =
      arguments.buffer("tags", i32) + (row * 3 * plane + chunk.local);
  point.below(chunk.length).forEach([&](Expr item) {
    auto given = [&](StringRef name) {
      return arguments.buffer(name, i32).load(row * plane + chunk.local + item);
    };
    Expr slot = chunk.global + item;
    Expr block = slot / arguments["padded_block"];
    Expr within = slot - block * arguments["padded_block"];
    Expr index = block * arguments["block"] + within;
    Expr segment = op.getSegments() ? given("segments") : emit.i32(0);
    Expr isReal =
        exists & (within < arguments["block"]) & (index < end) & (segment >= 0);
    Expr position =
        op.getPositions() ? given("positions") : (index + offset).to(i32);
    Expr isFar = (position < -kMaxPosition) | (position > kMaxPosition);
    Expr tag = select(isReal, select(isFar, kInvalidIndex, index.to(i32)), -1);
    if (op.getLengths() == Side::Queries)
      tag = select(hasBadLength, kInvalidIndex, tag);
    tags.store(item, tag);
    tags.store(plane + item, position);
    tags.store(2 * plane + item, select(isReal, segment, -1));
  });
}

Kernel TagsOp::getKernel() {
  StringRef positions = onlyIf(getPositions(), "positions");
  StringRef segments = onlyIf(getSegments(), "segments");
  bool lengths = getLengths().has_value(), cuts = getLengths() == Side::Keys;
  Signature parameters(
      {positions, segments, onlyIf(lengths, "lengths")}, {"tags"},
      {"rows", "piece", "position_offset", "block", "padded_block"}, kOrder);
  parameters.add(Parameter::Kind::Integer, {onlyIf(lengths, "keys")});
  auto extents = [](const Arguments &arguments) -> Exprs {
    return {arguments["rows"], Chunk::count(arguments), arguments["chunk"]};
  };
  std::string name = joinWords("tags", positions, segments,
                               onlyIf(lengths, cuts ? "cut" : "shifted"));
  return gridKernel(*this, name, parameters, extents,
                    std::bind_front(writeTags, *this), 3 * sizeof(int32_t));
}

static void writeBounds(const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Type i32 = emit.getI32Type();
  Expr row = point[0], tokens = arguments["tokens"];
  Pointer positions = arguments.buffer("tags", i32) + (row * 3 + 1) * tokens;
  Pointer bounds =
      arguments.buffer("bounds", i32) + row * ceilDiv(tokens, kRunLength) * 4;
  Expr top = emit.i32(INT32_MAX), bottom = emit.i32(INT32_MIN);
  auto join = [&](Expr token, const Exprs &seen) {
    Expr position = positions.load(token);
    Expr segment = max(positions.load(tokens + token), -1),
         isReal = segment >= 0;
    return Bounds::of(seen)
        .join({select(isReal, position, top), select(isReal, position, bottom),
               segment, segment})
        .values();
  };
  point.forEach([&](Expr run) {
    Expr first = run * kRunLength, end = min(first + kRunLength, tokens);
    Bounds none{top, bottom, select(end - first < kRunLength, -1, top),
                emit.i32(-1)};
    for (auto [field, value] :
         llvm::enumerate(emit.loop(first, end, 1, none.values(), join)))
      bounds.store(run * 4 + field, value);
  });
}

Kernel BoundsOp::getKernel() {
  auto extents = [](const Arguments &arguments) {
    return Exprs{arguments["rows"], ceilDiv(arguments["tokens"], kRunLength)};
  };
  return gridKernel(*this, "bounds", {{"tags"}, {"bounds"}, {"rows", "tokens"}},
                    extents, writeBounds, 2 * kRunLength * sizeof(int32_t));
}

} // namespace meshattn::kernels
