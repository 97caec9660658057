"""`lr_test`, `anova` and profile intervals of linear fits."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import constraints, losses, penalties
from tests.study import study

FRAME = study()
TERMS = "x*g + log(z) + t"


def logit(terms, frame=FRAME, **options):
    return jaxreg.fit(f"b ~ {terms}", frame, **{"loss": losses.logistic} | options)


# R 4.5.3: drop1(model, test = "LRT"), and confint(profile(model, del = 0.05)) for x and gb. The models are
# those of glm and glm.nb.
@pytest.mark.parametrize(
    ("formula", "options", "statistics", "p_values", "ends"),
    [
        (
            "b ~ x*g + log(z) + I(x**2) + t",
            {"loss": losses.logistic},
            [1.604962, 0.2240004, 7.545554],
            [0.2052015, 0.6360086, 0.02298814],
            [0.3282281, 1.462901, -0.4896495, 0.8685384],
        ),
        (
            f"k ~ {TERMS} + offset(log(e))",
            {"loss": losses.poisson},
            [2.455754, 15.11925, 28.57748],
            [0.1170949, 0.0001009286, 6.229861e-07],
            [0.2120084, 0.5760048, -0.2951482, 0.1892806],
        ),
        (
            f"s ~ {TERMS}",
            {"loss": losses.binomial, "weights": "n"},
            [5.532469, 13.91332, 13.90015],
            [0.01866675, 0.0001914374, 0.0009585625],
            [0.3428381, 0.7597739, -0.2312601, 0.2821326],
        ),
        (
            f"nb ~ {TERMS}",
            {"loss": losses.negative_binomial()},
            [6.062397, 5.193078, 32.60763],
            [0.01380901, 0.02267702, 8.305076e-08],
            [0.2170135, 0.6380153, -0.4929154, 0.04611227],
        ),
    ],
)
def test_terms_and_profiles_match_r(formula, options, statistics, p_values, ends):
    fit = jaxreg.fit(formula, FRAME, **options)
    tests = [fit.anova()[term] for term in ("log(z)", "t", "x:g")]
    assert_allclose([test.statistic for test in tests], statistics, 1e-6)
    assert_allclose([test.p_value for test in tests], p_values, 1e-5)
    assert_allclose(fit.conf_int(method="profile", names=["x", "g[T.b]"]).ravel(), ends, atol=2e-6)


# anova(smaller, larger), of glm.nb, of multinom, and with test = "F" of glm
@pytest.mark.parametrize(
    ("target", "loss", "statistic", "p_value"),
    [
        ("nb", losses.negative_binomial(), 37.8798, 3.988943e-07),
        ("m", losses.multinomial, 17.59977, 0.06210203),
        ("p", losses.gamma, 10.21889, 4.88033e-09),
    ],
)
def test_lr_test_matches_r(target, loss, statistic, p_value):
    larger, smaller = (jaxreg.fit(f"{target} ~ {terms}", FRAME, loss=loss) for terms in (TERMS, "x + t"))
    test = larger.lr_test(smaller)
    assert_allclose([test.statistic, test.p_value], [statistic, p_value], 1e-5)


# drop1(model, test = "Chisq"), of polr and of survreg
@pytest.mark.parametrize(
    ("target", "loss", "statistics", "p_value"),
    [
        ("o", losses.ordinal, [0.2101487, 3.794241, 8.290646], 0.01583832),
        ("time + event", losses.weibull, [3.442574, 7.252481, 36.25578], 1.340162e-08),
        ("cens", losses.tobit(), [6.796478, 5.842477, 4.905555], 0.08605422),
    ],
)
def test_terms_of_whole_likelihoods_match_r(target, loss, statistics, p_value):
    fit = jaxreg.fit(f"{target} ~ {TERMS}", FRAME, loss=loss)
    assert_allclose(fit.anova().statistic[2:], statistics, 1e-6)
    additive = jaxreg.fit(f"{target} ~ x + g + log(z) + t", FRAME, loss=loss)
    assert_allclose(fit.lr_test(additive).p_value, p_value, 1e-5)


def test_each_formula_of_a_list_may_be_smaller():
    def fit(*formulas):
        return jaxreg.fit(list(formulas), FRAME, loss=losses.zero_inflated_poisson)

    larger = fit("zi ~ x*g + log(z)", "~ x + t")
    test = larger.lr_test(fit("zi ~ x + g + log(z)", "~ 1"))  # lmtest::lrtest, of zeroinfl
    assert_allclose([test.statistic, test.p_value], [41.3025, 2.326796e-08], 1e-5)
    with pytest.raises(ValueError, match="not nested"):
        larger.lr_test(fit("zi ~ t", "~ 1"))


def test_proportional_odds_lie_within_a_slope_for_each_threshold():
    larger, smaller = (
        jaxreg.fit(formula, FRAME, loss=losses.ordinal) for formula in (["o ~ x", *["~ z"] * 3], "o ~ x + z")
    )
    test = larger.lr_test(smaller)
    assert test.dof == 2
    assert_allclose(test.statistic, 2 * (larger.log_likelihood - smaller.log_likelihood), 1e-6)


def test_least_squares_has_the_f_test():
    fit = jaxreg.fit(f"y ~ {TERMS}", FRAME)
    table = fit.anova()  # drop1(lm(...), test = "F")
    assert table.names == ["x", "g", "log(z)", "t", "x:g"] and table.dof.tolist() == [1, 2, 1, 1, 2]
    assert_allclose(table.statistic[2:], [8.885038, 6.067637, 3.874666], 1e-6)
    assert_allclose(table.p_value[2:], [0.003117138, 0.01434487, 0.02183714], 1e-6)
    assert_allclose(fit.lr_test(jaxreg.fit("y ~ x + g + log(z) + t", FRAME)).p_value, 0.02183714, 1e-6)
    assert_allclose(fit.conf_int(method="profile"), fit.conf_int())


def test_a_term_is_tested_without_those_that_contain_it():
    table, additive = logit("x*g").anova(), logit("x + g")
    assert_allclose(table["x"].statistic, additive.lr_test(logit("g")).statistic)
    assert_allclose(table["g"].statistic, additive.lr_test(logit("x")).statistic, 1e-6)
    assert_allclose(logit("0 + g + x").anova()["x"].statistic, table["x"].statistic)


def test_aliased_columns_add_nothing():
    with pytest.warns(jaxreg.RankWarning):
        fit = logit("x + u + z", FRAME.assign(u=2 * FRAME.x))
    table, plain = fit.anova(), logit("x + z")
    assert table.dof.tolist() == [0, 0, 1] and np.isnan(table.p_value[:2]).all()
    assert_allclose(table["z"].p_value, plain.anova()["z"].p_value)
    assert fit.lr_test(logit("z")).dof == 1
    assert np.isnan(fit.conf_int(method="profile")[1:3]).all()


def test_nesting_is_a_matter_of_predictions_and_not_of_names():
    larger = logit("x + z + w")
    held = [constraints.linear([[1, -1, 0]], 0, 0)]
    summed = larger.lr_test(logit("I(x + z) + w"))
    assert summed.dof == 1
    assert_allclose(larger.lr_test(logit("x + z + w", constraints=held)).statistic, summed.statistic)
    X = FRAME[["z", "x"]].to_numpy()
    for columns in (1e6 + 1e3 * X, scipy.sparse.csr_array(X)):
        test = larger.lr_test(jaxreg.fit(columns, FRAME.b, loss=losses.logistic))
        assert_allclose(test.statistic, larger.anova()["w"].statistic, 1e-6)


def test_a_profile_ends_where_lr_test_rejects():
    larger = logit("x + z")
    for end in larger.conf_int(method="profile", names="x", level=0.9)[0]:
        assert_allclose(larger.lr_test(logit("z", offset=end * FRAME.x)).p_value, 0.1, 1e-5)


def test_frequencies_are_repeated_rows():
    counted, repeated = (
        logit("x + g", frequencies="n"),
        logit("x + g", FRAME.loc[FRAME.index.repeat(FRAME.n)]),
    )
    assert_allclose(counted.anova().p_value, repeated.anova().p_value, 1e-6)
    assert_allclose(counted.conf_int(method="profile"), repeated.conf_int(method="profile"), 1e-5)


def test_streams_have_the_same_terms_and_profiles():
    halves = [("b ~ x + g", FRAME[:150]), ("b ~ x + g", FRAME[150:])]
    streamed, fit = jaxreg.fit_batches(lambda: halves, loss=losses.logistic), logit("x + g")
    assert_allclose(streamed.anova().statistic, fit.anova().statistic, 1e-6)
    assert_allclose(*(each.conf_int(method="profile", names="x") for each in (streamed, fit)), 1e-5)


def test_the_scale_of_weights_or_of_a_loss_changes_no_test():
    def weighted(scale):
        return logit("x + z", weights=FRAME.w * scale)

    def by_hand(scale):
        return logit("x + z", loss=lambda p, y: scale * (jnp.logaddexp(0, p) - y * p))

    for fits in ([weighted(1), weighted(1e3)], [by_hand(1.0), by_hand(7.0)]):
        assert_allclose(*(fit.anova().p_value for fit in fits), 1e-6)
        assert_allclose(*(fit.conf_int(method="profile") for fit in fits), 1e-5)


@pytest.mark.parametrize("errors", [{"kind": "HC3"}, {"groups": "c"}, {"groups": ["c", "n"]}, {"lags": 2}])
def test_a_scaled_f_test_of_one_column_is_walds(errors):
    fit = jaxreg.fit("y ~ x + z", FRAME)
    assert_allclose(fit.anova(**errors).p_value, fit.p_values(**errors)[1:], 1e-6)
    assert_allclose(
        fit.lr_test(jaxreg.fit("y ~ x", FRAME), **errors).p_value, fit.p_values(**errors)[2], 1e-6
    )


def test_rare_events_and_mixtures_that_vary_as_assumed_get_the_textbooks_test(rng):
    """Their Pearson statistics are far noisier than that of normal rows."""
    for _ in range(15):
        x = rng.normal(size=500)
        rare = jaxreg.fit(x, rng.poisson(np.exp(1.5 * x - 3)), loss=losses.poisson)
        counts = rng.poisson(np.exp(1 + x / 2)) * (rng.random(500) < 0.7)
        mixture = jaxreg.fit(x, counts, loss=losses.zero_inflated_poisson)
        assert rare.anova()["x0"].scale is None and mixture.anova()["x0"].scale is None


@pytest.mark.parametrize(("spread", "is_scaled"), [(1e3, False), (1.0, True)])
def test_counts_of_classes_are_scaled_if_they_vary_too_much(rng, spread, is_scaled):
    counts = rng.multinomial(20, rng.dirichlet([spread] * 3, 200))
    found = jaxreg.fit(rng.normal(size=200), counts, loss=losses.multinomial).anova()
    assert ("scale" in found.to_frame()) == ("kind='classical'" in str(found)) == is_scaled


def test_terms_are_listed_in_the_order_of_their_own_formula():
    fit = jaxreg.fit(["zi ~ x + t", "~ z + x"], FRAME, loss=losses.zero_inflated_poisson)
    assert fit.anova().names == [name for name in fit.names if "intercept" not in name]


@pytest.mark.slow
def test_overdispersed_counts_keep_the_size_and_the_coverage(rng):
    rejected, textbook, covered = [], [], []
    for _ in range(120):
        X = rng.normal(size=(300, 2))
        fit = jaxreg.fit(X, rng.poisson(rng.gamma(2, np.exp(2 + X[:, 0] / 2) / 2)), loss=losses.poisson)
        rejected.append(fit.anova()["x1"].p_value < 0.05)
        textbook.append(fit.anova("classical")["x1"].p_value < 0.05)
        low, high = fit.conf_int(method="profile", names="x0")[0]
        covered.append(low < 0.5 < high)
    assert np.mean(rejected) < 0.1 < 0.3 < np.mean(textbook) and np.mean(covered) > 0.9


@pytest.mark.parametrize(
    ("smaller", "message"),
    [
        (lambda: logit("w"), "not nested in this one: its column 'w'"),
        (lambda: logit("x + z + w"), "Call lr_test on the larger fit"),
        (lambda: logit("z + x"), "fewer independent parameters"),
        (lambda: logit("x", offset=FRAME.w), "offsets or constraints differ"),
        (lambda: logit("x", FRAME[1:]), "this one has 300 and the smaller has 299"),
        (lambda: logit("x", FRAME[::-1]), "the target differs in row"),
        (lambda: logit("x", FRAME.assign(x=FRAME.w)), "its column 'x'"),
        (lambda: logit("x", weights="w"), "the weight differs in row 0"),
        (lambda: logit("x", loss=losses.probit), "same loss"),
        (lambda: logit("x", penalty=penalties.l2(0.1)), "penalty"),
        (lambda: pickle.loads(pickle.dumps(logit("x"))), "has no rows"),
    ],
)
def test_lr_test_refuses_what_is_not_nested_on_the_same_rows(smaller, message):
    with pytest.raises(ValueError, match=message):
        logit("x + z").lr_test(smaller())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": losses.huber()}, "no smooth log-likelihood"),
        ({"loss": losses.quantile(0.3)}, "no smooth log-likelihood"),
        ({"penalty": penalties.l2(0.1)}, "penalty"),
        ({"bounds": (-5, 5)}, "bound"),
    ],
)
def test_fits_without_a_free_likelihood_are_refused(options, message):
    fit = jaxreg.fit("y ~ x + z", FRAME, **options)
    for call in (fit.anova, lambda: fit.conf_int(method="profile")):
        with pytest.raises(jaxreg.NoErrorsError, match=message):
            call()


@pytest.mark.parametrize(("target", "loss"), [("y", losses.squared), ("k", losses.poisson)])
def test_absorbed_effects_give_the_tests_of_indicators(target, loss):
    def fits(factors):
        return [jaxreg.fit(f"{target} ~ {terms} {factors}", FRAME, loss=loss) for terms in ("bs(x) + t", "x")]

    (larger, smaller), (explicit, fewer) = fits("| c + g"), fits("+ C(c) + g")
    for kind in ("classical", "HC1"):
        test, expected = larger.lr_test(smaller, kind=kind), explicit.lr_test(fewer, kind=kind)
        assert_allclose([test.statistic, test.p_value], [expected.statistic, expected.p_value], 1e-3)
    with pytest.raises(ValueError, match="absorb the same factors"):
        larger.lr_test(fewer)
    if loss.is_squared:
        assert_allclose(larger.anova().p_value, explicit.anova().p_value[:2], 1e-6)
    else:
        with pytest.raises(ValueError, match="With absorbed effects, anova"):
            larger.anova()
