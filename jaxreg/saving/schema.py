"""What each value of a saved fit may be, and the check of a record against that.

A schema is a type; a dict of schemas, whose keys may end in `?`, and in which `...` stands for any other key;
a list of one schema for all items; a tuple of one for each; or a function that raises a `FormatError`.
"""

from collections.abc import Callable
from types import UnionType
from typing import Any

import numpy as np

from jaxreg.features.recipes import MAX_COLUMNS, MAX_SPLINE_DEGREE

_Check = Callable[[Any, str], None]


class FormatError(ValueError):
    """A record is not one that `save` could have written."""


def check(condition: Any, fault: str) -> None:
    if not condition:
        raise FormatError(fault)


def conform(value: Any, schema: Any, place: str = "") -> None:
    """Raise, naming the place, unless the value is as the schema says."""
    if isinstance(schema, type | UnionType):
        check(isinstance(value, schema), f"{place} should be {getattr(schema, '__name__', schema)}")
    elif isinstance(schema, dict):
        conform(value, dict, place)
        for key in schema:
            check(key is ... or key[-1] == "?" or key in value, f"{place or 'it'} lacks {key!r}")
        for key, item in value.items():
            own = schema.get(key, schema.get(f"{key}?", schema.get(..., object)))
            conform(item, own, f"{place}.{key}".lstrip("."))
    elif isinstance(schema, list | tuple):
        check(isinstance(value, list | tuple), f"{place} should be a list")
        schemas = schema * len(value) if isinstance(schema, list) else schema
        check(len(value) == len(schemas), f"{place} should have {len(schemas)} entries")
        for i, (item, own) in enumerate(zip(value, schemas, strict=True)):
            conform(item, own, f"{place}[{i}]")
    else:
        schema(value, place)


def shaped(values: Any, name: str, *shape: int) -> np.ndarray:
    array = np.array(values, np.float64)
    check(array.shape == shape, f"{name} has shape {array.shape}, not {shape}")
    return array


def _numbers(*axes: int, finite: bool = True, above: float | None = None) -> _Check:
    """An array with one of these numbers of axes; with none of them, a number."""

    def conforms(value: Any, place: str) -> None:
        array = np.array(value)
        what = "hold numbers" if axes else "be a number"
        check(array.dtype.kind in "fi" and array.ndim in (axes or (0,)), f"{place} should {what}")
        check(not finite or np.isfinite(array).all(), f"{place} should be finite")
        check(above is None or np.all(array > above), f"{place} should be above {above}")

    return conforms


def _whole(least: int = 0, most: int = 2**63 - 1) -> _Check:
    return lambda value, place: check(
        type(value) is int and least <= value <= most,
        f"{place} should be a whole number from {least} to {most}",
    )


def _unless(kind: Any, schema: Any) -> _Check:
    """The schema, or else a value of this type."""
    return lambda value, place: None if isinstance(value, kind) else conform(value, schema, place)


def _optional(schema: Any) -> _Check:
    return _unless(type(None), schema)


def _knots(value: Any, place: str) -> None:
    _numbers(1)(value, place)
    check(len(value) > 1 and np.all(np.diff(value) > 0), f"{place} should rise")


def _labels(value: Any, place: str) -> None:
    """As `[_LABEL]`, which would take seconds on a million."""
    conform(value, list | tuple, place)
    check(set(map(type, value)) <= {str, int, float, bool}, f"{place} should hold labels")


def _derived(value: Any, place: str) -> None:
    conform(value, {"argument": _MONOMIAL}, place)
    spline = {"knots": _knots, "degree": _whole(0, MAX_SPLINE_DEGREE), "skip": _whole(0, 1)}
    own = {"own": str, "probes": _numbers(1, finite=False), "values": _numbers(1, finite=False)}
    conform(
        value,
        {"spline": spline} if "spline" in value else {"function": str} if "function" in value else own,
        place,
    )


def _span(value: Any, place: str) -> None:
    one = {"center": _numbers(1), "scale": _numbers(1, above=0), "null": _numbers(1, 2), "tolerance": _REAL}
    is_ragged = isinstance(value, dict) and "parts" in value
    conform(value, {"parts": [one], "units": _numbers(1, above=0)} if is_ragged else one, place)


