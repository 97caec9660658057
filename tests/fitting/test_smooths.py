"""Smooths and random effects: against mgcv and nlme, and their properties."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.interpolate import CubicSpline

import jaxreg
from jaxreg import losses, penalties, selection
from jaxreg.features.natural import NaturalBasis
from jaxreg.objectives import reml

TERMS = "c + s(a, k=10) + s(b, by=g, k=10) + re(r)"


def rows(seed=0, n=400):
    rng = np.random.default_rng(seed)
    a, b, c = rng.random((3, n))
    g, r = rng.choice(["u", "v"], n), rng.integers(0, 20, n)
    linear = np.sin(6 * a) + np.where(g == "u", 2 * b**2, np.cos(5 * b)) + c / 2 + rng.normal(size=20)[r] / 2
    return pd.DataFrame({"a": a, "b": b, "c": c, "g": g, "r": r, "linear": linear}).assign(
        y=linear + rng.normal(size=n) / 2,
        z=(1.5 * linear - 1 > rng.logistic(size=n)).astype(int),
        k=rng.poisson(np.exp(linear)),
        p=rng.gamma(4, np.exp(linear) / 4),
    )


FRAME = rows()


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit(f"y ~ {TERMS}", FRAME)


def covered(ends, truth):
    return np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1]))


# mgcv 1.9-4: gam(y ~ c + g + s(a, k=10, bs="cr") + s(b, by=g, k=10, bs="cr") + s(r, bs="re"), method="REML").
# Each has sum(edf), then predict(fit, frame[1:4, ], se.fit=TRUE), and the share of those errors allowed.
# For gamma, mgcv takes the dispersion from the likelihood, and counts edf by expected curvatures.
MGCV = {
    "y": (
        losses.squared,
        35.132,
        [-0.26292, 3.66742, 0.12137, -0.20254],
        [0.1443, 0.1707, 0.1571, 0.2034],
        1e-3,
    ),
    "z": (
        losses.logistic,
        26.4963,
        [-1.30909, 4.01371, 0.03133, -0.68398],
        [0.5563, 0.7669, 0.6398, 0.8061],
        1e-3,
    ),
    "k": (
        losses.poisson,
        34.1682,
        [-0.39565, 3.68841, 0.20077, 0.02596],
        [0.2219, 0.1163, 0.1972, 0.2694],
        1e-3,
    ),
    "p": (
        losses.gamma,
        35.8981,
        [-0.52842, 3.33667, 0.36321, -0.10654],
        [0.1341, 0.1585, 0.1456, 0.189],
        0.02,
    ),
}


@pytest.mark.parametrize("target", MGCV)
def test_curves_and_degrees_of_freedom_match_mgcv(target):
    loss, edf, linear, errors, share = MGCV[target]
    found = jaxreg.fit(f"{target} ~ {TERMS}", FRAME, loss=loss)
    assert found.converged
    assert found.edf == pytest.approx(edf, abs=10 * share)
    assert np.all(abs(found.predict(FRAME[:4], scale="linear") - linear) < share * np.array(errors))
    ends = found.predict_interval(FRAME[:4], "classical", mean=True)
    ends = ends if loss.is_squared else loss.family.link(ends)
    # Ours allow for the strengths having been learned.
    ratios = np.diff(ends)[:, 0] / (2 * 1.96) / errors
    assert np.all((ratios > 0.98) & (ratios < 1.25))


def test_a_random_intercept_matches_nlme():
    """lme(y ~ c, random = ~1 | r): fixef, VarCorr and ranef."""
    found = jaxreg.fit("y ~ c + re(r)", FRAME)
    np.testing.assert_allclose([found["intercept"], found["c"]], [0.2551270, 0.3691167], atol=1e-5)
    assert found.smooths["re(r)"].deviation == pytest.approx(0.5645635, abs=1e-5)
    np.testing.assert_allclose(found["r"][:3], [0.004439034, 0.650217197, -0.151292898], atol=1e-5)


def test_the_basis_is_that_of_natural_splines_with_their_roughness(rng):
    x = rng.lognormal(size=200)
    basis, coef = NaturalBasis.of(x, None, 8), rng.normal(size=7)
    curve, grid = CubicSpline(basis.knots, coef @ basis(basis.knots), bc_type="natural"), np.sort(x)
    np.testing.assert_allclose(coef @ basis(grid), curve(grid), atol=1e-10)
    np.testing.assert_allclose(np.cov(basis(x), bias=True), np.eye(7), atol=1e-7)
    fine = np.linspace(x.min(), x.max(), 400_001)
    bends = CubicSpline(basis.knots, basis(basis.knots).T, bc_type="natural")(fine, 2)
    products = bends.T @ bends
    sizes = np.sqrt(np.maximum(basis.roughness, 1))
    expected = np.diag(basis.roughness / sizes**2)
    np.testing.assert_allclose(products / products[1, 1] / np.outer(sizes, sizes), expected, atol=1e-4)
    beyond = x.max() + np.array([1.0, 50.0])
    np.testing.assert_allclose(coef @ basis(beyond), curve(x.max()) + curve(x.max(), 1) * [1, 50])


@pytest.mark.slow
def test_the_strengths_maximise_the_laplace_marginal_likelihood():
    """Its slope in the log strength is zero, by autodiff through Newton's steps on the whole objective."""
    found = jaxreg.fit("z ~ s(a, k=6)", FRAME, loss=losses.probit)
    x, y = np.column_stack([np.ones(len(FRAME)), found.encoder(FRAME)]), FRAME.z.to_numpy(float)
    ridge = found.problem.user_penalty.curvature * len(FRAME)

    def criterion(log_factor):
        def objective(params):
            total = -jax.scipy.stats.norm.logcdf((2 * y - 1) * (x @ params)).sum()
            return total + jnp.exp(log_factor) * ridge @ params**2 / 2

        start = jnp.array(found.params)
        params = start - jnp.linalg.solve(jax.hessian(objective)(start), jax.grad(objective)(start))
        occam = jnp.linalg.slogdet(jax.hessian(objective)(params))[1] - np.count_nonzero(ridge) * log_factor
        return objective(params) + occam / 2

    with jax.enable_x64(True):
        slopes = [float(slope) for slope in jax.jit(jax.vmap(jax.jacfwd(criterion)))(np.array([0, 0.1]))]
    assert abs(slopes[0]) < 1e-4 < 0.05 < slopes[1]


