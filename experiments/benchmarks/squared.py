"""Least squares: the closed form, and first-order solvers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LinearRegression, Ridge

import jaxreg
from experiments.benchmarks.harness import contest, linear, peak_bytes, table
from jaxreg import solvers


def closed_form(n: int, d: int) -> None:
    import sklearnex.linear_model as intel

    X, signal, rng = table(n, d)
    y = signal + rng.standard_normal(n)
    peers = {
        "LinearRegression": lambda: LinearRegression().fit(X, y),
        "Ridge": lambda: Ridge(alpha=0, solver="cholesky").fit(X, y),
        "glum": lambda: GeneralizedLinearRegressor(alpha=0).fit(X, y),
        "oneDAL": lambda: intel.LinearRegression().fit(X, y),
    }
    others = {"`X.T @ X`": lambda: (X.T @ X, None)[1]}
    extra = peak_bytes(lambda: jaxreg.fit(X, y)) / X.nbytes
    work = f"squared, {n:,} x {d}" + f" (memory {extra:.2f} X)" * (n > 10_000)
    contest(work, lambda: jaxreg.fit(X, y), peers, lambda fit: np.mean((linear(fit, X)[0] - y) ** 2), others)


def first_order(name: str, n: int = 200_000, d: int = 50, steps: int = 1000) -> None:
    """The plain loop gets its data standardised and on the device for free."""
    X, signal, rng = table(n, d)
    y = signal + rng.standard_normal(n)
    optimizer = optax.adam(0.05) if name == "Adam" else optax.sgd(0.1)

    @jax.jit
    def plain(A: jax.Array, y: jax.Array) -> jax.Array:
        def step(_: int, carry: tuple) -> tuple:
            gradient = jax.grad(lambda w: jnp.mean((A @ w - y) ** 2) / 2)(carry[0])
            updates, state = optimizer.update(gradient, carry[1])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, steps, step, (jnp.zeros(d + 1), optimizer.init(jnp.zeros(d + 1))))[0]

    settings = {"max_steps": steps, "tol": 0}
    solver = solvers.Optax(optimizer, **settings) if name == "Adam" else solvers.GradientDescent(**settings)
    with jax.enable_x64(True):
        data = jax.device_put((np.column_stack([np.ones(n), (X - X.mean(0)) / X.std(0)]), y))
        loop = plain.lower(*data).compile()
        peers = {"plain jitted loop": lambda: loop(*data).block_until_ready()}
        contest(f"{steps:,} {name} steps, {n:,} x {d}", lambda: jaxreg.fit(X, y, solver=solver), peers)


CASES = {
    "1Mx10": partial(closed_form, 1_000_000, 10),
    "1Mx50": partial(closed_form, 1_000_000, 50),
    "100kx500": partial(closed_form, 100_000, 500),
    "small": partial(closed_form, 1000, 10),
    "adam": partial(first_order, "Adam"),
    "gd": partial(first_order, "gradient descent"),
}
