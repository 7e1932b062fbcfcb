#include "Kernels/Attention/Decode.h"

using namespace mlir;

namespace meshattn::kernels {

Arguments argumentsOfSplit(const DecodeConfig &config,
                           const Arguments &arguments, Expr split) {
  Type f32 = split.emitter().getF32Type();
  Expr rows =
      split * arguments["batch"] * arguments["queries"] * arguments["heads"];
  Arguments own = arguments;
  auto skip = [&](StringRef name, Expr floats) {
    own.add(name, (arguments.buffer(name, f32) + floats).address);
  };
  skip("acc", rows * config.valueSize);
  skip("max", rows);
  skip("sum", rows);
  return own;
}

// This inverts the map from a query head to its KV head, which clamps.
GroupRows::GroupRows(const Arguments &arguments, Expr kvHead) {
  auto scalar = [&](StringRef name) {
    return arguments[name].to(kvHead.type());
  };
  auto firstReader = [&](Expr which) {
    Expr global = (scalar("kv_head_offset") + which) * scalar("group");
    return max(min(global - scalar("head_offset"), scalar("heads")), 0);
  };
  firstHead = select(kvHead == 0, 0, firstReader(kvHead));
  Expr next = kvHead + 1;
  headCount =
      select(next == scalar("kv_heads"), scalar("heads"), firstReader(next)) -
      firstHead;
  rowCount = headCount * scalar("queries");
}

int64_t GroupRows::usualCount(IntegerLookup integer) {
  return integer("queries") * std::min(integer("group"), integer("heads"));
}

Expr GroupRows::usualCount(const Arguments &arguments) {
  return arguments["queries"] * min(arguments["group"], arguments["heads"]);
}

Cache::Cache(const CacheFormat &config, Type stored, const Arguments &arguments,
             Expr batch)
    : isPaged(config.paged), batch(batch) {
  Emitter &emit = batch.emitter();
  // On a GPU, dividing an i64 is a call.
  Type i32 = emit.getI32Type();
  Expr pool;
  if (isPaged)
    pool = (batch.to(i32) / arguments["pool_rows"].to(i32)).to(batch.type());
  auto tensor = [&](StringRef name, const std::string &strides, Type element,
                    bool isStrided) -> CacheTensor {
    Pointer first = arguments.buffer(name, element);
    return {isPaged ? first + pool * arguments[strides + "_pool_stride"]
                    : first,
            arguments[strides + "_batch_stride"],
            arguments[strides + "_token_stride"],
            arguments[strides + "_head_stride"],
            isStrided ? arguments[strides + "_dim_stride"] : emit.i64(1)};
  };
  k = tensor("k", "k", stored, config.strided);
  v = tensor("v", "v", stored, config.strided);
  if (config.quantized) {
    kScales = tensor("k_scales", "scale", emit.getF32Type(), false);
    vScales = tensor("v_scales", "scale", emit.getF32Type(), false);
  }
  lastKey = arguments["keys"].to(i32) - 1;
  if (!isPaged)
    return;
  pages = arguments.buffer("pages", i32) + batch * arguments["page_count"];
  pageSlots = arguments["page_slots"].to(i32);
  lastPage = arguments["pool_pages"].to(i32) - 1;
}

Slot Cache::locate(Expr key) const {
  Type i64 = batch.type();
  key = min(key.to(lastKey.type()), lastKey);
  if (!isPaged)
    return {batch, key.to(i64)};
  Expr entry = key / pageSlots;
  Expr page = max(min(pages.load(entry), lastPage), 0);
  return {page.to(i64), (key - entry * pageSlots).to(i64)};
}

} // namespace meshattn::kernels
