"""On a convex objective every start leads to the one minimum. On another, the start decides."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from experiments.display import panels, shown
from jaxreg import convexity, losses, solvers

SETS = {"disc": lambda p: p @ p <= 4, "ring": lambda p: (p @ p >= 1) & (p @ p <= 4)}
LOSSES = {"squared": losses.squared, "log(1 + r²)": lambda p, y: jnp.log1p((p - y) ** 2)}


def run() -> tuple[Any, Any]:
    figure, (plane, *axes) = panels(3)
    sets = {
        name: convexity.check_set(each, convexity.Box(-2, 2), like=np.zeros(2)) for name, each in SETS.items()
    }
    print(
        *(
            f"The {name}: {report.verdict}. "
            + ("A segment leaves it." if report.witness else "No segment tried left it.")
            for name, report in sets.items()
        ),
        sep="\n",
        end="\n\n",
    )
    a, b = np.array([[-1.6, 0.1], [1.2, 1.0]])
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.array([np.cos(angles), np.sin(angles)])
    plane.fill(*np.hstack([2 * circle, circle[:, ::-1]]), alpha=0.3, linewidth=0)
    plane.plot(*np.transpose([a, (a + b) / 2, b]), "o-", color="C3")
    plane.set(title="A ring is not convex: a segment leaves it", aspect="equal")

    # Two lines through the origin are mixed, so a loss that forgives outliers can settle on either.
    rng, x = np.random.default_rng(0), np.linspace(1, 3, 60)
    y = np.where(rng.random(60) < 0.6, 2, -2) * x + 0.3 * rng.standard_normal(60)
    rows, slopes, descent = {}, np.linspace(-5, 5, 301), solvers.GradientDescent(step_size=0.05)
    for (name, loss), ax in zip(LOSSES.items(), axes, strict=True):
        f = jaxreg.objective(x, y, loss=loss, intercept=False)
        verdict = convexity.check(f, like=np.zeros(1)).verdict
        ax.plot(slopes, jax.jit(jax.vmap(f))(slopes[:, None]), color="0.6")
        for start in (-4.5, -1.0, 0.8, 4.5):
            fit = jaxreg.fit(x, y, loss=loss, intercept=False, solver=descent, start=[start])
            end = {"slope": fit.coef[0], "objective": fit.value, "gradient": fit.history.grad_norms[-1]}
            rows[name, f"from {start}"] = {"verdict": verdict, **end}
            ax.plot(fit.history.params[:, 0], fit.history.values, ".", label=f"from {start}")
            ax.plot(fit.coef, fit.value, "*", color="0.1", markersize=11)
        ax.set(title=f"{name} loss: {verdict}", xlabel="slope", ylabel="objective")
    axes[0].legend()
    return (shown(rows), sets), figure
