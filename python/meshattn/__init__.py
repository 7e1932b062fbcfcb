"""Attention across a mesh of devices."""

# NumPy's own functions work on traced values. These names are for convenience.
from numpy import abs, clip, exp, exp2, log, log2, maximum, minimum, sqrt, tanh, where

from meshattn._attention import attention, attention_grad, plan
from meshattn._executable import Executable, compile, load
from meshattn._mesh import Mesh, Spec
from meshattn._native import Error
from meshattn._plan import Candidate, Plan
from meshattn._tracing import Traced

__all__ = [
    "Candidate",
    "Error",
    "Executable",
    "Mesh",
    "Plan",
    "Spec",
    "Traced",
    "abs",
    "attention",
    "attention_grad",
    "clip",
    "compile",
    "exp",
    "exp2",
    "load",
    "log",
    "log2",
    "maximum",
    "minimum",
    "plan",
    "sqrt",
    "tanh",
    "where",
]
__version__ = "0.1.0"
