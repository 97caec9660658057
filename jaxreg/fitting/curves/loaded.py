"""A curve that was read from a file."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.fitting.curves.probes import Probes
from jaxreg.fitting.curves.result import CurveFit
from jaxreg.fitting.curves.setup import CurveData
from jaxreg.fitting.parameters import Layout, Unknowns
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.saving import records, schema, trees
from jaxreg.saving.encoders import FunctionNeededError
from jaxreg.snapshots import snapshot


@dataclass(frozen=True, eq=False, repr=False)
class LoadedCurve(CurveFit):
    """It has no rows. Its `data` are the probes, and what would need more comes from the record."""

    stored: dict[str, Any] = field(kw_only=True)
    linearized: Fit | None = field(kw_only=True)

    @classmethod
    def of(cls, record: dict[str, Any], model: Any, loss: Any) -> "LoadedCurve":
        schema.conform(record, schema.CURVE)
        params = trees.from_record(record["params"], "params")
        unknowns = _unknowns(params, record["free"])
        probes = Probes(
            *(trees.from_record(record["probes"][key], f"probes.{key}") for key in Probes._fields)
        )
        linearized = record["linearized"] and records.from_record(Fit, record["linearized"], loss, [])
        schema.check((linearized is None) != (record["refusal"] is None), "it needs errors or a refusal")
        schema.check(linearized is None or linearized.names == unknowns.names, "its errors have other names")
        history = records.read_history(record["history"], unknowns.start.shape)
        dropped = records.read_dropped(record["dropped"])
        _check_model(model, params, probes)
        return cls(
            params,
            record["value"],
            record["converged"],
            record["message"],
            replace(history, params=unknowns.layout.structured(history.params)),
            snapshot(model),
            records.read_loss(record["loss"], loss),
            CurveData(probes.x, probes.values, None, None, unknowns, {}, record["has_sigma"], dropped),
            None,
            tuple(np.array(rows, float) for rows in record["multipliers"]),
            stored={key: record[key] for key in ("n_rows", "shape", "r2", "refusal")},
            linearized=linearized,
        )

    @property
    def n_rows(self) -> int:
        return self.stored["n_rows"]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored["shape"])

    @property
    def r2(self) -> float:
        return self.stored["r2"]

    @property
    def residuals(self) -> np.ndarray:
        raise ValueError("A saved curve drops its rows, and residuals and plots need them. Fit again.")

    @property
    def _fitted(self) -> np.ndarray:
        return self.data.y.ravel()

    @property
    def _refusal(self) -> str | None:
        return self.stored["refusal"]

    @property
    def _linearized(self) -> Fit:
        if self.linearized is None:
            raise NoErrorsError(self._refusal)
        return self.linearized


def _unknowns(params: Any, free: list[int]) -> Unknowns:
    layout = Layout.of(params)
    is_free = np.isin(np.arange(len(layout.names)), free)
    schema.check(np.flatnonzero(is_free).tolist() == free, "free should list positions of the parameters")
    return Unknowns.of(layout, params, ~is_free, None)


def _check_model(model: Callable[..., Any] | None, params: Any, probes: Probes) -> None:
    """A model is recognised by its values, so that a wrong or edited one cannot pass unnoticed."""
    advice = "Pass the one that was fitted, as in jaxreg.load(path, model=...)."
    if not callable(model):
        raise FunctionNeededError(f"This is a fitted curve, and a file cannot hold its model. {advice}")
    require_xla()
    try:
        with working():
            found = Probes.at(model, params, probes.x)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise FunctionNeededError(f"This model fails on the saved parameters: {error!r}. {advice}") from error
    if not probes.agree_with(found):
        raise FunctionNeededError(f"This model does not give the values that the saved one gave. {advice}")
