"""Fits inside JAX programs: many small ones under `vmap`, and the gradient through one."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, table
from jaxreg import losses, penalties


def logistic(count: int = 10_000) -> None:
    from sklearn.linear_model import LogisticRegression

    X, signal, rng = table(count * 200, 5)
    y = (rng.random(len(X)) < 1 / (1 + np.exp(-signal))).astype(float)
    X, y = X.reshape(count, 200, 5), y.reshape(count, 200)
    batch = jax.jit(jax.vmap(lambda X, y: jaxreg.solve(X, y, loss=losses.logistic)))

    def ours() -> np.ndarray:
        with jax.enable_x64(True):
            solved = batch(X, y)
            return np.column_stack([solved.intercept, solved.coef])

    def loop() -> np.ndarray:
        model = LogisticRegression(C=np.inf, solver="newton-cholesky")
        return np.array(
            [np.append(model.fit(*pair).intercept_, model.coef_) for pair in zip(X, y, strict=True)]
        )

    def objective(params: np.ndarray) -> float:
        linear = params[:, :1] + np.einsum("bij,bj->bi", X, params[:, 1:])
        return np.mean(np.logaddexp(0, linear) - y * linear)

    contest(f"{count:,} logistic fits, 200 x 5, under vmap", ours, {"scikit-learn loop": loop}, objective)


def gradient() -> None:
    """The peer is the fit itself, so 0.5x means that the value and gradient take twice the fit's time."""
    X, signal, rng = table(100_000, 50)
    binary, noisy = (
        (signal + rng.logistic(size=len(X)) > 0).astype(float),
        signal + rng.standard_normal(len(X)),
    )
    for loss, penalty, y in (
        (losses.squared, penalties.l2, noisy),
        (losses.logistic, penalties.l2, binary),
        (losses.squared, penalties.l1, noisy),
    ):

        def score(X: jax.Array, y: jax.Array, strength: jax.Array, loss=loss, penalty=penalty) -> jax.Array:  # noqa: ANN001
            return jnp.sum(jaxreg.solve(X, y, loss=loss, penalty=penalty(strength)).coef ** 2)

        with jax.enable_x64(True):
            inputs = jax.device_put((X, y, np.full(50, 0.01)))
            alone, both = jax.jit(score), jax.jit(jax.value_and_grad(score, (0, 1, 2)))
            contest(
                f"fit and gradient in X, y and 50 strengths: {loss}, {penalty.__name__}, 100,000 x 50",
                lambda both=both, inputs=inputs: jax.block_until_ready(both(*inputs)),
                {"the fit alone": lambda alone=alone, inputs=inputs: alone(*inputs).block_until_ready()},
                own=True,
            )


CASES = {"logistic": logistic, "gradient": gradient}
