"""Where errors would mislead there are none, and elsewhere they do not depend on how the data is held."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg import features, losses, penalties, solvers
from jaxreg.inference import NoErrorsError
from jaxreg.rows import HostRows
from tests.support import design, targets

LOSSES = [losses.squared, losses.logistic, losses.gamma, losses.huber(), losses.quantile(0.3)]


def example(rng, loss=losses.squared, n=200, d=3):
    X, signal = design(rng, n, d)
    return X, targets(rng, loss, signal)


def test_twin_columns_have_no_errors():
    x = np.arange(1.0, 6)
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(np.column_stack([x, x]), 2 * x + 1)
    assert np.isfinite(fit.stderr()).tolist() == [True, False, False]
    assert "'x0' and 'x1'" in fit.summary().notes[0]


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_aliasing_leaves_what_is_determined_as_it_was(rng, loss):
    X, y = example(rng, loss)
    wide = np.column_stack([X, 3 * X[:, 0] - 2 * X[:, 1]])
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(wide, y, loss=loss)
    plain = jaxreg.fit(X, y, loss=loss)
    for kind in (None, "HC3"):
        assert_allclose(
            fit.stderr(kind), plain.stderr(kind)[[0, 1, 2, 3, 3]] * [1, np.nan, np.nan, 1, np.nan], 1e-5
        )
    assert_allclose(fit.predict_interval(wide, mean=True), plain.predict_interval(X, mean=True), atol=1e-5)
    assert np.isnan(fit.predict_interval([wide[0] + [0, 0, 0, 1]])).all()
    assert_allclose(fit.wald_test("x0 + 3 * x3 = 0").statistic, plain.wald_test("x0").statistic, rtol=1e-5)
    with pytest.raises(NoErrorsError, match="cannot be tested"):
        fit.wald_test("x0")


def test_the_intercept_is_aliased_by_a_full_set_of_indicators(rng):
    X = np.column_stack([np.eye(3)[np.arange(30) % 3], rng.normal(size=30)])
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X, rng.normal(size=30))
    assert np.isfinite(fit.stderr()).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"penalty": penalties.l1(0.01)}, "l1 penalty"),
        ({"penalty": penalties.elastic_net(0.01)}, "l1 penalty"),
        ({"bounds": ([None, 50, None], None)}, "bound holds 'x1'"),
        ({"bounds": ([None, 50, None], None), "loss": losses.absolute}, "bound holds 'x1'"),
    ],
)
def test_misleading_errors_are_refused_with_the_reason(rng, options, reason):
    X, y = example(rng)
    live = jaxreg.fit(X, y, **options)
    for fit in (live, pickle.loads(pickle.dumps(live))):
        for call in (fit.stderr, fit.conf_int, fit.p_values, lambda fit=fit: fit.predict_interval(X)):
            with pytest.raises(NoErrorsError, match=reason):
                call()
        summary = fit.summary("HC3")
        assert [*summary.table] == ["name", "estimate"] and reason in summary.notes[0] and fit.aic is None


def test_a_bound_that_holds_nothing_changes_nothing(rng):
    X, y = example(rng)
    assert_allclose(jaxreg.fit(X, y, bounds=(-1e6, 1e6)).stderr(), jaxreg.fit(X, y).stderr())


def test_there_are_no_errors_without_spare_rows_or_a_density(rng):
    with pytest.raises(NoErrorsError, match="passes through every row"):
        jaxreg.fit([1, 2], [3, 7]).stderr()
    ratings = jaxreg.fit(np.arange(300) % 2, rng.integers(1, 4, 300), loss=losses.absolute)
    assert "no density" in ratings.summary().notes[0]
    with pytest.raises(NoErrorsError, match="too few lie beyond"):
        jaxreg.fit(*example(rng, n=80), loss=losses.quantile(0.99)).stderr()
    with pytest.raises(NoErrorsError, match="function of the residual"):
        jaxreg.fit(*example(rng, losses.gamma), loss=lambda p, y: abs(p - jnp.log(y))).stderr()
    X, labels = example(rng, losses.logistic)
    with pytest.raises(NoErrorsError, match="function of the residual"):
        jaxreg.fit(X, labels, loss=losses.hinge).stderr()  # Like a median, it has rows on the fit.


def test_errors_away_from_the_minimum_come_with_a_warning(rng):
    fit = jaxreg.fit(*example(rng), solver=solvers.GradientDescent(max_steps=1, tol=0))
    with pytest.warns(jaxreg.ConvergenceWarning):
        fit.stderr()
    assert "did not converge" in fit.summary().notes[0]


@pytest.mark.parametrize(("n", "d"), [(50, 4), (10, 30)])
def test_ridge_errors_are_the_spread_of_the_shrunken_estimate(rng, n, d):
    X, y = example(rng, n=n, d=d)
    fit, ones = jaxreg.fit(X, y, penalty=penalties.l2(30.0)), sm.add_constant(X)
    solver = np.linalg.solve(ones.T @ ones + 30 * n * np.diag([0] + [1] * d), ones.T)
    variance = np.sum(fit.residuals**2) / np.sum((np.eye(n) - ones @ solver) ** 2)
    assert_allclose(fit.stderr(), np.sqrt(variance * np.sum(solver**2, axis=1)), rtol=1e-7)
    # A row's pull on the estimate is its derivative in that row's weight.
    pulls = [
        (jaxreg.fit(X, y, penalty=penalties.l2(30.0), weights=1 + 1e-6 * row).params - fit.params) / 1e-6
        for row in np.eye(n)
    ]
    assert_allclose(fit.stderr("HC0"), np.linalg.norm(pulls, axis=0), rtol=1e-4)
    assert "bias" in fit.summary().notes[0]


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_errors_follow_the_units_of_the_columns(rng, loss):
    x = rng.integers(0, 600, (200, 2)).astype(float)
    y, groups = targets(rng, loss, x[:, 0] / 600), np.arange(200) % 31
    moved = x * [60, 1e-180] + [1.8e12, 0]
    plain, fit = jaxreg.fit(x, y, loss=loss), jaxreg.fit(moved, y, loss=loss)
    for options in ({}, {"kind": "HC3"}, {"groups": groups}):
        assert_allclose(fit.stderr(**options)[1:] * [60, 1e-180], plain.stderr(**options)[1:], rtol=1e-5)
    assert_allclose(fit.predict_interval(moved, mean=True), plain.predict_interval(x, mean=True), atol=1e-6)


def test_a_polynomials_band_keeps_its_digits_far_from_zero(rng):
    x, y = np.linspace(0, 20, 60), rng.normal(size=60)
    far = jaxreg.fit(x + 2000, y, features=features.polynomial(7))
    peer = sm.OLS(y, np.polynomial.legendre.legvander(x / 10 - 1, 7)).fit(cov_type="HC3", use_t=True)
    assert_allclose(
        far.predict_interval(x + 2000, "HC3"), peer.get_prediction().conf_int(obs=True), rtol=1e-8
    )
    assert_allclose(far.p_values("HC3")[-1], peer.pvalues[-1], rtol=1e-8)
    assert_allclose(far.wald_test(far.names[1:], kind="HC3").statistic, peer.fvalue, rtol=1e-6)


def test_a_level_with_one_row_does_not_spoil_hc3(rng):
    X, y = example(rng, n=40)
    fit = jaxreg.fit(np.column_stack([X, np.arange(40) == 0]), y)
    assert_allclose(fit.stderr("HC3")[:-1], jaxreg.fit(X[1:], y[1:]).stderr("HC3"), rtol=1e-8)
    assert fit.stderr("HC3")[-1] > fit.residuals.std()


def test_dropped_and_weightless_rows_count_for_nothing(rng):
    X, y = example(rng, n=60)
    frame = pd.DataFrame(X, columns=[*"abc"]).assign(y=y, w=rng.gamma(2, size=60), g=np.arange(60) // 3)
    frame.loc[:2, "w"], frame.loc[30, "a"] = 0, np.nan
    fit = jaxreg.fit("y ~ a + b + c", frame, weights="w", missing="drop")
    plain = jaxreg.fit("y ~ a + b + c", frame.drop([0, 1, 2, 30]).assign(w=frame.w * 1000), weights="w")
    for groups in ("g", frame.g, frame.g.tolist()):
        assert_allclose(fit.stderr(groups=groups), plain.stderr(groups="g"))
    assert_allclose(fit.stderr(), plain.stderr())
    assert fit.influence().rows.tolist() == sorted(set(range(3, 60)) - {30})


CHANGES = {
    "one cell": lambda X, y, w: X.__setitem__((77, 1), X[77, 1] + 1e-3 * X[:, 1].std()),
    "two cells swapped": lambda X, y, w: X[:, 0].__setitem__([5, 6], X[[6, 5], 0]),
    "a shifted column": lambda X, y, w: X[:, 2].__iadd__(1),
    "a NaN": lambda X, y, w: y.__setitem__(3, np.nan),
    "a weight": lambda X, y, w: w.__setitem__(3, 0),
    "shuffled rows": lambda *arrays: [np.random.default_rng(0).shuffle(part) for part in arrays],
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_arrays_are_noticed(rng, change):
    (X, y), weights = example(rng, n=9000), np.ones(9000)
    expected, fit = jaxreg.fit(X.copy(), y.copy()).stderr(), jaxreg.fit(X, y, weights=weights)
    CHANGES[change](X, y, weights)
    assert_allclose(fit.stderr("classical"), expected)
    for call in (lambda: fit.stderr("HC1"), lambda: fit.stderr(groups=np.arange(9000) % 50), fit.plot_qq):
        with pytest.raises(ValueError, match="changed since the fit"):
            call()
    with pytest.warns(UserWarning, match="stored without its measures of fit"):
        assert_allclose(pickle.loads(pickle.dumps(fit)).stderr("classical"), expected)


def test_saving_after_the_arrays_changed_says_what_is_lost(rng, tmp_path):
    X, y = example(rng, losses.logistic)
    fit = jaxreg.fit(X, y, loss=losses.logistic)
    X *= 2
    with pytest.warns(UserWarning, match="without its measures of fit and classical errors"):
        fit.save(tmp_path / "fit.json")
    loaded = jaxreg.load(tmp_path / "fit.json")
    assert_allclose(loaded.predict(X), fit.predict(X))
    with pytest.raises(ValueError, match="had changed since the fit"):
        loaded.stderr()
    X /= 2
    assert_allclose(fit.stderr(), jaxreg.fit(X, y, loss=losses.logistic).stderr())


def test_a_summary_of_least_squares_reads_no_rows(rng, monkeypatch):
    fit = jaxreg.fit(*example(rng))
    monkeypatch.setattr(HostRows, "reduce", None)
    assert "_analysis" not in vars(fit) and np.isfinite(fit.summary().table["stderr"]).all()


@pytest.mark.parametrize("loss", [*LOSSES, lambda p, y: jnp.log(jnp.cosh(p - y))])
def test_a_saved_fit_keeps_its_errors_and_says_what_it_lacks(rng, loss, tmp_path):
    X, y = example(rng, loss)
    fit = jaxreg.fit(X, y, loss=loss)
    robust, mean = fit.stderr("HC2"), fit.loss.is_custom
    fit.save(tmp_path / "fit.json")
    loaded = jaxreg.load(tmp_path / "fit.json")
    assert str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.stderr("HC2"), robust, rtol=1e-14)
    assert_allclose(loaded.predict_interval(X, mean=mean), fit.predict_interval(X, mean=mean), rtol=1e-12)
    for call in (lambda: loaded.stderr("HC3"), loaded.influence, loaded.plot):
        with pytest.raises(ValueError, match="has no rows"):
            call()
    loaded.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(
        (tmp_path / "fit.json").read_text()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.stderr("HC9"), "kind must be one of"),
        (lambda fit: fit.conf_int(0.9), "goes in level="),
        (lambda fit: fit.conf_int(level=95), "between 0 and 1"),
        (lambda fit: fit.stderr("cluster"), "needs groups"),
        (lambda fit: fit.stderr("HC1", np.arange(200)), "would ignore them"),
        (lambda fit: fit.stderr(groups=np.zeros(200)), "at least two"),
        (lambda fit: fit.stderr(groups=np.arange(7)), "groups has 7 rows"),
        (lambda fit: fit.stderr(groups=[None, *range(199)]), "missing in row 0"),
        (lambda fit: fit.wald_test("x9"), "No parameter or term is called 'x9'"),
        (lambda fit: fit.wald_test("x0 = x9"), "'x9'"),
        (lambda fit: fit.wald_test("x0 * x1 = 1"), "not a list of linear equations"),
        (lambda fit: fit.wald_test([1, 2]), "rows of 4 finite numbers"),
        (lambda fit: fit.wald_test("x0 = 0, 2 * x0 = 0"), "follows from the others"),
        (lambda fit: fit.wald_test(["x0", "x1"], groups=np.arange(200) % 2), "too few clusters"),
        (lambda fit: fit.predict_interval([[1, 2, 3]], weights=0), "above zero"),
    ],
)
def test_bad_arguments_are_named(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(jaxreg.fit(*example(rng)))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_sparse_columns_and_streams_give_the_errors_of_arrays(rng, loss):
    X, y = example(rng, loss, n=600)
    X[rng.random(X.shape) < [0.1, 0.8, 0.9]] = 0
    plain, groups = jaxreg.fit(X, y, loss=loss), rng.integers(50, size=600)
    batches = [(X[part], y[part]) for part in np.split(np.arange(600), [7, 250])]
    for fit in (
        jaxreg.fit(sparse.csr_array(X), y, loss=loss),
        jaxreg.fit_batches(lambda: batches, loss=loss),
    ):
        for options in ({}, {"kind": "HC1"}, {"kind": "HC3"}, {"groups": groups}):
            assert_allclose(fit.stderr(**options), plain.stderr(**options), rtol=1e-5)
        assert fit.summary().facts == plain.summary().facts
        assert_allclose(fit.influence().cooks_distance, plain.influence().cooks_distance, atol=1e-6)
        assert_allclose(fit.predict_interval(sparse.csr_array(X)), plain.predict_interval(X), atol=1e-5)
        assert fit.plot(Figure().subplots()).has_data()


def test_a_robust_interval_counts_residuals_by_their_weights(rng):
    x, quiet = rng.normal(size=4000), np.arange(4000) % 2
    y = x + rng.normal(size=4000) * np.where(quiet, 1, 10)
    fit = jaxreg.fit(x, y, loss=losses.huber(1), weights=np.where(quiet, 1, 1e-4))
    assert_allclose(fit.predict_interval([0]), [[-1.96, 1.96]], rtol=0.1)
    with pytest.raises(ValueError, match="leave weights out"):
        jaxreg.fit(x, y, loss=losses.huber(1)).predict_interval([0], weights=2)


def test_a_family_of_ones_own_is_not_taken_for_a_built_in_one(rng):
    x = rng.normal(size=200)
    family = losses.Family("poisson", lambda p, y: (p - jnp.log(y)) ** 2 / 2, np.exp, np.log)
    y = np.exp(x + rng.normal(size=200))
    fit = jaxreg.fit(x, y, loss=losses.Loss(family))
    assert_allclose(fit.stderr(), jaxreg.fit(x, np.log(y)).stderr("sandwich"), rtol=1e-8)
    with pytest.raises(ValueError, match="mean=True"):
        fit.predict_interval([0])
