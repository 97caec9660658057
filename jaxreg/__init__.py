"""Regression and optimisation on JAX: any loss, the true minimum, and a check that it is one."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxreg import constraints, features, losses, penalties, solvers
from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning
from jaxreg.fitting.linear.fit import fit
from jaxreg.fitting.linear.many import Fits
from jaxreg.fitting.linear.objective import objective
from jaxreg.fitting.results.absorbed_fit import AbsorbedFit
from jaxreg.fitting.results.distributional_fit import DistributionalFit
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.fitting.results.vector_fit import VectorFit
from jaxreg.inference import NoErrorsError

if TYPE_CHECKING:
    from jaxreg import convexity, selection
    from jaxreg.fitting.bootstrap import Bootstrap, bootstrap
    from jaxreg.fitting.curves.fit_curve import fit_curve
    from jaxreg.fitting.curves.result import CurveFit
    from jaxreg.fitting.functions.minimize import minimize
    from jaxreg.fitting.likelihoods.fit_likelihood import fit_likelihood
    from jaxreg.fitting.likelihoods.result import LikelihoodFit
    from jaxreg.fitting.linear.batches import fit_batches
    from jaxreg.fitting.linear.solve import solve
    from jaxreg.fitting.loading import load
    from jaxreg.fitting.races.compare import compare
    from jaxreg.fitting.races.result import Race
    from jaxreg.fitting.training.result import TrainingRun
    from jaxreg.fitting.training.train import train
    from jaxreg.inference.reports.table import table
    from jaxreg.inference.reports.table_formats import Table

__all__ = [
    "AbsorbedFit",
    "Bootstrap",
    "ConvergenceWarning",
    "CurveFit",
    "DistributionalFit",
    "Fit",
    "Fits",
    "LikelihoodFit",
    "NoErrorsError",
    "NoMinimumError",
    "Race",
    "RankWarning",
    "Table",
    "TrainingRun",
    "VectorFit",
    "bootstrap",
    "compare",
    "constraints",
    "convexity",
    "features",
    "fit",
    "fit_batches",
    "fit_curve",
    "fit_likelihood",
    "load",
    "losses",
    "minimize",
    "objective",
    "penalties",
    "selection",
    "solve",
    "solvers",
    "table",
    "train",
]

# A plain fit needs none of these, so they load on first use; scikit-learn is also optional.
_SUBPACKAGES = ("convexity", "selection", "sklearn")
_HOMES = {
    "fit_batches": "fitting.linear.batches",
    "Bootstrap": "fitting.bootstrap",
    "bootstrap": "fitting.bootstrap",
    "Race": "fitting.races.result",
    "compare": "fitting.races.compare",
    "CurveFit": "fitting.curves.result",
    "fit_curve": "fitting.curves.fit_curve",
    "LikelihoodFit": "fitting.likelihoods.result",
    "fit_likelihood": "fitting.likelihoods.fit_likelihood",
    "load": "fitting.loading",
    "minimize": "fitting.functions.minimize",
    "solve": "fitting.linear.solve",
    "Table": "inference.reports.table_formats",
    "table": "inference.reports.table",
    "train": "fitting.training.train",
    "TrainingRun": "fitting.training.result",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"jaxreg.{name}")
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(f"jaxreg.{_HOMES[name]}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
