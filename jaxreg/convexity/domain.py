"""A function's input: the box in which it lies, and its pytree as one float64 vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Layout:
    """Where each leaf of a pytree lies in a flat vector."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def unflatten(self, vector: Any) -> Any:
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(vector[start:stop].reshape(shape)[()])
            start = stop
        return jax.tree.unflatten(self.tree, leaves)

    @property
    def places(self) -> list[tuple[Any, np.ndarray]]:
        """Each leaf's path, and the positions of its entries."""
        pairs = jax.tree.leaves_with_path(self.unflatten(np.arange(self.size)))
        return [(path, np.asarray(positions)) for path, positions in pairs]

    def matrices(self, name: str | None) -> list[np.ndarray]:
        """The positions of each square matrix in the leaf of this name, or in the only leaf that has any."""
        squares = {
            _dotted(path): positions
            for path, positions in self.places
            if positions.ndim > 1 and positions.shape[-1] == positions.shape[-2]
        }
        chosen = [positions for key, positions in squares.items() if name is None or key == _plain(name)]
        if len(chosen) != 1:
            wanted = "one square matrix, or a name" if name is None else f"a square matrix named {name!r}"
            raise ValueError(f"positive_definite needs {wanted}. The square leaves are {list(squares)}.")
        return list(chosen[0].reshape(-1, *chosen[0].shape[-2:]))

    # The rest makes it a `Naming`, by which constraints find their entries.

    @property
    def names(self) -> list[str]:
        """One for each number, such as `peak.width` or `heights.2`."""
        return [
            ".".join(filter(None, [_dotted(path), *map(str, index)]))
            for path, positions in self.places
            for index in np.ndindex(positions.shape)
        ]

    def columns_of(self, key: Any) -> np.ndarray:
        if isinstance(key, int | np.integer) and -self.size <= key < self.size:
            return np.array([key % self.size])
        for prefix in (_plain(key), _plain(key).removeprefix("params.")):
            if found := [k for k, name in enumerate(self.names) if f"{name}.".startswith(f"{prefix}.")]:
                return np.array(found)
        leaves = [_dotted(path) for path, _ in self.places]
        raise ValueError(f"A constraint names {key!r}, but the input has {self.size} numbers, in {leaves}.")

    def term_numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.shapes)), [math.prod(shape) for shape in self.shapes])

    def has_reference(self, key: Any) -> bool:
        return False


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _plain(name: Any) -> str:
    """`heights[2]` as `heights.2`."""
    return str(name).replace(", ", ".").replace("[", ".").replace("]", "")


@dataclass(frozen=True, eq=False)
class Box:
    """Every point with `low <= x <= high`, entry by entry.

    The ends are numbers, arrays or pytrees in the shape of the function's input, and may be infinite. They
    broadcast against each other, and against `like` where that is given.

    >>> from jaxreg.convexity import check
    >>> check(lambda x: x[0] ** 2 / x[1], Box(low=[-np.inf, 0], high=np.inf)).verdict
    'convex'
    """

    low: Any = -np.inf
    """The least value of each entry."""
    high: Any = np.inf
    """The greatest."""

    def __post_init__(self) -> None:
        self.flatten()

    def flatten(self, like: Any = None) -> tuple[np.ndarray, np.ndarray, Layout]:
        """Both ends as float64 vectors, and the layout of the function's input.

        :meta private:
        """
        trees = [_as_pytree(tree) for tree in (self.low, self.high, *([] if like is None else [like]))]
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


def resolve(box: Box | None, like: Any, most: int) -> tuple[np.ndarray, np.ndarray, Layout]:
    """The flat ends and the input's layout, from whichever of the two the user gave."""
    if box is None and like is None:
        raise TypeError("Give the domain as Box(low, high), or an example input as like=.")
    if box is not None and not isinstance(box, Box):
        raise TypeError(
            f"The domain must be a Box, not {type(box).__name__}. For an example input, write like=."
        )
    low, high, layout = (Box() if box is None else box).flatten(like)
    refuse_if_large(len(low), most)
    if np.all(low == high):
        raise ValueError("The box is a single point, so there is nothing to check.")
    return low, high, layout


def refuse_if_large(size: int, most: int) -> None:
    """Stop before the memory for an input of this many numbers is taken."""
    if size > most:
        raise ValueError(
            f"The input has {size:,} numbers, and the limit here is {most:,}. Pass a function of fewer."
        )


def _as_pytree(value: Any) -> Any:
    """Read lists of plain numbers as arrays, as NumPy does. Every other container stays a pytree."""

    def numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(n, int | float) or numbers(n) for n in node)

    return jax.tree.map(lambda n: np.asarray(n) if numbers(n) else n, value, is_leaf=numbers)


def flatten(value: Any) -> tuple[np.ndarray, Layout]:
    """A pytree of real numbers as one float64 vector, and the way back."""
    leaves, tree = jax.tree.flatten(_as_pytree(value))
    arrays = [np.asarray(leaf) for leaf in leaves]
    for array in arrays:
        if array.dtype.kind not in "iu" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"The function's input must hold real numbers, not {array.dtype}.")
    if not sum(array.size for array in arrays):
        raise ValueError("The function's input holds no numbers.")
    vector = np.concatenate([array.astype(np.float64).ravel() for array in arrays])
    return vector, Layout(tree, tuple(array.shape for array in arrays))


def _widened(leaf: Any) -> Any:
    """A fresh float64 copy of a float array: JAX may remember the original object rounded to float32."""
    if isinstance(leaf, jax.core.Tracer):
        return leaf
    if isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.asarray(np.array(leaf, dtype=np.float64))
    return leaf


def flat_function(fn: Callable[..., Any], layout: Layout, args: tuple[Any, ...]) -> Callable[[Any], Any]:
    """`fn(x, *args)` as a scalar function of a flat vector. Call it with 64-bit mode on."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument write args=(a,).")
    wide = jax.tree.map(_widened, tuple(args))

    def scalar(vector: Any) -> Any:
        result = fn(layout.unflatten(vector), *wide)
        if not isinstance(result, jax.Array | np.ndarray | np.number | int | float):
            raise TypeError(f"fn must return one number, not {type(result).__name__}.")
        if np.size(result) != 1:
            raise ValueError(f"fn must return one number, not shape {np.shape(result)}. Sum it, perhaps.")
        if jnp.iscomplexobj(result):
            raise TypeError("fn must return a real number, not a complex one.")
        return jnp.asarray(result, dtype=float).reshape(())

    return scalar
