"""What has been worked out about one fit: computed when first asked for, then kept, and saved with it."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from jaxreg.errors import listed, warn
from jaxreg.inference import families, sandwich
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.bread.predictors import VectorOptimum
from jaxreg.inference.bread.ragged import RaggedOptimum, RaggedSpan
from jaxreg.inference.coordinates import Span
from jaxreg.inference.covariance import Covariance, NoErrorsError, checked_kind
from jaxreg.inference.diagnostics.goodness import Goodness, goodness
from jaxreg.inference.meat.dependence import Dependence
from jaxreg.inference.meat.relations import clusters_of, kept_name, series_of, ways_of
from jaxreg.inference.predictions.weighting import NOISE_SCORES, Weighting, noise_quantiles
from jaxreg.inference.random_effects import with_random_effects
from jaxreg.inference.smooths import SmoothedOptimum
from jaxreg.losses import Loss
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.objectives.rereading import ChangedRowsError
from jaxreg.objectives.smoothed import SmoothedProblem
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import sparse_safe
from jaxreg.rows.workspace import working

T = TypeVar("T")
_MOST_OF_VECTOR = 5000  # Several matrices over all predictors' parameters are held at once, of 200 MB each.
_STORED = 2500  # The covariance of this many parameters makes a file of about 100 MB.
_ON_BOUND = 1e-9  # Relative to a parameter: the solvers' tolerance.
_ZERO = 1e-12  # Relative to the largest coefficient: a bound at zero is met to rounding.
_TOO_MANY = f"Past {_STORED:,} parameters, errors are stored only if they were computed before saving."
_LOST = "The data had changed since the fit, which keeps no copy: save before you change it, or fit a copy."
_WANTED = {
    "span": "standard errors",
    "goodness": "measures of fit",
    "noise": "prediction intervals",
    "weighting": "prediction intervals",
}
FIRTH_IS_CLASSICAL = (
    "Firth's correction has only classical errors and profiles. Separated rows all agree, so errors that are "
    "taken from their spread would be far too small."
)


def _default_kind_of_version_1(loss: Loss) -> str:
    """A file of that version does not name the default among the errors that it holds."""
    if families.distribution(loss):
        return "classical"
    return "HC1" if loss.slopes is None else "HC0"


class Analysis:
    """Results by name. For a saved fit they come from its record, and no more can be added."""

    optimum_type: Callable[..., Optimum] = Optimum

    def __init__(self, fit: Any, has_sigma: bool = False) -> None:
        self.has_sigma = has_sigma if fit.stored is None else fit.stored.get("has_sigma", False)
        """Whether the weights are the inverses of the targets' known variances, under squared loss."""
        self.loss, self.data, self.n_rows, self.weighted = fit.loss, fit.data, fit.n_rows, fit.has_weights
        self.size, self._results = fit.params.size, {}
        self._optimum: Optimum | None = None
        rank = min(self.size, fit.n_rows * fit.loss.n_predictors)
        self.is_large = fit.problem is not None and self.size * rank > _STORED**2
        """Whether a square matrix is too costly to make only for the sake of storing the fit."""
        if fit.problem is None:
            self.refusal, self.penalized = fit.stored["refusal"], fit.stored["penalised"]
            self.default_kind = fit.stored.get("default") or _default_kind_of_version_1(fit.loss)
            self._results = _read(fit)
            return
        if isinstance(fit.problem, SmoothedProblem):
            self._optimum, self.refusal, self.penalized = SmoothedOptimum(fit), None, True
            return
        if fit.loss.is_vector:
            self._optimum = RaggedOptimum(fit) if fit.loss.has_layout else VectorOptimum(fit)
        else:
            self._optimum = self.optimum_type(fit, has_sigma)
        restraint = fit.encoder.expansion and fit.encoder.expansion.restraint
        penalty, point = (restraint, fit.params) if restraint else (fit.problem.penalty, self._optimum.point)
        self.refusal = _refusal(penalty, point, fit.flat_names, fit.is_coef.ravel(), exact=bool(restraint))
        """Why no kind of standard error is valid, if so."""
        if fit.loss.is_vector:
            self.refusal = self.refusal or _vector_refusal(fit.loss, penalty)
        self.penalized = bool(penalty.penalized.any())

    @cached_property
    def default_kind(self) -> str:
        """Classical errors need the targets to vary as the loss says; the sandwich needs only a minimum.

        Counts seldom vary as their loss says, and weights may be of any kind.
        """
        loss, likelihood = self.loss, families.distribution(self.loss)
        if loss.is_firth:
            return "classical"
        if self.weighted:
            return "classical" if self.has_sigma else "sandwich"
        if isinstance(loss, Likelihood):
            is_classical = not loss.is_of_counts
        elif loss.is_vector:
            is_classical = loss.is_multinomial and self._has_single_trials()
        else:
            is_classical = likelihood is not None and (likelihood.dispersed or loss.is_binary)
        return "classical" if is_classical else "sandwich"

    def computed(self, wanted: str, compute: Callable[[Optimum], T]) -> T:
        """Something that needs the rows."""
        if self._optimum is None:
            raise ValueError(
                f"A saved or pickled fit has no rows, and they are needed for {wanted}. Fit again; "
                "standard errors that are computed before saving are kept."
            )
        with working(self._optimum.problem.size):
            return compute(self._optimum)

    def covariance(
        self,
        kind: Any = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
        for_tests: bool = True,
    ) -> Covariance:
        """One that is kept, and so may be saved, serves tests and intervals even if it is not `for_tests`."""
        kind = checked_kind(kind, groups, times, lags) or self.default_kind
        if self.refusal:
            raise NoErrorsError(self.refusal)
        if self.loss.is_vector and kind in ("HC2", "HC3"):
            raise ValueError(
                f"{self.loss} loss has no {kind} errors. kind='sandwich' allows for leverage too."
            )
        if self.loss.is_firth and kind != "classical":
            raise NoErrorsError(FIRTH_IS_CLASSICAL)
        is_likelihood = self.loss.is_vector or families.distribution(self.loss)
        if kind == "classical" and self.weighted and not is_likelihood:
            raise ValueError(f"With weights, {self.loss} loss has no classical errors; leave kind out.")
        ways = ways_of(groups, self.n_rows if self._optimum is None else self._optimum.problem.n_rows)

        def compute(optimum: Optimum, for_tests: bool = True) -> Covariance:
            if self.loss.is_vector and self.size > _MOST_OF_VECTOR:
                raise NoErrorsError(
                    f"Standard errors of {self.loss} loss take up to {_MOST_OF_VECTOR:,} parameters."
                )
            related: Dependence | None
            if kind == "HAC":
                related = series_of(optimum, self.data, times, lags)
            else:
                related = clusters_of(self.data, ways)
            return self._covariance(optimum, kind, related, for_tests)

        if name := kept_name(kind, ways, times, lags):
            return self._kept(name, compute)
        return self.computed(f"{'clustered' if ways else kind} errors", partial(compute, for_tests=for_tests))

    @property
    def span(self) -> Span | RaggedSpan:
        def compute(optimum: Optimum) -> Span | RaggedSpan:
            problem = optimum.problem
            return RaggedSpan.of(problem) if isinstance(problem, RaggedProblem) else Span.of(problem)

        return self._kept("span", compute)

    @property
    def goodness(self) -> Goodness:
        def compute(optimum: Optimum) -> Goodness:
            if isinstance(optimum, SmoothedOptimum):
                return goodness(optimum, optimum.problem.edf, self.weighted)
            free = not (self.penalized or self.refusal)
            return goodness(optimum, optimum.problem.rank if free else None, self.weighted)

        return self._kept("goodness", compute)

    @property
    def noise(self) -> np.ndarray:
        """The quantiles of a new residual, at `NOISE_SCORES`."""

        def compute(optimum: Optimum) -> np.ndarray:
            sample = optimum.sample()
            return noise_quantiles(optimum.residuals(sample), sample.weights)

        return self._kept("noise", compute)

    @property
    def weighting(self) -> Weighting | None:
        """None without weights, where they say nothing of a target's noise, and in a file of version 1."""
        has_noise = families.is_robust(self.loss) or (
            families.distribution(self.loss) and not self.loss.is_binary
        )
        if not (self.weighted and has_noise):
            return None
        if self._optimum is None and "weighting" not in self._results:
            return None
        return self._kept("weighting", lambda optimum: Weighting.of(optimum, self.data.weights_column))

    def record(self) -> dict[str, Any]:
        """Everything so far and what the default methods need, as JSON."""
        default, lost, absent = f"{self.default_kind} errors", [], {}
        needs: dict[str, Callable[[], Any]] = {"goodness": lambda: self.goodness}
        if self.is_large and not self.refusal and default not in self._results:
            absent[default] = _TOO_MANY
        elif not self.refusal:
            # Without a covariance the span is of no use, and on wide data it is huge.
            needs[default] = self._compute_defaults
        for name, need in needs.items() if self._optimum is not None else ():
            try:
                need()
            except NoErrorsError:
                pass
            except ChangedRowsError:
                lost.append(name)
        if lost:
            wanted = " and ".join(_WANTED.get(name, name) for name in lost)
            warn(f"This fit is stored without its {wanted}. {_LOST} Its predictions are whole.", UserWarning)
        absent |= dict.fromkeys(lost, f"This was not stored with the fit. {_LOST}")
        facts = {"refusal": self.refusal, "penalised": self.penalized, "default": self.default_kind}
        if self.has_sigma:
            facts["has_sigma"] = True
        return facts | {"results": absent | _written(self._results)}

    def _compute_defaults(self) -> None:
        """What errors and prediction intervals need where no kind is asked for."""
        self.covariance()
        _: Any = self.span
        if families.is_robust(self.loss):
            _ = self.noise
        _ = self.weighting

    def _covariance(
        self, optimum: Optimum, kind: str, related: Dependence | None, for_tests: bool
    ) -> Covariance:
        covariance = sandwich.covariance(optimum, kind, related, for_tests)
        if isinstance(optimum, SmoothedOptimum):
            return with_random_effects(covariance, optimum, kind)
        return covariance

    def _has_single_trials(self) -> bool:
        """Whether no row holds more than one case of a class."""

        def are_single(y: np.ndarray) -> bool:
            return y.ndim == 1 or bool(np.isin(y, (0, 1)).all() and y.sum(axis=1).max() <= 1)

        if self.data.source is not None:
            return are_single(self.data.y)
        check = sparse_safe(lambda block: are_single(block.y))
        return self.computed("errors", lambda optimum: optimum.rows.reduce(check, merge=min))

    def _kept(self, name: str, compute: Callable[[Optimum], Any]) -> Any:
        """A result, or the reason that it does not exist, which is kept likewise."""
        if name not in self._results:
            try:
                self._results[name] = self.computed(_WANTED.get(name, name), compute)
            except NoErrorsError as error:
                self._results[name] = str(error)
        if isinstance(self._results[name], str):
            raise NoErrorsError(self._results[name])
        return self._results[name]


