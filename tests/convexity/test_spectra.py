import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.convexity import (
    classify_stationary_point,
    hessian_eigenvalues,
    is_positive_definite,
    is_positive_semidefinite,
)


def test_eigenvalues_are_float64_for_a_float32_pytree():
    def fn(params, weights):
        return jnp.sum(weights * params["w"] ** 2) - params["b"] ** 2

    weights = np.array([1 + 1e-12, 1e-20])
    jax.jit(lambda: 2 * weights * jnp.ones(2))()
    values = hessian_eigenvalues(fn, {"w": jnp.ones(2), "b": 1}, args=(weights,))
    assert isinstance(values, np.ndarray) and not jax.config.jax_enable_x64
    np.testing.assert_allclose(values, [-2, 2e-20, 2 + 2e-12], rtol=1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_definiteness_does_not_depend_on_units(dtype, rng):
    factor, units = rng.normal(size=(5, 5)), np.outer(*[10.0 ** rng.uniform(-8, 8, 5)] * 2)
    full, singular = factor.T @ factor + np.eye(5), factor[:3].T @ factor[:3]
    answers = [
        (is_positive_definite(m), is_positive_semidefinite(m))
        for m in ((units * matrix).astype(dtype) for matrix in (full, singular, singular - 1e-3 * np.eye(5)))
    ]
    assert answers == [(True, True), (False, True), (False, False)]


def test_a_zero_diagonal_entry_allows_nothing_else_in_its_row():
    assert is_positive_semidefinite([[0, 0], [0, 1]])
    assert not is_positive_semidefinite([[0, 1e-30], [1e-30, 1]])


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda w: 1e12 * w[0] ** 2 + 1e-12 * w[1] ** 2, "minimum"),
        (lambda w: -w @ w, "maximum"),
        (lambda w: w[0] * w[1], "saddle"),
        (lambda w: w[0] ** 2 + w[1] ** 4, "degenerate"),
        (lambda w: w @ w + w[0], "not stationary"),
    ],
)
def test_stationary_points(fn, kind):
    assert classify_stationary_point(fn, np.zeros(2)) == kind


@pytest.mark.parametrize("matrix", [np.ones((2, 3)), [[np.nan]], np.ones(2), np.ones((0, 0))])
def test_a_bad_matrix_is_refused(matrix):
    with pytest.raises(ValueError, match="matrix"):
        is_positive_definite(matrix)


def test_a_hessian_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="not finite"):
        hessian_eigenvalues(jnp.sqrt, -1.0)


def test_a_hessian_is_the_same_in_batches(rng, monkeypatch):
    A = rng.normal(size=(20, 7))
    monkeypatch.setattr("jaxreg.convexity.spectra._BATCH_CELLS", 60)
    found = hessian_eigenvalues(lambda w: ((A @ w) ** 2).sum() / 2, np.zeros(7))
    np.testing.assert_allclose(found, np.linalg.eigvalsh(A.T @ A), rtol=1e-12)


def test_a_hessian_too_large_to_decompose_is_refused():
    with pytest.raises(ValueError, match=r"12,490 numbers, and the limit here is 10,000"):
        hessian_eigenvalues(lambda w: w @ w, np.zeros(12_490))
