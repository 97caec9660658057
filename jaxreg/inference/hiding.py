"""Which parameters a summary, a table or a figure leaves out."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.errors import listed

_LEVELS = re.compile(r"\[.*?\](?=:|$)")
_AS_CATEGORY = re.compile(r"\bC\(\s*`?([^,()`]+?)`?\s*(,[^()]*(\([^()]*\))?[^()]*)?\)")


def hidden_terms(hide: Any, names: Sequence[str], classes: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """For each name or term in `hide`, whether it covers each of `names`, which may start with a class."""
    terms = [] if hide is None else [hide] if isinstance(hide, str) else hide
    if not hasattr(terms, "__len__") or not all(isinstance(term, str) for term in terms):
        raise TypeError(f"hide must be the name of a parameter or a term, or a list of those, not {hide!r}.")
    if not len(terms):
        return {}
    prefixes = {f"{label}:" for label in classes}
    spellings = [_spellings(name, prefixes) for name in names]
    covered = {term: np.array([term in known for known in spellings], bool) for term in terms}
    for term, mask in covered.items():
        if not mask.any():
            near = difflib.get_close_matches(term, set().union(*spellings), 3)
            hint = f"The nearest are {listed(near)}" if near else f"The parameters are {listed(list(names))}"
            raise ValueError(f"hide has {term!r}, but no parameter or term is called that. {hint}.")
    return covered


def shown_among(count: int, hidden: dict[str, np.ndarray]) -> np.ndarray:
    return ~np.any([np.zeros(count, bool), *hidden.values()], axis=0)


def _spellings(name: str, prefixes: set[str]) -> set[str]:
    """`oak:C(site)[T.2]` is also `C(site)[T.2]`, `C(site)`, `site`, and the last two after `oak:`."""
    names = {name} | {name.removeprefix(prefix) for prefix in prefixes}
    terms = {_LEVELS.sub("", each) for each in names}
    return names | terms | {_AS_CATEGORY.sub(r"\1", term) for term in terms}
