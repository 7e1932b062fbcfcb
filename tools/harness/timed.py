"""What a timed program is given, and how its results are checked at any length."""

from collections.abc import Sequence

import numpy as np

from harness.floats import Array
from harness.program import Attention
from harness.reference import Verdict

# The last head of the last batch row: the far end of every buffer.
CORNER = np.s_[-1:, :, -1:]


class Workload:
    """One op with no grouped heads, forward, or forward and backward if it has a `dout`.

    The corner's `dout` is zero but for `sample` queries, which is what makes the reference's dK and
    dV affordable. The rest stays dense.
    """

    def __init__(
        self, op: Attention, inputs: Sequence[Array], dout: Array | None, sample: int
    ) -> None:
        self.op, self.inputs, self.dout = op, list(inputs), None
        corner = [tensor[CORNER[: tensor.ndim]] for tensor in inputs]
        self._forward = op.oracle(corner, sample)
        self.flops = op.packed_flops(inputs[3]) if op.segments else op.flops
        if dout is not None:
            self.dout = dout.copy()
            self.dout[CORNER] = op.sampled(dout[CORNER], sample)
            self._backward = op.gradient_oracle(corner, self.dout[CORNER])
            # Five matrix products after the forward pass's two.
            self.flops = self.flops * 7 // 2

    @property
    def arguments(self) -> list[Array]:
        """Those of the op's `Program`, which in training returns no lse."""
        return self.inputs if self.dout is None else [*self.inputs, self.dout]

    @property
    def tensors(self) -> list[Array]:
        """What a peer takes: q, k, v and any dout."""
        return self.inputs[:3] + ([] if self.dout is None else [self.dout])

    def verdicts(self, results: Sequence[Array]) -> dict[str, Verdict]:
        """`results` starts with out, and ends with any dq, dk and dv."""
        verdicts = {"out": self._forward.out(results[0][CORNER])}
        if self.dout is not None:
            for name, gradient in zip("qkv", results[-3:], strict=True):
                verdicts[f"d{name}"] = self._backward.gradient(name, gradient[CORNER])
        return verdicts
