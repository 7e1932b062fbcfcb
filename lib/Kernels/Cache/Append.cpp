// `advance` decides for all the requests at once whether the new tokens fit,
// and gives the new lengths. `append` then writes those that fall here.

#include "Kernels/Attention/Decode.h"
#include "Kernels/Movement/TokenOrder.h"
#include "Kernels/Parallel.h"
#include "Target/Gpu/Entry.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// An element of a buffer of i32, as an i64.
Expr integerAt(const Arguments &arguments, StringRef name, Expr index) {
  return arguments.buffer(name, index.emitter().getI32Type())
      .load(index)
      .to(index.type());
}

/// The `count` elements of one item, shared as the item is.
Span elementsOf(const Span &item, Expr count) {
  Emitter &emit = count.emitter();
  if (std::optional<Expr> lane = item.warpLane())
    return {*lane, count, emit.i64(gpu::kWarpSize)};
  return {emit.i64(0), count};
}

/// The greatest of `count` i32 terms that are not negative, or 0. `term` gives
/// up to `lanes` of them at once.
Expr greatestOf(const Span &item, Expr count, int64_t lanes,
                function_ref<Expr(Expr index, int64_t lanes)> term) {
  Emitter &emit = count.emitter();
  auto raise = [&](Operand first, Expr end, int64_t step, Expr initial) {
    return emit.loop(first, end, step, initial, [&](Expr index, Exprs soFar) {
      return Exprs{max(soFar[0], term(index, initial.lanes()))};
    })[0];
  };
  auto greater = [](Expr left, Expr right) { return max(left, right); };
  Expr zero = emit.i32(0);
  if (std::optional<Expr> lane = item.warpLane())
    return item.reduce(raise(*lane, count, gpu::kWarpSize, zero), greater);
  Expr whole = count & -lanes;
  return raise(
      whole, count, 1,
      item.reduce(raise(0, whole, lanes, zero.broadcast(lanes)), greater));
}

class Advance final : public ParallelKernel {
public:
  Advance(bool hasCounts, bool isPaged)
      : ParallelKernel(kTaskBytes, Owner::Warp), hasCounts(hasCounts),
        isPaged(isPaged) {}
  std::string name() const override {
    return llvm::formatv("advance{0}{1}", hasCounts ? "_counts" : "",
                         isPaged ? "_paged" : "");
  }
  std::vector<Parameter> parameters() const override {
    SmallVector<StringRef> inputs = {"lengths"};
    SmallVector<StringRef> integers = {"batch", "tokens", "slots", "restart"};
    if (hasCounts)
      inputs.push_back("counts");
    if (isPaged) {
      inputs.push_back("pages");
      integers.append({"page_count", "pool_pages"});
    }
    return signature(inputs, {"new_lengths", "ok"}, integers);
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"].emitter().i64(1)};
  }
  int64_t itemCount(IntegerLookup) const override { return 1; }

  /// The tokens that a request would gain.
  struct Growth {
    Expr begin, end;
  };
  Growth growthOf(const Arguments &arguments, Expr row) const {
    Expr begin = select(arguments["restart"] != 0, 0,
                        integerAt(arguments, "lengths", row));
    return {begin, begin + (hasCounts ? integerAt(arguments, "counts", row)
                                      : arguments["tokens"])};
  }

  Expr fits(Emitter &emit, const Arguments &arguments, Expr row) const {
    Growth growth = growthOf(arguments, row);
    Expr count = growth.end - growth.begin, slots = arguments["slots"];
    Expr hasRoom =
        (growth.begin >= 0) & (count >= 0) & (count <= arguments["tokens"]) &
        (growth.end <= (isPaged ? slots * arguments["page_count"] : slots));
    if (!isPaged)
      return hasRoom;
    Expr first = growth.begin / slots;
    Expr end = select(hasRoom & (count > 0), ceilDiv(growth.end, slots), first);
    return emit.loop(first, end, 1, hasRoom, [&](Expr entry, Exprs soFar) {
      Expr page =
          integerAt(arguments, "pages", row * arguments["page_count"] + entry);
      return Exprs{soFar[0] & (page >= 0) & (page < arguments["pool_pages"])};
    })[0];
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    Type i32 = emit.getI32Type();
    Expr batch = arguments["batch"];
    Expr misfits = greatestOf(span, batch, 1, [&](Expr row, int64_t) {
      return (!fits(emit, arguments, row)).to(i32);
    });
    Expr ok = misfits == 0;
    elementsOf(span, batch).forEach([&](Expr row) {
      Expr length = select(ok, growthOf(arguments, row).end,
                           integerAt(arguments, "lengths", row));
      arguments.buffer("new_lengths", i32).store(row, length.to(i32));
    });
    span.once([&] {
      arguments.buffer("ok", emit.getI8Type())
          .store(0, ok.to(emit.getI8Type()));
    });
  }

  bool hasCounts, isPaged;
};

