"""Whether a function's local minimum is global, by proving its whole problem convex."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg import convexity
from jaxreg.backend import Array
from jaxreg.convexity.derivatives import slopes_match_values
from jaxreg.convexity.report import CONVEX, UNKNOWN, Report, paragraphs
from jaxreg.fitting.functions.setup import Posed
from jaxreg.jaxprs import traced
from jaxreg.penalties.constraint import Nonlinear
from jaxreg.runtime import using_xla

_MOST_ROWS = 100  # Each takes a proof of its own.


@dataclass(frozen=True, eq=False, repr=False)
class MinimumReport:
    """What is established about a minimum from `minimize`. Print it for the reasons.

    >>> import jaxreg
    >>> report = jaxreg.minimize(lambda x: (x**2 - 1) ** 2, 2.0).convexity()
    >>> report.verdict, report.is_global
    ('not convex', None)
    """

    verdict: str
    """Either "convex" (proved), "not convex" (with a witness in `objective`) or "unknown"."""
    is_global: bool | None
    """True if the point found is a global minimum; None if that is not established."""
    objective: Report
    """The check of the objective within its bounds and linear constraints."""
    obstacle: str | None
    """What else stands in the way of a proof."""

    def __repr__(self) -> str:
        head = "the minimum is global." if self.is_global else "the minimum is not shown to be global."
        lines = [self.obstacle] if self.obstacle else []
        return f"{paragraphs(f'{self.verdict}: {head}', lines)}\nThe objective is {self.objective!r}"


def minimum_report(posed: Posed, point: np.ndarray, converged: bool) -> MinimumReport:
    """From the functions as they were traced for the run."""
    layout, penalty = posed.layout, posed.problem.penalty
    ones = np.ones(len(posed.unknowns.start))
    box = convexity.Box(*(layout.structured(side * ones) for side in posed.box))

    linear = [each for each in posed.constraints if not isinstance(each, Nonlinear)]

    def check(fn: Callable[[Array], Array]) -> Report:
        return convexity.check(lambda params: fn(layout.flat(params)), box, constraints=linear)

    def objective(point: Array) -> Array:
        value = posed.problem.function(point)
        return (
            value + point @ (penalty.curvature * point) / 2 if penalty and penalty.curvature.any() else value
        )

    report = check(objective)
    obstacle = next(_obstacles(posed, point, check), None) if report.verdict == CONVEX else None
    verdict = UNKNOWN if obstacle else report.verdict
    if verdict == CONVEX and not converged:
        obstacle = "The run did not converge, so it is not at the minimum."
    return MinimumReport(verdict, (verdict == CONVEX and converged) or None, report, obstacle)


def _obstacles(posed: Posed, point: np.ndarray, check: Callable[[Any], Report]) -> Iterator[str]:
    """An upper limit must be on a convex function, and a lower one on a concave function."""
    function, penalty, rows = posed.problem
    with using_xla():
        samples = np.array([point, posed.inside(posed.unknowns.start)])
        are_slopes_true = slopes_match_values(function, traced(function, point.shape), samples)
    if not are_slopes_true:
        yield "The function's derivatives, which the solver followed, are not those of its values."
    if penalty is not None and not penalty.is_convex:
        yield "The penalty is not convex."
    if rows is None:
        return
    is_nonlinear = np.repeat([isinstance(each, Nonlinear) for each in posed.constraints], posed.sizes)
    if is_nonlinear.sum() > _MOST_ROWS:
        yield f"There are more than {_MOST_ROWS} rows of nonlinear constraints to prove."
    for row in np.flatnonzero(is_nonlinear).tolist():
        for sign, limit, shape in ((1, rows.high[row], "convex"), (-1, rows.low[row], "concave")):

            def signed(point: Array, sign: int = sign, row: int = row) -> Array:
                return sign * jnp.asarray(rows.function(point))[row]

            if np.isfinite(limit) and check(signed).verdict != CONVEX:
                yield f"The feasible set may not be convex: {posed.name_row(row)} is not proved {shape}."
