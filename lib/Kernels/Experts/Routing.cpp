// `top_k` makes each token's choices, and `admit` drops those over an expert's
// capacity. `count_choices` and `place_choices` are a stable counting sort of
// them into rows, and `sum_rows` adds a token's rows up again. Every output has
// one owner and nothing is atomic, so runs are bit-equal.

#include "Kernels/Parallel.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// A buffer of i32, read and written as i64.
class Integers {
public:
  Integers(const Arguments &arguments, StringRef name)
      : first(arguments.buffer(name, arguments[name].emitter().getI32Type())) {}

  Expr operator[](Expr index) const {
    return first.load(index).to(index.type());
  }
  void set(Expr index, Operand value) const {
    first.store(index,
                value.as(index.emitter(), index.type()).to(first.element));
  }

private:
  Pointer first;
};

/// A range of indices, which a task walks alone and a warp's threads share.
struct Sweep {
  using Term = function_ref<Expr(Expr index)>;

  void forEach(function_ref<void(Expr)> body) const {
    begin.emitter().loop(start(), end, step(), body);
  }

  /// Of integers or booleans, and less than 2^31.
  Expr sum(Term term) const {
    Emitter &emit = begin.emitter();
    Exprs share =
        emit.loop(start(), end, step(), emit.i32(0), [&](Expr at, Exprs sum) {
          return Exprs{sum[0] + term(at).to(emit.getI32Type())};
        });
    return span
        .reduce(share[0], [](Expr left, Expr right) { return left + right; })
        .to(begin.type());
  }

  /// Visits each index that passes `test`, with how many did before it.
  void forEachRanked(Term test, function_ref<void(Expr, Expr)> body) const {
    Emitter &emit = begin.emitter();
    std::optional<Expr> lane = span.warpLane();
    auto count = [&](Expr bits) {
      return emit.make<LLVM::CtPopOp>(bits.value()).to(begin.type());
    };
    emit.loop(begin, end, step(), emit.i64(0), [&](Expr first, Exprs passed) {
      if (!lane) {
        Expr passes = test(first);
        emit.when(passes, [&] { body(first, passed[0]); });
        return Exprs{passed[0] + passes.to(begin.type())};
      }
      Expr own = first + *lane;
      Expr passes = test(min(own, end - 1));
      passes = passes & (own < end);
      Expr votes = gpu::ballot(passes);
      Expr lower = (1 << lane->to(votes.type())) - 1;
      emit.when(passes, [&] { body(own, passed[0] + count(votes & lower)); });
      return Exprs{passed[0] + count(votes)};
    });
  }

  Expr start() const {
    return span.warpLane() ? begin + *span.warpLane() : begin;
  }
  int64_t step() const { return span.warpLane() ? gpu::kWarpSize : 1; }

  const Span &span;
  Expr begin, end;
};

Expr isWithin(Expr value, Operand first, Operand end) {
  Expr isLate = value >= first;
  return isLate & (value < end);
}

/// An item is a token. Each pass finds the greatest key below the last one's.
class TopK final : public ParallelKernel {
public:
  TopK() : ParallelKernel(kTypicalTokenBytes, Owner::BusyThread) {}
  std::string name() const override { return "top_k"; }
  std::vector<Parameter> parameters() const override {
    return signature({"logits"}, {"ids"}, {"tokens", "experts", "top_k"});
  }

private:
  static constexpr int64_t kTypicalTokenBytes = 256;
  static constexpr int64_t kLow = std::numeric_limits<int32_t>::max();

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["tokens"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("tokens");
  }

  /// Keys all differ, and order by logit and then by the lower expert.
  static Expr keyOf(Expr logit, Expr expert) {
    Expr bits = logit.bitcast(logit.emitter().getI32Type());
    Expr magnitude = bits & kLow;
    Expr order = select(bits < 0, 0 - magnitude, magnitude);
    order = select(logit != logit, kLow - 1, order);
    return (order.to(expert.type()) << 32) | (kLow - expert);
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    using Limits = std::numeric_limits<int64_t>;
    Expr experts = arguments["experts"], topK = arguments["top_k"];
    span.forEach([&](Expr token) {
      Pointer logits =
          arguments.buffer("logits", emit.getF32Type()) + token * experts;
      emit.loop(0, topK, 1, emit.i64(Limits::max()), [&](Expr k, Exprs last) {
        Exprs best = emit.loop(
            0, experts, 1, emit.i64(Limits::min()), [&](Expr at, Exprs known) {
              Expr key = keyOf(logits.load(at), at);
              return Exprs{select(key < last[0], max(key, known[0]), known[0])};
            });
        Integers(arguments, "ids")
            .set(token * topK + k, kLow - (best[0] & kLow));
        return best;
      });
    });
  }
};

