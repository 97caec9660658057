"""Regression and optimisation on JAX: any loss, the true minimum, and a check that it is one."""

import importlib
from types import ModuleType

from jaxreg import convexity, features, losses, penalties, selection, solvers
from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning
from jaxreg.fitting.batches import fit_batches
from jaxreg.fitting.classes import VectorFit
from jaxreg.fitting.compare import Race, compare
from jaxreg.fitting.fit import fit
from jaxreg.fitting.inference import NoErrorsError
from jaxreg.fitting.loading import load
from jaxreg.fitting.many import Fits
from jaxreg.fitting.minimize import minimize
from jaxreg.fitting.objective import objective
from jaxreg.fitting.result import Fit
from jaxreg.solvers.pure import solve

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Fits",
    "NoErrorsError",
    "NoMinimumError",
    "Race",
    "RankWarning",
    "VectorFit",
    "compare",
    "convexity",
    "features",
    "fit",
    "fit_batches",
    "load",
    "losses",
    "minimize",
    "objective",
    "penalties",
    "selection",
    "solve",
    "solvers",
]


def __getattr__(name: str) -> ModuleType:
    # scikit-learn is optional and slow to import, so `jaxreg.sklearn` loads on first use.
    if name == "sklearn":
        return importlib.import_module("jaxreg.sklearn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
