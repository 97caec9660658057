"""Where training runs: on one device, or with each batch sharded over several."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxreg.backend import Array
from jaxreg.rows.datasets import Batch, map_rows
from jaxreg.rows.placement import devices_of
from jaxreg.runtime import is_committed


@dataclass(frozen=True)
class Placement:
    """The mesh's axes are automatic, so XLA works out the sums across devices."""

    device: Any = None
    """The only one; None leaves the choice to JAX."""
    mesh: Mesh | None = None

    @classmethod
    def of(cls, device: Any, arrays: Any) -> "Placement":
        """The devices that the user names, or else those of the array that lies on the most."""
        shardings = [leaf.sharding for leaf in jax.tree.leaves(arrays) if is_committed(leaf)]
        if device is not None:
            devices, names = np.array(devices_of(device)), ("batch",)
        elif shardings:
            widest = max(shardings, key=lambda sharding: sharding.num_devices)
            if isinstance(widest, NamedSharding):
                devices, names = np.asarray(widest.mesh.devices), widest.mesh.axis_names
            else:
                devices, names = np.array(list(widest.device_set)), ("batch",)
        else:
            return cls()
        if devices.size == 1:
            return cls(device=devices.item())
        return cls(mesh=Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names)))

    def put(self, tree: Any) -> Any:
        """With a copy of each array on every device."""
        return jax.device_put(tree, self.device if self.mesh is None else NamedSharding(self.mesh, jax.P()))

    def put_rows(self, batch: Batch) -> Batch:
        """With each array's rows shared among the devices, if they divide evenly."""
        if self.mesh is None:
            return self.put(batch)
        return jax.tree.map(self._put_array, batch)

    def shard(self, batch: Batch) -> Batch:
        """Inside a trace, give each device its share of a batch."""
        if self.mesh is None:
            return batch
        return map_rows(lambda array: jax.lax.with_sharding_constraint(array, self._by_rows), batch)

    def _put_array(self, array: Array) -> Array:
        is_even = array.ndim and len(array) % self._by_rows.num_devices == 0
        return jax.device_put(array, self._by_rows) if is_even else self.put(array)

    @property
    def _by_rows(self) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, jax.P(self.mesh.axis_names))
