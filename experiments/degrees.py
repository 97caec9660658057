"""Polynomials on a noisy sine, after Bishop's first chapter: too few terms, too many, and three cures."""

from typing import Any

import numpy as np

import jaxreg
from experiments.display import panels, shown
from jaxreg import penalties, selection
from jaxreg.features import polynomial

NOISE, REPEATS = 0.3, 41
Sample = tuple[np.ndarray, np.ndarray]


def by_degree(x: np.ndarray, y: np.ndarray) -> list[jaxreg.Fit]:
    """The least-squares polynomials of degree 0 to 9."""
    return [jaxreg.fit(x, y, features=polynomial(degree)) for degree in range(10)]


def models(few: Sample, many: Sample) -> dict[str, tuple[jaxreg.Fit, Sample]]:
    """Each model, with the rows that it was fitted to."""
    found = {f"degree {degree}": (fit, few) for degree, fit in enumerate(by_degree(*few))}
    found["degree 9, 100 rows"] = jaxreg.fit(*many, features=polynomial(9)), many
    found["degree 9, ridge"] = jaxreg.fit(*few, features=polynomial(9), penalty=penalties.l2(1e-5)), few
    found["smooth"] = jaxreg.fit("y ~ s(x)", dict(zip("xy", few, strict=True))), few
    found["smooth, 100 rows"] = jaxreg.fit("y ~ s(x)", dict(zip("xy", many, strict=True))), many
    return found


def run() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)

    def sample(n: int) -> Sample:
        x = np.linspace(0, 1, n)
        return x, np.sin(2 * np.pi * x) + NOISE * rng.standard_normal(n)

    def measures(fit: jaxreg.Fit, rows: Sample) -> list[float]:
        errors = [fit.score(*own, metric="rmse") for own in (rows, test)]
        return [*errors, np.abs(fit.params).max(), np.nan if fit.edf is None else fit.edf]

    # Ten rows can be lucky, so the table has the medians of many samples, and the figure a typical one.
    test, trials = sample(1000), [models(sample(10), sample(100)) for _ in range(REPEATS)]
    results = np.array([[measures(*model) for model in trial.values()] for trial in trials])
    typical = trials[np.argsort(results[:, 9, 1])[REPEATS // 2]]
    print(f"Medians of {REPEATS} samples of 10 rows, with noise {NOISE}\n")
    medians, names = np.median(results, axis=0), ("training RMSE", "test RMSE", "largest coefficient", "edf")
    table = shown({k: dict(zip(names, v, strict=True)) for k, v in zip(typical, medians, strict=True)})

    figure, axes = panels(3, rows=3)
    drawn = [
        "degree 0",
        "degree 1",
        "degree 3",
        "degree 9",
        "degree 9, 100 rows",
        "degree 9, ridge",
        "smooth",
    ]
    for name, ax in zip(drawn, axes, strict=False):
        fit, rows = typical[name]
        ax.plot(*rows, ".", color="0.4")
        ax.plot(test[0], np.sin(2 * np.pi * test[0]), ":", color="C2", label="truth")
        ax.plot(test[0], fit.predict(test[0]), color="C3", label="fit")
        ax.set(
            title=f"{name}, which picks {fit.edf:.1f} degrees of freedom" if fit.smooths else name,
            ylim=(-1.8, 1.8),
        )
    axes[0].legend()
    axes[7].plot(range(10), table.iloc[:10, [1, 0]], "o-", markersize=4, label=["test", "training"])
    axes[7].set(title="Error by degree, 10 rows", xlabel="degree", ylabel="RMSE")
    axes[7].legend()
    curve = selection.learning_curve(*sample(300), [20, 30, 50, 100, 240], degree=9, metric="rmse")
    curve.plot(axes[8]).set(title="Degree 9 as rows are added", ylabel="RMSE")
    return table, figure
