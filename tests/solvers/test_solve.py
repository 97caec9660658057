"""`solve` against `fit`, under JAX's transformations, and its derivatives against finite differences."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties, solvers
from jaxreg.solvers.certify.traced import Run
from jaxreg.solvers.traced import pipeline
from tests.judge.cases import draw
from tests.support import design, targets


def hinge(p, y):
    return jnp.maximum(0, jnp.abs(p - y) - 0.3)


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These problems are tiny, and optimising their code would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def params(solved):
    return jnp.concatenate([solved.intercept[..., None], solved.coef], axis=-1)


def sample(rng, loss, n=60, d=3):
    X, signal = design(rng, n, d)
    return X, targets(rng, loss, signal)


SETTINGS = {
    "l2": lambda s: {"penalty": penalties.l2(0.1 * s, standardize=True)},
    "net": lambda s: {"penalty": penalties.elastic_net(0.1 * s, standardize=True), "bounds": (-5.0, None)},
}


@pytest.mark.parametrize(
    ("loss", "setting", "dtype"),
    [
        (losses.poisson, "net", "float64"),
        (losses.quantile(0.3), "net", "float32"),
        (losses.tukey(4.0), "l2", "float32"),
    ],
    ids=str,
)
def test_jit_and_vmap_give_what_fit_gives(rng, x64, loss, setting, dtype):
    X, y = (np.array(part, dtype) for part in zip(*(sample(rng, loss) for _ in range(4)), strict=True))
    keywords = {"loss": loss, **SETTINGS[setting](1.0)}
    solved = jax.jit(jax.vmap(lambda X, y: jaxreg.solve(X, y, **keywords)))(X, y)
    assert solved.coef.dtype == solved.intercept.dtype == dtype
    assert solved.converged.all() and (solved.steps > 0).all()
    for x, target, found, value in zip(X, y, np.asarray(params(solved)), solved.value, strict=True):
        fit = jaxreg.fit(x, target, **keywords)
        assert_allclose(value, fit.value, rtol=1e-5 if dtype == "float32" else 1e-12)
        expected = fit.predict(x, scale="linear")
        assert_allclose(found[0] + x @ found[1:], expected, atol=2e-4 if dtype == "float32" else 1e-8)


@pytest.mark.slow
def test_scan_traces_once(rng):
    X, y = sample(rng, losses.squared)
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def step(carry, strength):
        return carry, jaxreg.solve(X, y, penalty=penalties.l2(strength)).coef

    path = jax.lax.scan(step, 0, jnp.array([0.01, 1.0]))[1]
    assert_allclose(path, [jaxreg.fit(X, y, penalty=penalties.l2(a)).coef for a in (0.01, 1.0)], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda s: losses.negative_binomial(s), "net"),
        (lambda s: losses.quantile(0.3 * s), "net"),
        (lambda s: lambda p, y: hinge(p, s * y), "net"),
    ],
    ids=["negative binomial", "quantile", "own kinked loss"],
)
def test_gradients_match_finite_differences(rng, x64, make, setting):
    X, y = sample(rng, make(1.0), n=40)
    inputs = (X, y + 0.1, rng.uniform(0.5, 2, 40), rng.normal(0, 0.1, 40), 1.0, 1.0)

    def predicted(X, y, weights, offset, strength, number):
        keywords = {"loss": make(number), "weights": weights, "offset": offset, **SETTINGS[setting](strength)}
        solved = jaxreg.solve(X, y, **keywords)
        return solved.intercept + inputs[0][:3].sum(axis=0) @ solved.coef + 3 * solved.value

    both = jax.jit(jax.value_and_grad(predicted, range(6)))
    for i, gradient in enumerate(both(*inputs)[1]):
        move = 1e-5 * rng.standard_normal(np.shape(inputs[i])) * (X.std(axis=0) if i == 0 else 1)
        move = move if np.ndim(move) else 1e-4
        ends = [both(*inputs[:i], inputs[i] + side * move, *inputs[i + 1 :])[0] for side in (1, -1)]
        assert_allclose(np.sum(gradient * move), (ends[0] - ends[1]) / 2, rtol=1e-3, atol=2e-9)


@pytest.mark.slow
def test_a_weight_of_zero_has_the_derivative_of_adding_its_row():
    y, weights = jnp.array([1.0, 3.0, 8.0, jnp.nan]), jnp.array([1.0, 1.0, 0.0, 0.0])
    mean = jax.jit(jax.grad(lambda w: jaxreg.solve(jnp.ones((4, 0)), y, weights=w).intercept))
    assert_allclose(mean(weights), [-0.5, 0.5, 3, 0], rtol=1e-5)


@pytest.mark.slow
def test_second_derivatives_and_a_moving_bound(x64):
    x = jnp.array([1.0, 2.0, 2.0])
    ridge = jax.hessian(lambda a: jaxreg.solve(x, x, penalty=penalties.l2(a), intercept=False).coef[0])
    assert_allclose(jax.jit(ridge)(1.0), 2 * 3 / (3 + 1.0) ** 3)
    held = jax.jacfwd(lambda high: params(jaxreg.solve(x, x, bounds=(None, high))))
    assert_allclose(jax.jit(held)(0.5), [-5 / 3, 1])


@pytest.mark.slow
def test_hard_columns_in_float32():
    """One shape, so that they share a compile. Weight zero pads the rows."""
    i, flag = np.arange(12.0), np.array([0, 1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0])
    cases = [
        ([1e7 * i, flag], 2 + 3 * i + 5 * flag, [2, 3e-7, 5]),
        ([2015 + i, 1e-25 * flag], 7 + i / 2 + flag, [-1000.5, 0.5, 1e25]),
        ([i, i], 1 + 2 * i, [1, 1, 1]),
        ([i, 2 * i], 1 + 5 * i, [1, 1, 2]),
        ([i, 0 * i + 3], 1 + 2 * i, [1, 2, 0]),
        ([i, i + flag / 1024], 1 + 2 * i + flag, [1, -1022, 1024]),
    ]
    for columns, y, expected in cases:
        X = np.append(np.transpose(columns), [[np.nan, 1e30]], axis=0)
        solved = jaxreg.solve(X, np.append(y, np.inf), weights=np.append(np.ones(12), 0))
        assert solved.converged
        assert_allclose(params(solved), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_faulty_members_fail_alone(x64, dtype):
    x, y = np.repeat([0.0, 1.0], 5), np.array([1, 0, 0, 0, 0, 1, 1, 1, 1, 0.0])
    members = [
        (x, y, 1),
        (x + 20200, y, 1),
        (np.arange(10), x, 1),
        (x, np.maximum(x, y), 1),
        (x, 0 * y, 1),
        (np.where(y, np.nan, x), y, 1),
        (x, 2 * y, 1),
        (x, y, np.where(y, -0.1, 1)),
    ]
    X, Y, W = (np.array([np.broadcast_to(m[k], 10) for m in members], dtype) for k in range(3))
    solved = jax.vmap(lambda x, y, w: jaxreg.solve(x, y, loss=losses.logistic, weights=w))(X, Y, W)
    assert solved.converged.tolist() == [True, True] + [False] * 6
    assert_allclose(solved.coef[:2], np.log(16), rtol=1e-5)
    assert np.isnan(solved.coef[5:]).all()


@pytest.mark.slow
def test_the_chosen_solver_is_the_one_that_runs(rng):
    textbook = solvers.GradientDescent(step_size=0.1, max_steps=2, tol=0)
    solved = jax.jit(lambda: jaxreg.solve([1, 2], [2, 4], intercept=False, solver=textbook))()
    assert_allclose(solved.coef, 0.875, rtol=1e-6)
    assert not solved.converged
    assert solved.steps == 2
    assert_allclose(solved.value, 1.25 * (2 - 0.875) ** 2, rtol=1e-6)
    X, y = sample(rng, losses.logistic)
    for solver, setting in ((optax.adam(0.05), "l2"), (solvers.GradientDescent(), "net")):
        keywords = {"loss": losses.logistic, **SETTINGS[setting](1.0)}
        solved = jax.jit(partial(jaxreg.solve, solver=solver, **keywords))(X, y)
        assert solved.converged
        assert_allclose(params(solved), jaxreg.fit(X, y, **keywords).params, rtol=1e-3)


@pytest.mark.slow
def test_columns_of_y_are_separate_targets():
    x = np.arange(4)
    assert_allclose(params(jaxreg.solve(x, np.stack([1 + x, 3 - 2 * x], 1))), [[1, 1], [3, -2]], atol=1e-5)
    assert jax.eval_shape(jaxreg.solve, x, x[:, None]).coef.shape == (1,)
    assert jax.eval_shape(lambda: jaxreg.solve(x, x, loss=[losses.squared] * 3)).coef.shape == (3, 1)


def test_classes_match_fit_with_their_gradient(rng, x64):
    X, y = design(rng, 60, 2)[0], rng.integers(0, 3, 60)

    def coef(strength):
        solved = jaxreg.solve(X, y, loss=losses.multinomial, penalty=penalties.l2(strength))
        return params(solved), solved.converged

    found, slope, converged = jax.jit(lambda a: jax.jvp(coef, (a,), (1.0,), has_aux=True))(0.1)
    low, high = (
        jaxreg.fit(X, y, loss=losses.multinomial, penalty=penalties.l2(0.1 + h)) for h in (-1e-6, 1e-6)
    )
    assert converged
    assert_allclose(found, (low.params + high.params) / 2, rtol=1e-7)
    assert_allclose(slope, (high.params - low.params) / 2e-6, rtol=1e-4)


def test_every_product_is_at_full_precision():
    def slope(y):
        return jaxreg.solve(jnp.ones((5, 2)), y, penalty=penalties.l2(1.0)).coef[0]

    lines = jax.jit(jax.grad(slope)).lower(jnp.ones(5)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


def test_sparse_input_is_sent_to_fit():
    with pytest.raises(TypeError, match=r"use jaxreg\.fit"):
        jaxreg.solve(scipy.sparse.eye_array(3), np.ones(3))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"y": np.ones(3)}, "y must have one value per row"),
        ({"X": np.ones((4, 2, 2))}, "use vmap"),
        ({"weights": np.ones((4, 2))}, "weights must have one value per row"),
        ({"penalty": penalties.l2([1, 2, 3])}, "one per coefficient"),
        ({"start": np.ones(2)}, r"start must have shape \(3,\)"),
        ({"loss": losses.multinomial, "offset": np.ones(4)}, "offset must have 2 columns"),
        ({"loss": losses.multinomial, "start": np.ones(3)}, r"start must have shape \(2, 3\)"),
        ({"loss": [losses.multinomial]}, "pass it alone"),
        ({"loss": losses.huber()}, "needs the threshold"),
        ({"loss": losses.absolute, "solver": solvers.ClosedForm()}, "cannot handle"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.solve(**{"X": np.ones((4, 2)), "y": np.ones(4), **keywords})


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [losses.quantile(0.9), lambda p, y: jnp.maximum(1 - p * jnp.sign(y), 0)],
    ids=["quantile", "hinge"],
)
def test_kinked_losses_in_float32_reach_the_minimum_to_its_rounding(rng, loss):
    keywords = {"loss": loss, "penalty": penalties.l2(0.01, standardize=True)}
    for _ in range(4):
        X, signal = design(rng, 3001, 8)
        X, y = X.astype(np.float32), (signal + rng.standard_t(3, 3001)).astype(np.float32)
        solved, wanted = jaxreg.solve(X, y, **keywords), jaxreg.fit(X, y, **keywords)
        found = np.asarray(params(solved), float)
        with jax.enable_x64(True):
            value = jaxreg.objective(X.astype(float), y.astype(float), **keywords)(found)
        assert solved.converged and float(value) < wanted.value * (1 + np.finfo(np.float32).eps)
        assert_allclose(found[0] + X @ found[1:], wanted.predict(X), atol=2e-3)


def test_a_solver_of_ones_own_is_refused():
    class Own(jaxreg.solvers.Solver):
        def run(self, problem, start):
            raise AssertionError

    with pytest.raises(ValueError, match="not Own"):
        jaxreg.solve([1.0, 2], [1.0, 3], solver=Own())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.squared, losses.logistic], ids=str)
def test_large_columns_are_solved_and_differentiated_in_blocks(rng, x64, loss):
    X, signal = design(rng, 70_001, 15)
    X[:, 0] += 1e5
    y, weights = targets(rng, loss, signal), rng.integers(1, 3, len(X)) * (np.arange(len(X)) > 9000) * 1.0
    X[0], nudge = np.nan, rng.normal(size=len(X)) * (weights > 0)

    @jax.jit
    def solved(X):
        def params_and_value(weights):
            solved = jaxreg.solve(X, y, loss=loss, weights=weights)
            return jnp.append(params(solved), solved.value)

        return jax.jvp(params_and_value, (weights,), (nudge,))

    def fitted(X, step):
        fit = jaxreg.fit(X, y, loss=loss, weights=weights + step * nudge)
        return np.append(fit.params, fit.value)

    nearly_dependent = np.column_stack([X[:, :-1], X[:, 1] * (1 + 1e-5 * rng.normal(size=len(X)))])
    for x in (X, nearly_dependent):
        found, change = solved(x)
        assert_allclose(found, fitted(x, 0), rtol=1e-7)
        assert_allclose(change, (fitted(x, 0.01) - fitted(x, -0.01)) / 0.02, rtol=1e-3)


@pytest.mark.slow
def test_a_duplicate_column_beside_a_nearly_dependent_one_loses_no_direction(x64):
    case = draw(201408, solver="default", form="array", n=40, d=5, loss="squared")
    solved = jaxreg.solve(case.X, case.y)
    with pytest.warns(jaxreg.RankWarning):
        wanted = jaxreg.fit(case.X, case.y).predict(case.X)
    assert_allclose(solved.intercept + case.X @ solved.coef, wanted, atol=1e-6 * np.std(case.y))


@pytest.mark.slow
def test_a_float32_quantile_gradient_is_that_of_the_vertex():
    loss = losses.quantile(0.31)
    gradient = jax.jit(jax.grad(lambda y, X: jaxreg.solve(X, y, loss=loss).coef[0]))
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 4)).astype(np.float32)
        y = (X[:, 0] + rng.normal(size=120)).astype(np.float32)
        touching, expected = np.argsort(abs(jaxreg.fit(X, y, loss=loss).residuals))[:5], np.zeros(120)
        expected[touching] = np.linalg.inv(np.column_stack([np.ones(5), X[touching]]))[1]
        np.testing.assert_allclose(gradient(y, X), expected, atol=1e-3 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("span", [600, 86_400], ids=["ten minutes", "a day"])
def test_float32_timestamps_give_the_slopes_of_fit(rng, span):
    start, duration = rng.uniform(0, span, 500), rng.uniform(0, 600, 500)
    X = np.column_stack([1.7e9 + start, 1.7e9 + start + duration]).astype(np.float32)
    y = (0.01 * duration + 6 * start / span + rng.normal(size=500)).astype(np.float32)
    solved = jaxreg.solve(X, y)
    assert solved.converged
    assert_allclose(solved.coef, jaxreg.fit(X, y).coef, rtol=1e-3)


@pytest.mark.slow
def test_only_derivatives_that_need_an_unconverged_result_are_nan():
    x = jnp.arange(6.0)
    overlapping_and_separated = jnp.array([[0, 1, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1]]).T

    def slopes(scale):
        return jaxreg.solve(scale * x, overlapping_and_separated, loss=losses.logistic).coef[:, 0]

    def derivatives(scale):
        return slopes(scale), jax.jacfwd(slopes)(scale), jax.jacrev(slopes)(scale)

    values, forward, reverse = jax.jit(derivatives)(1.0)
    assert np.isfinite(values).all()
    assert_allclose([forward, reverse], [[-values[0], np.nan]] * 2, rtol=1e-4)


@pytest.mark.slow
def test_a_start_at_the_minimum_saves_the_steps(rng, x64):
    X, y = sample(rng, losses.logistic)
    expected = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    nearly_dependent = np.column_stack([X[:, :2], X[:, 0] * (1 + 1e-5 * rng.normal(size=60))])
    run = jax.jit(lambda X, y, start: jaxreg.solve(X, y, loss=losses.logistic, start=start))
    for x in (nearly_dependent, X):
        cold = run(x, y, np.zeros(4))
        warm = run(x, y, params(cold))
        assert cold.converged and warm.converged
        assert warm.steps <= 1 < cold.steps
    assert_allclose(params(warm), expected.params, rtol=1e-7)
    assert_allclose(warm.value, -expected.llf / 60, rtol=1e-12)
    assert np.isnan(run(X, y, np.full(4, np.nan)).coef).all()
    separated = 1.0 * (X[:, 0] > np.median(X[:, 0]))
    assert not run(X, separated, params(run(X, separated, np.zeros(4)))).converged


@pytest.mark.slow
def test_a_start_picks_the_minimum_and_has_no_derivative():
    y = jnp.array([0.0, 0.0, 0.0, 10.0, 10.0])

    def level(start):
        return jaxreg.solve(jnp.ones((5, 0)), y, loss=losses.tukey(2.0), start=start).intercept

    found, slope = jax.jit(jax.value_and_grad(level))(9.5)
    assert_allclose([found, slope], [10, 0], atol=1e-5)


@pytest.mark.slow
def test_a_result_is_the_carry_of_a_scan_and_unpacks_into_three(rng):
    X, y = sample(rng, losses.squared)
    Y = np.column_stack([y, -y])

    def step(last, strength):
        return jaxreg.solve(X, Y, penalty=penalties.l1(strength), start=params(last)), None

    shapes = jax.eval_shape(jaxreg.solve, X, Y)
    last = jax.lax.scan(step, jax.tree.map(jnp.zeros_like, shapes), jnp.array([0.1, 0.01]))[0]
    coef, _, converged = last
    assert converged.all() and last[0] is coef
    assert_allclose(last.value, jaxreg.fit(X, y, penalty=penalties.l1(0.01)).value, rtol=1e-5)


@pytest.mark.slow
def test_a_vector_loss_takes_offsets_and_weights_with_their_derivatives(rng, x64):
    X, y = design(rng, 60, 2)[0], rng.integers(0, 3, 60)
    offset, weights = rng.normal(size=(60, 3)), rng.uniform(1, 2, 60) * (np.arange(60) > 0)
    moves = rng.normal(size=(60, 3)), rng.uniform(size=60)
    keywords = {"loss": losses.multinomial, "penalty": penalties.l1(0.01, standardize=True)}

    def solved(offset, weights):
        found = jaxreg.solve(X, y, offset=offset, weights=weights, **keywords)
        return jnp.append(params(found), found.value)

    def fitted(step):
        fit = jaxreg.fit(X, y, offset=offset + step * moves[0], weights=weights + step * moves[1], **keywords)
        return np.append(fit.params, fit.value)

    with jax.numpy_rank_promotion("raise"):
        found, change = jax.jit(lambda *at: jax.jvp(solved, at, moves))(offset, weights)
    assert_allclose(found, fitted(0), rtol=1e-7)
    assert_allclose(change, (4 * fitted(1e-4) - 3 * fitted(0) - fitted(2e-4)) / 2e-4, rtol=1e-4, atol=1e-9)


@pytest.mark.slow
def test_first_order_solvers_take_a_vector_loss_and_see_separation(x64):
    x, overlapping = np.arange(9.0), np.array([0, 1, 0, 1, 2, 1, 2, 0, 2])
    own = losses.vector(optax.softmax_cross_entropy_with_integer_labels, size=3)
    run = jax.jit(lambda y: jaxreg.solve(x, y, loss=own, solver=solvers.GradientDescent()))
    expected = sm.MNLogit(overlapping, sm.add_constant(x)).fit(disp=0).params.T
    found = run(overlapping)
    assert found.converged
    assert_allclose(params(found)[1:] - params(found)[0], expected, atol=1e-6)
    assert not run(np.sort(overlapping)).converged


def test_the_certificate_overrules_a_solver_that_stops_early(rng, monkeypatch):
    def hasty(problem, solver, start, conditioning):
        point = jnp.zeros(problem.size)
        return Run(point, True, 0, problem.evaluate(point), 0.0), None

    monkeypatch.setattr(pipeline, "run_solver", hasty)
    assert not jaxreg.solve(*sample(rng, losses.squared), solver=solvers.GradientDescent()).converged


def test_a_categorical_column_is_not_taken_for_numbers():
    frame = pd.DataFrame({"x": [1.0, 2, 4], "level": pd.Categorical([1, 2, 3])})
    with pytest.raises(TypeError, match="categorical column"):
        jaxreg.solve(frame, np.ones(3))
