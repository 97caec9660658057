"""The observed information of a log-likelihood, with a check that it describes the function.

Autodiff's Hessian holds at one point, and a standard error is a claim about a range. They part where the
likelihood has kinks, as Laplace's has, and where all that a parameter changes is rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Evaluate = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray, np.ndarray]]
"""At a point, the negative log-likelihood, its gradient, and its Hessian's product with a vector."""

_LEVEL = 1e-6  # A change of the log-likelihood that is none. Over a standard error it changes by a half.
_KINKED = 1.25  # A smooth slope cannot rise this much faster than the curvatures sampled along the way.
_LADDER = (1e-3, 1.0, 1e3)  # Without curvature there is no scale, so these multiples of a size are tried.


@dataclass(frozen=True)
class Observed:
    gradient: np.ndarray
    hessian: np.ndarray
    matters: np.ndarray
    """Whether each parameter has any effect. If not, its derivatives are set to zero."""
    asymmetry: np.ndarray
    """What was taken out to make the Hessian symmetric. It shows how much of it is noise."""
    is_kinked: bool
    """Whether jumps of the gradient, which the Hessian misses, carry much of the information."""
    hessian_after: Callable[[np.ndarray], np.ndarray]
    """The Hessian after a small move."""

    @classmethod
    def at(cls, evaluate: Evaluate, point: np.ndarray, box: np.ndarray, may_have_kinks: bool) -> "Observed":
        """`box` has a row of lower and a row of upper bounds. Nothing is evaluated outside them."""
        units = np.eye(len(point))

        def columns_at(point: np.ndarray) -> np.ndarray:
            return np.array([evaluate(point, unit)[2] for unit in units])

        value, gradient, _ = evaluate(point, units[0])
        columns = columns_at(point)
        axes = [_along_axis(evaluate, point, value, j, columns[j, j], box[:, j]) for j in range(len(point))]
        matters = np.array([not axis.is_level for axis in axes])
        both_matter = np.outer(matters, matters)
        columns = np.where(both_matter, columns, 0)
        return cls(
            np.where(matters, gradient, 0),
            (columns + columns.T) / 2,
            matters,
            columns - columns.T,
            may_have_kinks and any(axis.is_kinked for axis in axes),
            lambda move: np.where(both_matter, columns_at(np.clip(point + move, *box)), 0),
        )

    def without_hessian(self, scores: np.ndarray | None) -> "Observed":
        """With the outer product of the rows' gradients, whose expectation is the information too.

        Without rows, all that is known is which parameters matter, and the matrix serves only to count them.
        """
        if scores is None:
            information = np.diag(self.matters.astype(float))
        else:
            information = scores.T @ scores * np.outer(self.matters, self.matters)
        # At a kink the gradient is only one of many, and does not say how far the maximum is.
        zeros = np.zeros_like(information)
        return Observed(zeros[0], information, self.matters, zeros, self.is_kinked, lambda _: information)


class _Axis(NamedTuple):
    is_level: bool
    is_kinked: bool


def _along_axis(
    evaluate: Evaluate, point: np.ndarray, value: float, j: int, curvature: float, bounds: np.ndarray
) -> _Axis:
    """Move one parameter by its standard error to each side, but only halfway to a bound."""
    unit = np.eye(1, len(point), j)[0]
    steps = [curvature**-0.5] if 0 < curvature < np.inf else (abs(point[j]) or 1) * np.array(_LADDER)
    for step in steps:
        behind, ahead = np.clip([-step, step], *(bounds - point[j]) / 2)
        samples = [evaluate(point + move * unit, unit) for move in (behind, (behind + ahead) / 2, ahead)]
        values, gradients, products = map(np.array, zip(*samples, strict=True))
        if np.all(abs(values - value) < _LEVEL):
            continue
        secant = (gradients[-1, j] - gradients[0, j]) / (ahead - behind)
        is_bent = behind < 0 < ahead and secant * (ahead - behind) ** 2 > _LEVEL
        return _Axis(False, bool(is_bent and secant > _KINKED * np.maximum(products[:, j], 0).max()))
    return _Axis(True, False)
