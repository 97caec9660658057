"""What `fit_curve` returns."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import constraints
from jaxreg.alignment import check_aligned
from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.errors import RankWarning, listed
from jaxreg.fitting import metrics
from jaxreg.fitting.base import Result
from jaxreg.fitting.curves import figure
from jaxreg.fitting.curves.probes import Probes, are_close
from jaxreg.fitting.curves.setup import CurveData, for_each_target, model_input, precisions
from jaxreg.fitting.estimation import TreeEstimation
from jaxreg.fitting.linear.fit import fit
from jaxreg.fitting.parameters import Unknowns, named_leaves
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inference.analysis import Analysis, bound_refusal
from jaxreg.inference.covariance import ErrorOptions, NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.likelihoods.active_set import ActiveSet
from jaxreg.inference.meat.relations import ways_of
from jaxreg.inference.predictions import intervals
from jaxreg.inference.reports.report import measures_of
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.wald_methods import WaldMethods
from jaxreg.inputs.missing import Dropped
from jaxreg.losses import Loss, as_loss
from jaxreg.objectives.curve import CurveProblem, jacobian
from jaxreg.objectives.indexing import check_indices
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.saving import curves as saved_curves
from jaxreg.saving import files
from jaxreg.tracing import trace

_SHARED_FACTS = ("Log-likelihood", "Residual s.d.", "Chi-squared", "Dispersion", "Standard errors")
"""The lines of the linearised fit's summary that hold for the curve too."""
_SHARED_MEASURES = ("log_likelihood", "aic", "bic")


class SolvedCurve(NamedTuple):
    """The result of `fit_curve` under `jit`, `vmap` or `grad`, a pytree.

    >>> import jaxreg
    >>> slopes = jax.vmap(lambda y: jaxreg.fit_curve(lambda a, x: a * x, [1, 2], y, 1.0))
    >>> solved = slopes(jnp.array([[2.0, 4.0], [3.0, 6.0]]))
    >>> [round(float(slope), 3) for slope in solved.params], solved.converged.tolist()
    ([2.0, 3.0], [True, True])
    """

    params: Any
    """In the structure of the start; NaN where the data or the model is not finite."""
    value: Array
    """The weighted mean loss at `params`."""
    converged: Array
    """Whether the optimality test passed."""
    errors: Any
    """What `stderr` returns; None unless the loss is squared."""
    multipliers: tuple[Array, ...] = ()
    """As on the host."""

    def stderr(self) -> Any:
        """For squared loss, the errors that `CurveFit.stderr` gives by default; NaN where that would raise.

        >>> import jaxreg
        >>> slopes = jax.vmap(lambda y: jaxreg.fit_curve(lambda a, x: a * x, [1, 2], y, 1.0))
        >>> round(float(slopes(jnp.array([[2.0, 4.0], [4.0, 3.0]])).stderr()[1]), 3)
        1.0
        """
        if self.errors is None:
            raise ValueError("Under jit, vmap or grad there are standard errors for squared loss only.")
        return self.errors


