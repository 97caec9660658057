"""`estimate`, `effects` and results by name."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, penalties
from tests.study import study

FRAME = study()
TERMS = "x*g + log(z) + t"
ORDER = ["g[T.b]", "g[T.c]", "t", "x", "z"]


@pytest.fixture(scope="module")
def logit():
    return jaxreg.fit("b ~ x*g + log(z) + I(x**2) + t", FRAME, loss=losses.logistic)


def in_order(effects, values):
    return values[[effects.names.index(name) for name in ORDER]]


def differenced(fit, frame, name, weights=None):
    """The mean slope of `predict`, or its contrasts."""

    def mean(values):
        return np.average(fit.predict(frame.assign(**{name: values})), axis=0, weights=weights)

    if frame[name].dtype == float:
        return np.ravel(mean(frame[name] + 1e-6) - mean(frame[name] - 1e-6)) / 2e-6
    first, *others = np.unique(frame[name])
    return np.array([mean(level) - mean(first) for level in others]).T.ravel()


# R 4.5.3, marginaleffects 0.32.0: avg_slopes(model, numderiv = "richardson"). The models are those of lm, glm
# and glm.nb. For shares, with wts = "n".
@pytest.mark.parametrize(
    ("formula", "options", "values", "errors"),
    [
        (
            f"y ~ {TERMS}",
            {},
            [0.1626479, 0.1730711, 0.2954275, 0.5306687, -0.3245901],
            [0.1488793, 0.143379, 0.1199337, 0.05865823, 0.1088944],
        ),
        (
            f"k ~ {TERMS} + offset(log(e))",
            {"loss": losses.poisson},
            [0.6463987, -0.03980091, 0.6345642, 1.188627, -0.2355506],
            [0.2225717, 0.1886624, 0.1664184, 0.09622047, 0.1531173],
        ),
        (
            f"s ~ {TERMS}",
            {"loss": losses.binomial, "weights": "n"},
            [-0.004283399, -0.001192663, 0.08593382, 0.1435463, -0.04835747],
            [0.02814964, 0.02730452, 0.02293791, 0.01064455, 0.02042666],
        ),
        (
            f"nb ~ {TERMS}",
            {"loss": losses.negative_binomial()},
            [1.800354, 0.2496997, 1.055869, 3.162098, -1.049326],
            [0.8320301, 0.5077967, 0.4749127, 0.4077785, 0.4508761],
        ),
        (
            f"p ~ {TERMS}",
            {"loss": losses.gamma},
            [0.6312899, -0.159053, 0.3914846, 1.077664, -0.2946083],
            [0.2215875, 0.1399766, 0.1162532, 0.09675428, 0.1079875],
        ),
    ],
)
def test_effects_match_r(formula, options, values, errors):
    effects = jaxreg.fit(formula, FRAME, **options).effects()
    assert_allclose(in_order(effects, effects.params), values, 2e-6)
    assert_allclose(in_order(effects, effects.stderr("classical")), errors, 1e-4)


def test_effects_of_whole_likelihoods_match_r():
    # avg_slopes(model, variables = "x"), of polr and of zeroinfl
    ordinal = jaxreg.fit(f"o ~ {TERMS}", FRAME, loss=losses.ordinal).effects(variables="x")
    assert ordinal.names == ["0:x", "1:x", "2:x", "3:x"]
    assert_allclose(ordinal.params, [-0.1353534, -0.006765241, 0.04471882, 0.09739986], 1e-5)
    assert_allclose(ordinal.stderr(), [0.02060603, 0.006325982, 0.009651322, 0.01503023], 1e-4)
    fit = jaxreg.fit(["zi ~ x*g + log(z)", "~ x + t"], FRAME, loss=losses.zero_inflated_poisson)
    effects = fit.effects()
    assert_allclose(
        in_order(effects, effects.params), [0.8842786, -0.093592, 0.3267764, 1.400355, -0.4062427], 1e-5
    )
    errors = [0.323682, 0.2383868, 0.2698447, 0.2559988, 0.1912612]
    assert_allclose(in_order(effects, effects.stderr("classical")), errors, 1e-4)


# avg_slopes(model), with vcov = "HC1", and with vcov = vcovCL(model, ~c, type = "HC1")
@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({}, [0.06452022, 0.06659782, 0.05383249, 0.02263411, 0.04749829]),
        ({"kind": "HC1"}, [0.06528789, 0.06698118, 0.05474602, 0.02215552, 0.04997485]),
        ({"groups": "c"}, [0.06885122, 0.07826333, 0.04583963, 0.0213492, 0.05918656]),
    ],
)
def test_errors_of_effects_match_r(logit, errors, expected):
    effects = logit.effects()
    assert_allclose(in_order(effects, effects.stderr(**errors)), expected, 1e-4)


def test_effects_by_group_match_r(logit):
    # avg_slopes(model, variables = "x", by = "g")
    effects = logit.effects(by="g", variables="x")
    assert effects.names == ["x | g=a", "x | g=b", "x | g=c"]
    assert_allclose(effects["x"], [0.1787121, 0.2579333, 0.1215414], 1e-6)
    assert_allclose(effects.stderr(), [0.0504182, 0.02887922, 0.03734514], 1e-4)


def test_a_group_has_the_effects_of_its_rows(logit):
    grouped, own = logit.effects(by=["g", "t"]), logit.effects(FRAME[(FRAME.g == "c") & FRAME.t])
    rows = [grouped.names.index(f"{name} | g=c, t=True") for name in own.names]
    assert_allclose(grouped.params[rows], own.params)
    assert_allclose(grouped.conf_int()[rows], own.conf_int())
    assert_allclose(logit.effects(by=[FRAME.g, FRAME.t]).params, grouped.params)


@pytest.mark.parametrize(
    ("target", "loss", "model"),
    [
        ("b", losses.probit, sm.Probit),
        ("k", losses.poisson, sm.Poisson),
        ("o", losses.multinomial, sm.MNLogit),
    ],
)
def test_effects_of_arrays_match_statsmodels(target, loss, model):
    X, y = FRAME[["x", "z", "w"]].to_numpy(), FRAME[target].to_numpy()
    expected = model(y, sm.add_constant(X)).fit(disp=0, tol=1e-12).get_margeff()
    for columns in (X, scipy.sparse.csr_array(X)):
        effects = jaxreg.fit(columns, y, loss=loss).effects()
        assert_allclose(effects.params, expected.margeff.T.ravel(), 1e-6)
        assert_allclose(effects.stderr("classical"), expected.margeff_se.T.ravel(), 1e-6)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("bs(x, df=5) + ns(z, df=3):g", {}),
        ("poly(x, 3)*t + scale(z) + I(x / z)", {"weights": "w"}),
        ("x + I(x**2) + I(x**3) + g:sqrt(z)", {"frequencies": "n"}),
        ("0 + g + where(t, x, 2 * x) + maximum(z, 2) + clip(x, -1, 1)", {}),
        ("x + t + z + offset(log(z) + 0.2 * x * t)", {}),
        ("x + z + g", {"features": features.polynomial(2), "penalty": penalties.l2(0.01)}),
        ("x:C(c) + z", {"penalty": penalties.l1(0.01)}),
    ],
)
def test_effects_are_differences_of_predictions(terms, options):
    fit = jaxreg.fit(f"k ~ {terms}", FRAME, loss=losses.poisson, **options)
    inner = FRAME[FRAME.x.between(-2, 2)]
    weights = FRAME.get(options.get("weights", options.get("frequencies")))
    effects, of_inner = fit.effects(), fit.effects(inner)
    for name in fit.encoder.inputs:
        assert_allclose(of_inner[name], differenced(fit, inner, name), 1e-5, 1e-8)
    assert_allclose(effects["z"], differenced(fit, FRAME, "z", weights), 1e-5)


@pytest.mark.parametrize("errors", [{"kind": "HC3"}, {"groups": ["c", "n"]}, {"kind": "HAC", "lags": 3}, {}])
def test_effects_are_estimates_under_every_kind_of_errors(errors):
    fit = jaxreg.fit("k ~ x + I(x**2) + t", FRAME, loss=losses.poisson)
    x, t = FRAME.x.to_numpy(), FRAME.t.to_numpy()

    def by_hand(p):
        rest = jnp.exp(p[0] + p[1] * x + p[2] * x**2)
        slope = rest * jnp.exp(p[3] * t) * (p[1] + 2 * p[2] * x)
        return {"x": slope.mean(), "t": jnp.mean(rest * jnp.expm1(p[3]))}

    expected, effects = fit.estimate(by_hand), fit.effects()
    assert effects.names == expected.names == ["x", "t"]
    assert_allclose(effects.conf_int(**errors), expected.conf_int(**errors), 1e-10)
    assert_allclose(fit.estimate(lambda p: p).conf_int(**errors), fit.conf_int(**errors), 1e-12)


def test_an_estimate_follows_the_delta_method(logit):
    ratio = logit.estimate(lambda p: p["t"] / p["x"], named=True)
    gradient = np.zeros(len(logit.params))
    gradient[[logit.names.index("t"), logit.names.index("x")]] = 1 / logit["x"], -logit["t"] / logit["x"] ** 2
    assert_allclose(ratio.params, logit["t"] / logit["x"], 1e-14)
    assert_allclose(ratio.stderr() ** 2, gradient @ logit.covariance() @ gradient, 1e-12)


@pytest.mark.slow
def test_curves_and_likelihoods_have_estimates_and_names():
    x, y = FRAME.x.to_numpy(), FRAME.y.to_numpy()
    start, line = {"a": 0.0, "b": 0.0}, jaxreg.fit(x, y)
    curve = jaxreg.fit_curve(lambda p, x: p["a"] + p["b"] * x, x, y, start)
    likelihood = jaxreg.fit_likelihood(lambda p: -((y - p["a"] - p["b"] * x) ** 2) / 2, start)
    expected = line.estimate(lambda p: -p[0] / p[1])
    for fit in (curve, likelihood):
        root = fit.estimate(lambda p: -p["a"] / p["b"])
        assert_allclose([root.params, root.stderr("HC0")], [expected.params, expected.stderr("HC0")], 1e-6)
        assert_allclose(fit["b"], line["x0"], 1e-6)


def test_many_values_need_no_square_matrix():
    fit, grid = jaxreg.fit("k ~ x", FRAME, loss=losses.poisson), np.linspace(-2, 2, 100_000)
    found = fit.estimate(lambda p: p[0] + p[1] * grid).conf_int()
    assert_allclose(np.exp(found), fit.predict_interval({"x": grid}, mean=True), 1e-10)


def test_only_what_the_data_determines_has_an_error():
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit("y ~ x + u + z", FRAME.assign(u=FRAME.x))
    errors = fit.estimate(lambda p: [p[1] + p[2], p[3], p[1], p[1] - p[2], p[1] * p[2]]).stderr()
    assert_allclose(errors[:2], jaxreg.fit("y ~ x + z", FRAME).stderr()[1:])
    assert np.isnan(errors[2:]).all()
    assert np.isnan(fit.effects().stderr()).tolist() == [True, True, False]


def test_a_jump_is_a_contrast():
    fit = jaxreg.fit("y ~ I(x > 0) + floor(z)", FRAME)
    effects = fit.effects()
    assert effects["I(x > 0)"] == pytest.approx(fit["I(x > 0)"])
    assert np.isnan(effects["z"]) and "no slope in 'z'" in effects.summary().notes[0]


def test_a_lasso_has_effects_but_no_errors():
    effects = jaxreg.fit("y ~ x + z", FRAME, penalty=penalties.l1(0.05)).effects()
    assert "stderr" not in effects.summary().table
    with pytest.raises(jaxreg.NoErrorsError, match="l1"):
        effects.conf_int()


def test_fits_without_rows_average_over_given_ones(logit, tmp_path):
    logit.save(tmp_path / "fit.json")
    halves = [(logit.formula, FRAME[:150]), (logit.formula, FRAME[150:])]
    streamed = jaxreg.fit_batches(lambda: halves, loss=losses.logistic)
    for fit in (jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(logit)), streamed):
        assert_allclose(fit.effects(pl.from_pandas(FRAME)).conf_int(), logit.effects().conf_int(), 1e-6)
        with pytest.raises(ValueError, match=r"effects\(X\)"):
            fit.effects()


def test_many_blocks_give_the_effects_of_few(logit):
    repeated = pd.concat([FRAME] * 400, ignore_index=True)
    assert_allclose(logit.effects(repeated, by="g").conf_int(), logit.effects(by="g").conf_int(), 1e-9)


def test_rows_in_short_blocks_are_not_taken_for_changed_ones():
    few = jaxreg.fit("o ~ x + z", FRAME, loss=losses.ordinal)
    many = jaxreg.fit("o ~ x + z", FRAME.loc[FRAME.index.repeat(100)], loss=losses.ordinal)
    assert_allclose(10 * many.effects().stderr(), few.effects().stderr(), 1e-6)


def test_changed_inputs_are_noticed():
    columns = {name: FRAME[name].to_numpy().copy() for name in ("y", "z")}
    fit = jaxreg.fit("y ~ log(z)", columns)
    columns["z"] += 1
    with pytest.raises(ValueError, match="changed"):
        fit.effects()


def test_results_go_by_name(logit):
    summary, place = logit.summary(), logit.names.index("log(z)")
    assert summary["log(z)"]["stderr"] == logit.stderr()[place]
    assert_allclose(summary["g"]["estimate"], logit["g"])
    assert_allclose(logit.conf_int(names="log(z)"), logit.conf_int()[[place]])
    assert logit.effects().summary()["g"]["name"].tolist() == ["g[T.b]", "g[T.c]"]
    for result in (logit, summary, logit.effects(), logit.anova()):
        with pytest.raises(KeyError, match="'xx'"):
            result["xx"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.effects(variables="age"), "variables must be some of 'x'"),
        (lambda fit: fit.effects(by="age"), "'age'"),
        (lambda fit: fit.effects(by=FRAME.g.where(FRAME.index != 7)), "by is missing in row 7"),
        (lambda fit: fit.effects(FRAME.assign(z=FRAME.z.where(FRAME.index != 5))), "row 5"),
        (lambda fit: fit.effects(weights="w"), "those of X"),
        (lambda fit: fit.estimate(lambda p: p[20]), "20"),
        (lambda fit: fit.estimate(lambda p: {"root": jnp.sqrt(-p[1])}), "'root' is nan"),
        (lambda fit: fit.estimate(lambda p: p[1] > 0), "vary smoothly"),
    ],
)
def test_bad_requests_are_named(logit, call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call(logit)


def test_an_absorbed_factor_has_no_effect_of_its_own():
    absorbed, explicit = (jaxreg.fit(f"y ~ x:g + log(z) {joint} g", FRAME) for joint in "|+")
    expected = explicit.effects(variables=["z", "x"])
    for effects in (absorbed.effects(), absorbed.effects(FRAME)):
        assert effects.names == expected.names
        assert_allclose(effects.conf_int(), expected.conf_int(), 1e-7)
