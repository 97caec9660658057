"""Booleans, bits, quoted names and dates in formulas."""

import datetime
import json

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxreg


@pytest.fixture
def frame(rng):
    numbers = {name: rng.uniform(1, 2, 120) for name in "xzy"}
    flags = {name: rng.random(120) < 0.5 for name in "ts"}
    return pd.DataFrame(numbers | flags | {"a": rng.choice(list("uvw"), 120), "k": rng.integers(0, 8, 120)})


@pytest.mark.parametrize(
    "terms",
    ["x:t", "0 + t", "t:a", "t:s", "t + t:a", "t/x", "0 + t + s", "s + x:t:a", "x:s + x:t:s", "z:I(x > 1.5)"],
)
def test_a_boolean_spans_what_a_category_does(frame, terms):
    labelled = frame.astype({"t": str, "s": str})
    X = formulaic.model_matrix(terms.replace("I(", "C("), labelled).to_numpy(float)
    wanted = X @ np.linalg.lstsq(X, frame.y)[0]
    fit = jaxreg.fit(f"y ~ {terms}", frame)
    assert len(fit.params) == np.linalg.matrix_rank(X)
    assert_allclose(fit.predict(frame), wanted)
    assert_allclose(fit.predict(frame.astype({"t": int, "s": float})), wanted)
    streamed = jaxreg.fit_batches(f"y ~ {terms}", lambda: [frame[:1], frame[1:]])
    assert_allclose(streamed.predict(frame), wanted)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("x*t", ["intercept", "x", "t", "x:t"]),
        ("x + x:t", ["intercept", "x", "x:t"]),
        ("0 + t + a", ["t", "a[u]", "a[v]", "a[w]"]),
        ("a + t:a", ["intercept", "a[T.v]", "a[T.w]", "t:a[u]", "t:a[v]", "t:a[w]"]),
        ("s + x:t", ["intercept", "s", "x:t[False]", "x:t[True]"]),
        ("0 + t", ["t[False]", "t[True]"]),
        ("x:I(1 * t)", ["intercept", "x:I(1 * t)"]),
    ],
)
def test_a_boolean_is_one_column_where_that_is_the_same_model(frame, terms, names):
    assert jaxreg.fit(f"y ~ {terms}", frame).names == names


def test_indicator_columns_of_a_frame_stay_as_they_are(frame):
    assert jaxreg.fit(pd.get_dummies(frame.a), frame.y, intercept=False).names == ["u", "v", "w"]


@pytest.mark.parametrize(
    "frame_of",
    [dict, pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes()],
)
def test_a_boolean_with_gaps_is_still_a_category(frame, frame_of):
    columns = frame.to_dict("list")
    columns["t"][5] = None
    wanted = jaxreg.fit("y ~ x:t", frame.drop(5)).params
    assert_allclose(jaxreg.fit("y ~ x:t", frame_of(columns), missing="drop").params, wanted)
    batches = [frame_of(columns), frame.drop(5)]
    assert_allclose(jaxreg.fit_batches("y ~ x:t", lambda: batches, missing="drop").params, wanted)


@pytest.mark.parametrize(
    "expression",
    ["(k & 2) > 0", "k & 6", "k | 2", "~k & 4", "k & ~1", "k & -2", "(k - 4) | 1", "k & t", "~t & (x > 1.5)"],
)
@pytest.mark.parametrize("dtype", [int, float])
def test_bit_operators_agree_with_numpy(frame, expression, dtype):
    values = eval(expression, {name: frame[name].to_numpy() for name in frame}).astype(float)
    fit = jaxreg.fit(f"y ~ I({expression})", frame.astype({"k": dtype}).assign(y=1 + 3 * values))
    assert_allclose(fit.params, [1, 3])
    assert_allclose(fit.predict(frame.astype({"t": int})), 1 + 3 * values)


def test_bit_operators_keep_all_64_bits_and_missing_values(frame):
    bit = (frame.k & 1).to_numpy()
    wide = frame.assign(low=2**62 + bit, high=bit.astype(np.uint64) << np.uint64(63), y=bit)
    for term in ("I(low & 1)", "I((high & 2**63) > 0)", "I(1 - (~low & 1))"):
        assert_allclose(jaxreg.fit(f"y ~ {term}", wide).coef, [1])
    gappy = frame.assign(k=frame.k.mask(frame.index == 7))
    assert jaxreg.fit("I(k & 1) ~ x", gappy, missing="drop").dropped.rows.tolist() == [7]


@pytest.mark.parametrize(
    ("term", "words"), [("I(x & 1)", "whole numbers, but x has"), ("I(~k)", "every bit")]
)
def test_bit_operators_without_a_meaning_are_refused(frame, term, words):
    with pytest.raises(ValueError, match=words):
        jaxreg.fit(f"y ~ {term}", frame)


def test_saved_terms_keep_the_meaning_that_they_were_fitted_with(frame, tmp_path):
    path = tmp_path / "fit.json"
    fit = jaxreg.fit("y ~ I((k & 2) > 0) + x:t", frame)
    fit.save(path)
    assert_allclose(jaxreg.load(path).predict(frame), fit.predict(frame), rtol=1e-15)

    # The first format had no bits, and every boolean was a column of 0 and 1.
    fit = jaxreg.fit("y ~ I((k & 2) > 0) + x:t", frame.astype({"t": int}))
    fit.save(path)
    record = json.loads(path.read_text()) | {"version": 1}
    for factor in record["encoder"]["design"]["factors"]:
        del factor["bitwise"]
        factor["is_flag"] |= factor["name"] == "t"
    path.write_text(json.dumps(record))
    wanted = fit.intercept + fit.coef[0] * (frame.k > 0) + fit.coef[1] * frame.x * frame.t
    assert_allclose(jaxreg.load(path).predict(frame), wanted)


