"""A pickle names the modules of its classes. This one stands in for those that have moved since 0.2.0."""

import importlib
import sys
from typing import Any

from jaxreg.losses import predictors
from jaxreg.losses.base import Family
from jaxreg.losses.softmax import _multinomial, multinomial

_OLD_MODULES = (
    "fitting.classes",
    "fitting.compare",
    "fitting.curve_results",
    "fitting.history",
    "fitting.many",
    "fitting.minimize",
    "fitting.monomials",
    "fitting.result",
    "fitting.saving",
    "fitting.saving.records",
    "loss_types",
    "solvers.closed_form",
    "solvers.exact",
    "vector_losses",
)
_NEW_MODULES = (
    "losses.base",
    "solvers",
    "solvers.history",
    "saving.records",
    "fitting.results.vector_fit",
    "fitting.linear.many",
    "fitting.linear.monomials",
    "fitting.curves.result",
    "fitting.functions.result",
    "fitting.races.compare",
)


class VectorLoss:
    """It had its name and formula as fields, and turns into today's class as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        loss = predictors.VectorLoss(Family(state["name"], state["formula"]))
        loss = multinomial if state["formula"] is _multinomial else loss
        vars(self).update(vars(loss), size=state["size"])
        self.__class__ = type(loss)  # type: ignore[assignment]


def __getattr__(name: str) -> Any:
    for module in _NEW_MODULES if not name.startswith("__") else ():
        if found := getattr(importlib.import_module(f"jaxreg.{module}"), name, None):
            return found
    raise AttributeError(name)


sys.modules.update({f"jaxreg.{old}": sys.modules[__name__] for old in _OLD_MODULES})
