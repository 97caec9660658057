"""The strategy for a linear model: every choice that is made from its shape, with the thresholds.

A fit chooses in this order: whether the first pass forms a Gram matrix, the solver, the coordinates, and the
method within the solver. Where a function returns several, each is tried if the one before fails.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.losses.base import Loss
from jaxreg.losses.lines import two_lines
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.objectives.whitening import ridge_whitener
from jaxreg.penalties.base import Penalty
from jaxreg.rows import Rows

# Columns, for which a Gram matrix...
_GRAM_ALWAYS = 100  # ...costs next to nothing, however few the rows.
_GRAM_UNDER_L1 = 500  # ...beats a working set, whose passes are cheap and whose columns are copied.
_GRAM_OF_DEAR_ROWS = 3000  # ...beats many passes over streamed, sharded or very long sparse rows.
_LONG_SPARSE = 100  # Rows to a column.

_WELL_CONDITIONED = 1e6  # The sum of the variance inflation factors, at which ten digits are left.
_SMALL_KERNEL = 2**15  # Cells, up to which a QR of the columns is as quick as the rows' kernel.
_MOST_KERNEL_ROWS = 10_000  # Their kernel takes 0.8 GB, and a step holds two.
_CROWDED = 0.6  # The share of a working set that stays in use where the penalty selects little.

# Conjugate gradients...
_CG_PARAMETERS = 120  # ...beat a few Hessians from this many parameters.
_CG_FACE_PARAMETERS = 400  # ...need this many for several predictors under l1 terms or bounds,
_CG_ROWS_PER_ENTRY = 0.1  # ...and then lose to a sample with more rows for each entry of the Hessian.
_CG_ROWS = 1000  # ...repay their overhead from this many rows.
_CG_PENALTY_RANGE = 100  # ...are slow on dense columns whose l2 strengths differ by more.
_CG_WORKING_SET = 250  # ...suit a working set of more columns,
_CG_ROWS_PER_COLUMN = 120  # ...unless it has so many rows for each that a sample serves.
_MOST_DENSE_CELLS = 2**25  # ...have no fallback if the rows would take more cells as a dense array.
_PRODUCTS_PER_HESSIAN = 10
_PARAMETERS_PER_PRODUCT = 12  # With several predictors, a Hessian costs a product for each so many.
MOST_VECTOR_PARAMETERS = 10_000  # Their Hessian takes 0.8 GB, and a step holds several.

# A sample to solve on first has at least these rows, and must be a small share of all.
_SAMPLE_ROWS = 4000
_SAMPLE_ROWS_PER_PARAMETER = 30
_SAMPLE_SHARE, _SAMPLE_SHARE_ROWS = 32, 64_000  # One row in so many, up to so many rows.
_ROWS_PER_SAMPLED = 4

# The method of multipliers...
_MULTIPLIER_ROWS = 1000  # ...saves only milliseconds on fewer rows.
_MULTIPLIER_COLUMNS = 100  # ...beats the interior point method's preprocessing on more sparse columns.

_QUANTILE_SAMPLE_ROWS = 1000
_QUANTILE_ROWS_PER_PARAMETER = 60
_QUANTILE_ROWS_PER_SAMPLED = 5
BAND_CELLS = 2**23
"""The most that a quantile fit gathers of rows that are not dense in memory."""


class Coordinates(Enum):
    """What the solver's parameters stand for."""

    STANDARDIZED = "standardised columns"
    PINNED = "standardised columns, with any redundant ones held at rest"
    WHITENED = "whitened columns"
    PARTLY_WHITENED = "sparse columns, with the well-filled ones whitened"
    ROW_SPACE = "a basis of the row space"
    WORKING_SET = "a working set of columns"
    PARTIALLED = "columns with the absorbed effects partialled out"


