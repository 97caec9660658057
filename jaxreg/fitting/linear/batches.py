"""`fit_batches`: the same fit, on rows that do not fit in memory or are spread over processes."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg.fitting.linear.fit import fit_data
from jaxreg.fitting.linear.layouts import needs_layout
from jaxreg.fitting.linear.predictors import TargetSummary, check_rows, settled, targets_of
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inputs.batch_data import BatchData
from jaxreg.inputs.batches import Batches
from jaxreg.inputs.categories import Categories
from jaxreg.inputs.data import Data, encoded
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import is_formula
from jaxreg.inputs.sources import Source
from jaxreg.inputs.stream_samples import ClassTally, StreamSample, merged, needs_sample, sample_of
from jaxreg.losses.predictors import VectorLoss
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level, with_constraints
from jaxreg.penalties.base import EveryLevel
from jaxreg.rows import Block, Rows, placed, rows_of
from jaxreg.rows.processes import ProcessRows, exchange, is_distributed, shared_faults
from jaxreg.rows.shards import Shards
from jaxreg.rows.sparse import SparseMatrix
from jaxreg.rows.stream import StreamRows
from jaxreg.rows.workspace import working


def fit_batches(
    open_batches: Callable[[], Iterable[Any]] | str | Sequence[str],
    open_frames: Callable[[], Iterable[Any]] | None = None,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    features: Any = None,
    solver: Any = None,
    start: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    device: Any = None,
    distributed: bool = True,
    progress: bool | None = None,
) -> Fit | Any:
    """`fit`, in memory that does not grow with the rows. `fit.n_passes` says how often they were read.

    Args:
        open_batches: A function that returns a fresh iterable of batches, of any sizes. A batch is
            `(X, y)` as `fit` takes them, `(X, y, weights)` or `(X, y, weights, offset)`. Or a formula.
        open_frames: After a formula, a function that returns a fresh iterable of frames.
        weights: A column's name, or one number for each row of all batches; likewise `offset` and
            `frequencies`, which are held in memory.

    The other keywords are those of `fit`.

    Raises:
        ValueError: A batch is bad, and is named by its number from 0; or a later pass gave other rows.

    >>> fit = fit_batches(lambda: [([1, 2], [3, 5]), ([3], [7])])
    >>> fit.params, fit.n_rows, fit.n_passes
    (array([1., 2.]), 3, 2)
    """
    penalty = with_constraints(penalty, constraints)
    solving = {"loss": loss, "penalty": penalty, "solver": solver, "start": start, "bounds": bounds}
    shared = distributed and is_distributed()
    with shared_faults() if shared else nullcontext():
        formula, opener = (open_batches, open_frames) if is_formula(open_batches) else (None, open_batches)
        if not callable(opener) or (formula is None and open_frames is not None):
            raise TypeError(
                "fit_batches takes a function that returns a fresh iterable of batches, such as "
                f"lambda: zip(Xs, ys), since it may read them more than once; not {type(opener).__name__}."
            )
        batches = Batches(opener, formula, weights, offset, frequencies, missing, targets_of(loss))
        return _fit(batches, shared, solving, intercept, features, device, progress)


def fit_across_processes(X: Any, y: Any, reading: dict[str, Any], progress: Any, **solving: Any) -> Fit:
    """`fit` on the rows of all processes, of which these are this one's."""
    with shared_faults():
        batch = [X, *map(_own, (y, reading["weights"], reading["offset"]))]
        frequencies = _own(reading["frequencies"])
        missing, targets = reading["missing"], targets_of(solving["loss"])
        batches = Batches(lambda: [batch], None, None, None, frequencies, missing, targets, streamed=False)
        return _fit(
            batches, True, solving, reading["intercept"], reading["features"], reading["device"], progress
        )


def _own(values: Any) -> Any:
    """This process's part of an array that spans several."""
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return np.asarray(Shards.of(values))
    return values


