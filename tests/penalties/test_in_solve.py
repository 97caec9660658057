"""`solve` under structured penalties and constraints: `fit`'s answers, and derivatives by differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import constraints, losses, penalties

ROOT = np.diff(np.eye(6), 2, axis=0)
ROWS = np.array([[1.0, 1, 1, 0, 0, 0], [0, 1, 0, -2, 0, 1], [1, 0, 0, 0, 0, 0]])
MODELS = {
    "fused": lambda a: {"penalty": penalties.fused(0.05 * a) + penalties.l1(0.02 * a)},
    "group": lambda a: {"penalty": penalties.group(0.08 * a, [0, 0, 1, 1, 2, 2])},
    "mcp": lambda a: {"penalty": penalties.mcp(0.15 * a, gamma=8)},
    "quadratic": lambda a: {"penalty": penalties.quadratic(a * ROOT.T @ ROOT)},
    "linear": lambda a: {"constraints": [constraints.linear(ROWS + a / 10, [a, a, None], [a, None, 9])]},
    "simplex": lambda a: {"constraints": [constraints.simplex()], "bounds": (None, 0.4 * a)},
    "all": lambda a: {
        "penalty": penalties.group(0.03 * a, [0, 0, 1, 1, 2, 2]),
        "constraints": [constraints.decreasing(), constraints.linear(np.ones(6), a, a)],
    },
}


@pytest.fixture
def table(rng):
    X = rng.normal(size=(120, 6)) * [1, 1.5, 1, 0.7, 1, 1] + 1
    return X, (X - 1) @ [0.8, 0.8, 0.3, 0.3, 0, 0] + rng.normal(size=120) / 2


def cases():
    yield from ((name, losses.squared) for name in MODELS)
    slow = [("group", losses.log_cosh), ("all", losses.log_cosh), ("linear", losses.quantile(0.3))]
    yield from (pytest.param(*case, marks=pytest.mark.slow) for case in slow)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "loss"), list(cases()), ids=str)
def test_the_answer_and_its_derivatives_are_those_of_fit(table, rng, name, loss):
    X, y = table
    tilt, probe = rng.normal(size=X.shape) / 10, rng.normal(size=6)

    def coef(call, numbers):
        return call(X + numbers[1] * tilt, y, loss=loss, **MODELS[name](numbers[0])).coef

    def reading(numbers):
        found = coef(jaxreg.solve, numbers)
        return found @ probe, found

    numbers, step = np.array([1.0, 0.0]), 1e-4
    with jax.enable_x64(True):
        gradient, found = map(np.asarray, jax.jit(jax.grad(reading, has_aux=True))(numbers))
    expected = coef(jaxreg.fit, numbers)
    assert_allclose(found, expected, atol=1e-7)
    assert np.array_equal(found == 0, expected == 0)
    assert np.array_equal(np.diff(found) == 0, np.diff(expected) == 0)
    ends = [
        [coef(jaxreg.fit, numbers + side * step * unit) @ probe for side in (1, -1)] for unit in np.eye(2)
    ]
    assert_allclose(gradient, np.subtract(*np.transpose(ends)) / (2 * step), rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_float32_under_vmap_and_constraints_that_cannot_hold(table):
    X, y = table

    def solved(call, ceiling):
        return call(
            X, y > 0, loss=losses.logistic, constraints=[constraints.simplex()], bounds=(None, ceiling)
        )

    found = jax.vmap(lambda ceiling: solved(jaxreg.solve, ceiling))(jnp.array([0.1, 0.3, 1]))
    assert found.converged.tolist() == [False, True, True] and found.coef.dtype == jnp.float32
    assert_allclose(found.coef[1:], [solved(jaxreg.fit, ceiling).coef for ceiling in (0.3, 1)], atol=1e-4)
