"""`minimize` under bounds, penalties and constraints: published optima, a conic solver, and `fit`."""

import pickle
import time

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import ConvergenceWarning, constraints, minimize, penalties

slow = pytest.mark.slow


def rosenbrock(p):
    return jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


@pytest.fixture
def table(rng):
    X = rng.normal(size=(60, 6)) + rng.normal(size=(60, 1))
    return X, X @ [1, 1, 0.5, 0, 0, -1] + rng.normal(size=60)


def squares(coef, X, y):
    return jnp.mean((X @ coef - y) ** 2) / 2


def test_hock_and_schittkowski_71_in_any_units():
    def solved(units, height):
        limits = [
            constraints.function(lambda x: height[1] * jnp.prod(x / units), low=25 * height[1]),
            constraints.function(lambda x: jnp.sum((x / units) ** 2), 40, 40),
        ]

        def objective(x):
            x = x / units
            return height[0] * (x[0] * x[3] * x[:3].sum() + x[2])

        return minimize(objective, units * [1, 5, 5, 1], bounds=(units, 5 * units), constraints=limits)

    for units, height in [(np.ones(4), np.ones(2)), (10.0 ** np.array([-6, 0, 5, 2]), np.array([1e-9, 1e7]))]:
        found = solved(units, height)
        assert found.kind == "minimum"
        assert_allclose(found.params / units, [1, 4.7429996, 3.8211500, 1.3794083], rtol=1e-7)
        multipliers = np.concatenate(found.multipliers) * [height[1], 1] / height[0]
        assert_allclose(multipliers, [-0.55229366, 0.16146857], rtol=1e-6)


@pytest.mark.slow
def test_a_pytree_takes_bounds_fixed_values_and_constraints_by_name():
    def objective(p):
        return jnp.sum((p["w"] - jnp.array([0.9, 0.5, -1])) ** 2) + (p["a"] - p["b"]) ** 2

    start, limits = {"a": 7.0, "b": 3.0, "w": np.zeros(3)}, [constraints.simplex("w")]
    found = minimize(objective, start, bounds={"a": (None, 2)}, fixed=["b"], constraints=limits)
    assert found.converged and (found.params["a"], found.params["b"], found.params["w"][2]) == (2, 3, 0)
    assert_allclose(found.params["w"], [0.7, 0.3, 0], atol=1e-13)
    assert_allclose(found.multipliers, [[0.4]])
    assert found.convexity().is_global


@pytest.mark.slow
def test_the_function_is_never_called_outside_the_bounds():
    seen = []

    def watched(p):
        jax.debug.callback(lambda p: seen.append(np.array(p)), p)
        return rosenbrock(p) - jnp.log(p[2]) + (p[3] - 9) ** 4

    low, high = np.array([-2, -2, 0, 0]), np.array([0.5, 2, 3, 1])
    found = minimize(
        watched, [9, -9, -1, 0], bounds=(low, high), constraints=[constraints.linear([1, 1, 0, 0], 0)]
    )
    assert found.converged and len(seen) > 10
    assert np.all((low <= np.array(seen)) & (np.array(seen) <= high))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "start", "expected"),
    [(lambda x: x - jnp.sqrt(x), 0, 0.25), (jnp.sqrt, 1, 0), (lambda x: x * jnp.log(x), 0, np.exp(-1))],
    ids=["falls steeply", "rises steeply", "undefined"],
)
def test_an_infinite_slope_on_a_bound(fn, start, expected):
    found = minimize(fn, start, bounds=(0, None))
    assert found.converged and found.params == pytest.approx(expected)


@pytest.mark.slow
def test_a_start_at_a_saddle_of_the_violation_is_left(rng):
    matrix = np.cov(rng.normal(size=(4, 9)))
    on_sphere = constraints.function(lambda x: x @ x, 1, 1)
    found = minimize(lambda x: x @ matrix @ x, np.zeros(4), constraints=[on_sphere])
    least = np.linalg.eigvalsh(matrix)[0]
    assert found.converged and (found.value, -found.multipliers[0][0]) == pytest.approx((least, least))
    assert found.convexity().verdict == "unknown"


