"""`VectorFit`: the result of a multi-class fit, or of another loss on a vector of predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.errors import ConvergenceWarning, warn
from jaxreg.fitting.estimability import beyond_coding, fitted_encoder
from jaxreg.fitting.metrics import on_scale
from jaxreg.inputs.data import Data
from jaxreg.inputs.encoder import Encoder
from jaxreg.losses.predictors import VectorLoss
from jaxreg.saving import Saving
from jaxreg.solvers.history import History
from jaxreg.solvers.pipeline import Minimum
from jaxreg.solvers.plan import Plan


@dataclass(frozen=True, eq=False, repr=False)
class VectorFit(Saving):
    """A fit with one row of parameters for each class, or each entry of the prediction.

    `value`, `converged`, `message`, `history`, `loss`, `n_rows` and `has_intercept` are as in `Fit`.

    >>> import jaxreg
    >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
    >>> fit.classes, fit.predict([0]).round(6), fit.classify([0]).tolist()
    (('a', 'b', 'c'), array([[0.5 , 0.25, 0.25]]), ['a'])
    """

    params: np.ndarray
    """Each row holds the intercept, where there is one, then the coefficients."""
    value: float
    converged: bool
    message: str
    history: History
    classes: tuple[Any, ...]
    """What each row of `params` stands for: the labels in sorted order, or the columns of `y`."""
    loss: VectorLoss
    n_rows: int
    encoder: Encoder
    """:meta private:"""
    dependent: tuple[str, ...] = ()
    plan: Plan | None = None
    _errors: Any = None

    @classmethod
    def of(cls, minimum: Minimum, data: Data) -> "VectorFit":
        """:meta private:"""
        problem, _, solution, params, dependent = minimum
        loss, scaling, count = problem.loss, problem.scaling, problem.loss.n_predictors
        assert isinstance(loss, VectorLoss)
        points = scaling.to_outer(problem.shaped(solution.history.point))
        gradients = problem.per_predictor(scaling).gradient_to_outer(solution.history.gradient)
        found = (
            "the global minimum" if loss.family.convex else "a local minimum, global if the loss is convex"
        )
        return cls(
            params,
            float(solution.value),
            solution.converged,
            solution.message or f"Converged to {found}.",
            History.of(solution, points, gradients),
            data.classes if data.classes and len(data.classes) == count else tuple(range(count)),
            loss,
            data.count_cases(problem.n_rows),
            fitted_encoder(problem, data),
            tuple(data.encoder.names[j] for j in beyond_coding(problem, data, dependent)),
            solution.plan,
        )

    @property
    def has_intercept(self) -> bool:
        return self.params.shape[1] > len(self.encoder.names)

    @property
    def coef(self) -> np.ndarray:
        """`params` without the intercepts."""
        return self.params[:, self.has_intercept :]

    @property
    def intercept(self) -> np.ndarray:
        """Zeros where none was fitted."""
        return self.params[:, 0] if self.has_intercept else np.zeros(len(self.params))

    @property
    def names(self) -> list[str]:
        """One per column of `params`."""
        return self.encoder.parameter_names(self.has_intercept)

    def predict(self, X: Any, scale: str = "mean") -> np.ndarray:
        """A column for each class: probabilities for `multinomial`, unless `scale="linear"`.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
        >>> fit.predict([0, 1]).round(2)
        array([[0.5 , 0.25, 0.25],
               [0.33, 0.33, 0.33]])
        """
        return on_scale(self.loss, self.encoder.linear(X, self.encoder(X), self.params.T), scale)

    def classify(self, X: Any) -> np.ndarray:
        """The class with the largest prediction, for each row.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=jaxreg.losses.multinomial)
        >>> fit.classify([0, 1]).tolist()
        ['a', 'b']
        """
        return np.asarray(self.classes)[self.predict(X, "linear").argmax(axis=1)]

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

    def _stderr(self, covariance: Any) -> np.ndarray:
        return np.sqrt(np.maximum(covariance.matrix.diagonal(), 0)).reshape(self.params.shape)

    def _covariance(self, kind: str | None, groups: Any) -> Any:
        if self._errors is None:
            raise ValueError("A saved or pickled fit drops its rows, and these standard errors need them.")
        if not self.converged:
            warn("Standard errors hold at the minimum, and this fit did not converge.", ConvergenceWarning)
        return self._errors.covariance(kind, groups)
