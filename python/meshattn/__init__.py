"""Attention across a mesh of devices."""

# NumPy's own functions work on traced values. These names are for convenience.
from numpy import abs, clip, exp, exp2, log, log2, maximum, minimum, sqrt, tanh, where

from meshattn._array_ops import arange, concatenate
from meshattn._attention import attention, attention_grad, plan
from meshattn._autodiff import grad, stop_gradient, value_and_grad, vjp
from meshattn._device import DeviceArray, ShapeDtype
from meshattn._einsum import einsum
from meshattn._executable import Executable, compile, load
from meshattn._jit import Jitted, device_put, jit
from meshattn._kv_cache import KVCache
from meshattn._layers import (
    cross_entropy,
    embedding,
    gelu,
    layer_norm,
    log_softmax,
    logsumexp,
    relu,
    rms_norm,
    rotary,
    sigmoid,
    silu,
    softmax,
)
from meshattn._ledger import CacheFullError
from meshattn._lowered import Lowered
from meshattn._mesh import Mesh, Spec, striped, zigzag
from meshattn._moe import moe
from meshattn._native import Error
from meshattn._plan import Candidate, Collective, Forecast, Plan, ProgramPlan
from meshattn._quantized import Quantized, quantize
from meshattn._tensor import Tensor, shard
from meshattn._tracing import Traced
from meshattn._tree import register_node, tree_leaves, tree_map

__all__ = [
    "CacheFullError",
    "Candidate",
    "Collective",
    "DeviceArray",
    "Error",
    "Executable",
    "Forecast",
    "Jitted",
    "KVCache",
    "Lowered",
    "Mesh",
    "Plan",
    "ProgramPlan",
    "Quantized",
    "ShapeDtype",
    "Spec",
    "Tensor",
    "Traced",
    "abs",
    "arange",
    "attention",
    "attention_grad",
    "clip",
    "compile",
    "concatenate",
    "cross_entropy",
    "device_put",
    "einsum",
    "embedding",
    "exp",
    "exp2",
    "gelu",
    "grad",
    "jit",
    "layer_norm",
    "load",
    "log",
    "log2",
    "log_softmax",
    "logsumexp",
    "maximum",
    "minimum",
    "moe",
    "plan",
    "quantize",
    "register_node",
    "relu",
    "rms_norm",
    "rotary",
    "shard",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "stop_gradient",
    "striped",
    "tanh",
    "tree_leaves",
    "tree_map",
    "value_and_grad",
    "vjp",
    "where",
    "zigzag",
]
__version__ = "0.1.0"
