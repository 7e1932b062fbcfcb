#include "Kernels/Loops/LoopConfig.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// A GPU passes 4 KiB to a kernel.
constexpr size_t kMostParameters = 512;
constexpr uint64_t kMostLoops = 64;

using Shape = LoopConfig::Shape;

/// Each step gives what is wrong, or nothing.
class Reader {
public:
  Reader(DictionaryAttr descriptor, LoopConfig &config)
      : descriptor(descriptor), config(config) {}

  std::string readLoops() {
    StringRef kind = text("kind");
    if (kind != "map")
      config.shape = kind == "row_reduce" ? Shape::Rows : Shape::Columns;
    config.kept = config.loops = count("kept");
    if (config.kept == 0)
      return "needs 'kept', a number of loops from 1 to 64";
    if (config.shape == Shape::Map)
      return config.isSplit ? "has no reduction to 'split'" : "";
    config.loops += count("reduced");
    if (config.loops == config.kept)
      return "needs 'reduced', a number of loops from 1 to 64";
    if (config.isSplit && config.vectorLoop() == 0)
      return "cannot 'split' over its vector loop";
    constexpr std::array<StringRef, 3> kNames = {"sum", "product", "max"};
    size_t number = llvm::find(kNames, text("reduction")) - kNames.begin();
    if (number == kNames.size())
      return R"(needs a 'reduction' of "sum", "product" or "max")";
    config.reduction = static_cast<LoopConfig::Reduction>(number);
    return "";
  }

  std::string readFunction(const LoopConfig::Stream &target) {
    if (!descriptor.getAs<StringAttr>("function"))
      return "needs a 'function', as a string";
    llvm::Expected<UserFunction> function =
        UserFunction::parse(text("function"));
    if (!function)
      return "has a function that " + llvm::toString(function.takeError());
    config.function = *function;
    FunctionType type = function->type(descriptor.getContext());
    Type result = type.getResult(0);
    if (result != target.element &&
        !(result.isFloat() && target.element.isFloat()))
      return "has a function whose result is not of its 'type'";

    StringRef letters = text("access");
    if (letters.size() != type.getNumInputs() ||
        letters.find_first_not_of("cbstiop") != StringRef::npos)
      return "needs an 'access' with one of the letters cbstiop for each "
             "argument of its function";
    for (auto [number, letter, element] :
         llvm::enumerate(letters, type.getInputs())) {
      LoopConfig::Stream stream{"in" + std::to_string(number),
                                static_cast<Access>(letter), element};
      if (stream.access == Access::Target) {
        if (config.shape != Shape::Map || element != target.element)
          return "can read its target only in a map, and as its 'type'";
        stream = target;
      } else if (!stream.isBuffer() && !element.isInteger(64)) {
        return "has a counter or a parameter that is no i64";
      }
      config.streams.push_back(stream);
    }
    config.streams.push_back(target);
    return "";
  }

  std::string checkSize() const {
    if (config.parameters().size() > kMostParameters)
      return llvm::formatv("reads {0} values in {1} loops, which takes more "
                           "than the limit of {2} parameters",
                           config.streams.size() - 1, config.loops,
                           kMostParameters);
    return "";
  }

  StringRef text(StringRef name) const {
    auto entry = descriptor.getAs<StringAttr>(name);
    return entry ? entry.getValue() : "";
  }

private:
  /// 0 if it is absent or out of range.
  unsigned count(StringRef name) const {
    auto entry = descriptor.getAs<IntegerAttr>(name);
    uint64_t value = entry ? entry.getValue().getLimitedValue() : 0;
    return value <= kMostLoops ? value : 0;
  }

  DictionaryAttr descriptor;
  LoopConfig &config;
};

} // namespace

std::optional<LoopConfig> LoopConfig::read(DictionaryAttr descriptor,
                                           ErrorEmitter emitError) {
  LoopConfig config;
  bool scatters = false;
  for (auto [name, flag] :
       {std::pair("wide", &config.isWide), std::pair("split", &config.isSplit),
        std::pair("scatters", &scatters)}) {
    std::optional<bool> option = readOption(descriptor, name, emitError);
    if (!option)
      return std::nullopt;
    *flag = *option;
  }
  Type type = readElementType(descriptor, emitError);
  if (!type)
    return std::nullopt;

  Reader reader(descriptor, config);
  std::string fault = reader.readLoops();
  if (fault.empty())
    fault = reader.readFunction(
        {"target", scatters ? Access::Strided : Access::Contiguous, type});
  if (fault.empty())
    fault = reader.checkSize();
  if (!fault.empty()) {
    emitError() << "a " << reader.text("kind") << " kernel " << fault;
    return std::nullopt;
  }
  std::string identity = llvm::formatv(
      "{0} {1} {2} {3} {4} {5} {6} {7} {8}", config.function.hash(),
      reader.text("access"), reader.text("reduction"), type, config.kept,
      config.loops, config.isWide, config.isSplit, scatters);
  config.name = llvm::formatv("{0}_{1:x-16}", reader.text("kind"),
                              llvm::xxh3_64bits(identity));
  return config;
}

std::vector<Parameter> LoopConfig::parameters() const {
  using enum Parameter::Kind;
  std::vector<Parameter> buffers, integers;
  for (unsigned loop = 0; loop < loops; ++loop)
    integers.push_back({size(loop), Integer});
  for (const Stream &stream : streams) {
    bool isTarget = stream.name == streams.back().name;
    if (isTarget && &stream != &streams.back())
      continue;
    if (stream.isBuffer())
      buffers.push_back({stream.name, isTarget ? Output : Input});
    if (stream.access == Access::Parameter) {
      integers.push_back({stream.name, Integer});
      continue;
    }
    integers.push_back({stream.offset(), Integer});
    for (unsigned loop = 0; loop < (isTarget ? kept : loops); ++loop)
      integers.push_back({stream.stride(loop), Integer});
  }
  integers.push_back({"grain", Integer});
  if (isSplit)
    integers.push_back({"shortfall", Integer});
  llvm::append_range(buffers, integers);
  return buffers;
}

} // namespace meshattn::kernels
