#include "Kernels/Common/Merge.h"

#include "Kernels/Common/Forward.h"
#include "Kernels/Common/Parallel.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

class Merge final : public ParallelKernel {
public:
  Merge(Type type, bool hasSinks)
      : ParallelKernel(2 * sizeof(float)), type(type), hasSinks(hasSinks) {}
  std::string name() const override {
    return llvm::formatv("merge_{0}{1}", type, hasSinks ? "_sinks" : "");
  }
  std::vector<Parameter> parameters() const override {
    using enum Parameter::Kind;
    std::vector<Parameter> all = {{"acc", Input},     {"max", Input},
                                  {"sum", Input},     {"out", Output},
                                  {"lse", Output},    {"parts", Integer},
                                  {"batch", Integer}, {"queries", Integer},
                                  {"heads", Integer}, {"value_size", Integer}};
    if (hasSinks) {
      all.insert(all.begin() + 3, {"sinks", Input});
      all.insert(all.end(),
                 {{"head_offset", Integer}, {"total_heads", Integer}});
    }
    return all;
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["queries"], arguments["heads"],
            arguments["value_size"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("queries") * integer("heads") *
           integer("value_size");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f32 = emit.getF32Type();
    Expr batch = coordinates[0], query = coordinates[1], head = coordinates[2];
    Expr queries = arguments["queries"], heads = arguments["heads"];
    Expr parts = arguments["parts"], width = arguments["value_size"];
    Expr rows = arguments["batch"] * heads * queries;
    Expr statistic = (batch * heads + head) * queries + query;
    Expr first = ((batch * queries + query) * heads + head) * width;
    auto stateOf = [&](Expr part) -> SoftmaxState {
      Expr at = part * rows + statistic;
      return {Tile::of(arguments.buffer("max", f32).load(at)),
              Tile::of(arguments.buffer("sum", f32).load(at))};
    };

    Softmax softmax(span.layout(), std::nullopt);
    Tile peak =
        softmax.peak(parts, [&](Expr part) { return stateOf(part).max; });
    // No weight is negative, so -1 can mark a part that saw no key.
    auto weigh = [&](Expr part) {
      SoftmaxState state = stateOf(part);
      Expr isEmpty = state.max.at(0) == kMinusInfinity;
      return select(isEmpty, -1, softmax.raise(state, peak).at(0));
    };

    span.withTable(parts, weigh, [&](Span::Table weightOf) {
      auto addUp = [&](int64_t lanes, function_ref<Expr(Expr, Expr)> term) {
        Expr zero = emit.f32(0).broadcast(lanes);
        return Tile::of(emit.loop(0, parts, 1, zero, [&](Expr part, Exprs sum) {
          return Exprs{sum[0] + term(part, weightOf(part))};
        })[0]);
      };
      // The sum of an empty part is 0, or NaN if all of its scores were.
      SoftmaxState total{peak, addUp(1, [&](Expr part, Expr weight) {
                           return weight * stateOf(part).sum.at(0);
                         })};
      SoftmaxState withSink =
          hasSinks ? softmax.addSink(total, perHead(arguments, "sinks", head))
                   : total;
      span.below(emit.i64(1)).forEach([&](Expr) {
        arguments.buffer("lse", f32)
            .store(statistic, softmax.logSumExp(withSink).at(0));
      });
      Pointer partials = arguments.buffer("acc", f32) + first;
      Pointer out = arguments.buffer("out", type) + first;
      span.forEachVector([&](Expr item, int64_t lanes) {
        Tile sum = addUp(lanes, [&](Expr part, Expr weight) {
          Expr values = partials.load(part * rows * width + item, lanes);
          return select(weight < 0, 0, weight * values);
        });
        out.store(item, softmax.normalize(total, sum).at(0).to(type));
      });
    });
  }

  Type type;
  bool hasSinks;
};

} // namespace

std::unique_ptr<Kernel> getMerge(DictionaryAttr descriptor,
                                 ErrorEmitter emitError) {
  Type type = readFloatType(descriptor, emitError);
  if (!type)
    return nullptr;
  std::optional sinks = readOption(descriptor, "sinks", emitError);
  if (!sinks)
    return nullptr;
  return std::make_unique<Merge>(type, *sinks);
}

} // namespace meshattn::kernels
