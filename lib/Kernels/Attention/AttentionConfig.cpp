#include "Kernels/Attention/AttentionConfig.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {

constexpr int64_t kMaxHeadSize = 256;

DescriptorReader::DescriptorReader(DictionaryAttr descriptor, StringRef pass,
                                   function_ref<InFlightDiagnostic()> emitError)
    : unread(descriptor), pass(pass), emitError(emitError) {
  unread.erase("kind");
}

bool DescriptorReader::require(bool holds, StringRef name,
                               const Twine &what) const {
  if (!holds)
    emitError() << "a " << pass << " kernel's '" << name << "' must be "
                << what;
  return holds;
}

bool DescriptorReader::type(StringRef name, Type &type) {
  auto entry = dyn_cast_or_null<TypeAttr>(unread.erase(name));
  type = entry ? entry.getValue() : Type();
  return require(isa_and_present<Float32Type, Float16Type, BFloat16Type>(type),
                 name, "f32, f16 or bf16");
}

bool DescriptorReader::size(StringRef name, int64_t &size) {
  auto entry = dyn_cast_or_null<IntegerAttr>(unread.erase(name));
  size = entry ? entry.getValue().trySExtValue().value_or(0) : 0;
  return require(size >= 1, name, "a positive integer");
}

bool DescriptorReader::flag(StringRef name, bool &flag) {
  auto entry = dyn_cast_or_null<BoolAttr>(unread.erase(name));
  flag = entry && entry.getValue();
  return require(bool(entry), name, "true or false");
}

bool DescriptorReader::option(StringRef name, bool &flag) {
  return !has(name) || this->flag(name, flag);
}

bool DescriptorReader::function(StringRef name, FunctionType type,
                                std::optional<UserFunction> &function) {
  if (!has(name))
    return true;
  auto text = dyn_cast<StringAttr>(unread.erase(name));
  if (!require(bool(text), name, "a string"))
    return false;
  llvm::Expected<UserFunction> parsed = UserFunction::parse(text, type);
  if (!parsed) {
    emitError() << "a " << pass << " kernel's '" << name << "' "
                << llvm::toString(parsed.takeError());
    return false;
  }
  function = *parsed;
  return true;
}

bool DescriptorReader::finish() const {
  if (!unread.empty())
    emitError() << "a " << pass << " kernel has no '"
                << unread.begin()->getName().getValue() << "'";
  return unread.empty();
}

bool AttentionConfig::checkFits(
    StringRef pass, function_ref<InFlightDiagnostic()> emitError) const {
  if (std::max(headSize, valueSize) <= kMaxHeadSize)
    return true;
  emitError() << "a " << pass
              << " kernel's 'head_size' and 'value_size' must be at most "
              << kMaxHeadSize;
  return false;
}

bool AttentionConfig::readShared(DescriptorReader &reader) {
  if (!reader.type("type", type))
    return false;
  Builder types(type.getContext());
  Type i32 = types.getI32Type(), f32 = types.getF32Type();
  return reader.size("head_size", headSize) &&
         reader.size("value_size", valueSize) &&
         reader.flag("causal", visibility.causal) &&
         reader.option("window", visibility.window) &&
         reader.option("mask", visibility.tensor) &&
         reader.option("softcap", softcap) && reader.option("alibi", alibi) &&
         reader.option("dropout", dropout) &&
         (!reader.has("bias") || reader.type("bias", bias)) &&
         reader.function(
             "mask_mod",
             types.getFunctionType({i32, i32, i32, i32}, types.getI1Type()),
             visibility.function) &&
         reader.function("score_mod",
                         types.getFunctionType({f32, i32, i32, i32, i32}, f32),
                         scoreFunction);
}

std::string AttentionConfig::sharedSuffix() const {
  std::string text = llvm::formatv("_{0}_d{1}_v{2}", type, headSize, valueSize);
  auto flag = [&](bool isSet, StringRef word) { text += isSet ? word : ""; };
  auto function = [&](const std::optional<UserFunction> &user, StringRef word) {
    if (user)
      text += llvm::formatv("_{0}_{1:x-16}", word, user->hash());
  };
  flag(visibility.causal, "_causal");
  flag(visibility.window, "_window");
  flag(visibility.tensor, "_mask");
  function(visibility.function, "mask_mod");
  flag(softcap, "_softcap");
  if (bias)
    text += llvm::formatv("_bias_{0}", bias);
  flag(alibi, "_alibi");
  function(scoreFunction, "score_mod");
  flag(dropout, "_dropout");
  return text;
}

std::vector<Parameter>
AttentionConfig::withShared(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  std::vector<Parameter> all;
  auto add = [&](Parameter::Kind kind, ArrayRef<std::string> names) {
    for (const std::string &name : names)
      all.push_back({name, kind});
  };
  add(Input, {"q", "k", "v", "q_tags", "kv_tags", "q_bounds", "kv_bounds"});
  SmallVector<std::string> pairTensors;
  if (bias)
    pairTensors.push_back("bias");
  if (visibility.tensor)
    pairTensors.push_back("mask");
  add(Input, pairTensors);
  add(Integer, {"batch", "queries", "keys", "heads", "kv_heads", "group",
                "head_offset", "kv_head_offset", "batch_offset"});
  for (const std::string tensor : {"q", "k", "v", "out"})
    add(Integer, {tensor + "_batch_stride", tensor + "_token_stride",
                  tensor + "_head_stride"});
  add(Integer, {"q_tag_rows", "kv_tag_rows"});
  for (const std::string &tensor : pairTensors)
    add(Integer, {tensor + "_batch_stride", tensor + "_head_stride",
                  tensor + "_query_stride", tensor + "_key_stride"});
  if (visibility.window)
    add(Integer, {"window_left", "window_right"});
  if (alibi) {
    add(Input, {"alibi_slopes"});
    add(Integer, {"total_heads"});
  }
  add(Real, {"scale"});
  if (softcap)
    add(Real, {"softcap"});
  if (dropout) {
    add(Input, {"seed"});
    add(Real, {"dropout"});
  }
  llvm::append_range(all, own);

  std::vector<Parameter> ordered;
  for (Parameter::Kind kind : {Input, Output, Integer, Real})
    for (const Parameter &parameter : all)
      if (parameter.kind == kind)
        ordered.push_back(parameter);
  return ordered;
}

} // namespace meshattn::kernels
