"""What it adds to the estimates' variance that the strengths of the ridges were learned, and are not known.

On few or noisy rows a straight line often wins where the truth is curved, and its band would be far too
narrow. The usual first-order correction vanishes just there. So each strength in turn is integrated out over
a grid, with a prior that is uniform in the term's degrees of freedom (Daniels, 1999).
"""

import numpy as np

from jaxreg.objectives.reml import Posterior, WorkingModel
from jaxreg.objectives.smoothed import RandomPrior

_FACTORS = np.exp(np.arange(-25, 10, 0.125))[:, None]
"""Multiples of the learned strength. They reach back from a ridge that has shrunk its term away."""
_UNSEEN = 1e-10  # A share of the columns' own curvature: a little more than the working model's damping.
_WELL_KNOWN = 100  # A term of so many degrees of freedom shows its strength well enough.


def prior_variance(model: WorkingModel, best: Posterior) -> np.ndarray:
    """The matrix `P` for which the mean squared error is `inverse(H + S) (scale H + P) inverse(H + S)`.

    With known strengths it is `scale S`.
    """
    inverse, variance = best.inverse, np.diag(best.scale * best.ridge)
    for columns in map(np.flatnonzero, model.members):
        own, roots = np.ix_(columns, columns), np.sqrt(best.ridge[columns])
        shrinkage = inverse[own] * np.outer(roots, roots)
        if not len(columns) or len(columns) - np.trace(shrinkage) > _WELL_KNOWN:
            continue
        shrunk, axes = np.linalg.eigh(shrinkage)
        axes *= roots[:, None]
        # Along an axis that unpenalised columns span, such as the levels' mean, the rows say nothing. What
        # rounding seems to say there would give a chance to the weakest strengths, whose variance is huge.
        is_unseen = 1 - shrunk <= _UNSEEN * model.hessian.diagonal() @ (inverse[:, columns] @ axes) ** 2
        shrunk = np.where(is_unseen, 1, np.clip(shrunk, 0, 1))
        point = np.where(is_unseen, 0, best.point[columns] @ axes)
        variance[own] += axes @ _added(model, best, shrunk, point) @ axes.T
    return variance


def random_prior(best: Posterior, columns: np.ndarray) -> RandomPrior:
    """That of the ridge on these parameters, with the expected information on its log strength."""
    roots = np.sqrt(best.ridge[columns])
    kept = np.eye(len(columns)) - best.inverse[np.ix_(columns, columns)] * np.outer(roots, roots)
    return RandomPrior(columns, best.scale * best.ridge[columns], float(np.sum(kept**2)))


def _added(model: WorkingModel, best: Posterior, shrunk: np.ndarray, point: np.ndarray) -> np.ndarray:
    """In coordinates where one ridge is the identity, and takes the share `shrunk` of each."""
    curvatures = 1 - shrunk + _FACTORS * shrunk
    moves = (_FACTORS - 1) / curvatures * point
    misfits = moves @ point / (2 * best.scale)
    if model.residual_dof is not None:
        misfits = model.residual_dof / 2 * np.log(np.maximum(1 + 2 * misfits / model.residual_dof, 1e-16))
    values = misfits + np.log(curvatures / _FACTORS).sum(axis=1) / 2
    kept = (1 - shrunk) / curvatures
    # The prior's density is the slope of the degrees of freedom in the log strength.
    chances = np.exp(values.min() - values) * np.sum(kept * (1 - kept), axis=1)
    if not chances.sum() > 0:
        return np.zeros((len(point),) * 2)
    chances /= chances.sum()
    widening = np.maximum(chances @ ((1 - _FACTORS) / curvatures), 0)
    return (moves.T * chances) @ moves + np.diag(best.scale * widening)
