"""Cells of text, laid out as plain text, HTML, Markdown or LaTeX. Whatever they hold stays text."""

import re
from collections.abc import Iterable, Sequence
from html import escape

Cells = Sequence[Sequence[str]]
"""Rows, each of which starts with its label."""

_MOST_SHOWN = 6  # Parameters that fit on the line of a `repr`.
_MARKDOWN = str.maketrans({sign: f"\\{sign}" for sign in "\\`*_[]{}|~$#"})
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#_%"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def printable(text: str) -> str:
    """A name with a line break or a terminal's escape code must not disturb the table."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def first_few(
    names: Sequence[str],
    values: Iterable[float],
) -> str:
    """`a=1, b=2, ...`, for a `repr`."""
    pairs = [f"{name}={value:.6g}" for name, value in zip(names[:_MOST_SHOWN], values, strict=False)]
    return ", ".join([*pairs, "..."] if len(names) > _MOST_SHOWN else pairs)


def in_html(text: str) -> str:
    return escape(printable(text))


def in_markdown(text: str) -> str:
    return escape(printable(text).translate(_MARKDOWN), quote=False)


def in_latex(text: str) -> str:
    """`{}` parts hyphens, which would join, and a leading `[` or `*` from the line break before it."""
    return re.sub(r"(?<=-)(?=-)|^(?= *[\[*])", "{}", printable(text).translate(_LATEX))


def aligned(cells: Cells, gap: str = "  ") -> list[str]:
    """Lines of one length, with the labels to the left and the rest to the right."""
    cells = [[printable(text) for text in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [gap.join([label.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for label, *rest in cells]


def html_rows(cells: Cells, tag: str = "td", side: str = "right") -> str:
    def row(label: str, *texts: str) -> str:
        rest = "".join(f'<{tag} style="text-align: {side}">{in_html(text)}</{tag}>' for text in texts)
        return f'<tr><th style="text-align: left">{in_html(label)}</th>{rest}</tr>'

    return "".join(row(*texts) for texts in cells)


def html_block(content: str, notes: Sequence[str]) -> str:
    paragraphs = "".join(f"<p>{in_html(note)}</p>" for note in notes)
    # The two classes keep MathJax from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}{paragraphs}</div>'
