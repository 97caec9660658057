"""`minimize` on functions whose stationary points are known."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import ConvergenceWarning, minimize, solvers
from tests.support import design


def rosenbrock(p):
    return jnp.sum(100 * (p[1::2] - p[::2] ** 2) ** 2 + (1 - p[::2]) ** 2)


def wells(p):
    """A saddle at zero, and minima where the last parameter is 1 or -1."""
    return jnp.sum(p[:-1] ** 2) + (p[-1] ** 2 - 1) ** 2 - 1


@pytest.mark.parametrize(
    ("fn", "start", "expected"),
    [
        (rosenbrock, [-1.2, 1], [1, 1]),
        (lambda p: 1e-20 * rosenbrock(p * jnp.array([1e8, 1e-8])), [-1.2e-8, 1e8], [1e-8, 1e8]),
        (lambda p: (p[0] - 1e6) ** 2 + (p[1] - 2e-6) ** 2 + (p[0] * p[1] - 2) ** 2, [1, 1], [1e6, 2e-6]),
        (lambda p: jnp.sqrt(1 + (p - 3) ** 2), 1e4, 3),
        (lambda p: p - jnp.log(p), 50, 1),
        (lambda p: 1e10 + jnp.cosh(p - 1), 0, 1),
        (lambda p: jnp.cosh(p - 1), 60, 1),
        (lambda p: (p - 2) ** 4, 0, 2),
    ],
    ids=[
        "Rosenbrock",
        "in odd units",
        "Brown",
        "nearly linear",
        "with a barrier",
        "large value",
        "steep start",
        "quartic",
    ],
)
def test_known_minima(fn, start, expected):
    found = minimize(fn, start)
    assert (found.converged, found.kind) == (True, "minimum")
    assert_allclose(found.params, expected, rtol=1e-7)


def test_a_distant_minimum_is_as_exact():
    assert abs(minimize(lambda p: jnp.cosh(p - 1e9), 1e9 + 5).params - 1e9) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 500])
def test_newton_leaves_a_saddle_where_gradient_descent_reports_it(size):
    start = np.append(np.ones(size - 1), 0)
    for first in (start, 0 * start):
        found = minimize(wells, first)
        assert found.kind == "minimum"
        assert_allclose(abs(found.params), np.eye(size)[-1], atol=1e-8)
    with pytest.warns(ConvergenceWarning, match="saddle"):
        stuck = minimize(wells, start, solver=solvers.GradientDescent())
    assert (stuck.converged, stuck.kind) == (False, "saddle")


def test_a_singular_minimum_is_no_saddle():
    def powell(p):
        return (
            (p[0] + 10 * p[1]) ** 2
            + 5 * (p[2] - p[3]) ** 2
            + (p[1] - 2 * p[2]) ** 4
            + 10 * (p[0] - p[3]) ** 4
        )

    found = minimize(powell, [3, -1, 0, 1])
    assert found.kind == "minimum" and found.value < 1e-20


def test_an_inflection_is_no_minimum():
    assert_allclose(minimize(lambda p: p**3 + p**4, 1.0).params, -0.75)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda p: -(p**2),
        lambda p: p,
        jnp.log,
        lambda p: 1 / p,
        lambda p: 1 + jnp.exp(-p),
        lambda p: jnp.logaddexp(0, -p),
    ],
)
def test_an_objective_without_a_minimum_is_reported(fn):
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        assert not minimize(fn, 1.0).converged


def test_an_underflow_is_no_minimum():
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        minimize(jnp.exp, 0.0, solver=solvers.GradientDescent())


@pytest.mark.slow
def test_kinks_are_minimised_as_fit_does(rng):
    X, signal = design(rng, 500, 6)
    y = signal + np.sin(np.arange(500))
    found = minimize(lambda p: abs(X @ p - y).mean(), np.zeros(6))
    least = jaxreg.fit(X, y, loss=jaxreg.losses.absolute, intercept=False).value
    assert found.converged and found.value == pytest.approx(least, rel=1e-7)


@pytest.mark.slow
def test_many_parameters_need_no_matrix(rng):
    units = 10 ** rng.uniform(-3, 3, 20_000)
    found = minimize(lambda p, units: rosenbrock(p * units), np.tile([-1.2, 1], 10_000) / units, (units,))
    assert found.kind == "minimum"
    assert_allclose(found.params * units, 1, rtol=1e-7)


@pytest.mark.slow
def test_a_wide_logistic_objective_matches_fit(rng):
    X, signal = design(rng, 1000, 120)
    y = signal + rng.logistic(size=1000) > 0

    def objective(p, X, y):
        return optax.sigmoid_binary_cross_entropy(X @ p["coef"] + p["level"], y).mean()

    found = minimize(objective, {"coef": np.zeros(120), "level": 0}, (X, y))
    assert_allclose(found.params["coef"], jaxreg.fit(X, y, loss=jaxreg.losses.logistic).coef, rtol=1e-5)
    assert found.history.params["coef"].shape == (len(found.history), 120)


def test_many_starts_trace_the_function_no_more_than_one():
    def traces(starts):
        calls = []
        minimize(lambda p: calls.append(p) or rosenbrock(p), [-1.2, 1], starts=starts)
        return len(calls)

    assert traces(6) == traces(None)


def test_many_starts_find_the_lowest_well():
    def rippled(p):
        return p**2 / 10 - jnp.cos(2 * p)

    assert minimize(rippled, 6.0).value > 0
    found = minimize(rippled, 6.0, starts=12)
    assert_allclose(found.value, -1)
    assert len(found.runs) == 12 and found.runs[-1].value > 0
    assert_allclose(minimize(rippled, 6.0, starts=[3, 0.5]).value, -1)
    with pytest.raises(ValueError, match="structure"):
        minimize(rippled, 6.0, starts=[[1, 2]])