class _Outline(NamedTuple):
    """What the first batch shows of the stream."""

    has_weights: bool
    has_offset: bool
    target: str
    formula: str | None
    by_name: bool
    sparse: bool
    targets: TargetSummary | None
    """Under a vector loss."""
    is_empty: bool = False
    """Whether this process has no rows, and knows the rest from another."""

    @classmethod
    def of(cls, first: Source, is_vector: bool) -> "_Outline":
        return cls(
            has_weights=first.has_weights,
            has_offset=first.has_offset,
            target=first.target,
            formula=first.formula.text if first.formula else None,
            by_name=first.sheet is not None,
            sparse=isinstance(first.inputs, SparseMatrix),
            targets=TargetSummary.of(first.with_classes())._replace(totals=None) if is_vector else None,
        )


def _fit(
    batches: Batches, shared: bool, solving: Any, intercept: bool, features: Any, device: Any, progress: Any
) -> Fit:
    if isinstance(solving["loss"], tuple | list):
        raise ValueError("Batches and many processes take one loss, not a list of them.")
    every_level = wants_every_level(solving["penalty"], solving["bounds"])
    model, outline = _model(batches, shared, intercept, features, every_level)
    if shared:
        settings = _settings(model.encoder, model.intercept, outline, solving)
        settings["use of frequencies"] = [batches.frequencies is not None]
        _require_alike(exchange(settings, "the settings"))
    if outline.targets is not None:
        batches.classes = outline.targets.classes or None
        with working():
            loss = settled(solving["loss"], outline.targets, model.encoder, model.intercept)
        solving = solving | {"loss": loss}

    def rows_for(encoder: Encoder) -> Rows:
        rows: Any = (
            None if outline.is_empty else _own_rows(batches, encoder, outline, solving["loss"], device)
        )
        return ProcessRows(rows, len(encoder.names)) if shared else rows

    data = BatchData(
        *(rows_for(model.encoder), model.encoder, outline.has_offset, model.intercept, None, features),
        every_level=model.every_level,
        batches=batches,
        target=outline.target,
        shared=shared,
        model=model,
        rows_for=rows_for,
    )
    fit = fit_data(data, **solving, progress=progress)
    fit = replace(
        fit,
        message=fit.message + f" {batches.dropped}" * bool(batches.dropped),
        dropped=batches.dropped,
        n_passes=batches.passes if batches.streamed else None,
        has_weights=outline.has_weights,
        target=outline.target,
        formula=outline.formula,
    )
    if shared:
        # Printing or saving is often left to one process, which could not then read the others' rows.
        fit._analysis.record()
        exchange(None, "the end of the fit")
    return fit


def _model(
    batches: Batches, shared: bool, intercept: bool, features: Any, every_level: EveryLevel
) -> tuple[Data, _Outline]:
    """A few rows with the encoder for all, and the stream's outline. Levels or classes cost a pass."""

    def everyone(value: Any, step: str) -> list[Any]:
        return exchange(value, step) if shared else [value]

    first = batches.first()
    unknown = first is not None and (features is not None or needs_sample(first))
    wanted = everyone(None if first is None else unknown, "reading the first batch")
    if all(answer is None for answer in wanted):
        raise ValueError(
            "There are no rows to fit. If the batches come from an iterator, it may be exhausted already: "
            "open_batches must return a fresh one at every call."
        )
    own = None if first is None else _sampled(batches, first, any(wanted))
    outlines, samples, tallies = zip(*filter(None, everyone(own, "learning the columns")), strict=True)
    model = encoded(merged(list(samples)).source, intercept, features, every_level=every_level)
    outline = own[0] if own else outlines[0]._replace(is_empty=True)
    outline = outline._replace(targets=_all_targets([each.targets for each in outlines], tallies))
    return replace(model, encoder=replace(model.encoder, by_name=outline.by_name)), outline