@pytest.mark.slow
def test_constraints_that_cannot_be_met_are_named():
    limits = [constraints.function(lambda p: p @ p, high=1), constraints.linear([1, 1], 3)]
    with pytest.warns(ConvergenceWarning, match="could not be met.*constraint"):
        assert not minimize(rosenbrock, [0, 0], constraints=limits).converged
    with pytest.raises(ValueError, match=r"cannot all hold: constraint 1 \(linear\); the bounds"):
        minimize(rosenbrock, [0, 0], bounds=(0, 1), constraints=limits)
    with pytest.raises(ValueError, match="use minimize"):
        jaxreg.fit(np.eye(2), [1, 2], constraints=limits)


def test_no_minimum_under_constraints_is_not_converged():
    with pytest.warns(ConvergenceWarning):
        assert not minimize(
            lambda p: p[0] + p[1], [0, 0], constraints=[constraints.linear([1, -1], 0, 0)]
        ).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty",
    [
        penalties.elastic_net(0.3),
        pytest.param(penalties.group(0.2, [0, 0, 1, 2, 2, 3]), marks=slow),
        penalties.fused(0.2) + penalties.l1(0.05),
        pytest.param(penalties.mcp(0.2, gamma=10), marks=slow),
        pytest.param(penalties.quadratic(np.eye(6) + 1), marks=slow),
    ],
    ids=["elastic net", "group", "fused", "mcp", "quadratic"],
)
def test_a_penalty_gives_what_fit_gives_with_its_zeros_and_ties(table, penalty):
    found = minimize(squares, np.zeros(6), table, penalty=penalty, bounds=(-0.5, None))
    fit = jaxreg.fit(*table, penalty=penalty, bounds=(-0.5, None), intercept=False)
    assert found.converged and found.value == pytest.approx(fit.value, rel=1e-12)
    assert_allclose(found.params, fit.coef, atol=1e-8)
    assert np.array_equal(found.params == 0, fit.coef == 0)
    assert np.array_equal(np.diff(found.params) == 0, np.diff(fit.coef) == 0)


@pytest.mark.slow
def test_l1_and_bounds_on_many_parameters_need_no_matrix(rng):
    X, y = rng.normal(size=(100, 1500)), rng.normal(size=100)
    found = minimize(squares, np.zeros(1500), (X, y), penalty=penalties.l1(0.1), bounds=(-0.05, None))
    fit = jaxreg.fit(X, y, penalty=penalties.l1(0.1), bounds=(-0.05, None), intercept=False)
    assert found.converged
    assert_allclose(found.params, fit.coef, atol=1e-8)


# Each in JAX and in cvxpy's atoms, of the residuals and the coefficients.
KINKED = {
    "lasso": (lambda r, c: r @ r + 20 * abs(c).sum(), lambda r, c: cp.sum_squares(r) + 20 * cp.norm1(c)),
    "minimax": (lambda r, c: abs(r).max(), lambda r, c: cp.norm_inf(r)),
    "total variation": (
        lambda r, c: jnp.linalg.norm(r) + 2 * abs(jnp.diff(c)).sum(),
        lambda r, c: cp.norm(r) + 2 * cp.tv(c),
    ),
    "hinge": (
        lambda r, c: jnp.where(r > 1, r - 1, 0).sum() + c @ c,
        lambda r, c: cp.sum(cp.pos(r - 1)) + cp.sum_squares(c),
    ),
    "CVaR": (
        lambda r, c: jnp.sort(r)[-6:].mean() + c @ c,
        lambda r, c: cp.sum_largest(r, 6) / 6 + cp.sum_squares(c),
    ),
}
SETS = {
    "free": (lambda unit: {}, lambda c: []),
    "simplex": (
        lambda unit: {"bounds": (0, None), "constraints": [constraints.linear(unit, 1, 1)]},
        lambda c: [c >= 0, cp.sum(c) == 1],
    ),
    "ball": (
        lambda unit: {"constraints": [constraints.function(lambda c: abs(c * unit).sum(), high=1)]},
        lambda c: [cp.norm1(c) <= 1],
    ),
}
PAIRS = [("lasso", "free"), ("minimax", "simplex")]
SLOW_PAIRS = [("total variation", "free"), ("hinge", "ball"), ("CVaR", "simplex")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "within"), PAIRS + [pytest.param(*pair, marks=slow) for pair in SLOW_PAIRS])
def test_kinks_reach_the_least_value_in_any_units(table, name, within):
    (X, y), (fn, conic), (keywords, conic_set) = table, KINKED[name], SETS[within]
    coef = cp.Variable(6)
    least = cp.Problem(cp.Minimize(conic(X @ coef - y, coef)), conic_set(coef)).solve("CLARABEL")
    for unit, height in [(np.ones(6), 1.0), (10.0 ** np.arange(-3, 3), 1e-6)]:

        def objective(c, unit, height):
            return height * fn(X @ (c * unit) - y, c * unit)

        found = minimize(objective, np.zeros(6), (unit, np.array(height)), **keywords(unit))
        assert found.converged and found.value / height == pytest.approx(least, rel=1e-6)


