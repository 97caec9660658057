import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit

from jaxreg import selection


def as_lists(pairs):
    return [(train.tolist(), test.tolist()) for train, test in pairs]


def test_split_partitions_rows_keeps_them_aligned_and_follows_its_seed():
    X, y = np.arange(200).reshape(100, 2), np.arange(100)
    *xs, train, validation, test = selection.split(X, y, test=0.07, validation=0.1)
    assert [len(part) for part in (train, validation, test)] == [83, 10, 7]
    assert sorted([*train, *validation, *test]) == list(y)
    assert all(
        np.array_equal(x[:, 0], 2 * part) for x, part in zip(xs, (train, validation, test), strict=True)
    )
    assert np.array_equal(selection.split(y, test=7)[1], test)
    assert not np.array_equal(selection.split(y, test=7, seed=1)[1], test)
    assert selection.split(list(range(5)), shuffle=False) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize(
    "make",
    [
        lambda v: pd.DataFrame({"a": v}, index=v[::-1]),
        lambda v: pd.Series(v, index=v[::-1]),
        lambda v: pl.DataFrame({"a": v}),
        pl.Series,
        lambda v: pa.table({"a": v}),
        jnp.asarray,
        list,
    ],
)
def test_split_keeps_each_type(make):
    values = np.arange(10)
    _, test, _, expected = selection.split(make(values), values)
    assert type(test) is type(make(values))
    assert np.array_equal(np.ravel(test["a"] if isinstance(test, pa.Table) else np.asarray(test)), expected)


def test_split_respects_groups_and_strata(rng):
    groups = rng.integers(30, size=300)
    sets = selection.split(groups, validation=0.2, groups=groups)
    assert sum(len(set(part)) for part in sets) == 30
    assert [len(part) for part in sets] == pytest.approx([180, 60, 60], abs=15)
    rare = np.arange(300) < 15
    assert [part.sum() for part in selection.split(rare, validation=0.2, stratify=rare)] == [9, 3, 3]


def test_ordered_folds_are_scikit_learns():
    assert as_lists(selection.k_fold(23, 4, shuffle=False)) == as_lists(KFold(4).split(range(23)))
    assert as_lists(selection.time_folds(23, 4, gap=2)) == as_lists(
        TimeSeriesSplit(4, gap=2).split(range(23))
    )


def test_folds_hold_every_row_out_once_and_keep_their_promises(rng):
    groups, rare = rng.choice(list("abcdefghij"), 100), np.arange(100) < 5
    grouped, stratified = selection.group_folds(groups, 4), selection.k_fold(100, stratify=rare)
    for pairs in (selection.k_fold(100, 7), grouped, stratified):
        assert sorted(np.concatenate([test for _, test in pairs])) == list(range(100))
        assert all(sorted([*train, *test]) == list(range(100)) for train, test in pairs)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in grouped)
    assert [rare[test].sum() for _, test in stratified] == [1] * 5
    days = rng.integers(9, size=100).astype("datetime64[D]")
    assert all(days[train].max() < days[test].min() for train, test in selection.time_folds(days, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: selection.split([1, 2, 3], [1, 2]), "equally many rows"),
        (lambda: selection.split([1, 2, 3], test=1.5), "share between 0 and 1"),
        (lambda: selection.split([1, 2, 3], test=0.5, validation=0.3), "leaves none"),
        (lambda: selection.k_fold(3, 4), "number of rows, 3"),
        (lambda: selection.group_folds([1, 1, 2], 3), "number of groups, 2"),
        (lambda: selection.group_folds([1, np.nan, 2], 2), "missing in row 1"),
        (lambda: selection.time_folds([1, 1, 1, 2, 2], 2), "2 different values"),
    ],
)
def test_impossible_splits_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_split_takes_column_names_dicts_and_any_sparse_format():
    from scipy.sparse import coo_array

    frame = {"row": np.arange(20), "site": list("abcde") * 4, "rare": np.arange(20) < 4}
    train, test, _, held = selection.split(frame, coo_array(np.eye(20)), groups="site")
    assert len(set(test["site"])) == 1
    assert not set(train["site"]) & set(test["site"])
    assert held.format == "coo"
    assert held.toarray().argmax(axis=1).tolist() == test["row"].tolist()
    assert selection.split(frame, test=0.25, stratify="rare")[1]["rare"].sum() == 1
    with pytest.raises(ValueError, match="groups is missing in row 1"):
        selection.split({"site": ["a", None, "b"]}, groups="site")


def test_too_many_folds_are_refused_before_they_are_listed():
    with pytest.raises(ValueError, match="100,000 folds of 100,000 rows"):
        selection.k_fold(100_000, 100_000)
