"""An encoder as plain values, and back."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jaxreg.features import basis
from jaxreg.features.expansion import Derived, Expansion, Monomial
from jaxreg.features.functions import KNOWN, Function, Spline
from jaxreg.features.recipes import MAX_SPLINE_DEGREE
from jaxreg.inputs import design, expressions
from jaxreg.inputs.coding import FactorUse
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.frames import NamedColumns
from jaxreg.inputs.smooths import MOST_KNOTS, Smooth, kind_of, ridges
from jaxreg.objectives.smoothed import SmoothTerm
from jaxreg.saving.schema import check, shaped


class FunctionNeededError(ValueError):
    """A saved fit uses a function that was not passed to `load`."""


def to_record(encoder: Encoder) -> dict[str, Any]:
    record = {"inputs": encoder.inputs, "by_name": encoder.by_name, "ordered": encoder.ordered}
    return record | {
        "design": encoder.design and asdict(encoder.design),
        "expansion": encoder.expansion and _expansion_record(encoder.expansion),
        "null_direction": None if encoder.null_direction is None else encoder.null_direction.tolist(),
        "offsets": encoder.offsets,
    }


def from_record(record: dict[str, Any], functions: Sequence[Callable[[Any], Any]]) -> Encoder:
    """`functions` are the user's, in any order."""
    inputs, plan = tuple(record["inputs"]), record["design"] and _design(record["design"])
    check(len(set(inputs)) == len(inputs), "an input is named twice")
    check(plan is None or set(plan.inputs) <= set(inputs), "a term uses an unknown column")
    count = len(inputs) if plan is None else plan.n_columns
    expansion = record["expansion"] and _expansion(record["expansion"], count, functions)
    offsets = tuple(record.get("offsets", ()))
    for term in offsets:
        is_known = expressions.is_offset(term) and set(expressions.inputs(term)) <= set(inputs)
        check(is_known and plan is not None, f"{term!r} is no offset of these columns")
    encoder = Encoder(inputs, record["by_name"], plan, expansion, record["ordered"], offsets=offsets)
    if record.get("null_direction") is None:
        return encoder
    direction = np.array(record["null_direction"], np.float64)
    size = len(encoder.names)
    check(direction.shape in ((size,), (size + 1,)), "null_direction does not match the columns")
    return replace(encoder, null_direction=direction)


def own_functions(encoder: Encoder) -> list[Callable[[Any], Any]]:
    """The user's functions that the encoder applies, as they were at the fit."""
    transforms = [derived.transform for derived in encoder.expansion.derived] if encoder.expansion else []
    return list(dict.fromkeys(t.kept for t in transforms if isinstance(t, Function) and not t.known))


def smooth_terms(record: dict[str, Any], encoder: Encoder) -> dict[str, SmoothTerm]:
    check(
        set(record) == {ridge.name for ridge in ridges(encoder.design)}, "the smooths do not match the terms"
    )
    return {name: SmoothTerm(*fields) for name, fields in record.items()}


def _design(record: dict[str, Any]) -> Terms:
    factors = tuple(map(_factor, record["factors"]))
    check(all(i < len(factors) for term in record["terms"] for i, _ in term), "a term has an unknown factor")
    check(all(record["terms"]), "a term is empty")
    plan = Terms(factors, tuple(tuple(FactorUse(*part) for part in term) for term in record["terms"]))
    check(plan.n_columns <= design.MAX_COLUMNS, "it has too many columns")
    return plan


def _factor(fields: dict[str, Any]) -> Factor:
    name, levels, learned = fields["name"], fields["levels"], tuple(fields["learned"])
    check(levels is None or 0 < len(levels) == len(set(levels)), f"the levels of {name!r} are not distinct")
    # Knots are either counted, up to a limit, or spelled out in the name.
    kind = kind_of(name) if fields["is_expression"] else Factor
    most = len(name) + (MOST_KNOTS if kind is Smooth else MAX_SPLINE_DEGREE + 2)
    check(all(len(state.get("knots", ())) <= most for state in learned), f"{name!r} has too many knots")
    levels = None if levels is None else tuple(levels)
    factor = kind(
        name,
        fields["is_expression"],
        levels,
        fields["width"],
        fields["is_flag"],
        learned,
        fields.get("bitwise", False),
    )
    if levels is None and "C(" not in name:
        # One made-up row shows whether what was learned suits the expression.
        factor.encoded(factor.value(NamedColumns(dict.fromkeys(factor.inputs, np.ones(1)), 1)))
    return factor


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
        variables = [variable for variable, _ in pairs]
        known = variables and variables == sorted(set(variables)) and variables[-1] < count
        check(known, "a feature uses an unknown column")
        return tuple((variable, power) for variable, power in pairs)

    derived, candidates = [], [Function(function) for function in functions]
    for fields in record["derived"]:
        if "spline" in fields:
            knots, order, skip = (fields["spline"][key] for key in ("knots", "degree", "skip"))
            transform: Any = Spline(tuple(map(float, knots)), order, skip)
        elif "function" in fields:
            check(fields["function"] in KNOWN, f"{fields['function']!r} is not a known function")
            transform = Function(KNOWN[fields["function"]])
        else:
            transform = _own(fields, candidates)
        derived.append(Derived(transform, monomial(fields["argument"]), tuple(fields.get("probes", ()))))
        count += transform.width
    terms = tuple(map(monomial, record["terms"]))
    check(len(set(terms)) == len(terms) == len(record["names"]), "the features' terms and names do not match")
    nodes = {variable: [(float(a), float(b)) for a, b in pairs] for variable, pairs in record["nodes"]}
    expansion = Expansion(tuple(record["names"]), terms, tuple(derived), nodes)
    check(not nodes or basis.is_possible(expansion), "the polynomial's nodes do not suit its terms")
    check(len(expansion.steps) >= len(terms), "a feature cannot be made")
    if "ridge" not in record:
        return expansion
    ridge = shaped(record["ridge"], "the ridge", len(terms))
    check(nodes and ridge.min() >= 0 < ridge.max(), "the ridge is out of range")
    expansion = basis.mixed(expansion, ridge)
    check(expansion.nodes == nodes, "the polynomial is too large for its ridge")
    return expansion


@np.errstate(all="ignore")
def _own(fields: dict[str, Any], candidates: list[Function]) -> Function:
    """A function is recognised by its values, so that a wrong or edited one cannot pass unnoticed."""
    probes, values = (shaped(fields[key], key, len(fields["probes"])) for key in ("probes", "values"))
    for candidate in sorted(candidates, key=lambda function: function.name != fields["own"]):
        if np.allclose(candidate(probes)[0], values, 1e-12, 1e-14 * np.abs(values).max(), equal_nan=True):
            return candidate
    given = " None of the functions given has the values that it had in the fit." if candidates else ""
    raise FunctionNeededError(
        f"This fit's features use your own function {fields['own']!r}, and a file holds no code. "
        f"Pass it again, as in jaxreg.load(path, features=...).{given}"
    )
