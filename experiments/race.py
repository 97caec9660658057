"""Gradient descent, Adam and L-BFGS race the closed form on the RAND Health Insurance Experiment."""

from typing import Any

import optax
from statsmodels.datasets import randhie

import jaxreg
from jaxreg import solvers


def run() -> tuple[jaxreg.Race, Any]:
    """Print the table, and return the race and its figure."""
    data = randhie.load_pandas()
    X, y = data.exog.to_numpy(), data.endog.to_numpy()
    print(f"Doctor visits on {X.shape[1]} columns, {len(y):,} rows (RAND HIE, public domain), squared loss\n")
    contenders = {
        "gradient descent": solvers.GradientDescent(),
        "Adam": optax.adam(0.05),
        "L-BFGS": optax.lbfgs(),
    }
    race = jaxreg.compare(X, y, solvers=contenders)
    print(race, race.reference.convexity(), sep="\n\n")
    ax = race.plot()
    ax.set_title("Least squares on RAND HIE: distance from the closed form")
    return race, ax.figure
