// `list_keys` makes each query's list a short sequence of its own: the slots of
// the keys that are here, once each and in the list's order, with their tags.
// The other kernels then take it as they take any keys.
//
// Repeats are found by a hash table, which lies where the tags will. One thread
// takes a list, or where lists are few, the keys that hash to one of its parts.
//
// Lists that cover much of a short sequence go by `list_mask` and `check_lists`
// instead, and the other kernels then see only a mask tensor.

#include "Kernels/Attention/TagRow.h"

using namespace mlir;

namespace meshattn::kernels {

static void findSlots(const Arguments &arguments, Point point) {
  Type i32 = arguments.emitter().getI32Type();
  point.forEach([&](Expr slot) {
    Expr index =
        integerAt(arguments, "tags", point[0] * 3 * arguments["local"] + slot);
    index.emitter().when((index >= 0) & (index < arguments["all_keys"]), [&] {
      arguments.buffer("table", i32)
          .store(point[0] * arguments["all_keys"] + index, (slot + 1).to(i32));
    });
  });
}

Kernel FindSlotsOp::getKernel() {
  return gridKernel(*this, "find_slots",
                    {{"tags"}, {"table"}, {"rows", "local", "all_keys"}},
                    sizes({"rows", "local"}), findSlots, 2 * sizeof(int32_t));
}

static Expr isOutOfRange(const Arguments &arguments, Expr key) {
  return (key < -1) | (key >= arguments["all_keys"].to(key.type()));
}

/// A list has one thread, since a repeated key would be a race.
static void listMask(const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Expr queries = arguments["queries"], lists = arguments["all_lists"];
  // Knowing the sign lets one comparison test both ends of the range.
  Expr length = arguments["length"], keys = max(arguments["all_keys"], 0);
  Expr list = min((arguments["head_offset"] + point[1]) / arguments["group"],
                  lists - 1);
  point.forEach([&](Expr query) {
    Pointer given = arguments.buffer("key_indices", emit.getI32Type()) +
                    ((point[0] * queries + query) * lists + list) * length;
    Pointer row =
        arguments.buffer("mask", emit.getI8Type()) +
        ((point[0] * arguments["heads"] + point[1]) * queries + query) * keys;
    emit.loop(0, length, 1, [&](Expr at) {
      Expr key = given.load(at).to(emit.getI64Type());
      emit.when((key >= 0) & (key < keys),
                [&] { row.store(key, emit.constant(emit.getI8Type(), 1)); });
    });
  });
}

Kernel ListMaskOp::getKernel() {
  return gridKernel(*this, "list_mask",
                    {{"key_indices"},
                     {"mask"},
                     {"batch", "queries", "all_lists", "length", "all_keys",
                      "heads", "group", "head_offset"}},
                    sizes({"batch", "heads", "queries"}), listMask,
                    GridAttr::kTaskBytes / 64);
}

static void checkLists(const Arguments &arguments, Point point) {
  Emitter &emit = arguments.emitter();
  Type i32 = emit.getI32Type();
  Expr queries = arguments["queries"];
  Expr entries = arguments["all_lists"] * arguments["length"];
  point.forEach([&](Expr query) {
    Pointer given = arguments.buffer("key_indices", i32) +
                    (point[0] * queries + query) * entries;
    auto check = [&](Expr key, Expr seen) {
      return seen | isOutOfRange(arguments, key).to(i32);
    };
    Expr faults =
        reduceRow(tile::Combiner::Max, given, entries, emit.i32(0), check);
    Pointer tag = arguments.buffer("q_tags", i32) +
                  (min(point[0], arguments["rows"] - 1) * 3 * queries + query);
    Expr index = tag.load();
    Tag{select((faults != 0) & (index >= 0), kInvalidIndex, index),
        tag.load(queries), tag.load(2 * queries)}
        .store(arguments.buffer("tags", i32) + (point[0] * 3 * queries + query),
               queries);
  });
}

Kernel CheckListsOp::getKernel() {
  return gridKernel(
      *this, "check_lists",
      {{"key_indices", "q_tags"},
       {"tags"},
       {"batch", "queries", "all_lists", "length", "all_keys", "rows"}},
      sizes({"batch", "queries"}), checkLists, GridAttr::kTaskBytes / 256,
      Item::Long);
}

namespace {

/// A number below `count`, from the high bits of a product.
Expr hash(Expr key, int64_t factor, Expr count) {
  return ((key * factor) & UINT32_MAX) * count >> 32;
}

/// One batch row's keys, by the formula of their order or by `find_slots`.
struct Keys {
  Keys(ListKeysOp op, const Arguments &arguments, Expr batch)
      : op(op), arguments(arguments), row(min(batch, arguments["rows"] - 1)) {
    if (!op.getByTable())
      order.emplace(arguments, row,
                    op.getLengths() ? std::optional(Side::Keys) : std::nullopt);
  }

  /// -1 if it is not here.
  Expr slotOf(Expr key) const {
    if (order)
      return order->find(key);
    return integerAt(arguments, "table", row * arguments["all_keys"] + key) - 1;
  }
  Tag tagOf(Expr key, Expr slot) const {
    Emitter &emit = key.emitter();
    if (order)
      return order->of(key, slot, emit.boolean(true), op.getPositions(),
                       op.getSegments());
    Expr plane = arguments["local"];
    Pointer first = arguments.buffer("kv_tags", emit.getI32Type()) +
                    (row * 3 * plane + slot);
    return {first.load(), first.load(plane), first.load(2 * plane)};
  }

