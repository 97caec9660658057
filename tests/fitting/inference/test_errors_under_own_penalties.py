"""A user's smooth penalty has standard errors, and one with kinks has none."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties


@dataclass(frozen=True)
class Quadratic(penalties.Penalty):
    matrix: np.ndarray
    is_smooth = True

    def __call__(self, coef):
        return coef @ self.matrix @ coef / 2

    def prox(self, coef, step):
        return jnp.linalg.solve(np.eye(len(coef)) + step * self.matrix, coef)


class Undeclared(Quadratic):
    is_smooth = False


@pytest.mark.parametrize("is_aliased", [False, True])
def test_least_squares_has_the_textbook_covariance(rng, is_aliased):
    X, y = rng.normal(size=(100, 3)) * [1, 10, 0.1], rng.normal(size=100)
    X[:, 2] = X[:, 0] if is_aliased else X[:, 2]
    matrix = 0.1 * np.array([[2.0, -1, 0], [-1, 2, -1], [0, -1, 1]])
    found, design = jaxreg.fit(X, y, penalty=Quadratic(matrix)), np.column_stack([np.ones(100), X])
    penalty = np.pad(matrix, (1, 0))
    scores = design * -found.residuals[:, None] + penalty @ found.params
    bread = np.linalg.inv(design.T @ design + 100 * penalty)
    assert_allclose(found.covariance("HC0"), bread @ scores.T @ scores @ bread, rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.logistic, losses.multinomial], ids=str)
def test_a_ridge_of_your_own_has_the_intervals_of_l2(rng, loss):
    X, y = rng.normal(3, size=(200, 2)), rng.integers(2 if loss.is_binary else 3, size=200)
    own = jaxreg.fit(X, y, loss=loss, penalty=Quadratic(1e-3 * np.eye(2)))
    built_in = jaxreg.fit(X, y, loss=loss, penalty=penalties.l2(1e-3))
    for kind in ("classical", "HC1"):
        assert_allclose(own.conf_int(kind), built_in.conf_int(kind), rtol=1e-5)


def test_a_penalty_that_may_have_kinks_is_refused(rng):
    found = jaxreg.fit(rng.normal(size=(50, 2)), rng.normal(size=50), penalty=Undeclared(np.eye(2)))
    with pytest.raises(jaxreg.NoErrorsError, match="penalty with kinks"):
        found.stderr()
    assert found.convexity().is_global
