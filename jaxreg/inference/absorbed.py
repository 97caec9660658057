"""Errors beside absorbed effects: those of the concentrated problem, with fixest's degrees of freedom.

As there, a row that is alone in a level counts for nothing, each factor costs its levels less one, and a
factor that is nested in the clusters costs none.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.elimination import Elimination
from jaxreg.inference import families, incidental
from jaxreg.inference.analysis import Analysis
from jaxreg.inference.bread.cases import positions
from jaxreg.inference.bread.curvature import Bread, Optimum
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.meat import clusters
from jaxreg.inference.meat.dependence import Clusters, Dependence, is_nested
from jaxreg.objectives.absorbed import AbsorbedProblem
from jaxreg.rows import Block

# With so few rows to a level, no row's residual shows its own variance (Stock and Watson, 2008). The levels'
# summed scores do, where there are enough levels.
_SHORT, _ENOUGH_LEVELS = 20, 30


class AbsorbedOptimum(Optimum):
    def __init__(self, fit: Any, has_sigma: bool = False) -> None:
        super().__init__(fit, has_sigma)
        self.whole: AbsorbedProblem = fit.found.problem
        self._stage, self.indicators = fit.found.stage, fit.panel.indicators
        """By the rows' positions, as clusters are."""
        self.names = [factor.name for factor in fit.panel.factors]
        self.block: Block = fit.problem.rows.block(slice(0, self.indicators.n_rows))
        """All rows, with the partialled columns."""
        self.n_absorbed = self.indicators.n_levels - len(self.names) + 1

    @property
    def baseline(self) -> Any:
        return self.whole.baseline

    @property
    def n_counted(self) -> int:
        return self.n_rows - self._n_single

    @cached_property
    def window(self) -> None:
        if super().window is not None:
            raise NoErrorsError(
                f"Too few rows lie where {self.loss} loss has curvature for errors beside absorbed effects."
            )

    @cached_property
    def expected(self) -> Bread:
        """The effects are partialled out anew, under the curvatures that classical errors assume."""
        if self.loss.is_squared or self.loss.is_binary:
            return self.observed if self.loss.is_squared else self._from_rows(expected=True)
        bread, curvatures = self._from_rows(expected=True), self.derivatives(self.block, expected=True)[1]
        if families.is_robust(self.loss):
            curvatures = np.full_like(curvatures, bread.curvature)
        information = self.whole.information(curvatures) * self.problem.weight
        z = Elimination(self.whole.indicators, information, self._stage).partial_out(
            self.whitened.rows(self.block)
        )[0]
        return self.bread((z.T * information) @ z, bread.dispersion * bread.residual_dof, bread.curvature)

    def absorbed_leverage(self, block: Block) -> np.ndarray:
        return self._leverage[positions(block)]

    def units(self) -> int | None:
        """The factor with the most levels, if they are many and have few rows each."""
        factor = self.indicators.by_size[0]
        count = self._counted_sizes[factor]
        return factor if max(_ENOUGH_LEVELS, self.n_counted / _SHORT) <= count else None

    def clustered(self, ways: tuple[np.ndarray, ...]) -> Clusters:
        """With the factor for small samples. Lone rows have no scores, so they join any other's cluster."""
        counted = ~self._is_single if self._n_single else slice(None)
        if self._n_single:
            ways = tuple(np.where(self._is_single, codes[self._is_single.argmin()], codes) for codes in ways)
        n_free = self.problem.columns.rank + 1
        for levels, size in zip(self.indicators.codes, self._counted_sizes, strict=True):
            if not any(is_nested(levels[counted], codes[counted]) for codes in ways):
                n_free += size - 1
        fewest = min(map(_n_distinct, ways))
        residual_dof = np.float64(self.n_counted - n_free)
        return Clusters(ways, clusters.correction(max(fewest, 2), self.n_counted, residual_dof))

    def _fitted_dof(self, share: np.ndarray) -> float:
        return len(share) + self._n_single + 1 + sum(size - 1 for size in self._counted_sizes)

    @cached_property
    def _is_single(self) -> np.ndarray:
        return self.indicators.singletons(None if self.frequencies is None else self.frequencies > 1)

    @cached_property
    def _n_single(self) -> int:
        return int(np.count_nonzero(self._is_single))

    @cached_property
    def _counted_sizes(self) -> list[int]:
        """Each factor's levels, less those of lone rows."""
        if not self._n_single:
            return self.indicators.sizes
        return [max(_n_distinct(codes[~self._is_single]), 1) for codes in self.indicators.codes]

    @cached_property
    def _leverage(self) -> np.ndarray:
        """Each factor takes its share of what the others leave, as is exact for one or for balanced ones."""
        information, kept = np.ones((2, self.indicators.n_rows))
        information[positions(self.block)] = self.whole.information(abs(self.derivatives(self.block)[1]))
        of_case = information if self.frequencies is None else information / self.frequencies
        for codes in self.indicators.codes:
            kept *= 1 - of_case / np.bincount(codes, information)[codes]
        return np.where(self._is_single, 1, 1 - kept)


def _n_distinct(codes: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


class AbsorbedAnalysis(Analysis):
    optimum_type = AbsorbedOptimum

    @cached_property
    def default_kind(self) -> str:
        """Residuals understate an estimated dispersion, by a share that is known only for least squares."""
        is_classical = not self.weighted and (self.loss.is_squared or self.loss.is_binary)
        return "classical" if is_classical else "sandwich"

    def _covariance(self, optimum: Any, kind: str, related: Dependence | None, for_tests: bool) -> Covariance:
        if kind in ("HC2", "HC3") and len(optimum.names) > 1:
            raise ValueError(
                f"{kind} errors need exact leverages, which several absorbed factors do not give. "
                "kind='sandwich' allows for leverage too."
            )
        units = optimum.units() if kind == "sandwich" else None
        if units is not None:
            kind, related = "cluster", Clusters((optimum.indicators.codes[units],))
        if isinstance(related, Clusters):
            related = optimum.clustered(related.ways)
        covariance = super()._covariance(optimum, kind, related, for_tests)
        if units is not None:
            # With no count of groups, intervals always follow the support, as the sandwich's do.
            label = f"sandwich, {covariance.label} by {optimum.names[units]}"
            covariance = replace(covariance, label=label, n_groups=None)
        if not covariance.root.shape[1]:  # Every column is absorbed, and needs an entry to be marked in.
            return replace(covariance, root=np.zeros((len(covariance.root), 1)))
        return incidental.allowed_for(covariance, optimum) if for_tests else covariance
