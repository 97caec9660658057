"""What `fit_curve` takes, and what its result says and keeps."""

import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import fit_curve, losses, minimize

X = np.linspace(0, 4, 40)
Y = 2.5 * np.exp(-1.3 * X) + 0.05 * np.random.default_rng(0).standard_normal(len(X))


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x)


def line(p, x):
    return p[0] + p[1] * x


def aligned(values):
    """A copy at a multiple of 64 bytes. JAX shares the memory of such an array."""
    room = np.empty(len(values) + 8)
    skip = -room.ctypes.data % 64 // 8
    room[skip : skip + len(values)] = values
    return room[skip : skip + len(values)]


def test_r2_comes_from_the_curves_own_residuals():
    weights = 1 + X
    found = fit_curve(lambda a, x: a * x**2, X, Y, 1.0, weights=weights)
    total = weights @ (Y - np.average(Y, weights=weights)) ** 2
    assert found.r2 == pytest.approx(1 - weights @ (Y - found.params * X**2) ** 2 / total)
    facts = found.summary().facts
    assert found.r2 < 0 and facts["R squared"] == f"{found.r2:.4f}" and "All slopes zero" not in facts


def test_a_loss_with_a_link_predicts_the_mean(rng):
    counts = rng.poisson(np.exp(1 + X / 2))
    curve, linear = (
        fit_curve(line, X, counts, [0, 0], loss=losses.poisson),
        jaxreg.fit(X, counts, loss=losses.poisson),
    )
    for scale in ("mean", "linear"):
        assert_allclose(curve.predict(X, scale=scale), linear.predict(X, scale=scale), rtol=1e-8)
    assert_allclose(curve.stderr(), linear.stderr(), rtol=1e-6)
    assert curve.r2 == pytest.approx(linear.r2)


def test_later_changes_do_not_reach_a_fit():
    x, y, shift = map(aligned, (X, Y, 0 * X))
    stretch = 1.0

    def model(p, x):
        return decay(p, stretch * x + shift)

    found, expected = fit_curve(model, x, y, [1, 1]), fit_curve(decay, X, Y, [1, 1])
    x[:], y[:], shift[:], stretch = 7, 8, 9, 10.0
    assert_allclose(found.stderr(), expected.stderr(), rtol=1e-7)
    assert_allclose(found.predict(X), expected.predict(X), rtol=1e-7)
    assert_allclose(found.residuals, expected.residuals, atol=1e-8)


def test_a_change_that_cannot_be_kept_out_is_refused():
    class Settings:
        stretch = 1.0

    found = fit_curve(lambda p, x: decay(p, Settings.stretch * x), X, Y, [1, 1])
    found.predict(X)
    Settings.stretch = 2.0
    with pytest.raises(ValueError, match="has changed since the fit"):
        found.predict(X)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_a_fit_can_be_copied_and_pickled(clone):
    def model(p, x):
        return p["height"] * jnp.exp(-p["rate"] * x["time"])

    found = fit_curve(model, {"time": X}, Y, {"height": 1, "rate": 1}, weights=1 + X, loss=losses.huber(0.1))
    twin = clone(found)
    assert_array_equal(twin.predict({"time": [0.5, 9]}), found.predict({"time": [0.5, 9]}))
    assert_array_equal(twin.residuals, found.residuals)
    assert twin.stderr() == found.stderr() and str(twin.summary()) == str(found.summary())


@pytest.mark.slow
def test_a_model_with_reverse_mode_only():
    def solved(p, times):
        return odeint(lambda level, _, rate: -rate * level, p[0], times, p[1])

    times, exact = X[::8], 2.5 * np.exp(-1.3 * X[::8])
    curve = fit_curve(solved, times, exact, [2, 1])
    lowest = minimize(lambda p: jnp.sum((solved(p, times) - exact) ** 2), [2, 1])
    for found in (curve, lowest):
        assert found.converged
        assert_allclose(found.params, [2.5, 1.3], rtol=1e-5)