class Algorithm(Enum):
    """How a solver takes its steps."""

    NORMAL_EQUATIONS = "normal equations"
    GRAM = "Newton steps on the Gram matrix"
    CHOLESKY = "Newton steps by Cholesky"
    CONJUGATE_GRADIENTS = "Newton steps by conjugate gradients"
    DUAL = "semismooth Newton steps over the rows"
    FIRTH = "Newton steps on Firth's penalised likelihood"
    SMOOTHING = "Newton steps on a smoothed loss"
    INTERIOR_POINT = "interior point steps on all rows"
    PREPROCESSING = "interior point steps on the rows near the plane"


@dataclass(frozen=True)
class Plan:
    """The strategy that a fit ran. `print` it.

    >>> import jaxreg
    >>> print(jaxreg.fit([1, 2, 3, 4], [0, 1, 0, 1], loss=jaxreg.losses.logistic).plan)
    Newton, on standardised columns: Newton steps by Cholesky
    """

    solver: str = ""
    """The solver's name."""
    coordinates: tuple[Coordinates, ...] = ()
    """The changes of coordinates, outermost first.

    :meta private:
    """
    algorithm: Algorithm | None = None
    """The last that it used; None for a solver that has only one.

    :meta private:
    """
    sample_rows: int = 0
    """About how many rows it solved on first; 0 if it started on all."""

    def __str__(self) -> str:
        text = f"{self.solver}, on {', then '.join(each.value for each in self.coordinates)}"
        if self.algorithm is not None:
            text += f": {self.algorithm.value}"
        if self.sample_rows:
            text += f", from the fit to a sample of {self.sample_rows:,} rows"
        return text


def wants_gram(rows: Rows, loss: Loss, penalty: Penalty, bounds: Any) -> bool:
    """Whether the first pass forms the Gram matrix. A fit that needs too large a matrix is refused."""
    width, length = rows.n_columns, rows.n_rows or np.inf
    is_tall = width <= max(length, _GRAM_ALWAYS)
    if loss.has_layout:
        return True
    if not penalty.is_quadratic and penalty.has_blocks:
        has_cheap_passes = rows.plain or (rows.sparse and length < _LONG_SPARSE * width)
        return is_tall and width <= (_GRAM_UNDER_L1 if has_cheap_passes else _GRAM_OF_DEAR_ROWS)
    if not penalty.has_blocks:
        refuse_if_too_wide(width)
        return True
    is_wide_and_sparse = rows.sparse and width > min(_GRAM_OF_DEAR_ROWS, max(length, _GRAM_UNDER_L1))
    if is_wide_and_sparse and penalty.is_strictly_convex:
        # The targets are not known yet, and a wrong guess costs only time.
        suits_multipliers = not rows.streamed and two_lines(loss, np.array([-1.0, 1.0])) is not None
        if suits_multipliers or ((bounds is None or loss.family.smooth) and not loss.slopes):
            return False
    if bounds is None or width <= length:
        refuse_if_too_wide(int(min(width, length)))
    return is_tall


def solver_name(problem: LinearProblem) -> str:
    """The default solver.

    | Loss                                       | Penalty and bounds | Solver              |
    |--------------------------------------------|--------------------|---------------------|
    | squared                                    | none, or l2        | ClosedForm          |
    | absolute, quantile on many sparse columns  | l1, l2, bounds     | AugmentedLagrangian |
    | absolute, quantile                         | l1, l2, bounds     | InteriorPoint       |
    | absolute, quantile on other rows in memory | fused, constraints | InteriorPoint       |
    | other pairs of lines (hinge), on many rows | l1, l2, bounds     | AugmentedLagrangian |
    | any                                        | any                | Newton              |

    Sparse columns that are too many to factorise go to Newton, under squared loss too.
    """
    if problem.loss.is_squared and not problem.constrained and not _needs_products(problem):
        return "ClosedForm"
    if _suits_multipliers(problem):
        return "AugmentedLagrangian"
    if _suits_interior_point(problem):
        return "InteriorPoint"
    return "Newton"


def objection_to_interior_point(problem: LinearProblem) -> str | None:
    """What `InteriorPoint` cannot handle."""
    if not problem.loss.slopes:
        return f"{problem.loss} loss"
    if problem.penalty.piecewise_linear or (problem.penalty.is_polyhedral and _is_on_host(problem)):
        return None
    return "this penalty"


