// The compiler through its C interface, and the kernel cache behind it.

#include "meshattn-c/Compiler.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <thread>

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

namespace {

/// It launches three kernels: tags, bounds and forward.
std::string attention(int tokens, int headSize = 8) {
  std::string length = std::to_string(tokens);
  return "!t = tensor<1x" + length + "x1x" + std::to_string(headSize) +
         "xf32>\nfunc.func @main(%q: !t) -> !t {\n"
         "  %o, %l = attn.attention %q, %q, %q : !t, !t, !t -> !t, "
         "tensor<1x1x" +
         length + "xf32>\n  return %o : !t\n}";
}

class Compiler {
public:
  explicit Compiler(const fs::path &cache = "", uint64_t bytes = 0) {
    MeshAttnCompilerOptions options{sizeof options, cache.c_str(), bytes};
    handle.reset(meshattnCompilerCreate(&options));
  }

  /// The output, or the messages if there is none.
  std::string compile(const std::string &source,
                      MeshAttnCompileOptions options = {}) const {
    std::string text;
    options.size = sizeof options;
    options.context = &text;
    options.diagnose = [](void *context, MeshAttnSeverity severity,
                          const char *location, const char *message) {
      *static_cast<std::string *>(context) +=
          std::to_string(severity) + "|" + location + "|" + message + "\n";
    };
    if (MeshAttnCompiled *compiled = meshattnCompile(
            handle.get(), source.data(), source.size(), &options)) {
      size_t size = 0;
      const char *output = meshattnCompiledGetOutput(compiled, &size);
      text.assign(output, size);
      meshattnCompiledDestroy(compiled);
    }
    return text;
  }

  /// Built, from memory, from disk.
  std::vector<uint64_t> counts() const {
    MeshAttnCacheCounts counts{sizeof counts};
    meshattnCompilerGetCacheCounts(handle.get(), &counts);
    return {counts.built, counts.fromMemory, counts.fromDisk};
  }

private:
  std::unique_ptr<MeshAttnCompiler, void (*)(MeshAttnCompiler *)> handle{
      nullptr, meshattnCompilerDestroy};
};

TEST(Compile, ReadsTheTuningTable) {
  Compiler compiler;
  std::string source = attention(5);
  EXPECT_THAT(compiler.compile(source, {.tuningFile = "/absent"}),
              testing::StartsWith("0||cannot read the tuning table /absent"));
  setenv("MESHATTN_TUNING", "/unnamed", /*replace=*/1);
  EXPECT_THAT(compiler.compile(source), HasSubstr("table /unnamed"));
  EXPECT_EQ(compiler.compile(source,
                             {.stage = MeshAttnStageTunings, .tuningFile = ""}),
            "{\"entries\": [\n]}\n");
  unsetenv("MESHATTN_TUNING");
}

TEST(Compile, PrintsKernelsAsTilesAndInTheLlvmDialect) {
  EXPECT_THAT(Compiler().compile(attention(4), {.stage = MeshAttnStageTiles}),
              HasSubstr("tile.for_visible"));
  EXPECT_THAT(Compiler().compile(attention(4), {.stage = MeshAttnStageLlvm}),
              HasSubstr("llvm.func @forward_"));
}

class Cache : public testing::Test {
protected:
  Cache() {
    std::string name = testing::TempDir() + "meshattn-cache-XXXXXX";
    folder = mkdtemp(name.data());
  }
  ~Cache() override { fs::remove_all(folder); }

  std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder), {}};
  }

  fs::path folder;
};

TEST(Compile, ReportsOneErrorWithItsPlace) {
  Compiler compiler;
  EXPECT_THAT(
      compiler.compile("\n  func.func @main(", {.sourceName = "a.mlir"}),
      testing::MatchesRegex("0\\|a.mlir:2:[0-9]+\\|[^\n]*\n"));
  EXPECT_THAT(compiler.compile(""), HasSubstr("no function @main"));
  EXPECT_THAT(compiler.compile(attention(4), {.target = "tpu"}),
              HasSubstr("unknown target 'tpu'"));
  EXPECT_THAT(compiler.compile(attention(4), {.stage = MeshAttnStagePtx}),
              HasSubstr("PTX is for GPU targets"));
  EXPECT_THAT(compiler.compile(attention(4)), testing::StartsWith("MESHATTN"));
}

