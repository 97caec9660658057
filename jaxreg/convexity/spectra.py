"""Eigenvalues of Hessians, and what they say about a matrix or a stationary point."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from jaxreg.backend import EPS
from jaxreg.convexity.domain import flat_function, flatten
from jaxreg.convexity.hessian_products import MOST_DENSE, hessian_operator, on_trained_leaves
from jaxreg.errors import ConvergenceWarning, warn, whole
from jaxreg.jaxprs import traced
from jaxreg.linalg.lanczos import MOST_PRODUCTS
from jaxreg.runtime import using_xla
from jaxreg.tracing import specialized

_BATCH_CELLS = 2**23  # In the largest intermediate array of a batch of Hessian products: 64 MB.


def hessian_eigenvalues(
    fn: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    largest: int | None = None,
    smallest: int | None = None,
    batch_size: int | None = None,
    batches: Any = None,
    tol: float | None = None,
    seed: int = 0,
) -> np.ndarray:
    """The eigenvalues of the Hessian of `fn(x, *args)` in `x`: ascending, in float64.

    All of them need the matrix, and so at most 10,000 parameters. `largest` or `smallest` needs only its
    products with vectors. JAX's global settings are left as they are.

    Args:
        fn: A JAX function that returns one number.
        x: Any pytree of numbers, or an Equinox or Flax NNX model.
        args: Further arguments of `fn`.
        largest: Find only so many from the top, by Lanczos's method.
        smallest: Or so many from the bottom, the most negative first.
        batch_size: Read the arrays in `args` so many rows at a time. `fn` must be a mean over the rows.
        batches: Or an iterable of tuples, or a function that returns one, for `fn(x, *batch, *args)`.
        tol: The residual that passes, as a share of each eigenvalue. By default, half the digits.
        seed: For the vectors that Lanczos's method starts from.

    >>> hessian_eigenvalues(lambda w: w[0] ** 2 + 3 * w[1] ** 2, [0.0, 0.0]).round(6).tolist()
    [2.0, 6.0]
    >>> hessian_eigenvalues(lambda w: w @ w + w.sum() ** 2, np.zeros(20_000), largest=2).round(6).tolist()
    [2.0, 40002.0]
    """
    if largest is None and smallest is None:
        if any(each is not None for each in (batch_size, batches, tol)):
            raise ValueError("batch_size, batches and tol need largest= or smallest=.")
        return eigenvalues(_derivatives(*on_trained_leaves(fn, x), args)[1])
    if largest is not None and smallest is not None:
        raise ValueError("Give largest or smallest, not both.")
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol must be above 0 and below 1, not {tol!r}.")
    name, wanted, sign = ("largest", largest, 1) if smallest is None else ("smallest", smallest, -1)
    count = whole(name, wanted, least=1)
    with hessian_operator(fn, x, args, batch_size, batches, seed) as hessian:
        if count > hessian.size:
            raise ValueError(f"{name} is {count}, but x has only {hessian.size} parameters.")
        signed = hessian if sign > 0 else replace(hessian, times=lambda vector: -hessian.times(vector))
        values, converged = signed.largest(count, tol or float(np.finfo(hessian.dtype).eps) ** 0.5)
    if not converged:
        warn(
            f"The {name} eigenvalues had not converged after {MOST_PRODUCTS:,} products, as happens where "
            "many lie close together. The true ones lie further out. Raise tol, or use spectral_density.",
            ConvergenceWarning,
        )
    return np.sort(sign * values)


def classify_stationary_point(
    fn: Callable[..., Any], x: Any, args: tuple[Any, ...] = (), *, tol: float = 1e-6
) -> str:
    """The second-derivative test: "minimum", "maximum", "saddle", "degenerate" or "not stationary".

    A point is stationary when each slope could be cancelled by moving the coordinates by at most
    `tol * max(|x|, 1)`. "degenerate" means that the Hessian is singular, so the test cannot decide.

    >>> classify_stationary_point(lambda w: w[0] ** 2 - w[1] ** 2, np.zeros(2))
    'saddle'
    """
    gradient, hessian = _derivatives(fn, x, args)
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
    # The matrix may be large, so each copy is let go as soon as the next is made.
    is_semidefinite = is_positive_semidefinite(matrix, tol=_default_tol(len(np.atleast_1d(matrix)), EPS))
    symmetric = _symmetric(matrix)
    if not symmetric.any() or not is_semidefinite:
        # LAPACK keeps the small eigenvalues of a graded matrix best when the large entries come first.
        order = np.argsort(-np.abs(np.diag(symmetric)))
        return np.linalg.eigvalsh(symmetric[np.ix_(order, order)])
    scaled, scale = equilibrate(symmetric)
    del symmetric
    values, vectors = scipy.linalg.eigh(scaled.T, overwrite_a=True, check_finite=False, driver="evd")
    del scaled
    kept = values > _default_tol(len(values), EPS) * values[-1]
    root = vectors[:, kept]
    del vectors
    root *= np.sqrt(values[kept])
    root *= scale[:, None]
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


def _derivatives(fn: Callable[..., Any], x: Any, args: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian, whose rows are found in batches so that little else is in memory."""
    point, layout = flatten(x)
    size = len(point)
    if size > MOST_DENSE:
        raise ValueError(
            f"The input has {size:,} numbers, and the limit here is {MOST_DENSE:,}. With largest= or "
            "smallest=, hessian_eigenvalues has none."
        )
    if not np.isfinite(point).all():
        raise ValueError("x holds NaN or infinite entries.")
    with using_xla():
        scalar = flat_function(fn, layout, args)
        largest = max(size, traced(scalar, point.shape).footprint()[0])
        batch = int(np.clip(_BATCH_CELLS // largest, 1, size))
        products = _hessian_products(scalar, point, np.eye(batch, size))
        hessian = np.empty((size, size))
        for first in range(0, size, batch):
            gradient, rows = products(point, np.eye(batch, size, first))
            hessian[first : first + batch] = np.asarray(rows)[: size - first]
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        raise ValueError("The derivatives of fn are not finite at x: it is undefined there, or not smooth.")
    return np.asarray(gradient), hessian


def _hessian_products(scalar: Callable[[Any], Any], *like: np.ndarray) -> Callable[..., Any]:
    """A compiled function from a point and rows of vectors to the gradient and their Hessian products."""

    def forward(point: Any, vectors: Any) -> tuple[Any, Any]:
        gradient, along = jax.linearize(jax.grad(scalar), point)
        return gradient, jax.vmap(along)(vectors)

    def reverse(point: Any, vectors: Any) -> tuple[Any, Any]:
        gradient, pull_back = jax.vjp(jax.grad(scalar), point)
        return gradient, jax.vmap(pull_back)(vectors)[0]

    try:
        return specialized(forward, *like)
    except (TypeError, NotImplementedError):  # An ODE's adjoint has reverse mode only.
        return specialized(reverse, *like)