def _suits_interior_point(problem: LinearProblem) -> bool:
    """Where the method of multipliers is ruled out, smoothing keeps many sparse columns sparse."""
    if objection_to_interior_point(problem):
        return False
    return problem.penalty.piecewise_linear or not _has_many_sparse_columns(problem)


def _has_many_sparse_columns(problem: LinearProblem) -> bool:
    return problem.rows.sparse and problem.width > _MULTIPLIER_COLUMNS


def objection_to_multipliers(problem: LinearProblem) -> str | None:
    """What `AugmentedLagrangian` cannot handle. It tries the loss on the two extreme targets."""
    if not _is_on_host(problem):
        return "rows that are streamed, traced or on a device"
    if not problem.penalty.piecewise_linear:
        return "this penalty"
    statistics = problem.columns.statistics
    if two_lines(problem.loss, np.array([statistics.lowest, statistics.highest])) is None:
        return f"{problem.loss} loss"
    return None


def _suits_multipliers(problem: LinearProblem) -> bool:
    if problem.loss.family.smooth or objection_to_multipliers(problem):
        return False
    if problem.loss.slopes and not _has_many_sparse_columns(problem):
        return False
    if problem.constrained and not problem.rows.sparse and problem.columns.whitener is None:
        return False  # Newton's answer on nearly dependent columns is refined in more digits.
    return problem.columns.stays_sparse or problem.n_rows >= _MULTIPLIER_ROWS


def may_factorize(problem: LinearProblem) -> bool:
    """Whether `AugmentedLagrangian` may form a square matrix over the columns."""
    return problem.columns.full or problem.size <= _GRAM_OF_DEAR_ROWS


def coordinates(problem: LinearProblem) -> tuple[Coordinates, ...]:
    """Coordinates that are well conditioned, and few enough for the algorithm."""
    if problem.loss.is_firth:
        return (_coordinates_for_hessians(problem),)
    if has_no_fallback(problem) and not problem.columns.full:
        return (Coordinates.STANDARDIZED,)
    if _needs_multipliers(problem):
        return (Coordinates.STANDARDIZED,)
    if _needs_products(problem) or _products_may_win(problem):
        return Coordinates.STANDARDIZED, _coordinates_for_hessians(problem)
    return (_coordinates_for_hessians(problem),)


def _coordinates_for_hessians(problem: LinearProblem) -> Coordinates:
    columns = problem.columns
    parts = problem.parts.values() if isinstance(problem, RaggedProblem) else [problem]
    if problem.constrained:
        return Coordinates.PINNED if columns.full else Coordinates.WORKING_SET
    if columns.stays_sparse and columns.full:
        return Coordinates.PINNED  # Whitened columns would be dense.
    if all(map(is_well_conditioned, parts)):
        return Coordinates.STANDARDIZED
    if suits_kernel(problem) and _has_ridge_everywhere(problem) and not problem.loss.has_layout:
        return Coordinates.ROW_SPACE
    return Coordinates.WHITENED


def is_well_conditioned(problem: LinearProblem) -> bool:
    """Whether the Gram matrix is, or failing that its sum with the l2 penalty."""
    whitener = ridge_whitener(problem) if problem.columns.whitener is None else problem.columns.whitener
    return whitener is not None and bool(np.vdot(whitener, whitener) < _WELL_CONDITIONED)


def suits_kernel(problem: LinearProblem) -> bool:
    """Whether to factorise the rows' inner products rather than the columns'."""
    n_rows, n_columns = problem.n_rows, problem.rows.n_columns
    return n_rows < n_columns and n_rows * n_columns > _SMALL_KERNEL


def suits_row_steps(problem: LinearProblem) -> bool:
    """Whether the rows are in memory, and a matrix over them is affordable and smaller than the columns'."""
    return suits_kernel(problem) and problem.n_rows <= _MOST_KERNEL_ROWS and _is_in_memory(problem.rows)


