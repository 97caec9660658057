"""Errors clustered in several ways, and Newey-West errors."""

import pickle
from functools import reduce

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxreg
from jaxreg import losses, penalties
from jaxreg.inference.meat import clusters
from jaxreg.inference.meat.windows import LaggedProducts

WAYS = {"groups": ["firm", "year"]}
DAYS = {"kind": "HAC", "times": "day", "lags": 4}


@pytest.fixture(scope="module")
def panel():
    rng, n = np.random.default_rng(0), 400
    firm, year, site = rng.integers(40, size=n), rng.integers(15, size=n), rng.integers(25, size=n)
    x, noise = rng.normal(size=(2, n)) + rng.normal(size=(2, 40))[:, firm] + rng.normal(size=(2, 15))[:, year]
    z = 1000 * rng.normal(size=n)
    frame = pd.DataFrame({"x": x, "z": z, "y": x + noise, "firm": firm, "year": year, "site": site})
    return frame.assign(count=rng.poisson(np.exp(frame.y / 4)), day=rng.permutation(n) ** 2)


@pytest.fixture(scope="module")
def fit(panel):
    return jaxreg.fit("y ~ x + z", panel)


def as_arrays(errors, panel):
    if "groups" in errors:
        return {"groups": [panel[name].to_numpy() for name in errors["groups"]]}
    return errors | {"times": panel[errors["times"]].to_numpy()}


FROM_R = {
    "vcovCL(m, ~firm + year)": ("y ~ x + z", WAYS, [0.24249166342, 0.097395162513, 5.7419896619e-05]),
    "vcovCL(m, ~firm + year + site)": (
        "y ~ x + z",
        {"groups": ("firm", "year", "site")},
        [0.24067030562, 0.094312955979, 6.4182456324e-05],
    ),
    "vcovCL(glm, ~firm + year, type='HC1')": (
        "count ~ x + z",
        WAYS,
        [0.075562653065, 0.043181929328, 6.046219602e-05],
    ),
    "vcovCL(m, ~firm + year, fix=TRUE)": (
        "y ~ x + z + C(year)",
        WAYS,
        [0.15408158546, 0.12256296664, 8.007403014e-05],
    ),
    "NeweyWest(m, 4, order.by=day, prewhite=FALSE)": (
        "y ~ x + z",
        DAYS,
        [0.084793634537, 0.057357483658, 8.5488707641e-05],
    ),
    "NeweyWest(glm, 4, prewhite=FALSE)": (
        "count ~ x + z",
        {"lags": 4},
        [0.055422491148, 0.028266910235, 5.0121615069e-05],
    ),
    "vcovPL(m, firm, year, lag=2, adjust=FALSE)": (
        "y ~ x + z",
        {"times": "year", "lags": 2},
        [0.16376576932, 0.055048076441, 8.166731603e-05],
    ),
}


@pytest.mark.parametrize(("formula", "errors", "expected"), FROM_R.values(), ids=FROM_R)
def test_errors_match_the_sandwich_package(panel, formula, errors, expected):
    fit = jaxreg.fit(formula, panel, loss=losses.poisson if "count" in formula else losses.squared)
    assert_allclose(fit.stderr(**errors)[:3], expected, rtol=1e-7)


def test_intervals_match_statsmodels(panel, fit):
    model = smf.ols("y ~ x + z", panel)
    two_way = model.fit(cov_type="cluster", cov_kwds={"groups": panel[["firm", "year"]].values}, use_t=True)
    assert_allclose(fit.covariance(**WAYS), two_way.cov_params(), rtol=1e-8)
    assert_allclose(fit.p_values(**WAYS)[1], 2 * stats.t.sf(two_way.tvalues["x"], 14))
    series = model.fit(cov_type="HAC", cov_kwds={"maxlags": 3}, use_t=True)
    assert_allclose(fit.conf_int("HAC", lags=3), series.conf_int(), rtol=1e-8)
    assert_allclose(fit.wald_test("x = 1, z = 0", lags=3).p_value, series.f_test("x = 1, z = 0").pvalue)


def test_every_spelling_of_the_ways_agrees(panel, fit):
    both = panel[["firm", "year"]]
    for groups in [both, both.to_numpy(), pl.from_pandas(both), ["year", panel.firm], both.T.values.tolist()]:
        assert_allclose(fit.stderr(groups=groups), fit.stderr(**WAYS))
    labels = panel.firm.astype(str).tolist()
    for groups in [["firm"], labels, ["firm", "firm"], ["day", "firm"], [[each] for each in panel.firm]]:
        assert_allclose(fit.conf_int(groups=groups), fit.conf_int(groups="firm"))


