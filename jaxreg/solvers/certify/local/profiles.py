"""Profile an objective along a ray: step ever farther out until its value rises, and examine that rise.

A valley may bend away from the ray, so each trial can be corrected across it, as in predictor-corrector
continuation. A ray's direction has the parameters' own size: at distance 1, on one side, they pass zero.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from jaxreg.backend import EPS, Array, Product
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.solvers.certify.local.candidate import Candidate, Sample

_GROWTH = 4  # The ratio of one trial's distance to the last one's.
_NEAREST, _FARTHEST = _GROWTH**-5.0, _GROWTH**10.0  # The least span of a profile's distances.
_MOST_CORRECTIONS = 8
_MOST_UNEXPLAINED = 16  # A change of value so many times what the slopes account for is noise, or a jump.
_NOISE_MARGIN = 16  # A change must be this many times the noise that a few samples show.
_LAST_DIGITS = 64 * EPS  # The share by which those samples move the parameters.
_MOST_BISECTIONS = 400  # Enough to come from a parameter of 1e100 down to 1, and then to find all its digits.
_MOST_EXTENSIONS = 8  # Further trials, in search of a clearer rise than the one that ended a profile.
_CLEAR_RISE = 1e6  # In margins: there the slope is well clear of rounding.
_HIGHEST_POWER = 8  # A rise like `distance**power` starts within `power * rise / slope`. A tail does not.
_DIFFERENCE_SHARE, _DIFFERENCE_ERROR = 1e-3, 0.1  # What a finite difference takes of a rise, and may miss by.


class End(Enum):
    RISES = "on a rise"
    LEVEL = "without one"
    BOUNDED = "on a bound"
    UNDEFINED = "where the objective is not finite"


class RayPoint(NamedTuple):
    point: np.ndarray
    at: Sample
    distance: float = 0.0
    """Along the ray."""
    offset: Array = 0.0
    """Across it."""


class Profile(NamedTuple):
    direction: np.ndarray
    end: End
    last: RayPoint
    level: RayPoint
    """The farthest trial that had not risen."""
    lowest: RayPoint
    """The candidate itself, at distance zero, unless a trial was clearly lower."""


def profile(candidate: Candidate, direction: np.ndarray, corrector: Product) -> Profile:
    """Trials at distances that grow geometrically. `corrector` gives the step across, from a gradient."""
    low, high = candidate.oracle.bounds
    nearest, farthest = _distances(candidate, direction)
    last = level = lowest = RayPoint(candidate.point, candidate.at)
    while True:
        distance = max(_GROWTH * last.distance, nearest)
        # A valley leaves its tangent quadratically.
        last = _corrected(candidate, direction, corrector, distance, _GROWTH**2 * last.offset)
        if not np.isfinite(last.at.value):
            return Profile(direction, End.UNDEFINED, last, level, lowest)
        change = _clear_change(candidate, lowest, last)
        if change > 0:
            return Profile(direction, End.RISES, last, level, lowest)
        level = last
        if change < 0:
            lowest = last
        if np.any((direction < 0) & (last.point <= low) | (direction > 0) & (last.point >= high)):
            return Profile(direction, End.BOUNDED, last, level, lowest)
        if not distance < farthest:
            return Profile(direction, End.LEVEL, last, level, lowest)


def hidden_dip(candidate: Candidate, side: Profile) -> RayPoint | None:
    """A lower point that the trials stepped over, just before the profile's end."""
    foot = _foot_of_rise(candidate, side.level, side.last)
    # A profile that ended on a bound has seen only that the bound is as high as the candidate.
    return foot if foot is not side.last and foot.at.value < candidate.at.value else None


def rises_smoothly(candidate: Candidate, side: Profile) -> bool:
    """Whether the rise that ended a profile is more than noise or a jump."""
    return _confirmed_rise(candidate, side.last.point, side.last.distance * side.direction) is not None


def has_tail(candidate: Candidate, side: Profile) -> bool:
    """Whether the rise that ended a profile fades away behind it, where that of a hinge would stop."""
    risen, direction = side.last, side.direction
    for height in (1, _CLEAR_RISE):
        for _ in range(_MOST_EXTENSIONS):
            if not _has_risen(candidate, risen, height):
                distance = _GROWTH * risen.distance
                risen = _trial(candidate, candidate.point + distance * direction, distance)
        foot = _foot_of_rise(candidate, side.level, risen, height)
        last_digit = EPS * (abs(foot.point[direction != 0]).max() / abs(direction).max() or 1)
        trial = _confirmed_rise(candidate, foot.point, last_digit * direction)
        if trial is not None:
            rise, slope = trial.at.value - candidate.at.value, trial.at.gradient @ direction
            behind = _trial(candidate, trial.point - _HIGHEST_POWER * rise / slope * direction)
            # An exponential tail keeps `exp(-power)` of its slope there, and an algebraic one more.
            return behind.at.gradient @ direction > slope * np.exp(-_HIGHEST_POWER) / 10
    return False


def _trial(candidate: Candidate, point: np.ndarray, distance: float = 0.0, offset: Array = 0.0) -> RayPoint:
    point = candidate.project(point)
    return RayPoint(point, candidate.oracle.sample(point), distance, offset)


def _distances(candidate: Candidate, direction: np.ndarray) -> tuple[float, float]:
    """The first trial's, a power of `_GROWTH` at which the value cannot yet have changed, and the last's."""
    unseen = np.sqrt(candidate.slack / candidate.squared_norm(direction))
    if not 0 < unseen < np.inf:
        unseen = 1.0
    first = _GROWTH ** np.floor(np.log2(min(unseen, _NEAREST)) / np.log2(_GROWTH))
    # Parameters that are zero but for rounding have no size of their own, and then 1 stands for it.
    last = max(_FARTHEST * max(unseen, 1), 1 / abs(direction).max())
    return first, min(last, np.finfo(float).max / _GROWTH**2)


