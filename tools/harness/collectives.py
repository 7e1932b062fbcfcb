"""A per-device program that runs every collective, and so the kernels that reduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.floats import EPSILON, Array, FloatType
from harness.reference import Verdict, judge


@dataclass(frozen=True)
class _Step:
    """An op on `%x`, and what each rank's result must be, given every rank's `%x`."""

    text: str
    dtype: FloatType
    expected: Callable[[Array], Array]


@dataclass(frozen=True)
class Collectives:
    """Each rank holds one [ranks, columns] block of each argument, and returns one per op."""

    ranks: int
    # Odd, so that no row of 16-bit values is aligned.
    columns: int = 1001

    def _steps(self) -> list[_Step]:
        over = '%x over <@mesh, ["x"]>'

        def everywhere(whole: Array) -> Array:
            return np.stack([whole] * self.ranks)

        steps = [
            _Step(f"all_gather {over} dim 0", "f32", lambda x: everywhere(np.concatenate(x))),
            _Step(f"all_to_all {over} split 0 join 0", "f16", lambda x: x.swapaxes(0, 1)),
        ]
        if self.ranks > 1:
            steps.append(_Step(f"permute {over} shift 1", "bf16", lambda x: np.roll(x, 1, 0)))
        for dtype in EPSILON:
            steps += [
                _Step(f"all_reduce <sum> {over}", dtype, lambda x: everywhere(x.sum(0))),
                _Step(f"reduce_scatter <max> {over} dim 0", dtype, lambda x: x.max(0)[:, None]),
            ]
        return steps

    @property
    def result_count(self) -> int:
        return len(self._steps())

    def __str__(self) -> str:
        def tensor(rows: int, dtype: FloatType) -> str:
            return f"tensor<{rows}x{self.columns}x{dtype}>"

        def port(rows: int, dtype: FloatType) -> str:
            whole = tensor(rows * self.ranks, dtype)
            return f"{tensor(rows, dtype)} {{spmd.global_type = {whole}, spmd.sharding = #rows}}"

        arguments = [f"%{dtype}: {port(self.ranks, dtype)}" for dtype in EPSILON]
        results, body, types = [], [], []
        for i, step in enumerate(self._steps()):
            rows = step.expected(np.zeros((self.ranks, self.ranks, 1))).shape[1]
            results.append(port(rows, step.dtype))
            types.append(tensor(rows, step.dtype))
            keeps_type = step.text.startswith(("all_reduce", "permute"))
            signature = ("" if keeps_type else f"{tensor(self.ranks, step.dtype)} -> ") + types[-1]
            body.append(f"  %{i} = spmd.{step.text.replace('%x', f'%{step.dtype}')} : {signature}")
        lines = [
            f'spmd.mesh @mesh = <["x"={self.ranks}]>',
            '#rows = #spmd.sharding<@mesh, [{"x"}, {}]>',
            f"func.func @main({', '.join(arguments)})",
            f"    -> ({', '.join(results)}) attributes {{spmd.per_device}} {{",
            *body,
            f"  return {', '.join(f'%{i}' for i in range(len(body)))} : {', '.join(types)}",
            "}\n",
        ]
        return "\n".join(lines)

    def random_inputs(self, seed: int = 0) -> list[Array]:
        """Integers small enough that every type holds their sums exactly."""
        random, largest = np.random.default_rng(seed), 256 // self.ranks
        shape = (self.ranks * self.ranks, self.columns)
        return [random.integers(-largest, largest, shape).astype(np.float32) for _ in EPSILON]

    def verdicts(self, inputs: Sequence[Array], results: Sequence[Array]) -> dict[str, Verdict]:
        by_type = dict(zip(EPSILON, inputs, strict=True))
        verdicts = {}
        for step, result in zip(self._steps(), results, strict=True):
            blocks = by_type[step.dtype].reshape(self.ranks, self.ranks, -1)
            exact = step.expected(blocks).reshape(-1, self.columns)
            error = judge(result, exact, exact, step.dtype).error
            verdicts[f"{step.text.split()[0]} {step.dtype}"] = Verdict(error, tolerance=0)
        return verdicts
