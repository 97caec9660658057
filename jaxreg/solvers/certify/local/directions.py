"""The verdict along one direction, from the objective's profiles on both sides of the candidate."""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.backend import Array
from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.certify.local import onsets
from jaxreg.solvers.certify.local.model import Candidate, Model, Objective, least_curvature, parameter_scales
from jaxreg.solvers.certify.local.profiles import LEVEL, RISES, UNDEFINED, Profile, Ray, Trial, profile
from jaxreg.solvers.certify.local.verdict import Finding, Verdict
from jaxreg.solvers.loops import each

_LONG = 1 / 256
"""A profile that is level over this share of the parameters' size is flat."""
_BENT = 1e-4
"""A valley bends if following it takes a profile this far across its ray, as a share of the way along."""
_RADIAL = 1e-2
"""A line that passes the origin within this share of the way there is taken to meet it."""
_CLEARLY = 1e3
"""The factor by which one quantity must exceed another, where both are rough estimates."""


class _Line(NamedTuple):
    """A direction through the candidate, and what the quadratic model says of it."""

    direction: Array
    """Of the parameters' own size."""
    scaled: Array
    """In scaled parameters, with 1 as its largest entry."""
    is_axis: Array
    is_dead: Array
    """Whether it moves only parameters that have neither slope nor curvature."""
    is_weak: Array
    """Whether the effects of several parameters cancel along it."""
    promised: Array
    """Twice the fall that the model expects."""


class _Shape(NamedTuple):
    """What the two profiles show together."""

    flat: Array
    bent: Array
    """Whether they followed a valley, and may have ended only because they lost it."""
    one_sided: Array
    """Whether one is level for good and the other is not, as at a hinge or on an asymptote."""


def verdict_along(
    objective: Objective, candidate: Candidate, model: Model, dead: Array, direction: Array
) -> Verdict:
    """`dead` marks the parameters that have neither slope nor curvature."""
    line = _line(candidate, model, dead, direction)

    def corrector(gradient: Array) -> Array:
        return np.where(line.is_weak, model.corrector(gradient), 0)

    both_ways = np.stack([line.direction, -line.direction])
    sides = each(lambda way: profile(objective, candidate, Ray(way, corrector)), both_ways)
    shape, lower_side = _shape(candidate, line, sides), _side(sides, np.argmin(sides.lowest.at.value))
    if not lower_side.lowest.distance and not shape.bent:
        lower_side = _with_hidden_dip(objective, candidate, sides, shape) or lower_side

    lowest = lower_side.lowest
    if lowest.distance > 0:
        finding = _after_fall(candidate, line, lower_side, shape)
    else:
        finding = _without_fall(objective, candidate, line, sides, shape)
    fall = candidate.at.value - lowest.at.value
    blocked = line.is_axis & np.all(sides.end == RISES) & _is_sloping(candidate, line)
    blocked &= _CLEARLY * fall < line.promised
    return Verdict(finding, line.scaled, lowest.point, lowest.at.value, blocked & (line.scaled != 0))


def _line(candidate: Candidate, model: Model, dead: Array, direction: Array) -> _Line:
    point, scales = candidate.point, parameter_scales(candidate)
    scaled = direction / scales
    scaled = scaled / abs(scaled).max()
    scaled = np.where(abs(scaled) > least_curvature(point), scaled, 0)
    is_axis, direction = (scaled != 0).sum() == 1, scaled * scales
    # Its length is the distance to the point on the line that is nearest to the origin.
    size = scaled @ (point / scales) / (scaled @ scaled)
    # That is next to nothing on a line at right angles, so some parameter must change by its own size too.
    shortest = abs(point[scaled != 0] / direction[scaled != 0]).min()
    size = np.copysign(max(abs(size), shortest), size)
    direction = np.where(size != 0, size * direction, direction / abs(direction).max())
    # A line that all but meets the origin must meet it exactly. A ratio of parameters would vary near a miss.
    radial = point * (abs(scaled) > _RADIAL)
    miss = abs((direction - radial) / scales).max()
    is_weak = model.is_weak(candidate, direction) & ~is_axis
    direction = np.where((is_weak | is_axis) & (miss < _RADIAL * abs(size)), radial, direction)

    curvature = abs(direction @ model.times(direction)) + least_curvature(point) * candidate.energy(direction)
    promised = (candidate.at.gradient @ direction) ** 2 / np.where(curvature > 0, curvature, np.inf)
    return _Line(direction, scaled, is_axis, np.all(dead | (scaled == 0)), is_weak, promised)


