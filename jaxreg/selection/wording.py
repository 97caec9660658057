"""Names for candidates, and tables of their scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.penalties import Penalty
from jaxreg.penalties.l1_l2 import ElasticNet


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
    if value is None:
        return f"no {name}"
    if isinstance(value, Penalty):
        shown = {key: _number(part) for key, part in value.strengths.items() if key != "standardize"}
        if isinstance(value, ElasticNet):
            text = " + ".join(f"{key}({part})" for key, part in shown.items())
        else:
            text = f"{type(value).__name__}({', '.join(f'{key}={part}' for key, part in shown.items())})"
        return text + " standardised" * value.standardize
    return f"{name} {value}" if name in ("degree", "bounds") else str(getattr(value, "__name__", value))


def _number(value: Any) -> str:
    return format(value, ".3g") if isinstance(value, int | float | np.number) else "..."
