"""The second part of the optimality test: a verdict from the profiles on both sides of each direction."""

import numpy as np

from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.certify.local.candidate import LEAST_CURVATURE, Candidate, SpectralModel
from jaxreg.solvers.certify.local.profiles import End, Profile, has_tail, hidden_dip, profile, rises_smoothly
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

_LONG = 1 / 256  # A profile that is level over this share of the parameters' size is flat.
_BENT = 1e-4  # A valley bends if following it leads this far across the ray, as a share of the way along.
_RADIAL = 1e-2  # A line that passes the origin within this share of the way there is taken to meet it.
_CLEARLY = 1e3  # The factor by which one quantity must exceed another, where both are rough estimates.


def verdict_by_profiles(candidate: Candidate, model: SpectralModel, axes: np.ndarray) -> Verdict:
    """Along the axes with these indices, Newton's step, the radius, and the directions of least curvature."""
    point, free, rng = candidate.point, candidate.free, np.random.default_rng(0)
    verdict = Verdict.minimum(candidate)
    all_inert = model.inert * candidate.scales * rng.uniform(1, 2, len(point))
    if model.inert.all() and candidate.oracle.response(point, all_inert, all_inert).has_slope:
        # Nothing here shows the way, and a blind search would end anywhere.
        return verdict._replace(finding=Finding.PLATEAU, direction=np.ones_like(point))

    units = (np.arange(len(point)) == axes[:, None]) * free * 1.0
    # A decrease of third order, as in `x * y * z`, shows only where the weak directions are mixed.
    weak = np.array([model.is_weak(candidate, direction) for direction in model.weakest])
    mixture = (weak.sum() > 1) * (weak * rng.uniform(-1, 1, len(weak))) @ model.weakest
    for direction in (*units, all_inert, model.newton_step, point * free, mixture, *model.weakest):
        if direction.any() and np.isfinite(direction.sum()):
            verdict = verdict.combined(_Line(candidate, model, direction).verdict())
    return verdict


