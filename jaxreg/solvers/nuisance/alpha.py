"""The negative binomial's alpha by maximum likelihood, in turn with the coefficients (Lawless, 1987).

The two are orthogonal, so a few rounds suffice. The score in alpha is `observed - expected`, and the ratio of
those two sums is nearly linear in alpha, which lets Newton's method start from afar.
"""

from dataclasses import replace

import numpy as np

from jaxreg.backend import EPS
from jaxreg.losses import overdispersion
from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.solvers.base import Solution, Start, Status
from jaxreg.solvers.nuisance.fixed_point import MOST_ROUNDS, Run, Tried, next_value, with_parameter

_FIRST = 1.0  # Not zero: a Poisson fit chases the largest counts, and may then seem to leave no excess.
_TOLERANCE = 1e-8  # The share by which alpha may differ from the one that its fit implies.
_LEAST_EXCESS = 1e-2  # Of `alpha * mean`. Below it, the tolerance is no longer relative to alpha.
_NUDGE = 1e-5  # The relative step of a finite difference.
_MOST_FACTOR = 10  # Of one round's change, so that it leaps over no maximum.
_NEARLY_POISSON = 0.1  # From this `alpha * count`, a round may go straight to zero.
_SAME_HESSIAN = 0.1  # After a smaller relative change, the last Hessian is a good guess.
_FEW_ROWS = 100  # For each parameter. With fewer, a Poisson fit's residuals may be quite unlike this one's.

_AT_THE_LIMIT = "Converged to the Poisson limit, alpha = 0: the counts vary no more than Poisson counts do."


def with_estimated_alpha(
    problem: LinearProblem, start: Start | None, run: Run, pilot: Run
) -> tuple[LinearProblem, Solution]:
    """`pilot` finds alpha, which takes exact fits. The chosen solver then runs once, at that alpha."""
    if not problem.columns.statistics.highest:
        pilot(with_parameter(problem, _FIRST), start)  # As a rule it raises, for there is no minimum.
        raise ValueError("Every target is zero, which leaves nothing to estimate alpha from.")
    settled, found = _maximum(problem, start, pilot)
    if settled.loss.parameters[0] and not found.failed:
        settled, found = _or_poisson(settled, found, pilot)
    if run is not pilot and not found.failed:
        found = run(settled, start)
    if not (settled.loss.parameters[0] or found.failed):
        found = replace(found, message=_AT_THE_LIMIT)
    return settled, found


def _maximum(problem: LinearProblem, start: Start | None, run: Run) -> tuple[LinearProblem, Solution]:
    """A local maximum of the profile likelihood, which may be at zero."""
    alpha, tried = _FIRST, Tried()
    mean = _mean_count(problem)
    for _ in range(MOST_ROUNDS):
        current = with_parameter(problem, alpha)
        found = run(current, start)
        if found.failed:
            return current, found
        implied = implied_alpha(problem, found.point, alpha)
        # The rounding of a mean, as a share of a Poisson count's deviation.
        rounding = EPS * problem.magnitude(found.point) * np.sqrt(mean)
        if not implied and alpha and all(value for value, _ in tried):
            start, alpha = Start(found.point), 0.0  # The limit itself, which secants would only approach.
            continue
        if abs(implied - alpha) <= _TOLERANCE * (alpha + _LEAST_EXCESS / mean) + rounding / mean:
            return current, found
        tried.append((alpha, implied - alpha))
        following = next_value(tried, implied)
        is_near = abs(following - alpha) < _SAME_HESSIAN * (alpha + 1 / mean)
        start, alpha = Start(found.point, found.hessian if is_near else None), following
    message = "The negative binomial's alpha did not settle; pass one, as in negative_binomial(0.5)."
    return current, found.failing(Status.NO_PROGRESS, message)


def implied_alpha(problem: LinearProblem, point: np.ndarray, alpha: float) -> float:
    """Newton's step on `expected / observed = 1` at these means, within limits."""
    # The variance of a typical count is proportional to this.
    size = alpha + 1 / _mean_count(problem)
    observed, expected = _score_sums(problem, point, [alpha, alpha + _NUDGE * size]).T
    implied = 0.0
    if observed.all():
        ratio, nudged = expected / observed
        slope = (nudged - ratio) / (_NUDGE * size)
        implied = alpha + (1 - ratio) / (slope if slope > 0 else ratio / size)
    is_nearly_poisson = alpha * problem.columns.statistics.highest < _NEARLY_POISSON
    return float(np.clip(implied, 0 if is_nearly_poisson else alpha / _MOST_FACTOR, _MOST_FACTOR * size))


def _or_poisson(problem: LinearProblem, found: Solution, run: Run) -> tuple[LinearProblem, Solution]:
    """The likelier of this fit and the Poisson one, where the likelihood may have a second maximum."""
    if problem.n_rows > _FEW_ROWS * problem.size:
        ((observed, expected),) = _score_sums(problem, found.point, [0.0])
        if observed > expected:
            return problem, found
    poisson = with_parameter(problem, 0.0)
    other = run(poisson, Start(found.point))
    if other.failed or _log_likelihood(poisson, other.point) <= _log_likelihood(problem, found.point):
        return problem, found
    return poisson, other


def _score_sums(problem: LinearProblem, point: np.ndarray, alphas: list[float]) -> np.ndarray:
    """One pass. A row `(observed, expected)` for each alpha."""

    @sparse_safe
    def sums(block: Block) -> np.ndarray:
        means = np.exp(problem.predict(block, point))
        return overdispersion.score_sums(means, block.y, block.weights, alphas)

    return problem.rows.reduce(sums)


def _log_likelihood(problem: LinearProblem, point: np.ndarray) -> float:
    """Its mean over the rows, less the penalty."""

    @sparse_safe
    def total(block: Block) -> float:
        predictions = problem.predict(block, point)
        return block.weights @ overdispersion.log_density(predictions, block.y, *problem.loss.parameters)

    return problem.rows.reduce(total) / problem.weight - problem.penalty.value(point)


def _mean_count(problem: LinearProblem) -> float:
    return float(problem.columns.statistics.target_sum / problem.columns.weight)
