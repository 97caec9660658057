"""Small dense factorisations, for NumPy and JAX arrays alike. A failure gives NaN, as in JAX."""

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from jaxreg.backend import Array, namespace

_WRITTEN_OUT = 4  # Up to this size, LAPACK's cost per call dwarfs the arithmetic under `vmap`.
_ELIMINATED = 16  # Likewise, up to which a loop over the columns of all members at once is quicker.
_FEW_ROWS = 1024  # An SVD of so many is quick.
_SINGULAR_RIDGE = 1e-12  # Rounding can take a singular Gram matrix this far below zero.


def cholesky(matrix: Array) -> Array:
    """The upper triangle `R` with `R' R = matrix`."""
    if namespace(matrix) is not np:
        return _small_cholesky(matrix) if 0 < len(matrix) <= _WRITTEN_OUT else jnp.linalg.cholesky(matrix).T
    if not matrix.size:
        return matrix
    root, failed = lapack.dpotrf(matrix.T)
    return root * np.nan if failed else root


def has_cholesky(matrix: Array, among: Array | None = None) -> Array:
    """Whether it is positive definite in floating point: as a whole, or `among` the unknowns in a mask."""
    root = cholesky(matrix) if among is None else cholesky_where(matrix, among)
    return namespace(root).isfinite(root.sum())


def cholesky_solve(root: Array, right: Array) -> Array:
    """The `x` of `R' R x = right`."""
    if namespace(root) is np:
        return lapack.dpotrs(root, right)[0] if root.size else right
    if 0 < len(root) <= _WRITTEN_OUT:
        return _small_solve(root, right)
    return jax.scipy.linalg.cho_solve((root, False), right)


@jax.custom_batching.custom_vmap
def solve_definite(matrix: Array, right: Array) -> Array:
    """The solution, or NaN unless the matrix is positive definite. For a trace, and without a derivative."""
    return cholesky_solve(cholesky(matrix), right)


@solve_definite.def_vmap
def _solve_many(count: int, batched: list[bool], *system: Array) -> tuple[Array, bool]:
    """Gauss-Jordan elimination with the members along memory, where LAPACK would take them one by one."""
    matrix, right = (
        part if is_batched else jnp.broadcast_to(part, (count, *part.shape))
        for part, is_batched in zip(system, batched, strict=True)
    )
    if not _WRITTEN_OUT < right.shape[1] <= _ELIMINATED:
        return jax.vmap(solve_definite.fun)(matrix, right), True

    def eliminate(k: int, table: Array) -> Array:
        row = table[k] / jnp.where(table[k, k] > 0, table[k, k], np.nan)[None]
        is_pivot = (jnp.arange(len(table)) == k)[:, None, None]
        return jnp.where(is_pivot, row[None], table - table[:, k, None] * row[None])

    table = jnp.concatenate([matrix, right[:, :, None]], axis=2).transpose(1, 2, 0)
    return jax.lax.fori_loop(0, len(table), eliminate, table)[:, -1].T, True


def cholesky_where(matrix: Array, free: Array) -> Array:
    """The factor among the `free` unknowns. The others get rows of the identity, which keeps the shape."""
    xp = namespace(matrix)
    return cholesky(xp.where(free[:, None] & free[None, :], matrix, xp.eye(len(free), dtype=matrix.dtype)))


def solve_where(matrix: Array, right: Array, free: Array) -> Array:
    """Solve a positive definite system in the `free` unknowns, with the others held at zero."""
    xp = namespace(matrix)
    if xp is not np:
        return cholesky_solve(cholesky_where(matrix, free), xp.where(free, right, 0))
    solution = np.zeros_like(right)
    among = matrix.compress(free, 0).compress(free, 1)
    root = cholesky(among)
    if root.size and np.isnan(root[0, 0]):
        root = cholesky(among + np.diag(_SINGULAR_RIDGE * among.diagonal()))
    solution[free] = cholesky_solve(root, right[free])
    return solution


def least_norm_where(matrix: Array, right: Array, used: Array) -> Array:
    """The shortest `x` that best satisfies the `used` rows of `matrix @ x = right`."""
    xp = namespace(matrix)
    if xp is np:
        return np.linalg.lstsq(matrix[used], right[used])[0]
    room = max(_FEW_ROWS, 4 * matrix.shape[1])
    if len(used) > room:
        # Few rows are used as a rule, and an SVD of all is slow. Of too many, an even share stands for all.
        running = xp.cumsum(used)
        places = xp.arange(room) * xp.maximum(running[-1] / room, 1)
        rows = xp.minimum(xp.searchsorted(running, places.astype(int), side="right"), len(used) - 1)
        matrix, right, used = matrix[rows], right[rows], used[rows]
    return xp.linalg.lstsq(xp.where(used[:, None], matrix, 0), xp.where(used, right, 0))[0]


def triangular_inverse(root: np.ndarray) -> np.ndarray:
    """The inverse of an upper triangle."""
    if not root.size:
        return root
    inverse, failed = lapack.dtrtri(root)
    return inverse * np.nan if failed else inverse


def power_of_two(sizes: Array) -> Array:
    """The power of two just above each size, and 1 for zero: a scale that divides without rounding."""
    xp = namespace(sizes)
    return xp.ldexp(xp.ones_like(sizes), xp.minimum(xp.frexp(sizes)[1], xp.finfo(sizes.dtype).maxexp - 1))


def _small_cholesky(matrix: Array) -> Array:
    size = len(matrix)
    root: dict[tuple[int, int], Array] = {}
    for i in range(size):
        rest = [matrix[i, j] - sum(root[k, i] * root[k, j] for k in range(i)) for j in range(i, size)]
        inverse = jax.lax.rsqrt(rest[0])
        root.update({(i, j): entry * inverse for j, entry in enumerate(rest, i)})
    return jnp.array([[root.get((i, j), 0) for j in range(size)] for i in range(size)], matrix.dtype)


def _small_solve(root: Array, right: Array) -> Array:
    size, x = len(root), list(right)
    for i in range(size):
        x[i] = (x[i] - sum(root[k, i] * x[k] for k in range(i))) / root[i, i]
    for i in reversed(range(size)):
        x[i] = (x[i] - sum(root[i, k] * x[k] for k in range(i + 1, size))) / root[i, i]
    return jnp.stack(x)
