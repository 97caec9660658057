"""A fit as plain values, and its fields back from them."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.features.basis import Conversion
from jaxreg.fitting.history import History
from jaxreg.fitting.posing import working
from jaxreg.fitting.saving import encoders
from jaxreg.fitting.saving.encoders import check, numbers, texts, typed
from jaxreg.inputs.missing import Dropped
from jaxreg.losses import Loss
from jaxreg.vector_losses import VectorLoss

_SHARED: dict[str, Any] = {"value": int | float, "converged": bool, "message": str, "n_rows": int}
_SCALAR: dict[str, Any] = {
    "target": str,
    "formula": str | None,
    "solver": str,
    "n_passes": int | None,
    "has_offset": bool,
    "has_weights": bool,
}


def to_record(fit: Any) -> dict[str, Any]:
    """A `Fit`, a `VectorFit` or `Fits`. Of the history it keeps the first and last rows."""
    if isinstance(fit, Sequence):
        return {"kind": "many", "fits": [to_record(one) for one in fit]}
    ends, inner = sorted({0, len(fit.history) - 1}), getattr(fit, "working_params", None)
    record = {
        "names": fit.names,
        "params": fit.params.tolist(),
        "working_params": inner.tolist() if inner is not None and fit.encoder.is_conditioned else None,
        "loss": _loss_record(fit.loss),
        **{name: getattr(fit, name) for name in _SHARED},
        "history": {name: np.asarray(part)[ends].tolist() for name, part in vars(fit.history).items()},
        "encoder": encoders.to_record(fit.encoder),
    }
    if isinstance(fit.loss, VectorLoss):
        return {"kind": "vector", "classes": fit.classes, **record}
    return {
        "kind": "scalar",
        **record,
        **{name: getattr(fit, name) for name in _SCALAR},
        "gap": None if fit.gap is None else float(fit.gap),
        "rank": int(fit.rank),
        "dependent": fit.dependent,
        "dropped": {"rows": fit.dropped.rows.tolist(), "counts": list(fit.dropped.counts.items())},
        "inference": fit.inference_record(),
    }


def from_record(
    kind: Any, record: dict[str, Any], loss: Any, functions: Sequence[Callable[[Any], Any]]
) -> Any:
    """One fit of class `kind`, without rows. `loss` and `functions` are the user's own, if it has any."""
    encoder, names = encoders.from_record(record["encoder"], functions), texts(record["names"])
    intercept, vector = len(names) > len(encoder.names), record["kind"] == "vector"
    check(names == ("intercept",) * intercept + encoder.names, "the names do not match the columns")
    shape = (len(record["classes"]), len(names)) if vector else (len(names),)
    history = History(**{name: numbers(part, finite=False) for name, part in record["history"].items()})
    fields = {name: typed(record[name], allowed) for name, allowed in _SHARED.items()}
    fields |= {"params": numbers(record["params"], *shape), "encoder": encoder}
    fields["history"] = replace(history, steps=history.steps.astype(int))
    if "working_params" in kind.__dataclass_fields__:
        fields["working_params"] = numbers(
            record["working_params" if encoder.is_conditioned else "params"], *shape
        )
    if vector:
        classes = tuple(typed(label, str | int | float) for label in record["classes"])
        own = record["loss"].get("own")  # Nothing that a vector fit does needs its loss.
        return kind(
            classes=classes, loss=losses.multinomial if own is None else VectorLoss(own, _absent), **fields
        )
    if encoder.expansion is not None and encoder.is_conditioned:
        fields["basis"] = Conversion(encoder.expansion, intercept).matrix
    counts = {typed(name, str): typed(count, int) for name, count in record["dropped"]["counts"]}
    fit = kind(
        loss=_loss(record["loss"], loss),
        gap=typed(record["gap"], int | float | None),
        dependent=texts(record["dependent"]),
        dropped=Dropped(numbers(record["dropped"]["rows"]).ravel().astype(int), counts),
        stored=typed(record["inference"], dict),
        **{name: typed(record[name], allowed) for name, allowed in _SCALAR.items()},
        **fields,
    )
    vars(fit)["rank"] = typed(record["rank"], int)
    fit._analysis  # noqa: B018  (a damaged covariance should be refused now, and not at its first use)
    return fit


def pickled(fit: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns. Unlike a file, a pickle holds the user's functions and the whole history."""
    loss, functions = _own_loss(fit.loss), encoders.own_functions(fit.encoder)
    try:
        packed_loss = _packed(loss)
    except (pickle.PicklingError, TypeError):
        packed_loss = _packed(None)  # Predictions and errors do not need it.
    return _unpickled, (type(fit), to_record(fit), fit.history, packed_loss, _packed(functions))


def lacks_function(loss: Loss) -> bool:
    """Whether this stands for a user's loss that was not passed to `load`."""
    return _own_loss(loss) is _absent


def _unpickled(kind: Any, record: dict[str, Any], history: History, loss: bytes, functions: bytes) -> Any:
    fit = from_record(kind, record, pickle.loads(loss), pickle.loads(functions))
    vars(fit)["history"] = history
    return fit


def _packed(functions: Any) -> bytes:
    import cloudpickle  # Plain pickle cannot hold a lambda.

    return cloudpickle.dumps(functions)


def _built_in(name: str, parameters: Sequence[float]) -> Loss:
    check(
        name in losses.__all__ and name not in ("Loss", "multinomial", "vector"),
        f"{name!r} is not a known loss",
    )
    found = getattr(losses, name)
    return found if isinstance(found, Loss) else found(*parameters)


def _own_loss(loss: Loss | VectorLoss) -> Any:
    """The user's function or `Loss`; None where a pickle needs none."""
    if isinstance(loss, VectorLoss):
        return None
    if loss.is_custom:
        return loss.family.formula.function  # type: ignore[attr-defined]
    return None if loss.family.formula.__module__ == losses.__name__ else loss


def _loss_record(loss: Loss | VectorLoss) -> dict[str, Any]:
    if isinstance(loss, VectorLoss):
        return {"name": loss.name} if loss.is_multinomial else {"own": loss.name}
    if _own_loss(loss) is not None:
        return {"own": loss.family.name}
    return {"name": loss.family.name, "parameters": [float(number) for number in loss.parameters]}


def _loss(record: dict[str, Any], given: Any) -> Loss:
    if "own" not in record:
        return _built_in(record["name"], numbers(record["parameters"]).tolist())
    with working():
        loss = losses.as_loss(_absent if given is None else given)
    return replace(loss, family=replace(loss.family, name=typed(record["own"], str)))


def _absent(prediction: Any, target: Any) -> Any:
    return prediction * np.nan
