"""l1 terms and bounds on nearly dependent columns, against optimality conditions in exact arithmetic."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, penalties

YEARS = np.arange(1980, 2025)
NOISE = np.random.default_rng(0).standard_normal(len(YEARS))
TARGETS = np.sin(YEARS / 4) + 0.1 * NOISE
exact = np.frompyfunc(Fraction, 1, 1)


def solved(matrix, right):
    system = np.column_stack([matrix, right])
    for j in range(len(system)):
        pivot = j + np.argmax(abs(system[j:, j]))
        system[[j, pivot]] = system[[pivot, j]]
        row = system[j] / system[j, j]
        system -= np.outer(system[:, j], row)
        system[j] = row
    return system[:, -1]


def powers(degree):
    return YEARS.astype(object)[:, None] ** np.arange(degree + 1).astype(object)


def assert_optimal(fit, params, gradient, l1, low):
    """The exact minimum among the fit's free coefficients is the fit, and no other wants to move."""
    assert fit.converged
    assert_allclose(fit.params, params.astype(float), rtol=1e-6)
    assert_allclose(
        fit.predict(YEARS, scale="linear"), (powers(len(fit.coef)) @ params).astype(float), atol=1e-7
    )
    assert all(abs(slope) <= l1 for slope in gradient[1:][fit.coef == 0])
    assert all(slope >= 0 for slope in gradient[1:][fit.coef == low])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("degree", "l1", "l2", "low"),
    [
        (6, 1e-3, 0, -np.inf),
        (12, 1e-3, 0, -np.inf),
        (20, 1e-6, 1e-3, -np.inf),
        (9, 0, 0, -10.0),
        (9, 0, 1e-30, -10.0),
    ],
)
def test_least_squares(degree, l1, l2, low, stream):
    keywords = {
        "features": features.polynomial(degree),
        "penalty": penalties.Penalty(l1, l2),
        "bounds": (low, None),
    }
    batches = [(YEARS[:20], TARGETS[:20]), (YEARS[20:], TARGETS[20:])]
    fit = (
        jaxreg.fit_batches(lambda: batches, **keywords) if stream else jaxreg.fit(YEARS, TARGETS, **keywords)
    )
    X, charged = exact(powers(degree)), np.arange(degree + 1) > 0
    hessian, pull = X.T @ X / len(X) + np.diag(exact(l2 * charged)), X.T @ exact(TARGETS) / len(X)
    free = ~charged | ((fit.params != 0) & (fit.params != low))
    params = exact(np.where(free, 0, fit.params))
    right = pull - hessian @ params - exact(l1 * charged * np.sign(fit.params))
    params[free] = solved(hessian[np.ix_(free, free)], right[free])
    assert_optimal(fit, params, hessian @ params - pull, l1, low)
    assert fit.r2 == pytest.approx(fit.score(YEARS, TARGETS, "r2"))
    with pytest.raises(ValueError, match="l1 penalty" if l1 else "A bound holds"):
        fit.stderr()


def test_absolute_loss():
    fit = jaxreg.fit(
        YEARS, TARGETS, loss=losses.absolute, features=features.polynomial(10), penalty=penalties.l1(1e-3)
    )
    X, free, residuals = exact(powers(10)), fit.params != 0, fit.predict(YEARS) - TARGETS
    on = np.argsort(abs(residuals))[: free.sum()]
    params, slopes = exact(0 * fit.params), exact(np.sign(residuals))
    params[free], slopes[on] = solved(X[on][:, free], exact(TARGETS[on])), 0
    pull = slopes @ X + exact(np.append(0, 1e-3 * np.sign(fit.coef))) * len(X)
    slopes[on] = solved(X[on][:, free].T, -pull[free])
    assert abs(slopes).max() <= 1
    assert_optimal(fit, params, slopes @ X / len(X), 1e-3, -np.inf)


