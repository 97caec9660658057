"""A stream gives the fit of its rows in memory, in few passes and bounded memory, or names its fault."""

import itertools
import weakref

import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import jaxreg
from jaxreg import features, fit_batches, losses, penalties, solvers
from jaxreg.rows import Block, HostRows, host, median
from jaxreg.rows.reservoir import Reservoir
from jaxreg.solvers.quantile.globs import Band
from tests.support import design, targets


def batches_of(*arrays, sizes=(1, 0, 700, 5000, 13)):
    def open_batches():
        start = 0
        for size in itertools.cycle(sizes):
            if start >= len(arrays[0]):
                return
            yield tuple(array[start : start + size] for array in arrays)
            start += size

    return open_batches


def assert_same(found, wanted, tol=1e-9):
    assert found.converged and found.n_rows == wanted.n_rows and found.names == wanted.names
    assert_allclose(found.value, wanted.value, rtol=tol)
    assert_allclose(found.params, wanted.params, rtol=100 * tol, atol=tol)


@pytest.mark.parametrize(
    ("loss", "most"),
    [
        (losses.squared, 1),
        (losses.logistic, 5),
        (losses.poisson, 5),
        (losses.gamma, 5),
        (losses.huber(1.0), 5),
        (optax.log_cosh, 5),
        (losses.quantile(0.8), 5),
        (losses.huber(), 8),
    ],
)
def test_sorted_streams_reach_the_optimum_in_few_passes(rng, loss, most):
    X, signal = design(rng, 90_000, 4)
    y = targets(rng, loss, signal)
    order = np.lexsort((X[:, 0], y))
    opened, source = [], batches_of(X[order], y[order])
    fit = fit_batches(lambda: opened.append(1) or source(), loss=loss)
    assert fit.n_passes == len(opened) <= most
    assert_same(fit, jaxreg.fit(X, y, loss=loss), 1e-8 if loss == losses.huber() else 1e-9)


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.absolute], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"penalty": penalties.elastic_net(0.02)}, {"bounds": (0, None), "intercept": False}],
    ids=["net", "bounds"],
)
def test_penalties_weights_and_offsets(rng, loss, options):
    X, signal = design(rng, 3000, 5)
    y, weights, offset = targets(rng, loss, signal), rng.integers(0, 3, 3000), rng.normal(size=3000)
    weights[:701], X[weights == 0] = 0, np.nan
    wanted = jaxreg.fit(X, y, loss=loss, weights=weights, offset=offset, **options)
    assert_same(fit_batches(batches_of(X, y, weights, offset), loss=loss, **options), wanted)
    assert_same(fit_batches(batches_of(X, y), loss=loss, weights=weights, offset=offset, **options), wanted)


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.quantile(0.3)], ids=str)
def test_every_standard_error(rng, loss):
    X, signal = design(rng, 3000, 3)
    y, groups = targets(rng, loss, signal), rng.integers(0, 40, 3000)
    fit, wanted = fit_batches(batches_of(X, y), loss=loss), jaxreg.fit(X, y, loss=loss)
    for kind in ("classical", "HC0", "HC1", "HC3"):
        assert_allclose(fit.stderr(kind), wanted.stderr(kind), rtol=1e-6)
    assert_allclose(fit.stderr(groups=groups), wanted.stderr(groups=groups), rtol=1e-6)
    assert_allclose(fit.residuals, wanted.residuals, atol=1e-7)
    assert str(fit.summary()) == str(wanted.summary())


def test_drifting_timestamps_stay_accurate():
    i = np.arange(200_000)
    fit = fit_batches(batches_of(np.c_[1.8e9 + 60 * i, i % 7], 7 + i / 2 + 3 * (i % 7)))
    assert_allclose(fit.params, [-14999993, 1 / 120, 3], rtol=1e-9)


def test_quantiles_of_distant_columns(rng):
    X = rng.normal(size=(30_000, 2))
    y = X[:, 0] + rng.standard_t(3, 30_000)
    far = fit_batches(batches_of(50 * X + 1e7, y), loss=losses.absolute)
    assert_allclose(far.value, jaxreg.fit(X, y, loss=losses.absolute).value, rtol=1e-9)


def test_a_band_that_outgrows_its_memory_gives_way_to_secants(rng, monkeypatch):
    monkeypatch.setattr(Band, "gathered", lambda band, room: None)
    X, y = rng.normal(size=(8000, 2)), rng.normal(size=8000) * (rng.random(8000) < 0.2)
    fit = fit_batches(batches_of(X, y), loss=losses.absolute)
    assert fit.converged
    assert_allclose(fit.params, 0, atol=1e-12)


