"""Compile users' functions once per meaning.

`jax.jit` keys its cache on a function's identity. A fresh lambda then compiles again, and a function that
reads a changed global goes stale. Here a function is traced anew on each use, and its jaxpr is the key.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg.backend import cast

_CACHE_SIZE = 128
# Blocks already run one to a core, so XLA's own threads would only get in their way.
_BLOCK_OPTIONS: Any = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
# These change what a function compiles to, so they are part of the key.
_SETTINGS = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)
_NARROW = (np.float32, np.int32, np.uint32, np.complex64)
_lock = threading.RLock()
_compile_seconds = [0.0]


@dataclass(frozen=True)
class Program:
    """A traced function without its constants, equal to any other that computes the same thing."""

    digest: int
    key: Hashable = field(hash=False, repr=False)
    jaxpr: Any = field(compare=False, repr=False)
    outputs: Any = field(repr=False)

    @cached_property
    def reverse_only(self) -> bool:
        """Whether it holds a `custom_vjp`, which forward-mode autodiff cannot pass."""
        return any(eqn.primitive.name.startswith("custom_vjp") for eqn in _equations(self.jaxpr))

    def __call__(self, constants: Any, *args: Any) -> Any:
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(args)))


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, tuple[Any, ...]]:
    """`fn` as it behaves now on arguments shaped like `args`, and the arrays that it closes over.

    Its derivatives in the first argument are part of how it behaves.
    """
    program, constants = _values(fn, *args)
    rules = tuple(tuple(eqn.params.values()) for eqn in _equations(program.jaxpr) if _has_rule(eqn))
    if rules:
        program = replace(program, key=(program.key, _derivative(program, _hashable(rules))))
    return program, constants


def trace_loss(
    loss: Callable[..., Any], prediction: Any, target: Any, *parameters: Any
) -> tuple[Program, tuple[Any, ...]]:
    """`trace` for a loss on one row, whose value takes the prediction's dtype."""

    def one_row(p: Any, y: Any, *parameters: Any) -> Any:
        value = jnp.asarray(loss(p, y, *cast(parameters, prediction.dtype)))
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"loss must return one real number per row, but for one row it returned {value.dtype} "
                f"of shape {value.shape}. Per-row factors belong in weights=."
            )
        return value.astype(prediction.dtype)

    try:
        program, constants = trace(one_row, prediction, target, *parameters)
    except (TypeError, IndexError, ValueError) as error:
        error.add_note("loss(prediction, target) must work row by row, with jax.numpy and jnp.where.")
        raise
    # A fit outlives this moment, and the user may write to these arrays later.
    return program, tuple(np.array(c) if isinstance(c, np.ndarray) else c for c in constants)


def fresh_jaxpr(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """`jax.make_jaxpr` with the result's shapes, on the arrays that `fn` closes over as they really are.

    JAX converts a NumPy array once, and reuses the result in both 32-bit and 64-bit mode for as long as any
    jaxpr holds it. So the user's traces could round ours, and ours could break the user's next `jit`.
    """

    def attempt() -> tuple[Any, Any]:
        return jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)

    closed, shapes = attempt()
    if jax.enable_x64.value and any(_is_rounded(c) for held in _constants(closed) for c in held):
        # The original is out of reach, and the jaxpr that holds its copy may be in any of JAX's caches.
        del closed
        jax.clear_caches()
        closed, shapes = attempt()
    for held in _constants(closed):
        held[:] = [np.asarray(c).view(type(c)) if isinstance(c, np.ndarray) else c for c in held]
    return closed, shapes


def compiled(fn: Callable[..., Any], *args: Any, device: Any = None) -> Callable[..., Any]:
    """The executable of a `Program` or a module-level function, for arguments shaped like `args`.

    `device` is the CPU, for a kernel on host blocks; by default it is JAX's own choice.
    """
    leaves, tree = jax.tree.flatten(args)
    shapes: Any = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    with _lock:
        return _compile(fn, tree, shapes, device, tuple([setting.value for setting in _SETTINGS]))


