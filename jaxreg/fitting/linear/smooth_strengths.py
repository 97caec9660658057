"""Learn the strengths of a formula's smooths and random effects.

Each round takes the loss's quadratic model at the current point, finds the strengths that are best for that
model, and moves to their minimum: Gu's (1992) performance iteration. The model carries the loss's third
derivative too, so the fixed point is that of the Laplace marginal likelihood itself.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxreg import constraints
from jaxreg.errors import ConvergenceWarning, NoMinimumError, listed, warn
from jaxreg.fitting.linear.working_models import WorkingModels
from jaxreg.fitting.notices import blaming_given_rows
from jaxreg.inference import families
from jaxreg.inputs.data import Data
from jaxreg.inputs.lazy import Lazy
from jaxreg.inputs.smooths import RandomEffect, Ridge, Smooth, ridges
from jaxreg.linalg.dense import cholesky_solve
from jaxreg.losses import Loss
from jaxreg.objectives import LinearProblem, reml
from jaxreg.objectives.reml import Posterior, WorkingModel
from jaxreg.objectives.smoothed import SmoothedProblem, SmoothTerm
from jaxreg.objectives.strength_uncertainty import prior_variance, random_prior
from jaxreg.objectives.subsample import draw
from jaxreg.penalties.arguments import as_penalty
from jaxreg.rows import HostRows, Rows
from jaxreg.rows.host import rows_per_block
from jaxreg.solvers import plan
from jaxreg.solvers.base import Start
from jaxreg.solvers.pipeline import Minimum, find_minimum

MOST_COLUMNS = 3000
"""Each trial of the strengths inverts a matrix over all columns."""
_MOST_KEPT_CELLS = 2**26  # Half a gigabyte.
_MOST_ROUNDS, _UNDAMPED_ROUNDS = 120, 10
_DAMPING = 0.85  # Each later round takes this share of the last one's share of its step.
_STILL_FALLING = -0.1  # A log strength that the last round would still lower by more has no minimum near.
# The next three are a round's move of the predictions, as a share of a typical row's own Newton step.
_SETTLED, _SETTLED_ON_MANY_ROWS = 1e-5, 5e-3  # The strengths then change by about as little.
_NEWTON_RANGE = 0.1  # Up to here the quadratic model can be trusted.
_SAME_EDF = 0.02  # A round that changes the degrees of freedom by more has not settled.
_ON_LIMIT = 1e-9  # Relative to a smooth's coefficients.


def check_smooths(data: Data, loss: Loss, penalty: Any, bounds: Any) -> None:
    """Refuse what a formula with smooths or random effects cannot be combined with."""
    if not (found := ridges(data.encoder.design)):
        return
    refused = {
        "batches: their strengths are learned from rows in memory": data.source is None,
        f"{loss} loss, which has several predictors": loss.is_vector,
        f"{loss} loss: their strengths need a loss that has curvature": _is_piecewise_linear(loss),
        f"{loss} loss: Firth's correction is a penalty of its own": loss.is_firth,
        "penalty= or constraints=: they learn a penalty of their own": not as_penalty(penalty).is_zero,
        "bounds=": bounds is not None,
        "features=: write the features as terms of the formula": data.features is not None,
    }
    subject = f"Smooths and random effects, such as {found[0].factor.name!r},"
    for what in (what for what, is_given in refused.items() if is_given):
        raise ValueError(f"{subject} cannot be combined with {what}.")
    if (count := len(data.encoder.names)) > MOST_COLUMNS:
        raise ValueError(
            f"{subject} take up to {MOST_COLUMNS:,} columns in all, and this formula makes {count:,}. "
            "Merge rare levels, or lower k."
        )
    _refuse_a_level_for_each_row(data, loss, found)


def _refuse_a_level_for_each_row(data: Data, loss: Loss, found: list[Ridge]) -> None:
    """Where the noise's variance is learned too, such an effect takes an arbitrary share of it."""
    likelihood = families.distribution(loss)
    if (likelihood is not None and not likelihood.dispersed) or data.resident.has_weights:
        return
    for ridge in found:
        is_intercept = isinstance(ridge.factor, RandomEffect) and not ridge.crossed
        if is_intercept and len(ridge.columns) == data.count_cases(len(data.y)):
            raise ValueError(
                f"{ridge.name} has a level for each row, so under {loss} loss its effects cannot be told "
                "from the noise. Leave it out."
            )