_REAL, _LABEL = _numbers(finite=False), str | int | float
_MONOMIAL = [(_whole(), _whole(1, MAX_COLUMNS))]
_LEARNED = {
    "kind": str,
    "knots?": _knots,
    "coefficients?": _numbers(2),
    "roughness?": _numbers(1),
    "spread?": _numbers(above=0),
    "steps?": [(_numbers(), _numbers(above=0))],
    ...: _numbers(),
}
_FACTOR = {
    "name": str,
    "is_expression": bool,
    "levels": _optional([_LABEL]),
    "width": _optional(_whole(0, MAX_COLUMNS)),
    "is_flag": bool,
    "learned": [_LEARNED],
    "bitwise?": bool,
}
_EXPANSION = {
    "names": [str],
    "terms": [_MONOMIAL],
    "derived": [_derived],
    "nodes": [(_whole(), [(_numbers(), _numbers(above=0))])],
    "ridge?": _numbers(1),
}
_COVARIANCE = {
    "root": _numbers(1, 2),
    "label": str,
    "dof": _numbers(finite=False, above=0),
    "residual_dof": _numbers(),
    "dispersion": _REAL,
    "n_groups": _optional(_whole(2)),
    "support?": _optional({"variance": _numbers(1), "retained": _numbers(1), "dof": _numbers(1, above=0)}),
    "unmeasured?": [_whole()],
    "bias?": _optional(_numbers(1)),
    "cause?": str,
    "correction?": _optional(_numbers(1)),
    "components?": [{"root": _numbers(2), "dof": _numbers(above=0)}],
}
_RESULTS = {
    "span?": _span,
    "goodness?": {"r2": _REAL, "constant": bool, "n_free": _optional(_numbers(above=-1))}
    | dict.fromkeys(("deviance", "pseudo_r2", "log_likelihood"), _optional(_REAL)),
    "noise?": _numbers(1),
    "weighting?": {"column": str | None, "typical_dispersion": _REAL, "targets": str}
    | {"power": _REAL, "noise": _optional(_numbers(1))},
    ...: _COVARIANCE,
}

PLAIN: dict[str, Any] = {
    "value": _REAL,
    "converged": bool,
    "message": str,
    "n_rows": _whole(1),
    "target": str,
    "formula": str | None,
    "solver": str,
    "n_passes": _optional(_whole()),
    "has_offset": bool,
    "has_weights": bool,
}
"""The attributes of a fit that are stored as they are."""
FIT = PLAIN | {
    "names": [str],
    "params": _numbers(1, 2),
    "working_params": _optional(_numbers(1, 2)),
    "loss": {"name?": str, "parameters?": _numbers(1), "estimated?": bool, "own?": str},
    "history": {
        "values": _numbers(1, finite=False),
        "params": _numbers(2, 3, finite=False),
        "grad_norms": _numbers(1, finite=False),
        "steps": [_whole()],
    },
    "encoder": {
        "inputs": [str],
        "by_name": bool,
        "ordered": bool,
        "design": _optional({"factors": [_FACTOR], "terms": [[(_whole(), bool)]]}),
        "expansion": _optional(_EXPANSION),
        "null_direction?": _optional(_numbers(1)),
        "offsets?": [str],
    },
    "classes?": [_LABEL],
    "has_labels?": bool,
    "layout?": {"predictors": [(str, [_whole()], bool)], "is_anchored": bool},
    "gap": _optional(_REAL),
    "is_penalty_convex?": bool,
    "multipliers?": [_numbers(1, 2, finite=False)],
    "smooths?": {...: (_numbers(), _optional(_numbers()))},
    "rank": _optional(_whole()),
    "dependent": [str],
    "dropped": {
        "rows": _numbers(1, above=-1),
        "counts": [(str, _whole())],
        "n_separated?": _whole(),
        "levels?": [(str, _whole())],
    },
    "absorbed?": {
        "factors": [{"name": str, "labels": [(str, _labels)], "cells": _numbers(2, above=-1)}],
        **dict.fromkeys(("values", "null", "null_coef"), _numbers(1)),
    },
    "inference": {
        "refusal": str | None,
        "penalised": bool,
        "default?": str,
        "has_sigma?": bool,
        # A result that does not exist is stored as the reason.
        "results": {name: _unless(str, schema) for name, schema in _RESULTS.items()},
    },
}
CURVE = {
    **{name: FIT[name] for name in ("value", "converged", "message", "n_rows", "loss", "history", "dropped")},
    "params": dict,
    "free": [_whole()],
    "shape": [_whole(1)],
    "r2": _REAL,
    "has_sigma": bool,
    "multipliers": [_numbers(1, finite=False)],
    "probes": {"x": dict | None, "values": dict, "nudged": dict},
    "refusal": str | None,
    "linearized": _optional(FIT),
}
"""`params` and the probes are pytrees, which `trees.py` checks as it reads them."""
