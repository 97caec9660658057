"""`effects`: the rows and variables that it takes, and the names of its results."""

import itertools
from typing import Any

import numpy as np

from jaxreg.design.ragged import with_offset_columns
from jaxreg.errors import listed
from jaxreg.fitting import metrics
from jaxreg.inference.meat.relations import ways_of
from jaxreg.inference.predictions.effects import Averaging
from jaxreg.inference.predictions.means import Mean
from jaxreg.inference.predictions.quantities import Quantities
from jaxreg.inputs import frames
from jaxreg.inputs.categories import categories
from jaxreg.inputs.data import Data, read_like
from jaxreg.inputs.variables import Variable, variables_of
from jaxreg.objectives.rereading import checked
from jaxreg.rows import Rows
from jaxreg.rows.workspace import working

_MOST_CELLS = 2**26  # Of the effects' derivatives in all parameters: 500 MB.
_MOST_GROUPS = 10_000  # More are measurements or identifiers, and each costs a call in every block.


def average_effects(
    fit: Any, X: Any, by: Any, variables: Any, scale: str, weights: Any, offset: Any
) -> Quantities:
    is_linear = metrics.is_linear(scale)
    data, rows = _fitted_rows(fit, weights, offset) if X is None else _new_rows(fit, X, weights, offset)
    inputs = data.resident.inputs
    chosen = _chosen(variables_of(fit.encoder, inputs, fit._absorbed_inputs), variables)
    codes, groups = (None, [""]) if by is None else _groups(data, by)
    params = fit.by_predictor(fit.working_params)
    if fit.loss.has_layout:
        rows = with_offset_columns(rows, len(params))
    with working():
        mean = Mean(fit.loss, is_linear)
        _refuse_if_too_many(
            sum(len(one.labels) for one in chosen) * len(groups) * mean.n_outcomes, params.size
        )
        found = Averaging(fit.encoder, inputs, params, mean, chosen).over(rows, codes)
    # From the order of group, effect and outcome, to the reverse.
    values, gradients = (np.array(parts).swapaxes(0, 2) for parts in zip(*found.values(), strict=True))
    values, jacobian = values.ravel(), gradients.reshape(values.size, *params.shape)
    jacobian = fit.layout.flat(jacobian) if fit.loss.has_layout else jacobian.reshape(values.size, -1)
    is_undefined = ~np.isfinite(values + jacobian.sum(axis=1))
    values[is_undefined], jacobian[is_undefined] = np.nan, 0

    classes = fit.outcomes(is_linear) if fit.loss.is_vector else [""]
    names, labels = _named(classes, chosen, [groups[code] for code in found])
    undefined = list(dict.fromkeys(itertools.compress(labels["variable"], is_undefined)))
    note = (
        f"The prediction has no slope in {listed(undefined or [''])}: it changes only by jumps, or is "
        "infinitely steep in some row. Write a jump as a term of its own, such as I(x > 0), for its contrast."
    )
    title = f"Average effects on the {'linear ' * is_linear}prediction of {fit.target}"
    return Quantities(
        values, names, title, fit, jacobian, is_undefined, True, labels, (note,) * bool(undefined)
    )


def _fitted_rows(fit: Any, weights: Any, offset: Any) -> tuple[Data, Rows]:
    if weights is not None or offset is not None:
        raise ValueError("weights and offset are those of X. Without X, the fit's own are used.")
    if fit.data is None or fit.data.source is None:
        cause = "A saved or pickled fit drops its rows" if fit.data is None else "These rows came in batches"
        raise ValueError(f"{cause}, and effects are averages over rows. Pass some, as in effects(X).")
    rows = fit.problem.rows
    if fit.encoder.design is not None or fit.encoder.expansion is not None:
        # The fit may hold a copy of its columns, which would not show that the inputs have changed.
        rows = fit.data.with_target(fit.data.y).rows
    return fit.data, checked(rows, fit.problem.columns.statistics)


def _new_rows(fit: Any, X: Any, weights: Any, offset: Any) -> tuple[Data, Rows]:
    if isinstance(X, str):
        raise TypeError(f"X must hold rows, as for predict. To choose variables, write variables=[{X!r}].")
    count = len(fit.linear(X, offset)[1])  # It refuses whatever `predict` would.
    X = [X] if np.isscalar(X) else X
    if fit.params.ndim == 2 and offset is not None and np.ndim(offset) < 2:
        offset = None  # It is zero.
    targets = "numbers" if fit.loss.is_vector else "one"
    data = read_like(fit.encoder, X, np.zeros(count), weights, offset, targets=targets)
    return data, data.rows


def _chosen(known: list[Variable], wanted: Any) -> list[Variable]:
    by_name = {variable.name: variable for variable in known if variable.labels}
    if not by_name:
        raise ValueError("This fit has no variables, so it has no effects.")
    if wanted is None:
        return list(by_name.values())
    wanted = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
    if not wanted or any(name not in by_name for name in wanted):
        raise ValueError(f"variables must be some of {listed(list(by_name), 20)}, not {wanted!r}.")
    return [by_name[name] for name in wanted]


def _groups(data: Data, by: Any) -> tuple[np.ndarray, list[str]]:
    """Each row's group, and the groups' names. A list of columns' names gives their combinations."""
    source = data.resident
    columns = () if source.sheet is None else source.sheet.names
    are_names = isinstance(by, list | tuple) and all(isinstance(way, str) and way in columns for way in by)
    codes, groups = np.zeros(len(source.y), np.int16), [""]
    for way in by if are_names else ways_of(by, source.n_given):
        name = way if isinstance(way, str) else getattr(way, "name", None) if frames.is_series(way) else None
        levels = categories(source.aligned(way, "by")).present
        if len(groups) * len(levels) > _MOST_GROUPS:
            raise ValueError(
                f"by makes {len(groups) * len(levels):,} groups, and the limit is {_MOST_GROUPS:,}. Put "
                "measurements into bins first."
            )
        codes *= len(levels)
        codes += data.groups(way, "by")
        own = [f"{name}={level}" if name else str(level) for level in levels]
        groups = [f"{before}, {after}" if before else after for before in groups for after in own]
    return codes, groups


def _refuse_if_too_many(n_effects: int, n_params: int) -> None:
    if n_effects * n_params > _MOST_CELLS:
        raise ValueError(
            f"{n_effects:,} effects of {n_params:,} parameters have over {_MOST_CELLS:,} derivatives, which "
            "is the limit. Choose fewer with variables=."
        )


def _named(
    classes: list[str], variables: list[Variable], groups: list[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Each effect's name, as `class:label | group`, and its parts as columns of a table."""
    own = [(variable.name, label) for variable in variables for label in variable.labels]
    rows = [(outcome, *effect, group) for outcome, effect, group in itertools.product(classes, own, groups)]
    names = [
        f"{outcome}:" * (len(classes) > 1) + label + f" | {group}" * bool(group)
        for outcome, _, label, group in rows
    ]
    outcomes, variable_names, _, group_names = map(list, zip(*rows, strict=True))
    columns = {"variable": variable_names, "class": outcomes, "group": group_names}
    return names, {key: column for key, column in columns.items() if any(column)}
