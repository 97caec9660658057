"""Fused penalties and linear constraints by their quick methods, against the general ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import constraints, losses, penalties, solvers
from jaxreg.penalties import augmented_lagrangian, composite

LIMITS = {
    "fused": {"penalty": penalties.fused(0.02) + penalties.l2(0.01)},
    "increasing": {"constraints": [constraints.increasing()]},
    "equality": {"constraints": [constraints.linear(np.ones(6), 1, 1)]},
}


def table(n_rows, is_discrete=False):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(n_rows, 6)) if is_discrete else rng.normal(size=(n_rows, 6))
    noise = rng.integers(-1, 2, n_rows) if is_discrete else rng.standard_t(3, n_rows)
    return X * 1.0, X @ [0, 0, 1, 1, 0, 2] + noise


@pytest.mark.parametrize("name", LIMITS)
def test_independent_rows_need_no_multipliers_and_give_the_same_fit(name, monkeypatch):
    X, y = table(200)
    options = {"loss": losses.huber(1.0), **LIMITS[name]}
    with monkeypatch.context() as patch:
        patch.setattr(composite, "substitution", lambda *_: None)
        general = jaxreg.fit(X, y, **options)
    minimize = augmented_lagrangian.minimize

    def only_projects(hessian, gradient, *rest):
        assert not gradient.any()
        return minimize(hessian, gradient, *rest)

    monkeypatch.setattr(augmented_lagrangian, "minimize", only_projects)
    fit = jaxreg.fit(X, y, **options)
    assert fit.converged
    assert_allclose(fit.params, general.params, atol=1e-9)
    assert_array_equal(np.diff(fit.coef) == 0, np.diff(general.coef) == 0)
    assert_allclose(fit.multipliers, general.multipliers, atol=1e-7)


@pytest.mark.parametrize(("n_rows", "is_discrete"), [(200, False), (20_000, False), (20_000, True)])
@pytest.mark.parametrize("name", LIMITS)
def test_the_interior_point_method_takes_rows_as_kinks(name, n_rows, is_discrete):
    X, y = table(n_rows, is_discrete)
    fit = jaxreg.fit(X, y, loss=losses.quantile(0.6), **LIMITS[name])
    smoothed = jaxreg.fit(X, y, loss=losses.quantile(0.6), solver=solvers.Newton(), **LIMITS[name])
    assert fit.converged and "interior point steps" in str(fit.plan)
    assert_allclose(fit.value, smoothed.value, rtol=1e-8)
    if name != "equality":
        assert_array_equal(np.diff(fit.coef) == 0, abs(np.diff(fit.coef)) < 1e-9)
    if not is_discrete:
        assert_allclose(fit.multipliers, smoothed.multipliers, atol=1e-4)


def test_a_multiplier_beyond_the_steepness_of_its_kink_is_still_found():
    X, y = table(200)
    # Together, these nearly parallel rows hold the second coefficient at 3, by huge multipliers.
    rows = np.array([[1, 0, 0, 0, 0, 0], [1, 1e-5, 0, 0, 0, 0]])
    fit = jaxreg.fit(X, y, loss=losses.absolute, constraints=[constraints.linear(rows, [0, 3e-5], [0, 3e-5])])
    wanted = jaxreg.fit(X[:, 2:], y - 3 * X[:, 1], loss=losses.absolute)
    assert fit.converged
    assert_allclose(fit.value, wanted.value, rtol=1e-7)


def test_smoothing_does_not_stop_just_short_of_a_constraint():
    rng = np.random.default_rng(0)
    X, level = rng.standard_normal((20_000, 4)), rng.integers(200, size=20_000)
    signal = X.sum(axis=1) / 3 + rng.standard_normal(200)[level] / 2
    y = signal + np.random.default_rng(1).standard_t(3, len(X))
    frame = pd.DataFrame(X).add_prefix("x").assign(level=pd.Categorical(level))
    fit = jaxreg.fit(frame, y, loss=losses.quantile(0.7), penalty=penalties.l2(0.01), **LIMITS["increasing"])
    assert fit.converged and fit.gap < 1e-10
