"""The strengths of ridges that maximise the marginal likelihood (REML) of a quadratic model of the loss.

A ridge is a normal prior on its coefficients. With them integrated out, by Laplace's approximation, minus the
log-likelihood of the strengths is

    (loss + penalty) / scale + log|H + S| / 2 - log|S| / 2

at the minimum, where `H` and `S` are the Hessians of the loss and of the penalty (Wood, 2011). Its two
derivatives in the log strengths are sums over the inverse of `H + S`, so they cost no more than its value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky, cholesky_solve

_MOST_STEPS, _MOST_HALVINGS = 100, 12
_LONGEST_STEP = 3.0  # In a log strength. A longer one can cross the minimum and land on the plateau beyond.
_TOLERANCE = 1e-5  # For a slope, which is about half of what is left to gain in degrees of freedom.
_WEAKEST, _STRONGEST = 1e-9, 1e7  # A ridge's least and greatest ratio to the curvature of all its columns.
_OFF_THE_PLATEAU = 10.0  # At this ratio, a slope still shows whether a weaker ridge would be better.
_DAMPING = 1e-11  # Of an unpenalised column's curvature. It keeps dependent ones solvable.
_FLAT = 1e-7  # Less curvature than this in the log strengths is rounding.


@dataclass(frozen=True)
class WorkingModel:
    """The summed loss near `point`, by its gradient and Hessian, and the ridges on its parameters."""

    point: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    roughness: np.ndarray
    """A row for each ridge, with each parameter's multiple of its strength. No parameter is in two."""
    scale: float
    """The slopes' variance over their curvature, which is 1 for a likelihood."""
    residual_dof: float | None = None
    """Under least squares, the cases less the unpenalised parameters. The scale is then profiled out, from
    `scale * residual_dof` as the sum of squares at `point`."""
    tilt: np.ndarray | float = 0.0
    """The gradient of `log|H + S| / 2` in the parameters, which follows from the loss's third derivative."""

    @cached_property
    def members(self) -> np.ndarray:
        return (self.roughness > 0).astype(float)

    @cached_property
    def damping(self) -> np.ndarray:
        """A diagonal that holds dependent unpenalised columns where they are."""
        curvatures = self.hessian.diagonal()
        return _DAMPING * np.where(curvatures > 0, curvatures, curvatures.max()) * ~self.members.any(axis=0)

    def log_strengths_at(self, ratio: float, pick: Callable[[np.ndarray], float]) -> np.ndarray:
        """Where each ridge is `ratio` times a column's curvature. `np.max` picks that of its smoothest."""
        curvatures = self.hessian.diagonal()
        found = np.zeros(len(self.roughness))
        for j in np.flatnonzero(self.members.any(axis=1)):
            roughness = self.roughness[j]
            own = curvatures[roughness > 0]
            usual = own.mean() or curvatures.mean() or 1.0
            own = np.where(own > 0, own, usual)  # No row reaches such a column.
            found[j] = pick(np.log(ratio * own / roughness[roughness > 0]))
        return found


class Posterior(NamedTuple):
    """The working model's minimum under some strengths."""

    log_strengths: np.ndarray
    ridge: np.ndarray
    """The diagonal of `S`."""
    point: np.ndarray
    root: np.ndarray
    """The Cholesky factor of `H + S`."""
    scale: float
    value: float
    """Minus the log marginal likelihood, but for a constant."""

    @property
    def inverse(self) -> np.ndarray:
        upper = lapack.dpotri(self.root)[0]
        return upper + np.triu(upper, 1).T


def posterior(model: WorkingModel, log_strengths: np.ndarray) -> Posterior:
    ridge = np.exp(log_strengths) @ model.roughness
    root = cholesky(model.hessian + np.diag(ridge + model.damping))
    move = -cholesky_solve(root, model.gradient + ridge * model.point)
    point = model.point + move
    change = move @ (model.gradient + model.hessian @ move / 2) + point @ (ridge * point) / 2
    if model.residual_dof is None:
        scale, misfit = model.scale, change / model.scale
    else:
        scale = max(model.scale + 2 * change / model.residual_dof, EPS * model.scale)
        misfit = model.residual_dof * np.log(scale) / 2
    occam = np.log(root.diagonal()).sum() - model.members.sum(axis=1) @ log_strengths / 2
    return Posterior(log_strengths, ridge, point, root, scale, misfit + occam + np.sum(model.tilt * move))


def derivatives(model: WorkingModel, at: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and Hessian of `at.value` in the log strengths."""
    inverse, ridges = at.inverse, model.members * at.ridge
    prior_scores = ridges * at.point
    moves = -prior_scores @ inverse  # The derivatives of the point.
    penalties = prior_scores @ at.point / at.scale
    shrunk = ridges @ inverse.diagonal()
    tilt = np.broadcast_to(model.tilt, at.point.shape)
    tilts = moves @ tilt
    gradient = (penalties + shrunk - model.members.sum(axis=1)) / 2 + tilts

    hessian = np.diag((penalties + shrunk) / 2 + tilts) + moves @ prior_scores.T / at.scale
    hessian -= ridges @ inverse**2 @ ridges.T / 2
    crossed = (ridges * (inverse @ tilt)) @ moves.T
    hessian -= crossed + crossed.T
    if model.residual_dof is not None:
        hessian -= np.outer(penalties, penalties) / (2 * model.residual_dof)
    return gradient, hessian


def maximize(model: WorkingModel, start: np.ndarray | None = None) -> Posterior:
    """By Newton's method, with the Hessian's eigenvalues made positive."""
    low, high = model.log_strengths_at(_WEAKEST, np.min), model.log_strengths_at(_STRONGEST, np.max)
    if start is None:
        start = model.log_strengths_at(1.0, np.median)
    at = posterior(model, np.clip(start, low, model.log_strengths_at(_OFF_THE_PLATEAU, np.max)))
    for _ in range(_MOST_STEPS):
        if not np.isfinite(at.value):
            break
        gradient, hessian = derivatives(model, at)
        is_held = np.where(gradient > 0, at.log_strengths <= low, at.log_strengths >= high)
        if not np.any(abs(gradient[~is_held]) > _TOLERANCE):
            break
        curvatures, axes = np.linalg.eigh(hessian[np.ix_(~is_held, ~is_held)])
        lengths = gradient[~is_held] @ axes / np.maximum(abs(curvatures), _FLAT)
        step = np.zeros(len(low))
        step[~is_held] = -axes @ np.clip(lengths, -_LONGEST_STEP, _LONGEST_STEP)
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = posterior(model, np.clip(at.log_strengths + length * step, low, high))
            if trial.value < at.value:
                break
        else:
            return at
        at = trial
    return at
