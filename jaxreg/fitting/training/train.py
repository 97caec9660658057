"""`train`: epochs of an optax optimiser on any model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import is_traced
from jaxreg.convexity.hessian_products import sharpness_of
from jaxreg.errors import ConvergenceWarning, warn, whole
from jaxreg.fitting.training.result import Epoch, TrainingHistory, TrainingRun
from jaxreg.models import Join, Parts, split
from jaxreg.progress import showing
from jaxreg.rows.datasets import Dataset, InMemory, Streamed, read_dataset, signature
from jaxreg.runtime import is_committed, require_xla, without_mesh
from jaxreg.solvers.first_order.updates import check_optimizer, first_memory
from jaxreg.solvers.training.epochs import Checkpoint, Record, Trainer
from jaxreg.solvers.training.loss import BatchLoss
from jaxreg.solvers.training.method import Learner
from jaxreg.solvers.training.placement import Placement

_MEASURING_ROWS = 1024  # Without an update to make, a batch can be this large: small ones are slow.


def train(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    validation: Any = None,
    validation_loss: Callable[..., Any] | None = None,
    patience: int | None = None,
    has_aux: bool = False,
    callback: Callable[[Epoch], Any] | None = None,
    sharpness: int = 0,
    resume: TrainingRun | None = None,
    device: Any = None,
    progress: bool | None = None,
) -> TrainingRun:
    """Train a model on `loss(params, *batch)`, in a compiled loop, in its own dtype and on its own devices.

    Ctrl-C returns the run so far. A loss that stops being finite ends the run with a `ConvergenceWarning`
    and the last good parameters.

    Args:
        loss: A JAX function that returns the mean loss of a batch. If it has a parameter `key`, each step
            passes it a new one, for dropout.
        params: Any pytree, Equinox module or Flax NNX module. Its floating-point arrays are trained.
        data: A tuple of arrays, whose rows are shuffled in each epoch. Or an iterable of such tuples, or a
            function that returns one: each is a batch, and each pass an epoch.
        optimizer: From optax.
        epochs: How many passes to make; with `resume`, how many more.
        batch_size: The rows in a step; by default all. An epoch's last batch holds those that are left.
        seed: For the order of the rows, and for the keys. A resumed run keeps its own.
        validation: Data like `data`, whose loss is taken after each epoch.
        validation_loss: A function to use there in place of `loss`, such as one without dropout.
        patience: Stop after so many epochs without a lower validation loss, and return the best parameters.
        has_aux: Whether the losses return a pair `(value, aux)`. The history has the means of `aux`.
        callback: It is called after each epoch with one argument, which has `epoch`, `step`, `params`,
            `value`, `validation` and `aux`. Returning True, or raising `StopIteration`, ends the run.
        sharpness: Record the Hessian's largest eigenvalue after every so many epochs; True is 1.
        resume: An earlier run, to be continued exactly. `params` then gives only the model's structure.
        device: "cpu", "gpu", a JAX device, or a list of them to share each batch. By default, where the
            parameters or the data lie.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    >>> import optax
    >>> x = np.linspace(-1, 1, 100)
    >>> def mse(w, x, y):
    ...     return jnp.mean((w * x - y) ** 2)
    >>> run = train(mse, 0.0, (x, 3 * x), optax.sgd(0.5), epochs=5, batch_size=10)
    >>> round(float(run.params), 3), len(run.history.values)
    (3.0, 5)
    """
    require_xla()
    check_optimizer("train", optimizer)
    _check_functions(loss=loss, validation_loss=validation_loss, callback=callback)
    _check_validation(validation, validation_loss, patience)
    epochs, seed = whole("epochs", epochs), whole("seed", seed) % 2**32
    interval = whole("sharpness", int(sharpness) if isinstance(sharpness, bool) else sharpness)
    given, join = _checked_parts(params)
    training = _training_data(data, batch_size, n_passes=epochs + bool(interval))
    placement = Placement.of(device, (given, training.arrays if isinstance(training, InMemory) else ()))

    is_wide = any(getattr(leaf, "dtype", None) in ("float64", "complex128") for leaf in _leaves(given))
    with jax.enable_x64(True) if is_wide else nullcontext(), without_mesh(), showing(progress):
        start = _first_checkpoint(given, optimizer, seed, placement, resume, batch_size)
        training = _placed(training, placement)
        batch_loss = BatchLoss(loss, join, has_aux, placement)
        judge = replace(batch_loss, fn=validation_loss or loss)
        restore = partial(_as_given, given, join, is_moved=device is not None)

        validate = None
        if validation is not None:
            held_out = read_dataset("validation", validation, _measuring_size(batch_size))
            validate = _placed(held_out, placement).averaged(judge.in_inference)
        trainer = Trainer(
            batch_loss,
            optimizer,
            training,
            start,
            validate,
            _sharpness_every(interval, judge, training) if interval else None,
            patience,
            callback and partial(_callback_stops, callback, restore),
        )
        status, message = trainer.run((resume.epochs if resume else 0) + epochs)

        end = trainer.at
        last = restore(end.learner.parts)
        kept = last if patience is None or end.best is None else restore(end.best.parts)
    if status == "diverged":
        warn(message, ConvergenceWarning)
    earlier = resume.history if resume else TrainingHistory(np.zeros(0))
    history = earlier.extended(trainer.records, end.position.epoch)
    return TrainingRun(kept, last, history, status, message, end, batch_size)


def _leaves(parts: Parts) -> list[Any]:
    return jax.tree.leaves(parts.trained)


def _check_functions(loss: Any, **optional: Any) -> None:
    given = {"loss": loss} | {name: fn for name, fn in optional.items() if fn is not None}
    for name, fn in given.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {type(fn).__name__}.")


def _check_validation(validation: Any, validation_loss: Any, patience: int | None) -> None:
    if validation is None and (patience is not None or validation_loss is not None):
        raise ValueError("patience and validation_loss need validation data, as in validation=(X, y).")
    if patience is not None:
        whole("patience", patience, least=1)


def _checked_parts(params: Any) -> tuple[Parts, Join]:
    parts, join = split(params)
    if not _leaves(parts):
        raise ValueError("params holds no floating-point numbers to train.")
    # Under `jit` even a constant is traced.
    if is_traced((parts, jax.device_put(0))):
        raise ValueError("train compiles its own loop, and cannot run under jit, vmap or grad.")
    return parts, join


def _training_data(data: Any, batch_size: int | None, n_passes: int) -> Dataset:
    dataset = read_dataset("data", data, batch_size)
    if isinstance(dataset, Streamed):
        if batch_size is not None:
            raise ValueError(
                "batch_size slices a tuple of arrays, as data=(X, y). An iterable makes its own."
            )
        if n_passes > 1:
            dataset.require_many_passes()
    return dataset


def _measuring_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else max(batch_size, _MEASURING_ROWS)


def _placed(data: Dataset, placement: Placement) -> Dataset:
    return replace(data, arrays=placement.put_rows(data.arrays)) if isinstance(data, InMemory) else data


def _first_checkpoint(
    given: Parts, optimizer: Any, seed: int, placement: Placement, resume: Any, batch_size: int | None
) -> Checkpoint:
    parts = placement.put(_firmly_typed(given))
    learner = Learner(parts, placement.put(first_memory(optimizer, parts.trained)))
    if resume is None:
        return Checkpoint(learner, seed)

    if not isinstance(resume, TrainingRun):
        raise TypeError(f"resume must be the result of train, not {type(resume).__name__}.")
    earlier = resume.checkpoint._replace(learner=placement.put(resume.checkpoint.learner))
    for name, now, before in zip(("params", "optimizer"), learner, earlier.learner, strict=True):
        if signature(now) != signature(before):
            raise ValueError(
                f"To resume a run, {name} must have the structure, shapes and dtypes that it had."
            )
    if earlier.position.batch and batch_size != resume.batch_size:
        raise ValueError(
            f"The run stopped within an epoch, so it must resume with batch_size={resume.batch_size}."
        )
    return earlier


def _firmly_typed(parts: Parts) -> Parts:
    """With no weak types, which a loop cannot carry. A Python number takes the precision of the arrays."""
    precision = jnp.finfo(jnp.promote_types(jnp.result_type(*_leaves(parts)), jnp.float32)).dtype

    def firm(leaf: Any) -> Any:
        if type(leaf) is float:
            return np.asarray(leaf, precision)
        return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf

    return jax.tree.map(firm, parts)


def _as_given(given: Parts, join: Join, parts: Parts, is_moved: bool) -> Any:
    """The model, with each array of the kind that the user gave, and where it lay unless `is_moved`."""

    def like(old: Any, new: jax.Array) -> Any:
        if isinstance(old, np.ndarray | np.generic) or (type(old) is float and new.dtype == np.float64):
            return np.array(new)  # Outside 64-bit mode, JAX would round it at its next use.
        return jax.device_put(new, old.sharding) if is_committed(old) and not is_moved else new

    return join(jax.tree.map(like, given, parts))


def _callback_stops(
    callback: Callable[[Epoch], Any], restore: Callable[[Parts], Any], at: Checkpoint, record: Record
) -> bool:
    training, validation, _ = jax.tree.map(lambda figures: float(figures[-1]), record)
    held_out = None if validation is None else validation.value
    shown = Epoch(
        at.position.epoch, at.steps, restore(at.learner.parts), training.value, held_out, training.aux
    )
    try:
        answer = callback(shown)
    except StopIteration:
        return True
    # Only True ends the run: a callback that logs may happen to return a count.
    return getattr(answer, "dtype", type(answer)) == np.dtype(bool) and bool(answer)


def _sharpness_every(interval: int, loss: BatchLoss, data: Dataset) -> Callable[[Parts, int], float]:
    if isinstance(data, InMemory):
        data = InMemory.of("data", data.arrays, _measuring_size(data.batch_size))
    measure = sharpness_of(lambda parts, batch: loss.in_inference(parts, batch).value, data)
    return lambda parts, epoch: np.nan if epoch % interval else measure(parts)
