"""A fit as plain values, and its fields back from them."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.design.layout import Predictor, PredictorLayout
from jaxreg.features.basis import Conversion
from jaxreg.inference.analysis import Analysis
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.missing import Dropped
from jaxreg.losses.base import Family, Loss
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.rows.workspace import working
from jaxreg.saving import effects, encoders, schema
from jaxreg.saving.schema import check, shaped
from jaxreg.snapshots import Lost, snapshot
from jaxreg.solvers.history import History

_ABSENT = Lost("loss", "This needs your own loss: pass it again, as in jaxreg.load(path, loss=...).")
# Of both signs and many sizes, so that a changed threshold or level shows in some pair.
_PROBE_PREDICTIONS = np.outer([-1, 1], 1.3 * 10.0 ** np.arange(-6, 10, 3))
_PROBE_TARGETS = np.array([-1, 0, 0.4, 1, 7])
_SAME_LOSS = 1e-9  # Relative, on those probes.
_AGREEMENT = 1e-6  # Relative to the terms that cancel as working parameters become the user's.
_UNDERFLOW = 1e-300
_OLDER_VECTOR_FIT = {
    "solver": "unknown",
    "target": "y",
    "has_offset": False,
    "has_weights": False,
    "dependent": [],
    "dropped": {"rows": [], "counts": []},
    "inference": {"refusal": None, "penalised": False, "default": "sandwich", "results": {}},
} | dict.fromkeys(("formula", "n_passes", "gap", "rank"))


def to_record(fit: Any) -> dict[str, Any]:
    """A `Fit`, a `VectorFit` or `Fits`. Of the history it keeps the first and last rows."""
    if isinstance(fit, Sequence):
        return {"kind": "many", "fits": [to_record(one) for one in fit]}
    kind: dict[str, Any] = {"kind": "scalar"}
    if fit.loss.is_vector:
        kind = {"kind": "vector", "classes": fit.classes, "has_labels": fit.has_labels}
        if fit.loss.has_layout:
            kind |= {"kind": "distributional", "layout": asdict(fit.layout)}
    elif fit._has_absorbed:
        # A kind of its own, since a reader that passed over the effects would predict without them.
        kind = {"kind": "absorbed", "absorbed": effects.to_record(fit._effects)}
    return kind | {
        "names": fit.names,
        "params": fit.params.tolist(),
        "working_params": fit.working_params.tolist() if fit.encoder.is_conditioned else None,
        "loss": loss_record(fit.loss),
        **{name: getattr(fit, name) for name in schema.PLAIN},
        "history": history_record(fit.history),
        "encoder": encoders.to_record(fit.encoder),
        "gap": None if fit.gap is None else float(fit.gap),
        "multipliers": [rows.tolist() for rows in fit.multipliers],
        "is_penalty_convex": fit.is_penalty_convex,
        "smooths": {name: list(term) for name, term in fit.smooths.items()},
        "rank": _rank(fit),
        "dependent": fit.dependent,
        "dropped": dropped_record(fit.dropped),
        "inference": fit._analysis.record(),
    }


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """With the keys that an older record of a vector fit lacks."""
    is_older = record["kind"] == "vector" and "solver" not in record
    return _OLDER_VECTOR_FIT | record if is_older else record


def from_record(
    kind: Any, record: dict[str, Any], loss: Any, functions: Sequence[Callable[[Any], Any]]
) -> Any:
    """One fit of class `kind`, without rows. `loss` and `functions` are the user's own, if it has any."""
    encoder = encoders.from_record(record["encoder"], functions)
    names = record["names"]
    intercept = len(names) > len(encoder.names)
    is_ragged = record["kind"] == "distributional"
    check(is_ragged or tuple(names[intercept:]) == encoder.names, "the names do not match the columns")
    fields = {name: record[name] for name in schema.PLAIN}
    shape: tuple[int, ...] = (len(names),)
    if is_ragged:
        layout = _layout(record["layout"], encoder, names)
        fields["classes"], fields["has_labels"] = tuple(record["classes"]), record["has_labels"]
        fields["loss"] = _distributional_loss(record["loss"], loss, layout)
        check(len(fields["classes"]) == len(layout.predictors), "the classes do not match the predictors")
    elif record["kind"] == "vector":
        fields["classes"] = classes = tuple(record["classes"])
        fields["loss"] = replace(_vector_loss(record["loss"], loss), size=len(classes))
        fields["has_labels"] = record.get("has_labels", False)
        shape = (len(classes), *shape)
    else:
        fields["loss"] = read_loss(record["loss"], loss)
    key = "working_params" if encoder.is_conditioned else "params"
    params, working = shaped(record["params"], "params", *shape), shaped(record[key], key, *shape)
    if encoder.expansion is not None and encoder.is_conditioned:
        own = Conversion(encoder.expansion, intercept).matrix
        fields["basis"] = basis = np.kron(np.eye(params.size // len(own)), own)
        # The shortest coefficients for dependent columns may lie far from those that predict.
        check(
            record["dependent"] or _agree(basis, params.ravel(), working.ravel()),
            "params and working_params disagree",
        )
    fit = kind(
        params=params,
        working_params=working,
        history=read_history(record["history"], shape),
        encoder=encoder,
        gap=record["gap"],
        multipliers=tuple(np.array(rows, float) for rows in record.get("multipliers", ())),
        is_penalty_convex=record.get("is_penalty_convex", True),
        smooths=encoders.smooth_terms(record.get("smooths", {}), encoder),
        dependent=tuple(record["dependent"]),
        dropped=read_dropped(record["dropped"]),
        stored=record["inference"],
        **fields,
    )
    # Both are otherwise worked out from the rows, at their first use.
    vars(fit)["_analysis"] = Analysis(fit)
    if record["kind"] == "absorbed":
        vars(fit)["_effects"] = effects.from_record(record["absorbed"], len(names))
    if record["rank"] is not None:
        vars(fit)["rank"] = record["rank"]
    return fit


def history_record(history: History) -> dict[str, Any]:
    """Its first and last rows."""
    ends = sorted({0, len(history) - 1})
    return {name: np.asarray(part)[ends].tolist() for name, part in vars(history).items()}


def read_history(record: dict[str, Any], shape: tuple[int, ...]) -> History:
    """`shape` is that of the parameters."""
    steps = len(record["steps"])
    return History(
        shaped(record["values"], "history.values", steps),
        shaped(record["params"], "history.params", steps, *shape),
        shaped(record["grad_norms"], "history.grad_norms", steps),
        np.array(record["steps"]),
    )


def dropped_record(dropped: Dropped) -> dict[str, Any]:
    record = {"rows": dropped.rows.tolist(), "counts": list(dropped.counts.items())}
    separated = {"n_separated": dropped.n_separated, "levels": list(dropped.levels.items())}
    return record | separated if dropped.n_separated else record


def read_dropped(record: dict[str, Any]) -> Dropped:
    rows = np.array(record["rows"])
    check(rows.dtype.kind == "i" or not len(rows), "dropped.rows should hold whole numbers")
    return Dropped(
        rows.astype(int), dict(record["counts"]), record.get("n_separated", 0), dict(record.get("levels", ()))
    )


def _rank(fit: Any) -> int | None:
    """None where a penalty has spared the fit a large factorisation."""
    unknown = fit.problem is None or (fit._analysis.is_large and fit._analysis.penalized)
    return None if unknown and "rank" not in vars(fit) else int(fit.rank)


@np.errstate(all="ignore")
def _agree(basis: np.ndarray, params: np.ndarray, working: np.ndarray) -> bool:
    sizes = abs(basis).sum(axis=1) * abs(working).max()
    return not np.any(abs(basis @ working - params) > _AGREEMENT * sizes + _UNDERFLOW)


def pickled(fit: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns. Unlike a file, a pickle holds the user's functions and the whole history."""
    functions = [snapshot(function) for function in encoders.own_functions(fit.encoder)]
    record = to_record(fit)
    if not fit.loss.is_vector and fit.loss.is_custom and not lacks_function(fit.loss):
        record["loss"]["values"] = _probed(fit.loss)
    return _unpickled, (type(fit), record, fit.history, _packed_loss(fit.loss), pickle.dumps(functions))


def lacks_function(loss: Loss) -> bool:
    """Whether this stands for a user's loss that was not passed to `load`, or that a pickle lost."""
    return isinstance(loss.family.formula, Lost)


def _unpickled(kind: Any, record: dict[str, Any], history: History, loss: bytes, functions: bytes) -> Any:
    fit = from_record(kind, completed(record), pickle.loads(loss), pickle.loads(functions))
    vars(fit)["history"] = history
    return fit


def _packed_loss(loss: Loss) -> bytes:
    try:
        return pickle.dumps(loss)
    except (pickle.PicklingError, TypeError):
        return pickle.dumps(_without_formula(loss))  # Predictions and errors do not need it.


def _without_formula(loss: Loss) -> Any:
    if isinstance(loss, VectorLoss):
        return VectorLoss(Family(loss.name, _ABSENT), size=loss.size)
    return Loss(replace(loss.family, formula=_ABSENT), loss.parameters)


def _probed(loss: Loss) -> np.ndarray:
    """The loss on a grid of predictions and targets, by which to tell that it is still the same function."""
    predictions, targets = np.meshgrid(_PROBE_PREDICTIONS, _PROBE_TARGETS)
    with working():
        return loss.derivatives(predictions.ravel(), targets.ravel())[0]


def _named(name: str, arguments: Sequence[Any]) -> Loss:
    check(name in losses.FAMILIES, f"{name!r} is not a known loss")
    found = getattr(losses, name)
    return found if isinstance(found, Loss) else found(*arguments)


def _built_in(name: str, parameters: Sequence[float]) -> Loss:
    loss = _named(name, parameters)
    check(not loss.is_vector, f"{name} loss needs several predictors")
    check(len(loss.parameters) == len(parameters), f"{name} loss has other parameters")
    return loss


def loss_record(loss: Loss) -> dict[str, Any]:
    if isinstance(loss, Likelihood):
        return {"name": loss.name, "limits": [x if np.isfinite(x) else None for x in loss.parameters]}
    if isinstance(loss, VectorLoss):
        return {"name": loss.name} if loss.is_multinomial else {"own": loss.name}
    if loss.is_custom:
        return {"own": loss.family.name, "has_mean": loss.family.mean is not None}
    record = {"name": loss.family.name, "parameters": [float(number) for number in loss.parameters]}
    return record | {"estimated": True} if loss.is_estimated else record


def read_loss(record: dict[str, Any], given: Any) -> Loss:
    if "own" not in record:
        built_in = _built_in(record["name"], record["parameters"])
        return replace(built_in, is_estimated=True) if record.get("estimated") else built_in
    if given is None:
        return Loss(Family(record["own"], _ABSENT, mean=_ABSENT if record.get("has_mean") else None))
    if isinstance(given, Loss) and lacks_function(given):
        return given
    with working():
        loss = losses.as_loss(given)
    # A snapshot shares classes, modules and large arrays with the function, and they may have changed.
    if "values" in record and not np.allclose(_probed(loss), record["values"], _SAME_LOSS, 0, equal_nan=True):
        return _without_formula(loss)
    return replace(loss, family=replace(loss.family, name=record["own"]))


def _vector_loss(record: dict[str, Any], given: Any) -> VectorLoss:
    if "own" not in record:
        return losses.multinomial
    return given if isinstance(given, VectorLoss) else VectorLoss(Family(record["own"], _ABSENT))


def _layout(record: dict[str, Any], encoder: Encoder, names: list[str]) -> PredictorLayout:
    predictors = tuple(Predictor(label, tuple(own), level) for label, own, level in record["predictors"])
    layout = PredictorLayout(predictors, len(encoder.names), record["is_anchored"])
    own_names = layout.names(encoder.names, encoder.parameter_names(True)[0])
    check(names == own_names, "the names do not match the columns")
    return layout


def _distributional_loss(record: dict[str, Any], given: Any, layout: PredictorLayout) -> VectorLoss:
    count = len(layout.predictors)
    if "own" in record:
        return replace(_vector_loss(record, given), size=count, layout=layout)
    loss = _named(record["name"], record["limits"])
    check(isinstance(loss, Likelihood) and loss.size in (None, count), f"{loss} loss has other predictors")
    assert isinstance(loss, Likelihood)
    return replace(loss, size=count, layout=layout)
