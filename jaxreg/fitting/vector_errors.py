"""Standard errors of a fit with a vector of predictions, with the meanings that they have for one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.fitting.inference import clusters, leverage, shrinkage
from jaxreg.fitting.inference.cases import Cases
from jaxreg.fitting.inference.cluster_support import ClusteredDesign
from jaxreg.fitting.inference.coordinates import Span
from jaxreg.fitting.inference.covariance import NoErrorsError, checked_kind
from jaxreg.fitting.inference.reference import Reference, clustered_reference
from jaxreg.fitting.inference.sandwich import ROUNDING
from jaxreg.fitting.posing import working
from jaxreg.inputs.data import Data
from jaxreg.linalg.dense import solve_where
from jaxreg.problem import Problem
from jaxreg.problem.rereading import ChangedRowsError
from jaxreg.problem.vector_rows import hessian_blocks
from jaxreg.rows import Block
from jaxreg.rows.host import even_spans
from jaxreg.rows.products import Frame
from jaxreg.solvers.host.vector import Solved

_KINDS = ("classical", "sandwich", "HC0", "HC1", "cluster")
_MOST_PARAMETERS = 5000
_POOLING = 3
"""The curvature of this many rows or fewer that share a parameter is not trusted at all."""
_NO_CURVATURE = 1e-10
"""The loss's share of the curvature in a direction that it ignores, such as a shift of all classes alike."""


class VectorCovariance(NamedTuple):
    matrix: np.ndarray
    """Of the user's parameters, end to end."""
    reference: Callable[[], Reference]
    """For each parameter of one prediction. It raises where a penalty leaves no valid intervals."""


