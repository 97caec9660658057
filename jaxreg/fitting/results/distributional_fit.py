"""`DistributionalFit`: the result where each predictor has columns of its own, or is shared by all rows."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from jaxreg.design.layout import PredictorLayout, by_predictor
from jaxreg.fitting.linear.predictors import check_rows
from jaxreg.fitting.results.linear_fit import FOUND
from jaxreg.fitting.results.vector_fit import VectorFit
from jaxreg.inference.reports.markup import first_few
from jaxreg.inputs.arrays import check_offset_shape
from jaxreg.inputs.data import Data, read_like
from jaxreg.inputs.naming import ColumnNames
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.proportional_odds import Ordinal
from jaxreg.objectives.ragged_naming import RaggedNaming
from jaxreg.rows import Block
from jaxreg.solvers.pipeline import Minimum


@dataclass(frozen=True, eq=False, repr=False)
class DistributionalFit(VectorFit):
    """A fit with a formula for each predictor, or of an ordinal, Tobit, Weibull or zero-inflated loss.

    >>> import jaxreg, jax.numpy as jnp
    >>> normal = jaxreg.losses.vector(lambda p, y: ((y - p[0]) / jnp.exp(p[1])) ** 2 / 2 + p[1], size=2)
    >>> fit = jaxreg.fit(["y ~ x", "~ 1"], {"x": [0, 0, 1, 1], "y": [0, 2, 5, 7]}, loss=normal)
    >>> fit.names, fit.params.round(6) + 0
    (['intercept', 'x', '1:intercept'], array([1., 5., 0.]))
    """

    params: np.ndarray
    """Flat: each predictor's in turn, its intercept first."""
    classes: tuple[Any, ...] = ()
    """The categories of an ordinal fit, in order. Otherwise the predictors' numbers."""

    @classmethod
    def of(cls, minimum: Minimum, data: Data, **own_fields: Any) -> Self:
        """:meta private:"""
        loss: Any = minimum.problem.loss
        may_have_labels = isinstance(loss, Ordinal) or not isinstance(loss, Likelihood)
        has_labels = may_have_labels and len(data.classes or ()) == loss.n_predictors
        classes = data.classes if has_labels else tuple(range(loss.n_predictors))
        return super(VectorFit, cls).of(minimum, data, classes=classes, has_labels=has_labels)

    @staticmethod
    def _found(problem: Any) -> str:
        loss, penalty = problem.loss, problem.penalty
        if not isinstance(loss, Likelihood) or loss.family.convex:
            return VectorFit._found(problem)
        is_free = not (problem.constrained or penalty.penalized.any())
        are_others_constant = not any(own.columns for own in problem.layout.predictors[1:])
        return FOUND[loss.is_unimodal and is_free and are_others_constant]

    @property
    def layout(self) -> PredictorLayout:
        """:meta private:"""
        assert self.loss.layout is not None
        return self.loss.layout

    @property
    def has_intercept(self) -> bool:
        """Whether `params` starts with an intercept."""
        return self.layout.predictors[0].intercept

    @property
    def intercept(self) -> float:  # type: ignore[override]
        """The first predictor's; zero where it has none."""
        return float(self.params[0]) if self.has_intercept else 0.0

    @property
    def is_coef(self) -> np.ndarray:
        """:meta private:"""
        return self.layout.is_coef

    @property
    def coef(self) -> np.ndarray:
        """`params` without any predictor's intercept. Penalties, bounds and constraints are on this."""
        return self.params[self.layout.is_coef]

    @property
    def names(self) -> list[str]:
        """One for each of `params`. Those of the first predictor are plain, and the others' have a prefix."""
        return self.layout.names(self.encoder.names, self.encoder.parameter_names(True)[0])

    @property
    def flat_names(self) -> list[str]:
        """The same as `names`."""
        return self.names

    def __getitem__(self, name: str) -> Any:
        """The parameter with this name, or an array of a term's."""
        if not isinstance(name, str) or name in self.names:
            return super().__getitem__(name)
        try:
            return self.coef[RaggedNaming(self.layout, ColumnNames(self.encoder)).columns_of(name)]
        except ValueError as error:
            raise KeyError(str(error)) from None

    def predict(self, X: Any, scale: str = "mean", *, offset: Any = None) -> np.ndarray:
        """The target's mean, or each category's probability; with `scale="linear"`, each predictor.

        A loss of your own has no mean, and always gives its predictors, a column for each. An `offset` is
        the first predictor's, or has a column for each.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 2, 3, 1, 2, 3, 3], loss=jaxreg.losses.ordinal)
        >>> fit.predict([1]).round(2)
        array([[0.25, 0.25, 0.5 ]])
        """
        found = super().predict(X, scale, offset=offset)
        if isinstance(self.loss, Ordinal) and scale == "mean":
            for row in np.flatnonzero((found < 0).any(axis=1))[:1]:
                raise ValueError(f"The thresholds cross in row {row}, so it has no probabilities.")
        return found

    def classify(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The likeliest category of an ordinal fit, for each row.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 2, 3, 1, 2, 3, 3], loss=jaxreg.losses.ordinal)
        >>> fit.classify([0, 1]).tolist()
        [1, 3]
        """
        if isinstance(self.loss, Likelihood) and not self.has_labels:
            raise ValueError(f"{self.loss} loss has no classes. Use predict.")
        return np.asarray(self.classes)[self.predict(X, offset=offset).argmax(axis=1)]

    def convexity(self) -> NoReturn:
        """:meta private:"""
        raise ValueError(
            "convexity() needs predictors that all have the same columns. Give convexity.check the function "
            "from jaxreg.objective instead."
        )

    def by_predictor(self, params: np.ndarray) -> np.ndarray:
        """:meta private:"""
        return self.layout.table(params)

    def outcomes(self, is_linear: bool) -> list[str]:
        """:meta private:"""
        if is_linear or not isinstance(self.loss, Likelihood):
            return [predictor.label for predictor in self.layout.predictors]
        return super().outcomes(is_linear) if self.has_labels else [""]

    def score_data(self, data: Data, metric: Any = None) -> float:
        """:meta private:"""
        targets = Block(None, data.y, data.weights)
        check_rows(self.loss, self.loss.n_predictors, targets, data.resident.position, self.target)
        return super().score_data(data, metric)

    def __repr__(self) -> str:
        shown = first_few(self.names, self.params)
        return f"DistributionalFit({self.loss}, {self.n_rows} rows, {self._state}: {shown})"

    def _read(self, X: Any, y: Any, **reading: Any) -> Data:
        if self.has_labels:
            return read_like(self.encoder, X, y, targets="labels", classes=self.classes, **reading)
        return read_like(self.encoder, X, y, targets="numbers", **reading)

    def _targets(self, data: Data) -> np.ndarray:
        return data.y

    def _check_offset(self, offset: np.ndarray) -> None:
        if offset.ndim > 1:
            check_offset_shape(offset, (self.loss.n_predictors,))

    def _factors(self, offset: np.ndarray | None, n_rows: int) -> tuple[np.ndarray, np.ndarray | None]:
        if offset is None and self.encoder.offsets:
            offset = np.zeros(n_rows)  # The formula's own are then added to its first column.
        return self.layout.table(self.working_params).T, by_predictor(offset, self.loss.n_predictors)
