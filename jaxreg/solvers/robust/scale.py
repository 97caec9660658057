"""Robust losses whose threshold follows the residuals' scale: a loop around the fixed-threshold fit."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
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
from jaxreg.solvers.robust.threshold import next_threshold, tracked

_NORMAL_MAD = 0.6744897501960817
Run = Callable[[LinearProblem, Start | None], Solution]
Median = Callable[[Any, np.ndarray], float]


def with_estimated_scale(
    problem: LinearProblem,
    start: Start | None,
    run: Run,
    pilot: Run,
    median: Median | None = None,
) -> tuple[LinearProblem, Solution]:
    """Solve `threshold = tuning * median(|r|) / 0.6745`, where `r` are the residuals of that threshold's fit.

    `run` is the chosen solver, and `pilot` the default one, which makes the first fit. The problem that comes
    back holds the threshold; where the scale is zero it holds the absolute loss.
    """
    # In memory, the passes that a sample and joint steps would spare cost less than they do.
    convex, track = (
        problem.loss.family.convex,
        median is None and problem.rows.streamed and problem.columns.full,
    )
    median, guess = median or median_residual, None
    if track and convex and start is None and problem.rows.sample is not None:
        guess = _from_sample(problem, len(problem.rows.sample.y), pilot)
    if guess is None:
        first = replace(problem, loss=losses.squared if convex else losses.absolute)
        start = start or Start(pilot(first, None).point)
        guess = start, _tuning(problem) * median(problem, start.point)
    return _settled(problem, *guess, run, pilot, median, 1e-8, track)


def _settled(
    problem: LinearProblem,
    start: Start,
    threshold: float,
    run: Run,
    pilot: Run,
    median: Median,
    tol: float,
    track: bool,
) -> tuple[LinearProblem, Solution]:
    """Fit and take the median in turn. With `track`, the first rounds try to leap to the end."""
    exact, tuning = replace(problem, loss=losses.absolute), _tuning(problem)
    tried: list[tuple[float, float]] = []
    # A scale on its way to zero may take the point with it, so a collapse is also judged by where it began.
    collapsed, fallback = 1e-4 * threshold, None
    for _ in range(200):
        if threshold <= max(collapsed, 1e-13 * problem.magnitude(start.point)):
            if fallback is not None:
                return exact, fallback
            fallback = pilot(exact, None)
            start, threshold = Start(fallback.point), tuning * median(problem, fallback.point)
            # A plane through many zeros is itself only rounding, and then the other targets set the scale.
            if threshold <= 1e-13 * problem.magnitude(start.point) or (
                threshold <= 1e-9 * collapsed
                and threshold <= 1e-13 * problem.rows.reduce(_least_target, merge=min)
            ):
                return exact, fallback
            collapsed, tried = 1e-4 * threshold, []
        if track and len(tried) < 3:
            point, threshold = tracked(problem, start.point, threshold, tuning)
            start = Start(point)
        current = replace(problem, loss=replace(problem.loss, parameters=(float(threshold),)))
        found = run(current, start)
        is_near = median is median_residual and tried and abs(tried[-1][1]) < 3e-3 * threshold
        measure = partial(median_residual, near=threshold / tuning) if is_near else median
        start, implied = Start(found.point, found.hessian), tuning * measure(problem, found.point)
        allowed = tol * threshold + 1e-14 * problem.magnitude(found.point)
        if found.failed or abs(implied - threshold) <= allowed:
            return current, found
        # A bracket that has closed on no root came from fits that have since become more exact.
        stale = bool(tried) and abs(threshold - tried[-1][0]) < tol * threshold / 100
        tried = [*([] if stale else tried), (threshold, implied - threshold)]
        threshold = next_threshold(tried, implied)
    return current, found.failing(
        Status.NO_PROGRESS, f"The scale of {problem.loss} did not settle; pass the threshold."
    )


@sparse_safe
def _least_target(block: Block) -> float:
    return np.abs(block.y).min(where=block.y != 0, initial=np.inf)


def _tuning(problem: LinearProblem) -> float:
    return (problem.loss.family.tuning or 0) / _NORMAL_MAD


def _from_sample(problem: LinearProblem, count: int, pilot: Run) -> tuple[Start, float] | None:
    """The point and the threshold that suit a sample, if its fit converges."""
    part = sample(problem, count).problem
    start = Start(problem.penalty.project(least_squares_point(problem)))
    threshold = _tuning(problem) * median_residual(part, start.point)
    tol = 2e-3 if part.n_rows < problem.n_rows else 1e-8
    settled, found = _settled(part, start, threshold, pilot, pilot, median_residual, tol, False)
    threshold = 0.0 if settled.loss.slopes else settled.loss.parameters[0]
    return None if found.failed else (Start(found.point), threshold)


def median_residual(problem: LinearProblem, point: np.ndarray, near: float | None = None) -> float:
    """The weighted median of `|r|`, which is quicker to find if it is known to be very `near` some value."""

    def sizes(block: Block) -> np.ndarray:
        return np.abs(problem.scaling.predict(block, point) - block.y)

    if isinstance(problem.rows, ShardedRows):
        return devices.median_residual(problem, point)
    if not problem.rows.plain or (near is not None and problem.n_rows > 2**17):
        return bounded_median(problem.rows, sizes, problem.weight, problem.n_rows, near)
    found = problem.rows.reduce(lambda block: [(sizes(block), block.weight)], merge=operator.add)
    values, weights = zip(*found, strict=True)
    return weighted_median(np.concatenate(values), None if weights[0] is None else np.concatenate(weights))
