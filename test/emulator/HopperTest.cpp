// Hopper's rules. Most cases are a kernel that runs, with a part in `<<` and
// `>>` that it fails without, at the line marked `//!`.

#include "EmulatorTest.h"

#include <bit>
#include <regex>

namespace meshattn::cuda {
namespace {

/// The kernel's argument points to a map of the 8 x 32 floats at `[%g+256]`,
/// with a box of 4 x 32. The operand B, `%d`, is the start of `tile`, and the
/// mbarriers `[s]` and `[s+8]` each expect one arrival.
const std::pair<std::string, std::string> kMacros[] = {
    {"SETUP", ".extern .shared .align 1024 .b8 tile[]; .reg .b32 c<8>, a<4>;"
              ".reg .pred %second; setp.eq.u32 %second, %t, 32;"
              "mov.b64 %d, tile; shr.u64 %d, %d, 4; or.b64 %d, %d, 0x80000;"
              "@%first mbarrier.init.shared.b64 [s], 1;"
              "@%first mbarrier.init.shared.b64 [s+8], 1; bar.sync 0;"},
    {"PRODUCT", "FENCE MMA COMMIT"},
    {"FENCE", "wgmma.fence.sync.aligned;"},
    {"MMA", "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
            "{c0, c1, c2, c3}, {a0, a1, a2, a3}, %d, 1, 1, 1, 0;"},
    {"COMMIT", "wgmma.commit_group.sync.aligned;"},
    {"DRAIN", "wgmma.wait_group.sync.aligned 0;"},
    {"PROXY", "fence.proxy.async.shared::cta;"},
    {"FETCH", "@%first EXPECT(512) @%first LOAD(0, 0)"},
    {R"(EXPECT\((\d+)\))", "mbarrier.arrive.expect_tx.shared.b64 _, [s], $1;"},
    {R"(LOAD\((.*?)\))",
     "cp.async.bulk.tensor.2d.shared::cluster.global."
     "mbarrier::complete_tx::bytes [tile], [%g, {$1}], [s];"},
    {R"(STORE\((.*?)\))", "cp.async.bulk.tensor.2d.global.shared::cta."
                          "bulk_group [%g, {$1}], [tile];"},
    {"GROUP", "cp.async.bulk.commit_group;"},
    {"SENT", "cp.async.bulk.wait_group.read 0;"},
    {R"(ARRIVE\((.*?)\))", "mbarrier.arrive.shared.b64 _, [$1];"},
    {R"(WAIT\((.*?), (\d)\))",
     "{ again: mbarrier.try_wait.parity.shared.b64 %p, [$1], $2;"
     "@!%p bra again; }"},
    {"RANKS", ".reg .pred %lead; mov.u32 %r, %cluster_ctarank;"
              "setp.eq.u32 %lead, %r, 0; xor.b32 %r, %r, 1; mov.u32 a1, s;"
              "mapa.shared::cluster.u32 a0, a1, %r; mov.b16 %h, 3;"},
    {"MEET", "barrier.cluster.arrive; barrier.cluster.wait;"},
    {"SIGNAL", "mbarrier.arrive.shared::cluster.b64 _, [a0+8];"},
    {"SHARE",
     "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::"
     "complete_tx::bytes.multicast::cluster [tile], [%g, {0, 0}], [s], %h;"},
    {R"(RESIZE\((\w+), (\d+)\))", "setmaxnreg.$1.sync.aligned.u32 $2;"}};

struct MapArguments {
  unsigned type = CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rank = 2;
  CUdeviceptr address = 0;
  std::array<uint64_t, 5> sizes = {32, 8}, strides = {128};
  std::array<uint32_t, 5> box = {32, 4}, steps = {1, 1, 1, 1, 1};
  unsigned interleave = 0, swizzle = 0, promotion = 0, fill = 0;

  CUresult encode(CUtensorMap *map) const {
    return cuTensorMapEncodeTiled(
        map, CUtensorMapDataType{type}, rank, reinterpret_cast<void *>(address),
        sizes.data(), strides.data(), box.data(), steps.data(),
        CUtensorMapInterleave{interleave}, CUtensorMapSwizzle{swizzle},
        CUtensorMapL2promotion{promotion}, CUtensorMapFloatOOBfill{fill});
  }
};

class HopperTest : public EmulatorTest {
protected:
  static constexpr size_t kElements = 256;
  using Case = std::pair<std::string, const char *>;

