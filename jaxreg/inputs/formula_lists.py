"""A formula for each of several predictors, and several targets, as in `time + event ~ age`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxreg.inputs import formulas, quoting
from jaxreg.inputs.absorbed import has_bar
from jaxreg.inputs.coding import FactorUse, Term
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.formulas import Formula


@dataclass(frozen=True)
class JointTerms(Terms):
    """The union of several predictors' terms."""

    owned: tuple[tuple[int, ...], ...] = ()
    """For each predictor, the places of its terms."""
    intercepts: tuple[bool, ...] = ()

    @classmethod
    def union(cls, designs: Sequence[Terms], intercepts: Sequence[bool]) -> "JointTerms":
        """A term that several have, and code alike, is held once."""
        factors: list[Factor] = []
        terms: dict[Term, int] = {}
        owned = []
        for design in designs:
            factors += [factor for factor in design.factors if factor not in factors]
            places = [factors.index(factor) for factor in design.factors]
            own = (tuple(FactorUse(places[i], full) for i, full in term) for term in design.terms)
            owned.append(tuple([terms.setdefault(term, len(terms)) for term in own]))
        return cls(tuple(factors), tuple(terms), tuple(owned), tuple(intercepts))

    @property
    def owned_columns(self) -> list[tuple[int, ...]]:
        """For each predictor, the places of its columns."""
        columns = [own for _, own in self.spans]
        return [tuple(j for term in terms for j in columns[term]) for terms in self.owned]


def is_formula(X: Any) -> bool:
    """Whether the first argument of a fit is a formula, or a list of them."""
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], str) and "~" in X[0]
    return isinstance(X, str)


def parse(given: str | Sequence[str], available: Sequence[str]) -> Formula:
    """`.` stands for the `available` columns less the targets'."""
    first, *others = texts = [given] if isinstance(given, str) else list(given)
    for text in filter(has_bar, texts):
        raise ValueError(
            f"Absorbed effects need a loss of one predictor, so {text!r} cannot have a bar. For a formula "
            "for each predictor pass a list, as in ['y ~ a', '~ b']. Write a factor as a term: C(firm)."
        )
    left, *right = quoting.split(first, "~")
    if len(right) != 1 or not left:
        raise ValueError(f"A formula has the form 'y ~ a + b', but this is {first!r}.")
    written = quoting.split(left, "+")
    targets = tuple(formulas.parse(f"{part} ~ 1", ()).target for part in written)
    if len(set(targets)) < len(targets):
        raise ValueError(f"The formula {first!r} has the same target twice.")
    used = {name for target in targets for name in target.inputs}
    available = tuple(name for name in available if name not in used)
    sides = tuple(
        formulas.parse(f"{written[0]} ~ {side}", available) for side in [*right, *map(_right_side, others)]
    )
    for k, (text, side) in enumerate(zip(texts, sides, strict=True)):
        for target in set(targets).intersection(itertools.chain(*side.terms)):
            raise ValueError(f"The formula {text!r} has the target {target.name!r} on its right side.")
        if k and side.offsets:
            raise ValueError(
                f"Only the first formula may hold an offset, but {text!r} does. Pass offset= with a column "
                "for each predictor."
            )
    return sides[0]._replace(
        text="; ".join(texts),
        terms=tuple(dict.fromkeys(term for side in sides for term in side.terms)),
        nests=tuple(nest for side in sides for nest in side.nests),
        other_targets=targets[1:],
        sides=() if isinstance(given, str) else sides,
    )


def spelled(targets: Sequence[Factor]) -> str:
    """The left side of a formula with these targets."""
    return " + ".join(f.name if f.is_expression else quoting.quoted(f.name) for f in targets)


def _right_side(text: Any) -> str:
    sides = quoting.split(text, "~") if isinstance(text, str) else []
    if len(sides) != 2 or sides[0]:
        raise ValueError(
            f"Only the first formula names the target. The others have the form '~ a + b', or '~ 1' for a "
            f"parameter that all rows share, but one is {text!r}."
        )
    return sides[1]
