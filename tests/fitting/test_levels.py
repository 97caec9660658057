"""No result depends on what the levels of a category are called."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, selection
from jaxreg.penalties import elastic_net, l1, l2

PENALTIES = {"l2": l2(0.05), "l1": l1(0.02), "both": elastic_net(0.05, standardize=True)}


@pytest.fixture
def frame(rng):
    a, b, x = rng.integers(0, 4, 240), rng.integers(0, 2, 240), rng.normal(size=240)
    y = x + a * (1 + b) / 2 + rng.normal(size=240)
    return pd.DataFrame({"x": x, "a": np.array(list("pqrs"))[a], "b": np.array(list("uv"))[b], "y": y})


def renamed(frame):
    """The same data, with the levels in the opposite order."""
    opposite = dict(zip("opqrsuv", "gfedcba", strict=True))
    flags = {name: ~frame[name] for name in frame if frame[name].dtype == bool}
    return frame.assign(a=frame.a.map(opposite), b=frame.b.map(opposite), **flags)


def assert_order_free(result, frame, tolerance=1e-7):
    assert_allclose(result(renamed(frame)), result(frame), atol=tolerance)


def without(frame, a, b):
    return frame[(frame.a != a) | (frame.b != b)]


def test_ridge_is_ridge_on_an_indicator_for_every_level(frame):
    wanted = jaxreg.fit(pd.get_dummies(frame[["x", "a", "b"]], dtype=float), frame.y, penalty=l2(0.1))
    for fit in (jaxreg.fit(frame, "y", penalty=l2(0.1)), jaxreg.fit("y ~ x + a + b", frame, penalty=l2(0.1))):
        assert fit.names == ["intercept", "x", "a[p]", "a[q]", "a[r]", "a[s]", "b[u]", "b[v]"]
        assert_allclose(fit.params, wanted.params)


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
@pytest.mark.parametrize(
    "terms", ["a*b + x", "a:b", "0 + a + b", "x*a", "t*x + b", "x + I(x**2) + I(x**3) + a"]
)
def test_penalised_predictions_are_order_free_even_in_an_empty_cell(frame, penalty, terms):
    def predictions(frame):
        return jaxreg.fit(f"y ~ {terms}", without(frame, frame.a[0], frame.b[0]), penalty=penalty).predict(
            frame
        )

    assert_order_free(predictions, frame.assign(t=frame.a == "q"))


PENALISED = {
    "poisson": lambda f, p: jaxreg.fit("floor(abs(y)) ~ x + a", f, loss=losses.poisson, penalty=p).predict(f),
    "classes": lambda f, p: jaxreg.fit(
        "I(y // 1 % 3) ~ a + b", f, loss=losses.multinomial, penalty=p
    ).predict(f),
    "many": lambda f, p: jaxreg.fit(f[["a", "b"]], f[["x", "y"]], penalty=p).predict(f),
    "features": lambda f, p: jaxreg.fit(f, "y", features=features.crosses(2, [0, "b"]), penalty=p).predict(f),
    "batches": lambda f, p: jaxreg.fit_batches("y ~ a*b", lambda: [f[:3], f[3:]], penalty=p).predict(f),
    "compare": lambda f, p: (
        jaxreg.compare(f, "y", penalty=p, solvers={"n": jaxreg.solvers.Newton()}).fits["n"].predict(f)
    ),
    "bootstrap": lambda f, p: jaxreg.bootstrap("y ~ x + a + b", f, penalty=p, draws=5).params[:, :2],
    "objective": lambda f, p: jaxreg.objective("y ~ a", f, penalty=p)(np.ones(5)),
    "folds": lambda f, p: selection.cross_validate("y ~ a*b", f, penalty=p).scores,
    "folds by level": lambda f, p: (
        selection.cross_validate("y ~ x + a + b", f, 4, groups="a", penalty=p).mean
    ),
    "one out": lambda f, p: selection.leave_one_out("y ~ a", f[:20], penalty=p).scores,
    "path": lambda f, p: selection.path(f, "y", p, strengths=5).cv_error,
    "path's best": lambda f, p: selection.path(f, "y", p, strengths=5).best.predict(f),
    "search": lambda f, p: (
        selection.search(f, "y", {"penalty": [None, p], "degree": [1, 2]}).curve.validation
    ),
}


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
@pytest.mark.parametrize("call", PENALISED.values(), ids=PENALISED)
def test_every_entry_point_penalises_the_levels_alike(frame, call, penalty):
    assert_order_free(lambda frame: call(frame, penalty), frame)


def test_a_lasso_shares_an_effect_evenly_and_warns_only_of_other_dependence(frame):
    fit = jaxreg.fit("y ~ x + b", frame, penalty=l1(0.01))
    assert fit.coef[1] == pytest.approx(-fit.coef[2]) and fit.coef[2] > 0
    assert fit.dependent == () and not fit.convexity().unique
    with pytest.warns(jaxreg.RankWarning, match="Columns 'x' and 'twin' are"):
        jaxreg.fit("y ~ x + twin + b", frame.assign(twin=frame.x), penalty=l1(0.01))


def test_a_reference_stays_where_the_user_relies_on_one(frame):
    plain = jaxreg.fit("y ~ x + b", frame)
    for keywords in (
        {"penalty": l2(0)},
        {"penalty": l2([0.1, 0])},
        {"penalty": l2(0.1), "bounds": ([0, None], None)},
        {"penalty": l2(0.1), "bounds": [(0, 9), (0, 9)]},
        {"penalty": l2(0.1), "features": features.identity(["x", "b[T.v]"])},
        {"penalty": l2(0.1), "features": features.identity([0, -1])},
    ):
        assert jaxreg.fit("y ~ x + b", frame, **keywords).names == plain.names
    named = jaxreg.fit("y ~ t + b + C(a, Treatment('s'))", frame.assign(t=frame.x > 0), penalty=l2(0.1))
    assert named.names[1:] == ["t", "b[u]", "b[v]", *(f"C(a, Treatment('s'))[T.{level}]" for level in "pqr")]


def test_a_start_may_come_from_a_fit_with_or_without_references(frame):
    plain, ridge = jaxreg.fit("y ~ x*b", frame), jaxreg.fit("y ~ x*b", frame, penalty=l2(0.1))
    newton = jaxreg.solvers.Newton()
    warm = jaxreg.fit("y ~ x*b", frame, penalty=l2(0.1), start=plain.params, solver=newton)
    assert_allclose(warm.linear(frame, params=warm.history.params[0])[1], plain.predict(frame))
    assert_allclose(warm.params, ridge.params)
    assert_allclose(jaxreg.fit("y ~ x*b", frame, penalty=l2(0.1), start=ridge.params).params, ridge.params)


def dependent_fit(*arguments, **keywords):
    with pytest.warns(jaxreg.RankWarning):
        return jaxreg.fit(*arguments, **keywords)


@pytest.mark.parametrize(("a", "b"), [("p", "u"), ("p", "v"), ("s", "v")])
def test_an_empty_cell_is_refused_by_name_and_the_others_predict(frame, a, b, tmp_path):
    rows = without(frame, a, b)
    fit = dependent_fit("y ~ a*b", rows)
    fit.save(tmp_path / "fit.json")
    new = {"a": ["q", a], "b": ["u", b], "y": [0, 0]}
    for own in (fit, jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(own.predict(rows), rows.groupby(["a", "b"]).y.transform("mean"))
        for call in (own.predict, own.score, own.predict_interval):
            with pytest.raises(ValueError, match=f"row 1, where a = '{a}' and b = '{b}'"):
                call(new)


def test_an_empty_cell_is_refused_by_every_kind_of_fit(frame):
    rows = without(frame, "p", "v")
    with pytest.warns(jaxreg.RankWarning):
        fits = [
            jaxreg.fit("I(y // 1 % 3) ~ a*b", rows, loss=losses.multinomial),
            jaxreg.fit("y ~ a*b", rows, loss=[losses.squared, losses.huber()]),
            jaxreg.fit("y ~ a*b + x + I(x**2) + I(x**3)", rows),
            jaxreg.fit("y ~ a*b", frame, weights=frame.index.isin(rows.index)),
            jaxreg.fit(rows, "y", features=features.crosses(2, ["a", "b"])),
            jaxreg.fit("y ~ a*b + x", rows, penalty=l2([0, 0, 0, 0, 1, 0, 0, 0])),
            jaxreg.fit_batches("y ~ a*b", lambda: [rows[:50], rows[50:]]),
        ]
    for fit in fits:
        assert np.isfinite(fit.predict(rows)).all()
        with pytest.raises(ValueError, match="a = 'p' and b = 'v'"):
            fit.predict(frame)


def test_other_combinations_that_the_rows_leave_open_are_refused(frame):
    frame["land"], frame["since"] = np.where(frame.a < "r", "north", "south"), 1.7e9 + 1e4 * (frame.b == "u")
    frame["t"], frame["s"] = frame.x > 0, frame.x < -1
    frame.loc[0, ["a", "land"]] = "o", "north"
    for terms, change, words in [
        ("land + a + b", {"land": "south"}, "where land = 'south' and a = 'o':"),
        ("b + since", {"since": 1.7e9 + 5e3}, "where b = "),
        ("x*a", {"x": 9.0}, "where a = 'o'"),
        ("t*s", {"t": True, "s": True}, "where t = True and s = True"),
    ]:
        fit = dependent_fit(f"y ~ {terms}", frame)
        assert_allclose(fit.predict(frame), frame.y - fit.residuals)
        with pytest.raises(ValueError, match=words):
            fit.predict(frame[:1].assign(**change))


def test_dependent_numeric_columns_still_predict(frame):
    fit, plain = dependent_fit("y ~ x + twin + a", frame.assign(twin=frame.x)), jaxreg.fit("y ~ x + a", frame)
    assert_allclose(fit.predict({"x": 50, "twin": 50, "a": "q"}), plain.predict({"x": 50, "a": "q"}))
    assert_allclose(fit.predict({"x": 0, "twin": 50, "a": "q"}), plain.predict({"x": 25, "a": "q"}))


def test_folds_that_hold_out_whole_levels_are_refused(frame):
    frame["year"] = np.arange(240) // 40
    for call in (
        lambda: selection.cross_validate("y ~ x + a", frame, 4, groups="a"),
        lambda: selection.cross_validate("y ~ x:a", frame, selection.group_folds(frame.a, 2)),
        lambda: selection.cross_validate("y ~ a*b", frame, groups=frame.a + frame.b),
        lambda: selection.cross_validate("y ~ C(year)", frame, times="year"),
        lambda: selection.search("y ~ x + a", frame, {"degree": [1, 2]}, 3, groups="a"),
        lambda: selection.learning_curve("y ~ x + a", frame, folds=4, groups="a"),
        lambda: selection.bias_variance("y ~ x + a", frame, groups="a", repeats=10),
    ):
        with pytest.raises(ValueError, match=r"training rows lack, such as (a = '\w'|C\(year\) = 1)"):
            call()


def test_a_level_that_a_fold_lacks_by_chance_counts_as_the_average_level(frame):
    frame.loc[0, "a"] = "o"
    rest = jaxreg.fit("y ~ x + a", frame[1:])
    average = rest.predict({"x": frame.x[0], "a": list("pqrs")}).mean()
    assert selection.leave_one_out("y ~ x + a", frame).scores[0] == pytest.approx((frame.y[0] - average) ** 2)
    with pytest.raises(ValueError, match="row 0, where a = 'o'"):
        selection.cross_validate("y ~ x + a", frame, penalty=l2([1, 0, 0, 0, 0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda f: selection.cross_validate("y ~ x + a*b", f).scores,
        lambda f: selection.cross_validate("y ~ x + a", f, loss=losses.huber(1.0)).scores,
        lambda f: selection.validation_curve(f, "y", {"degree": [1, 2, 3]}).validation,
        lambda f: selection.learning_curve(f, "y").validation,
        lambda f: selection.bias_variance(f, "y", repeats=10).variance,
    ],
)
def test_scores_with_a_rare_level_are_order_free(frame, call):
    frame.loc[0, "a"] = "o"
    assert_order_free(call, frame)


def test_a_level_among_the_test_rows_alone_leaves_a_search_its_score(frame):
    frame.loc[selection.search(frame, "y", [{}]).test_rows[0], "a"] = "o"
    with pytest.warns(jaxreg.RankWarning):
        assert_order_free(lambda frame: selection.search(frame, "y", [{}]).test_score, frame)


def test_the_ridge_that_rescues_a_separated_fold_is_order_free(frame):
    frame["hit"] = (frame.y > 1).astype(int)
    frame.loc[:2, "a"], frame.loc[:2, "hit"] = "o", [0, 1, 1]
    folds = [(np.arange(1, 200), np.append(0, np.arange(200, 240)))]
    with pytest.warns(jaxreg.ConvergenceWarning, match="no minimum"):
        assert_order_free(
            lambda f: selection.cross_validate("hit ~ a", f, folds, loss=losses.logistic).mean, frame
        )
