"""Names for candidates, and tables of their scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.penalties import Penalty
from jaxreg.penalties.concave import FoldedConcave
from jaxreg.penalties.constraint import Constraint
from jaxreg.penalties.custom import Custom, CustomWithProx
from jaxreg.penalties.fused import Fused
from jaxreg.penalties.group_lasso import GroupLasso
from jaxreg.penalties.l1_l2 import ElasticNet
from jaxreg.penalties.quadratic import Quadratic
from jaxreg.penalties.sums import parts_of


def label(choice: Mapping[str, Any]) -> str:
    """A candidate in a few words: `degree 3, l2(0.1)`."""
    return ", ".join(_words(name, value) for name, value in choice.items()) or "the model"


def table(columns: Mapping[str, Any]) -> str:
    """Aligned text: words to the left, numbers to the right."""
    padded = []
    for name, values in columns.items():
        words = isinstance(values[0], str)
        cells = [name, *(str(v) if isinstance(v, str | int | np.integer) else f"{v:.4g}" for v in values)]
        padded.append([(str.ljust if words else str.rjust)(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def statement(labels: Sequence[str], verdicts: Sequence[str], best: int, reasons: Mapping[str, str]) -> str:
    """Which candidate is best, and which underfit or overfit, each with its reason."""
    sentences = [f"The best is {labels[best]!r}."]
    for verdict, reason in reasons.items():
        if names := [name for name, found in zip(labels, verdicts, strict=True) if found == verdict]:
            sentences.append(f"{listed(names)} {verdict if len(names) == 1 else verdict[:-1]}: {reason}.")
    return " ".join(sentences + ["No other does clearly worse."] * (len(sentences) == 1 < len(labels)))


def _words(name: str, value: Any) -> str:
    if name == "constraints" and value:
        return " and ".join(map(repr, value if isinstance(value, list | tuple) else [value]))
    if value is None or name == "constraints":
        return f"no {name}"
    if isinstance(value, Penalty):
        return " + ".join(_term(part) + " standardised" * part.standardize for part in parts_of(value))
    return f"{name} {value}" if name in ("degree", "bounds") else _name(value)


def _term(penalty: Penalty) -> str:
    """One that is no sum, about as a user writes it."""
    match penalty:
        case ElasticNet() | GroupLasso():
            return " + ".join(f"{key}({_number(part)})" for key, part in penalty.strengths.items())
        case FoldedConcave():
            return f"{penalty.kind}({_number(penalty.strength)}, gamma={_number(penalty.gamma)})"
        case Fused():
            return f"fused({_number(penalty.strength)})"
        case Quadratic():
            return f"quadratic(trace {_number(np.trace(penalty.matrix))})"
        case Custom() | CustomWithProx():
            return _name(penalty.fn)
        case Constraint():
            return repr(penalty)
    shown = (f"{key}={_number(part)}" for key, part in penalty.strengths.items() if key != "standardize")
    return f"{type(penalty).__name__}({', '.join(shown)})"


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", value))


def _number(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_number(own)}" for key, own in value.items())
    return format(value, ".3g") if isinstance(value, int | float | np.number) else "..."
