"""A loss replayed in NumPy gives what JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxreg import losses
from jaxreg.losses.custom import as_loss
from jaxreg.losses.derivatives import exact_terms
from jaxreg.losses.replay import on_rows

UNARY = "abs sign floor ceil square sqrt exp exp2 expm1 log log1p sinh cosh tanh arcsinh sin cos arctan"
FUNCTIONS = {name: lambda p, y, name=name: getattr(jnp, name)(p - y) for name in UNARY.split()} | {
    "powers": lambda p, y: p**3 + (y + 9) ** -2 + p**-1 + p**0 + p**1 + abs(p) ** y,
    "rsqrt": lambda p, y: jax.lax.rsqrt(p * p + y),
    "logic": lambda p, y: jnp.where((p > y) & ~(p >= 2) | (p == 0) | (y != y), p, -p) + (p <= 1) + (p < 0),
    "extremes": lambda p, y: jnp.maximum(p, y) * jnp.minimum(p, 0.5) + jnp.clip(p, -1, 1) * jnp.isfinite(p),
    "integers": lambda p, y: p * (y.astype(int) // 2) + p * (y.astype(int) * 3),
    "unchanged": lambda p, y: p,
    "constant": lambda p, y: 0.0 * jax.lax.stop_gradient(y) + 2,
    "single precision": lambda p, y: (p.astype(jnp.float32) * 2).astype(float),
    "table": lambda p, y: jnp.interp(p - y, jnp.array([-1.0, 0, 2]), jnp.array([3.0, 0, 1])),
    "branch": lambda p, y: jax.lax.cond(p > y, jnp.square, jnp.abs, p - y),
    "sigmoid": lambda p, y: (jax.nn.sigmoid(p) - y) ** 2,
    "cross entropy": optax.sigmoid_binary_cross_entropy,
    "opposites": lambda p, y: abs(-p) * jnp.negative(-y) + (p - 0.0) * -1.0 - (0.0 - p) * abs(-1.0 * y),
    "logistic": losses.logistic,
    "binomial": losses.binomial,
    "negative binomial": losses.negative_binomial(0.5),
    "probit": losses.probit,
    "tweedie": losses.tweedie(1.3),
    "huber": losses.huber(0.7),
}


def terms(p, y, loss):
    return exact_terms(loss, p, y)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_match_jax(name):
    rng = np.random.default_rng(0)
    p = np.append(rng.normal(0, 2, 50), [0, 1, 300, -300, np.nan])
    y = rng.integers(0, 2, len(p)) * 1.0
    p.flags.writeable = y.flags.writeable = False
    with jax.enable_x64(True):
        loss = as_loss(FUNCTIONS[name])
        expected = jax.jit(terms)(p, y, loss)
    for ours, theirs in zip(on_rows(terms, p, y, loss), expected, strict=True):
        assert ours.shape == p.shape
        np.testing.assert_allclose(ours[:-1], np.asarray(theirs)[:-1], rtol=1e-11, atol=1e-14)
    assert np.isnan(on_rows(terms, p, y, loss)[0][-1]) == np.isnan(expected[0][-1])


@pytest.mark.parametrize("loss", [losses.poisson, losses.probit], ids=str)
def test_any_number_of_rows_gives_each_row_its_own_terms(loss):
    p, y = np.linspace(-2, 2, 140_001), np.arange(140_001) % 2 * 1.0
    for whole, few in zip(
        on_rows(terms, p, y, loss), on_rows(terms, p[::7001], y[::7001], loss), strict=True
    ):
        np.testing.assert_allclose(whole[::7001], few, rtol=1e-13)
