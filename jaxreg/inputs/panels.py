"""The rows of a formula with absorbed factors, and the fitted effects that new rows look up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.indicators import Indicators
from jaxreg.inputs import frames, missing
from jaxreg.inputs.absorbed import AbsorbedFactor, labels_of, split_formula
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.sources import Aside, Source, source_of


@dataclass(frozen=True)
class Panel:
    """Complete rows of positive weight, with their levels of the absorbed factors."""

    source: Source
    factors: tuple[AbsorbedFactor, ...]
    indicators: Indicators

    @classmethod
    def read(cls, formula: str, frame: Any, missing_values: str, **per_row: Any) -> "Panel":
        """`per_row` are the weights, the frequencies and the offset."""
        head, crossings = split_formula(formula)
        names = tuple(dict.fromkeys(name for columns in crossings.values() for name in columns))
        if missing.drops_rows(missing_values):
            per_row = {key: missing.unmasked(values) for key, values in per_row.items()}
        source = source_of(head, frame, targets="one", aside=Aside(names), **per_row)
        assert source.sheet is not None and source.formula is not None
        source.sheet.require(names)
        if clash := set(names) & set(source.formula.target.inputs):
            raise ValueError(f"The formula {formula!r} has its target {clash.pop()!r} on both sides.")
        labels = {name: labels_of(name, source.sheet.column(name, exact=True)) for name in names}
        # The effects hold a constant, so categories before the bar have a reference level.
        parsed = source.formula._replace(text=formula, intercept=True)
        source = replace(source, formula=parsed, companions=source.companions | labels)
        if missing_values == "drop":
            source = source.complete()
        else:
            source.gaps().refuse()
        source = source.checked().of_positive_weight()
        if source.kept is not None:
            labels = {name: column[source.kept] for name, column in labels.items()}
        found = [
            AbsorbedFactor.of(key, {name: labels[name] for name in own}) for key, own in crossings.items()
        ]
        factors, codes = zip(*found, strict=True)
        return cls(source, factors, Indicators(codes))

    def without(self, is_separated: np.ndarray) -> "Panel":
        """Less these rows, which have no minimum. They join those that are reported as dropped."""
        source, dropped, rows = self.source, self.source.dropped, np.flatnonzero(~is_separated)
        found = [
            own.among(codes[rows]) for own, codes in zip(self.factors, self.indicators.codes, strict=True)
        ]
        factors, codes = zip(*found, strict=True)
        levels = dict(dropped.levels)
        for old, new in zip(self.factors, factors, strict=True):
            if lost := old.n_levels - new.n_levels:
                levels[old.name] = levels.get(old.name, 0) + lost
        positions = source.positions[is_separated]
        dropped = replace(
            dropped,
            rows=np.union1d(dropped.rows, positions),
            n_separated=dropped.n_separated + len(positions),
            levels=levels,
        )
        return Panel(replace(source.take(rows), dropped=dropped), factors, Indicators(codes))


class AbsorbedEffects(NamedTuple):
    """The absorbed effects of a fit. Arrays hold the levels of one factor after those of another."""

    factors: Sequence[AbsorbedFactor]
    values: np.ndarray
    null: np.ndarray
    null_coef: np.ndarray
    """With `null`, a change that moves no fitted row, and any row that is not estimable by over 1."""

    def by_factor(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum([factor.n_levels for factor in self.factors])[:-1])

    def of_rows(
        self,
        sheet: frames.Sheet,
        x: Any,
        dropped: missing.Dropped,
        kept: np.ndarray | None = None,
        position: Callable[[Any], int] = int,
    ) -> np.ndarray:
        """Each new row's sum of effects. `x` holds the columns of the sheet's `kept` rows."""
        labels = self.labels_in(sheet)
        labels = labels if kept is None else {name: column[kept] for name, column in labels.items()}
        gaps = missing.find(frames.NamedColumns(dict(labels), x.shape[0]), (), {})
        replace(gaps, rows=gaps.rows if kept is None else kept[gaps.rows]).refuse("Fill or drop those rows.")
        total, moved = np.zeros(x.shape[0]), np.zeros(x.shape[0])
        parts = zip(self.factors, self.by_factor(self.values), self.by_factor(self.null), strict=True)
        for factor, values, null in parts:
            codes = factor.codes(labels)
            for row in np.flatnonzero(codes < 0)[:1]:
                raise ValueError(_unseen(factor, factor.level_in(labels, row), position(row), dropped))
            total += values[codes]
            moved += null[codes]
        if self.null_coef.any():
            moved += x @ self.null_coef
        for row in np.flatnonzero(abs(moved) > 1)[:1]:
            raise ValueError(self._inestimable(labels, row, position(row)))
        return total

    def labels_in(self, sheet: frames.Sheet) -> dict[str, Categories]:
        names = list(dict.fromkeys(name for factor in self.factors for name in factor.labels))
        sheet.require(names)
        return {name: categories(sheet.column(name, exact=True)) for name in names}

    def _inestimable(self, labels: dict[str, Categories], row: int, position: int) -> str:
        cell = " and ".join(f"{factor.name} = {factor.level_in(labels, row)!r}" for factor in self.factors)
        cause = "no chain of fitted rows links these levels"
        if self.null_coef.any():
            cause += ", or it departs from the dependence among the columns"
        return f"The fitted rows do not determine a prediction for row {position}, where {cell}: {cause}."


def _unseen(factor: AbsorbedFactor, level: Any, position: int, dropped: missing.Dropped) -> str:
    hint = " It may be one that had no minimum: see fit.dropped." if factor.name in dropped.levels else ""
    return (
        f"The absorbed factor {factor.name!r} has the unseen level {level!r} in row {position}, so it has "
        f"no effect.{hint}"
    )
