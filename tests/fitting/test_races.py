"""What a race reports and draws is what the optimisers did."""

import pickle

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.solvers import GradientDescent, Optax
from jaxreg.solvers.first_order.updates import acts_on_parameters

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)) * [1, 2, 3]
Y = X @ [1, -2, 0.5] + RNG.normal(size=300)
CURVATURES = np.array([1.0, 100.0])


def bowl(w):
    return CURVATURES @ w**2 / 2


def onto_simplex():
    def update(updates, state, params):
        return optax.projections.projection_simplex(params + updates) - params, state

    return optax.GradientTransformation(optax.init_empty_state, update)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def race():
    solvers = {
        "plain": GradientDescent(0.01, max_steps=300, tol=0),
        "momentum": Optax(optax.sgd(0.01, 0.5), max_steps=300, tol=0),
        "$too far$": optax.sgd(2.05 / 100),
    }
    with pytest.warns(jaxreg.ConvergenceWarning, match="Optax diverged.*0.02"):
        return jaxreg.compare(bowl, np.array([3.0, 1.0]), solvers=solvers)


@pytest.mark.slow
def test_a_bare_optimizer_takes_the_steps_of_the_users_own_loop(race):
    steps = np.arange(20)[:, None]
    expected = np.array([3, 1]) * (1 - 2.05 / 100 * CURVATURES) ** steps
    assert_allclose(race.fits["$too far$"].history.params[:20], expected)
    assert not any(race.standardized.values())


def test_the_table_gives_where_a_run_ends(race):
    assert race.final_gaps["$too far$"] > 1e50
    assert f"{race.final_gaps['$too far$']:.1e}" in str(race)
    assert race.errors["plain"] == pytest.approx(3 * 0.99**300 / np.hypot(3, 1))


@pytest.mark.parametrize("name", ["plain", "momentum", "$too far$"])
def test_the_rate_from_theory_is_the_one_measured(race, name):
    assert race.rates[name] == pytest.approx(race.gaps[name][250] / race.gaps[name][249], rel=1e-6)


def test_a_diverging_run_does_not_set_the_axes(race):
    ax = race.plot()
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "log")
    assert ax.get_ylim()[1] < 1e3 * race.gaps["plain"][0]
    assert ax.get_xlim()[1] < 310
    assert race.plot(x="seconds").lines[0].get_xdata()[-1] == pytest.approx(race.run_seconds["plain"])
    ax = race.plot_paths()
    ax.figure.canvas.draw()
    assert_allclose(ax.lines[0].get_xydata(), race.fits["plain"].history.params)
    assert max(np.abs([ax.get_xlim(), ax.get_ylim()]).ravel()) < 5
    with pytest.raises(ValueError, match="pickled race"):
        pickle.loads(pickle.dumps(race)).plot_paths()


def test_contours_are_level_sets_in_the_plane_of_two_parameters():
    race = jaxreg.compare(X, Y, solvers={"gd": GradientDescent()}, start=np.zeros(4))
    ax = race.plot_paths(params=["x1", 1])
    params = np.tile(race.reference.params, (20, 1))
    params[:, [2, 1]] = ax.collections[0].get_paths()[5].vertices[:20]
    values = np.mean((params[:, :1] + params[:, 1:] @ X.T - Y) ** 2, axis=1)
    assert np.ptp(values) < 0.01 * values.mean()
    assert "direction 1" in race.plot_paths().get_xlabel()
    assert race.standardized == {"gd": True}
    with pytest.raises(ValueError, match="no parameter 'age'"):
        race.plot_paths(params=["age", 0])


def test_a_projection_acts_on_the_users_parameters():
    optimizer = optax.chain(optax.sgd(0.02), onto_simplex())
    with pytest.warns(jaxreg.ConvergenceWarning, match="projects or decays"):
        # The start is lower than any point of the simplex.
        found = jaxreg.minimize(lambda w: jnp.sum((w - np.array([0.9, 0.7])) ** 2), [0.9, 0.7], (), optimizer)
    assert_allclose(found.params, [0.6, 0.4])
    with pytest.warns(jaxreg.ConvergenceWarning, match="projects or decays"):
        assert jaxreg.fit(X, Y, solver=optimizer).params.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="Leave standardize out"):
        jaxreg.fit(X, Y, solver=Optax(optimizer, standardize=True))


