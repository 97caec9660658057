"""The check itself: a glance for a counterexample, a proof, and then a thorough search."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jaxreg.convexity.domain import Box, flat_function, resolve
from jaxreg.convexity.names import Names
from jaxreg.convexity.report import CONVEX, NOT_CONVEX, UNKNOWN, Report
from jaxreg.convexity.rolling import rolled
from jaxreg.convexity.variables import Variables
from jaxreg.jaxprs import traced
from jaxreg.runtime import using_xla

_MOST_VARIABLES = 2**21  # The search holds about a kilobyte for each.


def check(
    fn: Callable[..., Any],
    box: Box | None = None,
    args: tuple[Any, ...] = (),
    *,
    like: Any = None,
    constraints: Any = None,
    seed: int = 0,
) -> Report:
    """Prove that `fn(x, *args)` is convex in `x` on a box, or find a chord that shows it is not.

    The box's ends give the shape of `x`. Pass `like`, any pytree, to give the shape instead; without a box
    the domain is everywhere. An end at which the function is not finite counts as open. The work is done
    in float64, and JAX's global settings are left as they are.

    `constraints` cut the box. They are the linear ones of `jaxreg.constraints`, and `positive_definite`.

    >>> import jax.numpy as jnp
    >>> check(lambda x: x * jnp.exp(x), Box(-2, np.inf)).verdict
    'convex'
    >>> check(lambda x: x * jnp.exp(x), like=0.0).verdict
    'not convex'
    >>> from jaxreg.constraints import simplex
    >>> check(lambda w: -w[0] * w[1], like=np.zeros(2), constraints=[simplex()]).verdict
    'convex'
    """
    from jaxreg.convexity.proof.attempt import prove
    from jaxreg.convexity.search.stages import Search

    low, high, layout = resolve(box, like, _MOST_VARIABLES)
    variables = Variables.under(constraints, low, high, layout)
    feasible = variables.feasible

    def restore(point: np.ndarray) -> Any:
        return layout.unflatten(variables.input_at(point).copy())

    with using_xla(), np.errstate(all="ignore"):
        flat = flat_function(fn, layout, args)
        written = traced(lambda point: flat(variables.input_at(point)), (feasible.size,))
        program = rolled(written)
        search = Search(program, feasible, seed)
        report = Report(UNKNOWN, function=lambda x: fn(x, *args))
        if (found := search.glance()) is None:
            names = Names.of(fn, args, layout, variables)
            attempt = prove(program, feasible, names)
            if not attempt.proved and program is not written:
                # Terms that were rolled together may each need an argument of their own.
                attempt = replace(prove(written, feasible, names), doubts=attempt.doubts)
            if attempt.proved:
                report = replace(report, verdict=CONVEX, steps=attempt.steps, **asdict(attempt.constants))
            else:
                report, found = replace(report, obstacle=attempt.obstacle), search.scour(attempt.doubts)
        if found:
            witness, values = (restore(found.a), restore(found.b), 0.5), tuple(found.values.tolist())
            report = replace(report, verdict=NOT_CONVEX, witness=witness, witness_values=values)
        if report.verdict != CONVEX and (point := search.undefined_at()) is not None:
            report = replace(report, undefined_at=restore(point))
    # An eigenvalue below what was proved, or a negative one that no chord bears out, is rounding.
    floor = -np.inf if found else report.strong_convexity or 0.0
    least = float(np.maximum(search.min_eigenvalue, floor))
    return replace(report, chords=search.chords, hessians=search.hessians, min_eigenvalue=least)


def assert_convex(
    fn: Callable[..., Any],
    box: Box | None = None,
    args: tuple[Any, ...] = (),
    *,
    like: Any = None,
    constraints: Any = None,
    allow_unknown: bool = False,
) -> Report:
    """For your own tests: raise `AssertionError`, with the report, unless `fn` is proved convex.

    With `allow_unknown`, only a counterexample or a point where `fn` is undefined fails.

    >>> assert_convex(lambda x: abs(x - 1), like=0.0).verdict
    'convex'
    """
    __tracebackhide__ = True
    report = check(fn, box, args, like=like, constraints=constraints)
    if report.verdict == CONVEX or (
        allow_unknown and report.verdict == UNKNOWN and report.undefined_at is None
    ):
        return report
    raise AssertionError(str(report))