def test_an_index_past_the_end_is_named():
    def with_level(p, x):
        return decay(p, x) + p[2]

    for call in (
        lambda: fit_curve(with_level, X, Y, [1, 1]),
        lambda: jax.jit(lambda y: fit_curve(with_level, X, y, [1, 1]))(Y),
        lambda: minimize(lambda p: with_level(p, X).sum(), [1, 1]),
        lambda: minimize(lambda p: jax.lax.fori_loop(0, 3, lambda _, total: total + p[2], 0.0), [1, 1]),
    ):
        with pytest.raises(IndexError, match="index 2 of an axis of length 2"):
            call()
    groups = np.arange(len(X)) % 3
    found = fit_curve(lambda p, x: p[x["group"]], {"group": groups}, Y, np.zeros(3))
    assert_allclose(found.predict({"group": [-1]}), Y[groups == 2].mean())
    for index in (3, -4):
        with pytest.raises(ValueError, match=rf"index {index} \(entry 1 "):
            found.predict({"group": [0, index]})


def test_indices_are_checked_inside_loops():
    def polynomial(p, x):
        return jax.lax.fori_loop(0, 3, lambda i, total: total + p[i] * x**i, 0 * x)

    with pytest.raises(IndexError, match=r"index 2 .* length 2"):
        fit_curve(polynomial, X, Y, [1, 1])
    rows = {"group": np.arange(len(X)) % 2, "x": X}
    found = fit_curve(lambda p, x: jax.lax.map(lambda row: p[row["group"]] * row["x"], x), rows, Y, [1, 1])
    with pytest.raises(IndexError, match="index 7"):
        found.predict({"group": [7], "x": [1.0]})


def test_data_may_be_read_past_its_end_under_a_mask():
    ahead, shifted = np.arange(1, len(X) + 1), np.append(X[1:], 5)
    found = fit_curve(lambda a, x: a * jnp.where(ahead < len(X), x[ahead], 5), X, Y, 1.0)
    assert_allclose(found.params, shifted @ Y / (shifted @ shifted))
    with pytest.raises(IndexError, match=r"jnp\.clip"):
        fit_curve(lambda a, x: a * x[ahead], X, Y, 1.0)
    assert fit_curve(lambda a, x: a * x[jnp.clip(ahead, 0, len(X) - 1)], X, Y, 1.0).converged


def test_equal_bounds_fix_a_parameter():
    pinned = fit_curve(decay, X, Y, [1, 1], bounds=[(2.5, 2.5), (0, None)])
    fixed = fit_curve(decay, X, Y, [2.5, 1], fixed=[0])
    assert pinned.names == fixed.names
    assert_allclose([pinned.params, pinned.stderr()], [fixed.params, fixed.stderr()], rtol=1e-7)


