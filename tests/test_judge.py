"""The judge rejects planted wrong answers, and does not pass a case that it could not confirm."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize

import jaxreg
from tests.judge import curves, functions, rivals
from tests.judge.calls import Answer, ask
from tests.judge.cases import draw
from tests.judge.formulas import FORMULAS
from tests.judge.outcomes import Outcome, UndecidedError, WrongAnswerError
from tests.judge.verdicts import verdict

AWKWARD = ["perfect", "outlier", "large targets", "tied rows", "tied targets", "nearly dependent", "far"]
AWKWARD += ["duplicate", "constant", "weights", "l1", "l2", "bounds", "no intercept", "offset"]


def plain(loss, *traits, solver="default", n=200, d=3):
    """A case with only these traits."""
    forced = dict.fromkeys(AWKWARD, False) | dict.fromkeys(traits, True)
    return draw(0, loss=loss, solver=solver, form="array", n=n, d=d, traits=forced)


def forged(case):
    """The answer to another case, without the value that would give it away."""
    return ask(case)._replace(value=None)


def separated(loss):
    case = plain(loss)
    above = (case.X[:, 0] > np.median(case.X[:, 0])).astype(float)
    return replace(case, y=np.column_stack([above, 1 - above]) if case.y.ndim == 2 else above)


@pytest.mark.parametrize("loss", FORMULAS)
def test_coefficients_that_are_off_by_a_thousandth(loss):
    case = plain(loss)
    right = forged(case)
    assert verdict(case, right) == Outcome.OPTIMUM
    with pytest.raises(WrongAnswerError):
        verdict(case, right._replace(coef=1.001 * right.coef))


@pytest.mark.parametrize("loss", ["poisson", "quantile", "multinomial"])
@pytest.mark.parametrize("keyword", ["weights", "l1", "l2"])
def test_an_ignored_keyword(loss, keyword):
    case = plain(loss, "weights")
    case = replace(case, l1=0.03 * case.X.std(axis=0), l2=0.03 * case.X.var(axis=0))
    without = replace(case, **{keyword: None if keyword == "weights" else np.zeros(3)})
    with pytest.raises(WrongAnswerError):
        verdict(case, forged(without))


@pytest.mark.parametrize("loss", ["logistic", "absolute"])
def test_a_fit_that_misses_three_rows_of_many(loss):
    case = plain(loss, n=10_000)
    with pytest.raises(WrongAnswerError):
        verdict(case, forged(replace(case, X=case.X[3:], y=case.y[3:])))


def test_an_error_along_nearly_dependent_columns_which_leaves_no_slope():
    case = plain("squared", "nearly dependent")
    right = forged(case)
    spreads = case.X.std(axis=0)
    valley = np.linalg.svd((case.X - case.X.mean(axis=0)) / spreads)[2][-1]
    step = 30 * valley / spreads
    wrong = right._replace(coef=right.coef + step, intercept=right.intercept - case.X.mean(axis=0) @ step)
    with pytest.raises(WrongAnswerError, match="quasi_newton reaches"):
        verdict(case, wrong)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda answer: answer._replace(value=answer.value * (1 + 1e-7)), "`value` is"),
        (lambda answer: answer._replace(coef=answer.coef * np.nan), "not finite"),
        (lambda answer: answer._replace(converged=False), "not converged"),
        (lambda answer: jaxreg.NoMinimumError("Separated.", ["x0"]), "a minimum exists"),
        (lambda answer: ValueError("Newton cannot handle this."), "was refused"),
    ],
)
def test_a_false_report(change, complaint):
    case = plain("logistic")
    with pytest.raises(WrongAnswerError, match=complaint):
        verdict(case, change(ask(case)))


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_huge_coefficients_that_cancel_to_noise(loss):
    case = plain(loss)
    case = replace(case, X=case.X[:, [0, 0]], l1=np.zeros(2), l2=np.zeros(2), low=-np.inf, high=np.inf)
    wrong = Answer(np.array([1e16, -1e16]) / case.X.std(), np.zeros(()), converged=True)
    with pytest.raises(WrongAnswerError, match="reaches"):
        verdict(case, wrong)


def test_a_broken_bound():
    case = plain("squared")
    right = ask(case)
    with pytest.raises(WrongAnswerError, match="bound"):
        verdict(replace(case, high=right.coef - 1e-12 * abs(right.coef)), right)


def test_a_huber_threshold_that_was_not_estimated():
    answer = ask(plain("huber"))._replace(threshold=0.5)
    with pytest.raises(WrongAnswerError, match="threshold"):
        verdict(plain("scaled huber"), answer)


@pytest.mark.parametrize("loss", ["logistic", "poisson", "multinomial"])
def test_convergence_where_no_minimum_exists(loss):
    case = separated(loss)
    if loss == "poisson":
        case = replace(case, X=np.column_stack([case.y, case.X[:, 1:]]))
    assert verdict(case, ask(case)) == Outcome.NO_MINIMUM
    with pytest.raises(WrongAnswerError, match="no minimum exists"):
        verdict(case, forged(replace(case, l2=1e-12 * case.X.var(axis=0))))


def test_an_unsuitable_solver_that_is_not_refused():
    with pytest.raises(WrongAnswerError, match="not refused"):
        verdict(plain("logistic", solver="closed form"), ask(plain("logistic")))


def test_a_first_order_solver_may_stop_short_only_in_a_narrow_valley():
    def verdict_on_stopping(case):
        right = ask(replace(case, solver="default"))
        return verdict(case, Answer(0.99 * right.coef, right.intercept, converged=False))

    assert verdict_on_stopping(plain("squared", "nearly dependent", solver="descent")) == Outcome.OUT_OF_REACH
    with pytest.raises(WrongAnswerError, match="condition number"):
        verdict_on_stopping(plain("squared", solver="descent"))


@pytest.mark.parametrize("loss", ["squared", "quantile"])
@pytest.mark.parametrize("fill", [None, np.nan, 0], ids=["gives up", "returns NaN", "stays at its start"])
def test_a_right_answer_does_not_pass_when_the_rival_fails(monkeypatch, loss, fill):
    def broken(objective):
        return None if fill is None else np.full(objective.shape, fill)

    monkeypatch.setattr(rivals, "RIVALS", (broken,))
    case = plain(loss)
    with pytest.raises(UndecidedError):
        verdict(case, ask(case))


def decay(far_start):
    traits = dict.fromkeys(["units", "perfect", "weights", "bounds"], False) | {"far start": far_start}
    return curves.draw(0, "decay", "squared", traits)


def curve_verdict(case, params, converged=True):
    return curves.verdict(case, curves.CurveAnswer(np.array(params), case.value(params), converged))


def scipy_curve(case):
    tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    return scipy.optimize.least_squares(lambda p: case.predict(p) - case.y, case.truth, **tolerances).x


def test_a_curve_that_is_off_by_a_thousandth():
    case = decay(far_start=False)
    assert curve_verdict(case, scipy_curve(case)) == Outcome.OPTIMUM
    with pytest.raises(WrongAnswerError, match="slope"):
        curve_verdict(case, scipy_curve(case) * [1, 1.001, 1])


@pytest.mark.parametrize("rate", [2000, 1e6], ids=["faint", "underflowed"])
def test_a_curve_on_a_plateau_is_right_only_as_unconverged(rate):
    case = decay(far_start=True)
    level = case.y[1:].mean()
    plateau = [case.y[0] - level, rate, level]
    case = replace(case, start=np.array([1, rate, 1]))
    assert curve_verdict(case, plateau, converged=False) == Outcome.OUT_OF_REACH
    with pytest.raises(WrongAnswerError, match="plateau"):
        curve_verdict(case, plateau)


@pytest.mark.parametrize("far_start", [False, True])
def test_a_curve_that_denies_its_minimum(far_start):
    case = decay(far_start)
    with pytest.raises(WrongAnswerError, match="not converged"):
        curve_verdict(case, scipy_curve(case), converged=False)


def function_verdict(shape, u, converged=True):
    case, u = functions.draw(0, shape, size=2), np.array(u, float)
    value = case.height * (case.textbook(u) + case.level)
    return functions.verdict(case, functions.FunctionAnswer(case.from_textbook(u), value, converged))


@pytest.mark.parametrize(("shape", "u"), [("rosenbrock", [1, 1]), ("ring", [1, -1]), ("quartic", [0, 0])])
def test_a_true_minimum_passes_only_as_converged(shape, u):
    assert function_verdict(shape, u) == Outcome.OPTIMUM
    with pytest.raises(WrongAnswerError, match="not converged"):
        function_verdict(shape, u, converged=False)


@pytest.mark.parametrize(
    ("shape", "u", "complaint"),
    [
        ("rosenbrock", [1, 1.001], "slope"),
        ("narrow bowl", [0, 0.01], "goes on"),
        ("ring", [0, 0], "goes on"),
        ("exponential tail", [800, 0], "no minimum"),
    ],
    ids=["slope", "valley", "maximum", "asymptote"],
)
def test_a_false_minimum(shape, u, complaint):
    with pytest.raises(WrongAnswerError, match=complaint):
        function_verdict(shape, u)
