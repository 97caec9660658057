"""What `fit_likelihood` returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.fitting.base import Result
from jaxreg.fitting.estimation import TreeEstimation
from jaxreg.fitting.functions.limits import active_set, free_box
from jaxreg.fitting.functions.result import Minimized
from jaxreg.fitting.likelihoods.profiles import LikelihoodProfile
from jaxreg.fitting.likelihoods.setup import LogLikelihood
from jaxreg.fitting.parameters import Unknowns
from jaxreg.inference.covariance import NoErrorsError, checked_kind
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.likelihoods.active_set import ActiveSet
from jaxreg.inference.likelihoods.information import Information
from jaxreg.inference.likelihoods.observed import Observed
from jaxreg.inference.meat.dependence import Clusters, Dependence, Series
from jaxreg.inference.meat.relations import ways_of
from jaxreg.inference.reference import Reference
from jaxreg.inference.reports.report import error_columns, likelihood_fact, measures_of
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.testing.hypotheses import WaldTest, restrictions
from jaxreg.inference.testing.likelihood_ratio import LikelihoodRatioTest, Maximum, likelihood_ratio
from jaxreg.inference.testing.profiles import is_profile, profile_interval, warn_of_failed_refit
from jaxreg.inference.wald_methods import WaldMethods
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla

_MOST_PARAMETERS = 5000  # Several matrices over all parameters are held at once, of 200 MB each.
_FEW_CLUSTERS = 30  # Below this, t on one less than their number is known to cover too seldom.
_FEW_ROWS = 20  # For each parameter. On half as many, a normal sample's 95% intervals cover 90% of the time.
_PENALIZED = "A penalty has moved the estimates off the likelihood's maximum, where errors and tests hold."
_KINKED = "The log-likelihood has kinks, so its Hessian says little of the errors."


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodFit(TreeEstimation, WaldMethods, Result):
    """A maximum-likelihood fit. Its numbers are NumPy float64, and its errors are computed when asked for.

    `params` has the structure of the start, and `value` is the negative log-likelihood plus any penalty.

    >>> import jaxreg
    >>> from jax.scipy.stats import norm
    >>> fit = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],))
    >>> fit.params.round(3), round(fit.log_likelihood, 3), round(fit.aic, 3), round(fit.bic, 3)
    (array([4.  , 2.55]), -9.419, 22.839, 21.611)
    """

    log_likelihood: float
    """The sum of the log densities at `params`."""
    multipliers: tuple[np.ndarray, ...]
    """For each constraint, its rows' Lagrange multipliers: how fast `value` falls as a row's limit rises."""
    aux: Any
    """With `has_aux`, the density's second result at `params`."""
    likelihood: LogLikelihood
    """:meta private:"""
    active: ActiveSet
    """:meta private:"""
    is_penalized: bool
    """:meta private:"""

    @classmethod
    def of(cls, likelihood: LogLikelihood, found: Minimized, is_penalized: bool) -> "LikelihoodFit":
        """:meta private:"""
        assert found.posed is not None
        point = likelihood.unknowns.layout.flat(found.params)[likelihood.unknowns.free]
        log_likelihood = likelihood.total(point) if is_penalized else -found.value
        message = "Converged to a local maximum." if found.converged else found.message
        fit = cls(
            found.params,
            found.value,
            found.converged,
            message,
            found.history,
            log_likelihood,
            found.multipliers,
            found.aux,
            likelihood.kept(),
            active_set(found.posed, point, found.multipliers),
            is_penalized,
        )
        return replace(fit, message=f"{message} {fit._limit_note}") if fit.on_bound else fit

    @property
    def names(self) -> list[str]:
        """The parameters that are not fixed: the rows of `covariance`, `conf_int` and `summary`."""
        return self.likelihood.unknowns.names

    @property
    def n_rows(self) -> int | None:
        """None if the density returns only the total."""
        return self.likelihood.n_rows

    @property
    def on_bound(self) -> list[str]:
        """The parameters that a bound or an inequality holds."""
        return list(compress(self.names, self.active.on_limit))

    @property
    def unidentified(self) -> list[str]:
        """The parameters of which other values fit as well; none if the fit has no errors at all."""
        return [] if self._refusal else list(compress(self.names, self._information.unidentified))

    @property
    def aic(self) -> float | None:
        """`2 k - 2 log_likelihood`, for `k` independent parameters. None where there are no errors."""
        return self._criterion(2)

    @property
    def bic(self) -> float | None:
        """`log(n_rows) k - 2 log_likelihood`. None where `aic` or `n_rows` is."""
        return None if self.n_rows is None else self._criterion(float(np.log(self.n_rows)))

    def stderr(
        self, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> Any:
        """Standard errors in the structure of `params`: 0 if fixed, and NaN if `on_bound` or `unidentified`.

        Args:
            kind: `"classical"`, the default, is the inverse of the observed information. `"sandwich"`, or
                `"HC0"`, holds even if the density is wrong; `"HC1"` is that times `n / (n - k)`.
            groups: For clustered errors, one label per row; or a list of such arrays, for several ways.
            times: For `"HAC"` errors, as in `Fit.stderr`; so is `lags`.

        Raises:
            NoErrorsError: The fit did not converge, or has a penalty.

        >>> import jaxreg
        >>> from jax.scipy.stats import norm
        >>> fit = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],))
        >>> fit.stderr().round(3), fit.stderr("sandwich").round(3)
        (array([1.275, 0.901]), array([1.275, 0.637]))
        """
        return self.likelihood.unknowns.params(self._estimates(kind, groups, times, lags).errors, 0)

    def conf_int(
        self,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        method: str = "wald",
        names: Any = None,
    ) -> np.ndarray:
        """A row `(low, high)` for each of `names`.

        Args:
            method: `"wald"` reaches as many standard errors to each side. `"profile"` gives the values that
                a likelihood-ratio test does not reject, by about ten refits for each parameter.
            names: Some of the parameters, as in `fixed`. Their rows keep the order of the fit's `names`.

        >>> import jaxreg
        >>> from jax.scipy.stats import norm
        >>> fit = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],))
        >>> fit.conf_int(names=[1]).round(2), fit.conf_int(names=[1], method="profile").round(2)
        (array([[0.78, 4.32]]), array([[1.45, 6.25]]))
        """
        chosen = self._chosen(names)
        if not is_profile(method):
            return self._estimates(kind, groups, times, lags).intervals(level)[chosen]
        if checked_kind(kind, groups, times, lags) not in (None, "classical"):
            raise ValueError(
                "A profile takes the density to be right, so it has no sandwich, clustered or HAC kind."
            )
        return np.reshape([self._profiled(j, level) for j in chosen], (-1, 2))

    def wald_test(
        self,
        hypothesis: Any,
        value: Any = 0,
        *,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
    ) -> WaldTest:
        """Test linear restrictions on the parameters in `names`, which are written as in `Fit.wald_test`.

        >>> import jaxreg
        >>> from jax.scipy.stats import norm
        >>> fit = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],))
        >>> print(fit.wald_test("params[0]", 1))
        chi2(1) = 5.5385, p = 0.0186
        """
        matrix, values = restrictions(hypothesis, value, self.names, self.names)
        if held := list(compress(self.names, matrix.any(axis=0) & self.active.on_limit)):
            raise NoErrorsError(
                f"This hypothesis cannot be tested: a limit holds {listed(held)}. Use lr_test."
            )
        return self._estimates(kind, groups, times, lags).wald(matrix, values)

    def lr_test(self, smaller: "LikelihoodFit") -> LikelihoodRatioTest:
        """Test a smaller model, which this one contains, on the same rows.

        Raises:
            ValueError: The models are evidently not nested, or their rows differ.

        >>> import jaxreg
        >>> from jax.scipy.stats import norm
        >>> model = lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],)
        >>> print(jaxreg.fit_likelihood(*model).lr_test(jaxreg.fit_likelihood(*model, fixed=[0])))
        chi2(1) = 4.9669, p = 0.0258
        """
        if not isinstance(smaller, LikelihoodFit):
            raise TypeError(f"smaller must be a result of fit_likelihood, not {type(smaller).__name__}.")
        test = likelihood_ratio(self._maximum, smaller._maximum)
        self.likelihood.check_same_data(smaller.likelihood)
        self.likelihood.check_contains(smaller.likelihood, smaller.params)
        return test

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
        """A table of the parameters in `names`, with their errors and Wald intervals, or the reason for none.

        >>> import jaxreg
        >>> from jax.scipy.stats import norm
        >>> fit = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, *p), [0, 1], ([1, 3, 4, 8],))
        >>> fit.summary().facts
        {'Rows': '4', 'Log-likelihood': '-9.42, AIC 22.84, BIC 21.61', 'Standard errors': 'classical'}
        """
        title, table = "Maximum likelihood", {"name": self.names, "estimate": self._point}
        facts = {} if self.n_rows is None else {"Rows": f"{self.n_rows:,}"}
        facts["Log-likelihood"] = likelihood_fact(self)
        measures = measures_of(self, "log_likelihood", "aic", "bic")
        try:
            estimates = self._estimates(kind, groups, times, lags)
        except NoErrorsError as error:
            notes, statistic = [str(error)], "z"
        else:
            facts["Standard errors"] = estimates.covariance.label
            notes, statistic = self._notes(estimates), estimates.covariance.statistic
            table |= error_columns(estimates, level)
        summary = Summary(title, facts, table, notes, level, statistic, None, measures, warnings=tuple(notes))
        return summary.hiding(hide)

    def __repr__(self) -> str:
        rows = "" if self.n_rows is None else f"{self.n_rows} rows, "
        state = "converged" if self.converged else "not converged"
        shown = self._shown_params
        return f"LikelihoodFit({rows}log-likelihood {self.log_likelihood:.2f}, {state}: {shown})"

    def __getstate__(self) -> dict[str, Any]:
        """Compiled derivatives cannot be pickled, so the errors are worked out again."""
        return {name: part for name, part in vars(self).items() if not name.startswith("_")}

    @property
    def _unknowns(self) -> Unknowns:
        return self.likelihood.unknowns

    def _undetermined(self, fn: Any, values: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
        """An estimate on a limit is not normally distributed, and neither is a function of it."""
        return np.asarray(derivatives[:, self.active.on_limit].any(axis=1))

    @cached_property
    def _refusal(self) -> str | None:
        """Why no errors or tests are valid, if so."""
        try:
            _ = self._information
        except NoErrorsError as error:
            return str(error)
        return None

    @contextmanager
    def _working(self) -> Iterator[None]:
        """For work that runs the density."""
        require_xla()
        with working():
            self.likelihood.check_unchanged(self._point, self.log_likelihood)
            yield

    @cached_property
    def _observed(self) -> Observed:
        if not self.converged:
            raise NoErrorsError(f"Errors and tests hold only at a maximum. {self.message}")
        if self.is_penalized:
            raise NoErrorsError(_PENALIZED)
        if len(self.names) > _MOST_PARAMETERS:
            raise NoErrorsError(f"Errors and tests take up to {_MOST_PARAMETERS:,} parameters.")
        with self._working():
            return self.likelihood.observed(self._point, self.multipliers)

    @cached_property
    def _scores(self) -> np.ndarray:
        with self._working():
            return self.likelihood.scores(self._point)

    @cached_property
    def _information(self) -> Information:
        observed = self._observed
        if observed.is_kinked:
            observed = observed.without_hessian(None if self.n_rows is None else self._scores)
        with working():
            information = Information.of(self._point, observed, self.active)
        # A parameter without effect is the sign of an irregular point, where the Hessian may mislead.
        is_regular = observed.matters.all() or self.n_rows is None
        return information if is_regular else information.confirmed_by(self._scores)

    @property
    def _maximum(self) -> Maximum:
        return Maximum(self.log_likelihood, self._information.n_free, self.n_rows)

    def _criterion(self, price: float) -> float | None:
        return None if self._refusal else price * self._information.n_free - 2 * self.log_likelihood

    def _estimates(
        self, kind: str | None, groups: Any, times: Any, lags: int | None, *, for_tests: bool = True
    ) -> Estimates:
        """They serve tests even if they are not `for_tests`, since that costs nothing more."""
        kind = checked_kind(kind, groups, times, lags) or "classical"
        if kind in ("HC2", "HC3"):
            raise ValueError(
                f"A likelihood's rows have no leverage, and so no {kind} errors. Use 'sandwich'."
            )
        if kind != "classical" and self.n_rows is None:
            raise ValueError(f"For {kind} errors, log_density must return one value per row, not the total.")
        information, is_kinked = self._information, self._observed.is_kinked
        if is_kinked and self.n_rows is None:
            raise NoErrorsError(f"{_KINKED} Return one value per row, or use conf_int(method='profile').")
        if kind == "classical":
            return information.classical("classical, from the rows' gradients" if is_kinked else kind)
        if is_kinked:
            raise NoErrorsError(f"{_KINKED} A sandwich needs it; classical errors do not.")
        return information.sandwich(self._scores, kind, self._related(kind, groups, times, lags))

    def _related(self, kind: str, groups: Any, times: Any, lags: int | None) -> Dependence | None:
        rows = np.arange(len(self._scores))
        if kind == "HAC":
            return Series.of(rows if times is None else self.likelihood.codes(times, "times"), rows, lags)
        ways = [self.likelihood.codes(way) for way in ways_of(groups, len(rows))]
        return Clusters.of(ways) if ways else None

    def _chosen(self, names: Any) -> np.ndarray:
        """Positions among the free parameters."""
        unknowns = self.likelihood.unknowns
        if names is None:
            return np.arange(len(unknowns.free))
        return np.flatnonzero(unknowns.layout.chosen("names", names)[unknowns.free])

    def _profiled(self, j: int, level: float) -> tuple[float, float]:
        information, estimate = self._information, self._point[j]
        if information.unidentified[j]:
            return np.nan, np.nan
        if self.active.is_fixed[j]:
            return estimate, estimate
        with self._working():
            profile = LikelihoodProfile(self.likelihood.posed, self._point, self.log_likelihood, j)
            low, high = free_box(self.likelihood.posed)[:, j]
            critical = float(Reference(np.inf).critical(level))
            ends = profile_interval(profile, estimate, information.rough_errors[j], (low, high), critical)
        if not all(profile.nearest(end).converged for end in ends if np.isfinite(end)):
            warn_of_failed_refit(self.names[j], "Bounds on the other parameters can help.")
        return ends

    @property
    def _limit_note(self) -> str:
        return f"A bound or an inequality holds {listed(self.on_bound)}."

    @property
    def _unidentified_note(self) -> str:
        return f"The data does not identify {listed(self.unidentified)}: other values fit equally well."

    def _notes(self, estimates: Estimates) -> list[str]:
        """Why the table has blanks, and when to doubt its intervals."""
        notes, n_groups = [], estimates.covariance.n_groups
        if self.unidentified:
            notes.append(self._unidentified_note)
        if self.on_bound:
            way_out = "conf_int(method='profile') gives an interval"
            notes.append(f"{self._limit_note} An estimate there is not normally distributed; {way_out}.")
        blank = compress(self.names, np.isnan(estimates.errors))
        if others := [name for name in blank if name not in (*self.unidentified, *self.on_bound)]:
            notes.append(f"No errors are given for {listed(others)}: they rest on too few clusters or rows.")
        if n_groups is not None and n_groups < _FEW_CLUSTERS:
            notes.append(f"With only {n_groups} clusters, these intervals tend to be too short.")
        if self.n_rows is not None and self.n_rows < _FEW_ROWS * self._information.n_free:
            notes.append("On so few rows these intervals tend to be too short. Profile intervals do better.")
        return notes
