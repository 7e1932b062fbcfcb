"""Attention across a mesh of devices."""

__version__ = "0.1.0"
