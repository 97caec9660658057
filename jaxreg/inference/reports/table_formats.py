"""`Table`: fits side by side, as text, HTML, Markdown or LaTeX."""

import re
import textwrap
from dataclasses import dataclass

from jaxreg.inference.reports import markup

_NUMBER = re.compile(r"(?P<minus>-?)(?P<digits>[\d.,]+(e[-+]\d+)?)(?P<stars>\**)")


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `table` returns. It prints as aligned text, and shows as HTML in a notebook.

    >>> import jaxreg
    >>> jaxreg.table([jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9])]).coefficients[2:]
    [['x0', '2.100'], ['', '(0.2646)']]
    """

    head: list[list[str]]
    """The rows that name the columns. Every row of the table starts with its label."""
    coefficients: list[list[str]]
    """For each parameter, a row of estimates, and one of standard errors if any fit has them."""
    measures: list[list[str]]
    """Which fits have the hidden terms, the number of rows, and the measures of fit."""
    notes: list[str]
    """The lines under the table."""

    def to_html(self) -> str:
        """The table and its notes in one `div`.

        >>> import jaxreg
        >>> "a &lt; b" in jaxreg.table({"a < b": jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9])}).to_html()
        True
        """
        head = f"<thead>{markup.html_rows(self.head, 'th', 'center')}</thead>"
        bodies = [f"<tbody>{markup.html_rows(part, side='center')}</tbody>" for part in self._parts[1:]]
        return markup.html_block(f"<table>{head}{''.join(bodies)}</table>", self.notes)

    def to_markdown(self) -> str:
        """A table with pipes, as GitHub and Pandoc read it.

        >>> import jaxreg
        >>> jaxreg.table([jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9])]).to_markdown().splitlines()[5]
        '| x0 | 2.100 |'
        """
        rows = [[markup.in_markdown(text) for text in row] for part in self._parts for row in part]
        rows.insert(1, [":--", *[":-:"] * (len(rows[0]) - 1)])
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([lines, *map(markup.in_markdown, self.notes)])

    def to_latex(self) -> str:
        """A `tabular` and its notes. It needs no package.

        >>> import jaxreg
        >>> "x0 & 2.100" in jaxreg.table([jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9])]).to_latex()
        True
        """
        lines = [rf"\begin{{tabular}}{{l{'c' * (len(self.head[0]) - 1)}}}", r"\hline"]
        for part in self._parts:
            cell = markup.in_latex if part is self.head else _number_in_latex
            lines += [
                " & ".join([markup.in_latex(label), *map(cell, rest)]) + r" \\" for label, *rest in part
            ]
            lines.append(r"\hline")
        notes = [rf"\par{{\footnotesize {markup.in_latex(note)}\par}}" for note in self.notes]
        return "\n".join([*lines, r"\end{tabular}", *notes])

    def __repr__(self) -> str:
        # Each column's numbers end at one place, and stars and closing brackets hang beyond it.
        room = max((_overhang(text) for row in self.coefficients for text in row[1:]), default=0)
        rows = iter(markup.aligned([_padded(row, room) for part in self._parts for row in part]))
        parts = [[next(rows) for _ in part] for part in self._parts]
        rule = "-" * len(parts[0][0])
        lines = [line.rstrip() for part in parts for line in (*part, rule)]
        notes = [textwrap.fill(markup.printable(note), max(len(rule), 79)) for note in self.notes]
        return "\n".join([*lines, *notes])

    def _repr_html_(self) -> str:
        return self.to_html()

    @property
    def _parts(self) -> list[list[list[str]]]:
        return [part for part in (self.head, self.coefficients, self.measures) if part]


def _overhang(text: str) -> int:
    return len(text) - len(text.rstrip("*)"))


def _padded(row: list[str], room: int) -> list[str]:
    return [row[0], *(text + " " * (room - _overhang(text)) for text in row[1:])]


def _number_in_latex(text: str) -> str:
    """With a true minus sign, and raised stars."""
    if not (number := _NUMBER.fullmatch(text)):
        return markup.in_latex(text)
    stars = number["stars"] and f"$^{{{number['stars']}}}$"
    return f"{number['minus'] and '$-$'}{number['digits']}{stars}"
