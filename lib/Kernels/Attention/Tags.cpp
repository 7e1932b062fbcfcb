// `tags` says what each token of a piece is, and `bounds` sums that up for each
// run of tokens. Visibility reads both.

#include "Kernels/Attention/Visibility.h"
#include "Kernels/Movement/TokenOrder.h"
#include "Kernels/Parallel.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

#include <limits>

using namespace mlir;

namespace meshattn::kernels {
namespace {

constexpr int32_t kMaxPosition = 1 << 30;

class PieceTags final : public ParallelKernel {
public:
  PieceTags(bool hasPositions, bool hasSegments, std::optional<Side> lengths)
      : ParallelKernel(3 * sizeof(int32_t)), hasPositions(hasPositions),
        hasSegments(hasSegments), lengths(lengths) {}
  std::string name() const override {
    return llvm::formatv("tags{0}{1}{2}{3}", hasPositions ? "_positions" : "",
                         hasSegments ? "_segments" : "",
                         lengths == Side::Queries ? "_shifted" : "",
                         lengths == Side::Keys ? "_cut" : "");
  }
  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = signature(
        {}, {"tags"},
        {"rows", "piece", "position_offset", "block", "padded_block"}, kOrder);
    auto addInput = [&](const char *name) {
      all.insert(all.begin(), {name, Parameter::Kind::Input});
    };
    if (lengths) {
      addInput("lengths");
      all.push_back({"keys", Parameter::Kind::Integer});
    }
    if (hasSegments)
      addInput("segments");
    if (hasPositions)
      addInput("positions");
    return all;
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["rows"], Chunk::count(arguments), arguments["chunk"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("rows") * Chunk::itemCount(integer);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type i32 = emit.getI32Type();
    Expr row = coordinates[0], piece = arguments["piece"];
    Chunk chunk(arguments, piece, coordinates[1]);
    Expr plane = arguments["local"];
    Expr offset = arguments["position_offset"], end = arguments["size"];
    Expr hasBadLength = emit.boolean(false);
    if (lengths) {
      Expr length = arguments.buffer("lengths", i32).load(row).to(end.type());
      hasBadLength = (length < 0) | (length > arguments["keys"]);
      // With every key in sight, the NaN also reaches all of the gradients.
      length = select(hasBadLength, arguments["keys"], length);
      if (lengths == Side::Keys)
        end = min(end, length);
      else
        offset = offset + length - arguments["keys"];
    }
    Expr exists = (piece >= 0) & (piece < arguments["devices"]);
    Pointer tags =
        arguments.buffer("tags", i32) + (row * 3 * plane + chunk.local);
    span.below(chunk.length).forEach([&](Expr item) {
      auto given = [&](StringRef name) {
        return arguments.buffer(name, i32).load(row * plane + chunk.local +
                                                item);
      };
      Expr slot = chunk.global + item;
      Expr block = slot / arguments["padded_block"];
      Expr within = slot - block * arguments["padded_block"];
      Expr index = block * arguments["block"] + within;
      Expr segment = hasSegments ? given("segments") : emit.i32(0);
      Expr isReal = exists & (within < arguments["block"]) & (index < end) &
                    (segment >= 0);
      Expr position =
          hasPositions ? given("positions") : (index + offset).to(i32);
      Expr isFar = (position < -kMaxPosition) | (position > kMaxPosition);
      Expr tag =
          select(isReal, select(isFar, kInvalidIndex, index.to(i32)), -1);
      if (lengths == Side::Queries)
        tag = select(hasBadLength, kInvalidIndex, tag);
      tags.store(item, tag);
      tags.store(plane + item, position);
      tags.store(2 * plane + item, select(isReal, segment, -1));
    });
  }

  bool hasPositions, hasSegments;
  /// The side that the lengths of the keys act on.
  std::optional<Side> lengths;
};

class RunBounds final : public ParallelKernel {
public:
  RunBounds() : ParallelKernel(2 * kRunLength * sizeof(int32_t)) {}
  std::string name() const override { return "bounds"; }
  std::vector<Parameter> parameters() const override {
    return signature({"tags"}, {"bounds"}, {"rows", "tokens"});
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["rows"], ceilDiv(arguments["tokens"], kRunLength)};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("rows") *
           llvm::divideCeilSigned(integer("tokens"), kRunLength);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type i32 = emit.getI32Type();
    Expr row = coordinates[0], tokens = arguments["tokens"];
    Pointer positions = arguments.buffer("tags", i32) + (row * 3 + 1) * tokens;
    Pointer segments = positions + tokens;
    Pointer bounds =
        arguments.buffer("bounds", i32) + row * ceilDiv(tokens, kRunLength) * 4;
    span.forEach([&](Expr run) {
      Expr top = emit.i32(std::numeric_limits<int32_t>::max());
      Expr bottom = emit.i32(std::numeric_limits<int32_t>::min());
      Expr first = run * kRunLength, end = min(first + kRunLength, tokens);
      Expr padding = emit.i32(-1);
      Exprs found = emit.loop(
          first, end, 1,
          {top, bottom, select(end - first < kRunLength, padding, top),
           padding},
          [&](Expr token, Exprs seen) {
            Expr position = positions.load(token);
            Expr segment = max(segments.load(token), padding);
            Expr isReal = segment >= 0;
            return Exprs{min(seen[0], select(isReal, position, top)),
                         max(seen[1], select(isReal, position, bottom)),
                         min(seen[2], segment), max(seen[3], segment)};
          });
      for (auto [field, value] : llvm::enumerate(found))
        bounds.store(run * 4 + field, value);
    });
  }
};

} // namespace

std::unique_ptr<Kernel> TagsOp::getKernel() {
  return std::make_unique<PieceTags>(getPositions(), getSegments(),
                                     getLengths());
}

std::unique_ptr<Kernel> BoundsOp::getKernel() {
  return std::make_unique<RunBounds>();
}

} // namespace meshattn::kernels