@pytest.mark.parametrize("residual_dof", [None, 30.0])
def test_the_criterions_derivatives_match_its_differences(rng, residual_dof):
    x, roughness = rng.normal(size=(30, 6)), np.array([[0, 1, 3, 0, 0, 0], [0, 0, 0, 1, 2, 9.0]])
    point, gradient, tilt = rng.normal(size=(3, 6))
    model = reml.WorkingModel(point, gradient, x.T @ x, roughness, 2.0, residual_dof, tilt)

    def both(at):
        found = reml.posterior(model, at)
        return np.append(found.value, reml.derivatives(model, found)[0])

    at = np.array([1.0, 2.0])
    differences = np.array([both(at + step) - both(at - step) for step in 1e-5 * np.eye(2)]) / 2e-5
    expected = np.column_stack(reml.derivatives(model, reml.posterior(model, at)))
    np.testing.assert_allclose(differences, expected, atol=1e-7)


def test_a_users_loss_learns_the_same_whatever_its_scale(fit):
    own = jaxreg.fit(f"y ~ {TERMS}", FRAME, loss=lambda p, y: 1000 * (p - y) ** 2)
    assert own.edf == pytest.approx(fit.edf, abs=1e-3)
    np.testing.assert_allclose(own.predict(FRAME), fit.predict(FRAME), atol=1e-4)


def test_units_frames_and_the_scale_of_weights_do_not_matter(fit):
    moved = pl.DataFrame(FRAME.assign(a=FRAME.a * 1e6 + 1.7e9, y=FRAME.y * 1e-9).to_dict("list"))
    other = jaxreg.fit(f"y ~ {TERMS}", moved, weights=np.full(len(FRAME), 1e4))
    np.testing.assert_allclose(other.predict(moved) * 1e9, fit.predict(FRAME), atol=1e-6)


