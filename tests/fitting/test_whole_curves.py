"""Curves with known errors, bands, missing values and constraints, and their figures and files."""

import json
import pickle
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxreg
from jaxreg import constraints, fit_curve, losses

X = np.linspace(0, 4, 40)
SIGMA = 0.03 + 0.02 * X
Y = 2.5 * np.exp(-1.3 * X) + 2 * SIGMA * np.random.default_rng(0).standard_normal(len(X))
NEW = np.linspace(-0.2, 5, 40)


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x)


def line(p, x):
    return p[0] + p[1] * x


def by_scipy(**options):
    """The parameters, their covariance, and the standard errors of the curve at `NEW`."""
    tight = {"xtol": 1e-14, "ftol": 1e-14}
    p, covariance = optimize.curve_fit(lambda x, a, b: a * np.exp(-b * x), X, Y, [1, 1], **tight, **options)
    gradients = np.exp(-p[1] * NEW) * np.array([np.ones_like(NEW), -p[0] * NEW])
    return p, covariance, np.sqrt(np.sum(gradients * (covariance @ gradients), axis=0))


def half_widths(ends):
    return (ends[..., 1] - ends[..., 0]) / 2


@pytest.mark.parametrize("sigma", [SIGMA, 0.1])
def test_known_errors_are_not_rescaled(sigma):
    found, sigmas = fit_curve(decay, X, Y, [1, 1], sigma=sigma), sigma + 0 * X
    params, covariance, errors = by_scipy(sigma=sigmas, absolute_sigma=True)
    z = stats.norm.ppf(0.975)
    assert_allclose(found.params, params, rtol=1e-7)
    assert_allclose(found.covariance(), covariance, rtol=1e-6)
    assert_allclose(half_widths(found.conf_int()), z * found.stderr())
    assert_allclose(half_widths(found.predict_interval(NEW, mean=True)), z * errors, rtol=1e-6)
    assert_allclose(half_widths(found.predict_interval(NEW, sigma=0.3)), z * np.hypot(errors, 0.3), rtol=1e-6)
    typical = np.sqrt(np.mean(sigmas**2))
    assert_allclose(half_widths(found.predict_interval(NEW)), z * np.hypot(errors, typical), rtol=1e-6)
    density = stats.norm.logpdf(found.residuals, scale=sigmas).sum()
    assert found.summary().facts["Log-likelihood"].startswith(f"{density:.2f},")


def test_the_summary_tests_sigma_against_the_residuals():
    low, right = (fit_curve(decay, X, Y, [1, 1], sigma=factor * SIGMA) for factor in (1, 2))
    squares = np.sum((low.residuals / SIGMA) ** 2)
    assert low.summary().facts["Chi-squared"].startswith(f"{squares:.5g} on 38 ")
    assert "sigma is too small" in low.summary().notes[0] and not right.summary().notes
    assert_allclose(low.stderr("sandwich"), right.stderr("sandwich"), rtol=1e-7)


def test_known_errors_need_no_spare_rows():
    found = fit_curve(line, [0, 1], [1, 3], [0, 0], sigma=[0.3, 0.4])
    assert_allclose(found.stderr(), [0.3, 0.5])
    assert "Chi-squared" in found.summary().facts


