"""Compile users' functions once per meaning.

`jax.jit` keys its cache on a function's identity. A fresh lambda then compiles again, and a function that
reads a changed global goes stale. Here a function is traced anew on each use, and its jaxpr is the key.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.extend import core

_CACHE_SIZE = 128
# Blocks already run one to a core, so XLA's own threads would only get in their way.
_BLOCK_OPTIONS: Any = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
_lock = threading.RLock()
_compile_seconds = [0.0]
_single: WeakValueDictionary[int, Any] = WeakValueDictionary()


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
        return _has_custom_vjp(self.jaxpr)

    def __call__(self, constants: Any, *args: Any) -> Any:
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(args)))


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, tuple[Any, ...]]:
    """`fn` as it behaves now on arguments shaped like `args`, and the arrays that it closes over."""
    with _counted():
        closed, shapes = fresh_jaxpr(fn, *args)
        key = _jaxpr_key(closed.jaxpr)
    return Program(hash(key), key, closed.jaxpr, jax.tree.structure(shapes)), tuple(closed.consts)


def fresh_jaxpr(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """`jax.make_jaxpr` with the result's shapes, on the arrays that `fn` closes over as they really are.

    Once a 32-bit `jit` has closed over a float64 NumPy array, JAX hands out its rounded copy in 64-bit mode
    too. Only clearing JAX's caches tells such a copy from a true float32 array, which is then remembered.
    """

    def attempt() -> tuple[Any, Any]:
        return jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)

    closed, shapes = attempt()
    if jax.enable_x64.value and any(id(array) not in _single for array in _float32_arrays(closed)):
        del closed
        jax.clear_caches()
        closed, shapes = attempt()
        _single.update((id(array), array) for array in _float32_arrays(closed))
    return closed, shapes


def _float32_arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray) and value.dtype == np.float32:
        yield value.base if isinstance(value.base, np.ndarray) else value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _float32_arrays(item)
    elif isinstance(value, core.ClosedJaxpr):
        yield from _float32_arrays([value.consts, *(list(eqn.params.values()) for eqn in value.jaxpr.eqns)])


def compiled(fn: Callable[..., Any], *args: Any, device: Any = None) -> Callable[..., Any]:
    """The executable of a `Program` or a module-level function, for arguments shaped like `args`.

    `device` is the CPU, for a kernel on host blocks; by default it is JAX's own choice.
    """
    leaves, tree = jax.tree.flatten(args)
    shapes: Any = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    with _lock:
        return _compile(fn, tree, shapes, device)


def specialised(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn` compiled for what it computes now, so that a fresh but equal closure costs no compile."""
    program, constants = trace(fn, *args)
    constants = jax.device_put(constants)
    executable = compiled(program, constants, jax.tree.leaves(args))
    return lambda *args: executable(constants, jax.tree.leaves(args))


def compile_seconds() -> float:
    """The time that this process has spent here on tracing and compiling."""
    return _compile_seconds[0]


@lru_cache(_CACHE_SIZE)
def _compile(fn: Callable[..., Any], tree: Any, shapes: tuple[Any, ...], device: Any) -> Callable[..., Any]:
    args = tree.unflatten(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes)
    # JAX's own caches hold a function weakly, so a throwaway wrapper lets eviction free the executable.
    with _counted(), jax.default_device(device) if device else nullcontext():
        return jax.jit(partial(fn)).lower(*args).compile(_BLOCK_OPTIONS if device else None)


@contextmanager
def _counted() -> Iterator[None]:
    started = time.perf_counter()
    yield
    _compile_seconds[0] += time.perf_counter() - started


def _has_custom_vjp(jaxpr: Any) -> bool:
    own = any(eqn.primitive.name.startswith("custom_vjp") for eqn in jaxpr.eqns)
    return own or any(map(_has_custom_vjp, core.subjaxprs(jaxpr)))


def _jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _value_key(np.asarray(var.val))
        return numbers.setdefault(var, len(numbers))

    inputs = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (eqn.primitive, _params_key(eqn), *map(name, eqn.invars), *map(name, eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _params_key(eqn: Any) -> Hashable:
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        # The derivative rules are fresh closures at every trace; the values identify the function.
        return _value_key(eqn.params["call_jaxpr"])
    return tuple((name, _value_key(value)) for name, value in eqn.params.items())


def _value_key(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _jaxpr_key(value.jaxpr), tuple(_value_key(np.asarray(const)) for const in value.consts)
    if isinstance(value, core.Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(map(_value_key, value))
    return value
