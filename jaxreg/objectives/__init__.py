"""What solvers minimise. Start with `base.py`, then `linear.py`."""

from jaxreg.design.columns import Columns
from jaxreg.objectives.base import Evaluation, Objective
from jaxreg.objectives.linear import LinearProblem

__all__ = ["Columns", "Evaluation", "LinearProblem", "Objective"]