/// An item is an expert, in one run of a batch row.
class Admit final : public ParallelKernel {
public:
  Admit() : ParallelKernel(kTaskBytes / kTaskItems, Owner::Warp) {}
  std::string name() const override { return "admit"; }
  std::vector<Parameter> parameters() const override {
    return signature(
        {"ids"}, {"kept"},
        {"batch", "tokens", "top_k", "experts", "run", "capacity"});
  }

private:
  static constexpr int64_t kTaskItems = 8;

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], ceilDiv(arguments["tokens"], arguments["run"]),
            arguments["experts"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("experts") *
           llvm::divideCeilSigned(integer("tokens"),
                                  std::max<int64_t>(integer("run"), 1));
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Integers ids(arguments, "ids"), kept(arguments, "kept");
    Expr tokens = arguments["tokens"], run = arguments["run"];
    Expr row = coordinates[0] * tokens, first = coordinates[1] * run;
    Sweep choices{span, (row + first) * arguments["top_k"],
                  (row + min(first + run, tokens)) * arguments["top_k"]};
    span.forEach([&](Expr expert) {
      choices.forEachRanked(
          [&](Expr at) { return ids[at] == expert; },
          [&](Expr at, Expr rank) {
            kept.set(at, select(rank < arguments["capacity"], expert, -1));
          });
      emit.when(expert == 0, [&] {
        choices.forEach([&](Expr at) {
          emit.when(!isWithin(ids[at], 0, arguments["experts"]),
                    [&] { kept.set(at, -1); });
        });
      });
    });
  }
};

/// An item is a chunk of the choices, for one bucket. `counts[g, c]` is how
/// many of chunk c fall in the buckets before g, so that the sum of a row of it
/// is where a bucket starts, and no scan has to run between the two kernels.
class Sorting : public ParallelKernel {
protected:
  explicit Sorting(int64_t moreBuckets)
      : ParallelKernel(kTypicalChunkBytes, Owner::Warp),
        moreBuckets(moreBuckets) {}

  static constexpr StringRef kScalars[] = {"choices", "first", "buckets",
                                           "bucket_experts", "chunks"};

  /// One of `chunks` equal parts of a range.
  static Sweep part(const Arguments &arguments, const Span &span, Expr chunk,
                    Expr begin, Expr end) {
    Expr length = ceilDiv(max(end - begin, 0), arguments["chunks"]);
    Expr first = begin + chunk * length;
    return {span, first, min(first + length, end)};
  }
  static Expr expertOf(const Arguments &arguments, Expr choice) {
    return Integers(arguments, "ids")[choice] - arguments["first"];
  }

private:
  static constexpr int64_t kTypicalChunkBytes = 1024;

  Exprs extents(const Arguments &arguments) const final {
    return {arguments["buckets"] + moreBuckets, arguments["chunks"]};
  }
  int64_t itemCount(IntegerLookup integer) const final {
    return (integer("buckets") + moreBuckets) * integer("chunks");
  }

  int64_t moreBuckets;
};

class CountChoices final : public Sorting {
public:
  CountChoices() : Sorting(/*moreBuckets=*/1) {}
  std::string name() const override { return "count_choices"; }
  std::vector<Parameter> parameters() const override {
    return signature({"ids"}, {"counts"}, kScalars);
  }

private:
  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr limit = coordinates[0] * arguments["bucket_experts"];
    span.forEach([&](Expr chunk) {
      Expr count =
          part(arguments, span, chunk, emit.i64(0), arguments["choices"])
              .sum([&](Expr at) {
                return isWithin(expertOf(arguments, at), 0, limit);
              });
      span.once([&] {
        Integers(arguments, "counts")
            .set(coordinates[0] * arguments["chunks"] + chunk, count);
      });
    });
  }
};

