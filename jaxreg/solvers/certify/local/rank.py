"""The optimality test for a traced curve, from QR factorizations of its weighted Jacobian.

A trace compiles every branch, and the profiles of `directions.py` would be most of the program; float32 also
leaves them too few digits. This asks for the same evidence as `certificate.py`, and is stricter in doubt:

1. No Gauss-Newton step gains anything. The factorization resolves twice the digits that the Hessian does.
2. The factor's diagonal is steady over many negligible steps. On an asymptote it fades.
3. Any loss of rank is the model's own, or comes from a height of zero. Saturation loses rank only locally.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, select
from jaxreg.objectives import Evaluation
from jaxreg.objectives.curve import CurveProblem
from jaxreg.objectives.traced import terms_at
from jaxreg.solvers.certify.local.candidate import NOISE_SHARE, PROBE_STEPS
from jaxreg.solvers.certify.local.curves import NUDGE, CurveTest, least_norm_mean
from jaxreg.solvers.newton_step import slope_noise

_ROUNDING_UNITS = 4  # A sum that cancels to within so many rounding units of its terms is taken for zero.
_MOST_DRIFT = 1.5  # The factor by which a steady pivot may change.
_POLISHED = 1 / 4  # The share of the solver's allowance for rounding that Gauss-Newton steps reach.
_CHANCE = 6.0  # A t statistic that a column of rounding errors seldom reaches against the residuals.
_SHRINKAGE = 1e-3  # Scaling the parameters by this brings them back from an asymptote.

_HERE, _PROBE, _LIFTED, _POISONED, _START, _NUDGED, _SHRUNK = range(7)
"""The points at which the Jacobian is factored, in order. At full rank the first two are enough."""


class Secants(NamedTuple):
    """For a loss that may have kinks."""

    width: Array
    touching: Array
    """Whether the descent ended with rows on kinks. The secants' curvature then tells only their width."""


class _Factor(NamedTuple):
    """Of the Jacobian at one point. Each array has a row, or an entry, for each parameter."""

    whitener: Array
    """The inverse of R's transpose: moves of the parameters that change the predictions by Q's columns."""
    scores: Array
    """The objective's slopes along those moves."""
    lengths: Array
    """Of the Jacobian's columns; NaN where a prediction is not finite."""

    @property
    def independent(self) -> Array:
        return _exceeds_rounding(self.whitener, self.lengths)


class _Evidence(NamedTuple):
    stage: Array
    place: Array
    """The point of that stage."""
    here: _Factor
    steady: Array
    lifted_rank: Array
    """The rank to be expected of the model anywhere, if the candidate is a flat minimum."""
    structural: Array
    """Whether every point so far bears that out."""

    def is_deficient(self, free: Array) -> Array:
        return jnp.any(free & ~self.here.independent)


def certify_by_rank(
    test: CurveTest, secants: Secants | None, point: Array, at: Evaluation
) -> tuple[Array, Array]:
    """Whether the point passes; and the Gauss-Newton point if a solver should go on, else its own."""
    problem, candidate, eps = test.problem, test.candidate(point, at), epsilon(point)
    free, curvature = candidate.free, at.curvature
    if secants is not None:
        # That of the parabola with the loss's value and slope.
        curvature = jnp.where(secants.touching & (at.value != 0), at.slope**2 / abs(2 * at.value), curvature)
    zeroed = test.with_true_zeros(candidate)
    tolerance = candidate.tolerance + candidate.floor
    radius = PROBE_STEPS * jnp.sqrt(tolerance + eps**1.5 * curvature * at.size**2)
    seen = _evidence(test, partial(_factor, problem, secants, curvature), zeroed, free, radius)
    here = seen.here

    # Each of these is twice a decrease of the value, as a squared score is.
    rows = jnp.count_nonzero(problem.curve.shares).astype(point.dtype)
    variance = at.slope**2 / curvature
    noise = slope_noise(at) * (_POLISHED if secants is None else 1)
    negligible = 2 * tolerance + NOISE_SHARE * variance / rows + noise**2 / curvature
    by_chance = variance * _CHANCE**2 / (_CHANCE**2 + jnp.maximum(rows - len(point), 1))

    scores: Array = jnp.where(here.independent, here.scores, 0)
    if secants is None and problem.curve.may_have_kinks:
        step = -radius * scores / jnp.linalg.norm(scores)
        across = problem.evaluate(problem.penalty.project(zeroed + step @ here.whitener))
        scores = least_norm_mean(scores, here.independent * (here.whitener @ across.gradient) - step)
    stationary = scores @ scores <= negligible
    # A column that differs from the others only in its last digit, as a timestamp can, may yet be real.
    unreal = jnp.all(here.independent | (here.scores**2 <= by_chance + negligible))
    # So may the last of a series whose pivots fall steadily, as the powers of a year do.
    distinct = jnp.all(~here.independent | (abs(here.whitener) @ here.lengths < eps**-0.5))
    explained = ~seen.is_deficient(free) | seen.structural & unreal & distinct
    newton_point = problem.penalty.project(zeroed - scores @ here.whitener)
    onward = seen.steady & ~stationary & jnp.isfinite(newton_point).all()
    return stationary & seen.steady & explained, jnp.where(onward, newton_point, point)


