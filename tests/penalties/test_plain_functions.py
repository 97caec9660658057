"""Penalties that are plain JAX functions, against a conic solver and the built-in ones."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import constraints, losses, penalties

RANKS = np.linspace(2, 0.5, 8)
slow = pytest.mark.slow
# Each in JAX, and in cvxpy's atoms.
FUNCTIONS = {
    "lasso": (lambda c: jnp.abs(c).sum(), cp.norm1),
    "where": (lambda c: jnp.where(c > 0, 2 * c, -c).sum(), lambda c: cp.sum(cp.maximum(2 * c, -c))),
    "largest": (lambda c: jnp.max(jnp.abs(c)), cp.norm_inf),
    "pairs": (
        lambda c: jnp.linalg.norm(c.reshape(-1, 2), axis=1).sum(),
        lambda c: sum(cp.norm(c[j : j + 2]) for j in range(0, 8, 2)),
    ),
    "trend": (lambda c: jnp.abs(jnp.diff(c, 2)).sum(), lambda c: cp.norm1(cp.diff(c, 2))),
    "overlapping": (
        lambda c: jnp.sqrt(jnp.sum(c[:5] ** 2)) + jnp.linalg.norm(c[3:]),
        lambda c: cp.norm(c[:5]) + cp.norm(c[3:]),
    ),
    "sorted": (lambda c: jnp.sort(jnp.abs(c))[::-1] @ RANKS, lambda c: cp.dotsort(cp.abs(c), RANKS)),
    "dead zone": (lambda c: jax.nn.relu(jnp.abs(c) - 0.2).sum(), lambda c: cp.sum(cp.pos(cp.abs(c) - 0.2))),
    "sign": (lambda c: jnp.sum(c * jnp.sign(c)), cp.norm1),
}
QUICK = ("lasso", "where", "pairs")


@pytest.fixture
def table(rng):
    X = rng.normal(size=(80, 8)) + rng.normal(size=(80, 1))
    return X, X @ [1, 1, 0.5, 0, 0, 0, -1, 0.2] + rng.normal(size=80)


def least(X, y, penalty):
    coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
    objective = cp.sum_squares(X @ coef + intercept - y) / (2 * len(y)) + penalty(coef)
    return cp.Problem(cp.Minimize(objective)).solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in FUNCTIONS]
)
def test_a_convex_function_reaches_the_least_objective_in_any_units(table, name):
    (X, y), (fn, conic) = table, FUNCTIONS[name]
    for strength, unit in [(0.02, 1.0), (0.3, 1.0), (0.3, 1e6), (5.0, 1e-5)]:
        fit = jaxreg.fit(X * unit, y, penalty=lambda coef: strength * fn(unit * coef))  # noqa: B023
        assert fit.converged
        assert fit.value == pytest.approx(least(X, y, lambda coef: strength * conic(coef)), rel=1e-6)  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.logistic, losses.quantile(0.3), losses.multinomial], ids=str)
def test_it_is_the_built_in_penalty_under_other_losses_and_constraints(table, loss):
    X, y = table
    y = {"logistic": y > 0, "multinomial": np.digitize(y, [-1, 1])}.get(str(loss), y)
    shared = {"loss": loss, "bounds": (-0.5, None), "constraints": [constraints.linear(np.ones(8), None, 1)]}
    own = jaxreg.fit(X, y, penalty=penalties.l2(0.01) + (lambda c: 0.05 * jnp.abs(c).sum()), **shared)
    built_in = jaxreg.fit(X, y, penalty=penalties.l2(0.01) + penalties.l1(0.05), **shared)
    assert own.converged and own.value == pytest.approx(built_in.value, rel=1e-6)


def test_a_smooth_function_has_the_errors_of_its_built_in_twin(table):
    own = jaxreg.fit(*table, penalty=lambda coef: 0.05 * coef @ coef)
    built_in = jaxreg.fit(*table, penalty=penalties.l2(0.1))
    assert_allclose(own.params, built_in.params, atol=1e-8)
    assert_allclose(own.stderr("HC0"), built_in.stderr("HC0"), rtol=1e-6)


def test_kinks_that_cannot_be_found_need_a_proximal_map(table):
    def nuclear(coef):
        return 0.3 * jnp.linalg.svd(coef.reshape(2, 4), compute_uv=False).sum()

    def shrink(coef, step):
        left, values, right = jnp.linalg.svd(coef.reshape(2, 4), full_matrices=False)
        return (left * jnp.maximum(values - 0.3 * step, 0) @ right).ravel()

    with pytest.raises(ValueError, match=r"kinks inside svd.*prox"):
        jaxreg.fit(*table, penalty=nuclear)
    fit = jaxreg.fit(*table, penalty=penalties.custom(nuclear, shrink))
    expected = least(*table, lambda coef: 0.3 * cp.normNuc(cp.reshape(coef, (2, 4), order="C")))
    assert fit.converged and fit.value == pytest.approx(expected, rel=1e-6)


def test_a_proximal_map_combines_with_bounds(table):
    def shrink(coef, step):
        return coef * (1 - 0.3 * step / jnp.maximum(jnp.linalg.norm(coef), 0.3 * step))

    own = penalties.custom(lambda coef: 0.3 * jnp.linalg.norm(coef), shrink)
    fit = jaxreg.fit(*table, penalty=own, bounds=(0, 0.7))
    twin = jaxreg.fit(*table, penalty=penalties.group(0.3 / 8**0.5, [0] * 8), bounds=(0, 0.7))
    assert fit.converged and fit.value == pytest.approx(twin.value, rel=1e-8)


@slow
def test_solve_has_the_derivatives_of_the_built_in_penalty(table):
    def total(strength, make):
        return jaxreg.solve(*table, penalty=make(strength)).coef @ jnp.arange(8.0)

    with jax.enable_x64(True):
        own = jax.value_and_grad(total)(0.2, lambda a: lambda coef: a * jnp.abs(coef).sum())
        assert_allclose(own, jax.value_and_grad(total)(0.2, penalties.l1), rtol=1e-4)


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (jnp.abs, ValueError, "shape"),
        (lambda coef: -jnp.log(coef).sum(), ValueError, "finite where all coefficients are zero"),
        (lambda coef: coef[0] if coef[0] > 0 else 0.0, TypeError, "jnp.where"),
        (penalties.l1, TypeError, "penalties.l2"),
    ],
)
def test_a_function_that_is_no_penalty_is_refused(table, fn, error, words):
    with pytest.raises(error, match=words):
        jaxreg.fit(*table, penalty=fn)


def test_a_penalty_not_known_to_be_convex_claims_no_global_minimum(table, tmp_path):
    fit = jaxreg.fit(*table, penalty=penalties.mcp(0.1))
    fit.save(tmp_path / "fit.json")
    assert "local minimum" in repr(fit) and repr(jaxreg.load(tmp_path / "fit.json")) == repr(fit)
    assert fit.convexity().verdict == "unknown"
    assert jaxreg.fit(*table, penalty=penalties.fused(0.1)).convexity().is_global


def test_the_objective_holds_a_penalty_on_many_differences(rng):
    X, y, params = rng.normal(size=(20, 200)), rng.normal(size=20), rng.normal(size=201)
    expected = np.mean((X @ params[1:] + params[0] - y) ** 2) / 2 + 0.1 * abs(np.diff(params[1:])).sum()
    assert jaxreg.objective(X, y, penalty=penalties.fused(0.1))(params) == pytest.approx(expected, rel=1e-5)
