import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import softplus
from jax.scipy.special import log_ndtr

from jaxreg import losses
from jaxreg.convexity import Box, check_linear_model

REAL, COUNTS, BINARY = Box(-5, 1e6), Box(0, 50), np.array([0.0, 1.0])


def report_of(loss, targets, hessian=((1, 0), (0, 1)), **options):
    return check_linear_model(
        loss, targets, np.array(hessian), **{"determined": True, "ridge": False} | options
    )


def never_built():
    raise AssertionError("the rows were read")


@pytest.mark.parametrize(
    ("loss", "targets", "unique"),
    [
        (losses.squared, REAL, True),
        (losses.absolute, REAL, None),
        (losses.quantile(0.9), REAL, None),
        (losses.huber(1.345), REAL, None),
        (losses.log_cosh, REAL, True),
        (losses.logistic, BINARY, True),
        (losses.probit, BINARY, True),
        (losses.poisson, COUNTS, True),
        (losses.gamma, Box(0.1, 9), True),
        (losses.tweedie(1.3), COUNTS, True),
        (losses.negative_binomial(0.3), COUNTS, True),
        (optax.huber_loss, REAL, None),
        (lambda p, y: y * softplus(-p) + (1 - y) * softplus(p), Box(0, 1), True),
        (lambda p, y: -y * log_ndtr(p) - (1 - y) * log_ndtr(-p), Box(0, 1), True),
        (lambda p, y: jnp.maximum(p, 0) - y * p + jnp.log1p(jnp.exp(-abs(p))), Box(0, 1), True),
        (lambda p, y: jnp.where(p > y, 0.3 * (p - y), 0.7 * (y - p)), REAL, None),
    ],
)
def test_a_convex_loss_is_proved_without_the_rows(loss, targets, unique):
    report = report_of(loss, targets, objective=never_built)
    assert (report.verdict, report.is_global, report.unique) == ("convex", True, unique)
    assert "the minimum is global" in str(report)


def test_the_proof_must_hold_for_every_target():
    def loss(p, y):
        return y * softplus(-p) + 0.5 * softplus(p)

    assert report_of(loss, Box(-0.5, 1)).verdict == "convex"
    assert report_of(loss, Box(-0.6, 1)).verdict == "unknown"
    assert report_of(loss, np.array([-0.6, 1])).verdict == "unknown"


@pytest.mark.slow
def test_a_loss_that_is_not_convex_needs_a_witness_for_the_objective():
    loss, y = losses.tukey(2.0), np.array([0.0, 0.5, 9])

    def objective(params, strength=0.0):
        return jnp.mean(loss(params[0], y)) + strength * params[0] ** 2

    options = {"hessian": [[1.0]], "params": np.array([0.25])}
    assert report_of(loss, y, **options).verdict == "unknown"
    assert report_of(loss, y, objective=lambda params: objective(params, 9.0), **options).verdict == "unknown"
    report = report_of(loss, y, objective=lambda: objective, **options)
    a, b, t = report.witness
    assert (report.verdict, report.is_global, report.unique) == ("not convex", None, None)
    with jax.enable_x64(True):
        assert objective(t * a + (1 - t) * b) > t * objective(a) + (1 - t) * objective(b) + 1e-6


@pytest.mark.parametrize(
    ("y", "minimum", "hessian", "unique"),
    [([0, 1], 0.5, 1, True), ([0, 1], 0.499, 1, True), ([0, 10], 1, 0.5, None), ([0, 10], 0.999, 0.5, None)],
)
def test_a_definite_hessian_at_the_end_of_a_flat_valley_is_not_uniqueness(y, minimum, hessian, unique):
    def objective(params):
        return jnp.mean(losses.huber(1.0)(params[0], np.array(y)))

    report = report_of(
        losses.huber(1.0), np.array(y), [[hessian]], objective=objective, params=np.array([minimum])
    )
    assert report.unique is unique


def test_uniqueness_under_penalties():
    assert report_of(losses.squared, REAL, determined=False).unique is False
    assert report_of(losses.squared, REAL, determined=False, constrained=True).unique is None
    assert report_of(losses.absolute, REAL, ridge=True).unique is None
    assert report_of(losses.absolute, REAL, ridge=True, intercept=False).unique is True


def test_small_eigenvalues_of_a_badly_scaled_hessian():
    scales = np.array([1.0, 1e20, 1e10])
    report = report_of(losses.squared, REAL, (np.eye(3) + 1) * np.outer(scales, scales))
    # With scales this far apart, the eigenvalues are the pivots taken from the largest down.
    np.testing.assert_allclose(report.eigenvalues, [4 / 3, 1.5e20, 2e40], rtol=1e-12)
    assert report.condition_number == pytest.approx(1.5e40)


@pytest.mark.parametrize(
    "ripple",
    [
        lambda y: jax.lax.rem(y, 3.0) - jax.lax.rem(3.0, y),
        lambda y: jnp.where(jnp.isnan(jnp.sqrt(y - 2)), 5.0, 0.0),
    ],
)
def test_what_is_not_known_of_the_targets_is_not_assumed(ripple):
    def loss(p, y):
        return (p - y) ** 2 + ripple(y) * jnp.cos(3 * p)

    assert check_linear_model(loss, Box(1, 5), np.eye(2), determined=True, ridge=False).verdict == "unknown"
