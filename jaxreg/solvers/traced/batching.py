"""How a solver runs under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CELLS = 2**16


def in_groups(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which under `vmap` on a CPU takes a few members at a time. It must close over no tracer.

    A batched loop runs until its slowest member ends, and streams every array through memory at each step.
    A small group stays in the cache, and waits only for its own members.
    """
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(count: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, tree, flags = jax.tree.leaves(args), jax.tree.structure(args), jax.tree.leaves(batched)
        own = {i: leaf for i, leaf in enumerate(leaves) if flags[i]}
        group = jax.vmap(lambda own: fn(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | own).values())))
        cells = sum(leaf.size for leaf in own.values())
        groups = -(-count // int(np.clip(_CELLS * count // max(cells, 1), 8, 64)))
        if groups <= 1 or jax.default_backend() != "cpu":
            results = group(own)
        else:
            # The last group is filled up with copies, so that one compiled body serves all.
            members = jnp.minimum(jnp.arange(groups * -(-count // groups)), count - 1).reshape(groups, -1)
            results = jax.lax.map(lambda some: group({i: leaf[some] for i, leaf in own.items()}), members)
            results = jax.tree.map(lambda leaf: leaf.reshape(members.size, *leaf.shape[2:])[:count], results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
