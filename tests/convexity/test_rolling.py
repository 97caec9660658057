import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy.special import log_ndtr

from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.proof.attempt import prove
from jaxreg.convexity.rolling import rolled
from jaxreg.jaxprs import traced

A = np.random.default_rng(0).normal(size=(60, 4))


def alternating(x):
    total = 0.0
    for k, row in enumerate(A):
        total = total - jnp.sin(row @ x) if k % 3 else (x[k % 4] - k) ** 2 - total
    return total


def with_partial_sums(x):
    total, kept = x, []
    for k, row in enumerate(A):
        total = total + jnp.tanh(row * x)
        kept += [total] * (k % 25 == 0)
    return jnp.sum(total * kept[1] * kept[2])


LOOPS = {
    "signs": alternating,
    "partial sums": with_partial_sums,
    "nested": lambda x: sum(jnp.cos(sum(row[k % 4] * x[k % 3] for k in range(12))) for row in A[:15]),
    "slices": lambda x: sum(jnp.sum(x[k % 3 : k % 3 + 2] * jnp.asarray(A)[k, 1:3]) ** 2 for k in range(60)),
    "jitted": jax.jit(lambda x: sum(nn.relu(row @ x) + nn.softplus(k * x[0]) for k, row in enumerate(A))),
    "closures": lambda x: sum(jax.jit(lambda u, k=k: u ** (k % 2 + 2) * (k % 3))(x[1]) for k in range(60)),
    "branches": lambda x: sum(lax.cond(row @ x > 0, jnp.square, jnp.negative, row @ x) for row in A),
    "while": lambda x: sum(lax.while_loop(lambda v: v < 3000, lambda v: v + 1, row @ x) for row in A[:35]),
    "narrow types": lambda x: sum((x.astype("float32")[k % 4] * 0.5 > k) * k + x[0] for k in range(60)),
    "keys": lambda x: sum(jax.random.key_data(jax.random.key(k))[1] * x[0] for k in range(30)),
}


def value(program, x):
    quickly = {"xla_backend_optimization_level": 0}
    run = jax.jit(lambda x: jax.core.eval_jaxpr(program.jaxpr, program.consts, x), compiler_options=quickly)
    return float(run(x)[0])


@pytest.mark.parametrize("name", LOOPS)
def test_a_rolled_loop_is_shorter_and_has_the_same_value(name):
    x = np.array([0.5, -1.25, 2.0, 3.5])
    with jax.enable_x64(True):
        written = traced(LOOPS[name], x.shape)
        program = rolled(written)
        assert program.length < written.length / 2
        assert value(program, x) == pytest.approx(value(written, x), rel=1e-12)


def test_library_functions_are_still_recognised_in_a_rolled_loop():
    with jax.enable_x64(True):
        program = rolled(traced(lambda x: -sum(log_ndtr(row @ x) for row in A[:10]), (4,)))
        assert prove(program, FeasibleSet.everywhere(4)).steps[0].startswith("log_ndtr(A @ x)")
