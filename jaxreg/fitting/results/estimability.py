"""What dependent columns mean where some of them stand for categories."""

from dataclasses import replace

import numpy as np

from jaxreg.inputs.data import Data
from jaxreg.inputs.encoder import Encoder
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.penalties.regularizer import Regularizer

# A row's product with a unit null vector, in standard coordinates, is rounding up to here. It is about 1 in
# an empty cell.
_ROUNDING = 1e-8


def fitted_encoder(problem: LinearProblem, data: Data) -> Encoder:
    """The data's encoder, made to refuse the rows that are not estimable."""
    direction = null_direction(problem, data)
    return data.encoder if direction is None else replace(data.encoder, null_direction=direction)


def null_direction(problem: LinearProblem, data: Data) -> np.ndarray | None:
    """A change of the parameters that moves the prediction of each row that is not estimable by over 1.

    Such a row lies outside the span of the fitted ones, as in an empty cell, and the shortest coefficients
    would predict whatever the order of the levels makes them. A dependence among numeric columns alone has no
    such order, and is passed over. None where every row is estimable.
    """
    columns, scaling = problem.columns, problem.scaling
    if isinstance(problem, RaggedProblem):
        return _of_ragged(problem, data)
    if not data.encoder.categories or columns.whitener is not None:
        return None
    expansion = data.encoder.expansion
    if expansion is not None and expansion.mixing is not None:
        return None
    terms = expansion.restraint if expansion and expansion.restraint else problem.penalty
    own = terms.take(slice(int(scaling.intercept), problem.width))
    return _among(columns, own, data.encoder.category_columns())


def _of_ragged(problem: RaggedProblem, data: Data) -> np.ndarray | None:
    """The predictors' own directions, summed over the union's columns."""
    total, of_categories = np.zeros(1 + problem.layout.n_columns), data.encoder.category_columns()
    for k, part in problem.parts.items():
        among = np.array(problem.layout.predictors[k].columns)
        if (own := _among(part.columns, part.column_penalty, of_categories[among])) is not None:
            total[np.append(np.zeros(int(part.scaling.intercept), int), 1 + among)] += own
    return total if total.any() else None


def _among(columns: Columns, own: Regularizer, of_categories: np.ndarray) -> np.ndarray | None:
    """For one predictor, with this penalty on its columns."""
    scaling, is_free = columns.scaling, ~own.penalized & (own.low < own.high)
    if not (is_free & of_categories).any():
        return None
    dependence = columns.dependence(np.flatnonzero(is_free))
    null = dependence.null_space(len(is_free))
    null = null[:, null[of_categories].any(axis=0)]
    if not null.size:
        return None
    # A row is orthogonal to every null vector if it is to a random sum of them, as in Freivalds' check.
    shares = np.random.default_rng(0).uniform(1, 2, null.shape[1])
    direction = null @ (shares / np.linalg.norm(null, axis=0))
    # The columns' own rounding adds to the product, as on timestamps.
    allowed = _ROUNDING * np.linalg.norm(direction) + 4 * columns.noise @ np.abs(direction)
    return scaling.to_outer(np.append(np.zeros(int(scaling.intercept)), direction / allowed))


def beyond_coding(problem: LinearProblem, data: Data, dependent: np.ndarray) -> np.ndarray:
    """The dependent columns, less those that are so only because every level has a column.

    An l1 penalty is the same for many ways to share a category's effect among its levels. The shortest is
    taken, and there is nothing for the user to mend.
    """
    if not data.every_level or not len(dependent):
        return dependent
    others = dependent[~data.encoder.reference_columns()[dependent]]
    return problem.columns.dependence(others).involved
