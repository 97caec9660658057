"""`minimize` under `jit`, `vmap` and `grad`: the host's answers, and derivatives by differences of those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import constraints, minimize, penalties
from jaxreg.linalg.dense import solve_definite

slow = pytest.mark.slow
TARGET = np.array([0.9, 0.5, -1])


def bowl(p, a):
    return jnp.sum(jnp.cosh(p - a * TARGET)) + p[0] * p[1] / 4


def looped(p, a):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + bowl(p, a)), (0, 0.0 * a))[1]


PROBLEMS = {
    "bounds": lambda a: minimize(
        bowl, np.zeros(3), (a,), bounds=(-0.4 * a, None), penalty=penalties.l1(0.4 * a)
    ),
    "constraints": lambda a: minimize(
        lambda p: bowl(p, a),
        np.zeros(3),
        constraints=[
            constraints.function(lambda p: a * p @ p, high=a**3),
            constraints.linear([1, 1, a], -a, 0),
        ],
    ),
    "fixed": lambda a: minimize(bowl, jnp.array([0, a, 0]) + np.zeros(3), (1.0,), fixed=[1]),
    "kinks": lambda a: minimize(lambda p: bowl(p, a) + abs(p[0] - 2 * p[1]) * a, np.zeros(3)),
    "group": lambda a: minimize(bowl, np.zeros(3), (a,), penalty=penalties.group(0.2 * a, [0, 0, 1])),
    "forward mode": lambda a: minimize(looped, np.zeros(3), (a,)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name not in ("bounds", "constraints"))) for name in PROBLEMS]
)
def test_the_answer_and_its_derivatives_are_those_on_the_host(name):
    def reading(a):
        found = PROBLEMS[name](a)
        return found.params @ np.arange(1, 4) + found.value + sum(each.sum() for each in found.multipliers)

    with jax.enable_x64(True):
        value, slope = map(float, jax.jit(jax.value_and_grad(reading))(1.0))
        behind, expected, ahead = (reading(np.array(a)) for a in (1 - 1e-4, 1, 1 + 1e-4))
    assert value == pytest.approx(expected, rel=1e-7)
    assert slope == pytest.approx((ahead - behind) / 2e-4, rel=1e-4)


@pytest.mark.slow
def test_members_of_a_batch_leave_saddles_and_fail_alone():
    def wells(p, depth, tail):
        return p[0] ** 2 + depth * (p[1] ** 2 - 4) ** 2 + tail * jnp.exp(-p[1]), p.sum()

    def solved(depth, tail):
        return minimize(wells, [1, 0], (depth, tail), has_aux=True)

    found = jax.vmap(solved)(jnp.array([1, jnp.nan, 0, -1]), jnp.array([0.0, 0, 1, 0]))
    assert found.converged.tolist() == [True, False, False, True] and found.params.dtype == jnp.float32
    assert_allclose(abs(found.params[0]), [0, 2], atol=1e-5)
    assert_allclose(abs(found.aux[0]), 2, rtol=1e-5)


@slow
def test_many_parameters_are_differentiated_without_a_matrix():
    shifts = np.linspace(-1, 1, 3000)

    def total(a):
        return minimize(
            lambda p: jnp.sum(jnp.cosh(p - a * shifts)), np.zeros(3000), bounds=(0, None)
        ).params.sum()

    assert jax.grad(total)(1.0) == pytest.approx(shifts[shifts > 0].sum(), rel=1e-4)


def test_what_needs_the_host_is_refused():
    with pytest.raises(ValueError, match="no callback"):
        jax.jit(lambda a: minimize(bowl, np.zeros(3), (a,), max_seconds=1))(1.0)


def test_a_batch_of_definite_systems_is_solved_and_an_indefinite_one_is_nan(rng):
    roots, right = rng.normal(size=(3, 12, 7)), rng.normal(size=7)
    matrices = roots.mT @ roots
    matrices[2, 4, 4] = -1
    found = jax.vmap(solve_definite, (0, None))(matrices, right)
    assert_allclose(found[:2], np.linalg.inv(matrices[:2]) @ right, rtol=1e-3)
    assert np.isnan(found[2]).all()
