"""Absorbed effects as plain values, and back."""

from typing import Any

import numpy as np

from jaxreg.inputs.absorbed import AbsorbedFactor
from jaxreg.inputs.panels import AbsorbedEffects
from jaxreg.saving.schema import check, shaped


def to_record(effects: AbsorbedEffects) -> dict[str, Any]:
    factors = [
        {"name": factor.name, "labels": list(factor.labels.items()), "cells": factor.cells.tolist()}
        for factor in map(AbsorbedFactor.pruned, effects.factors)
    ]
    arrays = {name: getattr(effects, name).tolist() for name in ("values", "null", "null_coef")}
    return {"factors": factors} | arrays


def from_record(record: dict[str, Any], n_columns: int) -> AbsorbedEffects:
    factors = [_factor(saved) for saved in record["factors"]]
    check(factors, "it has no absorbed factors")
    n_levels = sum(factor.n_levels for factor in factors)
    values, null = (shaped(record[name], f"absorbed.{name}", n_levels) for name in ("values", "null"))
    return AbsorbedEffects(
        factors, values, null, shaped(record["null_coef"], "absorbed.null_coef", n_columns)
    )


def _factor(saved: dict[str, Any]) -> AbsorbedFactor:
    labels, cells = {name: tuple(own) for name, own in saved["labels"]}, np.array(saved["cells"])
    sizes = np.array([len(own) for own in labels.values()])
    fits = cells.dtype.kind == "i" and len(cells) == len(sizes) and np.all(cells.max(axis=1) < sizes)
    check(fits, f"the levels of {saved['name']!r} do not match its labels")
    return AbsorbedFactor(saved["name"], labels, cells)