@pytest.mark.parametrize("kind", ["skewed", "wild", "counts", "mostly zero"])
def test_hubers_scale_takes_few_passes(rng, kind):
    X, signal = design(rng, 80_000, 3)
    noise, chance = rng.standard_t(3, 80_000), rng.random(80_000)
    y = {
        "skewed": signal + np.exp(rng.normal(size=80_000)),
        "wild": np.where(chance < 0.25, 1e7, signal + noise),
        "counts": rng.poisson(3, 80_000),
        "mostly zero": noise * (chance < 0.2),
    }[kind]
    weights = rng.integers(1, 4, 80_000)
    fit = fit_batches(batches_of(X, y, weights), loss=losses.huber())
    assert fit.converged and fit.n_passes <= 8
    residuals = fit.predict(X) - y
    delta = 1.345 * np.median(np.repeat(abs(residuals), weights)) / 0.6744897501960817
    assert_allclose(fit.loss.parameters or [0], [delta], rtol=1e-7)
    slopes = weights * np.clip(residuals, -delta, delta)
    assert_allclose(slopes @ np.c_[np.ones(80_000), (X - X.mean(0)) / X.std(0)] / 80_000, 0, atol=1e-8)


def test_first_order_solver_dependent_columns_and_separation(rng):
    X, signal = design(rng, 2000, 3)
    y = targets(rng, losses.logistic, signal)
    fit = fit_batches(batches_of(X, y), loss=losses.logistic, solver=solvers.GradientDescent())
    assert_same(fit, jaxreg.fit(X, y, loss=losses.logistic), 1e-7)
    with pytest.warns(jaxreg.RankWarning):
        twice = fit_batches(batches_of(X[:, [0, 0]], 2 * X[:, 0] + 1))
    assert_allclose(twice.params, 1)
    with pytest.raises(jaxreg.NoMinimumError, match="'x1'"):
        fit_batches(batches_of(X, X[:, 1] > X[:, 1].mean()), loss=losses.logistic)


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"a": np.sort(rng.uniform(1, 9, 900)), "g": np.repeat(["w", "c", "k"], 300)})
    frame["k"], frame["w"] = np.arange(900) // 40, rng.uniform(0.5, 2, 900)
    return frame.assign(y=np.sin(frame.a) + (frame.g == "k") + rng.normal(size=900))


@pytest.mark.parametrize("formula", ["y ~ a + g", "y ~ C(k) + log(a)", "y ~ bs(a, df=5)", "y ~ a + I(a**3)"])
def test_levels_and_transforms_are_learned_from_the_whole_stream(frame, formula):
    def frames():
        return pa.Table.from_pandas(frame).to_batches(70)

    fit, wanted = fit_batches(formula, frames, weights="w"), jaxreg.fit(formula, frame, weights="w")
    assert_same(fit, wanted)
    assert_allclose(fit.predict(frame), wanted.predict(frame), atol=1e-9)
    assert_allclose(fit.stderr(groups="k"), wanted.stderr(groups="k"), rtol=1e-6)


def test_frames_match_by_name_and_drop_gaps(frame):
    frame.loc[[0, 5, 400], "a"] = np.nan
    X, y = frame[["a", "w"]], frame.y
    parts = [(X[:1], y[:1]), (X[1:300], y[1:300]), (X[300:][["w", "a"]], y[300:])]
    fit = fit_batches(lambda: parts, missing="drop", features=features.polynomial(3))
    assert_same(fit, jaxreg.fit(X, y, missing="drop", features=features.polynomial(3)), 1e-8)
    assert fit.dropped.rows.tolist() == [0, 5, 400]
    with pytest.raises(ValueError, match="batch 1: X has the columns 'a', 'w' and 'k'"):
        fit_batches(lambda: [parts[1], (frame[["a", "w", "k"]], y)], missing="drop")


def test_knots_are_learned_by_name_from_frames_in_any_column_order(frame):
    parts = [(frame[:300][["a", "w"]], frame.y[:300]), (frame[300:][["w", "a"]], frame.y[300:])]
    wanted = jaxreg.fit(frame[["a", "w"]], frame.y, features=features.splines(5))
    assert_same(fit_batches(lambda: parts, features=features.splines(5)), wanted)


