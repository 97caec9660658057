"""One training set's loss on a working set of columns, at many points at once."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.products import Design, ExplicitDesign, standardized
from jaxreg.linalg.dense import cholesky
from jaxreg.linalg.hessians import DenseHessian, Hessian, LowRankHessian
from jaxreg.linalg.subsystems import FactoredSubsystems, IterativeSubsystems, Subsystems
from jaxreg.losses.derivatives import off_kinks
from jaxreg.losses.hessians import RowHessians, gram_of
from jaxreg.objectives import LinearProblem
from jaxreg.solvers.path.sparse_design import SparseDesign
from jaxreg.solvers.path.table import Table

_FLOOR = 1e-11  # Of the Hessian's diagonal. It keeps dependent columns solvable, and moves no minimum.
_DENSE_SHARE = 0.08  # With more non-zeros, columns multiply faster as a dense array.
# Over more parameters, conjugate gradients beat a factor.
_MOST_FACTORED, _MOST_FACTORED_IF_SPARSE = 1500, 500
# A Hessian in float32 pays for the check of its rounding...
_ROUGH_ROWS_PER_PARAMETER = 4  # ...with more rows than this for each parameter,
_ROUGH_PARAMETERS = 100  # ...and more parameters than this.
_CLEAR_OF_FLOAT32 = 1e-3  # Of the diagonal, a least curvature that its rounding hardly changes.


class Sums(NamedTuple):
    """The loss at several points, which run along the first axis."""

    values: np.ndarray
    gradients: np.ndarray
    slopes: np.ndarray
    """The root mean square of the rows' slopes."""
    scores: np.ndarray
    """Each row's weighted slope, by point, predictor and row."""
    predictions: np.ndarray
    """Likewise."""


