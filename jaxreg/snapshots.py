"""Keep a user's function as it is at the time of a fit.

A Python function looks up its globals and closed-over variables at each call, so the lambdas of one loop
all see its last value. A snapshot is a pickle, by value, of the function and of what it refers to.
"""

import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxreg.runtime import uncommitted

# Larger arrays and lists are data, not settings, and a copy at every fit would cost time and memory.
_MOST_ENTRIES = 100_000
# Bytecode from another version of Python crashes the interpreter that runs it.
_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


class FunctionLostError(ValueError):
    """A pickled function cannot be run here."""


def snapshot(function: Any) -> Any:
    """A callable that later changes to the function's variables do not reach, and that plain pickle takes.

    None, a snapshot, and a library's named function come back as they are.
    """
    if function is None or isinstance(function, Snapshot | np.ufunc) or _is_importable(function):
        return function
    return Snapshot(function)


class Snapshot:
    """A function with its variables as they were. Snapshots of equal code and variables are equal.

    Classes, modules and large arrays are shared with the original, so changes to those do show. So does any
    change to a function that cannot be pickled, such as one that holds a lock. JAX arrays are freed
    from their devices.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = getattr(function, "__name__", "custom")
        self.original = function
        self._shared: list[Any] = []
        self._pickle: bytes | None
        try:
            self._pickle = _dumps(function, self._shared)
        except Exception:  # An object's own pickling code may raise anything.
            self._pickle, self._shared = None, [function]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._copy(*args, **keywords)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._pickle)

    def __deepcopy__(self, memo: Any) -> "Snapshot":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            by_name = pickle.dumps(self.original)
        except (pickle.PicklingError, AttributeError, TypeError):
            by_name = None
        return _unpickled, (self.__name__, _PYTHON, cloudpickle.dumps(self._copy), by_name)

    @property
    def _key(self) -> Hashable:
        return self._pickle, *map(id, self._shared)

    @cached_property
    def _copy(self) -> Callable[..., Any]:
        if self._pickle is None:
            return self.original
        return _Unpickler(self._pickle, self._shared).load()


class Lost(Snapshot):
    """Stands for a function that could not be restored, and says why when it is called."""

    def __init__(self, name: str, message: str) -> None:
        self.__name__, self.message = name, message
        self._pickle, self._shared = message.encode(), []

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise FunctionLostError(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lost, (self.__name__, self.message)


def _unpickled(name: str, python: str, by_value: bytes, by_name: bytes | None) -> Any:
    """The function from its bytecode if this Python can run that, or else by importing it."""
    same_python = python == _PYTHON
    cause = f"it was pickled by {python}, and this is {_PYTHON}"
    for candidate in filter(None, [by_value if same_python else None, by_name]):
        try:
            with jax.enable_x64(True):  # Otherwise JAX rounds its float64 arrays as they are read.
                return snapshot(pickle.loads(candidate))
        except Exception as error:
            cause = f"reading it raised {error!r}" if same_python else cause
    advice = "Open the pickle where it was made, or move the fit with save and jaxreg.load."
    return Lost(name, f"Your function {name!r} cannot be restored: {cause}. {advice}")


def _dumps(function: Callable[..., Any], shared: list[Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, shared).dump(function)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Takes all of the user's functions by value, and appends to `shared` what it need not copy."""

    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self.shared = shared

    def persistent_id(self, value: Any) -> int | None:
        if not _is_shared(value):
            return None
        self.shared.append(value)
        return len(self.shared) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not _is_in_library(value.__code__.co_filename):
            # cloudpickle takes a function by name if its module has it, and no module has this twin.
            twin = FunctionType(value.__code__, value.__globals__, None, None, value.__closure__)
            for name in ("__name__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"):
                setattr(twin, name, getattr(value, name))
            value = twin
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.shared = shared

    def persistent_load(self, index: int) -> Any:
        return uncommitted(self.shared[index])


def _is_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > _MOST_ENTRIES
    if isinstance(value, list):
        return len(value) > _MOST_ENTRIES
    if callable(value) and _is_importable(value):
        return True
    # JAX's arrays and our own results never change. Unpickling a class would overwrite the original.
    return isinstance(value, type | ModuleType | jax.Array) or type(value).__module__.startswith("jaxreg.")


def _is_importable(function: Any) -> bool:
    """Whether a library has the function under its own name, so that a pickle needs only that."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    named = getattr(module, getattr(function, "__qualname__", ""), None)
    return named is function and _is_in_library(getattr(module, "__file__", None) or "")


@cache
def _is_in_library(path: str) -> bool:
    ours = __file__.removesuffix("snapshots.py")
    installed = "site-packages" in path or "dist-packages" in path
    return installed or path.startswith((ours, sysconfig.get_path("stdlib"), "<frozen"))
