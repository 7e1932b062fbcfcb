#include "Kernels/Common/ForwardConfig.h"

#include "Kernels/Cpu/Forward.h"
#include "Kernels/Gpu/Forward.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {

constexpr int64_t kMaxHeadSize = 256;

class ForwardKernel final : public Kernel {
public:
  explicit ForwardKernel(ForwardConfig config) : config(std::move(config)) {}

  std::string name() const override { return "forward" + config.suffix(); }

  std::vector<Parameter> parameters() const override {
    return config.parameters();
  }

  Resources resources(const Target &target) const override {
    return target.isGpu() ? gpu::forwardResources(config, target)
                          : cpu::forwardResources(config, target);
  }

  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::forwardBlockCount(config, target, integer)
                          : cpu::forwardBlockCount(config, target, integer);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    return target.isGpu()
               ? gpu::generateForward(context, *this, config, target)
               : cpu::generateForward(context, *this, config, target);
  }

private:
  ForwardConfig config;
};

} // namespace

std::string ForwardConfig::suffix() const {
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
  flag(sinks, "_sinks");
  flag(accumulates, "_resumed");
  flag(!finalizes, "_partial");
  return text;
}

std::vector<Parameter> ForwardConfig::parameters() const {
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
  if (alibi)
    add(Input, {"alibi_slopes"});
  if (sinks)
    add(Input, {"sinks"});
  if (accumulates || !finalizes)
    add(finalizes ? Input : Output, {"acc", "max", "sum"});
  if (finalizes)
    add(Output, {"out", "lse"});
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
  if (alibi || sinks)
    add(Integer, {"total_heads"});
  add(Real, {"scale"});
  if (softcap)
    add(Real, {"softcap"});
  return all;
}

std::optional<ForwardConfig>
ForwardConfig::parse(DictionaryAttr descriptor,
                     function_ref<InFlightDiagnostic()> emitError) {
  NamedAttrList unread(descriptor);
  unread.erase("kind");
  auto expected = [&](StringRef name, const Twine &what) {
    emitError() << "a forward kernel's '" << name << "' must be " << what;
    return false;
  };
  auto readType = [&](StringRef name, Type &type) {
    auto entry = dyn_cast_or_null<TypeAttr>(unread.erase(name));
    if (!entry ||
        !isa<Float32Type, Float16Type, BFloat16Type>(entry.getValue()))
      return expected(name, "f32, f16 or bf16");
    type = entry.getValue();
    return true;
  };
  auto readSize = [&](StringRef name, int64_t &size) {
    auto entry = dyn_cast_or_null<IntegerAttr>(unread.erase(name));
    size = entry ? entry.getValue().trySExtValue().value_or(0) : 0;
    return size >= 1 || expected(name, "a positive integer");
  };
  auto readFlag = [&](StringRef name, bool &flag) {
    auto entry = dyn_cast_or_null<BoolAttr>(unread.erase(name));
    flag = entry && entry.getValue();
    return entry || expected(name, "true or false");
  };
  auto readOption = [&](StringRef name, bool &flag) {
    return !unread.get(name) || readFlag(name, flag);
  };
  auto readFunction = [&](StringRef name, FunctionType type,
                          std::optional<UserFunction> &function) {
    if (!unread.get(name))
      return true;
    auto text = dyn_cast<StringAttr>(unread.erase(name));
    if (!text)
      return expected(name, "a string");
    llvm::Expected<UserFunction> parsed = UserFunction::parse(text, type);
    if (!parsed) {
      emitError() << "a forward kernel's '" << name << "' "
                  << llvm::toString(parsed.takeError());
      return false;
    }
    function = *parsed;
    return true;
  };
  Builder types(descriptor.getContext());
  Type i32 = types.getI32Type(), f32 = types.getF32Type();

  ForwardConfig config;
  if (!readType("type", config.type) ||
      !readSize("head_size", config.headSize) ||
      !readSize("value_size", config.valueSize) ||
      !readFlag("causal", config.visibility.causal) ||
      !readFlag("accumulates", config.accumulates) ||
      !readFlag("finalizes", config.finalizes) ||
      !readOption("window", config.visibility.window) ||
      !readOption("mask", config.visibility.tensor) ||
      !readOption("softcap", config.softcap) ||
      !readOption("alibi", config.alibi) ||
      !readOption("sinks", config.sinks) ||
      (unread.get("bias") && !readType("bias", config.bias)) ||
      !readFunction(
          "mask_mod",
          types.getFunctionType({i32, i32, i32, i32}, types.getI1Type()),
          config.visibility.function) ||
      !readFunction("score_mod",
                    types.getFunctionType({f32, i32, i32, i32, i32}, f32),
                    config.scoreFunction))
    return std::nullopt;
  if (config.sinks && !config.finalizes) {
    expected("sinks", "false unless it finalizes");
    return std::nullopt;
  }
  if (!unread.empty()) {
    emitError() << "a forward kernel has no '"
                << unread.begin()->getName().getValue() << "'";
    return std::nullopt;
  }
  return config;
}

std::unique_ptr<Kernel>
getForwardKernel(DictionaryAttr descriptor,
                 function_ref<InFlightDiagnostic()> emitError) {
  std::optional<ForwardConfig> config =
      ForwardConfig::parse(descriptor, emitError);
  if (!config)
    return nullptr;
  if (std::max(config->headSize, config->valueSize) > kMaxHeadSize) {
    emitError()
        << "a forward kernel's 'head_size' and 'value_size' must be at most "
        << kMaxHeadSize;
    return nullptr;
  }
  return std::make_unique<ForwardKernel>(*config);
}

} // namespace meshattn::kernels
