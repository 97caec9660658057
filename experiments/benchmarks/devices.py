"""Rows that lie on a device. Run this module with `--help` to choose the device and the size."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, linear, table
from jaxreg import losses


def on_device(platform: str, n: int, d: int = 100) -> None:
    """Rows that lie on the device already, beside the peers that are installed."""
    X, signal, rng = table(n, d)
    y, labels, device = (
        signal + rng.standard_t(4, n),
        (signal + rng.logistic(size=n) > 0) * 1.0,
        jax.devices(platform)[0],
    )
    with jax.enable_x64(True):
        resident = jax.device_put(X, device)

    def bare() -> None:
        with jax.enable_x64(True):
            _gram(resident).block_until_ready()

    squared, logistic = _device_peers(np.column_stack([np.ones(n), X]), y, labels, platform)
    for loss, target, peers in (
        (losses.squared, y, squared),
        (losses.logistic, labels, logistic),
        (losses.quantile(0.9), y, {}),
    ):
        host = {"jaxreg on the CPU": partial(jaxreg.fit, X, target, loss=loss, device="cpu")}
        contest(
            f"{loss}, {n:,} x {d} on {device.device_kind}",
            partial(jaxreg.fit, resident, target, loss=loss),
            peers or host,
            partial(_value, loss, X, target),
            (host if peers else {}) | ({"X.T @ X": bare} if loss.is_squared else {}),
        )


def _device_peers(design: np.ndarray, y: np.ndarray, labels: np.ndarray, platform: str) -> tuple[dict, dict]:
    """For squared and for logistic loss. Each has its data on the device before it is timed."""
    squared, logistic = {}, {}
    if find_spec("cupy") and platform == "gpu":
        import cupy

        arrays = cupy.asarray(design), cupy.asarray(y)
        squared["CuPy"] = lambda: cupy.linalg.lstsq(*arrays)[0].get()
    if find_spec("torch"):
        import sklearn
        import torch
        from sklearn.linear_model import LogisticRegression

        place = "cpu" if platform == "cpu" else "cuda"
        whole, x, targets, classes = (
            torch.from_numpy(np.ascontiguousarray(part)).to(place)
            for part in (design, design[:, 1:], y, labels)
        )

        def array_api() -> np.ndarray:
            with sklearn.config_context(array_api_dispatch=True):
                model = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000).fit(x, classes)
            return np.append(model.intercept_.cpu().numpy(), model.coef_.cpu().numpy())

        squared["torch"] = lambda: torch.linalg.lstsq(whole, targets[:, None]).solution.cpu().numpy()
        logistic["scikit-learn"] = array_api
    return squared, logistic


_gram = jax.jit(lambda x: x.T @ x)


def _value(loss: Callable[..., Any], X: np.ndarray, y: np.ndarray, result: Any) -> float:
    with jax.enable_x64(True):
        return float(loss(linear(result, X)[0], y).mean())


CASES: dict[str, Callable[[], None]] = {}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit rows that lie on a device.")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    on_device(options.device, options.rows)