@pytest.mark.slow
def test_known_errors_and_gaps_under_a_trace():
    targets, sigmas = np.array([Y, Y, Y]), np.array([SIGMA, SIGMA, -SIGMA])
    targets[1, 3] = np.nan

    def fitted(y, sigma):
        return fit_curve(decay, X, y, [1, 1], sigma=sigma, missing="drop")

    with jax.enable_x64(True):
        traced = jax.vmap(fitted)(targets, sigmas)
    assert traced.converged.tolist() == [True, True, False]
    for member in (0, 1):
        assert_allclose(traced.stderr()[member], fitted(targets[member], SIGMA).stderr(), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": X}, "sigma must be above zero, but row 0 has 0"),
        ({"sigma": np.where(X[5] == X, np.nan, 1)}, "row 5 has nan"),
        ({"sigma": np.eye(len(X))}, r"sigma has shape \(40, 40\)"),
        ({"sigma": 1, "weights": X}, "without weights"),
        ({"sigma": 1, "loss": losses.huber()}, "squared loss"),
        ({"missing": "skip"}, "'raise' or 'drop'"),
        ({"weights": np.nan * X, "missing": "drop"}, "Every row has a missing value: 40 in 'weights'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_curve(decay, X, Y, [1, 1], **options)


def test_bands_follow_the_delta_method():
    found, (_, _, errors) = fit_curve(decay, X, Y, [1, 1]), by_scipy()
    t, noise = stats.t.ppf(0.95, 38), np.sqrt(np.sum(found.residuals**2) / 38)
    of_mean, of_target = (found.predict_interval(NEW, level=0.9, mean=mean) for mean in (True, False))
    assert_allclose(of_mean.mean(axis=1), found.predict(NEW))
    assert_allclose(half_widths(of_mean), t * errors, rtol=1e-6)
    assert_allclose(half_widths(of_target), t * np.hypot(errors, noise), rtol=1e-6)
    assert_allclose(found.predict_interval(NEW.reshape(8, 5), level=0.9), of_target.reshape(8, 5, 2))
    with pytest.raises(ValueError, match="fitted with sigma"):
        found.predict_interval(NEW, sigma=1)


@pytest.mark.parametrize("options", [{"loss": losses.poisson}, {"weights": 1 + X}])
def test_bands_of_a_line_are_those_of_a_linear_fit(options, rng):
    counts = rng.poisson(np.exp(1 + X / 2))
    curve, linear = fit_curve(line, X, counts, [0, 0], **options), jaxreg.fit(X, counts, **options)
    # The default sandwich's degrees of freedom depend on the centring, so these take another kind.
    for choice in ({"mean": True}, {}, {"weights": 2.0}):
        ours, theirs = (fit.predict_interval(NEW, "HC1", **choice) for fit in (curve, linear))
        assert_allclose(ours, theirs, rtol=1e-6)


def test_a_band_needs_no_identified_parameters():
    with pytest.warns(jaxreg.RankWarning):
        product = fit_curve(lambda p, x: p[0] * p[2] * jnp.exp(-p[1] * x), X, Y, [1, 1, 2])
    expected = fit_curve(decay, X, Y, [1, 1]).predict_interval(NEW)
    assert_allclose(product.predict_interval(NEW), expected, atol=1e-6)


def test_dropping_rows_gives_the_fit_of_the_rest():
    frame = pd.DataFrame({"time": X, "y": Y, "sigma": SIGMA})
    frame.loc[[0, 9], "time"], frame.loc[[9, 20], "y"], frame.loc[33, "sigma"] = np.nan, np.nan, np.nan
    before = frame.copy()

    def fitted(rows, **options):
        model = lambda p, x: decay(p, x["time"])  # noqa: E731
        return fit_curve(model, rows[["time"]], rows["y"], [1, 1], sigma=rows["sigma"], **options)

    found, expected = fitted(frame, missing="drop"), fitted(frame.dropna())
    assert_allclose(found.conf_int(), expected.conf_int(), rtol=1e-7)
    assert found.summary().facts == expected.summary().facts
    assert found.dropped.rows.tolist() == np.flatnonzero(np.isnan(found.residuals)).tolist() == [0, 9, 20, 33]
    assert found.dropped.counts == {"x['time']": 2, "y": 2, "sigma": 1}
    assert "Dropped 4 rows" in found.message and "Dropped 4 rows" in found.summary().notes[0]
    assert frame.equals(before)


def test_gaps_may_be_none_or_masked():
    expected = fit_curve(decay, X[2:], Y[2:], [1, 1])
    for x, y in [([None, *X[1:]], [1, None, *Y[2:]]), (np.ma.masked_less(X, X[2]), Y)]:
        found = fit_curve(decay, x, y, [1, 1], missing="drop")
        assert_allclose(found.conf_int(), expected.conf_int(), rtol=1e-7)
    with pytest.raises(ValueError, match=r'row 1\. Fill it, or pass missing="drop"'):
        fit_curve(decay, X, [1, None, *Y[2:]], [1, 1])


def test_a_missing_target_leaves_its_input_to_the_model():
    totals = np.column_stack([2 * np.cumsum(X), -np.cumsum(X)])
    totals[3, 0] = totals[7] = np.nan
    found = fit_curve(lambda p, x: jnp.outer(jnp.cumsum(x), p), X, totals, [0, 0], missing="drop")
    assert_allclose(found.params, [2, -1])
    assert found.n_rows == 77 and found.dropped.rows.tolist() == [3, 7]


def drawn(curve, **options):
    ax = curve.plot(Figure().subplots(), **options)
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    return ax, lines["fit"].T, [band for band in ax.collections if band.get_label().startswith("9")]


def test_the_plot_shows_the_curve_and_its_bands():
    found = fit_curve(decay, X, Y, [1, 1])
    _, (places, heights), bands = drawn(found, level=0.9)
    assert len(places) > len(X)
    assert_allclose(heights, found.predict(places))
    for band, mean in zip(bands, (False, True), strict=True):
        ends = found.predict_interval(places, level=0.9, mean=mean)
        assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), np.unique(ends))
    assert not drawn(fit_curve(decay, X, Y, [1, 1], bounds=(None, 2)))[2]


