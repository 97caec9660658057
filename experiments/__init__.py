"""Runnable experiments and benchmarks, built on the public API."""
