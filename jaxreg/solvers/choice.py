"""Which solver a problem gets."""

from typing import Any

from jaxreg.problem import Problem
from jaxreg.solvers.closed_form import ClosedForm
from jaxreg.solvers.exact import InteriorPoint, Newton
from jaxreg.solvers.first_order.optax_solver import Optax
from jaxreg.solvers.host import conjugate
from jaxreg.solvers.skeleton import Solver


def default_solver(problem: Problem) -> Solver:
    """The first of these that can handle the problem.

    | Loss                 | Penalty and bounds | Solver        |
    |----------------------|--------------------|---------------|
    | squared              | none, or l2        | ClosedForm    |
    | absolute, quantile   | any                | InteriorPoint |
    | any other            | any                | Newton        |

    Sparse columns that are too many to factorise go to Newton, under squared loss too.
    """
    if conjugate.is_needed(problem):
        return _DEFAULTS[-1]
    return next(solver for solver in _DEFAULTS if solver.objection(problem) is None)


def as_solver(solver: Any) -> Solver:
    """A solver as it is, or a bare optax optimiser wrapped in `Optax`."""
    if isinstance(solver, Solver):
        return solver
    if hasattr(solver, "init") and hasattr(solver, "update"):
        return Optax(solver)
    raise TypeError(
        f"solver must be an instance from jaxreg.solvers, such as solvers.Newton(), or an optax optimiser, "
        f"such as optax.adam(0.05), not {solver!r}."
    )


def choose(problem: Problem, solver: Any) -> Solver:
    """The user's solver, if it suits the problem, or the default where they gave none."""
    if solver is None:
        return default_solver(problem)
    solver = as_solver(solver)
    if (objection := solver.objection(problem)) is not None:
        raise ValueError(
            f"{type(solver).__name__} cannot handle {objection}. Leave solver out, "
            f"or use solvers.{type(default_solver(problem)).__name__}()."
        )
    return solver


_DEFAULTS = (ClosedForm(), InteriorPoint(), Newton())
