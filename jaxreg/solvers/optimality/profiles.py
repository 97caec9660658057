"""Profile an objective along a ray: step ever farther out, until its value is seen to rise.

A valley may bend away from the ray, so each trial can be corrected across it, as in predictor-corrector
continuation. All shapes are fixed, so this runs on the host and in a trace.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.backend import EPS, Array, epsilon, namespace, select, while_loop
from jaxreg.solvers.optimality.model import Candidate, Objective, Sample

GOING, RISES, LEVEL, BOUNDED, UNDEFINED = range(5)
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
    xp, (low, high) = namespace(candidate.point), objective.bounds
    first, last = _distances(candidate, ray.direction)

    def advance(state: Profile) -> Profile:
        distance = xp.maximum(GROWTH * state.last.distance, first)
        # A valley leaves its tangent quadratically.
        trial = _corrected(objective, candidate, ray, distance, GROWTH**2 * state.last.offset)
        change = clear_change(objective, candidate, state.lowest, trial)
        blocked = (ray.direction < 0) & (trial.point <= low) | (ray.direction > 0) & (trial.point >= high)
        end = xp.where(distance < last, GOING, LEVEL)
        end = xp.where(blocked.any(), BOUNDED, end)
        end = xp.where(change > 0, RISES, end)
        end = xp.where(xp.isfinite(trial.at.value), end, UNDEFINED).astype(state.end.dtype)
        level = select((end == RISES) | (end == UNDEFINED), state.level, trial)
        return Profile(end, trial, level, select(change < 0, trial, state.lowest))

    here = Trial(candidate.point, candidate.at, xp.zeros_like(first), xp.zeros_like(candidate.point))
    start = Profile(xp.zeros((), int) + GOING, here, here, here)
    return while_loop(lambda state: state.end == GOING, advance, start)


def margin(candidate: Candidate, trial: Trial) -> Array:
    """The least change of value at a trial that counts. Far out, the parameters' own rounding adds to it."""
    eps, far, near = epsilon(trial.point), candidate.energy(trial.point), candidate.energy(candidate.point)
    # Rounded constants give a level direction a slope in the last digit, which a long way magnifies.
    tilt = (
        8 * eps * (abs(candidate.at.value) + near) ** 0.5 * namespace(far).maximum(far - 4 * near, 0) ** 0.5
    )
    return candidate.slack + trial.at.rounding + eps**1.75 * far + tilt


def clear_change(objective: Objective, candidate: Candidate, old: Trial, new: Trial) -> Array:
    """The change of value, or zero where it may be noise: too small, or unexplained by the slopes."""
    xp, move = namespace(new.point), new.point - old.point
    change, least = new.at.value - old.at.value, margin(candidate, new)
    old_slope, new_slope = old.at.gradient @ move, new.at.gradient @ move
    explained = _MOST_POWER * xp.where(change > 0, new_slope, xp.maximum(abs(old_slope), abs(new_slope)))
    # Cancellation can leave far more noise than `rounding` says, but hardly half of the digits.
    extent = xp.where(candidate.point == 0, 1, new.point) * (move != 0)
    most_noise = least + epsilon(move) ** 0.5 * (abs(old.at.value) + candidate.energy(extent))
    large = abs(change) > most_noise
    modest = ~large & (abs(change) > least) & (abs(change) <= explained)
    if xp is np and modest:
        modest = abs(change) > _NOISE_MARGIN * _measured_noise(objective, new)
    return xp.where((large | modest) & xp.isfinite(change), change, 0)


def _measured_noise(objective: Objective, trial: Trial) -> float:
    """How far the value strays from its tangent as the parameters' last digits change."""
    moves = 64 * EPS * trial.point * np.random.default_rng(0).standard_normal((3, len(trial.point)))
    points = np.clip(trial.point + moves, *objective.bounds)
    values = np.array([objective.sample(point, np.zeros_like(point)).value for point in points])
    return abs(values - trial.at.value - (points - trial.point) @ trial.at.gradient).max()


def _distances(candidate: Candidate, direction: Array) -> tuple[Array, Array]:
    """The first trial's distance, which is a power of `GROWTH`, and the last one's."""
    xp, energy = namespace(direction), candidate.energy(direction)
    unseen = xp.sqrt(candidate.slack / xp.where(energy > 0, energy, xp.inf))
    unseen = xp.where((unseen > 0) & xp.isfinite(unseen), unseen, 1)
    power = xp.floor(xp.log2(xp.minimum(unseen, _NEAREST)) / 2).astype(int)
    # Parameters that are zero but for rounding have no size of their own, and then 1 stands for it.
    last = xp.maximum(_FARTHEST * xp.maximum(unseen, 1), 1 / abs(direction).max())
    return xp.ldexp(xp.ones_like(unseen), 2 * power), xp.minimum(last, xp.finfo(direction.dtype).max / 16)


class _Correction(NamedTuple):
    best: Trial
    offset: Array
    """The next to try."""
    gain: Array
    """The fall that is expected of it."""
    left: Array


def _corrected(objective: Objective, candidate: Candidate, ray: Ray, distance: Array, offset: Array) -> Trial:
    """The lowest trial that chord steps across the ray reach, from a first guess at the offset."""
    xp, on_ray = namespace(offset), candidate.point + distance * ray.direction

    def correct(state: _Correction) -> _Correction:
        point = xp.clip(on_ray + state.offset, *objective.bounds)
        trial = Trial(point, objective.sample(point, xp.zeros_like(point)), distance, state.offset)
        step = ray.corrector(trial.at.gradient)
        gain = -(trial.at.gradient @ step) / 2
        # A step is worth taking if it may undo much of the rise, and the steps still converge.
        worthwhile = 4 * gain > xp.maximum(trial.at.value - candidate.at.value, margin(candidate, trial))
        left = xp.where(worthwhile & (gain < state.gain / 2), state.left - 1, 0)
        best = select(trial.at.value < state.best.at.value, trial, state.best)
        return _Correction(best, state.offset + step, gain, left)

    nothing = candidate.at._replace(value=xp.full_like(candidate.at.value, xp.inf))
    # No correction may be longer than the way along the ray.
    most_gain = candidate.energy(distance * ray.direction)
    left = xp.zeros((), int) + _MOST_CORRECTIONS
    start = _Correction(Trial(on_ray + offset, nothing, distance, offset), offset, most_gain, left)
    return while_loop(lambda state: state.left > 0, correct, start).best
