"""Gradient descent crawls with a small step, is fastest at 2 / (L + m), and diverges beyond 2 / L."""

import warnings
from typing import Any

import jax
import numpy as np

import jaxreg
from experiments.display import panels, shown
from jaxreg import convexity, solvers

STEPS = 40


def descend(x: np.ndarray, y: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The iterates of plain gradient descent, and their distances from the minimum."""
    solver = solvers.GradientDescent(step_size=step, max_steps=STEPS, tol=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxreg.ConvergenceWarning)  # One run is meant to diverge.
        path = jaxreg.fit(x, y, solver=solver, start=[-3, 3.5]).history.params
    return path, np.linalg.norm(path - jaxreg.fit(x, y).params, axis=1)


def spectrum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The Hessian's least and greatest eigenvalues, m and L."""
    return convexity.hessian_eigenvalues(jaxreg.objective(x, y), np.zeros(2))


def run() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    z, noise = rng.standard_normal((2, 100))
    x, y = z + 1.2, 1 + 2 * (z + 1.2) + 0.5 * noise
    m, L = spectrum(x, y)
    print(f"m = {m:.3g}, L = {L:.3g}. Each step multiplies the distance to the minimum by the rate.\n")

    figure, (plane, race, law) = panels(3)
    grid = np.stack(np.meshgrid(np.linspace(-4.5, 3, 80), np.linspace(-0.5, 5, 80)), axis=-1)
    heights = jax.jit(jax.vmap(jax.vmap(jaxreg.objective(x, y))))(grid)
    plane.contour(*grid.T.swapaxes(1, 2), np.sqrt(heights), 14, colors="0.75", linewidths=0.7)
    rows = {}
    for name, step in {
        "slow: 0.2/L": 0.2 / L,
        "best: 2/(L+m)": 2 / (L + m),
        "diverging: 2.1/L": 2.1 / L,
    }.items():
        path, distances = descend(x, y, step)
        rates = {
            "measured rate": distances[-1] / distances[-2],
            "predicted": max(abs(1 - step * m), abs(1 - step * L)),
        }
        rows[name] = {"step": step, **rates, f"distance after {STEPS}": distances[-1]}
        plane.plot(*path[: 15 if step > 2 / L else None].T, ".-", linewidth=1, markersize=4)
        race.semilogy(distances, label=name)
    plane.plot(*jaxreg.fit(x, y).params, "*", color="0.1", markersize=11)
    plane.set(
        title="Paths over the contours", xlabel="intercept", ylabel="slope", xlim=(-4.5, 3), ylim=(-0.5, 5)
    )
    plane.grid(False)
    race.set(title="Distance from the minimum", xlabel="step")
    race.legend()
    steps = shown(rows)

    print("\nAt the best step, as x moves away from zero and the condition number grows:\n")
    rows = {}
    for shift in (0.6, 1, 1.5, 2.5, 4):
        m, L = spectrum(z + shift, y)
        distances = descend(z + shift, y, 2 / (L + m))[1]
        rate = (distances[10] / distances[0]) ** 0.1
        rows[shift] = {"condition number": L / m, "measured rate": rate, "predicted": (L - m) / (L + m)}
    conditions, kappa = shown(rows, "shift"), np.geomspace(2, 600, 100)
    law.semilogx(kappa, (kappa - 1) / (kappa + 1), color="0.5", label="(κ - 1) / (κ + 1)")
    law.plot(conditions["condition number"], conditions["measured rate"], "o", color="C1", label="measured")
    law.set(title="The best rate", xlabel="condition number κ = L / m", ylabel="rate")
    law.legend()
    return (steps, conditions), figure
