"""`VectorFit`: the result of a multi-class fit, or of another loss on a vector of predictions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxreg.errors import ConvergenceWarning, warn
from jaxreg.fitting.linear_fit import LinearFit
from jaxreg.fitting.metrics import on_scale
from jaxreg.fitting.monomials import Reported
from jaxreg.inputs.data import Data, read_like
from jaxreg.losses.predictors import VectorLoss
from jaxreg.solvers.history import History
from jaxreg.solvers.pipeline import Minimum


@dataclass(frozen=True, eq=False, repr=False)
class VectorFit(LinearFit):
    """A fit with one row of parameters for each class, or each entry of the prediction.

    Its other fields and methods are those of `Fit`.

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
    _errors: Any = None

    @classmethod
    def of(cls, minimum: Minimum, data: Data, **own_fields: Any) -> Self:
        """:meta private:"""
        count, classes = minimum.problem.loss.n_predictors, data.classes or ()
        return super().of(minimum, data, classes=classes if len(classes) == count else tuple(range(count)))

    @property
    def intercept(self) -> np.ndarray:
        """Zeros where none was fitted."""
        return self.params[:, 0] if self.has_intercept else np.zeros(len(self.params))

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

    def score(
        self,
        X: Any,
        y: Any = None,
        metric: Any = "loss",
        *,
        weights: Any = None,
        offset: Any = None,
        missing: str = "raise",
    ) -> float:
        """How well the fit predicts `y`: "loss", "accuracy", or a function `(y, predicted)`.

        `y` is given as to `fit`, and a function gets each label as its place in `classes`. The other
        arguments are those of `Fit.score`.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> round(fit.score([0, 1], ["a", "b"]), 4), fit.score([0, 1], ["b", "b"], "accuracy")
        (0.4055, 0.5)
        """
        return self._score(X, y, metric, weights, offset, missing)

    def covariance(self, kind: str | None = None, groups: Any = None) -> np.ndarray:
        """The covariance matrix of `params.ravel()`, with NaN for aliased columns. See `stderr`.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> contrast = np.array([0, -1, 0, 1])  # The slope of "b" against "a".
        >>> float((contrast @ fit.covariance() @ contrast).round(6))
        3.0
        """
        return self._covariance(kind, groups).matrix

    def stderr(self, kind: str | None = None, groups: Any = None) -> np.ndarray:
        """The standard error of each of `params`.

        Args:
            kind: `"classical"`, which takes the loss for a negative log-likelihood and is the default for
                unweighted `multinomial`; `"sandwich"`, the default otherwise; `"HC0"`, `"HC1"` or
                `"cluster"`.
            groups: For clustered errors, one label per row, or a column's name.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> fit.stderr().round(3)
        array([[0.612, 0.866],
               [0.612, 0.866]])
        """
        return self._stderr(self._covariance(kind, groups))

    def conf_int(self, kind: str | None = None, groups: Any = None, *, level: float = 0.95) -> np.ndarray:
        """`(low, high)` for each of `params`, along a last axis.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> fit.conf_int()[1, 1].round(2)
        array([-1.  ,  2.39])
        """
        covariance = self._covariance(kind, groups)
        reach = self._stderr(covariance) * covariance.reference().critical(level)
        return np.stack([self.params - reach, self.params + reach], axis=-1)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"VectorFit({self.loss}, {self.n_rows} rows, {state}: params of shape {self.params.shape})"

    @staticmethod
    def _reported(minimum: Minimum, data: Data) -> Reported:
        problem, _, solution, params, dependent = minimum
        points = problem.scaling.to_outer(problem.shaped(solution.history.point))
        gradients = problem.per_predictor(problem.scaling).gradient_to_outer(solution.history.gradient)
        return Reported(params, params, None, History.of(solution, points, gradients), dependent)

    def _read(self, X: Any, y: Any, weights: Any, offset: Any, missing: str) -> Data:
        # Labels that count from 0 are their own places, so for a user's loss they can be read as numbers.
        has_labels = self.loss.is_multinomial or self.classes != tuple(range(len(self.classes)))
        targets = "labels" if has_labels else "numbers"
        return read_like(self.encoder, X, y, weights, offset, missing, targets, self.classes)

    def _targets(self, data: Data) -> np.ndarray:
        y, classes = data.y, data.classes
        if y.ndim == 1 or classes is None:
            return y
        if set(classes) == set(self.classes):
            return y[:, [classes.index(name) for name in self.classes]]
        if self.loss.is_multinomial and len(classes) != len(self.classes):
            raise ValueError(f"y must have {len(self.classes)} columns of counts, not {len(classes)}.")
        return y

    def _stderr(self, covariance: Any) -> np.ndarray:
        return np.sqrt(np.maximum(covariance.matrix.diagonal(), 0)).reshape(self.params.shape)

    def _covariance(self, kind: str | None, groups: Any) -> Any:
        if self._errors is None:
            raise ValueError("A saved or pickled fit drops its rows, and these standard errors need them.")
        if not self.converged:
            warn("Standard errors hold at the minimum, and this fit did not converge.", ConvergenceWarning)
        return self._errors.covariance(kind, groups)
