"""The methods of a fit that say how sure it is."""

from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.errors import ConvergenceWarning, warn
from jaxreg.inference.analysis import Analysis
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.diagnostics.influence import Influence, measure_influence
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.predictions import intervals
from jaxreg.inference.random_effects import new_level_variances
from jaxreg.inference.reports.hiding import hidden_terms, shown_among
from jaxreg.inference.reports.report import name_columns, summarize
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.smooths import is_smoothed, with_smooths, with_smooths_spelled
from jaxreg.inference.testing.hypotheses import WaldTest, restrictions
from jaxreg.inference.wald_methods import WaldMethods
from jaxreg.inputs import frames, sources


class Errors(WaldMethods):
    """Standard errors, intervals, tests and measures of fit. Nothing is computed until it is asked for."""

    def stderr(
        self: Any, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> np.ndarray:
        """The standard error of each of `params`; NaN for one that is aliased, or is a cluster's own mean.

        Args:
            kind: `"classical"`, `"sandwich"`, `"HC0"` to `"HC3"`, `"cluster"`, or `"HAC"` for Newey and
                West's. By default, classical for unweighted squared, logistic, probit, gamma and Tweedie
                loss, for ordinal, Tobit and Weibull loss, and multinomial loss on labels, and otherwise the
                sandwich. A vector loss has no HC2 or HC3.
            groups: For clustered errors, one label per row, or a column's name. A list of those, such as
                `["firm", "year"]`, clusters in several ways at once.
            times: For HAC errors, a number or a date for each row, or a column's name. By default the rows
                are in order of time. Rows of one time are summed, and gaps are closed.
            lags: For HAC errors, how many times apart two rows may be related. By default, about 1.3 times
                the square root of the number of times.

        Raises:
            ValueError: No errors are valid, as under an l1 penalty or on a bound; or this kind needs the
                rows, and they have changed or were not saved.

        >>> import jaxreg
        >>> fit = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10])
        >>> fit.stderr().round(3), fit.stderr("HC0").round(3)
        (array([0.766, 0.231]), array([0.459, 0.147]))
        """
        return self._estimates(kind, groups, times, lags, for_tests=False).errors.reshape(self.params.shape)

    def wald_test(
        self: Any,
        hypothesis: Any,
        value: Any = 0,
        *,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
    ) -> WaldTest:
        """Test several linear restrictions at once.

        Args:
            hypothesis: A parameter's name, a categorical term (all its levels), a smooth, or a list of
                those; equations, as in `"a = b, c = 1"`; a mapping from names to their factors in one sum;
                or a matrix whose columns follow `params.ravel()`. With classes, `"x"` is a column's parameter
                in every class, and `"oak:x"` that in one.
            value: What each is supposed to equal.

        >>> import jaxreg
        >>> print(jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).wald_test("x0", 2))
        F(1, 3) = 0.75, p = 0.45
        """
        return self._estimates(kind, groups, times, lags).wald(
            *restrictions(with_smooths_spelled(self, hypothesis), value, self.flat_names, self.names)
        )

    def summary(
        self: Any,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        hide: Any = None,
    ) -> Summary:
        """The coefficients with their errors, tests and intervals, or the reason that there are none.

        Under a logit or log link it adds odds, rate or mean ratios. `hide` is a parameter or a term whose
        rows are left out, or a list of those.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).summary("HC3").facts["Standard errors"]
        'HC3'
        """
        try:
            estimates = self._estimates(kind, groups, times, lags, quiet=True)
        except NoErrorsError as error:
            estimates = str(error)
        return with_smooths(summarize(self, estimates, self._analysis, level), self).hiding(hide)

    def plot_coefficients(
        self: Any,
        ax: Any = None,
        *,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        hide: Any = None,
    ) -> Any:
        """`coef` with its confidence intervals, where they are valid. `hide` is as in `summary`.

        Smooths and random effects are left to `plot_smooths`.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).plot_coefficients(ax).get_xlabel()
        'coefficient, with its 95% interval'
        """
        from jaxreg.plots import diagnostics

        hidden = hidden_terms(hide, name_columns(self))
        shown = (shown_among(self.flat_names, hidden) & ~is_smoothed(self)).reshape(self.params.shape)
        if self.coef.size:
            shown &= self.is_coef
        names = list(compress(self.flat_names, shown.ravel()))
        try:
            ends = self.conf_int(kind, groups, times=times, lags=lags, level=level)[shown]
            label = f"coefficient, with its {100 * level:g}% interval"
        except NoErrorsError:
            ends, label = None, "coefficient (no interval is valid)"
        return diagnostics.coefficients(names, self.params[shown], ends, label, ax)

    @property
    def deviance(self: Any) -> float | None:
        """Twice the total loss above that of perfect predictions. None where the loss is no likelihood.

        >>> import jaxreg
        >>> fit = jaxreg.fit([1, 2, 3, 4], [1, 0, 4, 6], loss=jaxreg.losses.poisson)
        >>> round(fit.deviance, 3), round(fit.pseudo_r2, 3)
        (3.246, 0.686)
        """
        return self._analysis.goodness.deviance

    @property
    def pseudo_r2(self: Any) -> float | None:
        """The share of the deviance that the columns explain, which for labels is McFadden's."""
        return self._analysis.goodness.pseudo_r2

    @property
    def log_likelihood(self: Any) -> float | None:
        """With all its constants. None under a penalty, on a bound, or where the loss is no likelihood.

        >>> import jaxreg
        >>> fit = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10])
        >>> round(fit.log_likelihood, 3), round(fit.aic, 3), round(fit.bic, 3)
        (-4.246, 12.492, 11.711)
        """
        return self._analysis.goodness.log_likelihood

    @property
    def aic(self: Any) -> float | None:
        """`2 k - 2 log_likelihood`, for `k` independent parameters."""
        return self._criterion(2)

    @property
    def bic(self: Any) -> float | None:
        """`log(n_rows) k - 2 log_likelihood`."""
        return self._criterion(float(np.log(self.n_rows)))

    @cached_property
    def _analysis(self) -> Analysis:
        return Analysis(self)

    @property
    def _estimates_shape(self: Any) -> tuple[int, ...]:
        return self.params.shape

    def _criterion(self: Any, price: float) -> float | None:
        found = self._analysis.goodness
        return None if found.log_likelihood is None else price * found.n_free - 2 * found.log_likelihood

    def _estimates(
        self: Any,
        kind: str | None,
        groups: Any,
        times: Any = None,
        lags: int | None = None,
        *,
        quiet: bool = False,
        for_tests: bool = True,
    ) -> Estimates:
        covariance = self._analysis.covariance(kind, groups, times, lags, for_tests)
        if not quiet and not self.converged:
            warn("Standard errors hold at the minimum, and this fit did not converge.", ConvergenceWarning)
        params, working = self.params.ravel(), self.working_params.ravel()
        n_alike = len(np.atleast_2d(self.params))
        return Estimates(params, working, self.basis, self._analysis.span, covariance, n_alike)


class ScalarErrors(Errors):
    """What has a meaning only where a row's prediction is one number."""

    def predict_interval(
        self: Any,
        X: Any,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        mean: bool = False,
        offset: Any = None,
        weights: Any = None,
    ) -> np.ndarray:
        """A row `(low, high)` for each row of `X`, in which a new target falls with probability `level`.

        Args:
            mean: Give the confidence interval of `predict(X)` instead. That is what a binary target
                always gets.
            offset: As in `predict`.
            weights: The new rows' precisions, on the scale of the fit's weights, or a column's name. By
                default, the column that weighted the fit, if `X` has it; otherwise the new rows are like
                the fitted ones.

        >>> import jaxreg
        >>> fit = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10])
        >>> fit.predict_interval([3]).round(2), fit.predict_interval([3], mean=True).round(2)
        (array([[4.45, 9.55]]), array([[5.96, 8.04]]))
        """
        estimates, (x, linear) = self._estimates(kind, groups, times, lags), self.linear(X, offset)
        is_of_mean = mean or self.loss.is_binary
        weights = None if is_of_mean else self._new_weights(X, weights, len(linear))
        return intervals.around_predictions(
            self._analysis, estimates, x, linear, level, is_of_mean, weights, new_level_variances(self, X)
        )

    def influence(self: Any) -> Influence:
        """Each row's leverage, studentised residual and Cook's distance.

        >>> import jaxreg
        >>> found = jaxreg.fit([1, 2, 3, 4, 10], [3, 5, 8, 9, 10]).influence()
        >>> int(found.rows[found.cooks_distance.argmax()])
        4
        """
        if self._analysis.refusal:
            raise NoErrorsError(f"Influence is measured in standard errors. {self._analysis.refusal}")
        found = self._analysis.computed("influence", measure_influence)
        kept = self.data.source and self.data.kept
        return found if kept is None else found._replace(rows=kept[found.rows])

    @property
    def r2(self: Any) -> float:
        """The share of the target's weighted variance that `predict` explains on the fitted rows.

        For a model with no constant and no link, it is the share of the target's squares.

        >>> import jaxreg
        >>> fit = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10])
        >>> round(fit.r2, 4), round(fit.adjusted_r2, 4)
        (0.9529, 0.9373)
        """
        return self._analysis.goodness.r2

    @property
    def adjusted_r2(self: Any) -> float | None:
        """`r2` less what the columns would explain by chance. None but for plain least squares."""
        n_free, constant = self._analysis.goodness.n_free, self._analysis.goodness.constant
        if not self.loss.is_squared or n_free is None or n_free >= self.n_rows:
            return None
        return 1 - (1 - self.r2) * (self.n_rows - constant) / (self.n_rows - n_free)

    def _new_weights(self, X: Any, weights: Any, count: int) -> np.ndarray | None:
        """The weights of new rows; None where they have none."""
        sheet, weighting = frames.Sheet(X) if frames.is_frame(X) else None, self._analysis.weighting
        if weights is None and sheet is not None and weighting and weighting.column in sheet.names:
            weights = weighting.column
        if weights is None:
            return None
        if not isinstance(weights, str) and np.ndim(weights) == 0:
            weights = np.full(count, weights)
        check_aligned({"X": X, "weights": weights})
        weights = sources.per_row(sheet, weights, "weights", count)
        intervals.check_new_weights(weights)
        return weights
