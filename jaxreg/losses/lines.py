"""A loss as two straight lines that meet at one kink for each row, as absolute, quantile and hinge loss are.

A user's function is recognised by its tangents. A convex loss that has the same tangent far from a point and
just beside it is straight between the two.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array
from jaxreg.losses.base import Loss
from jaxreg.losses.derivatives import RowLoss, exact_terms
from jaxreg.losses.replay import on_rows

# In the target's size, how far from the kink the tangents are taken. The far ones place it to within 2**-26.
_FAR, _NEAR = 2.0**26, 2.0**-16
_SAME = 1e-12  # As a share of the slopes.
_SAME_KINK = 2.0**-20  # In the target's size.


class TwoLines(NamedTuple):
    """Each row's loss is `floor + max(left * r, right * r)`, where `r` is its prediction less its `kink`."""

    kink: np.ndarray
    left: np.ndarray
    right: np.ndarray
    floor: np.ndarray


def two_lines(loss: Loss, targets: np.ndarray) -> TwoLines | None:
    """None unless, at each of these targets, the loss is two lines with a least value."""
    if loss.slopes:
        left, right = (np.full(len(targets), float(slope)) for slope in loss.slopes)
        return TwoLines(targets, left, right, np.zeros(len(targets)))
    if loss.is_vector or loss.family.smooth or loss.family.convex is False or loss.needs_scale:
        return None
    classes = _few_classes(targets)
    if 0 < len(classes) < len(targets):
        lines = two_lines(loss, classes)
        places = (targets == classes[1]).astype(np.intp)
        return lines and TwoLines(*(part[places] for part in lines))
    size = np.where(targets == 0, 1, abs(targets))
    far = _tangents(loss, targets, np.zeros(len(targets)), _FAR * size)
    has_least_value = np.all((far.left <= 0) & (far.right >= 0) & np.isfinite(far.kink))
    if not (has_least_value and np.any(far.left < far.right)):
        return None
    near = _tangents(loss, targets, far.kink, _NEAR * size)
    slope_change = abs(near.left - far.left) + abs(near.right - far.right)
    is_straight = slope_change <= _SAME * (far.right - far.left)
    return near if np.all(is_straight & (abs(near.kink - far.kink) <= _SAME_KINK * size)) else None


def _few_classes(targets: np.ndarray) -> np.ndarray:
    """The least and the greatest target, if there is no other; otherwise none."""
    ends = np.array([targets.min(), targets.max()])
    return ends if np.all((targets == ends[0]) | (targets == ends[1])) else ends[:0]


@np.errstate(all="ignore")
def _tangents(loss: Loss, targets: np.ndarray, center: np.ndarray, distance: np.ndarray) -> TwoLines:
    """The tangents on either side of `center`. Where they are parallel, the kink is put at `center`."""
    before, after = center - distance, center + distance
    first, left = on_rows(_value_and_slope, before, targets, loss)
    second, right = on_rows(_value_and_slope, after, targets, loss)
    # The two tangents' heights at the centre.
    first, second = first + left * (center - before), second + right * (center - after)
    shift = np.where(left == right, 0, (first - second) / (right - left))
    return TwoLines(center + shift, left, right, first + left * shift)


def _value_and_slope(predictions: Array, targets: Array, loss: RowLoss) -> tuple[Array, ...]:
    return exact_terms(loss, predictions, targets)[:2]
