"""The group lasso (Yuan and Lin, 2006), which with an l1 term is the sparse group lasso."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, is_traced, namespace, while_loop
from jaxreg.linalg import quadratic
from jaxreg.linalg.partition import Partition
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients, outside_a_fit
from jaxreg.penalties.group_quadratic import GroupQuadratic
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer
from jaxreg.penalties.on_host import on_host
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.strengths import checked_strength, is_absent, is_by_position, levelled_by

_STATIC = {"static": True}
_SECULAR_ROUNDING = 8  # In rounding units, an excess of a norm over 1 that ends the search for a radius.
_MOST_SECULAR_STEPS = 100  # About five are usual, and one where a group's steps and weights are equal.


def group(strength: Any, groups: Any = None, *, standardize: bool = False) -> Penalty:
    """The group lasso, `strength * sum(sqrt(len(g)) * norm(coef[g]))`, which sets whole groups to zero.

    `groups` has a label of any kind for each coefficient. By default the groups are the terms, such as a
    category with all its levels or a spline with its basis. `strength` is one number, or a dict by group
    label, term or column, in which case the other groups are free. Add `l1` for zeros within groups too.

    >>> import jaxreg
    >>> X = [[-1, -1, 1], [-1, 1, -1], [1, -1, -1], [1, 1, 1]]
    >>> jaxreg.fit(X, [-6.5, 0.5, -1.5, 7.5], penalty=group(0.5**0.5, ["a", "a", "b"])).coef.round(9)
    array([2.4, 3.2, 0. ])
    """
    strength = checked_strength(strength)
    if any(np.ndim(each) for each in (strength.values() if isinstance(strength, Mapping) else [strength])):
        raise ValueError("A group penalty's strength must be one number, or a dict of numbers by group.")
    if groups is None:
        return GroupLasso(strength, None, (), standardize)
    return GroupLasso(strength, *_numbered(groups), standardize)


def _numbered(groups: Any) -> tuple[Partition, tuple[Hashable, ...]]:
    """The groups, and the label of each."""
    labels = groups.tolist() if hasattr(groups, "tolist") else groups
    is_sequence = isinstance(labels, Iterable) and not isinstance(labels, str | Mapping | set)
    labels = list(labels) if is_sequence else []
    if not is_sequence or not all(isinstance(label, Hashable) for label in labels):
        raise TypeError(
            f"groups must have one label for each coefficient, as in [0, 0, 1] or ['a', 'a', 'b'], "
            f"not {groups!r:.80}."
        )
    if any(label is None or (isinstance(label, float) and np.isnan(label)) for label in labels):
        raise ValueError("groups has a missing label. To leave a group free, pass the strengths as a dict.")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return Partition(np.array([numbers[label] for label in labels], int)), tuple(numbers)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupLasso(Penalty):
    """`groups` is None for the terms. Otherwise `labels` has the user's name for each group."""

    strength: Any
    groups: Partition | None = field(default=None, metadata=_STATIC)
    labels: tuple[Hashable, ...] = field(default=(), metadata=_STATIC, repr=False)
    standardize: bool = field(default=False, metadata=_STATIC)

    def __call__(self, coef: Array) -> Array:
        coef, coefficients = outside_a_fit(coef, self.strength)
        return self.regularizer(coefficients).nonsmooth_value(coef)

    def prox(self, coef: Array, step: Array) -> Array:
        coef, coefficients = outside_a_fit(coef, (self.strength, step))
        return self.regularizer(coefficients).prox(coef, step)

    def regularizer(self, coefficients: Coefficients) -> "GroupRegularizer":
        own = self.groups or Partition(coefficients.naming.term_numbers())
        if len(own.numbers) != coefficients.size:
            raise ValueError(
                f"groups has {len(own.numbers)} labels; pass {coefficients.size}: one per coefficient, "
                "and none for the intercept."
            )
        groups = Partition(coefficients.padded(own.numbers, -1))
        unit = coefficients.deviations if self.standardize else 1
        roots = coefficients.per_parameter(
            "The groups", np.sqrt(np.bincount(own.numbers))[own.numbers], 0, unit
        )
        weights = roots * self._per_parameter(coefficients, own)
        zeros = namespace(weights).zeros_like(weights)
        return GroupRegularizer(zeros, zeros - np.inf, zeros + np.inf, zeros, weights, groups)

    def scaled(self, factor: Array) -> "GroupLasso":
        if isinstance(self.strength, Mapping):
            return replace(self, strength={key: value * factor for key, value in self.strength.items()})
        return replace(self, strength=self.strength * factor)

    @property
    def strengths(self) -> dict[str, Any]:
        return {"group": self.strength}

    @property
    def has_blocks(self) -> bool:
        return True

    @property
    def is_zero(self) -> bool:
        return is_absent(self.strength)

    @property
    def is_by_position(self) -> bool:
        return self.groups is not None or is_by_position(self.strength)

    @property
    def levelled(self) -> EveryLevel:
        return levelled_by(self.strength)

    def _per_parameter(self, coefficients: Coefficients, groups: Partition) -> Array:
        """The strength of each parameter's group. A key is a group's label before it is a name."""
        subject = "The penalty's strength"
        if not isinstance(self.strength, Mapping):
            return coefficients.per_parameter(subject, self.strength, 0)
        by_name = {key: value for key, value in self.strength.items() if key not in self.labels}
        strengths = coefficients.per_parameter(subject, by_name, 0)[int(coefficients.intercept) :]
        xp = namespace(strengths)
        if self.labels:
            by_label = xp.asarray([self.strength.get(label, -1) for label in self.labels], strengths.dtype)
            strengths = xp.where(by_label[groups.numbers] >= 0, by_label[groups.numbers], strengths)
        firsts = np.unique(groups.numbers, return_index=True)[1][groups.numbers]
        if not is_traced(strengths) and len(odd := np.flatnonzero(strengths != strengths[firsts])):
            names = coefficients.naming.names
            raise ValueError(
                f"{names[firsts[odd[0]]]!r} and {names[odd[0]]!r} are in one group, but have different "
                "strengths. Name the whole group, by its term or its label."
            )
        return coefficients.padded(strengths, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupRegularizer(Regularizer):
    """Its nonsmooth term is `sum(groups.norms(weights * point)) + l1 @ abs(point)`.

    Only a parameter whose weight is zero may have bounds.
    """

    l1: Array
    weights: Array
    groups: Partition = field(metadata=_STATIC)

    @property
    def is_separable(self) -> bool:
        return False

    @property
    def is_smooth(self) -> bool:
        return not self.in_nonsmooth_term.any()

    @property
    def blocks(self) -> np.ndarray:
        return self.groups.numbers

    def absorbing(self, other: Regularizer) -> Regularizer | None:
        if type(other) is not ElasticNetRegularizer:
            return None
        clashes = other.bounded & (self.weights > 0)
        # In a trace the bounds are not known, so they may be anywhere.
        if is_traced(other.bounded) or (other.bounded.any() and (is_traced(clashes) or clashes.any())):
            return None
        return replace(self.with_box_of(other), l1=self.l1 + other.l1)

    def nonsmooth_value(self, points: Array) -> Array:
        return self.groups.norms(self.weights * points).sum(axis=-1) + abs(points) @ self.l1

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        return self._changes(before, after).sum()

    def prox(self, point: Array, step: Array) -> Array:
        shrunk, kept, _ = self._shrinkage(point, step)
        return self.project(shrunk * kept) + 0.0  # The sum turns -0.0 into 0.0.

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        """A diagonal, plus for each group a term of rank one from the change in its radius."""
        from scipy.sparse import csr_array, diags_array

        shrunk, kept, sums = self._shrinkage(point, steps)
        numbers, duals = self.groups.numbers, self.weights * shrunk / sums
        duals *= kept > 0
        rates = self.groups.sums(duals**2 / sums)[numbers]
        radius_slopes = duals * self.weights / sums / (rates + (rates == 0))
        responses = duals * steps * self.weights / sums

        def by_group(values: np.ndarray) -> Any:
            used = np.flatnonzero(values)
            return csr_array((values[used], (used, numbers[used])), shape=(self.size, self.groups.count))

        is_free = quadratic.is_inside(shrunk * kept, self.l1, self.low, self.high)
        return diags_array(kept * is_free) + by_group(responses) @ by_group(radius_slopes).T

    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        xp, is_zero = namespace(point), self._in_zero_group(point)
        slope = gradient + self._norms_gradient(point)
        residual = quadratic.least_subgradient(point, slope, self.l1, self.low, self.high)
        # By Moreau's identity, the proximal map is what a projection on the subdifferential leaves over.
        shrunk, kept, _ = self._shrinkage(xp.where(is_zero, gradient, 0), 1)
        return xp.where(is_zero, shrunk * kept, residual)

    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        trial = self.prox(point - gradient / stiffness, 1 / stiffness)
        move = trial - point
        changes = self.groups.sums(move * (gradient + stiffness * move / 2)) + self._changes(point, trial)
        return (-2 * changes).max(initial=0)

    @on_host
    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        model = GroupQuadratic(hessian, self.groups, self.weights, self.l1, self.low, self.high)
        return model.minimize(gradient, point)

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        xp = namespace(point)
        of_norms = self._norms_gradient(xp.where(self._in_zero_group(point), toward, point))
        return of_norms + self.l1 * xp.sign(xp.where(point != 0, point, toward))

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """That of the whole penalty, on the groups that are not zero."""
        numbers, gradient = self.groups.numbers, self._norms_gradient(point)
        norms = self.groups.norms(self.weights * point)[numbers]
        xp = namespace(point)
        bends = xp.diag(self.weights**2) - xp.outer(gradient, gradient) * (numbers[:, None] == numbers)
        return super().hessian(point) + bends / xp.where(norms > 0, norms, np.inf)

    def is_free(self, point: Array) -> Array:
        return quadratic.is_inside(point, self.l1, self.low, self.high) & ~self._in_zero_group(point)

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        """A group's own kink is a single point, which no box can leave out."""
        return quadratic.room(point, residual, self.l1, self.low, self.high)

    @property
    def threshold(self) -> Array:
        """Where the rest of its group has no gradient."""
        return self.weights + self.l1

    @property
    def in_nonsmooth_term(self) -> Array:
        return self.threshold > 0

    def rescaled(self, scale: Array) -> "GroupRegularizer":
        curvature = self.curvature / scale / scale  # The square of an extreme scale would overflow.
        low, high = self.low * scale, self.high * scale
        return GroupRegularizer(curvature, low, high, self.l1 / scale, self.weights / scale, self.groups)

    def take(self, indices: Array) -> "GroupRegularizer":
        return self._mapped(lambda part: part[indices], self.groups.numbers[indices])

    def tiled(self, count: int) -> "GroupRegularizer":
        labels = np.add.outer(np.arange(count) * self.groups.count, self.groups.numbers)
        return self._mapped(lambda part: namespace(part).tile(part, count), labels.ravel())

    def times(self, factor: Array) -> "GroupRegularizer":
        return replace(
            self, curvature=factor * self.curvature, l1=factor * self.l1, weights=factor * self.weights
        )

    def _mapped(self, fn: Callable[[Array], Array], labels: np.ndarray) -> "GroupRegularizer":
        curvature, low, high = fn(self.curvature), fn(self.low), fn(self.high)
        return GroupRegularizer(curvature, low, high, fn(self.l1), fn(self.weights), Partition(labels))

    def _in_zero_group(self, point: Array) -> Array:
        return (self.groups.sums(abs(self.weights * point)) == 0)[self.groups.numbers] & (self.weights > 0)

    def _norms_gradient(self, point: Array) -> Array:
        return self.weights * self.groups.normalized(self.weights * point)

    def _changes(self, before: Array, after: Array) -> Array:
        """The nonsmooth term's rise in each group."""
        of_norms = self.groups.norm_changes(self.weights * before, self.weights * (after - before))
        return of_norms + self.groups.sums(self.l1 * (abs(after) - abs(before)))

    def _shrinkage(self, point: Array, step: Array) -> tuple[Array, Array, Array]:
        """The point after the l1 term's map, the share of it that the norms' map keeps, and its denominator.

        The share is `radius / (radius + step * weight**2)`, where the radius is the group's new norm.
        """
        xp, is_grouped = namespace(point), self.weights > 0
        shrunk = xp.sign(point) * xp.maximum(abs(point) - step * self.l1, 0)
        poles = xp.where(is_grouped, step * self.weights * self.weights, 1)
        radii = _secular_roots(self.groups, self.weights * shrunk, poles)[self.groups.numbers]
        return shrunk, xp.where(is_grouped, radii / (radii + poles), 1), radii + poles


def _secular_roots(groups: Partition, values: Array, poles: Array) -> Array:
    """For each group, the least radius from zero on at which `norm(values / (radius + poles)) <= 1`.

    The norm's reciprocal is concave, so Newton's method on it rises to the root (Moré and Sorensen, 1983).
    """
    xp = namespace(values)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        radii, _, count = state
        sums = radii[groups.numbers] + poles
        norms = groups.norms(values / sums)
        is_short = norms > 1 + _SECULAR_ROUNDING * epsilon(values)
        directions = values / sums / xp.where(is_short, norms, 1)[groups.numbers]
        rates = xp.where(is_short, groups.sums(directions**2 / sums), 1)
        return radii + xp.where(is_short, (norms - 1) / rates, 0), is_short.any(), count + 1

    first = xp.zeros(groups.count, values.dtype), xp.asarray(True), xp.asarray(0)
    return while_loop(lambda state: state[1] & (state[2] < _MOST_SECULAR_STEPS), improve, first)[0]
