"""A fitted curve as plain values. Its errors are those of its linearised fit, whose record it holds."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.saving import records, trees


def to_record(curve: Any, probes: Any, linearized: Any, refusal: str | None) -> dict[str, Any]:
    """`linearized` is None where no errors are valid, and `refusal` then says why."""
    steps = len(curve.history)
    flat_history = np.hstack([leaf.reshape(steps, -1) for leaf in jax.tree.leaves(curve.history.params)])
    return {
        "kind": "curve",
        "params": trees.to_record("params", curve.params),
        "free": curve.data.unknowns.free.tolist(),
        "loss": records.loss_record(curve.loss),
        **{name: getattr(curve, name) for name in ("value", "converged", "message", "n_rows", "shape", "r2")},
        "has_sigma": curve.data.has_sigma,
        "history": records.history_record(replace(curve.history, params=flat_history)),
        "multipliers": [rows.tolist() for rows in curve.multipliers],
        "dropped": records.dropped_record(curve.dropped),
        "probes": {name: trees.to_record(name, part) for name, part in probes._asdict().items()},
        "refusal": refusal,
        "linearized": None if linearized is None else records.to_record(linearized),
    }
