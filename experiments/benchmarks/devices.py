"""Rows that lie on a device. Run this module with `--help` to choose the device and the size."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, labels, linear, table
from jaxreg import losses

Peers = dict[str, Callable[[], np.ndarray]]


def on_device(platform: str, n: int, d: int) -> None:
    """Beside the installed peers, our own host path and a bare product. All data is resident beforehand."""
    # The peers use one GPU. One CPU device is the host, so several are used where XLA_FLAGS makes them.
    devices = jax.local_devices(backend=platform)[: 1 if platform == "gpu" else None]
    rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), jax.P("rows"))
    X, signal, rng = table(n - n % len(devices), d)
    noisy, classes = signal + rng.standard_t(4, len(X)), labels(signal, rng)
    with jax.enable_x64(True):
        resident = jax.device_put(X, rows)
        for loss, y, rivals in (
            (losses.squared, noisy, _least_squares),
            (losses.logistic, classes, _array_api),
            (losses.quantile(0.9), noisy, lambda *_: {}),
        ):
            work = f"{loss}, {len(X):,} x {d} on {len(devices)} {devices[0].device_kind}"
            ours = partial(jaxreg.fit, resident, jax.device_put(y, rows), loss=loss)
            value = partial(_value, loss, X, y)
            if peers := rivals(X, y, platform):
                for call in peers.values():
                    call()  # A library's first call loads its kernels.
                contest(work, ours, peers, value)
            del peers
            host = partial(jaxreg.fit, X, y, loss=loss, device="cpu")
            contest(work, ours, {"jaxreg on the host": host}, value, own=True)
            if loss.is_squared:
                contest(work, ours, {"a bare X.T @ X": lambda: _gram(resident).block_until_ready()}, own=True)


def _least_squares(X: np.ndarray, y: np.ndarray, platform: str) -> Peers:
    design, peers = np.column_stack([np.ones(len(X)), X]), Peers()
    if find_spec("torch"):
        import torch

        tensors = _tensors(platform, design, y[:, None])
        peers["torch"] = lambda: torch.linalg.lstsq(*tensors).solution.cpu().numpy()
    if find_spec("cupy") and platform == "gpu":
        import cupy

        arrays = cupy.asarray(design), cupy.asarray(y)
        peers["CuPy"] = lambda: cupy.linalg.lstsq(*arrays, rcond=None)[0].get()
    return peers


def _array_api(X: np.ndarray, y: np.ndarray, platform: str) -> Peers:
    if not (find_spec("torch") and find_spec("sklearn")):
        return {}
    import sklearn
    from sklearn.linear_model import LogisticRegression

    tensors = _tensors(platform, X, y)

    def fit() -> np.ndarray:
        with sklearn.config_context(array_api_dispatch=True):
            model = LogisticRegression(C=np.inf, max_iter=1000).fit(*tensors)
        return np.append(model.intercept_.cpu().numpy(), model.coef_.cpu().numpy())

    return {"scikit-learn": fit}


def _tensors(platform: str, *arrays: np.ndarray) -> list[Any]:
    import torch

    return [torch.from_numpy(array).to("cuda" if platform == "gpu" else "cpu") for array in arrays]


@jax.jit
def _gram(x: jax.Array) -> jax.Array:
    return x.T @ x


def _value(loss: losses.Loss, X: np.ndarray, y: np.ndarray, result: Any) -> float:
    return float(loss(linear(result, X)[0], y).mean())


CASES: dict[str, Callable[[], None]] = {}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit rows that lie on a device.")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--columns", type=int, default=100)
    options = parser.parse_args()
    on_device(options.device, options.rows, options.columns)
