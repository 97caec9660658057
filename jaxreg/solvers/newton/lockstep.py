"""Many fits of one smooth loss that share their passes over the rows.

The folds and strengths of a path lie close together. A few anchors along it get exact Hessians; between them,
interpolation gives every fit a start and a Hessian. Then each round takes all the exact gradients in one
pass, as two matrix products, and gives each fit a Newton step, until it passes Newton's own optimality test.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array
from jaxreg.losses import Loss
from jaxreg.losses.derivatives import exact_terms
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.rows import Block, Rows
from jaxreg.runtime import host_device, using_xla
from jaxreg.solvers.base import CONVERGED, Start
from jaxreg.solvers.newton.quasi_newton import bfgs
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import NewtonState, newton_method
from jaxreg.tracing import compiled

_SPACING = 0.1  # Between anchors, in the units of Newton's optimality test.
_TILE = (32, 2048)  # Fits by rows: one compiled shape, small enough to stay in the cache.


class _Progress(NamedTuple):
    at: Evaluation
    """Of the loss alone, with an approximate Hessian."""
    point: np.ndarray | None
    """Where the gradient was taken; None while it is an interpolated one."""
    decrement: float


class _Anchor(NamedTuple):
    point: np.ndarray
    at: Evaluation
    """Of the loss alone, on all rows."""
    sets: Evaluation
    """The same on each training set, stacked."""


def minimize_in_lockstep(
    whole: LinearProblem,
    parts: Sequence[Rows],
    weights: np.ndarray,
    paths: Sequence[Sequence[LinearProblem]],
    tols: Sequence[float],
) -> np.ndarray:
    """The parameters by training set and strength, or NaN where they did not pass the optimality test.

    Args:
        whole: The unpenalised problem on the rows of all the parts.
        parts: Rows that do not overlap.
        weights: For each training set and part, the part's total weight, or zero where it is left out.
        paths: For each training set, its problems from strongest to weakest. Each must have a minimum.
        tols: For each training set.
    """
    problems = [[_in_coordinates_of(whole, problem) for problem in path] for path in paths]
    points, unfinished = np.empty((len(paths), len(paths[0]), whole.size)), {}
    for j, (guess, before, after) in enumerate(_predicted_path(whole, parts, weights, problems[-1])):
        for i, at in enumerate(_interpolated(whole, guess, before, after)):
            points[i, j] = _step(problems[i][j], guess, at, 0).trial
            unfinished[i, j] = _Progress(at, None, np.inf)

    minima = np.full(points.shape, np.nan)
    while unfinished:
        sets, strengths = np.array(list(unfinished)).T
        gradients = _gradients(whole, parts, weights[sets], points[sets, strengths])
        for i, j, gradient in zip(sets, strengths, gradients, strict=True):
            (at, previous, decrement), point = unfinished.pop((i, j)), points[i, j].copy()
            if previous is not None:
                at = at._replace(hessian=bfgs(at.hessian, point - previous, gradient - at.gradient)[0])
            at = at._replace(gradient=gradient)
            state = _step(problems[i][j], point, at, tols[i])
            # These steps are undamped, so a fit that does not close in is left to the general solver.
            if state.status == CONVERGED:
                minima[i, j] = state.point
            elif state.decrement < decrement / 2:
                points[i, j], unfinished[i, j] = state.trial, _Progress(at, point, state.decrement)
    return whole.scaling.to_outer(minima)


def _in_coordinates_of(whole: LinearProblem, problem: LinearProblem) -> LinearProblem:
    """`whole` under the problem's penalty."""
    ratios = whole.scaling.padded(whole.scaling.scale / problem.scaling.scale)
    return replace(whole, penalty=problem.penalty.rescaled(ratios), constrained=problem.constrained)