  static std::string expand(std::string text) {
    static const auto kPatterns = [] {
      std::vector<std::regex> patterns;
      for (const auto &macro : kMacros)
        patterns.emplace_back(macro.first);
      return patterns;
    }();
    for (size_t i = 0; i < kPatterns.size(); ++i)
      text = std::regex_replace(text, kPatterns[i], kMacros[i].second);
    return text;
  }

  static Words floats(float first) {
    Words words(kElements);
    for (uint32_t &word : words)
      word = std::bit_cast<uint32_t>(first++);
    return words;
  }

  /// Returns the error, if any. Element i of the tensor starts as i.
  std::string execute(const std::string &ptx, unsigned threads,
                      const char *seed = "0") {
    restart();
    EXPECT_OK(set("SEED", seed));
    CUdeviceptr argument = allocate(64 + kElements);
    tensor = arguments.address = argument + 256;
    CUtensorMap map;
    EXPECT_OK(arguments.encode(&map));
    EXPECT_OK(cuMemcpyHtoDAsync_v2(argument, &map, sizeof map, nullptr));
    EXPECT_OK(
        cuMemcpyHtoDAsync_v2(tensor, floats(0).data(), 4 * kElements, nullptr));
    CUresult status = load(ptx, attributes, "sm_90a");
    if (!status)
      status = launch(argument, {threads, 1, 1}, {blocks, 1, 1}, 2048);
    return message(status ? status : cuStreamSynchronize(nullptr));
  }

  Words result(const std::string &body, unsigned threads = 1) {
    EXPECT_EQ(execute(expand("SETUP " + body), threads), "") << body;
    return download(tensor, kElements);
  }

  void check(std::initializer_list<Case> cases, unsigned threads) {
    for (const auto &[body, error] : cases) {
      SCOPED_TRACE(body);
      std::string right = expand("SETUP " + body), wrong = right;
      size_t open = right.find("<<"), close = right.find(">>");
      if (open != std::string::npos) {
        wrong.erase(open, close + 2 - open);
        right.erase(close, 2).erase(open, 2);
      }
      std::string before = wrong.substr(0, wrong.find("//!"));
      std::string line =
          "PTX line " +
          std::to_string(kFirstLine + std::ranges::count(before, '\n'));
      for (const char *seed : {"0", "1", "2"}) {
        EXPECT_THAT(execute(wrong, threads, seed),
                    AllOf(testing::ContainsRegex(error),
                          testing::ContainsRegex("'k', " + line + "[ :]")));
        if (open != std::string::npos)
          EXPECT_EQ(execute(right, threads, seed), "");
      }
    }
  }

