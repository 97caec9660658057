"""What frames, formulas and features cost, and how fast one row is predicted."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

import jaxreg
from experiments.benchmarks.harness import contest, table
from jaxreg import features


def numeric_frames() -> None:
    """The same fit from each kind of frame. The peer is the array, so 0.77x is a cost of 1.3x."""
    for n, d in [(1_000_000, 20), (100_000, 100), (1000, 10)]:
        X, signal, rng = table(n, d)
        y = signal + rng.standard_normal(n)
        columns = {f"c{j}": X[:, j].copy() for j in range(d)}
        frames = {
            "pandas, one block": pd.DataFrame(columns),
            "pandas, a block per column": pd.DataFrame(columns, copy=False),
            "polars": pl.DataFrame(columns),
            "Arrow": pa.table(columns),
        }
        for name, frame in frames.items():
            array = {"array": lambda X=X, y=y: jaxreg.fit(X, y)}
            contest(
                f"fit {n:,} x {d}, {name}", lambda frame=frame, y=y: jaxreg.fit(frame, y), array, own=True
            )


def one_row() -> None:
    X, y, _ = table(1000, 10)
    frame = pd.DataFrame(X).add_prefix("c")
    for name, data, recipe, steps in [
        ("an array", X, None, []),
        ("a pandas frame", frame, None, []),
        ("an array, quadratic features", X, features.polynomial(2), [PolynomialFeatures(2)]),
    ]:
        model = make_pipeline(*steps, LinearRegression()) if steps else LinearRegression()
        ours, peer, row = jaxreg.fit(data, y, features=recipe), model.fit(data, y), data[:1]
        contest(
            f"predict one row of {name}",
            lambda ours=ours, row=row: ours.predict(row),
            {"scikit-learn": lambda peer=peer, row=row: peer.predict(row)},
        )


def expansions() -> None:
    for n, d, recipe, step in [
        (1_000_000, 1, features.polynomial(9), PolynomialFeatures(9, include_bias=False)),
        (200_000, 10, features.polynomial(2), PolynomialFeatures(2, include_bias=False)),
        (200_000, 5, features.splines(5), SplineTransformer(7, knots="quantile", include_bias=False)),
        (100, 1, features.polynomial(9), PolynomialFeatures(9, include_bias=False)),
    ]:
        rng = np.random.default_rng(0)
        X = rng.uniform(-1, 1, (n, d))
        y = np.sin(3 * X).sum(axis=1) + rng.standard_normal(n)
        contest(
            f"fit {n:,} x {d} with {recipe}",
            lambda X=X, y=y, recipe=recipe: jaxreg.fit(X, y, features=recipe),
            {
                type(model).__name__: partial(make_pipeline(step, model).fit, X, y)
                for model in (LinearRegression(), Ridge(alpha=0, solver="cholesky"))
            },
        )


CASES = {"numeric": numeric_frames, "one_row": one_row, "expansions": expansions}
