"""Rows that the effects can fit perfectly in the limit, as they do a group of counts that are all zero."""

import numpy as np

from jaxreg.design.indicators import Indicators, compacted
from jaxreg.losses.base import Loss

_FAR = 4.0**20  # A prediction beyond any ordinary one.
_PROBES = 4.0 ** np.arange(-2, 20)  # Predictions on the way there.
_BESIDE_TARGET = _PROBES[:6]  # Distances from the target.
_NEAR_ZERO = 0.1  # A prediction at which a loss has an ordinary slope, and no kink.
_VANISHED = 1e-6  # Beside the steepest, a slope that is on its way to zero.
_ROUNDING = 1e-14  # Likewise, one whose sign is not known.
_NO_CHANGE = 1e-7  # Beside the largest change in a prediction, one that is none.
_SATURATED = 1e-9  # Beside the largest slope, that of a row that is fitted all but perfectly.


def recession_signs(loss: Loss, y: np.ndarray) -> np.ndarray:
    """For each row, -1 or 1 if its loss falls to a limit as its prediction goes that way, and otherwise 0."""
    signs = np.zeros(len(y), np.int8)
    if loss.family.attained:
        return signs
    if loss.needs_estimate:
        loss = loss.with_parameter(1)  # Any will do.
    targets = np.unique(y)
    for sign in (-1, 1):
        if len(falling := _falling(loss, targets, sign)):
            signs[np.isin(y, falling)] = sign
    return signs


def _falling(loss: Loss, targets: np.ndarray, sign: int) -> np.ndarray:
    """Those targets at which the loss falls all the way in this direction, and flattens out."""

    def rises(predictions: np.ndarray | float) -> np.ndarray:
        return sign * loss.slopes_at(predictions + np.zeros(len(targets)), targets)

    # One probe rules out most, which matters where every target is different.
    targets = targets[~(rises(sign * _FAR) > _VANISHED * abs(rises(_NEAR_ZERO)))]
    if not len(targets):
        return targets
    # A redescending loss is flat far away too, but rises beside its target.
    beside = [targets + sign * distance for distance in _BESIDE_TARGET]
    ordinary = [-sign, _NEAR_ZERO, sign * _PROBES[0]]
    slopes = np.array([rises(probe) for probe in (*beside, *ordinary, *(sign * _PROBES[1:]))])
    is_known = np.isfinite(slopes)
    slopes = np.where(is_known, slopes, 0)
    steepest = -slopes[len(beside) : len(beside) + len(ordinary)].min(axis=0)
    farthest_known = len(slopes) - 1 - is_known[::-1].argmax(axis=0)
    never_rises = slopes.max(axis=0) < _ROUNDING * steepest
    flattens = -slopes[farthest_known, np.arange(len(targets))] <= _VANISHED * steepest
    return targets[never_rises & flattens]


def separated_rows(indicators: Indicators, signs: np.ndarray) -> np.ndarray:
    """Which rows one factor, or the two largest together, can fit perfectly while no other row suffers.

    Leaving them out may expose others, so the search is repeated until it finds none.
    """
    is_separated, rows = np.zeros(len(signs), bool), np.arange(len(signs))
    while len(rows) and signs.any():
        found = _in_one_way_levels(indicators, signs)
        if len(indicators.codes) > 1:
            found |= _between_components(indicators, signs)
        if not found.any():
            break
        is_separated[rows[found]] = True
        rows, signs = rows[~found], signs[~found]
        if len(indicators.codes) <= 2 or not len(rows):
            break  # With no third factor, the search is exact.
        kept = zip(indicators.codes, indicators.sizes, strict=True)
        indicators = Indicators([compacted(codes[~found], size)[1] for codes, size in kept])
        if not _in_one_way_levels(indicators, signs).any():
            break
    return is_separated


def _in_one_way_levels(indicators: Indicators, signs: np.ndarray) -> np.ndarray:
    """The rows of those levels whose rows all fall the same way."""
    is_one_way = abs(indicators.rmatvec(signs.astype(float))) == indicators.counts
    return indicators.matvec(is_one_way.astype(float)) > 0


def _between_components(indicators: Indicators, signs: np.ndarray) -> np.ndarray:
    """Write a row's change as `a - b`, for its levels of two factors. It then says `a <= b` or `a >= b`.

    A row whose loss has a minimum says both. Around a cycle of such inequalities all must be equalities, so
    the rows that can move are those between the graph's strongly connected components.
    """
    first, second = indicators.by_size[:2]
    labels = indicators.components(first, second, signs <= 0, signs >= 0)
    return labels[indicators.codes[first]] != labels[indicators.sizes[first] :][indicators.codes[second]]


def receding_rows(change: np.ndarray, signs: np.ndarray, slopes: np.ndarray | None = None) -> np.ndarray:
    """The rows that a change of the predictions moves, if it is a direction of recession; otherwise none.

    With their `slopes`, rows that are already saturated may move either way.
    """
    is_moved = abs(change) > _NO_CHANGE * abs(change).max()
    is_wrong = is_moved & (change * signs <= 0)
    if slopes is not None:
        is_wrong &= (signs == 0) | (abs(slopes) > _SATURATED * abs(slopes).max())
    return np.zeros(0, np.intp) if is_wrong.any() else np.flatnonzero(is_moved)
