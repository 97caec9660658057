"""The folded concave penalties MCP (Zhang, 2010) and SCAD (Fan and Li, 2001), whose minima are local.

Each starts as the lasso. From a knee on, its slope falls in a straight line to zero, where it stays.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import numpy as np
import scipy.linalg

from jaxreg.backend import EPS, Array, Scalar, is_traced, namespace
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients, outside_a_fit
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer
from jaxreg.penalties.on_host import on_host
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.strengths import checked_strength, is_absent, is_by_position, levelled_by

_STATIC = {"static": True}
_MOST_ROUNDS = 200  # On one model. Newton's method goes on from there.
_NEWTON_LENGTHS = np.array([1, 0.5, 0.25])  # The shares of a Newton step that are tried,
_STOP_LENGTHS = (1 + 4 * EPS) * 2.0 ** np.arange(6)  # and the multiples of any step's first stop.
_SINGULAR = 1e-12  # Of the Hessian's diagonal, a negative curvature that may be rounding.
_SHORT = 1e-3  # The share of a move along which the model must fall, for it to count as a descent direction.
_SLOPE_ROUNDING = 256 * EPS  # Of a threshold, an excess over it that releases nothing.


def mcp(strength: Any, gamma: float = 3, *, standardize: bool = False) -> Penalty:
    """The minimax concave penalty: `strength * |b| - b**2 / (2 gamma)` up to `|b| = gamma * strength`.

    It is level beyond, so it selects as the lasso does but leaves large coefficients unshrunk. It is not
    convex: the fit is a local minimum, reached from the lasso's. `gamma` must be above 1.

    >>> import jaxreg
    >>> jaxreg.fit([[-1, 1], [1, 1], [-1, -1], [1, -1]], [-2, 2.5, -2, 2], penalty=mcp(0.5)).coef
    array([2.125, 0.   ])
    """
    return FoldedConcave(checked_strength(strength), _checked_gamma(gamma, 1), 1.0, "mcp", standardize)


def scad(strength: Any, gamma: float = 3.7, *, standardize: bool = False) -> Penalty:
    """The smoothly clipped absolute deviation: the lasso up to `|b| = strength`, then ever less steep.

    It is level from `gamma * strength` on, and not convex: the fit is a local minimum, reached from the
    lasso's. `gamma` must be above 2.

    >>> import jaxreg
    >>> jaxreg.fit([[-1, 1], [1, 1], [-1, -1], [1, -1]], [-2, 2.5, -2, 2], penalty=scad(0.5)).coef
    array([2.125, 0.   ])
    """
    return FoldedConcave(checked_strength(strength), _checked_gamma(gamma, 2), 1.0, "scad", standardize)


def _checked_gamma(gamma: Any, least: int) -> Any:
    if is_traced(gamma):
        return gamma
    if np.ndim(gamma) or np.asarray(gamma).dtype.kind not in "iuf" or not least < gamma < np.inf:
        raise ValueError(f"gamma must be one finite number above {least}, not {gamma!r}.")
    return float(gamma)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FoldedConcave(Penalty):
    """`factor` times MCP or SCAD. A multiple is no change of strength, which would also move the knee."""

    strength: Any
    gamma: Any
    factor: Any
    kind: str = field(metadata=_STATIC)
    standardize: bool = field(metadata=_STATIC)

    is_separable: ClassVar[bool] = True

    def __call__(self, coef: Array) -> Array:
        coef, coefficients = outside_a_fit(coef, self.strengths)
        return self.regularizer(coefficients).nonsmooth_value(coef)

    def prox(self, coef: Array, step: Array) -> Array:
        coef, coefficients = outside_a_fit(coef, (self.strengths, step))
        return self.regularizer(coefficients).prox(coef, step)

    def regularizer(self, coefficients: Coefficients) -> "ConcaveRegularizer":
        strength = coefficients.per_parameter("The penalty's strength", self.strength, 0)
        xp, zeros = namespace(strength), namespace(strength).zeros_like(strength)
        knee = strength if self.kind == "scad" else zeros
        own = ConcaveRegularizer(
            zeros, zeros - np.inf, zeros + np.inf, zeros, self.factor * strength, knee, self.gamma * strength
        )
        if not self.standardize:
            return own
        deviations = coefficients.padded(coefficients.deviations, 1)
        own = replace(own, height=own.height * (deviations > 0))
        return own.rescaled(1 / xp.where(deviations > 0, deviations, 1))

    def scaled(self, factor: Array) -> "FoldedConcave":
        return replace(self, factor=self.factor * factor)

    @property
    def strengths(self) -> dict[str, Any]:
        own = {self.kind: self.strength, "gamma": self.gamma}
        return own if is_absent(self.factor - 1) else own | {"factor": self.factor}

    @property
    def is_zero(self) -> bool:
        return is_absent(self.strength) or is_absent(self.factor)

    @property
    def is_by_position(self) -> bool:
        return is_by_position(self.strength)

    @property
    def levelled(self) -> EveryLevel:
        return levelled_by(self.strength)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConcaveRegularizer(Regularizer):
    """Its slope in a parameter's size is `l1 + height` up to `knee`, and falls to `l1` at `end`."""

    l1: Array
    height: Array
    knee: Array
    end: Array

    @property
    def is_separable(self) -> bool:
        return True

    @property
    def is_smooth(self) -> bool:
        return not self.in_nonsmooth_term.any()

    @property
    def is_convex(self) -> bool:
        return not is_traced(self.height) and not self.height.any()

    @property
    def coercive(self) -> Array:
        return (self.curvature > 0) | (self.l1 > 0)

    def majorizer(self, point: Array) -> ElasticNetRegularizer:
        """The local linear approximation (Zou and Li, 2008)."""
        fall = namespace(point).clip((self.end - abs(point)) / self._width, 0, 1)
        return ElasticNetRegularizer(self.curvature, self.low, self.high, self.l1 + self.height * fall)

    def absorbing(self, other: Regularizer) -> Regularizer | None:
        if type(other) is not ElasticNetRegularizer:
            return None
        return replace(self.with_box_of(other), l1=self.l1 + other.l1)

    def nonsmooth_value(self, points: Array) -> Array:
        return self._changes(namespace(points).zeros_like(points), points).sum(axis=-1)

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        return self._changes(before, after).sum(axis=-1)

    def prox(self, point: Array, step: Array) -> Array:
        """The best of the minima on the three pieces. A long step makes the middle one concave."""
        xp, size = namespace(point), abs(point) - step * self.l1
        stiffness = 1 - step * self._concavity
        middle = (size - step * self._concavity * self.end) / xp.where(stiffness > 0, stiffness, np.inf)
        best = self.project(xp.sign(point) * xp.clip(size - step * self.height, 0, self.knee))
        for other in xp.clip(middle, self.knee, self.end), xp.maximum(size, self.end):
            trial = self.project(xp.sign(point) * other)
            change = self._changes(best, trial) + (trial - best) * ((trial + best) / 2 - point) / step
            best = xp.where(change < 0, trial, best)
        return best + 0.0  # The sum turns -0.0 into 0.0.

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        found = self.prox(point, steps)
        return self.is_free(found) / (1 - steps * self.bend(found))

    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        return self.majorizer(point).kkt_residual(point, gradient)

    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        return self.majorizer(point).decrement(point, gradient, stiffness)

    @on_host
    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        """A local minimum, or on the way there the last point that lies in a descent direction."""
        model, found = _Model(self, hessian, gradient, point), point
        for trial in model.descent():
            if found is point or model.is_downhill(trial):
                found = trial
        return found

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        return self.majorizer(point).nonsmooth_gradient(point, toward)

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """That of the whole penalty, in the parameters that are not zero."""
        return namespace(point).diag(self.curvature - self.bend(point))

    def is_free(self, point: Array) -> Array:
        return self.majorizer(point).is_free(point)

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        return self.majorizer(0 * point).face(point, residual)

    @property
    def threshold(self) -> Array:
        return self.l1 + self.height

    @property
    def in_nonsmooth_term(self) -> Array:
        return self.threshold > 0

    def rescaled(self, scale: Array) -> "ConcaveRegularizer":
        return ConcaveRegularizer(
            curvature=self.curvature / scale / scale,  # The square of an extreme scale would overflow.
            low=self.low * scale,
            high=self.high * scale,
            l1=self.l1 / scale,
            height=self.height / scale,
            knee=self.knee * scale,
            end=self.end * scale,
        )

    def take(self, indices: Array) -> "ConcaveRegularizer":
        return jax.tree.map(lambda part: part[indices], self)

    def tiled(self, count: int) -> "ConcaveRegularizer":
        return jax.tree.map(lambda part: namespace(part).tile(part, count), self)

    def times(self, factor: Array) -> "ConcaveRegularizer":
        curvature = factor * self.curvature
        return replace(self, curvature=curvature, l1=factor * self.l1, height=factor * self.height)

    @property
    def _width(self) -> Array:
        """Of the middle piece, with 1 where there is no penalty."""
        return self.end - self.knee + (self.end == self.knee)

    @property
    def _concavity(self) -> Array:
        return self.height / self._width

    def bend(self, point: Array) -> Array:
        """Minus the second derivative."""
        return self._concavity * ((self.knee < abs(point)) & (abs(point) < self.end))

    def pieces(self, point: np.ndarray) -> np.ndarray:
        """A number for the piece that each parameter is on, with its sign; zero on a kink or a bound."""
        return (
            np.sign(point) * self.is_free(point) * (1 + (abs(point) > self.knee) + (abs(point) >= self.end))
        )

    def _changes(self, before: Array, after: Array) -> Array:
        """Each parameter's rise, as the integral of its slope, which keeps the digits of a small step."""
        xp, old, new = namespace(after), abs(before), abs(after)
        straight = xp.minimum(new, self.knee) - xp.minimum(old, self.knee)
        first, last = xp.clip(old, self.knee, self.end), xp.clip(new, self.knee, self.end)
        bent = (last - first) * ((self.end - (first + last) / 2) / self._width)
        return self.l1 * (new - old) + self.height * (straight + bent)


