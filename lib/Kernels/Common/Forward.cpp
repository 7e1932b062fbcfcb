#include "Kernels/Common/Forward.h"

#include "Kernels/Cpu/Forward.h"
#include "Kernels/Gpu/Forward.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {

//===----------------------------------------------------------------------===//
// The kernel
//===----------------------------------------------------------------------===//

namespace {

constexpr int64_t kMaxHeadSize = 256;

class ForwardKernel final : public Kernel {
public:
  explicit ForwardKernel(const ForwardConfig &config) : config(config) {}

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
  return llvm::formatv("_{0}_d{1}_v{2}{3}{4}{5}", type, headSize, valueSize,
                       visibility.causal ? "_causal" : "",
                       accumulates ? "_resumed" : "",
                       finalizes ? "" : "_partial");
}

std::vector<Parameter> ForwardConfig::parameters() const {
  using enum Parameter::Kind;
  std::vector<Parameter> all;
  auto add = [&](Parameter::Kind kind, ArrayRef<std::string> names) {
    for (const std::string &name : names)
      all.push_back({name, kind});
  };
  add(Input, {"q", "k", "v", "q_tags", "kv_tags", "q_bounds", "kv_bounds"});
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
  add(Real, {"scale"});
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

  ForwardConfig config;
  if (!readType("type", config.type) ||
      !readSize("head_size", config.headSize) ||
      !readSize("value_size", config.valueSize) ||
      !readFlag("causal", config.visibility.causal) ||
      !readFlag("accumulates", config.accumulates) ||
      !readFlag("finalizes", config.finalizes))
    return std::nullopt;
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

//===----------------------------------------------------------------------===//
// The steps
//===----------------------------------------------------------------------===//

static Expr scaleOf(const Arguments &arguments) {
  Expr scale = arguments["scale"];
  return scale.to(scale.emitter().getF32Type());
}

/// The softmax can apply the scale only if it keeps the order of scores, and
/// keeps -inf. Any other is applied along with the mask.
static Expr canDeferScale(const Arguments &arguments) {
  return scaleOf(arguments) >= std::numeric_limits<float>::min();
}

static std::optional<Expr> pendingScale(const Arguments &arguments,
                                        const Layout &layout) {
  if (!layout.fusesScale())
    return std::nullopt;
  return select(canDeferScale(arguments), scaleOf(arguments), 1);
}

ForwardHead::ForwardHead(const ForwardConfig &config,
                         const Arguments &arguments, const Layout &layout,
                         Expr batch, Expr head)
    : queries(arguments, "q", arguments["queries"], batch),
      keys(arguments, "kv", arguments["keys"], batch),
      softmax(layout, pendingScale(arguments, layout)), config(config),
      arguments(arguments), layout(layout), batch(batch), head(head) {
  auto rowsOf = [&](const std::string &name, Expr which) -> Rows {
    return {arguments.buffer(name, config.type) +
                (batch * arguments[name + "_batch_stride"] +
                 which * arguments[name + "_head_stride"]),
            arguments[name + "_token_stride"]};
  };
  // A padded query head maps past the last KV head, and may read any.
  Expr kvHead = (arguments["head_offset"] + head) / arguments["group"] -
                arguments["kv_head_offset"];
  kvHead = max(min(kvHead, arguments["kv_heads"] - 1), 0);
  q = rowsOf("q", head);
  k = rowsOf("k", kvHead);
  v = rowsOf("v", kvHead);
  if (config.accumulates || !config.finalizes) {
    Expr heads = arguments["heads"];
    acc = {arguments.buffer("acc", batch.emitter().getF32Type()) +
               (batch * queries.count() * heads + head) * config.valueSize,
           heads * config.valueSize};
  }
  result = config.finalizes ? rowsOf("out", head) : acc;
}

Pointer ForwardHead::statistic(StringRef name) const {
  return arguments.buffer(name, batch.emitter().getF32Type()) +
         (batch * arguments["heads"] + head) * queries.count();
}

SoftmaxState ForwardHead::start(const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  if (!config.accumulates) {
    auto filled = [&](double value) {
      return Tile::filled(rows.indices.rows(), 1,
                          emit.f32(value).broadcast(rows.lanes));
    };
    return {filled(kMinusInfinity), filled(0)};
  }
  Expr leads = layout.leadsRow(emit);
  return {rows.load(statistic("max"), queries.count(), kMinusInfinity),
          map([&](Expr sum) { return select(leads, sum, 0); },
              rows.load(statistic("sum"), queries.count(), 0))};
}

TileClass ForwardHead::classify(const Bounds &queryBounds,
                                const Bounds &keyBounds) const {
  TileClass pair = config.visibility.classify(queryBounds, keyBounds);
  if (layout.fusesScale())
    pair.full = pair.full & canDeferScale(arguments);
  return pair;
}

Tile ForwardHead::score(const Tile &products, const Coordinates &rows,
                        const Coordinates &columns, Expr full) const {
  auto tags = [&] { return std::pair{queries.tags(rows), keys.tags(columns)}; };
  return score(products, tags, full);
}

Tile ForwardHead::score(const Tile &products,
                        function_ref<std::pair<Tags, Tags>()> tags,
                        Expr full) const {
  auto scaled = [&](Expr by) { return products * Tile::filled(1, 1, by); };
  Expr scale = scaleOf(arguments);
  Tile scores = layout.fusesScale() ? products : scaled(scale);

  auto masked = [&] {
    Tile unmasked = layout.fusesScale()
                        ? scaled(select(canDeferScale(arguments), 1, scale))
                        : scores;
    auto [queryTags, keyTags] = tags();
    Tile mask = config.visibility.mask(queryTags, keyTags);
    auto hide = [](Expr visible, Expr score) {
      return select(visible, score, kMinusInfinity);
    };
    return map(hide, mask, unmasked).values();
  };
  if (matchPattern(full.value(), m_One()))
    return scores;
  if (matchPattern(full.value(), m_Zero()))
    return products.with(masked());
  return products.with(
      batch.emitter().choose(full, [&] { return scores.values(); }, masked));
}

SoftmaxState ForwardHead::finish(const SoftmaxState &state,
                                 const Coordinates &rows) const {
  Emitter &emit = batch.emitter();
  SoftmaxState total = softmax.total(state);
  emit.when(layout.leadsRow(emit), [&] {
    if (config.finalizes) {
      rows.store(statistic("lse"), queries.count(), softmax.logSumExp(total));
    } else {
      rows.store(statistic("max"), queries.count(), total.max);
      rows.store(statistic("sum"), queries.count(), total.sum);
    }
  });
  return total;
}

Tile ForwardHead::output(const SoftmaxState &total,
                         const Tile &accumulator) const {
  return config.finalizes ? softmax.normalize(total, accumulator) : accumulator;
}

} // namespace meshattn::kernels