@dataclass(frozen=True)
class VectorErrors:
    data: Data
    linear: Problem
    """As it was posed."""
    solved: Solved
    value: float

    def covariance(self, kind: Any, groups: Any) -> VectorCovariance:
        problem, cases = self.solved.problem, self._cases
        kind = self._checked_kind(kind, groups)
        with working():
            hessian, free = self._hessian(), problem.penalty.low < problem.penalty.high
            fitted = hessian - problem.penalty_hessian
            spare = cases.n_rows - np.trace(solve_where(hessian, fitted, free))
            if kind != "classical" and spare <= 1e-6:
                raise NoErrorsError(
                    "There are no more rows than parameters, which leaves no noise to measure."
                )
            if kind == "classical":
                meat, reference = fitted * self.linear.weight, Reference(np.inf)
            elif kind == "sandwich":
                meat, reference = self._corrected_for_leverage(spare)
                if not problem.loss.is_multinomial:
                    hessian = hessian + self._pooling()
            elif kind == "cluster":
                meat, reference = self._by_cluster(self.data.groups(groups), spare)
            else:
                meat = self._by_row(np.ones(len(self.data.y))) * (
                    cases.n_rows / spare if kind == "HC1" else 1
                )
                reference = Reference(np.inf)
            bread = solve_where(hessian, problem.spread(self._to_user), free).T / self.linear.weight
            covariance = bread @ meat @ bread.T
            unknown = np.tile(self._aliased, problem.count)
            if kind == "cluster":
                by_row = np.einsum("ij,ij->i", bread @ self._by_row(np.ones(len(self.data.y))), bread)
                unknown |= covariance.diagonal() < ROUNDING**2 * by_row
        covariance[unknown] = covariance[:, unknown] = np.nan

        def checked_reference() -> Reference:
            if self.linear.penalty.l2.any() and self._is_biased(hessian, fitted, meat, free):
                raise NoErrorsError(shrinkage.BIASED)
            return reference

        return VectorCovariance(covariance, checked_reference)

    def _checked_kind(self, kind: Any, groups: Any) -> str:
        problem = self.solved.problem
        # Several trials to a row may vary more than the loss assumes, as other counts do.
        targets = problem.table.targets
        is_one_trial = targets.ndim == 1 or np.all(
            np.isin(targets, (0, 1)) & (targets.sum(axis=1) <= 1)[:, None]
        )
        is_likelihood = problem.loss.is_multinomial and is_one_trial and not self.data.resident.has_weights
        kind = checked_kind(kind, groups) or ("classical" if is_likelihood else "sandwich")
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
        return kind

    @cached_property
    def _cases(self) -> Cases:
        return Cases(self.linear, self.data.frequencies, self.data.count_cases(self.linear.n_rows))

    @cached_property
    def _contrasts(self) -> np.ndarray:
        """The user's parameters of one prediction, in the columns' frame."""
        return self.linear.frame.gradient_from_user(np.eye(self.linear.size))

    @cached_property
    def _to_user(self) -> np.ndarray:
        """The matrix that takes a row of the solver's parameters to the user's."""
        return self.linear.frame.to_user(self.solved.lift(np.eye(len(self.solved.problem.gauge))))

    @cached_property
    def _aliased(self) -> np.ndarray:
        return ~Span.of(self.linear).determines(self._contrasts)

    def _hessian(self) -> np.ndarray:
        at = self.solved.problem.evaluate(self.solved.point)
        if not abs(at.value - self.value) <= 1e-10 * abs(self.value) + 1e3 * at.rounding:
            raise ChangedRowsError(
                "The data has changed since the fit, which keeps a reference to it and no copy. Fit again."
            )
        return at.hessian

    def _scores(self, block: Block, frame: Frame) -> Any:
        """Each row's share of the gradient, in runs of rows, each with the rows' numbers."""
        problem, rows = self.solved.problem, self._point
        slopes, drift = problem.table.terms(block, frame, rows).slopes.T, problem.pull(rows)
        for span in even_spans(len(slopes), max(2**19 // rows.size, 256)):
            scores = slopes[span, :, None] * frame.design(np.asarray(block.x[span]))[:, None] + drift
            yield block.y[span].astype(np.intp), scores.reshape(-1, rows.size) * block.weights[span, None]

    def _by_row(self, factors: np.ndarray) -> np.ndarray:
        """The squares of the cases' scores, each times its row's factor."""
        frequencies = self._cases.frequencies
        roots = np.sqrt(factors if frequencies is None else factors / frequencies)

        def squares(block: Block, frame: Frame) -> Any:
            scaled = (scores * roots[rows, None] for rows, scores in self._scores(block, frame))
            return sum(part.T @ part for part in scaled)

        return self.solved.problem.table.reduce(squares)

    @cached_property
    def _row_facts(self) -> np.ndarray:
        """For each row by its number: a case's leverage, the count of cases, and a case's weight."""
        cases, facts = self._cases, np.zeros((3, len(self.data.y)))

        def note(block: Block) -> float:
            leverages = np.minimum(cases.design_leverage(block), 1)
            facts[:, block.y.astype(np.intp)] = leverages, cases.cases(block), cases.case_weights(block)
            return 0.0

        cases.rows.reduce(cases.whitened.sparingly(note))
        return facts

    def _pooling(self) -> np.ndarray:
        """The change in the Hessian as each row's curvature is drawn toward the mean, by its leverage.

        The fit draws a row of high leverage to where a robust loss bends most.
        """
        table, leverages = self.solved.problem.table, self._row_facts[0]

        def sums(block: Block, frame: Frame) -> tuple[np.ndarray, ...]:
            terms, rows = table.terms(block, frame, self._point), block.y.astype(np.intp)
            drawn = block.weights * np.minimum(_POOLING * leverages[rows], 1)
            own = hessian_blocks(terms, block._replace(weight=drawn), frame)
            return own, frame.gram(block.x, drawn), terms.hessians @ block.weights

        own, gram, curvature = (part / self.linear.weight for part in table.reduce(sums))
        return np.kron(curvature, gram) - own.reshape(self._point.size, -1)

    def _corrected_for_leverage(self, spare: float) -> tuple[np.ndarray, Reference]:
        """As in `robust.sandwich`, but with the leverages of least squares, which serve all predictions."""
        cases, table = self._cases, self.solved.problem.table
        leverages, counts, weights = self._row_facts

        def pooled_sums(block: Block, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
            rows, slopes = block.y.astype(np.intp), table.terms(block, frame, self._point).slopes
            # The fit absorbs a row's noise by its leverage, and the pooled noise makes up that share of it.
            lost = counts[rows] * (weights[rows] * leverages[rows]) ** 2
            return (slopes * counts[rows]) @ slopes.T, frame.gram(block.x, lost)

        slope_squares, lost_products = table.reduce(pooled_sums)
        shares = leverage.residual_share(leverages, weights * cases.n_rows / self.linear.weight)
        meat = self._by_row(1 / shares) + np.kron(slope_squares / spare, lost_products)
        support = replace(cases.row_support(), retained=np.ones(self.linear.size))
        return meat, support.reference(self._contrasts, spare)

    def _by_cluster(self, codes: np.ndarray, spare: float) -> tuple[np.ndarray, Reference]:
        def totals(block: Block, frame: Frame) -> clusters.Totals:
            parts = (
                clusters.totals(codes[rows], (np.ones(len(rows)), scores))
                for rows, scores in self._scores(block, frame)
            )
            return reduce(clusters.merge, parts)

        _, scores = clusters.sums(self.solved.problem.table.reduce(totals, clusters.merge))
        factor = clusters.correction(len(scores), self._cases.n_rows, spare)
        design = ClusteredDesign.of(self._cases, codes)
        support = design.support(*design.sums(), factor)
        return scores.T @ scores * factor, clustered_reference(support, self._contrasts, len(scores) - 1)

    def _is_biased(self, hessian: np.ndarray, fitted: np.ndarray, meat: np.ndarray, free: np.ndarray) -> bool:
        among, weight = np.ix_(free, free), self.linear.weight
        shares, axes = scipy.linalg.eigh(fitted[among], hessian[among])
        curved = shares > _NO_CURVATURE
        axes = axes[:, curved] / np.sqrt(weight)
        gradient = weight * self.solved.problem.pull(self._point).ravel()[free] @ axes
        return shrinkage.is_biased(np.diag(shares[curved]), gradient, axes.T @ meat[among] @ axes)

    @property
    def _point(self) -> np.ndarray:
        """A row of the solver's parameters for each prediction."""
        return self.solved.point.reshape(self.solved.problem.count, -1)
