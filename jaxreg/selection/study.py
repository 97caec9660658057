"""What every selection function shares: the data, the folds, the candidates and their scores."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxreg import features, losses
from jaxreg.fitting.metrics import check_metric, measure
from jaxreg.inputs.data import Data, read
from jaxreg.losses import Loss, as_loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level
from jaxreg.selection.estimates import Estimate, over_folds, over_rows
from jaxreg.selection.folds import Scheme
from jaxreg.selection.levels import refuse_unseen_levels
from jaxreg.selection.splits import Pair, check_times
from jaxreg.selection.sweep import Sweep

MAX_MODELS = 100_000
"""The most combinations of candidates, or strengths of a path."""


@dataclass(frozen=True)
class Model:
    """The keywords of `fit` that candidates may differ in."""

    features: Any = None
    loss: Any = losses.squared
    penalty: Penalty | None = None
    bounds: Any = None
    solver: Any = None
    degree: int | None = None
    """Short for `features=features.polynomial(degree)`."""

    @property
    def wants_every_level(self) -> bool:
        return wants_every_level(self.penalty, self.bounds)

    def expand(self, data: Data) -> Data:
        if self.degree is not None and self.features is not None:
            raise ValueError("degree stands for features=features.polynomial(degree); pass only one of them.")
        wanted = self.features if self.degree is None else features.polynomial(self.degree)
        return data.with_columns(wanted, self.wants_every_level)


_CHOICES = [each.name for each in fields(Model)]


@dataclass(frozen=True)
class Study:
    data: Data
    """Without features."""
    base: Model
    scheme: Scheme
    metric: Any
    progress: bool | None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        *,
        folds: Any = 5,
        metric: Any = None,
        groups: Any = None,
        times: Any = None,
        seed: int = 0,
        weights: Any = None,
        offset: Any = None,
        intercept: bool = True,
        missing: str = "raise",
        device: Any = None,
        progress: bool | None = None,
        **model: Any,
    ) -> "Study":
        """Read the arguments that all selection functions take."""
        for name in set(model) - set(_CHOICES):
            raise TypeError(f"Unexpected keyword argument {name!r}.")
        if isinstance(model.get("loss"), VectorLoss | list | tuple):
            raise TypeError(
                "Selection takes a loss of one prediction per row. For several classes or losses at once, "
                "loop over selection.k_fold, or use jaxreg.sklearn.Classifier with scikit-learn's searches."
            )
        if groups is not None and times is not None:
            raise ValueError("Pass groups or times, not both.")
        if isinstance(folds, str) and not (groups is None and times is None):
            raise ValueError(f"With groups or times, folds must be a number, not {folds!r}.")
        if metric is not None:
            check_metric(metric)
        aside = times if groups is None else groups
        data = read(X, y, weights, offset, intercept=intercept, missing=missing, device=device, aside=aside)
        if data.weights is not None and not data.weights.all():
            data = data.take(np.flatnonzero(data.weights))
        rows = np.arange(len(data.y))
        groups = None if groups is None else data.groups(groups)
        if times is not None:
            check_times(data.resident.aligned(times, "times"))
            times = data.groups(times, "times")
        return cls(data, Model(**model), Scheme(rows, folds, seed, groups, times, None), metric, progress)

    def among(self, candidates: Any) -> tuple["Study", list[dict[str, Any]], list[Model]]:
        """The study, with a metric and folds that suit the candidates; their choices; and their models."""
        choices = _choices(candidates)
        models = [replace(self.base, **choice) for choice in choices]
        for model in models:
            as_penalty(model.penalty)
        distinct = list({id(model.loss): model.loss for model in models}.values())
        first = distinct[0]
        same = all(isinstance(loss, Loss) and loss == first for loss in distinct[1:])
        if self.metric == "loss" and not same:
            raise ValueError("Different losses are not comparable; pass a metric such as 'mse' or 'mae'.")
        if not same or first is losses.squared:
            usual = "mse"
        else:
            # An estimated threshold makes the loss itself differ from fit to fit.
            usual = "mae" if isinstance(first, Loss) and first.needs_scale else "loss"
        binary = isinstance(first, Loss) and first.is_binary
        scheme = replace(self.scheme, classes=self.data.y > 0.5 if binary else None)
        return replace(self, metric=self.metric or usual, scheme=scheme), choices, models

    def sweeps(self, models: Sequence[Model]) -> Iterator[tuple[list[int], Sweep]]:
        """The models in groups that share work, each with its members' positions."""

        def nests(model: Model) -> bool:
            quadratic = model.loss is losses.squared and model.solver is None and model.bounds is None
            parts = () if model.penalty is None else (model.penalty.l1, model.penalty.l2)
            per_column = any(getattr(part, "ndim", 0) for part in parts)
            return quadratic and _degree(model) is not None and not per_column

        def kind(model: Model) -> tuple[Any, ...]:
            columns = (
                ("nested", model.penalty is None) if nests(model) else (model.degree, id(model.features))
            )
            return (*columns, model.wants_every_level, id(model.loss), id(model.bounds), id(model.solver))

        kinds: dict[Any, list[int]] = {}
        for position, model in enumerate(models):
            kinds.setdefault(kind(model), []).append(position)
        for members in kinds.values():
            members.sort(key=lambda position: -_strength(models[position].penalty))
            yield from self._swept(members, models)

    def _swept(self, members: list[int], models: Sequence[Model]) -> Iterator[tuple[list[int], Sweep]]:
        """Models whose columns are the same, or else are the lower degrees of one polynomial."""
        group = [models[position] for position in members]
        top = max(group, key=lambda model: _degree(model) or 0)
        data, penalties = top.expand(self.data), [model.penalty for model in group]
        sweep = Sweep(data, as_loss(top.loss), penalties, top.bounds, top.solver)
        steady, highest = sweep.in_ridge_basis(), [m for m in members if _degree(models[m]) == _degree(top)]
        if highest == members:
            yield members, steady
        elif steady is sweep:
            yield members, replace(sweep, narrower=[model.expand(self.data) for model in group])
        else:
            # A ridge's basis mixes the degrees, so the lower ones are no subsets of it.
            yield from self._swept(highest, models)
            yield from self._swept([m for m in members if m not in highest], models)

    def check_levels(self, models: Sequence[Model], pairs: Iterable[Pair]) -> None:
        """Refuse folds that hold out whole levels, unless a penalty gives each a coefficient all the same."""
        if not all(_strength(model.penalty) for model in models):
            refuse_unseen_levels(self.data, pairs)

    def estimate(self, models: Sequence[Model], pairs: list[Pair] | None = None) -> Estimate:
        """Every model's scores, on these folds or the study's own. Call it inside `working`."""
        if pairs is None and not self.scheme.leaves_one_out:
            pairs = self.scheme.pairs(self.data)
            self.check_levels(models, pairs)
        positions: list[int] = []
        found = []
        for members, sweep in self.sweeps(models):
            positions += members
            if pairs is not None:
                found.append(over_folds(sweep.run(pairs), self.metric))
            else:
                found.append(over_rows(sweep, sweep.on_all(self.scheme.rows), self.metric))
        return Estimate(
            *(np.concatenate(each, axis=-1)[..., np.argsort(positions)] for each in zip(*found, strict=True))
        )

    def errors(self, values: np.ndarray) -> np.ndarray:
        """Scores turned so that lower is better, with NaN as the worst."""
        if np.isnan(values).all():
            raise ValueError(
                f"The metric {self.metric_name} is undefined on these folds, as r2 is where the held-out "
                "targets are all equal. Use fewer folds, or another metric."
            )
        rises = self.metric == "r2"
        if callable(self.metric):
            # Nothing says which way a user's metric runs, so see how it rates good and bad predictions.
            y = np.sort(self.data.y[self.scheme.rows]).astype(np.float64)
            guesses = (0.99 * order + 0.01 * y.mean() for order in (y, y[::-1]))
            good, bad = (measure(self.metric, losses.squared, guess, y) for guess in guesses)
            rises = good > bad
        return np.where(np.isnan(values), np.inf, 1 - values if rises else values)

    @property
    def metric_name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "score")


