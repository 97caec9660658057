"""Binomial shares, the negative binomial's alpha and Firth's correction, against R and their definitions."""

import pickle

import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxreg
from jaxreg import losses, penalties, selection

FRAME = pd.DataFrame(
    {
        "x": [-1.2, 0.3, 0.8, -0.5, 1.9, 0.1, -1.7, 1.1, 0.6, -0.2, 1.4, -0.9, 0.4, 2.1, -0.6, 0.9],
        "g": ["a", "b"] * 8,
        "t": [2, 5, 1, 4, 3, 2, 6, 1, 2, 3, 5, 4, 1, 2, 3, 4],
        "m": [10, 4, 7, 12, 5, 9, 20, 3, 8, 6, 11, 15, 2, 7, 9, 13],
        "s": [2, 3, 4, 3, 5, 4, 1, 3, 5, 1, 10, 4, 0, 7, 4, 8],
        "k": [0, 14, 1, 2, 25, 0, 3, 6, 1, 9, 12, 0, 4, 31, 2, 5],
        "y": [0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1, 0],
    }
)
X = np.column_stack([FRAME.x, FRAME.g == "b"])
RATES = "k ~ x + g + offset(log(t))"
ESTIMATED = losses.negative_binomial()


@pytest.mark.parametrize(
    ("formula", "options", "params", "errors", "measures"),
    [
        pytest.param(
            "I(s / m) ~ x + g",
            {"loss": losses.binomial, "weights": "m"},
            [-0.1477092377, 1.339917215, -0.109575725],
            [0.3153923871, 0.2239224867, 0.4204494648],
            [-20.96722356, 47.93444713, 13.09372676],
            id="glm(s / m ~ x + g, binomial, weights = m)",
        ),
        pytest.param(
            RATES,
            {"loss": ESTIMATED},
            [0.05982677859, 0.9743155663, 0.3140766902],
            [0.3228037257, 0.1928575433, 0.3911288318],
            [-40.44381745, 88.88763491, 19.85449541, 0.3392507826],
            id="glm.nb(k ~ x + g + offset(log(t)))",
        ),
        pytest.param(
            RATES,
            {"loss": ESTIMATED, "weights": "m"},
            [0.08843581544, 0.9046443118, 0.007148714983],
            [0.110020228, 0.06565328525, 0.1493195622],
            [-328.8529338, 665.7058677, 165.8612681, 0.4508475131],
            id="glm.nb(k ~ x + g + offset(log(t)), weights = m)",
        ),
    ],
)
def test_fits_match_r_also_once_saved(formula, options, params, errors, measures, tmp_path):
    """The measures are `logLik`, `AIC`, `deviance` and `1 / theta`."""
    fit = jaxreg.fit(formula, FRAME, **options)
    fit.stderr("classical")
    fit.save(tmp_path / "fit.json")
    for each in (fit, jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(each.params, params, atol=1e-8)
        assert_allclose(each.stderr("classical"), errors, rtol=1e-7)
        assert_allclose([each.log_likelihood, each.aic, each.deviance, *each.loss.parameters], measures, 1e-7)


@pytest.mark.parametrize(
    ("loss", "value", "wanted"),
    [
        (losses.binomial, 1.5, "a share from 0 to 1"),
        (losses.binomial, -0.1, "a share from 0 to 1"),
        (losses.firth_binomial, 3, "trials as weights"),
        (losses.firth, 0.5, "0 or 1"),
        (ESTIMATED, -1, "zero or more"),
    ],
    ids=str,
)
def test_a_bad_target_is_named_by_its_row_in_the_input(loss, value, wanted):
    frame = FRAME.astype({"y": float})
    frame.loc[2, "x"], frame.loc[7, "y"] = np.nan, value
    with pytest.raises(ValueError, match=f"{wanted}.* row 7 has {value}"):
        jaxreg.fit("y ~ x", frame, loss=loss, missing="drop")


@pytest.mark.parametrize(
    ("target", "way_out"),
    [
        ("cbind(s, m - s)", r"I\(successes / trials\)"),
        ("Surv(t, y)", "time . event"),
        ("I(s / m)", "binomial"),
    ],
)
def test_targets_written_as_in_r_are_shown_the_way(target, way_out):
    with pytest.raises(ValueError, match=way_out):
        jaxreg.fit(f"{target} ~ x", FRAME, loss=losses.logistic)


@pytest.mark.parametrize(
    ("of_shares", "of_trials"),
    [(losses.binomial, losses.logistic), (losses.firth_binomial, losses.firth)],
    ids=str,
)
def test_shares_give_the_fit_of_their_single_trials(of_shares, of_trials):
    outcomes = np.concatenate([np.arange(m) < s for s, m in zip(FRAME.s, FRAME.m, strict=True)])
    single = jaxreg.fit(X.repeat(FRAME.m, axis=0), outcomes, loss=of_trials)
    shares = jaxreg.fit(X, FRAME.s / FRAME.m, loss=of_shares, weights=FRAME.m)
    assert_allclose(shares.params, single.params)
    assert_allclose(shares.stderr("classical"), single.stderr())


def test_a_summary_of_shares_does_not_take_trials_for_frequencies():
    summary = str(jaxreg.fit("I(s / m) ~ x", FRAME, loss=losses.binomial, weights="m").summary())
    assert "trials" in summary and "frequencies" not in summary


def test_shares_without_whole_trials_have_no_likelihood():
    assert jaxreg.fit(X, FRAME.s / FRAME.m, loss=losses.binomial).log_likelihood is None


@pytest.mark.parametrize("concentration", [1e9, 5], ids=["binomial", "overdispersed"])
def test_intervals_for_new_shares_cover(rng, concentration):
    x, trials = rng.normal(size=4000), rng.integers(20, 60, 4000)
    chances = rng.beta(concentration * expit(x), concentration * expit(-x))
    y = rng.binomial(trials, chances) / trials
    fit = jaxreg.fit(x[:1000], y[:1000], loss=losses.binomial, weights=trials[:1000])
    low, high = fit.predict_interval(x[1000:], weights=trials[1000:]).T
    assert 0.93 < np.mean((low <= y[1000:]) & (y[1000:] <= high)) < 0.99


@pytest.mark.parametrize(("alpha", "mean"), [(0.02, 20), (1, 0.2), (30, 5), (0.5, 1e9)])
def test_alpha_maximises_scipys_likelihood(rng, alpha, mean):
    x = rng.normal(size=1000)
    y = rng.poisson(rng.gamma(1 / alpha, alpha * mean * np.exp(x / 2)))
    fit = jaxreg.fit(x, y, loss=ESTIMATED)

    def log_likelihood(alpha):
        return scipy.stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * fit.predict(x))).sum()

    best = scipy.optimize.minimize_scalar(lambda a: -log_likelihood(a), bounds=(alpha / 9, 9 * alpha))
    assert fit.converged
    assert_allclose(fit.loss.parameters, [best.x], rtol=1e-3)
    assert_allclose(fit.log_likelihood, log_likelihood(*fit.loss.parameters), rtol=1e-7)
    assert_allclose(fit.params, jaxreg.fit(x, y, loss=fit.loss).params, rtol=1e-7)