def test_a_bad_frame_is_named(frame):
    good, gappy = frame[["a", "g", "y"]], frame[["a", "g", "y"]].assign(a=np.nan)
    with pytest.raises(ValueError, match="batch 1: Column 'g' holds numbers, but began with labels"):
        fit_batches(lambda: [(good, "y"), (good.assign(g=1), "y")])
    with pytest.raises(ValueError, match=r"batch 0: Values are missing .* 900 in 'a'"):
        fit_batches("y ~ a + g", lambda: [gappy, good])


@pytest.mark.parametrize("size", [100, 5000, 300_000])
def test_a_source_may_reuse_its_buffers(rng, size):
    X, signal = design(rng, 3 * size, 4)
    y, buffers = targets(rng, losses.logistic, signal), (np.empty((size, 4)), np.empty(size))

    def reusing():
        for buffers[0][:], buffers[1][:] in batches_of(X, y, sizes=[size])():
            yield buffers

    assert_same(fit_batches(reusing, loss=losses.logistic), jaxreg.fit(X, y, loss=losses.logistic))


def test_leading_batches_with_nothing_to_fit_are_skipped_in_a_single_pass(rng):
    X, y, weights = rng.normal(size=(30, 2)), rng.normal(size=30), np.repeat([0, 1, 2], 10)

    def reusing(buffer):
        for buffer[:] in np.split(np.c_[X, y, weights], 3):
            yield buffer[:, :2], buffer[:, 2], buffer[:, 3]

    once = reusing(np.empty((10, 4)))
    assert_same(fit_batches(lambda: once), jaxreg.fit(X, y, weights=weights))


@pytest.mark.parametrize("size", [500, 40_000])
def test_batches_are_let_go_as_the_stream_is_read(rng, size):
    X, signal = design(rng, size, 8)
    y, given, alive = targets(rng, losses.logistic, signal), [], []

    def copies():
        for _ in range(12):
            alive.append(sum(batch() is not None for batch in given))
            given.append(weakref.ref(batch := X.copy()))
            yield batch, y

    assert fit_batches(copies, loss=losses.logistic).n_rows == 12 * size
    assert max(alive) <= 3


def test_memory_mapped_arrays_go_into_fit(rng, tmp_path):
    X, y = design(rng, 100_000, 20)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    assert_same(
        jaxreg.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y), jaxreg.fit(X.astype(np.float32), y)
    )


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads_gives_the_same_fit(rng, threads):
    X, y = design(rng, 300_000, 12)
    y, buffer = y + rng.normal(size=300_000), np.empty((150_000, 13))

    def reusing():
        for part in np.split(np.c_[X, y], [150_000, 180_000, *range(190_000, 300_000, 10_000)]):
            buffer[: len(part)] = part
            yield buffer[: len(part), :12], buffer[: len(part), 12]

    with threadpool_limits(threads):
        assert_same(fit_batches(reusing), jaxreg.fit(X, y))


GOOD = (np.arange(8.0).reshape(4, 2) ** 2, np.array([0, 1, 1, 0]))


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ((np.ones((4, 3)), GOOD[1]), ValueError, "batch 2: X has 3 columns"),
        ((GOOD[0], [0, 1]), ValueError, "batch 2: y has 2 rows"),
        ((GOOD[0], [0, 1, 2, 0]), ValueError, "row 2 of batch 2 has 2"),
        ((GOOD[0] + [[0], [np.nan], [0], [0]], GOOD[1]), ValueError, "NaN in row 1 of batch 2, column 0"),
        ((*GOOD, np.ones(4)), ValueError, "batch 2: Every batch"),
        (GOOD[0], TypeError, r"batch 2: A batch must be \(X, y\)"),
    ],
)
def test_a_bad_batch_is_named(bad, kind, message):
    with pytest.raises(kind, match=message):
        fit_batches(lambda: [GOOD, GOOD, bad, GOOD], loss=losses.logistic)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_weight_is_named_after_good_batches_of_its_form(weight):
    good, bad = (*GOOD, np.ones(4)), (*GOOD, np.array([1.0, weight, 1, 1]))
    with pytest.raises(ValueError, match=r"batch 2: weights must be .* row 1"):
        fit_batches(lambda: [good, good, bad])


def test_masked_rows_can_be_dropped():
    x = np.ma.masked_equal([1.0, 2, -9, 4], -9)
    fit = fit_batches(lambda: [(x, [3, 5, 0, 9])] * 2, missing="drop")
    assert fit.dropped.rows.tolist() == [2, 6]
    assert_allclose(fit.params, [1, 2])