def _choices(candidates: Any) -> list[dict[str, Any]]:
    """A mapping of lists as all their combinations, or a list of mappings as it is."""
    if isinstance(candidates, Mapping):
        for name, values in candidates.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"candidates[{name!r}] must be a list of values to try, not {values!r}.")
        lists = [list(itertools.islice(values, MAX_MODELS + 1)) for values in candidates.values()]
        if math.prod(map(len, lists)) > MAX_MODELS:
            raise ValueError(f"candidates combine to over {MAX_MODELS:,} models, which is the limit.")
        candidates = [dict(zip(candidates, each, strict=True)) for each in itertools.product(*lists)]
    if not isinstance(candidates, Sequence) or not all(isinstance(each, Mapping) for each in candidates):
        raise TypeError('candidates must look like {"degree": [1, 2, 3]} or [{"degree": 1}, {"degree": 2}].')
    if not candidates:
        raise ValueError("candidates is empty.")
    for name in {name for each in candidates for name in each} - set(_CHOICES):
        raise ValueError(f"Candidates may differ in {', '.join(_CHOICES)}, but not in {name!r}.")
    return [dict(each) for each in candidates]


def _degree(model: Model) -> int | None:
    """The degree of a model whose features are a plain polynomial."""
    if model.features is None:
        return model.degree
    recipe = model.features
    plain = isinstance(recipe, features.Features) and recipe.kind == "polynomial" and recipe.columns is None
    return recipe.arguments[0] if plain and model.degree is None else None


def _strength(penalty: Penalty | None) -> float:
    return (
        0.0 if penalty is None else sum(np.sum(part) for part in (penalty.l1, penalty.l2) if part is not None)
    )
