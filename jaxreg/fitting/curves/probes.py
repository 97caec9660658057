"""A few inputs and a model's values on them, by which a saved curve knows its model again."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg.fitting.curves.gaps import count_rows, take_rows
from jaxreg.fitting.curves.setup import CurveData

_SAME_MODEL = 1e-6  # Compiled code rounds in another order, which an integrator or cancellation can magnify.
_MOST_ROWS = 64  # Enough to meet a narrow peak, and too few to make a file large.
_NUDGE = 0.01  # Of a parameter: far above `_SAME_MODEL`, and seldom out of the model's domain.


class Probes(NamedTuple):
    x: Any
    values: np.ndarray
    """At the fitted parameters."""
    nudged: np.ndarray
    """At others nearby. Two models that agree only at the fit would have different bands."""

    @classmethod
    def of(cls, model: Callable[..., Any], params: Any, data: CurveData, is_used: np.ndarray) -> "Probes":
        """On evenly spaced rows; on all, if the model needs that many. Call it inside `working`."""
        n_rows = count_rows(data.y)
        rows = np.flatnonzero(is_used.reshape(n_rows, -1).any(axis=1))
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).round().astype(int)]
        with suppress(TypeError, ValueError, IndexError):
            return cls.at(model, params, take_rows(data.x, rows, n_rows))
        return cls.at(model, params, data.x)

    @classmethod
    def at(cls, model: Callable[..., Any], params: Any, x: Any) -> "Probes":
        def values(params: Any) -> np.ndarray:
            return np.array(model(*jax.tree.map(jnp.asarray, (params, x))), np.float64)

        return cls(x, values(params), values(_nudged(params)))

    def agree_with(self, other: "Probes") -> bool:
        return are_close(self.values, other.values) and are_close(self.nudged, other.nudged)


def are_close(then: np.ndarray, now: np.ndarray) -> bool:
    """Whether two runs of a model gave the same values."""
    size = abs(then[np.isfinite(then)]).max(initial=0)
    return then.shape == now.shape and np.allclose(now, then, rtol=0, atol=_SAME_MODEL * size, equal_nan=True)


def _nudged(params: Any) -> Any:
    """Each by another share of itself, so that no ratio stays the same."""
    point, unravel = ravel_pytree(params)
    shares = _NUDGE * np.linspace(0.5, 1, len(point))
    return unravel(jnp.where(point == 0, shares, point * (1 - shares)))
