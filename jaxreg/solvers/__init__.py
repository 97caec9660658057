"""Solvers, to pass as `solver=`. Left out, `plan.solver_name` picks one."""

from jaxreg.solvers.base import Solver
from jaxreg.solvers.first_order.gradient_descent import GradientDescent
from jaxreg.solvers.first_order.optax_solver import Optax
from jaxreg.solvers.least_squares import ClosedForm
from jaxreg.solvers.multipliers.solver import AugmentedLagrangian
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.quantile.solver import InteriorPoint

__all__ = [
    "AugmentedLagrangian",
    "ClosedForm",
    "GradientDescent",
    "InteriorPoint",
    "Newton",
    "Optax",
    "Solver",
]
