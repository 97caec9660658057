"""Convexity checks for ordinary JAX functions: a proof, a counterexample, or "unknown".

>>> import jax.numpy as jnp
>>> print(check(lambda x: jnp.log(jnp.sum(jnp.exp(x))), like=jnp.zeros(3)))
convex: proved.
  exp(x) is convex: exp of an affine function.
  log(sum(exp(x))) is convex: a sum of log-convex functions is log-convex.
"""

from jaxreg.convexity.checks import assert_convex, check
from jaxreg.convexity.density import SpectralDensity, hessian_trace, spectral_density
from jaxreg.convexity.domain import Box
from jaxreg.convexity.linear_model import ModelReport, check_linear_model
from jaxreg.convexity.report import Report
from jaxreg.convexity.sets import SetReport, check_set
from jaxreg.convexity.spectra import (
    classify_stationary_point,
    hessian_eigenvalues,
    is_positive_definite,
    is_positive_semidefinite,
)

__all__ = [
    "Box",
    "ModelReport",
    "Report",
    "SetReport",
    "SpectralDensity",
    "assert_convex",
    "check",
    "check_linear_model",
    "check_set",
    "classify_stationary_point",
    "hessian_eigenvalues",
    "hessian_trace",
    "is_positive_definite",
    "is_positive_semidefinite",
    "spectral_density",
]
