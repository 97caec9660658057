"""Squared loss. Here and beside, `p` is the linear prediction, `y` the target and `r = p - y`."""

from jaxreg.backend import Array
from jaxreg.losses.base import Loss
from jaxreg.losses.registry import built_in_family


def _squared(p: Array, y: Array) -> Array:
    return (p - y) ** 2 / 2


squared = Loss(built_in_family("squared", _squared, least_squares=True))
"""`r**2 / 2`: least squares, which estimates the mean.

>>> squared(5.0, 2.0)
4.5
"""
