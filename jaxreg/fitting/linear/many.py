"""Many fits on the same columns: several targets, or several losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxreg.design.moments import near_mean
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.fitting.linear.setup import set_up
from jaxreg.fitting.metrics import on_scale
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inputs.data import Data, read
from jaxreg.inputs.targets import has_columns
from jaxreg.losses import as_loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.smoothed import SmoothedProblem
from jaxreg.rows import Block, HostRows, add
from jaxreg.rows.workspace import working
from jaxreg.saving import Saving

_MOST_SHOWN = 8  # Fits in a `repr`, a line each.


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Saving, Sequence[Fit]):
    """One `Fit` for each target or loss, in order.

    `fits` is their tuple. `params`, `coef`, `intercept` and `value` have a first axis that runs over them.

    >>> import jaxreg
    >>> fits = jaxreg.fit([1, 2, 3], [[3, 0], [5, -1], [7, -2]])
    >>> fits.coef.ravel(), fits.predict([10]), fits[0].intercept
    (array([ 2., -1.]), array([[21., -9.]]), 1.0)
    """

    fits: tuple[Fit, ...]

    def __len__(self) -> int:
        return len(self.fits)

    def __getitem__(self, index: Any) -> Any:
        return Fits(self.fits[index]) if isinstance(index, slice) else self.fits[index]

    @property
    def params(self) -> np.ndarray:
        return np.array([fit.params for fit in self.fits])

    @property
    def coef(self) -> np.ndarray:
        return np.array([fit.coef for fit in self.fits])

    @property
    def intercept(self) -> np.ndarray:
        return np.array([fit.intercept for fit in self.fits])

    @property
    def value(self) -> np.ndarray:
        return np.array([fit.value for fit in self.fits])

    @property
    def converged(self) -> bool:
        """Whether all did."""
        return all(fit.converged for fit in self.fits)

    @property
    def names(self) -> list[str]:
        """One per column of `params`."""
        return self.fits[0].names

    @property
    def residuals(self) -> np.ndarray:
        """A column for each fit."""
        return np.column_stack([fit.residuals for fit in self.fits])

    def predict(self, X: Any, offset: Any = None, scale: str = "mean") -> np.ndarray:
        """A column for each fit.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3], [[3, 0], [5, -1], [7, -2]]).predict([4, 5])
        array([[ 9., -3.],
               [11., -4.]])
        """
        first = self.fits[0]
        if any(fit.encoder is not first.encoder for fit in self.fits):
            return np.column_stack([fit.predict(X, offset, scale) for fit in self.fits])
        linear = first.linear(X, offset, np.column_stack([fit.working_params for fit in self.fits]))[1]
        if all(fit.loss.family is first.loss.family for fit in self.fits):
            return on_scale(first.loss, linear, scale)
        return np.column_stack(
            [on_scale(fit.loss, own, scale) for fit, own in zip(self.fits, linear.T, strict=True)]
        )

    def stderr(
        self, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> np.ndarray:
        """A row for each fit.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4], [[3, 0], [5, 1], [8, 1], [9, 3]]).stderr().round(2)
        array([[0.72, 0.26],
               [0.72, 0.26]])
        """
        return np.array([fit.stderr(kind, groups, times=times, lags=lags) for fit in self.fits])

    def __repr__(self) -> str:
        shown = [f"  {fit.target}: {fit!r}" for fit in self.fits[:_MOST_SHOWN]]
        if len(self) > _MOST_SHOWN:
            shown.append("  ...")
        return "\n".join([f"{len(self)} fits:", *shown])


def asks_for_many(X: Any, y: Any, loss: Any) -> bool:
    """Whether these arguments of `fit` hold several targets or several losses."""
    return isinstance(loss, list | tuple) or (has_columns(X, y) and not isinstance(loss, VectorLoss))


def fit_many(fit_data: Callable[..., Fit], X: Any, y: Any, loss: Any, reading: dict[str, Any]) -> Fits:
    """A fit for each column of `y`, each loss, or each pair of the two. `reading` goes to `read`."""
    columns, chosen = has_columns(X, y), loss if isinstance(loss, list | tuple) else [loss]
    data = read(X, y, **reading, targets="many" if columns else "one")
    count = data.y.shape[1] if columns else len(chosen)
    if not chosen or len(chosen) not in (1, count):
        raise ValueError(
            f"loss must be one loss, or one for each of {count or 'the'} fits, not {len(chosen)}."
        )
    shared, fits = _SharedSetup(data.y.reshape(len(data.y), -1)), []
    with working(data.rows.n_columns):
        for j in range(count):
            own = data.with_target(data.y[:, j], (data.classes or ())[j]) if columns else data
            own_loss, target = chosen[j % len(chosen)], j if columns else 0
            try:
                fits.append(fit_data(own, loss=own_loss, set_up=partial(shared, target)))
            except ValueError as error:
                error.add_note(f"This is fit {j}, of {own.resident.target!r} with {own_loss} loss.")
                raise
    return Fits(tuple(fits))


class _SharedSetup:
    """`set_up` for each target in turn. After the first, one pass serves them all, and one factorisation."""

    def __init__(self, targets: np.ndarray) -> None:
        self.targets = targets
        self.first: LinearProblem | None = None
        self.all_statistics: list[SufficientStatistics] = []

    def __call__(
        self, index: int, data: Data, loss: Any, penalty: Any, bounds: Any, intercept: bool
    ) -> LinearProblem:
        first, loss = self.first, as_loss(loss)
        allowed = loss.family.targets is None or loss.family.targets.accepts(data.y).all()
        allowed = allowed and not isinstance(first, SmoothedProblem)  # Its penalty follows its target.
        if first is None or not allowed or not isinstance(first.rows, HostRows) or not first.columns.full:
            self.first = set_up(data, loss, penalty, bounds, intercept)
            return self.first
        if not index:
            return replace(first, loss=loss)
        self.all_statistics = self.all_statistics or _all_statistics(first.columns, self.targets)
        if not np.isfinite(self.all_statistics[index].moments.squares.sum()):
            return set_up(data, loss, penalty, bounds, intercept)
        columns = first.columns.with_target(data.rows, self.all_statistics[index])
        return replace(first, rows=data.rows, columns=columns, loss=loss)


def _all_statistics(columns: Columns, targets: np.ndarray) -> list[SufficientStatistics]:
    """Those of every target, from the first one's and one product of the columns with all targets."""
    first, moments = columns.statistics, columns.statistics.moments

    def own(block: Block) -> np.ndarray:
        span = slice(block.first, block.first + len(block.y))
        return np.asarray(targets[span if block.kept is None else block.position(slice(None))], float)

    def responses(block: Block, y: np.ndarray) -> np.ndarray:
        return y if block.offset is None else y - block.offset[:, None]

    # A later pass tells changed data by its origins, so these are the ones that a first pass would take.
    origins = columns.rows.reduce(
        lambda block: near_mean(responses(block, own(block)), block.weight), merge=lambda a, _: a
    )

    def sums(block: Block) -> tuple[np.ndarray, ...]:
        centered = responses(block, y := own(block)) - origins
        weighted = centered if block.weight is None else centered * block.weight[:, None]
        products = weighted.T @ (block.x - moments.origin[:-1])
        return (
            block.weights @ centered,
            np.einsum("ij,ij->j", weighted, centered),
            products,
            y.min(0),
            y.max(0),
        )

    def merge(a: tuple[np.ndarray, ...], b: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return *add(a[:3], b[:3]), np.minimum(a[3], b[3]), np.maximum(a[4], b[4])

    shifts, squares, products, lowest, highest = columns.rows.reduce(sums, merge=merge)
    squares, crosses = squares - shifts**2 / moments.weight, products - np.outer(shifts, moments.shift[:-1])
    return [
        first._replace(
            moments=moments._replace(
                origin=np.append(moments.origin[:-1], origins[j]),
                shift=np.append(moments.shift[:-1], shifts[j] / moments.weight),
                squares=np.append(moments.squares[:-1], squares[j]),
                cross=crosses[j],
            ),
            target_sum=first.target_sum + (origins[j] - origins[0]) * moments.weight + shifts[j] - shifts[0],
            lowest=lowest[j],
            highest=highest[j],
        )
        for j in range(targets.shape[1])
    ]