def test_poisson_loss_and_saving(tmp_path):
    counts = np.round(np.exp(2 + TARGETS))
    fit = jaxreg.fit(
        YEARS, counts, loss=losses.poisson, features=features.polynomial(10), penalty=penalties.l1(0.01)
    )
    decimals, free = np.frompyfunc(Decimal, 1, 1), fit.params != 0
    with localcontext(prec=200):
        X, y, params = decimals(powers(10)), decimals(counts), decimals(0 * fit.params)
        linear, charge = (
            decimals(fit.predict(YEARS, scale="linear")),
            decimals(np.append(0, 0.01 * np.sign(fit.coef))),
        )
        for _ in range(6):
            mean, z = np.exp(linear), X[:, free]
            params[free] = solved(z.T * mean @ z, z.T @ (mean * linear + y - mean) - len(y) * charge[free])
            linear = X @ params
        assert_optimal(fit, params, (np.exp(linear) - y) @ X / len(y), 0.01, -np.inf)
    fit.save(tmp_path / "fit.json")
    assert_allclose(jaxreg.load(tmp_path / "fit.json").predict(YEARS), fit.predict(YEARS), rtol=0)


@pytest.mark.parametrize("penalty", [None, penalties.l2(1e-6)])
@pytest.mark.parametrize("loss", [losses.squared, losses.huber()], ids=repr)
def test_bounds_that_hold_nothing_change_nothing(loss, penalty):
    keywords = {"features": features.polynomial(9), "loss": loss, "penalty": penalty}
    free, bounded = (
        jaxreg.fit(YEARS, TARGETS, bounds=bounds, **keywords) for bounds in (None, (-1e60, None))
    )
    assert_allclose(bounded.predict(YEARS), free.predict(YEARS), atol=1e-9)
    assert_allclose(bounded.stderr(), free.stderr(), rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute, losses.log_cosh], ids=repr)
def test_powers_that_the_user_made(loss):
    X = powers(4)[:, 1:].astype(float)
    bounded = jaxreg.fit(X, TARGETS, loss=loss, bounds=(-1e60, None))
    assert bounded.value == pytest.approx(
        jaxreg.fit(YEARS, TARGETS, loss=loss, features=features.polynomial(4)).value, rel=1e-6
    )


def test_a_lasso_on_powers_that_the_user_made_converges():
    penalty = penalties.l1(1e-6)
    fit = jaxreg.fit(powers(5)[:, 1:].astype(float), TARGETS, penalty=penalty)
    wanted = jaxreg.fit(YEARS, TARGETS, penalty=penalty, features=features.polynomial(5))
    assert fit.converged and np.array_equal(fit.coef == 0, wanted.coef == 0)
    assert fit.value == pytest.approx(wanted.value, rel=1e-4)


def test_ridge_on_a_stream_and_beside_many_other_columns(rng):
    x, others = np.tile(YEARS, 4), rng.normal(size=(180, 120))
    y, keywords = np.tile(TARGETS, 4), {"features": features.polynomial(12, columns=0)}
    expected = jaxreg.fit(x, y, penalty=penalties.l2(1), **keywords).predict(x)
    stream = jaxreg.fit_batches(
        lambda: [(x[:99], y[:99]), (x[99:], y[99:])], penalty=penalties.l2(1), **keywords
    )
    assert_allclose(stream.predict(x), expected, atol=1e-10)
    X, crushing = np.column_stack([x, others]), penalties.l2([1] * 12 + [1e14] * 120)
    assert_allclose(jaxreg.fit(X, y, penalty=crushing, **keywords).predict(X), expected, atol=1e-10)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_too_many_columns_to_solve_again_are_not_called_converged(rng):
    X = np.column_stack([np.tile(YEARS, 10), rng.normal(size=(450, 300))])
    with pytest.warns(jaxreg.ConvergenceWarning, match="too nearly dependent for float64"):
        fit = jaxreg.fit(
            X, np.tile(TARGETS, 10), features=features.polynomial(9, 0), penalty=penalties.l1(0.01)
        )
    assert not fit.converged
