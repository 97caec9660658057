"""Whether jaxreg's reply to a linear case is right."""

import warnings
from typing import NamedTuple

import numpy as np

import jaxreg
from tests.judge import formulas, rivals
from tests.judge.calls import FIRST_ORDER
from tests.judge.objective import FAR_BOUND, Objective
from tests.judge.outcomes import Outcome, UndecidedError, WrongAnswerError, require


class Accuracy(NamedTuple):
    """What an answer is held to."""

    value: float
    """The objective's excess over the least, as a share of the size of its terms."""
    slope: float
    """The KKT residual, as a share of a typical row's slope."""
    prediction: float
    """An error in the predictions that is always allowed, as a share of their unit."""
    eps: float = np.finfo(np.float64).eps
    """The rounding of the parameters."""


EXACT = Accuracy(value=1e-9, slope=1e-6, prediction=1e-12)
OWN_KINK = EXACT._replace(value=1e-6)  # As docs/losses.md promises.
GRADIENTS_ONLY = Accuracy(value=1e-7, slope=1e-6, prediction=1e-9)
FLOAT32 = Accuracy(value=1e-5, slope=1e-3, prediction=1e-6, eps=np.finfo(np.float32).eps)

# A rival confirms a minimum by coming this close to it. The rivals' own tolerances allow no less.
_AGREEMENT = 1e-6
# Gradient descent gains 2 / condition a step, so its 10,000 steps give nine digits up to about this.
_HARD_CONDITION = 1000
# A Gram matrix with this condition number leaves float64 fewer than three digits.
_HOPELESS_CONDITION = 1e13


def verdict(case, reply):
    """The `Outcome` of an `Answer` or a refusal. It raises unless the reply is shown to be right."""
    # Rivals try points that overflow, and cvxpy warns of what `check_optimum` tests for itself.
    with warnings.catch_warnings(action="ignore"):
        return _verdict(case, reply)


def _verdict(case, reply):
    if not solver_suits(case):
        refused = isinstance(reply, ValueError) and "cannot handle" in str(reply)
        require(refused, "an unsuitable solver was not refused")
        return Outcome.REFUSED
    objective = Objective(case, formulas.FORMULAS[case.loss])
    if isinstance(reply, jaxreg.NoMinimumError):
        require(not objective.has_minimum(), f"a minimum exists, but: {reply}")
        return Outcome.NO_MINIMUM
    if isinstance(reply, ValueError):
        raise WrongAnswerError(f"a sound problem was refused: {reply}") from reply
    if not objective.has_minimum():
        require(not reply.converged, "converged, but no minimum exists")
        require(
            case.form == "solve" or case.solver in FIRST_ORDER, "no minimum exists, and `fit` must say so"
        )
        return Outcome.NO_MINIMUM

    if case.loss == "scaled huber":
        objective.formula = formulas.huber(reply.threshold) if reply.threshold else formulas.ABSOLUTE
    claim = Claim(objective, reply, _accuracy(case))
    claim.check_bounds_and_value()
    if reply.converged:
        claim.check_optimum()
        if case.loss == "scaled huber":
            claim.check_huber_threshold()
        return Outcome.OPTIMUM
    if _is_beyond_float64(case, claim):
        return Outcome.OUT_OF_REACH
    require(case.solver in FIRST_ORDER, "not converged, though a minimum exists")
    claim.check_out_of_reach()
    return Outcome.OUT_OF_REACH


def _is_beyond_float64(case, claim):
    objective = claim.objective
    if not objective.has_minimum(farthest=FAR_BOUND):
        return True  # Only a far bound stops the fall, and the loss underflows on the way there.
    # An l1 penalty or bounds rule out a better basis. docs/limits.md says when more digits make up for that.
    most_columns = 30 if objective.formula.targets == "real" and case.loss != "squared" else 120
    if case.loss in ("absolute", "quantile") or not case.is_constrained or case.X.shape[1] <= most_columns:
        return False
    in_use = objective.design[:, np.atleast_2d(claim.point).any(axis=0)]
    if not in_use.any():
        return False
    values = np.linalg.svd(in_use, compute_uv=False)
    least = values[np.linalg.matrix_rank(in_use) - 1]
    return (values[0] / least) ** 2 > _HOPELESS_CONDITION


def solver_suits(case):
    """As docs/solvers.md has it."""
    match case.solver:
        case "closed form":
            return case.loss == "squared" and not case.is_constrained
        case "interior point":
            return case.loss in ("absolute", "quantile")
        case "adam" | "lbfgs":
            return not case.is_constrained
    return True


def _accuracy(case):
    if case.form == "solve" and not case.x64:
        return FLOAT32
    if case.solver in FIRST_ORDER:
        return GRADIENTS_ONLY
    has_kink = formulas.FORMULAS[case.loss].slope is None
    if has_kink and (case.loss.startswith("own") or case.solver == "newton"):
        return OWN_KINK
    return EXACT


