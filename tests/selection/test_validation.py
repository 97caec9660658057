import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit, cross_val_score

import jaxreg
from jaxreg import features, losses, penalties, selection
from tests.support import design, targets


def refitted(X, y, pairs, metric, weights=None, offset=None, **keywords):
    """Each fold's score by a plain loop over `fit`."""

    def rows(among):
        extra = {"weights": weights, "offset": offset}
        return X[among], y[among], {k: v[among] for k, v in extra.items() if v is not None}

    found = []
    for train, test in pairs:
        (a, b, c), (d, e, f) = rows(train), rows(test)
        found.append(jaxreg.fit(a, b, **c, **keywords).score(d, e, metric=metric, **f))
    return np.array(found)


def sine(rng, n):
    x = rng.random(n)
    return x, np.sin(2 * np.pi * x) + 0.2 * rng.standard_normal(n)


@pytest.mark.parametrize("folds", [KFold(4, shuffle=True, random_state=0), ShuffleSplit(9, random_state=0)])
def test_scores_are_scikit_learns(rng, folds):
    X, signal = design(rng, 120, 4)
    y = targets(rng, losses.squared, signal)
    names = {"mse": "neg_mean_squared_error", "rmse": "neg_root_mean_squared_error", "r2": "r2"}
    for metric, scoring in (names | {"mae": "neg_mean_absolute_error"}).items():
        theirs = cross_val_score(LinearRegression(), X, y, cv=folds, scoring=scoring)
        ours = selection.cross_validate(X, y, folds=folds, metric=metric)
        assert ours.scores == pytest.approx(theirs if metric == "r2" else -theirs, rel=1e-9)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"intercept": False, "penalty": penalties.l2(0.3, standardize=True)},
        {"penalty": penalties.l1(0.05, standardize=True), "bounds": (0, None)},
        {"features": features.splines(5)},
        {"features": features.polynomial(2), "loss": losses.huber()},
        {"loss": losses.quantile(0.8)},
        {"loss": losses.poisson, "penalty": penalties.l2(0.1)},
        {"loss": lambda p, y: (p - y) ** 4},
    ],
)
def test_folds_are_fitted_as_fit_would_from_their_training_rows_alone(rng, keywords):
    X, signal = design(rng, 150, 3)
    y, pairs = targets(rng, keywords.get("loss"), signal), selection.k_fold(150, 3)
    extra = {"weights": rng.random(150) * (rng.random(150) > 0.1), "offset": rng.random(150)}
    found = selection.cross_validate(X, y, folds=pairs, metric="loss", **extra, **keywords)
    assert found.scores == pytest.approx(refitted(X, y, pairs, "loss", **extra, **keywords), rel=1e-7)


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((25, 3), {}),
        ((25, 3), {"penalty": penalties.l2([0.5, 0, 2]), "intercept": False}),
        ((25, 3), {"penalty": penalties.l2(0.5, standardize=True)}),
        ((25, 1), {"features": features.polynomial(4)}),
        ((12, 30), {"penalty": penalties.l2(0.5)}),
        ((12, 30), {"penalty": penalties.l2(1e-6)}),
    ],
)
def test_leave_one_out_equals_refitting_without_each_row(rng, shape, keywords):
    X, signal = design(rng, *shape)
    y, pairs = targets(rng, None, signal), selection.k_fold(len(X), len(X), shuffle=False)
    for weights in (None, 0.2 + rng.random(len(y))):
        expected = refitted(X, y, pairs, "mse", weights, **keywords)
        found = selection.leave_one_out(X, y, weights=weights, **keywords)
        assert found.scores == pytest.approx(expected, rel=1e-7)
        assert found.mean == pytest.approx(np.average(expected, weights=weights))


def test_leave_one_out_refits_no_more_than_its_limit(rng):
    x = rng.random(6000)
    assert selection.leave_one_out(x, x + rng.standard_normal(6000)).mean == pytest.approx(1, abs=0.1)
    with pytest.raises(ValueError, match="refit 6,000 times"):
        selection.leave_one_out(x, x, loss=losses.absolute)


