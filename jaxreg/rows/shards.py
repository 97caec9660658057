"""A JAX array's rows, used on the devices where they lie."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.rows.base import Block, Rows, add, is_portable
from jaxreg.rows.device import DeviceRows
from jaxreg.rows.host import BLOCK_SIZES, even_spans, merged
from jaxreg.rows.matrix import Matrix

T = TypeVar("T")

_HOST_CELLS = 2**22  # Of a block for code that may copy it to the host.
_KERNEL_CELLS = {"cpu": 2**21}
_ACCELERATOR_CELLS = 2**26  # Half a gigabyte in float64: enough to fill a GPU, with room for temporaries.


@dataclass(frozen=True, eq=False)
class Window(Matrix):
    """`(x - center) / scale` for `size` rows of one device's array, or for those of them in `kept`."""

    shard: jax.Array
    start: int
    size: int
    center: np.ndarray
    scale: np.ndarray
    kept: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.size if self.kept is None else len(self.kept), self.shard.shape[1]

    def dense(self) -> np.ndarray:
        return self._gathered(self._run(_cells, None))

    def rows(self, chosen: Any) -> np.ndarray:
        places = self.start + self._gathered(np.arange(self.size))[chosen]
        return (_fetched(self.shard, places) - self.center) / self.scale

    def times(self, right: np.ndarray) -> np.ndarray:
        return self._gathered(self._run(jnp.matmul, right))

    def weighed(self, left: np.ndarray) -> np.ndarray:
        return self._run(_weighed, self._spread(left))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return self._run(_gram, self._spread(weights))

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return self._run(_squares, self._spread(weights))

    def standardized(self, center: np.ndarray, scale: np.ndarray) -> "Window":
        return replace(self, center=self.center + center * self.scale, scale=self.scale * scale)

    def _gathered(self, values: np.ndarray) -> np.ndarray:
        return values if self.kept is None else values[self.kept]

    def _spread(self, values: np.ndarray) -> np.ndarray:
        if self.kept is None:
            return values
        spread = np.zeros((*values.shape[:-1], self.size), values.dtype)
        spread[..., self.kept] = values
        return spread

    def _run(self, product: Callable[..., Array], operand: np.ndarray | None) -> np.ndarray:
        present = None if self.kept is None else self._spread(np.ones(len(self.kept), bool))
        with jax.enable_x64(True):
            placed = (self.shard, self.start, self.center, self.scale, present)
            return np.array(_product(product, self.size, *placed, operand))


