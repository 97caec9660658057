"""SGD settles at a gap in proportion to step / batch size, and momentum's rate is its recurrence's root."""

from typing import Any

import numpy as np
import optax
import pandas as pd

import jaxreg
from experiments.display import panels, shown
from jaxreg import convexity, solvers

SGD_STEP, SEEDS = 0.02, 16
CURVATURES = np.array([0.01, 1.0])


def predicted_floor(X: np.ndarray, y: np.ndarray, batch_size: int) -> float:
    """The stationary gap of SGD whose gradient noise is that at the optimum."""
    design = np.column_stack([np.ones(len(y)), X])
    gradients = design * (jaxreg.fit(X, y).predict(X) - y)[:, None]
    curvatures, directions = np.linalg.eigh(design.T @ design / len(y))
    variances = np.mean((gradients @ directions) ** 2, axis=0) / batch_size
    return float(np.sum(SGD_STEP * variances / (2 - SGD_STEP * curvatures)) / 2)


def noise_floors(ax: Any) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1000, 3))
    y = X @ [2, -1, 3] + rng.standard_normal(1000)
    sizes = {f"batches of {size}": size for size in (2, 16, 128)}
    contenders = {
        name: solvers.GradientDescent(SGD_STEP, batch_size=size, max_steps=1500, tol=0)
        for name, size in sizes.items()
    }
    race = jaxreg.compare(X, y, solvers=contenders, seeds=SEEDS)
    floors = {name: predicted_floor(X, y, size) for name, size in sizes.items()}
    race.plot(ax)
    ax.hlines(list(floors.values()), 0, 1500, colors="0.1", linestyles=":", linewidths=1.2, zorder=3)
    ax.set_title("SGD settles at its predicted floor (dotted)")
    return shown({name: {"measured": race.final_gaps[name], "predicted": floors[name]} for name in sizes})


def bowl(w: Any) -> Any:
    return CURVATURES @ w**2 / 2


def predicted_rate(momentum: float, step: float) -> float:
    """Of the gap: the squared largest root of `z^2 - (1 + momentum - step * curvature) z + momentum`."""
    roots = [np.roots([1, step * curvature - 1 - momentum, momentum]) for curvature in CURVATURES]
    return float(np.abs(roots).max() ** 2)


def momentum_rates(race_ax: Any, law_ax: Any) -> pd.DataFrame:
    m, L = convexity.hessian_eigenvalues(bowl, np.zeros(2))
    step = 1 / L
    momenta = {f"β = {value:g}": value for value in (0.0, 0.5, 0.75, 0.85, 0.95)}
    contenders = {
        name: solvers.Optax(optax.sgd(step, value), max_steps=400, tol=0) for name, value in momenta.items()
    }
    race = jaxreg.compare(bowl, np.array([10.0, 1.0]), solvers=contenders, reference=np.zeros(2))
    race.plot(race_ax).set_xlim(0, 250)
    race_ax.set_title(f"Momentum, at a condition number of {L / m:.0f}")

    rows = {}
    for name, value in momenta.items():
        # Heavy momentum oscillates, so the rate is the slope of a line through the later steps.
        slope = np.polyfit(np.arange(100, 401), np.log(race.gaps[name][100:]), 1)[0]
        rows[name] = {"measured": np.exp(slope), "predicted": predicted_rate(value, step)}
    table, grid = shown(rows), np.linspace(0, 1, 400)
    law_ax.plot(grid, [predicted_rate(value, step) for value in grid], color="0.5", label="theory")
    law_ax.plot(list(momenta.values()), table["measured"], "o", color="C1", label="measured")
    law_ax.set(title="The gap's rate", xlabel="momentum β", ylabel="factor per step")
    law_ax.legend()
    return table


def run() -> tuple[Any, Any]:
    figure, (floor_ax, race_ax, law_ax) = panels(3)
    print(f"Where SGD with a step of {SGD_STEP} settles, over {SEEDS} seeds:\n")
    floors = noise_floors(floor_ax)
    print("\nThe factor by which each step of 1 / L shrinks the gap:\n")
    return (floors, momentum_rates(race_ax, law_ax)), figure
