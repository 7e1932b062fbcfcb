"""What one side of a case is, in meshattn's own interfaces and in each peer."""

import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

# Both peers would report their use. Without its package for that, OpenVINO takes a stub.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import openvino
import torch

import meshattn as ma
from bench.cases import Case
from bench.session import Session, seconds
from harness.floats import Array
from harness.reference import Verdict

OURS, PYTORCH, OPENVINO, ONNX_RUNTIME = "meshattn", "PyTorch", "OpenVINO", "ONNX Runtime"
DTYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TURN_SECONDS, LONG_SECONDS = 0.01, 0.2
# A prime, so that no two rows of a tensor are alike.
_DISTINCT_VALUES = 262_147


def _of_threads(file: str) -> Iterator[str]:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            yield (task / file).read_text()


def _seconds_waited() -> float:
    return sum(int(line.split()[1]) for line in _of_threads("schedstat")) / 1e9


def _until_idle() -> None:
    """Waits while another thread is running, as those of a pool do after its last call."""
    deadline = time.monotonic() + 60
    while sum(") R " in line for line in _of_threads("stat")) > 1:
        if time.monotonic() > deadline:
            raise TimeoutError("a thread keeps spinning; is OMP_WAIT_POLICY set to active?")
        time.sleep(0.0005)


@dataclass
class Form:
    """One way in which a side can do a case. `unpack` makes `call`'s value the list of results."""

    side: str
    call: Callable[[], Any]
    unpack: Callable[[Any], Sequence[Any]] = list
    # For a command, which has its own clock.
    timer: Callable[[], float] | None = None

    def first_call(self) -> tuple[float, list[Array]]:
        """Its seconds, and its results."""
        _until_idle()
        start, value = time.perf_counter(), self.call()
        return time.perf_counter() - start, [
            x.detach().float().numpy() if torch.is_tensor(x) else np.asarray(x, np.float32)
            for x in self.unpack(value)
        ]

    def turn(self) -> float:
        """The median seconds of calls back to back, taken again if a thread waited for a core."""
        best = float("inf")
        for _ in range(3):
            _until_idle()
            if self.timer:
                return self.timer()
            times, total, waited = list[float](), 0.0, _seconds_waited()
            while total < TURN_SECONDS * (4 if len(times) < 3 else 1):
                times.append(seconds(self.call))
                total += times[-1]
            best = min(best, statistics.median_low(times))
            if total > LONG_SECONDS or _seconds_waited() - waited < total / 3:
                break
        return best


class Problem(NamedTuple):
    """`flops` and `traffic`, in bytes, are the least that any side needs."""

    flops: float
    traffic: float
    forms: list[Form]
    check: Callable[[str, list[Array]], list[Verdict]]


def aligned(values: Array, shape: Sequence[int] | None = None) -> Array:
    """A copy that starts a cache line, as a framework's tensor does. It repeats to fill `shape`."""
    size = int(np.prod(shape or values.shape))
    memory = np.empty(size * values.itemsize + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: size * values.itemsize].view(values.dtype)
    whole = size - size % values.size
    copy[:whole].reshape(-1, *values.shape)[...] = values
    if whole < size:
        copy[whole:] = values.ravel()[: size - whole]
    return copy.reshape(shape or values.shape)


def normal(random: np.random.Generator, dtype: str, *shape: int, deviation: float = 1) -> Array:
    values = random.standard_normal(min(int(np.prod(shape)), _DISTINCT_VALUES), np.float32)
    return aligned((deviation * values).astype(DTYPES[dtype]), shape)


def tensor(x: Array) -> torch.Tensor:
    """A view of the same memory."""
    if x.dtype.name in ("bfloat16", "float8_e4m3fn"):
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x)