def test_counts_that_vary_too_little_get_the_poisson_fit(rng):
    x = rng.normal(size=1000)
    y = rng.binomial(8, expit(x / 2))
    fit, poisson = jaxreg.fit(x, y, loss=ESTIMATED), jaxreg.fit(x, y, loss=losses.poisson)
    assert fit.converged and fit.loss.parameters == (0,) and "Poisson limit" in fit.message
    assert_allclose([*fit.params, fit.log_likelihood], [*poisson.params, poisson.log_likelihood])


def test_an_estimate_of_alpha_counts_as_a_parameter_only_in_its_own_fit():
    fit = jaxreg.fit(X, FRAME.k, loss=ESTIMATED)
    assert_allclose(fit.aic - jaxreg.fit(X, FRAME.k, loss=fit.loss).aic, 2)


def test_each_fold_estimates_its_own_alpha():
    train, test = np.arange(11), np.arange(11, 16)
    fit = jaxreg.fit(X[train], FRAME.k[train], loss=ESTIMATED)
    (alpha,), means = fit.loss.parameters, fit.predict(X[test])
    expected = -scipy.stats.nbinom.logpmf(FRAME.k[test], 1 / alpha, 1 / (1 + alpha * means)).mean()
    found = selection.cross_validate(X, FRAME.k, loss=ESTIMATED, folds=[(train, test), (test, train)])
    assert_allclose(found.scores[0], expected, rtol=1e-6)


@pytest.mark.parametrize(("loss", "target"), [(ESTIMATED, "k"), (losses.firth, "y")], ids=str)
def test_every_form_of_the_rows_gives_the_same_fit(loss, target):
    y = FRAME[target].to_numpy()
    rows, targets = X.repeat(FRAME.t, axis=0), y.repeat(FRAME.t)
    fit = jaxreg.fit(rows, targets, loss=loss)
    with pytest.warns(jaxreg.RankWarning):
        doubled = jaxreg.fit(np.hstack([rows, rows]), targets, loss=loss)
    for other in (
        jaxreg.fit(X, y, loss=loss, frequencies=FRAME.t),
        jaxreg.fit(scipy.sparse.csr_array(rows), targets, loss=loss),
        jaxreg.fit(rows * [1e-6, 1] + [0, 1e6], targets, loss=loss),
        jaxreg.fit_batches(lambda: [(rows[:9], targets[:9]), (rows[9:], targets[9:])], loss=loss),
        doubled,
    ):
        assert other.converged
        assert_allclose([other.value, other.aic, other.bic], [fit.value, fit.aic, fit.bic], rtol=1e-7)


