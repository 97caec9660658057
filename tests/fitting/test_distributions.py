"""A formula for each predictor, and the ordinal, Tobit, Weibull and zero-inflated Poisson models."""

import json
import pickle
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import jaxreg
from jaxreg import NoMinimumError, losses, penalties, solvers
from tests.study import study

FRAME = study().assign(two=lambda frame: frame.cens.clip(upper=1.5))
NORMAL = losses.vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
MODELS = {
    "ordinal": ("o ~ x + g", losses.ordinal),
    "tobit": ("cens ~ x + g", losses.tobit()),
    "weibull": ("time + event ~ x + g", losses.weibull),
    "zero-inflated": ("zi ~ x + g", losses.zero_inflated_poisson),
    "own": (["y ~ x + g", "~ z"], NORMAL),
}
BUILT_IN = list(MODELS)[:-1]
VARIANTS = {
    "ordinal, offset and frequencies": "o ~ x + g + offset(log(e))",
    "weibull, offset and frequencies": "time + event ~ x + g + offset(log(e))",
    "weibull, a scale for each stratum": ["time + event ~ x + g", "~ 0 + t"],
    "zero-inflated, two formulas and an offset": ["zi ~ x + g + offset(log(e))", "~ x + z"],
}
# R 4.5.3: polr (MASS 7.3-66), survreg (survival 3.8-12) and zeroinfl (pscl 1.5.9), with tight tolerances;
# HC0 is from sandwich 3.1-3, and with strata from robust = TRUE. The predictions are of the first two rows.
IN_R = json.loads(Path(__file__).with_name("distributions_in_r.json").read_text(encoding="utf-8"))


def fit_to(model, frame=FRAME, **options):
    formula, loss = MODELS[model]
    return jaxreg.fit(formula, frame, loss=loss, **options)


@cache
def fitted(name):
    if name == "tobit, two limits":
        return jaxreg.fit("two ~ x + g", FRAME, loss=losses.tobit(0, 1.5))
    formula, loss = MODELS[name.split(",")[0]]
    frequencies = "n" if "frequencies" in name else None
    return jaxreg.fit(VARIANTS.get(name, formula), FRAME, loss=loss, frequencies=frequencies)


def with_row_7(column, value):
    return FRAME.assign(**{column: FRAME[column].astype(float).where(FRAME.index != 7, value)})


def row_losses(model, linear):
    """Each row's negative log-likelihood by SciPy, from its predictors."""
    first, second = linear[:, 0], linear[:, 1]
    if model == "ordinal":
        below = np.column_stack([0 * first, special.expit(linear[:, 1:] - first[:, None]), 1 + 0 * first])
        return -np.log(np.diff(below)[np.arange(len(first)), FRAME.o])
    if model == "tobit":
        normal = stats.norm(first, np.exp(second))
        return -np.where(FRAME.cens > 0, normal.logpdf(FRAME.cens), normal.logcdf(0))
    if model == "weibull":
        life = stats.weibull_min(np.exp(-second), scale=np.exp(first))
        return -np.where(FRAME.event, life.logpdf(FRAME.time), life.logsf(FRAME.time))
    sure = special.expit(second)
    return -np.log(sure * (FRAME.zi == 0) + (1 - sure) * stats.poisson.pmf(FRAME.zi, np.exp(first)))


@pytest.mark.parametrize("name", IN_R)
def test_estimates_errors_and_likelihood_match_r(name):
    fit, expected = fitted(name), IN_R[name]
    assert fit.converged
    assert_allclose(fit.params, expected["params"], atol=1e-6)
    assert_allclose([fit.log_likelihood, fit.aic], [expected["log_likelihood"], expected["aic"]], 1e-9)
    for kind in {"classical", "HC0"} & set(expected):
        assert_allclose(fit.stderr(kind), expected[kind], 1e-5)
    is_linear = name.startswith(("tobit", "weibull"))
    predictions = fit.predict(FRAME[:2], "linear")[:, 0] if is_linear else fit.predict(FRAME[:2])
    assert_allclose(predictions.ravel(), expected["predictions"], atol=1e-6)


def test_the_first_predictors_names_are_plain_and_the_others_prefixed():
    first = ["intercept", "x", "g[T.b]", "g[T.c]"]
    assert fitted("ordinal").names == [*first[1:], "0|1", "1|2", "2|3"]
    assert fitted("weibull").names == [*first, "log_scale:intercept"]
    assert fitted("zero-inflated").names == [*first, "zero:intercept"]
    own = fitted("own")
    assert own.names == [*first, "1:intercept", "1:z"]
    assert own["1:z"] == own.params[-1] and own["g"].tolist() == own.params[2:4].tolist()
    assert all(name in str(own.summary()) for name in own.names)


