"""One rank of the check of `meshattn.torch`. The first prints a JSON object of the verdicts.

On a GPU the tensors are CUDA's and the ranks talk over NCCL. Otherwise they are the CPU's: the GPU
kernels run in the emulator, and the ranks run CPU kernels and talk over gloo.
"""

import contextlib
import datetime
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import meshattn.torch as mt
from gpu_kit import torch_cases
from harness.floats import random_normal
from harness.gradients import GradientOracle
from harness.reference import Meaning, Oracle, Verdict

# Some tens of milliseconds.
DELAY_CYCLES = 10**8


def check(
    case: torch_cases.Case,
    device: str,
    mesh: DeviceMesh | None,
    attend: Callable[..., Any],
    **keywords: Any,
) -> dict[str, Verdict]:
    random = np.random.default_rng(0)
    q, k, v, dout = (random_normal(random, "bf16", case.shape(name)) for name in "qkvo")
    tensors = [torch.from_numpy(x).to(device, torch.bfloat16) for x in (q, k, v, dout)]
    if mesh is not None:
        tensors = [mt.shard(x, mesh, order=case.order) for x in tensors]
    # The second turn has nothing to load, and so keeps pace with the first kernel.
    for _ in range(2):
        late = [torch.full_like(x, torch.nan) for x in tensors]
        if device == "cuda":
            # Work on any other stream than the current one would read the NaNs.
            torch.cuda._sleep(DELAY_CYCLES)  # type: ignore[no-untyped-call]
        inputs = [x.copy_(given) for x, given in zip(late, tensors, strict=True)]
        leaves = [x.requires_grad_() for x in inputs[:3]]
        out = attend(*leaves, mesh=mesh, **case.keywords, **keywords)
        results = [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]
    if mesh is not None:
        results = [mt.unshard(x, mesh, order=case.order) for x in results]
    actual, *gradients = (x.float().cpu().numpy() for x in results)
    meaning = Meaning(causal=True)
    backward = GradientOracle(q, k, v, meaning, "bf16", dout)
    return {"out": Oracle(q, k, v, meaning, "bf16").out(actual)} | {
        f"d{name}": backward.gradient(name, x) for name, x in zip("qkv", gradients, strict=True)
    }


def main(device: str, target: str, store: str, rank: int, ranks: int) -> None:
    small, own_stream = device == "cpu", contextlib.ExitStack()
    if not small:
        torch.cuda.set_device(rank)
        own_stream.enter_context(torch.Stream(torch.device("cuda", rank)))
    dist.init_process_group(
        "gloo" if small else "nccl",
        f"file://{store}",
        datetime.timedelta(seconds=100),
        ranks,
        rank,
        device_id=None if small else torch.device("cuda", rank),
    )
    mesh, verdicts = init_device_mesh(device, (ranks,), mesh_dim_names=("cp",)), {}
    with own_stream:
        for case in torch_cases.sharded(small, ranks):
            verdicts[case.strategy] = check(
                case, device, mesh, mt.attention, target="cpu" if small else target
            )
        dist.destroy_process_group()
        if rank > 0:
            return
        compiled = torch.compile(mt.attention, fullgraph=True, backend="aot_eager")
        for name, attend in ("eager", mt.attention), ("compiled", compiled):
            case = torch_cases.alone(small)
            verdicts[name] = check(case, device, None, attend, target=target, emulate=small)
    flat = {f"{name}/{x}": each[x] for name, each in verdicts.items() for x in each}
    entry = {"ok": all(verdict.holds for verdict in flat.values()), "ranks": ranks}
    print(json.dumps(entry | {"results": {name: str(each) for name, each in flat.items()}}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
