"""`Race`: what `compare` returns, with its table and its figures."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxreg.fitting.races.landscape import Landscape, flat_params, flat_path
from jaxreg.inference.reports.markup import aligned

_SETTLED_SHARE = 0.25  # Of a noisy run's steps: those at the end, over which its gap is averaged.


class Repeats(NamedTuple):
    """Runs of one solver that differ in their seed or their step size.

    >>> import jaxreg
    >>> solvers = {"gd": jaxreg.solvers.GradientDescent(max_steps=20)}
    >>> race = jaxreg.compare([1, 2, 3, 4], [2, 4, 5, 8], solvers=solvers, step_sizes=[0.1, 0.5, 1])
    >>> race.sweeps["gd"].gaps.shape
    (3, 21)
    """

    steps: np.ndarray
    """The step at each column of `gaps`."""
    gaps: np.ndarray
    """A row for each run. One that has overflowed is infinite."""


@dataclass(frozen=True)
class KnownOptimum:
    """A reference that is no solver's result: the user's own, or the best point seen."""

    params: Any
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Race:
    """The result of `compare`. Each mapping has the solvers' names as keys; `print` it for a table.

    >>> import jaxreg
    >>> race = jaxreg.compare([1, 2, 3, 4], [2, 4, 5, 8], solvers={"gd": jaxreg.solvers.GradientDescent()})
    >>> race.reference.solver, race.steps["gd"] < 10
    ('ClosedForm', True)
    """

    reference: Any
    """The result that the others are measured against."""
    reference_kind: str
    """"optimum", if it passed the optimality test; "given", by the user; or "best seen"."""
    reference_seconds: tuple[float, float]
    """The reference's compile and run time."""
    fits: dict[str, Any]
    """Each solver's result."""
    gaps: dict[str, np.ndarray]
    """How far the objective lies above the reference's, at each row of the history."""
    errors: dict[str, float]
    """How far from the reference's parameters a run ends, as a share of their length; or, where they are
    zero, of the start's."""
    compile_seconds: dict[str, float]
    """Time spent on tracing and compiling."""
    run_seconds: dict[str, float]
    """The rest of each solver's time, after the first pass over the rows, which all share."""
    standardized: dict[str, bool]
    """For the first-order solvers, whether each saw rescaled parameters."""
    noisy: frozenset[str]
    """The names of those that drew mini-batches."""
    rates: dict[str, float]
    """The factor by which theory says each step shrinks the gap, from the Hessian's eigenvalues at the
    optimum. It is known for a fixed step, with or without momentum, on all rows and up to 200 parameters."""
    repeats: dict[str, Repeats]
    """With `seeds`, each noisy solver's runs."""
    sweeps: dict[str, Repeats]
    """With `step_sizes`, each `GradientDescent`'s runs."""
    landscape: Landscape | None = field(compare=False)
    """None once the race has been pickled.

    :meta private:
    """

    @property
    def steps(self) -> dict[str, int]:
        """How many updates each solver made."""
        return {name: int(fit.history.steps[-1]) for name, fit in self.fits.items()}

    @property
    def final_gaps(self) -> dict[str, float]:
        """The gap where each run ends. For a noisy one, its mean over the last quarter and over any seeds."""
        return {name: self._final_gap(name) for name in self.fits}

    def plot(self, ax: Any = None, *, x: str = "steps", theory: bool = True) -> Any:
        """Draw each solver's gap against its "steps" or "seconds", and return the axes. Needs matplotlib.

        Dashed lines have the slopes of `rates`. With `seeds`, a line is their median, in a band that holds
        the middle 80%. Seconds leave out compiling, and are spread evenly over the steps.

        >>> import jaxreg
        >>> race = jaxreg.compare([1, 2, 3], [2, 4, 5], solvers={"gd": jaxreg.solvers.GradientDescent()})
        >>> len(race.plot().lines)
        1
        """
        from jaxreg.plots.race import GapCurve, gaps

        if x not in ("steps", "seconds"):
            raise ValueError(f"x must be 'steps' or 'seconds', not {x!r}.")
        curves = {}
        for name in self.fits:
            step_length = 1 if x == "steps" else self.run_seconds[name] / max(self.steps[name], 1)
            curves[name] = GapCurve(*self._runs(name), step_length, self.rates.get(name) if theory else None)
        baseline = "the best value seen" if self.reference_kind == "best seen" else "the optimum"
        return gaps(curves, "step" if x == "steps" else x, f"objective above {baseline}", ax)

    def plot_paths(self, ax: Any = None, *, params: Any = None) -> Any:
        """Draw the iterates on the objective's contours, and return the axes. Needs matplotlib.

        `params` gives two parameters, by name or position; the others are held at the reference. By default,
        with more than two, the plane is that of the paths' two leading directions, through the reference.

        >>> import jaxreg
        >>> race = jaxreg.compare([1, 2, 3], [2, 4, 5], solvers={"gd": jaxreg.solvers.GradientDescent()})
        >>> race.plot_paths().get_ylabel()
        'x0'
        """
        from jaxreg.plots.paths import paths

        if self.landscape is None:
            raise ValueError("A pickled race drops its objective, and plot_paths needs it. Compare again.")
        iterates = {name: flat_path(fit.history) for name, fit in self.fits.items()}
        return paths(iterates, self.gaps, flat_params(self.reference.params), self.landscape, params, ax)

    def _runs(self, name: str) -> Repeats:
        return self.repeats.get(name) or Repeats(self.fits[name].history.steps, self.gaps[name][None])

    def _final_gap(self, name: str) -> float:
        steps, gaps = self._runs(name)
        if name not in self.noisy:
            return float(gaps[0, -1])
        return float(gaps[:, steps >= (1 - _SETTLED_SHARE) * steps[-1]].mean())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"landscape": None}

    def __repr__(self) -> str:
        def row(name: str, fit: Any, *figures: str, seconds: tuple[float, float]) -> list[str]:
            times = (f"{1e3 * part:.1f}" for part in seconds)
            return [name, _yes_or_no(fit.converged), str(fit.history.steps[-1]), *figures, *times]

        table = [
            ["solver", "converged", "steps", "gap", "coef error", "standardised", "compile ms", "run ms"]
        ]
        if hasattr(self.reference, "history"):
            name = f"{getattr(self.reference, 'solver', '')} (reference)".strip()
            table.append(row(name, self.reference, "-", "-", "-", seconds=self.reference_seconds))
        for name, gap in self.final_gaps.items():
            figures = f"{gap:.1e}", f"{self.errors[name]:.1e}", _yes_or_no(self.standardized.get(name))
            seconds = self.compile_seconds[name], self.run_seconds[name]
            table.append(row(str(name), self.fits[name], *figures, seconds=seconds))
        return "\n".join(aligned(table) + self._notes())

    def _notes(self) -> list[str]:
        notes = []
        if self.noisy:
            seeds = f" and {len(next(iter(self.repeats.values())).gaps)} seeds" if self.repeats else ""
            notes.append(f"With mini-batches, the gap is the mean over the last quarter of the steps{seeds}.")
        if self.reference_kind == "best seen":
            notes.append(f"The reference is the best value seen, {self.reference.value:.6g}, not an optimum.")
        return notes


def _yes_or_no(flag: bool | None) -> str:
    return "-" if flag is None else "yes" if flag else "no"