@dataclass(frozen=True, eq=False, repr=False)
class CurveFit(TreeEstimation, WaldMethods, Result):
    """A fitted curve. Its numbers are NumPy float64, and its errors are those of the model linearised there.

    `params` has the structure of the start, and `value` is the weighted mean loss.

    >>> import jaxreg
    >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
    >>> line.params.round(9), line.stderr().round(3), line.predict([10]).round(9)
    (array([1.6, 1.8]), array([0.766, 0.231]), array([19.6]))
    """

    model: Callable[[Any, Any], Array]
    """The function that was fitted, with the variables that it reads as they were then."""
    loss: Loss
    """As it was minimised: for `huber()`, with the estimated threshold in `loss.parameters`."""
    data: CurveData
    """:meta private:"""
    problem: InitVar[CurveProblem | None]
    """:meta private:"""
    multipliers: tuple[np.ndarray, ...] = ()
    """For each constraint, its rows' Lagrange multipliers: how fast `value` falls as a row's limit rises."""
    active: ActiveSet | None = None
    """None without constraints.

    :meta private:
    """

    def __post_init__(self, problem: CurveProblem | None) -> None:
        if problem is not None:
            vars(self)["_problem"] = problem

    @property
    def names(self) -> list[str]:
        """The parameters that are not fixed: the rows of `covariance`, `conf_int` and `summary`."""
        return self.data.unknowns.names

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `y`."""
        return self.data.y.shape

    @property
    def dropped(self) -> Dropped:
        """The rows that `missing="drop"` left out, whole or in part."""
        return self.data.dropped or Dropped()

    @property
    def n_rows(self) -> int:
        """The targets of positive weight, each counted as often as its frequency."""
        cases = np.ones(self.data.y.size) if self.data.frequencies is None else self.data.frequencies
        return int(cases[self._weights > 0].sum())

    @property
    def residuals(self) -> np.ndarray:
        """Each target less its predicted mean; NaN where the weight is zero, or the target was dropped."""
        misses = self.data.y.ravel() - metrics.on_scale(self.loss, self._fitted, "mean")
        return np.where(self._weights > 0, misses, np.nan).reshape(self.shape)

    @property
    def r2(self) -> float:
        """The share of the targets' weighted variance that the curve explains. It can be negative.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> round(line.r2, 4)
        0.9529
        """
        used = self._weights > 0
        y, weights = self.data.y.ravel()[used], self._weights[used]
        total = weights @ (y - np.average(y, weights=weights)) ** 2
        return float(1 - weights @ self.residuals.ravel()[used] ** 2 / total) if np.ptp(y) else np.nan

    def predict(self, x: Any, scale: str = "mean") -> np.ndarray:
        """Predictions on the target's scale, or with `scale="linear"` the model's values before any link.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.predict([0, 10]).round(9)
        array([ 1.6, 19.6])
        """
        require_xla()
        check_aligned(named_leaves("x", x))
        with working():
            self._check_unchanged()
            x = model_input(x, jnp.float64)
            closed = fresh_jaxpr(lambda params: self.model(params, x), self.params)[0]
            check_indices("model", closed.jaxpr, [*closed.consts, *[None] * len(closed.jaxpr.invars)])
            return metrics.on_scale(self.loss, self._model_at(x), scale)

    def predict_interval(
        self,
        x: Any,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        mean: bool = False,
        sigma: Any = None,
        weights: Any = None,
    ) -> np.ndarray:
        """`(low, high)` along a last axis, between which each new target falls with probability `level`.

        Args:
            mean: Give the confidence interval of `predict(x)` instead.
            sigma: After a fit with `sigma`, the new targets' standard deviations.
            weights: The new targets' precisions, on the scale of the fit's weights. Without either, they
                have the mean variance of the fitted ones.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.predict_interval([3]).round(2), line.predict_interval([3], mean=True).round(2)
        (array([[4.45, 9.55]]), array([[5.96, 8.04]]))
        """
        check_aligned(named_leaves("x", x) | {"sigma": sigma, "weights": weights})
        estimates, linear = self._estimates(kind, groups, times, lags), self.predict(x, scale="linear")
        ends = intervals.around_predictions(
            self._linearized._analysis,
            estimates,
            self._jacobian(x),
            linear.ravel(),
            level,
            mean or self.loss.is_binary,
            self._new_weights(sigma, weights, linear),
        )
        return ends.reshape(*linear.shape, 2)

    def plot(
        self,
        ax: Any = None,
        *,
        along: str | None = None,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
    ) -> Any:
        """The curve among its targets, with the bands of its mean and of new targets where they are valid.

        With several inputs, it draws the targets against their fitted values, as `Fit.plot` does; or `along`
        one that is named, with the others at their medians.

        >>> import jaxreg, matplotlib.figure
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.plot(matplotlib.figure.Figure().subplots()).get_legend_handles_labels()[1]
        ['95% of new targets', '95% interval of the fit', 'fit']
        """
        return figure.draw(self, ax, along, ErrorOptions(kind, groups, times, lags), level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as a JSON file. It holds no code, so `jaxreg.load` takes the model again.

        >>> import jaxreg, tempfile
        >>> def power(p, x):
        ...     return p["a"] * x ** p["b"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreg.fit_curve(power, [1, 2, 3], [2, 8, 18], {"a": 1, "b": 1}).save(f"{folder}/power.json")
        ...     jaxreg.load(f"{folder}/power.json", model=power).predict([10]).round(6)
        array([200.])
        """
        linearized = None if self._refusal else self._linearized
        files.write(path, saved_curves.to_record(self, self._probes, linearized, self._refusal))

    def stderr(
        self, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> Any:
        """Standard errors in the structure of `params`, of the kinds that `Fit.stderr` has.

        A fixed parameter has 0, and one that the data does not determine has NaN. A fit that ends on a
        bound, or that did not converge, raises `NoErrorsError`.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.stderr().round(3)
        array([0.766, 0.231])
        """
        errors = self._estimates(kind, groups, times, lags, for_tests=False).errors
        return self._unknowns.params(errors, 0)

    def conf_int(
        self,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
    ) -> np.ndarray:
        """A row `(low, high)` for each of `names`.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.conf_int(level=0.9)[1].round(2)
        array([1.26, 2.34])
        """
        return self._estimates(kind, groups, times, lags).intervals(level)

    def summary(
        self,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        hide: Any = None,
    ) -> Summary:
        """A table of the parameters in `names`, with their errors and intervals, or the reason for none.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> "params[1]" in str(line.summary())
        True
        """
        title, facts = f"{self.loss} loss", {"Rows": f"{self.n_rows:,}"}
        notes = [str(self.dropped)] if self.dropped else []
        facts["R squared"] = f"{self.r2:z.4f}"
        if not self.loss.is_squared:
            facts["Objective"] = f"{self.value:.6g}"
        if refusal := self._refusal:
            columns: dict[str, Any] = {"name": self.names, "estimate": self._point}
            linear = Summary(title, {}, columns, [refusal], level, "t", warnings=(refusal,))
        else:
            linear = self._linearized_for(groups, times).summary(
                kind, groups, times=times, lags=lags, level=level
            )
        facts |= {name: text for name, text in linear.facts.items() if name in _SHARED_FACTS}
        measures = {key: value for key, value in linear.measures.items() if key in _SHARED_MEASURES}
        return replace(
            linear,
            title=title,
            facts=facts,
            table={key: column for key, column in linear.table.items() if not key.startswith("ratio")},
            notes=notes + linear.notes,
            ratio=None,
            measures=measures_of(self, "r2") | measures,
            target="",
            loss=str(self.loss),
        ).hiding(hide)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        dropped = f" ({len(self.dropped)} dropped)" if self.dropped else ""
        return (
            f"CurveFit({self.loss}, {math.prod(self.shape)} points{dropped}, {state}: {self._shown_params})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A traced model cannot be pickled, so it is traced again when it is needed."""
        state = {name: part for name, part in vars(self).items() if not name.startswith("_")}
        return state | {"_fitted": self._fitted}

    @property
    def _unknowns(self) -> Unknowns:
        return self.data.unknowns

    def _estimates(
        self, kind: str | None, groups: Any, times: Any, lags: int | None, *, for_tests: bool = True
    ) -> Estimates:
        return self._linearized_for(groups, times)._estimates(kind, groups, times, lags, for_tests=for_tests)

    @property
    def _weights(self) -> np.ndarray:
        total = self.data.total_weights
        return np.ones(self.data.y.size) if total is None else total

    @cached_property
    def _problem(self) -> CurveProblem:
        require_xla()
        with working():
            self._check_unchanged()
            return self.data.problem_of(self.model, as_loss(self.loss))[0]

    @cached_property
    def _fitted(self) -> np.ndarray:
        """The model's values on the fitted rows, flat."""
        with working():
            return self._problem.predict(self._point)

    def _model_at(self, x: Any) -> np.ndarray:
        return np.array(self.model(*jax.tree.map(jnp.asarray, (self.params, x))))

    def _jacobian(self, x: Any) -> np.ndarray:
        """A row of the model's derivatives for each of its values at `x`."""
        with working():
            x = model_input(x, jnp.float64)
            held = jnp.asarray(self.data.unknowns.start)
            _, rows = jacobian(lambda point: self.model(self._unknowns.params(point, held), x), self._point)
            return rows

    def _new_weights(self, sigma: Any, weights: Any, like: np.ndarray) -> np.ndarray | None:
        """Flat, for new targets of the shape of `like`."""
        if sigma is not None and (weights is not None or not self.data.has_sigma):
            raise ValueError("sigma is for a curve that was fitted with sigma, in place of weights.")
        if sigma is not None:
            return precisions(for_each_target("sigma", sigma, like))
        if weights is None:
            return None
        if np.ndim(weights) == 0:
            weights = np.full(like.shape, weights)
        weights = for_each_target("weights", weights, like)
        intervals.check_new_weights(weights)
        return weights

    @property
    def _probes(self) -> Probes:
        require_xla()
        with working():
            self._check_unchanged()
            return Probes.of(self.model, self.params, self.data, self._weights > 0)

    def _check_unchanged(self) -> None:
        """A snapshot of the model shares classes, modules and large arrays with it, and those can change."""
        # A trace takes no longer for many rows. The model runs on them only if it differs from the last.
        program, constants = trace(self.model, self.params, self.data.x)
        checked, old_constants = vars(self).get("_checked", (None, ()))
        if program == checked and all(map(_is_same, constants, old_constants)):
            return
        used = self._weights > 0
        then, now = self._fitted[used], self._model_at(self.data.x).ravel()[used]
        if not are_close(then, now):
            raise ValueError(
                "The model no longer gives its fitted values: something that it reads has changed since the "
                "fit. Restore that, or fit again."
            )
        vars(self)["_checked"] = program, [np.array(c) if isinstance(c, np.ndarray) else c for c in constants]

    @property
    def _refusal(self) -> str | None:
        """Why no kind of standard error is valid, if so."""
        if not self.converged:
            return f"Standard errors hold only at a minimum. {self.message}"
        way_out = "if the value is known, hold it with fixed="
        if refusal := bound_refusal(self._problem.penalty, self._point, self.names, way_out):
            return refusal
        if self.active is not None and (held := list(compress(self.names, self.active.on_limit))):
            return (
                f"An inequality holds {listed(held)}, so no standard errors are valid: an estimate on a "
                "limit is not normally distributed. Relax it, or make it an equality."
            )
        return None

    def _linearized_for(self, groups: Any, times: Any = None) -> Fit:
        """The linear fit has no pandas indexes of its own, so these are checked here."""
        for way in ways_of(groups, self.data.y.size):
            check_aligned({"groups": way}, self.data.indexes)
        check_aligned({"times": times}, self.data.indexes)
        return self._linearized

    @property
    def _linearized_equalities(self) -> list[Any]:
        if self.active is None or not len(rows := self.active.equalities):
            return []
        return [constraints.linear(rows, rows @ self._point, rows @ self._point)]

    @cached_property
    def _linearized(self) -> Fit:
        """The linear fit on the Jacobian's columns, which has the same minimum."""
        if self._refusal:
            raise NoErrorsError(self._refusal)
        with working(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RankWarning)
            design, y, _, predictions = self._problem.table(self._point)
            linear = fit(
                dict(zip(self.names, design, strict=True)),
                y,
                loss=self.loss,
                weights=self.data.weights,
                frequencies=self.data.frequencies,
                offset=predictions - self._point @ design,
                start=self._point,
                constraints=self._linearized_equalities,
                intercept=False,
                distributed=False,
            )
            vars(linear)["_analysis"] = Analysis(linear, self.data.has_sigma)
        return linear


def _is_same(new: Array, old: Array) -> bool:
    """JAX's arrays cannot change, so for them identity will do."""
    return new is old or (isinstance(new, np.ndarray) and np.array_equal(new, old, equal_nan=True))
