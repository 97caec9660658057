"""Bring any columns to a form that the engines handle well: few enough, and well conditioned."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.linalg.quadratic import least_subgradient
from jaxreg.problem import Columns, Problem, least_squares
from jaxreg.problem.columns import refuse_if_too_wide
from jaxreg.problem.kernel import kernel
from jaxreg.problem.start import starts
from jaxreg.problem.whitening import ridge_whitener
from jaxreg.rows import Block, HostRows, collect, thrifty
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers.host import conjugate, precise
from jaxreg.solvers.host.bases import Engine, in_basis, partly_whitened, row_space, whitened
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.faint import with_faint_rows
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked


def reduced(problem: Problem, start: Start | None, engine: Engine) -> Solution:
    """The engine's solution on `conditioned` columns, mended where float64 hides a better one from it."""
    found = precise.mended(problem, conditioned(problem, start, engine))
    return with_faint_rows(problem, found, lambda part, start: reduced(part, start, engine))


def conditioned(problem: Problem, start: Start | None, engine: Engine) -> Solution:
    """Run the engine on the problem itself, on whitened columns, or on a growing subset of the columns."""
    if problem.rows.sparse and (basis := partly_whitened(problem)) is not None:
        return in_basis(problem, basis, start, partial(_by_size, engine), Lookout())
    return _by_size(engine, problem, start, Lookout())


def _by_size(engine: Engine, problem: Problem, start: Start | None, lookout: Lookout) -> Solution:
    if conjugate.is_alone(problem):
        return engine(problem, start, lookout)
    if not (conjugate.is_needed(problem) or conjugate.is_worth_a_try(problem)):
        return _on_square(problem, start, engine, lookout)
    if (first := engine(problem, start, lookout)).failure is None:
        return first
    if problem.constrained:  # An unfinished point has too many columns in use to be a working set.
        return _on_square(problem, start, engine, lookout)
    return _on_square(problem, Start(first.point), engine, lookout).after(first)


def _on_square(problem: Problem, start: Start | None, engine: Engine, lookout: Lookout) -> Solution:
    """In coordinates that are few enough for a square matrix over them."""
    if problem.constrained:
        run = _pinned if problem.columns.full else _working_set
        # On a small working set, BLAS's threads would only spin on the cores that the blocks need.
        with nullcontext() if problem.columns.full else one_blas_thread():
            return run(problem, start, engine, lookout)
    if problem.columns.stays_sparse and problem.columns.full:
        return _pinned(problem, start, engine, lookout)  # Whitened columns would be dense.
    whitener = problem.columns.whitener
    if whitener is None:
        whitener = ridge_whitener(problem)
    if whitener is not None and np.sum(whitener**2) < 1e6:
        return engine(problem, start, lookout)
    wide = kernel(problem, least_squares=False)
    return in_basis(problem, whitened(problem) if wide is None else row_space(wide), start, engine, lookout)


def _pinned(problem: Problem, start: Start | None, engine: Engine, lookout: Lookout) -> Solution:
    """Hold at rest the constant columns, and the unpenalised ones that others already span."""
    penalty, skip = problem.penalty, int(problem.frame.intercept)
    free = np.flatnonzero((~penalty.constrained & (penalty.l2 == 0))[skip:])
    spare = np.isin(np.arange(problem.size), problem.columns.dependence(free).dropped + skip)
    spare[skip:] |= problem.columns.spreads <= problem.columns.noise
    rest = penalty.clip(np.zeros(problem.size))
    penalty = penalty._replace(
        low=np.where(spare, rest, penalty.low), high=np.where(spare, rest, penalty.high)
    )
    start = start and start._replace(point=penalty.clip(start.point))
    return engine(
        replace(problem, penalty=penalty, constrained=problem.constrained or bool(spare.any())),
        start,
        lookout,
    )


