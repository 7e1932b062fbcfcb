// `tags` says what each token of a piece is, and `bounds` sums that up for each
// run of tokens. `Slice` reads both.
//
// `counted_tags` gives both for a cache, at a cost that does not depend on its
// capacity. It counts each row's slots up to the last that holds a token, and
// lays the row out as if it had no more.

#include "Kernels/Attention/TagRow.h"

using namespace mlir;

namespace meshattn::kernels {

/// The last request that starts at or before `query`, or the first. It rises
/// with the query whatever `starts` holds, so each request gets one range.
static Expr requestOf(const Arguments &arguments, Expr query) {
  auto halve = [&](const Exprs &range) -> Exprs {
    Expr middle = (range[0] + range[1]) >> 1;
    Expr isLater = integerAt(arguments, "starts", middle) <= query;
    return {select(isLater, middle, range[0]),
            select(isLater, range[1], middle)};
  };
  auto isOpen = [](const Exprs &range) { return range[1] - range[0] > 1; };
  Emitter &emit = query.emitter();
  return emit.loopWhile({emit.i64(0), arguments["requests"]}, isOpen, halve)[0];
}

static void writeTags(TagsOp op, const Arguments &arguments, Point point) {
  TagRow row(arguments, point[0],
             op.getStarts() ? std::nullopt : op.getLengths());
  Chunk chunk(arguments, row.piece, point[1]);
  Expr plane = arguments["local"];
  Pointer tags = arguments.buffer("tags", plane.emitter().getI32Type()) +
                 (row.row * 3 * plane + chunk.local);
  point.below(chunk.length).forEach([&](Expr item) {
    auto write = [&](const TagRow &own) {
      own.at(chunk, item, op.getPositions(), op.getSegments(), op.getLayout())
          .store(tags + item, plane);
    };
    if (!op.getStarts())
      return write(row);
    Expr query = chunk.global + item;
    TagRow request(arguments, requestOf(arguments, query), Side::Queries);
    request.keepToRequest(query);
    write(request);
  });
}

Kernel TagsOp::getKernel() {
  StringRef positions = onlyIf(getPositions(), "positions");
  StringRef segments = onlyIf(getSegments(), "segments");
  bool lengths = getLengths().has_value(), cuts = getLengths() == Side::Keys;
  Signature parameters(
      {positions, segments, onlyIf(lengths, "lengths"),
       onlyIf(getLayout(), "layout"), onlyIf(getStarts(), "starts")},
      {"tags"}, {"rows", "piece", "position_offset", "block", "padded_block"},
      kOrder);
  parameters.add(Parameter::Kind::Integer,
                 {onlyIf(lengths, "keys"), onlyIf(getStarts(), "requests")});
  auto extents = [](const Arguments &arguments) -> Exprs {
    return {arguments["rows"], Chunk::count(arguments), arguments["chunk"]};
  };
  std::string name = joinWords(
      "tags", positions, segments, onlyIf(lengths, cuts ? "cut" : "shifted"),
      onlyIf(getLayout(), "layout"), onlyIf(getStarts(), "ragged"));
  return gridKernel(*this, name, parameters, extents,
                    std::bind_front(writeTags, *this), 3 * sizeof(int32_t));
}

/// An item is the queries of one request between two multiples of `most`. So
/// the request plus the number of that stretch is a number of its own.
static void cutRequests(const Arguments &arguments, Point point) {
  Type i32 = arguments.emitter().getI32Type();
  Expr most = arguments["most"];
  point.forEach([&](Expr query) {
    Expr request = requestOf(arguments, query), next = query + 1;
    Pointer item =
        arguments.buffer("items", i32) + (request + query / most) * 3;
    Emitter &emit = query.emitter();
    emit.when((query % most == 0) |
                  (requestOf(arguments, query - 1) != request),
              [&] {
                item.store(0, request.to(i32));
                item.store(1, query.to(i32));
              });
    emit.when((next % most == 0) | (next == arguments["queries"]) |
                  (requestOf(arguments, next) != request),
              [&] { item.store(2, next.to(i32)); });
  });
}

Kernel CutRequestsOp::getKernel() {
  return gridKernel(*this, "cut_requests",
                    {{"starts"}, {"items"}, {"requests", "queries", "most"}},
                    sizes({"queries"}), cutRequests, 64);
}

/// Writes the bounds of one run of a row of `tokens`.
static void sumUp(const Arguments &arguments, Expr row, Expr capacity,
                  Expr tokens, Expr run, function_ref<Tag(Expr token)> tagOf) {
  Emitter &emit = arguments.emitter();
  Pointer bounds = arguments.buffer("bounds", emit.getI32Type()) +
                   row * ceilDiv(capacity, kRunLength) * 4;
  Expr top = emit.i32(INT32_MAX), bottom = emit.i32(INT32_MIN);
  auto join = [&](Expr token, const Exprs &seen) {
    auto [index, position, segment] = tagOf(token);
    Expr isReal = segment >= 0;
    return Bounds::of(seen)
        .join({select(isReal, position, top), select(isReal, position, bottom),
               segment, segment})
        .values();
  };
  Expr first = run * kRunLength, end = min(first + kRunLength, tokens);
  Bounds none{top, bottom, select(end - first < kRunLength, -1, top),
              emit.i32(-1)};
  for (auto [field, value] :
       llvm::enumerate(emit.loop(first, end, 1, none.values(), join)))
    bounds.store(run * 4 + field, value);
}

static void writeBounds(const Arguments &arguments, Point point) {
  Expr row = point[0], tokens = arguments["tokens"];
  Pointer positions = arguments.buffer("tags", row.emitter().getI32Type()) +
                      (row * 3 + 1) * tokens;
  point.forEach([&](Expr run) {
    sumUp(arguments, row, tokens, tokens, run, [&](Expr token) -> Tag {
      return {
          {}, positions.load(token), max(positions.load(tokens + token), -1)};
    });
  });
}

Kernel BoundsOp::getKernel() {
  auto extents = [](const Arguments &arguments) {
    return Exprs{arguments["rows"], ceilDiv(arguments["tokens"], kRunLength)};
  };
  return gridKernel(*this, "bounds", {{"tags"}, {"bounds"}, {"rows", "tokens"}},
                    extents, writeBounds, 2 * kRunLength * sizeof(int32_t));
}

/// How many runs of a row are written at once.
static Expr runsAtOnce(const Arguments &arguments) {
  // Enough to keep a GPU busy, and few enough that idle ones cost nothing.
  constexpr int64_t kInAll = 1 << 14, kLeast = 64;
  Expr shared = arguments.emitter().i64(kInAll) / max(arguments["rows"], 1);
  return min(max(shared, kLeast), ceilDiv(arguments["local"], kRunLength));
}

static void writeCountedTags(CountedTagsOp op, const Arguments &arguments,
                             Point point) {
  Emitter &emit = arguments.emitter();
  Type i32 = emit.getI32Type();
  TagRow row(arguments, point[0], Side::Keys);
  // The readers of tags may take it that there is one.
  Expr count = max(row.count(), 1), runs = ceilDiv(count, kRunLength);
  Pointer tags =
      arguments.buffer("tags", i32) + row.row * 3 * arguments["local"];
  auto chunkOf = [&](Expr token) {
    return Chunk(arguments, row.piece, token / arguments["chunk"]);
  };
  auto writeRun = [&](Expr run) {
    auto write = [&](function_ref<Tag(Expr token)> tagOf) {
      sumUp(arguments, row.row, arguments["local"], count, run,
            [&](Expr token) {
              Tag tag = tagOf(token);
              tag.store(tags + token, count);
              return tag;
            });
    };
    // Most runs are consecutive tokens, and so need no division for each.
    Chunk first = chunkOf(run * kRunLength);
    emit.when(((run + 1) * kRunLength <= first.local + first.length) &
                  (arguments["block"] == arguments["padded_block"]),
              [&] {
                write([&](Expr token) {
                  return row.of(token + (first.global - first.local), token,
                                emit.boolean(true), /*hasPositions=*/false,
                                op.getSegments());
                });
              },
              [&] {
                write([&](Expr token) {
                  Chunk chunk = chunkOf(token);
                  return row.at(chunk, token - chunk.local,
                                /*hasPositions=*/false, op.getSegments());
                });
              });
  };
  point.below(runs).forEach([&](Expr first) {
    emit.when(first == 0, [&] {
      arguments.buffer("counts", i32).store(row.row, count.to(i32));
    });
    emit.loop(first, runs, runsAtOnce(arguments), writeRun);
  });
}

Kernel CountedTagsOp::getKernel() {
  StringRef segments = onlyIf(getSegments(), "segments");
  Signature parameters(
      {segments, "lengths"}, {"tags", "bounds", "counts"},
      {"rows", "piece", "position_offset", "block", "padded_block", "keys"},
      kOrder);
  auto extents = [](const Arguments &arguments) {
    return Exprs{arguments["rows"], runsAtOnce(arguments)};
  };
  return gridKernel(*this, joinWords("counted_tags", segments), parameters,
                    extents, std::bind_front(writeCountedTags, *this),
                    4 * kRunLength * sizeof(int32_t));
}

} // namespace meshattn::kernels
