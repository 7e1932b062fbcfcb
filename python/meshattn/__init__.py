"""Attention across a mesh of devices."""

from meshattn._attention import attention, plan
from meshattn._executable import Executable, compile, load
from meshattn._mesh import Mesh, Spec
from meshattn._native import Error
from meshattn._plan import Plan

__all__ = ["Error", "Executable", "Mesh", "Plan", "Spec", "attention", "compile", "load", "plan"]
__version__ = "0.1.0"
