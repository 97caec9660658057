"""A new penalty is one class, and gets scaling, the certificate, working sets and standard errors."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxreg
from jaxreg import losses, penalties


@dataclass(frozen=True)
class Lasso(penalties.Penalty):
    strength: float
    standardize: bool = False
    is_separable = True

    def __call__(self, coef):
        return self.strength * abs(coef).sum()

    def prox(self, coef, step):
        return jnp.sign(coef) * jnp.maximum(abs(coef) - step * self.strength, 0)


class TangledLasso(Lasso):
    is_separable = False


@dataclass(frozen=True)
class Pairs(penalties.Penalty):
    """The group lasso on consecutive pairs, of which the first `free` have no penalty."""

    strength: float
    free: int = 0

    def __call__(self, coef):
        return self.strength * jnp.linalg.norm(coef.reshape(-1, 2)[self.free :], axis=1).sum()

    def prox(self, coef, step):
        pairs = coef.reshape(-1, 2)
        lengths = jnp.linalg.norm(pairs, axis=1, keepdims=True)
        shrunk = pairs * (1 - step * self.strength / jnp.maximum(lengths, step * self.strength))
        return shrunk.at[: self.free].set(pairs[: self.free]).ravel()


@dataclass(frozen=True)
class Ridge(penalties.Penalty):
    strength: float
    is_smooth = True

    def __call__(self, coef):
        return self.strength * coef @ coef / 2

    def prox(self, coef, step):
        return coef / (1 + step * self.strength)


def table(rng, loss, n=200, d=6, decades=2):
    X = rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 1))
    signal = X[:, 0] - 0.5 * X[:, 1] + rng.normal(size=n)
    y = {"logistic": signal > 0, "multinomial": np.digitize(signal, [-1, 1])}.get(str(loss), signal)
    return (X + 3) * 10 ** rng.uniform(-decades, decades, d), y


LOSSES = [losses.squared, losses.logistic, losses.huber(1.0), losses.absolute, losses.multinomial]


@pytest.mark.parametrize("kind", [Lasso, TangledLasso])
@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_a_lasso_of_ones_own_equals_the_built_in_one(rng, loss, kind):
    X, y = table(rng, loss)
    own, exact = (jaxreg.fit(X, y, loss=loss, penalty=each(0.05)) for each in (kind, penalties.l1))
    assert own.converged
    assert own.value == pytest.approx(exact.value, rel=1e-8)
    assert np.array_equal(own.coef == 0, exact.coef == 0) and not exact.coef.all()


def test_a_separable_one_takes_bounds_standardizing_and_working_sets(rng):
    X, y = table(rng, losses.squared, n=60, d=700)
    own = jaxreg.fit(X, y, penalty=Lasso(0.1, standardize=True), bounds=(0, None))
    exact = jaxreg.fit(X, y, penalty=penalties.l1(0.1, standardize=True), bounds=(0, None))
    assert own.converged and "working set" in str(own.plan)
    assert_allclose(own.params, exact.params, rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic], ids=str)
def test_a_group_lasso_has_zero_groups_and_no_lower_point_nearby(rng, loss):
    X, y = table(rng, loss, d=8, decades=0.5)
    fit = jaxreg.fit(X, y, loss=loss, penalty=Pairs(0.1))
    zeros = (fit.coef == 0).reshape(-1, 2)
    assert fit.converged and zeros.any() and np.array_equal(zeros[:, 0], zeros[:, 1])

    def objective(params):
        p = params[0] + X @ params[1:]
        values = np.logaddexp(0, p) - y * p if loss is losses.logistic else (p - y) ** 2 / 2
        return values.mean() + 0.1 * np.linalg.norm(params[1:].reshape(-1, 2), axis=1).sum()

    assert objective(fit.params) == pytest.approx(fit.value, rel=1e-12)
    assert minimize(objective, fit.params + 0.01, method="Powell", tol=1e-12).fun > fit.value - 1e-12
    sparse = jaxreg.fit(scipy.sparse.csr_array(X), y, loss=loss, penalty=Pairs(0.1))
    streamed = jaxreg.fit_batches(lambda: [(X[:90], y[:90]), (X[90:], y[90:])], loss=loss, penalty=Pairs(0.1))
    for other in (sparse, streamed):
        assert_allclose(other.params, fit.params, rtol=1e-6)


def test_separation_is_found_only_where_the_penalty_does_not_stop_it(rng):
    X, y = table(rng, losses.logistic, decades=0)
    X[:, 0] = y & (rng.random(len(y)) < 0.2)
    assert jaxreg.fit(X, y, loss=losses.logistic, penalty=Pairs(0.001)).converged
    with pytest.raises(jaxreg.NoMinimumError, match="'x0' separates"):
        jaxreg.fit(X, y, loss=losses.logistic, penalty=Pairs(0.001, free=1))


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic], ids=str)
def test_a_smooth_one_has_standard_errors_and_a_kinked_one_has_none(rng, loss):
    X, y = table(rng, loss, decades=0.5)
    own, exact = (jaxreg.fit(X, y, loss=loss, penalty=each(0.01)) for each in (Ridge, penalties.l2))
    assert_allclose(own.params, exact.params, rtol=1e-7)
    for kind in ("classical", "HC1"):
        assert_allclose(own.stderr(kind), exact.stderr(kind), rtol=1e-6)
    with pytest.raises(jaxreg.NoErrorsError):
        jaxreg.fit(X, y, loss=loss, penalty=Pairs(0.01)).stderr()


@pytest.mark.slow
def test_gradient_descent_takes_its_proximal_steps(rng):
    X, y = table(rng, losses.squared, decades=0.3)
    descent = jaxreg.solvers.GradientDescent
    for penalty, solver in [
        (Lasso(0.05), descent()),
        (Pairs(0.05), descent(standardize=False, max_steps=10**6)),
    ]:
        fit = jaxreg.fit(X, y, penalty=penalty, solver=solver)
        assert fit.converged
        assert_allclose(fit.params, jaxreg.fit(X, y, penalty=penalty).params, rtol=1e-4)


def test_what_cannot_be_served_is_refused_by_name(rng):
    X, y = table(rng, losses.squared)
    with pytest.raises(ValueError, match="InteriorPoint cannot handle"):
        jaxreg.fit(X, y, loss=losses.absolute, penalty=Pairs(0.1), solver=jaxreg.solvers.InteriorPoint())
    with pytest.raises(ValueError, match="GradientDescent cannot handle"):
        jaxreg.fit(X, y, penalty=Pairs(0.1), solver=jaxreg.solvers.GradientDescent())


@pytest.mark.parametrize("units", [[1, 1, 1e-8, 1], [1e-10, 1e-10, 1e-10, 1], [1e6, 1, 1e-6, 1e3]], ids=str)
@pytest.mark.parametrize("loss", [losses.squared, losses.logistic], ids=str)
def test_one_that_is_not_separable_takes_columns_in_any_units(rng, loss, units):
    X, y = table(rng, loss, d=4, decades=0)
    for own, exact in [(Ridge(0.05), penalties.l2(0.05)), (TangledLasso(0.05), penalties.l1(0.05))]:
        fit, best = (jaxreg.fit(X * units, y, loss=loss, penalty=each) for each in (own, exact))
        assert fit.converged and fit.value == pytest.approx(best.value, rel=1e-10)


def test_a_wrong_proximal_map_and_an_infinite_start_are_refused(rng):
    class Forgetful(Lasso):
        def prox(self, coef, step):
            return super().prox(coef, 1)

    class Barrier(Lasso):
        def __call__(self, coef):
            return -jnp.log(coef).sum()

    X, y = table(rng, losses.squared)
    with pytest.raises(ValueError, match=r"Forgetful\.prox\(coef, step\) must return the x that minimises"):
        jaxreg.fit(X, y, penalty=Forgetful(0.1))
    with pytest.raises(
        ValueError, match="Barrier and its prox must be finite where all coefficients are zero"
    ):
        jaxreg.fit(X, y, penalty=Barrier(0.1))


def test_a_norm_with_ties_keeps_wide_classes_from_separating(rng):
    class Largest(penalties.Penalty):
        def __call__(self, coef):
            return 0.05 * abs(coef).max()

        def prox(self, coef, step):
            totals = jnp.cumsum(jnp.sort(abs(coef))[::-1])
            limit = jnp.maximum(((totals - 0.05 * step) / jnp.arange(1, len(coef) + 1)).max(), 0)
            return jnp.clip(coef, -limit, limit)

    X = rng.normal(size=(20, 30))
    y = X[:, 0] > rng.logistic(size=20)
    fit = jaxreg.fit(X, y, loss=losses.logistic, penalty=Largest())
    # At the minimum, the gradient's l1 norm is the strength: the dual norm's condition.
    gradient = (fit.predict(X) - y) @ X / len(y)
    assert fit.converged and abs(gradient).sum() == pytest.approx(0.05, rel=1e-6)
