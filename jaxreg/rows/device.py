"""Rows held in JAX arrays, which may be tracers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxreg.rows.base import Block, Rows, add

T = TypeVar("T")


class DeviceRows(Rows):
    """All rows form one block, so a pass has fixed shapes and can be traced."""

    def __init__(self, data: Block) -> None:
        self.n_rows, self.n_columns = data.x.shape
        if data.weight is not None:
            # Zero times a NaN or an overflow is NaN, so a weightless row becomes a copy of a real one.
            real, absent = jnp.argmax(data.weight), data.weight == 0
            data = data._replace(
                x=jnp.where(absent[:, None], data.x[real][None], data.x),
                y=jnp.where(absent, data.y[real], data.y),
                offset=None if data.offset is None else jnp.where(absent, data.offset[real], data.offset),
            )
        self.data = data

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        return block_fn(self.data, *args)
