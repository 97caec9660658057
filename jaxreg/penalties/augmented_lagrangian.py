"""Minimise a convex quadratic plus terms of linear images of the point, given their proximal maps.

It is the proximal method of multipliers with semismooth Newton steps (Li, Sun and Toh, 2018; Hermans,
Themelis and Patrinos, 2022). Each round minimises the quadratic plus the terms' Moreau envelopes, moves the
multipliers, and stiffens the envelopes that lag. Matrices may be dense or sparse.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.dense import solve_where
from jaxreg.linalg.roots import root_in_unit_interval
from jaxreg.penalties.regularizer import Regularizer

_ACCURACY = 1e-7  # As a share of the move from the start.
_ROUNDING = 16 * EPS  # As a share of the point.
_MOST_ROUNDS, _MOST_STEPS = 60, 100
_FIRST_STIFFNESS = 30  # Beside the Hessian. A stiffer start would find the kinks only one at a time.
_SLOW, _STIFFENING = 0.01, 10  # An envelope whose gap does not fall to this share gets so much stiffer.
_DAMPINGS = 1e-5, 1e-10, 1e-15  # Of the Hessian's diagonal, by round. They bound steps where it is singular.
_LEAST_DIAGONAL = 1e-4  # Of the median. A constant column would leave its envelopes no stiffness.
_INEXACT = 1e-4  # A round ends when its model misses the envelopes' slopes by this share of their gap.
_LONGEST_STEP = 10  # In sizes of the start.
_CUT_SHORT = 0.1  # After a step that is cut to a smaller share, the next is damped to be cut to this.
_BOLDER = 10  # Any other step divides that damping by this.
_JITTER = 1e-13
_LINE_SEARCH = 1e-3  # The relative accuracy of a step that is cut short.


class Split(NamedTuple):
    """`term(matrix @ point)`."""

    matrix: Any
    term: Regularizer


class Outcome(NamedTuple):
    point: np.ndarray
    multipliers: list[np.ndarray]
    """For each split, a subgradient of its term."""


Settle = Callable[[np.ndarray, list[np.ndarray]], np.ndarray]
"""From a point and the proximal points of its images, to a point that is exactly on their kinks."""


def minimize(
    hessian: Any,
    gradient: np.ndarray,
    start: np.ndarray,
    base: Regularizer | None,
    splits: Sequence[Split],
    settle: Settle,
) -> Outcome:
    """The minimiser of `gradient @ d + d @ hessian @ d / 2`, plus `base` and the splits at `start + d`.

    `base` has an exact `minimize_model`, and needs no envelope.
    """
    diagonal = np.maximum(hessian.diagonal(), _LEAST_DIAGONAL * np.median(hessian.diagonal()))
    if start.any():
        # Where the model is nearly linear, a step as long as Newton's would lose the digits of the point.
        diagonal = np.maximum(diagonal, abs(gradient).max() / abs(start).max() / _LONGEST_STEP)
    lengths = np.sqrt(diagonal)
    envelopes = [_Envelope(split, diagonal) for split in splits]
    point, last_gap = start if base is None else base.project(start), np.inf
    for number in range(_MOST_ROUNDS):
        damping = _DAMPINGS[min(number, len(_DAMPINGS) - 1)] * diagonal
        model = _Model(hessian, gradient + hessian @ (point - start), point, damping, base, envelopes)
        point = model.minimizer()
        images, gaps = zip(*(envelope.update(point) for envelope in envelopes), strict=True)
        gap, move = float(np.linalg.norm(np.concatenate(gaps))), point - start
        size = np.linalg.norm(lengths * (abs(start) + abs(point)))
        lost = sum(envelope.lost_digits() for envelope in envelopes)
        allowed = _ACCURACY * np.sqrt(abs(move @ (hessian @ move))) + _ROUNDING * (size + lost)
        is_close = not gap > allowed
        # Nearly parallel rows hide a long way to their intersection behind small gaps.
        if is_close and number + 1 >= len(_DAMPINGS):
            settled = settle(point, list(images))
            if not np.linalg.norm(lengths * (settled - point)) > _STIFFENING * allowed:
                break
        if not is_close or number + 1 >= len(_DAMPINGS):
            for envelope, own in zip(envelopes, gaps, strict=True):
                envelope.stiffen(own >= _SLOW * min(last_gap / len(own) ** 0.5, gap * is_close or np.inf))
        last_gap = gap
    else:
        settled = settle(point, list(images))
    return Outcome(settled, [envelope.multiplier for envelope in envelopes])


class _Envelope:
    """A split's Moreau envelope, shifted by its multiplier."""

    def __init__(self, split: Split, diagonal: np.ndarray) -> None:
        self.matrix, self.term = split
        self.transpose = self.matrix.T
        squares = (self.matrix * self.matrix) @ (1 / diagonal)
        self.units = np.sqrt(squares + (squares == 0))
        """How far each image moves with a point that moves by 1, as the Hessian measures it."""
        self.steps = self.term.admissible(self.units**2 / _FIRST_STIFFNESS)
        self.multiplier = np.zeros(len(squares))
        # Right on a tie, autodiff mixes the branches into a matrix that is no generalised Jacobian.
        self._off_kinks = 1 + _JITTER * np.cos(np.arange(len(squares)))

    def center(self, point: np.ndarray) -> np.ndarray:
        return self.matrix @ point + self.steps * self.multiplier

    def slope(self, center: np.ndarray) -> np.ndarray:
        return (center - self.term.prox(center, self.steps)) / self.steps

    def curvature(self, center: np.ndarray) -> Any:
        """The Jacobian of `slope`: its diagonal, where the term is separable."""
        from scipy.sparse import diags_array

        jacobian = self.term.prox_jacobian(center * self._off_kinks, self.steps)
        if jacobian.ndim == 1:
            return (1 - jacobian) / self.steps
        if isinstance(self.matrix, np.ndarray):
            jacobian = jacobian if isinstance(jacobian, np.ndarray) else jacobian.toarray()
            curvature = (np.eye(len(center)) - jacobian) / self.steps[:, None]
        else:
            curvature = diags_array(1 / self.steps) @ (diags_array(np.ones(len(center))) - jacobian)
        return (curvature + curvature.T) / 2

    def update(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move the multiplier. It returns the proximal point, and each image's scaled distance from it."""
        center = self.center(point)
        image = self.term.prox(center, self.steps)
        self.multiplier = (center - image) / self.steps
        return image, abs(self.matrix @ point - image) / self.units

    def lost_digits(self) -> float:
        """The size of the multiplier's part of the centre, whose rounding the images share."""
        return float(np.linalg.norm(self.steps * self.multiplier / self.units))

    def stiffen(self, lags: np.ndarray) -> None:
        is_stiffened = lags if self.term.is_separable else lags.any()
        self.steps = np.where(is_stiffened, self.steps / _STIFFENING, self.steps)


class _Model(NamedTuple):
    """One round's objective, around the point where the last one ended."""

    hessian: Any
    gradient: np.ndarray
    origin: np.ndarray
    damping: np.ndarray
    base: Regularizer | None
    envelopes: list[_Envelope]

    def minimizer(self) -> np.ndarray:
        point, envelopes, caution = self.origin, self.envelopes, 1.0
        for _ in range(_MOST_STEPS):
            centers = [envelope.center(point) for envelope in envelopes]
            slopes = [envelope.slope(center) for envelope, center in zip(envelopes, centers, strict=True)]
            curvatures = [envelope.curvature(at) for envelope, at in zip(envelopes, centers, strict=True)]
            own = self.gradient + self.hessian_times(point - self.origin)
            gradient = own + sum(
                each.transpose @ slope for each, slope in zip(envelopes, slopes, strict=True)
            )
            trial = self._newton_point(curvatures, gradient, point, caution * self.damping)
            ray = _Ray(self, point, trial - point, own, centers)
            if caution == 1 and ray.is_quadratic(slopes, curvatures):
                return trial
            share = ray.best_share()
            if not share > 0 and caution == 1:
                break
            # Where the Hessian is singular, an undamped step is endless, and finds only one kink.
            caution = caution * _CUT_SHORT / share if 0 < share < _CUT_SHORT else max(caution / _BOLDER, 1)
            point = trial if share == 1 else point + share * ray.move
        return point

    def hessian_times(self, move: np.ndarray) -> np.ndarray:
        return self.hessian @ move + self.damping * move

    def _newton_point(
        self, curvatures: list[Any], gradient: np.ndarray, point: np.ndarray, damping: np.ndarray
    ) -> np.ndarray:
        from scipy.sparse import diags_array, issparse
        from scipy.sparse.linalg import spsolve

        matrix = self.hessian
        for envelope, curvature in zip(self.envelopes, curvatures, strict=True):
            weighted = (
                envelope.transpose * curvature if curvature.ndim == 1 else envelope.transpose @ curvature
            )
            matrix = matrix + weighted @ envelope.matrix
        if issparse(matrix):
            return point - spsolve((matrix + diags_array(damping)).tocsc(), gradient)
        matrix.flat[:: len(matrix) + 1] += damping
        if self.base is None:
            return point - solve_where(matrix, gradient, np.ones(len(point), bool))
        return self.base.minimize_model(matrix, gradient, point)


class _Ray:
    """A round's objective along `point + share * move`."""

    def __init__(
        self,
        model: _Model,
        point: np.ndarray,
        move: np.ndarray,
        gradient: np.ndarray,
        centers: list[np.ndarray],
    ) -> None:
        self.base, self.point, self.move = model.base, point, move
        # Along a null direction, rounding can leave the curvature negative.
        self.first, self.second = gradient @ move, abs(move @ model.hessian_times(move))
        self.lines = [
            (envelope, center, envelope.matrix @ move)
            for envelope, center in zip(model.envelopes, centers, strict=True)
        ]

    def is_quadratic(self, slopes: list[np.ndarray], curvatures: list[Any]) -> bool:
        """Whether the envelopes' slopes at the far end are nearly what Newton's model predicted."""
        error = allowed = 0.0
        for (envelope, center, change), slope, curvature in zip(self.lines, slopes, curvatures, strict=True):
            found = envelope.slope(center + change)
            predicted = slope + (curvature * change if curvature.ndim == 1 else curvature @ change)
            error += envelope.steps @ (found - predicted) ** 2
            allowed += envelope.steps @ (_INEXACT * (found - envelope.multiplier)) ** 2
            allowed += (1 / envelope.steps) @ (_ROUNDING * center) ** 2
        return not error > allowed

    def best_share(self) -> float:
        if not self.slope(0.0) < 0:
            return 0.0
        if not self.slope(1.0) > 0:
            return 1.0
        return root_in_unit_interval(self.slope, rtol=_LINE_SEARCH)

    def slope(self, share: float) -> float:
        total = self.first + share * self.second
        for envelope, center, change in self.lines:
            total += envelope.slope(center + share * change) @ change
        if self.base is not None:
            inward = -self.move if share else self.move
            total += self.base.nonsmooth_gradient(self.point + share * self.move, inward) @ self.move
        return total
