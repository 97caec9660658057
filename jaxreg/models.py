"""Any pytree as a model: the leaves to differentiate, the other arrays, and the way to put them together.

Equinox and Flax are never imported here: whoever holds one of their modules has imported them already.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Parts(NamedTuple):
    """A model's arrays."""

    trained: Any
    """In the model's own structure, as an optimiser's masks expect, with None for every other leaf."""
    held: Any
    """Those without a gradient, such as indices, keys and running statistics."""


Join = Callable[[Parts], Any]


def split(model: Any, name: str = "params") -> tuple[Parts, Join]:
    """A model's arrays, and a function that makes a new model of such arrays."""
    if _is_nnx(model):
        nnx = sys.modules["flax.nnx"]
        graph, *states = nnx.split(model, nnx.Param, ...)
        # Mapping makes new variables, so that a loss which writes to them leaves the user's alone.
        return Parts(*_rebuilt(states)), lambda parts: nnx.merge(graph, *_rebuilt(parts))

    leaves, tree = jax.tree.flatten(model)
    marks = jax.tree.leaves(_trained_marks(model, name))
    trained = [leaf if mark else None for leaf, mark in zip(leaves, marks, strict=True)]
    held = {k: leaf for k, leaf in enumerate(leaves) if _is_array(leaf) and not marks[k]}
    places = [k for k, mark in enumerate(marks) if mark]
    settings = [None if marks[k] or k in held else leaf for k, leaf in enumerate(leaves)]

    def join(parts: Parts) -> Any:
        arrays = dict(zip(places, jax.tree.leaves(parts.trained), strict=True)) | parts.held
        return jax.tree.unflatten(tree, [arrays.get(k, setting) for k, setting in enumerate(settings)])

    return Parts(jax.tree.unflatten(tree, trained), held), join


def held_after_call(model: Any, before: Any) -> Any:
    """The held arrays of a model that has been called. Only an NNX module changes its own."""
    return split(model)[0].held if _is_nnx(model) else before


def for_inference(model: Any) -> Any:
    """A model that `join` has just made, with its dropout off and its running statistics in use."""
    if _is_nnx(model):
        model.eval()
    elif has_modules(model):
        return sys.modules["equinox"].nn.inference_mode(model)
    return model


def has_modules(model: Any) -> bool:
    """Whether it is an NNX module, or holds an Equinox one."""
    return _is_nnx(model) or any(map(_is_equinox, jax.tree.leaves(model, is_leaf=_is_equinox)))


def _trained_marks(model: Any, name: str) -> Any:
    """A flag for each leaf. A Python number is a parameter, except in Equinox, where it is a setting."""

    def mark(path: Any, node: Any) -> Any:
        if _is_equinox(node):
            return [_is_inexact_array(leaf) for leaf in jax.tree.leaves(node)]
        if type(node) is int:
            place = name + jax.tree_util.keystr(path)
            raise TypeError(
                f"{place} is the integer {node}, which has no gradient. Write {node}.0 to train it."
            )
        return isinstance(node, float) or _is_inexact_array(node)

    return [mark(*pair) for pair in jax.tree.leaves_with_path(model, is_leaf=_is_equinox)]


def _rebuilt(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, tree)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number)


def _is_inexact_array(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_equinox(node: Any) -> bool:
    return "equinox" in sys.modules and isinstance(node, sys.modules["equinox"].Module)


def _is_nnx(node: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(node, sys.modules["flax.nnx"].Module)