def test_the_reservoir_draws_evenly_from_batches_of_any_size():
    reservoir, positions = Reservoir(1), np.arange(400_000.0)
    for (part,) in batches_of(positions, sizes=(1, 50_000, 3000, 90_000))():
        reservoir.offer(Block(part[:, None], part))
    drawn = reservoir.sample
    assert len(np.unique(drawn.y)) == len(drawn.y) and np.array_equal(drawn.x[:, 0], drawn.y)
    assert_allclose(np.histogram(drawn.y, 10, (0, 400_000))[0], len(drawn.y) / 10, rtol=0.05)


def test_a_source_that_changes_or_runs_dry_is_an_error(rng):
    X, signal = design(rng, 500, 2)
    y, once = targets(rng, losses.logistic, signal), iter([GOOD, GOOD])
    with pytest.raises(ValueError, match="exhausted"):
        fit_batches(lambda: once, loss=losses.logistic)
    with pytest.raises(ValueError, match="exhausted"):
        fit_batches(lambda: once)
    with pytest.raises(TypeError, match="function that returns a fresh iterable"):
        fit_batches(once)
    for source in (lambda: [(X + 1e-6 * rng.random(), y)], lambda: [(X, rng.permutation(y))]):
        with pytest.raises(ValueError, match="has changed"):
            fit_batches(source, loss=losses.logistic)


@pytest.mark.parametrize("change", ["one cell", "a column within a class"])
def test_a_small_change_on_a_later_pass_is_an_error(rng, change):
    X, signal = design(rng, 5000, 6)
    y, other = targets(rng, losses.logistic, signal), X.copy()
    if change == "one cell":
        other[17, 4] += 1e-3 * X[:, 4].std()
    else:
        other[y == 1, 2] = rng.permutation(X[y == 1, 2])
    passes = itertools.chain([X], itertools.repeat(other))
    with pytest.raises(ValueError, match="has changed"):
        fit_batches(lambda: [(next(passes), y)], loss=losses.logistic)


def test_rows_may_come_in_a_new_order_unless_groups_rely_on_it(rng):
    X, signal = design(rng, 500, 2)
    y = targets(rng, losses.logistic, signal)

    def shuffled():
        order = rng.permutation(500)
        return batches_of(X[order], y[order], sizes=[99])()

    fit = fit_batches(shuffled, loss=losses.logistic)
    assert_same(fit, jaxreg.fit(X, y, loss=losses.logistic))
    with pytest.raises(ValueError, match="by position"):
        fit.stderr(groups=np.arange(500) % 9)


def test_a_solver_that_would_hold_a_large_stream_refuses(rng, monkeypatch):
    monkeypatch.setattr(host, "MAX_GATHERED", 1000)
    X, y = design(rng, 9000, 2)
    with pytest.raises(ValueError, match="would gather"):
        fit_batches(batches_of(X, y), loss=losses.log_cosh, solver=solvers.GradientDescent())


@pytest.mark.parametrize("kind", ["smooth", "ties", "two values"])
@pytest.mark.parametrize("sampled", [False, True])
def test_the_bounded_median_is_exact(rng, monkeypatch, kind, sampled):
    monkeypatch.setattr(median, "_KEPT", 50)
    values = {"smooth": rng.random(9000), "ties": rng.poisson(2, 9000), "two values": np.arange(9000) % 2}[
        kind
    ]
    weights = np.repeat(rng.integers(1, 4, 4500), 2)
    rows = HostRows(Block(np.zeros((9000, 1)), values, weights))
    rows.sample = Block(np.zeros((900, 1)), values[:900] * 1.0) if sampled else None
    found = median.bounded_median(rows, lambda block: block.y, weights.sum(), 9000)
    assert found == np.median(np.repeat(values, weights))


@pytest.mark.parametrize("seed", [0, 4])
def test_logistic_loss_on_skewed_columns_takes_few_passes(seed):
    rng = np.random.default_rng(seed)
    X = np.exp(2 * rng.normal(size=(200_000, 5)))
    y = X @ [1, -0.5, 0.2, 0, 0.1] + rng.logistic(size=len(X)) > 0
    fit = jaxreg.fit_batches(lambda: zip(np.split(X, 4), np.split(y, 4), strict=True), loss=losses.logistic)
    assert fit.converged and fit.n_passes <= 8