def _corrected(
    candidate: Candidate, direction: np.ndarray, corrector: Product, distance: float, offset: Array
) -> RayPoint:
    """The lowest trial that chord steps across the ray reach, from a first guess at the offset."""
    on_ray = candidate.point + distance * direction
    best = RayPoint(on_ray + offset, candidate.at._replace(value=np.inf), distance, offset)
    # No correction may be longer than the way along the ray.
    last_gain = candidate.squared_norm(distance * direction)
    for _ in range(_MOST_CORRECTIONS):
        trial = _trial(candidate, on_ray + offset, distance, offset)
        if trial.at.value < best.at.value:
            best = trial
        step = corrector(trial.at.gradient)
        gain = -(trial.at.gradient @ step) / 2
        # A step is worth taking if it may undo much of the rise, and the steps still converge.
        rise = np.maximum(trial.at.value - candidate.at.value, _margin(candidate, trial))
        if not rise / 4 < gain < last_gain / 2:
            break
        offset, last_gain = offset + step, gain
    return best


def _margin(candidate: Candidate, trial: RayPoint) -> float:
    """The least change of value at a trial that counts. Far out, the parameters' own rounding adds to it."""
    far, near = candidate.squared_norm(trial.point), candidate.squared_norm(candidate.point)
    # Rounded constants give a level direction a slope in the last digit, which a long way magnifies.
    last_digit = ROUNDING_UNITS * EPS * (abs(candidate.at.value) + near) ** 0.5
    tilt = last_digit * np.maximum(far - 4 * near, 0) ** 0.5
    return candidate.slack + trial.at.rounding + EPS**1.75 * far + tilt


def _has_risen(candidate: Candidate, trial: RayPoint, height: float = 1) -> bool:
    """By `height` margins. A value that is not finite counts as risen."""
    rise = trial.at.value - candidate.at.value
    return not (np.isfinite(rise) and rise <= height * _margin(candidate, trial))


def _clear_change(candidate: Candidate, old: RayPoint, new: RayPoint) -> float:
    """The change of value, or zero where it may be noise: too small, or unexplained by the slopes."""
    change, margin = new.at.value - old.at.value, _margin(candidate, new)
    if not margin < abs(change) < np.inf:
        return 0.0
    move = new.point - old.point
    # Cancellation can leave far more noise than `rounding` says, but hardly half of the digits.
    extent = np.where(candidate.point == 0, 1, new.point) * (move != 0)
    if abs(change) > margin + EPS**0.5 * (abs(old.at.value) + candidate.squared_norm(extent)):
        return change
    slope = new.at.gradient @ move
    if change < 0:
        slope = np.maximum(abs(old.at.gradient @ move), abs(slope))
    is_explained = abs(change) <= _MOST_UNEXPLAINED * slope
    return change if is_explained and abs(change) > _NOISE_MARGIN * _noise(candidate, new) else 0.0


def _noise(candidate: Candidate, trial: RayPoint) -> float:
    """How far the value strays from its tangent as the parameters' last digits change."""
    moves = _LAST_DIGITS * trial.point * np.random.default_rng(0).standard_normal((3, len(trial.point)))
    points = candidate.project(trial.point + moves)
    values = np.array([candidate.oracle.sample(point).value for point in points])
    return abs(values - trial.at.value - (points - trial.point) @ trial.at.gradient).max()


def _foot_of_rise(candidate: Candidate, level: RayPoint, risen: RayPoint, height: float = 1) -> RayPoint:
    """By bisection, where the value has risen by `height` margins. A dip on the way is returned instead."""
    here = RayPoint(candidate.point, candidate.at)
    for _ in range(_MOST_BISECTIONS):
        point = (level.point + risen.point) / 2
        if np.array_equal(point, level.point) or np.array_equal(point, risen.point):
            break
        middle = _trial(candidate, point, (level.distance + risen.distance) / 2)
        if middle.at.value < candidate.at.value and _clear_change(candidate, here, middle):
            return middle
        if _has_risen(candidate, middle, height):
            risen = middle
        else:
            level = middle
    return risen


def _confirmed_rise(candidate: Candidate, start: np.ndarray, move: np.ndarray) -> RayPoint | None:
    """The first trial from `start` on whose slope a finite difference confirms. In noise there is none.

    The trials lie at growing multiples of `move`, up to a few times the parameters' size.
    """
    extent = np.where(candidate.point == 0, 1, np.maximum(abs(start), abs(candidate.point)))
    to_own_size = np.min(extent[move != 0] / abs(move[move != 0]), initial=np.inf)
    farthest = min(max(_GROWTH**2 * to_own_size, _GROWTH**_MOST_EXTENSIONS), 1 / EPS**2)
    multiple = 0.0
    while multiple <= farthest:
        trial = _trial(candidate, start + multiple * move)
        slope = trial.at.gradient @ move
        if _has_risen(candidate, trial) and slope > 0:
            expected = _DIFFERENCE_SHARE * (trial.at.value - candidate.at.value)
            behind = _trial(candidate, trial.point - expected / slope * move)
            if abs((trial.at.value - behind.at.value) / expected - 1) < _DIFFERENCE_ERROR:
                return trial
        multiple = max(_GROWTH * multiple, 1)
    return None