def test_a_shared_scale_gives_least_squares():
    fit, plain = jaxreg.fit(["y ~ x + g", "~ 1"], FRAME, loss=NORMAL), jaxreg.fit("y ~ x + g", FRAME)
    assert_allclose(fit.params, [*plain.params, np.log(plain.residuals.std())], 1e-8)
    assert_allclose(fit.stderr("HC0")[:-1], plain.stderr("HC0"), 1e-8)
    assert_allclose(fit.stderr("classical")[-1], (2 * len(FRAME)) ** -0.5, 1e-8)


def test_a_users_loss_on_two_targets_equals_the_built_in_one():
    def weibull(p, y):
        z = (jnp.log(y[0]) - p[0]) / jnp.exp(p[1])
        return jnp.exp(z) - y[1] * (z - p[1])

    own = jaxreg.fit(["time + event ~ x + g", "~ 1"], FRAME, loss=losses.vector(weibull, size=2))
    assert_allclose(own.params, IN_R["weibull"]["params"], atol=1e-7)
    assert_allclose(own.stderr("classical"), IN_R["weibull"]["classical"], 1e-6)


def test_two_categories_are_logistic_regression():
    fit, logistic = (jaxreg.fit("b ~ x", FRAME, loss=loss) for loss in (losses.ordinal, losses.logistic))
    assert_allclose(fit.params, [logistic["x"], -logistic.intercept], 1e-8)


def test_categories_keep_their_declared_order():
    names = ["poor", "fair", "good", "best"]
    fit = fit_to("ordinal", FRAME.assign(o=pd.Categorical.from_codes(FRAME.o, names, ordered=True)))
    assert fit.classes == tuple(names) and fit.names[-1] == "good|best"
    assert_allclose(fit.params, fitted("ordinal").params)
    assert fit.classify({"x": [-9, 9], "g": ["a", "a"]}).tolist() == ["poor", "best"]
    as_text = FRAME.assign(o=np.array(names)[FRAME.o])
    stated = jaxreg.fit(fit.formula.replace("o ~", f"C(o, levels={names}) ~"), as_text, loss=losses.ordinal)
    assert stated.classes == fit.classes
    assert_allclose(stated.params, fit.params)
    assert fit_to("ordinal", FRAME.assign(o=1.0 * FRAME.o)).names == fitted("ordinal").names


def test_predictions_are_the_means_of_the_recorded_targets():
    location, log_scale = fitted("tobit, two limits").predict(FRAME[:1], "linear")[0]
    mean = integrate.quad(stats.norm(location, np.exp(log_scale)).sf, 0, 1.5)[0]
    assert_allclose(fitted("tobit, two limits").predict(FRAME[:1]), mean)
    location, log_scale = fitted("weibull").predict(FRAME, "linear").T
    means = stats.weibull_min.mean(np.exp(-log_scale), scale=np.exp(location))
    assert_allclose(fitted("weibull").predict(FRAME), means)


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_lasso_fit_meets_the_kkt_conditions_of_scipys_likelihood(model):
    strength, columns = 0.03, FRAME[["x", "z", "e"]].to_numpy()
    formula, loss = MODELS[model]
    fit = jaxreg.fit(formula.replace("g", "z + e"), FRAME, loss=loss, penalty=penalties.l1(strength))
    linear = fit.predict(FRAME, "linear")
    steps = 1e-6 * np.eye(linear.shape[1])
    slopes = np.array([row_losses(model, linear + h) - row_losses(model, linear - h) for h in steps]) / 2e-6
    gradient, is_active = slopes[0] @ columns / len(FRAME), fit.coef != 0
    assert fit.converged and is_active.any() and not is_active.all()
    assert_allclose(slopes.mean(axis=1), 0, atol=1e-7)
    assert_allclose(gradient[is_active], -strength * np.sign(fit.coef[is_active]), atol=1e-7)
    assert (abs(gradient[~is_active]) <= strength).all()


