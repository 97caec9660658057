"""`Fit`: what `jaxreg.fit` returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.fitting import metrics
from jaxreg.fitting.convexity import convexity_report
from jaxreg.fitting.estimability import beyond_coding, fitted_encoder
from jaxreg.fitting.monomials import reported
from jaxreg.fitting.setup import set_up
from jaxreg.inference import Inference
from jaxreg.inputs import frames, lazy, sources
from jaxreg.inputs.data import Data, read_like
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.missing import Dropped
from jaxreg.losses import Loss
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.rereading import reread
from jaxreg.penalties import l2
from jaxreg.rows import Block
from jaxreg.rows.workspace import working
from jaxreg.saving import Saving, records
from jaxreg.solvers.history import History
from jaxreg.solvers.pipeline import Minimum
from jaxreg.solvers.plan import Plan

if TYPE_CHECKING:
    from jaxreg.convexity.linear_model import ModelReport


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Inference, Saving):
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
    """How the solver ended, in words."""
    history: History
    """The objective and the parameters at each step."""
    loss: Loss
    """As it was minimised: for `huber()`, with the estimated threshold in `loss.parameters`."""
    solver: str
    """The name of the solver that ran."""
    n_rows: int
    """The rows of positive weight, each counted as often as its frequency."""
    gap: float | None
    """For a kinked loss, a duality gap: `value` is at most this far above the least."""
    encoder: Encoder
    """:meta private:"""
    has_offset: bool
    """Whether there was an offset, so that `predict` needs one too."""
    dependent: tuple[str, ...]
    """The columns whose coefficients the objective does not determine."""
    working_params: np.ndarray
    """The parameters of the columns that `encoder` makes. They differ from `params` only for polynomials.

    :meta private:
    """
    basis: np.ndarray | None = None
    """Where they differ, `params = basis @ working_params`.

    :meta private:
    """
    has_weights: bool = False
    """Whether weights were given."""
    target: str = "y"
    """The target's name."""
    formula: str | None = None
    """As it was given, if there was one."""
    dropped: Dropped = field(default_factory=Dropped)
    """The rows that `missing="drop"` left out."""
    n_passes: int | None = None
    """How many times the batches were read; None for data in memory."""
    is_unique: bool = False
    """Whether no columns are dependent, not even the levels of one category.

    :meta private:
    """
    plan: Plan | None = None
    """The strategy that ran; None once the fit has been saved or pickled."""
    problem: LinearProblem | None = None
    """:meta private:"""
    data: Data | None = None
    """Both are None once the fit has been saved or pickled.

    :meta private:
    """
    stored: dict[str, Any] | None = None
    """Then, what inference needs in place of the rows.

    :meta private:
    """

    @classmethod
    def of(cls, minimum: Minimum, data: Data) -> "Fit":
        """:meta private:"""
        problem, solver, solution, _, _ = minimum
        params, working_params, basis, history, dependent = reported(minimum, data)
        convex, source = problem.loss.family.convex, data.source
        found = {True: "the global minimum", False: "a local minimum: the loss is not convex"}
        unsure = "a local minimum, which is global if the loss is convex; see convexity()"
        message = solution.message or f"Converged to {unsure if convex is None else found[convex]}."
        described: dict[str, Any] = {"has_weights": bool(problem.weight != problem.n_rows)}
        if source is not None:
            described = {"has_weights": source.has_weights, "target": source.target}
            described |= {"formula": source.formula and source.formula.text, "dropped": source.dropped}
            message += f" {source.dropped}" if source.dropped else ""
        return cls(
            params,
            float(solution.value),
            solution.converged,
            message,
            history,
            problem.loss,
            type(solver).__name__,
            data.count_cases(problem.n_rows),
            solution.gap,
            fitted_encoder(problem, data),
            data.has_offset,
            tuple(data.encoder.names[j] for j in beyond_coding(problem, data, dependent)),
            working_params,
            basis,
            is_unique=not len(dependent),
            plan=solution.plan,
            problem=problem,
            data=data,
            **described,
        )

    @property
    def has_intercept(self) -> bool:
        """Whether `params` starts with an intercept."""
        return len(self.params) > len(self.encoder.names)

    @property
    def coef(self) -> np.ndarray:
        """`params` without the intercept."""
        return self.params[self.has_intercept :]

    @property
    def intercept(self) -> float:
        """Zero where none was fitted."""
        return float(self.params[0]) if self.has_intercept else 0.0

    @property
    def names(self) -> list[str]:
        """One per entry of `params`."""
        return self.encoder.parameter_names(self.has_intercept)

    @cached_property
    def rank(self) -> int:
        """The number of independent columns, the intercept included. It does not depend on their units."""
        with working():
            return self._live("rank").columns.rank

    def predict(self, X: Any, offset: Any = None, scale: str = "mean") -> np.ndarray:
        """Predictions on the target's scale, such as a probability, or with `scale="linear"` before the link.

        `X` is raw input, as `fit` took it. A frame's columns are matched by name, and `offset` may name one.
        A row in a cell that the fitted rows do not determine, such as an empty one, is refused.

        >>> import jaxreg
        >>> fit = jaxreg.fit({"a": [0, 1, 0], "b": [0, 0, 1]}, [0, 10, 1])
        >>> fit.predict({"b": [0], "a": [5]}).round(9)
        array([50.])
        """
        return metrics.on_scale(self.loss, self.linear(X, offset)[1], scale)

    def linear(self, X: Any, offset: Any = None, params: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """New input as the working columns, and its linear predictions, by this fit or by other `params`.

        :meta private:
        """
        if self.has_offset and offset is None:
            raise ValueError("This fit had an offset, so predict needs one too; pass offset=0 for none.")
        x = self.encoder(X)
        if offset is not None:
            check_aligned({"X": X, "offset": offset})
            sheet = frames.Sheet(X) if frames.is_frame(X) else None
            offset = sources.per_row(sheet, offset, "offset", x.shape[0])
        return x, self.encoder.linear(X, x, self.working_params if params is None else params, offset)

    def score(
        self,
        X: Any,
        y: Any = None,
        metric: Any = "mse",
        *,
        weights: Any = None,
        offset: Any = None,
        missing: str = "raise",
    ) -> float:
        """How well the fit predicts `y`: "mse", "rmse", "mae", "r2", "loss", or a function `(y, predicted)`.

        Where `X` is a frame that holds the target, `y` may be its name or be left out. `(formula, frame)`
        works too, and takes the target from the formula.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3], [3, 5, 7]).score([4, 5], [9, 13], metric="mae")
        1.0
        """
        metrics.check_metric(metric)
        if self.has_offset and offset is None:
            raise ValueError("This fit had an offset, so score needs one too; pass offset=0 for none.")
        if y is None and not frames.is_frame(X):
            raise TypeError("score needs y, unless X is a frame that holds the target.")
        if y is None:
            plain = self.formula is None or self.target in frames.Sheet(X).names
            X, y = (X, self.target) if plain else (f"{self.target} ~ 1", X)
        return self.score_data(read_like(self.encoder, X, y, weights, offset, missing), metric)

    def predict_data(self, data: Data, scale: str = "mean") -> np.ndarray:
        """`predict` for rows that have been read.

        :meta private:
        """
        source = data.resident
        x = self.encoder.matrix(source.inputs)
        self.encoder.refuse_inestimable(x, lambda: source.inputs, source.position)
        return metrics.on_scale(self.loss, lazy.linear(x, self.working_params, data.offset), scale)

    def score_data(self, data: Data, metric: Any = "mse") -> float:
        """`score` for rows that have been read.

        :meta private:
        """
        if metric == "loss" and records.lacks_function(self.loss):
            raise ValueError("This needs your own loss: pass it again, as in jaxreg.load(path, loss=...).")
        linear = self.predict_data(data, "linear")
        with working():
            if not np.isfinite(linear.sum() + data.y.sum()):
                data.check_finite()
            if metric == "loss":
                data.check_targets(Block(linear, data.y), self.loss)
            return metrics.measure(metric, self.loss, linear, data.y, data.weights)

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each fitted row's target less its predicted mean. Rows dropped or of weight zero have none."""

        def misses(block: Block) -> list[np.ndarray]:
            return [block.y - self.loss.mean(problem.scaling.predict(block, point))]

        problem = reread(self._live("residuals"))
        point = problem.scaling.to_inner(self.working_params)
        with working():
            return np.concatenate(problem.rows.own.reduce(misses, merge=list.__add__))

    def convexity(self) -> "ModelReport":
        """Whether the objective is convex and its minimum unique, with the Hessian's spectrum there.

        >>> import jaxreg
        >>> report = jaxreg.fit([1, 2, 3], [3, 5, 8]).convexity()
        >>> report.verdict, report.unique
        ('convex', True)
        """
        problem, expansion = reread(self._live("convexity()")), self.encoder.expansion
        if self.basis is not None and self.data is not None and expansion is not None:
            with working():
                problem.rows.reduce(lambda block: 0)  # This raises if the rows have changed.
                ridge = l2(expansion.mixing.ridge) if expansion.mixing else None
                problem = set_up(self.data.plain(), self.loss, ridge, None, self.has_intercept)
                if expansion.restraint is not None:
                    problem = LinearProblem.with_penalty(problem.columns, self.loss, expansion.restraint)
        return convexity_report(problem, self.params, self.is_unique, self.converged)

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name}={value:.6g}" for name, value in zip(self.names[:6], self.params, strict=False)
        )
        state = "local minimum" if self.loss.family.convex is False else "converged"
        rows = f"{self.n_rows} rows" + f" ({len(self.dropped)} dropped)" * bool(self.dropped)
        state = state if self.converged else "not converged"
        return f"Fit({self.loss}, {rows}, {state}: {shown}{', ...' * (len(self.params) > 6)})"

    def _live(self, wanted: str) -> LinearProblem:
        if self.problem is None:
            raise ValueError(f"A saved or pickled fit drops its rows, and {wanted} needs them. Fit again.")
        return self.problem
