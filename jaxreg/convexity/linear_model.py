"""Whether a linear model's minimum is global and unique, proved from its loss and not from its rows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.domain import Box, flat_function, flatten
from jaxreg.convexity.report import CONVEX, NOT_CONVEX, UNKNOWN, describe_chord, paragraphs
from jaxreg.convexity.rolling import rolled
from jaxreg.convexity.spectra import eigenvalues, equilibrate, is_positive_definite
from jaxreg.jaxprs import traced
from jaxreg.runtime import using_xla

if TYPE_CHECKING:
    from jaxreg.convexity.proof.attempt import Attempt
    from jaxreg.convexity.search.witnesses import Violation

Uniqueness = tuple[bool | None, str]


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

    @property
    def is_global(self) -> bool | None:
        """True if the point found is a global minimum; None if that is not established."""
        return True if self.verdict == CONVEX and self.converged else None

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

    def under_a_penalty_not_shown_convex(self) -> "ModelReport":
        """What is left of a proof, which then covers only the loss.

        :meta private:
        """
        conclusion = "So the loss is convex, but the penalty is not, or is not known to be."
        return replace(
            self,
            verdict=UNKNOWN,
            steps=(*self.steps[:-1], conclusion),
            _uniqueness=lambda: (None, "It is not shown to be unique."),
        )

    @cached_property
    def _unique_because(self) -> Uniqueness:
        return self._uniqueness()

    def __repr__(self) -> str:
        head = {
            CONVEX: "convex: the minimum is global.",
            NOT_CONVEX: "not convex: the minimum may be only local.",
            UNKNOWN: "unknown: the minimum is not shown to be global.",
        }[self.verdict]
        if not self.converged:
            head = f"{self.verdict}: but the fit did not converge, so it is not at the minimum."
        spectrum = (
            f"The Hessian's eigenvalues there run from {self.min_eigenvalue:.3g}"
            f" to {self.eigenvalues[-1]:.3g} (condition number {self.condition_number:.3g})."
        )
        return paragraphs(head, [*self.steps, self._unique_because[1], spectrum])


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
    spectrum, hessian = eigenvalues(hessian), np.asarray(hessian, dtype=np.float64)
    if params is not None and np.size(params) != len(spectrum):
        raise ValueError(f"params has {np.size(params)} entries, but the Hessian has {len(spectrum)} rows.")
    point = np.zeros(len(spectrum)) if params is None else flatten(params)[0]
    attempts = _prove_loss(loss, targets)
    proved = attempts[-1].proved

    def uniqueness() -> Uniqueness:
        if not determined and not constrained:
            return (
                False,
                "It is not unique: the columns are dependent, so other coefficients predict the same.",
            )
        if proved and determined and all(attempt.constants.strict for attempt in attempts):
            return True, "It is unique: the loss is strictly convex, and the parameters are determined."
        if proved and ridge and not intercept:
            return True, "It is unique: the l2 penalty is strictly convex."
        if (
            proved
            and objective is not None
            and params is not None
            and _curves_around(objective, point, hessian)
        ):
            return True, "It is unique: the objective curves upward in every direction around it."
        if proved and ridge:
            return None, "The l2 penalty makes the coefficients unique; the intercept is not shown to be."
        return None, "It is not shown to be unique" + (
            ": the objective may have flat parts." if proved else "."
        )

    if proved:
        conclusion = (
            "So the loss is convex in the prediction p for every target, and the objective is convex."
        )
        return ModelReport(CONVEX, spectrum, (*attempts[-1].steps, conclusion), uniqueness)
    stopped = f"The loss was not proved convex in the prediction p: {attempts[-1].obstacle}."
    report = ModelReport(UNKNOWN, spectrum, (stopped,), uniqueness)
    if objective is None or (found := _refute(objective, point, hessian)) is None:
        return report
    witness = found.a, found.b, 0.5
    chord = describe_chord(witness, tuple(found.values.tolist()))
    return replace(
        report, verdict=NOT_CONVEX, witness=witness, steps=("The objective passes above a chord.", *chord)
    )


def _prove_loss(loss: Callable[[Any, Any], Any], targets: np.ndarray | Box) -> list["Attempt"]:
    """One attempt for each target or range of them, up to the first that fails."""
    from jaxreg.convexity.proof.attempt import prove

    if not callable(loss):
        raise TypeError(f"loss must be a function, not {type(loss).__name__}.")
    if isinstance(targets, Box):
        low, high, _ = targets.flatten()
        ranges = [(low.min(), high.max())]
    else:
        ranges = [(y, y) for y in np.unique(np.asarray(targets, dtype=np.float64))]
        if not ranges or not np.isfinite(ranges).all():
            raise ValueError("targets must hold at least one number, and only finite ones.")
    attempts, line, scalar = [], np.array([np.inf]), flatten(0.0)[1]
    with using_xla():
        program = traced(lambda p, y: flat_function(loss, scalar, (y,))(p), (1,), ())
        for target in ranges:
            attempts.append(prove(program, -line, line, target, name="p"))
            if not attempts[-1].proved:
                break
    return attempts


def _built(objective: Callable[..., Any], point: np.ndarray) -> Callable[[Any], Any]:
    try:
        inspect.signature(objective).bind(point)
    except TypeError:
        objective = objective()
    return flat_function(objective, flatten(point)[1], ())


def _refute(objective: Callable[..., Any], point: np.ndarray, hessian: np.ndarray) -> "Violation | None":
    from jaxreg.convexity.search.stages import Search

    scaled, scale = equilibrate(hessian)
    directions = np.vstack([np.linalg.eigh(scaled)[1].T[[0, -1]] / scale, np.eye(len(point))[:2]])
    everywhere = np.full(len(point), np.inf)
    with using_xla(), np.errstate(all="ignore"):
        program = rolled(traced(_built(objective, point), point.shape))
        search = Search(program, -everywhere, everywhere, seed=0)
        return search.near(point, directions) or search.glance() or search.scour(())


def _curves_around(objective: Callable[..., Any], point: np.ndarray, hessian: np.ndarray) -> bool:
    """Whether a positive definite Hessian describes the objective on both sides of the minimum.

    The Hessian alone does not say: at the end of a flat valley, it can count a row that is about to leave
    the curved part of its loss.
    """
    if not is_positive_definite(hessian):
        return False
    scaled, scale = equilibrate(hessian)
    with using_xla():
        evaluate = jax.jit(jax.value_and_grad(_built(objective, point)))
        value, gradient = map(np.asarray, evaluate(jnp.asarray(point)))
        length = 1e-6 * max(np.sqrt(abs(value)), 1e-3 * np.abs(scale * point).max(), 1e-100)
        step = length * np.random.default_rng(0).uniform(0.5, 1, len(point))
        changes = [
            side * (np.asarray(evaluate(point + side * step / scale)[1]) - gradient) for side in (1, -1)
        ]
    errors = np.abs(np.array(changes) / scale - scaled @ step)
    return bool(errors.max() <= 1e-3 * np.linalg.eigvalsh(scaled)[0] * length)
