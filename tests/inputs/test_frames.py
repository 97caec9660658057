import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import features, losses
from jaxreg.inputs.data import read

LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "dict": dict,
}


@pytest.fixture(params=LIBRARIES)
def frame_of(request):
    return LIBRARIES[request.param]


@pytest.fixture
def columns(rng):
    return {
        "a": rng.standard_normal(40).tolist(),
        "n": rng.integers(0, 9, 40).tolist(),
        "flag": (rng.random(40) < 0.5).tolist(),
        "g": rng.choice(["low", "mid", "high"], 40).tolist(),
        "y": rng.standard_normal(40).tolist(),
    }


def by_hand(columns):
    g = np.array(columns["g"])
    return np.column_stack([columns["a"], columns["n"], columns["flag"], g == "low", g == "mid"]).astype(
        float
    )


def test_every_library_gives_the_array_fit_with_names(frame_of, columns):
    plain, frame = jaxreg.fit(by_hand(columns), columns["y"]), frame_of(columns)
    for fit in (jaxreg.fit(frame, "y"), jaxreg.fit("y ~ .", frame)):
        assert fit.names == ["intercept", "a", "n", "flag", "g[T.low]", "g[T.mid]"]
        assert_allclose(fit.params, plain.params)
        for new in (frame_of(dict(reversed(columns.items()))), pd.DataFrame(columns)):
            assert_allclose(fit.predict(new), plain.predict(by_hand(columns)))


def test_predict_matches_columns_by_name(frame_of):
    fit = jaxreg.fit(frame_of({"a": [0, 1, 0, 2], "b": [0, 0, 1, 5]}), [0, 10, 1, 25])
    assert fit.predict(frame_of({"b": [0], "extra": ["?"], "a": [5]})) == pytest.approx(50)
    assert fit.predict([[5, 0]]) == pytest.approx(50)
    assert fit.predict({"b": 0, "a": 5}) == pytest.approx(50)
    assert fit.predict(pd.Series({"b": 0, "a": 5})) == pytest.approx(50)
    with pytest.raises(ValueError, match="missing column 'b'"):
        fit.predict(frame_of({"a": [5], "c": [0]}))
    with pytest.raises(ValueError, match=r"Column 'b' must hold numbers.*'none' in row 0"):
        fit.predict(frame_of({"a": [5], "b": ["none"]}))


def test_predict_names_unseen_levels_and_missing_values(frame_of, columns):
    fit = jaxreg.fit("y ~ a + g", frame_of(columns))
    with pytest.raises(ValueError, match=r"'g' has the unseen level 'top' in row 1.*'high', 'low' and 'mid'"):
        fit.predict(frame_of({"a": [1.0, 2.0], "g": ["low", "top"]}))
    with pytest.raises(ValueError, match="1 in 'a', 1 in 'g'"):
        fit.predict(frame_of({"a": [1.0, None], "g": [None, "low"]}))
    assert fit.predict(frame_of({"a": [0.0], "g": ["mid"]})) == pytest.approx(fit.intercept + fit.coef[2])


@pytest.mark.parametrize("formula", [None, "y ~ a + n + flag + g"])
def test_missing_values_are_counted_or_dropped_with_everything_aligned(frame_of, columns, rng, formula):
    X, y, kept = by_hand(columns), np.array(columns["y"]), np.delete(np.arange(40), [1, 2, 3, 5, 8, 9])
    weights, offset, groups = rng.uniform(1, 2, 40), rng.random(40), rng.integers(0, 8, 40)
    columns["w"] = weights.tolist()
    for name, row in [("a", 1), ("a", 2), ("n", 2), ("flag", 3), ("g", 5), ("y", 8), ("w", 9)]:
        columns[name][row] = None
    arguments = (frame_of(columns), "y") if formula is None else (formula, frame_of(columns))
    with pytest.raises(ValueError, match="2 in 'a', 1 in 'n', 1 in 'flag', 1 in 'g', 1 in 'y', 1 in 'w'"):
        jaxreg.fit(*arguments, weights="w")
    fit = jaxreg.fit(*arguments, weights="w", offset=offset, missing="drop")
    plain = jaxreg.fit(X[kept], y[kept], weights=weights[kept], offset=offset[kept])
    assert_array_equal(fit.dropped.rows, [1, 2, 3, 5, 8, 9])
    assert "Dropped 6 rows" in fit.message and "6 dropped" in repr(fit)
    assert_allclose(fit.params, plain.params)
    for labels in (groups, groups[kept]):
        assert_allclose(fit.stderr("cluster", labels), plain.stderr("cluster", groups[kept]))
    assert_allclose(fit.stderr("cluster", "g"), plain.stderr("cluster", np.array(columns["g"])[kept]))


