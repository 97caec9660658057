"""Maximum likelihood is least squares under Gaussian noise, and least absolute error under Laplace noise."""

from typing import Any

import numpy as np
from scipy import optimize, stats

import jaxreg
from experiments.display import panels, shown
from jaxreg import losses

LOSSES = {"squared": losses.squared, "absolute": losses.absolute}


def most_likely(noise: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The intercept and slope that maximise SciPy's density, found with SciPy alone, along with its scale."""

    def surprise(v: np.ndarray) -> float:
        return -noise.logpdf(y, v[0] + v[1] * x, np.exp(v[2])).sum()

    guess = np.array([0.5, 0.5, 0.5])
    for _ in range(3):  # The simplex can stall on a kink, and a restart frees it.
        guess = optimize.minimize(surprise, guess, method="Nelder-Mead", tol=1e-9).x
    return guess[:2]


def run() -> tuple[Any, Any]:
    rng, x = np.random.default_rng(0), np.linspace(-2, 2, 101)
    rows, (figure, axes) = {}, panels(2)
    for (name, noise), ax in zip(
        {"Gaussian": stats.norm, "Laplace": stats.laplace}.items(), axes, strict=True
    ):
        samples = 1 + 2 * x + noise.rvs(size=(200, len(x)), random_state=rng)
        y, best = samples[0], most_likely(noise, x, samples[0])
        rows[name] = {"most likely slope": best[1]}
        intercepts, slopes = np.meshgrid(*(best[:, None] + np.linspace(-0.25, 0.25, 81)))
        heights = noise.logpdf(y, intercepts[..., None] + slopes[..., None] * x).sum(axis=-1)
        ax.contour(intercepts, slopes, np.sqrt(heights.max() - heights), 10, colors="0.7", linewidths=0.8)
        ax.plot(*best, "o", color="0.1", markersize=13, fillstyle="none", label="most likely")
        for colour, (kind, loss) in enumerate(LOSSES.items()):
            params = np.array([jaxreg.fit(x, sample, loss=loss).params for sample in samples])
            rows[name] |= {
                f"{kind}: off by": np.abs(params[0] - best).max(),
                f"{kind}: slope sd": params[:, 1].std(),
            }
            ax.plot(*params[0], "o", color=f"C{colour}", label=f"{kind} loss")
        ax.set(title=f"The log-likelihood under {name} noise", xlabel="intercept", ylabel="slope")
        ax.grid(False)
        ax.legend(loc="lower left")
    table = shown(rows, "noise")
    print("\nThe slope's standard deviation is over 200 samples: the matching loss is the steadier one.")
    return table, figure