def suits_dual(problem: LinearProblem) -> bool:
    """Whether steps over the rows can take over, should more columns be in use than a working set serves."""
    family, penalty = problem.loss.family, problem.column_penalty
    if problem.columns.full or problem.loss.is_vector or not suits_row_steps(problem):
        return False
    if not (problem.constrained and penalty.piecewise_linear):
        return False
    if problem.loss.slopes or family.convex is False:
        return False
    # An l1 term alone keeps fewer columns than rows, and its dual takes ten times the steps.
    if np.sum(penalty.in_nonsmooth_term & (penalty.curvature == 0)) >= problem.n_rows:
        return False
    # Only a Hessian over the columns would show which of them separate the classes.
    is_boxed = np.isfinite(penalty.high - penalty.low)
    return family.attained or bool(np.all(penalty.coercive | is_boxed))


def outgrows_working_set(n_rows: int, n_chosen: int, n_used: int, n_violators: int) -> bool:
    """Whether a round on `n_chosen` columns shows that as many as there are rows may be needed."""
    is_crowded = n_used > _CROWDED * n_chosen or n_used > n_rows / 2
    return is_crowded and n_used + n_violators > n_rows


def working_set_coordinates(problem: LinearProblem, n_columns: int) -> tuple[Coordinates, ...]:
    """For a working set of this many columns. Only pinned ones get a Gram matrix."""
    is_large = n_columns > max(_CG_WORKING_SET, problem.n_rows / _CG_ROWS_PER_COLUMN)
    if is_large and problem.rows.plain and not problem.loss.is_squared and _is_benign(problem):
        return Coordinates.STANDARDIZED, Coordinates.PINNED
    return (Coordinates.PINNED,)


def newton_algorithms(problem: LinearProblem) -> tuple[Algorithm, ...]:
    """How `Newton` solves for its steps."""
    if problem.loss.is_firth:
        return (Algorithm.FIRTH,)
    if suits_dual(problem):
        if _products_may_win(problem):
            return Algorithm.CONJUGATE_GRADIENTS, Algorithm.DUAL
        return (Algorithm.DUAL,)
    if not problem.columns.full or has_no_fallback(problem):
        return (Algorithm.CONJUGATE_GRADIENTS,)
    if problem.loss.is_squared:
        return (Algorithm.GRAM,)
    if problem.loss.is_vector and problem.size > MOST_VECTOR_PARAMETERS:
        raise ValueError(
            f"{problem.loss.n_predictors:,} classes or predictions of {problem.width:,} parameters each need "
            f"a Hessian over {problem.size:,}, and the limit is {MOST_VECTOR_PARAMETERS:,}. Multinomial "
            "loss with an l2 penalty alone needs none."
        )
    if _products_are_cheaper(problem):
        return Algorithm.CONJUGATE_GRADIENTS, Algorithm.CHOLESKY
    return (Algorithm.CHOLESKY,)


def sample_size(problem: LinearProblem) -> int:
    """How many rows Newton's method solves on first; zero where that would not pay."""
    rows = problem.rows
    share = min(problem.n_rows // _SAMPLE_SHARE, _SAMPLE_SHARE_ROWS)
    count = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * problem.size, share)
    if rows.sample is not None:
        return max(count, len(rows.sample.y))
    if rows.sparse:
        return 0  # A sample of sparse rows would be dense.
    is_small = problem.is_small and not problem.loss.is_vector
    return 0 if is_small or problem.n_rows < _ROWS_PER_SAMPLED * count else count