class Claim:
    """An answer, evaluated by the judge. No check asks for more than its parameters' precision can hold."""

    def __init__(self, objective, answer, accuracy):
        self.objective, self.answer, self.accuracy = objective, answer, accuracy
        X, y, coef = objective.X, objective.y, answer.coef
        require(coef.shape == (*y.shape[1:], X.shape[1]), f"`coef` has the shape {coef.shape}")
        require(objective.has_intercept or not answer.intercept.any(), "an intercept that was not asked for")
        # The intercept is neither penalised nor bounded, so only the predictions need its value.
        self.point = objective.padded(coef * objective.scale, 0)
        # Far columns cancel against the intercept, hence the extra precision.
        self.predictions = (X.astype(np.longdouble) @ coef.T + answer.intercept + objective.offset).astype(
            float
        )
        self.typical_target = np.median(abs(y)) + 1
        # Under a link, predictions are logarithms or the like, whose unit is 1.
        unit = self.typical_target if objective.formula.targets in ("real", "points") else 1
        self.least_blur = accuracy.prediction * unit
        self.blur = self._blur(coef, self.predictions)

        losses = objective.formula.value(self.predictions, y)
        self.value = objective.weights @ losses + objective.penalty(self.point)
        self.size = objective.weights @ abs(losses) + objective.penalty(self.point)
        self.noise = self._noise(self.blur)

    def _blur(self, coef, predictions):
        """How far rounding may move each prediction. An intercept is no larger than these terms."""
        terms = abs(self.objective.X) @ abs(coef.T) + abs(predictions).max()
        return 32 * self.accuracy.eps * terms + self.least_blur

    def _noise(self, blur):
        """How far it may move the objective."""
        return self._change_within(blur, self.objective.formula.value) + 1e-11 * self.typical_target

    def _change_within(self, blur, row_function):
        """How far a function of a row may move as each of its predictions is blurred, on average."""
        objective, total = self.objective, 0
        here = row_function(self.predictions, objective.y)
        for direction in np.eye(objective.y[0].size):
            for sign in (-1, 1):
                there = row_function(self.predictions + sign * direction * blur, objective.y)
                total += np.max(objective.weights @ abs(there - here))
        return total

    def check_bounds_and_value(self):
        objective, reported = self.objective, self.answer.value
        require(np.isfinite(self.value), "the objective is not finite")
        inside = (objective.low <= self.point) & (self.point <= objective.high)
        require(inside.all(), "a bound is broken")
        if reported is not None:
            matches = abs(reported - self.value) <= self.accuracy.value * self.size + self.noise
            require(matches, f"`value` is {reported}, but the objective is {self.value}")

    def check_optimum(self):
        """The KKT conditions hold, no rival gets lower, and some rival gets as low."""
        if self.objective.formula.slope is not None:
            residual, allowed = self._kkt_residual()
            require(residual <= allowed, f"a slope of {residual:.1e} is left, where {allowed:.1e} is allowed")
        agreement = max(_AGREEMENT, self.accuracy.value) * self.size + self.noise + 1e-8 * self.typical_target
        reached = {}
        for name, point, value in self._rival_answers():
            is_as_low = self.value <= value + self.accuracy.value * self.size + self._noise_beside(point)
            require(is_as_low, f"the objective is {self.value}, but {name} reaches {value}")
            if value <= self.value + agreement:
                return
            reached[name] = value
        raise UndecidedError(f"no rival confirms the objective of {self.value}; they reach {reached}")

    def _noise_beside(self, rival_point):
        """Needlessly large coefficients do not get to excuse their own rounding."""
        objective = self.objective
        coef = rival_point[..., int(objective.has_intercept) :] / objective.scale
        needed = self._blur(coef, objective.predict(rival_point))
        return self._noise(np.minimum(self.blur, 100 * needed))

    def _rival_answers(self):
        objective = self.objective
        for rival in rivals.RIVALS:
            point = rival(objective)
            if point is not None:
                point = np.clip(point, objective.low, objective.high)
                if np.isfinite(value := objective.value(point)):
                    yield rival.__name__, point, value

    def _kkt_residual(self):
        """The residual, and how much of one is allowed."""
        objective, accuracy = self.objective, self.accuracy
        slopes = objective.formula.slope(self.predictions, objective.y)
        typical = np.sqrt(np.max(objective.weights @ slopes**2))
        allowed = accuracy.slope * typical + self._change_within(self.blur, objective.formula.slope) + 1e-12
        slack = 16 * accuracy.eps * abs(self.point) + self.least_blur
        return objective.kkt_residual(self.point, self.predictions, slack), allowed

    def check_huber_threshold(self):
        """It is 1.345 times the scale of its own residuals: their weighted median size, over 0.6745."""
        objective = self.objective
        median = (self.answer.threshold or 0) / 1.345 * 0.6745
        sizes = abs(self.predictions - objective.y)
        slack = 1e-4 * median + self.blur + 1e-9 * self.typical_target
        below, above = (objective.weights @ side for side in (sizes < median - slack, sizes > median + slack))
        require(max(below, above) <= 0.5 + 1e-9, "the threshold does not follow from the residuals")

    def check_out_of_reach(self):
        """A first-order solver may stop short at a kink or in a narrow valley, and nowhere else."""
        objective = self.objective
        at_zero = objective.value(np.clip(np.zeros(objective.shape), objective.low, objective.high))
        require(self.value <= at_zero + self.noise, "not converged, and worse than coefficients of zero")
        if objective.formula.slope is None:
            return
        answers = list(self._rival_answers())
        if not answers:
            raise UndecidedError("no rival found the minimum, whose conditioning might excuse the solver")
        _, minimum, _ = min(answers, key=lambda answer: answer[2])
        # The curvature may be high at the minimum and still vanish on the way there, as for a robust loss.
        ends = (self.predictions, objective.predict(minimum))
        curvatures = np.array([objective.curvature_range(predictions) for predictions in ends])
        condition = curvatures.max() / curvatures.min()
        require(condition > _HARD_CONDITION, f"not converged, at a condition number of only {condition:.0f}")
