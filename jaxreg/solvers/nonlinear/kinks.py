"""A user's function with kinks: ever narrower smoothings lead to its minimum, and bound the gap to it."""

from dataclasses import replace

import jax
import numpy as np

from jaxreg.linalg.dense import solve_where
from jaxreg.objectives.function import MAX_DENSE, Derivatives, Function
from jaxreg.objectives.rewriting import PIECEWISE
from jaxreg.smoothing.interpreter import Kinked
from jaxreg.smoothing.kernels import Kernels
from jaxreg.smoothing.narrowing import Narrowing
from jaxreg.solvers.base import Iterate, Solution, stacked
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.certify.local.verdict import Finding

_MOST_ROUNDS = 12
_CLOSE = 1e-8  # The gap that counts as converged, as a share of the value,
_OF_DECREASE = 1e-14  # or where that tends to zero, of the whole decrease.
_EXPECTED_AT_KINKS = (Finding.NONSMOOTH, Finding.LOWER_POINT)


class _Nothing:
    """The `Others` of an unconstrained problem."""

    is_separable = True

    def minimize_model(self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> np.ndarray:
        return point - solve_where(hessian, gradient, np.ones(len(point), bool))

    def nonsmooth_change(self, before: np.ndarray, after: np.ndarray) -> float:
        return 0.0

    def project(self, points: np.ndarray) -> np.ndarray:
        return points


def with_kinks(function: Function, start: np.ndarray) -> Kernels | None:
    """The function's smoothings, if it has kinks and its Hessian is small enough to form."""
    if len(start) > MAX_DENSE or not function.primitives & PIECEWISE:
        return None
    if "smoothings" not in function.kernels:
        kinked = Kinked.of(function, jax.ShapeDtypeStruct(start.shape, start.dtype))
        sites = kinked.sites
        is_usable = sites.n_widths and not (sites.is_smooth or sites.unsmoothable)
        function.kernels["smoothings"] = Kernels(kinked) if is_usable else None
    return function.kernels["smoothings"]


def narrowed(function: Function, smoothings: Kernels, first: Solution, tol: float) -> Solution | None:
    """The certified minimum near the end of a run that failed; None if none is found."""
    point, size, highest = first.point, len(first.point), first.history.value[0]
    derivatives = Derivatives(function, first.history.point[0])
    iterates = [Iterate(point, *derivatives.value_and_gradient(point))]
    for _ in range(_MOST_ROUNDS):
        # Each round takes its scales anew, from a lower point.
        least_scale = _OF_DECREASE / _CLOSE * (highest - iterates[-1].value)
        narrowing = Narrowing(
            smoothings, _Nothing(), np.zeros((size, size)), np.zeros(size), point, least_scale
        )
        best = narrowing.follow()
        if best.gain > 0:
            point = best.point
            iterates.append(Iterate(point, *derivatives.value_and_gradient(point)))
        allowed = _CLOSE * max(abs(iterates[-1].value), least_scale) + narrowing.rounding
        if best.gain <= allowed:
            break
    if not max(best.gap, abs(best.gain)) <= allowed:
        return None

    # A small gap does not tell a minimum from an asymptote, a plateau or a saddle.
    found = Solution(point, iterates[-1].value, stacked(iterates))
    verdict = FunctionTest(derivatives, tol).verdict(found)
    if not (verdict.passed or verdict.finding in _EXPECTED_AT_KINKS) or verdict.least < found.value - allowed:
        return None
    return replace(found, converged=True, flat=verdict.finding is Finding.FLAT)
