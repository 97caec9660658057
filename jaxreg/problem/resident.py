"""Objectives whose rows are all at hand, with the predictions' Jacobian as one array."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.losses import Loss
from jaxreg.problem.derivatives import off_kinks, row_terms
from jaxreg.problem.linear import Evaluation, Problem


class Table(NamedTuple):
    """Rows in a solver's coordinates: the predictions are `point @ design + offset`."""

    design: Array
    """One row per parameter, so that sums over the data run along memory."""
    y: Array
    shares: Array
    """The weights, which add up to one."""
    offset: Array

    def predict(self, point: Array) -> Array:
        return point @ self.design + self.offset

    def gram(self, factors: Array) -> Array:
        """The weighted mean of `factor * row * row'`."""
        return (self.design * (self.shares * factors)[None]) @ self.design.T


def terms_at(loss: Loss, predictions: Array, y: Array, size: Array, width: Array | None) -> tuple[Array, ...]:
    """`row_terms`, a rounding error away from any kink that a user's loss may have."""
    return row_terms(loss, off_kinks(predictions, size) if loss.is_custom else predictions, y, width)


def evaluation(table: Table, terms: tuple[Array, ...], size: Array) -> Evaluation:
    """The sums over rows with these `row_terms`. If the design is a Jacobian, the Hessian is Gauss-Newton's."""
    xp, shares, (values, slopes, curvatures, *slack) = namespace(table.y), table.shares, terms
    value, bulk, slope, curvature = (
        (shares * part).sum() for part in (values, abs(values), slopes**2, abs(curvatures))
    )
    slope = xp.sqrt(slope)
    rounding = 8 * epsilon(value) * (bulk + slope * size)
    gap = (shares * slack[0]).sum() if slack else xp.zeros_like(value)
    gradient = table.design @ (shares * slopes)
    return Evaluation(value, gradient, table.gram(curvatures), slope, curvature, size, rounding, gap)


@dataclass(frozen=True)
class ResidentProblem(Problem):
    """A linear model that keeps its standardised design, rather than form it anew at each step."""

    table: Table

    def terms(self, point: Array, width: Array | None = None) -> tuple[Array, ...]:
        """Each row's value, slope and curvature."""
        return terms_at(self.loss, self.table.predict(point), self.table.y, self.magnitude(point), width)

    def evaluate(self, point: Array, width: Array | None = None, hessian: bool = True) -> Evaluation:
        return self.penalised(point, evaluation(self.table, self.terms(point, width), self.magnitude(point)))
