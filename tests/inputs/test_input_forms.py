"""Forms of input that must give what plain float64 arrays give."""

from datetime import timedelta
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses

IDS = [2**60 + k // 4 for k in range(24)]


@pytest.mark.parametrize(
    "column",
    [
        lambda ids: np.array(ids, object),
        lambda ids: pd.Series(ids, dtype=object),
        lambda ids: pd.Series(ids, dtype="Int64"),
        lambda ids: pl.Series(ids),
        lambda ids: [None if one is None else one + 2**70 for one in ids],
        lambda ids: [np.nan if one is None else one for one in ids],
        lambda ids: [None if one is None else Decimal(one) for one in ids],
        lambda ids: np.ma.masked_equal([one or 0 for one in ids], 0),
    ],
)
@pytest.mark.parametrize("gap", [False, True])
def test_huge_cluster_ids_stay_apart(rng, column, gap):
    x, y, weights = rng.normal(size=24), rng.normal(size=24), np.arange(24) > 0
    ids = column([None if gap else IDS[0], *IDS[1:]])
    fit = jaxreg.fit("y ~ x", {"x": x, "y": y, "id": ids}, weights=weights)
    expected = fit.stderr(groups=np.arange(24) // 4)
    assert_allclose([fit.stderr(groups=ids), fit.stderr(groups="id")], [expected] * 2)


def test_huge_ids_are_exact_categories_or_refused(rng):
    frame = {"id": np.array(IDS, object), "y": rng.normal(size=24)}
    assert len(jaxreg.fit("y ~ C(id)", frame).params) == 6
    with pytest.raises(ValueError, match="floats can merge"):
        jaxreg.fit("y ~ C(id)", frame | {"id": [None, *IDS[1:]]}, missing="drop")


def test_a_column_named_intercept_keeps_its_name(tmp_path):
    fit = jaxreg.fit({"intercept": [1, 2, 3, 5]}, [3, 5, 7, 12])
    fit.save(tmp_path / "fit.json")
    assert fit.names == jaxreg.load(tmp_path / "fit.json").names == ["(intercept)", "intercept"]
    assert fit.wald_test("intercept").p_value == pytest.approx(fit.p_values()[1])


def test_a_list_of_dicts_is_a_frame():
    rows = [{"a": a, "g": g, "y": 2 * a + (g == "v")} for a, g in zip(range(6), "uvuvvu", strict=True)]
    fit = jaxreg.fit("y ~ a + g", rows)
    assert_allclose(fit.predict([{"g": "v", "a": 10}, {"a": 1, "g": "u", "other": None}]), [21, 2])
    with pytest.raises(ValueError, match="1 in 'a'; the first is in row 1"):
        fit.predict([{"g": "v", "a": 10}, {"g": "u"}])


def test_score_drops_masked_rows():
    x = np.ma.masked_equal([1.0, 2, -1, 4], -1)
    assert jaxreg.fit(x, [3, 5, 0, 9], missing="drop").score(x, [3, 5, 0, 9], missing="drop") < 1e-20


def test_large_predictions_agree_in_every_form_and_refuse_gaps(rng):
    X, codes = rng.integers(-99, 99, (110_000, 10)).astype(float), rng.integers(3, size=110_000)
    columns, y = {f"x{j}": X[:, j].copy() for j in range(10)}, rng.poisson(3, 500)
    fit = jaxreg.fit({name: part[:500] for name, part in columns.items()}, y, loss=losses.poisson)
    for form in (X.astype(np.float32), X.astype(np.int8, order="F"), pl.DataFrame(columns)):
        assert_allclose(fit.predict(form), np.exp(X @ fit.coef + fit.intercept), rtol=1e-12)
    frame = pd.DataFrame(columns).assign(g=np.array(list("abc"))[codes])
    fits = jaxreg.fit("y ~ . + g:x0", frame[:500].assign(y=y), loss=[losses.squared, losses.poisson])
    for one, together in zip(fits, fits.predict(frame).T, strict=True):
        assert_allclose(one.predict(frame), together, rtol=1e-10)
    columns["x3"][100_000] = np.nan
    with pytest.raises(ValueError, match="'x3'; the first is in row 100000"):
        fit.predict(columns)


def test_absurd_sizes_are_refused_by_name():
    with pytest.raises(ValueError, match="10,000,000,000 columns"):
        jaxreg.fit(scipy.sparse.csr_array((2, 10**10)), [1, 2])
    for count in (260, 3000):
        with pytest.raises(ValueError, match="to the frame instead"):
            jaxreg.fit(f"y ~ I({'+'.join('a' * count)})", {"a": [1, 2], "y": [1, 2]})
    with pytest.raises(ValueError, match="4,000 classes"):
        jaxreg.fit(np.eye(4000, 3), np.arange(4000), loss=losses.multinomial)


def test_durations_as_objects_are_ordered_by_length():
    days = [2, 10, 1, 10]
    fit = jaxreg.fit("y ~ C(wait)", {"wait": [timedelta(days=count) for count in days], "y": days})
    assert_allclose(fit.params, [1, 1, 9])


def test_the_widest_number_types_give_float64():
    for X in (np.array([1, 2, 4], np.longdouble), pl.DataFrame({"a": pl.Series([1, 2, 4], dtype=pl.Int128)})):
        predictions = jaxreg.fit(X, [3, 5, 9]).predict(X)
        assert predictions.dtype == np.float64 and predictions == pytest.approx([3, 5, 9])


@pytest.mark.parametrize("name", ["X", "y", "weights"])
def test_a_traced_argument_points_to_solve(name):
    given = {"X": np.arange(4.0), "y": np.ones(4), "weights": np.ones(4)}
    with pytest.raises(TypeError, match=f"{name} is traced.*jaxreg.solve"):
        jax.jit(lambda traced: jaxreg.fit(**given | {name: traced}).params)(given[name])
