"""Put a linear case to jaxreg, in its form and with its solver."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse

import jaxreg
from jaxreg import penalties, solvers
from tests.judge.formulas import FORMULAS
from tests.judge.outcomes import require

SOLVERS = {
    "default": None,
    "newton": solvers.Newton(),
    "closed form": solvers.ClosedForm(),
    "interior point": solvers.InteriorPoint(),
    "descent": solvers.GradientDescent(),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}
FIRST_ORDER = ("descent", "adam", "lbfgs")


def _named(X):
    return {f"c{j}": column for j, column in enumerate(X.T)}


FORMS = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "list": np.ndarray.tolist,
    "float32": lambda X: X.astype(np.float32),
    "integers": lambda X: X.astype(np.int64),
    "masked": np.ma.array,
    "sparse": scipy.sparse.csr_array,
    "jax": jnp.asarray,
    "dict": _named,
    "pandas": lambda X: pd.DataFrame(_named(X)),
    "polars": lambda X: pl.DataFrame(_named(X)),
    "arrow": lambda X: pa.table(_named(X)),
    "formula": _named,
    "stream": np.asarray,
}
"""The forms of `X` for `fit`. A case of the form "solve" goes to `jaxreg.solve` instead."""


class Answer(NamedTuple):
    """What jaxreg claims. For a vector loss, `coef` and `intercept` have a row for each prediction."""

    coef: np.ndarray
    intercept: np.ndarray
    converged: bool
    value: float | None = None
    threshold: float | None = None
    """The one that `huber()` estimated."""


def ask(case):
    """jaxreg's `Answer`, or the `ValueError` with which it refused."""
    try:
        if case.form == "solve":
            found = solved(case)
            return Answer(
                np.array(found.coef, float), np.array(found.intercept, float), bool(found.converged)
            )
        fit = with_warnings_checked(lambda: fitted(case))
    except ValueError as error:
        return error
    threshold = fit.loss.parameters[0] if case.loss == "scaled huber" and fit.loss.parameters else None
    return Answer(fit.coef, np.asarray(fit.intercept), fit.converged, fit.value, threshold)


def with_warnings_checked(call):
    """The result of a call that must warn exactly if it has not converged. It may also warn of rank."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    for warning in caught:
        expected = warning.category in (jaxreg.RankWarning, jaxreg.ConvergenceWarning)
        require(expected, f"an unexpected warning: {warning.message}")
    warned = any(warning.category is jaxreg.ConvergenceWarning for warning in caught)
    require(warned != result.converged, "the warning and `converged` disagree")
    return result


def fitted(case):
    """Fit the case in its form. Its arrays are read-only."""
    X, y, weights, offset = _arrays(case)
    keywords = _keywords(case)
    if case.form == "masked":
        X, y, weights, offset = (_with_first_row_twice(array) for array in (X, y, weights, offset))
        X = np.ma.array(X)
        X[0, 0] = np.ma.masked
        keywords["missing"] = "drop"
    for array in (X, y, weights, offset):
        if array is not None:
            array.flags.writeable = False
    keywords |= {"weights": weights, "offset": offset}
    with jax.enable_x64(case.x64):
        if case.form == "stream":
            cuts = [1, len(y) // 2 + 1]
            batches = list(zip(np.split(X, cuts), np.split(y, cuts), strict=True))
            return jaxreg.fit_batches(lambda: iter(batches), **keywords)
        if case.form == "formula":
            return jaxreg.fit("y ~ " + " + ".join(_named(X)), _named(X) | {"y": y}, **keywords)
        return jaxreg.fit(FORMS[case.form](X), y, **keywords)


def solved(case):
    """By `solve`: in float64 if the case has JAX's 64-bit mode on, and otherwise in float32."""
    X, y, weights, offset = _arrays(case)
    with jax.enable_x64(case.x64):
        return jaxreg.solve(X, y, weights=weights, offset=offset, **_keywords(case))


def _arrays(case):
    """Copies of `X`, `y`, the weights and the offset. Rows that must be ignored hold junk."""
    X, y, weights, offset = (
        None if array is None else array.copy() for array in (case.X, case.y, case.weights, case.offset)
    )
    if weights is not None:
        X[weights == 0] = 1e15
    if FORMULAS[case.loss].targets == "classes":
        y = y.argmax(axis=1)
    return X, y, weights, offset


def _keywords(case):
    keywords = {"loss": FORMULAS[case.loss].loss, "solver": SOLVERS[case.solver], "intercept": case.intercept}
    if case.l1.any():
        keywords["penalty"] = penalties.Penalty(case.l1, case.l2)
    elif case.l2.any():
        keywords["penalty"] = penalties.l2(case.l2)
    if "bounds" in case.traits:
        keywords["bounds"] = (case.low, case.high)
    return keywords


def _with_first_row_twice(array):
    return None if array is None else np.concatenate([array[:1], array])
