"""Where `minimize` starts."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from jaxreg.errors import whole
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.parameters import Layout, as_arrays
from jaxreg.objectives.derivatives import Derivatives
from jaxreg.solvers.base import Iterate
from jaxreg.solvers.nonlinear.function import FunctionSolver

_OFF_BOUND = 1e-2  # Of a parameter's size or room, where the function is not finite on its bound.
_PATH_POINTS = 32


def starting_points(
    posed: Posed, starts: Any, spread: Any, seed: int, may_look_ahead: bool
) -> Iterable[np.ndarray]:
    """The start, then any given ones, or a Latin hypercube around it and within the bounds."""
    layout, point = posed.layout, posed.unknowns.start
    if starts is None:
        return chain([point], _beyond_first_valley(posed)) if may_look_ahead else [point]
    if not isinstance(starts, int | np.integer):
        given = [as_arrays("starts", one) for one in starts]
        if any(Layout.of(one).names != layout.names for one in given):
            raise ValueError("Each of starts must have the structure and shapes of start.")
        return [point, *(layout.flat(one).astype(np.float64) for one in given)]
    starts = whole("starts", starts, least=1)
    widths, rng = layout.spread("spread", spread, np.nan), np.random.default_rng(seed)
    widths = np.where(np.isnan(widths), 2 * np.maximum(abs(point), 1), widths)
    low, high = (np.clip(posed.inside(point) + side * widths, *posed.box) for side in (-1, 1))
    cells = rng.permuted(np.tile(np.arange(starts - 1.0)[:, None], len(point)), axis=0)
    return [point, *(low + (high - low) * (cells + rng.random(cells.shape)) / max(starts - 1, 1))]


def first_iterate(posed: Posed, point: np.ndarray) -> Iterate:
    """Where the function is not finite on a bound, as `log` is, the start moves off it."""
    function, penalty, _ = posed.problem
    derivatives, (low, high) = Derivatives(function, point, posed.box), posed.box
    value, gradient = derivatives.value_and_gradient(point)
    if not np.isfinite(value + gradient.sum()) and penalty is not None:
        inward = 1.0 * (point <= low) - (point >= high)
        point = point + _OFF_BOUND * inward * np.minimum(high - low, np.where(point == 0, 1, abs(point)))
        value, gradient = derivatives.value_and_gradient(point)
    return Iterate(point, value + (0 if penalty is None else penalty.value(point)), gradient)


def _beyond_first_valley(posed: Posed) -> Iterator[np.ndarray]:
    """In a finite box, the lowest point on the projected path of steepest descent, if a ridge comes first.

    Newton's steps stay in the first valley. It is a Cauchy search (Conn, Gould and Toint, 1988) on a grid.
    """
    low, high = posed.box
    if posed.constraints or not np.isfinite(high - low).all():
        return
    function, penalty, _ = posed.problem
    point, _, gradient = first_iterate(posed, posed.inside(posed.unknowns.start))
    direction = -gradient * (high - low) ** 2
    stops = np.where(direction > 0, high - point, low - point) / direction
    if not len(stops := stops[(stops > 0) & (stops < np.inf)]):
        return
    path = np.clip(point + np.outer(np.linspace(0, np.median(stops), _PATH_POINTS + 1), direction), low, high)
    test = FunctionSolver(function, penalty, point, 0).test
    values = np.nan_to_num([test.value(each) for each in path], nan=np.inf, neginf=np.inf)
    lowest = values.argmin()
    if np.any(np.diff(values[: lowest + 1]) > 0):
        yield path[lowest]
