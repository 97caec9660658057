"""MCP and SCAD, against their published formulas and the conditions for a local minimum."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import losses, penalties, solvers
from jaxreg.penalties.arguments import regularizer_of
from jaxreg.penalties.coefficients import Coefficients

KINDS = pytest.mark.parametrize("kind", ["mcp", "scad"])


def values(kind, coef, a):
    """The published formulas, at the default gamma."""
    size = abs(coef)
    if kind == "mcp":
        return np.where(size <= 3 * a, a * size - size**2 / 6, 3 * a**2 / 2)
    middle = (2 * 3.7 * a * size - size**2 - a**2) / (2 * 2.7)
    return np.where(size <= a, a * size, np.where(size <= 3.7 * a, middle, 4.7 * a**2 / 2))


def slopes(kind, coef, a):
    return np.clip(a - abs(coef) / 3 if kind == "mcp" else (3.7 * a - abs(coef)) / 2.7, 0, a)


def sample(n=150, p=10, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, X[:, :4] @ [1.5, -1, 0.4, 0.2] + rng.normal(size=n)


def row_losses(name, scores, y):
    if name == "multinomial":
        return np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(y)), y]
    eta = scores[:, 0]
    if name == "logistic":
        return np.logaddexp(0, eta) - y * eta
    return (eta - y) ** 2 / 2 if name == "squared" else abs(eta - y)


@KINDS
def test_orthonormal_columns_give_the_thresholding_rules(kind):
    z = np.array([0.5, -1.5, 1.9, 2.5, -3.5, 5])
    X, soft = 6**0.5 * np.eye(6), np.sign(z) * np.maximum(abs(z) - 1, 0)
    if kind == "mcp":
        expected = np.where(abs(z) <= 3, soft * 3 / 2, z)
    else:
        expected = np.where(abs(z) <= 2, soft, np.where(abs(z) <= 3.7, (2.7 * z - 3.7 * np.sign(z)) / 1.7, z))
    penalty = getattr(penalties, kind)(1.0)
    np.testing.assert_allclose(jaxreg.fit(X, X @ z, penalty=penalty, intercept=False).coef, expected)
    np.testing.assert_allclose(penalty.prox(z, 1.0), expected)
    doubled = pickle.loads(pickle.dumps(penalty.scaled(2)))
    assert doubled(z) == pytest.approx(2 * values(kind, z, 1).sum())


@KINDS
@pytest.mark.parametrize("name", ["squared", "logistic", "absolute", "multinomial"])
@pytest.mark.parametrize("shape", [(150, 10), (80, 200)])
def test_fits_are_local_minima_below_the_lasso_even_with_a_copied_column(kind, name, shape):
    (X, y), a = sample(*shape), 0.17
    X[:, 4:6] = X[:, [0, 2]]
    y = {"logistic": (y > 0) * 1.0, "multinomial": np.digitize(y, [-1, 1])}.get(name, y)
    loss = getattr(losses, name)
    fit = jaxreg.fit(X, y, loss=loss, penalty=getattr(penalties, kind)(a))
    with warnings.catch_warnings(action="ignore", category=jaxreg.RankWarning):
        lasso = jaxreg.fit(X, y, loss=loss, penalty=penalties.l1(a))

    def objective(coef, intercept=fit.intercept):
        scores = X @ np.atleast_2d(coef).T + intercept
        return row_losses(name, scores, y).mean() + values(kind, coef, a).sum()

    assert fit.converged and 0 < np.count_nonzero(fit.coef) < fit.coef.size
    assert objective(fit.coef) < objective(lasso.coef, lasso.intercept)
    singles = np.eye(fit.coef.size).reshape(-1, *fit.coef.shape)
    between_copies = [singles[0] - singles[4], singles[2] - singles[5]]
    on_support = np.random.default_rng(0).normal(size=(20, *fit.coef.shape)) * (fit.coef != 0)
    moves = 1e-4 * np.concatenate([singles, between_copies, on_support])
    assert min(objective(fit.coef + move) for move in [*moves, *-moves]) > objective(fit.coef) - 1e-13


@KINDS
def test_with_l1_l2_bounds_and_any_units_it_solves_its_own_tangent_lasso(kind):
    X, y = sample()
    X, others = X * np.geomspace(1e-6, 1e6, 10), penalties.elastic_net(0.02, standardize=True)
    bounds = (-0.5 / X.std(axis=0), None)
    penalty = getattr(penalties, kind)(0.15, standardize=True) + others
    fit = jaxreg.fit(X, y, penalty=penalty, bounds=bounds)
    tangent = penalties.l1(slopes(kind, fit.coef * X.std(axis=0), 0.15), standardize=True) + others
    assert fit.converged and fit.coef[1] == pytest.approx(bounds[0][1])
    np.testing.assert_allclose(fit.params, jaxreg.fit(X, y, penalty=tangent, bounds=bounds).params, rtol=1e-8)


def test_on_wide_data_strong_effects_get_the_oracle_estimate():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 700))
    y = X[:, :3] @ [3, -2, 2] + rng.normal(size=80) / 2
    fit = jaxreg.fit(X, y, penalty=penalties.mcp(0.3))
    np.testing.assert_allclose(fit.params[:4], jaxreg.fit(X[:, :3], y).params, rtol=1e-10)
    assert not fit.coef[3:].any()


def test_newton_steps_converge_quadratically_on_the_concave_piece():
    X, y = sample(400)
    fit = jaxreg.fit(3 * X, y > 0, loss=losses.logistic, penalty=penalties.mcp(0.25))
    assert np.any((fit.coef != 0) & (abs(fit.coef) < 0.75))
    assert fit.converged and len(fit.history.params) < 10


@KINDS
def test_separated_classes_have_no_minimum_unless_the_penalty_holds_the_column(kind):
    X, y = sample()
    penalty = getattr(penalties, kind)(0.05)
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(X, X[:, 0] > 0, loss=losses.logistic, penalty=penalty)
    X[:, 9] = np.arange(len(y)) == y.argmax()
    fit = jaxreg.fit(X, y > 0, loss=losses.logistic, penalty=penalty)
    assert fit.converged and fit.coef[9] == 0


@KINDS
def test_prox_is_the_global_minimum_for_long_steps_and_within_bounds(kind):
    rng = np.random.default_rng(0)
    point, steps, low = 4 * rng.normal(size=200), 10 ** rng.uniform(-1, 1, 200), rng.uniform(-5, 1, 200)
    penalty = getattr(penalties, kind)(1.0) + penalties.l1(0.1)
    regularizer = regularizer_of(penalty, (low, low + 5), Coefficients.of(np.ones(200), False))

    def objective(x):
        return values(kind, x, 1) + 0.1 * abs(x) + (x - point) ** 2 / (2 * steps)

    found = regularizer.prox(point, steps)
    assert np.all(objective(found) <= objective(np.linspace(low, low + 5, 2001)).min(axis=0) + 1e-12)
    differences = (regularizer.prox(point + 1e-7, steps) - found) / 1e-7
    np.testing.assert_allclose(regularizer.prox_jacobian(point, steps), differences, atol=1e-5)


@KINDS
def test_every_model_step_begins_downhill_and_ends_lower(kind):
    rng = np.random.default_rng(0)
    regularizer = getattr(penalties, kind)(0.5).regularizer(Coefficients.of(np.ones(6), False))
    for _ in range(60):
        rows, start = rng.normal(size=(4, 6)) / 2, rng.normal(size=6) * rng.integers(2, size=6)
        hessian, gradient = rows.T @ rows + 1e-3 * np.eye(6), rng.normal(size=4) @ rows / 5
        move = regularizer.minimize_model(hessian, gradient, start) - start
        for d in (1e-5 * move, move) if move.any() else ():
            rise = (values(kind, start + d, 0.5) - values(kind, start, 0.5)).sum()
            assert gradient @ d + d @ hessian @ d / 2 + rise < 0


def test_gradient_descent_agrees_with_newton_where_the_objective_is_convex():
    X, y = sample()
    fit, newton = (
        jaxreg.fit(X, y, penalty=penalties.scad(0.15), solver=s) for s in (solvers.GradientDescent(), None)
    )
    assert fit.converged
    np.testing.assert_allclose(fit.params, newton.params, atol=1e-5)


@KINDS
def test_the_gradient_traces_with_its_strength(kind):
    point = np.array([9.0, 0, 0.2, -1, 5])

    def gradient(strength, deviations):
        penalty = getattr(penalties, kind)(strength, standardize=True)
        regularizer = penalty.regularizer(Coefficients.of(deviations, True)).tiled(2).take(slice(5))
        return regularizer.nonsmooth_gradient(jnp.asarray(point))

    def expected(a):
        return np.append(0, np.sign(point[1:]) * slopes(kind, point[1:], a))

    derivative = jax.jit(jax.jacrev(gradient))(0.5, jnp.ones(4))
    np.testing.assert_allclose(derivative, (expected(0.501) - expected(0.499)) / 0.002, atol=1e-5)


@pytest.mark.parametrize(("kind", "gamma"), [("mcp", 1), ("scad", 2), ("mcp", np.nan), ("mcp", "3")])
def test_a_bad_gamma_is_refused(kind, gamma):
    with pytest.raises(ValueError, match="gamma must be one finite number above"):
        getattr(penalties, kind)(0.1, gamma)