@pytest.mark.parametrize(("target", "loss"), [("y", losses.squared), ("z", losses.logistic)])
def test_frequencies_equal_repeated_rows(target, loss):
    counts = np.arange(len(FRAME)) % 3
    counted = jaxreg.fit(f"{target} ~ {TERMS}", FRAME, loss=loss, frequencies=counts)
    repeated = jaxreg.fit(f"{target} ~ {TERMS}", FRAME.loc[FRAME.index.repeat(counts)], loss=loss)
    assert counted.aic == pytest.approx(repeated.aic, abs=1e-4)
    np.testing.assert_allclose(counted.predict_interval(FRAME), repeated.predict_interval(FRAME), atol=1e-4)


def test_the_summary_says_when_the_knots_hold_a_curve_back():
    frame = FRAME.assign(y=np.sin(50 * FRAME.a) + FRAME.c / 9)
    few, enough = (jaxreg.fit(f"y ~ s(a, k={k})", frame).summary() for k in (20, 100))
    assert "Raise k" in " ".join(few.notes) and not enough.notes


def test_a_straight_truth_gets_a_line(rng):
    noise = np.resize([1.0, -1.0], 200)
    line = {"x": np.arange(200), "y": np.arange(200) / 9 + noise}
    smooth, straight = jaxreg.fit("y ~ s(x)", line), jaxreg.fit("y ~ x", line)
    assert smooth.edf == pytest.approx(straight.edf, abs=1e-3)
    assert smooth.aic == pytest.approx(straight.aic, abs=1e-2)


def test_the_summary_and_criteria_count_effective_degrees_of_freedom(fit):
    assert fit.edf == pytest.approx(3 + sum(term.edf for term in fit.smooths.values()))
    assert fit.edf == pytest.approx(fit.influence().leverage.sum())
    assert fit.aic == pytest.approx(2 * fit.edf - 2 * fit.log_likelihood)
    summary = fit.summary()
    assert summary.table["name"] == ["intercept", "c", "g[T.v]"]
    assert summary.facts["s(a, k=10)"] == "edf 6.33 of 9"


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        ("y", losses.squared),
        pytest.param("z", losses.logistic, marks=pytest.mark.slow),
        pytest.param("k", losses.poisson, marks=pytest.mark.slow),
    ],
)
def test_bands_cover_on_average_across_the_curve(target, loss):
    shares = []
    for seed in range(40):
        frame = rows(seed, 300)
        found, wave = jaxreg.fit(f"{target} ~ {TERMS}", frame, loss=loss), np.sin(6 * frame.a)
        slope, level = (1.5, -1) if target == "z" else (1, 0)
        of_mean = covered(found.predict_interval(frame, mean=True), loss.mean(slope * frame.linear + level))
        shares.append(
            [of_mean, covered(found.smooth_at("a", frame).conf_int(), slope * (wave - wave.mean()))]
        )
    assert np.all((np.mean(shares, axis=0) > 0.93) & (np.mean(shares, axis=0) < 0.99))


