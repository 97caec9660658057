"""The `NoMinimumError` that a direction of recession becomes: which columns and rows, and the way out."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from jaxreg.errors import NoMinimumError, listed
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.solvers.certify.recession import RecessionError
from jaxreg.solvers.certify.separation import Minimizer, Separation, separation

# A column is named if its part in a direction is this share of the largest column's, and not rounding.
_PROMINENT, _ROUNDING = 0.1, 1e-6
_WITH_FIRTH = {"logistic": "firth", "binomial": "firth_binomial"}


def no_minimum_error(
    problem: LinearProblem, recession: RecessionError, names: Sequence[str], run: Minimizer
) -> NoMinimumError:
    """`names` are the columns'. `run` solves what is left without the separated rows."""
    if recession.unbounded:
        return NoMinimumError(
            "No minimum exists: on these targets the loss has no lower bound. Check that y is in the "
            "range that the loss expects; a log-loss needs 0 and 1.",
            ["intercept"] * problem.scaling.intercept + list(names),
        )
    if isinstance(problem, RaggedProblem):
        return _ragged_error(problem, recession.direction, names)
    if problem.loss.is_vector:
        return _classes_error(problem, problem.shaped(recession.direction), names)
    found = separation(problem, recession.direction, run)
    return _separation_error(problem, found, [names[column] for column in found.columns.tolist()])


def _classes_error(problem: LinearProblem, direction: np.ndarray, names: Sequence[str]) -> NoMinimumError:
    sizes = abs(direction[:, problem.scaling.intercept :]).max(axis=0)
    least = max(_PROMINENT * sizes.max(initial=0), _ROUNDING * abs(direction).max())
    if not (among := [names[j] for j in np.flatnonzero(sizes > least).tolist()]):
        cause = "the loss falls for ever as an intercept grows"
        return NoMinimumError(f"No minimum exists: {cause}. Check y and weights.", ["intercept"])
    subject = f"{_columns(among)} {_verb('separate', among)}"
    return NoMinimumError(
        f"No minimum exists: {subject} some classes from the others, so coefficients grow without bound. "
        "Add a penalty such as penalties.l2(1e-3).",
        among,
    )


def _ragged_error(problem: RaggedProblem, direction: np.ndarray, names: Sequence[str]) -> NoMinimumError:
    layout, loss = problem.layout, problem.loss
    grows = abs(direction) > _PROMINENT * abs(direction).max()
    sizes = abs(direction) * layout.is_coef
    is_to_blame = sizes > max(_PROMINENT * sizes.max(), _ROUNDING * abs(direction).max())
    has_columns = bool(is_to_blame.any())
    among = list(compress(layout.names(names), is_to_blame if has_columns else grows))
    moves = np.sign(np.bincount(layout.owners, direction * grows, loss.n_predictors))
    single_out = advice = ""
    if has_columns:
        single_out = f"{listed(among)} {_verb('single', among)} out"
        advice = " Drop such columns or rows, or add a penalty such as penalties.l2(1e-3)."
    cause = loss.explained_recession(moves, single_out) if isinstance(loss, Likelihood) else None
    cause = cause or f"the loss falls for ever as {listed(among)} {_verb('grow', among)} in size"
    return NoMinimumError(f"No minimum exists: {cause}.{advice}", among)


def _separation_error(problem: LinearProblem, found: Separation, names: list[str]) -> NoMinimumError:
    if not names:
        cause = (
            "the loss falls for ever as the intercept grows, as it does when every target is 0 or every one 1"
        )
        return NoMinimumError(f"No minimum exists: {cause}. Check y.", ["intercept"], found.rows)
    if problem.loss.is_custom:
        effect = f"{_verb('let', names)} the loss fall for ever (as when classes are separated)"
    elif problem.loss.is_binary:
        effect = f"{_verb('separate', names)} the classes"
    elif problem.loss.is_share:
        effect = f"{_verb('separate', names)} the successes from the failures"
    else:
        effect = f"{_verb('single', names)} out rows whose targets are all zero"
    growth = "their coefficients grow" if len(names) > 1 else "its coefficient grows"
    if found.is_complete:
        advice = "Every row is fitted perfectly in the limit. Add a penalty such as penalties.l2(1e-3)."
    else:
        rows = f"{len(found.rows):,} row{'s' * (len(found.rows) != 1)}"
        advice = (
            f"Drop the {rows} in this error's .rows, which say nothing about the other coefficients. "
            "A penalty such as penalties.l2(1e-3) gives a minimum too, but changes the estimates."
        )
    if not problem.loss.is_custom and (firth := _WITH_FIRTH.get(problem.loss.family.name)):
        advice += f" For finite estimates with standard errors, use Firth's correction: loss=losses.{firth}."
    message = f"No minimum exists: {_columns(names)} {effect}, so {growth} without bound. {advice}"
    return NoMinimumError(message, names, found.rows)


def _columns(names: Sequence[str]) -> str:
    return f"columns {listed(names)}" if len(names) > 1 else f"column {listed(names)}"


def _verb(stem: str, subjects: Sequence[str]) -> str:
    return f"{stem}s" if len(subjects) == 1 else stem
