"""Default errors and intervals on the designs, weights and penalties that defeat the textbook's."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats

import jaxreg
from jaxreg import NoErrorsError, losses, penalties

ROBUST = [losses.huber(), losses.tukey(), losses.log_cosh, lambda p, y: jnp.sqrt(1 + (p - y) ** 2)]


def coverage(interval, truth, runs=100):
    ends = np.array([interval() for _ in range(runs)])
    return np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1]))


def test_two_groups_get_welchs_error_and_bell_and_mccaffreys_degrees_of_freedom(rng):
    few, many = rng.normal(size=6), rng.normal(size=60)
    few *= 3 / few.std()  # Far above the pooled variance, so that no row needs the floor.
    few += 3 * np.sign(few - few.mean())
    fit = jaxreg.fit(np.arange(66) < 6, np.concatenate([few, many]))
    error = np.sqrt(few.var(ddof=1) / 6 + many.var(ddof=1) / 60)
    dof = (1 / 6 + 1 / 60) ** 2 / (1 / 6**2 / 5 + 1 / 60**2 / 59)  # Imbens and Kolesar (2016), equation 6.
    assert fit.stderr("sandwich")[1] == pytest.approx(error, rel=1e-2)
    reach = np.diff(fit.conf_int("sandwich")[1]) / 2 / fit.stderr("sandwich")[1]
    assert reach == pytest.approx(stats.t.ppf(0.975, dof), rel=1e-9)
    assert fit.wald_test("x0", kind="sandwich").p_value == pytest.approx(fit.p_values("sandwich")[1])


@pytest.mark.parametrize("loss", ROBUST)
def test_the_error_of_one_rows_indicator_is_that_rows_noise(rng, loss):
    fit = jaxreg.fit(np.arange(1000) == 0, rng.normal(size=1000), loss=loss)
    assert fit.stderr()[1] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(("count", "expected"), [(30, 2.29), (100, 1.25)])
def test_the_median_of_a_noisy_group_has_its_own_error(rng, count, expected):
    noisy = np.arange(5000) < count
    fits = (jaxreg.fit(noisy, rng.normal(0, 1 + 9 * noisy), loss=losses.absolute) for _ in range(25))
    assert np.median([fit.stderr()[1] for fit in fits]) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    "loss", [losses.logistic, losses.poisson, losses.squared, losses.multinomial], ids=str
)
def test_errors_do_not_depend_on_the_scale_of_the_weights(rng, loss, scale):
    x = rng.normal(size=1000)
    y, weights = (x + rng.logistic(size=1000) > 0).astype(int), rng.uniform(0.9, 1.1, 1000)
    found = jaxreg.fit(x, y, loss=loss, weights=scale * weights).stderr()
    assert_allclose(found, jaxreg.fit(x, y, loss=loss, weights=weights).stderr(), rtol=1e-7)
    assert_allclose(found, jaxreg.fit(x, y, loss=loss).stderr("HC0"), rtol=0.02)


@pytest.mark.parametrize("weight", [1e9, 1e12])
@pytest.mark.parametrize("loss", [losses.squared, losses.huber(), losses.quantile(0.3)], ids=str)
def test_one_enormous_weight_gives_one_answer(rng, loss, weight):
    X, weights = rng.normal(size=(200, 2)), np.r_[weight, np.ones(199)]
    y = X[:, 0] + rng.normal(size=200)
    expected = jaxreg.fit(X, y, loss=loss, weights=np.r_[1e8, np.ones(199)]).stderr()
    for columns in (X, sparse.csr_array(X)):
        assert_allclose(jaxreg.fit(columns, y, loss=loss, weights=weights).stderr(), expected, rtol=1e-3)


@pytest.mark.parametrize("loss", [losses.poisson, losses.huber(), losses.absolute, losses.squared], ids=str)
def test_on_ordinary_data_intervals_are_little_wider_than_classical_ones(rng, loss):
    ratios = []
    for _ in range(20):
        X, weights = rng.normal(size=(100, 3)), rng.uniform(0.5, 2, 100) if loss.is_squared else None
        y = rng.poisson(np.exp(1 + X[:, 0] / 2)) if loss is losses.poisson else rng.normal(X[:, 0])
        fit = jaxreg.fit(X, y, loss=loss, weights=weights)
        ratios.append(np.diff(fit.conf_int()) / np.diff(fit.conf_int("classical")))
    assert 0.95 < np.mean(ratios) < 1.15


def test_a_vector_loss_allows_for_a_row_of_its_own(rng):
    loss = losses.vector(lambda p, y: jnp.sum((p - y) ** 2))
    fit = jaxreg.fit(np.arange(300) == 0, rng.normal(size=(300, 2)) * [1, 5], loss=loss)
    assert fit.stderr()[:, 1] == pytest.approx([1, 5], rel=0.15)


def test_a_saturated_count_model_is_pointed_to_classical_errors():
    fit = jaxreg.fit([0, 1], [10, 40], loss=losses.poisson)
    with pytest.raises(NoErrorsError, match="kind='classical'"):
        fit.stderr()
    assert fit.stderr("classical")[1] == pytest.approx(np.sqrt(1 / 10 + 1 / 40))


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.huber()], ids=str)
def test_a_penalty_that_biases_the_estimates_leaves_no_intervals(rng, loss):
    x = rng.normal(size=1000)
    y = x + rng.logistic(size=1000) > 0 if loss.is_binary else x + rng.normal(size=1000)
    live = jaxreg.fit(x, y, loss=loss, penalty=penalties.l2(0.1))
    for fit in (live, pickle.loads(pickle.dumps(live))):
        calls = [fit.conf_int, fit.p_values, lambda fit=fit: fit.wald_test("x0")]
        for call in [*calls, lambda fit=fit: fit.predict_interval(x, mean=True)]:
            with pytest.raises(NoErrorsError, match="biases"):
                call()
        assert [*fit.summary().table] == ["name", "estimate", "stderr"]
    slight = jaxreg.fit(x, y, loss=loss, penalty=penalties.l2(1e-6))
    assert_allclose(slight.conf_int(), jaxreg.fit(x, y, loss=loss).conf_int(), atol=1e-4)


def test_classes_and_the_bootstrap_have_no_intervals_under_such_a_penalty_either(rng):
    x = rng.normal(size=500)
    labels = np.digitize(x + rng.logistic(size=500), [-1, 1])
    with pytest.raises(NoErrorsError, match="biases"):
        jaxreg.fit(x, labels, loss=losses.multinomial, penalty=penalties.l2(0.1)).conf_int()
    slight = jaxreg.fit(x, labels, loss=losses.multinomial, penalty=penalties.l2(1e-7))
    assert_allclose(slight.conf_int(), jaxreg.fit(x, labels, loss=losses.multinomial).conf_int(), atol=1e-5)
    for penalty in (penalties.l2(0.1), penalties.l1(0.1)):
        draws = jaxreg.bootstrap(x, labels, penalty=penalty, draws=5)
        assert np.isfinite(draws.stderr()).all()
        with pytest.raises(NoErrorsError, match="shrinks every draw"):
            draws.conf_int()


@pytest.mark.parametrize(("formula", "count"), [("y ~ C(g)", 10), ("y ~ C(g) * post", 2)])
@pytest.mark.parametrize("loss", [losses.squared, losses.poisson], ids=str)
def test_clusters_cannot_measure_their_own_means(rng, loss, formula, count):
    frame = {"g": np.arange(200) % count, "post": np.arange(200) // 100, "y": rng.poisson(5, 200)}
    fit = jaxreg.fit(formula, frame, loss=loss)
    assert np.isnan(fit.stderr(groups="g")).all() and np.isnan(fit.p_values(groups="g")).all()
    assert "too few clusters" in fit.summary(groups="g").notes[0]
    with pytest.raises(NoErrorsError, match="too few clusters"):
        fit.wald_test(fit.names[1], groups="g")


def test_fixed_effects_leave_the_clustered_slope_its_usual_interval(rng):
    frame = pd.DataFrame({"g": np.arange(400) % 40, "x": rng.normal(size=400), "y": rng.normal(size=400)})
    peer = sm.OLS.from_formula("y ~ x + C(g)", frame).fit("pinv", "cluster", {"groups": frame.g}, use_t=True)
    ends = jaxreg.fit("y ~ x + C(g)", frame).conf_int(groups="g")
    assert_allclose(ends[1], peer.conf_int().loc["x"])
    assert np.isnan(ends[2:]).all()


def test_few_treated_clusters_get_an_interval_that_covers_or_none(rng):
    groups = np.arange(400) // 20

    def interval(treated):
        y = rng.normal(size=20)[groups] + rng.normal(size=400)
        return jaxreg.fit(groups < treated, y).conf_int(groups=groups)[1]

    assert np.isnan(interval(1)).all()
    assert coverage(lambda: interval(2), 0) >= 0.9 and coverage(lambda: interval(3), 0) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 5])
def test_a_bootstrap_of_few_groups_covers(rng, count):
    groups = np.arange(100) % count

    def interval():
        y = rng.normal(size=count)[groups] + rng.normal(size=100)
        return jaxreg.bootstrap(rng.normal(size=100), y, groups=groups, draws=60).conf_int()[0]

    assert coverage(interval, 0) >= 0.9


def test_a_bootstrap_cannot_measure_one_group_or_one_row(rng):
    x, y = rng.normal(size=(2, 100))
    with pytest.raises(NoErrorsError, match="one group"):
        jaxreg.bootstrap(x, y, groups=np.zeros(100))
    with pytest.warns(jaxreg.ConvergenceWarning):
        draws = jaxreg.bootstrap(np.column_stack([x, np.arange(100) == 0]), y, draws=50)
    assert np.isnan(draws.stderr()).tolist() == [False, False, True] and np.isnan(draws.conf_int()[2]).all()


@pytest.mark.parametrize("loss", [losses.squared, losses.poisson, losses.gamma], ids=str)
def test_prediction_intervals_do_not_depend_on_the_scale_of_the_weights(rng, loss):
    x = rng.normal(size=2000)
    y, weights = 1 + rng.poisson(20 * np.exp(x / 4)), rng.uniform(1, 3, 2000)
    ends = [jaxreg.fit(x, y, loss=loss, weights=c * weights).predict_interval(x) for c in (1e-4, 1, 1e4)]
    assert_allclose(ends[0], ends[1])
    assert_allclose(ends[2], ends[1])
    assert np.mean((ends[0][:, 0] <= y) & (y <= ends[0][:, 1])) == pytest.approx(0.955, abs=0.02)


def test_new_rows_bring_their_own_weights(rng, tmp_path):
    frame = pd.DataFrame({"x": rng.normal(size=3000), "w": 1e4 * rng.choice([1, 100], 3000)})
    frame["y"] = frame.x + rng.normal(size=3000) * 100 / np.sqrt(frame.w)
    fit = jaxreg.fit("y ~ x", frame, weights="w")
    fit.save(tmp_path / "fit.json")
    for each in (fit, jaxreg.load(tmp_path / "fit.json")):
        widths = np.diff(each.predict_interval({"x": [0, 0], "w": [1e4, 1e6]})).ravel()
        assert widths == pytest.approx([3.92, 0.392], rel=0.05)
        assert np.diff(each.predict_interval({"x": [0]})) == pytest.approx(3.92 * np.sqrt(0.505), rel=0.05)


def test_rates_with_exposure_weights_are_counts_with_an_offset(rng):
    x, exposure = rng.normal(size=600), rng.uniform(0.5, 50, 600)
    counts = rng.poisson(exposure * np.exp(x / 2 - 1))
    rates = jaxreg.fit(x, counts / exposure, loss=losses.poisson, weights=exposure)
    offset = jaxreg.fit(x, counts, loss=losses.poisson, offset=np.log(exposure))
    assert rates.aic == pytest.approx(offset.aic)
    assert_allclose(rates.stderr(), offset.stderr(), rtol=0.01)
    expected = offset.predict_interval(x, offset=np.log(exposure))
    assert_allclose(rates.predict_interval(x, weights=exposure) * exposure[:, None], expected, atol=1.001)
    assert jaxreg.fit(x, counts / 7.5, loss=losses.poisson, weights=exposure).aic is None


def test_tweedie_at_a_power_of_one_keeps_its_dispersion(rng, tmp_path):
    x = rng.normal(size=300)
    y = 5 * rng.poisson(np.exp(x))
    fit, near = (jaxreg.fit(x, y, loss=losses.tweedie(power)) for power in (1, 1.000001))
    peer = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit(scale="X2", tol=1e-12)
    fit.save(tmp_path / "fit.json")
    assert_allclose(jaxreg.load(tmp_path / "fit.json").stderr(), peer.bse, rtol=1e-6)
    assert_allclose(fit.conf_int(), near.conf_int(), rtol=1e-4)


def test_many_sparse_levels_give_the_default_errors_of_dense_ones(rng):
    levels = rng.integers(80, size=900)
    X = np.column_stack([np.eye(80)[levels][:, 1:], 1e6 + rng.normal(size=900), rng.random(900) < 0.1])
    y = rng.poisson(30, 900)
    dense, thin = (jaxreg.fit(columns, y, loss=losses.poisson) for columns in (X, sparse.csr_array(X)))
    assert_allclose(np.diff(thin.conf_int()), np.diff(dense.conf_int()), rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.squared, losses.poisson], ids=str)
def test_a_category_can_be_tested_under_a_slight_penalty(rng, loss):
    frame = {"g": rng.choice([*"abcd"], 300), "x": rng.normal(size=300), "y": rng.poisson(4, 300)}
    found = jaxreg.fit("y ~ g + x", frame, loss=loss, penalty=penalties.l2(1e-7)).wald_test("g")
    expected = jaxreg.fit("y ~ g + x", frame, loss=loss).wald_test("g")
    assert (found.dof, found.statistic) == pytest.approx((3, expected.statistic), rel=1e-4)


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute, losses.huber(0.01)])
def test_a_contrast_that_two_clusters_fit_alone_has_no_interval(rng, loss):
    rows = np.arange(200)
    data = {"y": rng.normal(size=200), "x": rng.normal(size=200), "state": rows // 100, "post": rows % 2}
    fit = jaxreg.fit("y ~ state * post + x", data, loss=loss)
    assert np.isnan(fit.conf_int(groups="state")[fit.names.index("state:post")]).all()


def test_nor_has_it_in_the_bootstrap(rng):
    data = {"y": rng.normal(size=200), "state": np.arange(200) // 100, "post": np.arange(200) % 2}
    with pytest.warns(jaxreg.ConvergenceWarning):
        assert np.isnan(jaxreg.bootstrap("y ~ state * post", data, groups="state", draws=50).conf_int()).all()


def test_a_clusters_own_slope_has_no_interval_but_a_shared_one_has(rng):
    data = {name: rng.normal(size=400) for name in ("y", "x", "shared")} | {"g": np.arange(400) % 10}
    fit = jaxreg.fit("y ~ C(g) * x + shared", data)
    has_interval = np.isfinite(fit.conf_int(groups="g")[:, 0])
    assert np.array(fit.names)[has_interval].tolist() == ["shared"]


def share_covered(rng, interval, runs=300):
    """Of a truth of zero."""
    ends = np.array([interval(rng) for _ in range(runs)])
    return np.mean((ends[..., 0] <= 0) & (ends[..., 1] >= 0), axis=0).min()


@pytest.mark.slow
def test_large_clusters_with_effects_of_their_own_are_allowed_for(rng):
    groups = np.repeat(np.arange(20), [200, 100, 50] + [10] * 17)

    def interval(rng):
        y = rng.normal(size=20)[groups] + rng.normal(size=len(groups))
        return jaxreg.fit(groups % 2, y).conf_int(groups=groups)

    assert share_covered(rng, interval) >= 0.9


@pytest.mark.slow
def test_overdispersed_class_counts_are_covered(rng):
    def interval(rng):
        wins = rng.binomial(40, rng.beta(2.5, 2.5, 200))
        return jaxreg.fit(rng.normal(size=200), np.c_[40 - wins, wins], loss=losses.multinomial).conf_int()

    assert share_covered(rng, interval) >= 0.9


@pytest.mark.slow
def test_a_lone_row_under_a_vector_loss_is_covered(rng):
    distance = losses.vector(lambda p, y: (1 + ((p - y) ** 2).sum()) ** 0.5)

    def interval(rng):
        return jaxreg.fit(np.arange(100) < 1, rng.normal(size=(100, 2)), loss=distance).conf_int()

    assert share_covered(rng, interval, runs=150) >= 0.9


def test_a_new_targets_interval_allows_for_a_ridges_bias(rng, tmp_path):
    x = rng.normal(size=1000)
    fit = jaxreg.fit(x, 5 * x + 0.1 * rng.normal(size=1000), penalty=penalties.l2(0.1))
    fit.save(tmp_path / "fit.json")
    ends = jaxreg.load(tmp_path / "fit.json").predict_interval([-3, 3])
    assert np.all((ends[:, 0] < [-15.2, 14.8]) & (ends[:, 1] > [-14.8, 15.2]))


@pytest.mark.parametrize("power", [0, 1])
def test_a_robust_interval_follows_weights_only_as_the_noise_does(rng, tmp_path, power):
    x, w = rng.normal(size=4000), rng.choice([1.0, 100.0], 4000)
    data = {"x": x, "w": w, "y": x + rng.normal(size=4000) * w ** (-power / 2)}
    jaxreg.fit("y ~ x", data, weights="w", loss=losses.huber()).save(tmp_path / "fit.json")
    ends = jaxreg.load(tmp_path / "fit.json").predict_interval({"x": 0, "w": [1, 100]})
    assert_allclose(ends[:, 1] - ends[:, 0], 3.92 * np.array([1, 0.1**power]), rtol=0.12)


def test_a_bound_leaves_the_bootstrap_no_intervals(rng):
    x = rng.normal(size=100)
    with pytest.raises(jaxreg.NoErrorsError, match="A bound holds"):
        jaxreg.bootstrap(x, x + rng.normal(size=100), bounds=(None, 0.5), draws=10).conf_int()


def test_rates_that_are_whole_numbers_have_the_likelihood_of_their_counts(rng):
    x, exposures = rng.normal(size=300), rng.choice([0.25, 0.5, 1], 300)
    counts = rng.poisson(exposures * np.exp(1 + x / 3))
    rates = jaxreg.fit(x, counts / exposures, weights=exposures, loss=losses.poisson)
    assert rates.aic == pytest.approx(
        jaxreg.fit(x, counts, offset=np.log(exposures), loss=losses.poisson).aic
    )
