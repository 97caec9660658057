"""A race's objective on planes through its parameters, which are taken as one flat vector."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.backend import Array
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.linear.fit import start_in
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inputs.data import Data
from jaxreg.objectives import LinearProblem, gram
from jaxreg.objectives.function import Function
from jaxreg.rows.workspace import working
from jaxreg.runtime import using_xla
from jaxreg.solvers.history import History
from jaxreg.tracing import specialized


class Landscape(NamedTuple):
    names: Callable[[], Sequence[str]]
    """One for each parameter. A network has many, so they are made only when asked for."""
    values: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """From an `origin`, two `axes` and rows of `places`, the objective at each `origin + place @ axes`."""


def linear_landscape(data: Data, problem: LinearProblem, reference: Fit) -> Landscape:
    def names() -> list[str]:
        if reference.params.ndim == 1:
            return reference.names
        return [f"{name}[{k}]" for k in range(problem.loss.n_predictors) for name in reference.names]

    def value(params: np.ndarray) -> float:
        start = start_in(data, problem, params.reshape(np.shape(reference.params)))
        assert start is not None
        if problem.loss.is_squared and not problem.constrained:
            return gram.cheaply(problem, start.point, hessian=False).value
        return problem.evaluate(start.point, hessian=False).value

    def values(origin: np.ndarray, axes: np.ndarray, places: np.ndarray) -> np.ndarray:
        with working(data.rows.n_columns):
            return np.array([value(origin + place @ axes) for place in places])

    return Landscape(names, values)


def function_landscape(posed: Posed) -> Landscape:
    def on_plane(function: Function, origin: Array, axes: Array, places: Array) -> Array:
        return jax.lax.map(lambda place: function(origin + place @ axes), places)

    def values(*plane: np.ndarray) -> np.ndarray:
        with using_xla():
            return np.asarray(specialized(on_plane, posed.function, *plane)(posed.function, *plane))

    return Landscape(lambda: posed.layout.names, values)


def flat_params(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(np.float64)


def flat_path(history: History) -> np.ndarray:
    """A row for each of the history's."""
    return np.hstack([np.reshape(leaf, (len(history), -1)) for leaf in jax.tree.leaves(history.params)])
