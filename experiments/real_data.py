"""CO2 at Mauna Loa: expand the date into features, choose on validation years, and test on the last 20%."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import co2

import jaxreg
from experiments.display import panels, shown
from jaxreg import features, selection

SEASONS = features.apply(lambda t: jnp.sin(2 * np.pi * t), name="sin_year") + features.apply(
    lambda t: jnp.cos(2 * np.pi * t), name="cos_year"
)


def run() -> tuple[Any, Any]:
    weeks = co2.load_pandas().data.dropna()
    year, ppm = np.array(weeks.index.year + weeks.index.day_of_year / 365.25), weeks.co2.to_numpy()
    print(f"{len(ppm):,} weeks from 1958 to 2001 (Keeling and Whorf, public domain), in parts per million\n")
    recipes = {f"degree {degree}": features.polynomial(degree) for degree in range(1, 6)}
    recipes |= {f"{name} + seasons": recipe + SEASONS for name, recipe in recipes.items()}
    # With times, the test rows are the latest, and the validation rows come just before them.
    found = selection.search(
        year, ppm, {"features": recipes.values()}, validation=0.2, times=year, metric="rmse"
    )
    curve, first = found.curve, found.test_rows[0]
    columns = zip(recipes, curve.training, curve.validation, curve.verdicts, strict=True)
    table = shown(
        {name: {"training RMSE": a, "validation RMSE": b, "verdict": c} for name, a, b, c in columns}
    )
    winner, line = table.index[curve.best_index], jaxreg.fit(year[:first], ppm[:first])
    baseline = line.score(year[first:], ppm[first:], metric="rmse")
    print(f"\nTest RMSE on the last 20%: {winner} {found.test_score:.2f}, a line {baseline:.2f}")

    figure, (left, right) = panels(2)
    left.plot(range(1, 6), curve.validation.reshape(2, 5).T, "o-", label=["trend alone", "with seasons"])
    left.set(title="Choosing on validation years", xlabel="degree", ylabel="RMSE, ppm", xticks=range(1, 6))
    right.axvspan(year[first], year[-1], color="0.9", label="test years")
    right.plot(year, ppm, ".", color="0.4", markersize=1.5)
    right.plot(year, found.best.predict(year), color="C1", linewidth=0.8, label=winner)
    right.plot(year, line.predict(year), "--", linewidth=1, label="a line")
    right.set(title="The winner, refitted and tested once", xlabel="year", ylabel="CO2, ppm")
    left.legend()
    right.legend()
    return (table, found, baseline), figure
