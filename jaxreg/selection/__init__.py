"""Choose a model on rows that it was not fitted to: splits, cross-validation, paths and curves.

Every function that takes `(X, y)` also takes `(formula, frame)`, and the keywords of `cross_validate`.

>>> x = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
>>> search(x, [value**2 for value in x], {"degree": [0, 1, 2, 3]}, folds=4).choice
{'degree': 2}
"""

from jaxreg.selection.decomposition import BiasVariance, bias_variance
from jaxreg.selection.learning import LearningCurve, learning_curve
from jaxreg.selection.paths import GridEdgeWarning, Path, path
from jaxreg.selection.splits import group_folds, k_fold, split, time_folds
from jaxreg.selection.validation import (
    CrossValidation,
    Search,
    ValidationCurve,
    cross_validate,
    leave_one_out,
    search,
    validation_curve,
)

__all__ = [
    "BiasVariance",
    "CrossValidation",
    "GridEdgeWarning",
    "LearningCurve",
    "Path",
    "Search",
    "ValidationCurve",
    "bias_variance",
    "cross_validate",
    "group_folds",
    "k_fold",
    "learning_curve",
    "leave_one_out",
    "path",
    "search",
    "split",
    "time_folds",
    "validation_curve",
]
