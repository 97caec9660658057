"""`converged` means a real minimum, for a function and for a curve."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

from jaxreg import ConvergenceWarning, RankWarning, fit_curve, losses, minimize, solvers
from jaxreg.fitting.functions.minimize import posed_function
from jaxreg.fitting.functions.runs import _certified
from jaxreg.fitting.functions.starts import first_iterate
from jaxreg.rows.workspace import working
from jaxreg.solvers.base import Iterate, Solution, Status, stacked
from tests import nist_nonlinear

T = np.linspace(0, 10, 30)
NOISE = np.random.default_rng(0).standard_normal(len(T))
UNIFORM = np.linspace(-1, 1, 200)
# R's Puromycin data, the treated cells (Treloar, 1974, in Bates and Watts, 1988).
DOSES = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
RATES = np.array([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200.0])


def relu(z):
    return jnp.maximum(z, 0)


def student(df):
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df) / 2
    return -jnp.sum(constant - (df + 1) / 2 * jnp.log1p((UNIFORM / 0.6) ** 2 / df))


def network(p, x):
    weights, biases, heights = p.reshape(3, -1)
    return jnp.tanh(x[:, None] * weights + biases) @ heights


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x) + p[2]


def stretched(p, x):
    return p[0] * jnp.exp(-((x / p[1]) ** p[2]))


def hill(p, x):
    return p[0] / (1 + (x / p[1]) ** p[2])


def saturation(p, x):
    return p[0] * x / (p[1] + x)


def sigmoid(p, x):
    return p[0] / (1 + jnp.exp(-p[1] * (x - p[2])))


NO_MINIMUM = {
    "1 + 1/x": (lambda x: 1 + 1 / x, 1.0),
    "arctan": (lambda x: -jnp.arctan(x), 1.0),
    "tanh": (lambda x: 1e6 - jnp.tanh(x), 0.0),
    "cancelling slope": (lambda x: -x / (1 + x), 1.0),
    "Student's t": (student, 5.0),
    "underflowed well": (lambda x: -jnp.exp(-((x - 100) ** 2)), 0.0),
    "underflowed product": (lambda m: -jnp.prod(jnp.exp(-((UNIFORM - m) ** 2))), 5.0),
    "oblique tail": (lambda p: 1 + (p[0] - p[1]) ** 2 + jnp.exp(-p[0] - p[1]), [0, 1]),
    "tilted gutter": (lambda p: (p[0] - p[1]) ** 2 - p[0] - p[1], [0, 0]),
    "one tail among many": (lambda p: 1 + jnp.sum((p[1:] - 1) ** 2) + 1 / p[0], np.full(150, 2)),
    "NaN wall": (lambda p: jnp.where(p[0] > 2, jnp.nan, jnp.sum((p - 3) ** 2)), [0, 0]),
    "root at a wall": (lambda p: jnp.sqrt(p[0]) + (p[1] - 1) ** 2, [1, 0]),
    "third order": (jnp.prod, np.zeros(3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_MINIMUM)
def test_no_minimum_is_claimed(name):
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        assert not minimize(*NO_MINIMUM[name]).converged


@pytest.mark.slow
def test_a_first_order_solver_takes_the_same_test():
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        assert not minimize(lambda x: -jnp.tanh(x), 50.0, solver=solvers.GradientDescent()).converged
    assert minimize(lambda x: relu(1 - x) ** 2, 50.0, solver=solvers.GradientDescent()).kind == "flat"


class Stays(solvers.Solver):
    """A user's solver, which claims that its start is the minimum."""

    def run(self, problem, start):
        raise NotImplementedError

    def run_function(self, function, start):
        value = float(function(start))
        return Solution(start, value, stacked([Iterate(start, value, 0 * start)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "solver", "status"),
    [
        (lambda x: (x - 1) ** 2, Stays(), Status.STOPPED),
        (lambda x: (x - 2) ** 2, Stays(), Status.NOT_OPTIMAL),
        (lambda x: jnp.cos(x - 1), Stays(), Status.SADDLE),
        (lambda x: -x, None, Status.DIVERGENCE),
        (lambda x: 1 + jnp.exp(-x), None, Status.DIVERGENCE),
        (lambda x: jnp.where(x > 2, jnp.nan, -x), None, Status.NO_PROGRESS),
        (lambda x: jnp.cosh(x - 9), solvers.Newton(max_steps=2), Status.STEP_LIMIT),
    ],
)
def test_a_status_says_why_any_solver_has_not_converged(fn, solver, status):
    with working():
        posed = posed_function(fn, 1.0, ())
        solution = _certified(posed, first_iterate(posed, np.ones(1)), solver or solvers.Newton(), None)
    assert (solution.status, solution.converged) == (status, status is Status.STOPPED)


def test_a_users_solver_takes_the_test_on_a_curve():
    y = 2 * T / (3 + T)
    assert fit_curve(saturation, T, y, [2, 3], solver=Stays()).converged
    with pytest.warns(ConvergenceWarning, match="Lower points"):
        assert not fit_curve(saturation, T, y, [2, 2.9], solver=Stays()).converged


TRUE_MINIMA = {
    "quartic at zero": (lambda p: p[0] ** 4 + p[1] ** 6, [1, 2], 0, "minimum"),
    "quartic from afar": (lambda x: (x - 1) ** 4, 1e15, 0, "minimum"),
    "squared norm": (lambda p: jnp.linalg.norm(p - jnp.arange(3)) ** 2, np.zeros(3), 0, "minimum"),
    "product": (lambda p: 1 + (p[0] * p[1] - 2) ** 2, [1, 3], 1, "flat"),
    "ratio": (lambda p: 1 + (p[0] / p[1] - 2) ** 2, [1, 3], 1, "flat"),
    "unused": (lambda p: (p[0] - 2) ** 2, [1, 3], 0, "flat"),
    "softmax": (lambda p: jax.nn.logsumexp(p) - p.mean(), [0, 1, 2], np.log(3), "flat"),
    "hinge": (lambda x: relu(1 - x) ** 2, -3.0, 0, "flat"),
    "oblique hinge": (lambda p: 2 + relu(p[0] + p[1]) ** 2 + (p[0] - p[1] - 1) ** 2, [3, 1], 2, "flat"),
    "network": (lambda p: jnp.mean((network(p, T[:6]) - NOISE[:6]) ** 2), NOISE, 0, "flat"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUE_MINIMA)
def test_degenerate_minima_converge(name):
    fn, start, least, kind = TRUE_MINIMA[name]
    found = minimize(fn, start)
    assert (found.converged, found.kind) == (True, kind)
    assert_allclose(found.value, least, rtol=1e-14, atol=1e-20)


@pytest.mark.slow
def test_the_tip_of_a_cone_is_not_flat():
    assert minimize(lambda p: jnp.linalg.norm(p - np.array([1, 2, 3])), np.zeros(3)).kind == "minimum"


def test_a_steep_start_does_not_set_the_scale():
    assert abs(minimize(lambda x: jnp.cosh(x - 1e9), 1e9 + 50).params - 1e9) < 1e-3


@pytest.mark.slow
def test_a_smooth_valley_is_not_called_a_kink():
    with pytest.warns(ConvergenceWarning) as caught:
        found = minimize(lambda p: jnp.sum((p[0] * (1 - jnp.exp(-p[1] * T)) - T**1.1) ** 2), [1e7, 1e-7])
    assert not found.converged and "kink" not in str(caught[0].message)


@pytest.mark.parametrize(("scale", "constant"), [(1, 0), (1e-15, 0), (1, 1e9)])
def test_minimize_solves_mgh10_from_afar(reference_data, scale, constant):
    x, y, starts, certified, _ = nist_nonlinear.read(reference_data, "MGH10")
    model = nist_nonlinear.MODELS["MGH10"]
    found = minimize(lambda p: constant + scale * jnp.sum((model(p, x) - y) ** 2), starts[0])
    assert found.converged
    assert_allclose(found.params, certified, rtol=1e-6)


HARD_CURVES = {
    "a power below 1 at zero": (stretched, T, [2, 3, 0.6], [2, 3, 1]),
    "a dose of zero": (hill, T, [2, 3, 0.7], [1, 1, 2]),
    "a start on a plateau": (decay, 400 * T, [2.5, 1.3e-3, 0.5], [1, 1, 1]),
    "an overflowing row": (sigmoid, np.append(-900, T[1:]), [5, 2, 5], [4, 0.5, 4]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARD_CURVES)
def test_hard_curves_match_scipy(name):
    model, x, truth, start = HARD_CURVES[name]
    with jax.enable_x64(True):
        predict = jax.jit(model)
        y = np.asarray(predict(np.array(truth), x)) + 0.02 * NOISE
        peer = least_squares(
            lambda p: np.asarray(predict(p, x)) - y, truth, x_scale=truth, xtol=1e-14, ftol=1e-15
        )
    for found in (fit_curve(model, x, y, start), minimize(lambda p: jnp.sum((model(p, x) - y) ** 2), start)):
        assert found.converged
        assert_allclose(found.params, peer.x, rtol=1e-6)


@pytest.mark.slow
def test_adam_passes_a_power_below_one_at_zero():
    found = fit_curve(stretched, T, 2 * np.exp(-((T / 3) ** 0.6)), [2, 3, 1], solver=optax.adam(0.05))
    assert_allclose(found.params, [2, 3, 0.6], rtol=1e-6)


def test_a_pole_is_not_left_between_the_start_and_the_fit():
    assert_allclose(fit_curve(saturation, DOSES, RATES, [1, 1]).params, [212.68, 0.06412], rtol=1e-4)


@pytest.mark.slow
def test_traced_fits_take_the_test_and_go_on():
    never_saturating = 100 * DOSES
    with jax.enable_x64(True):
        found = jax.vmap(lambda y: fit_curve(saturation, DOSES, y, [1, 1]))(
            np.array([RATES, never_saturating, 0 * RATES])
        )
    assert found.converged.tolist() == [True, False, True]
    assert_allclose(np.asarray(found.params)[0], [212.68, 0.06412], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y", "start"),
    [
        (sigmoid, 1.0 * (T > 5), [1, 1, 4]),
        (decay, np.append([3, 0.9], np.ones(28)), [1, 1, 1]),
        (lambda p, x: p[0] * x + p[1] + 0 * jnp.sqrt(p[1]), T - 1, [1, 1]),
    ],
    ids=["a step", "a spike", "a wall"],
)
@pytest.mark.parametrize("loss", [losses.squared, losses.absolute])
def test_a_curve_without_a_minimum_is_reported(model, y, start, loss):
    with pytest.warns(ConvergenceWarning):
        found = fit_curve(model, T, y, start, loss=loss, solver=solvers.Newton(max_steps=99))
    assert not found.converged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y", "start"),
    [
        (lambda p, x: p[0] * jnp.exp(p[1] - p[2] * x), 3 * np.exp(-T) + 0.1 * NOISE, [1, 2, 2]),
        (lambda p, x: p[0] * x, 3 * T + NOISE, [1, 2]),
        (decay, 0 * T + 2, [1, 1, 1]),
    ],
    ids=["redundant", "unused", "no height"],
)
def test_a_truly_flat_curve_converges(model, y, start):
    with pytest.warns(RankWarning, match="does not determine"):
        assert fit_curve(model, T, y, start).converged


def test_a_break_point_may_end_on_a_row():
    y = 1 + np.maximum(T - T[12], 0) - 0.5 * (np.arange(len(T)) == 12)
    found = fit_curve(lambda p, x: p[0] + p[1] * relu(x - p[2]), T, y, [0, 2, 3])
    slope, level = np.polyfit(np.maximum(T - T[12], 0), y, 1)
    assert found.converged
    assert_allclose(found.params, [level, slope, T[12]], rtol=1e-6)


@pytest.mark.slow
def test_two_break_points_may_both_end_on_rows():
    x = np.arange(15.0).repeat(2)
    hinges = np.transpose([np.ones(30), np.maximum(x - 4, 0), np.maximum(x - 10, 0)])
    y = hinges @ [1, 1, -2] - (x == 4) + 1.5 * (x == 10) + 0.4 * np.random.default_rng(4).normal(size=30)
    found = fit_curve(
        lambda p, x: p[0] + p[1] * relu(x - p[3]) + p[2] * relu(x - p[4]), x, y, [0, 2, -1, 3.3, 9.2]
    )
    assert found.converged
    assert_allclose(found.params, [*np.linalg.lstsq(hinges, y)[0], 4, 10], rtol=1e-6)


def level_off(p, x):
    return jnp.minimum(p[0] + p[1] * x, p[2])


STEPS = np.arange(10.0).repeat(3)
LEVELLING = np.minimum(1 + STEPS, 6) + 0.3 * np.random.default_rng(6).standard_normal(30)


def least_with_the_corner_at_five():
    slope, level = np.polyfit(np.minimum(STEPS, 5), LEVELLING, 1)
    return [level, slope, level + 5 * slope]


def test_a_descent_follows_a_kink_across_the_axes():
    found = fit_curve(level_off, STEPS, LEVELLING, [0, 1.2, 5])
    assert found.converged
    assert_allclose(found.params, least_with_the_corner_at_five(), rtol=1e-6)


@pytest.mark.slow
def test_a_traced_descent_follows_a_kink():
    found = jax.jit(lambda y: fit_curve(level_off, STEPS, y, [0, 1.2, 5]))(np.float32(LEVELLING))
    assert found.converged
    assert_allclose(found.params, least_with_the_corner_at_five(), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: decay(p.astype("float32"), x.astype("float32")),
        lambda p, x: odeint(lambda level, _: -p[1] * level, p[0], x, rtol=1e-3, atol=1e-6) + p[2],
    ],
    ids=["float32", "a loose integrator"],
)
def test_a_models_own_noise_does_not_hide_its_minimum(model):
    y = 2.5 * np.exp(-0.5 * T) + 0.02 * NOISE
    found, exact = (fit_curve(one, T, y, [1, 1, 1]) for one in (model, decay))
    assert found.converged
    assert np.all(abs(found.params - exact.params) < exact.stderr() / 2)


@pytest.mark.slow
def test_a_traced_line_on_far_inputs_is_right_or_not_converged():
    starts, spans = np.array([[2000, 1e6, 1.7e9], [1, 600, 600]])[:, :, None]
    shares = np.linspace(0, 1, 500)
    times = np.float32(starts + spans * shares)
    found = jax.vmap(lambda t: fit_curve(lambda p, t: p[0] + p[1] * t, t, np.float32(shares), [0, 0]))(times)
    assert found.converged.tolist() == [True, True, False]
    assert_allclose(np.asarray(found.params)[:2, 1], 1 / spans[:2, 0], rtol=1e-3)
    # The Gram matrix has lost all its digits.
    assert np.isnan(found.stderr()).all()


@pytest.mark.slow
def test_a_traced_fit_tells_saturation_from_a_flat_minimum():
    def redundant(p, x):
        """With a product of heights, and a last parameter that is unused."""
        return p[0] * p[1] * jax.nn.sigmoid(p[2] * (x - p[3]))

    x = 0.4 * T
    step = 3 / (1 + np.exp(4 - 2 * x)) + 0.02 * NOISE
    y = np.float32([step, np.exp(x), x > 2, step])
    starts = np.float32([[1, 2, 1, 3, 1], [10, 5, 1, 3, 1], [1, 1, 1, 3, 1], [1, 2, 1, 300, 1]])
    found = jax.vmap(lambda y, start: fit_curve(redundant, x, y, start))(y, starts)
    assert found.converged.tolist() == [True, False, False, False]


@pytest.mark.slow
def test_a_traced_fit_sees_a_loss_that_fades():
    groups = np.arange(len(T)) % 2
    counts = np.float32([1 + groups + (T > 5), groups * (1 + (T > 5))])
    found = jax.vmap(
        lambda y: fit_curve(lambda p, x: p[0] + p[1] * x, groups, y, [0, 0], loss=losses.poisson)
    )(counts)
    assert found.converged.tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.quantile(0.8), losses.huber(0.05)], ids=str)
def test_traced_float32_fits_converge_on_kinked_losses(rng, loss):
    y = np.float32(2.5 * np.exp(-0.5 * T) + 0.5 + 0.05 * rng.standard_normal((50, len(T))))
    assert jax.vmap(lambda y: fit_curve(decay, T, y, [1, 1, 1], loss=loss))(y).converged.all()