@pytest.mark.slow
def test_a_function_with_only_forward_mode():
    def root(a):
        return jax.lax.while_loop(lambda x: abs(x * x - a) > 1e-15 * a, lambda x: (x + a / x) / 2, a + 1)

    found = minimize(lambda p: (root(p[0]) - 3) ** 2 + (p[1] - p[0]) ** 2, [1, 1], bounds=(0.1, None))
    assert found.converged
    assert_allclose(found.params, 9)


@pytest.mark.slow
def test_aux_a_callback_and_a_pickle():
    steps = []
    found = minimize(
        lambda p: (rosenbrock(p), {"sum": p.sum()}), [-1.2, 1], has_aux=True, callback=steps.append
    )
    assert found.converged and found.aux == {"sum": pytest.approx(2)}
    assert [step.value for step in steps] == found.history.values[1 : len(steps) + 1].tolist()
    assert [step.step for step in steps] == list(range(1, len(steps) + 1)) and steps[-1].value < 1e-20
    assert np.array_equal(pickle.loads(pickle.dumps(found)).params, found.params)

    stopped = minimize(rosenbrock, [-1.2, 1], callback=lambda step: np.equal(step.step, 3))
    assert not stopped.converged and stopped.value == steps[2].value


def test_a_time_limit_returns_the_best_point_so_far():
    with pytest.warns(ConvergenceWarning, match="0.05 s ran out"):
        found = minimize(rosenbrock, [-1.2, 1], max_seconds=0.05, callback=lambda _: time.sleep(0.02))
    assert not found.converged and found.value == found.history.values.min() < 24
    assert found.value == pytest.approx(float(rosenbrock(found.params)), rel=1e-5)


@pytest.mark.slow
def test_another_solver_takes_fixed_parameters_and_refuses_bounds():
    def objective(p):
        return (p[0] - p[1]) ** 2

    assert_allclose(minimize(objective, [0, 2], fixed=[1], solver=optax.lbfgs()).params, 2)
    with pytest.raises(ValueError, match="Optax takes no bounds"):
        minimize(objective, [0, 2], bounds=(0, 1), solver=optax.lbfgs())


def test_a_lower_valley_across_a_box_is_found():
    found = minimize(lambda x: (x**2 - 4) ** 2 - x, -3.0, bounds=(-3, 3))
    assert found.converged and found.params > 2


@pytest.mark.slow
def test_a_parameter_that_runs_off_is_named():
    with pytest.warns(ConvergenceWarning, match="concerns 'b'"):
        minimize(lambda p: (p["a"] - 1) ** 2 + jnp.exp(p["b"]), {"a": 0, "b": 0})


def test_a_minimum_of_other_slopes_than_the_values_is_not_called_global():
    found = minimize(lambda x: x**2 + jax.lax.stop_gradient(x**2), 1.0)
    assert found.converged and found.convexity().is_global is None