def test_a_model_that_is_not_row_by_row_is_drawn_on_its_rows():
    found = fit_curve(lambda a, x: a * jnp.cumsum(x), X, np.cumsum(X) + Y, 1.0)
    assert_allclose(drawn(found)[1], [X, found.predict(X)])


def test_several_inputs_are_drawn_along_one_or_against_the_fit():
    x = {"time": X, "shift": np.cos(7 * X)}
    found = fit_curve(lambda p, x: decay(p, x["time"]) + x["shift"], x, Y + x["shift"], [1, 1])
    assert drawn(found)[0].get_xlabel() == "fitted value"
    ax, (places, heights), _ = drawn(found, along="time")
    median = np.sort(x["shift"])[19]
    assert_allclose(heights, found.params[0] * np.exp(-found.params[1] * places) + median)
    assert_allclose(ax.lines[0].get_ydata(), Y + median)
    with pytest.raises(ValueError, match="'shift' and 'time'"):
        drawn(found, along="dose")


class Shape(NamedTuple):
    height: float
    rate: float


def nested(p, x):
    return p["shape"].height * jnp.exp(-p["shape"].rate * x["time"]) + p["levels"][x["group"]]


@pytest.fixture(scope="module")
def original():
    x, start = {"time": X, "group": np.arange(len(X)) % 2}, {"shape": Shape(1, 1), "levels": [0, 0]}
    y = np.where(X[4] == X, np.nan, Y)
    return fit_curve(nested, x, y, start, sigma=SIGMA, fixed=["levels[0]"], missing="drop")


@pytest.fixture
def path(original, tmp_path):
    original.stderr("HC3")
    original.save(tmp_path / "curve.json")
    return tmp_path / "curve.json"


def test_a_loaded_curve_says_what_the_fitted_one_did(original, path):
    loaded, new = jaxreg.load(path, model=nested), {"time": NEW, "group": np.ones(len(NEW), int)}
    loaded.save(path)
    for twin in (loaded, jaxreg.load(path, model=nested)):
        assert isinstance(twin, jaxreg.CurveFit) and repr(twin) == repr(original)
        assert twin.params["shape"].rate == original.params["shape"].rate
        assert_array_equal(twin.predict(new), original.predict(new))
        assert_allclose(twin.predict_interval(new), original.predict_interval(new), rtol=1e-12)
        assert all(str(twin.summary(kind)) == str(original.summary(kind)) for kind in (None, "HC3"))
        assert twin.dropped.rows.tolist() == [4]
    for needs_rows in (lambda: loaded.residuals, loaded.plot, lambda: loaded.stderr("HC0")):
        with pytest.raises(ValueError, match="rows"):
            needs_rows()


