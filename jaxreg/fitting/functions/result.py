"""What `minimize` returns, on the host and in a trace, and what it shows a callback."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreg.backend import Array
from jaxreg.fitting.base import Result
from jaxreg.fitting.functions.setup import Posed

if TYPE_CHECKING:
    from jaxreg.fitting.functions.global_minimum import MinimumReport


@dataclass(frozen=True, eq=False, repr=False)
class Minimized(Result):
    """What `minimize` returns. `params` has the structure of the start.

    >>> import jaxreg
    >>> jaxreg.minimize(lambda p: (p[0] + p[1] - 1) ** 2, [0, 0]).kind
    'flat'
    """

    kind: str
    """A local "minimum"; "flat", if other points nearby are as low; a "saddle"; or "unknown"."""
    runs: tuple["Minimized", ...] = ()
    """With `starts`, the result from each, best first."""
    multipliers: tuple[np.ndarray, ...] = ()
    """For each constraint, its rows' Lagrange multipliers: how fast `value` falls as a row's limit rises."""
    aux: Any = None
    """With `has_aux`, the second thing that the function returns at `params`."""
    posed: Posed | None = field(default=None, compare=False)
    """None once the result has been pickled.

    :meta private:
    """

    def convexity(self) -> "MinimumReport":
        """Whether the minimum is global: it is if the objective and the constraints are proved convex.

        >>> import jaxreg
        >>> jaxreg.minimize(lambda x: x**3 - 3 * x, 2.0, bounds=(0, None)).convexity().is_global
        True
        """
        from jaxreg.fitting.functions.global_minimum import minimum_report

        if self.posed is None:
            raise ValueError("A pickled result drops its function, and convexity() needs it. Minimise again.")
        return minimum_report(self.posed, self.posed.layout.flat(self.params), self.converged)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"posed": None}

    def __repr__(self) -> str:
        shown = ("params", "value", "converged", "kind", "message")
        return f"Minimized({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class SolvedMinimum(NamedTuple):
    """What `minimize` returns under `jit`, `vmap` or `grad`: a pytree.

    >>> import jax, jaxreg
    >>> jax.grad(lambda a: jaxreg.minimize(lambda x: (x - 3 * a) ** 2, 0.0).params)(1.0).round(4)
    Array(3., dtype=float32, weak_type=True)
    """

    params: Any
    """The minimiser, in the structure of the start."""
    value: Array
    """The objective there."""
    converged: Array
    """Whether the optimality test passed. If not, derivatives are NaN."""
    steps: Array
    """How many trials it took."""
    multipliers: tuple[Array, ...]
    """As on the host."""
    aux: Any
    """Likewise."""


class Step(NamedTuple):
    """What a callback is shown."""

    step: int
    params: Any
    value: float
