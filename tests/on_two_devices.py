"""Run by `test_runtime.py`, in a process that has two CPU devices."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import convexity, losses

X = np.linspace(-1, 1, 40)
Y = 1 + 2 * X + np.cos(40 * X)
LINE = np.polyfit(X, Y, 1)[::-1]
EXPLICIT = jax.make_mesh((jax.device_count(),), ("rows",))
AUTO = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
PLACES = {
    "last device": (jax.devices()[-1], None),
    "auto": (jax.NamedSharding(AUTO, jax.P("rows")), None),
    "explicit": (jax.NamedSharding(EXPLICIT, jax.P("rows")), None),
    "inside a mesh": (jax.NamedSharding(EXPLICIT, jax.P("rows")), EXPLICIT),
}


@pytest.fixture(params=PLACES)
def halves(request):
    place, mesh = PLACES[request.param]
    with jax.set_mesh(mesh) if mesh else nullcontext():
        yield jax.device_put(np.array([0.5, 0.5], np.float32), place)


def test_a_loss(halves):
    def loss(p, y):
        return jnp.sum(jnp.where(halves > 0, halves, p) * (p - y) ** 2)

    assert_allclose(jaxreg.fit(X, Y, loss=loss).params, LINE, rtol=1e-9)
    vector = losses.vector(lambda p, y: loss(p[0], y), size=1)
    assert_allclose(jaxreg.fit(X, Y, loss=vector).params[0], LINE, rtol=1e-9)


def test_a_feature(halves):
    assert_allclose(jaxreg.fit(X, Y, features=lambda x: jnp.sum(halves * x)).params, LINE, rtol=1e-9)


def test_a_curve(halves):
    curve = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x * halves.sum(), X, Y, np.ones(2))
    assert_allclose(curve.predict([1.0]), LINE.sum(), rtol=1e-9)


def test_an_objective(halves):
    def objective(w):
        return jnp.sum((w - halves) ** 2)

    assert_allclose(jaxreg.minimize(objective, 0.0).params, 0.5, rtol=1e-9)
    assert_allclose(convexity.hessian_eigenvalues(objective, 0.0), 4)


def test_an_optax_fit_inside_and_then_outside_a_mesh():
    with jax.set_mesh(EXPLICIT):
        inside = jaxreg.fit(X, Y, solver=optax.sgd(0.5))
    assert_allclose([inside.params, jaxreg.fit(X, Y, solver=optax.sgd(0.5)).params], [LINE, LINE], rtol=1e-4)


def test_an_objective_may_use_the_callers_mesh():
    def objective(w):
        return jnp.sum(jax.lax.with_sharding_constraint(w[0] + w[1] * X - Y, jax.P("rows")) ** 2)

    with jax.set_mesh(AUTO):
        assert_allclose(jaxreg.minimize(objective, np.zeros(2)).params, LINE, rtol=1e-9)


@pytest.mark.parametrize("place", ["named", "rows", "second"])
def test_training_keeps_its_devices_and_takes_the_same_steps(place):
    def loss(w, x, y):
        return jnp.mean((w[0] + w[1] * x - y) ** 2)

    def run(start, data, **options):
        options |= {"epochs": 3, "batch_size": 12, "validation": (X[:7], Y[:7])}
        return jaxreg.train(loss, start, data, optax.sgd(0.1, 0.5), **options)

    start, devices = jnp.zeros(2), jax.devices()
    if place == "named":
        found = run(start, (X, Y), device=devices)
    elif place == "rows":
        with jax.set_mesh(EXPLICIT):
            found = run(start, jax.device_put((X, Y), jax.P("rows")))
    else:
        devices = devices[1:]
        found = run(jax.device_put(start, devices[0]), (X, Y))
    expected = run(start, (X, Y))
    assert found.params.devices() == set(devices)
    assert_allclose(found.params, expected.params, rtol=1e-5)
    assert_allclose(found.history.validation, expected.history.validation, rtol=1e-5)
