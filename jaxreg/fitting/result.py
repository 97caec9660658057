"""`Fit`: what `jaxreg.fit` returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.fitting.curvature import convexity_report
from jaxreg.fitting.history import History
from jaxreg.fitting.posing import working
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data, Encoder
from jaxreg.losses import Loss
from jaxreg.problem import Problem
from jaxreg.rows import Block, HostRows
from jaxreg.solvers.host.minimum import Minimum


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted linear model. Its numbers are NumPy float64.

    >>> import jaxreg
    >>> fit = jaxreg.fit([1, 2, 3], [3, 5, 7])
    >>> fit.intercept, fit.coef, fit.converged, fit.predict([10])
    (1.0, array([2.]), True, array([21.]))
    """

    params: np.ndarray
    """The intercept, where there is one, then `coef`."""
    value: float
    """The objective at `params`."""
    converged: bool
    """Whether the optimality test passed on all rows."""
    message: str
    history: History
    loss: Loss
    """As it was minimised: for `huber()`, with the estimated threshold in `loss.parameters`."""
    solver: str
    n_rows: int
    """The rows of positive weight."""
    gap: float | None
    """For a kinked loss, a duality gap: `value` is at most this far above the least."""
    encoder: Encoder
    has_offset: bool
    dependent: tuple[str, ...]
    """The columns whose coefficients the objective does not determine."""
    problem: Problem = field(repr=False)

    @classmethod
    def of(cls, minimum: Minimum, data: Data) -> "Fit":
        problem, solver, solution, params, dependent = minimum
        frame, trail, convex = problem.frame, solution.trail, problem.loss.family.convex
        found = {True: "the global minimum", False: "a local minimum: the loss is not convex"}
        unsure = "a local minimum, which is global if the loss is convex; see convexity()"
        return cls(
            params,
            float(solution.value),
            solution.failure is None,
            solution.failure or f"Converged to {unsure if convex is None else found[convex]}.",
            History.of(solution, frame.to_user(trail.point), frame.gradient_to_user(trail.gradient)),
            problem.loss,
            type(solver).__name__,
            problem.n_rows,
            solution.gap,
            data.encoder,
            data.has_offset,
            tuple(data.encoder.names[j] for j in dependent),
            problem,
        )

    @property
    def has_intercept(self) -> bool:
        return len(self.params) > len(self.encoder.names)

    @property
    def coef(self) -> np.ndarray:
        return self.params[self.has_intercept :]

    @property
    def intercept(self) -> float:
        """Zero where none was fitted."""
        return float(self.params[0]) if self.has_intercept else 0.0

    @property
    def names(self) -> list[str]:
        """One per entry of `params`."""
        return ["intercept"] * self.has_intercept + list(self.encoder.names)

    @cached_property
    def rank(self) -> int:
        """The number of independent columns, the intercept included. It does not depend on their units."""
        with working():
            return self.problem.columns.rank

    def predict(self, X: Any, offset: Any = None, scale: str = "mean") -> np.ndarray:
        """Predictions on the target's scale, such as a probability, or with `scale="linear"` before the link."""
        if scale not in ("mean", "linear"):
            raise ValueError(f"scale must be 'mean' or 'linear', not {scale!r}.")
        if self.has_offset and offset is None:
            raise ValueError("This fit had an offset, so predict needs one too; pass offset=0 for none.")
        x = self.encoder(X)
        with np.errstate(all="ignore"):
            linear = x @ self.coef + self.intercept
            if offset is not None:
                linear += offset if np.ndim(offset) == 0 else arrays.vector("offset", offset, len(x))
            if not np.isfinite(linear.sum()):
                arrays.check_finite(
                    HostRows(arrays.block(x, np.zeros(len(x)), None, offset)), self.encoder.names
                )
            mean = self.loss.family.mean
            return linear if mean is None or scale == "linear" else mean(linear)

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each fitted row's target less its predicted mean."""

        def misses(block: Block) -> list[np.ndarray]:
            block, frame = self.problem.frame.prepared(block)
            return [block.y - (self.loss.family.mean or np.asarray)(frame.predict(block, point))]

        point = self.problem.frame.from_user(self.params)
        return np.concatenate(self.problem.rows.reduce(misses, merge=list.__add__))

    def convexity(self) -> Any:
        """Whether the objective is convex and its minimum unique, with the Hessian's spectrum there."""
        return convexity_report(self.problem, self.params, determined=not self.dependent)

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name}={value:.6g}" for name, value in zip(self.names[:6], self.params, strict=False)
        )
        state = (
            "not converged"
            if not self.converged
            else "local minimum"
            if self.loss.family.convex is False
            else "converged"
        )
        return f"Fit({self.loss}, {self.n_rows} rows, {state}: {shown}{', ...' * (len(self.params) > 6)})"