/// An item is one head of one new token.
class Append final : public ParallelKernel {
public:
  Append(Type type, CacheFormat format, bool hasCounts)
      : ParallelKernel(kHeadBytes, Owner::Warp), type(type), format(format),
        hasCounts(hasCounts) {}
  std::string name() const override {
    return llvm::formatv("append_{0}{1}{2}", type, format.formatSuffix(),
                         hasCounts ? "_counts" : "");
  }
  std::vector<Parameter> parameters() const override {
    SmallVector<StringRef> inputs = {"new_k", "new_v", "lengths", "ok"};
    if (hasCounts)
      inputs.push_back("counts");
    return format.withFormat(
        signature(inputs, {"k", "v"},
                  {"batch", "keys", "kv_heads", "head_size", "value_size",
                   "slots", "piece", "dealt", "k_batch_stride",
                   "k_token_stride", "k_head_stride", "v_batch_stride",
                   "v_token_stride", "v_head_stride"},
                  kOrder),
        Parameter::Kind::Output);
  }

private:
  static constexpr int64_t kHeadBytes = 1024;

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["batch"], arguments["local"], arguments["kv_heads"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("batch") * integer("local") * integer("kv_heads");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    // Tokens are counted in i32, as on a GPU dividing an i64 is a call.
    Type i32 = emit.getI32Type();
    Arguments order;
    for (StringRef name : kOrder)
      order.add(name, arguments[name].to(i32));
    Expr row = coordinates[0], item = coordinates[1].to(i32);
    Expr piece = arguments["piece"].to(i32), slots = arguments["slots"].to(i32);
    Chunk chunk(order, piece, item / order["chunk"]);
    Expr index = select(arguments["dealt"] != 0,
                        chunk.global + item - chunk.local, item);
    Expr count =
        hasCounts ? arguments.buffer("counts", i32).load(row) : order["size"];
    // A row that is padding has a length of 0, and so starts before that.
    Expr token = arguments.buffer("lengths", i32).load(row) - count + index;
    Expr page = token / slots;
    Holder holder(order, token - page * slots);
    Expr ok = arguments.buffer("ok", emit.getI8Type()).load() != 0;
    Expr isKept = ok & (index < count) & (token >= 0);
    emit.when(isKept & (holder.piece == piece), [&] {
      Cache cache(format, format.quantized ? emit.getI8Type() : type, arguments,
                  row);
      Slot slot = cache.locate(
          format.paged ? page * arguments["page_slots"].to(i32) + holder.local
                       : holder.local);
      Expr firstHead =
          (row * arguments["local"] + coordinates[1]) * arguments["kv_heads"];
      span.forEach([&](Expr head) {
        auto write = [&](StringRef source, Expr size, const CacheTensor &rows,
                         const CacheTensor &scales) {
          writeHead(span,
                    arguments.buffer(source, type) + (firstHead + head) * size,
                    size, rows.at(slot, head), rows.dimStride,
                    format.quantized ? scales.at(slot, head) : Pointer());
        };
        write("new_k", arguments["head_size"], cache.k, cache.kScales);
        write("new_v", arguments["value_size"], cache.v, cache.vScales);
      });
    });
  }

  void writeHead(const Span &item, Pointer from, Expr size, Pointer to,
                 Expr stride, Pointer scaleSlot) const {
    Expr scale;
    if (format.quantized) {
      scale = scaleOf(item, from, size);
      item.once([&] { scaleSlot.store(0, scale); });
    }
    auto copy = [&](Expr at, int64_t lanes) {
      Expr values = from.load(at, lanes);
      to.store(at * stride,
               format.quantized ? quantize(values, scale) : values);
    };
    if (format.strided)
      elementsOf(item, size).forEach([&](Expr at) { copy(at, 1); });
    else
      elementsOf(item, size).forEachVector(copy);
  }

  /// Magnitudes are compared as integers, so that a NaN wins and is not lost.
  static Expr scaleOf(const Span &item, Pointer head, Expr size) {
    Emitter &emit = head.address.emitter();
    Type f32 = emit.getF32Type();
    Expr greatest =
        greatestOf(item, size, item.lanes(), [&](Expr at, int64_t lanes) {
          return head.load(at, lanes).to(f32).bitcast(emit.getI32Type()) &
                 std::numeric_limits<int32_t>::max();
        });
    return greatest.bitcast(f32) / kLargest;
  }

  static Expr quantize(Expr values, Expr scale) {
    // Floats from 2^23 to 2^24 are the integers, so adding this one rounds to
    // the nearest, and leaves that in the low bits.
    constexpr double kRounder = 3 << 22;
    Emitter &emit = values.emitter();
    Expr steps = values.to(scale.type()) / select(scale > 0, scale, 1);
    return (max(min(steps, kLargest), -kLargest) + kRounder)
        .bitcast(emit.getI32Type())
        .to(emit.getI8Type());
  }

  static constexpr double kLargest = 127;

  Type type;
  CacheFormat format;
  bool hasCounts;
};

} // namespace

std::unique_ptr<Kernel> AdvanceOp::getKernel() {
  return std::make_unique<Advance>(getCounts(), getPaged());
}

std::unique_ptr<Kernel> AppendOp::getKernel() {
  return std::make_unique<Append>(getType(), CacheFormat::of(*this),
                                  getCounts());
}

} // namespace meshattn::kernels
