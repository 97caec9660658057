"""`estimate`: any JAX function of a fit's parameters, differentiated for the delta method."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.inference.predictions.quantities import Quantities
from jaxreg.inference.reports.markup import first_few
from jaxreg.inference.testing.hypotheses import rows_named
from jaxreg.objectives.curve import jacobian
from jaxreg.objectives.indexing import check_indices
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla

_UNNAMED = "estimate"
_NULL_STEP = 0.1  # Of the standardised point's size: far above rounding, and seldom out of a domain.
_SAME = 1e-7  # Relative to the terms that cancel in a function that the move leaves as it is.


class Estimation:
    """For a result with `_estimates`, a flat `_point` of its free parameters, and that point's two forms."""

    def estimate(self: Any, fn: Callable[[Any], Any], *, named: bool = False) -> Quantities:
        """A function of the parameters, with its standard error and interval by the delta method.

        Args:
            fn: A JAX function of `params`, run in float64. It returns a number, an array, or a dict of
                those, whose keys become the names.
            named: Hand `fn` a dict from each parameter's name to its value instead.

        >>> import jaxreg
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1], loss=jaxreg.losses.logistic)
        >>> odds = fit.estimate(lambda p: jnp.exp(p[1]))
        >>> odds.params.round(3), odds.stderr().round(3)
        (array([3.]), array([5.477]))
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of the parameters, as lambda p: p[1] / p[2], not {fn!r}.")
        names: list[str] = []
        as_given = self._by_name if named else self._structured

        def flat(point: Array) -> Array:
            parts = list(_named_parts(fn(as_given(point)), ""))
            names[:] = [name for stem, part in parts for name in _entry_names(stem, part.shape)]
            if not names:
                raise ValueError("fn must return at least one number.")
            return jnp.concatenate([part.ravel() for _, part in parts])

        require_xla()
        with working():
            _check_traceable(flat, self._point)
            values, derivatives = map(np.array, jacobian(flat, self._point))
            for j in np.flatnonzero(~np.isfinite(values + derivatives.sum(axis=1)))[:1]:
                fault = "has no finite derivative" if np.isfinite(values[j]) else f"is {values[j]}"
                raise ValueError(f"fn's result {names[j]!r} {fault} at the fitted parameters.")
            is_undetermined = self._undetermined(flat, values, derivatives)
        return Quantities(values, names, "Functions of the parameters", self, derivatives, is_undetermined)

    def _undetermined(self, fn: Callable[[Array], Array], values: Array, derivatives: Array) -> np.ndarray:
        """Which values have no errors, for a reason that the covariance will not show."""
        return np.zeros(len(values), bool)


class TreeEstimation(Estimation):
    """For a result whose parameters are a pytree, which its `_unknowns` describe."""

    def __getitem__(self: Any, name: str) -> Any:
        """The parameter with this name, or an array of a leaf's."""
        layout = self._unknowns.layout
        return layout.flat(self.params)[rows_named({"name": layout.names}, name)]

    @property
    def _shown_params(self: Any) -> str:
        layout = self._unknowns.layout
        return first_few(layout.names, layout.flat(self.params))

    @property
    def _point(self: Any) -> np.ndarray:
        return self._unknowns.layout.flat(self.params)[self._unknowns.free]

    def _structured(self: Any, point: Array) -> Any:
        return self._unknowns.params(point)

    def _by_name(self: Any, point: Array) -> dict[str, Array]:
        layout = self._unknowns.layout
        return dict(zip(layout.names, layout.flat(self._structured(point)), strict=True))


class LinearEstimation(Estimation):
    """For a linear model, whose aliased parameters can move along straight lines at no cost."""

    @property
    def _point(self: Any) -> np.ndarray:
        return self.params.ravel()

    def _structured(self: Any, point: Array) -> Array:
        return point.reshape(self.params.shape)

    def _by_name(self: Any, point: Array) -> dict[str, Array]:
        return dict(zip(self.flat_names, point, strict=True))

    def _undetermined(self: Any, fn: Callable[[Array], Array], values: Array, derivatives: Array) -> Any:
        """The derivatives alone would pass `a * b` for two copies of a column, since `a` equals `b`."""
        move = self._null_move()
        if move is None:
            return np.zeros(len(values), bool)
        moved = jacobian(fn, self._point + move)[0]
        return ~(abs(moved - values) <= _SAME * (abs(derivatives) @ (abs(move) + abs(self._point))))

    def _null_move(self: Any) -> np.ndarray | None:
        """A change of the parameters that fits as well; None if there is none, or there are no errors."""
        if self.is_unique or self._analysis.refusal:
            return None
        with suppress(ValueError):  # A fit that was saved without its errors.
            span, working_params = self._analysis.span, np.atleast_2d(self.working_params)
            # What a random sum of the null vectors leaves as it is, each of them does.
            shares = np.random.default_rng(0).uniform(1, 2, (len(working_params), span.null.shape[1]))
            slopes = shares @ span.null.T
            if slopes.any():
                size = np.linalg.norm(span.scaling.to_inner(working_params)) or 1.0
                step = np.pad(slopes, ((0, 0), (int(span.scaling.intercept), 0)))
                move = span.scaling.to_outer(step * _NULL_STEP * size / np.linalg.norm(step)).ravel()
                return move if self.basis is None else self.basis @ move
        return None


def _check_traceable(fn: Callable[[Array], Array], point: np.ndarray) -> None:
    try:
        closed = fresh_jaxpr(fn, point)[0]
    except (TypeError, LookupError) as error:
        error.add_note(
            "fn must use jax.numpy. It gets the parameters in the form of fit.params, or with named=True as "
            "a dict under the names that the summary shows."
        )
        raise
    check_indices("fn", closed.jaxpr, [*closed.consts, None])


def _named_parts(result: Any, name: str) -> Iterator[tuple[str, Array]]:
    """The arrays in a function's result, in the order in which it wrote them."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _named_parts(part, f"{name}.{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for place, part in enumerate(result):
            yield from _named_parts(part, f"{name or _UNNAMED}[{place}]")
    elif result is None or not jnp.issubdtype(jnp.asarray(result).dtype, jnp.floating):
        raise ValueError(f"fn must return real numbers that vary smoothly, but {name or 'it'} is {result!r}.")
    else:
        yield name or _UNNAMED, jnp.asarray(result)


def _entry_names(stem: str, shape: tuple[int, ...]) -> list[str]:
    return [stem + (str(list(index)) if index else "") for index in np.ndindex(shape)]
