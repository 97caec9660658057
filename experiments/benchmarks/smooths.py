"""Four smooths of 20 knots, with their errors, against mgcv; and how often their bands cover.

The curves are Gu and Wahba's (1991): an arch, an exponential, two peaks, and nothing.
"""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxreg
from experiments.benchmarks.harness import SelfTimed, contest, labels, note, peak_bytes, timed
from jaxreg import losses

FORMULA = "y ~ s(a, k=20) + s(b, k=20) + s(c, k=20) + s(d, k=20)"
CURVES = {
    "a": lambda x: 2 * np.sin(np.pi * x),
    "b": lambda x: np.exp(2 * x),
    "c": lambda x: 0.2 * x**11 * (10 * (1 - x)) ** 6 + 10 * (10 * x) ** 3 * (1 - x) ** 10,
    "d": np.zeros_like,
}
MODELS: dict[str, tuple[Any, float, Any]] = {
    "gaussian": (losses.squared, 1, lambda linear, rng: rng.normal(linear, 2)),
    "logistic": (losses.logistic, 1 / 3, labels),
    "poisson": (losses.poisson, 1 / 6, lambda linear, rng: rng.poisson(np.exp(linear))),
    "own log-cosh": (
        lambda p, y: jnp.logaddexp((p - y) / 2, (y - p) / 2),
        1,
        lambda linear, rng: linear + 1.5 * rng.standard_t(3, len(linear)),
    ),
}
"""Each has its loss, the factor on the curves, and its targets' noise."""
_COMPARED = 1000  # The rows at which the peer predicts.
_SAMPLES = 100


def _drawn(model: str, n: int, seed: int = 0) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A frame, and each column's true, centred part of the linear prediction."""
    rng, (_, factor, targets) = np.random.default_rng(seed), MODELS[model]
    frame = {name: rng.random(n) for name in CURVES}
    parts = {name: factor * curve(frame[name]) for name, curve in CURVES.items()}
    parts = {name: part - part.mean() for name, part in parts.items()}
    return frame | {"y": targets(sum(parts.values()), rng)}, parts


def _ours(model: str, frame: dict[str, np.ndarray]) -> Any:
    fit = jaxreg.fit(FORMULA, frame, loss=MODELS[model][0])
    fit.stderr()
    return fit


def _mgcv(arguments: list[str], frame: dict[str, np.ndarray], linear: np.ndarray, gaps: list[float]) -> Any:
    """It adds to `gaps` how far its predictions lie from ours, in its standard errors."""
    with tempfile.TemporaryDirectory() as folder:
        np.array(list(frame.values()), np.float64).tofile(Path(folder, "frame"))
        subprocess.run(["Rscript", Path(__file__).parent / "scripts/mgcv.R", *arguments, folder], check=True)
        (seconds,), predictions, errors = np.split(np.fromfile(Path(folder, "result")), [1, 1 + _COMPARED])
    gaps.append(float(np.sqrt(np.mean(((predictions - linear) / errors) ** 2))))
    return SelfTimed(seconds, None)


def race(model: str, n: int, function: str) -> None:
    frame, family = _drawn(model, n)[0], "binomial" if model == "logistic" else model
    work, ours = f"four smooths, {model}, {n:,} rows, with errors", partial(_ours, model, frame)
    linear = ours().predict({name: x[:_COMPARED] for name, x in frame.items()}, scale="linear")
    variants = {function: ["tp", "1"], f"{function}, cubic": ["cr", "1"]}
    if function == "bam":
        variants["bam, cubic, 2 threads"] = ["cr", "2"]
    gaps: list[float] = []
    peers = {
        name: partial(_mgcv, [function, family, *options], frame, linear, gaps)
        for name, options in variants.items()
    }
    contest(work, ours, peers if shutil.which("Rscript") else {})
    if gaps:
        assert max(gaps) < 1, f"{work}: the curves differ from mgcv's by {max(gaps):.2f} standard errors"
        found = f"{gaps[1]:.2f} of its standard error with its cubic basis, {gaps[0]:.2f} with its default"
        note(f"{work}, root mean square distance from mgcv", found)


def growth() -> None:
    for model in ("gaussian", "logistic"):
        few, many = (partial(_ours, model, _drawn(model, n)[0]) for n in (50_000, 500_000))
        found = f"{timed(many)[0] / timed(few)[0]:.1f} times as long; {peak_bytes(many) / 2**20:,.0f} MB"
        note(f"four smooths, {model}, from 50,000 to 500,000 rows", found)


def coverage() -> None:
    """The share of rows at which a 95% band holds the truth: that of the mean, then those of the curves."""
    for model in MODELS:
        shares = []
        for seed in range(_SAMPLES):
            frame, parts = _drawn(model, 400, seed)
            fit = _ours(model, frame)
            bands = [(fit.predict_interval(frame, mean=True), fit.loss.mean(sum(parts.values())))]
            bands += [(fit.smooth_at(name, frame).conf_int(), part) for name, part in parts.items()]
            shares.append([np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) for ends, truth in bands])
        found = ", ".join(f"{share:.1%}" for share in np.mean(shares, axis=0))
        note(f"95% bands of four smooths, {model}, {_SAMPLES} samples of 400 rows", found)


CASES = {
    "gaussian": partial(race, "gaussian", 500_000, "bam"),
    "logistic": partial(race, "logistic", 500_000, "bam"),
    "small": partial(race, "logistic", 2000, "gam"),
    "growth": growth,
    "coverage": coverage,
}
