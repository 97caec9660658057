"""A new solver is one class. It gets good coordinates, and `converged` is never its own word."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxreg
from jaxreg import losses, penalties
from jaxreg.solvers.base import Iterate, Solution, Solver, stacked


def solution_at(problem, point):
    at = problem.evaluate(point, hessian=False)
    return Solution(point, at.value, stacked([Iterate(point, at.value, at.gradient)]))


@dataclass(frozen=True)
class ProximalGradient(Solver):
    """It always says that it has converged."""

    steps: int = 1500

    def run(self, problem, start):
        point = problem.penalty.rest if start is None else start.point
        step = 1 / np.linalg.eigvalsh(problem.metric + problem.quadratic_hessian())[-1]
        for _ in range(self.steps):
            point = problem.penalty.prox(point - step * problem.gradient(point), step)
        return solution_at(problem, point)


class Bfgs(Solver):
    def run(self, problem, start):
        def value_and_gradient(point):
            return problem.evaluate(point, hessian=False)[:2]

        found = minimize(value_and_gradient, np.zeros(problem.size), jac=True, method="BFGS", tol=1e-11)
        return solution_at(problem, found.x)


@pytest.fixture
def data(rng):
    X = rng.normal(size=(200, 3))
    return X * [1e-4, 1, 1e5] + [0, 1e4, 0], X @ [1, -1, 0.5] + rng.normal(size=200)


@pytest.mark.parametrize(
    "loss", [losses.squared, losses.logistic, losses.absolute, losses.multinomial], ids=str
)
def test_a_solver_that_stops_short_has_not_converged(data, loss):
    X, y = data
    y = y if loss in (losses.squared, losses.absolute) else y > 0
    with pytest.warns(jaxreg.ConvergenceWarning, match="ProximalGradient stopped at a point that fails"):
        assert not jaxreg.fit(X, y, loss=loss, solver=ProximalGradient(steps=2)).converged


def test_it_is_given_whitened_columns_and_its_answer_is_of_least_norm(data):
    X, y = data
    X = np.column_stack([X, 2 * X[:, 1], X[:, 2] + 1e-2 * np.sin(np.arange(len(y)))])
    with pytest.warns(jaxreg.RankWarning):
        own, exact = jaxreg.fit(X, y, solver=ProximalGradient(steps=100)), jaxreg.fit(X, y)
    assert own.converged and str(own.plan) == "ProximalGradient, on whitened columns"
    assert_allclose(own.params, exact.params, rtol=1e-6)


def test_it_is_given_working_sets(rng):
    X = rng.normal(size=(150, 900))
    y, lasso = X[:, :3] @ [3, -2, 1] + rng.normal(size=150), penalties.l1(0.3)
    own = jaxreg.fit(X, y, penalty=lasso, solver=ProximalGradient(steps=400))
    assert own.converged and "working set" in str(own.plan)
    assert_allclose(own.params, jaxreg.fit(X, y, penalty=lasso).params, atol=1e-7)


@pytest.mark.parametrize("loss", [losses.logistic, losses.multinomial], ids=str)
def test_separation_is_found_whatever_it_reports(data, rng, loss):
    X, y = data[0], data[1] > 0
    own = jaxreg.fit(X, y, loss=loss, solver=Bfgs())
    assert own.converged
    assert_allclose(own.stderr(), jaxreg.fit(X, y, loss=loss).stderr(), rtol=1e-5)
    with pytest.raises(jaxreg.NoMinimumError, match="'x3' separates"):
        jaxreg.fit(np.column_stack([X, y & (rng.random(len(y)) < 0.1)]), y, loss=loss, solver=Bfgs())


def test_a_saddle_is_no_minimum():
    class Stay(Solver):
        def run(self, problem, start):
            return solution_at(problem, np.zeros(problem.size))

    with pytest.warns(jaxreg.ConvergenceWarning):
        fit = jaxreg.fit([1, 2, 3], [1, 4, 9], loss=lambda p, y: (p**2 - y) ** 2, solver=Stay())
    assert not fit.converged


@pytest.mark.parametrize(
    ("shape", "keywords", "words"),
    [
        ((50, 3), {}, "ClosedForm, on standardised columns: normal equations"),
        ((50, 3), {"loss": losses.absolute}, "interior point steps on all rows"),
        ((50, 3), {"loss": lambda p, y: abs(p - y)}, "Newton steps on a smoothed loss"),
        ((50, 600), {"penalty": penalties.l1(0.2)}, "a working set of columns"),
        ((100, 600), {"loss": losses.log_cosh, "penalty": penalties.l2(0.1)}, "a basis of the row space"),
        ((60_000, 10), {"loss": losses.log_cosh}, "from the fit to a sample of 4,000 rows"),
    ],
)
def test_the_plan_says_what_ran(rng, shape, keywords, words):
    X = rng.normal(size=shape)
    assert words in str(jaxreg.fit(X, X[:, 0] + rng.normal(size=len(X)), **keywords).plan)
