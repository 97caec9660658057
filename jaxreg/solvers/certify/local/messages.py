"""What a finding of the optimality test means to a user."""

from collections.abc import Sequence

import numpy as np

from jaxreg.errors import listed
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

SADDLE = "The gradient is zero, but at a saddle point, not a minimum. Leave solver out."
UNBOUNDED = "The objective falls without bound, so it has no minimum. Check its sign."
FADING = (
    "The objective keeps falling, ever more slowly, so it has no minimum along this path (as when classes "
    "are separated). Add a penalty, or start elsewhere."
)
KINKED = (
    "The objective has a kink near the result, as abs and maximum do, and Newton's method makes no headway "
    "there. Smooth it, or use fit or fit_curve, which handle kinked losses exactly."
)

_FOR_FUNCTIONS = {
    Finding.ROUGH: (
        "The objective's values and slopes disagree near the result, so no minimum can be confirmed. It is "
        "not smooth there, or is lost in rounding."
    ),
    Finding.SHORT: (
        "Lower points still lie nearby, along a valley that may have no minimum. Start again from the "
        "result, or elsewhere."
    ),
    Finding.ASYMPTOTE: FADING,
    Finding.PLATEAU: (
        "The objective is level here only because terms of it underflow or saturate, so this is no minimum. "
        "Start elsewhere, or add a penalty."
    ),
    Finding.WALL: (
        "The objective is not finite just beyond the result, and has no minimum before that edge. "
        "Transform the parameters so that all values are allowed, as with exp."
    ),
    Finding.SADDLE: SADDLE,
}
_FOR_CURVES = _FOR_FUNCTIONS | {
    Finding.ASYMPTOTE: (
        "The fit keeps improving as {names} grow without bound or fade away, so this is no minimum. "
        "Start nearer the data, set bounds, or simplify the model."
    ),
    Finding.PLATEAU: (
        "The model does not respond to {names} where the fit ended, since terms of it underflow or saturate, "
        "so this is no minimum. Start nearer the data."
    ),
    Finding.WALL: (
        "The model or its loss is not finite just beyond this value of {names}, and has no minimum before "
        "that edge. Set bounds, or start elsewhere."
    ),
}


def function_failure(verdict: Verdict) -> str | None:
    """Why the test did not pass, if it did not."""
    return _FOR_FUNCTIONS.get(verdict.finding)


def curve_failure(verdict: Verdict, names: Sequence[str]) -> str | None:
    """The same for a curve, whose free parameters have these names."""
    if verdict.passed:
        return None
    shares = abs(verdict.direction)
    involved = [names[j] for j in np.flatnonzero(shares >= shares.max() / 10).tolist()]
    return _FOR_CURVES[verdict.finding].format(names=listed(involved))
