"""The largest eigenvalues of a network's Hessian, against ARPACK."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

from experiments.benchmarks.harness import contest, note, peak_bytes
from experiments.benchmarks.training import LARGE, SMALL, loss, network
from jaxreg import convexity


@jax.enable_x64(False)  # Importing sif2jax, for other cases, turns it on.
def eigenvalues(widths: tuple[int, ...], n_rows: int) -> None:
    layers, data, size = network(widths, n_rows)
    point, unravel = ravel_pytree(layers)

    @jax.jit
    def product(point: jax.Array, vector: jax.Array, data: Any) -> jax.Array:
        return jax.jvp(jax.grad(lambda point: loss(unravel(point), *data)), (point,), (vector,))[1]

    def ours() -> np.ndarray:
        return convexity.hessian_eigenvalues(loss, layers, data, largest=10)

    found = []

    def by_arpack(tol: float) -> None:
        operator = LinearOperator(
            (point.size,) * 2, lambda v: np.asarray(product(point, v, data)), dtype="float32"
        )
        found.append(eigsh(operator, 10, which="LA", tol=tol, return_eigenvectors=False))

    work = f"ten largest eigenvalues, {size}, {n_rows:,} rows"
    # The peer gets our tolerance. Its default asks for every digit of the residual, and takes longer.
    peers = {"eigsh on jitted products": partial(by_arpack, np.finfo(np.float32).eps ** 0.5)}
    others = {} if widths == LARGE else {"at its default tolerance": partial(by_arpack, 0)}
    contest(work, lambda: found.append(ours()), peers, others=others)
    np.testing.assert_allclose(found[0], np.sort(found[-1]), rtol=1e-4)
    if widths == LARGE:
        note(work, f"holds {peak_bytes(ours) / point.nbytes:.0f} vectors at most")


CASES = {"small": partial(eigenvalues, SMALL, 2048), "large": partial(eigenvalues, LARGE, 256)}
