"""A JAX array's rows, used on the devices where they lie."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxreg.rows.base import Block, Rows, add, is_traceable
from jaxreg.rows.host import MAX_ROWS, even_spans, merged
from jaxreg.rows.mesh import AXIS, MeshRows, launch
from jaxreg.rows.window import Window, fetched
from jaxreg.runtime import using_xla

T = TypeVar("T")

_HOST_CELLS = 2**22  # Of a block for code that may copy it to the host.


class Shards:
    """A matrix divided evenly by rows among devices. Indexing copies just those rows to the host."""

    ndim = 2
    dtype = np.dtype(np.float64)

    def __init__(self, array: jax.Array, n_rows: int) -> None:
        """Rows beyond `n_rows` are padding."""
        self.array, self.shape = array, (n_rows, array.shape[1])
        self.pieces = [shard.data for shard in sorted(array.addressable_shards, key=_place)]
        self.edges = [min(i * len(self.pieces[0]), n_rows) for i in range(len(self.pieces) + 1)]

    @classmethod
    def of(cls, array: jax.Array) -> "Shards":
        """This process's rows of a vector or a matrix, in order, and each once if devices hold copies."""
        copies = {_place(shard): shard for shard in reversed(array.addressable_shards)}
        own = [copies[place] for place in sorted(copies)]
        pieces, width = [], array.shape[1] if array.ndim == 2 else 1
        with using_xla(), jax.set_mesh(None):
            for _, run in itertools.groupby(own, lambda shard: shard.index[0].start):
                first, *others = (shard.data if array.ndim == 2 else shard.data[:, None] for shard in run)
                beside = [jax.device_put(other, first.sharding) for other in others]
                pieces.append(jnp.hstack([first, *beside]) if others else first)
            if pieces[0].shape[1] != width:
                raise ValueError("The array's columns are split between processes; shard it by rows.")
            shape, sharding = (sum(map(len, pieces)), width), _by_rows([piece.device for piece in pieces])
            return cls(jax.make_array_from_single_device_arrays(shape, sharding, pieces), shape[0])

    @classmethod
    def on(cls, devices: Sequence[Any], x: Any) -> "Shards":
        """A matrix's rows, sent to these devices."""
        direct = isinstance(x, Shards) and len(x.array) == len(x)
        return cls(_divided(x.array if direct else x, _by_rows(devices)), x.shape[0])

    def windows(self, most: int) -> list[tuple[int, slice]]:
        """Runs of at most this many rows: the number of each one's piece, and its span there."""
        return [
            (i, span)
            for i, count in enumerate(np.diff(self.edges).tolist())
            for span in even_spans(count, most)
        ]

    def window(self, index: int, span: slice) -> Window:
        zeros = np.zeros(self.shape[1])
        return Window(self.pieces[index], span.start, span.stop - span.start, zeros, zeros + 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        found, owners = np.empty((len(rows), self.shape[1])), rows // max(len(self.pieces[0]), 1)
        for i in np.unique(owners):
            found[owners == i] = fetched(self.pieces[i], rows[owners == i] - self.edges[i])
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(self.pieces, dtype=dtype or np.float64)[: len(self)]

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        most = _HOST_CELLS // (self.shape[1] + 1) + 1
        parts = [self.window(*place) @ right for place in self.windows(most)]
        return np.concatenate([np.empty((0, *right.shape[1:])), *parts])


class DeviceVector(NDArrayOperatorsMixin):
    """A number for each row, left on its devices. It acts as a NumPy vector, copied at first need."""

    ndim = 1

    def __init__(self, array: jax.Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def min(self, **options: Any) -> Any:
        return self._copy.min(**options) if options else self._ends[0]

    def max(self, **options: Any) -> Any:
        return self._copy.max(**options) if options else self._ends[1]

    def any(self, **options: Any) -> Any:
        return self._copy.any(**options) if options else self._ends.any()

    @cached_property
    def _ends(self) -> np.ndarray:
        with using_xla(), jax.set_mesh(None):
            return np.asarray(_ends(self.array))

    @cached_property
    def _copy(self) -> np.ndarray:
        return np.asarray(self.array)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._copy[key]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._copy, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(one._copy if isinstance(one, DeviceVector) else one for one in inputs)
        return getattr(ufunc, method)(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._copy, name)


class ShardedRows(Rows):
    """Traceable block functions run compiled on the devices. Others run on the host, on a `Window`."""

    n_rows: int
    frozen = True
    plain = False

    def __init__(self, data: Block) -> None:
        # Later passes are not checked, so they must not see a change to the user's arrays.
        y, weight, offset = (np.array(part) if isinstance(part, np.ndarray) else part for part in data[1:4])
        self.data = data._replace(y=y, weight=weight, offset=offset)
        self.n_rows, self.n_columns = data.x.shape

    @cached_property
    def on_device(self) -> MeshRows:
        """These rows as an argument of `launch`, with the targets, weights and offsets beside the columns."""
        x, sharding = self.data.x.array, self.data.x.array.sharding
        vectors = (part.array if isinstance(part, DeviceVector) else part for part in self.data[1:4])
        arrays = (x, *(None if part is None else _divided(part, sharding) for part in vectors))
        return MeshRows(arrays, (), self.n_rows, self.n_columns, sharding.mesh)

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        if is_traceable(block_fn):
            return launch(_pass, self.on_device, args, constants=(block_fn, merge))
        places = self.data.x.windows(min(_HOST_CELLS // (self.data.x.shape[1] + 1) + 1, MAX_ROWS))
        if self.data.weight is not None:
            places = [place for place in places if self.data.weight[self._span(*place)].any()]
        return merged(lambda place: block_fn(self._block(*place), *args), places, merge)

    def map(self, transform: Callable[[Block], Block], n_columns: int) -> Rows:
        """A transform that is a `jax.tree_util.Partial` of a traceable function runs on the devices."""
        if not isinstance(transform, jax.tree_util.Partial):
            return super().map(transform, n_columns)
        mapped, there = copy.copy(self), self.on_device
        mapped.n_columns = n_columns
        mapped.on_device = replace(there, transforms=(*there.transforms, transform), n_columns=n_columns)
        return mapped

    def _span(self, index: int, span: slice) -> slice:
        edge = self.data.x.edges[index]
        return slice(edge + span.start, edge + span.stop)

    def _block(self, index: int, span: slice) -> Block:
        window, span = self.data.x.window(index, span), self._span(index, span)
        block = self.data._replace(x=self.data.y).run(span, lambda part: np.asarray(part, np.float64))
        kept = None if len(block.y) == len(window) else np.flatnonzero(self.data.weight[span])  # type: ignore[index]
        block = block._replace(x=replace(window, kept=kept))
        for transform in self.on_device.transforms:
            block = transform(block)
        return block


def _pass(block_fn: Callable[..., T], merge: Callable[[T, T], T], rows: MeshRows, args: Any) -> T:
    return rows.reduce(block_fn, *args, merge=merge)


@jax.jit
def _ends(values: jax.Array) -> jax.Array:
    # A reduction across devices may drop a NaN.
    ends = jnp.stack([values.min(), values.max()]).astype(np.float64)
    return jnp.where(jnp.isnan(values).any(), np.nan, ends)


def _place(shard: Any) -> tuple[int, ...]:
    return tuple(span.start or 0 for span in shard.index)


def _by_rows(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))


def _divided(values: Any, sharding: Any) -> jax.Array:
    """The values in equal parts, padded with copies of the last row. Each row travels once, if at all."""
    count = values.shape[0]
    length = count + -count % sharding.num_devices

    def part(index: Any) -> np.ndarray:
        start, stop, _ = index[0].indices(length)
        rows = slice(start, stop) if stop <= count else np.minimum(np.arange(start, stop), count - 1)
        return np.asarray(values[rows])

    with using_xla(), jax.set_mesh(None):
        if isinstance(values, jax.Array):
            if length == count:
                return jax.device_put(values, sharding)
            values = np.asarray(values)
        return jax.make_array_from_callback((length, *values.shape[1:]), sharding, part)
