"""What a fit predicts, as a function of a row's linear predictions, with its derivatives by autodiff.

Results have an axis for the outcomes, one for the predictors in each order of derivative, and last the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.features.slopes import as_jax
from jaxreg.losses import Loss
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.replay import on_rows
from jaxreg.runtime import host_device, using_xla
from jaxreg.tracing import Program, compiled, trace

_MOST_ROWS = 8192  # In a block. Its vectors then stay in the processor's cache.
_FEWEST_ROWS = 16
_BLOCK_CELLS = 2**17
_MOST_CLASSES = 64  # A row's second derivatives grow with their cube.


class Mean:
    """Make it inside `working`."""

    def __init__(self, loss: Loss, is_linear: bool) -> None:
        self.loss, self.n_outcomes = loss, loss.n_predictors
        self.is_identity = is_linear or (loss.family.mean is None and not isinstance(loss, Likelihood))
        self._traced = None
        if not self.is_identity and (loss.is_vector or loss.is_custom):
            self._traced = _traced(loss)
            self.n_outcomes = self._traced[0].jaxpr.outvars[0].aval.size
        cells = self.n_outcomes * loss.n_predictors**2
        if cells > _MOST_CLASSES**3:
            raise ValueError(
                f"Effects take up to {_MOST_CLASSES} classes, and this fit has {self.n_outcomes:,}."
            )
        self.rows_per_block = min(max(_BLOCK_CELLS // cells, _FEWEST_ROWS), _MOST_ROWS)

    def derivatives(self, linear: np.ndarray, order: int) -> tuple[np.ndarray, ...]:
        """The means, and their derivatives up to this order, for up to `rows_per_block` rows."""
        size, count = linear.shape
        if self.is_identity:
            first = np.broadcast_to(np.eye(size)[:, :, None], (size, size, count))
            return (linear, first, np.zeros((size, size, size, count)))[: order + 1]
        if self._traced is None:
            found = on_rows(_Elementwise(order), linear[0], linear[0], self.loss)
            return tuple(part.reshape((1,) * (k + 1) + (count,)) for k, part in enumerate(found))
        # Padded, so that one compiled shape serves every block.
        program, constants = self._traced
        padded = np.pad(linear, ((0, 0), (0, self.rows_per_block - count)), mode="edge")
        with using_xla():
            run = compiled(_ByRow(program, order), constants, padded, device=host_device())
            return tuple(np.asarray(part)[..., :count] for part in run(constants, padded))


def _traced(loss: Loss) -> tuple[Program, Any]:
    mean: Any = loss.family.mean
    mean = as_jax(mean) if isinstance(mean, np.ufunc) else loss.mean
    try:
        return trace(
            lambda row: jnp.ravel(mean(row[None] if loss.is_vector else row)), np.zeros(loss.n_predictors)
        )
    except TypeError as error:
        raise ValueError(
            f"JAX cannot differentiate the mean of {loss} loss. Write it with jax.numpy, or pass "
            "scale='linear'."
        ) from error


def _successive(fn: Callable[[Array], Array], differentiate: Any, at: Array, order: int) -> tuple[Array, ...]:
    return (fn(at), *(_successive(differentiate(fn), differentiate, at, order - 1) if order else ()))


@dataclass(frozen=True)
class _Elementwise:
    order: int

    def __call__(self, linear: Array, _: Array, loss: Loss) -> tuple[Array, ...]:
        def derivative(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda at: jax.jvp(fn, (at,), (jnp.ones_like(at),))[1]

        return _successive(loss.mean, derivative, linear, self.order)


@dataclass(frozen=True)
class _ByRow:
    program: Program
    order: int

    def __call__(self, constants: Any, linear: Array) -> tuple[Array, ...]:
        def of_row(row: Array) -> tuple[Array, ...]:
            return _successive(lambda at: self.program(constants, at), jax.jacfwd, row, self.order)

        return jax.vmap(of_row, 1, -1)(linear)