@pytest.mark.parametrize(("loss", "message"), [(ESTIMATED, "alpha"), (losses.firth, "Firth's")], ids=str)
def test_calls_that_only_sum_over_rows_refuse(loss, message):
    x, y = FRAME.x.to_numpy(), FRAME.y.to_numpy()
    for call in (jaxreg.solve, jaxreg.objective):
        with pytest.raises(ValueError, match=message):
            call(X, y, loss=loss)
    with pytest.raises(ValueError, match=message):
        jaxreg.fit_curve(lambda slope, x: slope * x, x, y, 1.0, loss=loss)


def test_firth_matches_logistf(tmp_path):
    """`logistf(y ~ x + g)`. The errors and the likelihood are computed in R from its `predict`."""
    fit = jaxreg.fit("y ~ x + g", FRAME, loss=losses.firth)
    profiles = [[-1.190463, 2.106945], [-0.1909825, 2.786764], [-9.299933, -0.9944222]]
    assert_allclose(fit.conf_int(method="profile"), profiles, rtol=1e-5)
    assert_allclose(fit.anova().p_value, [0.10793527, 0.0046008698], rtol=1e-6)
    fit.save(tmp_path / "fit.json")
    for each in (fit, jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert each.converged and each.loss == losses.firth
        assert_allclose(each.params, [0.3721784706, 0.9591345826, -3.851512605], rtol=1e-8)
        assert_allclose(each.stderr(), [0.8284032524, 0.6983116011, 1.912040687], rtol=1e-8)
        assert_allclose(each.log_likelihood, -4.130612157, rtol=1e-8)

    # logistf(y ~ x + g + offset(log(t)), weights = m), and logistf((x > 0) ~ x + g)
    weighted = jaxreg.fit("y ~ x + g + offset(log(t))", FRAME, loss=losses.firth, weights="m")
    assert_allclose(weighted.params, [-0.6452223245, 1.847527853, -7.029022073], rtol=1e-8)
    complete = jaxreg.fit(X, FRAME.x > 0, loss=losses.firth, start=[900, 0, 0])
    assert_allclose(complete.params, [0.4730670169, 3.234046155, -0.276600632], rtol=1e-8)


def test_firth_solves_the_modified_score_equations_on_many_separated_rows(rng):
    x = rng.normal(size=(20_000, 3))
    y = x[:, 0] + x[:, 1] > 0.3
    fit = jaxreg.fit(x, y, loss=losses.firth)
    design, chances = np.column_stack([np.ones(len(y)), x]), fit.predict(x)
    leverages = np.sum(np.linalg.qr(design * np.sqrt(chances * (1 - chances))[:, None])[0] ** 2, axis=1)
    assert fit.converged and len(fit.history.values) < 60
    assert_allclose((y - chances + leverages * (0.5 - chances)) @ design, 0, atol=1e-6)


@pytest.mark.parametrize(("far", "rtol"), [(1e5, 1e-9), (1e7, 1e-5)])
def test_a_far_row_does_not_hold_firths_estimates_near_zero(rng, far, rtol):
    """There the penalised likelihood has a second, lower maximum. Rounding grows with `far**2`."""
    x = np.append(rng.normal(size=500), far)
    y = x + rng.logistic(size=501) > 0
    fit, trapped = (jaxreg.fit(x, y, loss=losses.firth, start=start) for start in (None, [0, 0]))
    assert trapped.coef[0] < 0.01 and fit.value < trapped.value
    assert_allclose(fit.params, jaxreg.fit(x[:-1], y[:-1], loss=losses.firth).params, rtol)


def test_firth_adds_half_a_case_to_targets_that_are_all_alike():
    fit = jaxreg.fit("y ~ 1", {"y": [0] * 9}, loss=losses.firth)
    assert_allclose(expit(fit.params), [0.5 / 10])
    assert np.isnan(fit.pseudo_r2) and "firth loss" in str(fit.summary())


@pytest.mark.parametrize(
    ("loss", "way_out"), [(losses.logistic, "firth"), (losses.binomial, "firth_binomial")], ids=str
)
def test_separation_offers_firths_correction(loss, way_out):
    with pytest.raises(jaxreg.NoMinimumError, match=rf"Firth's correction: loss=losses\.{way_out}\."):
        jaxreg.fit(X, FRAME.y, loss=loss)


def test_firth_refuses_what_it_cannot_serve():
    for options in ({"penalty": penalties.l2(0.1)}, {"bounds": (0, None)}, {"solver": optax.adam(0.1)}):
        with pytest.raises(ValueError, match="Firth's"):
            jaxreg.fit(X, FRAME.y, loss=losses.firth, **options)
    fit, smaller = (jaxreg.fit(x, FRAME.y, loss=losses.firth) for x in (X, X[:, 0]))
    for call in (
        lambda: fit.stderr("HC0"),
        lambda: fit.stderr(groups=FRAME.t),
        lambda: fit.lr_test(smaller),
        fit.convexity,
        lambda: jaxreg.fit("y ~ x | g", FRAME, loss=losses.firth),
        lambda: jaxreg.bootstrap(X, FRAME.y, loss=losses.firth),
        lambda: selection.path(X, FRAME.y, loss=losses.firth),
    ):
        with pytest.raises(ValueError, match="Firth's"):
            call()
