"""The mean, the one-variable formulas and the normal equations are all `fit`."""

import warnings
from typing import Any

import numpy as np

import jaxreg
from experiments.display import panels, shown


def run() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (40, 3))
    y = 2 + X @ [1.5, -0.5, 0.2] + rng.standard_normal(40)
    x, design = X[:, 0], np.column_stack([np.ones(40), X])
    slope = np.sum((x - x.mean()) * (y - y.mean())) / np.sum((x - x.mean()) ** 2)
    line, halved = jaxreg.fit(x, y), jaxreg.fit(X, y)
    unhalved = jaxreg.fit(X, y, loss=lambda p, t: (p - t) ** 2)
    # With every x equal, the formula's slope is 0 / 0: any line through (5, mean) is as good as any other.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxreg.RankWarning)
        flat = jaxreg.fit(np.full(40, 5.0), y)

    pairs = {
        "a constant: the mean": (jaxreg.fit(x, y, features=jaxreg.features.polynomial(0)), [y.mean()]),
        "a line: cov(x, y) / var(x)": (line, [y.mean() - slope * x.mean(), slope]),
        "three columns: X'X w = X'y": (halved, np.linalg.solve(design.T @ design, design.T @ y)),
        "every x equal: the mean, no slope": (flat, [y.mean(), 0]),
        "1/n in place of 1/(2n)": (unhalved, halved.params),
    }
    table = shown(
        {
            name: {"intercept": f.intercept, "objective": f.value, "off by": np.abs(f.params - known).max()}
            for name, (f, known) in pairs.items()
        }
    )
    print(f"\nWith every x equal, fit warns: {caught[0].message}")

    figure, (left, middle, right) = panels(3)
    ends = np.array([0.0, 10.0])
    left.plot(x, y, ".", color="0.4")
    left.plot(ends, line.predict(ends), label="fit")
    left.plot(ends, y.mean() + slope * (ends - x.mean()), "--", label="formula")
    left.axhline(y.mean(), color="C2", label="mean")
    left.set(title="The formulas agree with fit", xlabel="x", ylabel="y")
    middle.plot(np.full(40, 5.0), y, ".", color="0.4")
    middle.plot(ends, flat.predict(ends), label="fit: the least slope")
    tied = middle.plot(ends, y.mean() + np.outer(ends - 5, [-1, -0.5, 0.5, 1]), ":", color="0.5")
    tied[0].set_label("equally good")
    middle.set(title="Every x equal: no one best line", xlabel="x", ylabel="y")
    slopes = slope + np.linspace(-1, 1, 101)
    squares = np.mean((np.outer(slopes, x - x.mean()) - (y - y.mean())) ** 2, axis=1)
    right.plot(slopes, np.column_stack([squares, squares / 2]), label=["1/n", "1/(2n)"])
    right.axvline(line.coef[0], color="0.3", linestyle="--", linewidth=1, label="fit")
    right.set(title="A factor does not move the minimum", xlabel="slope", ylabel="objective")
    for ax in (left, middle, right):
        ax.legend()
    return table, figure
