"""The host's side of training: run stretches, close epochs, and stop where the run should."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import progress
from jaxreg.models import Parts
from jaxreg.rows.datasets import Dataset, InMemory, by_shape
from jaxreg.solvers.first_order.pace import Pace
from jaxreg.solvers.training.feeds import Position, Stretch, stretches
from jaxreg.solvers.training.loss import BatchLoss, Score
from jaxreg.solvers.training.method import Clock, Learner, run_stretch

_FIRST_LENGTH = 4  # Steps, before anything is known of their cost.


class Scores(NamedTuple):
    """Those of consecutive steps, along a first axis, with the rows that each step read."""

    score: Score
    rows: np.ndarray


class Best(NamedTuple):
    """The epoch with the least validation loss, counted from 1."""

    epoch: int
    value: float
    parts: Parts


class Checkpoint(NamedTuple):
    """All that the rest of a run depends on. It is replaced whole, so Ctrl-C never finds it half changed."""

    learner: Learner
    seed: int
    steps: int = 0
    position: Position = Position(0, 0)
    unfinished: Scores | None = None
    """Of the epoch under way."""
    best: Best | None = None


class Record(NamedTuple):
    """The figures of consecutive epochs, along a first axis."""

    training: Score
    validation: Score | None
    sharpness: np.ndarray | None


@dataclass
class Trainer:
    """One call of `train`."""

    loss: BatchLoss
    optimizer: Any
    data: Dataset
    at: Checkpoint
    validate: Callable[[Parts], Score] | None
    sharpness: Callable[[Parts, int], float] | None
    patience: int | None
    callback: Callable[[Checkpoint, Record], bool] | None
    """Whether to stop."""
    records: list[Record] = field(default_factory=list)
    """After Ctrl-C they may run ahead of `at`."""

    def __post_init__(self) -> None:
        self._first_parts = self.at.learner.parts

    def run(self, last_epoch: int) -> tuple[str, str]:
        """Move `at` on, and say how the run ended: in a word, and in a sentence."""
        try:
            return self._run(last_epoch)
        except KeyboardInterrupt:
            return "interrupted", f"Interrupted after step {self.at.steps}. Pass resume= to go on."

    def _run(self, last_epoch: int) -> tuple[str, str]:
        pauses = any(each is not None for each in (self.validate, self.sharpness, self.callback))
        pace, previous = Pace(_FIRST_LENGTH), None
        for stretch in stretches(self.data, self.at.position, last_epoch, self.at.seed, pace, pauses):
            before = self.at
            if not self._advance(stretch, len(stretch.rows)):
                return "diverged", self._retreat(stretch, previous)
            previous = before, stretch
            pace.took(len(stretch.rows))
            self._report(last_epoch)
            if stretch.ends_epoch[-1] and (ending := self._early_ending()):
                return ending
        return "finished", f"Finished {last_epoch} epoch{'s' * (last_epoch != 1)}."

    def _report(self, last_epoch: int) -> None:
        epoch, batch = self.at.position
        if isinstance(self.data, InMemory):
            progress.report("training", epoch * self.data.n_batches + batch, last_epoch * self.data.n_batches)
        else:
            progress.report(f"training, epoch {min(epoch + 1, last_epoch)} of {last_epoch}", batch)

    def _early_ending(self) -> tuple[str, str] | None:
        epoch, best = self.at.position.epoch, self.at.best
        if self.callback is not None and self.callback(self.at, self.records[-1]):
            return "callback", f"The callback stopped the run after epoch {epoch}."
        if self.patience is not None and best is not None and epoch - best.epoch >= self.patience:
            return "early", f"Stopped after epoch {epoch}: the validation loss was least after {best.epoch}."
        return None

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return by_shape(partial(run_stretch, self.loss, self.optimizer))

    def _steps(self, at: Checkpoint, stretch: Stretch, length: int) -> tuple[Learner, Score, bool]:
        """The first `length` steps of a stretch."""
        clock = Clock(np.uint32(at.seed), np.int32(at.steps), np.int32(length))
        learner, scores, is_finite = self._compiled(at.learner, stretch.feed, clock)
        if self.loss.placement.mesh is not None:
            learner = self.loss.placement.put(learner)  # XLA is free to shard its results.
        return learner, jax.tree.map(lambda log: np.asarray(log)[:length], scores), bool(is_finite)

    def _advance(self, stretch: Stretch, length: int) -> bool:
        """Move `at` by so many steps of a stretch, if all stays finite."""
        at = self.at
        learner, score, is_finite = self._steps(at, stretch, length)
        if not is_finite:
            return False
        scores = Scores(score, stretch.rows[:length])
        if at.unfinished is not None:
            scores = jax.tree.map(lambda *parts: np.concatenate(parts), at.unfinished, scores)
        ends = at.position.batch + 1 + np.flatnonzero(stretch.ends_epoch[:length])
        used = int(ends.max(initial=0))
        position = Position(at.position.epoch + len(ends), len(scores.rows) - used)
        unfinished = jax.tree.map(lambda log: log[used:], scores) if position.batch else None
        at = Checkpoint(learner, at.seed, at.steps + length, position, unfinished, at.best)
        self.at = self._closed(at, _epoch_means(scores, ends)) if used else at
        return True

    def _closed(self, at: Checkpoint, training: Score) -> Checkpoint:
        """Record the epochs that have just ended. If anything is measured after each, there is only one."""
        parts, epoch = at.learner.parts, at.position.epoch
        validation = sharpness = None
        if self.validate is not None:
            validation = jax.tree.map(lambda mean: np.array([mean], float), self.validate(parts))
            value = float(validation.value[0])
            if value < (np.inf if at.best is None else at.best.value):
                at = at._replace(best=Best(epoch, value, parts))
            elif at.best is None and not np.isfinite(self.validate(self._first_parts).value):
                raise ValueError(
                    "The validation loss is not finite, even at the start. Check its data for NaN."
                )
        if self.sharpness is not None:
            sharpness = np.array([self.sharpness(parts, epoch)])
        self.records.append(Record(training, validation, sharpness))
        return at

    def _retreat(self, stretch: Stretch, previous: tuple[Checkpoint, Stretch] | None) -> str:
        """Go back to the last parameters whose loss was finite, by replaying steps, and say what happened."""
        good, bad = 0, len(stretch.rows)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._steps(self.at, stretch, middle)[2] else (good, middle)
        value, step = self._steps(self.at, stretch, bad)[1].value[-1], self.at.steps + bad
        epoch = self.at.position.epoch + 1 + stretch.ends_epoch[:good].sum()
        if np.isfinite(value):
            what = "The update was not finite"
        elif step == 1:
            raise ValueError(f"loss returns {value} on the first batch. Check the data and params for NaN.")
        else:
            # The step before made the parameters on which the loss failed.
            what, good = f"The loss was {value}", good - 1
        if good < 0 and previous is not None:
            self.at, stretch = previous
            good = len(stretch.rows) - 1
            del self.records[len(self.records) - stretch.ends_epoch.any() :]
        if good > 0:
            self._advance(stretch, good)
        return (
            f"{what} at step {step}, in epoch {epoch}, so training stopped with the last good parameters. "
            "Lower the learning rate, clip the gradients, or check the data for NaN."
        )


def _epoch_means(scores: Scores, ends: np.ndarray) -> Score:
    """Weighted by rows, for the epochs that end before these steps."""
    starts, rows = np.append(0, ends[:-1]), scores.rows[: ends[-1]].astype(float)

    def means(log: np.ndarray) -> np.ndarray:
        return np.add.reduceat(log[: len(rows)] * rows, starts) / np.add.reduceat(rows, starts)

    return jax.tree.map(means, scores.score)
