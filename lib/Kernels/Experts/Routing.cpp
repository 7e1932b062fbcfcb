// `top_k` makes each token's choices, and `admit` drops those over an expert's
// capacity. `count_choices` and `place_choices` are a stable counting sort of
// them into rows, and `sum_rows` adds a token's rows up again. Every output has
// one owner and nothing is atomic, so runs are bit-equal.

#include "Kernels/Grid.h"

using namespace mlir;

namespace meshattn::kernels {

/// Writes an i64 to a buffer of i32.
static void setInteger(const Arguments &arguments, StringRef name, Expr index,
                       Operand value) {
  Type i32 = index.emitter().getI32Type();
  arguments.buffer(name, i32).store(
      index, value.as(index.emitter(), index.type()).to(i32));
}

static Expr isWithin(Expr value, Expr end) {
  Expr isLate = value >= 0;
  return isLate & (value < end);
}

/// Adds up a `term`, an i32, of each of the `count` integers from `first` on.
static Expr sumOf(const Arguments &arguments, StringRef name, Expr first,
                  Expr count, function_ref<Expr(Expr)> term) {
  Emitter &emit = arguments.emitter();
  Pointer values = arguments.buffer(name, emit.getI32Type()) + first;
  auto add = [&](Expr sum, Expr value) { return sum + term(value); };
  Expr shares =
      accumulate(count, splatRow(emit.i32(0)), [&](Expr at, Expr sums) {
        return map(add, sums, values.load(at));
      });
  return reduce(tile::Combiner::Sum, shares, {}).to(count.type());
}

/// Each pass finds the greatest key below the last one's. Keys all differ, and
/// order by logit and then by the lower expert.
static void chooseExperts(const Arguments &arguments, Point point) {
  using Limits = std::numeric_limits<int64_t>;
  constexpr int64_t kLow = std::numeric_limits<int32_t>::max();
  Emitter &emit = arguments.emitter();
  Expr experts = arguments["experts"], topK = arguments["top_k"];
  point.forEach([&](Expr token) {
    Pointer logits =
        arguments.buffer("logits", emit.getF32Type()) + token * experts;
    emit.loop(0, topK, 1, emit.i64(Limits::max()), [&](Expr k, Exprs last) {
      auto compare = [&](Expr expert, Exprs known) {
        Expr logit = logits.load(expert),
             bits = logit.bitcast(emit.getI32Type());
        Expr magnitude = bits & kLow;
        Expr order = select(bits < 0, 0 - magnitude, magnitude);
        order = select(logit != logit, kLow - 1, order);
        Expr key = (order.to(expert.type()) << 32) | (kLow - expert);
        return Exprs{select(key < last[0], max(key, known[0]), known[0])};
      };
      Exprs best = emit.loop(0, experts, 1, emit.i64(Limits::min()), compare);
      setInteger(arguments, "ids", token * topK + k, kLow - (best[0] & kLow));
      return best;
    });
  });
}

std::unique_ptr<Kernel> TopKOp::getKernel() {
  constexpr int64_t kTypicalTokenBytes = 256;
  return gridKernel(
      {"top_k", signature({"logits"}, {"ids"}, {"tokens", "experts", "top_k"}),
       sizes({"tokens"}), kTypicalTokenBytes},
      chooseExperts);
}

/// An item is an expert, in one run of a batch row.
static void admit(const Arguments &arguments, Point point) {
  Expr tokens = arguments["tokens"], run = arguments["run"];
  Expr row = point[0] * tokens, first = point[1] * run;
  Expr begin = (row + first) * arguments["top_k"];
  Expr end = (row + min(first + run, tokens)) * arguments["top_k"];
  auto idOf = [&](Expr at) { return integerAt(arguments, "ids", at); };
  point.forEach([&](Expr expert) {
    visit(
        begin, end, [&](Expr at) { return idOf(at) == expert; },
        [&](Expr at, Expr rank) {
          setInteger(arguments, "kept", at,
                     select(rank < arguments["capacity"], expert, -1));
        });
    visit(
        begin, select(expert == 0, end, begin),
        [&](Expr at) { return !isWithin(idOf(at), arguments["experts"]); },
        [&](Expr at, Expr) { setInteger(arguments, "kept", at, -1); });
  });
}

std::unique_ptr<Kernel> AdmitOp::getKernel() {
  auto extents = [](const Arguments &arguments) -> Exprs {
    return {arguments["batch"], ceilDiv(arguments["tokens"], arguments["run"]),
            arguments["experts"]};
  };
  return gridKernel(
      {"admit",
       signature({"ids"}, {"kept"},
                 {"batch", "tokens", "top_k", "experts", "run", "capacity"}),
       extents, GridAttr::kTaskBytes / 8, Item::Long},
      admit);
}

// An item of the next two is a chunk of the choices, for one bucket.
// `counts[g, c]` is how many of chunk c fall in the buckets before g, so that
// the sum of a row of it is where a bucket starts, and no scan has to run
// between the two kernels.

constexpr int64_t kTypicalChunkBytes = 1024;
constexpr StringRef kSorting[] = {"choices", "first", "buckets",
                                  "bucket_experts", "chunks"};

/// The ends of one of `chunks` equal parts of a range.
static std::pair<Expr, Expr> partOf(const Arguments &arguments, Expr chunk,
                                    Operand begin, Expr end) {
  Expr length = ceilDiv(max(end - begin, 0), arguments["chunks"]);
  Expr first = begin + chunk * length;
  return {first, min(first + length, end)};
}

static void countChoices(const Arguments &arguments, Point point) {
  Expr limit = point[0] * arguments["bucket_experts"];
  auto isEarlier = [&](Expr id) {
    return isWithin(id.to(limit.type()) - arguments["first"], limit)
        .to(id.type());
  };
  point.forEach([&](Expr chunk) {
    auto [begin, end] = partOf(arguments, chunk, 0, arguments["choices"]);
    setInteger(arguments, "counts", point[0] * arguments["chunks"] + chunk,
               sumOf(arguments, "ids", begin, end - begin, isEarlier));
  });
}

std::unique_ptr<Kernel> CountChoicesOp::getKernel() {
  auto extents = [](const Arguments &arguments) {
    return Exprs{arguments["buckets"] + 1, arguments["chunks"]};
  };
  return gridKernel({"count_choices", signature({"ids"}, {"counts"}, kSorting),
                     extents, kTypicalChunkBytes, Item::Long},
                    countChoices);
}

static void placeChoices(const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Expr bucket = point[0], buckets = arguments["buckets"];
  Expr chunks = arguments["chunks"], width = arguments["bucket_experts"];
  Expr rows = arguments["rows"], share = arguments["bucket_rows"];
  Expr isPadded = share > 0, isLast = bucket == buckets - 1;
  // How many of the first `count` chunks' choices are in the buckets before.
  auto before = [&](Expr which, Expr count) {
    return sumOf(arguments, "counts", which * chunks, count, std::identity());
  };
  Expr packed = before(bucket, chunks);
  Expr start = select(isPadded, bucket * share, packed);
  Expr end = start + (before(bucket + 1, chunks) - packed);
  // Its rows, with the empty ones that follow them.
  Expr limit =
      min(select(isPadded, start + share, select(isLast, rows, end)), rows);
  auto expertOf = [&](Expr choice) {
    return integerAt(arguments, "ids", choice) - arguments["first"];
  };

  point.forEach([&](Expr chunk) {
    Expr first = start - before(bucket, chunk);
    first = first + before(bucket + 1, chunk);
    auto place = [&](Expr choice, Expr rank) {
      Expr row = first + rank;
      setInteger(arguments, "places", choice, select(row < limit, row, -1));
      emit.when(row < limit, [&] {
        setInteger(arguments, "row_tokens", row, choice / arguments["top_k"]);
        setInteger(arguments, "row_choices", row, choice);
        setInteger(arguments, "row_experts", row, expertOf(choice));
      });
    };
    auto [from, to] = partOf(arguments, chunk, 0, arguments["choices"]);
    visit(
        from, to,
        [&](Expr at) { return isWithin(expertOf(at) - bucket * width, width); },
        place);
    visit(
        from, select(bucket == 0, to, from),
        [&](Expr at) { return !isWithin(expertOf(at), buckets * width); },
        [&](Expr at, Expr) { setInteger(arguments, "places", at, -1); });
    auto [empty, full] = partOf(arguments, chunk, end, limit);
    forTiles(
        tile::Side::Columns, full - empty, {}, [&](Expr at, const Exprs &) {
          for (StringRef name : {"row_tokens", "row_choices", "row_experts"})
            (arguments.buffer(name, emit.getI32Type()) + empty)
                .store(at, emit.i32(-1));
          return Exprs();
        });
    emit.when(chunk == 0, [&] {
      setInteger(arguments, "offsets", bucket, min(start, rows));
      emit.when(isLast, [&] {
        setInteger(arguments, "offsets", buckets, min(end, limit));
      });
    });
  });
}

std::unique_ptr<Kernel> PlaceChoicesOp::getKernel() {
  return gridKernel({"place_choices",
                     signature({"ids", "counts"},
                               {"offsets", "places", "row_tokens",
                                "row_choices", "row_experts"},
                               kSorting, {"top_k", "rows", "bucket_rows"}),
                     sizes({"buckets", "chunks"}), kTypicalChunkBytes,
                     Item::Long},
                    placeChoices);
}

/// An item is an element of a token.
static void sumRows(Type type, const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Expr inner = arguments["inner"], topK = arguments["top_k"];
  Expr first = point[0] * topK;
  Pointer target = arguments.buffer("target", type) + point[0] * inner;
  auto add = [](Expr sum, Expr term) { return sum + term.to(sum.type()); };
  point.forRows([&](Expr columns) {
    auto addRow = [&](Expr choice, Exprs sums) {
      Expr row = integerAt(arguments, "places", choice);
      Pointer source = arguments.buffer("source", type) + row * inner;
      return emit.choose(
          isWithin(row, arguments["rows"]),
          [&] { return Exprs{map(add, sums[0], source.load(columns))}; },
          [&] { return sums; });
    };
    Expr sums = emit.loop(first, first + topK, 1, splat(emit.f32(0), columns),
                          addRow)[0];
    target.store(columns, map([&](Expr sum) { return sum.to(type); }, sums));
  });
}

std::unique_ptr<Kernel> SumRowsOp::getKernel() {
  constexpr int64_t kTypicalItemBytes = 8;
  return gridKernel({llvm::formatv("sum_rows_{0}", getType()),
                     signature({"source", "places"}, {"target"},
                               {"tokens", "top_k", "rows", "inner"}),
                     sizes({"tokens", "inner"}), kTypicalItemBytes},
                    std::bind_front(sumRows, getType()));
}

} // namespace meshattn::kernels