def test_groups_must_line_up_with_the_targets():
    found, groups = fit_curve(decay, X, pd.Series(Y), [1, 1]), pd.Series(np.arange(len(X)) // 4)
    assert_array_equal(found.stderr(groups=groups), found.stderr(groups=groups.to_numpy()))
    for method in (found.stderr, found.covariance, found.conf_int, found.summary):
        with pytest.raises(ValueError, match="another order"):
            method(groups=groups[::-1])


def test_predict_runs_on_the_fitted_rows_once(monkeypatch):
    found, sizes = fit_curve(decay, X, Y, [1, 1]), []
    model_at = type(found)._model_at
    monkeypatch.setattr(type(found), "_model_at", lambda fit, x: sizes.append(len(x)) or model_at(fit, x))
    found.predict([1]), found.predict([2])
    assert sizes == [len(X), 1, 1]


def test_misaligned_series_are_refused():
    x, y = pd.Series(X), pd.Series(Y)[::-1]
    for call in (
        lambda: jaxreg.solve(x, y),
        lambda: fit_curve(decay, x, y, [1, 1]),
        lambda: fit_curve(decay, x, Y, [1, 1], weights=y**2),
        lambda: fit_curve(lambda p, x: decay(p, x[0] + x[1]), (x, y), Y, [1, 1]),
        lambda: minimize(lambda p, x, y: jnp.sum((decay(p, x) - y) ** 2), [1, 1], (x, y)),
    ):
        with pytest.raises(ValueError, match="another order"):
            call()


def test_a_list_of_pairs_is_read_as_in_scipy():
    free = fit_curve(decay, X, Y, [1, 1]).params
    for start in ([1, 1], (1, 1)):
        assert_allclose(fit_curve(decay, X, Y, start, bounds=[(0, 10), (0, None)]).params, free, rtol=1e-7)
    assert fit_curve(decay, X, Y, [1, 1], bounds=((0, 0), (2, 10))).params[0] == 2
    for start, bounds, message in [
        ([1, 1], [[0, 10], [0, 10]], "two ways"),
        ([1, 1], [(0, 10)] * 3, "3 pairs"),
        ({"rate": 1, "height": 1}, [(0, 10), (0, 1)], "which name"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_curve(decay, X, Y, start, bounds=bounds)


def test_a_jacobian_too_large_is_refused_at_once():
    with pytest.raises(ValueError, match="100,000 x 5,000"):
        fit_curve(lambda p, x: p[x["group"]], {"group": np.zeros(10**5, int)}, np.zeros(10**5), np.ones(5000))


@pytest.mark.slow
def test_traced_errors_follow_the_hosts(rng):
    weights = np.exp(1.5 * rng.standard_normal((3, len(X))))
    weights[1, :2], highs = [1e6, 0], np.array([10, 10, 1.0])

    def errors(weights, high):
        return fit_curve(decay, X, Y, [1, 1], weights=weights, bounds=(None, high)).stderr()

    with jax.enable_x64(True):
        traced = np.asarray(jax.vmap(errors)(weights, highs))
    for member in (0, 1):
        assert_allclose(traced[member], errors(weights[member], 10), rtol=1e-4)
    assert np.isnan(traced[2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.squared, losses.huber()])
@pytest.mark.parametrize("weights", [None, 1 + X])
def test_frequencies_stand_for_repeated_rows(loss, weights):
    counts = np.arange(len(X)) % 4
    rows = np.repeat(np.arange(len(X)), counts)
    short = fit_curve(decay, X, Y, [1, 1], loss=loss, weights=weights, frequencies=counts)
    long = fit_curve(
        decay, X[rows], Y[rows], [1, 1], loss=loss, weights=None if weights is None else weights[rows]
    )
    assert_allclose(short.conf_int(), long.conf_int(), rtol=1e-6)
    assert short.summary().facts == long.summary().facts
    if loss is losses.squared:
        with jax.enable_x64(True):
            traced = jax.jit(lambda f: fit_curve(decay, X, Y, [1, 1], weights=weights, frequencies=f))(counts)
            assert_allclose(traced.stderr(), long.stderr(), rtol=1e-4)


def test_frequencies_are_whole_numbers():
    with pytest.raises(ValueError, match=r"whole numbers.*row 1 "):
        fit_curve(decay, X, Y, [1, 1], frequencies=X)


def test_no_traced_product_is_rounded_on_a_gpu():
    basis = np.vander(X, 2)

    def slope(y):
        return fit_curve(lambda p, x: jnp.exp(x @ p), basis, y, [0, 0]).params[0]

    traced = jax.jit(jax.vmap(jax.grad(slope))).trace(np.float32([Y, Y]))
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products and all("HIGHEST" in product for product in products)


def test_a_straight_curve_has_the_p_values_of_the_line():
    x, y = [1, 2, 3, 4, 5], [3, 5, 8, 9, 10]
    curve = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, x, y, [0, 0])
    np.testing.assert_allclose(curve.p_values(), jaxreg.fit(x, y).p_values(), rtol=1e-6)
