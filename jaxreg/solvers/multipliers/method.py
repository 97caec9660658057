"""The method of multipliers for a sum of kinks (Rockafellar, 1976; Li, Sun and Toh, 2018).

Each round roughly minimises the augmented Lagrangian, anchors the next at the duals that it found, and
narrows the width. Since the duals converge, the width need not go to zero, as that of a smoothed loss must.
"""

from typing import NamedTuple

import numpy as np

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.solvers.base import Iterate, Status
from jaxreg.solvers.multipliers.envelope import Envelope, Step
from jaxreg.solvers.multipliers.kinks import Kinks
from jaxreg.solvers.multipliers.newton_system import NewtonSystems

_NARROWING, _EASY_NARROWING = 1.5, 3  # Larger factors cost more Newton steps than they save rounds.
_PATIENCE, _WIDENING = 20, 4  # A round of so many steps has far to go, and that is counted in widths.
_LEADING = 10  # Conjugate gradients get a narrower width only if complementarity is so much of the gap.
# A round ends when the Newton decrement is a share of the duals' move. The share shrinks whenever that move
# does not, since too rough a round leaves the point many widths from where the next one needs it.
_SHRINKING, _TIGHTENING, _LOOSENING, _LEAST_SHARE = 0.8, 3, 2, 1e-3
_ACCURACY = 0.3  # Of conjugate gradients, at a share of 1.
_NEGLIGIBLE = 1e-6  # Of the wanted gap, a decrement that ends any round.
_MOST_STEPS_IN_ROUND, _MOST_LAST_ROUNDS = 300, 30


class Result(NamedTuple):
    iterates: list[Iterate]
    """The start, and the end of each round."""
    duals: np.ndarray
    """The rows'."""
    infeasibility: float
    status: Status


def minimize(
    kinks: Kinks, start: np.ndarray, unit: float, systems: NewtonSystems, tol: float, max_steps: int
) -> Result:
    """`unit` is a typical residual. It stops when the duality gap is below `tol` of the objective."""
    envelope = Envelope(kinks, start, unit, systems)
    iterates = [Iterate(start, kinks.value(start, envelope.residuals), np.full(len(start), np.nan))]
    wanted = kinks.wanted_gap(start, envelope.residuals, unit, tol)
    share, last_distance, began, n_last_rounds = 1.0, np.inf, 0, 0

    for count in range(1, max_steps + 1):
        progress.report("solving", count)
        step = envelope.step(_ACCURACY * share**0.5)
        if count == 1:
            iterates[0] = iterates[0]._replace(gradient=step.gradient)
        is_stuck = count - began > _MOST_STEPS_IN_ROUND or n_last_rounds > _MOST_LAST_ROUNDS
        if is_stuck or envelope.width < EPS * unit or not np.isfinite(step.decrement):
            return Result(iterates, step.duals.rows, np.inf, Status.NO_PROGRESS)
        if step.decrement > share * envelope.width * envelope.distance(step.duals) + _NEGLIGIBLE * wanted:
            if (count - began) % _PATIENCE == 0:
                envelope.width *= _WIDENING
            continue

        point, residuals, duals = envelope.estimate()
        iterates.append(Iterate(point, kinks.value(point, residuals), step.gradient))
        wanted = kinks.wanted_gap(point, residuals, unit, tol)
        complementarity = kinks.complementarity(residuals, duals.rows)
        # The step to the penalty's kinks and bounds costs this much under its l2 part.
        complementarity += kinks.penalty.curvature @ (point - envelope.point) ** 2 / 2
        if complementarity > wanted / 2:
            distance = envelope.distance(duals)
            is_rough = distance > _SHRINKING * last_distance
            envelope.width /= _narrowing(envelope, step, complementarity, count - began)
            envelope.anchor, last_distance, n_last_rounds = duals, distance, 0
        else:
            balanced = kinks.balanced(duals.rows)
            kkt_residual = envelope.kkt_residual(point, balanced)
            infeasibility = kinks.infeasibility(kkt_residual)
            if kinks.complementarity(residuals, balanced) + infeasibility <= wanted:
                iterates[-1] = iterates[-1]._replace(gradient=kkt_residual)
                return Result(iterates, balanced, infeasibility, Status.STOPPED)
            # The anchor will do. Only the duals' feasibility is left, which is the envelope's gradient.
            is_rough, n_last_rounds = True, n_last_rounds + 1
        share = max(share / _TIGHTENING, _LEAST_SHARE) if is_rough else min(share * _LOOSENING, 1)
        began = count
    return Result(iterates, envelope.anchor.rows, np.inf, Status.STEP_LIMIT)


def _narrowing(envelope: Envelope, step: Step, complementarity: float, n_steps: int) -> float:
    """What to divide the width by. That speeds the duals up, and makes the Newton systems harder."""
    if envelope.systems.may_factorize:
        return _EASY_NARROWING if n_steps == 1 else _NARROWING
    kinks = envelope.kinks
    infeasibility = kinks.infeasibility(np.where(kinks.penalty.curvature > 0, step.gradient, 0))
    return _NARROWING if complementarity > _LEADING * infeasibility else 1
