from fractions import Fraction

import numpy as np
import pytest

import jaxreg
from jaxreg import features, losses, penalties, selection, solvers

YEARS = np.arange(1980, 2025)
TARGETS = np.sin(YEARS / 6) + 0.1 * np.random.default_rng(0).standard_normal(len(YEARS))


def rational_ridge(strengths):
    """The coefficients and the predictions, with no rounding."""
    powers = np.array([[Fraction(int(x)) ** (k + 1) for k in range(len(strengths))] for x in YEARS])
    centred, y = powers - powers.mean(axis=0), np.array([*map(Fraction, TARGETS)])
    ridge = np.diag([len(y) * Fraction(strength) for strength in strengths])
    system = np.column_stack([centred.T @ centred + ridge, centred.T @ y])
    for j in range(len(system)):
        row = system[j] / system[j, j]
        system -= np.outer(system[:, j], row)
        system[j] = row
    return system[:, -1].astype(float), (centred @ system[:, -1] + y.mean()).astype(float)


@pytest.mark.parametrize("strengths", [[1.0] * 12, [1e-6] * 9, [0, 0] + [2.0] * 9])
@pytest.mark.parametrize("solver", [None, solvers.Newton()])
def test_ridge_on_calendar_years_matches_exact_arithmetic(strengths, solver):
    coef, predictions = rational_ridge(strengths)
    powers = features.polynomial(len(strengths))
    fit = jaxreg.fit(YEARS, TARGETS, features=powers, penalty=penalties.l2(strengths), solver=solver)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-9)
    np.testing.assert_allclose(fit.predict(YEARS), predictions, atol=1e-11)


@pytest.mark.parametrize("loss", [losses.squared, losses.huber(0.1), losses.absolute])
def test_such_a_fit_reports_its_own_objective_and_survives_saving(loss, tmp_path):
    fit = jaxreg.fit(YEARS, TARGETS, loss=loss, features=features.polynomial(12), penalty=penalties.l2(1))
    assert fit.value == pytest.approx(fit.score(YEARS, TARGETS, "loss") + fit.coef @ fit.coef / 2, rel=1e-10)
    fit.save(tmp_path / "fit.json")
    loaded = jaxreg.load(tmp_path / "fit.json")
    np.testing.assert_array_equal(loaded.predict_interval(YEARS), fit.predict_interval(YEARS))
    np.testing.assert_array_equal(loaded.stderr(), fit.stderr())


@pytest.mark.parametrize("folds", [selection.k_fold(45, 3), selection.time_folds(45, 2), "loo"])
def test_selection_scores_the_same_ridges(folds):
    pairs = selection.k_fold(45, 45) if folds == "loo" else folds

    def refitted(degree, strength):
        keywords = {"features": features.polynomial(degree), "penalty": penalties.l2(strength)}
        fits = [(jaxreg.fit(YEARS[a], TARGETS[a], **keywords), b) for a, b in pairs]
        return np.mean([fit.score(YEARS[b], TARGETS[b]) for fit, b in fits])

    with pytest.warns(selection.GridEdgeWarning):
        path = selection.path(YEARS, TARGETS, penalties.l2, [1e4, 1], folds, degree=12)
    np.testing.assert_allclose(path.cv_error, [refitted(12, 1e4), refitted(12, 1)], rtol=1e-6)
    np.testing.assert_allclose(path.coefs[1], rational_ridge([1] * 12)[0], rtol=1e-8)
    degrees = {"degree": [1, 10, 12]}
    curve = selection.validation_curve(YEARS, TARGETS, degrees, penalty=penalties.l2(1), folds=folds)
    np.testing.assert_allclose(curve.validation, [refitted(d, 1) for d in degrees["degree"]], rtol=1e-6)
