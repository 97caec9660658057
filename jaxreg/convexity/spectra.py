"""Eigenvalues of Hessians, and what they say about a matrix or a stationary point."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.backend import EPS
from jaxreg.convexity.domain import flat_function, flatten, refuse_if_large
from jaxreg.tracing import fresh_jaxpr

_MOST_VARIABLES = 20_000  # Their Hessian takes 3.2 GB.


def hessian_eigenvalues(fn: Callable[..., Any], x: Any, args: tuple[Any, ...] = ()) -> np.ndarray:
    """The eigenvalues of the Hessian of `fn(x, *args)` in `x`: ascending, in float64.

    `x` may be any pytree. JAX's global settings are left as they are.

    >>> hessian_eigenvalues(lambda w: w[0] ** 2 + 3 * w[1] ** 2, [0.0, 0.0]).round(6).tolist()
    [2.0, 6.0]
    """
    return eigenvalues(_derivative(jax.hessian, fn, x, args))


def classify_stationary_point(
    fn: Callable[..., Any], x: Any, args: tuple[Any, ...] = (), *, tol: float = 1e-6
) -> str:
    """The second-derivative test: "minimum", "maximum", "saddle", "degenerate" or "not stationary".

    A point is stationary when each slope could be cancelled by moving the coordinates by at most
    `tol * max(|x|, 1)`. "degenerate" means that the Hessian is singular, so the test cannot decide.

    >>> classify_stationary_point(lambda w: w[0] ** 2 - w[1] ** 2, np.zeros(2))
    'saddle'
    """
    gradient, hessian = _derivative(jax.grad, fn, x, args), _derivative(jax.hessian, fn, x, args)
    if np.any(np.abs(gradient) > np.abs(hessian) @ (tol * np.maximum(np.abs(flatten(x)[0]), 1))):
        return "not stationary"
    if is_positive_definite(hessian):
        return "minimum"
    if is_positive_definite(-hessian):
        return "maximum"
    semidefinite = is_positive_semidefinite(hessian) or is_positive_semidefinite(-hessian)
    return "degenerate" if semidefinite else "saddle"


def is_positive_definite(matrix: ArrayLike, *, tol: float | None = None) -> bool:
    """Whether `v' M v > 0` for every `v` other than zero, by more than rounding.

    The matrix is scaled to a unit diagonal first, so the units of its rows do not matter. `tol` is relative
    to the largest eigenvalue after that; its default is a few roundings per row, in the matrix's dtype.

    >>> is_positive_definite([[1e12, 0], [0, 1e-12]]), is_positive_definite([[1, 1], [1, 1]])
    (True, False)
    """
    least, rounding = _least_scaled_eigenvalue(matrix, tol)
    return least > rounding


def is_positive_semidefinite(matrix: ArrayLike, *, tol: float | None = None) -> bool:
    """Whether `v' M v >= 0` for every `v`, to within rounding. `tol` is as in `is_positive_definite`.

    >>> is_positive_semidefinite([[1, 1], [1, 1]]), is_positive_semidefinite([[1e12, 0], [0, -1e-6]])
    (True, False)
    """
    least, rounding = _least_scaled_eigenvalue(matrix, tol)
    return least >= -rounding


def eigenvalues(matrix: ArrayLike) -> np.ndarray:
    """A symmetric matrix's eigenvalues, ascending, with the small ones accurate even if it is badly scaled.

    Those of a semi-definite matrix that are zero to within rounding come back as exactly zero.

    >>> eigenvalues([[1e20, 1e9], [1e9, 1.0]]).round(6).tolist()[0]
    0.99
    """
    symmetric = _symmetric(matrix)
    if not symmetric.any() or not is_positive_semidefinite(symmetric):
        # LAPACK keeps the small eigenvalues of a graded matrix best when the large entries come first.
        order = np.argsort(-np.abs(np.diag(symmetric)))
        return np.linalg.eigvalsh(symmetric[np.ix_(order, order)])
    scaled, scale = equilibrate(symmetric)
    values, vectors = np.linalg.eigh(scaled)
    kept = values > _default_tol(len(values), EPS) * values[-1]
    root = (vectors[:, kept] * np.sqrt(values[kept])) * scale[:, None]
    return np.concatenate([np.zeros(np.sum(~kept)), np.sort(_singular_values(root)) ** 2])


def equilibrate(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(S, d)` with `matrix = diag(d) S diag(d)`, where the diagonal of `S` holds only 1, -1 and 0."""
    scale = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    scale = np.where(scale > 0, scale, 1.0)
    return matrix / scale[..., :, None] / scale[..., None, :], scale


def _singular_values(tall: np.ndarray) -> np.ndarray:
    """Jacobi's method keeps its relative accuracy however the rows are scaled, at several times the cost."""
    values = np.linalg.svd(tall, compute_uv=False)
    if values[-1] > 1e-4 * values[0]:
        return values
    from scipy.linalg.lapack import dgejsv

    jacobi, _, _, work, _, failed = dgejsv(tall, joba=2, jobu=3, jobv=3, jobr=0, jobp=1)
    return values if failed else jacobi * (work[1] / work[0])


def _default_tol(size: int, eps: float) -> float:
    return 4 * size * eps


def _least_scaled_eigenvalue(matrix: ArrayLike, tol: float | None) -> tuple[float, float]:
    symmetric = _symmetric(matrix)
    if tol is None:
        dtype = np.asarray(matrix).dtype
        tol = _default_tol(len(symmetric), float(np.finfo(dtype).eps) if dtype.kind == "f" else EPS)
    elif not tol >= 0:
        raise ValueError(f"tol must be zero or more, not {tol}.")
    # A row with a zero diagonal has no scale of its own: any other entry in it makes a negative direction.
    if symmetric[np.diag(symmetric) == 0].any():
        return -np.inf, 0.0
    values = np.linalg.eigvalsh(equilibrate(symmetric)[0])
    return float(values[0]), float(tol * np.abs(values).max())


def _symmetric(matrix: ArrayLike) -> np.ndarray:
    square = np.asarray(matrix)
    if square.dtype.kind not in "biuf":
        raise TypeError(f"The matrix must hold real numbers, not {square.dtype}.")
    if square.ndim != 2 or square.shape[0] != square.shape[1] or not square.size:
        raise ValueError(f"The matrix must be square and not empty, but its shape is {square.shape}.")
    if not np.isfinite(square).all():
        raise ValueError("The matrix holds NaN or infinite entries.")
    half = square.astype(np.float64) / 2
    return half + half.T


def _derivative(
    transform: Callable[..., Any], fn: Callable[..., Any], x: Any, args: tuple[Any, ...]
) -> np.ndarray:
    point, layout = flatten(x)
    refuse_if_large(len(point), _MOST_VARIABLES)
    if not np.isfinite(point).all():
        raise ValueError("x holds NaN or infinite entries.")
    with jax.enable_x64(True):
        scalar = flat_function(fn, layout, args)
        fresh_jaxpr(scalar, point)  # Makes JAX forget any rounded copies of the arrays that fn closes over.
        result = np.array(jax.jit(transform(scalar))(point), dtype=np.float64)
    if not np.isfinite(result).all():
        raise ValueError("The derivatives of fn are not finite at x: it is undefined there, or not smooth.")
    return result