  mutable ListKeysOp op;
  const Arguments &arguments;
  Expr row;
  std::optional<TagRow> order;
};

void listKeys(ListKeysOp op, const Arguments &arguments, Expr list, Expr part) {
  constexpr int64_t kPartFactor = 0x85ebca6b, kTableFactor = 0x9e3779b1;
  Emitter &emit = arguments.emitter();
  Type i32 = emit.getI32Type(), i64 = emit.getI64Type();
  Expr length = arguments["length"], zero = emit.i64(0), none = emit.i32(-1);
  Expr query = list / arguments["lists"], heads = arguments["all_lists"];
  Expr head = arguments["kv_head_offset"] + list - query * arguments["lists"];
  Pointer given = arguments.buffer("key_indices", i32) +
                  (query * heads + min(head, heads - 1)) * length;
  Keys keys(op, arguments, query / arguments["queries"]);
  auto partOf = [&](Expr key) {
    return hash(key, kPartFactor, arguments["parts"]);
  };

  // Every entry is in some part, so the parts' ranges cover the list.
  auto count = [&](Expr at, const Exprs &seen) -> Exprs {
    Expr key = given.load(at).to(i64);
    Expr isBad = isOutOfRange(arguments, key);
    return {seen[0] + (partOf(key) < part).to(i64),
            seen[1] + (partOf(key) == part).to(i64), seen[2] | isBad.to(i64)};
  };
  Exprs counts = emit.loop(0, length, 1, {zero, zero, zero}, count);
  Expr first = counts[0], room = counts[1];
  emit.when(part == 0, [&] {
    arguments.buffer("faults", i32).store(list, counts[2].to(i32));
  });
  Pointer slots = arguments.buffer("slots", i32) + (list * length + first);
  Pointer tags = arguments.buffer("tags", i32) + (list * 3 * length + first);
  // Apart from what follows, so that a warp's threads then all have work.
  auto collect = [&](Expr at, Expr taken) {
    Expr key = given.load(at).to(i64);
    Expr isOwn = partOf(key) == part;
    emit.when(isOwn, [&] {
      Tag{key.to(i32), none, none}.store(tags + taken, length);
    });
    return taken + isOwn.to(i64);
  };
  foldOver(0, length, zero, collect);

  auto bucket = [&](Expr number) {
    return tags + (((number & 1) + 1) * length + (number >> 1));
  };
  auto keep = [&](Expr at, Expr kept) {
    Expr key = tags.load(at).to(i64);
    Expr slot =
        branch((key >= 0) & (key < arguments["all_keys"]),
               [&] { return keys.slotOf(key); }, [&] { return emit.i64(-1); });
    auto enter = [&] {
      auto isTaken = [&](const Exprs &number) {
        Expr held = bucket(number[0]).load().to(i64);
        return (held >= 0) & (held != key);
      };
      auto next = [&](const Exprs &number) {
        return Exprs{select(number[0] + 1 == 2 * room, 0, number[0] + 1)};
      };
      Pointer place = bucket(
          emit.loopWhile(hash(key, kTableFactor, 2 * room), isTaken, next)[0]);
      Expr isNew = place.load() < 0;
      place.store(0, key.to(i32));
      tags.store(kept, key.to(i32));
      slots.store(kept, slot.to(i32));
      return kept + isNew.to(i64);
    };
    return branch(slot >= 0, enter, [&] { return kept; });
  };
  Expr kept = foldOver(0, room, zero, keep);

  emit.loop(0, kept, 1, [&](Expr at) {
    keys.tagOf(tags.load(at).to(i64), slots.load(at).to(i64))
        .store(tags + at, length);
  });
  emit.loop(kept, room, 1, [&](Expr at) {
    Tag{none, emit.i32(0), none}.store(tags + at, length);
    slots.store(at, none);
  });
}

} // namespace

Kernel ListKeysOp::getKernel() {
  using enum Parameter::Kind;
  StringRef table = onlyIf(getByTable(), "table");
  StringRef positions = onlyIf(getPositions(), "positions");
  StringRef segments = onlyIf(getSegments(), "segments");
  StringRef lengths = onlyIf(getLengths(), "lengths");
  Signature parameters({"key_indices", positions, segments, lengths, table,
                        onlyIf(getByTable(), "kv_tags")},
                       {"slots", "tags", "faults"},
                       {"batch", "queries", "lists", "all_lists", "length",
                        "kv_head_offset", "all_keys", "parts", "rows",
                        onlyIf(getLengths(), "keys")});
  if (getByTable())
    parameters.add(Integer, {"local"});
  else
    parameters
        .add(Integer, {"piece", "position_offset", "block", "padded_block"})
        .add(Integer, kOrder);
  auto extents = [](const Arguments &sizes) {
    return Exprs{sizes["batch"] * sizes["queries"] * sizes["lists"] *
                 sizes["parts"]};
  };
  auto program = [op = *this](const Arguments &arguments, Point point) {
    Expr parts = arguments["parts"];
    point.forEach([&](Expr item) {
      listKeys(op, arguments, item / parts, item % parts);
    });
  };
  return gridKernel(*this,
                    joinWords("list_keys", table, positions, segments, lengths),
                    parameters, extents, program, GridAttr::kTaskBytes / 8);
}

} // namespace meshattn::kernels