def products_per_hessian(problem: LinearProblem) -> int:
    """About how many Hessian-vector products cost as much as the matrix."""
    if problem.loss.is_vector:
        return max(problem.size // _PARAMETERS_PER_PRODUCT, _PRODUCTS_PER_HESSIAN)
    return _PRODUCTS_PER_HESSIAN


def has_no_fallback(problem: LinearProblem) -> bool:
    """Whether conjugate gradients must see the fit through, since no Hessian would fit in memory."""
    if problem.loss.is_vector and problem.columns.full and problem.size > MOST_VECTOR_PARAMETERS:
        return bool(problem.loss.family.convex) and not problem.constrained and _has_ridge_everywhere(problem)
    return _needs_products(problem) and problem.n_rows * problem.width > _MOST_DENSE_CELLS


def quantile_algorithm(problem: LinearProblem, balance: float) -> tuple[Algorithm, int]:
    """How `InteriorPoint` runs, and its sample's size. `balance` is 1 for a median, near 0 for a tail."""
    cells = problem.n_rows * problem.size
    count = max(_QUANTILE_SAMPLE_ROWS, _QUANTILE_ROWS_PER_PARAMETER * problem.size, np.sqrt(cells) / 2)
    count = int(count / balance**0.5)
    # A working set is checked against the slopes of all rows.
    needs_all_rows = not problem.outermost.columns.full
    if problem.columns.stays_sparse and (needs_all_rows or 2 * count * problem.size > BAND_CELLS):
        return Algorithm.SMOOTHING, 0
    if needs_all_rows or problem.n_rows < _QUANTILE_ROWS_PER_SAMPLED * count:
        return Algorithm.INTERIOR_POINT, 0
    return Algorithm.PREPROCESSING, count


def _has_ridge_everywhere(problem: LinearProblem) -> bool:
    return bool(problem.column_penalty.curvature.all())


def _needs_products(problem: LinearProblem) -> bool:
    """Whether sparse columns are too many for a square matrix, and an l2 penalty makes the minimum unique."""
    if not problem.rows.sparse or problem.columns.full or problem.constrained or problem.loss.slopes:
        return False
    return _has_ridge_everywhere(problem)


def _needs_multipliers(problem: LinearProblem) -> bool:
    """The same for a loss of two lines, whose method takes l1 terms and bounds on all columns too."""
    is_too_wide = problem.columns.stays_sparse and not problem.columns.full
    return is_too_wide and _suits_multipliers(problem) and _has_ridge_everywhere(problem)


def _products_may_win(problem: LinearProblem) -> bool:
    """Whether products on all columns may well beat Hessians over a working set or a basis."""
    if not _is_benign(problem):
        return False
    if problem.rows.sparse:
        return True
    if problem.constrained:
        return False  # Dense columns are quick in a working set.
    ridge = problem.column_penalty.curvature
    return bool(ridge.max() < _CG_PENALTY_RANGE * ridge.min())


def _is_benign(problem: LinearProblem) -> bool:
    """Whether many rows in memory have no Gram matrix, a smooth convex loss, and a penalty on each column."""
    family = problem.loss.family
    if problem.columns.full or problem.n_rows < _CG_ROWS or not _is_in_memory(problem.rows):
        return False
    is_penalized = problem.penalty.piecewise_linear and problem.column_penalty.penalized.all()
    return bool(family.smooth and family.convex and is_penalized)


def _products_are_cheaper(problem: LinearProblem) -> bool:
    """Whether the parameters are so many that a few dozen products beat a few Hessians."""
    if (
        problem.size < _CG_PARAMETERS
        or problem.loss.has_layout
        or not _is_in_memory(problem.rows)
        or not problem.penalty.piecewise_linear
    ):
        return False
    if problem.loss.is_vector and problem.constrained:
        suits_sample = sample_size(problem) and problem.n_rows > _CG_ROWS_PER_ENTRY * problem.size**2
        return bool(problem.loss.family.convex) and problem.size >= _CG_FACE_PARAMETERS and not suits_sample
    if problem.loss.is_vector:
        return bool(problem.loss.family.convex)
    return not (problem.loss.slopes or problem.is_small or sample_size(problem))


def _is_on_host(problem: LinearProblem) -> bool:
    return isinstance(problem.penalty.low, np.ndarray) and _is_in_memory(problem.rows)


def _is_in_memory(rows: Rows) -> bool:
    return not rows.streamed and (rows.plain or rows.sparse)
