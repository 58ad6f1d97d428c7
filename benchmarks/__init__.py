"""Measures fmha against its peers. See docs/benchmarks.md."""
