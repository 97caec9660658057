"""Absorbed effects of workers, firms and years, with clustered errors, against fixest and pyfixest."""

import importlib.util
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxreg
from experiments.benchmarks.external import Peers
from experiments.benchmarks.harness import SelfTimed, contest, milliseconds, note, peak_bytes, timed
from jaxreg import losses

FORMULA = "y ~ a + b + c + d | worker + firm + year"
WORKERS, YEARS, WORKERS_PER_FIRM = 100_000, 10, 20
PATIENCE = 35
"""In seconds. A peer that takes longer is stopped, and its row gives a lower bound."""
_STARTING = 3  # The seconds that R is given to start and to read the rows.
_FEW_WORKERS = 2000  # Where the peer was stopped, the answers are compared on so many.
_LOSSES = {"feols": losses.squared, "fepois": losses.poisson}
_MOVES = {"freely": "move freely", "seldom": "seldom move", "nearby": "seldom move, and only to firms nearby"}


def panel(moves: str, estimator: str, n_workers: int = WORKERS) -> pd.DataFrame:
    """Workers draw a firm anew each year, or in 2% of years: any firm, or one `nearby`."""
    rng, n_firms, shape = np.random.default_rng(0), n_workers // WORKERS_PER_FIRM, (n_workers, YEARS)
    firm = rng.integers(n_firms, size=shape)
    if moves != "freely":
        reach = 10 if moves == "nearby" else n_firms
        steps = rng.integers(-reach, reach + 1, shape) * (rng.random(shape) < 0.02)
        firm = (firm[:, :1] + steps.cumsum(axis=1)) % n_firms
    worker, year = np.indices(shape)
    effects = (rng.normal(size=n_workers)[worker] + rng.normal(size=n_firms)[firm] + year / YEARS).ravel() / 2
    X = rng.normal(size=(len(effects), 4)) + effects[:, None] / 2
    signal = X @ [0.3, -0.2, 0.1, 0.0] + effects
    y = rng.normal(signal) if estimator == "feols" else rng.poisson(np.exp(signal))
    labels = {"worker": worker.ravel(), "firm": firm.ravel(), "year": year.ravel()}
    return pd.DataFrame({"y": y, **dict(zip("abcd", X.T, strict=True)), **labels})


def _ours(frame: pd.DataFrame, estimator: str) -> np.ndarray:
    fit = jaxreg.fit(FORMULA, frame, loss=_LOSSES[estimator], progress=False)
    return np.append(fit.params, fit.stderr(groups="worker"))


def _pyfixest(frame: pd.DataFrame, estimator: str) -> np.ndarray:
    import pyfixest

    fit = getattr(pyfixest, estimator)(FORMULA, frame, vcov={"CRV1": "worker"})
    return np.append(fit.coef(), fit.se())


def _fixest(frame: pd.DataFrame, estimator: str) -> SelfTimed:
    with tempfile.TemporaryDirectory() as folder:
        for name, values in frame.items():
            values.to_numpy(np.float64).tofile(Path(folder, str(name)))
        command = ["Rscript", str(Path(__file__).parent / "scripts/fixest.R"), estimator, folder]
        try:
            subprocess.run(command, check=True, timeout=PATIENCE + _STARTING)
        except subprocess.TimeoutExpired:
            return SelfTimed(PATIENCE, None)
        result = np.fromfile(Path(folder, "result"))
    return SelfTimed(result[0], result[1:])


def race(moves: str, estimator: str) -> None:
    frame = panel(moves, estimator)
    work = f"{_LOSSES[estimator]} loss, {len(frame):,} rows, workers who {_MOVES[moves]}"
    ours, peers = partial(_ours, frame, estimator), Peers()
    if shutil.which("Rscript"):
        found = _fixest(frame, estimator)
        peers["fixest" if found.result is not None else "fixest, stopped after"] = lambda: found
        compared = frame if found.result is not None else panel(moves, estimator, _FEW_WORKERS)
        theirs = found if found.result is not None else _fixest(compared, estimator)
        gap = abs(theirs.result / _ours(compared, estimator) - 1).reshape(2, -1).max(axis=1)
        finding = f"on {len(compared):,} rows, slopes differ by {gap[0]:.0e}, and errors by {gap[1]:.0e}"
        note(f"{work}, against fixest", finding)
        assert gap.max() < 1e-4, f"{work}: the answers differ"
    # It cannot be stopped, and takes minutes where workers seldom move.
    if moves == "freely" and importlib.util.find_spec("pyfixest"):
        peers["pyfixest"] = partial(_pyfixest, frame, estimator)
    contest(f"{work}, with errors", ours, peers)


def growth() -> None:
    for moves, how in _MOVES.items():
        calls = [
            partial(_ours, panel(moves, "feols", count), "feols")
            for count in (WORKERS // 4, WORKERS * 10 // 4)
        ]
        small, large = (timed(call)[0] for call in calls)
        memory = np.divide(*map(peak_bytes, calls[::-1]))
        note(
            f"Ten times the rows and levels, workers who {how}",
            f"{milliseconds(small)} to {milliseconds(large)} ms, {large / small:.1f}x; memory {memory:.1f}x",
        )


CASES = {f"{name}_{moves}": partial(race, moves, name) for name in _LOSSES for moves in ("freely", "seldom")}
CASES |= {"feols_nearby": partial(race, "nearby", "feols"), "growth": growth}
