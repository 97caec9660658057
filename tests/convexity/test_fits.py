"""`fit.convexity()` under penalties, constraints and losses of several predictors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import constraints, convexity, losses, penalties

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
y, labels = X @ [1, 2, -1] + rng.normal(size=40), np.arange(40) % 3


def test_a_plain_penalty_is_proved_within_the_bounds():
    report = jaxreg.fit(X, y, penalty=lambda coef: jnp.sum(coef**3), bounds=(0, None)).convexity()
    assert (report.verdict, report.is_global, report.unique) == ("convex", True, True)
    assert "coef^3 is convex" in str(report)


@pytest.mark.slow
def test_a_witness_meets_the_constraints():
    def bent(coef):
        return -3 * coef @ coef

    a, b, t = jaxreg.fit(X, y, penalty=bent, constraints=[constraints.simplex()]).convexity().witness
    assert min(*a[1:], *b[1:]) >= 0 and (a[1:].sum(), b[1:].sum()) == pytest.approx((1, 1), abs=1e-14)
    fa, fb, between = (
        np.mean((p[0] + X @ p[1:] - y) ** 2) / 2 + bent(p[1:]) for p in (a, b, t * a + (1 - t) * b)
    )
    assert between > t * fa + (1 - t) * fb


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"penalty": lambda coef: jnp.sum(abs(coef)) / 10}, {"constraints": [constraints.simplex()]}]
)
def test_twin_columns_are_not_called_unique(options):
    report = jaxreg.fit(X[:, [1, 0, 1]], y, **options).convexity()
    assert (report.verdict, report.unique) == ("convex", None)


def test_softmax_is_convex_and_has_the_objectives_spectrum():
    fit = jaxreg.fit(X, labels, loss=losses.multinomial)
    report, objective = fit.convexity(), jaxreg.objective(X, labels, loss=losses.multinomial)
    assert (report.verdict, report.is_global, report.unique) == ("convex", True, False)
    np.testing.assert_allclose(
        report.eigenvalues, convexity.hessian_eigenvalues(objective, fit.params), atol=1e-12
    )
    ridge = jaxreg.fit(X, labels, loss=losses.multinomial, penalty=penalties.l2(0.1), intercept=False)
    assert ridge.convexity().unique


@pytest.mark.slow
def test_a_users_vector_loss_is_proved_or_refuted():
    own = losses.vector(lambda p, y: jax.nn.logsumexp(p) - p[y])
    assert jaxreg.fit(X, labels, loss=own).convexity().is_global
    spread = losses.vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
    report = jaxreg.fit(X, y, loss=spread).convexity()
    assert report.verdict == "not convex" and report.witness[0].shape == (2, 4)


def test_a_fit_that_follows_other_derivatives_is_not_called_global():
    report = jaxreg.fit(X, y, loss=lambda p, y: (p - y) ** 2 + jax.lax.stop_gradient(3 * p)).convexity()
    assert (report.verdict, report.is_global, report.unique) == ("convex", None, None)
