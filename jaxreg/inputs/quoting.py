"""Column names and labels in a formula, kept exactly as written on their way through two parsers.

formulaic garbles some names in backticks, and takes a bracket in a label for its own. Python's parser folds
a name such as `µg` into other characters.
"""

import ast
import re
import unicodedata

_LABEL = "|".join([r"'(?:\\.|[^'\\])*'", r'"(?:\\.|[^"\\])*"'])
_PIECE = re.compile(rf"(?P<label>{_LABEL})|`(?P<quoted>[^`]*)`|(?P<bare>[\w.]+)")
_TOKEN = re.compile(rf"{_LABEL}|`[^`]*`|.", re.DOTALL)


def as_python(text: str) -> str:
    """An expression with `Q('name')` for each name that Python would not read as it is."""

    def spelled(piece: re.Match[str]) -> str:
        name = _special_name(piece)
        return piece[0] if name is None else f"Q({name!r})"

    return _PIECE.sub(spelled, text)


def split(text: str, separators: str) -> list[str]:
    """The parts between those separators that lie outside all brackets, quoted names and labels."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if depth == 0 and token in separators:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def quoted(name: str) -> str:
    """A column's name as a formula must spell it."""
    return name if name.isidentifier() else f"`{name}`"


class Placeholders:
    """A formula as `text`, in which plain words stand for its special names and its labels."""

    def __init__(self, formula: str) -> None:
        self._stem = "_placeholder"
        while self._stem in formula:
            self._stem += "_"
        self._written: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self.text = _PIECE.sub(self._replaced, formula)

    def name(self, word: str) -> str:
        """The column that a word of `text` names."""
        return self._names.get(word, word)

    def restored(self, code: str) -> str:
        """A part of `text` with its names and labels back in place."""
        pattern = rf"'{self._stem}\d+'|{self._stem}\d+"
        return re.sub(pattern, lambda word: self._written[word[0]], code)

    def _replaced(self, piece: re.Match[str]) -> str:
        word = f"{self._stem}{len(self._written)}"
        if piece["label"]:
            self._written[repr(word)] = repr(ast.literal_eval(piece["label"]))
            return repr(word)
        if (name := _special_name(piece)) is None:
            return piece[0]
        self._written[word], self._names[word] = piece[0], name
        return f" {word} "


def _special_name(piece: re.Match[str]) -> str | None:
    if piece["bare"] and not unicodedata.is_normalized("NFKC", piece["bare"]):
        return piece["bare"]
    return piece["quoted"]
