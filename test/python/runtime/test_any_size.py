"""One compiled program at many sizes: as an Executable, as one rank, and as steps for XLA."""

import functools
import pickle

import numpy as np
import pytest
from xla_host import Site, XlaError, replay

import meshattn as ma
from devtool.environment import ROOT
from harness.reference import Meaning, Oracle
from meshattn._runtime import _rank, _steps
from meshattn._runtime._cache import ExecutableCache
from meshattn._runtime._compiler import build_artifact
from meshattn._runtime._sessions import CPU, device_for

# x @ x.T @ y, whose first product is the workspace.
SOURCE = """
!rows = tensor<?x8xf32, #spmd.sizes<n:64>>
!square = tensor<?x?xf32, #spmd.sizes<n:64, n:64>>
func.func @main(%x: !rows, %y: !rows) -> !rows {
  %n = spmd.size <n:64>
  %zero = arith.constant 0.0 : f32
  %square = tensor.splat %zero[%n, %n] : !square
  %rows = tensor.splat %zero[%n] : !rows
  %gram = linalg.matmul indexing_maps = [affine_map<(i, j, k) -> (i, k)>,
      affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>]
    ins(%x, %x : !rows, !rows) outs(%square : !square) -> !square
  %out = linalg.matmul ins(%gram, %y : !square, !rows) outs(%rows : !rows) -> !rows
  return %out : !rows
}"""
TARGETS = ("cpu", "sm_80")


def case(n):
    """Small integers, so that the result is exact."""
    x, y = np.random.default_rng(n).integers(-3, 4, (2, n, 8)).astype(np.float32)
    return x, y, x @ (x.T @ y)


@functools.cache
def artifact(target):
    return build_artifact(SOURCE.encode(), None, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loaded_program_takes_any_size(target, tmp_path):
    (tmp_path / "a.mattn").write_bytes(artifact(target))
    loaded = pickle.loads(pickle.dumps(ma.load(tmp_path / "a.mattn", emulate=target != "cpu")))
    assert loaded.sizes == {"n": 64}
    for n in 5, 0, 1, 1, 70, 5:
        x, y, expected = case(n)
        np.testing.assert_array_equal(loaded(x, np.asfortranarray(y)), expected, strict=True)


def test_shards_that_are_slices_of_an_array_at_only_some_sizes():
    run = ma.compile(ROOT / "examples/runtime_only/model.mlir", target="cpu")
    for queries, keys in (8, 8), (7, 8), (8, 9), (1, 1), (0, 4), (8, 8), (130, 4097):
        random = np.random.default_rng(keys)
        q, k, v = (random.standard_normal((1, n, 1, 16), np.float32) for n in (queries, keys, keys))
        assert Oracle(q, k, v, Meaning(causal=True), "f32").out(run(q, k, v)).holds


def test_bad_sizes():
    run, (x, y, expected) = ma.Executable(artifact("cpu"), False), case(5)
    for arguments, sizes, kind, message in [
        ((x, y[:4]), None, ValueError, r"argument 1 .* is 4, .* argument 0 .* is 5"),
        ((x, y[:, :7]), None, ValueError, "is 7, but must be 8"),
        ((x, y[0]), None, ValueError, "must have 2 dimensions, not 1"),
        ((x, y.astype(int)), None, TypeError, "of type float32"),
        ((x, y), {"n": 6}, ValueError, "is 5, but must be n = 6"),
        ((x, y), {"n": -1}, ValueError, "n must be from 0"),
        ((x, y), {"n": 2**70}, ValueError, "n must be"),
        ((x, y), {"n": 5.0}, TypeError, "n must be an integer"),
        ((x, y), {"m": 5}, ValueError, r"no size named 'm'; it has \['n'\]"),
        ((x, y), 5, TypeError, "sizes must be a dict"),
        ([np.broadcast_to(x[0], (2**40, 8))] * 2, None, ValueError, f"n = {2**40}"),
    ]:
        with pytest.raises(kind, match=message):
            run(*arguments, sizes=sizes)
    np.testing.assert_array_equal(run(x, y, sizes={"n": 5}), expected)


def test_a_large_workspace_counts_in_the_cache_and_goes_with_the_next_small_run():
    class Call:
        @staticmethod
        def source(strides):
            return SOURCE.encode()

    cache = ExecutableCache(max_count=2, max_bytes=1 << 20)
    run = cache.get(Call, "cpu", False)
    for n, is_large in (8300, True), (3, False):
        x, y, expected = case(n)
        np.testing.assert_array_equal(run(x, y), expected)
        assert (cache.nbytes > 256 << 20) == is_large == (cache.nbytes > 1 << 20)


@pytest.mark.parametrize("target", TARGETS)
def test_one_rank_on_bare_addresses(target):
    session = _rank.Session(device_for(target, emulate=True), 0, 0, 0, 1, 0)
    program, spaces = _rank.Program(session, artifact(target)), []

    def allocate(count):
        spaces.append(np.empty(count, np.uint8))
        return spaces[-1].ctypes.data

    assert program.size_names == ("n",)
    for n, workspace in (9, None), (0, allocate), (33, allocate):
        x, y, expected = case(n)
        out = np.empty_like(x)
        program.run([n], [each.ctypes.data for each in (x, y, out)], workspace)
        np.testing.assert_array_equal(out, expected)
    needed = program.artifact.bind(None, [33]).workspace_bytes
    assert list(map(len, spaces)) == [needed] * (target == "cpu")


def test_one_rank_refuses_and_passes_on_the_allocators_error():
    program = _rank.Program(_rank.Session(CPU, 0, 0, 0, 1, 0), artifact("cpu"))
    arrays = case(4)
    shards = [each.ctypes.data for each in arrays]
    for sizes, addresses, message in [
        ([], shards, "takes 1 sizes and 3 addresses"),
        ([-2], shards, "must not be negative"),
        ([2**40], shards, f"n = {2**40}"),
        ([4], [shards[0] + 4, *shards[1:]], "not aligned"),
    ]:
        with pytest.raises(ValueError, match=message):
            program.run(sizes, addresses)
    with pytest.raises(ZeroDivisionError):
        program.run([4], shards, lambda count: count // 0)


@pytest.mark.parametrize("target", TARGETS)
def test_steps_are_exported_once(target):
    steps, kind = _steps.export(SOURCE.encode(), target), device_for(target, emulate=True)
    for n in 7, 0, 40:
        x, y, expected = case(n)
        np.testing.assert_array_equal(replay(steps.at({"n": n}), kind, [x, y])[0], expected)
    assert steps.sizes == {"n": 64}
    with pytest.raises(ValueError, match=str(2**50)):
        steps.at({"n": 2**50})
    with pytest.raises(XlaError, match="has 1 named sizes, but the attribute 'sizes' has 0"):
        Site(kind, steps.steps[0].name)
