"""Whether a linear model's minimum is global and unique, proved from its loss and not from its rows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.derivatives import slopes_match_values
from jaxreg.convexity.domain import Box, flat_function, flatten
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.names import Names
from jaxreg.convexity.report import CONVEX, NOT_CONVEX, UNKNOWN, abridged, describe_chord, paragraphs
from jaxreg.convexity.rolling import rolled
from jaxreg.convexity.spectra import eigenvalues, equilibrate, is_positive_definite
from jaxreg.convexity.variables import Variables
from jaxreg.jaxprs import Traced, traced
from jaxreg.runtime import using_xla

if TYPE_CHECKING:
    from jaxreg.convexity.proof.attempt import Attempt, Target
    from jaxreg.convexity.search.witnesses import Violation

Uniqueness = tuple[bool | None, str]
_SAMPLES = 256  # Of predictions and targets, at which a loss's own derivatives are checked.
_FAR = 100.0  # It stands for an infinite end of the targets' range.
_NEWTON_STEPS = 8  # A probe this many steps long reaches well past the minimum.


@dataclass(frozen=True, eq=False, repr=False)
class ModelReport:
    """What is established about a fitted model's objective. Print it for the reasons.

    >>> squared = lambda p, y: (p - y) ** 2
    >>> report = check_linear_model(squared, Box(0, 9), np.eye(2), determined=True, ridge=False)
    >>> report.verdict, report.is_global, report.unique, report.condition_number
    ('convex', True, True, 1.0)
    """

    verdict: str
    """Either "convex" (proved), "not convex" (with a witness) or "unknown"."""
    eigenvalues: np.ndarray
    """Those of the Hessian at the minimum, ascending."""
    steps: tuple[str, ...]
    """The proof, the chord, or what stopped the proof."""
    _uniqueness: Callable[[], Uniqueness]
    witness: tuple[np.ndarray, np.ndarray, float] | None = None
    """`(a, b, t)`: parameters with `f(t*a + (1-t)*b) > t*f(a) + (1-t)*f(b)` for the objective `f`."""
    converged: bool = True
    """Whether the fit reached a minimum at all."""
    has_true_slopes: bool = True
    """False if `stop_gradient` or a derivative rule gives the loss other slopes than its values have."""

    @property
    def is_global(self) -> bool | None:
        """True if the point found is a global minimum; None if that is not established."""
        return True if self.verdict == CONVEX and self.converged and self.has_true_slopes else None

    @property
    def unique(self) -> bool | None:
        """Whether no other parameters reach the same value; None if that is not established."""
        return self._unique_because[0]

    @property
    def min_eigenvalue(self) -> float:
        """The least of `eigenvalues`."""
        return float(self.eigenvalues[0])

    @property
    def condition_number(self) -> float:
        """The ratio of the largest eigenvalue to the smallest, in size."""
        sizes = np.abs(self.eigenvalues)
        return float(sizes.max() / sizes.min()) if sizes.min() > 0 else np.inf

    @cached_property
    def _unique_because(self) -> Uniqueness:
        return self._uniqueness()

    def __repr__(self) -> str:
        head = {
            CONVEX: "convex: the minimum is global.",
            NOT_CONVEX: "not convex: the minimum may be only local.",
            UNKNOWN: "unknown: the minimum is not shown to be global.",
        }[self.verdict]
        if not self.has_true_slopes:
            head = (
                f"{self.verdict}: but the fit followed derivatives that are not those of the loss's values."
            )
        if not self.converged:
            head = f"{self.verdict}: but the fit did not converge, so it is not at the minimum."
        spectrum = (
            f"The Hessian's eigenvalues there run from {self.min_eigenvalue:.3g}"
            f" to {self.eigenvalues[-1]:.3g} (condition number {self.condition_number:.3g})."
        )
        return paragraphs(head, [*abridged(self.steps), self._unique_because[1], spectrum])


def check_linear_model(
    loss: Callable[[Any, Any], Any],
    targets: np.ndarray | Box,
    hessian: np.ndarray,
    *,
    determined: bool,
    ridge: bool,
    objective: Callable[..., Any] | None = None,
    params: np.ndarray | None = None,
    constrained: bool = False,
    intercept: bool = True,
) -> ModelReport:
    """The report behind `fit.convexity()`, for an objective that averages `loss(x @ params, y)` over rows.

    - `targets` holds the distinct targets, or is a `Box` around them. `hessian` is taken at the minimum.
    - `determined`: the columns, with any l2 penalty, have full rank. `ridge`: every coefficient has an l2
      penalty. `constrained`: there are bounds or an l1 penalty. `intercept`: there is an unpenalised one.
    - `objective` is a function of the flat parameters, or a function of nothing that builds it, and `params`
      is the minimum. They are used to find a witness when the loss is not proved convex, and to judge
      uniqueness when the loss has straight parts.

    >>> absolute = lambda p, y: abs(p - y)
    >>> check_linear_model(absolute, Box(0, 9), np.eye(2), determined=False, ridge=False).unique
    False
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function, not {type(loss).__name__}.")
    if params is not None and np.size(params) != len(hessian):
        raise ValueError(f"params has {np.size(params)} entries, but the Hessian has {len(hessian)} rows.")
    return LinearModel(
        loss,
        _ranges(targets),
        np.asarray(hessian, dtype=np.float64),
        determined,
        ridge,
        objective,
        None if params is None else flatten(params)[0],
        constrained,
        intercept,
    ).report()