def test_numeric_frames_and_arrays_report_gaps_too():
    frame = pd.DataFrame({"a": [1, np.nan, 3, np.nan, 5, 6], "b": [1, 0, 2, 7, 1, np.inf]})
    with pytest.raises(ValueError, match="2 in 'a'; the first is in row 1"):
        jaxreg.fit(frame, np.arange(6))
    with pytest.raises(ValueError, match=r"infinity in row 5, column 1 \('b'\)"):
        jaxreg.fit(frame, np.arange(6), missing="drop")
    with pytest.raises(ValueError, match="row 4 has 7"):
        jaxreg.fit(frame[["a"]], [0, 1, 1, 0, 7, 1], loss=losses.logistic, missing="drop")
    masked = np.ma.masked_invalid(frame.a.to_numpy())
    for x in (frame.a.to_numpy(), masked, [1, None, 3, None, 5, 6]):
        assert jaxreg.fit(x, np.arange(6), missing="drop").dropped.counts == {"x0": 2}
    with pytest.raises(ValueError, match="Every row"):
        jaxreg.fit(frame.assign(a=np.nan), np.arange(6), missing="drop")
    with pytest.raises(ValueError, match="'raise' or 'drop'"):
        jaxreg.fit(frame, np.arange(6), missing="omit")


@pytest.mark.parametrize(
    ("spell", "first"),
    [
        (lambda i: "?" if i == 7 else f"{i}.5", r"'\?' in row 7"),
        (lambda i: f"{i},5", "'0,5' in row 0"),
        (lambda i: f"{i % 3},5", "'0,5' in row 0"),
        (lambda i: f"{990 + i:,}", "'1,000' in row 10"),
        (lambda i: f"${i}", r"'\$0' in row 0"),
        (lambda i: f"{i % 4} %", "'0 %' in row 0"),
        (lambda i: f"{i % 12} kg", "'0 kg' in row 0"),
        (lambda i: "n/a" if i % 4 else str(i), "'n/a' in row 1"),
        (str, "'0' in row 0"),
    ],
)
def test_numbers_as_text_name_the_column_and_first_value(columns, spell, first):
    frame = pd.DataFrame(columns | {"power": [spell(i) for i in range(40)]})
    for arguments in [(frame, "y"), ("y ~ power", frame), ("y ~ log(power)", frame), ("power ~ a", frame)]:
        with pytest.raises(ValueError, match=f"'power' holds numbers as text, such as {first}"):
            jaxreg.fit(*arguments)


def test_identifiers_are_refused_unless_asked_for(frame_of, columns):
    frame = frame_of(columns | {"id": [f"case-{i % 30}" for i in range(40)]})
    with pytest.raises(ValueError, match=r"'id' looks like an identifier.*30 different.*'case-0'"):
        jaxreg.fit(frame, "y")
    assert len(jaxreg.fit("y ~ C(id)", frame).params) == 30


@pytest.mark.parametrize("spell", [lambda day: day, lambda day: day.date(), lambda day: day - day, str])
def test_dates_are_refused_by_name(frame_of, columns, spell):
    frame = frame_of(columns | {"when": [spell(datetime.datetime(2020, 1, 1 + i % 5)) for i in range(40)]})
    with pytest.raises(TypeError, match="'when' holds dates or durations"):
        jaxreg.fit(frame, "y")
    assert len(jaxreg.fit("y ~ a", frame).params) == 2


def test_declared_categories_keep_their_order_and_lose_unused_levels(columns):
    order = ["none", "low", "mid", "high"]
    frames = [
        pd.DataFrame(columns).astype({"g": pd.CategoricalDtype(order)}),
        pl.DataFrame(columns, schema_overrides={"g": pl.Enum(order)}),
    ]
    for frame in [*frames, pa.Table.from_pandas(frames[0])]:
        assert jaxreg.fit("y ~ g", frame).names == ["intercept", "g[T.mid]", "g[T.high]"]
    coded = pd.DataFrame({"size": pd.Categorical([4, 6, 8, 4]), "band": pd.cut([1, 2, 3, 4], [0, 2, 4])})
    assert jaxreg.fit(coded[["size"]], [1, 2, 3, 1]).predict({"size": [8.0]}) == pytest.approx(3)
    assert jaxreg.fit(coded[["band"]], [1, 2, 3, 1]).names == ["intercept", "band[T.(2, 4]]"]


def test_series_decimals_and_other_labels():
    x = pd.Series([Decimal("1.5"), Decimal("2.5"), Decimal("4")], name="dose")
    fit = jaxreg.fit(x, pl.Series("effect", [3, 5, 8]))
    assert (fit.names, fit.target) == (["intercept", "dose"], "effect")
    assert fit.predict([10]) == fit.predict(pl.DataFrame({"dose": [Decimal(10)]})) == pytest.approx(20)
    numbered = jaxreg.fit(pd.DataFrame([[1, 0], [0, 1], [1, 1]]), pd.DataFrame({"y": [1, 2, 3]}))
    assert numbered.predict(pd.DataFrame([[0, 5]], columns=[1, 0])) == pytest.approx(5)
    with pytest.raises(ValueError, match="'a'"):
        jaxreg.fit(pd.DataFrame([[1, 0], [0, 1], [1, 1]], columns=["a", "a"]), [1, 2, 3])
    with pytest.raises(TypeError, match="'a' must hold one number or label"):
        jaxreg.fit(pd.DataFrame({"a": [[1], [2, 3], []]}), [1, 2, 3])


