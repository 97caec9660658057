"""Small inputs of the kinds on which regression tools have silently gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import convexity, losses, solvers

SOLVERS = {
    "default": None,
    "newton": solvers.Newton(),
    "gd": solvers.GradientDescent(),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}
any_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
iterative = pytest.mark.parametrize("solver", list(SOLVERS.values())[1:], ids=list(SOLVERS)[1:])
RESIDUAL_LOSSES = [
    losses.squared,
    losses.huber(),
    losses.huber(1),
    losses.absolute,
    losses.log_cosh,
    losses.tukey(),
]
GROUPS, OUTCOMES = np.repeat([0, 1], 5), [1, 0, 0, 0, 0, 1, 1, 1, 1, 0]


@any_solver
def test_columns_of_very_different_scale(solver):
    X = np.column_stack([1e7 * np.arange(12), [0, 1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0]])
    assert_allclose(jaxreg.fit(X, 2 + X @ [3e-7, 5], solver=solver).params, [2, 3e-7, 5], rtol=1e-7)


@pytest.mark.parametrize("dtype", [float, np.int64])
@pytest.mark.parametrize("loss", RESIDUAL_LOSSES, ids=repr)
def test_timestamps(loss, dtype):
    i = np.arange(10)
    fit = jaxreg.fit((1_800_000_000 + 60 * i).astype(dtype), 7 + i / 2, loss=loss)
    assert fit.converged
    assert_allclose(fit.params, [-14999993, 1 / 120], rtol=1e-12)


@any_solver
def test_years_with_jax_in_32_bit_mode(solver):
    x = jnp.arange(2015, 2025)
    assert_allclose(jaxreg.fit(x, 7 + (x - 2015) / 2, solver=solver).params, [-1000.5, 0.5], rtol=1e-8)
    assert not jax.config.jax_enable_x64


@iterative
@pytest.mark.parametrize(("x", "slope"), [(GROUPS, 1), (GROUPS + 20200, 1), (GROUPS * 1e-4, 1e4)])
def test_logistic_in_any_units(x, slope, solver):
    assert_allclose(
        jaxreg.fit(x, OUTCOMES, loss=losses.logistic, solver=solver).coef, slope * np.log(16), rtol=1e-7
    )


@iterative
def test_a_perfect_poisson_fit(solver):
    fit = jaxreg.fit(1e4 * np.arange(5), [100, 200, 400, 800, 1600], loss=losses.poisson, solver=solver)
    assert_allclose(fit.params, [np.log(100), np.log(2) / 1e4], rtol=1e-8)


@pytest.mark.parametrize("loss", [losses.absolute, lambda p, y: jnp.abs(p - y)])
def test_absolute_loss_on_tiny_targets(loss):
    x = np.arange(1, 10)
    assert_allclose(
        jaxreg.fit(x, np.append(1e-9 * (2 * x[:-1] + 1), 1e-7), loss=loss).params, [1e-9, 2e-9], rtol=1e-7
    )


@pytest.mark.parametrize(
    "options",
    [{"solver": solver} for solver in SOLVERS.values()] + [{"loss": loss} for loss in RESIDUAL_LOSSES],
)
def test_duplicate_columns(options):
    x = np.arange(1, 6)
    with pytest.warns(jaxreg.RankWarning, match="'x0' and 'x1'"):
        fit = jaxreg.fit(np.column_stack([x, x]), 2 * x + 1, **options)
    assert_allclose(fit.params, 1, rtol=1e-7)
    assert (fit.rank, fit.convexity().unique) == (2, False)


def test_duplicate_columns_have_no_finite_errors():
    x = np.arange(1, 6)
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(np.column_stack([x, x]), 2 * x + 1)
    assert np.isfinite(fit.stderr()).tolist() == [True, False, False]


@iterative
@pytest.mark.parametrize(
    ("x", "y"), [([1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 1]), ([0, 0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1, 1])]
)
def test_separated_classes(x, y, solver):
    with pytest.raises(jaxreg.NoMinimumError, match=r"column 'x0' separates.*penalties\.l2"):
        jaxreg.fit(x, y, loss=losses.logistic, solver=solver)


@pytest.mark.parametrize(
    "options",
    [{"solver": solver} for solver in SOLVERS.values()] + [{"loss": loss} for loss in RESIDUAL_LOSSES],
)
def test_a_constant_target(options):
    fit = jaxreg.fit([1, 2, 3, 4, 5], [4] * 5, **options)
    assert fit.converged
    assert_allclose(fit.params, [4, 0], atol=1e-13)


def test_a_column_vector_target():
    assert_allclose(jaxreg.fit([1, 2, 3, 4], [[2], [4], [6], [8]], intercept=False).params, [2])


@any_solver
@pytest.mark.parametrize("ignored", [2, 1e300])
def test_a_row_of_weight_zero(solver, ignored):
    fit = jaxreg.fit([0, 1, ignored, 3], [1, 2, ignored, 6], weights=[1, 3, 0, 2], solver=solver)
    assert_allclose(fit.params, [7 / 15, 1.8], rtol=1e-7)


@iterative
@pytest.mark.parametrize("start", [None, [0, 0]])
def test_a_loss_whose_autodiff_is_wrong_at_zero(solver, start):
    def loss(p, y):
        return jnp.maximum(p, 0) - y * p + jnp.log1p(jnp.exp(-jnp.abs(p)))

    fit = jaxreg.fit(GROUPS, OUTCOMES, loss=loss, solver=solver, start=start)
    assert_allclose(fit.params, np.log([1 / 4, 16]), rtol=1e-7)


def test_adam_on_house_prices_in_dollars(reference_data):
    table = np.genfromtxt(reference_data / "housing.csv", delimiter=",", skip_header=1, usecols=range(9))
    table = table[~np.isnan(table).any(axis=1)]
    fit = jaxreg.fit(table[:, :8], table[:, 8], solver=optax.adam(0.05))
    assert fit.converged
    assert_allclose(fit.params, jaxreg.fit(table[:, :8], table[:, 8]).params, rtol=1e-6)


@pytest.mark.parametrize("kind", [float, np.array, jnp.array])
@pytest.mark.parametrize("solver", [None, solvers.GradientDescent()])
def test_a_loss_that_reads_a_changed_variable(solver, kind):
    def loss(p, y):
        return (p - factor * y) ** 2

    for number in (2.0, 10.0):
        factor = kind(number)
        assert_allclose(jaxreg.fit([1, 2, 3], [2, 4, 6], loss=loss, solver=solver).coef, 2 * number)


# tests/convexity has most of these within sums, where one term's curvature could cover for another.
ALONE = {
    "abs": jnp.abs,
    "pinball": lambda x: jnp.maximum(0.9 * x, -0.1 * x),
    "hinge": lambda x: jnp.maximum(0, 1 - x),
    "power": lambda x: jnp.abs(x) ** 1.5,
    "tilted exp": lambda x: jnp.exp(x) - 3 * x,
    "softplus": lambda x: jnp.log(1 + jnp.exp(x)),
    "hyperbola": lambda x: jnp.sqrt(1 + x**2),
    "log cosh": lambda x: jnp.log(jnp.cosh(x)),
    "product": lambda x: x * x,
    "huber by where": lambda x: jnp.where(jnp.abs(x) <= 1, x**2 / 2, jnp.abs(x) - 0.5),
    "capped square": lambda x: jnp.minimum(x**2, 1),
}


@pytest.mark.parametrize("name", ALONE)
def test_convexity_of_one_term(name):
    verdict = convexity.check(ALONE[name], convexity.Box()).verdict
    assert verdict == ("not convex" if name == "capped square" else "convex")
