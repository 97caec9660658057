import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import convexity, losses, penalties, solvers
from tests.support import design, targets

CONTENDERS = {"gd": solvers.GradientDescent(), r"$\adam$": optax.adam(0.05)}


def mse(params, X, y):
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "reference"), [(losses.squared, "ClosedForm"), (losses.logistic, "Newton")])
def test_a_race_measures_each_step_against_the_optimum(rng, loss, reference):
    X, signal = design(rng, 200, 3)
    race = jaxreg.compare(
        X, targets(rng, loss, signal), solvers=CONTENDERS, loss=loss, penalty=penalties.l2(0.01)
    )
    assert race.reference.solver == reference
    for name, fit in race.fits.items():
        assert_allclose(race.gaps[name], fit.history.values - race.reference.value, atol=1e-13)
        assert race.gaps[name][-1] < 1e-14 < 1e-3 < race.gaps[name][0]
        assert race.errors[name] < 1e-6
        assert race.steps[name] == len(fit.history) - 1
        assert f"\n{name} " in str(race)
    ax = race.plot()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(CONTENDERS)
    plt.close(ax.figure)


@pytest.mark.slow
def test_a_race_on_any_objective(rng):
    X = rng.standard_normal((200, 3)) * [1e-3, 1, 1e3]
    y = X @ [1e8, 1e5, 1e2] + 1e5 * rng.normal(1, 1, 200)
    exact, start = jaxreg.fit(X, y), {"w": jnp.zeros(3), "b": 0.0}
    rescaled = CONTENDERS | {r"$\adam$": solvers.Optax(optax.adam(0.05), standardize=True)}
    race = jaxreg.compare(mse, start, args=(X, y), solvers=rescaled)
    for found in (race.reference, *race.fits.values()):
        assert found.converged
        assert_allclose([found.params["b"], *found.params["w"]], exact.params, rtol=1e-6)
    known = {"w": exact.coef, "b": exact.intercept}
    again = jaxreg.compare(mse, start, args=(X, y), solvers={"gd": CONTENDERS["gd"]}, reference=known)
    assert_allclose(again.gaps["gd"][:3], race.gaps["gd"][:3])


@pytest.mark.slow
def test_mini_batches_slice_the_arguments(rng):
    X = rng.standard_normal((500, 3))
    solver = solvers.Optax(optax.sgd(0.1), batch_size=20, standardize=False)
    found = jaxreg.minimize(mse, {"w": np.zeros(3), "b": 0.0}, (X, X @ [1, 2, 3] + 4), solver)
    assert_allclose(found.params["w"], [1, 2, 3], rtol=1e-7)


def test_a_distant_start_does_not_loosen_the_test():
    found = jaxreg.minimize(lambda x: jnp.cosh(x - 1), 60.0, solver=solvers.GradientDescent())
    assert found.converged
    assert found.params == pytest.approx(1, rel=1e-7)


@pytest.mark.parametrize("loss", [losses.squared, losses.poisson], ids=repr)
def test_the_spectrum_is_that_of_the_autodiff_hessian(rng, loss):
    X, signal = design(rng, 100, 3)
    options = {"loss": loss, "weights": rng.random(100), "penalty": penalties.l2(0.1)}
    y = targets(rng, loss, signal)
    fit, f = jaxreg.fit(X, y, **options), jaxreg.objective(X, y, **options)
    jax.jit(f)(fit.params)
    report, spectrum = fit.convexity(), convexity.hessian_eigenvalues(f, fit.params)
    assert_allclose(report.eigenvalues, spectrum, rtol=1e-8)
    assert report.condition_number == pytest.approx(spectrum[-1] / spectrum[0])
    assert (report.verdict, report.unique) == ("convex", True)


def test_compile_time_is_kept_apart(rng):
    X, y = design(rng, 50, 2)
    race = jaxreg.compare(X, y, solvers={"new": optax.sgd(0.54321)})
    assert race.compile_seconds["new"] > 0
    assert race.run_seconds["new"] > 0
    assert race.reference_seconds[0] == 0


def test_an_unfinished_run_is_not_called_the_global_minimum(rng):
    report = jaxreg.fit(*design(rng, 50, 3), solver=solvers.GradientDescent(max_steps=1, tol=0)).convexity()
    assert (report.verdict, report.is_global) == ("convex", None)
    assert "did not converge" in str(report)


def test_a_race_on_a_polynomial_of_calendar_years(rng):
    years, curve = np.arange(1990, 2030), jaxreg.features.polynomial(9)
    y = np.sin(years / 5) + 0.1 * rng.standard_normal(40)
    race = jaxreg.compare(years, y, features=curve, solvers={"gd": solvers.GradientDescent()})
    expected = np.polynomial.Chebyshev.fit(years, y, 9)(years)
    assert_allclose(race.fits["gd"].predict(years), expected, atol=1e-7)
    assert race.gaps["gd"][-1] < 1e-14 < race.gaps["gd"][0]


def test_a_race_on_classes(rng):
    X, y = rng.normal(size=(200, 2)), rng.choice(list("abc"), 200)
    race = jaxreg.compare(X, y, solvers=CONTENDERS, loss=losses.multinomial)
    assert "Newton (reference)" in str(race)
    for name, fit in race.fits.items():
        assert fit.history.params.shape == (len(race.gaps[name]), 3, 3)
        assert race.gaps[name][-1] < 1e-14 < race.gaps[name][0]
        assert race.errors[name] < 1e-6


@pytest.mark.parametrize(
    "loss", [losses.multinomial, losses.vector(optax.softmax_cross_entropy_with_integer_labels)], ids=repr
)
def test_the_objective_of_a_vector_loss_is_level_at_the_fit(rng, loss):
    X, y = rng.normal(size=(50, 2)), rng.choice(list("abc"), 50)
    options = {"loss": loss, "penalty": penalties.l2(0.1), "offset": rng.normal(size=(50, 3))}
    fit, f = jaxreg.fit(X, y, **options), jaxreg.objective(X, y, **options)
    with jax.enable_x64(True):
        value, gradient = jax.jit(jax.value_and_grad(f))(fit.params)
    assert_allclose(value, fit.value, rtol=1e-12)
    assert_allclose(gradient, 0, atol=1e-12)
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        f(np.zeros(9))


@pytest.mark.parametrize("penalty", [None, penalties.l1(0.1), penalties.l2(0.1)], ids=["none", "l1", "l2"])
def test_an_objective_is_proved_convex(rng, penalty):
    f = jaxreg.objective(rng.normal(size=(20, 2)), np.arange(20) % 2, loss=losses.logistic, penalty=penalty)
    assert convexity.check(f, like=np.zeros(3)).verdict == "convex"
