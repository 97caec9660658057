"""An objective that the user wrote over the parameters, `fn(params, *args)`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from jaxreg.backend import Array
from jaxreg.objectives import rewriting
from jaxreg.objectives.differentiable import Differentiable
from jaxreg.objectives.lagrangian import ConstraintRows
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.tracing import trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Function:
    """As a function of one flat vector. It is still Python, so that it can be called on a batch of rows."""

    arrays: list[Array]
    flat: Callable[[Array, list[Array]], Array] = field(metadata={"static": True})
    unravel: Callable[[Array], Any] = field(metadata={"static": True})

    def traced(self, like: Array) -> Differentiable:
        """On all rows, as it behaves now on vectors like this one."""
        return Differentiable(*trace(self, jax.ShapeDtypeStruct(like.shape, like.dtype)))

    def guarded(self, among: frozenset[str] = rewriting.SINGULAR) -> "Function":
        """The same values, with derivatives that pass by infinite intermediate values and slopes."""

        def flat(point: Array, arrays: list[Array]) -> Array:
            return rewriting.guarded(lambda point: self.flat(point, arrays), point, among)

        return replace(self, flat=flat)

    def __call__(self, point: Array) -> Array:
        return self.flat(point, self.arrays)

    def on_rows(self, point: Array, rows: Array) -> Array:
        """The value with every array argument cut down to these rows."""
        return self.flat(point, [array[rows] if array.ndim else array for array in self.arrays])

    @property
    def n_rows(self) -> int:
        lengths = sorted({len(array) for array in self.arrays if array.ndim})
        if len(lengths) != 1:
            raise ValueError(
                f"Mini-batches slice the arrays in args, which need one length; they have {lengths}."
            )
        return lengths[0]


class FunctionProblem(NamedTuple):
    """`function + penalty`, within the penalty's bounds and the rows' limits. A pytree."""

    function: Differentiable
    penalty: Regularizer | None
    rows: ConstraintRows | None
