"""Each kind of convex function is proved, and its nearest neighbour that is not convex is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn
from jax.numpy import exp, log, sqrt, where
from jax.scipy import special

from jaxreg.convexity import Box
from tests.convexity.proving import attempt

inf = np.inf
A, b = np.random.default_rng(0).normal(size=(12, 3)), np.linspace(-1, 2, 12)
Q, SINGULAR, labels = A.T @ A, A[:2].T @ A[:2], np.arange(12) % 2
LINE, HALF, SPACE, ORTHANT = Box(), Box(0, inf), Box(np.full(3, -inf), inf), Box(np.zeros(3), inf)
LAST_POSITIVE, MATRICES = Box([-inf, -inf, 0], inf), Box(np.full((3, 2), -inf), inf)
TWELVE = Box(np.full(12, -inf), inf)


def huber(r, delta=1.345):
    return where(abs(r) <= delta, 0.5 * r**2, delta * abs(r) - 0.5 * delta**2)


def nuclear(x, shape):
    return jnp.linalg.norm(x.reshape(shape), "nuc")


def symmetric(x):
    return jnp.array([[x[0], x[1]], [x[1], x[2]]])


def control_cost(forces):
    def step(state, force):
        state = np.array([[1, 0.1], [0, 1]]) @ state + np.array([0, 0.1]) * force
        return state, state @ state + force**2

    return lax.scan(step, jnp.ones(2), forces)[1]


@jax.custom_jvp
def log_ndtr(x):
    return jnp.sin(x)


log_ndtr.defjvp(lambda primals, tangents: (log_ndtr(*primals), -primals[0] * tangents[0]))

# Each entry is a family of functions, a domain, a number for which it is convex, and one for which it is not.
FAMILIES = {
    "p-norm": (lambda x, p: jnp.sum(abs(x) ** p) ** (1 / p), SPACE, 3.0, 0.9),
    "quad over lin": (lambda x, p: x[:2] @ x[:2] / x[2] ** p, LAST_POSITIVE, 1, 1.01),
    "Cobb-Douglas": (lambda x, p: -(x[0] ** 0.3) * x[1] ** p, ORTHANT, 0.7, 0.71),
    "geometric mean": (lambda x, p: -(jnp.prod(x) ** p), Box(np.zeros(7), inf), 1 / 7, 0.15),
    "relative entropy": (lambda x, c: x[0] * log(x[0]) - c * x[0] * log(x[1]), ORTHANT, 1, 1.01),
    "kl_div": (lambda x, c: c * special.kl_div(x[0], x[1]), ORTHANT, 1, -1),
    "entr": (lambda x, c: c * special.entr(x), ORTHANT, -1, 1),
    "guarded entropy": (lambda x, c: where(x > 0, x * log(x), c), HALF, 0.0, -1.0),
    "logsumexp": (lambda x, c: nn.logsumexp(A @ x) - c * jnp.max(A @ x), SPACE, 0, 0.01),
    "masked logsumexp": (lambda x, c: c * nn.logsumexp(where(np.tri(3) > 0, x, -inf), axis=1), SPACE, 1, -1),
    "cross-entropy": (
        lambda x, c: c * optax.softmax_cross_entropy_with_integer_labels(A @ x, labels),
        MATRICES,
        1,
        -1,
    ),
    "log of softmax": (lambda x, c: c * log(nn.softmax(x)), SPACE, -1, 1),
    "perspective": (lambda x, p: x[2] ** p * nn.logsumexp(x[:2] / x[2]), LAST_POSITIVE, 1, 2),
    "concomitant scale": (lambda x, c: c * x[2] * huber((A[:, :2] @ x[:2] - b) / x[2]), LAST_POSITIVE, 1, -1),
    "stable log-loss": (lambda x, c: c * jnp.maximum(x, 0) + jnp.log1p(exp(-abs(x))), LINE, 1, 0.99),
    "sums apart": (lambda x, c: c * jnp.sum(nn.relu(x)) + jnp.sum(jnp.log1p(exp(-abs(x)))), SPACE, 1, 0.99),
    "far logaddexp": (lambda x, c: c * jnp.logaddexp(x, -800.0), LINE, 1, -1),
    "probit": (lambda x, fn: -fn(A @ x), SPACE, special.log_ndtr, log_ndtr),
    "jump": (lambda x, c: huber(A @ x - b) + c * (abs(A @ x - b) > 1.345), SPACE, 0, 1e-9),
    "jump far out": (
        lambda x, c: where(abs(x - 1e8) < 1, (x - 1e8) ** 2 / 2, abs(x - 1e8) - c),
        LINE,
        0.5,
        0.499,
    ),
    "irrational joint": (lambda x, c: where(x**2 < 2, x**2, c * (abs(x) - 2**0.5) + 2), LINE, 8**0.5, 2.8),
    "isolated point": (lambda x, c: where(x == 1, c, x**2), LINE, 1.0, 1.5),
    "huber of a norm": (
        lambda x, c: where(x @ x < 1, 0.5 * x @ x, c * (sqrt(x @ x) - 1) + 0.5),
        SPACE,
        1,
        0.9,
    ),
    "expectile": (lambda x, c: where(A @ x > b, 0.3, c) * (b - A @ x) ** 2, SPACE, 0.7, -0.1),
    "select": (lambda x, c: jnp.select([x < -1, x > 1], [-2 * x - 1, c * (x - 1) + 1], x * x), LINE, 2, 1.9),
    "cond": (lambda x, c: lax.cond(x > 0, lambda: x**2, lambda: c * x), LINE, -1, 0.1),
    "double root": (lambda x, c: x**4 - 4 * x**3 + c * x**2, LINE, 6, 5.999),
    "cosine": (lambda x, c: x**2 + c * jnp.cos(x), LINE, 2, 2.001),
    "ridge outweighs": (lambda x, c: jnp.sum(log(1 + (A @ x - b) ** 2)) + c * x @ x, SPACE, 10, 0),
    "quadratic": (lambda x, c: x @ (SINGULAR - c * np.eye(3)) @ x, SPACE, 0, 1e-9),
    "faint quadratic": (lambda x, c: 1e12 * (x[0] - x[1]) ** 2 + c * (x[0] + x[1]) ** 2, SPACE, 1e-6, -1e-6),
    "variance": (lambda x, c: jnp.mean(x**2) - c * jnp.mean(x) ** 2, SPACE, 1, 1.001),
    "Mahalanobis": (lambda x, c: sqrt(x @ Q @ x + c), SPACE, 1, -1e-9),
    "Hessian by bisection": (lambda x, c: x @ x + c * jnp.prod(x), Box(-np.ones(3), 1), 0.3, 1.5),
    "sum inside": (lambda x, c: log(1 + c * x @ x), Box([-0.5, -0.5], 0.5), 1, 2.1),
    "tight in the tail": (lambda x, c: -log(nn.softplus(x)) - c * nn.softplus(x), LINE, 0, 0.51),
    "monotone outer": (lambda x, c: (jnp.sum(log(jnp.cosh(x))) + c) ** 2, SPACE, 0, -1),
    "largest entries": (lambda x, k: jnp.sort(x)[1:k], SPACE, 3, 2),
    "eigenvalue": (lambda x, k: jnp.linalg.eigvalsh(symmetric(x))[k], SPACE, 1, 0),
    "singular values": (lambda x, kind: jnp.linalg.norm(x, kind), MATRICES, "nuc", -2),
    "log det": (lambda x, c: -jnp.linalg.slogdet(A.T @ A * c + jnp.diag(x))[1], ORTHANT, 1, -1),
    "Cholesky": (lambda x, c: c * log(jnp.diag(jnp.linalg.cholesky(Q + jnp.diag(x)))), ORTHANT, -1, 1),
    "matrix fraction": (lambda x, v: A[0] @ jnp.linalg.solve(Q + jnp.diag(x), v), ORTHANT, A[0], -A[0]),
    "scan": (lambda x, c: c * control_cost(x), SPACE, 1, -1),
    "moves": (lambda x, c: c * jnp.cumsum(jnp.pad(x, 1).at[0].add(x[2]))[::-1] ** 2, SPACE, 1, -1),
    "stop_gradient": (lambda x, c: x**2 - c * lax.stop_gradient(x**2), LINE, 0.5, 2),
    "normal tail": (lambda x, c: -log(c - special.ndtr(A @ x - b)), SPACE, 1, 1.001),
    "erfc": (lambda x, c: -log(where(x > 0, special.erfc(x), special.erfc(c * x))), LINE, 1, 2),
    "distance to a box": (lambda x, c: jnp.linalg.norm(x - c * jnp.clip(x, -1, 1)), SPACE, 1, -1),
    "shapes of a matrix": (lambda x, shape: nuclear(x, (2, 6)) - nuclear(x, shape), TWELVE, (2, 6), (6, 2)),
    "Boolean product": (
        lambda x, kind: (x > 0) @ jnp.ones(3, kind) - jnp.sum(1.0 * (x > 0)),
        SPACE,
        int,
        bool,
    ),
    "wrapping": (lambda x, k: ((x > 0) * k).astype("int32") - float(k) * (x > 0), LINE, 2**20, 2**32),
    "coarse floats": (lambda x, kind: x.astype(kind).astype(float), LINE, jnp.float32, jnp.float8_e4m3fn),
    "lost cross term": (
        lambda x, c: (
            x @ x + 1e20**c * (x[0] + 1) * x[1] + (1 + 2 * c) * x[0] * x[1] - 1e20**c * x[0] * (x[1] + 1)
        ),
        SPACE,
        0,
        1,
    ),
    "hidden NaN": (lambda x, c: where(jnp.isnan(log(c + x)), -(x**2), x**2), Box(-1, 1), 2, 0),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prover_tells_neighbours_apart(name):
    fn, box, good, bad = FAMILIES[name]
    assert attempt(lambda x: fn(x, good), box).obstacle is None
    assert not attempt(lambda x: fn(x, bad), box).proved


def test_a_proof_holds_only_on_its_box():
    assert attempt(lambda x: x * exp(x), Box(-2, inf)).proved
    assert not attempt(lambda x: x * exp(x), Box(-2.0001, inf)).proved


def test_an_unknown_primitive_gives_no_proof_even_when_it_cancels():
    assert "'floor'" in attempt(lambda x: x**2 + jnp.floor(x) - jnp.floor(x), LINE).obstacle


def test_constants_are_those_of_the_hessian():
    least, most = np.linalg.eigvalsh(Q)[[0, -1]]
    squared = attempt(lambda x: (A @ x - b) ** 2 / 2, SPACE).constants
    assert (squared.strong_convexity, squared.smoothness) == pytest.approx((least, most), rel=1e-5)
    assert squared.strong_convexity <= least and squared.smoothness >= most
    logistic = attempt(lambda x: jnp.sum(nn.softplus(A @ x)) + 0.05 * x @ x, SPACE).constants
    assert (logistic.strong_convexity, logistic.smoothness) == pytest.approx((0.1, most / 4 + 0.1), rel=1e-5)


@pytest.mark.parametrize(
    ("fn", "box", "strict"),
    [
        (exp, LINE, True),
        (lambda x: x**4, SPACE, True),
        (huber, LINE, None),
        (lambda x: exp(x[0] + x[1]), SPACE, None),
        (lambda x: x @ SINGULAR @ x, SPACE, False),
        (lambda x: (A[:, [0, 1, 0]] @ x) ** 2, SPACE, False),
        (lambda x: (np.vander(np.linspace(1, 2, 50), 12) @ x) ** 2, TWELVE, True),
        (lambda x: jnp.sum((A[:2] @ x) ** 2) + 1e-20 * x[0] ** 2, SPACE, True),
    ],
)
def test_strictness_is_claimed_only_without_straight_parts(fn, box, strict):
    constants = attempt(fn, box).constants
    assert (constants.strict, constants.strong_convexity) == (strict, None)


def test_a_kink_has_no_smoothness_constant():
    assert attempt(lambda x: x**2 + abs(x), LINE).constants.smoothness is None
