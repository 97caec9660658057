"""The maps from one column to new ones: elementwise functions and B-splines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime import using_xla
from jaxreg.snapshots import snapshot
from jaxreg.tracing import compiled, trace

_RUN = 8192  # Values. The recurrence takes some thirty vectors of them, which then stay in the cache.
_FEW_KNOTS = 64  # Below this, counting beats a search, whose branches cannot be predicted.

KNOWN: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in (
        *("abs", "absolute", "sign", "floor", "ceil", "square", "reciprocal", "sqrt", "cbrt"),
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
        *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "deg2rad", "radians"),
        *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    )
}
"""The functions that a saved fit may name. NumPy's and JAX's mean the same."""

_CHUNK = 2048  # A user's function is compiled once, for this many rows.


class Function:
    """An elementwise function in float64, as it behaves now: a later change to its globals has no effect."""

    width = 1

    def __init__(self, source: Callable[[Any], Any], name: str | None = None) -> None:
        self.source = source
        self.kept = snapshot(source)
        """What a pickle holds."""
        self.known = next((key for key, fn in KNOWN.items() if source in (fn, getattr(jnp, key))), None)
        own = getattr(source, "__name__", "")
        self.name = name or self.known or (own if own.isidentifier() else "f")
        self._apply: Any = KNOWN[self.known] if self.known else source
        if not isinstance(self._apply, np.ufunc):
            self._apply = _compiled(source, self.name)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._apply(x)[None]


@dataclass(frozen=True)
class Spline:
    """The B-splines of a degree on knots that include both ends. The end pieces continue beyond them."""

    knots: tuple[float, ...]
    degree: int
    skip: int = 1
    """How many to leave out at the start: together they add up to the intercept."""

    @property
    def width(self) -> int:
        return len(self.knots) + self.degree - 1 - self.skip

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """A row for each spline."""
        if len(x) <= _RUN:
            return self._of_run(x)
        basis = np.empty((self.width, len(x)))
        for start in range(0, len(x), _RUN):
            basis[:, start : start + _RUN] = self._of_run(x[start : start + _RUN])
        return basis

    def _of_run(self, x: np.ndarray) -> np.ndarray:
        basis = self.scattered(*self.local(x))
        basis[:, ~np.isfinite(x)] = np.nan
        return basis

    @np.errstate(all="ignore")
    def local(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The piece that each `x` lies in, and the B-splines that are not zero there.

        SciPy's `design_matrix` is slower, and holds the interpreter's lock.
        """
        knots, inner = np.pad(self.knots, self.degree, mode="edge"), np.array(self.knots[1:-1])
        if len(inner) < _FEW_KNOTS:
            piece = (x >= inner[:, None]).sum(axis=0, dtype=np.int8)
        else:
            piece = inner.searchsorted(x, "right")
        around = np.lib.stride_tricks.sliding_window_view(knots, 2 * self.degree + 2).T[1:-1]
        return piece, de_boor(around.take(piece, axis=1), x)

    def scattered(self, piece: np.ndarray, values: np.ndarray) -> np.ndarray:
        """All the B-splines, from `local`."""
        count, steps = len(piece), np.arange(self.degree + 1)[:, None]
        basis = np.zeros((self.width + self.skip, count))
        basis.ravel()[(piece * np.intp(count) + np.arange(count)) + steps * count] = values
        return basis[self.skip :]


def de_boor(around: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The B-splines that are not zero at `x`, one to a row, from as many knots to each side as the degree."""
    degree = len(around) // 2
    distances, values = around - x, np.ones((degree + 1, len(x)))
    for order in range(1, degree + 1):
        before, after = slice(degree - order, degree), slice(degree, degree + order)
        shares = values[:order] / (around[after] - around[before])
        values[:order], values[order] = distances[after] * shares, 0
        values[1 : order + 1] -= distances[before] * shares
    return values


def knots(name: str, inner: Any, low: float, high: float) -> tuple[float, ...]:
    """The ends and the distinct knots between them."""
    if not -np.inf < low < high < np.inf:
        raise ValueError(f"Splines need finite values that vary, but {name!r} runs from {low} to {high}.")
    return tuple(np.unique(np.clip([low, *inner, high], low, high)).tolist())


def _compiled(fn: Callable[[Any], Any], name: str) -> Callable[[np.ndarray], np.ndarray]:
    def one_row(x: jax.Array) -> jax.Array:
        value = jnp.asarray(fn(x))
        if value.shape or jnp.iscomplexobj(value):
            raise ValueError(f"The feature {name!r} must give one real number for each number.")
        return value.astype(float)

    with using_xla():
        try:
            program, constants = trace(one_row, np.float64(1))
        except (TypeError, IndexError) as error:
            raise TypeError(f"The feature {name!r} must work number by number, with jax.numpy.") from error
        if any(eqn.params.get("axes") == () for eqn in program.jaxpr.eqns):
            raise ValueError(f"The feature {name!r} sums or averages over rows; it must be elementwise.")
        constants = tuple(np.array(constant) for constant in constants)
        executable = compiled(_Mapped(program), constants, np.zeros(_CHUNK))

    def evaluate(x: np.ndarray) -> np.ndarray:
        chunks = np.resize(x, (-(-len(x) // _CHUNK) or 1, _CHUNK))
        with using_xla():
            return np.concatenate([executable(constants, chunk) for chunk in chunks])[: len(x)]

    return evaluate


@dataclass(frozen=True)
class _Mapped:
    """A program of one number, applied to many. Equal programs share a compile."""

    program: Any

    def __call__(self, constants: Any, x: jax.Array) -> jax.Array:
        return jax.vmap(lambda value: self.program(constants, value))(x)
