"""`fit_likelihood`: the maximum of a log density that the user wrote."""

from collections.abc import Callable
from typing import Any

from jaxreg.backend import Array, is_traced
from jaxreg.errors import RankWarning, warn
from jaxreg.fitting.functions.minimize import minimize
from jaxreg.fitting.functions.result import Minimized
from jaxreg.fitting.likelihoods.result import LikelihoodFit
from jaxreg.fitting.likelihoods.setup import LogLikelihood
from jaxreg.penalties.arguments import as_penalty
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla

_TRACED = "fit_likelihood cannot run under jit, vmap or grad; minimize can."


def fit_likelihood(
    log_density: Callable[..., Array],
    start: Any,
    args: tuple[Any, ...] = (),
    solver: Any = None,
    *,
    bounds: Any = None,
    fixed: Any = None,
    constraints: Any = None,
    penalty: Any = None,
    has_aux: bool = False,
    **options: Any,
) -> LikelihoodFit:
    """Maximise the sum of `log_density(params, *args)`, in float64, for estimates with standard errors.

    The other keywords, `options` included, are those of `minimize`. Its objective is the negative sum, plus
    any `penalty`.

    Args:
        log_density: A JAX function that returns each row's log density, or their total. Sandwich errors and
            `bic` need the rows.
        start: The first parameters: any pytree of numbers, such as a dict.
        args: Further arguments of `log_density`, such as the data.

    >>> from jax.scipy.stats import poisson
    >>> fit = fit_likelihood(lambda p, y: poisson.logpmf(y, p["rate"]), {"rate": 1}, ([2, 7, 4, 3],))
    >>> fit
    LikelihoodFit(4 rows, log-likelihood -8.01, converged: rate=4)
    >>> fit.conf_int().round(2), fit.conf_int(method="profile").round(2)
    (array([[2.04, 5.96]]), array([[2.35, 6.29]]))
    """
    require_xla()
    if not callable(log_density):
        kind = type(log_density).__name__
        raise TypeError(f"log_density must be a function log_density(params, *args), not {kind}.")
    if is_traced((start, args)):
        raise TypeError(_TRACED)
    likelihood = LogLikelihood.of(log_density, start, args, bounds, fixed, constraints, has_aux)
    options |= {"bounds": bounds, "fixed": fixed, "constraints": constraints, "has_aux": has_aux}
    try:
        found = minimize(likelihood.negative, start, likelihood.args, solver, penalty=penalty, **options)
    except ValueError as error:
        with working():
            likelihood.check_start(error)
        raise
    if not isinstance(found, Minimized):
        raise TypeError(_TRACED)
    with working():
        fit = LikelihoodFit.of(likelihood, found, is_penalized=not as_penalty(penalty).is_zero)
    if found.kind == "flat" and fit.unidentified:
        warn(f"{fit._unidentified_note} Hold a parameter with fixed=, or add a constraint.", RankWarning)
    return fit
