"""A fit's table of coefficients, as text, HTML or a dataframe."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference.reports import markup
from jaxreg.inference.reports.hiding import hidden_terms, shown_among
from jaxreg.inference.testing.hypotheses import rows_named

# Past these a number gets an exponent, and then a bound, so that its column stays narrow.
_LONG_STATISTIC, _SMALL_P, _LEAST_P = 1e5, 1e-3, 1e-99


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Prints as aligned text, and shows as HTML in a notebook.

    >>> import jaxreg
    >>> summary = jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).summary()
    >>> list(summary.to_frame().columns)
    ['name', 'estimate', 'stderr', 'statistic', 'p_value', 'low', 'high']
    """

    title: str
    """The target or formula, and the loss."""
    facts: dict[str, str]
    """The lines above the table, such as `"Rows"`."""
    table: dict[str, Any]
    """One entry per column. Where no errors are valid, it has only `name` and `estimate`.

    A fit with several predictors adds `class`. Odds, rate, mean and time ratios add `ratio`, `ratio_low` and
    `ratio_high`.
    """
    notes: list[str]
    """The cautions under the table."""
    level: float
    """The confidence level of `low` and `high`."""
    statistic: str
    """`t` or `z`."""
    ratio: str | None = None
    """What the column `ratio` holds, such as `"odds ratio"`."""
    measures: dict[str, float] = field(default_factory=dict)
    """The numbers behind `facts`, by the names of the fit's attributes, such as `"n_rows"` and `"aic"`."""
    target: str = ""
    """:meta private:"""
    loss: str = ""
    """:meta private:"""
    warnings: tuple[str, ...] = ()
    """Those of the notes that no table of these numbers may leave out.

    :meta private:
    """
    unlisted: tuple[str, ...] = ()
    """The terms that were fitted, but have no rows.

    :meta private:
    """

    def hiding(self, hide: Any) -> "Summary":
        """Without the rows of these parameters or terms.

        :meta private:
        """
        if not (hidden := hidden_terms(hide, self.table, {"name": self.unlisted})):
            return self
        kept = self.keeping(shown_among(self.table["name"], hidden))
        return replace(kept, notes=[f"Fitted, but not shown: {listed(list(hidden))}.", *self.notes])

    def keeping(self, shown: np.ndarray) -> "Summary":
        """With only the marked rows.

        :meta private:
        """
        table = {
            key: column[shown] if isinstance(column, np.ndarray) else list(compress(column, shown))
            for key, column in self.table.items()
        }
        return replace(self, table=table)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """The table as a dataframe of `"pandas"`, `"polars"` or `"pyarrow"`.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).summary().to_frame("polars").shape
        (2, 7)
        """
        import narwhals

        return narwhals.from_dict(self.table, backend=backend).to_native()

    def __getitem__(self, name: str) -> dict[str, Any]:
        """One row of the table, or for a term an array of its rows in each column.

        >>> import jaxreg
        >>> row = jaxreg.fit({"age": [1, 2, 3, 4]}, [3, 5, 8, 9]).summary()["age"]
        >>> round(row["stderr"], 3), round(row["low"], 3), round(row["high"], 3)
        (0.265, 0.962, 3.238)
        """
        rows = rows_named(self.table, name)
        found = {key: np.asarray(column)[rows] for key, column in self.table.items()}
        return found if isinstance(rows, list) else {key: cell.item() for key, cell in found.items()}

    def __repr__(self) -> str:
        head, *body = (line.rstrip() for line in markup.aligned(self._cells()))
        rule, margin = "-" * len(head), max(map(len, self.facts))
        facts = [markup.printable(f"{label.ljust(margin)}  {text}") for label, text in self.facts.items()]
        notes = [textwrap.fill(markup.printable(note), max(len(rule), 79)) for note in self.notes]
        return "\n".join([markup.printable(self.title), *facts, "", head, rule, *body, rule, *notes])

    def _repr_html_(self) -> str:
        head, *body = self._cells()
        return markup.html_block(
            f"<p><b>{markup.in_html(self.title)}</b></p>"
            f"<table>{markup.html_rows(list(self.facts.items()), side='left')}</table>"
            f"<table><thead>{markup.html_rows([head], 'th')}</thead>"
            f"<tbody>{markup.html_rows(body)}</tbody></table>",
            self.notes,
        )

    def _cells(self) -> list[list[str]]:
        low, high = f"{50 * (1 - self.level):.6g}%", f"{50 * (1 + self.level):.6g}%"
        layout: dict[str, tuple[str, Callable[[Any], str]]] = {
            "dof": ("dof", str),
            "estimate": ("estimate", "{:#.6g}".format),
            "stderr": ("std. error", "{:#.4g}".format),
            "statistic": (self.statistic, _statistic_text),
            "scale": ("scale", "{:#.3g}".format),
            "p_value": ("p", _p_value_text),
            "low": (low, "{:#.5g}".format),
            "high": (high, "{:#.5g}".format),
            "ratio": (str(self.ratio), "{:#.5g}".format),
            "ratio_low": (low, "{:#.5g}".format),
            "ratio_high": (high, "{:#.5g}".format),
        }
        columns = [["", *self.table["name"]]]
        for key, (heading, written) in layout.items():
            if key in self.table:
                texts = (
                    "" if np.isnan(number) else written(number).rstrip(".") for number in self.table[key]
                )
                columns.append([heading, *texts])
        return [list(cells) for cells in zip(*columns, strict=True)]


def _statistic_text(statistic: float) -> str:
    return f"{statistic:.2f}" if abs(statistic) < _LONG_STATISTIC else f"{statistic:.1e}"


def _p_value_text(p: float) -> str:
    if p < _LEAST_P:
        return f"<{_LEAST_P:g}"
    return f"{p:.0e}" if p < _SMALL_P else f"{p:.3f}"