def rows_for(data: Data, loss: Loss) -> Rows:
    """A smooth's columns cost more to make than to multiply, so they are kept if many passes will follow."""
    rows = data.rows
    if not data.encoder.has_smooths or loss.is_squared or not isinstance(rows, HostRows):
        return rows
    if not isinstance(rows.data.x, Lazy) or math.prod(rows.data.x.shape) > _MOST_KEPT_CELLS:
        return rows
    # In the same blocks, since later passes over `data.rows` are checked against the first pass over these.
    most = rows_per_block(rows.n_columns, rows.n_rows, copied=True)
    return HostRows(rows.data._replace(x=rows.data.x.whole()), most)


def smoothed(problem: LinearProblem, data: Data) -> LinearProblem:
    """The problem with the learned ridges, and with the constraints of its monotone smooths."""
    if not (found := ridges(data.encoder.design)):
        return problem
    models = WorkingModels(problem, data, _roughness(problem, found))
    limits = _limits(found, len(data.encoder.names))
    try:
        with blaming_given_rows(data):
            model, best, point = _learn(models)
            if len(limits):
                monotone = constraints.linear(limits, low=0)
                problem = LinearProblem.of(problem.columns, problem.loss, monotone, None, data.naming)
                point = _minimum(models, _under(problem, best.ridge), None).solution.point
    except NoMinimumError as error:
        error.add_note("Smooths take no other penalty. To shrink a category, write it as re(...).")
        raise
    shares = _shares(model, best, _held(problem, limits, point))
    skip = int(problem.scaling.intercept)
    terms = {
        ridge.name: SmoothTerm(
            max(0.0, float(shares[skip + ridge.columns].sum())), _deviation(ridge, best, strength)
        )
        for ridge, strength in zip(found, np.exp(best.log_strengths), strict=True)
    }
    penalized = _under(problem, best.ridge)
    fields = {name: getattr(penalized, name) for name in LinearProblem.__dataclass_fields__}
    random = [skip + ridge.columns for ridge in found if isinstance(ridge.factor, RandomEffect)]
    hessian = (model.hessian + np.diag(best.ridge)) / problem.weight
    return SmoothedProblem(
        **fields,
        terms=terms,
        edf=float(shares.sum()),
        prior_variance=prior_variance(model, best),
        random_priors=tuple(random_prior(best, columns) for columns in random),
        mean_shift=-best.scale * cholesky_solve(best.root, model.tilt + 0 * point),
        point=point,
        hessian=hessian,
    )


def start_of(problem: LinearProblem) -> Start | None:
    """Where the learning of the strengths ended, if there was any."""
    return Start(problem.point, problem.hessian) if isinstance(problem, SmoothedProblem) else None


class _Learned(NamedTuple):
    model: WorkingModel
    best: Posterior
    point: np.ndarray


def _learn(models: WorkingModels) -> _Learned:
    if not models.problem.loss.is_squared:
        return _learn_in_rounds(models)
    model = models.of_least_squares(None)
    best = reml.maximize(model)
    if models.has_cancelled(model, best):
        best = reml.maximize(model := models.of_least_squares(best.point))
    return _Learned(model, best, best.point)


def _learn_in_rounds(models: WorkingModels) -> _Learned:
    problem, count = models.problem, plan.sample_size(models.problem)
    family = problem.loss.family
    loss, point = _first_point(models, count)
    best: Posterior | None = None
    edf, step = 0.0, np.zeros(len(models.roughness))
    for round_ in range(_MOST_ROUNDS):
        model, newton_length = models.at(loss, point, best, edf)
        last, best = best, reml.maximize(model, best and best.log_strengths)
        if last is not None and round_ >= _UNDAMPED_ROUNDS:
            # Where curvatures change fast, as at a threshold or near separation, rounds may go in a circle.
            step, share = best.log_strengths - last.log_strengths, _DAMPING ** (round_ - _UNDAMPED_ROUNDS)
            best = reml.posterior(model, last.log_strengths + share * step)
        _check_finite(best, loss)
        last_edf, edf = edf, _shares(model, best).sum()
        last_point, point = point, best.point
        is_near = _distance(problem, point - last_point) < _NEWTON_RANGE * newton_length
        is_one_step_enough = is_near and family.convex and family.smooth and loss is problem.loss
        if not is_one_step_enough:
            minimum = _minimum(models, _under(problem, best.ridge), Start(point if is_near else last_point))
            loss, point = minimum.problem.loss, minimum.solution.point
        tolerance = _SETTLED_ON_MANY_ROWS if count else _SETTLED
        is_still = _distance(problem, point - last_point) <= tolerance * newton_length
        if last is not None and is_still and (count or abs(edf - last_edf) < _SAME_EDF):
            break
    else:
        warn(f"The strengths of {listed(models.names)} did not settle.", ConvergenceWarning)
    assert best is not None
    is_in_use = model.members @ _shares(model, best) > 1 / 2
    if not loss.family.attained and np.any(step[is_in_use] < _STILL_FALLING):
        warn(
            f"The strengths of {listed(models.names)} keep falling, as they do when such terms can separate "
            "the classes. The fit is too flexible for these rows: drop a term, or lower k.",
            ConvergenceWarning,
        )
    return _Learned(model, best, point)