@dataclass(frozen=True)
class _Model:
    """The regularizer's nonsmooth term, plus a convex quadratic around `start`."""

    term: ConcaveRegularizer
    hessian: np.ndarray
    gradient: np.ndarray
    start: np.ndarray

    def descent(self) -> Iterator[np.ndarray]:
        """Ever lower points: in turn the minimum under the term's tangent, and a second-order step."""
        term, point, least = self.term, self.start, np.array(np.inf)
        for _ in range(_MOST_ROUNDS):
            pieces = term.pieces(point)
            yield (point := term.majorizer(point).minimize_model(self.hessian, self.slope(point), point))
            is_settled = np.array_equal(term.pieces(point), pieces)
            point, is_minimum = self.second_order_step(point, is_settled)
            yield point
            value = self.changes(self.start, self.gradient, point)
            if is_minimum or not value < least:
                return
            least = value

    def slope(self, point: np.ndarray) -> np.ndarray:
        """Of the quadratic alone."""
        return self.gradient + self.hessian @ (point - self.start)

    def changes(self, point: np.ndarray, slope: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """From a point with this slope to each trial."""
        moves = trials - point
        quadratic = (moves * (slope + moves @ self.hessian / 2)).sum(axis=-1)
        return quadratic + self.term.nonsmooth_change(point, trials)

    def is_downhill(self, point: np.ndarray) -> bool:
        """Whether the way there begins with a fall. A lower point may lie behind a ridge."""
        move = _SHORT * (point - self.start)
        slope = self.gradient + self.term.nonsmooth_gradient(self.start, move)
        curvature = move @ self.hessian @ move - self.term.bend(self.start) @ move**2
        return bool(slope @ move + curvature / 2 < 0)

    def second_order_step(self, point: np.ndarray, is_settled: bool) -> tuple[np.ndarray, bool]:
        """A lower point on this face or else the same one, and whether it is a strict local minimum.

        Where the model is convex on the face it is Newton's step. Elsewhere it follows the most negative
        curvature, but only once the tangents' steps have settled on these pieces.
        """
        term, slope = self.term, self.slope(point)
        free, residual = term.is_free(point), term.kkt_residual(point, slope)
        matrix = self.hessian.compress(free, 0).compress(free, 1)
        units = matrix.diagonal() + (matrix.diagonal() == 0)
        matrix -= np.diag(term.bend(point)[free])
        root = cholesky(matrix)
        if np.isnan(root).any():
            root = cholesky(matrix + np.diag(_SINGULAR * units))
        is_convex, direction = not np.isnan(root).any(), np.zeros_like(point)
        if is_convex:
            direction[free] = -cholesky_solve(root, residual[free])
        elif is_settled and np.isfinite(matrix).all():
            direction[free] = _most_concave(matrix, np.sqrt(units), residual[free])
        else:
            return point, False

        floor, ceiling = term.face(point, residual)
        stop = self._first_stop(point, direction, floor, ceiling)
        if is_convex and stop >= 1:
            found = np.clip(point + direction, floor, ceiling)
            excess = abs(term.kkt_residual(found, self.slope(found))) - _SLOPE_ROUNDING * term.threshold
            return found, not np.any(excess[~free] > 0)
        lengths = np.append(stop * _STOP_LENGTHS, _NEWTON_LENGTHS if is_convex else [])
        trials = np.clip(point + lengths[:, None] * direction, floor, ceiling)
        changes = self.changes(point, slope, trials)
        return trials[changes.argmin()] if changes.min() < 0 else point, False

    def _first_stop(
        self, point: np.ndarray, direction: np.ndarray, floor: np.ndarray, ceiling: np.ndarray
    ) -> float:
        """The multiple of a direction at which some parameter leaves its piece."""
        sign, moving = np.sign(point), direction != 0
        edges = np.array([floor, ceiling, sign * self.term.knee, sign * self.term.end])
        stops = (edges - point)[:, moving] / direction[moving]
        return stops.min(where=stops > 0, initial=np.inf)


def _most_concave(matrix: np.ndarray, lengths: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The direction of least curvature, on its downhill side."""
    vector = scipy.linalg.eigh(matrix / np.outer(lengths, lengths), subset_by_index=(0, 0))[1][:, 0] / lengths
    return -vector if vector @ gradient > 0 else vector
