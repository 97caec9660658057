import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from jaxreg import losses, penalties, selection


def sine(rng, n):
    x = np.linspace(0, 1, n)
    return x, np.sin(2 * np.pi * x) + 0.2 * rng.standard_normal(n)


@pytest.mark.parametrize("metric", ["mse", "r2"])
def test_curves_name_underfitting_and_overfitting(rng, metric):
    curve = selection.validation_curve(*sine(rng, 40), {"degree": [0, 1, 3, 18]}, metric=metric)
    assert curve.verdicts == ["underfits", "underfits", "good", "overfits"]
    assert "'degree 0' and 'degree 1' underfit:" in curve.statement
    for n, degree, verdict in ((300, 1, "underfits"), (300, 5, "good"), (30, 12, "overfits")):
        found = selection.learning_curve(*sine(rng, n), degree=degree, metric=metric)
        assert found.verdict == verdict
    assert "overfits" in str(found)


def test_a_learning_curve_follows_the_theory_of_least_squares(rng):
    X = rng.standard_normal((3000, 10))
    found = selection.learning_curve(X, X[:, 0] + rng.standard_normal(3000), [25, 60, 400], folds=30)
    assert found.training == pytest.approx(1 - 11 / found.sizes, rel=0.15)
    assert found.validation == pytest.approx(1 + 11 / (found.sizes - 12), rel=0.15)


def test_a_learning_curve_keeps_both_classes_in_its_smallest_sets(rng):
    x, y = rng.standard_normal(200), np.arange(200) < 10
    found = selection.learning_curve(x, y, [3, 100], loss=losses.logistic, penalty=penalties.l2(0.1))
    assert found.validation[1] < found.validation[0]


def test_bias_variance_and_noise_match_their_formulas(rng):
    x = np.linspace(-1, 1, 1000)
    y = x**2 + 0.5 * rng.standard_normal(1000)
    for truth, slack in ((x**2, 0.01), (None, 0.03)):
        found = selection.bias_variance(x, y, {"degree": [1, 2, 6]}, truth=truth)
        assert found.noise == pytest.approx(0.25, abs=0.03)
        assert found.bias_squared == pytest.approx([4 / 45, 0, 0], abs=slack)
        assert found.variance[1:] == pytest.approx(0.25 * np.array([3, 7]) / 1000, rel=0.25)
        assert found.verdicts[:2] == ["underfits", "good"]
    assert "underfits" in selection.bias_variance(x, y, repeats=20).statement


def test_plots_draw_their_results_on_the_given_axes_and_keep_names_as_text(rng):
    x, y = sine(rng, 60)
    path = selection.path(pd.DataFrame({"$\\bad{$": x, "_b": x**2}), y, strengths=8)
    curve = selection.validation_curve(x, y, {"penalty": [None, penalties.l2(1)]})
    learning, parts = (
        selection.learning_curve(x, y),
        selection.bias_variance(x, y, {"degree": [1, 3]}, repeats=10),
    )
    draws = [path.plot, curve.plot, learning.plot, parts.plot]
    shown = [path.cv_error[::-1], curve.validation, learning.validation, parts.error]
    figure, axes = plt.subplots(5)
    for draw, values, ax in zip(draws, shown, axes, strict=False):
        assert draw(ax) is ax
        assert np.array_equal(ax.lines[0].get_ydata(), values)
    assert {text.get_text() for text in path.plot_coefs(axes[4]).get_legend().get_texts()} == set(path.names)
    figure.canvas.draw()
    plt.close(figure)


@pytest.mark.parametrize("folds", [5, "loo"])
def test_a_term_in_the_targets_alone_changes_no_standard_error_or_verdict(rng, folds):
    x = np.linspace(-1, 1, 60)
    y = rng.gamma(20, np.exp(x**2) / 20)
    small, large = (
        selection.validation_curve(x, unit * y, {"degree": [1, 2]}, folds, loss=losses.gamma)
        for unit in (1, 1e9)
    )
    assert large.validation == pytest.approx(small.validation + np.log(1e9))
    assert large.stderr == pytest.approx(small.stderr) and small.stderr[1] < 0.01
    assert large.verdicts == small.verdicts == ["underfits", "good"]
