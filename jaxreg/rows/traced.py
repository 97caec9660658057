"""Rows held in JAX arrays, which may be tracers."""

import jax
import jax.numpy as jnp

from jaxreg.backend import Array
from jaxreg.rows.base import Block, OneBlock


class TracedRows(OneBlock):
    """All rows form one block, so a pass has fixed shapes and can be traced."""

    def __init__(self, data: Block) -> None:
        if data.weight is not None:
            # Zero times a NaN or an overflow is NaN, so a weightless row becomes a copy of a real one.
            real, absent = jnp.argmax(data.weight), data.weight == 0

            def filled(part: Array) -> Array:
                return jnp.where(absent.reshape(-1, *(1,) * (part.ndim - 1)), part[real][None], part)

            x, y, offset = jax.tree.map(filled, (data.x, data.y, data.offset))
            data = data._replace(x=x, y=y, offset=offset)
        super().__init__(data)
