"""What every selection function shares: the data, the folds, the candidates and their scores."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.fitting.linear.predictors import targets_of
from jaxreg.fitting.metrics import check_metric, has_one_mean
from jaxreg.inputs.data import Data, read
from jaxreg.losses import Loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.penalties.arguments import as_penalty
from jaxreg.selection.estimates import Estimate, over_folds, over_rows
from jaxreg.selection.families import without_constraints
from jaxreg.selection.fold_fits import fit_all_rows, fit_folds
from jaxreg.selection.folds import Scheme
from jaxreg.selection.levels import refuse_unseen_levels
from jaxreg.selection.models import Model, grouped
from jaxreg.selection.splits import Pair, check_times

MAX_MODELS = 100_000
"""The most combinations of candidates, or strengths of a path."""

_CHOICES = [each.name for each in fields(Model)] + ["constraints"]


@dataclass(frozen=True)
class Study:
    data: Data
    """Without features."""
    choices: list[dict[str, Any]]
    models: list[Model]
    """One for each choice."""
    scheme: Scheme
    metric: Any
    progress: bool | None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        candidates: Any = ({},),
        /,
        *,
        folds: Any = 5,
        metric: Any = None,
        groups: Any = None,
        times: Any = None,
        seed: int = 0,
        weights: Any = None,
        frequencies: Any = None,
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
        if groups is not None and times is not None:
            raise ValueError("Pass groups or times, not both.")
        if isinstance(folds, str) and not (groups is None and times is None):
            raise ValueError(f"With groups or times, folds must be a number, not {folds!r}.")
        choices = _choices(candidates)
        models = [Model.of(**model | choice) for choice in choices]
        metric, loss = _metric(metric, [each.loss for each in models]), models[0].loss
        reading = {"intercept": intercept, "missing": missing, "device": device, "targets": targets_of(loss)}
        aside = times if groups is None else groups
        data = read(X, y, weights, offset, **reading, aside=aside, frequencies=frequencies)
        if folds is not None:
            data = data.repeated()
        if data.weights is not None and not data.weights.all():
            data = data.take(np.flatnonzero(data.weights))
        groups = None if groups is None else data.groups(groups)
        if times is not None:
            check_times(data.resident.aligned(times, "times"))
            times = data.groups(times, "times")
        classes = data.y if data.has_labels else None
        if isinstance(loss, Loss) and loss.is_binary:
            classes = data.y > 0.5
        scheme = Scheme(np.arange(len(data.y)), folds, seed, groups, times, classes)
        return cls(data, choices, models, scheme, metric, progress)

    def check_levels(self, pairs: Iterable[Pair]) -> None:
        """Refuse folds that hold out whole levels, unless a penalty gives each a coefficient all the same."""
        if any(without_constraints(as_penalty(model.penalty)).is_zero for model in self.models):
            refuse_unseen_levels(self.data, pairs)

    def estimate(self, pairs: list[Pair] | None = None) -> Estimate:
        """Every model's scores, on these folds or the study's own. Call it inside `working`."""
        if pairs is None and not self.scheme.leaves_one_out:
            pairs = self.scheme.pairs(self.data)
            self.check_levels(pairs)
        positions: list[int] = []
        found = []
        for members, group in grouped(self.data, self.models):
            positions += members
            if pairs is not None:
                found.append(over_folds(fit_folds(group, pairs), self.metric))
            else:
                found.append(over_rows(group, fit_all_rows(group, self.scheme.rows), self.metric))
        order = np.argsort(positions)
        return Estimate(*(np.concatenate(each, axis=-1)[..., order] for each in zip(*found, strict=True)))

    def errors(self, scores: np.ndarray) -> np.ndarray:
        """Scores turned so that lower is better, with NaN as the worst."""
        if np.isnan(scores).all():
            raise ValueError(
                f"The metric {self.metric_name} is undefined on these folds, as r2 is where the held-out "
                "targets are all equal. Use fewer folds, or another metric."
            )
        return np.where(np.isnan(scores), np.inf, 1 - scores if self._higher_is_better else scores)

    @property
    def metric_name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "score")

    @property
    def _higher_is_better(self) -> bool:
        """Nothing says which way a user's metric runs, so see how it rates good and bad predictions."""
        if not callable(self.metric):
            return self.metric in ("r2", "accuracy")
        y, kind = self.data.y[self.scheme.rows], targets_of(self.models[0].loss)
        if kind == "numbers" and not has_one_mean(self.models[0].loss):
            return False  # Such predictions do not resemble the targets.
        if self.data.has_labels:
            y = np.sort(y)
            perfect = np.eye(len(self.data.classes or ()))[y]
        elif y.ndim == 2:
            perfect = y / np.maximum(abs(y).sum(axis=1, keepdims=True), 1e-300)
        else:
            perfect = y = np.sort(y).astype(np.float64)
        good, bad = (self.metric(y, 0.99 * own + 0.01 * own.mean(axis=0)) for own in (perfect, perfect[::-1]))
        return bool(good > bad)


def _metric(metric: Any, all_losses: list[Any]) -> Any:
    """The user's metric, if it suits the candidates' losses, or else their default."""
    first, *others = {id(loss): loss for loss in all_losses}.values()
    if any(isinstance(loss, list | tuple) for loss in all_losses):
        raise TypeError('To compare several losses, pass them as candidates: {"loss": [first, second]}.')
    if any(targets_of(loss) != targets_of(first) for loss in others):
        raise ValueError("The candidates' losses must take the same targets: classes, or numbers.")
    are_same = all(isinstance(loss, Loss) and loss == first for loss in others)
    if not are_same and (metric == "loss" or (metric is None and isinstance(first, VectorLoss))):
        example = "'accuracy', or a function" if isinstance(first, VectorLoss) else "'mse' or 'mae'"
        raise ValueError(f"Different losses are not comparable; pass a metric such as {example}.")
    if metric is not None:
        check_metric(metric, first)
        return metric
    if not are_same or first is losses.squared:
        return "mse"
    # An estimated threshold makes the loss itself differ from fit to fit.
    return "mae" if isinstance(first, Loss) and first.needs_scale else "loss"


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
