"""A closer look, on the host, at the place where a profile starts to rise."""

import numpy as np

from jaxreg.backend import EPS
from jaxreg.solvers.certify.local.model import Candidate, Objective
from jaxreg.solvers.certify.local.profiles import GROWTH, Profile, Trial, clear_change, margin

_MOST_HALVINGS = 400
"""Enough to come from a parameter of 1e100 down to 1, and then to find all its digits."""
_MOST_STEPS_ON = 8
"""How many more trials may look for a clearer rise than the one on which a profile ended."""
_HEIGHTS = (1, 1e6)
"""In margins. A rise is sought where it first shows, and where its slope is well clear of rounding."""
_HIGHEST_POWER = 8
"""A rise like `distance**power` starts within `power * rise / slope`. A tail reaches farther back."""


def onset(objective: Objective, candidate: Candidate, level: Trial, risen: Trial, height: float = 1) -> Trial:
    """By bisection, where the value has risen by `height` margins. A dip on the way is returned instead."""
    here = Trial(candidate.point, candidate.at)
    for _ in range(_MOST_HALVINGS):
        point = (level.point + risen.point) / 2
        if np.array_equal(point, level.point) or np.array_equal(point, risen.point):
            break
        middle = _trial(objective, point, (level.distance + risen.distance) / 2)
        if middle.at.value < candidate.at.value and clear_change(objective, candidate, here, middle):
            return middle
        if _has_risen(candidate, middle, height):
            risen = middle
        else:
            level = middle
    return risen


def smooth_rise(
    objective: Objective, candidate: Candidate, start: np.ndarray, move: np.ndarray
) -> Trial | None:
    """The first trial from `start` on whose slope a finite difference confirms. In noise there is none.

    The trials lie at growing multiples of `move`, up to a few times the parameters' size.
    """
    extent = np.where(candidate.point == 0, 1, np.maximum(abs(start), abs(candidate.point)))
    moving = move != 0
    farthest = max(
        GROWTH**2 * np.min(extent[moving] / abs(move[moving]), initial=np.inf), GROWTH**_MOST_STEPS_ON
    )
    multiple = 0.0
    while multiple <= min(farthest, 1 / EPS**2):
        trial = _trial(objective, start + multiple * move)
        rise, slope = trial.at.value - candidate.at.value, trial.at.gradient @ move
        if _has_risen(candidate, trial) and slope > 0:
            # This step should take back a thousandth of the rise.
            behind = _trial(objective, trial.point - 1e-3 * rise / slope * move)
            if abs((trial.at.value - behind.at.value) / (1e-3 * rise) - 1) < 0.1:
                return trial
        multiple = max(GROWTH * multiple, 1)
    return None


def has_tail(objective: Objective, candidate: Candidate, side: Profile, direction: np.ndarray) -> bool:
    """Whether the rise on which a profile ended fades away behind it, where that of a hinge would stop."""
    risen = side.last
    for height in _HEIGHTS:
        for _ in range(_MOST_STEPS_ON):
            if not _has_risen(candidate, risen, height):
                distance = GROWTH * risen.distance
                risen = _trial(objective, candidate.point + distance * direction, distance)
        foot = onset(objective, candidate, side.level, risen, height)
        # The steps from there start at the last digit of the foot.
        share = abs(foot.point[direction != 0]).max() / abs(direction).max()
        trial = smooth_rise(objective, candidate, foot.point, EPS * (share or 1) * direction)
        if trial is None:
            continue
        rise, slope = trial.at.value - candidate.at.value, trial.at.gradient @ direction
        behind = _trial(objective, trial.point - _HIGHEST_POWER * rise / slope * direction)
        # An exponential tail keeps `exp(-power)` of its slope there, and an algebraic one more.
        return bool(behind.at.gradient @ direction > slope * np.exp(-_HIGHEST_POWER) / 10)
    return False


def _trial(objective: Objective, point: np.ndarray, distance: float = 0.0) -> Trial:
    point = np.clip(point, *objective.bounds)
    return Trial(point, objective.sample(point, np.zeros_like(point)), distance)


def _has_risen(candidate: Candidate, trial: Trial, height: float = 1) -> bool:
    """A value that is not finite counts as risen."""
    rise = trial.at.value - candidate.at.value
    return not (np.isfinite(rise) and rise <= height * margin(candidate, trial))