def test_a_short_list_of_labels_is_no_list_of_names():
    fit = jaxreg.fit("y ~ 1", {"y": [1, 2, 4, 8], "a": [0, 1, 0, 1], "b": [0, 1, 1, 0]}, frequencies=[9] * 4)
    assert_allclose(fit.stderr(groups=list("aabb")), fit.stderr(groups=[0, 0, 1, 1]))


def test_times_may_be_dates_or_sortable_text(panel, fit):
    dates = pd.Timestamp("1700-01-01") + pd.to_timedelta(panel.day // 2 + panel.day.rank(), unit="D") / 2
    dates = dates.dt.floor("h")
    unsorted = pd.Categorical(panel.day, panel.day)
    for times in [
        dates,
        dates.dt.tz_localize("UTC"),
        dates.astype(str),
        list(dates),
        pl.Series(dates),
        unsorted,
    ]:
        assert_allclose(fit.stderr("HAC", times=times, lags=4), fit.stderr(**DAYS))


def test_no_lags_leave_plain_or_clustered_errors(fit):
    assert_allclose(fit.stderr(lags=0), fit.stderr("HC0"))
    factor = 15 / 14 * 399 / 397
    assert_allclose(fit.covariance(times="year", lags=0) * factor, fit.covariance(groups="year"))


@pytest.mark.parametrize("errors", [WAYS, DAYS], ids=["ways", "days"])
class TestBothKinds:
    def test_dropped_rows_and_frequencies_give_the_errors_of_clean_rows(self, panel, errors):
        copies = np.arange(400) % 3
        expected = jaxreg.fit("y ~ x + z", panel.loc[panel.index.repeat(copies)]).conf_int(**errors)
        counted = jaxreg.fit("y ~ x + z", panel, frequencies=copies)
        assert_allclose(counted.conf_int(**errors), expected)
        gappy = jaxreg.fit("y ~ x + z", panel.assign(x=panel.x.where(copies > 0)), missing="drop")
        weighted = jaxreg.fit(panel[["x", "z"]].values, panel.y.values, weights=np.sign(copies))
        clean = jaxreg.fit("y ~ x + z", panel[copies > 0])
        assert_allclose(gappy.stderr(**errors), clean.stderr(**errors))
        assert_allclose(weighted.stderr(**as_arrays(errors, panel)), clean.stderr(**errors))

    def test_streams_sparse_columns_and_curves_agree(self, panel, fit, errors):
        streamed = jaxreg.fit_batches("y ~ x + z", lambda: (panel[i : i + 90] for i in range(0, 400, 90)))
        assert_allclose(streamed.conf_int(**errors), fit.conf_int(**errors))
        X, arrays = panel[["x", "z"]].to_numpy(), as_arrays(errors, panel)
        sparse = jaxreg.fit(scipy.sparse.csr_array(X), panel.y)
        curve = jaxreg.fit_curve(lambda p, X: p[0] + X @ p[1:], X, panel.y, np.zeros(3))
        for other in (sparse, curve):
            assert_allclose(other.conf_int(**arrays), fit.conf_int(**errors), rtol=1e-6)
            assert_allclose(
                other.predict_interval(X[:2], mean=True, **arrays),
                fit.predict_interval(panel[:2], mean=True, **errors),
                rtol=1e-6,
            )

    def test_two_classes_and_a_likelihood_agree_with_logistic_loss(self, panel, errors):
        binary = panel.assign(y=panel.y > 0)
        expected = jaxreg.fit("y ~ x", binary, loss=losses.logistic).stderr(**errors)
        classes = jaxreg.fit("y ~ x", binary, loss=losses.multinomial)
        assert_allclose(2 * classes.stderr(**errors)[1], expected, rtol=1e-6)
        likelihood = jaxreg.fit_likelihood(
            lambda p, x, y: -jnp.logaddexp(0, (1 - 2 * y) * (p[0] + p[1] * x)),
            [0, 0],
            (panel.x, binary.y * 1.0),
        )
        assert_allclose(likelihood.stderr(**as_arrays(errors, panel)), expected, rtol=1e-6)

    def test_they_are_kept_on_saving(self, fit, errors, tmp_path):
        expected = fit.conf_int(**errors)
        fit.save(tmp_path / "fit.json")
        for copy in (jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
            assert_allclose(copy.conf_int(**errors), expected)
            assert copy.summary(**errors).facts == fit.summary(**errors).facts

    def test_figures_use_them(self, fit, errors):
        drawn = fit.plot_coefficients(Figure().subplots(), **errors).collections[0].get_segments()
        assert_allclose(np.array(drawn)[:, :, 0], fit.conf_int(**errors)[1:])


@pytest.mark.parametrize(
    "options", [{"loss": losses.quantile(0.4)}, {"loss": losses.huber()}, {"penalty": penalties.l2(1e-3)}]
)
def test_both_kinds_are_sums_of_clustered_covariances(panel, options):
    fit, row = jaxreg.fit("y ~ x + z", panel, **options), np.arange(400)
    ways = [fit.covariance(groups=way) for way in ("firm", "year", 15 * panel.firm + panel.year)]
    assert_allclose(fit.covariance(**WAYS), ways[0] + ways[1] - ways[2], rtol=1e-8)
    pairs = [fit.covariance(times=(row + shift) // 2, lags=0) for shift in (0, 1)]
    assert_allclose(fit.covariance(lags=1), np.mean(pairs, axis=0), rtol=1e-8)


def test_a_mended_matrix_is_named_and_holds_in_extreme_units(panel):
    fits = [jaxreg.fit("y ~ x + z + C(year)", panel.assign(z=panel.z * unit)) for unit in (1e3, 1e12)]
    assert_allclose(fits[0].stderr(**WAYS)[1], fits[1].stderr(**WAYS)[1], rtol=1e-8)
    assert "40 by 15 groups, negative eigenvalues" in fits[0].summary(**WAYS).facts["Standard errors"]
    assert np.isnan(fits[0].conf_int(**WAYS)[3:]).all()


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ({"groups": ["firm", "yaer"]}, "Did you mean 'year'"),
        ({"groups": ["firm", np.zeros(400)]}, "every row in one cluster"),
        ({"groups": ["firm", np.zeros(7)]}, "has 7 rows"),
        ({"groups": [np.arange(400)] * 6}, "up to 5"),
        ({"kind": "HAC", "groups": "firm"}, "would ignore them"),
        ({"kind": "HC1", "lags": 2}, "are for kind='HAC'"),
        ({"lags": -1}, "whole number"),
        ({"lags": 2.5}, "whole number"),
        ({"times": "year", "lags": 15}, "less than the number of times, 15"),
        ({"times": np.ones(400)}, "same time"),
        ({"times": np.r_[np.arange(399), np.nan]}, "times is missing in row 399"),
        ({"times": ["1/2/2020", "12/1/2019"] * 200}, "order is unclear"),
    ],
)
def test_bad_arguments_are_named(fit, errors, message):
    with pytest.raises(ValueError, match=message):
        fit.stderr(**errors)


def test_frequencies_need_times():
    with pytest.raises(ValueError, match="need times"):
        jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9], frequencies=[1, 2, 2, 1]).stderr("HAC")


