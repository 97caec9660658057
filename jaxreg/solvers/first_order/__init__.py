"""Solvers that use gradients alone, compiled whole."""
