"""Truncated Newton (Dembo and Steihaug, 1983): each step is solved roughly, by conjugate gradients.

Under l1 terms and bounds, it is solved for the coefficients that can move, and stops each at its first kink.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxreg import progress
from jaxreg.linalg.quadratic import is_inside, room
from jaxreg.penalties import Terms
from jaxreg.problem import Evaluation
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers.newton import slope_noise, steepest
from jaxreg.solvers.skeleton import Solution, Visit, stacked


class Whitener(NamedTuple):
    """The products with a matrix `T` for which `T' hessian T` is near the identity, and with `T'`."""

    outward: Callable[[np.ndarray], np.ndarray]
    inward: Callable[[np.ndarray], np.ndarray]


class Model(Protocol):
    """An objective around one point."""

    point: np.ndarray
    at: Evaluation

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The Hessian's product with a vector."""

    def whitener(self, stiffness: float, moving: np.ndarray) -> Whitener:
        """For the `moving` parameters alone, where a row's typical curvature is `stiffness`."""

    def moved(self, point: np.ndarray) -> Self:
        """The same objective around another point."""


class Step(NamedTuple):
    """What a caller sees before a step is taken."""

    number: int
    move: np.ndarray
    decrement: float
    solved: bool
    """Whether conjugate gradients got as accurate as was asked."""


class Truncated(NamedTuple):
    penalty: Terms | None
    """None where no parameter has a kink or a bound."""
    tol: float
    reach: float
    """A typical distance from a row's prediction to its best one."""
    most_products: int
    stretch: bool = False
    """Whether to try longer steps too, which is safe only where a minimum is known to exist."""

    def run(self, model: Model, max_steps: int, gives_up: Callable[..., bool]) -> tuple[Solution, Model]:
        """The solution and the last model. `gives_up(model, step)` is asked before each step."""
        visits = [Visit(model.point, model.at.value, steepest(self.penalty, model.point, model.at.gradient))]
        caution = 0.01
        for number in range(max_steps):
            at, push, kinks = model.at, visits[-1].gradient, self.penalty and self.penalty.kinks
            moving = (
                np.ones(len(push), bool) if kinks is None else is_inside(model.point, *kinks) | (push != 0)
            )
            if not moving.any():
                return Solution(model.point, at.value, stacked(visits), gradient=at.gradient), model
            limits = (-np.inf, np.inf) if kinks is None else room(model.point, push, *kinks)
            # Damping that fades with the gradient bounds the step where no row has curvature.
            damping = np.abs(push).max() * caution / self.reach
            stiffness = at.curvature + damping + np.finfo(float).tiny
            allowed = ((self.tol * at.slope) ** 2 + slope_noise(at) ** 2) / stiffness
            move, solved = self._solve(
                model, push, model.whitener(stiffness, moving), damping / stiffness, allowed
            )
            step = Step(number, move, -push @ move, solved)
            if solved and step.decrement <= allowed:
                point = np.clip(model.point + move, *limits)
                gradient = at.gradient + model.times(point - model.point)
                trail = stacked([*visits, Visit(point, at.value, steepest(self.penalty, point, gradient))])
                return Solution(point, at.value, trail, gradient=gradient), model
            if gives_up(model, step) or (new := self._searched(model, push, move, limits)) is None:
                break
            # More parameters may be moving than the rows can determine, and then long steps mislead.
            gained = (at.value - new.at.value + at.rounding) / step.decrement
            model, caution = new, caution * 10 if gained < 0.2 else max(caution / 2, 0.01)
            visits.append(
                Visit(model.point, model.at.value, steepest(self.penalty, model.point, model.at.gradient))
            )
            progress.report("solving", number + 1)
        failure = (
            f"Newton's method by conjugate gradients had not converged after {len(visits) - 1} steps. It "
            "needs a loss without kinks, and is slow under a very weak penalty."
        )
        return Solution(
            model.point, model.at.value, stacked(visits), failure, gradient=model.at.gradient
        ), model

    def _solve(
        self, model: Model, push: np.ndarray, whitener: Whitener, damping: float, allowed: float
    ) -> tuple[np.ndarray, bool]:
        """Newton's step, as accurate as its nearness to the optimum repays, and whether it got there."""
        from scipy.sparse.linalg import LinearOperator, cg

        def times(vector: np.ndarray) -> np.ndarray:
            return whitener.inward(model.times(whitener.outward(vector))) + damping * vector

        # After a product of long vectors, BLAS's threads would spin on the cores that the next pass needs.
        with one_blas_thread():
            slope = whitener.inward(push)
            if not 0 < (size := np.sqrt(slope @ slope)) < np.inf:
                return 0 * push, size == 0
            cosine, needed = (
                size * np.sqrt(model.at.curvature) / (model.at.slope or 1),
                np.sqrt(allowed) / size,
            )
            share = np.clip(max(cosine**0.7, 0.1 * needed), 1e-4, 0.1 if needed > 1 else 0.3)
            operator = LinearOperator((len(slope),) * 2, times, dtype=float)
            step, unsolved = cg(operator, -slope / size, rtol=share, maxiter=self.most_products)
            return whitener.outward(step * size), not unsolved

    def _searched(self, model: Model, push: np.ndarray, move: np.ndarray, limits: tuple) -> Model | None:
        """The model after the step, or after as much of it as lowers the objective."""
        at, fall = model.at, -push @ move
        for share in 0.4 ** np.arange(30 * (fall > 0)):
            new = model.moved(np.clip(model.point + share * move, *limits))
            if new.at.value - at.value <= at.rounding + 1e-4 * min(push @ (new.point - model.point), 0):
                # Down an exponential tail Newton's steps are far too short, and each costs many products.
                while self.stretch and 1 <= share < 8 and new.at.gradient @ move < -0.15 * fall:
                    farther = model.moved(model.point + (share := 1.8 * share) * move)
                    if not farther.at.value < new.at.value:
                        break
                    new = farther
                return new
        return None