  MapArguments arguments;
  std::string attributes = ".maxnreg 128";
  CUdeviceptr tensor = 0;
  unsigned blocks = 1;
};

TEST_F(HopperTest, ClustersReachOnlyBlocksThatAreReadyAndRunning) {
  attributes = ".reqnctapercluster 2";
  blocks = 4;
  const std::pair<const char *, const char *> kCases[] = {
      {"<<MEET>> SIGNAL WAIT(s+8, 0) MEET",
       "no mbarrier has been init|no barrier orders"},
      {"MEET @%lead SIGNAL <<MEET>>", "has exited|can exit before"},
      {"MEET EXPECT(512) @%lead SHARE <<WAIT(s, 0)>> ld.shared.b32 %r, [tile]; "
       "MEET",
       "shared-memory race"},
      // The second block may still be reading.
      {"MEET @!%lead ld.shared.b32 %r, [tile]; <<SIGNAL WAIT(s+8, 0)>> "
       "EXPECT(512) @%lead SHARE WAIT(s, 0) MEET",
       "shared-memory race"},
      {"MEET <<barrier.cluster.arrive;>> barrier.cluster.wait;",
       "before it arrives"},
      {"MEET <<mov.b32 a0, a1;>> WAIT(a0, 1) MEET", "address from mapa"},
      {"MEET mov.b16 %h, 7; <<mov.b16 %h, 3;>> EXPECT(512) @%lead SHARE "
       "WAIT(s, 0) MEET",
       "a cluster of 2 has no block 2"}};
  for (const auto &[body, error] : kCases)
    for (const char *seed : {"0", "1", "2"}) {
      SCOPED_TRACE(body);
      auto without = [&](const char *pattern) {
        return std::regex_replace(expand(std::string("SETUP RANKS ") + body),
                                  std::regex(pattern), "");
      };
      EXPECT_EQ(execute(without("<<|>>"), 1, seed), "");
      EXPECT_THAT(execute(without("<<.*>>"), 1, seed),
                  testing::ContainsRegex(error));
    }
  blocks = 3;
  EXPECT_THAT(execute("", 1), HasSubstr("is not whole clusters of 2"));
}

TEST_F(HopperTest, WgmmaRegistersNeedFencesAndWaits) {
  const char *unfenced = "no wgmma.fence follows the access .* line 10";
  const char *held = "the accumulator of the wgmma at PTX line 10";
  const char *lent = "an operand of the wgmma at PTX line 10";
  const std::string wide =
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {c0, c1, c2, c3, c4,"
      "c5, c6, c7}, {a0, a1, a2, a3}, %d, 1, 1, 1, 0;";
  check(
      {{"<<FENCE>> MMA //!\nCOMMIT DRAIN", "no wgmma.fence precedes"},
       {"FENCE add.f32 c1, c1, c1;\n<<FENCE>> MMA //!\nCOMMIT DRAIN", unfenced},
       {"FENCE add.u32 %r, c1, 1;\n<<FENCE>> MMA //!\nCOMMIT DRAIN", unfenced},
       {"FENCE not.b32 a3, %t;\n<<FENCE>> MMA //!\nCOMMIT DRAIN", unfenced},
       {"FENCE not.b32 %r, %t;\n<<FENCE>> mov.b32 a3, %r; MMA //!\nCOMMIT "
        "DRAIN",
        unfenced},
       {"PRODUCT DRAIN\n<<FENCE>>" + wide + "//!\nCOMMIT DRAIN", unfenced},
       {"PRODUCT\n<<DRAIN>> FENCE" + wide + "//!\nCOMMIT DRAIN", held},
       {"PRODUCT\n<<DRAIN>> add.f32 %r, c2, c2; //!", held},
       {"PRODUCT\n<<DRAIN>> mov.b32 c2, 0; //!", held},
       {"PRODUCT\nmov.b32 %r, c2; <<DRAIN>> st.global.b32 [%g+256], %r; //!",
        held},
       {"PRODUCT\n<<DRAIN>> not.b32 a0, %t; //!", lent},
       {"PRODUCT\n<<DRAIN>> not.b32 %r, a0; //!", lent},
       {"FENCE MMA MMA\n<<COMMIT>> DRAIN add.f32 %r, c0, c0; //!", held},
       {"PRODUCT\n<<COMMIT>> wgmma.wait_group.sync.aligned 1; not.b32 %r, c0; "
        "//!",
        held},
       {"PRODUCT\n<<DRAIN>> ret; //!", "line 10 has not been waited for"}},
      128);
}

TEST_F(HopperTest, AWarpgroupActsAsOne) {
  check(
      {{"@%low PRODUCT //!\nDRAIN", "diverges|no wgmma.fence"},
       {"@%low FENCE ret; //!",
        "only some warps of a warpgroup ran PTX line 10"},
       {"@%low ret; PRODUCT DRAIN //!",
        "deadlock: .* the rest of the warpgroup"},
       {"@%low add.u64 %d, %d, 16; PRODUCT //!\nDRAIN", "with other operands"},
       {"@%first add.u64 %d, %d, 16; PRODUCT //!\nDRAIN", "the lanes differ"},
       {"@%first ret; PRODUCT //!\nDRAIN", "all 32 lanes must take part"}},
      128);
  check({{"PRODUCT //!\nDRAIN", "the block ends before"}}, 96);
}

TEST_F(HopperTest, MatrixDescriptorsAreChecked) {
  check({{"add.u64 %d, %d, 0x78; PRODUCT //!", "out-of-bounds"},
         {"or.b64 %d, %d, 0x2000000000000; PRODUCT //!", "base offset"},
         {"add.u64 %d, %d, 0x4000000000000008; PRODUCT //!",
          "not in the first row of a 1024-byte swizzle pattern"}},
        128);
}

TEST_F(HopperTest, WgmmaScalesItsTerms) {
  // A is all 1, B all 2, and the accumulator starts at 5.
  for (auto [scales, expected] : {std::pair{"1, 1, 1", 37.0F},
                                  {"0, 1, 1", 32.0F},
                                  {"1, -1, 1", -27.0F},
                                  {"1, 1, -1", -27.0F},
                                  {"%p, -1, -1", 32.0F}})
    EXPECT_EQ(result("mov.b32 a0, 0x3c003c00; mov.b32 c0, 0f40a00000;"
                     "setp.ne.u32 %p, %t, %t; mov.b32 %r, tile; mad.lo.u32 %r, "
                     "%t, 4, %r;"
                     "st.shared.b32 [%r], 0x40004000; PROXY bar.sync 0; FENCE "
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                     "{c0, c1, c2, c3}, {a0, a0, a0, a0}, %d, " +
                         std::string(scales) +
                         ", 0; COMMIT DRAIN st.global.b32 [%g+256], c0;",
                     128)[0],
              std::bit_cast<uint32_t>(expected))
        << scales;
}

TEST_F(HopperTest, TheAsyncProxyRacesWithThreads) {
  const std::string write = "@%second st.shared.u32 [tile+16], 1;";
  const char *unfenced = "no fence.proxy.async orders .* write at PTX line 10";
  check({{write + "\n<<PROXY>> bar.sync 0; PRODUCT //!\nDRAIN", unfenced},
         {write + "\nbar.sync 0; <<PROXY>> PRODUCT //!\nDRAIN", unfenced},
         {write + "\nfence.proxy.async.global; bar.sync 0; PRODUCT //!",
          unfenced},
         {"PROXY " + write + "\nbar.sync 0; PRODUCT //!", unfenced},
         {write + "PROXY <<bar.sync 0;>> PRODUCT //!\nDRAIN", "race"},
         {write + "\n<<PROXY>> bar.sync 0; @%first STORE(0, 0) //!\nGROUP SENT",
          unfenced},
         {write + "\n<<PROXY>> bar.sync 0; FETCH //!\nWAIT(s, 0)", unfenced},
         {"@%second cp.async.cg.shared.global [tile], [%g], 16;\n"
          "<<cp.async.wait_all;>> PROXY bar.sync 0; PRODUCT //!\nDRAIN",
          "cp.async at PTX line 10 has not been waited for"},
         {"@%second ld.shared.u32 %r, [tile]; <<bar.sync 0;>> FETCH "
          "//!\nWAIT(s, 0)",
          "race"},
         {"PRODUCT\n<<DRAIN>> bar.sync 0;" + write + "//!\nbar.sync 0;",
          "after the wgmma at PTX line 10"},
         {"PRODUCT DRAIN <<bar.sync 0;>> FETCH //!\nWAIT(s, 0)", "race"},
         {"FETCH\nbar.sync 0; <<WAIT(s, 0)>> ld.shared.u32 %r, [tile+508]; //!",
          "after the bulk load at PTX line 10"},
         {"FETCH\nbar.sync 0; <<WAIT(s, 0)>> PRODUCT //!\nDRAIN",
          "after the bulk load at PTX line 10"},
         {"@%first EXPECT(1024) @%first LOAD(0, 0)\n@%first LOAD(0, 4) //!",
          "after the bulk load at PTX line 10"},
         {"@%first STORE(0, 0)\nGROUP <<SENT>> bar.sync 0;" + write + "//!",
          "after the bulk store at PTX line 10"},
         {"@%first STORE(0, 4)\n<<GROUP>> SENT FETCH //!\nWAIT(s, 0)",
          "after the bulk store at PTX line 10"},
         {"@%first STORE(0, 4)\nGROUP @!%first SENT FETCH //!",
          "after the bulk store at PTX line 10"},
         {"@%first STORE(0, 0)\nGROUP SENT <<cp.async.bulk.wait_group 0;>>"
          "bar.sync 0; ld.global.u32 %r, [%g+764]; //!",
          "global-memory race: the bulk store at PTX line 10"},
         {"@%first STORE(0, 0)\nGROUP <<SENT>> ret; //!",
          "store at PTX line 10 has not been waited for"},
         {"FETCH\n<<WAIT(s, 0)>> ret; //!",
          "copy at PTX line 10 has not been waited for"}},
        128);
}

TEST_F(HopperTest, AWarpReadsOnlyItsOwnRowsOfA) {
  // A has 512 bytes for each warp, and the second warp writes to it.
  const std::string product =
      "PROXY <<bar.sync 0;>> { .reg .b64 a; add.u64 a, %d, 0x1000000000; FENCE "
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {c0, c1, c2, c3}, a, "
      "%d, 1, 1, 1, 0, 0; } //!\nCOMMIT DRAIN";
  auto write = [](int offset) {
    return "@%second st.shared.u32 [tile+" + std::to_string(offset) + "], 1;";
  };
  for (int offset : {512, 1020})
    result(write(offset) +
               std::regex_replace(product, std::regex("<<.*>>"), ""),
           128);
  check({{write(508) + product, "race"}, {write(1024) + product, "race"}}, 128);
}

TEST_F(HopperTest, OnlyAnMbarrierSparesACopyItsProxyFence) {
  const std::string copy =
      "@%second cp.async.ca.shared.global [tile], [%g], 8;";
  const std::string track =
      "@%second cp.async.mbarrier.arrive.noinc.shared.b64 [s];";
  const char *unfenced = "no fence.proxy.async orders";
  check({{copy + track + "bar.sync 0; <<WAIT(s, 0)>> PRODUCT //!\nDRAIN",
          "cp.async at PTX line 10 has not been waited for"},
         {copy + "cp.async.wait_all; <<PROXY>> bar.sync 0; PRODUCT //!\nDRAIN",
          unfenced},
         {"@%second st.shared.u32 [tile+8], 1; bar.sync 0;" + copy + track +
              "WAIT(s, 0) <<PROXY>> PRODUCT //!\nDRAIN",
          unfenced}},
        128);
}

TEST_F(HopperTest, OnlyEqualCopiesMayOverlapInGlobalMemory) {
  Words expected = floats(0);
  std::copy_n(expected.begin(), 128, expected.begin() + 128);
  EXPECT_EQ(result("FETCH WAIT(s, 0) STORE(0, 4) GROUP SENT", 32), expected);

  const std::string first = "FETCH WAIT(s, 0) STORE(0, 4) GROUP SENT\n"
                            "<<cp.async.bulk.wait_group 0;>>";
  const char *race = "global-memory race: the bulk store at PTX line 10";
  check({{first + "STORE(0, 3) //!\nGROUP SENT", race},
         {first + "st.shared.u32 [tile], 1; PROXY STORE(0, 4) //!\nGROUP SENT",
          race},
         {first + "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add."
                  "bulk_group [%g, {0, 4}], [tile]; //!\nGROUP SENT",
          race}},
        1);
}

TEST_F(HopperTest, MbarrierPhasesStayApart) {
  check(
      {{"FETCH WAIT(s, 0) bar.sync 0;\nFETCH bar.sync 0; WAIT(s, 0) //!",
        "deadlock: .*phase 2 lacks 1 arrivals"},
       {"FETCH WAIT(s, 0) bar.sync 0;\nFETCH WAIT(s, 1) bar.sync 0;\n"
        "FETCH bar.sync 0; <<WAIT(s, 0)>> ld.shared.u32 %r, [tile]; //!",
        "after the bulk load at PTX line 12"},
       {"@%first ARRIVE(s)\n<<WAIT(s, 0)>> bar.sync 0; @%second ARRIVE(s) //!",
        "no wait for phase 0 is ordered before"},
       {"WAIT(s, 1) <<bar.sync 0;>> @%first ARRIVE(s) //!",
        "phase 0 .* can end before warp 1's wait|deadlock"},
       {"@%first EXPECT(528) @%first LOAD(0, 0) WAIT(s, 0) //!",
        "deadlock: .*lacks 0 arrivals and 16 bytes"},
       {"@%first EXPECT(256) @%first LOAD(0, 0) WAIT(s, 0) //!",
        "deadlock: .*lacks 0 arrivals and -256 bytes"},
       {"<<@%second ARRIVE(s)>> WAIT(s, 0) //!",
        "deadlock: warp 0 waits at line 10 for the mbarrier at offset 0 .*, as "
        "does warp 1"},
       {"@%first EXPECT(16) @%first ARRIVE(s) //!",
        "1 arrival.* lacks 0 arrivals"},
       {"@%first EXPECT(1048576) //!", "too many bytes"},
       {"WAIT(s, 2) //!", "cannot wait for parity 2"},
       {"@%first mbarrier.arrive.noComplete.shared.b64 _, [s], 1; //!",
        "ends the phase"},
       {"@%first st.shared.u32 [tile], 1; @%first ARRIVE(s) <<WAIT(s, 0)>>"
        "@%second ld.shared.u32 %r, [tile]; //!",
        "race"},
       {"@%first cp.async.cg.shared.global [tile], [%g], 16;\n"
        "@%first cp.async.mbarrier.arrive.noinc.shared.b64 [s]; bar.sync 0;"
        "<<WAIT(s, 0)>> ld.shared.u32 %r, [tile]; //!",
        "cp.async at PTX line 10 has not been waited for"}},
      64);
}

TEST_F(HopperTest, AnMbarrierOwnsItsBytes) {
  const std::string end = "<<@%first mbarrier.inval.shared.b64 [s];>>";
  check({{"ARRIVE(s+16) //!", "no mbarrier has been initialised at offset 16"},
         {"@%first mbarrier.init.shared.b64 [s+16], 1; <<bar.sync 0;>> "
          "@%second ARRIVE(s+16) //!",
          "race|no mbarrier"},
         {"@%first mbarrier.init.shared.b64 [s+16], 0; //!", "cannot expect 0"},
         {"@%first mbarrier.init.shared.b64 [s+20], 1; //!", "misaligned"},
         {end + "@%first st.shared.u32 [s+4], 0; //!", "holds an mbarrier"},
         {end + "@%first mbarrier.init.shared.b64 [s], 1; //!",
          "holds an mbarrier"},
         {"@%second ARRIVE(s) <<bar.sync 0;>> @%first "
          "mbarrier.inval.shared.b64 [s]; //!",
          "race|no mbarrier"}},
        64);
}

TEST_F(HopperTest, PollingMakesProgress) {
  for (const char *body :
       {// A lane waits for a later path of its own warp.
        "@!%first bra others; WAIT(s, 0) ret;"
        "others: setp.eq.u32 %p, %t, 1; @%p ARRIVE(s)",
        // A test fails, and the warp goes on to end the phase itself.
        "mbarrier.test_wait.parity.shared.b64 %p, [s], 0; @%p trap; bar.sync 0;"
        "@!%first ret; mbarrier.arrive.shared.b64 %d, [s];"
        "mbarrier.test_wait.shared.b64 %p, [s], %d; @!%p trap;",
        // After a drop, one arrival ends a phase.
        "@!%first ret; mbarrier.init.shared.b64 [s+16], 2; ARRIVE(s+16)"
        "mbarrier.arrive_drop.shared.b64 _, [s+16]; WAIT(s+16, 0)"
        "cp.async.mbarrier.arrive.shared.b64 [s+16]; ARRIVE(s+16) WAIT(s+16, "
        "1)"})
    result(body, 64);
}

TEST_F(HopperTest, ANamedBarrierCountsArrivalsInOnePhase) {
  // The first warp counts twice, and waits for the second's write.
  for (const char *seed : {"0", "1", "2"})
    EXPECT_EQ(execute(expand("SETUP @%second st.shared.u32 [tile], 1;"
                             "bar.arrive 1, 96; @!%low ret; bar.sync 1, 96;"
                             "ld.shared.u32 %r, [tile];"),
                      64, seed),
              "");
  check({{"@%low bar.arrive 1, 64; @%low bar.arrive 1, 64; <<bar.sync 2, 64;>>"
          "@!%low bar.arrive 1, 64; @!%low bar.sync 1, 64; //!",
          "arrives again at barrier 1"},
         {"@%low bar.arrive 1, 64; @!%low bar.sync 1, 64; <<bar.sync 2, 64;>> "
          "bar.sync 1, 64; //!",
          "arrives again at barrier 1"}},
        64);
}

TEST_F(HopperTest, RegistersComeFromAPool) {
  attributes = ".maxntid 256 .minnctapersm 2";
  const std::string roles = "setp.lt.u32 %p, %t, 128;";
  check(
      {{roles + "<<@%p RESIZE(dec, 24)>> @!%p RESIZE(inc, 232) //!",
        "deadlock: warp 4 waits .* 3328 registers from a pool of 0"},
       {roles + "@%p RESIZE(dec, 24) @!%p RESIZE(inc, 240) //!",
        "deadlock: .* 3584 registers from a pool of 2560"},
       {"RESIZE(inc, 120) //!", "cannot raise a thread's 128 registers to 120"},
       {"RESIZE(dec, 136) //!", "cannot lower"},
       {"RESIZE(dec, 64) <<bar.sync 0;>> RESIZE(inc, 128) //!",
        "has not synchronised"},
       {"@%low RESIZE(dec, 64) @!%low RESIZE(dec, 72) //!", "diverges"},
       {"RESIZE(dec, 100) //!", "needs a multiple of 8"}},
      256);
  attributes = ".maxntid 256";
  check({{"RESIZE(dec, 64) //!", "needs .maxnreg"}}, 256);
  attributes = ".maxnreg 176";
  EXPECT_THAT(execute(expand("RESIZE(dec, 64)"), 384),
              HasSubstr("cannot have 176 registers in each of 384"));
}

TEST_F(HopperTest, InstructionsNeedTheirTarget) {
  EXPECT_ERROR(load(expand("FENCE"), "", "sm_90"), "needs .target sm_90a");
  for (const char *body : {"PROXY", "GROUP", "WAIT(s, 0)",
                           "elect.sync _|%p, -1;", "griddepcontrol.wait;"})
    EXPECT_ERROR(load(expand(body)), "needs .target sm_90 or later");
  EXPECT_OK(set("ARCH", "100"));
  EXPECT_ERROR(load("", "", "sm_90a"), "sm_90a cannot run on sm_100");
}

TEST_F(HopperTest, EarlierGridsHaveAlwaysEnded) {
  EXPECT_EQ(result("griddepcontrol.launch_dependents; griddepcontrol.wait;"
                   "st.global.u32 [%g+256], 7;")[0],
            7U);
  EXPECT_ERROR(load("griddepcontrol;", "", "sm_90"), "unknown instruction");
}

TEST_F(HopperTest, IntegerFormsGiveHandDerivedValues) {
  const std::pair<std::string, uint32_t> cases[] = {
      {"max.relu.s32 %r, -3, -2;", 0},
      {"min.relu.s32 %r, 5, 7;", 5},
      // 65535 * -2 + 2 * 3 + 10, then -1 * 255 + 2 * 5 + 10.
      {"dp2a.lo.u32.s32 %r, 0x0002ffff, 0x05ff03fe, 10;", -131054},
      {"dp2a.hi.s32.u32 %r, 0x0002ffff, 0x05ff03fe, 10;", -235},
      // -1 * -2 + -1 * 3 + 2 * -1 + 4 * 5 + 10.
      {"dp4a.s32.s32 %r, 0x0402ffff, 0x05ff03fe, 10;", 27},
      {"add.u16x2 %r, 0x0001ffff, 0x00020002;", 0x00030001},
      {"min.s16x2 %r, 0xffff0005, 0x00010003;", 0xffff0003},
      {"min.u16x2 %r, 0xffff0005, 0x00010003;", 0x00010003},
      {"min.relu.s16x2 %r, 0xffff0005, 0x00010003;", 3}};
  for (const auto &[body, expected] : cases)
    EXPECT_EQ(result(body + "st.global.u32 [%g+256], %r;")[0], expected)
        << body;
}

TEST_F(HopperTest, ElectionDependsOnTheSeed) {
  for (auto [seed, lane] : {std::pair{"0", 0U}, {"1", 31U}}) {
    EXPECT_EQ(
        execute(
            "elect.sync %r|%p, -1; @%p st.global.v2.u32 [%g+256], {%r, %t};",
            32, seed),
        "");
    EXPECT_EQ(download(tensor, 2), (Words{lane, lane}));
  }
}

TEST_F(HopperTest, BulkCopiesAreChecked) {
  const std::string store = "cp.async.bulk.global.shared::cta.bulk_group ";
  const std::string tensorStore =
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group ";
  check(
      {{"LOAD(2, 0) //!", "innermost coordinate, 2,"},
       {"STORE(0, -1) //!", "a store cannot start at -1"},
       {"LOAD(0) //!", "needs an address and 2 coordinate"},
       {"cp.async.bulk.prefetch.tensor.1d.L2.global [%g, {0}]; //!",
        "has 2 dimensions, not 1"},
       {"add.u64 %g, %g, 256; LOAD(0, 0) //!", "did not write this tensor map"},
       {"add.u64 %g, %g, 32; LOAD(0, 0) //!", "misaligned"},
       {"cvta.shared.u64 %g, s; LOAD(0, 0) //!",
        "must be a parameter or in global memory"},
       {tensorStore + "[%g, {0, 0}], [tile+64]; //!", "misaligned"},
       {tensorStore + "[%g, {0, 0}], [tile+1664]; //!", "out-of-bounds"},
       {"cp.reduce.async.bulk.tensor.2d.global.shared::cta.xor.bulk_group [%g, "
        "{0, 0}], [tile]; //!",
        "cannot 'xor'"},
       {store + "[%g], [tile], 24; //!", "not a multiple of 16"},
       {store + "[%g+8], [tile], 16; //!", "misaligned"},
       {store + "[%g], [tile+8], 16; //!", "misaligned"},
       {store + "[%g+1264], [tile], 32; //!", "out-of-bounds"}},
      1);
  arguments.sizes[1] = 9;
  check({{"LOAD(0, 6) //!", "out-of-bounds"}}, 1);
}

TEST_F(HopperTest, BoxesAreFilledAndClipped) {
  // Rows -1 to 2 and columns 8 to 39 go to rows 5 to 8 and columns 4 to 35.
  for (uint32_t fill : {0U, kPoison}) {
    arguments.fill = fill != 0;
    Words start = floats(0), expected = start;
    for (size_t row = 5; row < 8; ++row)
      for (size_t column = 4; column < 32; ++column)
        expected[32 * row + column] = row == 5 || column >= 28
                                          ? fill
                                          : start[32 * (row - 6) + column + 4];
    EXPECT_EQ(result("EXPECT(512) LOAD(8, -1) WAIT(s, 0) STORE(4, 5) STORE(0, "
                     "8) GROUP SENT"),
              expected);
  }
}

TEST_F(HopperTest, ReductionsAdd) {
  const std::string fetch =
      "EXPECT(1024) "
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[tile], [%g+256], 1024, [s]; WAIT(s, 0)";
  // Each adds elements 128 and on to the first `count`.
  for (auto [body, count] :
       {std::pair{"cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile."
                  "bulk_group [%g, {0, 0}], [tile+512];",
                  128},
        {"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%g+256], "
         "[tile+512], 48;",
         12},
        {"ld.shared.v4.b32 {c0, c1, c2, c3}, [tile+512]; red.global.add.v4.f32 "
         "[%g+256], {c0, c1, c2, c3};",
         4}}) {
    Words expected = floats(0);
    for (int i = 0; i < count; ++i)
      expected[i] = std::bit_cast<uint32_t>(128.0F + 2 * i);
    EXPECT_EQ(result(fetch + body + "GROUP SENT"), expected) << body;
  }
}

TEST_F(HopperTest, EncodingMakesTheDriversChecks) {
  using Change = void (*)(MapArguments &);
  const std::pair<Change, const char *> cases[] = {
      {[](auto &a) { a.type = 13; }, "no data type 13"},
      {[](auto &a) { a.rank = 0; }, "the rank 0"},
      {[](auto &a) { a.rank = 6; }, "the rank 6"},
      {[](auto &a) { a.address += 8; }, "is not a multiple of 16"},
      {[](auto &a) { a.address = 0; }, "null"},
      {[](auto &a) { a.sizes[1] = 0; }, "dimension 1 has size 0"},
      {[](auto &a) { a.sizes[0] = (1ULL << 32) + 1; }, "dimension 0 has size"},
      {[](auto &a) { a.strides[0] = 136; }, "a stride of 136"},
      {[](auto &a) { a.strides[0] = 1ULL << 40; }, "below 2^40"},
      {[](auto &a) { a.box[1] = 0; }, "a box of 0"},
      {[](auto &a) { a.box[1] = 257; }, "a box of 257"},
      {[](auto &a) { a.box[0] = 6; }, "rows have 24 bytes"},
      {[](auto &a) { a.steps[1] = 9; }, "an element stride of 9"},
      {[](auto &a) { a.swizzle = 2; }, "more than the swizzle's 64"},
      {[](auto &a) { a.swizzle = 4; }, "no such"},
      {[](auto &a) { a.promotion = 4; }, "no such"},
      {[](auto &a) { a.type = 3, a.fill = 1; }, "integers cannot be filled"},
      {[](auto &a) { a.type = 11; }, "no tensor maps with tf32"},
      {[](auto &a) { a.steps[1] = 2; }, "no tensor maps with element strides"},
      {[](auto &a) { a.interleave = 1; }, "no tensor maps with interleaving"},
      {[](auto &a) { a.swizzle = 3, a.box[0] = 16; }, "rows shorter"}};
  std::array<CUtensorMap, 2> maps;
  arguments.address = allocate(kElements);
  for (auto [change, error] : cases) {
    MapArguments changed = arguments;
    change(changed);
    EXPECT_ERROR(changed.encode(maps.data()), error);
  }
  EXPECT_ERROR(
      arguments.encode(reinterpret_cast<CUtensorMap *>(&maps[0].opaque[1])),
      "not aligned to 64");
  EXPECT_OK(set("ARCH", "80"));
  EXPECT_ERROR(arguments.encode(maps.data()), "sm_80 has no tensor maps");
}

} // namespace
} // namespace meshattn::cuda
