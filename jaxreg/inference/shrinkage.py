"""Whether a smooth penalty biases the estimates by enough to spoil their intervals."""

import numpy as np

from jaxreg.inference.covariance import MOST_BIAS

_MOST_SHRINKAGE = 0.05
"""The bias is estimated from the fit itself, which is precise only while little of the fit is shrunk away."""
_LEAST_SHARE = 0.01
"""Where the loss has less of the curvature than this, to undo the penalty would only magnify noise."""


def is_biased(loss_hessian: np.ndarray, penalty_gradient: np.ndarray, meat: np.ndarray) -> bool:
    """All three are in coordinates where the whole objective's Hessian is the identity.

    There the bias is the penalty's gradient, to first order, and the covariance is the meat.
    """
    if np.linalg.eigvalsh(loss_hessian).min(initial=1.0) < 1 - _MOST_SHRINKAGE:
        return True
    # No contrast has a larger ratio of bias to error than this Mahalanobis length.
    squared_length = penalty_gradient @ np.linalg.pinv(meat, hermitian=True) @ penalty_gradient
    return bool(squared_length > MOST_BIAS**2)


def whole_bias(loss_hessian: np.ndarray, penalty_gradient: np.ndarray) -> np.ndarray:
    """In the same coordinates, the step from the fit to the one without a penalty."""
    shares, axes = np.linalg.eigh(loss_hessian)
    return axes @ (penalty_gradient @ axes / np.maximum(shares, _LEAST_SHARE))