def _predicted_path(
    whole: LinearProblem, parts: Sequence[Rows], weights: np.ndarray, problems: list[LinearProblem]
) -> list[tuple[np.ndarray, _Anchor, _Anchor]]:
    """For each strength a rough solution, and the anchors on either side of it."""
    totals, shares = weights.max(axis=0), weights / weights.sum(axis=1)[:, None]
    rough = Newton(tol=_SPACING / 4)

    def anchor(point: np.ndarray) -> _Anchor:
        each = [
            replace(whole, rows=rows, weight=w).evaluate(point) for rows, w in zip(parts, totals, strict=True)
        ]
        stack: Any = Evaluation(*map(np.array, zip(*each, strict=True)))
        at = Evaluation(*(np.tensordot(totals / totals.sum(), field, 1) for field in stack))
        return _Anchor(point, at, Evaluation(*(np.tensordot(shares, field, 1) for field in stack)))

    def is_descent(problem: LinearProblem, old: _Anchor, new: _Anchor) -> bool:
        before, after = (problem.penalized(each.point, each.at) for each in (old, new))
        return bool(after.value <= before.value + before.rounding)

    last = anchor(rough.run(problems[0], None).point)
    found = [(last.point, last, last)]
    waiting: list[np.ndarray] = []
    for problem in problems[1:]:
        guess, at = _step(problem, last.point, last.at, 0).trial, last.at
        move = guess - last.point
        distance = np.sqrt(move @ at.hessian @ move * at.curvature) / at.slope
        if problem is problems[-1] or not distance <= _SPACING:
            # An anchor need only be near the path, which the guess is unless the grid is coarse.
            new = anchor(guess) if distance <= 3 * _SPACING else None
            # A far row can overshoot even then, and its huge slope and curvature would let any fit pass.
            if new is None or not is_descent(problem, last, new):
                new = anchor(rough.run(problem, Start(last.point)).point)
            found += [(point, last, new) for point in [*waiting, new.point]]
            last, waiting = new, []
        else:
            waiting.append(guess)
    return found


def _interpolated(whole: LinearProblem, point: np.ndarray, a: _Anchor, b: _Anchor) -> list[Evaluation]:
    """Each training set's gradient and Hessian near two anchors, by Hermite's cubic between them."""
    line = b.point - a.point
    dual = whole.metric @ line
    t = np.clip((point - a.point) @ dual / (line @ dual or 1), 0, 1)
    first, second = a.sets, b.sets
    rate_a, rate_b, change = first.hessian @ line, second.hessian @ line, second.gradient - first.gradient
    along = first.gradient + t * change + t * (1 - t) * ((1 - t) * (rate_a - change) - t * (rate_b - change))
    hessians = (1 - t) * first.hessian + t * second.hessian
    gradients = along + hessians @ (point - a.point - t * line)
    stack = (first if t < 0.5 else second)._replace(gradient=gradients, hessian=hessians)
    return [Evaluation(*fields) for fields in zip(*map(np.asarray, stack), strict=True)]


def _step(problem: LinearProblem, point: np.ndarray, bare: Evaluation, tol: float) -> NewtonState:
    return newton_method(problem, tol).init(point, problem.penalized(point, bare), np.inf)


def _gradients(
    whole: LinearProblem, parts: Sequence[Rows], weights: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """One pass, which gives each point's gradient on the parts that its row of `weights` includes."""
    sums = np.zeros(points.shape)
    for rows, used in zip(parts, weights.T > 0, strict=True):
        if used.any():
            sums[used] += rows.reduce(_gradient_sums, whole, points[used])
    return sums / weights.sum(axis=1)[:, None]


def _gradient_sums(block: Block, problem: LinearProblem, points: np.ndarray) -> np.ndarray:
    """The gradient of the block's summed loss, at each point."""
    (count, size), (height, width) = points.shape, _TILE
    tiles = np.resize(points, (-(-count // height), height, size))
    sums, predictions, targets = np.zeros(tiles.shape), np.zeros(_TILE), np.full(width, block.y[0])
    with using_xla():
        kernel = compiled(_slopes, problem.loss, predictions, targets, device=host_device())
        for first in range(0, len(block.y), width):
            rows = slice(first, first + width)
            design = problem.scaling.matrix(block.x[rows])
            weighted = design if block.weight is None else design * block.weight[rows, None]
            targets[: len(design)], filled = block.y[rows], predictions[:, : len(design)]
            for tile, total in zip(tiles, sums, strict=True):
                np.matmul(tile, design.T, out=filled)
                if block.offset is not None:
                    filled += block.offset[rows]
                total += np.asarray(kernel(problem.loss, predictions, targets))[:, : len(design)] @ weighted
    return sums.reshape(-1, size)[:count]


def _slopes(loss: Loss, predictions: Array, targets: Array) -> Array:
    return exact_terms(loss, predictions, targets[None])[1]
