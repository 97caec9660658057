"""Least squares and ridge regression by a factorisation, refined as far as the data calls for."""

from dataclasses import dataclass

import numpy as np

from jaxreg.problem import Evaluation, Problem, least_squares
from jaxreg.problem.whitening import whitening
from jaxreg.solvers.skeleton import Solution, Solver, Start, Visit

_EPS = np.finfo(np.float64).eps
_SMALL = 2**17  # Up to this many cells, extra precision costs about a millisecond.


@dataclass(frozen=True)
class ClosedForm(Solver):
    """The normal equations, for squared loss with no penalty or an l2 penalty.

    It factorises the centred and scaled columns: by Cholesky, or by QR where they are nearly dependent.
    Small or ill-conditioned problems are then refined in extra precision; large ones until an error bound
    promises ten digits.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 3], [3, 5, 7], solver=ClosedForm()).params
    array([1., 2.])
    """

    def objection(self, problem: Problem) -> str | None:
        if not problem.loss.is_squared:
            return f"{problem.loss} loss"
        return "an l1 penalty or bounds" if problem.constrained else None

    def run(self, problem: Problem, start: Start | None) -> Solution:
        columns, frame, skip = problem.columns, problem.frame, int(problem.frame.intercept)
        basis, (root, target, _) = whitening(problem), columns.factor
        coef = basis @ (target @ (root @ basis) if columns.whitener is None else columns.cross @ basis)
        point = np.append(columns.response_center, coef) if skip else coef

        def correction(at: Evaluation) -> np.ndarray:
            return -np.append(at.gradient[:skip], basis @ (at.gradient[skip:] @ basis))

        # Each coefficient's error is about `eps * sensitivity * size`.
        inflation = np.einsum("ij,ij->i", basis, basis)
        sensitivity, size = np.sqrt(inflation * inflation.sum()), np.abs(coef).sum() + columns.response_spread
        params, wanted = frame.to_user(point), np.maximum(np.abs(coef), 1e-4 * size)
        if skip:
            lever = frame.center / frame.scale
            sensitivity = np.append(1 + np.linalg.norm(lever @ basis) * np.sqrt(inflation.sum()), sensitivity)
            wanted = np.append(max(abs(params[0]), 1e-4 * size), wanted)
        error = _EPS * sensitivity * size

        if (
            columns.n_rows * problem.size <= _SMALL
            or np.any(error > 1e-7 * wanted)
            or columns.whitener is None
        ):
            contraction = min(1.0, 1e3 * _EPS * inflation.sum() * (1 + frame.distant * 1e16))
            for _ in range(8):
                at = least_squares.exactly(problem, params)
                move = correction(at)
                params = params + frame.to_user(move)
                length = np.abs(move[skip:]).max(initial=0.0)
                if np.all(contraction * length * sensitivity <= _EPS * wanted) or length <= _EPS * size / 8:
                    break
            point = frame.from_user(params)
        else:
            at, move = least_squares.from_gram(problem, point), 0 * point
            if np.any(error > 1e-10 * wanted) or at.rounding > 1e-10 * at.value:
                at = least_squares.from_rows(problem, point, hessian=False)
                move = correction(at)
            params = frame.to_user(point + move)
            point = point + move

        value = max(at.value + at.gradient @ move / 2, 0.0)
        origin = np.zeros(problem.size) if start is None else start.point
        first = least_squares.from_gram(problem, origin)
        gradient = least_squares.from_gram(problem, point).gradient
        trail = Visit(
            np.array([origin, point]), np.array([first.value, value]), np.array([first.gradient, gradient])
        )
        return Solution(point, value, trail, params=params)
