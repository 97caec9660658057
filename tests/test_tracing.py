"""Users often run their function under a 32-bit `jit` first, after which JAX remembers its arrays rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg


@pytest.fixture
def used(rng):
    X, y = rng.standard_normal((50, 2)), rng.standard_normal(50)
    mse = jax.jit(lambda w: jnp.mean((X @ w - y) ** 2))
    mse(jnp.zeros(2))
    return X, y, mse


def test_minimize_sees_the_arrays_in_float64(used):
    X, y, mse = used
    assert_allclose(jaxreg.minimize(mse, np.zeros(2)).params, np.linalg.lstsq(X, y)[0], rtol=1e-12)


def test_the_hessian_sees_the_arrays_in_float64(used):
    X, _, mse = used
    expected = np.linalg.eigvalsh(2 * X.T @ X / 50)
    assert_allclose(jaxreg.convexity.hessian_eigenvalues(mse, np.zeros(2)), expected, rtol=1e-12)


def test_a_check_sees_the_arrays_in_float64(used):
    assert jaxreg.convexity.check(used[2], like=np.zeros(2)).verdict == "convex"


def test_a_curve_sees_the_arrays_in_float64(rng):
    shape = rng.standard_normal(4)
    model = jax.jit(lambda p, x: p[0] * jnp.sin(x[:, None] * shape).sum(axis=1))
    x = np.arange(9.0)
    model(jnp.ones(1), x)
    fit = jaxreg.fit_curve(model, x, 3 * np.sin(np.outer(x, shape)).sum(axis=1), np.ones(1))
    assert_allclose(fit.params, 3, rtol=1e-12)