def specialised(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn` compiled for what it computes now, so that a fresh but equal closure costs no compile."""
    program, constants = _values(fn, *args)
    constants = jax.device_put(constants)
    executable = compiled(program, constants, jax.tree.leaves(args))
    return lambda *args: executable(constants, jax.tree.leaves(args))


def compile_seconds() -> float:
    """The time that this process has spent here on tracing and compiling."""
    return _compile_seconds[0]


@lru_cache(_CACHE_SIZE)
def _compile(fn: Callable[..., Any], tree: Any, shapes: Any, device: Any, _settings: Hashable) -> Any:
    args = tree.unflatten(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes)
    # JAX's own caches hold a function weakly, so a throwaway wrapper lets eviction free the executable.
    with _counted(), jax.default_device(device) if device else nullcontext():
        return jax.jit(partial(fn)).lower(*args).compile(_BLOCK_OPTIONS if device else None)


@contextmanager
def _counted() -> Iterator[None]:
    started = time.perf_counter()
    yield
    _compile_seconds[0] += time.perf_counter() - started


def _values(fn: Callable[..., Any], *args: Any) -> tuple[Program, tuple[Any, ...]]:
    """`trace` for a function that will not be differentiated."""
    with _counted():
        closed, shapes = fresh_jaxpr(fn, *args)
        key = _jaxpr_key(closed.jaxpr)
    return Program(hash(key), key, closed.jaxpr, jax.tree.structure(shapes)), tuple(closed.consts)


@lru_cache(_CACHE_SIZE)
def _derivative(program: Program, _rules: Hashable) -> Hashable:
    """A key for what a program's derivative computes. Rules that JAX has cached are traced only once."""

    def derivative(constants: Any, point: Any, *rest: Any) -> Any:
        def at(point: Any) -> Any:
            return program(constants, point, *rest)

        if not program.reverse_only:
            return jax.jvp(at, (point,), (point,))
        value, pull_back = jax.vjp(at, point)
        return pull_back(value)

    def shapes(variables: Any) -> list[Any]:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables]

    derived, own = _values(derivative, shapes(program.jaxpr.constvars), *shapes(program.jaxpr.invars))
    return derived.key, tuple(map(_array_key, own))


def _has_rule(eqn: Any) -> bool:
    return bool(eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")))


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for body in core.subjaxprs(jaxpr):
        yield from _equations(body)


def _constants(closed: Any) -> list[list[Any]]:
    """The lists in which a jaxpr and those inside it hold their constants."""
    params = (value for eqn in _equations(closed.jaxpr) for value in eqn.params.values())
    parts = (part for value in params for part in (value if isinstance(value, tuple) else (value,)))
    return [part.consts for part in (closed, *parts) if isinstance(part, core.ClosedJaxpr) and part.consts]


def _is_rounded(constant: Any) -> bool:
    """Whether this views a copy that JAX made. An array that it was given is a weak key of its cache."""
    base = constant.base if isinstance(constant, np.ndarray) and constant.dtype in _NARROW else None
    return isinstance(base, np.ndarray) and base.flags.owndata and not weakref.getweakrefcount(base)


def _jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _array_key(var.val)
        return numbers.setdefault(var, len(numbers))

    inputs = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (eqn.primitive, params_key(eqn), *map(name, eqn.invars), *map(name, eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def params_key(eqn: Any) -> Hashable:
    """A key for what an equation does to its operands."""
    if _has_rule(eqn):
        # The rules are fresh closures at every trace, so `trace` keys them apart.
        return _value_key(eqn.params["call_jaxpr"])
    return tuple((name, _value_key(value)) for name, value in eqn.params.items())


def _value_key(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _jaxpr_key(value.jaxpr), tuple(map(_array_key, value.consts))
    if isinstance(value, core.Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, np.ndarray):
        return _array_key(value)
    if isinstance(value, tuple | list):
        return tuple(map(_value_key, value))
    return _hashable(value)


def _hashable(value: Any) -> Hashable:
    """The value itself, or else a key that equals no other: what cannot be hashed may since have changed."""
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _array_key(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()  # Its value is not known, so it equals nothing.
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.shape, array.dtype, array.tobytes()
