"""`LinearFit`: what `Fit` and `VectorFit` share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.fitting import metrics
from jaxreg.fitting.base import Result
from jaxreg.fitting.linear.monomials import reported
from jaxreg.fitting.linear.setup import set_up
from jaxreg.fitting.results.convexity import convexity_report
from jaxreg.fitting.results.estimability import beyond_coding, fitted_encoder
from jaxreg.inputs import arrays, frames, lazy, sources
from jaxreg.inputs.data import Data, read_like
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.missing import Dropped
from jaxreg.inputs.naming import ColumnNames
from jaxreg.inputs.smooths import ridges_called
from jaxreg.losses import Loss
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.rereading import reread
from jaxreg.objectives.smoothed import SmoothedProblem, SmoothTerm
from jaxreg.penalties import l2
from jaxreg.rows import Block
from jaxreg.rows.workspace import working
from jaxreg.saving import Saving, records
from jaxreg.solvers.certify.kkt import multipliers
from jaxreg.solvers.pipeline import Minimum
from jaxreg.solvers.plan import Plan

if TYPE_CHECKING:
    from jaxreg.convexity.linear_model import ModelReport

FOUND = {
    True: "the global minimum",
    False: "a local minimum: the loss is not convex",
    None: "a local minimum, which is global if the loss is convex",
}
"""By whether the loss is known to be convex."""
_UNDER_A_NONCONVEX_PENALTY = "a local minimum: the penalty is not convex, or not known to be"


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(Result, Saving):
    """A fitted linear model. With several predictors, `params` has a row for each."""

    params: np.ndarray
    loss: Loss
    """As it was minimised: with an estimated threshold or alpha in `loss.parameters`."""
    solver: str
    """The name of the solver that ran."""
    n_rows: int
    """The rows of positive weight, each counted as often as its frequency."""
    gap: float | None
    """For a kinked loss, a duality gap: `value` is at most this far above the least."""
    encoder: Encoder
    """:meta private:"""
    has_offset: bool
    """Whether `offset=` was given, so that `predict` needs it too. A formula's own is remembered."""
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
    is_penalty_convex: bool = True
    """Whether it is known to be.

    :meta private:
    """
    multipliers: tuple[np.ndarray, ...] = ()
    """For each constraint, its rows' Lagrange multipliers: how fast `value` falls as a row's limit rises.

    So one is positive at an upper limit, negative at a lower one, and zero between them.
    """
    smooths: dict[str, SmoothTerm] = field(default_factory=dict)
    """By name, the `edf` of each smooth and random effect, and the latter's standard `deviation`."""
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
    def of(cls, minimum: Minimum, data: Data, **own_fields: Any) -> Self:
        """:meta private:"""
        problem, solver, solution, _, _ = minimum
        params, working_params, basis, history, dependent = reported(minimum, data)
        source, message = data.source, solution.message or f"Converged to {cls._found(problem)}."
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
            is_penalty_convex=problem.penalty.is_convex,
            multipliers=multipliers(problem, solution),
            smooths=problem.terms if isinstance(problem, SmoothedProblem) else {},
            plan=solution.plan,
            problem=problem,
            data=data,
            **described,
            **own_fields,
        )

    @staticmethod
    def _found(problem: LinearProblem) -> str:
        """What is known of a minimum of this problem."""
        if problem.loss.is_firth:
            return "a local minimum: Firth's correction is not always convex"
        convex = problem.loss.family.convex
        found = FOUND[convex] if problem.penalty.is_convex else _UNDER_A_NONCONVEX_PENALTY
        return found + "; see convexity()" * (convex is None and not problem.loss.has_layout)

    def convexity(self) -> "ModelReport":
        """Whether the objective is convex and its minimum unique, with the Hessian's spectrum there.

        >>> import jaxreg
        >>> report = jaxreg.fit([1, 2, 3], [3, 5, 8]).convexity()
        >>> report.verdict, report.unique
        ('convex', True)
        """
        self.loss.refuse_if_only_for_fit("convexity()")
        problem, expansion = reread(self._live("convexity()")), self.encoder.expansion
        if self.basis is not None and self.data is not None and expansion is not None:
            with working():
                problem.rows.reduce(lambda block: 0)  # This raises if the rows have changed.
                ridge = l2(expansion.mixing.ridge) if expansion.mixing else None
                problem = set_up(self.data.plain(), self.loss, ridge, None, self.has_intercept)
                if expansion.restraint is not None:
                    problem = LinearProblem.with_penalty(problem.columns, self.loss, expansion.restraint)
        return convexity_report(problem, self.params, self.is_unique, self.converged)

    @property
    def has_intercept(self) -> bool:
        """Whether `params` starts with an intercept."""
        return self.params.shape[-1] > len(self.encoder.names)

    @property
    def coef(self) -> np.ndarray:
        """`params` without the intercept."""
        return self.params[..., self.has_intercept :]

    @property
    def is_coef(self) -> np.ndarray:
        """Which of `params` are no intercepts.

        :meta private:
        """
        return np.broadcast_to(np.arange(self.params.shape[-1]) >= self.has_intercept, self.params.shape)

    def by_predictor(self, params: np.ndarray) -> np.ndarray:
        """Parameters like its own, with a row for each predictor and an entry for each column.

        :meta private:
        """
        return np.atleast_2d(params)

    @property
    def names(self) -> list[str]:
        """One for each entry along the last axis of `params`."""
        return self.encoder.parameter_names(self.has_intercept)

    def __getitem__(self, name: str) -> Any:
        """The parameter with this name, or an array of a term's. Several predictors add a first axis."""
        if not isinstance(name, str):
            raise TypeError(f"A fit is indexed by the name of a column or a term, not by {name!r}.")
        if name in self.names:
            return self.params[..., self.names.index(name)][()]
        try:
            return self.coef[..., ColumnNames(self.encoder).columns_of(name)]
        except ValueError as error:
            if found := ridges_called(self.encoder.design, name):
                return self.coef[np.concatenate([ridge.columns for ridge in found])]
            raise KeyError(str(error)) from None

    @property
    def flat_names(self) -> list[str]:
        """One for each entry of `params.ravel()`.

        :meta private:
        """
        return self.names

    @cached_property
    def rank(self) -> int:
        """The number of independent columns, the intercept included. It does not depend on their units."""
        with working():
            return self._live("rank").rank

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each fitted row's target less its predicted mean. Rows dropped or of weight zero have none."""

        def of_block(block: Block) -> list[np.ndarray]:
            return [metrics.residuals(self.loss, problem.scaling.predict(block, point).T, block.y)]

        problem = reread(self._live("residuals"))
        point = problem.scaling.to_inner(self.working_params)
        with working():
            return np.concatenate(problem.rows.own.reduce(of_block, merge=list.__add__))

    def score(
        self,
        X: Any,
        y: Any = None,
        metric: Any = None,
        *,
        weights: Any = None,
        frequencies: Any = None,
        offset: Any = None,
        missing: str = "raise",
    ) -> float:
        """How well the fit predicts `y`, by a named metric or by a function `(y, predicted)`.

        The names are "mse", the default, "rmse", "mae", "r2" and "loss". Under a vector loss they are "loss",
        the default, and "accuracy", and a function gets each label as its place in `classes`.
        Where `X` is a frame that holds the target, `y` may be its name or be left out. `(formula, frame)`
        works too, and takes the target from the formula.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3], [3, 5, 7]).score([4, 5], [9, 13], metric="mae")
        1.0
        """
        metric = metrics.default_metric(self.loss) if metric is None else metric
        metrics.check_metric(metric, self.loss)
        self._require_offset(offset, "score")
        if y is None and not frames.is_frame(X):
            raise TypeError("score needs y, unless X is a frame that holds the target.")
        if y is None:
            is_column = self.formula is None or self.target in frames.Sheet(X).names
            X, y = (X, self.target) if is_column else (f"{self.target} ~ 1", X)
        data = self._read(X, y, weights=weights, frequencies=frequencies, offset=offset, missing=missing)
        return self.score_data(data, metric)

    def linear(self, X: Any, offset: Any = None, params: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """New input as the working columns, and its linear predictions, by this fit or by other `params`.

        :meta private:
        """
        self._require_offset(offset, "predict")
        x = self.encoder(X)
        if offset is not None:
            check_aligned({"X": X, "offset": offset})
            sheet = frames.Sheet(X) if frames.is_frame(X) else None
            offset = sources.per_row(sheet, offset, "offset", x.shape[0])
            self._check_offset(offset)
        own, offset = self._factors(offset, x.shape[0])
        return x, self.encoder.linear(X, x, own if params is None else params, offset)

    def predict_data(self, data: Data, scale: str = "mean") -> np.ndarray:
        """`predict` for rows that have been read.

        :meta private:
        """
        source = data.resident
        if data.offset is not None:
            self._check_offset(data.offset)
        x = self.encoder.matrix(source.inputs)
        self.encoder.refuse_inestimable(x, lambda: source.inputs, source.position)
        return metrics.on_scale(self.loss, lazy.linear(x, *self._factors(data.offset, x.shape[0])), scale)

    def score_data(self, data: Data, metric: Any = None) -> float:
        """`score` for rows that have been read.

        :meta private:
        """
        metric = metrics.default_metric(self.loss) if metric is None else metric
        if metric == "loss" and records.lacks_function(self.loss):
            raise ValueError("This needs your own loss: pass it again, as in jaxreg.load(path, loss=...).")
        linear, y = self.predict_data(data, "linear"), self._targets(data)
        with working():
            if not np.isfinite(linear.sum() + y.sum()):
                data.check_finite()
            loss = self.loss
            if metric == "loss":
                data.check_targets(Block(linear, y), loss)
                loss = self._loss_for(y)
            return metrics.measure(metric, loss, linear, y, data.weights)

    @property
    def _state(self) -> str:
        """How the fit ended, for `repr`."""
        if not self.converged:
            return "not converged"
        is_local = self.loss.family.convex is False or not self.is_penalty_convex
        return "local minimum" if is_local else "converged"

    def _read(self, X: Any, y: Any, **reading: Any) -> Data:
        return read_like(self.encoder, X, y, **reading)

    def _loss_for(self, y: np.ndarray) -> Loss:
        """The loss, ready for targets like these. A loaded fit may hold a function that is not yet traced."""
        return self.loss

    def _targets(self, data: Data) -> np.ndarray:
        """The targets of other rows, as the loss takes them."""
        return data.y

    def _factors(self, offset: np.ndarray | None, n_rows: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The working parameters and an offset, as `lazy.linear` takes them."""
        return self.working_params.T, offset

    def _check_offset(self, offset: np.ndarray) -> None:
        """One column of zeros stands for none, whatever the number of predictors."""
        if offset.ndim > 1 or (self.loss.is_vector and offset.any()):
            arrays.check_offset_shape(offset, self.params.shape[:-1])

    def _require_offset(self, offset: Any, method: str) -> None:
        if self.has_offset and offset is None:
            raise ValueError(f"This fit had an offset, so {method} needs one too; pass offset=0 for none.")

    def _live(self, wanted: str) -> LinearProblem:
        if self.problem is None:
            raise ValueError(f"A saved or pickled fit drops its rows, and {wanted} needs them. Fit again.")
        return self.problem
