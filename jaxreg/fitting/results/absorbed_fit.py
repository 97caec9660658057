"""`AbsorbedFit`: a `Fit` whose rows also have the effects of their levels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from jaxreg.fitting import metrics
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inference.absorbed import AbsorbedAnalysis
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.predictions.quantities import Quantities
from jaxreg.inference.reports.summary import Summary
from jaxreg.inputs import frames
from jaxreg.inputs.absorbed import has_bar, split_formula
from jaxreg.inputs.data import Data
from jaxreg.inputs.panels import AbsorbedEffects, Panel
from jaxreg.objectives import LinearProblem
from jaxreg.rows.workspace import working
from jaxreg.solvers.absorbed.identification import null_direction, with_reference_levels
from jaxreg.solvers.absorbed.solver import Absorbed

INDICATORS = "Write the factors before the bar, as in C(firm)."


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFit(Fit):
    """The `Fit` of a formula such as `"y ~ a + b | worker + firm"`. `params` holds `a` and `b` alone.

    >>> import jaxreg
    >>> frame = {"firm": list("aabb"), "x": [0, 1, 0, 2], "y": [1, 3, 5, 9]}
    >>> fit = jaxreg.fit("y ~ x | firm", frame)
    >>> fit.params, fit.predict({"firm": ["b"], "x": [1]})
    (array([2.]), array([7.]))
    """

    _has_absorbed = True

    panel: Panel | None = None
    """:meta private:"""
    found: Absorbed | None = None
    """Both are None once the fit has been saved or pickled.

    :meta private:
    """

    @cached_property
    def absorbed(self) -> dict[str, dict[Any, float]]:
        """For each factor, the effect of each level on the linear prediction.

        The first factor holds the constant. Each later one has an effect of 0 at its first level, within
        each set of levels that the rows connect.

        >>> import jaxreg
        >>> frame = {"firm": list("aabb"), "x": [0, 1, 0, 2], "y": [1, 3, 5, 9]}
        >>> jaxreg.fit("y ~ x | firm", frame).absorbed["firm"]
        {'a': 1.0, 'b': 5.0}
        """
        effects = self._effects
        return {
            factor.name: dict(zip(factor.levels, values.tolist(), strict=True))
            for factor, values in zip(effects.factors, effects.by_factor(effects.values), strict=True)
        }

    @cached_property
    def residuals(self) -> np.ndarray:
        """:meta private:"""
        as_sorted, order = super().residuals, self.found and self.found.problem.block.kept
        return as_sorted if order is None else as_sorted[np.argsort(order)]

    def linear(self, X: Any, offset: Any = None, params: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """:meta private:"""
        sheet = self._sheet(X)
        x, linear = super().linear(X, offset, params)
        return x, linear + self._effects.of_rows(sheet, x, self.dropped)

    def effects(self, X: Any = None, *, scale: str = "mean", **options: Any) -> Quantities:
        """:meta private:"""
        if self.loss.family.mean is not None and not metrics.is_linear(scale):
            raise NoErrorsError(
                f"Effects on the mean under {self.loss} loss depend on the absorbed effects, which have no "
                "standard errors. Pass scale='linear', or write the factors before the bar."
            )
        if self.found is None or X is not None:
            return super().effects(X, scale=scale, **options)
        # The fitted rows are checked against the columns as they were given.
        whole = replace(self, problem=LinearProblem.of(self.found.problem.columns, self.loss))
        return replace(Fit.effects(whole, scale=scale, **options), fit=self)

    def summary(self, *args: Any, hide: Any = None, **options: Any) -> Summary:
        """:meta private:"""
        summary = super().summary(*args, **options)
        levels = {factor.name: factor.n_levels for factor in (self.panel or self._effects).factors}
        facts = summary.facts | {
            "Absorbed levels": ", ".join(f"{n:,} of {name}" for name, n in levels.items())
        }
        return replace(summary, facts=facts, unlisted=tuple(levels)).hiding(hide)

    def predict_interval(self, *args: Any, **options: Any) -> NoReturn:
        """:meta private:"""
        raise NoErrorsError(f"Absorbed effects have no standard errors, which intervals need. {INDICATORS}")

    def influence(self) -> NoReturn:
        """:meta private:"""
        raise NoErrorsError(f"A row's influence on absorbed effects is not computed. {INDICATORS}")

    @property
    def _absorbed_inputs(self) -> set[str]:
        return {name for factor in (self.panel or self._effects).factors for name in factor.labels}

    @cached_property
    def _analysis(self) -> AbsorbedAnalysis:
        return AbsorbedAnalysis(self)

    @cached_property
    def _effects(self) -> AbsorbedEffects:
        """A loaded fit has them from its record."""
        assert self.panel is not None and self.found is not None
        with working():
            values = with_reference_levels(self.found.problem.indicators, self.found.effects)
            return AbsorbedEffects(self.panel.factors, values, *null_direction(self.found))

    def _held(self, X: Any) -> tuple[Any, np.ndarray]:
        """At the rows' mean effect."""
        assert self.found is not None
        x, linear = Fit.linear(self, X, 0 if self.has_offset else None)
        problem = self.found.problem
        return x, linear + problem.shares @ problem.indicators.matvec(self.found.effects)

    def _read(self, X: Any, y: Any, **reading: Any) -> Data:
        sheet = self._sheet(y if isinstance(X, str) else X)
        data = super()._read(split_formula(X)[0] if has_bar(X) else X, y, **reading)
        source = data.resident
        if reading["missing"] == "drop":
            labelled = replace(source, companions=self._effects.labels_in(sheet))
            is_gap = np.isin(source.positions, labelled.gaps().rows)
            source = source.take(np.flatnonzero(~is_gap))
        x = self.encoder.matrix(source.inputs)
        effects = self._effects.of_rows(sheet, x, self.dropped, source.kept, source.position)
        offset = effects if source.offset is None else source.offset + effects
        return replace(data, source=replace(source, offset=offset)).with_target(source.y)

    def _sheet(self, X: Any) -> frames.Sheet:
        if frames.is_series(X) and hasattr(X, "iloc"):  # A row of a pandas frame.
            X = X.to_dict()
        if not frames.is_frame(X):
            raise TypeError(
                "This fit has absorbed effects, so pass a frame or a dict that has their columns."
            )
        return frames.Sheet(X)
