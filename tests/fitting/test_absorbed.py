"""Absorbed effects: against indicators, against fixest, and their properties."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.optimize import linprog

import jaxreg
from jaxreg import NoErrorsError, NoMinimumError, RankWarning, losses, penalties, selection

FACTORS, INDICATORS = "worker + firm + year", "C(worker) + C(firm) + C(year)"


def panel(seed=0, n_workers=80, n_years=6, n_firms=12):
    """Unbalanced, so that some workers have one row. Firms are nested in regions."""
    rng = np.random.default_rng(seed)
    worker, year = np.indices((n_workers, n_years)).reshape(2, -1)
    n, firm = len(worker), rng.integers(n_firms, size=len(worker))
    effects = (rng.normal(size=n_workers)[worker] + rng.normal(size=n_firms)[firm] + year / n_years) / 2
    a, b = rng.normal(size=(2, n)) + effects
    linear = a / 2 - b / 4 + effects
    frame = pd.DataFrame({"worker": worker, "firm": firm, "year": year + 2000, "region": firm // 2}).assign(
        a=a,
        b=b,
        w=rng.uniform(0.5, 2, n),
        o=rng.normal(size=n) / 4,
        team=rng.integers(25, size=n),
        y=linear + rng.normal(size=n),
        k=rng.poisson(np.exp(linear - 0.5)),
        z=(linear > rng.logistic(size=n)).astype(int),
        p=rng.gamma(3, np.exp(linear) / 3),
    )
    is_kept = (worker >= 4) & (rng.random(n) < 0.9) | (year == 0)
    return frame[is_kept].sample(frac=1, random_state=seed).reset_index(drop=True)


FRAME = panel()


def kept(frame, fit):
    return frame.drop(index=frame.index[fit.dropped.rows])


def assert_equals_indicators(target, frame, factors=FACTORS, **options):
    fit = jaxreg.fit(f"{target} ~ a + b | {factors}", frame, **options)
    rows, terms = kept(frame, fit), " + ".join(f"C({name})" for name in factors.split(" + "))
    explicit = jaxreg.fit(f"{target} ~ a + b + {terms}", rows, **options)
    assert fit.converged and fit.names == ["a", "b"]
    np.testing.assert_allclose(fit.params, explicit.params[1:3], rtol=1e-9)
    return fit, explicit


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit(f"y ~ a + b | {FACTORS}", FRAME)


@pytest.fixture(scope="module")
def counts():
    return jaxreg.fit(f"k ~ a + b + offset(o) | {FACTORS}", FRAME, loss=losses.poisson)


LOSSES = {
    "squared": ("y", losses.squared),
    "poisson": ("k", losses.poisson),
    "logistic": ("z", losses.logistic),
    "gamma": ("p", losses.gamma),
    "negative_binomial": ("I(k * (1 + team % 3))", losses.negative_binomial()),
    "own": ("y", lambda p, y: jnp.sqrt(1 + (p - y) ** 2)),
}


@pytest.mark.parametrize("options", [{}, {"weights": "w", "offset": "o"}], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", LOSSES)
def test_coefficients_and_predictions_equal_those_of_indicators(name, options):
    target, loss = LOSSES[name]
    fit, explicit = assert_equals_indicators(target, FRAME, loss=loss, **options)
    rows, offset = kept(FRAME, fit), options.get("offset")
    np.testing.assert_allclose(fit.predict(rows, offset), explicit.predict(rows, offset), atol=1e-7)
    np.testing.assert_allclose(fit.residuals, explicit.residuals, atol=1e-7)
    np.testing.assert_allclose(fit.stderr("HC0"), explicit.stderr("HC0")[1:3], rtol=1e-6)


@pytest.mark.parametrize("factors", ["worker", "year + worker", "worker + firm + year + team"])
def test_any_number_of_factors_with_a_threshold_that_follows_the_residuals(factors):
    assert_equals_indicators("y", FRAME, factors, loss=losses.huber())


def test_figures_equal_those_of_indicators(fit):
    explicit = jaxreg.fit(f"y ~ a + b + {INDICATORS}", FRAME)
    for name in ("r2", "adjusted_r2", "log_likelihood", "aic", "bic"):
        assert getattr(fit, name) == pytest.approx(getattr(explicit, name), rel=1e-9)
    np.testing.assert_allclose(fit.conf_int(), explicit.conf_int()[1:3], rtol=1e-9)
    assert fit.summary().facts["Absorbed levels"] == "80 of worker, 12 of firm, 6 of year"


def chain(n_workers):
    """Each worker links one firm to the next, and nothing else links them."""
    rng, worker = np.random.default_rng(0), np.repeat(np.arange(n_workers), 4)
    firm = worker + np.tile([0, 0, 1, 1], n_workers)
    a, b = rng.normal(size=(2, len(worker))) + firm / n_workers
    frame = pd.DataFrame({"worker": worker, "firm": firm, "a": a, "b": b})
    return frame.assign(y=a + np.sin(firm) + rng.normal(size=len(a)), k=1 + rng.poisson(np.exp(a / 2)))


@pytest.mark.parametrize("name", ["squared", "poisson"])
def test_barely_connected_factors_equal_indicators(name):
    target, loss = LOSSES[name]
    assert_equals_indicators(target, chain(100), "worker + firm", loss=loss)


def test_a_long_chain_is_solved_exactly_in_memory_that_follows_the_rows():
    frame = chain(20_000)
    tracemalloc.start()
    fit = jaxreg.fit("y ~ a + b | worker + firm", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(frame)
    # The graph is a tree, so each pair of a worker and a firm has a mean of its own.
    within = frame - frame.groupby(["worker", "firm"]).transform("mean")
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(within[["a", "b"]], within.y)[0], rtol=1e-9)
    np.testing.assert_allclose(frame.y - fit.predict(frame), fit.residuals, atol=1e-7)


def test_units_and_origins_change_nothing(counts):
    frame = FRAME.assign(a=FRAME.a * 1e-9, b=FRAME.b * 60 + 1.8e9, k=FRAME.k * 1e12)
    scaled = jaxreg.fit(counts.formula, frame, loss=losses.poisson)
    np.testing.assert_allclose(scaled.params * [1e-9, 60], counts.params, rtol=1e-7)


def test_frequencies_equal_repeated_rows():
    frame = FRAME.assign(n=FRAME.team % 3)
    formula, repeated = f"y ~ a + b | {FACTORS}", frame.loc[frame.index.repeat(frame.n)]
    first, second = jaxreg.fit(formula, frame, frequencies="n"), jaxreg.fit(formula, repeated)
    np.testing.assert_allclose(first.conf_int(), second.conf_int(), rtol=1e-8)
    np.testing.assert_allclose(first.stderr(groups="worker"), second.stderr(groups="worker"), rtol=1e-8)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.to_dict("list"),
        pl.DataFrame(FRAME.to_dict("list")),
        FRAME.assign(worker=FRAME.worker + 2**60, firm="f" + FRAME.firm.astype(str)),
        FRAME.assign(year=pd.to_datetime(FRAME.year.astype(str))),
        FRAME.astype({"worker": "int8", "firm": pd.CategoricalDtype(range(20, -1, -1))}),
    ],
    ids=["lists", "polars", "text", "dates", "unused"],
)
def test_any_labels_give_the_same_fit_and_survive_saving(fit, frame, tmp_path):
    other = jaxreg.fit(fit.formula, frame)
    other.save(tmp_path / "fit.json")
    for copy in (other, jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(other))):
        assert copy.absorbed == other.absorbed
        np.testing.assert_allclose(copy.predict(frame), fit.predict(FRAME), atol=1e-9)
        np.testing.assert_allclose(copy.conf_int(), fit.conf_int())


# fixest 0.14.2 (Bergé, 2018), with its defaults: se(model, vcov=...)["a"], for "hetero" and each clustering.
CLUSTERINGS = ["worker", "region", "team", ["worker", "firm"], ["team", "year"]]
FIXEST = [
    ("y ~ a + b | worker", {}, 0.571361046616,
     [0.05721238915, 0.05836737816, 0.05956681653, 0.05798242558, 0.05649889199, 0.03349760551]),
    (f"y ~ a + b | {FACTORS}", {}, 0.44717127012,
     [0.06143313632, 0.06360685413, 0.06994685801, 0.05673552657, 0.0647634133, 0.03160165801]),
    (f"y ~ a + b | {FACTORS}", {"weights": "w", "offset": "o"}, 0.460642671268,
     [0.06994897671, 0.0761361941, 0.05445393874, 0.06113004429, 0.06642376428, 0.02425992736]),
    ("y ~ a + b | worker + region^year", {}, 0.477047096424,
     [0.06034678512, 0.05867454576, 0.06774829081, 0.04946280731, 0.0611466498, 0.01652869927]),
    (f"k ~ a + b | {FACTORS}", {"loss": losses.poisson, "offset": "o"}, 0.505617614833,
     [0.05893461981, 0.05959510041, 0.07757276738, 0.0670584956, 0.06020561353, 0.0487104111]),
    ("z ~ a + b | worker + year", {"loss": losses.logistic}, 0.763717244343,
     [0.1621144713, 0.15515003, 0.1187643155, 0.2011728667, 0.150536266, 0.1913805824]),
]  # fmt: skip


@pytest.mark.parametrize(("formula", "options", "slope", "errors"), FIXEST)
def test_errors_match_fixest(formula, options, slope, errors):
    fit = jaxreg.fit(formula, FRAME, **options)
    assert fit["a"] == pytest.approx(slope, rel=1e-9)
    found = [fit.stderr("HC1"), *(fit.stderr(groups=groups) for groups in CLUSTERINGS)]
    np.testing.assert_allclose(np.array(found)[:, 0], errors, rtol=1e-7)


def short_panel(rng, n_units, n_periods, draw):
    """The slope is 1, and `x` follows the units' effects."""
    unit = np.repeat(np.arange(n_units), n_periods)
    effects = rng.normal(size=n_units)[unit] / 2
    x = rng.normal(size=len(unit)) + effects
    return {"unit": unit, "x": x, "y": draw(x + effects)}


