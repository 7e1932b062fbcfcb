// What kernels may not do, and instructions that compilers seldom emit.

#include "EmulatorTest.h"

namespace meshattn::cuda {
namespace {

class PtxTest : public EmulatorTest {
protected:
  static std::string line(int offset) {
    return "PTX line " + std::to_string(kFirstLine + offset);
  }
};

TEST_F(PtxTest, LoadingNamesTheBadLine) {
  const std::pair<const char *, const char *> cases[] = {
      {"frob.u32 %r, %t;", "unknown instruction 'frob.u32'"},
      {"add.frob.u32 %r, %t, 1;", "'add.frob.u32'"},
      {".frob 1;", "unknown directive '.frob'"},
      {"add.u32 %r, %h, 1;", "needs 32 bits, but '%h' has 16"},
      {"add.u32 %d, %t, 1;", "needs 32 bits, but '%d' has 64"},
      {"add.u32 %r, %nobody, 1;", "'%nobody', which is not declared"},
      {"add.u32 %r, %t;", "too few operands"},
      {"add.u32 %r, %t, 1, 2;", "too many operands"},
      {"bra nowhere;", "nowhere"}};
  for (auto [body, error] : cases)
    EXPECT_THAT(message(load(body)),
                AllOf(HasSubstr(line(0)), HasSubstr(error)));
  EXPECT_OK(set("ARCH", "80"));
  EXPECT_ERROR(load("", "", "sm_90"), "sm_90 cannot run on sm_80");
}

TEST_F(PtxTest, RunningNamesTheBadLine) {
  // Each fault is on the body's last line. Two warps run, and %g has 16 bytes.
  const std::pair<std::string, const char *> cases[] = {
      {"ld.global.u32 %r, [%g+16];", "out-of-bounds access: 4 bytes at offset"},
      {"st.global.u32 [%g+-4], %t;", "offset -4 of an allocation of 16"},
      {"mov.u64 %d, 0;\nld.global.u32 %r, [%d];", "not a device address"},
      {"ld.shared.u32 %r, [s+256];", "256 bytes of shared memory"},
      {"ld.param.u32 %r, [argument+8];", "out-of-bounds"},
      {"cp.async.cg.shared.global [s], [%g+16], 16;", "out-of-bounds"},
      {"red.global.add.f32 [%g+16], %t;", "out-of-bounds"},
      {"ld.global.u32 %r, [%g+2];", "misaligned"},
      {"red.global.add.f32 [%g+2], %t;", "misaligned"},
      {"st.global.v2.u32 [%g+4], {%t, %t};", "misaligned"},
      {"ld.shared.u64 %d, [s+4];", "misaligned"},
      {"cp.async.cg.shared.global [s+8], [%g], 16;", "misaligned"},
      {"@%first st.shared.u32 [s], 1;\n@!%low ld.shared.u32 %r, [s];",
       "after warp 0's write at PTX line 10"},
      {"@%low ld.shared.u32 %r, [s];\n@!%low st.shared.u32 [s], 1;",
       "after warp 0's read at PTX line 10"},
      {"@%low st.shared.u32 [s], 1;\n@!%low st.shared.u32 [s], 2;", "race"},
      {"@%low red.shared.add.u32 [s], 1;\n@!%low ld.shared.u32 %r, [s];",
       "race"},
      {"@%first st.shared.u32 [s], 1;\n@%low ld.shared.u32 %r, [s];",
       "no bar.warp.sync"},
      {"@%first cp.async.cg.shared.global [s], [%g], 16;\n"
       "cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;\n"
       "ld.shared.u32 %r, [s];",
       "the cp.async at PTX line 10 has not been waited for"},
      {"@%first cp.async.cg.shared.global [s], [%g], 16;\n"
       "cp.async.wait_group 0; bar.sync 0;\nld.shared.u32 %r, [s];",
       "has not been waited for"},
      {"@%first cp.async.cg.shared.global [s], [%g], 16;\n"
       "cp.async.wait_all;\n@!%low ld.shared.u32 %r, [s];",
       "race"},
      {"selp.u32 %r, 0, 1, %low;\nbar.sync %r;", "barrier deadlock"},
      {"@%first bar.warp.sync -1;", "warp deadlock"},
      {"trap;", "trapped"}};
  for (const auto &[body, error] : cases) {
    restart();
    EXPECT_THAT(
        message(run(body, allocate(4), 64)),
        AllOf(HasSubstr("kernel 'k', " + line(std::ranges::count(body, '\n'))),
              HasSubstr("block (0, 0, 0), warp"), HasSubstr(error)))
        << body;
  }
}

TEST_F(PtxTest, MemoryMustBeLiveAndLocal) {
  const char *body = "ld.global.u32 %r, [%g];";
  CUdeviceptr freed = allocate(1), live = allocate(1);
  EXPECT_OK(cuMemFree_v2(freed));
  EXPECT_THAT(message(run(body, freed)),
              AllOf(HasSubstr(line(0)), HasSubstr("use after free")));
  use(1);
  EXPECT_THAT(
      message(run(body, live)),
      AllOf(HasSubstr(line(0)), HasSubstr("device 1 uses memory of device 0")));
}

TEST_F(PtxTest, OrderedAccessesDoNotRace) {
  for (std::string write :
       {"@%first st.shared.u32 [s], 7; bar.sync 0;",
        "st.shared.u32 [s], 7; bar.sync 0;",
        "@!%low ret; @%first st.shared.u32 [s], 7; bar.warp.sync -1;",
        "@%first cp.async.ca.shared.global [s], [%g], 4; cp.async.commit_group;"
        "cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;"})
    for (const char *seed : {"0", "1", "2"}) {
      EXPECT_OK(set("SEED", seed));
      CUdeviceptr data = upload({7, 0});
      EXPECT_OK(run(write + "ld.shared.u32 %r, [s]; st.global.u32 [%g+4], %r;",
                    data, 64));
      EXPECT_EQ(download(data, 2), (Words{7, 7})) << write;
    }
}

TEST_F(PtxTest, ReductionsFromAllBlocksAddUp) {
  CUdeviceptr sums = upload({std::bit_cast<uint32_t>(0.5F), 0});
  EXPECT_OK(load("cvt.rn.f32.u32 %r, %t; red.global.add.f32 [%g], %r;"
                 "@%low red.global.add.u32 [%g+4], 1;"));
  EXPECT_OK(launch(sums, {64, 1, 1}, {500, 1, 1}));
  EXPECT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(download(sums, 2),
            (Words{std::bit_cast<uint32_t>(500 * 2016 + 0.5F), 500 * 32}));
}

TEST_F(PtxTest, InstructionsGiveHandDerivedValues) {
  // Each leaves its result in %r.
  const std::pair<std::string, uint32_t> cases[] = {
      {"", kPoison},
      {"ld.shared.u32 %r, [s];", kPoison},
      {"ld.global.u32 %r, [%g];", kPoison},
      {"mul.hi.u32 %r, -1, -1;", 0xfffffffe},
      {"mul.hi.s32 %r, -2, 3;", 0xffffffff},
      {"mad.hi.u32 %r, 0x80000000, 6, 4;", 7},
      {"mul.wide.s16 %r, -2, 300;", -600},
      {"mul.hi.u64 %d, -1, 5; cvt.u32.u64 %r, %d;", 4},
      {"add.sat.s32 %r, 0x7fffffff, 1;", 0x7fffffff},
      {"sub.sat.s32 %r, -2, 0x7fffffff;", 0x80000000},
      {"div.s32 %r, -7, 2;", -3},
      {"rem.s32 %r, -7, 2;", -1},
      {"div.s32 %r, 0x80000000, -1;", 0x80000000},
      {"min.u32 %r, -1, 1;", 1},
      {"abs.s32 %r, -5;", 5},
      {"shl.b32 %r, 1, 32;", 0},
      {"shr.s32 %r, -8, 40;", -1},
      {"shr.u32 %r, -8, 40;", 0},
      {"shf.l.wrap.b32 %r, 0xa0000000, 1, 36;", 0x1a},
      {"shf.r.clamp.b32 %r, 1, 2, 36;", 2},
      {"bfe.u32 %r, 0xabcd, 4, 8;", 0xbc},
      {"bfe.s32 %r, 0xabcd, 4, 8;", 0xffffffbc},
      {"bfe.s32 %r, 0x80000000, 28, 8;", -8},
      {"bfe.s32 %r, -1, 4, 0;", 0},
      {"bfi.b32 %r, 0x15, 0xffff, 4, 4;", 0xff5f},
      {"bfind.u32 %r, 0;", -1},
      {"bfind.s32 %r, -5;", 2},
      {"bfind.shiftamt.u32 %r, 0x10;", 27},
      {"brev.b32 %r, 6;", 0x60000000},
      {"clz.b64 %r, 1;", 63},
      {"popc.b64 %r, -2;", 63},
      {"cnot.b32 %r, 0;", 1},
      {"lop3.b32 %r, 0xf0, 0xcc, 0xaa, 0xe8;", 0xe8},
      {"prmt.b32 %r, 0x33221100, 0x87665544, 0xf741;", 0xff874411},
      {"set.lt.u32.s32 %r, -1, 0;", -1},
      {"setp.ltu.f32 %p, 0f7fc00000, 0f00000000; selp.u32 %r, 1, 0, %p;", 1},
      {"max.f32 %r, 0f7fc00000, 0f3f800000;", 0x3f800000},
      {"min.f32 %r, 0f00000000, 0f80000000;", 0x80000000},
      {"ex2.approx.ftz.f32 %r, 0fc3020000;", 0}, // 2^-130.
      {"cvt.rni.s32.f32 %r, 0f40200000;", 2},    // 2.5.
      {"cvt.rmi.s32.f32 %r, 0fc0200000;", -3},
      {"cvt.rzi.u32.f32 %r, 0fc0200000;", 0},
      {"cvt.rzi.s32.f32 %r, 0f7f800000;", 0x7fffffff},
      {"cvt.rzi.s32.f32 %r, 0f7fc00000;", 0},
      {"cvt.rpi.f32.f32 %r, 0f40200000;", 0x40400000},
      {"cvt.rn.f32.s32 %r, 16777219;", 0x4b800002},
      {"cvt.rz.f32.s32 %r, 16777219;", 0x4b800001},
      {"cvt.sat.f32.f32 %r, 0f40200000;", 0x3f800000},
      {"cvt.s32.s8 %r, 0x180;", -128},
      {"cvt.sat.u8.s32 %r, 300;", 255},
      {"cvt.rna.tf32.f32 %r, 0f3f801000;", 0x3f802000},
      {"st.global.u32 [%g], 5; atom.global.add.u32 %r, [%g], 2;", 5},
      // Only in global memory are subnormal terms and sums flushed.
      {"st.global.u32 [%g], 0x800000; red.global.add.f32 [%g], 0f00000001;"
       "ld.global.u32 %r, [%g];",
       0x800000},
      {"st.global.u32 [%g], 0x800000; red.global.add.f32 [%g], 0f80800001;"
       "ld.global.u32 %r, [%g];",
       0x80000000},
      {"st.shared.u32 [s], 0x800000; red.shared.add.f32 [s], 0f00000001;"
       "ld.shared.u32 %r, [s];",
       0x800001},
      // Ties go to even, and the first operand to the upper half.
      {"cvt.rn.bf16x2.f32 %r, 0f3f808000, 0f3f818000;", 0x3f803f82},
      {"cvt.rn.f16x2.f32 %r, 0f477ff000, 0f33800000;", 0x7c000001},
      {"cvt.rz.f16x2.f32 %r, 0f477ff000, 0f3f803fff;", 0x7bff3c01},
      {"cvt.rn.relu.f16x2.f32 %r, 0fbf800000, 0f3f800000;", 0x3c00},
      {"mov.b16 %h, 1; cvt.f32.f16 %r, %h;", 0x33800000},
      {"mov.b32 %r, 0x68003c00; mov.b32 %t, 0x3c003c00; add.f16x2 %r, %r, %t;",
       0x68004000}, // 2048 + 1 and 1 + 1.
      {"mov.b32 %r, 0x4000c040; fma.rn.bf16x2 %r, %r, %r, %r;", 0x40c040c0},
      {"mov.b32 %r, 0x7e00bc00; max.f16x2 %r, %r, %t;", 0},
      {"mov.b32 %r, 0x3c00bc00; neg.f16x2 %r, %r;", 0xbc003c00},
      // 1.5 * 683/1024 is a tie, which only a fused addend of 2^-24 breaks.
      {"mov.b16 %h, 0x3e00; mov.b16 %i, 0x3956; { .reg .b16 c; mov.b16 c, 1;"
       "fma.rn.f16 %h, %h, %i, c; } cvt.u32.u16 %r, %h;",
       0x3c01}};
  for (const auto &[body, expected] : cases) {
    SCOPED_TRACE(body);
    restart();
    CUdeviceptr result = allocate(1);
    EXPECT_OK(run(body + "st.global.u32 [%g], %r;", result));
    EXPECT_EQ(download(result, 1), Words{expected});
  }
}

} // namespace
} // namespace meshattn::cuda
