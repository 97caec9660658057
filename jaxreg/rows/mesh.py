"""Programs that run on every device of a mesh at once, and the rows that each device sees in them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, select
from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.traced import TracedRows
from jaxreg.runtime import using_xla

T = TypeVar("T")

AXIS = "rows"
_STATIC = {"static": True}
_CPU_CELLS = 2**20
_ACCELERATOR_CELLS = 2**26  # Half a gigabyte in float64: enough to fill a GPU, with room for temporaries.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MeshRows(Rows):
    """Arrays divided evenly among devices. Inside `launch`, each device sees its own part of them.

    Rows are widened to float64 a block at a time, so no product is taken in float32, or in a GPU's TF32.
    """

    arrays: tuple[Any, ...]
    """The columns, targets, weights and offsets."""
    transforms: tuple[Callable[[Block], Block], ...]
    n_rows: int = field(metadata=_STATIC)
    """On all devices. Any rows beyond them are padding."""
    n_columns: int = field(metadata=_STATIC)
    mesh: Any = field(metadata=_STATIC)

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        """Every device gets the result for the rows of all. `block.first` counts in the device's own."""

        @jax.jit
        def one(index: Array) -> tuple[T, Array]:
            block = self._block(index)
            return block_fn(block, *args), block.weights.any()

        return across_devices(*_folded(one, self._layout[0], merge), merge)

    def each(self, fn: Callable[[Block], Array]) -> Array:
        """A number for each of this device's rows. Where the weight is zero it means nothing."""

        def write(index: Array, values: Array) -> Array:
            block = self._block(index)
            # The last block may overlap the one before, whose rows it sees as weightless.
            known = jax.lax.dynamic_slice_in_dim(values, block.first, len(block.y))
            fresh = jnp.where(block.weights > 0, fn(block), known)
            return jax.lax.dynamic_update_slice_in_dim(values, fresh, block.first, 0)

        return jax.lax.fori_loop(0, self._layout[0], write, jnp.zeros(len(self.arrays[1])))

    @property
    def weights(self) -> Array:
        """Those of this device's rows."""
        count, given = len(self.arrays[1]), self.arrays[2]
        return self._is_real(jnp.arange(count)) * (1.0 if given is None else given.astype(np.float64))

    def take(self, rows: Array, weights: Array) -> Block:
        """Some of this device's rows, with new weights."""
        x, y, _, offset = jax.tree.map(lambda array: array[rows].astype(np.float64), self.arrays)
        return self._transformed(TracedRows(Block(x, y, weights, offset)).data)

    @property
    def _layout(self) -> tuple[int, int]:
        """The number of blocks on a device, and their length."""
        count, width = self.arrays[0].shape
        cells = _CPU_CELLS if self.mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR_CELLS
        blocks = -(-count // max(cells // (width + 1), min(width, 4096), 1))
        return blocks, -(-count // blocks)

    def _is_real(self, rows: Array) -> Array:
        return jax.lax.axis_index(AXIS).astype(int) * len(self.arrays[1]) + rows < self.n_rows

    def _block(self, index: Array) -> Block:
        count, (blocks, size) = len(self.arrays[1]), self._layout
        start: Array = jnp.minimum(index * size, count - size)
        x, y, weight, offset = jax.tree.map(
            lambda array: jax.lax.dynamic_slice_in_dim(array, start, size).astype(np.float64), self.arrays
        )
        block = TracedRows(Block(x, y, weight, offset, start)).data
        if blocks * size * self.mesh.size > self.n_rows:
            rows = start + jnp.arange(size)
            block = block._replace(weight=block.weights * ((rows >= index * size) & self._is_real(rows)))
        return self._transformed(block)

    def _transformed(self, block: Block) -> Block:
        for transform in self.transforms:
            block = transform(block)
        return block


def across_devices(own: T, present: Any, merge: Callable[[T, T], T] = add) -> T:
    """The results of the devices on which rows are `present`, merged in their order."""
    if jax.lax.axis_size(AXIS) == 1:
        return own
    everyone = jax.lax.all_gather((own, present), AXIS)
    return _folded(lambda i: jax.tree.map(lambda part: part[i], everyone), len(everyone[1]), merge)[0]


def gathered(block: Block) -> Block:
    """A few rows from each device, on all of them."""
    return TracedRows(Block(*jax.lax.all_gather(block[:4], AXIS, tiled=True))).data


def launch(
    program: Callable[..., Any], *args: Any, constants: tuple[Any, ...] = (), kept: bool = False
) -> Any:
    """Run `program(*constants, *args)`, a module-level function, on the devices of the `MeshRows` in `args`.

    The host waits once, for a result that must be the same on all devices. With `kept` it does not wait, and
    each device keeps its own result, as its part of an array. Booleans in `args` are constants too.
    """
    everyone = _rows_in(args)
    mesh, divided = everyone[0].mesh, {id(array) for rows in everyone for array in rows.arrays}
    leaves, tree = jax.tree.flatten(args)
    leaves = [leaf if id(leaf) in divided or _is_flag(leaf) else np.asarray(leaf) for leaf in leaves]
    kinds = tuple(
        bool(leaf) if _is_flag(leaf) else jax.P(AXIS) if id(leaf) in divided else jax.P() for leaf in leaves
    )
    arrays = [leaf for leaf in leaves if not _is_flag(leaf)]
    shapes = tuple((array.shape, array.dtype) for array in arrays)
    with using_xla(), jax.set_mesh(mesh):
        run = _compiled(program, constants, tree, kinds, kept, mesh, shapes)
        result = run([array if array.size else None for array in arrays])
        return result if kept else jax.tree.map(_plain, jax.device_get(result))


def is_on_mesh(tree: Any) -> bool:
    """Whether a pytree holds `MeshRows`, so that a function of it must be launched."""
    return bool(_rows_in(tree))


@lru_cache(64)
def _compiled(program: Any, constants: Any, tree: Any, kinds: Any, kept: bool, mesh: Any, shapes: Any) -> Any:
    """`shapes` is part of the key, so that evicting an entry frees all that was compiled for it."""

    specs, outputs = [kind for kind in kinds if not _is_flag(kind)], jax.P(AXIS) if kept else jax.P()

    # An empty operand of `shard_map` crashes the compiler of JAX 0.11. So empty arguments are made inside,
    # and the inner `jit` keeps the program's constants from becoming operands.
    @jax.jit
    def run(arrays: list[Array]) -> Any:
        given = (
            jnp.zeros(jax.NamedSharding(mesh, spec).shard_shape(shape), dtype) if array is None else array
            for array, spec, (shape, dtype) in zip(arrays, specs, shapes, strict=True)
        )
        return program(*constants, *tree.unflatten(kind if _is_flag(kind) else next(given) for kind in kinds))

    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=outputs, check_vma=False))


def _folded(part: Callable[[Array], tuple[T, Array]], count: int, merge: Any) -> tuple[T, Array]:
    """The merge of `count` results, and whether there is any. One without rows may be NaN, and is skipped."""

    def absorb(index: Array, so_far: tuple[T, Array]) -> tuple[T, Array]:
        (total, begun), (new, present) = so_far, part(index)
        return select(present, select(begun, merge(total, new), new), total), begun | present

    nothing = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(part, 0))
    return jax.lax.fori_loop(0, count, absorb, nothing)


def _rows_in(tree: Any) -> list[MeshRows]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, MeshRows))
    return [leaf for leaf in leaves if isinstance(leaf, MeshRows)]


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _plain(value: np.ndarray) -> Any:
    """A result as the host's own arithmetic would have given it."""
    if value.ndim:
        return np.array(value)
    return int(value) if value.dtype == np.int64 else value[()]
