"""`jaxreg.fit` as scikit-learn estimators, for pipelines and grid searches."""

from typing import Any, Self

import numpy as np
import sklearn.exceptions
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxreg
from jaxreg import losses, penalties
from jaxreg.errors import ConvergenceWarning, NoMinimumError, listed, warn
from jaxreg.fitting.metrics import on_scale
from jaxreg.inputs import arrays
from jaxreg.inputs.frames import Labelled
from jaxreg.penalties.arguments import with_ridge
from jaxreg.penalties.l1_l2 import RESCUE_STRENGTH

__all__ = ["Classifier", "Regressor", "SeparationWarning"]

_OPTIONS = ("loss", "penalty", "features", "solver", "bounds", "constraints", "intercept")
# jaxreg finds NaN and infinity in sums that it needs anyway, which saves a pass.
_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": False}


class SeparationWarning(ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """The classes are separable, so no minimum exists, and `Classifier` added a small penalty.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=SeparationWarning):
    ...     Classifier().fit([[1], [2], [3], [4]], [0, 0, 1, 1]).penalty_ is None
    False
    """


class _Linear(BaseEstimator):
    fit_: Any
    """After `fit`, the result of `jaxreg.fit`."""
    constraints: Any = None
    """An estimator that 0.2.0 pickled has none of its own.

    :meta private:
    """

    def __init__(
        self,
        loss: Any = losses.squared,
        penalty: penalties.Penalty | None = None,
        *,
        features: Any = None,
        solver: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        intercept: bool = True,
    ) -> None:
        self.loss, self.penalty, self.features = loss, penalty, features
        self.solver, self.intercept = solver, intercept
        self.bounds, self.constraints = bounds, constraints

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _options(self, **others: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS} | {"distributed": False} | others

    def _named(self, X: Any) -> Any:
        """With a frame's column names, so that they reach messages and `fit_.summary()`."""
        names = getattr(self, "feature_names_in_", None)
        return X if names is None or not isinstance(X, np.ndarray) else Labelled(names, X)

    def _predict(self, X: Any, scale: str) -> np.ndarray:
        check_is_fitted(self)
        return self.fit_.predict(validate_data(self, X, reset=False, **_CHECKS), scale=scale)


class Regressor(RegressorMixin, _Linear):
    """Its parameters are those of `jaxreg.fit`. After `fit`, `fit_` is the `jaxreg.Fit`.

    >>> Regressor(loss=losses.absolute).fit([[1], [2], [3], [4], [5]], [3, 5, 7, 9, 99]).coef_.round(9)
    array([2.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the minimum, and set `coef_`, `intercept_` and `fit_`.

        >>> Regressor().fit([[1], [2], [3]], [3, 5, 7]).intercept_
        1.0
        """
        X, y = validate_data(self, X, y, y_numeric=True, multi_output=True, **_CHECKS)
        self.fit_ = jaxreg.fit(self._named(X), y, **self._options(weights=sample_weight))
        self.coef_, self.intercept_ = self.fit_.coef, self.fit_.intercept
        if y.ndim == 2:
            self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predictions on the target's scale.

        >>> Regressor().fit([[1], [2], [3]], [3, 5, 7]).predict([[10]])
        array([21.])
        """
        predictions = self._predict(X, "mean")
        return predictions.reshape(len(predictions), *self.coef_.shape[:-1])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = isinstance(self.loss, losses.Loss) and bool(self.loss.family.targets)
        return tags


class Classifier(ClassifierMixin, _Linear):
    """Logistic regression for any number of classes, or for two, any loss of a target that is 0 or 1.

    There is no penalty unless one is given. Separable classes then have no minimum, so it warns, and refits
    with `penalties.l2(1e-4, standardize=True)`; `penalty_` is the penalty that was used. `class_weight` is
    as in scikit-learn, and the other parameters are those of `jaxreg.fit`.

    >>> model = Classifier().fit([[1], [2], [3], [4], [5], [6]], ["no", "no", "yes", "no", "yes", "yes"])
    >>> model.predict([[0], [9]]).tolist(), model.predict_proba([[3.5]]).round(9)
    (['no', 'yes'], array([[0.5, 0.5]]))
    """

    def __init__(
        self,
        loss: Any = losses.logistic,
        penalty: penalties.Penalty | None = None,
        *,
        features: Any = None,
        solver: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        intercept: bool = True,
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            loss,
            penalty,
            features=features,
            solver=solver,
            bounds=bounds,
            constraints=constraints,
            intercept=intercept,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the minimum, and set `classes_`, `coef_`, `intercept_`, `penalty_` and jaxreg's own `fit_`.

        >>> Classifier().fit([[0], [0], [0], [1], [1], [1]], list("aababb")).coef_.round(3)
        array([[1.386]])
        """
        X, y = validate_data(self, X, y, **_CHECKS)
        classes = np.unique(y)
        # The labels alone show the kind of target; repeated, they do not look like one class to a row.
        check_classification_targets(np.repeat(classes, 3) if 3 * len(classes) < len(y) else y)
        weights = self._weights(y, sample_weight)
        if weights is not None and weights.any():
            classes = np.unique(y[weights != 0])  # As with repeated rows, a class of no weight is absent.
        self.classes_, codes = classes, _codes(y, classes)
        X, options = self._named(X), self._options(loss=self._loss(), weights=weights)
        try:
            self.fit_, self.penalty_ = jaxreg.fit(X, codes, **options), self.penalty
        except NoMinimumError as error:
            self.penalty_ = with_ridge(self.penalty, RESCUE_STRENGTH)
            units = " on standardised columns" if self.penalty_.standardize else ""
            warn(
                f"The classes are separable, by {listed(error.columns)}, so the loss has no minimum. "
                f"Refitting with an l2 penalty of {RESCUE_STRENGTH:g}{units}; pass penalty= to choose.",
                SeparationWarning,
            )
            options["penalty"] = self.penalty_
            self.fit_ = jaxreg.fit(X, codes, **options)
        self.coef_, self.intercept_ = np.atleast_2d(self.fit_.coef), np.atleast_1d(self.fit_.intercept)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A column of scores for each class; for two classes, one score that is positive for the second.

        >>> Classifier().fit([[0], [0], [0], [1], [1], [1]], list("aababb")).decision_function([[1]]).round(3)
        array([0.693])
        """
        return self._predict(X, "linear")

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row.

        >>> Classifier().fit([[0], [0], [0], [1], [1], [1]], list("aababb")).predict([[0], [1]]).tolist()
        ['a', 'b']
        """
        scores = self.decision_function(X)
        if scores.ndim == 2:
            return self.classes_[scores.argmax(axis=1)]
        return self.classes_[(scores > 0).astype(int)]

    @available_if(lambda self: _gives_probabilities(self.loss))
    def predict_proba(self, X: Any) -> np.ndarray:
        """A column of probabilities for each of `classes_`.

        >>> Classifier().fit([[0], [0], [0], [1], [1], [1]], list("aababb")).predict_proba([[0]]).round(3)
        array([[0.667, 0.333]])
        """
        if isinstance(getattr(self, "fit_", None), jaxreg.VectorFit):
            return self._predict(X, "mean")
        # Both links are symmetric, and `1 - p` would round a small probability to zero.
        scores = self.decision_function(X)
        return on_scale(self.fit_.loss, np.multiply.outer([-1, 1], scores), "mean").T

    @available_if(lambda self: _gives_probabilities(self.loss))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`.

        >>> Classifier().fit([[0], [0], [1], [1]], list("abab")).predict_log_proba([[0]]).round(3)
        array([[-0.693, -0.693]])
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss in (losses.logistic, losses.multinomial)
        return tags

    def _weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray | None:
        weights = None if sample_weight is None else arrays.vector("sample_weight", sample_weight, len(y))
        if self.class_weight is None:
            return weights
        classes, codes = np.unique(y, return_inverse=True)
        with np.errstate(divide="ignore"):
            factors = compute_class_weight(self.class_weight, classes=classes, y=y, sample_weight=weights)
        return factors[codes] if weights is None else np.where(weights == 0, 0, factors[codes]) * weights

    def _loss(self) -> Any:
        count = len(self.classes_)
        if count < 2:
            raise ValueError(
                f"y must hold at least two classes, but has one class: {self.classes_.tolist()}."
            )
        if self.loss in (losses.logistic, losses.multinomial):
            return losses.logistic if count == 2 else losses.multinomial
        if isinstance(self.loss, losses.Loss) and not _gives_probabilities(self.loss):
            raise ValueError(
                f"{self.loss} loss is for Regressor; use losses.logistic, losses.probit or your own."
            )
        if count > 2:
            raise ValueError(
                f"Only binary classification is supported with {self.loss} loss, and y has {count} classes."
            )
        return self.loss


def _codes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's position. One that is not among the classes has no weight, so any will do."""
    if len(classes) == 2:
        return y == classes[1]
    return np.searchsorted(classes, y).clip(0, len(classes) - 1)


def _gives_probabilities(loss: Any) -> bool:
    return loss in (losses.logistic, losses.firth, losses.probit, losses.multinomial)
