"""Real data: what statsmodels and scikit-learn bundle, and the folder that `JAXREG_REFERENCE_DATA` names."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor as Glum
from sklearn import datasets
from sklearn import linear_model as sk

import jaxreg
from experiments.benchmarks.families import NEWTON, by_statsmodels, fitting, race
from experiments.benchmarks.harness import contest, note
from experiments.benchmarks.many_fits import race_classes
from jaxreg import losses, penalties


def _peers(X: Any, y: Any, models: dict[str, Any], loss: losses.Loss) -> dict[str, Any]:
    return fitting(X, y, models) | {"statsmodels": partial(by_statsmodels, loss, X, y)}


def _squared(name: str, X: Any, y: Any) -> None:
    models = {"Ridge": sk.Ridge(alpha=0, solver="cholesky"), "LinearRegression": sk.LinearRegression()}
    race(f"{name}, squared", X, y, _peers(X, y, models | {"glum": Glum(alpha=0)}, losses.squared))


def _logistic(name: str, X: Any, y: Any, strength: float = 0) -> None:
    models = {
        "scikit-learn": sk.LogisticRegression(C=1 / (strength * len(y)) if strength else np.inf, **NEWTON),
        "glum": Glum(family="binomial", alpha=strength, l1_ratio=0),
    }
    work = f"{name}, logistic" + " with l2" * bool(strength)
    peers = fitting(X, y, models) if strength else _peers(X, y, models, losses.logistic)
    race(work, X, y, peers, losses.logistic, penalty=penalties.l2(strength))


def _median(name: str, X: Any, y: Any) -> None:
    import pinball

    method = "pfn" if len(y) > 5000 else "fn"
    race(
        f"{name}, median",
        X,
        y,
        fitting(X, y, {"pinball-qr": pinball.QuantileRegressor(0.5, method)}),
        losses.absolute,
    )


def bundled() -> None:
    visits = sm.datasets.randhie.load_pandas()
    X, y = visits.exog, visits.endog
    models = {"scikit-learn": sk.PoissonRegressor(alpha=0, **NEWTON), "glum": Glum(family="poisson", alpha=0)}
    race("RAND HIE, Poisson", X, y, _peers(X, y, models, losses.poisson), losses.poisson)
    affairs = sm.datasets.fair.load_pandas()
    _logistic("Fair's affairs", affairs.exog, 1.0 * (affairs.endog > 0))
    _logistic("breast cancer", *datasets.load_breast_cancer(return_X_y=True), strength=1e-2)
    _squared("diabetes", *datasets.load_diabetes(return_X_y=True, as_frame=True))
    engel = sm.datasets.engel.load_pandas()
    _median("Engel", engel.exog, engel.endog)
    race_classes("digits", *datasets.load_digits(return_X_y=True), strength=1e-2)
    race_classes("iris", *datasets.load_iris(return_X_y=True), strength=1e-2)


def reference() -> None:
    if not os.environ.get("JAXREG_REFERENCE_DATA"):
        return note("housing, diamonds and wine", "not run: JAXREG_REFERENCE_DATA names no folder")
    folder = Path(os.environ["JAXREG_REFERENCE_DATA"])
    homes = pd.read_csv(folder / "housing.csv").dropna().drop(columns="ocean_proximity")
    prices = homes.pop("median_house_value")
    _squared("housing", homes, prices)
    _median("housing", homes, prices)
    _logistic("housing", homes, 1.0 * (prices > 250_000))
    wine = pd.read_csv(folder / "winequality-red.csv", sep=";")
    race_classes("wine quality", wine.drop(columns="quality"), wine["quality"].to_numpy())

    diamonds, formula = (
        pd.read_csv(folder / "diamonds.csv"),
        "price ~ np.log(carat) + depth + cut + color + clarity",
    )

    def objective(fit: Any) -> float:
        mean = fit.predict(diamonds)
        return np.mean(diamonds.price / mean + np.log(mean))

    contest(
        f"diamonds, gamma, a formula with 3 text columns, {len(diamonds):,} rows",
        lambda: jaxreg.fit(formula, diamonds, loss=losses.gamma),
        {"glum": lambda: Glum(family="gamma", alpha=0, formula=formula, drop_first=True).fit(diamonds)},
        objective,
    )


CASES = {"bundled": bundled, "reference": reference}