def _shape(candidate: Candidate, line: _Line, sides: Profile) -> _Shape:
    scales, level = parameter_scales(candidate), sides.level
    long = level.distance >= _LONG
    across, along = (
        abs(level.offset / scales).max(axis=1),
        level.distance * abs(line.direction / scales).max(),
    )
    bent = np.any(long & (across > _BENT * along))
    # Along an axis, a long level stretch may also be the bottom of `1 + x**4`. A floor has no slope at all.
    floor = level.at.gradient @ line.direction == 0
    flat = np.any((sides.end == LEVEL) | long & (line.is_weak | floor))
    closed = (sides.end == RISES) | (sides.end == UNDEFINED)
    return _Shape(flat, bent, ~bent & np.any(sides.end == LEVEL) & closed.any())


def _is_sloping(candidate: Candidate, line: _Line) -> Array:
    return line.promised > _CLEARLY * candidate.slack


def _after_fall(candidate: Candidate, line: _Line, side: Profile, shape: _Shape) -> Finding:
    """The finding where a profile went lower than the candidate."""
    lowest = side.lowest
    tangent = candidate.at.gradient @ (lowest.point - candidate.point)
    below_tangent = lowest.at.value - candidate.at.value < _CLEARLY * np.minimum(tangent, 0)
    return _gravest(
        (Finding.SADDLE, below_tangent & ~_is_sloping(candidate, line)),
        (Finding.WALL, side.end == UNDEFINED),
        (Finding.ASYMPTOTE, (side.end == LEVEL) | shape.bent),
        (Finding.SHORT, lowest.distance > 0),
    )


def _without_fall(
    objective: Objective, candidate: Candidate, line: _Line, sides: Profile, shape: _Shape
) -> Finding:
    """The finding where no profile went lower. It passes if they rise, or are level for a true reason."""
    ends = sides.end
    near = sides.level.distance < _LONG
    walled = line.is_axis & np.any((ends == UNDEFINED) & (near | ~shape.flat & (ends[::-1] == RISES)))
    # The model may promise a fall along a level valley that is too far off for a profile to see.
    unseen_fall = _is_sloping(candidate, line) & line.is_weak & (shape.bent | np.any(ends == LEVEL))

    idle = line.is_dead | line.is_axis & np.all(ends == LEVEL)
    fading = shape.one_sided & ~idle
    # With no loss left, saturated terms have nothing to hide.
    redundant = shape.flat & line.is_weak & ~fading & (abs(candidate.at.value) > _CLEARLY * candidate.slack)
    place = np.where(fading, sides.level.point[np.argmax(ends == LEVEL)], candidate.point)
    response = Response(np.False_, np.False_)
    if idle | fading | redundant:
        response = objective.response(place, line.direction, _yardstick(candidate, line))
    asymptote, rough = fading & response.has_slope, False
    if not shape.bent:
        tail, rough = _tail_and_roughness(objective, candidate, line, sides, shape)
        # Across several parameters, the rounding of other terms can look like a slope.
        asymptote = tail or (asymptote and line.is_axis)
    return _gravest(
        (Finding.WALL, walled),
        (Finding.PLATEAU, idle & response.has_slope | redundant & response.hides_slope),
        (Finding.ASYMPTOTE, asymptote | unseen_fall),
        (Finding.ROUGH, rough),
        (Finding.FLAT, shape.flat),
    )


def _gravest(*cases: tuple[Finding, Array]) -> Finding:
    return max((finding for finding, holds in cases if holds), default=Finding.MINIMUM)


def _yardstick(candidate: Candidate, line: _Line) -> Array:
    """A direction as long as the line's, in which all parameters move."""
    scales = parameter_scales(candidate)
    return abs(line.direction / scales).max() * scales * np.cos(np.arange(len(scales)))


def _with_hidden_dip(
    objective: Objective, candidate: Candidate, sides: Profile, shape: _Shape
) -> Profile | None:
    """After a long level stretch, the trials may have stepped over a dip just before the rise."""
    for side in (_side(sides, 0), _side(sides, 1)):
        if side.end != LEVEL and (shape.one_sided or side.level.distance >= _LONG):
            # A profile that ended on a bound has seen only that the bound is as high as the candidate.
            foot: Trial = onsets.onset(objective, candidate, side.level, side.last)
            if foot is not side.last and foot.at.value < candidate.at.value:
                return side._replace(end=np.asarray(RISES), lowest=foot)
    return None


def _tail_and_roughness(
    objective: Objective, candidate: Candidate, line: _Line, sides: Profile, shape: _Shape
) -> tuple[bool, bool]:
    """Whether a one-sided rise has a tail, and whether another rise is only noise or a jump."""
    tail = rough = False
    for side, way in ((_side(sides, 0), line.direction), (_side(sides, 1), -line.direction)):
        if shape.one_sided and side.end != LEVEL:
            tail = onsets.has_tail(objective, candidate, side, way)
        elif side.end == RISES:
            rough |= (
                onsets.smooth_rise(objective, candidate, side.last.point, side.last.distance * way) is None
            )
    return tail, rough


def _side(sides: Profile, index: Array) -> Profile:
    return jax.tree.map(lambda leaf: leaf[index], sides)
