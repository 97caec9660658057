"""The edge of stability: under gradient descent, a network's largest eigenvalue climbs to 2 / step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from experiments.display import panels, shown
from jaxreg import convexity

WIDTH, STEPS, EVERY = 40, 6000, 60
STEP_SIZES = 0.05, 0.1


def first_layers(rng: np.random.Generator) -> list[tuple[jax.Array, jax.Array]]:
    shapes = (1, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)
    return [
        (jnp.asarray(rng.normal(0, n**-0.5, (n, m)), "float32"), jnp.zeros(m, "float32")) for n, m in shapes
    ]


def loss(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array, y: jax.Array) -> jax.Array:
    for weights, biases in layers[:-1]:
        x = jnp.tanh(x @ weights + biases)
    weights, biases = layers[-1]
    return jnp.mean((x @ weights + biases - y) ** 2) / 2


def run() -> tuple[Any, Any]:
    x = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
    data, layers = (
        (x, np.polynomial.Chebyshev.basis(5)(x).astype(np.float32)),
        first_layers(np.random.default_rng(0)),
    )
    first = convexity.hessian_eigenvalues(loss, layers, data, largest=1)[0]
    print(f"A tanh network fits a polynomial of degree 5. Its largest eigenvalue starts at {first:.3g}.\n")

    figure, (losses, sharpness, spectrum) = panels(3)
    rows = {}
    for step in STEP_SIZES:
        found = jaxreg.train(loss, layers, data, optax.sgd(step), epochs=STEPS, sharpness=EVERY)
        tops = found.history.sharpness[EVERY - 1 :: EVERY]
        (line,) = losses.semilogy(found.history.values, linewidth=0.8, label=f"step {step}")
        sharpness.plot(np.arange(0, STEPS + 1, EVERY), np.append(first, tops), color=line.get_color())
        sharpness.axhline(2 / step, color=line.get_color(), linestyle="--", linewidth=1)
        late = np.quantile(tops[len(tops) // 2 :], [0.1, 0.5, 0.9])
        rows[step] = {
            "2 / step": 2 / step,
            "first": first,
            **dict(zip(("low", "median", "high"), late, strict=True)),
        }
        rows[step]["final loss"] = found.history.values[-1]
    losses.set(title="The loss falls, but not at every step", xlabel="step", ylabel="loss")
    losses.legend()
    sharpness.set(
        title="The largest eigenvalue, and 2 / step", xlabel="step", ylabel="eigenvalue", ylim=(0, None)
    )
    convexity.spectral_density(loss, found.params, data, steps=40).plot(spectrum)
    spectrum.set_title(f"The final spectrum, at step {STEP_SIZES[-1]}")
    print("The largest eigenvalue over the second half of the run: its median, and its middle 80%.\n")
    return shown(rows, "step"), figure
