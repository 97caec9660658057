"""Ratios, hidden terms, tables of several fits, and figures of means."""

import io
import pickle
import re
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxreg
from jaxreg import losses, penalties

AWKWARD = ["<script>alert(1)</script>", r"\input{x} 5% & $a_b^c$ ~#", "[a](b) | *c* `d`", "two\nlines"]
RATIOS = ["ratio", "ratio_low", "ratio_high"]


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 6000
    age, exposure, site = rng.uniform(20, 80, n), rng.uniform(0.1, 1, n), rng.integers(4, size=n)
    power = rng.normal(size=n) + age / 20
    linear = -3 + 0.05 * age - 0.5 * power + 0.3 * site
    columns = {"age": age, "power": power, "site": site, "log_exposure": np.log(exposure)}
    columns |= {"y": linear + rng.normal(size=n), "claims": rng.poisson(exposure * np.exp(linear))}
    columns |= {"ill": 1 * (rng.random(n) < expit(linear)), "zone": np.array(["a", "b", "$c_^$", "d"])[site]}
    return pd.DataFrame(columns).assign(grade=lambda rows: np.digitize(rows.y, [-2, -1]))


@pytest.fixture(scope="module")
def fits(frame):
    return [jaxreg.fit(formula, frame) for formula in ("y ~ age", "y ~ power + age + C(site)")]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize(
    ("target", "loss", "peer", "name"),
    [
        ("ill", losses.logistic, smf.logit, "odds ratio"),
        ("claims", losses.poisson, smf.poisson, "rate ratio"),
    ],
)
def test_ratios_match_statsmodels(frame, target, loss, peer, name):
    summary = jaxreg.fit(f"{target} ~ age + power", frame, loss=loss).summary("classical", level=0.9)
    theirs, found = peer(f"{target} ~ age + power", frame).fit(disp=0), summary.to_frame()[RATIOS]
    assert_allclose(found[1:], np.exp(np.column_stack([theirs.params, theirs.conf_int(0.1)]))[1:], rtol=1e-6)
    assert found[:1].isna().all(axis=None) and name in str(summary) and name in summary._repr_html_()


def test_the_odds_ratios_of_classes_are_against_the_first(frame):
    found = jaxreg.fit("grade ~ age", frame, loss=losses.multinomial).summary().to_frame()[RATIOS].dropna()
    theirs = smf.mnlogit("grade ~ age", frame).fit(disp=0)
    expected = np.column_stack([theirs.params.T["age"], np.asarray(theirs.conf_int())[1::2]])
    assert_allclose(found, np.exp(expected), rtol=1e-6)


def test_ratios_appear_only_where_they_have_a_meaning(frame):
    assert "ratio" not in jaxreg.fit("ill ~ age", frame, loss=losses.probit).summary().table
    lasso = jaxreg.fit("ill ~ age", frame, loss=losses.logistic, penalty=penalties.l1(0.01))
    assert list(lasso.summary().table) == ["name", "estimate"]
    curve = jaxreg.fit_curve(
        lambda p, x: p[0] + x / p[1], frame.age, frame.claims, [-3, 30], loss=losses.poisson
    )
    assert "ratio" not in str(curve.summary(hide="params[0]"))


@pytest.mark.parametrize("hide", ["site", "C(site)", [f"C(site)[T.{level}]" for level in (1, 2, 3)]])
def test_hiding_changes_nothing_else(fits, hide, ax):
    whole, part = fits[1].summary(), fits[1].summary(hide=hide)
    pd.testing.assert_frame_equal(part.to_frame(), whole.to_frame()[:3])
    assert part.facts == whole.facts and "not shown" in part.notes[0]
    ticks = fits[1].plot_coefficients(ax, hide=hide).get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["power", "age"]


def test_a_term_is_hidden_in_every_class(frame):
    fit = jaxreg.fit("grade ~ age + zone", frame, loss=losses.multinomial)
    assert fit.summary(hide=["zone", "intercept", "0:age"]).table["name"] == ["1:age", "2:age"]
    with pytest.raises(ValueError, match="No parameter or term is called 'zome'"):
        fit.summary(hide="zome")