def test_penalties_and_bounds_go_by_a_predictors_own_names():
    shared = jaxreg.fit(["y ~ x + g", "~ 1"], FRAME, loss=NORMAL)
    for options in ({"penalty": penalties.l1({"1:z": 9})}, {"bounds": {"1:z": (0, None)}}):
        assert_allclose(fit_to("own", **options).params, [*shared.params, 0], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "solver"), [("ordinal", solvers.GradientDescent()), ("tobit", optax.adam(0.05))]
)
def test_first_order_solvers_reach_the_same_minimum(model, solver):
    assert_allclose(fit_to(model, solver=solver).params, IN_R[model]["params"], atol=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_a_sorted_stream_gives_the_same_fit(model):
    (formula, loss), rows, whole = MODELS[model], FRAME.sort_values(["o", "event", "g"]), fitted(model)
    batches = [(formula, rows[:20]), (formula, rows[20:200]), (formula, rows[200:])]
    fit = jaxreg.fit_batches(lambda: batches, loss=loss)
    assert_allclose(fit.params, whole.params, atol=1e-8)
    assert_allclose(fit.stderr(), whole.stderr(), 1e-7)
    assert fit.log_likelihood == pytest.approx(whole.log_likelihood)


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_fit_predicts_and_reports_as_before(model, tmp_path):
    fit, path = fitted(model), tmp_path / "fit.json"
    summary = str(fit.summary())
    fit.save(path)
    for loaded in (
        jaxreg.load(path, loss=NORMAL if model == "own" else None),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert_array_equal(loaded.predict(FRAME), fit.predict(FRAME))
        assert str(loaded.summary()) == summary


@pytest.mark.parametrize("form", [np.asfortranarray, np.ndarray.tolist, scipy.sparse.csr_array])
def test_arrays_give_the_same_fit_as_a_formula(form):
    X = np.column_stack([FRAME.x, FRAME.g == "b", FRAME.g == "c"])
    fit = jaxreg.fit(form(X), FRAME[["time", "event"]].to_numpy(), loss=losses.weibull)
    assert_allclose(fit.params, IN_R["weibull"]["params"], atol=1e-7)
    assert_allclose(fit.stderr(), IN_R["weibull"]["classical"], 1e-6)


@pytest.mark.parametrize("model", BUILT_IN)
def test_many_rows_start_from_a_sample_and_end_at_the_same_minimum(model):
    fit = fit_to(model, FRAME.loc[FRAME.index.repeat(400)])
    assert fit.plan.sample_rows
    assert_allclose(fit.params, IN_R[model]["params"], atol=1e-6)
    assert_allclose(20 * fit.stderr("classical"), IN_R[model]["classical"], 1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_a_timestamp_column_loses_no_digits(model):
    fit, plain = fit_to(model, FRAME.assign(x=1.8e9 + 1e4 * FRAME.x)), fitted(model)
    place = fit.names.index("x")
    assert_allclose(1e4 * fit["x"], plain["x"], 1e-8)
    assert_allclose(1e4 * fit.stderr()[place], plain.stderr()[place], 1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize(("model", "target"), [("tobit", "cens"), ("own", "y")])
def test_the_targets_unit_only_scales_the_fit(model, target, unit):
    fit, plain = fit_to(model, FRAME.assign(**{target: unit * FRAME[target]})), fitted(model)
    assert_allclose(fit.params[:4] / unit, plain.params[:4], 1e-6)
    assert_allclose(fit.params[4] - np.log(unit), plain.params[4], atol=1e-7)


def test_a_limit_is_recognised_in_float32():
    rows = FRAME.assign(cens=(FRAME.cens + 0.1).astype(np.float32))
    fit = jaxreg.fit("cens ~ x + g", rows, loss=losses.tobit(0.1))
    assert_allclose(fit.params - [0.1, 0, 0, 0, 0], IN_R["tobit"]["params"], atol=1e-6)


def test_dependent_columns_have_no_errors_and_leave_the_others_theirs():
    with pytest.warns(jaxreg.RankWarning, match="'x' and 'z'"):
        fit = jaxreg.fit("o ~ x + z + g", FRAME.assign(z=FRAME.x), loss=losses.ordinal)
    assert_allclose(fit.params[:2], IN_R["ordinal"]["params"][0] / 2, 1e-6)
    assert_allclose(fit.stderr(), [np.nan, np.nan, *IN_R["ordinal"]["classical"][1:]], 1e-5)


@pytest.mark.parametrize(
    ("model", "column", "value", "rule"),
    [
        ("weibull", "time", -1, "time above zero"),
        ("weibull", "time", 0, "time above zero"),
        ("weibull", "time", np.inf, "finite"),
        ("weibull", "event", 2, "event of 1, or 0"),
        ("tobit", "cens", -1, "below the lower limit"),
        ("zero-inflated", "zi", -1, "whole numbers"),
        ("zero-inflated", "zi", 0.5, "whole numbers"),
        ("ordinal", "o", np.inf, "finite"),
        ("ordinal", "o", np.nan, "missing"),
        ("own", "y", np.inf, "finite"),
    ],
)
def test_a_bad_target_is_refused_with_its_row_unless_that_has_no_weight(model, column, value, rule):
    rows, (formula, loss) = with_row_7(column, value), MODELS[model]
    with pytest.raises(ValueError, match=f"{rule}.* row 7"):
        fit_to(model, rows)
    with pytest.raises(ValueError, match=f"(?=.*batch 1).*{rule}.* row 7"):
        jaxreg.fit_batches(lambda: [(formula, FRAME), (formula, rows)], loss=loss)
    without = fit_to(model, FRAME.drop(7))
    assert_allclose(fit_to(model, rows, weights=1.0 * (FRAME.index != 7)).params, without.params, atol=1e-8)


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("weibull", {"event": 0}, "every row is censored"),
        ("tobit", {"cens": 0}, "every row is censored"),
        ("weibull", {"event": FRAME.event * (FRAME.g != "b")}, r"every row that 'g\[T.b\]' singles out"),
        ("tobit", {"cens": FRAME.x.clip(lower=0)}, "scale falls toward zero"),
        ("ordinal", {"o": pd.Categorical(2 * FRAME.o, [0, 1, 2, 4, 6], ordered=True)}, "category 1 is empty"),
        ("ordinal", {"o": FRAME.o.where(FRAME.g != "b", 3)}, r"'g\[T.b\]' singles out lie wholly above"),
        ("zero-inflated", {"zi": 0}, "every count is zero"),
        ("zero-inflated", {"zi": FRAME.zi + 1}, "no count is zero"),
        ("zero-inflated", {"zi": FRAME.b}, "no more zeros than Poisson"),
    ],
)
def test_targets_without_an_estimate_are_explained(model, changes, cause):
    with pytest.raises(NoMinimumError, match=cause):
        fit_to(model, FRAME.assign(**changes))


@pytest.mark.parametrize("seed", range(6))
def test_a_line_through_the_one_uncensored_row_is_no_minimum(seed):
    """The shortest time has the least x, so a steep enough line lies above all the censored ones."""
    x = np.random.default_rng(seed).normal(size=200)
    y, seen = np.minimum(x, np.sort(x)[1]), x == x.min()
    with pytest.raises(NoMinimumError):
        jaxreg.fit(x, y, loss=losses.tobit(None, y.max()))
    with pytest.raises(NoMinimumError):
        jaxreg.fit(x, np.column_stack([np.exp(y), seen]), loss=losses.weibull)


@pytest.mark.parametrize(
    ("formula", "loss", "message"),
    [
        ("time ~ x", losses.weibull, "takes the targets 'time' and 'event'"),
        ("cens + y ~ x", losses.tobit(), "takes one target"),
        ("m ~ x", losses.ordinal, "order is unknown"),
        ("y ~ x", losses.ordinal, "looks like measurements"),
        ("zi ~ x | z", losses.zero_inflated_poisson, "pass a list"),
        (["y ~ x", "~ z", "~ 1"], NORMAL, "needs 2 formulas, not 3"),
        (["y ~ x", "y ~ z"], NORMAL, "Only the first formula names the target"),
        (["y ~ x", "~ offset(z)"], NORMAL, "Only the first formula may hold an offset"),
        (["y ~ x", "~ 1"], losses.squared, "needs a loss with a predictor for each"),
        (["y ~ x", "~ 1"], losses.vector(lambda p, y: (p[0] - y) ** 2), "give losses.vector the size"),
        (["y ~ x", "~ 1"], losses.vector(lambda p, y: (p[2] - y) ** 2, 2), "index 2 of an axis of length 2"),
        (["y + z ~ x", "~ 1"], losses.vector(lambda p, y: (p @ p - y[2]) ** 2, 2), "reads index 2"),
    ],
)
def test_a_misstated_model_is_refused(formula, loss, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(formula, FRAME, loss=loss)


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_built_in_model_compiles_nothing(model, monkeypatch):
    monkeypatch.delattr("jaxreg.losses.replay.compiled")
    assert fit_to(model).converged
