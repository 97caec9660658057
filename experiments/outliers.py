"""Outliers drag least squares without limit, while absolute and Huber loss stop yielding to them."""

from typing import Any

import numpy as np

import jaxreg
from experiments.display import panels, shown
from jaxreg import losses

LOSSES = {"squared": losses.squared, "absolute": losses.absolute, "Huber": losses.huber()}


def run() -> tuple[Any, Any]:
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 100)
    truth, struck = 1 + 2 * x, np.isin(np.arange(100), rng.choice(np.arange(50, 100), 10, replace=False))
    clean = truth + rng.standard_normal(100)

    def lines(size: float) -> dict[str, np.ndarray]:
        return {
            name: jaxreg.fit(x, clean + size * struck, loss=loss).predict(x) for name, loss in LOSSES.items()
        }

    print("Root mean square distance from the true line, with a tenth of the rows shifted up:\n")
    sizes = [0, 1, 3, 10, 30, 100, 300, 1000]
    misses = {size: {k: np.sqrt(np.mean((v - truth) ** 2)) for k, v in lines(size).items()} for size in sizes}
    table = shown(misses, "shift")

    figure, (left, right) = panels(2)
    left.plot(x, clean + 30 * struck, ".", color="0.4")
    for (name, line), style in zip(lines(30).items(), ("-", "-", "--"), strict=True):
        left.plot(x, line, style, label=name)
        right.plot(sizes, table[name], "o" + style, markersize=4, label=name)
    left.set(title="Ten rows shifted by 30", xlabel="x", ylabel="y")
    right.set_xscale("symlog", linthresh=1, linscale=0.5)
    right.set(title="As the shift grows", xlabel="shift", ylabel="distance from the true line", yscale="log")
    left.legend()
    right.legend()
    return table, figure
