"""Truncated Newton (Dembo and Steihaug, 1983): each step is solved roughly, by conjugate gradients.

Under l1 terms and bounds, it is solved for the coefficients that can move, and stops each at its first kink.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from jaxreg import progress
from jaxreg.backend import Array
from jaxreg.objectives import Evaluation, Objective
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers.base import LocalModel, Solution, Status, stacked
from jaxreg.solvers.newton_step import ARMIJO, slope_noise
from jaxreg.solvers.recording import iterate

_LEAST_CAUTION = 0.01  # The damping, in units of the KKT residual over the trust radius.
_POOR_GAIN = 0.2  # A step that achieves less of its decrement calls for more damping.
_FORCING_POWER = 0.7  # Of the cosine between slopes and columns, for superlinear convergence.
_FINEST_FORCING = 1e-4
_BACKTRACKING, _MOST_BACKTRACKS = 0.4, 30
_EXTRAPOLATION, _LONGEST_STEP = 1.8, 8
_STILL_STEEP = 0.15  # Of the slope at the step's start.


class Preconditioner(NamedTuple):
    """The products with a matrix `T` for which `T' hessian T` is near the identity, and with `T'`."""

    outward: Callable[[np.ndarray], np.ndarray]
    inward: Callable[[np.ndarray], np.ndarray]
    nearest: Callable[[np.ndarray, Array, Array], np.ndarray] | None = None
    """The nearest point in a box, by a metric like the Hessian's, if that is cheap to find."""


