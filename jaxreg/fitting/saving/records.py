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

_PLAIN: dict[str, Any] = {
    "target": str,
    "formula": str | None,
    "converged": bool,
    "message": str,
    "solver": str,
    "n_rows": int,
    "has_offset": bool,
    "has_weights": bool,
}


def to_record(fit: Any) -> dict[str, Any]:
    """Of the history it keeps the first and last rows."""
    ends = sorted({0, len(fit.history) - 1})
    return {
        "names": fit.names,
        "params": fit.params.tolist(),
        "working_params": None if fit.basis is None else fit.working_params.tolist(),
        "loss": _loss_record(fit.loss),
        "value": fit.value,
        "gap": None if fit.gap is None else float(fit.gap),
        "rank": int(fit.rank),
        **{name: getattr(fit, name) for name in _PLAIN},
        "dependent": fit.dependent,
        "dropped": {"rows": fit.dropped.rows.tolist(), "counts": list(fit.dropped.counts.items())},
        "history": {name: np.asarray(part)[ends].tolist() for name, part in vars(fit.history).items()},
        "encoder": encoders.to_record(fit.encoder),
        "inference": fit.inference_record(),
    }


def from_record(
    kind: Any, record: dict[str, Any], loss: Any, functions: Sequence[Callable[[Any], Any]]
) -> Any:
    """A fit of class `kind`, without rows. `loss` and `functions` are the user's own, if it has any."""
    encoder, names = encoders.from_record(record["encoder"], functions), texts(record["names"])
    intercept = len(names) > len(encoder.names)
    check(names == ("intercept",) * intercept + encoder.names, "the names do not match the columns")
    params = inner = numbers(record["params"], len(names))
    basis = None
    if encoder.expansion is not None and encoder.is_conditioned:
        inner, basis = (
            numbers(record["working_params"], len(names)),
            Conversion(encoder.expansion, intercept).matrix,
        )
    history = History(**{name: numbers(part, finite=False) for name, part in record["history"].items()})
    counts = {typed(name, str): typed(count, int) for name, count in record["dropped"]["counts"]}
    fit = kind(
        params=params,
        working_params=inner,
        basis=basis,
        loss=_loss(record["loss"], loss),
        value=float(typed(record["value"], int | float)),
        gap=typed(record["gap"], int | float | None),
        dependent=texts(record["dependent"]),
        dropped=Dropped(numbers(record["dropped"]["rows"]).ravel().astype(int), counts),
        history=replace(history, steps=history.steps.astype(int)),
        encoder=encoder,
        stored=typed(record["inference"], dict),
        **{name: typed(record[name], allowed) for name, allowed in _PLAIN.items()},
    )
    vars(fit)["rank"] = typed(record["rank"], int)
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
    check(name in losses.__all__ and name != "Loss", f"{name!r} is not a known loss")
    found = getattr(losses, name)
    return found if isinstance(found, Loss) else found(*parameters)


def _own_loss(loss: Loss) -> Any:
    """The user's function or `Loss`; None for a built-in one."""
    if loss.is_custom:
        return loss.family.formula.function  # type: ignore[attr-defined]
    return None if loss.family.formula.__module__ == losses.__name__ else loss


def _loss_record(loss: Loss) -> dict[str, Any]:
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
