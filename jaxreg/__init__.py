"""Regression and optimisation on JAX."""
