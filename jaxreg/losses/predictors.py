"""Losses of several predictors: a row's prediction is a vector, with parameters for each entry.

Predictions and slopes have a row for each predictor, so that sums over the data run along memory.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.design.layout import PredictorLayout
from jaxreg.losses.base import Family, Loss
from jaxreg.losses.hessians import DenseHessians
from jaxreg.runtime import host_device, using_xla, without_mesh
from jaxreg.snapshots import snapshot
from jaxreg.tracing import Program, compiled, trace_loss

_STATIC = {"static": True}
BLOCK_CELLS = 2**22
"""How many numbers the derivatives of one block of rows may take."""
_MOST_COMPILED_ROWS = 4096  # One compiled shape serves any number of rows.
_PROBE_ROWS = 16  # On so many, a loss is tried for whether it ignores a common shift.


@dataclass(frozen=True)
class _TracedRow:
    """A user's function of one row's predictions and target, traced."""

    program: Program
    target_dtype: np.dtype
    function: Any = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class VectorLoss(Loss):
    """A function `loss(prediction, target)` of one row, whose prediction has `size` entries.

    Its `family` holds the function, and it has no `parameters`.

    >>> import jaxreg
    >>> round(float(jaxreg.losses.multinomial(jnp.zeros(4), 2)), 4)
    1.3863
    """

    size: int | None = field(default=None, metadata=_STATIC)
    """None for one entry per class, or per column of `y`."""
    origin: Array | None = None
    """A good prediction for all rows alike, from which solvers start; None for zero.

    :meta private:
    """
    is_shift_invariant: Array = False
    """Whether adding one number to all of a row's predictions leaves the loss as it is.

    :meta private:
    """
    layout: PredictorLayout | None = field(default=None, metadata=_STATIC)
    """Each predictor's columns; None where all have all.

    :meta private:
    """
    units: Array | None = None
    """Under a layout, a change in each prediction that moves a row's loss by about 1.

    :meta private:
    """

    is_vector: ClassVar[bool] = True

    def __call__(self, prediction: Array, target: Array) -> Array:
        if not jnp.ndim(prediction):
            raise ValueError(f"{self} loss takes a vector of predictions for each row, not one number.")
        formula: Any = self.family.formula
        if not isinstance(formula, _TracedRow):
            return formula(prediction, target)
        # A user may call a fit's loss outside the 64-bit mode in which it was traced.
        if jax.dtypes.canonicalize_dtype(formula.target_dtype) != formula.target_dtype:
            return formula.function(prediction, target)
        return formula.program(self.constants, prediction, jnp.asarray(target, formula.target_dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.untraced().family, self.parameters, (), self.size)

    @property
    def name(self) -> str:
        """How results and messages call it."""
        return self.family.name

    @property
    def n_predictors(self) -> int:
        return self.size or 0

    @property
    def has_layout(self) -> bool:
        return self.layout is not None

    @property
    def is_multinomial(self) -> bool:
        """:meta private:"""
        return False

    @property
    def program(self) -> Program | None:
        """A user's function, once it is traced.

        :meta private:
        """
        formula: Any = self.family.formula
        return formula.program if isinstance(formula, _TracedRow) else None

    @property
    def rows_per_block(self) -> int:
        """:meta private:"""
        return max(BLOCK_CELLS // self.n_predictors**2, _PROBE_ROWS)

    def derivatives(self, predictions: Array, targets: Array, width: Scalar | None = None) -> tuple[Any, ...]:
        """The curvatures are `RowHessians`. Such a loss must be smooth, and takes no `width`.

        :meta private:
        """
        by_autodiff = _on_host if namespace(predictions) is np else _row_derivatives
        values, slopes, hessians = by_autodiff(self, predictions, targets)
        return values, slopes, DenseHessians(hessians)

    def slopes_at(self, predictions: Array, targets: Array) -> Array:
        return self.derivatives(predictions, targets)[1]

    def untraced(self) -> Self:
        formula: Any = self.family.formula
        if not isinstance(formula, _TracedRow):
            return self
        return replace(self, family=replace(self.family, formula=formula.function), constants=())

    def settled(self, size: int, targets: Array, dtype: Any) -> Self:
        """With its size known, and a user's function as it behaves at this moment, on targets like these.

        :meta private:
        """
        function = self.untraced().family.formula
        prediction = jax.ShapeDtypeStruct((size,), dtype)
        target = jax.ShapeDtypeStruct(targets.shape[1:], targets.dtype)
        xp = namespace(targets)
        with without_mesh() if xp is np else nullcontext():
            program, constants = trace_loss(function, prediction, target)
        traced: Any = _TracedRow(program, target.dtype, snapshot(function) if xp is np else function)
        loss = replace(self, family=replace(self.family, formula=traced), constants=constants, size=size)
        # The loss ignores a common shift if its slopes sum to zero wherever they are taken.
        targets = targets[:_PROBE_ROWS]
        probes = xp.asarray(np.random.default_rng(0).standard_normal((size, len(targets))), dtype)
        slopes = loss.slopes_at(probes, targets)
        rounding = 64 * epsilon(probes) * abs(slopes).max()
        return replace(loss, is_shift_invariant=abs(slopes.sum(axis=0)).max() < rounding)


def _row_derivatives(loss: VectorLoss, predictions: Array, targets: Array) -> tuple[Array, ...]:
    def slopes_of(p: Array, y: Array) -> tuple[Array, Any]:
        value, slopes = jax.value_and_grad(loss)(p, y)
        return slopes, (value, slopes)

    one_row = jax.jacfwd(slopes_of, has_aux=True)
    hessians, (values, slopes) = jax.vmap(one_row, (1, 0), -1)(predictions, targets)
    return values, slopes, hessians


def _on_host(loss: VectorLoss, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """`_row_derivatives`, compiled for runs of one length, of which the last is padded."""
    size, count = predictions.shape
    length = min(loss.rows_per_block, _MOST_COMPILED_ROWS)
    bare = replace(loss, origin=None, is_shift_invariant=False, layout=None, units=None)
    results = np.empty(count), np.empty((size, count)), np.empty((size, size, count))
    p, y = np.empty((size, length)), np.empty((length, *targets.shape[1:]))
    with using_xla():
        run = compiled(_row_derivatives, bare, p, y, device=host_device())
        for first in range(0, count, length):
            rows, used = slice(first, first + length), min(length, count - first)
            p[:, :used], p[:, used:] = predictions[:, rows], predictions[:, -1:]
            y[:used], y[used:] = targets[rows], targets[-1]
            for whole, part in zip(results, run(bare, p, y), strict=True):
                whole[..., rows] = np.asarray(part)[..., :used]
    return results


def vector(loss: Callable[[Array, Array], Array], size: int | None = None) -> VectorLoss:
    """Mark a smooth function `loss(prediction, target)` of one row as taking a vector of predictions.

    With a `size`, the target is the row's entry, or row, of `y`. Without, there is one prediction for each
    column of a 2-D `y`, or for each distinct label in a 1-D `y`, whose place in sorted order is the target.

    >>> import jaxreg
    >>> normal = vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
    >>> jaxreg.fit([0, 0, 1, 1], [-1, 1, 4, 6], loss=normal).coef.ravel().round(6) + 0
    array([5., 0.])
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function loss(prediction, target), not {loss!r}.")
    if size is not None and not (isinstance(size, int | np.integer) and size > 0):
        raise ValueError(f"size must be a whole number above zero, not {size!r}.")
    if isinstance(loss, VectorLoss):
        return replace(loss, size=size)
    return VectorLoss(Family(getattr(loss, "__name__", "custom"), loss), size=size)
