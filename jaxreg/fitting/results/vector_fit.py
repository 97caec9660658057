"""`VectorFit`: the result of a multi-class fit, or of another loss on a vector of predictions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxreg.fitting.metrics import on_scale
from jaxreg.fitting.results.linear_fit import LinearFit
from jaxreg.fitting.results.post_estimation import PostEstimation
from jaxreg.inference.diagnostics.outcome_figures import OutcomeFigures
from jaxreg.inputs.data import Data, read_like
from jaxreg.losses.predictors import VectorLoss
from jaxreg.solvers.pipeline import Minimum


@dataclass(frozen=True, eq=False, repr=False)
class VectorFit(PostEstimation, OutcomeFigures, LinearFit):
    """A fit with one row of parameters for each class, or each entry of the prediction.

    >>> import jaxreg
    >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
    >>> fit.classes, fit.predict([0]).round(6), fit.classify([0]).tolist()
    (('a', 'b', 'c'), array([[0.5 , 0.25, 0.25]]), ['a'])
    """

    params: np.ndarray
    """Each row holds the intercept, where there is one, then the coefficients."""
    loss: VectorLoss
    classes: tuple[Any, ...] = ()
    """What each row of `params` stands for: the labels in sorted order, or the columns of `y`."""
    has_labels: bool = False
    """Whether `classes` came from `y`, and are not only the predictors' numbers.

    :meta private:
    """

    @classmethod
    def of(cls, minimum: Minimum, data: Data, **own_fields: Any) -> Self:
        """:meta private:"""
        count, classes = minimum.problem.loss.n_predictors, data.classes or ()
        if len(classes) == count:
            return super().of(minimum, data, classes=classes, has_labels=True)
        return super().of(minimum, data, classes=tuple(range(count)))

    @property
    def intercept(self) -> np.ndarray:
        """Zeros where none was fitted."""
        return self.params[:, 0] if self.has_intercept else np.zeros(len(self.params))

    @property
    def flat_names(self) -> list[str]:
        """One for each entry of `params.ravel()`, as `"class:name"`. Summaries and `wald_test` use them."""
        names = self.names
        return [f"{label}:{name}" for label in self.classes for name in names]

    def predict(self, X: Any, scale: str = "mean", *, offset: Any = None) -> np.ndarray:
        """A column for each class: probabilities for `multinomial`, unless `scale="linear"`.

        An `offset` has a column for each class too.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
        >>> fit.predict([0, 1]).round(2)
        array([[0.5 , 0.25, 0.25],
               [0.33, 0.33, 0.33]])
        """
        return on_scale(self.loss, self.linear(X, offset)[1], scale)

    def classify(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The class with the largest prediction, for each row.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> fit.classify([0, 1]).tolist()
        ['a', 'b']
        """
        return np.asarray(self.classes)[self.linear(X, offset)[1].argmax(axis=1)]

    def outcomes(self, is_linear: bool) -> list[str]:
        """What each column of `predict` stands for.

        :meta private:
        """
        return [str(label) for label in self.classes]

    def __repr__(self) -> str:
        shape = self.params.shape
        return f"VectorFit({self.loss}, {self.n_rows} rows, {self._state}: params of shape {shape})"

    def _read(self, X: Any, y: Any, **reading: Any) -> Data:
        targets = "labels" if self.has_labels or self.loss.is_multinomial else "numbers"
        return read_like(self.encoder, X, y, targets=targets, classes=self.classes, **reading)

    def _loss_for(self, y: np.ndarray) -> VectorLoss:
        if self.problem is not None:
            return self.loss
        return self.loss.settled(len(self.classes), y, np.float64)

    def _targets(self, data: Data) -> np.ndarray:
        y, classes = data.y, data.classes
        if y.ndim == 1 or classes is None:
            return y
        if set(classes) == set(self.classes):
            return y[:, [classes.index(name) for name in self.classes]]
        if self.loss.is_multinomial and len(classes) != len(self.classes):
            raise ValueError(f"y must have {len(self.classes)} columns of counts, not {len(classes)}.")
        return y