@pytest.mark.parametrize(
    "name",
    ["yield", "a", "log", "None", "body mass", "µg", "m²", "ﬁt", "it's", 'a "b"', "(x", "1", "a~b", "."],
)
def test_any_name_works_in_backticks(frame, name, tmp_path):
    named = {name: frame.x, f"{name} index": frame.z, "y": frame.y}
    fit = jaxreg.fit(f"y ~ `{name}` + log(`{name}`) + scale(`{name} index` / `{name}`)", named)
    assert fit.names[1:3] == [name, f"log(`{name}`)"]
    assert_allclose(fit.params, jaxreg.fit("y ~ x + log(x) + scale(z / x)", frame).params)
    fit.save(tmp_path / "fit.json")
    assert_allclose(jaxreg.load(tmp_path / "fit.json").predict(named), fit.predict(named))
    assert jaxreg.fit(f"log(`{name}`) ~ y", named).score(named) == jaxreg.fit("log(x) ~ y", frame).score(
        frame
    )


def test_a_dot_takes_every_numbered_column(rng):
    frame = pd.DataFrame(rng.normal(size=(20, 4)))
    assert jaxreg.fit("`3` ~ .", frame).names == ["intercept", "0", "1", "2"]
    assert jaxreg.fit("`1` ~ . - 1", frame).names == ["0", "2", "3"]


def test_names_that_python_would_fold_stay_apart(frame):
    micro, mu = "\N{MICRO SIGN}g", "\N{GREEK SMALL LETTER MU}g"
    fit = jaxreg.fit(f"y ~ log({micro}) + log({mu}) + {micro}", frame.rename(columns={"x": micro, "z": mu}))
    assert fit.names[1:] == [f"log({micro})", f"log({mu})", micro]
    assert_allclose(fit.params, jaxreg.fit("y ~ log(x) + log(z) + x", frame).params)


def test_a_label_may_hold_brackets_and_backticks(frame):
    frame["a"] = frame.a.map({"u": "(0, 1]", "v": "(1, 2]", "w": "`"})
    fit = jaxreg.fit("y ~ C(a, Treatment('(1, 2]')) + x:I(a == \"`\") + x", frame)
    assert fit.names[1] == "C(a, Treatment('(1, 2]'))[T.(0, 1]]"
    assert fit.names[-1] == "x:I(a == '`')"


@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
def test_a_date_or_duration_is_one_level_in_any_unit(frame, kind):
    times = (frame.k.to_numpy() * 90_000).astype(f"{kind}[s]")
    spellings = [times.astype(f"{kind}[{unit}]") for unit in ("ns", "us", "s")]
    spellings += [times.tolist(), pd.Series(times).astype("category"), pl.Series(spellings[1])]
    wanted = jaxreg.fit("y ~ C(k)", frame).predict(frame)
    for fitted in spellings:
        fit = jaxreg.fit("y ~ C(when)", {"when": fitted, "y": frame.y})
        for new in spellings:
            assert_allclose(fit.predict({"when": new}), wanted)
        with pytest.raises(ValueError, match="unseen level"):
            fit.predict({"when": spellings[0] + np.timedelta64(1, "ns")})
    batches = [{"when": own, "y": frame.y} for own in spellings[:2]]
    assert_allclose(jaxreg.fit_batches("y ~ C(when)", lambda: batches).predict(batches[1]), wanted)


def test_a_date_may_be_named_in_any_spelling(frame):
    frame["day"] = np.datetime64("2020-01-01", "ns") + frame.k.to_numpy().astype("timedelta64[D]")
    new = {"day": [datetime.date(2020, 1, 3), datetime.date(2020, 1, 4)]}
    fit = jaxreg.fit("y ~ C(day, Treatment('2020-01-03'))", frame)
    assert fit.predict(new)[0] == fit.intercept == pytest.approx(frame.y[frame.k == 2].mean())
    fit = jaxreg.fit("y ~ I(day == '2020-01-03')", frame)
    assert_allclose(fit.predict(new), [frame.y[frame.k == 2].mean(), frame.y[frame.k != 2].mean()])


def test_a_number_is_one_level_in_either_precision():
    fit = jaxreg.fit("y ~ C(dose)", {"dose": np.float32([0.1, 0.2, 0.1]), "y": [1, 5, 3]})
    assert_allclose(fit.predict({"dose": [0.2, 0.1]}), [5, 2])


def test_crossings_past_the_limits_are_refused():
    names = [f"v{i}" for i in range(28)]
    frame = {name: [True, False] for name in ["y", *names]}
    for terms in ("*".join(names[:15]), "*".join(names[:14]) + " + " + "*".join(names[15:])):
        with pytest.raises(ValueError, match="terms; the limit is 20,000"):
            jaxreg.fit(f"y ~ {terms}", frame)
    with pytest.raises(ValueError, match="crosses 28 categories, and the limit is 12"):
        jaxreg.fit(f"y ~ {':'.join(names)}", frame)
