"""The benchmarks of `tools/dev bench`."""
