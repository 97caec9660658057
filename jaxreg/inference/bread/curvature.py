"""The objective's Hessian at the minimum, from each row's derivatives: the bread of the sandwich."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.inference import equalities, families
from jaxreg.inference.bread import kinks
from jaxreg.inference.bread.cases import Cases, positions
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.losses.derivatives import off_kinks
from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block, collect, sparse_safe

_SAMPLE_CELLS = 2**21
_GOLDEN = (5**0.5 - 1) / 2  # The fractions of its multiples are spread most evenly.
_MOST_CONDITION = 1e14  # Beyond it, the least curvature is rounding.


@dataclass(frozen=True)
class Bread:
    """Coordinates in which the Hessian of the summed objective is the identity."""

    whitened: Any
    """`Whitened`, or `WhitenedPredictors`."""
    hessian: np.ndarray
    """The loss's part of that identity; the rest is the penalty's."""
    residual_dof: float
    dispersion: float
    """The ratio of the slopes' variance to the curvature."""
    curvature: float
    """The rows' weighted mean curvature."""
    drift: np.ndarray
    """The penalty's gradient."""


class Optimum(Cases):
    """A problem at its minimum."""

    n_absorbed = 0
    """How many parameters were absorbed, and so are not among the problem's."""

    def __init__(self, fit: Any, has_sigma: bool = False) -> None:
        # It keeps no reference to the fit: a cycle would keep the rows alive until a garbage collection.
        problem, loss = fit.problem, fit.loss
        super().__init__(problem, fit.data.frequencies, fit.n_rows)
        self.loss, self.converged = loss, fit.converged
        self.basis = fit.basis
        """From the working parameters to the user's, where they differ."""
        self.reparam = problem.per_predictor(problem.scaling)
        self.point = self.reparam.to_inner(fit.working_params.ravel())
        self.is_kinked = loss.slopes is not None or (loss.is_custom and fit.gap is not None)
        self.is_penalized = bool(problem.penalty.penalized.any())
        restraint = fit.encoder.expansion and fit.encoder.expansion.restraint
        self.value = fit.value - (restraint.value(fit.params) if restraint else 0)
        self.distribution = families.distribution(loss)
        self.has_sigma = has_sigma
        """Whether the weights are the inverses of the targets' known variances."""

    @cached_property
    def total_loss(self) -> float:
        """Without any penalty."""
        problem = self.problem
        if self.loss.is_firth:
            plain = replace(LinearProblem.of(problem.columns, self.loss.uncorrected), rows=self.rows)
            return float(plain.evaluate(self.point, hessian=False).value * problem.weight)
        return float((self.value - problem.penalty.value(self.point)) * problem.weight)

    @property
    def is_dispersion_known(self) -> bool:
        return self.has_sigma or (self.distribution is not None and not self.distribution.dispersed)

    @cached_property
    def has_labels(self) -> bool:
        """Whether the targets are 0 and 1, or shares of them, whose moments follow from the predictions."""
        if not self.loss.is_custom:
            return self.loss.is_binary or self.loss.is_share
        return self.rows.reduce(sparse_safe(lambda block: bool(np.isin(block.y, (0, 1)).all())), merge=min)

    @property
    def n_fitted(self) -> int:
        """How many rows the fit could pass through."""
        return int(self.whitened.basis.shape[1])

    @property
    def baseline(self) -> LinearProblem:
        """The problem whose constant and offset alone are what the fit is measured against."""
        return self.problem

    @property
    def n_counted(self) -> int:
        """The cases that count in a factor for small samples."""
        return self.n_rows

    def absorbed_leverage(self, block: Block) -> Any:
        """What absorbed effects add to each case's leverage."""
        return 0.0

    def check_targets(self) -> None:
        """Raise if the targets have changed in a way that a pass would not notice."""

    def predictions(self, block: Block) -> np.ndarray:
        return self.problem.predict(block, self.point)

    def residuals(self, block: Block) -> np.ndarray:
        """On the linear scale."""
        return block.y - self.predictions(block)

    def to_outer(self, directions: np.ndarray) -> np.ndarray:
        """Columns that are standardised directions, as directions of the user's parameters."""
        working = self.reparam.to_outer(directions.T).T
        return working if self.basis is None else self.basis @ working

    def bias(self, bread: Bread) -> np.ndarray:
        """The Newton step that the penalty holds back, in the bread's coordinates."""
        return self.problem.weight * bread.drift

    def prior_variance(self, bread: Bread) -> np.ndarray | None:
        """What a learned penalty adds to the meat, in allowance for its bias; None for any other."""
        return None

    def rounding(self, residuals: np.ndarray) -> float:
        """Below this size, one of a sample's residuals is zero."""
        scaling = self.problem.scaling
        levers = np.abs(scaling.center / scaling.scale)
        terms = self.problem.magnitude(self.point) + levers @ np.abs(self.point[scaling.intercept :])
        return 1e-13 * terms + 1e-7 * np.median(np.abs(residuals))

    def derivatives(self, block: Block, expected: bool = False) -> tuple[np.ndarray, Any]:
        """Each row's slope and curvature; with `expected`, the curvature that classical errors assume."""
        predictions, loss = self.predictions(block), self.loss
        if loss.is_squared:
            return predictions - block.y, np.ones_like(predictions)
        if self.window is not None:
            z = self.whitened.rows(block)
            leverage = np.einsum("ij,ij->i", z, z) * self.case_weights(block) / self.problem.weight
            curvatures = self.window.curvatures(z, predictions, block.y, leverage)
            return self.window.slopes(predictions, block.y), curvatures
        slopes, curvatures = self._exact(predictions, block.y)
        if expected and self.distribution and not (loss.is_binary or loss.is_share):
            # These losses are linear in the target, so the expectation is the value at its mean.
            curvatures = loss.derivatives(predictions, loss.mean(predictions))[2]
        return slopes, curvatures

    def slope_variances(self, slopes: np.ndarray) -> Any:
        """The squared slopes, or for a quantile their known expectation."""
        sides = self.loss.slopes
        return slopes**2 if sides is None else np.full_like(slopes, -sides[0] * sides[1])

    def sample(self) -> Block:
        """All cases, or many that are spread evenly, with no period, however the rows are batched."""
        share = min(max(_SAMPLE_CELLS // (self.problem.size + 8), 8 * self.problem.size) / self.n_rows, 1)

        def pick(block: Block) -> Block:
            copies = np.ceil(share * self.cases(block) - positions(block) * _GOLDEN % 1)
            if self.frequencies is not None:
                block = block._replace(weight=self.case_weights(block))
            return block.take(np.repeat(np.arange(len(copies)), copies.astype(int)))

        return collect(self.rows, pick)

    @cached_property
    def window(self) -> kinks.DensityWindow | None:
        """For a loss that has kinks, or bends too sharply for these rows to tell the difference."""
        if self.distribution or not (self.is_kinked or self._bends_sharply()):
            return None
        sample = self.sample()
        predictions = self.predictions(sample)
        if not (self.is_kinked or kinks.follows_residual(self.loss, predictions, sample.y)):
            return None
        z, rounding = self.whitened.rows(sample), self.rounding(sample.y - predictions)
        return kinks.DensityWindow.of(self.loss, z, predictions, sample.y, self.n_rows, rounding)

    @property
    def is_sparse_safe(self) -> bool:
        """Whether a pass leaves sparse columns sparse. Ask before it starts: finding out takes passes."""
        return self.window is None and not self.whitened.delicate

    def _bends_sharply(self) -> bool:
        def sums(block: Block) -> np.ndarray:
            sizes = np.abs(self._exact(self.predictions(block), block.y)[1])
            return np.array([sizes, sizes**2]) @ self.cases(block)

        total, squares = self.rows.reduce(sums)
        return kinks.too_few(total**2 / squares if squares else 0, self.n_rows, self.problem.size)

    def _exact(self, predictions: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.loss.is_custom:
            predictions = off_kinks(predictions, self.problem.magnitude(self.point))
        return self.loss.derivatives(predictions, y)[1:]

    @cached_property
    def observed(self) -> Bread:
        """From the rows' own curvatures."""
        if not self.loss.is_squared:
            return self._from_rows(expected=False)
        return self.bread(self._gram, 2 * max(self.total_loss, 0.0), 1.0)

    @cached_property
    def expected(self) -> Bread:
        """From the curvatures that classical errors assume."""
        return self.observed if self.loss.is_squared else self._from_rows(expected=True)

    def bread_from(self, row_curvatures: Callable[[Block], np.ndarray]) -> Bread:
        """From curvatures that are estimated otherwise. Its dispersion is unknown."""
        whitened = self.whitened

        def sums(block: Block) -> tuple[np.ndarray, float]:
            information = block.weights * row_curvatures(block)
            return whitened.products(block, information), information.sum()

        products, total = self.rows.reduce(whitened.sparingly(sums))
        return self.bread(whitened.finish(products), np.nan, total / self.problem.weight)

    @cached_property
    def _gram(self) -> np.ndarray:
        """`z' diag(weights) z`, from the fit's own factorisation where that has enough digits."""
        whitened, columns = self.whitened, self.problem.columns
        if whitened.delicate and columns.whitener is not None:
            return self.rows.reduce(lambda block: whitened.products(block, block.weights))
        root = scipy.linalg.block_diag(np.eye(int(columns.intercept)), columns.factor.root) @ whitened.basis
        return root.T @ root * columns.weight

    def _from_rows(self, expected: bool) -> Bread:
        whitened, likelihood = self.whitened, self.distribution
        # Classical errors of a robust loss take the residuals to be alike in all rows.
        alike = expected and families.is_robust(self.loss)

        def sums(block: Block) -> tuple[np.ndarray, np.ndarray | float]:
            (slopes, curvatures), weights = self.derivatives(block, expected), block.weights
            squares = self.slope_variances(slopes)
            if likelihood:
                mean = self.loss.mean(self.predictions(block))
                squares = likelihood.pearson(self.loss, mean, block.y)
            products = 0.0 if alike else whitened.products(block, weights * curvatures)
            return np.array([squares, curvatures, curvatures**2]) @ weights, products

        totals, products = self.rows.reduce(sparse_safe(sums) if self.is_sparse_safe else sums)
        squares, (curvature, curvature_squares) = totals[0], totals[1:] / self.problem.weight
        if not alike:
            hessian = whitened.finish(np.asarray(products))
            return self.bread(hessian, squares if likelihood else squares / curvature, curvature)
        # Huber's (1981) allowance for the chance variation of the curvatures.
        variation = curvature_squares / curvature**2 - 1 if self.window is None else 0
        allowance = 1 + len(self._gram) / self.n_rows * variation
        return self.bread(curvature * self._gram, allowance**2 * squares / curvature, curvature)

    @cached_property
    def coordinates(self) -> Any:
        """Whitened coordinates that span the ways in which the estimates can vary."""
        coordinates = self._loss_coordinates()
        if self._penalty_hessian is None and not len(self._equalities):
            return coordinates
        if (flat := self._flat_directions()).size and len(self._equalities):
            # Where moves that the loss ignores can keep the equalities, they do.
            inverse, null = equalities.split(self._equalities, flat)
            following = flat @ inverse @ self._equalities @ coordinates.basis
            coordinates, flat = replace(coordinates, basis=coordinates.basis - following), flat @ null
        if self._penalty_hessian is None or not flat.size:
            return coordinates
        # Along these directions the penalty alone places the estimates, so they follow the others.
        gradients = self._penalty_hessian @ flat
        sizes = np.sqrt(np.abs(np.sum(flat * gradients, axis=0))) + np.finfo(float).tiny ** 0.25
        flat, gradients = flat / sizes, gradients / sizes
        root = _inverse_root(flat.T @ gradients, "the penalty is flat where the rows determine nothing")
        following = flat @ root @ root.T @ (gradients.T @ coordinates.basis)
        return replace(coordinates, basis=coordinates.basis - following)

    def bread(self, hessian: np.ndarray, squares: float, curvature: float) -> Bread:
        """From the loss's Hessian in `coordinates`, and the total that the dispersion is the mean of."""
        whole = hessian + self._penalty_part() if self.is_penalized else hessian
        cause = f"too few rows lie where {self.loss} loss has curvature"
        if len(self._equalities):
            inverse = self._allowed @ _inverse_root(self._allowed.T @ whole @ self._allowed, cause)
            whitened = self.coordinates.then(inverse)
            whitened.basis[equalities.fixed(self._equalities)] = 0
        else:
            inverse = _inverse_root(whole, cause)
            whitened = self.coordinates.then(inverse)
        share, drift = np.eye(inverse.shape[1]), np.zeros(inverse.shape[1])
        if self.is_penalized:
            share = inverse.T @ hessian @ inverse
            drift = self.problem.penalty.gradient(self.point) @ whitened.basis
        dof = float(self.n_rows - self._fitted_dof(share))
        dispersion = float(squares / dof) if dof > 0 else np.nan
        return Bread(whitened, share, dof, dispersion, curvature, drift)

    @property
    def n_restricted(self) -> int:
        """How many of the parameters' degrees of freedom the equality constraints take."""
        return int(np.subtract(*self._allowed.shape)) if len(self._equalities) else 0

    @cached_property
    def _equalities(self) -> np.ndarray:
        return self.problem.penalty.equalities()

    @cached_property
    def _allowed(self) -> np.ndarray:
        """Orthonormal combinations of `coordinates` that keep the equalities."""
        # Against the terms before they cancelled, what is left of an equality that is kept is rounding.
        basis, before = self.coordinates.basis, self._loss_coordinates().basis
        return equalities.split(self._equalities, basis, abs(before) + abs(basis))[1]

    def _loss_coordinates(self) -> Any:
        return self.whitened

    def _flat_directions(self) -> np.ndarray:
        """Those that the loss and the l2 penalty ignore, as standardised columns."""
        columns, count = self.problem.columns, self.problem.rows.n_columns
        null = columns.dependence(np.flatnonzero(self.problem.column_penalty.curvature == 0)).null_space(
            count
        )
        return np.vstack([np.zeros((int(columns.intercept), null.shape[1])), null])

    def _fitted_dof(self, share: np.ndarray) -> float:
        """How many of the rows' degrees of freedom the fit takes from the residuals."""
        return 2 * np.trace(share) - np.sum(share**2)

    @cached_property
    def _penalty_hessian(self) -> np.ndarray | None:
        """None for a quadratic penalty, which `whitened` allows for, and whose Hessian may be too large."""
        if not self.problem.penalty.in_nonsmooth_term.any():
            return None
        refuse_if_too_wide(self.problem.size)
        return self.problem.penalty.hessian(self.point)

    def _penalty_part(self) -> np.ndarray:
        """The penalty's part of the summed objective's Hessian, in `coordinates`."""
        problem, basis = self.problem, self.coordinates.basis
        if self._penalty_hessian is not None:
            return problem.weight * basis.T @ self._penalty_hessian @ basis
        products = np.reshape([problem.quadratic_times(column) for column in basis.T], basis.T.shape)
        return problem.weight * products @ basis


def _inverse_root(hessian: np.ndarray, cause: str) -> np.ndarray:
    """The triangle `T` with `T' hessian T = I`. `cause` says why there may be none."""
    inverse = triangular_inverse(cholesky(hessian))
    condition = np.einsum("ij,ij->", inverse, inverse) * np.trace(hessian)
    if not condition < _MOST_CONDITION * len(inverse) + 1:
        raise NoErrorsError(f"The objective does not curve upward in every direction at this fit: {cause}.")
    return inverse
