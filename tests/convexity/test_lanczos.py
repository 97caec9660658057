import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import convexity
from jaxreg.linalg import lanczos

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(70, 6)), RNG.normal(size=70)
NETWORK = {"hidden": RNG.normal(size=(6, 12)), "out": RNG.normal(size=12)}
BATCHES = [(X[:30], Y[:30]), (X[30:60], Y[30:60]), (X[60:], Y[60:])]


def loss(params, X, y):
    return jnp.mean((jnp.tanh(X @ params["hidden"]) @ params["out"] - y) ** 2) + params["out"] @ params["out"]


def quadratic(w, curvatures):
    return curvatures @ w**2 / 2


@pytest.fixture(scope="module")
def spectrum():
    return convexity.hessian_eigenvalues(loss, NETWORK, (X, Y))


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [{"args": (X, Y)}, {"args": (X, Y), "batch_size": 32}, {"batches": BATCHES}],
    ids=lambda data: list(data)[-1],
)
def test_both_ends_match_the_whole_spectrum(spectrum, data):
    assert_allclose(convexity.hessian_eigenvalues(loss, NETWORK, largest=5, **data), spectrum[-5:], 1e-10)
    assert_allclose(convexity.hessian_eigenvalues(loss, NETWORK, smallest=3, **data), spectrum[:3], 1e-10)


@pytest.mark.parametrize(
    "curvatures",
    [
        np.repeat(np.linspace(0, 1, 100), 4),
        np.append(np.linspace(0, 1, 397), [5, 5, 5]),
        np.append(np.zeros(397), [1, 2, 3]),
        np.geomspace(1e-12, 1e12, 400),
        np.ones(400),
        np.zeros(400),
    ],
    ids=["all repeated", "outlier repeated", "low rank", "graded", "identity", "zero"],
)
def test_a_repeated_eigenvalue_is_listed_as_often_as_it_occurs(curvatures):
    found = convexity.hessian_eigenvalues(quadratic, np.zeros(400), (curvatures,), largest=6)
    assert_allclose(found, np.sort(curvatures)[-6:], rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_copies_that_rounding_has_half_revealed_are_found(dtype):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        size, count = rng.integers(90, 200), rng.integers(2, 15)
        values = rng.choice(rng.normal(size=size // 3), size)
        turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
        matrix, tol = (turn * values @ turn.T).astype(dtype), np.finfo(dtype).eps ** 0.5
        found, converged = lanczos.Lanczos(matrix.dot, size, dtype, rng).largest(count, tol)
        assert converged
        assert_allclose(found, np.sort(values)[::-1][:count], rtol=tol)


@pytest.mark.parametrize("count", [1, 60, 84])
def test_any_count_up_to_the_size(spectrum, count):
    found = convexity.hessian_eigenvalues(loss, NETWORK, (X, Y), largest=count)
    assert_allclose(found, spectrum[-count:], atol=1e-10)


def test_a_large_float32_model_stays_float32():
    curvatures, dtypes = 1 / np.arange(1.0, 50_001), set()

    def fn(w, curvatures):
        dtypes.update([w.dtype, curvatures.dtype])
        return quadratic(w, curvatures)

    found = convexity.hessian_eigenvalues(fn, jnp.zeros(50_000), (curvatures,), largest=10)
    assert_allclose(found, curvatures[9::-1], rtol=1e-5)
    assert dtypes == {np.dtype(np.float32)}


def test_a_run_that_ends_unconverged_warns(monkeypatch):
    monkeypatch.setattr(lanczos, "MOST_PRODUCTS", 25)
    with pytest.warns(jaxreg.ConvergenceWarning, match="smallest eigenvalues had not converged"):
        convexity.hessian_eigenvalues(quadratic, np.zeros(400), (np.geomspace(1e-3, 1, 400),), smallest=2)


def test_the_trace_is_within_its_standard_error(spectrum):
    assert float(convexity.hessian_trace(loss, NETWORK, (X, Y))) == pytest.approx(spectrum.sum(), rel=1e-10)
    value, stderr = convexity.hessian_trace(loss, NETWORK, (X, Y), probes=60)
    assert 0 < abs(value - spectrum.sum()) < 3 * stderr < 0.3 * abs(spectrum).sum()


def test_the_density_has_the_moments_of_the_spectrum():
    curvatures = np.append(np.linspace(-1, 2, 399), 10)
    density = convexity.spectral_density(quadratic, np.zeros(400), (curvatures,), steps=30, probes=50)
    assert_allclose(density.nodes[[0, -1]], [-1, 10], rtol=1e-2)
    assert density.weights @ np.cos(density.nodes) == pytest.approx(np.cos(curvatures).mean(), rel=0.02)
    ax = density.plot()
    grid, heights = ax.lines[0].get_data()
    assert heights.sum() * (grid[1] - grid[0]) == pytest.approx(1, rel=1e-3)
    plt.close(ax.figure)


def test_an_equinox_model_is_taken_as_it_is():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(6, "scalar", 1, 0, key=jax.random.key(0))
    found = convexity.hessian_eigenvalues(lambda m: jnp.mean(jax.vmap(m)(X) ** 2), model, largest=2)
    design = np.column_stack([X, np.ones(70)])
    assert_allclose(found, np.linalg.eigvalsh(2 * design.T @ design / 70)[-2:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"smallest": 1}, "not both"),
        ({"largest": 85}, "only 84 parameters"),
        ({"largest": 0}, "largest must be 1 or more"),
        ({"largest": None, "batch_size": 8}, "need largest"),
        ({"args": (), "batches": iter(BATCHES)}, "only once"),
        ({"args": (X, Y * np.nan)}, "not finite"),
        ({"fn": lambda p, X, y: len(y) * loss(p, X, y), "batch_size": 35}, "must be a mean"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        convexity.hessian_eigenvalues(**{"fn": loss, "x": NETWORK, "args": (X, Y), "largest": 2} | changes)
