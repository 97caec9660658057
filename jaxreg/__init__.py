"""Regression and optimisation on JAX: any loss, the true minimum, and a check that it is one."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxreg import features, losses, penalties, solvers
from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning
from jaxreg.fitting.batches import fit_batches
from jaxreg.fitting.bootstrap import Bootstrap, bootstrap
from jaxreg.fitting.classes import VectorFit
from jaxreg.fitting.compare import Race, compare
from jaxreg.fitting.curve_results import CurveFit
from jaxreg.fitting.curves import fit_curve
from jaxreg.fitting.fit import fit
from jaxreg.fitting.inference import NoErrorsError
from jaxreg.fitting.loading import load
from jaxreg.fitting.many import Fits
from jaxreg.fitting.minimize import minimize
from jaxreg.fitting.objective import objective
from jaxreg.fitting.result import Fit
from jaxreg.solvers.pure import solve

if TYPE_CHECKING:
    from jaxreg import convexity, selection

__all__ = [
    "Bootstrap",
    "ConvergenceWarning",
    "CurveFit",
    "Fit",
    "Fits",
    "NoErrorsError",
    "NoMinimumError",
    "Race",
    "RankWarning",
    "VectorFit",
    "bootstrap",
    "compare",
    "convexity",
    "features",
    "fit",
    "fit_batches",
    "fit_curve",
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
    # A plain fit needs none of these, so they load on first use; scikit-learn is also optional.
    if name in ("convexity", "selection", "sklearn"):
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