def logit_panel(rng, n_units, n_periods):
    return short_panel(rng, n_units, n_periods, lambda linear: 1 * (linear > rng.logistic(size=len(linear))))


def test_two_periods_have_the_clustered_errors_of_first_differences(rng):
    data = short_panel(rng, 500, 2, rng.normal)
    dx, dy = (np.diff(data[name])[::2] for name in "xy")
    expected = jaxreg.fit(dx, dy, intercept=False).stderr("HC1")
    np.testing.assert_allclose(jaxreg.fit("y ~ x | unit", data).stderr(groups="unit"), expected, rtol=1e-3)


def test_a_two_period_logit_doubles_the_slope_and_has_no_intervals(rng):
    fit = jaxreg.fit("y ~ x | unit", logit_panel(rng, 3000, 2), loss=losses.logistic)
    assert fit["x"] == pytest.approx(2, abs=0.3)
    calls = [fit.conf_int, fit.p_values, lambda: fit.wald_test("x"), pickle.loads(pickle.dumps(fit)).conf_int]
    for call in [*calls, lambda: fit.conf_int(groups="unit"), lambda: fit.estimate(jnp.exp).conf_int()]:
        with pytest.raises(NoErrorsError, match="few rows to a level"):
            call()
    assert "low" not in fit.summary().table


