"""Peers that run in a process of their own: R's, and adelie, which needs older NumPy and JAX.

R runs where `Rscript` is on the path, and adelie where `JAXREG_ADELIE_PYTHON` names a Python that has
it. Each times its own call, so starting the process and reading the data do not count.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from experiments.benchmarks.harness import SelfTimed, note

_SCRIPTS = Path(__file__).parent / "scripts"
Peers = dict[str, Callable[[], SelfTimed]]


class PeerPath(NamedTuple):
    """The fits to all rows. A peer may stop before the last strength."""

    intercepts: np.ndarray
    coefs: np.ndarray
    """By strength, then class if the family is multinomial, then column."""

    @property
    def params(self) -> np.ndarray:
        """Those of the first strength, with the intercept first."""
        return np.append(self.intercepts[0], self.coefs[0])


def glmnet(
    family: str, X: Any, y: np.ndarray, strengths: Any, folds: Sequence[Any] | None = None, options: str = ""
) -> Peers:
    """`glmnet`, or with `folds` `cv.glmnet`, as peers for `contest`; none, and a note, where R is absent.

    `options` are further arguments in R, such as "alpha = 0.5". By default glmnet standardises the columns.
    """
    if (rscript := shutil.which("Rscript")) is None:
        note("glmnet", "not run: Rscript is not on the path")
        return {}
    command = [rscript, str(_SCRIPTS / "glmnet.R"), family, options]
    return {"glmnet" if folds is None else "cv.glmnet": partial(_run, command, X, y, strengths, folds)}


def r_model(model: str, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> Peers:
    """One of the models in `models.R` with its standard errors, as a peer that gives the parameters."""
    arrays = {"x": X.T, "y": y.T, "weights": np.ones(len(y)) if weights is None else weights}
    return _in_r("R", "models.R", model, arrays)


def quantreg(level: float, X: np.ndarray, y: np.ndarray) -> Peers:
    return _in_r("quantreg", "quantreg.R", str(level), {"x": X.T, "y": y})


def _in_r(name: str, script: str, argument: str, arrays: dict[str, Any]) -> Peers:
    """A script whose result is its time and then the parameters."""
    if (rscript := shutil.which("Rscript")) is None:
        note(name, "not run: Rscript is not on the path")
        return {}

    def run() -> SelfTimed:
        (result,) = _exchange([rscript, str(_SCRIPTS / script), argument], arrays, ["result"])
        return SelfTimed(result[0], result[1:])

    return {name: run}


def adelie(
    family: str,
    X: Any,
    y: np.ndarray,
    strengths: Any,
    folds: Sequence[Any] | None = None,
    group_size: int = 1,
) -> Peers:
    """Likewise for adelie's group lasso on runs of `group_size` columns, which it does not standardise."""
    if not (python := os.environ.get("JAXREG_ADELIE_PYTHON")):
        note("adelie", "not run: JAXREG_ADELIE_PYTHON names no Python")
        return {}
    command = [python, str(_SCRIPTS / "adelie_path.py"), family, str(group_size)]
    return {"adelie": partial(_run, command, X, y, strengths, folds)}


def _run(command: list[str], X: Any, y: np.ndarray, strengths: Any, folds: Sequence[Any] | None) -> SelfTimed:
    strengths = np.atleast_1d(strengths)
    arrays = {"shape": X.shape, "y": y, "strengths": strengths, "folds": _fold_numbers(folds, len(y))}
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csc_array(X)
        arrays |= {"x": X.data, "indices": X.indices, "indptr": X.indptr}
    else:
        arrays["x"] = X.T
    seconds, intercepts, coefs = _exchange(command, arrays, ["seconds", "a0", "beta"])
    classes = (len(np.unique(y)),) if "multinomial" in command else ()
    return SelfTimed(
        seconds[0], PeerPath(intercepts.reshape(-1, *classes), coefs.reshape(-1, *classes, X.shape[1]))
    )


def _exchange(command: list[str], arrays: dict[str, Any], results: Sequence[str]) -> list[np.ndarray]:
    """Arrays pass both ways as files of bare float64, in a folder that is the script's last argument."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            np.ascontiguousarray(values, np.float64).tofile(Path(folder, name))
        subprocess.run([*command, folder], check=True)
        return [np.fromfile(Path(folder, name)) for name in results]


def _fold_numbers(folds: Sequence[Any] | None, n_rows: int) -> np.ndarray:
    """The fold, from 1, that holds out each row; zeros without folds."""
    numbers = np.zeros(n_rows)
    for number, (_, held_out) in enumerate(folds or (), 1):
        numbers[held_out] = number
    return numbers
