"""Which kernel a launch on sm_90 gets, and how it is launched."""

from dataclasses import replace

import pytest

from harness.commands import CommandError, tuning_option
from harness.program import Attention, Program, sharded

OP = Attention(queries=150, heads=2, kv_heads=1, dtype="f16", causal=True)


def launched(run, kind):
    return sorted(name for name in run.emulator["launches"] if name.startswith(kind))


def test_what_tma_cannot_take_falls_back(sm_90):
    ops = [OP, replace(OP, head_size=20), replace(OP, value_size=4), replace(OP, dtype="f32")]
    run = sm_90.check(Program([replace(op, queries=40) for op in ops], grad=True))
    for kind in ("forward", "backward"):
        tuned = [name for name in launched(run, kind) if "_sm90" in name]
        assert len(launched(run, kind)) == 4
        assert [name.startswith(f"{kind}_f16_d64_v64_") for name in tuned] == [True]
    assert run.executed("mma.sync") and run.executed("wgmma.mma_async")


def test_no_keys_fall_back(sm_90):
    source = """
    !q = tensor<1x9x1x64xf16>
    !kv = tensor<1x0x1x64xf16>
    func.func @main(%q: !q, %kv: !kv) -> !q {
      %out, %lse = attn.attention %q, %kv, %kv : !q, !kv, !kv -> !q, tensor<1x1x9xf32>
      return %out : !q
    }"""
    (out,) = sm_90.run(sm_90.compile(source), [], 1, "--random").results
    assert out.shape == (1, 9, 1, 64) and not out.any()


def test_a_table_picks_the_variant_whatever_is_cached(sm_90, tmp_path):
    program = Program([OP])
    default = sm_90.check(program)
    entries = sm_90.commands.tunings(tmp_path / "program0.mlir", "sm_90")

    def kernel(entry):
        artifact = sm_90.compile(program, tuning_option(tmp_path / "table.json", entry))
        (name,) = launched(sm_90.check(program, artifact=artifact, any_kernel=True), "forward")
        return name

    for entry in entries[0], entries[-1]:
        suffix = "".join(f"_{name}{value}" for name, value in sorted(entry["tuning"].items()))
        assert kernel(entry) == f"{entry['kernel']}_sm90{suffix}"
    assert launched(default, "forward") == [kernel(entries[0])] != [kernel(entries[-1])]
    assert kernel(entries[0] | {"tuning": None}) == entries[0]["kernel"]


def test_ring_steps_leave_the_permute_a_multiprocessor(sm_90):
    op = replace(OP, heads=4, causal=False, strategy="ring", shardings=sharded(tokens="cp"))
    run = sm_90.check(Program([op], {"cp": 3}), trace=True)
    launches = [event["args"] for event in run.spans("kernel") if event["pid"] == 0]
    assert [each["blocks"] for each in launches if "forward" in each["kernel"]] == [2, 2, 3]


def test_an_older_gpu_refuses_the_artifact(sm_80, sm_90):
    artifact = sm_90.compile(Program([OP]))
    with pytest.raises(
        CommandError, match=r"capability 9\.0, but .* has 8\.0; compile it for sm_80"
    ):
        sm_80.run(artifact, [], 0, "--random")
