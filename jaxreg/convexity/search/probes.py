"""A traced function, compiled to be asked about many points at once. Use it with 64-bit mode on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.search.rounding import OFFSETS, Disturbed
from jaxreg.jaxprs import Traced, Walker, bind

_WORK, _MEMORY = 3e8, 2e6
# In equations. XLA's fusion takes time that grows far faster than a chain of them does.
_MOST_FUSED, _LONG, _MOST_DIFFERENTIATED = 200, 400, 1200
_HASTY: Any = {"xla_backend_optimization_level": 0}
_UNFUSED = _HASTY | {"xla_disable_hlo_passes": "fusion"}
_OF_OPERAND = {
    *("abs", "sign", "exp", "log", "tanh", "logistic", "erf"),
    *("sqrt", "rsqrt", "pow", "integer_pow", "square"),
}
_OF_DIFFERENCE = {"max", "min", "gt", "ge", "lt", "le", "eq", "ne"}
_MOST_SWITCHES = 60
# JAX spreads a batch of these over its threads and waits. Two such calls at once can wait for ever.
_IN_LAPACK = {"lu", "cholesky", "eigh", "eig", "svd", "qr", "geqrf", "triangular_solve"}


class _Switches(Walker):
    """Gathers the quantities whose zeros are where a function can have a kink, a jump, a pole or a bump."""

    def __init__(self) -> None:
        self.found: list[Any] = []

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if operands and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating) and eqn.invars[0].aval.size:
            if name in _OF_OPERAND or name == "div":
                self.found.append(operands[name == "div"])
            elif name in _OF_DIFFERENCE and operands[0] is not operands[1]:
                self.found.append(operands[0] - operands[1])
            elif name in ("floor", "ceil", "round"):
                self.found.append(operands[0] - (0.5 if name == "round" else 1.0))
        return bind(eqn, operands)

    def nested(self) -> Walker:
        return Walker()


class Probes:
    """`allowance` is how many evaluations one stage of the search may spend.

    A program that `is_long`, as a recurrence in Python makes it, takes far longer to compile than to run. A
    very long one is not `differentiable` within the budget.
    """

    def __init__(self, program: Traced, size: int) -> None:
        largest, work = program.footprint()
        self._largest = max(largest, size)
        self._batch = int(np.clip(min(_MEMORY / self._largest, _WORK / 50 / (work + size)), 2, 1024))
        self._consts = tuple(c if isinstance(c, jax.Ref) else jnp.asarray(c) for c in program.consts)
        self._is_batched = not (program.is_stateful or program.primitives & _IN_LAPACK)
        self.allowance = int(np.clip(_WORK / (work + 10 * size), 60, 100_000))
        self.is_long = program.length > _LONG
        self.differentiable = program.length <= _MOST_DIFFERENTIATED and not program.is_stateful
        # On so little arithmetic, optimising the code takes longer than running it.
        self._options = _UNFUSED if program.length > _MOST_FUSED else _HASTY if work < 1000 else None

        def value(consts: tuple[Any, ...], x: Any, walker: Walker | None = None) -> Any:
            return (walker or Walker()).run(Traced(program.jaxpr, consts), [x])[0]

        def bend(consts: tuple[Any, ...], x: Any, v: Any) -> Any:
            return jax.jvp(jax.grad(lambda z: value(consts, z)), (x,), (v,))[1]

        def switch(consts: tuple[Any, ...], x: Any, choice: Any) -> Any:
            value(consts, x, walker := _Switches())
            arrays = [jnp.ravel(u).astype(float) for u in walker.found if isinstance(u, jax.core.Tracer)]
            arrays = arrays[:: len(arrays) // _MOST_SWITCHES + 1] or [x]
            entries = jnp.stack([u[(choice[1] * len(u)).astype(int)] for u in arrays])
            return entries[(choice[0] * len(arrays)).astype(int)]

        def switch_and_normal(consts: tuple[Any, ...], x: Any, choice: Any) -> Any:
            height, normal = jax.value_and_grad(switch, argnums=1)(consts, x, choice)
            return jnp.append(normal, height)

        self.values = self._batched(value, self._batch)
        self.hessian_products = self._batched(bend, max(2, min(self._batch // 4, self.allowance // 400)))
        self.switches = self._batched(switch_and_normal, max(2, self._batch // 8))
        self._disturbed = self._batched(
            lambda consts, noise, x: value(consts, x, Disturbed(*noise)), max(2, self._batch // 8)
        )

    def disturbed_values(self, points: np.ndarray, runs: int) -> np.ndarray:
        """One row of values for each run with different rounding."""
        return np.array([self._disturbed(points, shared=[(row, 0 * row)]) for row in self._noise(runs)])

    def values_with_other_constants(self, points: np.ndarray, runs: int) -> np.ndarray:
        """One row for each run in which constants of single precision are rounded differently."""
        return np.array([self._disturbed(points, shared=[(0 * row, row)]) for row in self._noise(runs)])

    def _noise(self, runs: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, (runs, self._largest + OFFSETS))

    def _batched(self, fn: Callable[..., Any], batch: int) -> Callable[..., np.ndarray]:
        """`fn(consts, *shared, *row)` for each row. Every call has one shape, so a probe compiles once."""

        @partial(jax.jit, compiler_options=self._options)
        def compiled(shared: list[Any], *arrays: Any) -> Any:
            with suppress(NotImplementedError):  # A callback has no batching rule.
                if self._is_batched:
                    return jax.vmap(partial(fn, *shared))(*arrays)
            return jax.lax.map(lambda row: fn(*shared, *row), arrays)

        def call(*arrays: np.ndarray, shared: Sequence[Any] = ()) -> np.ndarray:
            count, results = len(arrays[0]), []
            for start in range(0, count, batch):
                rows = np.minimum(np.arange(start, start + batch), count - 1)
                results.append(compiled([self._consts, *shared], *(array[rows] for array in arrays)))
            return np.concatenate(results)[:count]

        return call
