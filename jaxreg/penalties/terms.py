"""Users' functions of the coefficients, as one function of a solver's point."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.smoothing.interpreter import Kinked


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Term:
    """`factor * function(point / scale)`, summed over the predictors."""

    function: Kinked
    scale: Array
    factor: Array
    sources: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    """For each predictor, where its coefficients lie in a point; -1 for one that is held at zero."""

    @property
    def n_widths(self) -> int:
        return len(self.sources) * self.function.n_widths

    def summed(self, fn: Callable[..., Array], point: Array, *rows: Array) -> Array:
        """`fn(coef, *row)` for each predictor."""
        coefs = jnp.append(point / self.scale, 0)[np.array(self.sources, int)]
        if len(coefs) == 1:
            return self.factor * fn(coefs[0], *(each[0] for each in rows))
        return self.factor * jax.vmap(fn)(coefs, *rows).sum()

    def placed(self, sources: np.ndarray, scale: Array) -> "_Term":
        """Without the predictors that have no coefficient left, but for the first."""
        kept = [row for k, row in enumerate(sources.tolist()) if k == 0 or max(row, default=-1) >= 0]
        return replace(self, sources=tuple(map(tuple, kept)), scale=scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A `Smoothable`. Its changes of coordinates are those of a `Regularizer`."""

    parts: tuple[_Term, ...]

    @classmethod
    def of(cls, function: Kinked, coefficients: Coefficients, standardize: bool) -> "Terms":
        deviations, xp = coefficients.deviations, namespace(coefficients.deviations)
        scale = 1 / xp.where(deviations > 0, deviations, 1) if standardize else xp.ones_like(deviations)
        sources = tuple(range(coefficients.intercept, coefficients.intercept + coefficients.size))
        factor = xp.ones((), deviations.dtype)
        return cls((_Term(function, coefficients.padded(scale, 1), factor, (sources,)),))

    def __add__(self, other: "Terms") -> "Terms":
        return Terms(self.parts + other.parts)

    @property
    def is_smooth(self) -> bool:
        return all(part.function.sites.is_smooth for part in self.parts)

    @property
    def reached(self) -> np.ndarray:
        """Which parameters are some function's arguments."""
        sources = np.concatenate([np.ravel(part.sources) for part in self.parts])
        return np.isin(np.arange(len(self.parts[0].scale)), sources)

    @property
    def shares(self) -> np.ndarray:
        return np.concatenate([np.tile(part.function.shares, len(part.sources)) for part in self.parts])

    @property
    def footprint(self) -> int:
        return max(len(part.sources) * part.function.footprint for part in self.parts)

    def exact(self, point: Array) -> Array:
        return sum(part.summed(part.function.exact, point) for part in self.parts)

    def smoothed(self, point: Array, widths: Array) -> Array:
        shares = jnp.split(widths, np.cumsum([part.n_widths for part in self.parts])[:-1])
        return sum(
            part.summed(part.function.smoothed, point, own.reshape(len(part.sources), part.function.n_widths))
            for part, own in zip(self.parts, shares, strict=True)
        )

    def rescaled(self, scale: Array) -> "Terms":
        return Terms(tuple(replace(part, scale=part.scale * scale) for part in self.parts))

    def times(self, factor: Array) -> "Terms":
        return Terms(tuple(replace(part, factor=part.factor * factor) for part in self.parts))

    def take(self, indices: Any) -> "Terms":
        size = len(self.parts[0].scale)
        kept, places = np.arange(size)[indices], np.full(size + 1, -1)
        places[kept] = np.arange(len(kept))
        return Terms(
            tuple(
                part.placed(places[np.array(part.sources, int)], part.scale[indices]) for part in self.parts
            )
        )

    def tiled(self, count: int) -> "Terms":
        def tiled(part: _Term) -> _Term:
            sources, size = np.array(part.sources, int), len(part.scale)
            shifted = [np.where(sources < 0, -1, sources + k * size) for k in range(count)]
            return part.placed(np.vstack(shifted), namespace(part.scale).tile(part.scale, count))

        return Terms(tuple(map(tiled, self.parts)))