class _Line:
    """A line through the candidate: what the quadratic model says of it, and its two profiles."""

    def __init__(self, candidate: Candidate, model: SpectralModel, direction: np.ndarray) -> None:
        self.candidate = candidate
        scaled = direction / candidate.scales
        scaled = scaled / abs(scaled).max()
        self.scaled = np.where(abs(scaled) > LEAST_CURVATURE, scaled, 0)
        self.is_axis = np.count_nonzero(self.scaled) == 1
        self.is_inert = model.inert[self.scaled != 0].all()
        direction, length = self._of_own_size()
        self.is_weak = not self.is_axis and model.is_weak(candidate, direction)
        """Whether the effects of several parameters cancel along it."""

        # A line that all but meets the origin must meet it exactly: a ratio of parameters varies near a miss.
        radial = candidate.point * (abs(self.scaled) > _RADIAL)
        miss = abs((direction - radial) / candidate.scales).max()
        if (self.is_weak or self.is_axis) and miss < _RADIAL * length:
            direction = radial
        self.direction = direction

        curvature = abs(direction @ model.times(direction))
        curvature += LEAST_CURVATURE * candidate.squared_norm(direction)
        self.decrement = (candidate.at.gradient @ direction) ** 2 / curvature if curvature > 0 else 0.0
        self.is_sloping = self.decrement > _CLEARLY * candidate.slack

        corrector = model.corrector if self.is_weak else np.zeros_like
        self.sides = [profile(candidate, way, corrector) for way in (direction, -direction)]
        self.ends = {side.end for side in self.sides}
        self.is_bent = any(map(self._is_bent, self.sides))
        """Whether a profile followed a valley, and may have ended only because it lost it."""
        is_closed = bool(self.ends & {End.RISES, End.UNDEFINED})
        self.is_one_sided = End.LEVEL in self.ends and is_closed and not self.is_bent
        """Whether one side is level for good and the other is not, as at a hinge or on an asymptote."""

    def verdict(self) -> Verdict:
        candidate = self.candidate
        side = self._lower_side()
        lowest = side.lowest
        finding = self._with_decrease(side) if lowest.distance > 0 else self._without_decrease()
        falls_short = _CLEARLY * (candidate.at.value - lowest.at.value) < self.decrement
        is_blocked = self.is_axis and self.is_sloping and falls_short and self.ends == {End.RISES}
        blocked = is_blocked & (self.scaled != 0)
        return Verdict(finding, candidate.point, self.scaled, lowest.point, lowest.at.value, blocked)

    def _of_own_size(self) -> tuple[np.ndarray, float]:
        """The direction that leads to the line's point nearest the origin, and its scaled length."""
        point, scaled, scales = self.candidate.point, self.scaled, self.candidate.scales
        direction = scaled * scales
        to_nearest = scaled @ (point / scales) / (scaled @ scaled)
        # That is next to nothing on a line at right angles, so some parameter must change by its size too.
        length = max(abs(to_nearest), abs(point[scaled != 0] / direction[scaled != 0]).min())
        if length == 0:
            return direction / abs(direction).max(), length
        return np.copysign(length, to_nearest) * direction, length

    def _lower_side(self) -> Profile:
        lower = min(self.sides, key=lambda side: side.lowest.at.value)
        if lower.lowest.distance or self.is_bent:
            return lower
        for side in self.sides:
            was_long_level = self.is_one_sided or side.level.distance >= _LONG
            if side.end is not End.LEVEL and was_long_level and (dip := hidden_dip(self.candidate, side)):
                return side._replace(end=End.RISES, lowest=dip)
        return lower

    def _with_decrease(self, side: Profile) -> Finding:
        """The finding where a profile went lower than the candidate."""
        at, lowest = self.candidate.at, side.lowest
        tangent = at.gradient @ (lowest.point - self.candidate.point)
        if lowest.at.value - at.value < _CLEARLY * min(tangent, 0) and not self.is_sloping:
            return Finding.SADDLE
        if side.end is End.UNDEFINED:
            return Finding.DOMAIN_EDGE
        if side.end is End.LEVEL or self.is_bent:
            return Finding.ASYMPTOTE
        return Finding.LOWER_POINT

    def _without_decrease(self) -> Finding:
        """The finding where no profile went lower. It passes if they rise, or are level for a true reason."""
        candidate, ends = self.candidate, self.ends
        is_flat = any(map(self._is_flat, self.sides))
        is_at_edge = any(side.end is End.UNDEFINED and side.level.distance < _LONG for side in self.sides)
        if self.is_axis and (is_at_edge or (ends == {End.UNDEFINED, End.RISES} and not is_flat)):
            return Finding.DOMAIN_EDGE

        if self.is_inert or (self.is_axis and ends == {End.LEVEL}):
            if self._response(candidate.point).has_slope:
                return Finding.PLATEAU
        elif self.is_one_sided:
            # Across several parameters, the rounding of other terms can look like a slope.
            far = next(side.level for side in self.sides if side.end is End.LEVEL)
            if self.is_axis and self._response(far.point).has_slope:
                return Finding.ASYMPTOTE
        elif is_flat and self.is_weak:
            # With no loss left, saturated terms have nothing to hide.
            has_loss = abs(candidate.at.value) > _CLEARLY * candidate.slack
            if has_loss and self._response(candidate.point).hides_slope:
                return Finding.PLATEAU

        # The model may predict a decrease along a level valley that is too far off for a profile to see.
        if self.is_sloping and self.is_weak and (self.is_bent or End.LEVEL in ends):
            return Finding.ASYMPTOTE
        if self.is_sloping and self.is_weak and self._misses_decrease():
            return Finding.NONSMOOTH
        if self.is_one_sided:
            if any(has_tail(candidate, side) for side in self.sides if side.end is not End.LEVEL):
                return Finding.ASYMPTOTE
        elif not self.is_bent:
            rising = [side for side in self.sides if side.end is End.RISES]
            if not all(rises_smoothly(candidate, side) for side in rising):
                return Finding.NONSMOOTH
        return Finding.FLAT if is_flat else Finding.MINIMUM

    def _misses_decrease(self) -> bool:
        """Whether the values stay level where the slope promises a fall. At a kink they rise at once."""
        level_length = min(side.level.distance for side in self.sides)
        promised = abs(self.candidate.at.gradient @ self.direction) * level_length
        return bool(promised > _CLEARLY * self.candidate.slack)

    def _is_bent(self, side: Profile) -> bool:
        level, scales = side.level, self.candidate.scales
        along = level.distance * abs(self.direction / scales).max()
        return level.distance >= _LONG and abs(level.offset / scales).max() > _BENT * along

    def _is_flat(self, side: Profile) -> bool:
        # Along an axis, a long level stretch may also be the bottom of `1 + x**4`. A floor has no slope.
        is_floor = side.level.at.gradient @ self.direction == 0
        return side.end is End.LEVEL or (side.level.distance >= _LONG and (self.is_weak or is_floor))

    def _response(self, point: np.ndarray) -> Response:
        """How the value would vary along the line there, if nothing saturated."""
        scales = self.candidate.scales
        generic = abs(self.direction / scales).max() * scales * np.cos(np.arange(len(scales)))
        return self.candidate.oracle.response(point, self.direction, generic)
