"""How a user's function becomes a `Loss`."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.losses.base import Family, Loss, TracedFormula
from jaxreg.runtime import without_mesh
from jaxreg.snapshots import snapshot
from jaxreg.tracing import trace_loss


def as_loss(loss: Any, dtype: Any = None) -> Loss:
    """A built-in loss as it is, or a user's function or `Loss` as it behaves at this moment.

    `dtype` is given for use inside a JAX trace. Without it the loss is in float64, for a result to keep.
    """
    if not isinstance(loss, Loss):
        loss = Loss(_bare_family(loss))
    if loss.is_vector:
        return loss  # It is traced by `settled`, once the targets are known.
    if type(loss).__call__ is not Loss.__call__:
        raise TypeError(
            f"{type(loss).__name__} overrides Loss.__call__, which the solvers would not use. "
            "Pass the formula as a plain function, or in a Family."
        )
    if loss.family.is_built_in:
        return loss
    row, formula = jax.ShapeDtypeStruct((), dtype or np.float64), loss.family.formula
    if (
        isinstance(formula, TracedFormula)
        and formula.dtype == row.dtype
        and formula.runs_with(loss.constants)
    ):
        return loss
    family = loss.untraced().family
    parameters = (1.0,) if loss.needs_estimate else loss.parameters
    with without_mesh() if dtype is None else nullcontext():
        program, constants = trace_loss(family.formula, row, row, *parameters)
    if any(eqn.params.get("axes") == () for eqn in program.jaxpr.eqns):
        raise ValueError(
            "loss must return one value per row, in the shape of its arguments, but it sums or averages "
            "over rows. Leave that to fit, or pass a whole objective to jaxreg.minimize."
        )
    if dtype is None:
        formula = TracedFormula(program, row.dtype, snapshot(family.formula))
        family = replace(family, formula=formula, mean=snapshot(family.mean), link=snapshot(family.link))
    else:
        # The mean and the link may be NumPy's, and a trace can do without them.
        formula = TracedFormula(program, row.dtype, family.formula)
        family = replace(family, formula=formula, mean=None, link=None)
    targets = family.targets and replace(family.targets, accepts=snapshot(family.targets.accepts))
    family = replace(family, targets=targets, slopes=snapshot(family.slopes))
    return Loss(family, loss.parameters, constants)


def _bare_family(function: Any) -> Family:
    is_factory = callable(function) and str(getattr(function, "__module__", "")).startswith("jaxreg.losses")
    if is_factory or not callable(function):
        hint = f"call it first, as in losses.{function.__name__}(...)" if is_factory else "see jaxreg.losses"
        raise TypeError(f"loss must be a function loss(prediction, target), not {function!r}; {hint}.")
    return Family(getattr(function, "__name__", "custom").replace("<lambda>", "custom"), function)
