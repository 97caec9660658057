"""Robust losses whose threshold follows the residuals' scale: a loop around the fixed-threshold fit."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.objectives import LinearProblem, devices
from jaxreg.objectives.start import least_squares_point
from jaxreg.objectives.subsample import sample
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.median import bounded_median, weighted_median
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.base import Solution, Start, Status
from jaxreg.solvers.nuisance.fixed_point import MOST_ROUNDS, Run, Tried, next_value, recorded, with_parameter
from jaxreg.solvers.nuisance.threshold import joint_steps

NORMAL_MAD = 0.6744897501960817
"""The median absolute value of a standard normal."""
_TOLERANCE, _SAMPLE_TOLERANCE = 1e-8, 2e-3  # Of the threshold. A sample's is about its sampling error.
_ROUNDING = 1e-13  # Of a residual, as a share of the predictions.
_COLLAPSED, _VANISHED = 1e-4, 1e-9  # A scale that shrinks by the first may be zero, and by both is.
_NEAR = 3e-3  # After so small a change, the next median is sought beside the last.
_JOINT_ROUNDS = 3  # Joint steps have no safeguard, so later rounds do without them.
_SORTED_ROWS = 2**17  # Up to so many, a search near a known value saves nothing.

Median = Callable[[Any, np.ndarray], float]


def with_estimated_scale(
    problem: LinearProblem, start: Start | None, run: Run, pilot: Run, median: Median | None = None
) -> tuple[LinearProblem, Solution]:
    """Solve `threshold = tuning * median(|r|) / 0.6745`, where `r` are the residuals of that threshold's fit.

    `run` is the chosen solver, and `pilot` the default one, which makes the first fit. The problem that comes
    back holds the threshold; where the scale is zero it holds the absolute loss.
    """
    # In memory, the passes that a sample and joint steps would spare cost less than they do.
    spares_passes = median is None and problem.rows.streamed and problem.columns.full
    median = median or median_residual
    convex, guess = problem.loss.family.convex, None
    if spares_passes and convex and start is None and problem.rows.sample is not None:
        guess = _from_sample(problem, len(problem.rows.sample.y), pilot)
    if guess is None:
        first = replace(problem, loss=losses.squared if convex else losses.absolute)
        start = start or Start(pilot(first, None).point)
        guess = start, _tuning(problem) * median(problem, start.point)
    return _fixed_point(problem, *guess, run, pilot, median, _TOLERANCE, spares_passes)


def _fixed_point(
    problem: LinearProblem,
    start: Start,
    threshold: float,
    run: Run,
    pilot: Run,
    median: Median,
    tol: float,
    takes_joint_steps: bool,
) -> tuple[LinearProblem, Solution]:
    """Fit and take the median in turn. Joint steps let the first rounds leap to the end."""
    absolute, tuning = replace(problem, loss=losses.absolute), _tuning(problem)
    tried: Tried = []
    # A scale on its way to zero may take the point with it, so a collapse is also judged by where it began.
    collapsed, limit = _COLLAPSED * threshold, None
    for _ in range(MOST_ROUNDS):
        if threshold <= max(collapsed, _ROUNDING * problem.magnitude(start.point)):
            if limit is not None:
                return absolute, limit
            limit = pilot(absolute, None)
            start, threshold = Start(limit.point), tuning * median(problem, limit.point)
            if threshold <= _ROUNDING * problem.magnitude(start.point):
                return absolute, limit
            # A plane through many zeros is itself only rounding, and then the other targets set the scale.
            if threshold <= _VANISHED * collapsed and threshold <= _ROUNDING * _least_target(problem):
                return absolute, limit
            collapsed, tried = _COLLAPSED * threshold, []
        if takes_joint_steps and len(tried) < _JOINT_ROUNDS:
            point, threshold = joint_steps(problem, start.point, threshold, tuning)
            start = Start(point)
        current = with_parameter(problem, threshold)
        found = run(current, start)
        if median is median_residual and tried and abs(tried[-1][1]) < _NEAR * threshold:
            implied = tuning * median_residual(problem, found.point, near=threshold / tuning)
        else:
            implied = tuning * median(problem, found.point)
        allowed = tol * threshold + _ROUNDING / 10 * problem.magnitude(found.point)
        if found.failed or abs(implied - threshold) <= allowed:
            return current, found
        tried = recorded(tried, threshold, implied, tol)
        start, threshold = Start(found.point, found.hessian), next_value(tried, implied)
    message = f"The scale of {problem.loss} did not settle; pass the threshold."
    return current, found.failing(Status.NO_PROGRESS, message)


def _least_target(problem: LinearProblem) -> float:
    least = sparse_safe(lambda block: abs(block.y).min(where=block.y != 0, initial=np.inf))
    return problem.rows.reduce(least, merge=min)


def _tuning(problem: LinearProblem) -> float:
    return (problem.loss.family.tuning or 0) / NORMAL_MAD


def _from_sample(problem: LinearProblem, count: int, pilot: Run) -> tuple[Start, float] | None:
    """The point and the threshold that suit a sample, if its fit converges."""
    part = sample(problem, count).problem
    start = Start(problem.penalty.project(least_squares_point(problem)))
    threshold = _tuning(problem) * median_residual(part, start.point)
    tol = _SAMPLE_TOLERANCE if part.n_rows < problem.n_rows else _TOLERANCE
    settled, found = _fixed_point(part, start, threshold, pilot, pilot, median_residual, tol, False)
    threshold = 0.0 if settled.loss.slopes else settled.loss.parameters[0]
    return None if found.failed else (Start(found.point), threshold)


def median_residual(problem: LinearProblem, point: np.ndarray, near: float | None = None) -> float:
    """The weighted median of `|r|`, which is quicker to find if it is known to be very `near` some value."""

    def sizes(block: Block) -> np.ndarray:
        return abs(problem.predict(block, point) - block.y)

    if isinstance(problem.rows, ShardedRows):
        return devices.median_residual(problem, point)
    if not problem.rows.plain or (near is not None and problem.n_rows > _SORTED_ROWS):
        return bounded_median(problem.rows, sizes, problem.weight, problem.n_rows, near)
    found = problem.rows.reduce(lambda block: [(sizes(block), block.weight)], merge=operator.add)
    values, weights = zip(*found, strict=True)
    return weighted_median(np.concatenate(values), None if weights[0] is None else np.concatenate(weights))
