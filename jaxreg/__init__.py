"""Regression and optimisation on JAX: any loss, the true minimum, and a check that it is one."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxreg import constraints, features, losses, penalties, solvers
from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning
from jaxreg.fitting.absorbed_fit import AbsorbedFit
from jaxreg.fitting.distributional_fit import DistributionalFit
from jaxreg.fitting.fit import fit
from jaxreg.fitting.many import Fits
from jaxreg.fitting.objective import objective
from jaxreg.fitting.result import Fit
from jaxreg.fitting.vector_fit import VectorFit
from jaxreg.inference import NoErrorsError

if TYPE_CHECKING:
    from jaxreg import convexity, selection
    from jaxreg.fitting.batches import fit_batches
    from jaxreg.fitting.bootstrap import Bootstrap, bootstrap
    from jaxreg.fitting.compare import compare
    from jaxreg.fitting.curve_results import CurveFit
    from jaxreg.fitting.curves import fit_curve
    from jaxreg.fitting.likelihood import fit_likelihood
    from jaxreg.fitting.likelihood_results import LikelihoodFit
    from jaxreg.fitting.loading import load
    from jaxreg.fitting.minimize import minimize
    from jaxreg.fitting.race import Race
    from jaxreg.fitting.solve import solve
    from jaxreg.fitting.train import train
    from jaxreg.fitting.training_run import TrainingRun
    from jaxreg.inference.table import table
    from jaxreg.inference.table_formats import Table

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
    "fit_batches": "fitting.batches",
    "Bootstrap": "fitting.bootstrap",
    "bootstrap": "fitting.bootstrap",
    "Race": "fitting.race",
    "compare": "fitting.compare",
    "CurveFit": "fitting.curve_results",
    "fit_curve": "fitting.curves",
    "LikelihoodFit": "fitting.likelihood_results",
    "fit_likelihood": "fitting.likelihood",
    "load": "fitting.loading",
    "minimize": "fitting.minimize",
    "solve": "fitting.solve",
    "Table": "inference.table_formats",
    "table": "inference.table",
    "train": "fitting.train",
    "TrainingRun": "fitting.training_run",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"jaxreg.{name}")
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(f"jaxreg.{_HOMES[name]}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
