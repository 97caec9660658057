"""Run by `test_runtime.py`, in a process of its own, since JAX must not have started."""

import multiprocessing

import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from jaxreg import losses

X = np.linspace(-1, 1, 40)
Y = np.cos(40 * X) > X
NEED_NO_XLA = {
    "squared": lambda: jaxreg.fit(X, Y).stderr(),
    "logistic": lambda: jaxreg.fit(X, Y, loss=losses.logistic).stderr(),
    "own loss": lambda: jaxreg.fit(X, Y, loss=lambda p, y: jnp.cosh(p - y)).params,
}
NEED_XLA = {
    "probit": lambda: jaxreg.fit(X, Y, loss=losses.probit),
    "optax": lambda: jaxreg.fit(X, Y, solver=optax.sgd(0.5)),
    "vector": lambda: jaxreg.fit(X, Y, loss=losses.vector(lambda p, y: (p[0] - y) ** 2, size=1)),
    "feature": lambda: jaxreg.fit(X, Y, features=lambda x: x**3),
    "solve": lambda: jaxreg.solve(X, Y),
    "convexity": lambda: jaxreg.convexity.check(lambda w: w**2, like=0.0),
    "curve": lambda: jaxreg.fit_curve(lambda p, x: p[0] * x, X, Y, np.ones(1)),
    "minimize": lambda: jaxreg.minimize(lambda w: w**2, 1.0),
    "compare": lambda: jaxreg.compare(X, Y),
    "fit's convexity": lambda: jaxreg.fit(X, Y, loss=lambda p, y: jnp.cosh(p - y)).convexity(),
}


def outcome(name):
    try:
        (NEED_NO_XLA | NEED_XLA)[name]()
    except RuntimeError as error:
        return "use spawn" if "spawn" in str(error) else repr(error)
    return "ran"


def in_child(name):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(outcome, (name,)).get(timeout=30)


if __name__ == "__main__":
    assert in_child("probit") == outcome("probit") == "ran"
    for name in NEED_NO_XLA | NEED_XLA:
        print(name, flush=True)
        assert in_child(name) == ("use spawn" if name in NEED_XLA else "ran")
