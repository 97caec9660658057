"""The method of multipliers reaches a conic solver's value, and its duality gap is a true bound."""

import tracemalloc

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.svm import SVC

import jaxreg
from jaxreg import losses, penalties, solvers
from jaxreg.design import columns
from jaxreg.losses.lines import two_lines
from jaxreg.rows import sparse
from jaxreg.rows.workspace import working
from jaxreg.solvers import plan
from jaxreg.solvers.multipliers import solver

SOLVER = solvers.AugmentedLagrangian()
LOSSES = {
    "hinge": (losses.hinge, lambda p, y: cp.pos(1 - cp.multiply(2 * y - 1, p))),
    "quantile": (losses.quantile(0.8), lambda p, y: cp.maximum(0.2 * (p - y), 0.8 * (y - p))),
}


@pytest.fixture
def unaided(monkeypatch):
    """Without Newton's method to fall back on."""
    monkeypatch.delattr(solver, "Newton")


def least_value(X, y, name, l1=0, l2=0, bounds=None, weights=None, offset=0, intercept=True):
    coef, level = cp.Variable(X.shape[1]), cp.Variable() * intercept
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    value = shares @ LOSSES[name][1](X @ coef + level + offset, y)
    value += l1 * cp.norm1(coef) + l2 / 2 * cp.sum_squares(coef)
    limits = [] if bounds is None else [coef >= bounds[0], coef <= bounds[1]]
    return cp.Problem(cp.Minimize(value), limits).solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-11)


def targets(rng, name, X):
    noisy = X @ rng.normal(size=X.shape[1]) + rng.standard_t(3, X.shape[0])
    return 1.0 * (noisy > np.median(noisy)) if name == "hinge" else noisy


def mixed(rng, n):
    """Two categories, scattered cells, and a number."""
    levels = [np.eye(count)[rng.integers(0, count, n), 1:] for count in (25, 4)]
    return np.hstack(
        [*levels, rng.normal(size=(n, 8)) * (rng.random((n, 8)) < 0.1), rng.normal(3, 1, (n, 1))]
    )


@pytest.mark.usefixtures("unaided")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("l1", "l2", "options"),
    [
        (0, 0, {}),
        (0, 1e-7, {"intercept": False}),
        (0, 10, {}),
        (3e-3, 0, {}),
        (1e-3, 1e-2, {"bounds": (-0.1, 0.5)}),
    ],
)
def test_dense_and_sparse_rows_reach_the_least_value(rng, name, l1, l2, options):
    X = mixed(rng, 600)
    y = targets(rng, name, X)
    options = options | {"weights": rng.integers(0, 4, 600), "offset": rng.normal(size=600) / 3}
    wanted, penalty = least_value(X, y, name, l1, l2, **options), penalties.l1(l1) + penalties.l2(l2)
    for x in (X, sp.csr_array(X)):
        fit = jaxreg.fit(x, y, loss=LOSSES[name][0], penalty=penalty, solver=SOLVER, **options)
        assert fit.converged and fit.gap < 1e-10 * wanted
        assert_allclose(fit.value, wanted, rtol=1e-8)
        assert not l1 or (fit.coef == 0).any()


@pytest.mark.usefixtures("unaided")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("l1", "l2", "bounds"), [(0, 1e-3, None), (1e-3, 1e-3, (-0.2, 1)), (3e-3, 0, None)])
def test_the_gap_bounds_the_error_where_no_matrix_is_formed(rng, monkeypatch, name, l1, l2, bounds):
    # Lower thresholds, so that these few columns are treated as very many would be.
    monkeypatch.setattr(columns, "_DENSE_CELLS", 0)
    monkeypatch.setattr(plan, "_GRAM_OF_DEAR_ROWS", 0)
    X = sp.random_array((250, 400), density=0.02, rng=rng, format="csr")
    y = targets(rng, name, X)
    options = {"loss": LOSSES[name][0], "penalty": penalties.l1(l1) + penalties.l2(l2), "bounds": bounds}
    wanted = least_value(X, y, name, l1, l2, bounds)
    fit = jaxreg.fit(X, y, **options)
    assert fit.converged and fit.plan.solver == "AugmentedLagrangian"
    assert_allclose(fit.value, wanted, rtol=1e-7)
    rough = jaxreg.fit(X, y, solver=solvers.AugmentedLagrangian(tol=1e-2), **options)
    assert 1e-7 < rough.value - wanted <= rough.gap < 1e-2


@pytest.mark.usefixtures("unaided")
def test_an_own_hinge_is_the_support_vector_machine(rng):
    X = rng.normal(size=(1200, 4))
    y = 2 * targets(rng, "hinge", X) - 1
    fit = jaxreg.fit(X, y, loss=lambda p, y: jnp.maximum(0, 1 - y * p), penalty=penalties.l2(1 / 120))
    peer = SVC(kernel="linear", C=0.1, tol=1e-9).fit(X, y)
    assert fit.converged and fit.plan.solver == "AugmentedLagrangian"
    assert_allclose(fit.params, np.append(peer.intercept_, peer.coef_), atol=1e-5)


