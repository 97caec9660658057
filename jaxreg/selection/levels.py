"""Folds that hold out whole levels or classes, of which the training rows can then say nothing."""

from collections.abc import Iterable

import numpy as np

from jaxreg.errors import NoMinimumError
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss
from jaxreg.losses.softmax import Multinomial
from jaxreg.selection.splits import Pair


def refuse_absent_class(loss: Loss, data: Data, train: np.ndarray) -> None:
    """No penalty keeps the intercept of a class without rows from falling for ever."""
    if not (isinstance(loss, Multinomial) and data.classes and data.intercept):
        return
    y = data.y[train]
    totals = np.bincount(y, minlength=len(data.classes)) if data.has_labels else y.sum(axis=0)
    if not totals.all():
        raise NoMinimumError(
            f"The training rows of a fold lack class {data.classes[totals.argmin()]!r}, so they give it no "
            "probability. Merge or drop rare classes, or choose folds that all train on every class.",
            ["intercept"],
        )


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