class PlaceChoices final : public Sorting {
public:
  PlaceChoices() : Sorting(/*moreBuckets=*/0) {}
  std::string name() const override { return "place_choices"; }
  std::vector<Parameter> parameters() const override {
    return signature(
        {"ids", "counts"},
        {"offsets", "places", "row_tokens", "row_choices", "row_experts"},
        kScalars, {"top_k", "rows", "bucket_rows"});
  }

private:
  static void describeRow(const Arguments &arguments, Expr row, Operand token,
                          Operand choice, Operand expert) {
    Integers(arguments, "row_tokens").set(row, token);
    Integers(arguments, "row_choices").set(row, choice);
    Integers(arguments, "row_experts").set(row, expert);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Integers counts(arguments, "counts"), places(arguments, "places");
    Expr bucket = coordinates[0], buckets = arguments["buckets"];
    Expr chunks = arguments["chunks"], width = arguments["bucket_experts"];
    Expr rows = arguments["rows"], share = arguments["bucket_rows"];
    Expr zero = emit.i64(0), isPadded = share > 0,
         isLast = bucket == buckets - 1;
    auto below = [&](Expr chunk) { return counts[bucket * chunks + chunk]; };
    auto within = [&](Expr chunk) {
      Expr earlier = below(chunk);
      return below(chunk + chunks) - earlier;
    };
    Expr packed = Sweep{span, zero, chunks}.sum(below);
    Expr start = select(isPadded, bucket * share, packed);
    Expr end = start + Sweep{span, zero, chunks}.sum(within);
    // Its rows, with the empty ones that follow them.
    Expr limit =
        min(select(isPadded, start + share, select(isLast, rows, end)), rows);

    span.forEach([&](Expr chunk) {
      Expr first = start + Sweep{span, zero, chunk}.sum(within);
      Sweep choices = part(arguments, span, chunk, zero, arguments["choices"]);
      choices.forEachRanked(
          [&](Expr at) {
            return isWithin(expertOf(arguments, at) - bucket * width, 0, width);
          },
          [&](Expr at, Expr rank) {
            Expr row = first + rank;
            places.set(at, select(row < limit, row, -1));
            emit.when(row < limit, [&] {
              describeRow(arguments, row, at / arguments["top_k"], at,
                          expertOf(arguments, at));
            });
          });
      part(arguments, span, chunk, end, limit).forEach([&](Expr row) {
        describeRow(arguments, row, -1, -1, -1);
      });
      emit.when(bucket == 0, [&] {
        choices.forEach([&](Expr at) {
          emit.when(!isWithin(expertOf(arguments, at), 0, buckets * width),
                    [&] { places.set(at, -1); });
        });
      });
      span.once([&] {
        Integers offsets(arguments, "offsets");
        emit.when(chunk == 0, [&] {
          offsets.set(bucket, min(start, rows));
          emit.when(isLast, [&] { offsets.set(buckets, min(end, limit)); });
        });
      });
    });
  }
};

/// An item is an element of a token.
class SumRows final : public ParallelKernel {
public:
  explicit SumRows(Type type) : ParallelKernel(kTypicalItemBytes), type(type) {}
  std::string name() const override {
    return llvm::formatv("sum_rows_{0}", type);
  }
  std::vector<Parameter> parameters() const override {
    return signature({"source", "places"}, {"target"},
                     {"tokens", "top_k", "rows", "inner"});
  }

private:
  static constexpr int64_t kTypicalItemBytes = 8;

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["tokens"], arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("tokens") * integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f32 = emit.getF32Type();
    Expr inner = arguments["inner"], topK = arguments["top_k"];
    Expr first = coordinates[0] * topK;
    Pointer target = arguments.buffer("target", type) + coordinates[0] * inner;
    span.forEachVector([&](Expr column, int64_t lanes) {
      auto add = [&](Expr choice, Exprs sum) {
        Expr row = Integers(arguments, "places")[choice];
        Pointer source = arguments.buffer("source", type) + row * inner;
        return emit.choose(
            isWithin(row, 0, arguments["rows"]),
            [&] { return Exprs{sum[0] + source.load(column, lanes).to(f32)}; },
            [&] { return sum; });
      };
      Expr zeros = emit.constant(withLanes(f32, lanes), 0);
      target.store(column,
                   emit.loop(first, first + topK, 1, zeros, add)[0].to(type));
    });
  }

  Type type;
};

} // namespace

std::unique_ptr<Kernel> TopKOp::getKernel() { return std::make_unique<TopK>(); }

std::unique_ptr<Kernel> AdmitOp::getKernel() {
  return std::make_unique<Admit>();
}

std::unique_ptr<Kernel> CountChoicesOp::getKernel() {
  return std::make_unique<CountChoices>();
}

std::unique_ptr<Kernel> PlaceChoicesOp::getKernel() {
  return std::make_unique<PlaceChoices>();
}

std::unique_ptr<Kernel> SumRowsOp::getKernel() {
  return std::make_unique<SumRows>(getType());
}

} // namespace meshattn::kernels
