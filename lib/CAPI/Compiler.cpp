#include "meshattn-c/Compiler.h"

#include "meshattn/Compiler/Compiler.h"
#include "llvm/Support/FormatVariadic.h"

#include <cstring>

using namespace meshattn;

struct MeshAttnCompiler : Compiler {
  using Compiler::Compiler;
};

struct MeshAttnCompiled {
  std::string output;
  std::string planText;
  std::string planJson;
};

/// The caller's struct may be older and shorter than ours, or newer and longer.
template <typename Struct>
static Struct readOptions(const Struct *given) {
  Struct options{};
  if (given)
    std::memcpy(&options, given, std::min(given->size, sizeof options));
  return options;
}

static llvm::StringRef orDefault(const char *text, llvm::StringRef otherwise) {
  return text ? text : otherwise;
}

const char *meshattnCompilerVersion() { return MESHATTN_VERSION; }

MeshAttnCompiler *meshattnCompilerCreate(const MeshAttnCompilerOptions *given) {
  MeshAttnCompilerOptions options = readOptions(given);
  CacheOptions cache = CacheOptions::fromEnvironment();
  if (options.cacheDirectory)
    cache.directory = options.cacheDirectory;
  if (options.cacheBytes != 0)
    cache.diskBytes = options.cacheBytes;
  return new MeshAttnCompiler(cache);
}

void meshattnCompilerGetCacheCounts(MeshAttnCompiler *compiler,
                                    MeshAttnCacheCounts *counts) {
  KernelCache::Counts ours = compiler->cache().counts();
  MeshAttnCacheCounts full{counts->size, ours.built, ours.fromMemory,
                           ours.fromDisk};
  std::memcpy(counts, &full, std::min(counts->size, sizeof full));
}

void meshattnCompilerDestroy(MeshAttnCompiler *compiler) { delete compiler; }

MeshAttnCompiled *meshattnCompile(MeshAttnCompiler *compiler,
                                  const char *source, size_t size,
                                  const MeshAttnCompileOptions *given) {
  MeshAttnCompileOptions options = readOptions(given);
  auto report = [&](const Message &message) {
    if (options.diagnose)
      options.diagnose(options.context,
                       static_cast<MeshAttnSeverity>(message.severity),
                       message.location.c_str(), message.text.c_str());
  };
  auto refuse = [&](const std::string &text) {
    report({Message::Severity::Error, "", text});
    return nullptr;
  };

  constexpr std::array kStages = {
      Stage::Artifact, Stage::Plan, Stage::Partitioned,
      Stage::Kernels,  Stage::Ptx,  Stage::Tunings,
      Stage::Steps,    Stage::Llvm, Stage::Tiles};
  if (!compiler || !source)
    return refuse("meshattnCompile needs a compiler and a source");
  if (given && given->size == 0)
    return refuse("the options' size is 0; set it to their sizeof");
  auto stage = static_cast<size_t>(options.stage);
  if (stage >= kStages.size())
    return refuse("there is no stage " + std::to_string(stage));
  llvm::Expected<kernels::Target> target = kernels::Target::get(
      orDefault(options.target, "cpu"), orDefault(options.processor, ""));
  if (!target)
    return refuse(llvm::toString(target.takeError()));
  llvm::Expected<kernels::TuningTable> tuning =
      kernels::TuningTable::read(orDefault(
          options.tuningFile, kernels::TuningTable::pathFromEnvironment()));
  if (!tuning)
    return refuse(llvm::toString(tuning.takeError()));

  std::optional<Compiled> compiled = compiler->compile(
      {source, size}, orDefault(options.sourceName, "<source>"),
      {.target = *target,
       .stage = kStages[stage],
       .grad = options.grad != 0,
       .tuning = std::move(*tuning)},
      report);
  if (!compiled)
    return nullptr;
  return new MeshAttnCompiled{std::move(compiled->output),
                              compiled->plan.toText(),
                              llvm::formatv("{0}", compiled->plan.toJson())};
}

const char *meshattnCompiledGetOutput(const MeshAttnCompiled *compiled,
                                      size_t *size) {
  if (size)
    *size = compiled->output.size();
  return compiled->output.c_str();
}

const char *meshattnCompiledGetPlanText(const MeshAttnCompiled *compiled) {
  return compiled->planText.c_str();
}

const char *meshattnCompiledGetPlanJson(const MeshAttnCompiled *compiled) {
  return compiled->planJson.c_str();
}

void meshattnCompiledDestroy(MeshAttnCompiled *compiled) { delete compiled; }
