"""Benchmarks. Each is a module to run with `python -m`."""