@pytest.mark.slow
def test_intervals_cover(rng):
    firm, year = np.divmod(np.arange(300), 10)
    ends = []
    for _ in range(300):
        x, y = signal.lfilter([1], [1, -0.5], rng.normal(size=(2, 150)))
        in_time = jaxreg.fit(x, y).conf_int("HAC")
        x, y = (
            rng.normal(size=(2, 300)) + rng.normal(size=(2, 30))[:, firm] + rng.normal(size=(2, 10))[:, year]
        )
        ends.append([*in_time, *jaxreg.fit(x, y).conf_int(groups=[firm, year])])
    coverage = np.mean(np.prod(ends, axis=2) < 0, axis=0)
    assert np.all((coverage > 0.9) & (coverage < 0.99))


@pytest.mark.parametrize("shuffled", [0, 60, 400])
@pytest.mark.parametrize("lags", [0, 3, 120])
def test_blocks_give_the_products_of_all_pairs(rng, shuffled, lags):
    codes, scores = np.sort(rng.integers(300, size=400)), rng.normal(size=(400, 2))
    rng.shuffle(codes[:shuffled])
    rows_below = np.bincount(codes + 1).cumsum()
    parts = (
        LaggedProducts.of(own, clusters.totals(own, (np.ones(50), part)), lags, rows_below)
        for own, part in zip(np.split(codes, 8), np.split(scores, 8), strict=True)
    )
    merged = reduce(LaggedProducts.merge, parts)
    meat, count = merged.total(lags)
    bartlett = np.maximum(1 - abs(codes - codes[:, None]) / (lags + 1), 0)
    assert_allclose(meat, scores.T @ bartlett @ scores)
    assert count == len(set(codes)) and (shuffled or lags > 3 or merged.n_settled > 0.7 * count)


def test_a_short_event_in_a_long_series_gets_a_wider_interval(rng):
    x, y = rng.normal(size=(2, 20_000))
    fit = jaxreg.fit(np.column_stack([x, np.arange(20_000) // 10 == 70]), y)
    reach = np.ptp(fit.conf_int(lags=1), axis=1) / fit.stderr(lags=1) / 2
    assert_allclose(reach[:2], stats.t.ppf(0.975, 19_997))
    assert 2.2 < reach[2] < 4