def _evidence(
    test: CurveTest, factor: Callable[[Array, Array], _Factor], point: Array, free: Array, radius: Array
) -> _Evidence:
    """Factor the Jacobian at each stage's point, in one loop, so that the model is compiled once."""
    start = test.start
    pattern = np.cos(np.arange(len(start)), dtype=start.dtype)
    nudged = start + NUDGE * pattern * jnp.where(start == 0, 1, start)

    def gather(seen: _Evidence) -> _Evidence:
        among = jnp.where(seen.stage == _PROBE, seen.here.independent, free)
        new = factor(test.problem.penalty.project(seen.place), among)
        stage, rank = seen.stage, new.independent.sum()
        here = select(stage == _HERE, new, seen.here)
        drift = new.whitener.diagonal() / here.whitener.diagonal()
        steady = jnp.all(~here.independent | (drift <= _MOST_DRIFT) & (1 / drift <= _MOST_DRIFT))
        lifted_rank = jnp.where(stage == _LIFTED, rank, seen.lifted_rank)
        # NaN in a parameter that the model does not use reaches no prediction. In a saturated one it does.
        structural = jnp.where(stage == _POISONED, jnp.isfinite(new.lengths).all(), rank <= lifted_rank)

        probe = point + jnp.where(here.scores > 0, -radius, radius) * here.independent @ here.whitener
        # A height of zero has an effect, or is held by a bound. Lifting it wakes the parameters of its shape.
        lifted = jnp.where((point == 0) & (~free | (here.lengths > 0)), abs(nudged), point)
        poisoned = jnp.where(free & (new.lengths == 0), jnp.nan, seen.place)
        place = jax.lax.select_n(stage, probe, lifted, poisoned, start, nudged, _SHRINKAGE * point, point)
        steady = jnp.where(stage == _PROBE, steady, seen.steady)
        return _Evidence(stage + 1, place, here, steady, lifted_rank, seen.structural & structural)

    def is_open(seen: _Evidence) -> Array:
        return seen.stage <= jnp.where(seen.is_deficient(free), _SHRUNK, _PROBE)

    blank = _Factor(jnp.zeros((len(start), len(start)), start.dtype), 0 * start, 0 * start)
    first = _Evidence(jnp.int32(_HERE), point, blank, jnp.asarray(True), len(start), jnp.asarray(True))
    return jax.lax.while_loop(is_open, gather, first)


def _factor(
    problem: CurveProblem, secants: Secants | None, curvature: Array, point: Array, free: Array
) -> _Factor:
    """Modified Gram-Schmidt on the `free` columns. With rows on kinks, all have this `curvature`."""
    design, y, shares, predictions = problem.table(point)
    width = None if secants is None else secants.width
    _, slopes, curvatures, *_ = terms_at(problem.loss, predictions, y, abs(predictions) + abs(y), width)
    if secants is not None:
        curvatures = jnp.where(secants.touching, curvature, curvatures)
    if not problem.loss.is_squared:
        # A row that passes onto a straight tail, as Huber's loss has, must not look like a fading one.
        curvatures = jnp.where((curvatures == 0) & (slopes != 0), abs(curvatures).max(), curvatures)
    design = jnp.where(free[:, None], design, 0)
    weighted = design * jnp.sqrt(shares * abs(curvatures))
    lengths = jnp.linalg.norm(jnp.where(jnp.isfinite(predictions), weighted, jnp.nan), axis=1)
    size, n_rows = design.shape

    def eliminate(sweep: Array, table: Array) -> Array:
        # Each column is swept twice, since a long sum's rounding can exceed all that should be left.
        j = sweep // 2
        products = table[:, :n_rows] @ table[j, :n_rows]
        inverse = jnp.where(products[j] > 0, jax.lax.rsqrt(products[j]), 0)
        unit, places = table[j] * inverse, jnp.arange(size)
        later = (places > j) & _exceeds_rounding(unit[n_rows:], lengths)
        reduced = table - (later * products * inverse)[:, None] * unit[None]
        return jnp.where((places == j)[:, None], unit, reduced)

    # The identity beside the columns records how they are combined.
    table = jnp.hstack([weighted, jnp.eye(size, dtype=point.dtype)])
    whitener = jax.lax.fori_loop(0, 2 * size, eliminate, table)[:, n_rows:]
    return _Factor(whitener, whitener @ design @ (shares * slopes), lengths)


def _exceeds_rounding(combinations: Array, lengths: Array) -> Array:
    """Whether these combinations of the columns, which have unit length, are more than their rounding."""
    terms = abs(combinations) @ lengths
    return (terms > 0) & (_ROUNDING_UNITS * epsilon(lengths) * terms < 1)
