"""Autodiff gives the textbook gradients and Hessians to rounding, which finite differences never do."""

from typing import Any

import jax
import numpy as np

import jaxreg
from experiments.display import panels, shown


def run() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X, y, A = rng.standard_normal((50, 4)), rng.standard_normal(50), rng.standard_normal((4, 4))
    a, w = rng.standard_normal((2, 4))
    mse = jaxreg.objective(X, y, intercept=False)
    textbook = {
        "affine: a'w + b": (lambda v: a @ v + 3, a, np.zeros((4, 4))),
        "quadratic: w'Aw": (lambda v: v @ A @ v, (A + A.T) @ w, A + A.T),
        "MSE: |Xw - y|^2 / 2n": (mse, X.T @ (X @ w - y) / 50, X.T @ X / 50),
    }
    rows, steps = {}, np.logspace(-14, 0, 57)
    with jax.enable_x64(True):
        for name, (f, gradient, hessian) in textbook.items():
            found = np.asarray(jax.jit(jax.grad(f))(w)), np.asarray(jax.jit(jax.hessian(f))(w))
            errors = np.abs(found[0] - gradient).max(), np.abs(found[1] - hessian).max()
            rows[name] = dict(zip(("gradient error", "Hessian error"), errors, strict=True))
        moved = np.asarray(jax.jit(jax.vmap(jax.vmap(mse)))(w + steps[:, None, None] * np.eye(4)))
        differences = np.abs((moved - float(mse(w))) / steps[:, None] - gradient).max(axis=1)
    table = shown(rows)
    print(f"\nThe best forward difference of the MSE is off by {differences.min():.1e}.")

    figure, (left, right) = panels(2)
    left.axline((0, 0), slope=1, color="0.6", linewidth=1)
    left.plot(hessian.ravel(), found[1].ravel(), "o", label="Hessian entries")
    left.plot(gradient, found[0], "s", label="gradient entries")
    left.set(title="The MSE's derivatives", xlabel="textbook formula", ylabel="autodiff")
    right.loglog(steps, differences, label="forward differences")
    right.axhline(max(errors[0], 1e-17), color="C1", label="autodiff")
    right.set(title="Error in the MSE's gradient", xlabel="difference step", ylabel="largest error")
    left.legend()
    right.legend()
    return (table, differences.min()), figure
