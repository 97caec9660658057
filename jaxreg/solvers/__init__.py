"""Solvers, to pass as `solver=`. Left out, `choice.default_solver` picks one."""

from jaxreg.solvers.closed_form import ClosedForm
from jaxreg.solvers.exact import InteriorPoint, Newton
from jaxreg.solvers.first_order.gradient_descent import GradientDescent
from jaxreg.solvers.first_order.optax_solver import Optax
from jaxreg.solvers.skeleton import Solver

__all__ = ["ClosedForm", "GradientDescent", "InteriorPoint", "Newton", "Optax", "Solver"]
