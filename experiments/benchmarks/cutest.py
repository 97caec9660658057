"""`minimize` on the CUTEst problems of the sif2jax package: what it reaches, and how fast."""

import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxreg
from experiments.benchmarks.harness import Row, note, record, timed

_SAME_VALUE = 1e-6  # As a share of the value, or of 1.
_LISTED_DIGITS = 1e-5  # Many listed values have only six.
_FEASIBLE = 1e-6
_NEARBY = 1e-3  # As a share of each parameter: where a rival looks for a lower point.
_ZERO = 1e-12  # For a smaller parameter, it is a share of 1.
_TRUE_VALUES = {
    "HS5": -np.sqrt(3) / 2 - np.pi / 3,
    "HS34": -np.log(np.log(10)),
    "HS88": 1.36265681,
    "HS89": 1.36265681,
}
"""Hock and Schittkowski's own, where sif2jax lists another."""


class Problem(NamedTuple):
    name: str
    objective: Callable[[Any], Any]
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None
    constraints: list[tuple[str, Callable[[Any], Any]]]
    """SciPy's kind, and a function that must be zero, or zero or more."""
    listed: float | None

    def ours(self, **options: Any) -> Any:
        limits = [
            jaxreg.constraints.function(g, 0, 0 if kind == "eq" else None) for kind, g in self.constraints
        ]
        with warnings.catch_warnings(action="ignore"):
            return jaxreg.minimize(
                self.objective, self.start, bounds=self.bounds, constraints=limits, **options
            )

    def scipy(self, method: str, **options: Any) -> Callable[..., Any]:
        """A call of SciPy with jitted derivatives, which may be given another start and bounds."""
        both = _jitted(jax.value_and_grad, self.objective)
        product = jax.jit(lambda x, v: jax.jvp(jax.grad(self.objective), (x,), (v,))[1])
        keywords: dict[str, Any] = {"method": method, "options": options, "jac": True}
        if method == "trust-krylov":
            keywords["hessp"] = _in_numpy(product)
        if self.constraints:
            keywords["constraints"] = [
                {"type": kind, "fun": _in_numpy(jax.jit(g)), "jac": _in_numpy(_jitted(jax.jacfwd, g))}
                for kind, g in self.constraints
            ]

        def run(start: np.ndarray = self.start, bounds: Any = self.bounds) -> Any:
            with warnings.catch_warnings(action="ignore"):
                box = bounds and scipy.optimize.Bounds(*bounds)
                return scipy.optimize.minimize(
                    lambda x: tuple(map(np.array, both(x))), start, bounds=box, **keywords
                )

        return run

    def violation(self, point: np.ndarray) -> float:
        values = [(kind, np.asarray(jax.jit(g)(point))) for kind, g in self.constraints]
        return max([abs(v).max() if kind == "eq" else -v.min() for kind, v in values], default=0)

    def is_local_minimum(self, found: Any) -> bool:
        """Whether SciPy, from a nudge away and held nearby, finds nothing lower."""
        point, run = found.params, self.scipy("SLSQP" if self.constraints else "L-BFGS-B", ftol=1e-15)
        radius, (low, high) = (
            _NEARBY * np.where(abs(point) > _ZERO, abs(point), 1),
            self.bounds or (-np.inf, np.inf),
        )
        near = np.maximum(point - radius, low), np.minimum(point + radius, high)
        nudges = radius / 10 * np.random.default_rng(0).standard_normal((2, len(point)))
        ends = (run(np.clip(point + nudge, *near), near) for nudge in nudges)
        ends = (end for end in ends if np.isfinite(end.fun))
        is_lower = (not _is_as_low(found.value, end.fun) and self.violation(end.x) < 1e-12 for end in ends)
        return self.violation(point) <= _FEASIBLE and not any(is_lower)


