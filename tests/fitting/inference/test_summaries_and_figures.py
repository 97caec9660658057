"""What a fit shows."""

import io
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import features, losses, penalties
from tests.support import targets

PLOTS = ["plot", "plot_residuals", "plot_qq", "plot_influence", "plot_coefficients"]
AWKWARD = ["<script>alert(1)</script>", r"cost in $ \frac{ & $", "two\nlines"]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def awkward(rng):
    frame = pd.DataFrame(rng.normal(size=(30, 4)), columns=[*AWKWARD, "<b>$_^$"])
    return jaxreg.fit(frame, "<b>$_^$")


def test_the_text_is_aligned_and_holds_the_numbers(awkward):
    lines = str(awkward.summary()).splitlines()
    table = lines[lines.index("") + 1 :]
    assert len(table) == 7 and len({len(line) for line in table}) == 1
    printed = np.array([line.split()[-6:] for line in table[2:-1]], float)
    assert_allclose(printed[:, :2], np.column_stack([awkward.params, awkward.stderr()]), rtol=1e-3)
    assert_allclose(printed[:, 4:], awkward.conf_int(), rtol=1e-4)


def test_names_stay_text_in_html(awkward):
    page = ElementTree.fromstring(awkward.summary()._repr_html_())
    assert {node.tag for node in page.iter()} == {
        "div",
        "p",
        "b",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert set(AWKWARD[:2]) <= set(page.itertext()) and len(page.findall(".//b")) == 1


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_the_table_comes_as_any_frame(awkward, backend):
    frame = awkward.summary("HC1").to_frame(backend)
    assert type(frame).__module__.startswith(backend)
    assert_allclose(np.asarray(frame["stderr"]), awkward.stderr("HC1"))


@pytest.mark.parametrize("plot", PLOTS)
def test_each_plot_returns_its_axes_and_draws_names_as_text(awkward, ax, plot):
    assert getattr(awkward, plot)(ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), dpi=20)
    own = getattr(awkward, plot)()
    assert own is not ax and own.has_data()
    plt.close(own.figure)


def test_a_curve_is_drawn_with_its_two_bands(rng, ax):
    x = rng.uniform(1, 3, 40)
    fit = jaxreg.fit(x, rng.normal(x**2), features=features.polynomial(2))
    grid, curve = fit.plot(ax).lines[1].get_data()
    assert_allclose(curve, fit.predict(grid))
    for band, mean in zip(ax.collections, [False, True], strict=True):
        heights, expected = band.get_paths()[0].vertices[:, 1], fit.predict_interval(grid, mean=mean)
        assert_allclose(np.unique(heights), np.unique(expected))


def test_along_one_input_the_others_are_held_fixed(rng, ax):
    frame = pd.DataFrame({"a": rng.normal(size=41), "b": rng.normal(size=41), "g": [*"uvv" * 13, *"vv"]})
    fit = jaxreg.fit("y ~ a + b + g", frame.assign(y=2 * frame.a + 5 * frame.b + (frame.g == "v")))
    for line in fit.plot(ax, along="a").lines:
        assert_allclose(line.get_ydata(), 2 * line.get_xdata() + 5 * frame.b.median() + 1, atol=1e-9)
    with pytest.raises(ValueError, match="an input, not 'h'; this fit has 'a', 'b' and 'g'"):
        fit.plot(ax, along="h")


@pytest.mark.parametrize("loss", [losses.logistic, losses.poisson], ids=str)
def test_the_quantiles_of_a_right_model_of_whole_numbers_are_normal(rng, ax, loss):
    x = rng.normal(size=500)
    residuals = jaxreg.fit(x, targets(rng, loss, x), loss=loss).plot_qq(ax).lines[0].get_ydata()
    assert len(residuals) > 490 and stats.kstest(residuals, "norm").pvalue > 0.05


@pytest.mark.parametrize("loss", [losses.squared, losses.huber()], ids=str)
def test_the_influence_plot_names_a_planted_row(rng, ax, loss):
    x, y = rng.normal(size=(2, 50))
    x[[3, 17]], y[17] = [np.nan, 6], 30
    fit = jaxreg.fit(x, y, loss=loss, missing="drop")
    assert fit.plot_influence(ax).texts[0].get_text() == "row 17" and fit.influence().studentised.max() > 5


def test_a_lasso_is_drawn_without_bands(rng, ax):
    x, y = rng.normal(size=(2, 50))
    fit = jaxreg.fit(x, x + y, penalty=penalties.l1(0.1))
    assert not fit.plot(ax).collections and not fit.plot_coefficients(ax).collections


def test_a_legend_leaves_room_for_a_title():
    ax = jaxreg.fit([1, 2, 3, 4, 5], [2, 3, 7, 8, 11]).plot(Figure().subplots())
    title = ax.set_title("A title that spans the axes from side to side")
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().overlaps(title.get_window_extent())