def _working_set(problem: Problem, start: Start | None, engine: Engine, lookout: Lookout) -> Solution:
    """Solve on the columns in use and the most promising others, until no other wants to move."""
    penalty = problem.penalty
    point = start.point if start else starts(problem, constant=True)[0]
    resting, spreads = penalty.clip(np.zeros(problem.size)), problem.frame.padded(problem.columns.spreads)
    chosen, found, visits = np.zeros(problem.size, bool), None, []
    rough = problem.loss.family.smooth and not problem.loss.is_squared
    while True:
        value, gradient, noise = _gradient(problem, point, found)
        push = least_subgradient(point, gradient, *penalty.kinks)
        visits.append(Visit(point, value if found is None else found.value, push))
        waiting = ~chosen & (np.abs(push) > noise)
        if found is not None and (found.failure or not (rough or waiting.any())):
            smooth = None if found.gradient is None else gradient
            return replace(
                found, point=point, trail=stacked(visits), params=None, gradient=smooth, hessian=None
            )

        used = (point != resting) | (~penalty.constrained & (penalty.l2 == 0))
        # Columns are dropped only while the objective falls, which rules out cycling.
        used |= chosen & (len(visits) > 8 or visits[-1].value >= visits[max(len(visits) - 2, 0)].value)
        eager = np.where(
            push != 0, np.abs(push), np.where(penalty.l1 > 0, np.abs(gradient) - penalty.l1, -np.inf)
        )
        order = np.argsort(np.where(used, np.inf, -eager / np.maximum(spreads, 0.5)))
        chosen = used.copy()
        chosen[order[: max(100, min(int(used.sum()), 2 * int(waiting.sum())))]] = True
        # While the set is still growing, precision on it would be wasted.
        rough = rough and 20 * waiting.sum() > used.sum() and len(visits) < 8
        found, point = _on_subset(problem, chosen, Start(point, rough=rough), engine, lookout)


def _on_subset(
    problem: Problem, chosen: np.ndarray, start: Start, engine: Engine, lookout: Lookout
) -> tuple[Solution, np.ndarray]:
    """The solution with the other coefficients held as they are, and its point among all coefficients."""
    frame, among = problem.frame, np.flatnonzero(chosen[problem.frame.intercept :])
    refuse_if_too_wide(len(among))
    held, narrow = (
        np.where(chosen, 0, start.point),
        frame.subset(among),
    )

    @thrifty
    def pick(block: Block) -> Block:
        offset = frame.predict(block, held) if held.any() else block.offset
        return block._replace(x=narrow.lightly(block.x.take(among, axis=1)), offset=offset)

    rows = HostRows(collect(problem.rows, pick)) if problem.rows.plain else problem.rows.map(pick, len(among))
    terms, begun = problem.penalty.take(chosen), start.point[chosen]

    def attempt(full: bool) -> tuple[Solution, np.ndarray]:
        columns = Columns(rows, frame.intercept, full)
        inner = replace(Problem.with_terms(columns, problem.loss, terms), constrained=True)

        def lift(inner_point: np.ndarray) -> np.ndarray:
            whole = held.copy()
            whole[chosen] = inner.frame.to_user(inner_point)
            return whole

        first, watch = start._replace(point=inner.frame.from_user(begun)), lookout.through(problem, lift)
        found = _pinned(inner, first, engine, watch) if full else engine(inner, first, watch)
        return replace(found, value=found.value + problem.penalty.value(held)), lift(found.point)

    if conjugate.suits_working_set(problem, len(among)) and not (quick := attempt(full=False))[0].failure:
        return quick
    return attempt(full=True)


def _gradient(problem: Problem, point: np.ndarray, found: Solution | None) -> tuple[float, np.ndarray, float]:
    """The value, all columns' gradient under the slopes that `found` balanced, and what counts as zero."""
    if found is not None and found.slopes is not None:
        block, frame = problem.frame.prepared(collect(problem.rows))
        return found.value, frame.transposed(block.x, found.slopes) + problem.penalty.l2 * point, 1e-10
    if problem.loss.is_squared:
        at = least_squares.from_rows(problem, point, hessian=False)
    else:
        at = problem.evaluate(point, found.width if found else None, hessian=False)
    # A kinked loss's secant curvature is so large that this allowance would hide real violators.
    rounding = 1e-15 * at.size * at.curvature if problem.loss.family.smooth else 0
    return at.value, at.gradient, 1e-10 * at.slope + rounding