def test_a_shuffled_pandas_index_is_refused(columns):
    frame = pd.DataFrame(columns)
    with pytest.raises(ValueError, match="same pandas index as X, but in another order"):
        jaxreg.fit(frame[["a"]], frame.y.sort_values())


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame])
def test_large_frames_are_read_block_by_block_and_left_unchanged(rng, frame_of):
    X, y = rng.standard_normal((120_000, 10)), rng.standard_normal(120_000)
    frame = frame_of({f"c{j}": X[:, j].copy() for j in range(10)})
    fit, plain = jaxreg.fit(frame, y), jaxreg.fit(X, y)
    assert_allclose(fit.params, plain.params, atol=1e-13)
    assert_allclose(fit.predict(frame), plain.predict(X), atol=1e-13)
    assert_array_equal(frame.to_numpy(), X)


def test_a_subset_learns_from_its_own_rows_and_keeps_every_level(columns):
    columns["g"][39] = "rare"
    frame, train, held = pd.DataFrame(columns), np.arange(30), np.arange(30, 40)
    for formula, recipe in [("y ~ bs(a, df=4) + g", None), ("y ~ a + g", features.splines(2))]:
        data = read(formula, frame, features=recipe)
        part, alone = data.take(train), read(formula, frame[:30], features=recipe)
        assert part.encoder.names == data.encoder.names and part.encoder.learns
        assert_allclose(part.rows.data.x[:, :-1], alone.rows.data.x)
        assert data.take(held, like=part.encoder).rows.data.x[-1, -1] == 1


def test_score_matches_its_definitions(columns, rng):
    frame = pd.DataFrame(columns).assign(w=rng.random(40), e=rng.random(40))
    fit = jaxreg.fit("n ~ a + g", frame[:25], loss=losses.poisson, offset="e")
    new = frame[25:]
    mean, y = fit.predict(new, offset="e"), new.n.to_numpy()
    wanted = {
        "mse": (y - mean) ** 2,
        "mae": abs(y - mean),
        "loss": mean - y * np.log(mean),
        "r2": 1 - (y - mean) ** 2 / np.average((y - np.average(y, weights=new.w)) ** 2, weights=new.w),
    }
    for metric, values in wanted.items():
        for arguments in [(new,), (new, "n"), (new, y), ("n ~ a + g", new)]:
            found = fit.score(*arguments, metric=metric, weights="w", offset="e")
            assert found == pytest.approx(np.average(values, weights=new.w))
    assert fit.score(new, y, "rmse", offset="e") == pytest.approx(np.sqrt(wanted["mse"].mean()))
    assert fit.score(new, y, lambda y, p: max(y - p), offset="e") == pytest.approx(max(y - mean))
    for keywords, words in [({"metric": "acc"}, "metric must be"), ({}, "needs one too")]:
        with pytest.raises(ValueError, match=words):
            fit.score(new, y, **keywords)
    with pytest.raises(ValueError, match="NaN in row 1"):
        jaxreg.fit([1, 2, 3], [1, 2, 4]).score([1, 2], [1, np.nan])


def test_many_levels_have_the_same_sparse_and_dense_columns(rng):
    frame = {"a": rng.random(4000), "g": rng.integers(0, 300, 4000), "h": rng.integers(0, 3, 4000)}
    x = read("a ~ poly(a, 2)*C(h) + C(g):log(a) + C(g)", frame).encoder(frame)
    assert_array_equal(x.sparse().toarray(), np.asarray(x))


def test_changing_the_frame_after_a_fit_leaves_its_groups_as_they_were(columns):
    frame = pd.DataFrame(columns)
    fit, wanted = jaxreg.fit("y ~ a", frame), jaxreg.fit("y ~ a", frame).stderr("cluster", "n")
    frame["n"] = np.sort(frame.n)
    assert_array_equal(fit.stderr("cluster", "n"), wanted)


def test_misplaced_arguments_are_named(columns):
    frame = pd.DataFrame(columns)
    with pytest.raises(ValueError, match="X holds the target, 'y'"):
        jaxreg.fit(frame, frame.y)
    with pytest.raises(TypeError, match="formula comes before its frame"):
        jaxreg.fit(frame, "y ~ a")
    fit = jaxreg.fit("y ~ a", frame)
    assert fit.predict(frame.iloc[3]) == fit.predict(frame.a[3]) == pytest.approx(fit.predict(frame.a)[3])
    with pytest.raises(ValueError, match="missing column 'a'"):
        fit.predict(frame.n)
