"""Derivatives of NumPy functions, without autodiff."""

import numpy as np

# So small that its square vanishes beside anything; the method subtracts nothing, so it loses no digits.
_IMAGINARY_STEP = 1e-100


def jacobian(function, point):
    """By complex steps, for an analytic function. The point's axis comes last."""
    steps = 1j * _IMAGINARY_STEP * np.eye(len(point))
    return np.stack([function(point + step).imag / _IMAGINARY_STEP for step in steps], axis=-1)
