"""Training against hand-made loops, and repeated runs against one after another."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxreg
from experiments.benchmarks.harness import contest, labels, table
from jaxreg import solvers

SMALL, LARGE = (64, 96, 58, 10), (784, 720, 610, 10)
ADAM = optax.adam(1e-3)


def network(widths: tuple[int, ...], n_rows: int) -> tuple[Any, tuple[jax.Array, jax.Array], str]:
    """A float32 classifier, data that it can learn, and its number of parameters."""
    rng = np.random.default_rng(0)
    layers = [
        (jnp.asarray(rng.normal(0, n**-0.5, (n, m)), "float32"), jnp.zeros(m)) for n, m in pairwise(widths)
    ]
    X = rng.standard_normal((n_rows, widths[0]), np.float32)
    y = (X @ rng.standard_normal((widths[0], widths[-1]))).argmax(axis=1)
    return layers, (jnp.asarray(X), jnp.asarray(y)), f"{ravel_pytree(layers)[0].size:,} parameters"


def loss(layers: Any, X: jax.Array, y: jax.Array) -> jax.Array:
    for weights, biases in layers[:-1]:
        X = jnp.tanh(X @ weights + biases)
    weights, biases = layers[-1]
    return optax.softmax_cross_entropy_with_integer_labels(X @ weights + biases, y).mean()


@jax.jit
def step(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
    layers, memory = carry
    value, gradient = jax.value_and_grad(loss)(layers, *batch)
    updates, memory = ADAM.update(gradient, memory, layers)
    return (optax.apply_updates(layers, updates), memory), value


@jax.jit
def scanned(layers: Any, data: Any, batches: jax.Array) -> Any:
    def on_rows(carry: Any, rows: jax.Array) -> Any:
        return step(carry, [array[rows] for array in data])

    return jax.lax.scan(on_rows, (layers, ADAM.init(layers)), batches)


@jax.enable_x64(False)  # Importing sif2jax, for other cases, turns it on.
def training(widths: tuple[int, ...], n_rows: int, batch_size: int, epochs: int, peer: str) -> None:
    layers, data, size = network(widths, n_rows)
    X, y = map(np.asarray, data)

    def batches() -> np.ndarray:
        rng = np.random.default_rng(0)
        return np.concatenate([rng.permutation(n_rows) for _ in range(epochs)]).reshape(-1, batch_size)

    def by_scan() -> Any:
        return jax.block_until_ready(scanned(layers, data, batches()))

    def by_loop() -> Any:
        carry = layers, ADAM.init(layers)
        for rows in batches():
            carry, _ = step(carry, (X[rows], y[rows]))
        return jax.block_until_ready(carry)

    contest(
        f"train, {size}, {epochs * n_rows // batch_size:,} batches of {batch_size}",
        lambda: jaxreg.train(loss, layers, data, ADAM, epochs=epochs, batch_size=batch_size),
        {"jitted scan": by_scan} if peer == "scan" else {"Python loop of jitted steps": by_loop},
    )


def repeats(loss: Any, count: int = 32) -> None:
    X, signal, rng = table(200, 5)
    y, steps = labels(signal, rng), np.geomspace(0.01, 0.5, count)
    solver = partial(solvers.GradientDescent, standardize=True, max_steps=1000, tol=0)

    def in_turn(variants: list[Any]) -> dict[str, Any]:
        return {"in turn": lambda: [jaxreg.fit(X, y, loss=loss, solver=each) for each in variants]}

    contest(
        f"{count} seeds of SGD, {loss!r}, 200 x 5, 1,000 steps",
        lambda: jaxreg.compare(X, y, loss=loss, solvers={"sgd": solver(0.1, batch_size=8)}, seeds=count),
        in_turn([solver(0.1, batch_size=8, seed=seed) for seed in range(count)]),
        own=True,
    )
    contest(
        f"{count} step sizes, {loss!r}, 200 x 5, 1,000 steps",
        lambda: jaxreg.compare(X, y, loss=loss, solvers={"gd": solver(0.1)}, step_sizes=steps),
        in_turn([solver(step) for step in steps]),
        own=True,
    )


CASES = {
    "small": partial(training, SMALL, 4096, 64, 60, "scan"),
    "large": partial(training, LARGE, 4096, 128, 3, "scan"),
    "small_for_longer": partial(training, SMALL, 4096, 64, 300, "scan"),
    "large_for_longer": partial(training, LARGE, 4096, 128, 15, "scan"),
    "small_batches": partial(training, SMALL, 4096, 8, 20, "loop"),
    "squared_repeats": partial(repeats, jaxreg.losses.squared),
    "logistic_repeats": partial(repeats, jaxreg.losses.logistic),
}
