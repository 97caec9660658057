"""`Differentiable`: a traced function of a vector, with a gradient and Hessian products whatever it holds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache, partial
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxreg.backend import Array, Product, Scalar, epsilon
from jaxreg.jaxprs import Traced
from jaxreg.objectives import rewriting
from jaxreg.tracing import Program

_CACHE_SIZE = 128


class Mode(Enum):
    """Which of JAX's two kinds of autodiff pass through a function."""

    BOTH = "both"
    FORWARD = "forward only, as through a while_loop"
    REVERSE = "reverse only, as through a solver of ODEs"


class Smooth(Protocol):
    """A pytree that stands for a scalar function of a vector. Equal structures share compiled code."""

    def __call__(self, point: Array) -> Array: ...

    def guarded(self, among: frozenset[str] = rewriting.SINGULAR) -> Self: ...

    @property
    def primitives(self) -> frozenset[str]: ...

    @property
    def footprint(self) -> int: ...

    @property
    def is_reverse_only(self) -> bool: ...

    @property
    def is_forward_only(self) -> bool: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Differentiable:
    """Its leaves are the arrays that the function closed over."""

    program: Program = field(metadata={"static": True})
    constants: tuple[Array, ...]
    guards: frozenset[str] = field(default=frozenset(), metadata={"static": True})

    def __call__(self, point: Array) -> Array:
        def plain(point: Array, constants: Any) -> Array:
            if not self.guards:
                return self.program(constants, point)
            return rewriting.guarded(partial(self.program, constants), point, self.guards)

        if self.is_forward_only:
            return transposable(plain)(point, self.constants)
        return plain(point, self.constants)

    def guarded(self, among: frozenset[str] = rewriting.SINGULAR) -> "Differentiable":
        """The same values, with derivatives that pass by infinite intermediate values and slopes."""
        return replace(self, guards=among & self.primitives)

    @property
    def primitives(self) -> frozenset[str]:
        """The names of the operations that it is made of."""
        return _primitives(self.program)

    @property
    def footprint(self) -> int:
        """The size of its largest array."""
        return Traced(self.program.jaxpr).footprint()[0]

    @property
    def is_reverse_only(self) -> bool:
        return _mode(self.program) is Mode.REVERSE

    @property
    def is_forward_only(self) -> bool:
        return _mode(self.program) is Mode.FORWARD


def linearized(
    function: Smooth, point: Array, box: tuple[Array, Array], least_sizes: Array
) -> tuple[Scalar, Array, Product]:
    """The value, the gradient, and the Hessian's product with any vector. Only for use in a trace.

    Without forward mode, a product is a difference of gradients, which stays within the `box`. Its step is a
    share of the parameters, or of `least_sizes` near zero.
    """
    if not function.is_reverse_only:
        gradient, times, value = jax.linearize(
            lambda point: jax.value_and_grad(function)(point)[::-1], point, has_aux=True
        )
        return value, gradient, times

    def by_differences(vector: Array) -> Array:
        length = abs(vector / jnp.maximum(abs(point), least_sizes)).max()
        step = epsilon(point) ** (1 / 3) / jnp.where(length > 0, length, 1)
        center = jnp.clip(point, box[0] + abs(step * vector), box[1] - abs(step * vector))
        ends = jnp.clip(jnp.stack([center + step * vector, center - step * vector]), *box)
        ahead, behind = jax.lax.map(jax.grad(function), ends)
        return (ahead - behind) / (2 * step)

    return *jax.value_and_grad(function)(point), by_differences


def transposable(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, whose derivative is a Jacobian taken in forward mode, so that reverse mode can use it too."""
    wrapped = jax.custom_jvp(fn)

    @partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        leaves, tree = jax.tree.flatten(primals)
        dots = jax.tree.leaves(tangents, is_leaf=lambda dot: isinstance(dot, SymbolicZero))
        moving = {i: leaves[i] for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}

        def of_moving(moving: dict[int, Array]) -> Array:
            return fn(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | moving).values()))

        jacobians = jax.jacfwd(of_moving)(moving)
        return wrapped(*primals), sum(jnp.tensordot(jacobians[i], dots[i], dots[i].ndim) for i in moving)

    return wrapped


@lru_cache(_CACHE_SIZE)
def _primitives(program: Program) -> frozenset[str]:
    return rewriting.primitives(program.jaxpr)


@lru_cache(_CACHE_SIZE)
def _mode(program: Program) -> Mode:
    """JAX has no way to ask, but for trying."""
    if not (program.reverse_only or "while" in _primitives(program)):
        return Mode.BOTH

    def gradient(constants: Any, point: Array) -> Array:
        return jax.grad(lambda point: program(constants, point).sum())(point)

    def product(constants: Any, point: Array) -> Array:
        return jax.jvp(partial(gradient, constants), (point,), (point,))[1]

    variables = program.jaxpr.constvars, program.jaxpr.invars
    constants, (point,) = (
        [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in own] for own in variables
    )
    try:
        jax.jit(product).lower(constants, point)
    except (TypeError, ValueError):
        return Mode.REVERSE if program.reverse_only else Mode.FORWARD
    return Mode.BOTH