class Restricted:
    """A point holds the `chosen` parameters of each predictor in turn. The others are zero."""

    def __init__(
        self,
        problem: LinearProblem,
        table: Table,
        rows: np.ndarray,
        chosen: np.ndarray,
        earlier: "Restricted | None" = None,
    ) -> None:
        """`chosen` are rising positions. Columns that an `earlier` one holds are not gathered again."""
        self.problem, self.table, self.rows, self.chosen = problem, table, rows, chosen
        self.loss, self.n_predictors = problem.loss, problem.loss.n_predictors
        self.places = (chosen + problem.width * np.arange(self.n_predictors)[:, None]).ravel()
        """Of its parameters among the problem's."""
        self.design = self._sparse_design() if table.is_sparse else self._dense_design(earlier)
        self.level = problem.columns.response_center if self.loss.is_squared else 0.0
        """What is taken off the targets and the intercept, so that residuals keep their digits."""
        self.targets = table.targets._replace(y=table.targets.y - self.level).take(rows)
        self.shares = self.targets.weights / problem.weight
        self.gauge = None if problem.gauge is None else problem.gauge[chosen] / self.n_predictors
        self.units = problem.units[self.places]
        self.units[self.units == 0] = 1

    @property
    def norm_weights(self) -> np.ndarray:
        """Of the squared parameters, in the squared norm of the user's coefficients."""
        scaling = self.problem.scaling
        weights = np.append(np.zeros(int(scaling.intercept)), scaling.scale.min() / scaling.scale) ** 2
        return np.tile(weights[self.chosen], self.n_predictors)

    def on(self, chosen: np.ndarray) -> "Restricted":
        """The same loss on other columns."""
        if np.array_equal(chosen, self.chosen):
            return self
        return Restricted(self.problem, self.table, self.rows, chosen, self)

    def evaluate(self, points: np.ndarray) -> Sums:
        """Two matrix products serve all the points."""
        count, linear = len(points), self.design.matvec(points.reshape(-1, len(self.chosen)))
        predictions = self.targets.plus_offset(linear.reshape(count, self.n_predictors, -1))
        values, slopes, _ = self._derivatives(predictions)
        slopes = slopes.reshape(self.n_predictors, count, -1).swapaxes(0, 1)
        scores = slopes * self.shares
        gradients = self.design.rmatvec(scores.reshape(-1, len(self.rows))).reshape(count, -1)
        values = values.reshape(count, -1) @ self.shares
        if self.gauge is not None:
            pulls = self._gauge_times(points)
            values, gradients = values + np.vecdot(pulls, points) / 2, gradients + pulls
        return Sums(values, gradients, np.sqrt(np.vecdot(scores, slopes).sum(axis=1)), scores, predictions)

    def curvatures(self, predictions: np.ndarray) -> Any:
        """Each row's, weighted, at one point's predictions."""
        return self._derivatives(predictions[None])[2] * self.shares

    def hessian(self, curvatures: Any, ridge: np.ndarray) -> Hessian:
        """The loss's, plus a diagonal."""
        added, is_wide = ridge + self.floor(curvatures), len(self.rows) < len(self.chosen)
        if is_wide and isinstance(self.design, ExplicitDesign) and not self.loss.is_vector:
            return LowRankHessian(self.design.matrix.T * np.sqrt(abs(curvatures)), added)
        return DenseHessian(self._shifted_matrix(curvatures, added))

    def subsystems(self, curvatures: Any, ridge: np.ndarray) -> Subsystems:
        """The same, to be solved among some of the parameters."""
        added = ridge + self.floor(curvatures)
        most = _MOST_FACTORED_IF_SPARSE if isinstance(self.design, SparseDesign) else _MOST_FACTORED
        if len(self.places) <= most:
            return FactoredSubsystems(self._shifted_matrix(curvatures, added))
        diagonal = np.tile(self.design.gram_diagonal(abs(curvatures)), self.n_predictors)
        return IterativeSubsystems(
            lambda moves: self._times(curvatures, moves) + added * moves, diagonal + added
        )

    def floor(self, curvatures: Any, diagonal: np.ndarray | float = 0.0) -> np.ndarray:
        """What is added to the Hessian's diagonal. A matrix gets a share of its own `diagonal` too."""
        return _FLOOR * (abs(curvatures).sum() * self.units + diagonal)

    def is_curved(self, predictions: np.ndarray, among: np.ndarray, least: float) -> bool:
        """Whether the Hessian has more than this curvature in every direction `among` some parameters."""
        among = among.reshape(self.n_predictors, -1)
        columns = np.asarray(among.any(axis=0))
        if not columns.any():
            return True
        if np.count_nonzero(columns) * self.n_predictors > _MOST_FACTORED:
            return False
        columns[0] = True
        few, among = self.on(self.chosen[columns]), among[:, columns].ravel()
        matrix = few._matrix(self.curvatures(predictions)) - np.diag(least * few.units)
        return bool(np.isfinite(cholesky(matrix[np.ix_(among, among)])).all())

    def _derivatives(self, predictions: np.ndarray) -> tuple[Any, ...]:
        """Of all the points' rows, laid end to end."""
        linear = predictions.swapaxes(0, 1).reshape(self.n_predictors, -1)
        if self.loss.is_custom:
            linear = off_kinks(linear, abs(linear))
        targets = np.concatenate([self.targets.y] * len(predictions))
        return self.loss.derivatives(linear if self.loss.is_vector else linear[0], targets)

    def _shifted_matrix(self, curvatures: Any, added: np.ndarray) -> np.ndarray:
        matrix = self._rough_matrix(curvatures, added)
        matrix = self._matrix(curvatures) if matrix is None else matrix
        np.fill_diagonal(matrix, matrix.diagonal() * (1 + _FLOOR) + added)
        return matrix

    def _matrix(self, curvatures: Any) -> np.ndarray:
        matrix = gram_of(self.design, curvatures)
        if self.gauge is not None:
            matrix += np.tile(np.diag(self.gauge), (self.n_predictors, self.n_predictors))
        return matrix

    def _rough_matrix(self, curvatures: Any, added: np.ndarray) -> np.ndarray | None:
        """In float32, if rows are many, the Hessian is approximate anyway, and rounding is harmless."""
        is_worthwhile = _ROUGH_PARAMETERS < len(self.places) < len(self.rows) / _ROUGH_ROWS_PER_PARAMETER
        if not (is_worthwhile and isinstance(self.design, ExplicitDesign)):
            return None
        if self.loss.is_squared or self.loss.is_vector:
            return None
        rooted = np.multiply(self.design.matrix.T, np.sqrt(abs(curvatures)), dtype=np.float32)
        matrix = (rooted @ rooted.T).astype(np.float64)
        lowered = matrix + np.diag(added - _CLEAR_OF_FLOAT32 * matrix.diagonal())
        return matrix if np.isfinite(cholesky(lowered)).all() else None

    def _times(self, curvatures: Any, moves: np.ndarray) -> np.ndarray:
        """`moves @ self._matrix(curvatures)`."""
        changes = self.design.matvec(moves.reshape(-1, len(self.chosen)))
        if not isinstance(curvatures, RowHessians):
            return self.design.rmatvec(changes * curvatures)
        slopes = np.concatenate([curvatures.times(own) for own in np.split(changes, len(moves))])
        return self.design.rmatvec(slopes).reshape(moves.shape) + self._gauge_times(moves)

    def _gauge_times(self, points: np.ndarray) -> np.ndarray:
        """As in `LinearProblem.quadratic_times`."""
        sums = points.reshape(len(points), self.n_predictors, -1).sum(axis=1)
        return np.tile(sums * self.gauge, self.n_predictors)

    def _dense_design(self, earlier: "Restricted | None") -> Design:
        """A column to a row of memory, so that it is cheap to pass on."""
        skip, is_new = int(self.problem.scaling.intercept), np.ones(len(self.chosen), bool)
        if earlier is not None and isinstance(earlier.design, ExplicitDesign):
            sources = np.minimum(np.searchsorted(earlier.chosen, self.chosen), len(earlier.chosen) - 1)
            columns, is_new = earlier.design.matrix.T[sources], earlier.chosen[sources] != self.chosen
        else:
            columns = np.ones((len(self.chosen), len(self.rows)))
        is_new[:skip] = False
        columns[is_new] = standardized(*self._gathered(self.chosen[is_new] - skip)).T
        return ExplicitDesign(columns.T)

    def _sparse_design(self) -> Design:
        intercept = self.problem.scaling.intercept
        cells, center, scale = self._gathered(self.chosen[int(intercept) :] - intercept)
        if cells.nnz < _DENSE_SHARE * len(self.rows) * len(scale):
            return SparseDesign.of(cells, center, scale, intercept)
        columns = np.ones((len(self.chosen), len(self.rows)))
        own = cells.T.toarray(out=columns[int(intercept) :])
        own -= center[:, None]
        own *= 1 / scale[:, None]
        return ExplicitDesign(columns.T)

    def _gathered(self, among: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """These columns' cells, with the centres and scales that standardise them."""
        scaling = self.problem.scaling.subset(among)
        return self.table.cells(self.rows, among), scaling.center - self.table.origin[among], scaling.scale
