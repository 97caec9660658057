"""The members of a fit that describe its smooths and random effects."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.predictions.quantities import Quantities
from jaxreg.inputs.coding import FactorUse
from jaxreg.inputs.design import Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.smooths import Ridge, Smooth, ridges, ridges_called

_GRID = 200


class Smooths:
    @property
    def edf(self: Any) -> float | None:
        """The effective degrees of freedom in all, the intercept included. `aic` and `bic` count these.

        Without smooths it is the number of independent parameters; None under a penalty that was given.

        >>> import jaxreg
        >>> x = np.linspace(0, 1, 50)
        >>> wave = {"x": x, "y": np.sin(6 * x) + np.cos(99 * x) / 3}
        >>> round(jaxreg.fit("y ~ s(x)", wave).edf), jaxreg.fit("y ~ x", wave).edf
        (7, 2)
        """
        n_free = self._analysis.goodness.n_free
        return None if n_free is None else n_free - self.loss.is_estimated

    def smooth_at(self: Any, name: str, X: Any) -> Quantities:
        """One smooth's part of the linear prediction, which averages zero over the fitted rows.

        Its `conf_int()` is the band that `plot_smooths` draws.

        Args:
            name: A key of `smooths`, or the name of the column where that leaves no doubt.
            X: Values of that column, or a frame that holds it.

        >>> import jaxreg
        >>> x = np.linspace(0, 1, 50)
        >>> fit = jaxreg.fit("y ~ s(x)", {"x": x, "y": np.sin(6 * x) + np.cos(99 * x) / 3})
        >>> fit.smooth_at("x", [0.25, 0.75]).conf_int().round(1)
        array([[ 0.8,  1.1],
               [-1.1, -0.8]])
        """
        ridge = _smooth_named(name, self.encoder.design)
        alone = Terms((ridge.factor,), ((FactorUse(0, True),),))
        encoder = Encoder(alone.inputs, by_name=True, design=alone, ordered=False)
        curves = encoder(X)
        encoder.linear(X, curves, np.zeros(len(ridge.columns)))  # It refuses what `predict` would.
        return _term(self, ridge, np.asarray(curves))

    def plot_smooths(self: Any, axes: Any = None, *, level: float = 0.95, **errors: Any) -> Sequence[Any]:
        """A panel for each smooth, with its band, and for each random effect, with its levels' intervals.

        Args:
            axes: One matplotlib Axes for each panel. They are returned. The curves of `by=` share a panel.
            errors: `kind`, `groups` and the like, as in `stderr`.

        >>> import jaxreg, matplotlib.figure
        >>> x = np.linspace(0, 1, 50)
        >>> fit = jaxreg.fit("y ~ s(x)", {"x": x, "y": np.sin(6 * x) + np.cos(99 * x) / 3})
        >>> fit.plot_smooths([matplotlib.figure.Figure().subplots()])[0].get_ylabel()
        's(x)'
        """
        from jaxreg.plots import smooths as plots

        def drawn(ridge: Ridge, curves: np.ndarray) -> plots.Drawn:
            term, ends = _term(self, ridge, curves), None
            with suppress(NoErrorsError):
                ends = term.conf_int(level=level, **errors)
            return plots.Drawn(":".join(ridge.crossed), self.smooths[ridge.name].edf, term.params, ends)

        terms = [list(own) for _, own in groupby(ridges(self.encoder.design), lambda ridge: ridge.term)]
        if not terms:
            raise ValueError('This fit has no smooths. Write them in its formula, as in "y ~ s(x)".')
        axes = plots.panels(axes, len(terms))
        for own, ax in zip(terms, axes, strict=True):
            factor = own[0].factor
            if isinstance(factor, Smooth):
                grid = np.linspace(factor.basis.knots[0], factor.basis.knots[-1], _GRID)
                parts = [drawn(ridge, factor.basis(grid).T) for ridge in own]
                rug = None if self.data is None else factor.argument(self.data.resident.inputs)
                plots.curves(grid, parts, rug, (factor.call.argument.name, factor.name), factor.is_dated, ax)
            else:
                parts = [drawn(ridge, np.eye(len(ridge.columns))) for ridge in own]
                plots.effects(factor.levels or (), parts, factor.name, ax)
        return axes


def _smooth_named(name: str, design: Terms | None) -> Ridge:
    smooths = [ridge for ridge in ridges(design) if isinstance(ridge.factor, Smooth)]
    chosen = [ridge for ridge in ridges_called(design, name) if isinstance(ridge.factor, Smooth)]
    if len(chosen) != 1:
        names = [ridge.name for ridge in chosen or smooths]
        choice = f"one of {listed(names)}" if names else "a smooth, and this fit has none"
        raise ValueError(f"name must be {choice}; {name!r} is not.")
    return chosen[0]


def _term(fit: Any, ridge: Ridge, curves: np.ndarray) -> Quantities:
    """`curves` has a row for each value, over the ridge's columns."""
    jacobian = np.zeros((len(curves), len(fit.params)))
    jacobian[:, fit.has_intercept + ridge.columns] = curves
    names = [f"{ridge.name} | {row}" for row in range(len(curves))]
    return Quantities(jacobian @ fit.params, names, ridge.name, fit, jacobian, np.zeros(len(curves), bool))