def test_a_table_holds_each_fits_numbers(fits):
    table = jaxreg.table(fits, "HC1", names=["small", "large"], hide="site", digits=6)
    assert [row[0] for row in table.coefficients[::2]] == ["intercept", "age", "power"]
    for column, fit in enumerate(fits, 1):
        estimate, error = (float(row[column].strip("()")) for row in table.coefficients[2:4])
        assert_allclose([estimate, error], [fit["age"], fit.stderr("HC1")[fit.names.index("age")]], rtol=1e-5)
    assert table.coefficients[4][1] == "" and table.head[0] == ["", "small", "large"]
    assert table.measures[:2] == [["site", "no", "yes"], ["Rows", "6,000", "6,000"]]
    assert table.measures[2] == ["R squared", *(f"{fit.r2:.4f}" for fit in fits)]
    assert table.notes == ["Standard errors in parentheses: HC1."] and "*" not in str(table)


def test_stars_count_the_thresholds_passed():
    fit = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10])  # The p-values are 0.128 and 0.004.
    for stars, expected in [(True, ["1.600", "1.800**"]), ([0.01, 0.2, 0.1], ["1.600*", "1.800***"])]:
        assert [row[1] for row in jaxreg.table([fit], stars=stars).coefficients[::2]] == expected


def test_any_result_can_be_a_column(frame, fits):
    likelihood = jaxreg.fit_likelihood(lambda p, y: norm.logpdf(y, p["age"]), {"age": 0.0}, (frame.y,))
    curve = jaxreg.fit_curve(lambda p, x: p["age"] * x, frame.age, frame.y, {"age": 1.0})
    lasso = jaxreg.fit("y ~ age", frame, penalty=penalties.l1(0.01))
    ridge = jaxreg.fit("y ~ age", frame, penalty=penalties.l2(100))
    columns = [fits[0], pickle.loads(pickle.dumps(fits[0])), fits[0].summary("HC3"), likelihood, curve]
    table = jaxreg.table([*columns, lasso, ridge], stars=True)
    estimates, errors = table.coefficients[2:4]
    assert errors[1] == errors[2] and all(errors[1:6]) and errors[6:] == ["", ""]
    assert "*" not in "".join(estimates[6:]) and "Column (6): An l1 penalty" in table.notes[2]