class Shards:
    """A matrix whose runs of rows each lie on one device. Indexing copies just those rows to the host."""

    ndim = 2
    dtype = np.dtype(np.float64)

    def __init__(self, pieces: Sequence[jax.Array], n_columns: int) -> None:
        self.pieces = [piece for piece in pieces if len(piece)]
        self.edges = list(itertools.accumulate(map(len, self.pieces), initial=0))
        self.shape = self.edges[-1], n_columns

    @classmethod
    def of(cls, array: jax.Array) -> "Shards":
        """This process's rows of a vector or a matrix, in order, and each once if devices hold copies."""
        own = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        own.sort(key=lambda shard: [span.start or 0 for span in shard.index])
        pieces, width = [], array.shape[1] if array.ndim == 2 else 1
        with jax.enable_x64(True):
            for _, run in itertools.groupby(own, lambda shard: shard.index[0].start):
                first, *others = (shard.data if array.ndim == 2 else shard.data[:, None] for shard in run)
                beside = [jax.device_put(other, first.sharding) for other in others]
                pieces.append(jnp.hstack([first, *beside]) if others else first)
        if any(piece.shape[1] != width for piece in pieces):
            raise ValueError("The array's columns are split between processes; shard it by rows.")
        return cls(pieces, width)

    def windows(self, most: int) -> list[tuple[int, slice]]:
        """Runs of at most this many rows: the number of each one's piece, and its span there."""
        return [(i, span) for i, piece in enumerate(self.pieces) for span in even_spans(len(piece), most)]

    def window(self, index: int, span: slice) -> Window:
        zeros = np.zeros(self.shape[1])
        return Window(self.pieces[index], span.start, span.stop - span.start, zeros, zeros + 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        found, owners = np.empty((len(rows), self.shape[1])), np.searchsorted(self.edges, rows, "right") - 1
        for i in np.unique(owners):
            found[owners == i] = _fetched(self.pieces[i], rows[owners == i] - self.edges[i])
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate([np.empty((0, self.shape[1])), *self.pieces], dtype=dtype or np.float64)

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        most = _HOST_CELLS // (self.shape[1] + 1) + 1
        parts = [self.window(*place) @ right for place in self.windows(most)]
        return np.concatenate([np.empty((0, *right.shape[1:])), *parts])


class ShardedRows(Rows):
    """Portable block functions run compiled on each device. Others run on the host, on a `Window`."""

    n_rows: int
    frozen = True
    plain = False

    def __init__(self, data: Block) -> None:
        y, weight, offset = (None if part is None else np.array(part, np.float64) for part in data[1:4])
        self.data = data._replace(y=y, weight=weight, offset=offset)
        self.n_rows, self.n_columns = data.x.shape

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        if not is_portable(block_fn):
            places = self._places(min(_HOST_CELLS // (self.n_columns + 1) + 1, BLOCK_SIZES[-1]))
            return merged(lambda place: block_fn(self._block(*place), *args), places, merge)
        leaves, tree = jax.tree.flatten(args)
        flags = tuple(bool(leaf) if isinstance(leaf, bool | np.bool_) else None for leaf in leaves)
        numbers = [leaf if flag is None else None for leaf, flag in zip(leaves, flags, strict=True)]
        platform = next(iter(self.data.x.pieces[0].devices())).platform
        cells = _KERNEL_CELLS.get(platform, _ACCELERATOR_CELLS)
        with jax.enable_x64(True):
            # Every device has all its work queued before the host waits for any.
            queued = [
                _kernel(block_fn, tree, flags, span.stop - span.start, self._resident[i], span.start, numbers)
                for i, span in self._places(cells // (self.n_columns + 1) + 1)
            ]
        total, *others = jax.tree.map(_plain, jax.device_get(queued))
        for other in others:
            total = merge(total, other)
        return total

    @cached_property
    def _resident(self) -> list[tuple[Any, ...]]:
        """Each piece, with its rows' targets, weights and offsets on the same device."""
        x = self.data.x
        return [
            (piece, *jax.device_put(self._vectors(i, slice(0, len(piece))), piece.sharding))
            for i, piece in enumerate(x.pieces)
        ]

    def _vectors(self, index: int, span: slice) -> list[Any]:
        first = self.data.x.edges[index]
        return [None if part is None else part[first:][span] for part in self.data[1:4]]

    def _places(self, most: int) -> list[tuple[int, slice]]:
        places = self.data.x.windows(most)
        return [place for place in places if self.data.weight is None or self._vectors(*place)[1].any()]

    def _block(self, index: int, span: slice) -> Block:
        edge, window = self.data.x.edges[index], self.data.x.window(index, span)
        block = self.data._replace(x=self.data.y).run(slice(edge + span.start, edge + span.stop), np.asarray)
        kept = None if len(block.y) == len(window) else np.flatnonzero(self._vectors(index, span)[1])
        return block._replace(x=replace(window, kept=kept))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _kernel(fn: Any, tree: Any, flags: Any, size: int, arrays: Any, start: Array, numbers: Any) -> Any:
    """`fn` on a run of rows. Boolean arguments choose between programs, so they come as static `flags`."""
    block = Block(*jax.tree.map(lambda array: _run_of(array, start, size), arrays))
    args = tree.unflatten(n if flag is None else flag for n, flag in zip(numbers, flags, strict=True))
    return fn(DeviceRows(block).data, *args)


@partial(jax.jit, static_argnums=(0, 1))
def _product(
    fn: Any,
    size: int,
    shard: Array,
    start: Array,
    center: Array,
    scale: Array,
    present: Array,
    operand: Array,
) -> Array:
    z = (_run_of(shard, start, size) - center[None]) / scale[None]
    return fn(z if present is None else jnp.where(present[:, None], z, 0), operand)


def _run_of(array: Array, start: Array, size: int) -> Array:
    # Widening comes first, so no product is ever taken in float32, or in a GPU's shorter TF32.
    return jax.lax.dynamic_slice_in_dim(array, start, size).astype(np.float64)


def _cells(z: Array, _: None) -> Array:
    return z


def _weighed(z: Array, left: Array) -> Array:
    return left @ z


def _gram(z: Array, weights: Array) -> Array:
    return z.T @ (z * weights[:, None])


def _squares(z: Array, weights: Array) -> Array:
    return weights @ z**2


def _fetched(shard: jax.Array, rows: np.ndarray) -> np.ndarray:
    """Some rows, on the host. Their number is padded to a power of four, so that few gathers are compiled."""
    padded = np.zeros(max(4 ** -(-len(rows).bit_length() // 2), 64), np.int64)
    padded[: len(rows)] = rows
    with jax.enable_x64(True):
        return np.asarray(_gather(shard, padded))[: len(rows)].astype(np.float64)


@jax.jit
def _gather(shard: Array, rows: Array) -> Array:
    return shard[rows]


def _plain(value: np.ndarray) -> Any:
    """A result as the host's own arithmetic would have given it."""
    if value.ndim:
        return np.array(value)
    return int(value) if value.dtype.kind == "i" else value[()]
