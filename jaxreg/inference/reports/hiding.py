"""Which parameters a summary, a table or a figure leaves out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.inference.testing.hypotheses import rows_named, unknown_name


def hidden_terms(hide: Any, *tables: Mapping[str, Any]) -> dict[str, set[str]]:
    """For each name or term in `hide`, the parameters that it covers in any of these summaries' tables."""
    terms = [] if hide is None else [hide] if isinstance(hide, str) else hide
    if not hasattr(terms, "__len__") or not all(isinstance(term, str) for term in terms):
        raise TypeError(f"hide must be the name of a parameter or a term, or a list of those, not {hide!r}.")
    covered: dict[str, set[str]] = {term: set() for term in terms}
    for term, names in covered.items():
        for table in tables:
            with suppress(KeyError):
                names.update(table["name"][j] for j in np.ravel(rows_named(table, term)))
        if not names:
            raise unknown_name(term, list(dict.fromkeys(name for table in tables for name in table["name"])))
    return covered


def shown_among(names: Sequence[str], hidden: dict[str, set[str]]) -> np.ndarray:
    left_out = set().union(*hidden.values())
    return np.array([name not in left_out for name in names], bool)
