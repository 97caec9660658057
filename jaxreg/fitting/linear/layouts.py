"""For predictors with columns of their own: which those are, and the constant model to start from."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.layout import Predictor, PredictorLayout, by_predictor
from jaxreg.design.moments import Moments, block_moments
from jaxreg.errors import listed
from jaxreg.inputs.data import Data
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import JointTerms
from jaxreg.linalg.dense import power_of_two
from jaxreg.losses.likelihoods import Guess, Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.proportional_odds import Ordinal
from jaxreg.rows import Block, HostRows, Rows, sparse_safe
from jaxreg.rows.host import joined
from jaxreg.solvers.plan import MOST_VECTOR_PARAMETERS

_EXAMPLES = 256  # Rows on which the starts for a user's loss are tried.
_SWEEPS = 3
_SUMMARIZED_CELLS = 2**17


def needs_layout(loss: Any, encoder: Encoder) -> bool:
    """Whether the predictors differ in their columns."""
    return isinstance(loss, Likelihood) or isinstance(encoder.design, JointTerms)


def laid_out(loss: VectorLoss, data: Data) -> VectorLoss:
    """The settled loss with its layout on these columns, and with a start."""
    if isinstance(loss, Ordinal):
        loss = replace(loss, categories=data.classes or ())
    layout = _layout(loss, data)
    if layout.size > MOST_VECTOR_PARAMETERS:
        raise ValueError(
            f"{loss} loss would have {layout.size:,} parameters, and the limit is {MOST_VECTOR_PARAMETERS:,}."
        )
    loss = replace(loss, layout=layout, is_shift_invariant=False)  # The layout leaves no shift free.
    if data.source is None:
        return started(loss, data.rows)
    targets = Block(np.zeros((len(data.y), 0)), data.y, data.weights, data.offset)
    return started(loss, HostRows(targets, _SUMMARIZED_CELLS // loss.n_predictors))


def started(loss: VectorLoss, rows: Rows) -> VectorLoss:
    """With the origin and the units that the targets of these rows suggest."""
    found = rows.reduce(_Summary.of, loss, merge=_Summary.merge)
    means = (found.moments.origin + found.moments.shift)[:-1]
    deviations = np.sqrt(np.maximum(found.moments.squares[:-1], 0) / found.moments.weight)
    if isinstance(loss, Likelihood):
        origin, units = loss.guess(means, deviations)
    else:
        origin, units = _searched(loss, means, deviations, found.examples)
    return replace(loss, origin=np.array(origin, float), units=power_of_two(np.array(units, float)))


def _layout(loss: VectorLoss, data: Data) -> PredictorLayout:
    encoder, count = data.encoder, loss.n_predictors
    intercepts, columns = [data.intercept], [tuple(range(len(encoder.names)))]
    if isinstance(encoder.design, JointTerms):
        intercepts, columns = list(encoder.design.intercepts), encoder.design.owned_columns
    if loss.is_multinomial:
        raise ValueError("multinomial loss takes one formula for all classes, not a list of them.")
    if len(columns) != count and not (len(columns) == 1 and isinstance(loss, Likelihood)):
        raise ValueError(
            f"{loss} loss has {count} predictors here, so the list needs {count} formulas, not "
            f"{len(columns)}. Write '~ 1' for a parameter that all rows share."
        )
    shared = count - len(columns)
    intercepts, columns = intercepts + [True] * shared, columns + [()] * shared
    intercepts[0] = intercepts[0] and not isinstance(loss, Ordinal)
    labels = loss.labels if isinstance(loss, Likelihood) else map(str, range(count))
    predictors = tuple(map(Predictor, labels, columns, intercepts))
    if not any(predictor.size for predictor in predictors):
        raise ValueError("The formulas have no columns and no intercept, which leaves nothing to fit.")
    if loss.is_shift_invariant or isinstance(loss, Ordinal):
        _check_identified(loss, predictors, encoder.names)
    is_anchored = isinstance(loss, Ordinal) and all(intercepts[1:])
    return PredictorLayout(predictors, len(encoder.names), is_anchored)


def _check_identified(loss: VectorLoss, predictors: tuple[Predictor, ...], names: tuple[str, ...]) -> None:
    """For a loss that ignores a shift of all its predictors."""
    common = [names[j] for j in sorted(set.intersection(*(set(each.columns) for each in predictors)))]
    common += ["intercept"] * all(each.intercept for each in predictors)
    if common:
        raise ValueError(
            f"{loss} loss depends only on differences between its predictors, so nothing determines "
            f"{listed(common)}, which all of them have. Leave it out of the first formula."
        )


class _Summary(NamedTuple):
    """What a start needs to know of the targets."""

    moments: Moments
    examples: Block
    """A few rows that are spread over all, without columns."""

    @staticmethod
    @sparse_safe
    def of(block: Block, loss: VectorLoss) -> "_Summary":
        y, offset = np.asarray(block.y), by_predictor(block.offset, loss.n_predictors)
        statistics: Any = y.reshape(len(y), -1)
        if isinstance(loss, Likelihood):
            statistics = np.array(loss.statistics(y, 0.0 if offset is None else offset[:, 0]), float).T
        moments = block_moments(Block(statistics, np.zeros(len(y)), block.weight), full=False)
        # A share of zero must come out as zero, which the mean of a few rows and a shift need not.
        means = block.weights @ statistics / moments.weight
        moments = moments._replace(origin=np.append(means, 0), shift=0 * moments.shift)
        return _Summary(moments, _thinned(Block(np.zeros((len(y), 0)), y, block.weight, offset)))

    def merge(self, other: "_Summary") -> "_Summary":
        return _Summary(self.moments.merge(other.moments), _thinned(joined([self.examples, other.examples])))


def _thinned(block: Block) -> Block:
    return block.take(np.arange(0, len(block.y), -(-len(block.y) // _EXAMPLES)))


@np.errstate(all="ignore")
def _searched(loss: VectorLoss, means: np.ndarray, deviations: np.ndarray, examples: Block) -> Guess:
    """Nothing says what a user's predictors stand for, so each in turn tries the usual places and scales."""
    assert loss.layout is not None
    logs = np.log(np.concatenate([abs(means), deviations, deviations**2]))
    levels = np.concatenate([[0, 1], means, deviations, deviations**2, logs, -logs])
    levels, y = np.unique(levels[np.isfinite(levels)]), examples.y

    def predictions(origins: np.ndarray) -> np.ndarray:
        """By predictor, then by origin and row."""
        found = examples.plus_offset(origins[:, :, None] + np.zeros(len(y)))
        return found.swapaxes(0, 1).reshape(loss.n_predictors, -1)

    origin = np.zeros(loss.n_predictors)
    free = [k for k, predictor in enumerate(loss.layout.predictors) if predictor.intercept]
    for _, k in itertools.product(range(_SWEEPS), free):
        trials = np.tile(origin, (1 + len(levels), 1))
        trials[1:, k] = levels
        values = loss.derivatives(predictions(trials), np.concatenate([y] * len(trials)))[0]
        totals = values.reshape(len(trials), -1) @ examples.weights
        origin = trials[np.argmin(np.where(np.isfinite(totals), totals, np.inf))]
    units = loss.derivatives(predictions(origin[None]), y)[2].diagonal().mean(axis=1) ** -0.5
    return Guess(origin, np.where(np.isfinite(units) & (units > 0), units, 1))