@pytest.mark.parametrize("folds", [selection.k_fold(200, 4), selection.time_folds(200, 4)])
def test_a_degree_sweep_equals_separate_fits_even_on_calendar_years(rng, folds):
    x, y = sine(rng, 200)
    x, y = 2000 + 20 * np.sort(x), y[np.argsort(x)]
    curve = selection.validation_curve(x, y, {"degree": [12, 0, 1, 5]}, folds)
    expected = [refitted(x, y, folds, "mse", features=features.polynomial(d)).mean() for d in (12, 0, 1, 5)]
    assert curve.validation == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("penalty", "keywords"),
    [
        ([None, penalties.l2(1e-6)], {"loss": losses.huber(0.3)}),
        ([penalties.l2(0), penalties.l2(1e-6)], {}),
        ([penalties.l2(1e-22, standardize=True), penalties.l2(np.full(8, 1e-6))], {}),
        ([penalties.l1(1e-3), None], {}),
        ([None], {"bounds": (-1e30, None)}),
    ],
)
def test_any_penalty_on_powers_of_calendar_years_scores_as_fit_does(rng, penalty, keywords):
    (x, y), pairs = sine(rng, 90), selection.k_fold(90, 2)
    x, keywords = 1990 + 30 * x, {"features": features.polynomial(8), **keywords}
    curve = selection.validation_curve(x, y, {"penalty": penalty}, pairs, metric="mse", **keywords)
    expected = [refitted(x, y, pairs, "mse", penalty=each, **keywords).mean() for each in penalty]
    assert curve.validation == pytest.approx(expected, rel=1e-7)


def test_leave_one_out_refits_where_powers_leave_its_formula_no_digits(rng):
    (x, y), pairs = sine(rng, 14), selection.k_fold(14, 14, shuffle=False)
    x, keywords = 1990 + 30 * x, {"features": features.polynomial(6), "penalty": penalties.l2([1e-6] * 6)}
    found = selection.leave_one_out(x, y, **keywords)
    assert found.scores == pytest.approx(refitted(x, y, pairs, "mse", **keywords), rel=1e-6)


def test_a_degree_above_the_distinct_values_takes_the_shortest_coefficients_as_fit_does(rng):
    x, y = np.arange(40) % 5 / 4, rng.standard_normal(40)
    pairs = [(np.flatnonzero(x != 0.5), np.flatnonzero(x == 0.5))]
    with pytest.warns(jaxreg.RankWarning):
        expected = [refitted(x, y, pairs, "mse", features=features.polynomial(d))[0] for d in (2, 5, 7)]
    assert selection.validation_curve(x, y, {"degree": [2, 5, 7]}, pairs).validation == pytest.approx(
        expected
    )


@pytest.mark.parametrize("shift", [0, 1e3])
def test_a_metric_that_is_undefined_for_a_constant_still_shows_which_way_is_better(rng, shift):
    x, y = sine(rng, 60)
    found = selection.search(
        x, np.round(8 * y) + shift, {"degree": [1, 5]}, metric=lambda *pair: np.corrcoef(*pair)[0, 1]
    )
    assert found.choice == {"degree": 5}


