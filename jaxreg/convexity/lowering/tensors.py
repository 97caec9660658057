"""The values of a program while it is being read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering.graph import MOST_LANES, Graph, Node


@dataclass(frozen=True, eq=False)
class Tensor:
    """A node's lanes, in row-major order."""

    node: Node
    shape: tuple[int, ...]

    @property
    def lanes(self) -> np.ndarray:
        return np.arange(self.node.size).reshape(self.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Complex:
    """Two real values of one shape, of which at least one is a `Tensor`."""

    real: Any
    imag: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape


# Or a `Complex`. A value that does not depend on the input stays a plain array.
Value = Tensor | Any


def is_symbolic(value: Value) -> bool:
    return isinstance(value, Tensor | Complex)


def node_of(graph: Graph, value: Value, shape: tuple[int, ...] | None = None) -> Node:
    """A real value's node, broadcast to `shape`."""
    shape = value.shape if shape is None else shape
    if math.prod(shape) > MOST_LANES:
        raise GiveUp("an array is too large to follow")
    if isinstance(value, Complex) or (not isinstance(value, Tensor) and not _is_real(value.dtype)):
        raise GiveUp("a branch or a loop gives values that are not real numbers")
    if not isinstance(value, Tensor):
        return graph.const(np.broadcast_to(value, shape))
    if shape == value.shape:
        return value.node
    return graph.take([value.node], np.broadcast_to(value.lanes, shape))


def _is_real(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "c"


def grouped(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """One axis for each group of axes, with the axes in no group placed second to last."""
    rest = [axis for axis in range(array.ndim) if not any(axis in group for group in groups)]
    order = [*groups[:-1], rest, groups[-1]]
    lengths = [math.prod(array.shape[axis] for axis in group) for group in order]
    return array.transpose([axis for group in order for axis in group]).reshape(lengths)
