"""Each loss written out again, from its definition: in NumPy, and for cvxpy where it is conic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit, log_ndtr, logsumexp, softmax

from jaxreg import losses


class Formula(NamedTuple):
    loss: Any
    """What jaxreg is given. The judge never calls it."""
    targets: str
    """The kind of targets to draw."""
    value: Callable
    """`value(p, y)`, one for each row."""
    slope: Callable | None
    """Its derivative in `p`; None for a loss with a kink."""
    conic: Callable | None
    """`conic(cp, p, y)`, where `cp` is cvxpy. It may differ from `value` by a constant."""


def huber(delta, loss=None):
    return Formula(
        loss,
        "real",
        lambda p, y: np.where(abs(p - y) < delta, (p - y) ** 2 / 2, delta * (abs(p - y) - delta / 2)),
        lambda p, y: np.clip(p - y, -delta, delta),
        lambda cp, p, y: cp.huber(p - y, delta) / 2,
    )


ABSOLUTE = Formula(losses.absolute, "real", lambda p, y: abs(p - y), None, lambda cp, p, y: cp.abs(p - y))

SCALAR = {
    "squared": Formula(
        losses.squared,
        "real",
        lambda p, y: (p - y) ** 2 / 2,
        lambda p, y: p - y,
        lambda cp, p, y: cp.square(p - y) / 2,
    ),
    "absolute": ABSOLUTE,
    "quantile": Formula(
        losses.quantile(0.9),
        "real",
        lambda p, y: np.maximum(0.1 * (p - y), 0.9 * (y - p)),
        None,
        lambda cp, p, y: cp.maximum(0.1 * (p - y), 0.9 * (y - p)),
    ),
    "huber": huber(0.5, losses.huber(0.5)),
    "scaled huber": huber(np.nan, losses.huber()),
    "log_cosh": Formula(
        losses.log_cosh,
        "real",
        lambda p, y: np.logaddexp(p - y, y - p) - np.log(2),
        lambda p, y: np.tanh(p - y),
        lambda cp, p, y: cp.logistic(2 * (p - y)) - (p - y),
    ),
    "logistic": Formula(
        losses.logistic,
        "binary",
        lambda p, y: np.logaddexp(0, (1 - 2 * y) * p),
        lambda p, y: (1 - 2 * y) * expit((1 - 2 * y) * p),
        lambda cp, p, y: cp.logistic(cp.multiply(1 - 2 * y, p)),
    ),
    "probit": Formula(
        losses.probit,
        "binary",
        lambda p, y: -log_ndtr((2 * y - 1) * p),
        lambda p, y: (1 - 2 * y) * np.exp(-p * p / 2 - log_ndtr((2 * y - 1) * p)) / np.sqrt(2 * np.pi),
        None,
    ),
    "poisson": Formula(
        losses.poisson,
        "counts",
        lambda p, y: np.exp(p) - y * p,
        lambda p, y: np.exp(p) - y,
        lambda cp, p, y: cp.exp(p) - cp.multiply(y, p),
    ),
    "gamma": Formula(
        losses.gamma,
        "positive",
        lambda p, y: y * np.exp(-p) + p,
        lambda p, y: 1 - y * np.exp(-p),
        lambda cp, p, y: cp.multiply(y, cp.exp(-p)) + p,
    ),
    "tweedie": Formula(
        losses.tweedie(1.5),
        "counts",
        lambda p, y: 2 * np.exp(p / 2) + 2 * y * np.exp(-p / 2 * (y > 0)),
        lambda p, y: np.exp(p / 2) - y * np.exp(-p / 2 * (y > 0)),
        lambda cp, p, y: 2 * cp.exp(p / 2) + 2 * cp.multiply(y, cp.exp(cp.multiply(-p, (y > 0) / 2))),
    ),
    "negative_binomial": Formula(
        losses.negative_binomial(1),
        "counts",
        lambda p, y: (y + 1) * np.logaddexp(0, p) - y * p,
        lambda p, y: (y + 1) * expit(p) - y,
        lambda cp, p, y: cp.multiply(y + 1, cp.logistic(p)) - cp.multiply(y, p),
    ),
    "own abs": ABSOLUTE._replace(loss=lambda p, y: jnp.abs(p - y)),
    "own hinge": Formula(
        lambda p, y: jnp.maximum(0, 1 - (2 * y - 1) * p),
        "labels",
        lambda p, y: np.maximum(0, 1 - (2 * y - 1) * p),
        None,
        lambda cp, p, y: cp.pos(1 - cp.multiply(2 * y - 1, p)),
    ),
    "own expectile": Formula(
        lambda p, y: jnp.where(p < y, 0.8, 0.2) * (p - y) ** 2,
        "real",
        lambda p, y: np.where(p < y, 0.8, 0.2) * (p - y) ** 2,
        lambda p, y: np.where(p < y, 1.6, 0.4) * (p - y),
        lambda cp, p, y: 0.8 * cp.square(cp.pos(y - p)) + 0.2 * cp.square(cp.pos(p - y)),
    ),
}

# Here `p` and `y` have a column for each prediction; a label is a row with a single 1.
MULTINOMIAL = Formula(
    losses.multinomial,
    "classes",
    lambda p, y: np.sum(y * (logsumexp(p, axis=1, keepdims=True) - p), axis=1),
    lambda p, y: y.sum(axis=1, keepdims=True) * softmax(p, axis=1) - y,
    lambda cp, p, y: (
        cp.multiply(y.sum(axis=1), cp.log_sum_exp(p, axis=1)) - cp.sum(cp.multiply(y, p), axis=1)
    ),
)

VECTOR = {
    "multinomial": MULTINOMIAL,
    "multinomial counts": MULTINOMIAL._replace(targets="class counts"),
    "own softmax": MULTINOMIAL._replace(loss=losses.vector(optax.softmax_cross_entropy_with_integer_labels)),
    "own distance": Formula(
        losses.vector(lambda p, y: jnp.sqrt(1 + jnp.sum((p - y) ** 2))),
        "points",
        lambda p, y: np.sqrt(1 + np.sum((p - y) ** 2, axis=1)),
        lambda p, y: (p - y) / np.sqrt(1 + np.sum((p - y) ** 2, axis=1, keepdims=True)),
        lambda cp, p, y: cp.norm(cp.hstack([np.ones((len(y), 1)), p - y]), axis=1),
    ),
}

FORMULAS = SCALAR | VECTOR