class QuadraticModel(Protocol):
    """An objective around one point."""

    point: np.ndarray
    at: Evaluation

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The Hessian's product with a vector."""

    def times_among(self, moving: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The same for a vector that is zero outside `moving`. The product is right only there."""

    def preconditioner(self, stiffness: float, moving: np.ndarray) -> Preconditioner:
        """For the `moving` parameters alone, where a row's typical curvature is `stiffness`."""

    def moved(self, point: np.ndarray) -> Self:
        """The same objective around another point."""


M = TypeVar("M", bound=QuadraticModel)


class Step(NamedTuple):
    """What a caller sees before a step is taken."""

    number: int
    move: np.ndarray
    decrement: float


class TruncatedNewton(NamedTuple):
    problem: Objective
    tol: float
    radius: float
    """A typical distance from a row's prediction to its best one."""
    most_products: int
    extrapolates: bool = False
    """Whether to try longer steps too, which is safe only where a minimum is known to exist."""

    def run(self, model: M, max_steps: int, gives_up: Callable[[M, Step], bool]) -> tuple[Solution, M]:
        """The solution and the last model. `gives_up` is asked before each step."""
        iterates, caution = [iterate(self.problem, model.point, model.at)], _LEAST_CAUTION
        for number in range(max_steps):
            at, residual = model.at, iterates[-1].gradient
            moving, face = self._free_face(model.point, residual)
            if not moving.any():
                return Solution(model.point, at.value, stacked(iterates), model=LocalModel(at)), model
            # Damping that fades with the gradient bounds the step where no row has curvature.
            damping = abs(residual).max() * caution / self.radius
            stiffness = at.curvature + damping + np.finfo(float).tiny
            allowed = ((self.tol * at.slope) ** 2 + slope_noise(at) ** 2) / stiffness
            preconditioner = model.preconditioner(stiffness, moving)
            move, is_solved = self._solve(
                model, moving, residual, preconditioner, damping / stiffness, allowed
            )
            step = Step(number, move, -residual @ move)
            if is_solved and step.decrement <= allowed:
                point = np.clip(model.point + move, *face)
                at = at._replace(gradient=at.gradient + model.times(point - model.point))
                last = iterate(self.problem, point, at)
                # Among correlated columns, a step that stops some at their kinks can undo the test.
                if np.any(point != model.point + move) and abs(last.gradient).max() > abs(residual).max():
                    return Solution(
                        model.point, at.value, stacked(iterates), model=LocalModel(model.at)
                    ), model
                history = stacked([*iterates, last])
                return Solution(point, at.value, history, model=LocalModel(at)), model
            if preconditioner.nearest is not None:
                # Among correlated columns, the others must make up for those that stop at a kink.
                bent = preconditioner.nearest(model.point + move, *face) - model.point
                if residual @ bent < 0:
                    move = bent
                    step = Step(number, move, -residual @ move)
            if gives_up(model, step) or (new := self._line_search(model, residual, move, face)) is None:
                break
            # More parameters may be moving than the rows can determine, and then long steps mislead.
            gain = (at.value - new.at.value + at.rounding) / step.decrement
            caution = caution * 10 if gain < _POOR_GAIN else max(caution / 2, _LEAST_CAUTION)
            model = new
            iterates.append(iterate(self.problem, model.point, model.at))
            progress.report("solving", number + 1)
        message = (
            f"Newton's method by conjugate gradients had not converged after {len(iterates) - 1} steps. It "
            "needs a loss without kinks, and is slow under a very weak penalty."
        )
        history = stacked(iterates)
        return Solution(
            model.point, model.at.value, history, Status.STEP_LIMIT, message, LocalModel(model.at)
        ), model

    def _free_face(self, point: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, tuple[Array, Array]]:
        """The parameters that may move, and the box in which the objective stays smooth."""
        if not self.problem.constrained:
            return np.ones(len(point), bool), (-np.inf, np.inf)
        penalty = self.problem.penalty
        return penalty.is_free(point) | (residual != 0), penalty.face(point, residual)

    def _solve(
        self,
        model: QuadraticModel,
        moving: np.ndarray,
        residual: np.ndarray,
        preconditioner: Preconditioner,
        damping: float,
        allowed: float,
    ) -> tuple[np.ndarray, bool]:
        """Newton's step, as accurate as its nearness to the optimum repays, and whether it got there."""
        from scipy.sparse.linalg import LinearOperator, cg

        def times(vector: np.ndarray) -> np.ndarray:
            product = model.times_among(moving, preconditioner.outward(vector))
            return preconditioner.inward(product) + damping * vector

        # After a product of long vectors, BLAS's threads would spin on the cores that the next pass needs.
        with one_blas_thread():
            gradient = preconditioner.inward(residual)
            size = np.sqrt(gradient @ gradient)
            if not 0 < size < np.inf:
                return 0 * residual, size == 0
            # The forcing term need not be finer than what is still needed to pass the test.
            cosine = size * np.sqrt(model.at.curvature) / (model.at.slope or 1)
            needed = np.sqrt(allowed) / size
            loosest = 0.1 if needed > 1 else 0.3
            forcing = np.clip(max(cosine**_FORCING_POWER, needed / 10), _FINEST_FORCING, loosest)
            operator = LinearOperator((len(gradient), len(gradient)), times, dtype=float)
            step, unsolved = cg(operator, -gradient / size, rtol=forcing, maxiter=self.most_products)
            return preconditioner.outward(step * size), not unsolved

    def _line_search(
        self, model: M, residual: np.ndarray, move: np.ndarray, face: tuple[Array, Array]
    ) -> M | None:
        """The model after as much of the projected step as passes Armijo's test."""
        at, decrement = model.at, -residual @ move
        if not decrement > 0:
            return None
        for share in _BACKTRACKING ** np.arange(_MOST_BACKTRACKS):
            new = model.moved(np.clip(model.point + share * move, *face))
            if new.at.value - at.value <= at.rounding + ARMIJO * min(residual @ (new.point - model.point), 0):
                return (
                    self._extrapolated(model, new, move, decrement)
                    if self.extrapolates and share == 1
                    else new
                )
        return None

    def _extrapolated(self, model: M, new: M, move: np.ndarray, decrement: float) -> M:
        """Down an exponential tail Newton's steps are far too short, and each costs many products."""
        share = 1.0
        while share < _LONGEST_STEP and new.at.gradient @ move < -_STILL_STEEP * decrement:
            share *= _EXTRAPOLATION
            farther = model.moved(model.point + share * move)
            if not farther.at.value < new.at.value:
                break
            new = farther
        return new
