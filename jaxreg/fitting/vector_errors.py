"""Standard errors of a fit with a vector of predictions, with the meanings that they have for one."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from jaxreg.fitting.inference import clusters
from jaxreg.fitting.inference.coordinates import Span
from jaxreg.fitting.inference.covariance import NoErrorsError, checked_kind
from jaxreg.fitting.posing import working
from jaxreg.inputs.data import Data
from jaxreg.linalg.dense import solve_where
from jaxreg.problem import Problem
from jaxreg.problem.rereading import ChangedRowsError
from jaxreg.rows import Block
from jaxreg.rows.host import even_spans
from jaxreg.rows.products import Frame
from jaxreg.solvers.host.vector import Solved

_KINDS = ("classical", "HC0", "HC1", "cluster")
_MOST_PARAMETERS = 5000


@dataclass(frozen=True)
class VectorErrors:
    data: Data
    linear: Problem
    """As it was posed."""
    solved: Solved
    value: float

    def covariance(self, kind: Any, groups: Any) -> tuple[np.ndarray, float]:
        """Of the user's parameters, end to end, and the degrees of freedom for intervals."""
        problem, n_rows = self.solved.problem, self.linear.n_rows
        kind = checked_kind(kind, groups) or ("classical" if problem.loss.is_multinomial else "HC1")
        if kind not in _KINDS:
            raise ValueError(f"With {problem.loss} loss, kind must be one of {_KINDS}, not {kind!r}.")
        if self.linear.constrained:
            raise NoErrorsError(
                f"With {problem.loss} loss, an l1 penalty or bounds leave no valid standard errors."
            )
        if len(self.solved.point) > _MOST_PARAMETERS or not problem.table.linear.columns.full:
            raise NoErrorsError(
                f"Standard errors of {problem.loss} loss take up to {_MOST_PARAMETERS:,} parameters."
            )
        with working():
            hessian, free = self._hessian(), problem.penalty.low < problem.penalty.high
            fitted = hessian - problem.penalty_hessian
            dof, left = np.inf, n_rows - np.trace(solve_where(hessian, fitted, free))
            if kind != "classical" and left <= 1e-6:
                raise NoErrorsError(
                    "There are no more rows than parameters, which leaves no noise to measure."
                )
            if kind == "classical":
                meat = fitted * self.linear.weight
            elif groups is None:
                meat = self._by_row() * (n_rows / left) ** (kind == "HC1")
            else:
                meat, count = clusters.meat(self._by_cluster(self.data.groups(groups)), n_rows, left)
                dof = count - 1
            bread = solve_where(hessian, problem.spread(self._to_user), free).T / self.linear.weight
            covariance = bread @ meat @ bread.T
        aliased = np.tile(self._aliased, problem.count)
        covariance[aliased] = covariance[:, aliased] = np.nan
        return covariance, dof

    @cached_property
    def _to_user(self) -> np.ndarray:
        """The matrix that takes a row of the solver's parameters to the user's."""
        return self.linear.frame.to_user(self.solved.lift(np.eye(len(self.solved.problem.gauge))))

    @cached_property
    def _aliased(self) -> np.ndarray:
        contrasts = self.linear.frame.gradient_from_user(np.eye(self.linear.size))
        return ~Span.of(self.linear).determines(contrasts)

    def _hessian(self) -> np.ndarray:
        at = self.solved.problem.evaluate(self.solved.point)
        if not abs(at.value - self.value) <= 1e-10 * abs(self.value) + 1e3 * at.rounding:
            raise ChangedRowsError(
                "The data has changed since the fit, which keeps a reference to it and no copy. Fit again."
            )
        return at.hessian

    def _scores(self, block: Block, frame: Frame) -> Any:
        """Each row's share of the gradient, in runs of rows, each with the rows' numbers."""
        problem, rows = self.solved.problem, self.solved.point.reshape(self.solved.problem.count, -1)
        slopes, drift = problem.table.terms(block, frame, rows).slopes.T, problem.pull(rows)
        for span in even_spans(len(slopes), max(2**19 // rows.size, 256)):
            scores = slopes[span, :, None] * frame.design(np.asarray(block.x[span]))[:, None] + drift
            yield block.y[span].astype(np.intp), scores.reshape(-1, rows.size) * block.weights[span, None]

    def _by_row(self) -> np.ndarray:
        return self.solved.problem.table.reduce(
            lambda block, frame: sum(scores.T @ scores for _, scores in self._scores(block, frame))
        )

    def _by_cluster(self, codes: np.ndarray) -> clusters.Totals:
        def totals(block: Block, frame: Frame) -> clusters.Totals:
            parts = (clusters.totals(codes[rows], scores) for rows, scores in self._scores(block, frame))
            return reduce(clusters.merge, parts)

        return self.solved.problem.table.reduce(totals, clusters.merge)