def _refusal(
    penalty: Regularizer, point: np.ndarray, names: Sequence[str], is_coef: np.ndarray, exact: bool
) -> str | None:
    """With `exact`, the point is of monomials, whose sizes cannot be compared."""
    if not penalty.is_smooth:
        subject = "An l1 penalty" if penalty.piecewise_linear else "A penalty with kinks"
        return (
            f"{subject} has no valid standard errors: it chose the columns by looking at the target, and "
            "shrank the rest. Refit the chosen columns without it, on other rows."
        )
    if binding := penalty.binding(point):
        return (
            f"An inequality of constraint {binding[0]} holds this fit, so no standard errors are valid: an "
            "estimate on a limit is not normally distributed. Relax it, or make it an equality."
        )
    zero = 0.0 if exact else _ZERO * np.abs(point[is_coef]).max(initial=0.0)
    if refusal := bound_refusal(penalty, point, names, "move the term into offset", zero):
        return refusal
    return "A bound may hold this fit, so no standard errors are valid." if exact else None


def bound_refusal(
    penalty: Regularizer, point: np.ndarray, names: Sequence[str], way_out: str, zero: float = 0.0
) -> str | None:
    """Why there are no errors, if a bound holds some parameter. A smaller distance than `zero` is none."""
    room = np.minimum(point - penalty.low, penalty.high - point)
    if not (held := list(compress(names, room <= _ON_BOUND * np.abs(point) + zero))):
        return None
    return (
        f"A bound holds {listed(held)}, so no standard errors are valid: an estimate on a bound is not "
        f"normally distributed, and it moves the others. Relax the bound, or {way_out}."
    )


