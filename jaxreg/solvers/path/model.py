"""The quadratic model that the strengths of a window share, and its minimisers under their penalties."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxreg.linalg.group_splitting import GroupSplitting
from jaxreg.linalg.hessians import Hessian
from jaxreg.linalg.pivoting import minimize_by_pivoting
from jaxreg.linalg.quadratic import room
from jaxreg.linalg.subsystems import FactoredSubsystems, Subsystems
from jaxreg.penalties.group_multiples import group_terms
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.path.restricted import Restricted
from jaxreg.solvers.path.ties import NullSpaces, shortened

_INEXACT_SHARE = 0.02  # Of a residual, what a step may leave if its model is approximate anyway.
TIED = 1e-5
"""A gradient that reaches its threshold to this share may be on it."""


def kind_of_model(penalties: Sequence[Regularizer], may_split: bool) -> type["Model"]:
    """The quickest that suits the penalties. Splitting is inexact, so its step may fail to be a descent."""
    if all(penalty.piecewise_linear for penalty in penalties):
        return PivotingModel
    return SplittingModel if may_split and group_terms(penalties) is not None else Model


class Model:
    """The loss's Hessian at some predictions. Its methods take a row for each of `which` penalties.

    This kind suits any penalty, and leaves each subproblem to it.
    """

    needs_matrix = True

    def __init__(
        self, restricted: Restricted, predictions: np.ndarray, penalties: Sequence[Regularizer], central: int
    ) -> None:
        """The `central` penalty's quadratic part stands for that of all."""
        self.restricted, self.penalties = restricted, penalties
        self.curvatures = restricted.curvatures(predictions)
        self.curvature = abs(self.curvatures).sum()
        self.ridges = np.array([penalty.curvature for penalty in penalties])
        self.ridge = self.ridges[central]

    @cached_property
    def hessian(self) -> Hessian:
        return self.restricted.hessian(self.curvatures, self.ridge)

    def minimizers(
        self, which: np.ndarray, gradients: np.ndarray, points: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given the loss's gradients at the points, and the KKT residuals that are `allowed` to remain.

        Also the Hessian times the moves. NaN if none is found.
        """
        found = self._one_by_one(which, gradients + self.ridges[which] * points, points)
        return found, self.hessian.times(found - points)

    def path(self, gradient: np.ndarray, point: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """The minimiser under each penalty, each found from the last."""
        points, gradients, found = point[None], gradient[None], []
        for which in np.arange(len(self.penalties))[:, None]:
            new, changes = self.minimizers(which, gradients, points, allowed[which])
            points, gradients = new, gradients + changes - self.ridge * (new - points)
            found.append(new)
        return np.concatenate(found)

    def shortest(self, gradients: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From minimisers under the first penalties, those of least norm; False where `fit` must find one."""
        return points, np.ones(len(points), bool)

    def _one_by_one(self, which: np.ndarray, slopes: np.ndarray, points: np.ndarray) -> np.ndarray:
        rows = zip(which, slopes, points, strict=True)
        return np.array([self.penalties[j].minimize_model(self.hessian.matrix, *row) for j, *row in rows])


class PivotingModel(Model):
    """For l1 terms and bounds."""

    needs_matrix = False

    @cached_property
    def subsystems(self) -> Subsystems:
        return self.restricted.subsystems(self.curvatures, self.ridge)

    def minimizers(
        self, which: np.ndarray, gradients: np.ndarray, points: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        slopes = gradients + self.ridges[which] * points
        found, new_slopes = minimize_by_pivoting(self.subsystems, slopes, points, self._terms[:, which])
        return found, new_slopes - slopes

    def shortest(self, gradients: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.subsystems, FactoredSubsystems):
            return super().shortest(gradients, points)  # Only a factor shows dependence.
        restricted, terms = self.restricted, self._terms[:, : len(points)]
        usable = (points != 0) | (abs(gradients) >= (1 - TIED) * terms[0])
        floor = restricted.floor(self.curvatures, self.subsystems.diagonal)
        spaces = NullSpaces(self.subsystems, floor, usable)
        faces = room(points, gradients, *terms)
        return shortened(spaces, points, restricted.norm_weights, faces, restricted.n_predictors)

    @cached_property
    def _terms(self) -> np.ndarray:
        return np.stack([(each.threshold, each.low, each.high) for each in self.penalties], axis=1)


class SplittingModel(Model):
    """For multiples of a group lasso, with any l1 terms. After one failure it is like any other."""

    splitting: GroupSplitting | None = None
    has_failed = False

    def minimizers(
        self, which: np.ndarray, gradients: np.ndarray, points: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        slopes, found = gradients + self.ridges[which] * points, np.full(points.shape, np.nan)
        if self.splitting is None:
            terms = group_terms(self.penalties)
            assert terms is not None
            self.splitting = GroupSplitting(self.hessian, terms, points[0])
        if not self.has_failed:
            is_exact = self.restricted.loss.is_squared and (self.ridges == self.ridge).all()
            enough, share = allowed / np.sqrt(self.curvature), 0 if is_exact else _INEXACT_SHARE
            found = self.splitting.minimizers(which, slopes, points, enough, share)
        if (is_left := np.isnan(found[:, 0])).any():
            self.has_failed = True
            found[is_left] = self._one_by_one(which[is_left], slopes[is_left], points[is_left])
        return found, self.hessian.times(found - points)

    def path(self, gradient: np.ndarray, point: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """All at once, since a step for many costs little more than one for each."""
        which, shape = np.arange(len(self.penalties)), (len(self.penalties), 1)
        return self.minimizers(which, np.tile(gradient, shape), np.tile(point, shape), allowed)[0]
