from fractions import Fraction

import numpy as np
import pytest

from jaxreg.linalg import compensated
from jaxreg.linalg.conjugate_gradients import conjugate_gradients
from jaxreg.linalg.quadratic import minimize_quadratic


def test_products_have_twenty_five_digits(rng):
    matrix, vector = rng.uniform(-1, 1, (2, 3000)), rng.standard_normal(3000)
    high, low = compensated.product(compensated.slices(matrix), compensated.Pair(vector, 0 * vector))
    for row, parts in zip(matrix, zip(high, low, strict=True), strict=True):
        truth = sum(Fraction(a) * Fraction(b) for a, b in zip(row, vector, strict=True))
        assert abs(sum(map(Fraction, parts)) - truth) < 1e-25 * np.abs(vector).sum()


@pytest.mark.parametrize("seed", range(20))
def test_no_coordinate_can_improve_the_quadratics_minimum(seed):
    rng = np.random.default_rng(seed)
    root = rng.standard_normal((rng.integers(20, 120), 60)) + 3 * rng.standard_normal(60)
    hessian, slope = root.T @ root + 1e-6 * np.eye(60), 3 * rng.standard_normal(len(root)) @ root
    l1 = rng.choice([0, 1, 10], 60)
    low, high = rng.choice([-np.inf, -0.1, 0], 60), rng.choice([np.inf, 0.2], 60)
    x = minimize_quadratic(hessian, slope, np.zeros(60), l1, low, high)
    free = x - (slope + hessian @ x) / hessian.diagonal()
    best = np.clip(np.sign(free) * np.maximum(np.abs(free) - l1 / hessian.diagonal(), 0), low, high)
    assert np.abs(best - x).max() < 1e-9


def test_conjugate_gradients_solve_a_singular_system_by_vector_and_by_columns(rng):
    root = rng.standard_normal((6, 10))
    matrix = root.T @ root
    rights = matrix @ rng.standard_normal((10, 3)) * [1, 1e-3, 0]

    def is_unsolved(residual):
        return np.linalg.norm(residual, axis=0) > 1e-10

    for right in (rights, rights[:, 0]):
        found = conjugate_gradients(matrix.dot, np.copy, right, is_unsolved, 50)
        assert found.is_solved and np.allclose(found.solution, np.linalg.pinv(matrix) @ right, atol=1e-9)
        assert not conjugate_gradients(matrix.dot, np.copy, right, is_unsolved, 2).is_solved
