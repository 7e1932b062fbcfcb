// `scores` writes the whole matrix of scores to memory, and `mix` turns each of
// its rows into a partial. Neither holds a head's row in registers or shared
// memory, which is what limits the fused kernel. Both run ForwardHead's steps
// on tiles of one element, so they mean exactly what that kernel does.

#include "Kernels/Attention/Forward.h"
#include "Kernels/Attention/ScoreMatrix.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// How many vectors of a row of V share one computation of its weight.
constexpr int64_t kGroupVectors = 8;

class Scores final : public ParallelKernel {
public:
  explicit Scores(const ForwardConfig &config)
      : ParallelKernel(config.headSize), config(config) {}
  std::string name() const override { return "scores" + config.suffix(); }
  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = config.parameters();
    auto isOutput = [](const Parameter &parameter) {
      return parameter.kind == Parameter::Kind::Output;
    };
    auto first = llvm::find_if(all, isOutput);
    first->name = "scores";
    all.erase(first + 1, std::find_if_not(first, all.end(), isOutput));
    return all;
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["heads"], arguments["queries"],
            arguments["keys"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("heads") * integer("queries") *
           integer("keys");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr batch = coordinates[0], query = coordinates[2];
    // ForwardHead finds the partial's rows, which nothing here touches.
    Arguments withPartial = arguments;
    withPartial.add("acc", arguments["scores"]);
    ForwardHead head(config, withPartial, span.layout(), batch, coordinates[1]);
    ScoreMatrix scores(arguments, "scores", batch, coordinates[1]);
    Bounds queryBounds = head.queries.bounds(query, 1);
    span.forEach([&](Expr key) {
      TileClass pair = head.classify(queryBounds, head.keys.bounds(key, 1));
      auto compute = [&] {
        Expr product =
            span.dot(head.q[query], head.k[key], emit.i64(config.headSize));
        return head
            .score(Fragment::of(product), {Fragment::of(query)},
                   {Fragment::of(key)}, pair.full)
            .values();
      };
      auto hidden = [&] { return Exprs{emit.f32(kMinusInfinity)}; };
      scores.at(query, key)
          .store(0, emit.choose(pair.visible, compute, hidden)[0]);
    });
  }

  ForwardConfig config;
};

/// An item is a whole row, as its maximum and sum are updated in place.
class Mix final : public ParallelKernel {
public:
  explicit Mix(const ForwardConfig &config)
      : ParallelKernel(config.valueSize * kBlockTokens), config(config) {}
  std::string name() const override { return "mix" + config.suffix(); }
  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = config.parameters();
    all.insert(all.begin(), {"scores", Parameter::Kind::Input});
    return all;
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["heads"], arguments["queries"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("heads") * integer("queries");
  }

  void emitRun(Emitter &, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    ForwardHead head(config, arguments, span.layout(), coordinates[0],
                     coordinates[1]);
    ScoreMatrix scores(arguments, "scores", head.batch, head.head);
    span.forEach(
        [&](Expr query) { emitRow(head, query, scores, span.lanes()); });
  }

  void emitRow(const ForwardHead &head, Expr query, const ScoreMatrix &scores,
               int64_t vectorLanes) const {
    Emitter &emit = query.emitter();
    Expr keys = head.keys.count();
    Coordinates row{Fragment::of(query)};
    SoftmaxState state = head.start(row);
    Fragment correction =
        head.softmax.raise(state, head.softmax.peak(keys, [&](Expr key) {
          return Fragment::of(scores.at(query, key).load());
        }));
    auto weigh = [&](Expr, const Fragment &score) {
      SoftmaxState copy = state;
      return head.softmax.weigh(copy, score);
    };
    state.sum =
        state.sum + scores.sumOverKeys(query, kMinusInfinity,
                                       Fragment::of(emit.f32(0)), weigh);
    SoftmaxState total = head.finish(state, row);

    auto mixColumns = [&](Expr first, unsigned vectors, int64_t lanes) {
      auto load = [&](Pointer from) {
        return Fragment(1, vectors, [&](unsigned, unsigned vector) {
          return from.load(first + vector * lanes, lanes).to(emit.getF32Type());
        });
      };
      Fragment sums = scores.sumOverKeys(
          query, kMinusInfinity,
          Fragment::filled(1, vectors, emit.f32(0).broadcast(lanes)),
          [&](Expr key, const Fragment &score) {
            auto tags = [&] { return head.tags(row, {Fragment::of(key)}); };
            return head.drop(weigh(key, score), tags) * load(head.v[key]);
          });
      if (config.accumulates)
        sums = sums + load(head.acc[query]) * correction;
      Fragment result = head.output(total, sums);
      for (unsigned vector = 0; vector < vectors; ++vector)
        head.result[query].store(first + vector * lanes, result.at(0, vector));
    };
    // Whole groups of vectors, then the other vectors, and likewise scalars.
    int64_t done = 0;
    for (int64_t lanes : {vectorLanes, int64_t{1}}) {
      int64_t vectors = (config.valueSize - done) / lanes;
      int64_t rest = vectors % kGroupVectors;
      int64_t grouped = done + (vectors - rest) * lanes;
      if (grouped > done)
        emit.loop(done, grouped, kGroupVectors * lanes,
                  [&](Expr first) { mixColumns(first, kGroupVectors, lanes); });
      if (rest > 0)
        mixColumns(emit.i64(grouped), rest, lanes);
      done += vectors * lanes;
    }
  }

  ForwardConfig config;
};

} // namespace

std::unique_ptr<Kernel> ScoresOp::getKernel() {
  return std::make_unique<Scores>(ForwardConfig::of(*this));
}

std::unique_ptr<Kernel> MixOp::getKernel() {
  return std::make_unique<Mix>(ForwardConfig::of(*this));
}

} // namespace meshattn::kernels
