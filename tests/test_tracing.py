"""A user's function is seen as it is now, whatever JAX's caches remember, and JAX is left as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.tracing import trace


@pytest.fixture
def used(rng):
    X, y = rng.standard_normal((50, 2)), rng.standard_normal(50)
    mse = jax.jit(lambda w: jnp.mean((X @ w - y) ** 2))
    mse(jnp.zeros(2))
    return X, y, mse


@pytest.mark.slow
def test_minimize_sees_the_arrays_in_float64(used):
    X, y, mse = used
    assert_allclose(jaxreg.minimize(mse, np.zeros(2)).params, np.linalg.lstsq(X, y)[0], rtol=1e-12)


def test_the_hessian_sees_the_arrays_in_float64(used):
    X, _, mse = used
    expected = np.linalg.eigvalsh(2 * X.T @ X / 50)
    assert_allclose(jaxreg.convexity.hessian_eigenvalues(mse, np.zeros(2)), expected, rtol=1e-12)


def test_a_check_sees_the_arrays_in_float64(used):
    assert jaxreg.convexity.check(used[2], like=np.zeros(2)).verdict == "convex"


def test_a_curve_sees_the_arrays_in_float64(rng):
    shape = rng.standard_normal(4)
    model = jax.jit(lambda p, x: p[0] * jnp.sin(x[:, None] * shape).sum(axis=1))
    x = np.arange(9.0)
    model(jnp.ones(1), x)
    fit = jaxreg.fit_curve(model, x, 3 * np.sin(np.outer(x, shape)).sum(axis=1), np.ones(1))
    assert_allclose(fit.params, 3, rtol=1e-12)


def test_whole_numbers_are_not_seen_wrapped_to_32_bits():
    stamps = np.array([3, 5]) * 10**10
    distance = jax.jit(lambda w: jnp.sum((w - stamps) ** 2))
    distance(jnp.zeros(2))
    assert_allclose(jaxreg.minimize(distance, np.zeros(2)).params, stamps)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize(
    "use",
    [
        lambda fn: jaxreg.fit([1, 2, 3], [1, 2, 4], loss=lambda p, y: fn(p - y)),
        lambda fn: jaxreg.minimize(fn, 1.0),
        lambda fn: jaxreg.convexity.hessian_eigenvalues(fn, 1.0),
    ],
    ids=["fit", "minimize", "hessian"],
)
def test_the_function_still_compiles_in_32_bits_afterwards(use, wrap):
    scales = np.array([0.1, 0.2])
    fn = wrap(lambda r: jnp.sum(scales * r**2))
    _kept = use(fn)
    value = jax.jit(fn)(2.0)
    assert value.dtype == np.float32
    assert_allclose(value, 1.2, rtol=1e-6)


def test_true_float32_arrays_leave_the_users_caches_alone():
    traces, single = [], np.ones(2, np.float32)
    unrelated = jax.jit(lambda x: traces.append(x))
    unrelated(1.0)
    with jax.enable_x64(True):
        for fn in (lambda w: w * single, jax.jit(lambda w: w * single), lambda w: w * np.ones(2, np.float32)):
            assert trace(fn, 1.0)[0] == trace(fn, 1.0)[0]
    unrelated(1.0)
    assert len(traces) == 1


def with_forward_rule(slope):
    square = jax.custom_jvp(lambda r: r**2)
    square.defjvps(lambda tangent, _, r: slope * r * tangent)
    return square


def with_reverse_rule(slope):
    square = jax.custom_vjp(lambda r: r**2)
    square.defvjp(lambda r: (r**2, r), lambda r, cotangent: (slope * r * cotangent,))
    return square


@pytest.mark.parametrize("make", [with_forward_rule, with_reverse_rule])
def test_a_mended_derivative_rule_is_another_program(make):
    assert trace(make(2.0), 1.0)[0] == trace(make(2.0), 1.0)[0] != trace(make(3.0), 1.0)[0]
    assert trace(jax.jit(make(2.0)), 1.0)[0] != trace(jax.jit(make(3.0)), 1.0)[0]


@pytest.mark.slow
def test_an_ode_is_one_program_until_its_equation_changes():
    def decay(power):
        return lambda rate: odeint(lambda y, t, k: -k * y**power, 1.0, jnp.arange(2.0), rate)[1]

    program, constants = trace(decay(1), 1.0)
    assert program.reverse_only
    assert program == trace(decay(1), 1.0)[0] != trace(decay(2), 1.0)[0]
    assert_allclose(jax.grad(lambda rate: program(constants, rate))(1.3), -np.exp(-1.3), rtol=1e-4)


def test_a_rule_with_an_unhashable_setting_is_read_again():
    square = jax.custom_vjp(lambda settings, r: r**2, nondiff_argnums=(0,))
    square.defvjp(lambda settings, r: (r**2, r), lambda settings, r, g: (settings["slope"] * r * g,))
    settings = {"slope": 2.0}
    before = trace(lambda r: square(settings, r), 1.0)[0]
    assert trace(lambda r: square(settings, r), 1.0)[0] == before
    settings["slope"] = 3.0
    assert trace(lambda r: square(settings, r), 1.0)[0] != before


def test_fresh_functions_that_use_the_rules_of_jax_are_one_program():
    key = jax.random.key(0)
    noisy = jax.jit(lambda p: p + jax.random.normal(key))
    first, second = (trace(lambda p: jnp.logaddexp(0, jax.nn.relu(noisy(p))), 1.0)[0] for _ in range(2))
    assert first == second


def test_a_fit_keeps_its_loss_when_the_arrays_behind_it_change():
    scales = np.array([1.0, 2.0])
    fit = jaxreg.fit([1, 2, 3], [1, 2, 4], loss=lambda p, y: jnp.sum(scales * (p - y) ** 2))
    scales *= 10
    assert_allclose(fit.score([1, 2, 3], [1, 2, 4], metric="loss"), fit.value)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("jitted", [False, True])
def test_rounded_arrays_are_mended_without_clearing_the_users_caches(shape, jitted):
    traces, target = [], np.full(shape, 0.1)

    def distance(w):
        return jnp.sum((w - target) ** 2)

    unrelated, compiled = jax.jit(lambda x: traces.append(x)), jax.jit(distance)
    for _ in range(2):
        unrelated(1.0)
        assert compiled(jnp.zeros(2)).dtype == np.float32
        found = jaxreg.minimize(compiled if jitted else distance, np.zeros(2))
        assert_allclose(found.params, 0.1, rtol=1e-12)
    assert len(traces) == 1


def test_a_closed_over_integer_is_cast_before_it_is_squared():
    x, y, width = np.arange(20.0), 1e5 * np.cos(np.arange(20)), jnp.array(100_000)
    fit = jaxreg.fit(x, y, loss=lambda p, y: jnp.sqrt(jnp.asarray(width, float) ** 2 + (p - y) ** 2))
    assert_allclose(fit.value, np.hypot(1e5, fit.residuals).mean(), rtol=1e-12)


@pytest.mark.slow
def test_the_hessian_of_an_ode():
    def end(rate):
        return odeint(lambda y, t, k: -k * y, 1.0, jnp.arange(2.0), rate)[1]

    assert_allclose(jaxreg.convexity.hessian_eigenvalues(end, 1.3), np.exp(-1.3), rtol=1e-5)
