"""The benchmark's draw, summaries and page, and that its checks and turns can be trusted."""

import hashlib
import json
import re
import shutil
import sys
import threading
import time

import pytest

from bench import cases, page, summary
from bench.main import PAGE, SUITES
from bench.session import Session
from devtool.environment import BUILD
from harness.commands import Commands

LIMITS = {"f32": 1e11, "bf16": 2e11, "bandwidth": 1e10}


def attention(kind, tokens=1024):
    return f"{kind}/b1-q{tokens}-k{tokens}-h2-g1-d64-v64-t0"


def suite(*records):
    """Each record is a name, our seconds, PyTorch's and OpenVINO's."""
    sides = "meshattn", "PyTorch", "OpenVINO"
    listed = [
        {"name": name, "seconds": dict(zip(sides, x, strict=False)), "flops": 9e7, "traffic": 4e6}
        for name, *x in records
    ]
    return {"cases": listed, "limits": LIMITS, "seed": 5, "machine": "M", "tables": [], "wrong": []}


FORWARD = suite(
    (attention("dense/f32/forward/numpy"), 2e-3, 4e-3, 16e-3),
    (attention("dense/f32/forward/numpy", 8192), 1e-3, 16e-3, 8e-3),
    (attention("dense/bf16/forward/numpy", 8192), 1e-3, 3e-3),
)
WIDE = suite(
    ("rms-norm/f16/grad/jit/m4-n64", 5e-5, 2.5e-5),
    ("product/f32/forward/c/m1-n2-k3-t0", 1e-3, 5e-4, 2.5e-4),
    (attention("mask/bf16/forward/jax"), 1e-3, 32e-3, 5e-4),
)
DECODE = suite((attention("cache/bf16/forward/numpy"), 5e-4, 1e-3))


def test_a_seed_gives_the_same_cases_and_a_name_picks_one():
    drawn = cases.draw(3, 300)
    assert drawn[:40] == cases.draw(3, 40) != cases.draw(4, 40)
    for case in [*drawn, *cases.forward_grid(2), *cases.decode_grid()]:
        assert cases.parse(str(case)) == case
        assert re.fullmatch(str(case), str(case))


def test_the_draw_covers_every_kind_and_scale():
    drawn = cases.draw(0, 300)
    assert {case.feature for case in drawn} == set(cases.INTERFACES)
    assert len({(case.dtype, case.grad, case.interface) for case in drawn}) >= 28
    sizes = [case.sizes for case in drawn if "q" in case.sizes]
    assert any(s["b"] >= 128 and s["q"] <= 32 for s in sizes)
    assert any(1 < s["q"] <= 64 and s["k"] >= 8192 for s in sizes)
    assert any(s["q"] > 1000 and s["q"] % 2 for s in sizes)
    assert any(s["h"] * s["g"] == 1 for s in sizes)
    assert max(4 * s["b"] * s["h"] * s["g"] * s["q"] * s["k"] * s["v"] for s in sizes) <= 8e9


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dense", "is not FEATURE"),
        ("product/f32/forward/jax/m1-n2-k3-t0", "is not FEATURE"),
        ("product/f32/forward/c/m1-n2", "must have the sizes m, n, k, t"),
        ("product/f32/forward/c/m0-n2-k3-t0", "at least 1"),
        (attention("cache/f32/grad/jit"), "has no gradients"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(ValueError, match=message):
        cases.parse(name)


def test_the_summaries():
    f32, bf16 = summary.of_forward(summary.rows(FORWARD)).splitlines()
    assert re.findall(r"\d\.\d\d|\d+%", f32) == ["4.00", "2.00", "5.66", "8.00", "90%"]
    assert "45% of the bf16 peak" in bf16
    rows = summary.rows(WIDE)
    numbers = re.findall(r"[\d.]*\d", summary.of_wide(rows))
    assert numbers == ["3", "2.00", "0.40", "2", "100", "1", "2"]
    assert summary.worst(rows, 1).rows == [
        ["`product/f32/forward/c/m1-n2-k3-t0`", "1,000", "0.50", "0.25", "", "90% of compute"]
    ]
    assert ["forward", 2, "4.00", "0.50", "0.35", "0.25"] in summary.by_feature(rows).rows
    assert "80% to 80% in bf16" in summary.of_decode(summary.rows(DECODE))


def test_the_page_is_rewritten_from_saved_figures(tmp_path):
    file = shutil.copy(PAGE, tmp_path / PAGE.name)
    assert set(page.suites(file)) <= set(SUITES)
    tables = {name: suite() | {"tables": [[f"Of {name}", "ab", [[1, 2]]]]} for name in SUITES}
    figures = json.loads(json.dumps(tables | {"forward": FORWARD, "wide": WIDE, "decode": DECODE}))
    page.write(file, figures)
    text = file.read_text()
    assert "Of ranks:\n\n| a | b |\n| --- | --: |\n| 1 | 2 |\n" in text
    assert text.index("`product/f32") < text.index("`mask/bf16")
    assert page.MARKED.sub("", text) == page.MARKED.sub("", PAGE.read_text())
    assert 5000 < file.with_suffix(".png").stat().st_size < 150_000

    for change, message in ({"machine": "N"}, "several machines"), ({"wrong": ["x"]}, "tolerance"):
        with pytest.raises(ValueError, match=message):
            page.write(file, figures | {"ranks": figures["ranks"] | change})
    del figures["jax"]
    with pytest.raises(ValueError, match="--only jax"):
        page.write(file, figures)
    assert file.read_text() == text


@pytest.mark.long
def test_a_turn_waits_for_a_spinning_thread_and_no_telemetry_loads():
    from bench.sides import Form

    assert sys.modules["openvino_telemetry"] is None
    # Hashing releases the GIL.
    busy = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2_000_000))
    busy.start()
    time.sleep(0.01)
    overlaps = []
    Form("side", lambda: overlaps.append(time.sleep(0.02) or busy.is_alive())).turn()
    assert overlaps
    assert not any(overlaps)


@pytest.mark.long
@pytest.mark.parametrize("feature", cases.INTERFACES)
def test_every_side_passes_its_check_and_a_wrong_result_does_not(feature, tmp_path):
    from bench import attention, wide

    case = next(x for x in cases.draw(0, 300) if x.feature == feature and x.dtype == "f32")
    session = Session(Commands(BUILD / "bin"), tmp_path, 2, 1, re.compile(""))
    problem = wide.PROBLEMS.get(feature, attention.problem)(session, case)
    assert {"meshattn", "PyTorch"} <= {form.side for form in problem.forms}
    for form in reversed(problem.forms):
        _, results = form.first_call()
        verdicts = problem.check(form.side, results)
        assert all(x.error <= wide.PEER_ALLOWANCE * x.tolerance for x in verdicts), form.side
    assert all(verdict.holds for verdict in verdicts)
    assert not any(x.holds for x in problem.check("meshattn", [1.01 * x + 0.01 for x in results]))