def in_torch(function: Callable[..., Any], inputs: Sequence[Any], dout: Any) -> Callable[[], Any]:
    """Gives the output, and with a `dout` then the inputs' gradients."""
    if dout is None:
        return lambda: [function(*inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: [out := function(*leaves), *torch.autograd.grad(out, leaves, dout)]


def by_command(session: Session, artifact: Path, inputs: Sequence[Array], count: int) -> Form:
    files = [x.astype(np.float32) if x.dtype.kind == "V" else x for x in inputs]
    repeat = 3

    def timer() -> float:
        nonlocal repeat
        median, _ = session.time(artifact, files, repeat, count=0)
        repeat = max(3, int(TURN_SECONDS / median))
        return median

    return Form(OURS, lambda: session.time(artifact, files, 1, count=count)[1], timer=timer)


def jitted(
    session: Session, case: Case, function: Callable[..., Any], *arguments: Any, **operands: Array
) -> Form:
    """Through `ma.jit`, or its artifact. With gradients, the last argument is the cotangent."""

    @ma.jit(target="cpu")
    def program(arguments: Any, values: Any) -> Any:
        bound = functools.partial(function, **dict(zip(operands, values, strict=True)))
        return ma.vjp(bound, arguments[:-1], arguments[-1]) if case.grad else bound(*arguments)

    given = arguments, list(operands.values())
    if case.interface == "c":
        program.lower(*given).save(artifact := session.folder / "case.mattn")
        return by_command(session, artifact, ma.tree_leaves(given), len(arguments) ** case.grad)
    placed = ma.device_put(given, target="cpu")
    return Form(OURS, lambda: program(*placed), ma.tree_leaves)


def onnx_model(op: str, inputs: Mapping[str, Any], weights: Sequence[str], **options: Any) -> bytes:
    """One node. An input of None is left out, and the `weights` are constants of the model."""
    given = {name: x for name, x in inputs.items() if x is not None}
    types = {name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in given.items()}
    outputs = ["out", *["keys", "values"] * (op == "GroupQueryAttention")]
    names = [name if name in given else "" for name in inputs]
    describe = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, names, outputs, **options)],
        op,
        [describe(name, types[name], x.shape) for name, x in given.items() if name not in weights],
        [describe(name, types[names[0]], None) for name in outputs],
        [onnx.numpy_helper.from_array(given[name], name) for name in weights],
    )
    sets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
    return bytes(
        onnx.helper.make_model(graph, opset_imports=sets, ir_version=11).SerializeToString()
    )


def in_onnx_runtime(
    session: Session, model: bytes, inputs: Mapping[str, Any], unpack: Any = list
) -> list[Form]:
    """None in bf16, for which it has no kernels on a CPU."""
    if next(iter(inputs.values())).dtype == DTYPES["bf16"]:
        return []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = session.threads, 4
    # Long enough to span the gap between calls, and short enough to wait out.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    runner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {each.name: inputs[each.name] for each in runner.get_inputs()}
    return [Form(ONNX_RUNTIME, lambda: runner.run(["out"], feed), unpack)]


_core = functools.cache(openvino.Core)


def in_openvino(
    session: Session, dtype: str, model: bytes | None, inputs: Sequence[Array], unpack: Any = list
) -> Form:
    """`model` is in ONNX, or None for its own attention op, which is fastest at static shapes."""
    types = [getattr(openvino.Type, dtype)] * len(inputs)
    if model:
        graph = _core().read_model(model)
    else:
        parameters = list(map(openvino.opset13.parameter, [x.shape for x in inputs], types))
        attention = openvino.opset13.scaled_dot_product_attention(*parameters, causal=False)
        graph = openvino.Model([attention], parameters)
    # Asked for f16 on a processor without it, it would take bf16, which has three bits fewer.
    has_f16 = "FP16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    hint = "f32" if dtype == "f16" and not has_f16 else dtype
    options = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": session.threads}
    # Pinning would outlast its turn, as it binds the calling thread.
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = _core().compile_model(graph, "CPU", options).create_infer_request()
    for number, (x, element) in enumerate(zip(inputs, types, strict=True)):
        bits = x.view(np.float16) if dtype == "bf16" else x
        request.set_input_tensor(number, openvino.Tensor(bits, x.shape, element))
    call = functools.partial(request.infer, share_outputs=True)
    return Form(OPENVINO, call, lambda found: unpack([found[0].view(inputs[0].dtype)]))
