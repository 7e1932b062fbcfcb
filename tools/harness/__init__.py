"""Writes attention programs, runs them through the commands, and judges the results.

The demo, the tests, the benchmarks and the GPU kit share it. It needs only NumPy.
"""