def test_only_optimizers_that_depend_on_the_place_are_kept_from_standardising():
    placed = [optax.adamw(0.1), optax.lamb(0.1), optax.chain(optax.lbfgs(), optax.keep_params_nonnegative())]
    free = [optax.adam(0.1), optax.adamw(0.1, weight_decay=0.0), optax.lbfgs(), optax.polyak_sgd()]
    placed.append(optax.MultiSteps(optax.adamw(0.1), 2))
    free.append(optax.MultiSteps(optax.adam(0.1), 2))
    assert [acts_on_parameters(each, np.zeros(1)) for each in placed + free] == [True] * 4 + [False] * 5


def test_a_run_ends_where_it_settles_though_it_passed_a_lower_point():
    def tilted(p):
        return (p[0] ** 2 - 1) ** 2 + 0.3 * p[0] + p[1] ** 2

    race = jaxreg.compare(tilted, np.array([1.8, 1]), solvers={"heavy ball": optax.sgd(0.02, 0.95)})
    found = race.fits["heavy ball"]
    assert found.converged and found.history.values.min() < found.value
    assert_allclose(found.params, [0.96015, 0], atol=1e-5)
    assert (race.reference_kind, race.reference.value) == ("best seen", found.history.values.min())
    assert "best value seen" in str(race)


@pytest.mark.slow
def test_seeds_and_step_sizes_repeat_the_single_runs():
    def solver(step=0.02, seed=4):
        return GradientDescent(step, batch_size=4, max_steps=400, tol=0, seed=seed)

    race = jaxreg.compare(X, Y, solvers={"sgd": solver()}, seeds=5, step_sizes=[0.01, 9])
    singles = jaxreg.compare(X, Y, solvers={"seed": solver(seed=6), "step": solver(step=0.01)})
    gaps = race.repeats["sgd"].gaps
    assert_allclose(gaps[2], singles.gaps["seed"], rtol=1e-9)
    assert_allclose(race.sweeps["sgd"].gaps[0], singles.gaps["step"], rtol=1e-9)
    assert race.sweeps["sgd"].gaps[1, -1] == np.inf
    assert race.final_gaps["sgd"] == pytest.approx(gaps[:, 300:].mean())
    assert race.final_gaps["sgd"] > 10 * gaps.min()
    assert_allclose(race.plot().lines[0].get_ydata(), np.median(gaps, axis=0))


@pytest.mark.slow
def test_batches_of_a_summed_loss_lead_to_the_same_minimum():
    def ridge(w, X, y):
        return jnp.sum((X @ w - y) ** 2) + 300 * w @ w

    solver = Optax(optax.sgd(lambda step: 1e-4 / (1 + step / 20)), batch_size=30, max_steps=3000, tol=0)
    found = jaxreg.minimize(ridge, np.zeros(3), (X, Y), solver)
    assert_allclose(found.params, np.linalg.solve(X.T @ X + 300 * np.eye(3), X.T @ Y), atol=0.02)
    with pytest.raises(ValueError, match="a mean or a sum"):
        jaxreg.minimize(lambda w, X, y: jnp.linalg.norm(X @ w - y) + w @ w, np.zeros(3), (X, Y), solver)


@pytest.mark.parametrize("name", ["sophia", "sam", "opaque sam"])
def test_optimizers_that_need_more_than_the_gradient_run(name):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(1e-3))
    optimizer = optax.contrib.sam(optax.sgd(0.01), ascent, opaque_mode=name == "opaque sam")
    optimizer = optax.contrib.sophia(0.02) if name == "sophia" else optimizer
    found = jaxreg.minimize(bowl, np.ones(2), solver=Optax(optimizer, max_steps=600, tol=0))
    assert found.value < 1e-3 * bowl(np.ones(2))


def test_lookahead_is_refused_by_name():
    with pytest.raises(ValueError, match="lookahead is not supported"):
        jaxreg.fit(X, Y, solver=optax.lookahead(optax.sgd(0.1), 5, 0.5))
