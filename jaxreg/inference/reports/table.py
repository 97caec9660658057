"""`table`: several fits side by side."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.inference.covariance import checked_kind
from jaxreg.inference.reports.hiding import hidden_terms, shown_among
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.reports.table_formats import Table

_STARS = (0.05, 0.01, 0.001)
_MOST_DIGITS = 17  # They tell any two floats apart.
_WRITTEN_OUT = 1e9  # Larger numbers get an exponent.
_MEASURES = {
    "n_rows": ("Rows", "{:,}"),
    "r2": ("R squared", "{:z.4f}"),
    "adjusted_r2": ("Adjusted R squared", "{:z.4f}"),
    "pseudo_r2": ("Pseudo R squared", "{:z.4f}"),
    "log_likelihood": ("Log-likelihood", "{:,.2f}"),
    "aic": ("AIC", "{:,.2f}"),
    "bic": ("BIC", "{:,.2f}"),
}


def table(
    fits: Any,
    kind: str | None = None,
    groups: Any = None,
    *,
    times: Any = None,
    lags: int | None = None,
    names: Sequence[Any] | None = None,
    hide: Any = None,
    digits: int = 4,
    stars: bool | Sequence[float] = False,
) -> Table:
    """Fits side by side, each estimate above its standard error. A fit with no valid errors shows none.

    Args:
        fits: A list of fits, or a mapping from the columns' names to them. For a column with errors of its
            own kind, give the fit's summary, as in `fit.summary("HC3")`.
        kind: With `groups`, `times` and `lags`, the errors of every fit, as in `Fit.stderr`.
        names: One for each column; by default (1), (2) and so on.
        hide: Parameters or terms to leave out. A line for each says which fits have it, as one does for
            each absorbed factor, smooth and random effect.
        digits: The significant digits of estimates and errors.
        stars: Mark p-values below 0.05, 0.01 and 0.001; or give other thresholds.

    >>> import jaxreg
    >>> data = {"x": [1, 2, 3, 4, 5], "z": [0, 1, 0, 1, 1], "y": [3, 5, 8, 9, 10]}
    >>> fits = [jaxreg.fit("y ~ x", data), jaxreg.fit("y ~ x + z", data)]
    >>> jaxreg.table(fits, hide="intercept", digits=3, stars=True).coefficients
    [['x', '1.80**', '1.95*'], ['', '(0.231)', '(0.294)'], ['z', '', '-0.750'], ['', '', '(0.848)']]
    """
    labels, entries = _columns(fits, names)
    checked_kind(kind, groups, times, lags)
    if not isinstance(digits, int | np.integer) or not 1 <= digits <= _MOST_DIGITS:
        raise ValueError(f"digits must be a whole number from 1 to {_MOST_DIGITS}, not {digits!r}.")
    thresholds = _thresholds(stars)
    errors = {"kind": kind, "groups": groups, "times": times, "lags": lags}
    asked = {key: value for key, value in errors.items() if value is not None}
    summaries = [entry if isinstance(entry, Summary) else entry.summary(**asked) for entry in entries]

    columns = [_cells(summary, digits, thresholds) for summary in summaries]
    parameters = list(dict.fromkeys(name for column in columns for name in column))
    tables = [table for summary in summaries for table in (summary.table, {"name": summary.unlisted})]
    hidden = hidden_terms(hide, *tables)
    coefficients = []
    for name in compress(parameters, shown_among(parameters, hidden)):
        estimates, spreads = zip(*(column.get(name, ("", "")) for column in columns), strict=True)
        coefficients.append([name, *estimates])
        if any(spreads):
            coefficients.append(["", *spreads])

    fitted = [{*summary.table["name"], *summary.unlisted} for summary in summaries]
    unlisted = {term: {term} for summary in summaries for term in summary.unlisted}
    named = set().union(*hidden.values())
    terms = (hidden | {term: own for term, own in unlisted.items() if term not in named}).items()
    measures = [[term, *("yes" if covered & own else "no" for own in fitted)] for term, covered in terms]
    notes = _notes(labels, summaries, thresholds)
    return Table(_head(labels, summaries), coefficients, measures + _measures(summaries), notes)


def _columns(fits: Any, names: Sequence[Any] | None) -> tuple[list[str], list[Any]]:
    """Their names, and the fits or summaries."""
    if isinstance(fits, Mapping):
        fits, names = list(fits.values()), list(fits) if names is None else names
    if not isinstance(fits, Sequence):
        raise TypeError(f"fits must be a list of fits, or a dict of them by name, not {type(fits).__name__}.")
    if not fits:
        raise ValueError("fits is empty; a table needs at least one.")
    for place, fit in enumerate(fits):
        if not (isinstance(fit, Summary) or callable(getattr(type(fit), "summary", None))):
            raise TypeError(f"fits[{place}] must be a fit or a summary, not {type(fit).__name__}.")
    if names is None:
        names = [f"({place})" for place in range(1, len(fits) + 1)]
    if isinstance(names, str) or len(names) != len(fits):
        raise ValueError(f"names must be a list of one name for each of the {len(fits)} fits, not {names!r}.")
    return [str(name) for name in names], list(fits)


def _thresholds(stars: Any) -> list[float]:
    """From that of one star down."""
    if isinstance(stars, bool | np.bool_):
        return list(_STARS) if stars else []
    if np.ndim(stars) != 1 or not all(isinstance(p, float | np.floating) and 0 < p < 1 for p in stars):
        raise ValueError(f"stars must be True, False, or p-values such as [0.1, 0.05, 0.01], not {stars!r}.")
    return sorted(set(stars), reverse=True)


def _p_values(summary: Summary) -> np.ndarray:
    """NaN where no error is valid: too few clusters bear on it, say, or a penalty biases the estimate."""
    return summary.table.get("p_value", np.full(len(summary.table["name"]), np.nan))


def _cells(summary: Summary, digits: int, thresholds: list[float]) -> dict[str, tuple[str, str]]:
    """By name, the estimate with its stars, and its error."""
    found, cells = summary.table, {}
    for j, (name, p_value) in enumerate(zip(found["name"], _p_values(summary), strict=True)):
        estimate = _written(found["estimate"][j], digits) + "*" * sum(p_value < p for p in thresholds)
        cells[name] = estimate, "" if np.isnan(p_value) else f"({_written(found['stderr'][j], digits)})"
    return cells


def _written(number: float, digits: int) -> str:
    text = f"{number:z#.{digits}g}"
    if "e+" in text and abs(number) < _WRITTEN_OUT:
        return f"{float(text):.0f}"
    return text.replace(".e", "e").rstrip(".")


def _head(labels: list[str], summaries: list[Summary]) -> list[list[str]]:
    rows = [["", *labels], ["", *(summary.target for summary in summaries)]]
    return rows if any(rows[1]) else rows[:1]


def _measures(summaries: list[Summary]) -> list[list[str]]:
    rows = []
    for key, (label, layout) in _MEASURES.items():
        values = [summary.measures.get(key) for summary in summaries]
        rows.append([label, *("" if value is None else layout.format(value) for value in values)])
    if len({summary.loss for summary in summaries}) > 1:
        rows.insert(0, ["Loss", *(summary.loss for summary in summaries)])
    return [row for row in rows if any(row[1:])]


def _notes(labels: list[str], summaries: list[Summary], thresholds: list[float]) -> list[str]:
    """Which errors are shown, and why some are not."""
    kinds: dict[str, list[str]] = {}
    cautions = []
    for label, summary in zip(labels, summaries, strict=True):
        is_blank = np.isnan(_p_values(summary))
        if not is_blank.all():
            kinds.setdefault(summary.facts.get("Standard errors", "see the summary"), []).append(label)
        cautions += [f"Column {label}: {note}" for note in summary.warnings]
    if len(kinds) == 1:
        described = list(kinds)
    else:
        described = [f"{kind} for {', '.join(columns)}" for kind, columns in kinds.items()]
    notes = [f"Standard errors in parentheses: {'; '.join(described)}."] if kinds else []
    if thresholds and kinds:
        legend = (f"{'*' * count} p < {p:g}" for count, p in enumerate(thresholds, 1))
        notes.append(f"Stars: {', '.join(legend)}.")
    return notes + cautions
