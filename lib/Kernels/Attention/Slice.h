//===- Slice.h - A head's tokens and rows, and which keys a query sees ----===//
//
// Visibility is a function of the tags that travel with the tokens, so it is
// the same under every sharding and token order. Each rule is stated twice: on
// single tokens, for the mask, and in Visibility.h on the bounds of many, so
// that most pairs of tiles need no mask at all.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_SLICE_H
#define MESHATTN_LIB_KERNELS_ATTENTION_SLICE_H

#include "Kernels/Attention/Captures.h"
#include "Kernels/Attention/Classes.h"
#include "Kernels/Attention/Visibility.h"
#include "Kernels/Grid.h"
#include "Kernels/UserFunction.h"

namespace meshattn::kernels {

/// The index tag of a query whose results are NaN, because its position or its
/// request's length is out of range.
constexpr int32_t kInvalidIndex = -2;

/// The name, the work and the shared parameters of a kernel of this `kind`.
Kernel attentionKernel(AttentionDeclaration op, llvm::StringRef kind);

/// It may be empty.
mlir::LogicalResult verifyMaskFunction(mlir::Region &function);

/// Whether even a tile with no mask needs its tokens' tags for its scores.
inline bool scoresNeedTags(AttentionDeclaration op) {
  return op.getBias() || op.getAlibi() || !op.getScoreMod().empty();
}

/// The element of `alibi_slopes` or `sinks` for local query heads.
inline Expr perHead(const Arguments &arguments, llvm::StringRef name,
                    Expr head) {
  auto clamp = [&](Expr own) {
    Expr global = max(arguments["head_offset"] + own, 0);
    return min(global, arguments["total_heads"] - 1);
  };
  Address values = arguments.buffer(name, head.emitter().getF32Type());
  return values.at(map(clamp, head)).read();
}

/// Of the `splits` of a decode kernel, how many have any of a batch row's
/// counted keys. The others write no partial.
inline Expr splitsInUse(const Arguments &arguments, Expr batch, Expr splits) {
  constexpr int64_t kKeysOfASplit = 128;
  return min(ceilDiv(integerAt(arguments, "key_counts", batch), kKeysOfASplit),
             splits);
}

/// Some queries, each paired with each of some keys.
struct Pairs {
  TokenTile queries, keys;
  /// Whether the keys stay while tiles of queries pass, or the reverse.
  bool holdsKeys = false;
};

using Window = visibility::Window<Expr>;

inline Window windowOf(const Arguments &arguments) {
  mlir::Type i32 = arguments.emitter().getI32Type();
  return {min(arguments["window_left"], UINT32_MAX).to(i32),
          min(arguments["window_right"], UINT32_MAX).to(i32)};
}

/// By segments, the causal rule and the window.
template <typename Op>
TileClass classifyByRules(Op op, const Arguments &arguments,
                          const Bounds &queries, const Bounds &keys) {
  auto [visible, full] = visibility::classify(
      queries, keys, op.getCausal(),
      op.getWindow() ? std::optional(windowOf(arguments)) : std::nullopt);
  return {visible, full};
}

/// `where` gives the global batch row and heads, if `op` has a mask function.
template <typename Op>
TileClass classify(Op op, const Arguments &arguments,
                   llvm::function_ref<std::pair<Expr, Range>()> where,
                   const Bounds &queries, const Bounds &keys) {
  auto [visible, full] = classifyByRules(op, arguments, queries, keys);
  if (op.getMaskMod().empty())
    return {visible, full};
  auto [batch, heads] = where();
  Range holds =
      rangeOf(op.getMaskMod(), {{batch, batch},
                                heads,
                                {queries.minPosition, queries.maxPosition},
                                {keys.minPosition, keys.maxPosition}});
  return {visible & holds.greatest, full & holds.least};
}

/// A batch row, and a query head, a KV head or a head for each row of a tile.
struct Slice {
  Slice withHead(Expr other) const { return {op, arguments, batch, other}; }
  Expr globalBatch() const {
    return (arguments["batch_offset"] + batch).to(i32);
  }
  Expr globalHead() const {
    Expr first = arguments["head_offset"];
    return map([&](Expr own) { return (first + own).to(i32); }, head);
  }

  /// That of the KV head which this query head reads.
  Slice kvSlice() const {
    // On a GPU, dividing an i64 is a call.
    Expr global = globalHead() / arguments["group"].to(i32);
    // A padded query head maps past the last KV head, and may read any.
    Expr local = global.to(head.type()) - arguments["kv_head_offset"];
    local = max(min(local, arguments["kv_heads"] - 1), 0);
    return withHead(named("kv_head", local));
  }

  /// The batch row's tokens. `side` is "q" or "kv".
  Expr tokens(const std::string &side) const {
    Expr count = arguments[side == "q" ? "queries" : "keys"];
    // The last query has the last key's position.
    if (op.getUntagged())
      return named(side + "_tokens",
                   emit.make<tile::SequenceOp>(
                       count, (arguments["keys"] - count).to(i32)));
    if (side == "kv" && op.getCounted())
      return named("kv_tokens", countedKeys());
    Expr row = min(batch, arguments[side + "_tag_rows"] - 1);
    return named(side + "_tokens",
                 emit.make<tile::TokensOp>(arguments[side + "_tags"],
                                           arguments[side + "_bounds"], row,
                                           count));
  }

  /// A row has room for all the slots, but holds only those that were counted.
  Expr countedKeys() const {
    Expr slots = arguments["keys"];
    Pointer tags = arguments.buffer("kv_tags", i32) + batch * 3 * slots;
    Pointer bounds = arguments.buffer("kv_bounds", i32) +
                     batch * ceilDiv(slots, kRunLength) * 4;
    return emit.make<tile::TokensOp>(tags.address, bounds.address, emit.i64(0),
                                     integerAt(arguments, "key_counts", batch));
  }