def test_names_stay_text_in_every_format(rng):
    fit = jaxreg.fit(pd.DataFrame(rng.normal(size=(30, 4)), columns=AWKWARD), AWKWARD[1])
    lasso = jaxreg.fit([1, 2, 3], [3, 5, 8], penalty=penalties.l1(0.1))
    table = jaxreg.table({AWKWARD[2]: fit, AWKWARD[0]: lasso})
    page = ElementTree.fromstring(table._repr_html_())
    assert {node.tag for node in page.iter()} == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(AWKWARD[:3]) <= set(page.itertext()) and r"two\nlines" in str(table)

    unescaped = re.sub(r"\\.", "", table.to_markdown())
    assert not set("<>[]*`$_~") & set(unescaped)
    assert {line.count("|") for line in unescaped.split("\n\n")[0].splitlines()} == {4}

    latex = table.to_latex()
    assert r"\textbackslash{}input\{x\} 5\% \& \$a\_b\textasciicircum{}c\$ \textasciitilde{}\#" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert {row.count(" & ") for row in rows} == {2} and not any(row.startswith("[") for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["one"]}, "each of the 2 fits"),
        ({"digits": 0}, "digits"),
        ({"stars": [5]}, "stars"),
        ({"hide": "size"}, "called 'size'"),
        ({"hide": 3}, "hide must be"),
        ({"kind": "HC9"}, "kind must be"),
        ({"fits": []}, "empty"),
        ({"fits": [3]}, r"fits\[0\] must be a fit"),
    ],
)
def test_a_tables_bad_arguments_are_named(fits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.table(**{"fits": fits} | options)


def test_binned_means_follow_a_right_model_and_leave_a_wrong_one(frame):
    def misses(formula):
        fit = jaxreg.fit(formula, frame, loss=losses.poisson, offset="log_exposure")
        ax = fit.plot(Figure().subplots(), along="age")
        (ages, means), line = ax.lines[0].get_data(), ax.lines[1].get_data()
        return np.std(np.log(means / np.interp(ages, *line))), np.ptp(line[1]) / np.ptp(ax.get_ylim())

    miss, height = misses("claims ~ age + power + zone")
    assert miss < 0.3 < misses("claims ~ I(age > 50) + power + zone")[0] and height > 0.4


def test_the_points_of_a_sole_input_are_its_weighted_means(ax):
    x, y, counts = [0, 0, 1, 1, 2, 2], [0, 1] * 3, [9, 1, 5, 5, 1, 3]
    fit = jaxreg.fit(x, y, loss=losses.logistic, frequencies=counts)
    assert_allclose(fit.plot(ax).lines[0].get_data(), [[0, 1, 2], [0.1, 0.5, 0.75]])


@pytest.mark.parametrize(("term", "along"), [("zone", "zone"), ("C(site)", "site")])
def test_a_categorys_levels_are_drawn_with_their_intervals(frame, ax, term, along):
    fit = jaxreg.fit(f"ill ~ {term}", frame, loss=losses.logistic)
    means = frame.groupby(along).ill.mean()
    fit.plot(ax).figure.savefig(io.BytesIO(), dpi=20)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == list(map(str, means.index))
    assert_allclose(ax.lines[0].get_ydata(), means)
    ends = [(bar.get_y(), bar.get_y() + bar.get_height()) for bar in ax.patches]
    assert_allclose(ends, fit.predict_interval({along: list(means.index)}))


def test_a_measurement_that_is_cut_into_levels_keeps_its_axis(frame, ax):
    fit = jaxreg.fit("ill ~ C(age > 50) + power", frame, loss=losses.logistic)
    ages, means = fit.plot(ax, along="age").lines[1].get_data()
    assert_allclose(means, fit.predict({"age": ages, "power": frame.power.median()}), rtol=1e-3)


def test_a_table_says_which_fits_absorb_a_factor(frame, fits):
    absorbing = jaxreg.fit("y ~ age | site", frame)
    columns = [*fits, absorbing, pickle.loads(pickle.dumps(absorbing))]
    assert jaxreg.table(columns, hide="site").measures[0] == ["site", "no", "yes", "yes", "yes"]
    assert jaxreg.table([fits[0], absorbing]).measures[0] == ["site", "no", "yes"]


def test_the_figure_of_two_classes_is_that_of_logistic_loss(frame):
    def drawn(loss):
        ax = jaxreg.fit("ill ~ age + zone", frame, loss=loss).plot(Figure().subplots(), along="age", lags=2)
        points, line = ax.lines[-2:]
        return np.vstack([points.get_xydata(), line.get_xydata(), ax.collections[-1].get_paths()[0].vertices])

    assert_allclose(drawn(losses.multinomial), drawn(losses.logistic), rtol=1e-6)


def test_the_band_of_an_ordinal_fit_is_that_of_the_delta_method(frame, ax):
    fit = jaxreg.fit("grade ~ zone", frame, loss=losses.ordinal)
    lowest = fit.plot(ax).patches[:4]
    logits = fit.estimate(lambda p: p[3] - jnp.append(0, p[:3]))
    assert_allclose(
        [(bar.get_y(), bar.get_y() + bar.get_height()) for bar in lowest], expit(logits.conf_int())
    )
    assert_allclose(ax.lines[0].get_ydata(), (frame.grade == 0).groupby(frame.zone).mean())


def test_a_table_says_which_fits_have_a_smooth(frame, fits, ax):
    smooth = jaxreg.fit("y ~ s(age, k=5) + power + re(site)", frame)
    lines = jaxreg.table([*fits, smooth], hide="site").measures[:2]
    assert lines == [["site", "no", "yes", "yes"], ["s(age, k=5)", "no", "no", "yes"]]
    assert [tick.get_text() for tick in smooth.plot_coefficients(ax).get_yticklabels()] == ["power"]
