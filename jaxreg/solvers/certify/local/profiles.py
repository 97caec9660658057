"""Profile an objective along a ray: step ever farther out, until its value is seen to rise.

A valley may bend away from the ray, so each trial can be corrected across it, as in predictor-corrector
continuation.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.backend import EPS, Array, epsilon
from jaxreg.solvers.certify.local.model import Candidate, Objective, Sample

RISES, LEVEL, BOUNDED, UNDEFINED = range(4)
"""How a profile ends: on a rise, without one, on a bound, or where the objective is not finite."""

GROWTH = 4
"""The ratio of one trial's distance to the last one's."""

_NEAREST, _FARTHEST = GROWTH**-5.0, GROWTH**10.0
"""In units of the parameters' own size, the first trial is at least this near, and the last this far."""
_MOST_CORRECTIONS = 8
_MOST_POWER = 16
"""A change of value that is this many times what the slopes account for is noise, or a jump."""
_NOISE_MARGIN = 16
"""A change must be this many times the noise that a few samples show."""


class Ray(NamedTuple):
    direction: Array
    """Of the parameters' own size, so that at distance 1, on one side, they pass zero."""
    corrector: Callable[[Array], Array]
    """From a gradient, a step across the ray."""


class Trial(NamedTuple):
    point: Array
    at: Sample
    distance: Array = 0.0
    """Along the ray."""
    offset: Array = 0.0
    """Across it."""


class Profile(NamedTuple):
    end: Array
    last: Trial
    level: Trial
    """The farthest trial that had not risen."""
    lowest: Trial
    """The candidate itself, at distance zero, unless a trial was clearly lower."""


def profile(objective: Objective, candidate: Candidate, ray: Ray) -> Profile:
    """Trials at distances that grow geometrically, from where the value cannot yet have changed."""
    low, high = objective.bounds
    nearest, farthest = _distances(candidate, ray.direction)
    last = level = lowest = Trial(candidate.point, candidate.at, 0.0, np.zeros_like(candidate.point))
    while True:
        distance = max(GROWTH * last.distance, nearest)
        # A valley leaves its tangent quadratically.
        last = _corrected(objective, candidate, ray, distance, GROWTH**2 * last.offset)
        if not np.isfinite(last.at.value):
            return Profile(UNDEFINED, last, level, lowest)
        change = clear_change(objective, candidate, lowest, last)
        if change > 0:
            return Profile(RISES, last, level, lowest)
        level = last
        if change < 0:
            lowest = last
        if np.any((ray.direction < 0) & (last.point <= low) | (ray.direction > 0) & (last.point >= high)):
            return Profile(BOUNDED, last, level, lowest)
        if not distance < farthest:
            return Profile(LEVEL, last, level, lowest)


def margin(candidate: Candidate, trial: Trial) -> Array:
    """The least change of value at a trial that counts. Far out, the parameters' own rounding adds to it."""
    eps, far, near = epsilon(trial.point), candidate.energy(trial.point), candidate.energy(candidate.point)
    # Rounded constants give a level direction a slope in the last digit, which a long way magnifies.
    tilt = 8 * eps * (abs(candidate.at.value) + near) ** 0.5 * np.maximum(far - 4 * near, 0) ** 0.5
    return candidate.slack + trial.at.rounding + eps**1.75 * far + tilt


def clear_change(objective: Objective, candidate: Candidate, old: Trial, new: Trial) -> Array:
    """The change of value, or zero where it may be noise: too small, or unexplained by the slopes."""
    move = new.point - old.point
    change, least = new.at.value - old.at.value, margin(candidate, new)
    old_slope, new_slope = old.at.gradient @ move, new.at.gradient @ move
    explained = _MOST_POWER * np.where(change > 0, new_slope, np.maximum(abs(old_slope), abs(new_slope)))
    # Cancellation can leave far more noise than `rounding` says, but hardly half of the digits.
    extent = np.where(candidate.point == 0, 1, new.point) * (move != 0)
    most_noise = least + epsilon(move) ** 0.5 * (abs(old.at.value) + candidate.energy(extent))
    large = abs(change) > most_noise
    modest = ~large & (abs(change) > least) & (abs(change) <= explained)
    if modest:
        modest = abs(change) > _NOISE_MARGIN * _measured_noise(objective, new)
    return np.where((large | modest) & np.isfinite(change), change, 0)


def _measured_noise(objective: Objective, trial: Trial) -> float:
    """How far the value strays from its tangent as the parameters' last digits change."""
    moves = 64 * EPS * trial.point * np.random.default_rng(0).standard_normal((3, len(trial.point)))
    points = np.clip(trial.point + moves, *objective.bounds)
    values = np.array([objective.sample(point, np.zeros_like(point)).value for point in points])
    return abs(values - trial.at.value - (points - trial.point) @ trial.at.gradient).max()


def _distances(candidate: Candidate, direction: Array) -> tuple[Array, Array]:
    """The first trial's distance, which is a power of `GROWTH`, and the last one's."""
    energy = candidate.energy(direction)
    unseen = np.sqrt(candidate.slack / np.where(energy > 0, energy, np.inf))
    unseen = np.where((unseen > 0) & np.isfinite(unseen), unseen, 1)
    power = np.floor(np.log2(np.minimum(unseen, _NEAREST)) / 2).astype(int)
    # Parameters that are zero but for rounding have no size of their own, and then 1 stands for it.
    last = np.maximum(_FARTHEST * np.maximum(unseen, 1), 1 / abs(direction).max())
    return np.ldexp(np.ones_like(unseen), 2 * power), np.minimum(last, np.finfo(direction.dtype).max / 16)


def _corrected(objective: Objective, candidate: Candidate, ray: Ray, distance: Array, offset: Array) -> Trial:
    """The lowest trial that chord steps across the ray reach, from a first guess at the offset."""
    on_ray = candidate.point + distance * ray.direction
    best = Trial(on_ray + offset, candidate.at._replace(value=np.float64(np.inf)), distance, offset)
    # No correction may be longer than the way along the ray.
    last_gain = candidate.energy(distance * ray.direction)
    for _ in range(_MOST_CORRECTIONS):
        point = np.clip(on_ray + offset, *objective.bounds)
        trial = Trial(point, objective.sample(point, np.zeros_like(point)), distance, offset)
        if trial.at.value < best.at.value:
            best = trial
        step = ray.corrector(trial.at.gradient)
        gain = -(trial.at.gradient @ step) / 2
        # A step is worth taking if it may undo much of the rise, and the steps still converge.
        worthwhile = 4 * gain > np.maximum(trial.at.value - candidate.at.value, margin(candidate, trial))
        if not (worthwhile and gain < last_gain / 2):
            break
        offset, last_gain = offset + step, gain
    return best
