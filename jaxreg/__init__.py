"""Regression and optimisation on JAX: any loss, the true minimum, and a check that it is one."""

from jaxreg import convexity, losses, penalties, solvers
from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning
from jaxreg.fitting.compare import Race, compare
from jaxreg.fitting.fit import fit
from jaxreg.fitting.minimize import minimize
from jaxreg.fitting.objective import objective
from jaxreg.fitting.result import Fit
from jaxreg.solvers.pure import solve

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "NoMinimumError",
    "Race",
    "RankWarning",
    "compare",
    "convexity",
    "fit",
    "losses",
    "minimize",
    "objective",
    "penalties",
    "solve",
    "solvers",
]
