"""A user's log density with its data, kept as they were at the fit. Call its methods inside `working`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.alignment import Indexes, check_aligned
from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.fitting.functions.limits import free_box, whole_point
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays, is_numbers, named_leaves
from jaxreg.inference.likelihoods.observed import Observed
from jaxreg.inference.testing.likelihood_ratio import holds_other_data, tie
from jaxreg.inputs import arrays, frames
from jaxreg.inputs.categories import categories
from jaxreg.objectives.curve import jacobian
from jaxreg.objectives.derivatives import Derivatives
from jaxreg.objectives.differentiable import Differentiable
from jaxreg.objectives.rewriting import PIECEWISE
from jaxreg.penalties.constraint import Nonlinear
from jaxreg.rows.workspace import working
from jaxreg.snapshots import snapshot
from jaxreg.tracing import trace


@dataclass(frozen=True)
class LogLikelihood:
    """A point, here, holds the free parameters."""

    log_density: Callable[..., Any]
    args: tuple[Any, ...]
    has_aux: bool
    unknowns: Unknowns
    constraints: tuple[Any, ...]
    indexes: Indexes
    """Those of pandas arguments, with which `groups` must line up."""

    @classmethod
    def of(
        cls, log_density: Any, start: Any, args: Any, bounds: Any, fixed: Any, constraints: Any, has_aux: bool
    ) -> "LogLikelihood":
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, as in args=(X, y), not {type(args).__name__}.")
        indexes = check_aligned(named_leaves("args", tuple(args)))
        args = jax.tree.map(_copied, tuple(args), is_leaf=is_numbers)
        start = as_arrays("start", start)
        unknowns = Unknowns.of(Layout.of(start), start, fixed, bounds)
        if not isinstance(constraints, list | tuple):
            constraints = [] if constraints is None else [constraints]
        return cls(log_density, args, has_aux, unknowns, tuple(constraints), indexes)

    def kept(self) -> "LogLikelihood":
        """With snapshots of the user's functions."""
        constraints = tuple(
            replace(each, g=snapshot(each.g)) if isinstance(each, Nonlinear) else each
            for each in self.constraints
        )
        return replace(self, log_density=snapshot(self.log_density), constraints=constraints)

    def negative(self, params: Any, *args: Any) -> Any:
        """The objective, as `minimize` takes it."""
        result = self.log_density(params, *args)
        value = -self._densities(result).sum()
        return (value, result[1]) if self.has_aux else value

    @cached_property
    def n_rows(self) -> int | None:
        """None if the density returns only the total."""
        with working():
            (size,) = fresh_jaxpr(self._rows, self.unknowns.start[self.unknowns.free])[1].shape
        return None if size == 1 else size

    @cached_property
    def posed(self) -> Posed:
        dtype = np.dtype(np.float64)
        return Posed.of(
            self.negative, self.unknowns, self.args, dtype, np, None, self.constraints, self.has_aux
        )

    def total(self, point: np.ndarray) -> float:
        """The log-likelihood."""
        derivatives = self._derivatives(self.posed.problem.function)
        return -float(derivatives.value_and_gradient(whole_point(self.posed, point))[0])

    def scores(self, point: np.ndarray) -> np.ndarray:
        """A row for each row's gradient."""
        return jacobian(self._rows, point)[1]

    def observed(self, point: np.ndarray, multipliers: Sequence[np.ndarray]) -> Observed:
        posed, free = self.posed, self.unknowns.free
        center = whole_point(posed, point)
        function = self._with_curvature_of_constraints(center, multipliers)
        derivatives = self._derivatives(function)

        def evaluate(point: np.ndarray, vector: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            whole, direction = center.copy(), np.zeros_like(center)
            whole[free], direction[free] = point, vector
            value, gradient, product = derivatives.evaluate(whole, direction)
            return value, gradient[free], product[free]

        return Observed.at(evaluate, point, free_box(posed), bool(function.primitives & PIECEWISE))

    def codes(self, values: Any, name: str = "groups") -> np.ndarray:
        """Each row's cluster, or with the name "times" the rank of its time, as a whole number."""
        if isinstance(values, str):
            raise TypeError(f"{name} must hold one label per row; a likelihood has no columns to name.")
        check_aligned({name: values}, self.indexes)
        labels = categories(frames.column(name, values, True))
        if len(labels) != self.n_rows:
            raise ValueError(f"{name} has {len(labels)} rows, but log_density returns {self.n_rows}.")
        if labels.codes.min() < 0:
            raise ValueError(f"{name} is missing in row {labels.codes.argmin()}.")
        return labels.in_order_of_time().codes if name == "times" else labels.codes

    def check_start(self, error: ValueError) -> None:
        """If `minimize` raised this since the objective is not finite at the start, name the row."""
        if not str(error).startswith("fn returns"):
            return
        values = np.asarray(self._rows(self.posed.inside(self.unknowns.start)[self.unknowns.free]))
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            kind = "NaN" if np.isnan(values[row]) else values[row]
            place = "" if self.n_rows is None else f", in row {row}"
            raise ValueError(
                f"log_density returns {kind} at the start{place}. Check args for missing or impossible "
                "values, or start elsewhere."
            ) from None

    def check_unchanged(self, point: np.ndarray, log_likelihood: float) -> None:
        """A snapshot shares classes, modules and large arrays with the density, and those can change."""
        vars(self).pop("posed", None)
        if not abs(self.total(point) - log_likelihood) <= tie(log_likelihood):
            raise ValueError(
                "log_density no longer gives the fit's log-likelihood: something that it reads has changed "
                "since the fit. Restore that, or fit again."
            )

    def check_same_data(self, smaller: "LogLikelihood") -> None:
        """Raise if the other's `args` evidently hold other rows. What a density closes over is unseen."""
        ours, theirs = self._tables(), smaller._tables()
        if not (ours and theirs):
            return
        if len(ours[0]) == len(theirs[0]):
            is_other = holds_other_data(theirs, ours)
        else:
            is_other = self.n_rows is None or smaller.n_rows is None
        if is_other:
            raise ValueError(
                "The smaller model's args hold other data than this one's, so the two are not nested on the "
                "same rows. Pass both the same arrays, and choose among them inside log_density."
            )

    def check_contains(self, smaller: "LogLikelihood", params: Any) -> None:
        """Raise if the other is this same model, and its `params` have values that this one rules out."""
        unknowns, tables = self.unknowns, (self._tables(), smaller._tables())
        is_same_model = self.log_density == smaller.log_density and unknowns.layout == smaller.unknowns.layout
        if not (is_same_model and all(map(np.array_equal, *tables))):
            return
        low, high = unknowns.start.copy(), unknowns.start.copy()
        low[unknowns.free], high[unknowns.free] = unknowns.low, unknowns.high
        point = unknowns.layout.flat(params)
        for j in np.flatnonzero((point < low) | (point > high))[:1]:
            raise ValueError(
                f"The smaller model is not nested in this one: its {unknowns.layout.names[j]!r} is "
                f"{point[j]:.6g}, which this one's fixed or bounds rule out."
            )

    def __getstate__(self) -> dict[str, Any]:
        """A traced function cannot be pickled, so it is traced again when it is needed."""
        return {name: part for name, part in vars(self).items() if name != "posed"}

    def _densities(self, result: Any) -> Array:
        """Flat, from what the user's function returned."""
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair != self.has_aux:
            raise TypeError("log_density must return a pair (values, aux) if and only if has_aux=True.")
        values = jnp.asarray(result[0] if self.has_aux else result)
        if values.squeeze().ndim > 1 or not values.size or not jnp.issubdtype(values.dtype, jnp.floating):
            raise ValueError(
                f"log_density must return one real number per row, or the total, not {values.dtype} of shape "
                f"{values.shape}. Sum over each row's parts, and check that no column vector met a flat one."
            )
        return values.ravel()

    def _rows(self, point: Array) -> Array:
        args = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, self.args
        )
        params = self.unknowns.params(jnp.asarray(point), jnp.asarray(self.unknowns.start))
        return self._densities(self.log_density(params, *args))

    def _derivatives(self, function: Differentiable) -> Derivatives:
        return Derivatives(function, self.posed.inside(self.unknowns.start), self.posed.box)

    def _with_curvature_of_constraints(self, center: np.ndarray, multipliers: Sequence[np.ndarray]) -> Any:
        """The objective, with the Hessian of the Lagrangian: its curvature along a curved constraint."""
        objective, _, rows = self.posed.problem
        if rows is None or not any(isinstance(each, Nonlinear) for each in self.constraints):
            return objective
        weights = np.concatenate(multipliers)
        values, gradients = jacobian(rows.function, center)

        def function(point: Array) -> Array:
            return objective(point) + weights @ (rows.function(point) - values - gradients @ (point - center))

        return Differentiable(*trace(function, center))

    def _tables(self) -> list[np.ndarray]:
        """The longest arrays of `args`, which are taken to be those with the rows, as matrices."""
        found = [leaf for leaf in jax.tree.leaves(self.args) if isinstance(leaf, np.ndarray) and leaf.ndim]
        length = max(map(len, found), default=0)
        return [np.nan_to_num(leaf.reshape(length, -1) * 1.0) for leaf in found if len(leaf) == length > 1]


def _copied(leaf: Any) -> Any:
    """Data as an array of its own, in float64 unless it is whole. Anything else stays as it is."""
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    if is_key or not (np.ndim(leaf) or isinstance(leaf, np.ndarray | jax.Array)):
        return leaf
    array = arrays.numbers("args", leaf)
    return np.array(array, array.dtype if array.dtype.kind in "iub" else np.float64)
