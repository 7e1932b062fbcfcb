"""The arrays that score and mask functions close over. Each is one more argument of the program."""

from typing import Any, NamedTuple

from meshattn._attention import _operands
from meshattn._ir import _arguments, _captures
from meshattn._ir._arguments import Array
from meshattn._ir._elements import Element
from meshattn._ir._watch import Snapshot
from meshattn._trace import _tracer
from meshattn._trace._tensor import Tensor


class ClosedOver(NamedTuple):
    tensor: Tensor
    array: Any

    def read(self) -> Array:
        values = _operands.as_array("a captured array", self.array)
        if values.shape != self.tensor.shape:
            raise ValueError(
                f"a captured array had shape {self.tensor.shape} when its function was traced, but"
                f" now has {values.shape}; pass it as an argument"
            )
        return values.astype(self.tensor.dtype, copy=False)

    def as_constant(self) -> str:
        """A line of IR that defines the tensor."""
        values = self.read()
        # The IR packs bools as bits.
        text = (
            str(values.tolist()).lower()
            if values.dtype == bool
            else f'"0x{values.tobytes().hex()}"'
        )
        op = f"arith.constant dense<{text}>" if values.size else "tensor.empty()"
        return f"  %{self.tensor._name} = {op} : {self.tensor._type}"


def argument_for(name: str, array: Any) -> Tensor:
    builder = _tracer.current()
    for tensor, snapshot in builder.closed_over:
        if snapshot.array is array and not snapshot.has_changed():
            return Tensor(tensor._name, tensor.shape, tensor._element)
    values = _operands.as_array(name, array)
    element = Element(_captures.element(_arguments.dtype(name, values)))
    tensor = Tensor(f"captured{len(builder.closed_over)}", values.shape, element)
    builder.closed_over.append((tensor, Snapshot(array)))
    return tensor


def settled() -> list[ClosedOver]:
    """At the end of a trace. An array that the function itself has refilled is read as it was."""
    builder = _tracer.current()
    met, builder.closed_over = builder.closed_over, []
    return [ClosedOver(x, then.values if then.has_changed() else then.array) for x, then in met]
