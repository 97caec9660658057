"""Standard errors, tests, intervals and measures of fit, beside statsmodels and NIST."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses
from tests.support import design, digits, nist_linear, targets

ROBUST = ["HC0", "HC1", "HC2", "HC3"]
AUTO = ["mpg", "cylinders", "displacement", "horsepower", "weight", "acceleration", "year", "origin", "name"]
TABLES = {
    "housing": (
        lambda folder: pd.read_csv(folder / "housing.csv"),
        "median_house_value ~ median_income + total_bedrooms + population + latitude + ocean_proximity",
        "housing_median_age",
    ),
    "diamonds": (
        lambda folder: pd.read_csv(folder / "diamonds.csv"),
        "np.log(price) ~ np.log(carat) + depth + cut + color",
        "clarity",
    ),
    "wine": (
        lambda folder: pd.read_csv(folder / "winequality-red.csv", sep=";"),
        "quality ~ alcohol + density + pH + sulphates + Q('volatile acidity')",
        "free sulfur dioxide",
    ),
    "auto": (
        lambda folder: pd.read_csv(folder / "auto-mpg.data", sep=r"\s+", names=AUTO, na_values="?"),
        "mpg ~ weight + horsepower + I(horsepower**2) + C(origin)",
        "year",
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_an_analysis_of_real_data_from_frame_to_saved_fit(reference_data, name, tmp_path):
    read, formula, group = TABLES[name]
    frame = read(reference_data)
    fit, model = jaxreg.fit(formula, frame, missing="drop"), smf.ols(formula, frame)
    plain, complete = model.fit(), frame.loc[model.data.row_labels]
    # statsmodels lists categorical terms first.
    order = np.argsort(plain.params.to_numpy())[np.argsort(np.argsort(fit.params))]
    assert_allclose(fit.params, plain.params.iloc[order], rtol=1e-7)

    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": complete[group].factorize()[0]}}
    kinds = [({}, {}), ({"groups": group}, clustered), *(({"kind": k}, {"cov_type": k}) for k in ROBUST)]
    for ours, theirs in kinds:
        peer, table = model.fit(use_t=True, **theirs), fit.summary(**ours).to_frame()
        assert_allclose(table["stderr"], peer.bse.iloc[order], rtol=1e-7)
        # The islands are five rows, and one age holds much of the bay: too few clusters for t on G - 1.
        usual = ~(table["name"].str.contains("ISLAND|NEAR BAY") & ("groups" in ours)).to_numpy()
        assert_allclose(table["p_value"][usual], peer.pvalues.iloc[order][usual], rtol=1e-4, atol=1e-300)
        assert_allclose(table[["low", "high"]][usual], peer.conf_int().iloc[order][usual], rtol=1e-6)
    assert_allclose(
        [fit.r2, fit.adjusted_r2, fit.log_likelihood, fit.aic, fit.bic],
        [plain.rsquared, plain.rsquared_adj, plain.llf, plain.aic, plain.bic],
        rtol=1e-9,
    )
    assert_allclose(fit.wald_test(fit.names[1:]).statistic, plain.fvalue, rtol=1e-8)

    found, peer = fit.influence(), plain.get_influence()
    assert_allclose(found.rows, complete.index)
    assert_allclose(found.leverage, peer.hat_matrix_diag, rtol=1e-6)
    assert_allclose(found.studentised, peer.resid_studentized_internal, atol=1e-7)
    assert_allclose(found.cooks_distance, peer.cooks_distance[0], atol=1e-9, rtol=1e-6)

    fit.save(tmp_path / "fit.json")
    new = complete.iloc[::97]
    for each in (fit, jaxreg.load(tmp_path / "fit.json")):
        expected = plain.get_prediction(new)
        assert_allclose(each.predict_interval(new), expected.conf_int(obs=True), rtol=1e-6)
        assert_allclose(each.predict_interval(new, mean=True, level=0.9), expected.conf_int(alpha=0.1), 1e-6)
        assert str(each.summary("HC3")) == str(fit.summary("HC3"))


DEGREES = {"Norris": 1, "Pontius": 2, "Filip": 10} | {f"Wampler{i}": 5 for i in range(1, 6)}


@pytest.mark.parametrize("name", [*DEGREES, "Longley", "NoInt1", "NoInt2"])
def test_classical_errors_match_nist(reference_data, name):
    params, certified, x, y = nist_linear(reference_data, name)
    fits = [jaxreg.fit(x, y, intercept="NoInt" not in name)]
    if name in DEGREES:
        fits = [jaxreg.fit(x, y, features=features.polynomial(DEGREES[name]))]
        # Filip's powers, once rounded, are another problem from the eighth digit on.
        fits += [jaxreg.fit(x ** np.arange(1, DEGREES[name] + 1), y)] if name != "Filip" else []
    for fit in fits:
        if certified.any():
            assert digits(fit.stderr(), certified) >= 11
        else:
            assert np.all(fit.stderr() <= 1e-10 * np.abs(params))


@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_least_squares_with_an_offset(rng, intercept):
    (X, signal), weights, offset = design(rng, 9000, 4), rng.gamma(2, size=9000), rng.normal(size=9000)
    y, groups = targets(rng, losses.squared, signal), rng.integers(3000, size=9000)
    fit = jaxreg.fit(X, y, weights=weights, offset=offset, intercept=intercept)
    design_matrix = sm.add_constant(X) if intercept else X
    model = sm.WLS(y - offset, design_matrix, weights)
    plain = model.fit()
    assert_allclose(fit.covariance("classical"), plain.cov_params(), rtol=1e-8)
    for kind in ROBUST:
        assert_allclose(fit.covariance(kind), model.fit(cov_type=kind).cov_params(), rtol=1e-8)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(fit.stderr(groups=[f"firm {g}" for g in groups]), clustered.bse, rtol=1e-8)
    assert_allclose([fit.r2, fit.adjusted_r2, fit.bic], [plain.rsquared, plain.rsquared_adj, plain.bic])
    expected = plain.get_prediction(design_matrix[:9], weights=weights[:9]).conf_int(obs=True)
    assert_allclose(fit.predict_interval(X[:9], "classical", offset=0, weights=weights[:9]), expected)


def test_r2_is_centred_where_the_columns_span_a_constant(rng):
    frame = pd.DataFrame(
        {"x": rng.normal(size=50), "g": rng.choice([*"uvw"], 50), "y": rng.normal(9, size=50)}
    )
    fit, peer = jaxreg.fit("y ~ g + x - 1", frame), smf.ols("y ~ g + x - 1", frame).fit()
    assert_allclose([fit.r2, fit.adjusted_r2], [peer.rsquared, peer.rsquared_adj])


LOG = sm.families.links.Log()
FAMILIES = [
    (losses.logistic, sm.families.Binomial()),
    (losses.poisson, sm.families.Poisson()),
    (losses.gamma, sm.families.Gamma(LOG)),
    (losses.tweedie(1.4), sm.families.Tweedie(LOG, 1.4)),
    (losses.negative_binomial(0.5), sm.families.NegativeBinomial(alpha=0.5)),
]


@pytest.mark.parametrize(("loss", "family"), FAMILIES, ids=[str(loss) for loss, _ in FAMILIES])
def test_generalised_linear_models(rng, loss, family):
    (X, signal), weights, offset = design(rng, 500, 3), rng.integers(1, 4, 500), rng.normal(size=500) / 3
    y, groups, ones = targets(rng, loss, signal), rng.integers(40, size=500), sm.add_constant(X)
    fit = jaxreg.fit(X, y, loss=loss, weights=weights, offset=offset)
    model = sm.GLM(y, ones, family, offset=offset, var_weights=weights)
    dispersed, tight = (
        loss.family.name in ("gamma", "tweedie"),
        {"atol": 0, "rtol": 1e-12, "tol_criterion": "params"},
    )
    plain = model.fit(use_t=dispersed, **tight)
    assert_allclose(fit.stderr("classical"), plain.bse, rtol=1e-7)
    assert_allclose(fit.conf_int("classical"), plain.conf_int(), rtol=1e-6)
    assert_allclose(fit.deviance, plain.deviance)
    null = sm.GLM(y, ones[:, :1], family, offset=offset, var_weights=weights).fit(**tight)
    assert_allclose(fit.pseudo_r2, 1 - plain.deviance / null.deviance)
    if loss.family.name == "tweedie":
        assert fit.log_likelihood is None and fit.aic is None
    else:
        assert_allclose([fit.log_likelihood, fit.aic, fit.bic], [plain.llf, plain.aic, plain.bic_llf])
    if not dispersed:
        expected = plain.get_prediction(ones[:5], offset=offset[:5]).conf_int()
        found = fit.predict_interval(X[:5], "classical", mean=True, offset=offset[:5])
        assert_allclose(found, expected, rtol=1e-6)
    assert_allclose(fit.stderr("HC0"), model.fit(cov_type="HC0", **tight).bse, rtol=1e-7)
    clustered = sm.GLM(y, ones, family).fit(cov_type="cluster", cov_kwds={"groups": groups}, **tight)
    assert_allclose(jaxreg.fit(X, y, loss=loss).stderr(groups=groups), clustered.bse, rtol=1e-7)


def test_probit_and_logistic_influence(rng):
    X, signal = design(rng, 300, 3)
    y, ones = targets(rng, losses.probit, signal), sm.add_constant(X)
    fit, peer = jaxreg.fit(X, y, loss=losses.probit), sm.Probit(y, ones).fit(disp=0)
    assert_allclose(fit.stderr(), peer.bse, rtol=1e-7)
    assert_allclose([fit.log_likelihood, fit.pseudo_r2], [peer.llf, peer.prsquared], rtol=1e-6)
    found = jaxreg.fit(X, y, loss=losses.logistic).influence()
    peer = sm.GLM(y, ones, sm.families.Binomial()).fit(tol=1e-13).get_influence()
    assert_allclose(found.leverage, peer.hat_matrix_diag, rtol=1e-6)
    assert_allclose(found.cooks_distance, peer.cooks_distance[0], rtol=1e-6)


def test_poisson_on_the_rand_experiment_notes_its_overdispersion():
    frame = sm.datasets.randhie.load_pandas().data
    fit = jaxreg.fit(frame, "mdvis", loss=losses.poisson)
    assert fit.log_likelihood == pytest.approx(-62419.589, abs=1e-3)
    assert "vary 6.3 times as much" in " ".join(fit.summary("classical").notes)
    assert fit.summary().notes == [] and "sandwich" in fit.summary().facts["Standard errors"]


def test_classical_huber_errors_are_hubers_own():
    data = sm.datasets.stackloss.load_pandas()
    peer = sm.RLM(data.endog, sm.add_constant(data.exog)).fit(tol=1e-13, conv="coefs", maxiter=500)
    assert_allclose(
        jaxreg.fit(data.exog, data.endog, loss=losses.huber()).stderr("classical"), peer.bse, 1e-6
    )


@pytest.mark.parametrize("kind", ["classical", *ROBUST])
def test_a_users_squared_loss_at_any_scale_has_the_errors_of_least_squares(rng, kind):
    X, signal = design(rng, 60, 3)
    y = targets(rng, losses.squared, signal)
    peer = sm.OLS(y, sm.add_constant(X)).fit(cov_type=kind.replace("classical", "nonrobust"))
    assert_allclose(jaxreg.fit(X, y, loss=lambda p, y: 7 * (p - y) ** 2).stderr(kind), peer.bse, rtol=1e-7)


def test_a_users_likelihood_gets_the_sandwich(rng):
    X, signal = design(rng, 200, 3)
    y = targets(rng, losses.logistic, signal)
    fit = jaxreg.fit(X, y, loss=lambda p, y: jnp.maximum(p, 0) - y * p + jnp.log1p(jnp.exp(-abs(p))))
    peer = sm.Logit(y, sm.add_constant(X)).fit(cov_type="HC0", disp=0)
    assert_allclose(fit.stderr("HC1"), peer.bse * np.sqrt(200 / 196), rtol=1e-7)
    assert_allclose(fit.stderr(), jaxreg.fit(X, y, loss=losses.logistic).stderr("sandwich"), rtol=1e-7)
    assert fit.log_likelihood is None


def test_wald_tests_in_every_spelling(rng):
    frame = pd.DataFrame({"a": rng.normal(size=80), "b": rng.normal(size=80), "g": rng.choice([*"uvw"], 80)})
    frame["y"] = frame.a + frame.b + rng.normal(size=80)
    fit, peer = jaxreg.fit("y ~ a + b + g", frame), smf.ols("y ~ a + b + g", frame).fit(cov_type="HC3")
    spellings = {
        "a = b": [("a = b",), ({"a": 1, "b": -1},), ([0, 1, -1, 0, 0],)],
        "a = 1, b = 2": [("a = 1, 2 * b = 4",), (["a", "b"], [1, 2])],
        "g[T.v] = 0, g[T.w] = 0": [
            ("g",),
            (np.eye(5)[3:],),
            (f"`{fit.names[3]}` = 0, `{fit.names[4]}` = 0",),
        ],
    }
    for theirs, calls in spellings.items():
        expected = peer.f_test(theirs)
        for call in calls:
            found = fit.wald_test(*call, kind="HC3")
            assert_allclose([found.statistic, found.p_value], [expected.fvalue, expected.pvalue])
    binary = jaxreg.fit("I(y > 0) ~ a + b", frame, loss=losses.logistic).wald_test("a = b")
    expected = (
        sm.Logit(frame.y > 0, sm.add_constant(frame[["a", "b"]])).fit(disp=0).wald_test("a = b", scalar=True)
    )
    assert_allclose([binary.statistic, binary.p_value], [expected.statistic, expected.pvalue], rtol=1e-6)
    assert binary.residual_dof is None
