import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, selection


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"a": rng.normal(size=100), "b": rng.normal(size=100), "w": rng.uniform(1, 2, 100)})
    return frame.assign(y=2 * frame.a, g=np.arange(100) % 10)


def halves(frame):
    return lambda: [frame[:50], frame[50:]]


# Each call takes a frame, and another whose columns are meant to line up with it.
CALLS = {
    "target": lambda f, other: jaxreg.fit(f[["a"]], other.y),
    "targets": lambda f, other: jaxreg.fit(f[["a"]], other[["y", "b"]]),
    "classes": lambda f, other: jaxreg.fit(f.a, other.g % 3, loss=losses.multinomial),
    "dict": lambda f, other: jaxreg.fit({"a": f.a, "b": other.b}, f.y.to_numpy()),
    "dict that starts with an array": lambda f, other: jaxreg.fit({"b": f.b.to_numpy(), "a": f.a}, other.y),
    "formula": lambda f, other: jaxreg.fit("y ~ a", {"a": f.a, "y": other.y}),
    "weights": lambda f, other: jaxreg.fit("y ~ a", f, weights=other.w),
    "weights beside an array": lambda f, other: jaxreg.fit(f.a.to_numpy(), f.y, weights=other.w),
    "offset": lambda f, other: jaxreg.fit("y ~ a", f, offset=other.b),
    "clusters": lambda f, other: jaxreg.fit(f.a.to_numpy(), f.b).stderr(groups=other.g),
    "predict": lambda f, other: jaxreg.fit("y ~ a + b", f).predict({"a": f.a, "b": other.b}),
    "predict's offset": lambda f, other: jaxreg.fit(f.a, f.y, offset=f.b).predict(f.a, offset=other.b),
    "interval's weights": lambda f, other: jaxreg.fit("b ~ a", f).predict_interval(f, weights=other.w),
    "score": lambda f, other: jaxreg.fit(f.a, f.y).score(f.a, other.y),
    "groups": lambda f, other: selection.cross_validate("y ~ a", f, groups=other.g),
    "times": lambda f, other: selection.cross_validate("y ~ a", f, times=other.w),
    "split": lambda f, other: selection.split(f, other.y),
    "stratify": lambda f, other: selection.split(f.a, stratify=other.g),
    "bootstrap": lambda f, other: jaxreg.bootstrap("b ~ a", f, groups=other.g, draws=10),
    "batch": lambda f, other: jaxreg.fit_batches(lambda: [(f[["a"]], other.y)]),
    "weights of batches": lambda f, other: jaxreg.fit_batches("y ~ a", halves(f), weights=other.w),
    "clusters of batches": lambda f, other: jaxreg.fit_batches("b ~ a", halves(f)).stderr(groups=other.g),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_rows_in_another_order_or_with_other_gaps_are_refused(frame, call):
    call(frame, frame.copy())
    with pytest.raises(ValueError, match="pandas index"):
        call(frame, frame.sample(frac=1, random_state=0))
    with pytest.raises(ValueError, match=r"the label \d+ is in row \d+ of .* and row \d+ of"):
        call(frame.drop(3), frame.drop(70))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=100, tz="Europe/Paris"),
        pd.Index([f"case {i}" for i in range(100)]),
        pd.MultiIndex.from_product([range(10), list("abcdefghij")]),
        pd.Index(np.arange(100) // 2),
    ],
    ids=["dates", "text", "pairs", "repeats"],
)
def test_any_kind_of_index_is_checked_and_may_be_lagged_or_reset(frame, index):
    frame = frame.set_axis(index)
    with pytest.raises(ValueError, match="pandas index"):
        jaxreg.fit(frame.a.iloc[np.arange(100) != 3], frame.y.iloc[np.arange(100) != 50])
    lagged = jaxreg.fit(frame.a.iloc[:-2], frame.y.iloc[2:])
    assert_allclose(lagged.params, jaxreg.fit(frame.a.to_numpy()[:-2], frame.y.to_numpy()[2:]).params)
    assert_allclose(jaxreg.fit(frame.a.reset_index(drop=True), frame.y).coef, [2])


def test_an_index_that_was_reset_matches_by_position(frame):
    for rows in (frame.drop([3, 50]), frame.sample(60, random_state=0)):
        assert_allclose(jaxreg.fit(rows[["a"]].reset_index(drop=True), rows.y).coef, [2])
        assert_allclose(jaxreg.fit(rows[["a"]], rows.y.reset_index(drop=True)).coef, [2])
    rows = frame.drop([3, 50])
    X, _, y, _ = selection.split(rows[["a"]].reset_index(drop=True), rows.y)
    assert_allclose(jaxreg.fit(X, y).coef, [2])


def test_a_reset_frame_does_not_hide_a_clash_between_two_others(frame):
    X, y, weights = frame.a.drop(3).reset_index(drop=True), frame.y.drop(3), frame.w.drop(50)
    with pytest.raises(ValueError, match="weights and y have pandas indexes that do not line up"):
        jaxreg.fit(X, y, weights=weights)
