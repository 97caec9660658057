"""Penalties on the coefficients. The intercept is never penalised.

A strength is one number, or one per coefficient, and may be zero. It applies in the columns' own units, or
with `standardize=True` to the coefficients of columns scaled to a standard deviation of 1.
"""

from jaxreg.penalties.base import Penalty
from jaxreg.penalties.concave import mcp, scad
from jaxreg.penalties.custom import custom
from jaxreg.penalties.fused import fused
from jaxreg.penalties.group_lasso import group
from jaxreg.penalties.l1_l2 import elastic_net, l1, l2
from jaxreg.penalties.quadratic import quadratic

__all__ = ["Penalty", "custom", "elastic_net", "fused", "group", "l1", "l2", "mcp", "quadratic", "scad"]
