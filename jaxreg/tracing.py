"""Compile users' functions once per meaning.

`jax.jit` keys its cache on a function's identity. A fresh lambda then compiles again, and a function that
reads a changed global goes stale. Here a function is traced anew on each use, and its jaxpr is the key.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg.backend import cast, is_traced
from jaxreg.closures import all_equations, inner_constants
from jaxreg.closures import fresh_jaxpr as fresh_jaxpr
from jaxreg.runtime import is_committed, require_xla, uncommitted, without_mesh
from jaxreg.snapshots import Snapshot

_CACHE_SIZE = 128
# Blocks already run one to a core, so XLA's own threads would only get in their way.
_BLOCK_OPTIONS: Any = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
# A solver's loop is many small kernels. Under these they compile in up to half the time, and run as fast.
_QUICK_OPTIONS: Any = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    _QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False
# These change what a function compiles to, so they are part of the key.
_SETTINGS = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)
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
        return any(eqn.primitive.name.startswith("custom_vjp") for eqn in all_equations(self.jaxpr))

    def __call__(self, constants: Any, *args: Any) -> Any:
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(args)))


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, tuple[Any, ...]]:
    """`fn` as it behaves now on arguments shaped like `args`, and the arrays that it closes over.

    Its derivatives in the first argument are part of how it behaves.
    """
    program, constants = _values(fn, *args)
    equations = list(all_equations(program.jaxpr))
    if any(map(is_committed, chain(constants, *inner_constants(equations)))):
        # A sharding is part of an array's type, and so of the jaxpr. A snapshot has the arrays without it.
        program, constants = _values(Snapshot(fn), *args)
        constants, equations = tuple(map(uncommitted, constants)), list(all_equations(program.jaxpr))
    rules = tuple(tuple(eqn.params.values()) for eqn in equations if _has_rule(eqn))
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


def compiled(
    fn: Callable[..., Any], *args: Any, device: Any = None, is_quick: bool = False
) -> Callable[..., Any]:
    """The executable of a `Program` or a module-level function, for arguments like `args`.

    `device` is the CPU, for a kernel on host blocks; by default it is JAX's own choice.
    """
    require_xla()
    leaves, tree = jax.tree.flatten(args)
    types = tuple(map(_leaf_type, leaves))
    with _lock, without_mesh() if device else nullcontext():
        settings = (*(setting.value for setting in _SETTINGS), _mesh())
        return _compile(fn, tree, types, device, is_quick, settings)


def compiled_quickly(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`compiled`, for code whose first call matters most."""
    return compiled(fn, *args, is_quick=jax.default_backend() == "cpu")


def specialized(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn` compiled for what it computes now, so that a fresh but equal closure costs no compile."""
    require_xla()
    program, constants = _values(fn, *args)
    if is_traced(constants):
        raise TypeError(
            "A function or optimiser reads a traced value, but this call compiles its own code and cannot "
            "run under jit, vmap or grad. jaxreg.solve and jaxreg.minimize can."
        )
    # Explicit axes are part of the jaxpr. On any others, XLA could shard the results that we feed back.
    constants = jax.device_put([c if _has_explicit_axes(c) else uncommitted(c) for c in constants])
    executable = compiled(program, constants, jax.tree.leaves(args))
    return lambda *args: executable(constants, jax.tree.leaves(args))


def compile_seconds() -> float:
    """The time that this process has spent here on tracing and compiling."""
    return _compile_seconds[0]


def running_seconds() -> float:
    """A clock that stands still during that time."""
    return time.perf_counter() - compile_seconds()


@lru_cache(_CACHE_SIZE)
def _compile(
    fn: Callable[..., Any], tree: Any, types: Any, device: Any, is_quick: bool, _settings: Hashable
) -> Any:
    args = tree.unflatten(jax.ShapeDtypeStruct(shape, dtype, sharding=place) for shape, dtype, place in types)
    # JAX's own caches hold a function weakly, so a throwaway wrapper lets eviction free the executable.
    with _counted(), jax.default_device(device) if device else nullcontext():
        options = _BLOCK_OPTIONS if device else _QUICK_OPTIONS if is_quick else None
        return jax.jit(partial(fn)).lower(*args).compile(options)


def _leaf_type(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, None
    return np.shape(leaf), getattr(leaf, "dtype", type(leaf)), leaf.sharding if is_committed(leaf) else None


def _mesh() -> Hashable:
    """The mesh that the caller has set, with its devices."""
    return None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()


def _has_explicit_axes(constant: Any) -> bool:
    return is_committed(constant) and bool(jax.typeof(constant).sharding.mesh.explicit_axes)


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