def _vector_refusal(loss: VectorLoss, penalty: Regularizer) -> str | None:
    if not (loss.is_shift_invariant and penalty.has_inequalities):
        return None
    return (
        f"With {loss} loss, bounds and inequalities leave no valid standard errors: the classes' "
        "coefficients could all move alike within them."
    )


def _written(result: Any) -> Any:
    """As plain values."""
    if is_dataclass(result):
        result = result.to_json() if isinstance(result, Span | RaggedSpan) else vars(result)
    if isinstance(result, dict):
        return {name: _written(part) for name, part in result.items()}
    if isinstance(result, tuple):
        return [_written(part) for part in result]
    return result.tolist() if isinstance(result, np.ndarray) else result


def _read(fit: Any) -> dict[str, Any]:
    """The results that a fit without rows has stored."""

    def span(saved: dict[str, Any]) -> Span | RaggedSpan:
        if fit.loss.has_layout:
            return RaggedSpan.from_json(saved, fit.layout)
        return Span.from_json(saved, fit.has_intercept, len(fit.names) - fit.has_intercept)

    readers: dict[str, Callable[[Any], Any]] = {
        "span": span,
        "goodness": lambda saved: Goodness(**saved),
        "weighting": Weighting.from_json,
        "noise": lambda saved: np.array(saved, float).reshape(NOISE_SCORES.shape),
    }
    covariance = partial(Covariance.from_json, size=fit.params.size)
    return {
        name: saved if isinstance(saved, str) else readers.get(name, covariance)(saved)
        for name, saved in fit.stored["results"].items()
    }