@pytest.mark.parametrize(
    "times",
    [
        pd.Series(pd.to_timedelta(np.arange(60), "D")),
        pd.Series(pd.Categorical.from_codes(np.arange(60) // 10, list("fedcba"), ordered=True)),
        [f"{2000 + k // 4}Q{k % 4 + 1}" for k in range(60)],
    ],
    ids=["durations", "ordered category", "quarters"],
)
def test_times_run_in_their_own_order(rng, times):
    x, y = sine(rng, 60)
    assert selection.search(x, y, {"degree": [1]}, 2, test=10, times=times).test_rows.tolist() == [
        *range(50, 60)
    ]
    assert all(train.max() < held.min() for train, held in selection.time_folds(times))


@pytest.mark.parametrize("form", ["{}", "{:02}/01/2020", "week {}"])
def test_text_that_would_sort_out_of_time_is_refused(form):
    with pytest.raises(ValueError, match="may not sort in order of time"):
        selection.cross_validate(range(20), range(20), times=[form.format(k + 1) for k in range(20)])


def test_a_splitter_sees_the_rows_in_order_of_time(rng):
    (x, y), times = sine(rng, 60), rng.permutation(60)
    found = selection.cross_validate(x, y, TimeSeriesSplit(3), times=times)
    assert found.scores == pytest.approx(refitted(x, y, selection.time_folds(times, 3), "mse"))


def test_candidates_of_every_kind_get_their_own_scores(rng):
    (x, y), pairs = sine(rng, 80), selection.k_fold(80, 3)
    grid = {
        "degree": [1, 4],
        "loss": [losses.squared, losses.absolute],
        "penalty": [None, penalties.l2(1e-4)],
    }
    curve = selection.validation_curve(x, y, grid, pairs)
    for choice, score in zip(curve.candidates, curve.validation, strict=True):
        keywords = {**choice, "features": features.polynomial(choice["degree"])}
        del keywords["degree"]
        assert score == pytest.approx(refitted(x, y, pairs, "mse", **keywords).mean(), rel=1e-6)
    assert curve.metric == "mse"
    assert "degree 4, absolute, l2(0.0001)" in str(curve)


@pytest.mark.parametrize("how", [{}, {"validation": 0.25}, {"folds": "loo"}, {"metric": r2_score}])
def test_search_never_looks_at_its_test_rows(rng, how):
    x, y = sine(rng, 100)
    candidates = [{"degree": 1}, {"degree": 5}, {"features": features.splines(6)}]
    found = selection.search(x, y, candidates, **how)
    test, rest = found.test_rows, np.delete(np.arange(100), found.test_rows)
    recipe = found.choice.get("features") or features.polynomial(found.choice["degree"])
    direct = jaxreg.fit(x[rest], y[rest], features=recipe)
    assert found.choice != {"degree": 1}
    assert found.best.params == pytest.approx(direct.params)
    assert found.test_score == pytest.approx(direct.score(x[test], y[test], metric=how.get("metric", "mse")))
    x[test], y[test] = 0.5, 1e3 + test
    again = selection.search(x, y, candidates, **how)
    assert again.curve.validation == pytest.approx(found.curve.validation, rel=1e-8)
    assert again.best.params == pytest.approx(found.best.params, rel=1e-8)


def test_search_tests_on_whole_groups_or_on_the_latest_rows(rng):
    (x, y), labels = sine(rng, 100), rng.integers(20, size=100)
    for keyword in ("groups", "times"):
        test = selection.search(x, y, {"degree": [1, 3]}, **{keyword: labels}).test_rows
        assert not set(labels[test]) & set(np.delete(labels, test))
    assert labels[test].min() > np.delete(labels, test).max()


@pytest.fixture
def frame(rng):
    x, kind = rng.standard_normal(90), rng.choice(["b", "c", "d"], 90)
    kind[[5, 6]] = "a", "z"
    y = x + (kind == "c") + 0.3 * rng.standard_normal(90)
    return pd.DataFrame({"x": x, "kind": kind, "y": y, "site": np.arange(90) // 9})


def test_a_rare_level_aborts_nothing(frame):
    for folds in (5, "loo"):
        assert 0.05 < selection.cross_validate("y ~ x + kind", frame, folds=folds).mean < 0.15
    assert selection.path(frame[["x", "kind"]], frame.y).best.coef[0] == pytest.approx(1, abs=0.15)
    assert selection.search("y ~ x + kind", frame, {"degree": [0, 1]}, test=0).choice == {"degree": 1}
    assert selection.learning_curve("y ~ x + kind", frame).validation[-1] < 0.15
    assert selection.bias_variance("y ~ x + kind", frame, repeats=20).error[0] < 0.2


def test_a_level_that_only_a_fold_separates_gets_a_small_penalty_and_a_warning(frame, rng):
    frame["y"], frame["kind"] = rng.integers(2, size=90), ["rare"] * 2 + ["usual"] * 88
    frame.loc[:1, "y"] = 0, 1
    folds = [(np.arange(1, 60), np.arange(60, 90))]
    with pytest.warns(jaxreg.ConvergenceWarning, match="no minimum, because of 'kind"):
        assert selection.cross_validate("y ~ x + kind", frame, folds, loss=losses.logistic).mean < 0.9


def test_a_formula_relearns_its_transforms_in_each_fold(frame):
    pairs, keywords = selection.k_fold(90, 3), {"penalty": penalties.l2(1.0)}
    fits = [(jaxreg.fit("y ~ scale(x)", frame.iloc[a], **keywords), frame.iloc[b]) for a, b in pairs]
    expected = [np.mean((fit.predict(held) - held.y) ** 2) for fit, held in fits]
    assert selection.cross_validate("y ~ scale(x)", frame, pairs, **keywords).scores == pytest.approx(
        expected
    )


def test_dropped_rows_leave_groups_and_given_folds_aligned(frame):
    frame.loc[[3, 40, 41], "x"] = np.nan
    complete = frame.dropna()
    found = selection.cross_validate("y ~ x", frame, groups="site", missing="drop")
    assert found.scores == pytest.approx(selection.cross_validate("y ~ x", complete, groups="site").scores)
    found = selection.cross_validate("y ~ x", frame, [(np.arange(60), np.arange(60, 90))], missing="drop")
    assert found.mean == pytest.approx(jaxreg.fit("y ~ x", complete[:57]).score(frame[60:], frame.y[60:]))
    splitter = PredefinedSplit(np.repeat([-1, 0], [60, 30]))
    assert selection.cross_validate("y ~ x", frame, splitter, missing="drop").mean == found.mean


@pytest.mark.parametrize("function", [selection.cross_validate, selection.leave_one_out, selection.path])
def test_a_bad_row_is_named_by_the_users_numbering(rng, function):
    x, y = rng.random(50), np.arange(50) % 2.0
    with pytest.raises(ValueError, match="row 37"):
        function(np.where(np.arange(50) == 37, np.nan, x), y)
    with pytest.raises(ValueError, match="row 37"):
        function(x, np.where(np.arange(50) == 37, 2, y), loss=losses.logistic)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"folds": 1}, "from 2 to"),
        ({"folds": "five"}, "folds must be a whole number"),
        ({"folds": [([0, 1, 2], [2, 3])]}, "both trains on row 2"),
        ({"folds": [([0, 1], [10])]}, "outside 0 to 9"),
        ({"metric": "accuracy"}, "metric must be"),
        ({"candidates": {"power": [1]}}, "not in 'power'"),
        ({"candidates": {"degree": 3}}, "list of values"),
        ({"candidates": {"penalty": [0.1]}}, "penalties.l2"),
        ({"candidates": {"loss": [losses.squared, losses.absolute]}, "metric": "loss"}, "not comparable"),
        ({"alpha": 1}, "'alpha'"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        selection.validation_curve(range(10), range(10), **{"candidates": {"degree": [1]}, **keywords})


def test_a_column_that_decides_the_folds_is_no_input_unless_a_formula_names_it(rng):
    frame = {"x": rng.normal(size=60), "y": rng.normal(size=60), "site": np.arange(60) // 5}
    assert selection.path(frame, "y", groups="site").names == ("x",)
    assert selection.path("y ~ x + site", frame, times="site").names == ("x", "site")
    frame["site"] = frame["site"].astype("datetime64[D]")
    assert selection.path("y ~ .", frame, times="site").names == ("x",)
