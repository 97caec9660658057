"""`Likelihood`: a built-in model of a target's whole distribution, with a predictor for each parameter."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar
from jaxreg.losses.hessians import DenseHessians
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.replay import on_rows


class Guess(NamedTuple):
    """A constant model from which to start. Each array has an entry for each predictor."""

    origin: Any
    units: Any
    """A change in the prediction that moves a row's loss by about 1."""


class Fault(NamedTuple):
    """Targets that a loss does not accept."""

    rows: np.ndarray
    """A mask."""
    rule: str
    """What the targets must be."""


@dataclass(frozen=True, repr=False)
class Likelihood(VectorLoss, ABC):
    """Its formula is a row's negative log-likelihood, less `log_constants`.

    The first predictor has the columns. Without formulas of their own, the others are shared by all rows.
    """

    labels: ClassVar[tuple[str, ...]] = ()
    """The predictors' names."""
    target_names: ClassVar[tuple[str, ...]] = ("y",)
    """What each column of targets holds."""
    is_of_counts: ClassVar[bool] = False
    """Counts seldom vary as their loss says, so their errors are the sandwich by default."""
    is_unimodal: ClassVar[bool] = False
    """Whether it is convex in `(coef / scale, 1 / scale)`, so that with one scale it has one minimum."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        if not jnp.ndim(prediction):
            return super().__call__(prediction, target)
        return self.family.formula(jnp.asarray(prediction), jnp.asarray(target), *self.arguments)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What the formula takes after the target."""
        return self.parameters

    def derivatives(self, predictions: Array, targets: Array, width: Scalar | None = None) -> tuple[Any, ...]:
        y = targets if targets.ndim == 1 else tuple(targets.T)
        return replayed(self.family.formula, predictions, y, self.arguments)

    def settled(self, size: int, targets: Array, dtype: Any) -> Self:
        return replace(self, size=size)

    def faults(self, y: np.ndarray) -> Iterator[Fault]:
        """Among finite targets."""
        yield from ()

    @abstractmethod
    def statistics(self, y: np.ndarray, offset: np.ndarray | float) -> Sequence[np.ndarray]:
        """Some numbers for each row, whose moments `guess` needs. `offset` is the first predictor's."""

    @abstractmethod
    def guess(self, means: np.ndarray, deviations: np.ndarray) -> Guess:
        """From those moments. It raises `NoMinimumError` where they show that there is none."""

    def log_constants(self, y: np.ndarray) -> np.ndarray:
        """Each row's log-likelihood plus its loss."""
        return np.zeros(len(y))

    def explained_recession(self, moves: np.ndarray, single_out: str) -> str | None:
        """Why there is no minimum, if the loss can tell.

        `moves` says for each predictor whether its predictions run off upward (1), downward (-1) or not (0).
        `single_out` is a clause such as "'a' singles out", and is empty if only intercepts grow.
        """
        return None


def replayed(
    formula: Callable[..., Array], predictions: Array, y: Any, parameters: Any = ()
) -> tuple[Any, ...]:
    """`VectorLoss.derivatives` on the host, of a formula that unpacks its predictions and is elementwise."""
    count = len(predictions)
    values, *others = on_rows(_Derivatives(formula), tuple(predictions), y, *parameters)
    return values, np.array(others[:count]), DenseHessians(np.reshape(others[count:], (count, count, -1)))


@dataclass(frozen=True)
class _Derivatives:
    """The value, the slopes, and the Hessian's entries by row."""

    formula: Callable[..., Array]

    def __call__(self, p: tuple[Array, ...], y: Any, *parameters: Any) -> tuple[Array, ...]:
        def along(k: int, fn: Callable[[Any], Array]) -> Callable[[Any], Array]:
            return lambda p: jax.jvp(
                lambda own: fn((*p[:k], own, *p[k + 1 :])), (p[k],), (jnp.ones_like(p[k]),)
            )[1]

        def value(p: Any) -> Array:
            return self.formula(p, y, *parameters)

        # A replay takes each repeated step once, so the symmetric entries cost nothing.
        pairs = map(sorted, itertools.product(range(len(p)), repeat=2))
        slopes = [along(k, value) for k in range(len(p))]
        return value(p), *(slope(p) for slope in slopes), *(along(m, slopes[k])(p) for k, m in pairs)