def _ranges(targets: np.ndarray | Box) -> list["Target"]:
    if isinstance(targets, Box):
        low, high, _ = targets.flatten()
        return [(low.min(), high.max())]
    values = np.unique(np.asarray(targets, dtype=np.float64))
    if not len(values) or not np.isfinite(values).all():
        raise ValueError("targets must hold at least one number, and only finite ones.")
    return [(y, y) for y in values]


@dataclass(frozen=True, eq=False)
class LinearModel:
    """The arguments of `check_linear_model`, and what only a fit can say."""

    loss: Callable[[Any, Any], Any]
    targets: list["Target"]
    hessian: np.ndarray
    determined: bool
    ridge: bool
    objective: Callable[..., Any] | None
    params: np.ndarray | None
    constrained: bool
    intercept: bool
    prediction_shape: tuple[int, ...] = ()
    penalty: Callable[[Any], Any] | None = None
    """A function of the parameters, unless the penalty is convex by construction."""
    variables: Callable[[], Variables] | None = None
    """Builds the set that the bounds and constraints leave."""
    residual: Callable[[], np.ndarray] | None = None
    """The least subgradient at `params`, where that is not the objective's gradient."""
    is_built_in: bool = False
    ignores_a_shift: bool = False
    """Whether one change to all the predictors' parameters leaves the objective as it is."""

    def report(self) -> ModelReport:
        with using_xla(), np.errstate(all="ignore"):
            steps, obstacle = self._argument()
            proved = obstacle is None
            has_true_slopes = self.is_built_in or not proved or self._has_true_slopes()
            found = None if proved else self._violation()
        uniqueness = partial(self._uniqueness, proved, has_true_slopes)
        verdict, steps = (CONVEX, steps) if obstacle is None else (UNKNOWN, (*steps, obstacle))
        report = ModelReport(
            verdict, eigenvalues(self.hessian), steps, uniqueness, has_true_slopes=has_true_slopes
        )
        if found is None:
            return report
        a, b = (self._shaped(self._variables.input_at(end)) for end in (found.a, found.b))
        chord = describe_chord((a, b, 0.5), tuple(found.values.tolist()))
        steps = ("The objective passes above a chord.", *chord)
        return replace(report, verdict=NOT_CONVEX, witness=(a, b, 0.5), steps=steps)

    def _argument(self) -> tuple[tuple[str, ...], str | None]:
        """The steps that were proved, and what stopped the rest."""
        loss = self._attempts[-1]
        if not loss.proved:
            return (), f"The loss was not proved convex in the prediction p: {loss.obstacle}."
        conclusion = "So the loss is convex in the prediction p for every target"
        if self.penalty is None:
            return (*loss.steps, f"{conclusion}, and the objective is convex."), None
        steps, penalty = (*loss.steps, f"{conclusion}."), self._prove_penalty(self.penalty)
        if not penalty.proved:
            return steps, f"The penalty was not proved convex: {penalty.obstacle}."
        return (*steps, *penalty.steps, "So the penalty is convex too, and with it the objective."), None

    @cached_property
    def _attempts(self) -> list["Attempt"]:
        """One for each target or range of them, up to the first that fails."""
        from jaxreg.convexity.proof.attempt import prove

        places = np.arange(np.prod(self.prediction_shape, dtype=int)).reshape(self.prediction_shape)
        attempts, line, names = [], FeasibleSet.everywhere(places.size), Names("p", {"p": places})
        for target in self.targets:
            attempts.append(prove(self._program, line, names, target))
            if not attempts[-1].proved:
                break
        return attempts

    def _flat_loss(self, prediction: Any, target: Any) -> Any:
        layout = flatten(np.zeros(self.prediction_shape))[1]
        return flat_function(self.loss, layout, (target,))(prediction)

    @cached_property
    def _program(self) -> Traced:
        return traced(self._flat_loss, self.prediction_shape or (1,), self.targets[0][0].shape)

    def _has_true_slopes(self) -> bool:
        rng, size = np.random.default_rng(0), (_SAMPLES, *(self.prediction_shape or (1,)))
        ranges = np.nan_to_num(np.array(self.targets, float), posinf=_FAR, neginf=-_FAR)
        low, high = rng.choice(ranges, _SAMPLES).swapaxes(0, 1)
        predictions = rng.normal(size=size) * 10 ** rng.uniform(-2, 1.5, size)
        return slopes_match_values(
            self._flat_loss, self._program, predictions, np.asarray(rng.uniform(low, high))
        )

    def _prove_penalty(self, penalty: Callable[[Any], Any]) -> "Attempt":
        from jaxreg.convexity.proof.attempt import prove

        variables = self._variables
        places = self._shaped(variables.sources)
        leaves = {"params": places, "coef": places[..., int(self.intercept) :]}
        return prove(self._traced(penalty), variables.feasible, Names("params", leaves, variables.fixed))

    def _violation(self) -> "Violation | None":
        from jaxreg.convexity.search.stages import Search

        if self.objective is None:
            return None
        variables, size = self._variables, len(self.hessian)
        scaled, scale = equilibrate(self.hessian)
        directions = np.vstack([np.linalg.eigh(scaled)[1].T[[0, -1]] / scale, np.eye(size)[:2]])
        point = np.zeros(size) if self.params is None else self.params
        search = Search(rolled(self._traced(self._objective)), variables.feasible, seed=0)
        near = search.near(variables.point_at(point), variables.point_at(directions))
        return near or search.glance() or search.scour(())

    def _uniqueness(self, proved: bool, has_true_slopes: bool) -> Uniqueness:
        if self.ignores_a_shift:
            return False, "It is not unique: adding one number to all the predictors changes nothing."
        if not self.determined and not self.constrained:
            return (
                False,
                "It is not unique: the columns are dependent, so other coefficients predict the same.",
            )
        if not proved or not has_true_slopes:
            return None, "It is not shown to be unique."
        if self.determined and all(attempt.constants.strict for attempt in self._attempts):
            return True, "It is unique: the loss is strictly convex, and the parameters are determined."
        # A penalty that was proved only as a whole may have used up the l2 part's curvature.
        has_ridge = self.ridge and self.penalty is None
        if has_ridge and not self.intercept:
            return True, "It is unique: the l2 penalty is strictly convex."
        if self.objective is not None and self.params is not None and self._curves_around(self.params):
            return True, "It is unique: the objective curves upward in every direction around it."
        if has_ridge:
            return None, "The l2 penalty makes the coefficients unique; the intercept is not shown to be."
        return None, "It is not shown to be unique: the objective may have flat parts."

    def _curves_around(self, point: np.ndarray) -> bool:
        """Whether a positive definite Hessian describes the objective on both sides of the minimum.

        The Hessian alone does not say: beside a flat valley, it counts a row that is about to leave the
        curved part of its loss. So the probes reach past the minimum, which the fit may not have reached.
        """
        if not is_positive_definite(self.hessian):
            return False
        scaled, scale = equilibrate(self.hessian)
        with using_xla():
            evaluate = jax.jit(jax.value_and_grad(self._objective))
            value, gradient = map(np.asarray, evaluate(jnp.asarray(point)))
            residual = gradient if self.residual is None else self.residual()
            newton = _NEWTON_STEPS * np.linalg.solve(scaled, residual / scale)
            least = 1e-6 * max(np.sqrt(abs(value)), 1e-3 * np.abs(scale * point).max(), 1e-100)
            length = max(least, np.abs(newton).max())
            probe = length * np.random.default_rng(0).uniform(0.5, 1, len(point))
            steps = np.array([probe, -probe, -newton])
            changes = np.array([evaluate(point + step / scale)[1] for step in steps]) - gradient
        errors = np.abs(changes / scale - steps @ scaled)
        return bool(errors.max() <= 1e-3 * np.linalg.eigvalsh(scaled)[0] * length)

    @cached_property
    def _variables(self) -> Variables:
        everywhere = np.full(len(self.hessian), np.inf)
        return self.variables() if self.variables else Variables.of(-everywhere, everywhere, [])

    @cached_property
    def _objective(self) -> Callable[[Any], Any]:
        objective: Any = self.objective
        like = self._shaped(np.zeros(len(self.hessian)))
        try:
            inspect.signature(objective).bind(like)
        except TypeError:
            objective = objective()
        return flat_function(objective, flatten(like)[1], ())

    def _traced(self, fn: Callable[[Any], Any]) -> Traced:
        """A function of the flat parameters, as one of those that are free."""
        return traced(lambda point: fn(self._variables.input_at(point)), (self._variables.feasible.size,))

    def _shaped(self, params: np.ndarray) -> np.ndarray:
        return params.reshape(*self.prediction_shape, -1)
