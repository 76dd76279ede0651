"""Benchmarks. Each runs as `python -m benchmarks.NAME` from a checkout."""
