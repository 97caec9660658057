"""Losses that are squared near the target, and grow more slowly far from it."""

import math

import jax.numpy as jnp

from jaxreg.backend import Array
from jaxreg.losses.base import Loss
from jaxreg.losses.registry import built_in_family, checked_number


def _huber(p: Array, y: Array, delta: Array) -> Array:
    r = p - y
    return jnp.where(jnp.abs(r) <= delta, r**2 / 2, delta * (jnp.abs(r) - delta / 2))


def _tukey(p: Array, y: Array, c: Array) -> Array:
    u = jnp.minimum(((p - y) / c) ** 2, 1)
    return c**2 / 6 * u * (3 - 3 * u + u**2)


def _log_cosh(p: Array, y: Array) -> Array:
    # The far form cancels near zero, and the near form overflows far from it.
    r = p - y
    is_near = jnp.abs(r) < 1
    near = jnp.log1p(2 * jnp.sinh(jnp.where(is_near, r, 0) / 2) ** 2)
    return jnp.where(is_near, near, jnp.logaddexp(r, -r) - math.log(2))


_HUBER = built_in_family("huber", _huber, smooth=False, tuning=1.345)
_TUKEY = built_in_family("tukey", _tukey, convex=False, tuning=4.685)


log_cosh = Loss(built_in_family("log_cosh", _log_cosh, smooth=False))
"""`log(cosh(r))`: squared within about 1 of the target, absolute beyond.

>>> round(float(log_cosh(1000.0, 0.0)), 2)
999.31
"""


def huber(delta: float | None = None) -> Loss:
    """`r**2 / 2` within `delta` of the target, and `delta (|r| - delta / 2)` beyond.

    `delta` is in the target's units. Left out, it is 1.345 times the residuals' scale,
    `median(|r|) / 0.6745`, re-estimated until it settles.

    >>> float(huber(1.0)(3.0, 0.0))
    2.5
    """
    return Loss(_HUBER, () if delta is None else (checked_number("huber's delta", delta),))


def tukey(c: float | None = None) -> Loss:
    """Tukey's biweight, `c**2 / 6 (1 - (1 - (r / c)**2)**3)`, which is flat beyond `c`.

    It is not convex: the fit starts from the absolute-loss fit, and finds a local minimum. Left out, `c` is
    4.685 times the residuals' scale, as in `huber`.

    >>> float(tukey(3.0)(100.0, 0.0))
    1.5
    """
    return Loss(_TUKEY, () if c is None else (checked_number("tukey's c", c),))