def test_corrected_intervals_cover_where_the_usual_ones_do_not(rng):
    fits = [jaxreg.fit("y ~ x | unit", logit_panel(rng, 200, 10), loss=losses.logistic) for _ in range(60)]
    low, high = np.array([fit.conf_int()[0] for fit in fits]).T
    assert np.mean((low < 1) & (high > 1)) >= 0.9
    assert np.mean([abs(fit["x"] - 1) < 1.96 * fit.stderr()[0] for fit in fits]) < 0.7
    assert "centred on corrected" in " ".join(fits[0].summary().notes)
    np.testing.assert_allclose(fits[0].estimate(lambda params: params).conf_int(), fits[0].conf_int())


def test_poisson_intervals_cover_on_two_periods_of_overdispersed_counts(rng):
    def draw(linear):
        return rng.poisson(np.exp(linear) * rng.gamma(4, 1 / 4, len(linear)))

    fits = [
        jaxreg.fit("y ~ x | unit", short_panel(rng, 300, 2, draw), loss=losses.poisson) for _ in range(60)
    ]
    low, high = np.array([fit.conf_int()[0] for fit in fits]).T
    assert np.mean((low < 1) & (high > 1)) >= 0.88


def test_the_effects_add_up_to_the_predictions(fit):
    effects = sum(FRAME[name].map(levels) for name, levels in fit.absorbed.items())
    np.testing.assert_allclose(effects + FRAME[["a", "b"]] @ fit.params, fit.predict(FRAME), atol=1e-12)
    assert fit.absorbed["firm"][0] == fit.absorbed["year"][2000] == 0
    assert (0, 2000) in jaxreg.fit("y ~ a | region^year", FRAME).absorbed["region^year"]


