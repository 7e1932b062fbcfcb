#include "Kernels/Cache/Cache.h"


using namespace mlir;

namespace meshattn::kernels {

std::string CacheFormat::formatSuffix() const {
  return std::string(quantized ? "_i8" : "") + (paged ? "_paged" : "") +
         (strided ? "_strided" : "");
}

std::vector<Parameter> CacheFormat::withFormat(std::vector<Parameter> own,
                                               Parameter::Kind scales) const {
  using enum Parameter::Kind;
  auto add = [&](Parameter::Kind kind, ArrayRef<const char *> names) {
    auto isLater = [&](const Parameter &other) { return other.kind > kind; };
    for (const char *name : names)
      own.insert(llvm::find_if(own, isLater), {name, kind});
  };
  if (quantized) {
    add(scales, {"k_scales", "v_scales"});
    add(Integer,
        {"scale_batch_stride", "scale_token_stride", "scale_head_stride"});
  }
  if (paged) {
    add(Input, {"pages"});
    add(Integer, {"page_count", "page_slots", "pool_pages", "pool_rows",
                  "k_pool_stride", "v_pool_stride"});
    if (quantized)
      add(Integer, {"scale_pool_stride"});
  }
  if (strided)
    add(Integer, {"k_dim_stride", "v_dim_stride"});
  return own;
}


Type CacheFormat::storedType(Type type) const {
  return quantized ? IntegerType::get(type.getContext(), 8) : type;
}

Slots::Slots(const CacheFormat &format, const Arguments &arguments, Expr batch,
             Expr keys)
    : format(format), arguments(arguments), pages(batch) {
  // On a GPU, dividing an i64 is a call.
  Type i32 = batch.emitter().getI32Type();
  auto size = [&](StringRef name) { return arguments[name].to(i32); };
  tokens = map([&](Expr key) { return min(key, size("keys") - 1); }, keys);
  if (!format.paged)
    return;
  pool = batch.to(i32) / size("pool_rows");
  Exprs split = mapAll(tokens, [&](const Exprs &key) -> Exprs {
    Expr entry = key[0] / size("page_slots");
    return {entry, key[0] - entry * size("page_slots")};
  });
  pages = map([&](Expr page) { return max(min(page, size("pool_pages") - 1), 0); },
              Address(arguments.buffer("pages", i32))
                  .at(batch, arguments["page_count"])
                  .at(split[0])
                  .read());
  tokens = split[1];
}

Address Slots::in(Pointer tensor, const std::string &strides, Expr kvHead) const {
  Address first(tensor);
  if (format.paged)
    first = first.at(pool, arguments[strides + "_pool_stride"]);
  return first.at(kvHead, arguments[strides + "_head_stride"])
      .at(pages, arguments[strides + "_batch_stride"])
      .at(tokens, arguments[strides + "_token_stride"]);
}

Address Slots::rows(const std::string &name, Type type, Expr kvHead) const {
  return in(arguments.buffer(name, format.storedType(type)), name, kvHead);
}

Address Slots::scales(const std::string &name, Expr kvHead) const {
  return in(arguments.buffer(name + "_scales", kvHead.emitter().getF32Type()),
            "scale", kvHead);
}

Expr Slots::step(const std::string &name) const {
  return format.strided ? arguments[name + "_dim_stride"] : Expr();
}

} // namespace meshattn::kernels