@pytest.mark.parametrize(("n_levels", "deviation"), [(2, 100), (4, 3), (8, 3)])
def test_few_levels_give_the_t_intervals_of_their_means(rng, n_levels, deviation):
    """In a balanced design those are exact."""
    g = np.repeat(np.arange(n_levels), 400 // n_levels)
    frame = pd.DataFrame({"g": g, "y": deviation * np.sin(g + 1) + rng.normal(size=400)})
    found, of_means = jaxreg.fit("y ~ re(g)", frame), jaxreg.fit("y ~ 1", frame.groupby("g").mean())
    np.testing.assert_allclose(found.conf_int()[0], of_means.conf_int()[0], rtol=1e-3)
    # A level's own mean rests on its many rows.
    width = np.ptp(found.predict_interval(frame[:1], mean=True))
    assert width == pytest.approx(2 * 1.966 * np.sqrt(n_levels / 400), rel=0.1)
    assert found.wald_test("re(g)").p_value < 1e-5


def test_errors_clustered_by_the_levels_give_intervals_for_what_varies_between_them():
    found = jaxreg.fit("y ~ c + I(r % 2) + re(r)", FRAME)
    ratios = np.diff(found.conf_int(groups="r")[:3]) / np.diff(found.conf_int()[:3])
    assert np.all((ratios > 0.8) & (ratios < 1.3))


@pytest.mark.slow
def test_intervals_are_corrected_where_few_rows_to_a_level_bias_the_slopes(rng):
    g, slopes, centers = np.repeat(np.arange(100), 4), [], []
    for _ in range(25):
        x = rng.normal(size=400)
        z = x + 2 * rng.normal(size=100)[g] > rng.logistic(size=400)
        found = jaxreg.fit("z ~ x + re(g)", {"z": z, "x": x, "g": g}, loss=losses.logistic)
        slopes.append(found["x"])
        centers.append(found.conf_int()[1].mean())
    assert abs(np.mean(centers) - 1) < 0.08 < 0.12 < 1 - np.mean(slopes)
    assert f"x = {centers[-1]:.6g}." in " ".join(str(found.summary()).split())


def labels_in_levels(rng, n_levels, size):
    g = np.repeat(np.arange(n_levels), size)
    x = rng.normal(size=len(g))
    return {"z": x - 1 + 1.5 * rng.normal(size=n_levels)[g] > rng.logistic(size=len(g)), "x": x, "g": g}


@pytest.mark.parametrize("formula", ["z ~ x + re(g)", "z ~ x + re(g):x"])
def test_many_pairs_of_labels_have_no_intervals(rng, formula):
    frame = labels_in_levels(rng, 60, 2)
    found = jaxreg.fit(formula, frame, loss=losses.logistic)
    for one in (found, pickle.loads(pickle.dumps(found))):
        assert np.isfinite(one.stderr()).all() and "low" not in one.summary().table
        for ask in (one.conf_int, one.p_values, partial(one.predict_interval, frame)):
            with pytest.raises(jaxreg.NoErrorsError, match="so few labels to a level"):
                ask()


def test_a_share_counts_as_many_labels_as_it_has_trials(rng):
    frame = {"g": np.arange(60), "share": rng.binomial(20, rng.beta(3, 3, 60)) / 20}
    found = jaxreg.fit("share ~ re(g)", frame, loss=losses.binomial, weights=np.full(60, 20))
    low, high = found.conf_int()[0]
    # The logit of that beta distribution has a mean of 0 and a deviation of 0.89.
    assert low < 0 < high and 0.65 < found.smooths["re(g)"].deviation < 1.1


def test_predictions_and_parameters_share_their_corrected_centres(rng):
    found = jaxreg.fit("z ~ x + re(g)", labels_in_levels(rng, 60, 5), loss=losses.logistic)
    centers = found.conf_int().mean(axis=1)
    assert abs(centers[0] - found.intercept) > found.stderr()[0] / 5
    ends = losses.logistic.family.link(found.predict_interval({"x": [2], "g": [0]}))
    assert ends.mean() == pytest.approx(centers[:3] @ [1, 2, 1])


def test_the_test_of_a_smooth_keeps_its_size_and_finds_a_weak_curve(rng):
    x, noises = rng.random(200), rng.normal(size=(60, 200))
    size, power = (
        np.mean(
            [jaxreg.fit("y ~ s(x)", {"x": x, "y": mean + e}).wald_test("s(x)").p_value < 0.05 for e in noises]
        )
        for mean in (0, 0.4 * np.sin(5 * x))
    )
    assert size < 0.1 and power > 0.7


def test_a_smooth_goes_by_its_name_its_terms_or_its_columns(fit):
    both = [name for name in fit.smooths if name.startswith("s(b")]
    np.testing.assert_array_equal(fit["s(b,by=g,k=10)"], np.concatenate([fit[name] for name in both]))
    assert fit.wald_test("b") == fit.wald_test("s(b, by=g, k=10)") == fit.wald_test(both)
    assert [fit.wald_test(name).dof for name in both] == [3, 5]


def test_columns_that_are_kept_for_many_passes_are_the_same_rows():
    frame = rows(n=80_000)
    found = jaxreg.fit("z ~ s(a) + s(b, by=g)", frame, loss=losses.logistic)
    np.testing.assert_allclose(found.effects().params, found.effects(frame).params)


def test_a_race_of_solvers_does_not_start_at_the_finish():
    race = jaxreg.compare(
        "z ~ s(a)", FRAME, loss=losses.logistic, solvers={"newton": jaxreg.solvers.Newton()}
    )
    assert len(race.fits["newton"].history.values) > 3


def test_a_new_level_has_no_effect_and_the_spread_of_the_levels(rng):
    shares = []
    for _ in range(60):
        g, x = np.repeat(np.arange(212), 10), rng.normal(size=2120)
        y = x + rng.normal(size=212)[g] + 2 * x * rng.normal(size=212)[g] + rng.normal(size=2120) / 3
        frame = pd.DataFrame({"g": g, "x": x, "y": y})
        found, new = jaxreg.fit("y ~ x + re(g) + re(g):x", frame[:120]), frame[120::10]
        shares.append(covered(found.predict_interval(new), new.y))
    np.testing.assert_allclose(found.predict(new), found["intercept"] + found["x"] * new.x)
    assert 0.93 < np.mean(shares) < 0.98


@pytest.mark.parametrize(("keyword", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_a_monotone_smooth_never_turns_and_fits_a_step_better(rng, keyword, sign):
    x, grid = rng.random(300), np.linspace(-0.5, 1.5, 2001)
    truth = sign * np.tanh(30 * (x - 0.5))
    frame = {"x": x, "y": truth + rng.normal(size=300) / 2}
    free, held = (jaxreg.fit(f"y ~ s(x{more})", frame) for more in ("", f", {keyword}=True"))
    assert np.min(sign * np.diff(free.predict(grid))) < -1e-4
    assert np.min(sign * np.diff(held.predict(grid))) > -1e-12
    assert held.converged and held.edf < free.edf
    assert held.score(x, truth) < free.score(x, truth)


@pytest.mark.parametrize("seed", range(4))
def test_an_increasing_smooth_of_falling_targets_is_flat(seed):
    frame = rows(seed).eval("y = y - 9 * c")
    found = jaxreg.fit("y ~ s(c, increasing=True)", frame)
    assert found.converged and found.edf == pytest.approx(1)
    np.testing.assert_allclose(found.predict(frame), frame.y.mean())


def test_saved_and_pickled_fits_are_whole(fit, tmp_path):
    new = FRAME[:5].assign(a=[-1, 0.2, 0.5, 0.7, 3], r=[0, 1, 2, 3, 99])
    fit.save(tmp_path / "fit.json")
    for kept in (jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_array_equal(kept.predict_interval(new), fit.predict_interval(new))
        np.testing.assert_array_equal(kept.smooth_at("a", new).stderr(), fit.smooth_at("a", new).stderr())
        assert (kept.edf, kept.smooths, str(kept.summary())) == (fit.edf, fit.smooths, str(fit.summary()))


def test_dates_are_smoothed_as_days():
    days = np.round(FRAME.a * 900)
    dated = FRAME.assign(t=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), days=days)
    by_date, by_number = jaxreg.fit("y ~ s(t)", dated), jaxreg.fit("y ~ s(days)", dated)
    np.testing.assert_allclose(by_date.predict(dated), by_number.predict(dated), atol=1e-8)
    np.testing.assert_allclose(by_date.effects().params, by_number.effects().params)
    lines = [found.plot(matplotlib.figure.Figure().subplots()).lines[-1] for found in (by_date, by_number)]
    np.testing.assert_allclose(lines[0].get_ydata(), lines[1].get_ydata(), atol=1e-8)
    assert by_date.predict({"t": ["2020-01-11"]}) == pytest.approx(by_number.predict([10]))


def test_effects_are_the_slopes_of_the_curves():
    found = jaxreg.fit("y ~ s(log(a), by=g) + re(r)", FRAME)
    above, below = (found.predict(FRAME.assign(a=FRAME.a + step)).mean() for step in (1e-8, -1e-8))
    assert found.effects().names == ["g[T.v]", "a"]
    assert found.effects()["a"] == pytest.approx((above - below) / 2e-8, rel=1e-5)


@pytest.mark.parametrize("formula", ["y ~ re(r)", "y ~ s(a) + re(r)"])
def test_each_fold_learns_its_own_strengths_even_without_some_levels(formula):
    folds = [
        (np.flatnonzero(held != (FRAME.r < 10)), np.flatnonzero(held == (FRAME.r < 10))) for held in (0, 1)
    ]
    scores = [jaxreg.fit(formula, FRAME.iloc[train]).score(FRAME.iloc[test]) for train, test in folds]
    assert selection.cross_validate(formula, FRAME, folds=folds).mean == pytest.approx(np.mean(scores), 1e-5)


def test_the_plot_has_a_panel_for_each_term_with_its_band(fit):
    axes = fit.plot_smooths(matplotlib.figure.Figure().subplots(1, 3))
    assert [ax.get_ylabel() for ax in axes] == ["s(a, k=10)", "re(r)", "s(b, by=g, k=10)"]
    grid, values = axes[0].lines[0].get_data()
    curve, band = fit.smooth_at("a", grid), axes[0].collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(values, curve.params)
    np.testing.assert_allclose([band.min(), band.max()], [curve.conf_int().min(), curve.conf_int().max()])
    assert [text.get_text() for text in axes[2].get_legend().texts] == ["g[u], edf 2.9", "g[v], edf 4.8"]


def test_classes_that_a_curve_separates_draw_a_warning():
    with pytest.warns(jaxreg.ConvergenceWarning, match="separate the classes"):
        jaxreg.fit("I(abs(a - 0.5) > 0.2) ~ s(a)", FRAME, loss=losses.logistic)


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ s(a, b)", {}, "s takes one column"),
        ("y ~ s(a, k=2)", {}, "k must be a whole number"),
        ("y ~ s(a, increasing=True, decreasing=True)", {}, "not both"),
        ("y ~ s(g)", {}, "'g' must hold numbers"),
        ("y ~ s(I(0 * a))", {}, "needs values that vary"),
        ("y ~ s(log(z))", {}, "not finite in row 0"),
        ("y ~ s(a):s(b)", {}, "crosses two smooths"),
        ("y ~ s(a, k=200, by=C(r))", {}, "up to 3,000 columns"),
        ("y ~ s(a)", {"loss": losses.absolute}, "a loss that has curvature"),
        ("y ~ s(a)", {"penalty": penalties.l1(0.1)}, "penalty="),
        ("y ~ re(r)", {"bounds": (0, 1)}, "bounds="),
        ("z ~ s(a)", {"loss": losses.firth}, "firth"),
        ("y ~ a + (1 | r)", {}, r"as re\(g\)"),
        ("y ~ re(z/r)", {}, "arithmetic on the labels"),
        ("y ~ re(z*r*k)", {}, "arithmetic on the labels"),
        ("y ~ re(z:r)", {}, "a label for each pair"),
        ("y ~ re(a)", {}, "a level for each row"),
        ("p ~ re(a)", {"loss": losses.gamma}, "a level for each row"),
        ("y ~ s(a) | r", {}, "Absorbed effects cannot be combined"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(formula, keywords, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(formula, FRAME, **keywords)


def test_a_known_level_of_another_type_does_not_pass_for_a_new_one():
    as_text = FRAME.assign(r=FRAME.r.astype(str))
    for fitted, other in [(FRAME, as_text), (as_text, FRAME), (as_text, FRAME.assign(r=1.0 * FRAME.r))]:
        found = jaxreg.fit("y ~ re(r)", fitted)
        with pytest.raises(ValueError, match="the type that it had at the fit"):
            found.predict(other)
        assert found.predict({"r": ["new"]}) == found.predict({"r": [99]}) == found.intercept


def test_calls_that_would_ignore_the_learned_penalty_are_refused(fit):
    calls = [
        fit.anova,
        lambda: jaxreg.bootstrap(fit.formula, FRAME),
        lambda: selection.path(fit.formula, FRAME),
    ]
    for call in [*calls, lambda: jaxreg.fit_batches(fit.formula, lambda: [FRAME])]:
        with pytest.raises(ValueError, match="random effects"):
            call()
