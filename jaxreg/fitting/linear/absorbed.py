"""`fit`, for a formula whose factors after the bar are absorbed."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.errors import NoMinimumError, RankWarning, listed, warn
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.results.absorbed_fit import INDICATORS, AbsorbedFit
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data, encoded
from jaxreg.inputs.panels import Panel
from jaxreg.losses import Loss, as_loss
from jaxreg.losses.lines import two_lines
from jaxreg.objectives import Columns
from jaxreg.objectives.absorbed import AbsorbedProblem
from jaxreg.rows import Block, HostRows
from jaxreg.rows.workspace import working
from jaxreg.solvers.absorbed.irls import SeparationError
from jaxreg.solvers.absorbed.separation import recession_signs, separated_rows
from jaxreg.solvers.absorbed.solver import find_absorbed_minimum

_PROBED_TARGETS = 100  # On which a loss is searched for a kink.
MAX_CELLS = 2**28
"""Of the columns before the bar, which are held dense: 2 GB for each of a few copies."""


def fit_absorbed(
    formula: str,
    frame: Any,
    per_row: dict[str, Any],
    unserved: dict[str, Any],
    *,
    loss: Any,
    features: Any,
    missing: str,
    progress: bool | None,
) -> AbsorbedFit:
    """`per_row` are the weights, frequencies and offset. `unserved` are keywords that must be None."""
    for name in (name for name, value in unserved.items() if value is not None):
        raise ValueError(f"Absorbed effects cannot be combined with {name}=. {INDICATORS}")
    if isinstance(loss, list | tuple):
        raise ValueError("Absorbed effects take one loss, not a list. Fit each in turn.")
    panel = Panel.read(formula, frame, missing, **per_row)
    with working(0, progress):
        loss, source = as_loss(loss), panel.source
        y = np.asarray(source.y, float)
        _check_loss(loss, y)
        arrays.check_targets(Block(None, y), loss, source.position, source.target)
        if not np.isfinite(y.sum()):
            encoded(source, True, features).check_finite()
        signs = recession_signs(loss, y)
        while True:
            is_separated = separated_rows(panel.indicators, signs)
            if is_separated.any():
                panel, signs = _without(panel, is_separated), signs[~is_separated]
            data = replace(encoded(panel.source, True, features), intercept=False)
            try:
                found = find_absorbed_minimum(_problem(data, panel, loss), signs, data.encoder.names)
                break
            except SeparationError as error:
                if len(error.columns):
                    raise _no_minimum_error(error, data) from None
                # Three or more factors may separate rows together, which only the steps can show.
                is_separated = np.isin(np.arange(len(signs)), error.rows)
                panel, signs = _without(panel, is_separated), signs[~is_separated]
        # The effects say which new rows are estimable, so the encoder need not.
        result = replace(AbsorbedFit.of(found.minimum, data, panel=panel, found=found), encoder=data.encoder)
    warn_if_failed(found.minimum.solution)
    _warn_of_dependence(result)
    return result


def _check_loss(loss: Loss, y: np.ndarray) -> None:
    if loss.is_vector:
        raise ValueError(f"Absorbed effects need a loss of one predictor, not {loss}. {INDICATORS}")
    if loss.is_firth:
        raise ValueError(f"Absorbed effects cannot be combined with Firth's correction. {INDICATORS}")
    if two_lines(loss, np.unique(y[:_PROBED_TARGETS])) is not None:
        raise ValueError(f"Absorbed effects need a smooth loss, and {loss} loss has a kink. {INDICATORS}")


def _problem(data: Data, panel: Panel, loss: Loss) -> AbsorbedProblem:
    """On copies, so that the fit's errors do not depend on what becomes of the user's arrays."""
    source, n_columns = data.resident, len(data.encoder.names)
    if data.encoder.has_smooths:
        raise ValueError(
            "Absorbed effects cannot be combined with smooths or random effects. Write the factors before "
            "the bar, as in `+ C(firm)` or `+ re(firm)`."
        )
    if len(source.y) * n_columns > MAX_CELLS:
        raise ValueError(
            f"The terms before the bar make {n_columns:,} columns of {len(source.y):,} rows, and the limit "
            f"is {MAX_CELLS:,} cells. Move the categories of many levels after the bar."
        )
    x = np.asarray(data.encoder.matrix(source.inputs), float)
    y, weights, offset = (
        None if part is None else np.array(part, float) for part in (source.y, source.weights, source.offset)
    )
    if not np.isfinite(x.sum() + (0 if offset is None else offset.sum())):
        data.check_finite()
    block, (order, indicators) = Block(x, y, weights, offset), panel.indicators.sorted()
    columns = Columns(HostRows(block), False, full=False)
    if order is not None:  # NumPy's `take` is several times as fast as indexing.
        y, weights, offset = (None if part is None else part.take(order) for part in (y, weights, offset))
        block = Block(x.take(order, axis=0), y, weights, offset, kept=order)
    return AbsorbedProblem(block, columns, indicators, loss)


def _without(panel: Panel, is_separated: np.ndarray) -> Panel:
    if is_separated.all():
        names = [factor.name for factor in panel.factors]
        raise NoMinimumError(
            f"No minimum exists: the effects of {listed(names)} fit every row perfectly in the limit, as "
            f"they do where {panel.source.target!r} never varies within a level.",
            names,
            panel.source.positions,
        )
    return panel.without(is_separated)


def _no_minimum_error(error: SeparationError, data: Data) -> NoMinimumError:
    names = [data.encoder.names[column] for column in error.columns]
    many, count = len(names) > 1, len(error.rows)
    return NoMinimumError(
        f"No minimum exists: with the absorbed effects, column{'s' * many} {listed(names)} can fit {count:,} "
        f"row{'s' * (count != 1)} perfectly in the limit, so coefficients grow without bound. Drop the "
        f"column{'s' * many}, or the rows in this error's .rows.",
        names,
        data.resident.positions[error.rows],
    )


def _warn_of_dependence(fit: AbsorbedFit) -> None:
    if not fit.dependent:
        return
    assert fit.problem is not None and fit.panel is not None
    factors = listed([factor.name for factor in fit.panel.factors])
    absorbed = [fit.names[column] for column in np.flatnonzero(fit.problem.columns.spreads == 0)]
    if absorbed:
        many = len(absorbed) > 1
        warn(
            f"The effects of {factors} absorb column{'s' * many} {listed(absorbed)}, so the rows say nothing "
            f"of the coefficient{'s' * many}, shown as 0. Drop the column{'s' * many}.",
            RankWarning,
        )
    if others := [name for name in fit.dependent if name not in absorbed]:
        warn(
            f"Columns {listed(others)} are linearly dependent, given the effects of {factors}, so many "
            "coefficient vectors fit equally well; this is the shortest. Drop a column.",
            RankWarning,
        )