def _first_point(models: WorkingModels, count: int) -> tuple[Loss, np.ndarray]:
    """The minimum under middling strengths, on a sample of `count` rows unless that is zero or misleads."""
    problem = _under(models.problem, models.first_ridge())
    if count and not problem.loss.needs_estimate:
        block = draw(problem, count)
        part = replace(problem, rows=HostRows(block), n_rows=len(block.y), weight=block.weights.sum())
        try:
            if (found := _minimum(models, part, None)).solution.converged:
                return problem.loss, found.solution.point
        except NoMinimumError:
            pass
    found = _minimum(models, problem, None)
    return found.problem.loss, found.solution.point


def _minimum(models: WorkingModels, problem: LinearProblem, start: Start | None) -> Minimum:
    found = find_minimum(problem, None, start, models.data.encoder.names)
    if found.problem.loss.slopes or found.solution.gap is not None:
        raise ValueError(
            f"The strengths of {listed(models.names)} need a loss that has curvature, but {problem.loss} "
            "loss has a kink at this fit."
        )
    return found


def _is_piecewise_linear(loss: Loss) -> bool:
    return loss.family.slopes is not None or (loss.family.name == "hinge" and bool(loss.family.convex))


def _check_finite(best: Posterior, loss: Loss) -> None:
    if not np.isfinite(best.value):
        raise ValueError(
            f"{loss} loss has too little curvature at this fit to learn a smooth's strength from."
        )


def _under(problem: LinearProblem, ridge: np.ndarray) -> LinearProblem:
    """`ridge` is that of the summed objective."""
    return replace(problem, penalty=problem.penalty.with_curvature(ridge / problem.weight))


def _distance(problem: LinearProblem, move: np.ndarray) -> float:
    """The root mean square change in the predictions."""
    return float(np.sqrt(abs(move @ problem.metric @ move)))


def _roughness(problem: LinearProblem, found: list[Ridge]) -> np.ndarray:
    """A row for each ridge, over the standardised parameters."""
    roughness, scaling = np.zeros((len(found), problem.size)), problem.scaling
    for row, ridge in zip(roughness, found, strict=True):
        row[scaling.intercept + ridge.columns] = ridge.roughness / scaling.scale[ridge.columns] ** 2
    return roughness


def _limits(found: list[Ridge], n_columns: int) -> np.ndarray:
    """The rows `A` of `A @ coef >= 0`, which makes the smooths monotone that are asked to be."""
    blocks = [np.zeros((0, n_columns))]
    for ridge in found:
        if ridge.direction and isinstance(ridge.factor, Smooth):
            rises = ridge.factor.basis.rises
            blocks.append(np.zeros((len(rises), n_columns)))
            blocks[-1][:, ridge.columns] = ridge.direction * rises
    return np.vstack(blocks)


def _held(problem: LinearProblem, limits: np.ndarray, point: np.ndarray) -> np.ndarray:
    """The limits that the point lies on, over the standardised parameters."""
    skip = int(problem.scaling.intercept)
    rows = np.pad(limits / problem.scaling.scale, [(0, 0), (skip, 0)])
    return rows[rows @ point <= _ON_LIMIT * np.linalg.norm(rows, axis=1) * np.linalg.norm(point)]


def _shares(model: WorkingModel, best: Posterior, held: np.ndarray | None = None) -> np.ndarray:
    """Each parameter's effective degrees of freedom, among the moves that keep the `held` rows."""
    if held is None or not held.size:
        return 1 - best.inverse.diagonal() * (best.ridge + model.damping)
    inverse_root = scipy.linalg.solve_triangular(best.root, np.eye(len(best.root)))
    whitened = held @ inverse_root
    free = inverse_root @ scipy.linalg.null_space(whitened / np.linalg.norm(whitened, axis=1, keepdims=True))
    return np.sum(free * (model.hessian @ free), axis=1)


def _deviation(ridge: Ridge, best: Posterior, strength: float) -> float | None:
    return None if isinstance(ridge.factor, Smooth) else float(np.sqrt(best.scale / strength))