def _sampled(
    batches: Batches, first: Source, learns_columns: bool
) -> tuple[_Outline, StreamSample | None, ClassTally | None]:
    """What this process's batches show. One pass serves the columns and the classes, if either needs it."""
    has_labels, tally = isinstance(first.y, Categories), None

    def sources() -> Iterator[Source]:
        nonlocal tally
        for _, source in batches.sources(None, learns_columns):
            if has_labels:
                own = ClassTally.of(source.y, source.weights, len(source.y))
                tally = own if tally is None else tally.merge(own)
            yield source

    outline = _Outline.of(first, batches.targets != "one")  # The source may reuse the first batch's memory.
    if learns_columns:
        sample = sample_of(sources())
    else:
        sample = sample_of([first.take(np.array([0 if first.weights is None else first.weights.argmax()]))])
        if has_labels:
            deque(sources(), maxlen=0)
    return outline, sample, tally


def _all_targets(
    firsts: list[TargetSummary | None], tallies: Sequence[ClassTally | None]
) -> TargetSummary | None:
    """From each process's first batch and tally. Every process gets the same."""
    if firsts[0] is None:
        return None
    if not any(tallies):
        if any(each is None or set(each.classes) != set(firsts[0].classes) for each in firsts):
            raise ValueError("y must have the same columns on every process.")
        return firsts[0]
    if not all(tallies):
        raise ValueError("y holds labels on some processes and numbers on others.")
    labels, totals, n_rows = functools.reduce(ClassTally.merge, filter(None, tallies))
    present = np.arange(len(totals)) if labels.kind == "ordered" else np.flatnonzero(totals)
    classes = tuple(labels.levels[k] for k in present)
    return TargetSummary(classes, np.arange(len(classes)), n_rows, totals[present], firsts[0].mean_offset)


def _own_rows(batches: Batches, encoder: Encoder, outline: _Outline, loss: Any, device: Any) -> Rows:
    def checked(block: Block) -> Block:
        if isinstance(loss, VectorLoss):
            check_rows(
                loss, loss.n_predictors, block, batches.place, outline.target, needs_layout(loss, encoder)
            )
        return block

    def blocks() -> Iterator[Block]:
        return map(checked, batches.blocks(encoder))

    if not batches.streamed:
        (block,) = blocks()
        return placed(rows_of(block), device)
    sparse = encoder.expansion is None and (encoder.design.is_sparse if encoder.design else outline.sparse)
    sampled = loss is not losses.squared
    return StreamRows(blocks, len(encoder.names), sparse, sampled, device, lambda: batches.lasting)


def _settings(encoder: Encoder, intercept: bool, outline: _Outline, solving: Any) -> dict[str, Any]:
    """What must be the same on every process, in a form that can be sent and compared."""
    loss, penalty = losses.as_loss(solving["loss"]), as_penalty(solving["penalty"])
    return {
        "loss": [loss.family.name, loss.n_predictors, _numbers(loss)],
        "penalty": [type(penalty).__name__, penalty.standardize, list(penalty.strengths)],
        "penalty's strength": _numbers(penalty.strengths),
        "start": _numbers(solving["start"]),
        "bounds": _numbers(solving["bounds"]),
        "columns": [encoder.names, intercept],
        "solver": [type(solving["solver"]).__name__],
        "use of weights and offset": [outline.has_weights, outline.has_offset],
    }


def _numbers(tree: Any) -> list[Any]:
    """A pytree's numbers. Other objects, such as a function, differ from process to process."""
    leaves = (np.ravel(leaf) for leaf in jax.tree.leaves(tree))
    return [leaf.tolist() for leaf in leaves if leaf.dtype != object]


def _require_alike(settings: list[dict[str, Any]]) -> None:
    for process, own in enumerate(settings):
        for name in own:
            if repr(own[name]) != repr(settings[0][name]):
                raise ValueError(f"Processes 0 and {process} differ in their {name}; all must fit one model.")