  /// The number of the list that a query has for this KV head.
  Expr listOf(Expr query) const {
    Expr lists = arguments["lists"];
    return (batch * arguments["queries"] + query) * lists +
           min(head, lists - 1);
  }
  /// Where some of a list's keys are among those here, as i32, or -1 for none.
  Expr slotsOf(Expr list, Expr entries) const {
    Address all = arguments.buffer("slots", i32);
    return all.at(list, arguments["length"])
        .at(entries)
        .read(arguments["length"], -1);
  }

  /// Some tokens' rows of "q", "k", "v", "out" or "dout".
  Address rows(const std::string &name, Expr tokens) const {
    std::string strides = name == "dout" ? "out" : name;
    return Address(arguments.buffer(name, op.getType()))
        .at(batch, arguments[strides + "_batch_stride"])
        .at(head, arguments[strides + "_head_stride"])
        .at(tokens, arguments[strides + "_token_stride"]);
  }

  /// Likewise of "acc", "dq", "dk" or "dv", which are `[batch, tokens, heads,
  /// size]` with no gaps.
  Address denseRows(llvm::StringRef name, Expr tokens) const {
    bool ofKeys = name == "dk" || name == "dv";
    int64_t size =
        name == "dq" || name == "dk" ? op.getHeadSize() : op.getValueSize();
    mlir::Type type = ofKeys ? op.getWrites().value_or(f32) : f32;
    if (op.isBackward() && op.getFinalizes())
      type = op.getType();
    Expr stride = arguments[ofKeys ? "kv_heads" : "heads"] * size;
    return Address(arguments.buffer(name, type))
        .at(batch, arguments[ofKeys ? "keys" : "queries"] * stride)
        .at(head, emit.i64(size))
        .at(tokens, stride);
  }

  /// Some tokens' elements of an `f32[batch, heads, count]`.
  Address statistic(llvm::StringRef name, Expr tokens, Expr count) const {
    auto row = [&](Expr own) { return batch * arguments["heads"] + own; };
    Address first = arguments.buffer(name, f32);
    return first.at(map(row, head), count).at(tokens);
  }

  /// Each pair's element of `tensor`, which has the strides of the parameter
  /// `name`. What is no token gets some other pair's element.
  Address elements(const Pairs &pairs, const std::string &name,
                   Pointer tensor) const {
    auto clampQuery = [&](Expr query) {
      return min(query, arguments["queries"].to(query.type()) - 1);
    };
    Expr queries = map(clampQuery, pairs.queries.indices);
    Expr keys = map([](Expr key) { return max(key, 0); }, pairs.keys.index());
    return Address(tensor)
        .at(batch, arguments[name + "_batch_stride"])
        .at(head, arguments[name + "_head_stride"])
        .at(queries, arguments[name + "_query_stride"])
        .at(keys, arguments[name + "_key_stride"]);
  }

  TileClass classify(const Bounds &queries, const Bounds &keys) const {
    auto where = [&] {
      Expr b = globalBatch(), h = globalHead();
      return std::pair(b, Range{h, h});
    };
    TileClass pair = kernels::classify(op, arguments, where, queries, keys);
    if (!op.getClassed())
      return {pair.visible, op.getMask() ? emit.boolean(false) : pair.full};
    TileClass cells =
        ClassPlane(arguments, batch, head).classify(queries, keys);
    return {pair.visible & cells.visible,
            classifyByRules(op, arguments, queries, keys).full & cells.full};
  }

  /// `scores`, with -inf for the pairs that are hidden.
  Expr mask(const Pairs &pairs, Expr scores) const {
    // The side that stays gives its padding a segment that no tag has, which
    // leaves one comparison for each pair.
    Expr held = map([](Expr id) { return select(id < 0, INT32_MIN, id); },
                    (pairs.holdsKeys ? pairs.keys : pairs.queries).segment());
    Expr passing = (pairs.holdsKeys ? pairs.queries : pairs.keys).segment();
    Expr bytes = emit.constant(emit.getI8Type(), 1);
    if (op.getMask())
      bytes = elements(pairs, "mask", arguments.buffer("mask", bytes.type()))
                  .read();
    mlir::Region &function = op.getMaskMod();
    Exprs given = {globalBatch(), function.empty() ? emit.i32(0) : globalHead(),
                   pairs.queries.position(), pairs.keys.position()};
    given.append(Reads(arguments, function, given).values);
    auto hide = [&](llvm::ArrayRef<Expr> x) -> Exprs {
      Expr score = x[0], byte = x[3], query = x[6], key = x[7];
      Expr visible = x[1] == x[2];
      if (op.getCausal())
        visible = visible & (key <= query);
      if (op.getWindow()) {
        Window reach = windowOf(arguments);
        visible = visible & (key >= reach.first(query));
        if (!op.getCausal())
          visible = visible & (key <= reach.last(query));
      }
      visible = visible & (byte != 0);
      if (!function.empty())
        visible = visible & inlineFunction(emit, function, x.drop_front(4))[0];
      return {select(visible, score, -kInfinity)};
    };
    given.insert(given.begin(), {scores, held, passing, bytes});
    return mapAll(given, hide)[0];
  }

  mutable AttentionDeclaration op;
  const Arguments &arguments;
  /// Local indices, as i64.
  Expr batch, head;
  Emitter &emit = arguments.emitter();
  mlir::Type i32 = emit.getI32Type(), f32 = emit.getF32Type();
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_SLICE_H
