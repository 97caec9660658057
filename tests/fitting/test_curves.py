"""`fit_curve` against NIST, SciPy and linear fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit, least_squares

import jaxreg
from jaxreg import fit_curve, losses, solvers
from tests import nist_nonlinear
from tests.support import digits

X = np.linspace(0, 4, 40)
START = {"height": 1.0, "level": 0.0, "rate": 1.0}


def decay(p, x):
    return p["height"] * jnp.exp(-p["rate"] * x) + p["level"]


def plain(x, height, level, rate):
    return height * np.exp(-rate * x) + level


def line(p, x):
    return p[0] * x + p[1]


def values(params):
    return np.array(jax.tree.leaves(params)).T


@pytest.fixture
def y(rng):
    return plain(X, 2.5, 0.5, 1.3) + 0.05 * rng.standard_normal(len(X))


@pytest.mark.parametrize("name", nist_nonlinear.MODELS)
def test_nist_from_both_starts(reference_data, name):
    x, y, starts, certified, errors = nist_nonlinear.read(reference_data, name)
    for start in starts:
        found = fit_curve(nist_nonlinear.MODELS[name], x, y, start)
        assert found.converged and digits(found.params, certified) >= 6
        # Lanczos1's residuals are rounding errors, and so are its standard errors.
        assert name == "Lanczos1" or digits(found.stderr(), errors) >= 4


@pytest.mark.parametrize("start", [(0.5, 0.5), (2, 1), (1e-12, 0), (1e9, -1e-9)])
def test_float32_data_does_not_return_the_start(start):
    x = np.arange(1, 6, dtype=np.float32)
    found = fit_curve(line, x, 2 * x + 1, start)
    assert found.converged and found.history.params[0][0] == start[0]
    assert_allclose(found.params, (2, 1), rtol=1e-12)


def test_timestamps_cost_no_digits():
    found = fit_curve(line, 1.8e9 + 60 * np.arange(5), 7 + np.arange(5) / 2, (1, 1))
    assert found.converged
    assert_allclose(found.params, (1 / 120, -14999993), rtol=1e-8)


@pytest.mark.slow
def test_a_dose_of_zero_has_a_finite_slope():
    def hill(p, x):
        return p[0] / (1 + (x / p[1]) ** p[2])

    assert_allclose(fit_curve(hill, X, 2 / (1 + (X / 1.5) ** 0.8), [1, 1, 0.5]).params, [2, 1.5, 0.8])
    root = jax.jit(lambda y: fit_curve(lambda a, x: jnp.sqrt(a * x), X, y, 1.0).params)
    assert_allclose(root(np.sqrt(3 * X)), 3, rtol=1e-5)


def test_weights_and_errors_match_scipy(rng, y):
    sigma = rng.uniform(0.5, 2, len(X))
    expected, covariance = curve_fit(plain, X, y, [1, 0, 1], sigma, xtol=1e-14, ftol=1e-14)
    found = fit_curve(
        decay, np.append(X, np.nan), np.append(y, np.inf), START, weights=np.append(sigma**-2, 0)
    )
    assert_allclose(values(found.params), expected, rtol=1e-6)
    assert_allclose(found.covariance("classical"), covariance, rtol=1e-5)
    assert_allclose(found.residuals[:-1], y - found.predict(X), atol=1e-12)
    assert "rate" in str(found.summary())


def test_a_bound_that_binds_acts_as_a_fixed_value(y):
    bounded = fit_curve(decay, X, y, START, bounds={"rate": (0, 1)})
    held = fit_curve(decay, X, y, START, fixed=["rate"])
    linear = jaxreg.fit(np.exp(-X), y)
    for found in (bounded, held):
        assert_allclose(values(found.params), [*linear.params[::-1], 1], rtol=1e-8)
    assert_allclose(values(held.stderr()), [*linear.stderr()[::-1], 0], rtol=1e-8)
    for method in (bounded.stderr, bounded.conf_int, bounded.covariance):
        with pytest.raises(jaxreg.NoErrorsError, match="A bound holds 'rate'"):
            method()
    assert "A bound holds 'rate'" in str(bounded.summary())


@pytest.mark.slow
def test_robust_losses_ignore_outliers(y):
    y[[3, 20, 30]] += [40, -30, 500]
    peer = least_squares(
        lambda p: plain(X, *p) - y, [2, 0, 1], loss="huber", f_scale=0.1, xtol=1e-14, ftol=1e-14
    )
    assert_allclose(values(fit_curve(decay, X, y, START, loss=losses.huber(0.1)).params), peer.x, rtol=1e-6)
    for loss in (losses.absolute, losses.huber(), losses.tukey()):
        found = fit_curve(decay, X, y, START, loss=loss)
        assert found.converged and np.all(values(found.stderr()) < 0.2)
        assert_allclose(values(found.params), [2.5, 0.5, 1.3], rtol=0.1)


def test_an_optax_optimiser_reaches_the_same_fit(y):
    found = fit_curve(decay, X, 1e6 * y, {"height": 1e6, "level": 0, "rate": 1}, solver=optax.adam(0.05))
    assert_allclose(
        values(found.params) / [1e6, 1e6, 1], values(fit_curve(decay, X, y, START).params), rtol=1e-6
    )


@pytest.mark.slow
def test_a_plateau_or_a_ridge_is_not_taken_for_a_minimum(y):
    def peak(p, x):
        return p[0] * jnp.exp(-((x - p[1]) ** 2))

    with pytest.warns(jaxreg.ConvergenceWarning, match="does not respond"):
        assert not fit_curve(peak, X, y, [1, 1000]).converged
    with pytest.warns(jaxreg.ConvergenceWarning, match="grow without bound"):
        fit_curve(lambda p, x: p[0] * x / (p[1] + x), X, X**2, [1, 1])
    with pytest.warns(jaxreg.ConvergenceWarning, match="after 1 steps"):
        fit_curve(decay, X, y, START, solver=solvers.Newton(max_steps=1))
    with pytest.warns(jaxreg.RankWarning, match="does not determine"):
        assert_allclose(
            fit_curve(lambda p, x: p[0] * p[1] * x, X, 3 * X + y, [0, 0]).params.prod(), 3.2, rtol=0.1
        )
    twins = fit_curve(
        lambda p, x: jnp.exp(-p[0] * x) + jnp.exp(-p[1] * x), X, np.exp(-X) + np.exp(-3 * X), [2, 2]
    )
    assert_allclose(np.sort(twins.params), [1, 3])


def test_vmap_gives_each_fit(rng, y):
    Y = (y + 0.05 * rng.standard_normal((300, len(X)))).astype(np.float32)
    Y[1, 0] = np.nan
    found = jax.vmap(lambda y: fit_curve(decay, X, y, START))(Y)
    assert found.value.dtype == np.float32 and np.flatnonzero(~found.converged).tolist() == [1]
    for i in (0, 299):
        expected = fit_curve(decay, X, Y[i], START)
        assert_allclose(values(found.params)[i], values(expected.params), rtol=1e-4)
        assert_allclose(values(found.stderr())[i], values(expected.stderr()), rtol=1e-3)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(y):
    def rate(y, stretch):
        return fit_curve(lambda p, x: decay(p, stretch * x), X, y, START).params["rate"]

    with jax.enable_x64(True):
        by_y, by_stretch = map(np.asarray, jax.grad(rate, (0, 1))(y, 1.0))
    move = 1e-4 * np.cos(5 * X)
    assert_allclose(by_y @ move, (rate(y + move, 1.0) - rate(y - move, 1.0)) / 2, rtol=1e-4)
    assert_allclose(by_stretch, -rate(y, 1.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda p, x: jnp.log(x - p["rate"])}, "model returns NaN at the start, in row 0"),
        ({"model": lambda p, x: jnp.sqrt(p["level"]) + x}, "derivative in '.*' is"),
        ({"model": lambda p, x: decay(p, x)[:, None] - x}, r"shape \(40, 40\), but y has shape \(40,\)"),
        ({"y": np.where(X > 3.9, np.nan, X)}, "y has NaN in row 39"),
        ({"weights": -X}, "row 1"),
        ({"fixed": ["speed"]}, "names 'speed'"),
        ({"bounds": {"rate": (2, 1)}}, "no value for 'rate'"),
        ({"start": {**START, "rate": np.nan}}, "'rate' is nan"),
    ],
)
def test_faults_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_curve(**{"model": decay, "x": X, "y": X, "start": START, **changes})
