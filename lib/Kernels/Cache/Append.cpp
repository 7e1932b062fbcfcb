// `advance` decides for all the requests at once whether the new tokens fit,
// and gives the new lengths. `append` then writes those that fall here.

#include "Kernels/Cache/Cache.h"
#include "Kernels/Grid.h"
#include "Kernels/Movement/TokenOrder.h"

using namespace mlir;

namespace meshattn::kernels {

/// Whether a request that has `begin` tokens can take `count` more.
static Expr fits(AdvanceOp op, const Arguments &arguments, Expr row, Expr begin,
                 Expr count) {
  Expr slots = arguments["slots"], end = begin + count;
  Expr hasRoom =
      (begin >= 0) & (count >= 0) & (count <= arguments["tokens"]) &
      (end <= (op.getPaged() ? slots * arguments["page_count"] : slots));
  if (!op.getPaged())
    return hasRoom;
  auto check = [&](Expr entry, Exprs soFar) {
    Expr page =
        integerAt(arguments, "pages", row * arguments["page_count"] + entry);
    return Exprs{soFar[0] & (page >= 0) & (page < arguments["pool_pages"])};
  };
  Expr first = begin / slots;
  Expr last = select(hasRoom & (count > 0), ceilDiv(end, slots), first);
  return row.emitter().loop(first, last, 1, hasRoom, check)[0];
}

static void advance(AdvanceOp op, const Arguments &arguments, Point) {
  Emitter &emit = arguments.emitter();
  Type i8 = emit.getI8Type(), i32 = emit.getI32Type();
  Expr restarts = arguments["restart"] != 0;
  auto countOf = [&](Expr rows) {
    return op.getCounts() ? arguments.buffer("counts", i32).load(rows)
                          : arguments["tokens"];
  };
  Expr ok =
      visit(emit.i64(0), arguments["batch"], [&](Expr row) {
        Expr begin = select(restarts, 0, integerAt(arguments, "lengths", row));
        return !fits(op, arguments, row, begin, countOf(row).to(row.type()));
      }) == 0;
  auto grow = [&](Expr length, Expr count) {
    return select(ok, select(restarts, 0, length) + count.to(i32), length);
  };
  forTiles(tile::Side::Columns, arguments["batch"], {},
           [&](Expr rows, const Exprs &) {
             Expr lengths = arguments.buffer("lengths", i32).load(rows);
             arguments.buffer("new_lengths", i32)
                 .store(rows, map(grow, lengths, countOf(rows)));
             return Exprs();
           });
  arguments.buffer("ok", i8).store(0, ok.to(i8));
}

std::unique_ptr<Kernel> AdvanceOp::getKernel() {
  SmallVector<StringRef> inputs = {"lengths"}, pool;
  if (getCounts())
    inputs.push_back("counts");
  if (getPaged()) {
    inputs.push_back("pages");
    pool = {"page_count", "pool_pages"};
  }
  return gridKernel(
      {llvm::formatv("advance{0}{1}", getCounts() ? "_counts" : "",
                     getPaged() ? "_paged" : ""),
       signature(inputs, {"new_lengths", "ok"},
                 {"batch", "tokens", "slots", "restart"}, pool),
       [](const Arguments &arguments) {
         return Exprs{arguments.emitter().i64(1)};
       },
       GridAttr::kTaskBytes, Item::Long},
      std::bind_front(advance, *this));
}

constexpr double kLargestStep = 127;

/// Magnitudes are compared as integers, so that a NaN wins and is not lost.
static Expr scaleOf(Pointer head, Expr size) {
  Emitter &emit = size.emitter();
  Type f32 = emit.getF32Type();
  auto raise = [&](Expr known, Expr value) {
    return max(known, value.to(f32).bitcast(known.type()) &
                          std::numeric_limits<int32_t>::max());
  };
  Expr shares =
      accumulate(size, splatRow(emit.i32(0)), [&](Expr at, Expr known) {
        return map(raise, known, head.load(at));
      });
  return reduce(tile::Combiner::Max, shares, {}).bitcast(f32) / kLargestStep;
}

static Expr quantize(Expr value, Expr scale) {
  // Floats from 2^23 to 2^24 are the integers, so adding this one rounds to the
  // nearest, and leaves that in the low bits.
  constexpr double kRounder = 3 << 22;
  Emitter &emit = value.emitter();
  Expr steps = value.to(scale.type()) / select(scale > 0, scale, 1);
  return (max(min(steps, kLargestStep), -kLargestStep) + kRounder)
      .bitcast(emit.getI32Type())
      .to(emit.getI8Type());
}

/// An item is one head of one new token.
static void append(AppendOp op, const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  // Tokens are counted in i32, since dividing an i64 can be a call.
  Type i32 = emit.getI32Type();
  Arguments order;
  for (StringRef name : kOrder)
    order.add(name, arguments[name].to(i32));
  Expr row = point[0], item = point[1].to(i32);
  Expr piece = arguments["piece"].to(i32), size = arguments["slots"].to(i32);
  Chunk chunk(order, piece, item / order["chunk"]);
  Expr index =
      select(arguments["dealt"] != 0, chunk.global + item - chunk.local, item);
  Expr count = op.getCounts() ? arguments.buffer("counts", i32).load(row)
                              : order["size"];
  // A row that is padding has a length of 0, and so starts before that.
  Expr token = arguments.buffer("lengths", i32).load(row) - count + index;
  Expr page = token / size;
  Holder holder(order, token - page * size);
  Expr ok = arguments.buffer("ok", emit.getI8Type()).load() != 0;
  Expr isKept = ok & (index < count) & (token >= 0);
  emit.when(isKept & (holder.piece == piece), [&] {
    Slots slots(CacheFormat::of(op), arguments, row,
                op.getPaged()
                    ? page * arguments["page_slots"].to(i32) + holder.local
                    : holder.local);
    Expr firstHead =
        (row * arguments["local"] + point[1]) * arguments["kv_heads"];
    auto write = [&](const std::string &name, Expr width, Expr head) {
      Pointer from = arguments.buffer("new_" + name, op.getType()) +
                     (firstHead + head) * width;
      Address to = slots.rows(name, op.getType(), head).pointer();
      Expr scale;
      if (op.getQuantized())
        slots.scales(name, head).write(scale = scaleOf(from, width));
      forTiles(tile::Side::Columns, width, {}, [&](Expr at, const Exprs &) {
        Expr values = from.load(at);
        to.at(at, slots.step(name))
            .write(op.getQuantized() ? map(quantize, values, scale) : values);
        return Exprs();
      });
    };
    point.forEach([&](Expr head) {
      write("k", arguments["head_size"], head);
      write("v", arguments["value_size"], head);
    });
  });
}

std::unique_ptr<Kernel> AppendOp::getKernel() {
  constexpr int64_t kTypicalHeadBytes = 1024;
  CacheFormat format = CacheFormat::of(*this);
  SmallVector<StringRef> inputs = {"new_k", "new_v", "lengths", "ok"};
  if (getCounts())
    inputs.push_back("counts");
  std::vector<Parameter> own = signature(
      inputs, {"k", "v"},
      {"batch", "keys", "kv_heads", "head_size", "value_size", "slots", "piece",
       "dealt", "k_batch_stride", "k_token_stride", "k_head_stride",
       "v_batch_stride", "v_token_stride", "v_head_stride"},
      kOrder);
  return gridKernel(
      {llvm::formatv("append_{0}{1}{2}", getType(), format.formatSuffix(),
                     getCounts() ? "_counts" : ""),
       format.withFormat(own, Parameter::Kind::Output),
       sizes({"batch", "local", "kv_heads"}), kTypicalHeadBytes, Item::Long},
      std::bind_front(append, *this));
}

} // namespace meshattn::kernels
