"""The region on which a function is checked."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg.convexity.tracing import Layout, as_pytree, flatten


@dataclass(frozen=True, eq=False)
class Box:
    """Every point with `low <= x <= high`, entry by entry.

    The ends are numbers, arrays or pytrees in the shape of the function's input, and may be infinite. They
    broadcast against each other, and against `like` where that is given.

    >>> Box(0.0, np.full(2, np.inf)).flatten()[0].tolist()
    [0.0, 0.0]
    """

    low: Any = -np.inf
    high: Any = np.inf

    def __post_init__(self) -> None:
        self.flatten()

    def flatten(self, like: Any = None) -> tuple[np.ndarray, np.ndarray, Layout]:
        """Both ends as float64 vectors, and the layout of the function's input."""
        trees = [as_pytree(tree) for tree in (self.low, self.high, *([] if like is None else [like]))]
        for tree in trees:
            flatten(tree)
        widest = max(reversed(trees), key=_depth)
        try:
            full = [jax.tree.leaves(jax.tree.broadcast(tree, widest)) for tree in trees]
            leaves = [np.broadcast_arrays(*map(np.asarray, group)) for group in zip(*full, strict=True)]
        except ValueError as error:
            raise ValueError(f"The box's ends and the function's input differ in shape: {error}") from None
        if like is not None and [group[0].shape for group in leaves] != list(flatten(like)[1].shapes):
            raise ValueError("The box's ends must broadcast to the shape of `like`.")
        ends = [jax.tree.unflatten(jax.tree.structure(widest), [g[side] for g in leaves]) for side in (0, 1)]
        (low, layout), (high, _) = flatten(ends[0]), flatten(ends[1])
        if np.isnan(low).any() or np.isnan(high).any():
            raise ValueError("The box's ends must not be NaN.")
        if np.any((low > high) | (low == np.inf) | (high == -np.inf)):
            raise ValueError(
                "The box is empty: each low end must be at most its high end, with a number between."
            )
        return low, high, layout


def _depth(tree: Any) -> int:
    return max(len(path) for path, _ in jax.tree.leaves_with_path(tree))


def resolve(box: Box | None, like: Any) -> tuple[np.ndarray, np.ndarray, Layout]:
    """The flat ends and the input's layout, from whichever of the two the user gave."""
    if box is None and like is None:
        raise TypeError("Give the domain as Box(low, high), or an example input as like=.")
    if box is not None and not isinstance(box, Box):
        raise TypeError(
            f"The domain must be a Box, not {type(box).__name__}. For an example input, write like=."
        )
    low, high, layout = (Box() if box is None else box).flatten(like)
    if np.all(low == high):
        raise ValueError("The box is a single point, so there is nothing to check.")
    return low, high, layout
