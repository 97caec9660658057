"""Convexity checks for ordinary JAX functions: a proof, a counterexample, or an honest "unknown"."""

from jaxreg.convexity.domain import Box
from jaxreg.convexity.linear_model import ModelReport, check_linear_model
from jaxreg.convexity.spectra import (
    classify_stationary_point,
    hessian_eigenvalues,
    is_positive_definite,
    is_positive_semidefinite,
)

__all__ = [
    "Box",
    "ModelReport",
    "check_linear_model",
    "classify_stationary_point",
    "hessian_eigenvalues",
    "is_positive_definite",
    "is_positive_semidefinite",
]
