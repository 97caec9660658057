"""Folds that hold out whole levels of a category, of which the training rows can then say nothing."""

from collections.abc import Iterable

import numpy as np

from jaxreg.inputs.data import Data
from jaxreg.selection.splits import Pair


def refuse_unseen_levels(data: Data, pairs: Iterable[Pair]) -> None:
    """Raise if in every fold most held-out rows have a level, or a cell, that no training row has.

    A few such rows are chance. So many come from the folds themselves, as when they are grouped by a term.
    """
    design, inputs = data.encoder.design, data.resident.inputs
    if design is None or not (terms := data.encoder.category_terms):
        return
    codes = {i: design.factors[i].codes(inputs) for i in set().union(*terms)}
    cells = [
        np.ravel_multi_index([codes[i] for i in term], [codes[i].max() + 1 for i in term]) for term in terms
    ]
    example = None
    for train, test in pairs:
        unseen = np.array([~np.isin(cell[test], cell[train]) for cell in cells])
        if 2 * np.count_nonzero(unseen.any(axis=0)) <= len(test):
            return
        term, row = np.argwhere(unseen)[0]
        example = example or design.cell(terms[term], inputs[test[row : row + 1]])
    if example:
        raise ValueError(
            "Most held-out rows have a level or cell that their fold's training rows lack, such as "
            f"{example}, so nothing determines their predictions. That happens when folds are grouped by a "
            "column that is also a term. Drop the term, split the rows otherwise, or add a penalty such as "
            "penalties.l2(0.01)."
        )
