"""A loss, a penalty and rows, turned into a value, a gradient and a Hessian."""

from jaxreg.problem.columns import Columns
from jaxreg.problem.linear import Evaluation, Problem

__all__ = ["Columns", "Evaluation", "Problem"]
