"""Each experiment's conclusion."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from experiments import (
    QUESTIONS,
    convex,
    crossover,
    degrees,
    derivatives,
    edge,
    formulas,
    likelihood,
    noise_floor,
    outliers,
    race,
    real_data,
    step_size,
)
from experiments.__main__ import main


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_bare_command_runs_the_race_and_then_lists_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main([])
    table, listing = capsys.readouterr().out.split("Wrote figures/race.png")
    assert "L-BFGS" in table
    assert all(name in listing for name in QUESTIONS)
    main(["formulas"])
    assert sorted(file.name for file in (tmp_path / "figures").iterdir()) == ["formulas.png", "race.png"]
    with pytest.raises(SystemExit, match="No experiment is called 'rase'"):
        main(["rase"])


def test_every_solver_in_the_race_reaches_the_closed_form_and_lbfgs_first():
    found, _ = race.run()
    assert all(fit.converged for fit in found.fits.values())
    assert max(found.errors.values()) < 1e-6
    assert found.steps["L-BFGS"] < found.steps["gradient descent"] < found.steps["Adam"]


def test_the_textbook_formulas_agree_with_fit(capsys):
    table, _ = formulas.run()
    assert table["off by"].max() < 1e-9
    assert table.objective.iloc[4] == pytest.approx(2 * table.objective.iloc[2])
    assert "is constant" in capsys.readouterr().out


def test_autodiff_equals_the_textbook_derivatives_and_beats_differences():
    (table, differences), _ = derivatives.run()
    assert table.to_numpy().max() < 1e-14 < 1e-10 < differences


def test_each_noise_makes_its_own_loss_the_most_likely_and_the_steadiest():
    table, _ = likelihood.run()
    for noise, own, other in (("Gaussian", "squared", "absolute"), ("Laplace", "absolute", "squared")):
        row = table.loc[noise]
        assert row[f"{own}: off by"] < 1e-6 < 1e-3 < row[f"{other}: off by"]
        assert row[f"{own}: slope sd"] < row[f"{other}: slope sd"]


def test_only_squared_loss_follows_the_outliers():
    table, _ = outliers.run()
    assert table.squared[1000] / table.squared[100] == pytest.approx(10, rel=0.01)
    for robust in ("absolute", "Huber"):
        assert table[robust][1000] == pytest.approx(table[robust][10]) and table[robust][1000] < 0.5


@pytest.mark.slow
def test_low_degrees_underfit_degree_9_overfits_and_rows_or_ridge_cure_it():
    table, _ = degrees.run()
    training, test = table["training RMSE"], table["test RMSE"]
    assert np.all(np.diff(training[:10]) < 0) and training["degree 9"] < 1e-10
    assert test[:10].idxmin() == "degree 3"
    assert min(test[["degree 0", "degree 1", "degree 9"]]) > 1.5 * test["degree 3"]
    assert max(test[["degree 9, 100 rows", "degree 9, ridge"]]) < 1.2 * degrees.NOISE
    assert test["smooth"] < 1.1 * test["degree 3"] and test["smooth, 100 rows"] < test["degree 9, 100 rows"]
    assert 3 < table.edf["smooth"] < table.edf["smooth, 100 rows"] < 10


def test_bishops_table_is_reproduced(reference_data):
    fits = degrees.by_degree(np.linspace(0, 1, 10), np.loadtxt(reference_data / "curvefitting.txt")[:, 1])
    for degree, printed in {0: [0.19], 1: [0.82, -1.27], 3: [0.31, 7.99, -25.43, 17.37]}.items():
        assert fits[degree].params == pytest.approx(printed, abs=0.005)
    low, high = [0.35, 232.37, -5321.83, 48568.31, -231639.30], [640042.26, -1061800.52, 1042400.18]
    assert fits[9].params == pytest.approx([*low, *high, -557682.99, 125201.43], abs=0.2)


@pytest.mark.slow
def test_the_start_matters_only_where_the_loss_is_not_convex():
    (table, sets), _ = convex.run()
    bowl, valleys = table.loc["squared"], table.loc["log(1 + r²)"]
    assert (sets["disc"].witness, sets["ring"].verdict) == (None, "not convex")
    assert table.gradient.max() < 1e-7
    assert set(bowl.verdict) == {"convex"} and np.ptp(bowl.slope) < 1e-7
    assert set(valleys.verdict) == {"not convex"} and np.sign(valleys.slope).tolist() == [-1, -1, 1, 1]
    assert np.ptp(valleys.objective) > 0.3


def test_measured_rates_are_the_predicted_ones():
    (steps, conditions), _ = step_size.run()
    slow, best, diverging = steps["measured rate"]
    assert best < slow < 1 < diverging
    for table in (steps, conditions):
        assert table["measured rate"].to_numpy() == pytest.approx(table.predicted.to_numpy(), rel=1e-4)


def test_descent_does_less_work_than_the_closed_form_only_on_many_well_conditioned_columns():
    table, _ = crossover.run([(5000, 5), (50_000, 5), (5000, 200)])
    assert table.error.max() < 2e-5
    cheaper = table[table["descent, Mflop"] < table["closed form, Mflop"]]
    assert cheaper.index.tolist() == [("independent", 5000, 200)]


def test_seasons_and_a_gentle_curve_forecast_better_than_a_line():
    (table, found, line), _ = real_data.run()
    assert table["validation RMSE"].idxmin() == "degree 3 + seasons"
    assert table.verdict[["degree 1", "degree 5 + seasons"]].tolist() == ["underfits", "overfits"]
    assert (found.best.n_rows, len(found.test_rows), found.test_rows[0]) == (1780, 445, 1780)
    assert found.test_score < line / 3


@pytest.mark.slow
def test_the_noise_floor_and_the_rate_of_momentum_follow_theory():
    (floors, rates), _ = noise_floor.run()
    np.testing.assert_allclose(floors["measured"], floors["predicted"], rtol=0.1)
    np.testing.assert_allclose(rates["measured"], rates["predicted"], rtol=2e-3)


@pytest.mark.slow
def test_the_largest_eigenvalue_climbs_to_the_edge_of_stability_and_stays():
    table, _ = edge.run()
    assert (table["first"] < table["2 / step"] / 2).all()
    np.testing.assert_allclose(table["median"], table["2 / step"], rtol=0.1)
    np.testing.assert_allclose(table["high"], table["2 / step"], rtol=0.15)
