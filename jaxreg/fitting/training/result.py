"""What `train` returns, and what it shows a callback."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.solvers.training.epochs import Checkpoint, Record


@dataclass(frozen=True, eq=False)
class TrainingHistory:
    """One entry for each complete epoch. What was not asked for is None.

    >>> import jaxreg, optax
    >>> jaxreg.train(lambda w: w**2, 1.0, (), optax.sgd(0.25), epochs=3).history.values
    array([1.    , 0.25  , 0.0625])
    """

    values: np.ndarray
    """The mean of the epoch's losses, each taken before its update and weighted by its batch's rows."""
    validation: np.ndarray | None = None
    """The validation loss after the epoch."""
    aux: Any = None
    """With `has_aux`, the mean of each auxiliary output over the epoch."""
    validation_aux: Any = None
    """And over the validation data."""
    sharpness: np.ndarray | None = None
    """The Hessian's largest eigenvalue after the epoch; NaN where it was not measured."""

    @classmethod
    def of(cls, record: Record) -> "TrainingHistory":
        """:meta private:"""
        validation, validation_aux = record.validation or (None, None)
        return cls(record.training.value, validation, record.training.aux, validation_aux, record.sharpness)

    def extended(self, records: Sequence[Record], n_epochs: int) -> "TrainingHistory":
        """With further epochs, up to so many in all. A figure that only some have is NaN in the others.

        :meta private:
        """
        if not records:
            return self
        later = self.of(jax.tree.map(lambda *parts: np.concatenate(parts), *records))

        def joined(old: Any, new: Any) -> Any:
            if old is None:
                old = jax.tree.map(lambda _: np.full(len(self), np.nan), new)
            if new is None:
                new = jax.tree.map(lambda _: np.full(len(later), np.nan), old)
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:n_epochs], old, new)

        return TrainingHistory(*map(joined, vars(self).values(), vars(later).values()))

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True, eq=False, repr=False)
class TrainingRun:
    """What `train` returns. Pass it as `resume=` to go on.

    >>> import jaxreg, optax
    >>> jaxreg.train(lambda w: w**2, 1.0, (), optax.sgd(0.25), epochs=3)
    TrainingRun(epochs=3, steps=3, loss=0.0625, status='finished')
    """

    params: Any
    """The model: with `patience`, after the epoch of least validation loss; otherwise after the last step."""
    last_params: Any
    """The model after the last step."""
    history: TrainingHistory
    """The learning curves, from the first epoch of any run that this one resumed."""
    status: str
    """"finished", "early", "callback", "interrupted" or "diverged"."""
    message: str
    """How the run ended, in words."""
    checkpoint: Checkpoint
    """:meta private:"""
    batch_size: int | None
    """:meta private:"""

    @property
    def epochs(self) -> int:
        """How many are complete."""
        return self.checkpoint.position.epoch

    @property
    def steps(self) -> int:
        """How many updates led to `last_params`."""
        return self.checkpoint.steps

    @property
    def best_epoch(self) -> int | None:
        """The epoch of least validation loss, counted from 1."""
        return None if self.checkpoint.best is None else self.checkpoint.best.epoch

    def plot(self, ax: Any = None) -> Any:
        """Draw the learning curves, and return the axes. Needs matplotlib.

        >>> import jaxreg, optax
        >>> jaxreg.train(lambda w: w**2, 1.0, (), optax.sgd(0.25), epochs=3).plot().get_xlabel()
        'epoch'
        """
        from jaxreg.plots.training import learning_curves

        return learning_curves(self.history.values, self.history.validation, self.best_epoch, ax)

    def __repr__(self) -> str:
        loss = f"{self.history.values[-1]:.4g}" if self.epochs else None
        return f"TrainingRun(epochs={self.epochs}, steps={self.steps}, loss={loss}, status={self.status!r})"


class Epoch(NamedTuple):
    """What a callback is shown."""

    epoch: int
    """Counted from 1."""
    step: int
    params: Any
    value: float
    validation: float | None
    aux: Any
