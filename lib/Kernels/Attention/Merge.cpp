// Partials over disjoint keys add up once they share a maximum. Bringing one
// to the greatest of them is the step that the online softmax takes for each
// block of keys.

#include "Kernels/Attention/Forward.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// A packed row is `acc`, `max` and `sum`.
constexpr int64_t kStatistics = 2;

class Merge final : public ParallelKernel {
public:
  /// With no `type` it does not finalize, and packs the partial.
  Merge(Type type, bool hasSinks, bool isPacked)
      : ParallelKernel(2 * sizeof(float)), type(type), hasSinks(hasSinks),
        isPacked(isPacked) {}
  std::string name() const override {
    if (!type)
      return "partial_pack";
    return llvm::formatv("merge_{0}{1}{2}", type, hasSinks ? "_sinks" : "",
                         isPacked ? "_packed" : "");
  }
  std::vector<Parameter> parameters() const override {
    SmallVector<StringRef> inputs = {"acc", "max", "sum"};
    SmallVector<StringRef> outputs = {"out", "lse"};
    SmallVector<StringRef> integers = {"parts", "batch", "queries", "heads",
                                       "value_size"};
    if (isPacked)
      inputs = {"packed"};
    if (!type)
      outputs = {"packed"};
    if (hasSinks) {
      inputs.push_back("sinks");
      integers.append({"head_offset", "total_heads"});
    }
    return signature(inputs, outputs, integers);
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
    Expr row = (batch * queries + query) * heads + head;
    auto packedRow = [&](Expr number) {
      return arguments.buffer("packed", f32) + number * (width + kStatistics);
    };
    auto accOf = [&](Expr part) {
      Expr number = part * rows + row;
      return isPacked ? packedRow(number)
                      : arguments.buffer("acc", f32) + number * width;
    };
    auto stateOf = [&](Expr part) -> SoftmaxState {
      if (isPacked)
        return {Fragment::of(accOf(part).load(width)),
                Fragment::of(accOf(part).load(width + 1))};
      Expr at = part * rows + statistic;
      return {Fragment::of(arguments.buffer("max", f32).load(at)),
              Fragment::of(arguments.buffer("sum", f32).load(at))};
    };

    Softmax softmax(span.layout(), std::nullopt);
    Fragment peak =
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
        return Fragment::of(
            emit.loop(0, parts, 1, zero, [&](Expr part, Exprs sum) {
              return Exprs{sum[0] + term(part, weightOf(part))};
            })[0]);
      };
      // The sum of an empty part is 0, or NaN if all of its scores were.
      SoftmaxState total{peak, addUp(1, [&](Expr part, Expr weight) {
                           return weight * stateOf(part).sum.at(0);
                         })};
      auto accumulate = [&](Expr item, int64_t lanes) {
        return addUp(lanes, [&](Expr part, Expr weight) {
          return select(weight < 0, 0, weight * accOf(part).load(item, lanes));
        });
      };
      Span firstItem = span.below(emit.i64(1));
      if (!type) {
        Pointer packed = packedRow(row);
        firstItem.forEach([&](Expr) {
          packed.store(width, total.max.at(0));
          packed.store(width + 1, total.sum.at(0));
        });
        span.forEachVector([&](Expr item, int64_t lanes) {
          packed.store(item, accumulate(item, lanes).at(0));
        });
        return;
      }
      SoftmaxState withSink =
          hasSinks ? softmax.addSink(total, perHead(arguments, "sinks", head))
                   : total;
      firstItem.forEach([&](Expr) {
        arguments.buffer("lse", f32)
            .store(statistic, softmax.logSumExp(withSink).at(0));
      });
      Pointer out = arguments.buffer("out", type) + row * width;
      span.forEachVector([&](Expr item, int64_t lanes) {
        Fragment sum = accumulate(item, lanes);
        out.store(item, softmax.normalize(total, sum).at(0).to(type));
      });
    });
  }

  Type type;
  bool hasSinks, isPacked;
};

} // namespace

std::unique_ptr<Kernel> MergeOp::getKernel() {
  return std::make_unique<Merge>(getType(), getSinks(), getPacked());
}

std::unique_ptr<Kernel> PartialPackOp::getKernel() {
  return std::make_unique<Merge>(Type(), /*hasSinks=*/false,
                                 /*isPacked=*/false);
}

} // namespace meshattn::kernels