@cache
def _jitted(derivative: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(derivative(fn))


def _in_numpy(fn: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda *args: np.array(fn(*args))


def _is_as_low(value: float, other: float, tolerance: float = _SAME_VALUE) -> bool:
    return bool(value <= other + tolerance * max(abs(other), 1))


@cache
def _sif2jax() -> Any:
    import sif2jax  # It takes many seconds.

    return sif2jax


def problems(*collections: str, fewest: int = 1, most: int = 100, named_as: str = "") -> Iterator[Problem]:
    """Those of sif2jax's lists with these names and sizes. Use them in 64-bit mode."""
    named = {each.name: each for name in collections for each in getattr(_sif2jax(), f"{name}_problems")}
    for name, each in sorted(named.items()):
        if not (re.match(named_as, name) and fewest <= each.y0.size <= most):
            continue
        bounds = getattr(each, "bounds", None)
        constraints = []
        for k, part in enumerate(
            jax.eval_shape(each.constraint, each.y0) if hasattr(each, "constraint") else ()
        ):
            if part is not None and part.size:
                constraints.append((("eq", "ineq")[k], partial(_constraint, each, k)))
        listed = _TRUE_VALUES.get(name, each.expected_objective_value)
        yield Problem(
            name,
            partial(lambda each, y: each.objective(y, each.args), each),
            np.array(each.y0, float),
            bounds and tuple(np.array(side, float) for side in bounds),
            constraints,
            None if listed is None else float(listed),
        )


def _constraint(problem: Any, k: int, point: Any) -> Any:
    return jnp.ravel(problem.constraint(point)[k])


def _tally(work: str, cases: Iterator[Problem], is_reached: Callable[[Problem, Any], bool]) -> None:
    """Note how many reach their target, and what became of the others."""
    outcomes: dict[str, list[str]] = {"reached": [], "at another local minimum": [], "not converged": []}
    outcomes |= {"as low, but not converged": [], "falsely converged": []}
    for problem in cases:
        try:
            found = problem.ours(max_seconds=20)
        except ValueError as error:
            note(f"{problem.name} was refused", str(error).partition(".")[0])
            continue
        if found.converged and not problem.is_local_minimum(found):
            outcome = "falsely converged"
        elif found.converged and is_reached(problem, found):
            outcome = "reached"
        elif not problem.constraints and is_reached(problem, found):
            outcome = "as low, but not converged"
        else:
            outcome = "at another local minimum" if found.converged else "not converged"
        outcomes[outcome].append(problem.name)
        print(problem.name, outcome, found.converged, found.value, problem.listed, len(found.history))
    count = sum(map(len, outcomes.values()))
    others = (
        f"{len(names)} {label}" + f" ({', '.join(names)})" * bool(names)
        for label, names in list(outcomes.items())[1:]
    )
    note(f"{count} {work}", f"{len(outcomes['reached'])} reached; {'; '.join(others)}")


@jax.enable_x64(True)
def hock_schittkowski() -> None:
    kinds = "constrained_minimisation", "constrained_quadratic", "bounded_minimisation"
    cases = [each for each in problems(*kinds, named_as=r"HS\d+$") if each.listed is not None]

    def is_reached(problem: Problem, found: Any) -> bool:
        return _is_as_low(found.value, problem.listed, _LISTED_DIGITS)

    _tally("Hock-Schittkowski problems, against the listed value", iter(cases), is_reached)
    ends = [(each, each.scipy("SLSQP", ftol=1e-12, maxiter=1000)()) for each in cases]
    reached = [
        _is_as_low(end.fun, each.listed, _LISTED_DIGITS) and each.violation(end.x) <= _FEASIBLE
        for each, end in ends
    ]
    note("The same for SciPy's SLSQP", f"{sum(reached)} reached")


def _is_as_low_as_scipy(problem: Problem, found: Any) -> bool:
    runs = problem.scipy("SLSQP", ftol=1e-15, maxiter=3000), problem.scipy("L-BFGS-B", ftol=1e-15, gtol=1e-12)
    return _is_as_low(found.value, np.nanmin([run().fun for run in runs]))


@jax.enable_x64(True)
def against_scipy(kind: str, most: int) -> None:
    work = f"{kind} problems of up to {most} variables, against the better of SLSQP and L-BFGS-B"
    _tally(work, problems(f"{kind}_minimisation", most=most), _is_as_low_as_scipy)


def _by_optimistix(problem: Problem, solver: Any) -> Callable[[], Any]:
    def objective(point: Any, _: None) -> Any:
        return problem.objective(point)

    def run() -> Any:
        found = optimistix.minimise(
            objective, solver, jnp.asarray(problem.start), max_steps=20_000, throw=False
        )
        return np.asarray(found.value)

    return run


def _summary(work: str, rival: str, pairs: list[tuple[float, float]]) -> None:
    ours, theirs = (statistics.geometric_mean(times) for times in zip(*pairs, strict=True))
    work = f"`minimize`, {work}: mean of {len(pairs)} problems"
    record(Row(work, ours, theirs / ours, f"{rival} {1e3 * theirs:.3g}", rival))


def warm(fewest: int, most: int, every: int = 1) -> None:
    """Against the fastest peer that gets as low. A problem that none solves as well is left out."""
    pairs, rival = [], "SciPy"
    for problem in list(problems("unconstrained_minimisation", fewest=fewest, most=most))[::every]:
        if not (found := problem.ours(max_seconds=5)).converged:
            continue
        peers = [problem.scipy("L-BFGS-B", ftol=1e-15, gtol=1e-8, maxiter=5000)]
        if most > 100:
            peers += [problem.scipy("trust-krylov", gtol=1e-8, maxiter=200)]
            peers += [_by_optimistix(problem, optimistix.LBFGS(1e-8, 1e-8))]
            rival = "the fastest of L-BFGS-B, trust-krylov and optimistix"
        else:
            peers += [problem.scipy("BFGS", gtol=1e-8)]
        runs = [timed(peer, budget=0) for peer in peers]
        value = jax.jit(problem.objective)
        times = [seconds for seconds, end in runs if _is_as_low(value(getattr(end, "x", end)), found.value)]
        if times:
            pairs.append((timed(problem.ours, budget=0)[0], min(times)))
            print(problem.name, len(problem.start), len(found.history), *pairs[-1])
    _summary(
        f"warm, {fewest:,} to {most:,} variables" if fewest < most else f"warm, {most} variables",
        rival,
        pairs,
    )


@jax.enable_x64(True)
def first_call() -> None:
    def seconds(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    jax.clear_caches()
    # Each problem gets a constant added, so that no earlier case has compiled it.
    cases = [
        each._replace(objective=partial(_shifted, each)) for each in problems("unconstrained_minimisation")
    ]
    pairs = [
        (seconds(each.ours), seconds(_by_optimistix(each, optimistix.BFGS(1e-8, 1e-8))))
        for each in cases[::8]
    ]
    _summary("first call, compile included", "optimistix", pairs[1:])


def _shifted(problem: Problem, point: Any) -> Any:
    return problem.objective(point) + 1


@jax.enable_x64(True)
def batched(size: int, count: int = 10_000) -> None:
    def rosenbrock(point: Any, shift: Any) -> Any:
        return jnp.sum(100 * (point[1:] - point[:-1] ** 2) ** 2 + (shift - point[:-1]) ** 2)

    rng = np.random.default_rng(0)
    starts, shifts = rng.uniform(-1, 1, (count, size)), rng.uniform(0.5, 1, count)
    solver = optimistix.BFGS(1e-8, 1e-8)
    ours = jax.jit(jax.vmap(lambda start, shift: jaxreg.minimize(rosenbrock, start, (shift,))))
    theirs = jax.jit(
        jax.vmap(
            lambda start, shift: (
                optimistix.minimise(rosenbrock, solver, start, shift, max_steps=2000, throw=False).value
            )
        )
    )
    (seconds, found), (rival, _) = (
        timed(lambda run=run: jax.block_until_ready(run(starts, shifts))) for run in (ours, theirs)
    )
    assert found.converged.all()
    work = f"`minimize` under `vmap`, {count:,} problems of {size} variables"
    record(Row(work, seconds, rival / seconds, f"optimistix {1e3 * rival:,.0f}", "optimistix"))


CASES = {
    "hock_schittkowski": hock_schittkowski,
    "bounded": partial(against_scipy, "bounded", 30),
    "unconstrained": partial(against_scipy, "unconstrained", 100),
    "warm_2": partial(warm, 2, 2),
    "warm_few": partial(warm, 3, 29, every=3),
    "warm_many": partial(warm, 30, 100),
    "warm_large": partial(warm, 1000, 5000, every=2),
    "first_call": first_call,
    "batched_2": partial(batched, 2),
    "batched_8": partial(batched, 8),
}
