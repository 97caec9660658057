"""What `fit_curve` returns."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.errors import RankWarning
from jaxreg.fitting.fit import fit
from jaxreg.fitting.history import History
from jaxreg.fitting.parameters import Unknowns, as_arrays
from jaxreg.fitting.posing import working
from jaxreg.fitting.result import Fit
from jaxreg.inputs import frames
from jaxreg.losses import Loss
from jaxreg.problem.curve import CurveProblem


def model_input(x: Any, dtype: Any) -> Any:
    """`x` as JAX arrays of this dtype. In a container, integers stay integers, since they may be indices."""
    if frames.is_frame(x) and not isinstance(x, dict):
        x = {name: x[name] for name in frames.Sheet(x).names}
    x = as_arrays("x", x)
    if isinstance(x, np.ndarray | jax.Array):
        return jnp.asarray(x, dtype)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, None if leaf.dtype.kind in "iub" else dtype), x)


class SolvedCurve(NamedTuple):
    """The result of `fit_curve` under `jit`, `vmap` or `grad`, a pytree.

    >>> import jaxreg
    >>> slopes = jax.vmap(lambda y: jaxreg.fit_curve(lambda a, x: a * x, [1, 2], y, 1.0))
    >>> solved = slopes(jnp.array([[2.0, 4.0], [3.0, 6.0]]))
    >>> [round(float(slope), 3) for slope in solved.params], solved.converged.tolist()
    ([2.0, 3.0], [True, True])
    """

    params: Any
    """In the structure of the start; NaN where the data or the model is not finite."""
    value: Array
    """The weighted mean loss at `params`."""
    converged: Array
    """Whether the optimality test passed."""
    errors: Any
    """What `stderr` returns; None unless the loss is squared."""

    def stderr(self) -> Any:
        """The classical standard errors, for squared loss.

        >>> import jaxreg
        >>> slopes = jax.vmap(lambda y: jaxreg.fit_curve(lambda a, x: a * x, [1, 2], y, 1.0))
        >>> round(float(slopes(jnp.array([[2.0, 4.0], [4.0, 3.0]])).stderr()[1]), 3)
        1.0
        """
        if self.errors is None:
            raise ValueError("Under jit, vmap or grad there are standard errors for squared loss only.")
        return self.errors


@dataclass(frozen=True, eq=False, repr=False)
class CurveFit:
    """A fitted curve. Its numbers are NumPy float64, and its errors are those of the model linearised there.

    >>> import jaxreg
    >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
    >>> line.params.round(9), line.stderr().round(3), line.predict([10]).round(9)
    (array([1.6, 1.8]), array([0.766, 0.231]), array([19.6]))
    """

    params: Any
    """In the structure of the start; in `history.params` each leaf gains a first axis."""
    value: float
    """The weighted mean loss at `params`."""
    converged: bool
    """Whether the optimality test passed."""
    message: str
    """How the run ended, and what to try if it failed."""
    history: History
    """The accepted steps."""
    model: Callable[[Any, Any], Array]
    """The function that was fitted."""
    unknowns: Unknowns
    """:meta private:"""
    problem: CurveProblem
    """:meta private:"""
    shape: tuple[int, ...]
    """That of `y`."""

    @property
    def loss(self) -> Loss:
        """As it was minimised: for `huber()`, with the estimated threshold in `loss.parameters`."""
        return self.problem.loss

    @property
    def names(self) -> list[str]:
        """The free parameters not on a bound: the rows of `covariance`, `conf_int` and `summary`."""
        return [name for name, inside in zip(self.unknowns.names, self._inside, strict=True) if inside]

    @property
    def residuals(self) -> np.ndarray:
        """Each target less its predicted mean; NaN where the weight is zero."""
        with working():
            curve = self.problem.curve
            misses = np.asarray(curve.targets) - self.loss.mean(self.problem.predict(self._point))
            return np.where(np.asarray(curve.shares) > 0, misses, np.nan).reshape(self.shape)

    def predict(self, x: Any) -> np.ndarray:
        """`model(params, x)`, in float64.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.predict([0, 10]).round(9)
        array([ 1.6, 19.6])
        """
        with working():
            return np.array(self.model(jax.tree.map(jnp.asarray, self.params), model_input(x, jnp.float64)))

    def stderr(self, kind: str | None = None, groups: Any = None) -> Any:
        """Standard errors in the structure of `params`, of the kinds that `Fit.stderr` has.

        A fixed parameter has 0. One that is on a bound, or that the data does not determine, has NaN.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.stderr().round(3)
        array([0.766, 0.231])
        """
        errors = np.full(len(self._point), np.nan)
        if self._inside.any():
            errors[self._inside] = self._linearised.stderr(kind, groups)
        return self.unknowns.params(errors, 0)

    def covariance(self, kind: str | None = None, groups: Any = None) -> np.ndarray:
        """The covariance matrix of the parameters in `names`.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.covariance().round(3).tolist()
        [[0.587, -0.16], [-0.16, 0.053]]
        """
        return self._linearised.covariance(kind, groups)

    def conf_int(self, kind: str | None = None, groups: Any = None, *, level: float = 0.95) -> np.ndarray:
        """A row `(low, high)` for each of `names`.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> line.conf_int(level=0.9)[1].round(2)
        array([1.26, 2.34])
        """
        return self._linearised.conf_int(kind, groups, level=level)

    def summary(self, kind: str | None = None, groups: Any = None, *, level: float = 0.95) -> Any:
        """A table of the parameters in `names`, with their errors and intervals.

        >>> import jaxreg
        >>> line = jaxreg.fit_curve(lambda p, x: p[0] + p[1] * x, [1, 2, 3, 4, 5], [3, 5, 8, 9, 10], [0, 0])
        >>> "params[1]" in str(line.summary())
        True
        """
        return self._linearised.summary(kind, groups, level=level)

    def __repr__(self) -> str:
        layout, state = self.unknowns.layout, "converged" if self.converged else "not converged"
        pairs = [
            f"{name}={value:.6g}" for name, value in zip(layout.names, layout.flat(self.params), strict=True)
        ]
        shown = ", ".join(pairs[:6] + ["..."] * (len(pairs) > 6))
        return f"CurveFit({self.loss}, {np.prod(self.shape)} points, {state}: {shown})"

    @property
    def _point(self) -> np.ndarray:
        return self.unknowns.layout.flat(self.params)[self.unknowns.free]

    @property
    def _inside(self) -> np.ndarray:
        return (self._point > self.unknowns.low) & (self._point < self.unknowns.high)

    @cached_property
    def _linearised(self) -> Fit:
        """The linear fit on the Jacobian's columns, which has the same minimum."""
        if not self.converged:
            raise ValueError(f"Standard errors hold only at a minimum. {self.message}")
        with working(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RankWarning)
            design, y, _, predictions = self.problem.table(self._point)
            design, point, weights = (
                design[self._inside],
                self._point[self._inside],
                self.problem.curve.weights,
            )
            keywords = {"loss": self.loss, "weights": weights, "offset": predictions - point @ design}
            return fit(
                dict(zip(self.names, design, strict=True)),
                y,
                start=point,
                intercept=False,
                distributed=False,
                **keywords,
            )
