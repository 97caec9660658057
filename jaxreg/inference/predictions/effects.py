"""Average marginal effects and their gradients in the parameters, in one pass over the rows.

A number's effect is the mean of `m'(eta) * d eta / dx`, where `m` is the mean function and `eta` the linear
prediction. A level's is the mean change in `m` as every row moves to it from the reference level.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.products import ImplicitDesign
from jaxreg.inference.bread.cases import positions
from jaxreg.inference.predictions.means import Mean
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.variables import Cells, Changes, Variable
from jaxreg.rows import Block, Rows, add, sparse_safe
from jaxreg.rows.host import even_spans

_BLOCK_CELLS = 2**19  # Of the columns that features make anew for each variable.


class Effect(NamedTuple):
    """One for each outcome. Several effects add a first axis."""

    value: np.ndarray
    gradient: np.ndarray
    """By outcome, predictor and parameter."""


class _Sums(NamedTuple):
    """Weighted sums over rows."""

    weight: float
    slopes: Any
    """Of the mean's first derivatives."""
    curvatures: Any
    """Of its second derivatives times each column. These two serve all variables that are plain columns."""
    others: list[Effect]


@dataclass(frozen=True)
class Averaging:
    encoder: Encoder
    inputs: Any
    """By the rows' positions. Only variables that are no plain columns need them."""
    params: np.ndarray
    """The working parameters, with a row for each predictor."""
    mean: Mean
    variables: list[Variable]

    def over(self, rows: Rows, codes: np.ndarray | None) -> dict[int, Effect]:
        """For each group of rows, the effects in the order of the variables' `labels`."""

        @sparse_safe
        def of_block(block: Block) -> dict[int, _Sums]:
            return reduce(_merged, ({code: self._sums(run)} for code, run in _runs(block, codes, most)))

        most = self.mean.rows_per_block
        if self.encoder.expansion is not None:
            most = min(most, _BLOCK_CELLS // len(self.encoder.names) + 1)
        found = rows.reduce(of_block, merge=_merged)
        return {code: self._averages(found[code]) for code in sorted(found)}

    @cached_property
    def _first(self) -> int:
        """Where the coefficients start."""
        return self.params.shape[1] - len(self.encoder.names)

    @cached_property
    def _others(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.column is None]

    def _sums(self, block: Block) -> _Sums:
        rows = _WeightedRows(block, self.params, self.mean)
        slopes: Any = 0.0
        curvatures: Any = 0.0
        if len(self._others) < len(self.variables):
            slopes, curvatures = rows.first.sum(axis=-1), rows.transposed(rows.second)
        others: list[Effect] = []
        if self._others:
            changes = Changes(self.encoder, self.inputs[positions(block)])
            for variable in self._others:
                own = rows.slope if variable.category is None else rows.contrasts
                others += own(changes, variable)
        return _Sums(rows.weights.sum(), slopes, curvatures, others)

    def _averages(self, sums: _Sums) -> Effect:
        effects, others = [], iter(sums.others)
        for variable in self.variables:
            if variable.column is None:
                effects += [next(others) for _ in variable.labels]
                continue
            place = self._first + variable.column
            gradient = np.einsum("cklj,k->clj", sums.curvatures, self.params[:, place])
            gradient[..., place] += sums.slopes
            effects.append(Effect(sums.slopes @ self.params[:, place], gradient))
        return Effect(*(np.array(parts) / sums.weight for parts in zip(*effects, strict=True)))


class _WeightedRows:
    """One block at the fitted parameters. Its effects are weighted sums."""

    def __init__(self, block: Block, params: np.ndarray, mean: Mean) -> None:
        self.block, self.params, self.mean, self.weights = block, params, mean, block.weights
        width = block.x.shape[1]
        self.design = ImplicitDesign(block.x, np.zeros(width), np.ones(width), params.shape[1] > width)
        self.coef = params[:, self.design.intercept :]

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, ...]:
        return self.mean.derivatives(self._linear(self.params), 2)

    @cached_property
    def first(self) -> np.ndarray:
        return self._derivatives[1] * self.weights

    @cached_property
    def second(self) -> np.ndarray:
        return self._derivatives[2] * self.weights

    def transposed(self, values: np.ndarray) -> np.ndarray:
        """`values @ X`, with the intercept's column."""
        if self.mean.is_identity:  # Then they are second derivatives, or differences of first ones.
            return np.zeros((*values.shape[:-1], self.params.shape[1]))
        return self.design.rmatvec(values.reshape(-1, values.shape[-1])).reshape(*values.shape[:-1], -1)

    def slope(self, changes: Changes, variable: Variable) -> list[Effect]:
        """It is NaN where no column has one."""
        cells, change = changes.slopes(variable), np.zeros(self.first.shape[1:])
        change += self._times(cells)
        change[0] += changes.offset_slope(variable)
        gradient = self.transposed(np.einsum("ckli,ki->cli", self.second, change))
        value = np.einsum("cki,ki->c", self.first, change)
        return [Effect(value if cells else value * np.nan, gradient + self._transposed(cells, self.first))]

    def contrasts(self, changes: Changes, variable: Variable) -> Iterator[Effect]:
        """Of each level with the first."""
        is_kept = np.append(np.ones(int(self.design.intercept), bool), ~changes.columns_with(variable))
        rest = self._linear(self.params * is_kept)

        def at(place: int) -> tuple[np.ndarray, ...]:
            cells = changes.at_level(variable, place)
            linear = rest + self._times(cells)
            linear[0] += changes.offset_change(variable, place)
            means, slopes = self.mean.derivatives(linear, 1)
            slopes = slopes * self.weights
            return means, slopes, self._transposed(cells, slopes)

        reference = at(0)
        for place in range(1, len(variable.levels)):
            means, slopes, own = map(np.subtract, at(place), reference)
            yield Effect(means @ self.weights, own + self.transposed(slopes) * is_kept)

    def _linear(self, params: np.ndarray) -> np.ndarray:
        return self.block.plus_offset(self.design.matvec(params))

    def _times(self, cells: list[Cells]) -> Any:
        return sum(part.matvec(self.coef) for part in cells)

    def _transposed(self, cells: list[Cells], values: np.ndarray) -> np.ndarray:
        flat = values.reshape(-1, values.shape[-1])
        total = np.zeros((len(flat), self.params.shape[1]))
        for part in cells:
            part.add_rmatvec(flat, total[:, self.design.intercept :])
        return total.reshape(*values.shape[:-1], -1)


def _runs(block: Block, codes: np.ndarray | None, most: int) -> Iterator[tuple[int, Block]]:
    """A block in parts of at most so many rows, each of one group."""
    if codes is None:
        yield from ((0, block.run(span, lambda part: part)) for span in even_spans(len(block.y), most))
        return
    own = codes[positions(block)]
    order = np.argsort(own, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(own[order])) + 1):
        yield from ((int(own[rows[0]]), block.take(rows[span])) for span in even_spans(len(rows), most))


def _merged(first: dict[int, _Sums], second: dict[int, _Sums]) -> dict[int, _Sums]:
    """In place: a new dictionary for each run would take time in the square of the groups."""
    for code, sums in second.items():
        first[code] = add(first[code], sums) if code in first else sums
    return first
