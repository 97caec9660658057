"""Post-estimation for linear fits: marginal effects, tests between models, and profiles."""

from typing import Any

import numpy as np

from jaxreg.fitting.estimation import LinearEstimation
from jaxreg.fitting.results import comparisons
from jaxreg.fitting.results.effects import average_effects
from jaxreg.inference import Errors
from jaxreg.inference.covariance import ErrorOptions
from jaxreg.inference.predictions.quantities import Quantities
from jaxreg.inference.testing.anova import Anova
from jaxreg.inference.testing.hypotheses import parameters_named
from jaxreg.inference.testing.likelihood_ratio import LikelihoodRatioTest
from jaxreg.inference.testing.profiles import is_profile


class PostEstimation(LinearEstimation, Errors):
    """For `Fit` and `VectorFit`."""

    @property
    def _absorbed_inputs(self) -> set[str]:
        """They have no `effects`, since their own parts of the prediction have no errors."""
        return set()

    def effects(
        self: Any,
        X: Any = None,
        *,
        by: Any = None,
        variables: Any = None,
        scale: str = "mean",
        weights: Any = None,
        offset: Any = None,
    ) -> Quantities:
        """The average marginal effect of each original variable on `predict`, with delta-method errors.

        A number's effect is its slope, through all transforms, interactions and the link. A category or a
        boolean has a contrast of each level with the reference. Rows are averaged with their weights.

        Args:
            X: The rows to average over, as for `predict`. By default, the fitted ones.
            by: A column's name, a list of them, or one label per row: average within each group.
            variables: The names of some of the variables.
            scale: `"linear"` gives the effects before the link.
            weights: Those of `X`.
            offset: That of `X`.

        >>> import jaxreg
        >>> effects = jaxreg.fit("y ~ x + I(x**2)", {"x": [0, 1, 2, 3], "y": [1, 1, 5, 9]}).effects()
        >>> effects.names, effects.params.round(3), effects.stderr().round(3)
        (['x'], array([2.8]), array([0.4]))
        """
        return average_effects(self, X, by, variables, scale, weights, offset)

    def lr_test(
        self: Any,
        smaller: Any,
        *,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
    ) -> LikelihoodRatioTest:
        """Test a smaller model, which this one contains, by the ratio of their likelihoods.

        It is an F test where the dispersion is estimated, as for least squares. With weights, a loss of your
        own, or counts that vary more than their loss says, the ratio is scaled by the sandwich.

        Args:
            kind: `"classical"` for the textbook's test in every case. Any other kind of errors, and
                `groups`, scale the ratio by those errors.

        Raises:
            ValueError: The columns are not nested; the rows, weights, offsets or losses differ; or a fit
                has a penalty.

        >>> import jaxreg
        >>> frame = {"x": [1, 2, 3, 4], "y": [1, 0, 4, 6]}
        >>> fits = [jaxreg.fit(formula, frame, loss=jaxreg.losses.poisson) for formula in ("y ~ x", "y ~ 1")]
        >>> print(fits[0].lr_test(fits[1]))
        chi2(1) = 7.0898, p = 0.00775
        """
        if not isinstance(smaller, PostEstimation):
            raise TypeError(f"smaller must be one result of jaxreg.fit, not {type(smaller).__name__}.")
        return comparisons.ratio_test(self, smaller, ErrorOptions(kind, groups, times, lags))

    def anova(
        self: Any, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> Anova:
        """`lr_test` of each term, after all others but those that contain it. That is known as type II.

        So in `a * b`, `a` is tested by `a + b` against `b`. The order of the terms does not matter.

        >>> import jaxreg
        >>> frame = {"g": list("aabbcc"), "y": [1, 2, 4, 6, 5, 9]}
        >>> jaxreg.fit("y ~ g", frame).anova().p_value.round(3)
        array([0.127])
        """
        return comparisons.term_tests(self, ErrorOptions(kind, groups, times, lags))

    def conf_int(
        self: Any,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        method: str = "wald",
        names: Any = None,
    ) -> np.ndarray:
        """`(low, high)` for each of `params`, along a last axis.

        Args:
            method: `"wald"` reaches as many standard errors to each side. `"profile"` gives the values that
                `lr_test` would not reject, by about ten refits for each parameter.
            names: Some parameters or terms. Their rows keep the order of the fit's own.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).conf_int()[1].round(2)
        array([1.07, 2.53])
        >>> counts = jaxreg.fit({"dose": [1, 2, 3, 4]}, [1, 0, 4, 6], loss=jaxreg.losses.poisson)
        >>> counts.conf_int(method="profile", names="dose").round(2)
        array([[0.2 , 1.59]])
        """
        chosen = np.arange(self.params.size)
        if names is not None:
            chosen = parameters_named(names, self.flat_names, self.names)
        if is_profile(method):
            ends = comparisons.profile_intervals(self, chosen, level, ErrorOptions(kind, groups, times, lags))
        else:
            ends = self._estimates(kind, groups, times, lags).intervals(level)[chosen]
        return ends.reshape(*self.params.shape, 2) if names is None else ends
