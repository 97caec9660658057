"""The state of JAX in which work on the host runs, whatever the caller has set."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

# The settings that would stop our own programs, with the values that they need.
_NEEDED = (
    (jax.enable_x64, True),
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),  # A solver's trial may overflow, and is then rejected.
    (jax.debug_infs, False),
)


class _Fork:
    """XLA's threads are not copied to a forked child, which would wait on them for ever."""

    lost_xla = False


@contextmanager
def own_settings() -> Iterator[None]:
    """64-bit mode, with `jit` on. The caller's settings come back afterwards."""
    with ExitStack() as stack:
        for setting, value in _NEEDED:
            if setting.value != value:
                stack.enter_context(setting(value))
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            stack.enter_context(jax.disable_jit(False))
        yield


def using_xla() -> AbstractContextManager[None]:
    """`own_settings`, for work that computes with JAX and does not only trace."""
    require_xla()
    return own_settings()


def require_xla() -> None:
    """Raise where XLA would hang. Call it before the first operation on a JAX array."""
    if _Fork.lost_xla:
        raise RuntimeError(
            "This call needs XLA, which cannot run in a process that was forked after JAX had started. "
            'Start the workers with spawn, as in multiprocessing.get_context("spawn"), or use joblib.'
        )


def host_device() -> Any:
    """JAX's CPU device; None if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def without_mesh() -> Any:
    """A context that sets the caller's mesh aside, so that what is traced or compiled suits one device."""
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    try:
        return jax.set_mesh(None)
    except ValueError:  # Inside a caller's trace, only the abstract mesh may change.
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def is_committed(value: Any) -> bool:
    """Whether this is a JAX array that is tied to its devices, as a sharded one is."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.committed


def uncommitted(value: Any) -> Any:
    """A committed array as one that can go to any device; anything else as it is."""
    if not is_committed(value):
        return value
    require_xla()
    with jax.enable_x64(True), without_mesh(), jax.ensure_compile_time_eval():
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = uncommitted(jax.random.key_data(value))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        return jax.device_put(np.asarray(value))


def _has_xla_started() -> bool:
    """JAX has no public way to ask, but once it has started it refuses another count of CPU devices."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", max(count, 0) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _note_fork() -> None:
    _Fork.lost_xla = _has_xla_started()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_note_fork)
