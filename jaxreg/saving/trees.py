"""A pytree of arrays as plain values, and back."""

from collections import namedtuple
from typing import Any

import numpy as np

from jaxreg.saving.schema import check, conform

_DTYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}


def to_record(name: str, tree: Any) -> dict[str, Any] | None:
    """`name` says what the tree is, should it hold a class that no file can."""
    if tree is None:
        return None
    if isinstance(tree, np.ndarray | np.generic):
        return {"array": tree.ravel().tolist(), "shape": tree.shape, "dtype": _DTYPES[tree.dtype.kind]}
    if type(tree) is dict and all(isinstance(key, str | int) for key in tree):
        return {"dict": [(key, to_record(name, part)) for key, part in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [to_record(name, part) for part in tree]}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"tuple": [to_record(name, part) for part in tree], "fields": tree._fields}
    raise TypeError(
        f"Cannot save {name}: it holds a {type(tree).__name__}, and a file holds only arrays, lists, tuples "
        "and dicts by name or number. Pickle the fit instead."
    )


def from_record(record: Any, place: str) -> Any:
    """A named tuple comes back with its fields, and without the methods of its class."""
    if record is None:
        return None
    conform(record, {"dict?": [(str | int, object)], "list?": list, "tuple?": list, "fields?": [str]}, place)
    if "dict" in record:
        return {key: from_record(part, f"{place}.{key}") for key, part in record["dict"]}
    if "list" in record:
        return [from_record(part, place) for part in record["list"]]
    if "tuple" not in record:
        return _array(record, place)
    parts = [from_record(part, place) for part in record["tuple"]]
    return namedtuple("Fields", record["fields"])(*parts) if "fields" in record else tuple(parts)


def _array(record: dict[str, Any], place: str) -> Any:
    conform(record, {"array": [int | float], "shape": [int], "dtype": str}, place)
    check(record["dtype"] in _DTYPES.values(), f"{place} has an unknown dtype")
    check(len(record["array"]) == np.prod(record["shape"]), f"{place} does not fill its shape")
    return np.array(record["array"], record["dtype"]).reshape(record["shape"])[()]
