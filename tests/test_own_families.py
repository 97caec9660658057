"""A user's `Family` is read anew at each fit, and is assumed to be nothing that it does not state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses
from jaxreg.losses import Family, Loss, Targets


@pytest.fixture
def data(rng):
    x = rng.normal(size=101)
    return x, 1 + 2 * x + rng.normal(size=101)


def expectile(p, y, level):
    return jnp.where(y > p, level, 1 - level) * (p - y) ** 2


def fitted(x, y, loss):
    return jaxreg.fit(x, y, loss=loss).params


def solved(x, y, loss):
    with jax.enable_x64(True):
        coef, intercept, _ = jaxreg.solve(x, y, loss=loss)
        return np.append(intercept, coef)


def as_curve(x, y, loss):
    return jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, x, y, np.zeros(2), loss=loss).params


@pytest.mark.slow
@pytest.mark.parametrize("run", [fitted, solved, as_curve])
def test_a_formula_sees_its_variables_as_they_are_now(data, run):
    level = np.zeros(1)
    loss = Loss(Family("expectile", lambda p, y: expectile(p, y, jnp.sum(level)), convex=True, smooth=True))
    for level[0] in (0.1, 0.9):
        expected = fitted(*data, lambda p, y: expectile(p, y, float(level[0])))
        assert_allclose(run(*data, loss), expected, rtol=1e-6)


def test_stated_slopes_are_read_anew_too(data):
    def pinball(p, y):
        return jnp.maximum((1 - level) * (p - y), -level * (p - y))

    loss = Loss(Family("pinball", pinball, slopes=lambda: (-level, 1 - level)))
    for level in (0.1, 0.9):
        assert_allclose(fitted(*data, loss), fitted(*data, losses.quantile(level)), rtol=1e-9)


def test_a_copy_of_a_built_in_family_is_ones_own(data):
    family = dataclasses.replace(losses.log_cosh.family, formula=lambda p, y: expectile(p, y, level))
    for level in (0.1, 0.9):
        expected = fitted(*data, Loss(Family("expectile", expectile), (level,)))
        assert_allclose(fitted(*data, Loss(family)), expected, rtol=1e-7)


def test_a_threshold_is_estimated_beside_closed_over_arrays(data):
    halves = np.array([0.5, 0.5])
    family = Family("huber", lambda p, y, c: jnp.sum(halves * losses.huber(c)(p, y)), tuning=1.345)
    fit, built_in = jaxreg.fit(*data, loss=Loss(family)), jaxreg.fit(*data, loss=losses.huber())
    assert_allclose(fit.params, built_in.params, rtol=1e-6)
    assert_allclose(fit.loss.parameters, built_in.loss.parameters, rtol=1e-6)


@pytest.mark.slow
def test_a_fits_loss_can_be_used_again_in_32_bits(data):
    fit = jaxreg.fit(*data, loss=Loss(Family("expectile", expectile, mean=np.exp, link=np.log), (0.2,)))
    assert_allclose(fit.loss(1.0, 3), 0.8, rtol=1e-6)
    assert_allclose(jaxreg.solve(*data, loss=fit.loss).coef, fit.coef, rtol=1e-4)


def test_a_fit_keeps_the_mean_function_that_it_was_fitted_with():
    x, fits = np.arange(1.0, 6), []
    for power in (1.0, 2.0):
        root = Family("root", lambda p, y: (p - y ** (1 / power)) ** 2, lambda p: p**power)  # noqa: B023
        fits.append(jaxreg.fit(x, x**power, loss=Loss(root)))
    assert_allclose([fit.predict([7])[0] for fit in fits], [7, 49])


@pytest.mark.parametrize("targets", [None, Targets(lambda y: (y == 0) | (y == 1), "0 or 1")])
def test_separated_classes_have_no_minimum(data, targets):
    loss = Loss(Family("logit", lambda p, y: jnp.logaddexp(0, p) - y * p, targets=targets))
    with pytest.raises(jaxreg.NoMinimumError, match=r"'x0'.*separated"):
        jaxreg.fit(data[0], data[0] > 0.5, loss=loss)


def test_checked_targets_do_not_imply_a_lower_bound(data):
    loss = Loss(
        Family("logit", lambda p, y: jnp.logaddexp(0, p) - y * p, targets=Targets(np.isfinite, "real"))
    )
    with pytest.raises(jaxreg.NoMinimumError, match="no lower bound"):
        jaxreg.fit(data[0], data[1] + 10, loss=loss)


def test_neither_smoothness_nor_convexity_is_assumed(data):
    fit = jaxreg.fit(*data, loss=Loss(Family("distance", lambda p, y: jnp.abs(p - y))))
    assert_allclose(fit.value, jaxreg.fit(*data, loss=losses.absolute).value, rtol=1e-8)
    assert "a local minimum" in fit.message


def test_a_loss_that_overrides_its_call_is_refused(data):
    class Doubled(Loss):
        def __call__(self, prediction, target):
            return (prediction - 2 * target) ** 2

    with pytest.raises(TypeError, match="Doubled overrides"):
        jaxreg.fit(*data, loss=Doubled(losses.squared.family))


def test_a_saved_fit_does_not_predict_without_its_mean_function(tmp_path):
    loss = Loss(Family("log_normal", lambda p, y: (p - jnp.log(y)) ** 2, np.exp, np.log))
    jaxreg.fit([0, 1, 2], [1, 2, 4], loss=loss).save(tmp_path / "fit.json")
    with pytest.raises(ValueError, match=r"loss=\.\.\."):
        jaxreg.load(tmp_path / "fit.json").predict([3])
    assert_allclose(jaxreg.load(tmp_path / "fit.json", loss=loss).predict([3]), 8)
