"""Which kind of rows an input becomes, and on which devices."""

import sys
from typing import Any

import jax
import numpy as np

from jaxreg.rows.base import Block, Rows
from jaxreg.rows.host import HostRows
from jaxreg.rows.shards import DeviceVector, ShardedRows, Shards
from jaxreg.rows.sparse import SparseMatrix, SparseRows
from jaxreg.runtime import require_xla, using_xla


def held(name: str, values: Any) -> Any:
    """A sparse matrix, or an array on devices, in a form that leaves it so. None for anything else."""
    if isinstance(values, SparseMatrix | Shards):
        return values
    # Whoever has a sparse matrix has imported SciPy's module, which is slow to load.
    is_sparse = "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)
    if not is_sparse and not (isinstance(values, jax.Array) and not _is_host(list(values.devices()))):
        return None
    if values.dtype.kind == "c":
        raise TypeError(f"{name} holds complex numbers; it must be real.")
    if values.ndim not in (1, 2):
        raise ValueError(f"{name} must have one or two dimensions (rows, columns), not shape {values.shape}.")
    return SparseMatrix.of(values) if is_sparse else Shards.of(values)


def beside(x: Any, values: Any) -> DeviceVector | None:
    """A real number for each row of `x`, left on its devices if both are on devices. None otherwise."""
    if not (isinstance(x, Shards) and isinstance(values, jax.Array) and values.is_fully_addressable):
        return None
    if values.shape not in ((len(x),), (len(x), 1)) or values.dtype.kind not in "fiub":
        return None
    with using_xla():
        return DeviceVector(values.reshape(-1))


def rows_of(data: Block) -> Rows:
    """The rows that suit `data.x`. A matrix made on demand may offer all its cells as `x.sparse()`."""
    if isinstance(data.x, np.ndarray):
        return HostRows(data)
    if isinstance(data.x, Shards):
        return ShardedRows(data)
    if getattr(data.x, "sparse", None) is not None:
        x = data.x.sparse_with_panel() if data.x.sparse_with_panel else SparseMatrix.plain(data.x.sparse())
        return SparseRows(data._replace(x=x))
    return SparseRows(data) if isinstance(data.x, SparseMatrix) else HostRows(data)


def devices_of(device: Any) -> list[Any]:
    """The devices that a `device=` names: a platform's first, one device, or a list of them."""
    if isinstance(device, str):
        try:
            return jax.local_devices(backend=device)[:1]
        except RuntimeError as error:
            raise ValueError(f"device is {device!r}, but JAX has only {jax.local_devices()}.") from error
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(one, jax.Device) for one in devices):
        raise TypeError(f"device must be 'cpu', 'gpu', a JAX device or a list of them, not {device!r}.")
    if any(one.process_index != jax.process_index() for one in devices):
        raise ValueError("device must be among this process's own, jax.local_devices().")
    return devices


def placed(rows: Rows, device: Any) -> Rows:
    """Resident rows, moved once to `device`. With None they stay where they are."""
    if device is None:
        return rows
    # The host needs no backend of JAX's, and `JAX_PLATFORMS` may have left out the CPU's.
    devices = [] if isinstance(device, str) and device == "cpu" else devices_of(device)
    if not devices or _is_host(devices):
        if isinstance(rows, ShardedRows):
            return HostRows(rows.data._replace(x=np.asarray(rows.data.x)))
        return rows
    require_xla()
    if not isinstance(rows, HostRows | ShardedRows):
        if rows.sparse:
            raise ValueError(f"Sparse columns are fitted on the host, so device cannot be {device!r}.")
        return rows
    x = rows.data.x
    if isinstance(x, Shards) and x.array.devices() == set(devices):
        return rows
    return ShardedRows(rows.data._replace(x=Shards.on(devices, x)))


def _is_host(devices: list[Any]) -> bool:
    """One CPU device shares the host's memory, where BLAS is faster than XLA."""
    return len(devices) == 1 and devices[0].platform == "cpu"