def test_groups_of_zero_counts_are_dropped_and_reported(counts):
    is_zero = FRAME.groupby("worker").k.transform("sum") == 0
    np.testing.assert_array_equal(counts.dropped.rows, np.flatnonzero(is_zero))
    assert counts.dropped.levels == {"worker": FRAME.worker[is_zero].nunique()}
    assert counts.n_rows == (~is_zero).sum()
    with pytest.raises(ValueError, match=r"unseen level 38 in row 4.*fit\.dropped"):
        counts.predict(FRAME)


def separated_by_linear_programme(frame, factors):
    """The most rows that a direction of recession moves (Konis, 2007), for labels `z`."""
    moves = pd.get_dummies(frame[factors], columns=factors).to_numpy(float) * (
        2 * frame[["z"]].to_numpy() - 1
    )
    n, size = moves.shape
    limits = [(None, None)] * size + [(0, 1)] * n
    found = linprog(np.repeat([0, -1], [size, n]), np.hstack([-moves, np.eye(n)]), np.zeros(n), bounds=limits)
    return np.flatnonzero(found.x[size:] > 0.5)


def tangled(seed):
    """Three factors of few rows to a level, under weights of many sizes."""
    rng, n = np.random.default_rng(seed), 300
    worker = np.sort(rng.integers(n // 4, size=n))
    frame = pd.DataFrame({"worker": worker, "firm": worker // 3 + (rng.random(n) < 0.1)})
    frame = frame.assign(
        team=rng.integers(30, size=n), a=rng.normal(size=n), w=np.exp(3 * rng.normal(size=n))
    )
    return frame.assign(z=1 * (frame.a / 2 + 2 * rng.normal(size=30)[frame.team] > rng.logistic(size=n)))


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_rows_that_three_factors_separate_only_together_are_dropped(seed):
    frame = tangled(seed)
    fit = jaxreg.fit("z ~ a | worker + firm + team", frame, loss=losses.logistic, weights="w")
    expected = separated_by_linear_programme(frame, ["worker", "firm", "team"])
    np.testing.assert_array_equal(fit.dropped.rows, expected)
    assert np.isfinite(fit.predict(kept(frame, fit))).all()


def test_a_column_that_separates_is_named():
    frame = FRAME.assign(s=1 * ((FRAME.k == 0) & (FRAME.a > 0)))
    with pytest.raises(NoMinimumError, match="column 's'") as raised:
        jaxreg.fit("k ~ a + s | worker", frame, loss=losses.poisson)
    assert frame.s[raised.value.rows].all()
    with pytest.raises(NoMinimumError, match="every row"):
        jaxreg.fit("k ~ a | worker", FRAME.assign(k=0), loss=losses.poisson)


@pytest.mark.parametrize("name", ["squared", "poisson"])
def test_columns_that_the_effects_absorb_are_named(name):
    (target, loss), frame = LOSSES[name], FRAME.assign(s=FRAME.worker / 10 + FRAME.firm**2)
    with pytest.warns(RankWarning, match="absorb column 's'"):
        fit = jaxreg.fit(f"{target} ~ a + s | worker + firm", frame, loss=loss)
    without = jaxreg.fit(f"{target} ~ a | worker + firm", frame, loss=loss)
    np.testing.assert_allclose(fit.params, [without["a"], 0])
    np.testing.assert_allclose(fit.stderr(), [without.stderr()[0], np.nan], rtol=1e-6)
    with pytest.warns(RankWarning, match=r"'a' and 'I\(a \+ s\)' are linearly dependent"):
        jaxreg.fit(f"{target} ~ a + I(a + s) | worker + firm", frame, loss=loss)


def test_predict_refuses_unseen_levels_and_levels_that_no_rows_link(fit):
    with pytest.raises(ValueError, match="'firm' has the unseen level 99 in row 1"):
        fit.predict(FRAME[:2].assign(firm=[0, 99]))
    islands = FRAME.assign(firm=FRAME.firm + 100 * (FRAME.worker % 2))
    apart = jaxreg.fit("y ~ a | worker + firm", islands)
    assert np.isfinite(apart.predict({"a": [0, 0], "worker": [0, 1], "firm": [5, 105]})).all()
    with pytest.raises(ValueError, match="worker = 1 and firm = 5: no chain"):
        apart.predict({"a": [0], "worker": [1], "firm": [5]})


def test_missing_labels_are_refused_or_dropped():
    frame = FRAME.assign(firm=FRAME.firm.mask(FRAME.index == 3), a=FRAME.a.mask(FRAME.index == 5))
    formula, before = "y ~ a | worker + firm", frame.copy()
    with pytest.raises(ValueError, match="1 in 'a', 1 in 'firm'"):
        jaxreg.fit(formula, frame)
    fit, complete = jaxreg.fit(formula, frame, missing="drop"), jaxreg.fit(formula, frame.dropna())
    assert fit.dropped.rows.tolist() == [3, 5] and frame.equals(before)
    np.testing.assert_allclose(fit.stderr(groups=frame.team), complete.stderr(groups="team"))
    assert fit.score(frame, missing="drop") == pytest.approx(complete.score(frame.dropna()))


def test_a_dot_leaves_out_the_absorbed_columns():
    assert jaxreg.fit("y ~ . | worker", FRAME[["y", "a", "b", "worker"]]).names == ["a", "b"]


def test_effects_alone_are_the_levels_means():
    fit = jaxreg.fit("y ~ 1 | firm", FRAME)
    assert fit.absorbed["firm"] == pytest.approx(FRAME.groupby("firm").y.mean().to_dict())
    assert fit.summary().table["name"] == []


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a | worker", {"penalty": penalties.l2(1.0)}, "cannot be combined with penalty="),
        ("y ~ a | worker", {"loss": losses.absolute}, "has a kink"),
        ("y ~ a | worker", {"loss": lambda p, y: abs(p - y)}, "has a kink"),
        ("z ~ a | worker", {"loss": losses.firth}, "Firth"),
        ("k ~ a | worker", {"loss": losses.multinomial}, "one predictor"),
        ("y ~ a | worker[b]", {}, r"'worker\[b\]' is not a column"),
        ("y ~ a | worker | firm", {}, "one bar"),
        ("y ~ a | b", {}, "looks like measurements"),
        ("y ~ a | nowhere", {}, "missing column 'nowhere'"),
        ("k ~ a | k", {}, "on both sides"),
    ],
)
def test_what_cannot_be_absorbed_is_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(formula, FRAME, **options)


def test_other_entry_points_refuse_the_bar():
    calls = [jaxreg.bootstrap, jaxreg.compare, selection.cross_validate, selection.path]
    for call in [*calls, lambda formula, frame: jaxreg.fit_batches(formula, lambda: [frame])]:
        with pytest.raises(ValueError, match=r"Only jaxreg\.fit absorbs"):
            call("y ~ a | worker", FRAME)


def test_what_needs_the_effects_errors_is_refused(fit, counts):
    for call in (counts.effects, fit.influence, lambda: fit.predict_interval(FRAME)):
        with pytest.raises(NoErrorsError, match=r"[Aa]bsorbed effects"):
            call()
    with pytest.raises(ValueError, match="HC3 errors need exact leverages"):
        fit.stderr("HC3")
