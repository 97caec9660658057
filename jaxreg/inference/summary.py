"""A fit's table of coefficients, as text, HTML or a dataframe."""

import textwrap
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from jaxreg.inference.hypotheses import rows_named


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

    A fit with several predictors adds `class`.
    """
    notes: list[str]
    """The cautions under the table."""
    level: float
    """The confidence level of `low` and `high`."""
    statistic: str
    """`t` or `z`."""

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
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]).rstrip()
            for name, *numbers in cells
        ]
        rule, margin = "-" * len(lines[0]), max(map(len, self.facts))
        facts = [f"{label.ljust(margin)}  {text}" for label, text in self.facts.items()]
        notes = [textwrap.fill(_printable(note), max(len(rule), 79)) for note in self.notes]
        return "\n".join([_printable(self.title), *facts, "", lines[0], rule, *lines[1:], rule, *notes])

    def _repr_html_(self) -> str:
        def row(texts: list[str], tag: str = "td", side: str = "right") -> str:
            rest = "".join(
                f'<{tag} style="text-align: {side}">{_escaped(text)}</{tag}>' for text in texts[1:]
            )
            return f'<tr><th style="text-align: left">{_escaped(texts[0])}</th>{rest}</tr>'

        head, *body = self._cells()
        facts = "".join(row([*fact], side="left") for fact in self.facts.items())
        notes = "".join(f"<p>{_escaped(note)}</p>" for note in self.notes)
        # The two classes keep MathJax from reading the text between two dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_escaped(self.title)}</b></p>'
            f"<table>{facts}</table>"
            f"<table><thead>{row(head, 'th')}</thead><tbody>{''.join(map(row, body))}</tbody></table>"
            f"{notes}</div>"
        )

    def _cells(self) -> list[list[str]]:
        layout = {
            "dof": ("dof", str),
            "estimate": ("estimate", "{:#.6g}".format),
            "stderr": ("std. error", "{:#.4g}".format),
            "statistic": (self.statistic, lambda ratio: f"{ratio:{'.2f' if abs(ratio) < 1e5 else '.1e'}}"),
            "p_value": ("p", lambda p: f"{p:.3f}" if p >= 1e-3 else f"{p:.0e}" if p >= 1e-99 else "<1e-99"),
            "low": (f"{50 * (1 - self.level):.6g}%", "{:#.5g}".format),
            "high": (f"{50 * (1 + self.level):.6g}%", "{:#.5g}".format),
        }
        columns = [["", *map(_printable, self.table["name"])]]
        for key, (heading, written) in layout.items():
            if key in self.table:
                texts = (
                    "" if np.isnan(number) else written(number).rstrip(".") for number in self.table[key]
                )
                columns.append([heading, *texts])
        return [list(cells) for cells in zip(*columns, strict=True)]


def _printable(text: str) -> str:
    """A name with a line break or a terminal's escape code must not disturb the table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _escaped(text: str) -> str:
    return escape(_printable(text))