@pytest.mark.usefixtures("unaided")
@pytest.mark.parametrize("kind", ["ties", "wild", "far", "exact", "units"])
def test_hard_targets_and_units_give_the_interior_points_value(rng, monkeypatch, kind):
    monkeypatch.setattr(sparse, "block_rows", lambda n_columns: 400)
    X = mixed(rng, 1000)
    signal, noise = X @ rng.normal(size=X.shape[1]), rng.standard_cauchy(1000)
    y = {"ties": np.round(noise / 3), "wild": noise**5, "far": 1e9 + signal + noise, "exact": signal}.get(
        kind, 1e-8 * (signal + noise)
    )
    if kind == "units":
        X[:, -1] += 1e9
        X *= 10.0 ** rng.integers(-6, 7, X.shape[1])
    fit = jaxreg.fit(sp.csr_array(X), y, loss=losses.quantile(0.97), solver=SOLVER)
    wanted = jaxreg.fit(X, y, loss=losses.quantile(0.97), solver=solvers.InteriorPoint())
    assert fit.converged
    assert_allclose(
        fit.value, wanted.value, rtol=1e-6 if kind == "far" else 1e-9, atol=1e-13 * np.median(abs(y))
    )


@pytest.mark.usefixtures("unaided")
def test_separated_classes_and_a_rare_class_without_signal(rng):
    X = rng.normal(size=(1500, 3))
    separated = jaxreg.fit(X, X[:, 0] > 0, loss=losses.hinge)
    assert separated.converged and separated.value < 1e-12
    y = rng.random(1500) < 0.1
    level = jaxreg.fit(X, y, loss=losses.hinge, penalty=penalties.l2(1e-3))
    assert level.converged
    assert_allclose(level.params, [-1, 0, 0, 0], atol=1e-7)


def test_many_levels_give_their_quantiles_without_a_dense_copy(rng):
    codes = np.repeat(np.arange(400), 101)
    frame = pd.DataFrame({"g": pd.Categorical(codes), "y": rng.standard_t(2, len(codes)) + codes % 7})
    jaxreg.fit("y ~ g", frame[::20], loss=losses.quantile(0.9))  # What it imports is not counted.
    tracemalloc.start()
    fit = jaxreg.fit("y ~ g", frame, loss=losses.quantile(0.9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.converged and peak < len(codes) * 400 * 8 / 4
    assert_allclose(
        fit.predict(frame), frame.groupby("g", observed=True).y.transform("quantile", 0.9), atol=1e-8
    )


def test_lines_are_found_for_each_target():
    y = np.array([-3e4, -1, 0, 0.25, 2])
    with working():
        loss = losses.as_loss(lambda p, y: 5 + jnp.where(p > 2 * y, p - 2 * y, 6 * y - 3 * p))
        lines = two_lines(loss, y)
    assert_allclose(lines, [2 * y, np.full(5, -3), np.ones(5), np.full(5, 5)], atol=1e-10)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: jnp.maximum(0, 1 - y * p) ** 2,
        lambda p, y: jnp.clip(1 - y * p, 0, 2),
        lambda p, y: jnp.log(1 + jnp.exp(-y * p)),
        lambda p, y: jnp.maximum(abs(p - y) - 0.1, 0),
        lambda p, y: jnp.maximum(p - y, 2 * (p - y)),
    ],
    ids=["squared hinge", "ramp", "logistic", "two kinks", "no least value"],
)
def test_other_losses_are_refused(loss):
    with pytest.raises(ValueError, match="AugmentedLagrangian cannot handle custom loss"):
        jaxreg.fit([1, 2, 3, 4], [-1, 1, -1, 1], loss=loss, solver=SOLVER)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: abs(p - y) + (abs(y) < 1) * (p - y) ** 2,
        lambda p, y: abs(p - y) + jnp.maximum(0.25 - abs(abs(p - y) - 1), 0) ** 2,
    ],
    ids=["at some targets", "at some predictions"],
)
def test_a_loss_that_only_seems_straight_is_still_minimised(rng, loss):
    X = rng.normal(size=(1000, 2))
    y = targets(rng, "quantile", X)
    fit = jaxreg.fit(X, y, loss=loss)
    wanted = jaxreg.fit(X, y, loss=loss, solver=solvers.Newton(), start=fit.params)
    assert fit.converged and fit.plan.solver == "AugmentedLagrangian"
    assert_allclose(fit.value, wanted.value, rtol=1e-8)


def test_too_few_steps_are_reported_and_streams_refused(rng):
    X = rng.normal(size=(200, 3))
    y = targets(rng, "hinge", X)
    with pytest.warns(jaxreg.ConvergenceWarning, match="raise max_steps"):
        assert not jaxreg.fit(X, y, loss=losses.hinge, solver=solvers.AugmentedLagrangian(2)).converged
    with pytest.raises(ValueError, match="streamed"):
        jaxreg.fit_batches(lambda: [(X, y)], loss=losses.hinge, solver=SOLVER)