def test_only_the_fitted_model_loads(path):
    def same_at_the_fit(p, x):
        return nested(p, x) + p["levels"][0]

    for model, message in [
        (None, "model=\\.\\.\\."),
        (decay, "fails on the saved parameters"),
        (lambda p, x: 1.001 * nested(p, x), "does not give the values"),
        (same_at_the_fit, "does not give the values"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxreg.load(path, model=model)


@pytest.mark.parametrize(
    "damage", [{"free": [7]}, {"free": [0]}, {"params": {"array": [1]}}, {"linearized": None}, {"r2": "high"}]
)
def test_a_damaged_curve_is_refused(path, damage):
    record = json.loads(path.read_text())
    assert (record["version"], record["kind"]) == (2, "curve")
    path.write_text(json.dumps(record | damage))
    with pytest.raises(ValueError, match="not a valid saved fit"):
        jaxreg.load(path, model=nested)


def test_a_failed_save_leaves_the_old_file(path):
    before = path.read_bytes()
    found = fit_curve(lambda p, x: decay([p["a"], p["b"]], x), X, Y, OrderedDict(a=1, b=1))
    with pytest.raises(TypeError, match="Cannot save params: it holds a OrderedDict"):
        found.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_curve_without_errors_is_saved_with_the_reason(tmp_path):
    offsets = np.zeros(100)  # The model needs exactly this many rows.
    x = np.linspace(0, 4, 100)

    def model(p, x):
        return decay(p, x) + offsets

    fit_curve(model, x, 3 * np.exp(-x), [1, 1], bounds=(None, 2)).save(tmp_path / "bound.json")
    loaded = pickle.loads(pickle.dumps(jaxreg.load(tmp_path / "bound.json", model=model)))
    assert loaded.predict(x)[0] == 2
    with pytest.raises(jaxreg.NoErrorsError, match="A bound holds"):
        loaded.stderr()


@pytest.mark.slow
def test_an_equality_gives_the_errors_of_the_model_that_it_leaves(tmp_path):
    product = constraints.function(lambda p: p[0] * p[1], 3, 3)
    tied = fit_curve(decay, X, Y, [1, 1], constraints=[product])
    alone = fit_curve(lambda rate, x: decay([3 / rate, rate], x), X, Y, 1.0)
    rate, error = alone.params, alone.stderr()
    assert_allclose(tied.params, [3 / rate, rate], rtol=1e-7)
    assert_allclose(tied.stderr(), [3 * error / rate**2, error], rtol=1e-6)
    moved = [
        fit_curve(lambda r, x, c=c: decay([c / r, r], x), X, Y, 1.0).value
        for c in np.array([[2.999], [3.001]])
    ]
    assert_allclose(tied.multipliers[0], (moved[0] - moved[1]) / 0.002, rtol=1e-4)
    tied.save(tmp_path / "tied.json")
    for twin in (pickle.loads(pickle.dumps(tied)), jaxreg.load(tmp_path / "tied.json", model=decay)):
        assert_allclose(twin.predict_interval(NEW), alone.predict_interval(NEW), atol=1e-7)
        assert_array_equal(twin.multipliers, tied.multipliers)


@pytest.mark.slow
def test_only_an_inequality_that_holds_the_fit_takes_its_errors():
    def below(limit):
        return fit_curve(decay, X, Y, [1, 1], constraints=[constraints.linear([1, 1], high=limit)])

    slack, held = below(9), below(3)
    assert_allclose(slack.conf_int(), fit_curve(decay, X, Y, [1, 1]).conf_int(), rtol=1e-7)
    assert slack.multipliers[0] == 0 < held.multipliers[0] and held.params.sum() == pytest.approx(3)
    with pytest.raises(jaxreg.NoErrorsError, match="An inequality holds"):
        held.stderr()
    with pytest.raises(ValueError, match="cannot all hold"):
        fit_curve(decay, X, Y, [1, 1], bounds=(2, None), constraints=[constraints.linear([1, 1], high=3)])


@pytest.mark.slow
def test_constraints_under_a_trace():
    def fitted(total):
        rows = constraints.linear([[1, 1], [0, 1]], [3, None], [3, total])
        return fit_curve(decay, X, Y, [1, 1], constraints=[rows])

    with jax.enable_x64(True):
        traced = jax.vmap(fitted)(jnp.array([9, 0.5]))
    assert traced.converged.all() and np.isnan(traced.stderr()[1]).all()
    assert_allclose(traced.stderr()[0], fitted(9).stderr(), rtol=1e-5)
    assert_allclose(traced.multipliers[0][0], fitted(9).multipliers[0], rtol=1e-5)
