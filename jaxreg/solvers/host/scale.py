"""Robust losses whose threshold follows the residuals' scale: a loop around the fixed-threshold fit."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.problem import Problem
from jaxreg.rows import Block
from jaxreg.rows.median import bounded_median
from jaxreg.solvers.skeleton import Solution, Start

_NORMAL_MAD = 0.6744897501960817
Run = Callable[[Problem, Start | None], Solution]


def with_estimated_scale(
    problem: Problem,
    start: Start | None,
    run: Run,
    pilot: Run,
    median: Callable[[Any, np.ndarray], float] | None = None,
) -> tuple[Problem, Solution]:
    """Solve `threshold = tuning * median(|r|) / 0.6745`, where `r` are the residuals of that threshold's fit.

    `run` is the chosen solver, and `pilot` the default one, which makes the first fit. The problem that comes
    back holds the threshold; where the scale is zero it holds the absolute loss.
    """
    family, exact = problem.loss.family, replace(problem, loss=losses.absolute)
    tuning, median = (family.tuning or 0) / _NORMAL_MAD, median or median_residual
    found = None if start else pilot(replace(problem, loss=losses.squared) if family.convex else exact, None)
    start = start or Start(found.point if found else np.empty(0))
    threshold = tuning * median(problem, start.point)
    tried: list[tuple[float, float]] = []
    # A scale on its way to zero may take the point with it, so a collapse is also judged by where it began.
    collapsed, fallback = 1e-4 * threshold, None
    for _ in range(200):
        if threshold <= max(collapsed, 1e-13 * problem.magnitude(start.point)):
            if fallback is not None:
                return exact, fallback
            fallback = pilot(exact, None)
            start, threshold = Start(fallback.point), tuning * median(problem, fallback.point)
            if threshold <= 1e-13 * problem.magnitude(start.point):
                return exact, fallback
            collapsed, tried = 1e-4 * threshold, []
        current = replace(problem, loss=losses.Loss(family, (float(threshold),)))
        found = run(current, start)
        start, implied = Start(found.point, found.hessian), tuning * median(problem, found.point)
        if found.failure or abs(implied - threshold) <= 1e-8 * threshold + 1e-14 * problem.magnitude(
            found.point
        ):
            return current, found
        tried.append((threshold, implied - threshold))
        threshold = _next_threshold(tried, implied)
    assert found is not None
    return current, replace(found, failure=f"The scale of {problem.loss} did not settle; pass the threshold.")


def _next_threshold(tried: list[tuple[float, float]], implied: float) -> float:
    """A secant step on `implied - threshold`, kept inside any bracket, else the plain iteration."""
    if len(tried) < 2:
        return implied
    (before, miss_before), (last, miss) = tried[-2:]
    secant = last - miss * (last - before) / (miss - miss_before) if miss != miss_before else implied
    opposite = [threshold for threshold, other in tried if other * miss < 0]
    if opposite:
        low, high = sorted((opposite[-1], last))
        return secant if low < secant < high and len(tried) % 5 else (low + high) / 2
    if (secant - last) * miss <= 0:
        return implied
    # Limit the leap, so as to stop at the first fixed point, as the plain iteration would.
    return float(np.clip(secant, min(implied, last / 4), max(implied, 4 * last)))


def median_residual(problem: Problem, point: np.ndarray) -> float:
    """The weighted median of `|r|`. Integer weights give the median of repeated rows."""

    def sizes(block: Block) -> np.ndarray:
        block, frame = problem.frame.prepared(block)
        return np.abs(frame.predict(block, point) - block.y)

    if not problem.rows.plain:
        return bounded_median(problem.rows, sizes, problem.weight, problem.n_rows)
    found = problem.rows.reduce(lambda block: [(sizes(block), block.weight)], merge=operator.add)
    parts, weights = zip(*found, strict=True)
    values = np.concatenate(parts)
    if weights[0] is None:
        return float(np.median(values, overwrite_input=True))
    order = np.argsort(values)
    running = np.cumsum(np.concatenate(weights)[order])
    middles = np.searchsorted(running, running[-1] / 2 * (1 + np.array([-1e-12, 1e-12])))
    return float(values[order[middles]].mean())
