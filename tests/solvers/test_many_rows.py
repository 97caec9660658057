"""Data that would fool a sample must not fool the solvers that start from one."""

import numpy as np
import pytest
from scipy.optimize import linprog

import jaxreg
from jaxreg import losses, penalties, solvers
from jaxreg.solvers.quantile import frisch_newton
from tests.support import design, targets


def awkward(kind, rng, loss, n):
    X, signal = design(rng, n, 4)
    if kind == "heavy tails":
        X[:, 0] = rng.standard_cauchy(n)
    if kind == "rare column":
        X[:, 0] = 0
        X[rng.choice(n, 5), 0] = 1
    if kind == "discrete":
        X = rng.integers(0, 3, (n, 4)).astype(float)
        signal = X @ [0.5, -0.5, 0.2, 0]
    y = targets(rng, loss, signal)
    if kind == "rare column":
        y[X[:, 0] == 1] = [0, 1, 1, 0, 1] if loss is losses.logistic else [40, 50, 60, 70, 80]
    if kind in ("discrete", "mostly zero"):
        y = np.round(y) * (rng.random(n) < 0.1 if kind == "mostly zero" else 1)
    order = np.argsort(y + 1e-3 * signal) if kind == "sorted" else slice(None)
    return X[order], y[order]


KINDS = ["plain", "sorted", "heavy tails", "rare column", "discrete", "mostly zero"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loss", [losses.logistic, losses.poisson], ids=repr)
def test_smooth_fits_leave_no_newton_step(rng, loss, kind):
    X, y = awkward(kind, rng, loss, 1_000_000 if kind == "rare column" else 60_000)
    fit, A = jaxreg.fit(X, y, loss=loss), np.column_stack([np.ones(len(y)), X])
    mean = fit.predict(X)
    variance = mean * (1 - mean) if loss is losses.logistic else mean
    step = np.linalg.solve(A.T @ (A * variance[:, None]), A.T @ (mean - y))
    assert fit.converged
    assert np.abs(step * A.std(axis=0)).max() < 1e-8
    assert np.abs(step / fit.params).max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("level", [0.5, 0.97])
def test_quantile_fits_are_optimal(rng, level, kind):
    loss = losses.quantile(level)
    X, y = awkward(kind, rng, loss, 1_000_000 if kind == "rare column" else 30_000)
    fit, A = jaxreg.fit(X, y, loss=loss), np.column_stack([np.ones(len(y)), X])
    r = -fit.residuals
    on = np.abs(r) < 1e-10
    # Optimal exactly when the rows on the plane can take slopes that balance all the others.
    rows, counts = np.unique(A[on], axis=0, return_counts=True)
    pull = A[~on].T @ np.where(r[~on] > 0, 1 - level, -level)
    assert (
        linprog(0 * counts, A_eq=rows.T, b_eq=-pull, bounds=np.outer(counts, [-level, 1 - level])).status == 0
    )
    assert fit.converged
    assert fit.gap < 1e-9 * fit.value
    assert fit.value == pytest.approx(np.mean(np.maximum((1 - level) * r, -level * r)), rel=1e-11)


@pytest.mark.parametrize("loss", [losses.logistic, losses.quantile(0.8), losses.huber(1)], ids=repr)
def test_a_weighted_penalised_fit_equals_that_of_its_distinct_rows(rng, loss):
    X, signal = design(rng, 900, 5)
    y, order, weights = targets(rng, loss, signal), rng.integers(0, 900, 50_000), rng.random(50_000)
    options = {"loss": loss, "penalty": penalties.elastic_net(0.03), "bounds": (-0.2, 1)}
    many = jaxreg.fit(X[order], y[order], weights=weights, **options)
    few = jaxreg.fit(X, y, weights=np.bincount(order, weights), **options)
    assert many.value == pytest.approx(few.value, rel=1e-11)
    assert np.array_equal(many.coef == 0, few.coef == 0)


@pytest.mark.parametrize("loss", [losses.absolute, lambda p, y: abs(p - y)], ids=["built in", "own"])
@pytest.mark.parametrize("n", [500, 20_000])
@pytest.mark.parametrize("wild", [1e9, 1e36])
def test_wild_targets_move_a_median_fit_no_more_than_large_ones(rng, loss, n, wild):
    X, signal = design(rng, n, 3)
    y = targets(rng, losses.absolute, signal)
    tame = np.append([1e3] * 3, y[3:])
    found = jaxreg.fit(X, np.append([wild] * 3, y[3:]), loss=loss).predict(X)
    assert np.abs(found - tame).mean() == pytest.approx(
        jaxreg.fit(X, tame, loss=losses.absolute).value, rel=1e-9
    )


@pytest.mark.parametrize(
    ("level", "spread", "shift"), [(0.9999, 0, 0), (1e-5, 0, 0), (0.5, 5, 0), (0.7, 0, 1e6)]
)
def test_extreme_levels_weights_and_centres(rng, level, spread, shift):
    X, weights = rng.standard_normal((20_000, 3)), np.exp(spread * rng.standard_normal(20_000))
    y = X.sum(axis=1) + rng.standard_cauchy(20_000)
    fit = jaxreg.fit(X + shift, y, loss=losses.quantile(level), weights=weights)
    A, shares = np.column_stack([np.ones(len(y)), X]), weights / weights.mean()
    dual = linprog(
        y,
        A_eq=A.T,
        b_eq=np.zeros(4),
        bounds=np.outer(shares, [-level, 1 - level]),
        options={"presolve": False},
    )
    assert fit.value == pytest.approx(-dual.fun / len(y), rel=1e-8)


@pytest.mark.parametrize("n", [200, 30_000])
def test_only_a_run_that_used_its_steps_is_told_to_take_more(rng, monkeypatch, n):
    X, y = rng.normal(size=(n, 3)), rng.normal(size=n)
    with pytest.warns(jaxreg.ConvergenceWarning, match="raise max_steps"):
        jaxreg.fit(X, y, loss=losses.absolute, solver=solvers.InteriorPoint(max_steps=2))
    monkeypatch.setattr(frisch_newton, "_OVERSHOT", 1e8)  # As if rounding ended every run early.
    with pytest.warns(jaxreg.ConvergenceWarning, match="no further step"):
        jaxreg.fit(X, y, loss=losses.absolute)
