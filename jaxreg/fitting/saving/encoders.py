"""An encoder as plain values, and back."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxreg.features import MAX_COLUMNS, basis
from jaxreg.features.expansion import Derived, Expansion, Monomial, degree
from jaxreg.features.functions import KNOWN, Function, Spline
from jaxreg.inputs import design
from jaxreg.inputs.design import Design, Factor, Part
from jaxreg.inputs.encoder import Encoder


class FunctionNeededError(ValueError):
    """A saved fit uses a function that was not passed to `load`."""


def to_record(encoder: Encoder) -> dict[str, Any]:
    record = {"inputs": encoder.inputs, "by_name": encoder.by_name, "ordered": encoder.ordered}
    return record | {
        "design": encoder.design and asdict(encoder.design),
        "expansion": encoder.expansion and _expansion_record(encoder.expansion),
    }


def from_record(record: dict[str, Any], functions: Sequence[Callable[[Any], Any]]) -> Encoder:
    """`functions` are the user's, in any order."""
    inputs, plan = texts(record["inputs"]), None if record["design"] is None else _design(record["design"])
    check(plan is None or set(plan.inputs) <= set(inputs), "a term uses an unknown column")
    count, expansion = len(inputs) if plan is None else plan.edges[-1], record["expansion"]
    expansion = None if expansion is None else _expansion(expansion, count, functions)
    return Encoder(inputs, typed(record["by_name"], bool), plan, expansion, typed(record["ordered"], bool))


def own_functions(encoder: Encoder) -> list[Callable[[Any], Any]]:
    """The user's functions that the encoder applies."""
    transforms = [derived.transform for derived in encoder.expansion.derived] if encoder.expansion else []
    return list(dict.fromkeys(t.source for t in transforms if isinstance(t, Function) and not t.known))


def check(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def typed(value: Any, kind: Any) -> Any:
    check(isinstance(value, kind), f"{value!r:.40} is not of type {getattr(kind, '__name__', kind)}")
    return value


def texts(values: Any) -> tuple[str, ...]:
    return tuple(typed(value, str) for value in typed(values, list | tuple))


def numbers(values: Any, *shape: int, finite: bool = True) -> np.ndarray:
    array = np.array(values)
    check(array.dtype.kind in "fi", f"{values!r:.40} should hold numbers")
    check(not shape or array.shape == shape, f"an array has shape {array.shape}, not {shape}")
    check(not finite or np.isfinite(array).all(), f"{values!r:.40} should be finite")
    return array.astype(np.float64)


def _design(record: dict[str, Any]) -> Design:
    factors = tuple(
        Factor(
            typed(fields["name"], str),
            typed(fields["is_expression"], bool),
            None
            if fields["levels"] is None
            else tuple(typed(v, str | int | float) for v in fields["levels"]),
            typed(fields["width"], int | None),
            typed(fields["is_flag"], bool),
            tuple(typed(state, dict) for state in fields["learned"]),
        )
        for fields in record["factors"]
    )
    places = range(len(factors))
    plan = Design(
        factors,
        tuple(
            tuple(Part(places[typed(i, int)], typed(full, bool)) for i, full in t) for t in record["terms"]
        ),
    )
    check(plan.edges[-1] <= design.MAX_COLUMNS, "it has too many columns")
    return plan


def _expansion_record(expansion: Expansion) -> dict[str, Any]:
    def described(
        transform: Function | Spline, argument: Monomial, probes: tuple[float, ...]
    ) -> dict[str, Any]:
        if isinstance(transform, Spline):
            return {"argument": argument, "spline": asdict(transform)}
        if transform.known:
            return {"argument": argument, "function": transform.known}
        with np.errstate(all="ignore"):
            values = transform(np.array(probes))[0].tolist()
        return {"argument": argument, "own": transform.name, "probes": probes, "values": values}

    return {
        "names": expansion.names,
        "terms": expansion.terms,
        "derived": [described(*derived) for derived in expansion.derived],
        "nodes": list(expansion.nodes.items()),
    } | ({} if expansion.mixing is None else {"ridge": expansion.mixing.ridge})


def _expansion(record: dict[str, Any], count: int, functions: Sequence[Callable[[Any], Any]]) -> Expansion:
    """`count` is the number of input columns."""

    def monomial(pairs: Any) -> Monomial:
        term = tuple((range(count)[typed(variable, int)], typed(power, int)) for variable, power in pairs)
        check(term and min(p for _, p in term) > 0 and degree(term) <= MAX_COLUMNS, "a power is out of range")
        return term

    derived, candidates = [], [Function(function) for function in functions]
    for fields in record["derived"]:
        if "spline" in fields:
            knots, order, skip = (fields["spline"][key] for key in ("knots", "degree", "skip"))
            check(0 <= order <= MAX_COLUMNS and skip in (0, 1), "a spline is out of range")
            transform: Any = Spline(tuple(numbers(knots).tolist()), typed(order, int), typed(skip, int))
        else:
            transform = (
                Function(KNOWN[fields["function"]]) if "function" in fields else _own(fields, candidates)
            )
        derived.append(Derived(transform, monomial(fields["argument"]), tuple(fields.get("probes", ()))))
        count += transform.width
    nodes = {v: [(node, scale) for node, scale in numbers(pairs).tolist()] for v, pairs in record["nodes"]}
    expansion = Expansion(
        texts(record["names"]), tuple(map(monomial, record["terms"])), tuple(derived), nodes
    )
    check(
        len(expansion.steps) >= len(expansion.terms) == len(expansion.names), "terms and names do not match"
    )
    if "ridge" not in record:
        return expansion
    ridge = numbers(record["ridge"], len(expansion.terms))
    check(len(ridge) <= basis.MOST_MIXED and ridge.min() >= 0 < ridge.max(), "a ridge is out of range")
    return basis.mixed(expansion, ridge)


@np.errstate(all="ignore")
def _own(fields: dict[str, Any], candidates: list[Function]) -> Function:
    """A function is recognised by its values, so that a wrong or edited one cannot pass unnoticed."""
    probes, values = (numbers(fields[key], finite=False) for key in ("probes", "values"))
    for candidate in sorted(candidates, key=lambda function: function.name != fields["own"]):
        if np.allclose(candidate(probes)[0], values, 1e-12, 1e-14 * np.abs(values).max(), equal_nan=True):
            return candidate
    given = " None of the functions given has the values that it had in the fit." if candidates else ""
    raise FunctionNeededError(
        f"This fit's features use your own function {fields['own']!r}, and a file holds no code. "
        f"Pass it again, as in jaxreg.load(path, features=...).{given}"
    )
