"""The data of a user's own function `fn(params, *batch)`: arrays in memory, or an iterable of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.backend import Array
from jaxreg.errors import whole
from jaxreg.tracing import specialized

Batch = tuple[Any, ...]
"""The arguments that follow the parameters. Each is an array, or a pytree of arrays."""


@dataclass(frozen=True)
class InMemory:
    """Arrays, to be read whole or `batch_size` rows at a time."""

    arrays: Batch
    batch_size: int | None
    """None, or fewer than the rows."""

    @classmethod
    def of(cls, name: str, arrays: Iterable[Any], batch_size: int | None) -> "InMemory":
        batch = as_batch(name, arrays)
        if batch_size is None:
            return cls(batch, None)
        size, lengths = whole("batch_size", batch_size, least=1), _lengths(batch)
        if len(lengths) != 1:
            raise ValueError(
                f"Batches slice the arrays in {name}, which need one length; they have {lengths}."
            )
        return cls(batch, size if size < lengths[0] else None)

    @property
    def n_batches(self) -> int:
        return 1 if self.batch_size is None else -(-count_rows(self.arrays) // self.batch_size)

    def averaged(self, fn: Callable[[Any, Batch], Any]) -> Callable[[Any], Any]:
        """The mean of `fn(argument, batch)` over the batches, weighted by rows, in one compiled loop."""
        mean = by_shape(lambda argument, arrays: _mean_over_batches(fn, argument, arrays, self.batch_size))
        return lambda argument: mean(argument, self.arrays)


@dataclass(frozen=True)
class Streamed:
    """Batches that are read anew at each pass."""

    name: str
    source: Any
    """An iterable, or a function that returns one."""

    @property
    def is_single_use(self) -> bool:
        return isinstance(self.source, Iterator)

    def require_many_passes(self) -> None:
        if self.is_single_use:
            raise ValueError(
                f"{self.name} is an iterator, which can be read only once. Pass a list of batches, or a "
                "function that returns a new iterator."
            )

    def __iter__(self) -> Iterator[Batch]:
        count = 0
        for count, batch in enumerate(self.source() if callable(self.source) else self.source, 1):
            if not isinstance(batch, tuple | list | Mapping):
                raise TypeError(
                    f"{self.name} must be a tuple of arrays, as (X, y), or an iterable of such tuples; "
                    f"but it yields {type(batch).__name__}."
                )
            yield as_batch(f"batch {count} of {self.name}", (batch,) if isinstance(batch, Mapping) else batch)
        if not count:
            raise ValueError(f"{self.name} yielded no batches. It must yield them anew at each pass.")

    def averaged(self, fn: Callable[[Any, Batch], Any]) -> Callable[[Any], Any]:
        """As for arrays, with a compiled call for each batch."""
        self.require_many_passes()

        def updated(argument: Any, batch: Batch, mean: Any, share: Array) -> Any:
            return _toward(mean, fn(argument, batch), share)

        first, update = by_shape(fn), by_shape(updated)

        def over_all(argument: Any) -> Any:
            mean, seen = None, 0
            for batch in self:
                seen += count_rows(batch)
                share = np.asarray(count_rows(batch) / seen, jnp.result_type(float))
                mean = first(argument, batch) if mean is None else update(argument, batch, mean, share)
                jax.block_until_ready(mean)  # The source may write its next batch into the same buffer.
            return mean

        return over_all


Dataset = InMemory | Streamed


def read_dataset(name: str, data: Any, batch_size: int | None) -> Dataset:
    """A tuple is arrays; one array or a dict of them is the only argument; anything else yields batches."""
    if isinstance(data, tuple):
        return InMemory.of(name, data, batch_size)
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        return InMemory.of(name, (data,), batch_size)
    if isinstance(data, str) or not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(
            f"{name} must be a tuple of arrays or an iterable of batches, not {type(data).__name__}."
        )
    return Streamed(name, data)


def as_batch(name: str, arguments: Iterable[Any]) -> Batch:
    """With NumPy or JAX arrays for leaves."""

    def as_array(path: Any, leaf: Any) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        array, place = np.asarray(leaf), name + jax.tree_util.keystr(path)
        if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            raise TypeError(
                f"{place} must be a dense array of numbers, not {type(leaf).__name__} of {array.dtype}."
            )
        return array

    def is_list_of_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(item) or is_list_of_numbers(item) for item in node)

    given = tuple(arguments)
    check_aligned({f"{name}[{k}]": argument for k, argument in enumerate(given)})
    batch = jax.tree.map_with_path(as_array, given, is_leaf=is_list_of_numbers)
    if _lengths(batch) == [0]:
        raise ValueError(f"{name} has no rows.")
    return batch


def count_rows(batch: Batch) -> int:
    """The length of its first array; 1 if it has none."""
    return next((len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim), 1)


def map_rows(fn: Callable[[Array], Array], batch: Batch) -> Batch:
    """Apply a function to each array that has rows. Single numbers go whole into every batch."""
    return jax.tree.map(lambda leaf: fn(leaf) if leaf.ndim else leaf, batch)


def signature(tree: Any) -> Any:
    """All that compiled code needs to be the same in its arguments."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def by_shape(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, traced when it first meets each shape of arguments."""
    known: dict[Any, Callable[..., Any]] = {}

    def call(*args: Any) -> Any:
        key = signature(args)
        if key not in known:
            known[key] = specialized(fn, *args)
        return known[key](*args)

    return call


def _lengths(batch: Batch) -> list[int]:
    return sorted({len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim})


def _toward(mean: Any, new: Any, share: Array) -> Any:
    """A running mean, once it has taken in a value with this share of the weight."""
    return jax.tree.map(lambda old, new: (old * (1 - share) + new * share).astype(old.dtype), mean, new)


def _mean_over_batches(
    fn: Callable[[Any, Batch], Any], argument: Any, arrays: Batch, size: int | None
) -> Any:
    if size is None:
        return fn(argument, arrays)
    n_rows = count_rows(arrays)
    # The first batch is the short one, if there is one. It also gives the loop its shapes.
    head = n_rows % size or size

    def add_batch(index: Array, mean: Any) -> Any:
        first = head + index * size
        batch = map_rows(lambda array: jax.lax.dynamic_slice_in_dim(array, first, size), arrays)
        return _toward(mean, fn(argument, batch), size / (first + size))

    first_mean = fn(argument, map_rows(lambda array: array[:head], arrays))
    return jax.lax.fori_loop(0, (n_rows - head) // size, add_batch, first_mean)