TEST(Compile, TakesNullOptionsAndUnterminatedSource) {
  std::string source = attention(4) + "garbage";
  MeshAttnCompilerOptions memoryOnly{sizeof memoryOnly, ""};
  MeshAttnCompiler *compiler = meshattnCompilerCreate(&memoryOnly);
  EXPECT_EQ(meshattnCompile(compiler, source.data(), source.size(), nullptr),
            nullptr);
  MeshAttnCompiled *compiled =
      meshattnCompile(compiler, source.data(), attention(4).size(), nullptr);
  meshattnCompilerDestroy(compiler);
  ASSERT_NE(compiled, nullptr);
  EXPECT_THAT(meshattnCompiledGetPlanText(compiled), HasSubstr("one device"));
  EXPECT_THAT(meshattnCompiledGetPlanJson(compiled),
              HasSubstr("\"devices\":1"));
  meshattnCompiledDestroy(compiled);
}

TEST(Compile, NewLengthsReuseKernelsAcrossRecycledContexts) {
  Compiler compiler;
  std::string first = compiler.compile(attention(1));
  for (int tokens = 2; tokens <= 300; ++tokens)
    compiler.compile(attention(tokens));
  EXPECT_THAT(compiler.counts(), ElementsAre(3, 3 * 299, 0));
  EXPECT_EQ(compiler.compile(attention(1)), first);
}

TEST_F(Cache, ThreadsAndCompilersAgree) {
  auto job = [](const Compiler &compiler, int i) {
    return compiler.compile(attention(10 + i, 8 + i % 2),
                            {.target = i % 4 < 2 ? "cpu" : "sm_80"});
  };
  std::array<Compiler, 2> compilers{Compiler(folder), Compiler(folder)};
  std::array<std::string, 8> outputs;
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int i = 0; i < 8; ++i)
      threads.emplace_back([&, i] { outputs[i] = job(compilers[i / 4], i); });
  }
  Compiler alone;
  for (int i = 0; i < 8; ++i)
    EXPECT_EQ(outputs[i], job(alone, i)) << i;
  EXPECT_EQ(files().size(), 8U);
}

TEST_F(Cache, ServesALaterCompilerOfTheSameTargetOnly) {
  std::string artifact = Compiler(folder).compile(attention(4));
  Compiler later(folder);
  EXPECT_EQ(later.compile(attention(4)), artifact);
  EXPECT_THAT(later.counts(), ElementsAre(0, 0, 3));
  later.compile(attention(4), {.target = "sm_80"});
  later.compile(attention(4), {.processor = "generic"});
  EXPECT_THAT(later.counts(), ElementsAre(6, 0, 3));
}

TEST_F(Cache, RebuildsDamagedEntries) {
  std::string artifact = Compiler(folder).compile(attention(4));
  std::vector<fs::path> entries = files();
  ASSERT_EQ(entries.size(), 3U);
  fs::copy_file(entries[1], entries[0], fs::copy_options::overwrite_existing);
  fs::resize_file(entries[1], 100);
  std::fstream(entries[2]).seekp(200) << "damage";
  for (uint64_t built : {3, 0}) {
    Compiler later(folder);
    EXPECT_EQ(later.compile(attention(4)), artifact);
    EXPECT_THAT(later.counts(), ElementsAre(built, 0, 3 - built));
  }
}

TEST_F(Cache, NeedNotBeWritable) {
  std::ofstream(folder / "file") << "not a folder";
  // Not even root can write to these.
  for (const fs::path &place : {folder / "file" / "cache", fs::path("/proc")})
    EXPECT_EQ(Compiler(place).compile(attention(4)),
              Compiler().compile(attention(4)));
}

TEST_F(Cache, StaysWithinItsBoundAndRemovesOnlyItsOwnFiles) {
  std::ofstream(folder / "notes") << "mine";
  constexpr uint64_t kBound = 30000;
  Compiler compiler(folder, kBound);
  for (int headSize = 8; headSize < 12; ++headSize)
    compiler.compile(attention(4, headSize));
  uint64_t bytes = 0;
  for (const fs::path &file : files())
    bytes += fs::file_size(file);
  EXPECT_THAT(bytes,
              testing::AllOf(testing::Gt(1000U), testing::Le(kBound + 4)));
  EXPECT_LT(files().size(), 7U);
  EXPECT_TRUE(fs::exists(folder / "notes"));
}

} // namespace
