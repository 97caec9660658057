import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxreg
from jaxreg import losses, penalties
from jaxreg.solvers import GradientDescent, Optax
from tests.support import design, targets


@pytest.fixture
def data(rng):
    X, signal = design(rng, 300, 4)
    return X, 1e5 * (3 + targets(rng, losses.squared, signal))


@pytest.mark.parametrize(
    "solver",
    [
        GradientDescent(),
        optax.adam(0.05),
        optax.lbfgs(),
        optax.sgd(0.2, momentum=0.8, nesterov=True),
        optax.adam(optax.cosine_decay_schedule(0.1, 3000)),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20, store_grad=True)),
    ],
    ids=["gd", "adam", "lbfgs", "nesterov", "schedule", "backtracking"],
)
def test_reaches_the_closed_form_in_any_units(data, rng, solver):
    options = {"weights": rng.random(300), "offset": 1e4 * rng.random(300), "penalty": penalties.l2(0.5)}
    fit, exact = jaxreg.fit(*data, solver=solver, **options), jaxreg.fit(*data, **options)
    assert fit.converged
    assert_allclose(fit.params, exact.params, rtol=1e-6)
    assert fit.value == pytest.approx(exact.value, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.poisson, losses.gamma, losses.huber(), optax.log_cosh])
def test_gradient_descent_backtracks_to_newtons_answer(rng, loss):
    X, signal = design(rng, 300, 4)
    y = targets(rng, loss, 3 * signal)
    fit = jaxreg.fit(X, y, loss=loss, solver=GradientDescent())
    assert_allclose(fit.params, jaxreg.fit(X, y, loss=loss).params, rtol=1e-5)
    assert np.all(np.diff(fit.history.values) <= 1e-10 * abs(fit.value))


def test_proximal_gradient_descent(rng):
    X, y = design(rng, 100, 6)
    options = {"penalty": penalties.l1(0.2, standardize=True), "bounds": (-0.01, None)}
    assert_allclose(
        jaxreg.fit(X, y, solver=GradientDescent(), **options).coef,
        jaxreg.fit(X, y, **options).coef,
        rtol=1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 3), (20, 120)])
@pytest.mark.parametrize("loss", [losses.squared, optax.log_cosh], ids=["gram", "rows"])
def test_an_explicit_step_runs_the_textbook_iteration(rng, loss, shape):
    X, y, w = rng.normal(1, 1, shape), rng.normal(0, 1, shape[0]), rng.normal(0, 1, shape[1] + 1)
    options = {"loss": loss, "penalty": penalties.l2(0.1)}
    fit = jaxreg.fit(X, y, solver=GradientDescent(0.005, max_steps=20, tol=0), start=w, **options)
    with jax.enable_x64(True):
        f = jax.jit(jax.value_and_grad(jaxreg.objective(X, y, **options)))
        for step in range(21):
            value, gradient = map(np.asarray, f(w))
            assert_allclose(fit.history.params[step], w, atol=1e-12)
            assert_allclose(
                [fit.history.values[step], fit.history.grad_norms[step]], [value, np.linalg.norm(gradient)]
            )
            w = w - 0.005 * gradient
    assert len(fit.history) == 21


def test_the_default_step_shrinks_the_error_as_the_condition_number_predicts(data):
    X, y = data[0][:, :2], data[1]
    spectrum = np.linalg.eigvalsh(np.corrcoef(X.T))
    gaps = jaxreg.compare(X, y, solvers={"gd": GradientDescent()}).gaps["gd"]
    assert (gaps[5] / gaps[4]) ** 0.5 == pytest.approx(
        np.ptp(spectrum) / (spectrum[0] + spectrum[-1]), rel=1e-9
    )


@pytest.mark.parametrize("excess", [1.001, 3, 1e200])
def test_divergence_reports_the_largest_stable_step(data, excess):
    X, y = data
    A = np.column_stack([np.ones(300), X])
    stable = 2 / np.linalg.eigvalsh(A.T @ A / 300)[-1]
    with pytest.warns(jaxreg.ConvergenceWarning, match=f"diverged.*{stable:.4g}"):
        fit = jaxreg.fit(X, y, solver=GradientDescent(excess * stable))
    assert not fit.converged
    assert np.isfinite(fit.params).all()
    assert np.isfinite(fit.history.values).all()
    assert fit.value == pytest.approx(fit.history.values.min())


def test_adam_returns_its_best_point_after_leaving_it(data):
    fit = jaxreg.fit(*data, solver=Optax(optax.adam(0.05), max_steps=3000, tol=0))
    assert len(fit.history) == 3001
    assert fit.history.values[1500:].max() > fit.value * (1 + 1e-8)
    assert_allclose(fit.params, jaxreg.fit(*data).params, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "n"), [(losses.squared, 2000), (losses.logistic, 30_000)], ids=repr)
def test_mini_batches_are_seeded_and_approach_the_optimum(rng, loss, n):
    X, signal = design(rng, n, 3)
    y = targets(rng, loss, signal)

    def run(seed):
        with pytest.warns(jaxreg.ConvergenceWarning, match="Mini-batches"):
            return jaxreg.fit(
                X, y, loss=loss, solver=GradientDescent(batch_size=32, max_steps=4000, seed=seed)
            )

    first = run(1)
    assert np.array_equal(first.history.params, run(1).history.params)
    assert not np.array_equal(first.params, run(2).params)
    assert first.history.steps[-1] == 4000
    assert first.value == pytest.approx(jaxreg.fit(X, y, loss=loss).value, rel=1e-3)


@pytest.mark.slow
def test_new_data_rows_and_strengths_compile_nothing(rng):
    def fits(n, number):
        X, signal = design(rng, n, 3)
        y, penalty = targets(rng, losses.logistic, signal), penalties.l2(number)
        jaxreg.fit(X, y, penalty=penalty, solver=optax.adam(0.05))
        jaxreg.fit(X, y, penalty=penalty, solver=GradientDescent(), loss=losses.logistic)
        jaxreg.fit(X, y, penalty=penalty, loss=losses.huber(number))
        jaxreg.fit(X, y, penalty=penalty, loss=lambda p, y: jnp.exp(p) - y * p)

    def listen(event, duration, **_):
        compiles.extend([event] * ("backend_compile" in event))

    compiles = []
    fits(800, 0.1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    fits(900, 0.2)
    assert compiles == []
    jaxreg.fit([1, 2], [1, 3], loss=lambda p, y: 1.2345 * (p - y) ** 2, solver=GradientDescent())
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles


@pytest.mark.parametrize("settings", [{"step_size": -1}, {"max_steps": 1.5}, {"tol": -1}, {"batch_size": 0}])
def test_senseless_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        GradientDescent(**settings)


@pytest.mark.parametrize("solver", [GradientDescent(), optax.adam(0.05)], ids=["gd", "adam"])
def test_an_effect_a_billion_times_fainter_than_the_others_is_resolved(rng, solver):
    X = rng.normal(2, 1, (300, 4)) + rng.normal(size=(300, 1))
    truth = np.array([3, 1e9, 1, -2e9, 1e9])
    fit = jaxreg.fit(X, truth[0] + X @ truth[1:], solver=solver)
    assert fit.converged
    assert_allclose(fit.params, truth, rtol=1e-3)


def test_a_coefficient_on_its_bound_equals_it(rng):
    X, y = design(rng, 100, 6)
    low = jaxreg.fit(X, y).coef + 0.37 / X.std(axis=0)
    fit = jaxreg.fit(X, y, bounds=(low, None), solver=GradientDescent())
    assert np.array_equal(fit.coef == low, jaxreg.fit(X, y, bounds=(low, None)).coef == low)


def test_sparse_rows_too_large_to_be_made_dense(rng):
    """As a dense array they would take 3.2 GB, which is refused."""
    n, d = 10_000, 40_000
    stamps = scipy.sparse.csr_array(1.8e9 + rng.normal(size=(n, 1)))
    X = scipy.sparse.hstack([scipy.sparse.random_array((n, d), density=1e-4, rng=rng), stamps], format="csr")
    y, weights = X @ rng.normal(size=d + 1) + rng.normal(size=n), rng.integers(0, 3, n)
    options = {"penalty": penalties.l2(1e-3), "weights": weights, "offset": rng.normal(size=n)}
    y -= y.mean()
    fit, exact = jaxreg.fit(X, y, solver=GradientDescent(), **options), jaxreg.fit(X, y, **options)
    assert fit.converged
    assert_allclose(fit.coef, exact.coef, atol=1e-6)
    assert_allclose(fit.history.params[-1], fit.params)  # A thinned history still ends on the last step.


@pytest.mark.slow
def test_sparse_mini_batches_take_the_steps_of_dense_ones(rng):
    X = scipy.sparse.random_array((3000, 1500), density=2e-3, rng=rng, format="csr")
    solver = GradientDescent(0.02, standardize=True, batch_size=200, max_steps=10, tol=0)
    options = {"y": rng.random(3000), "loss": losses.gamma, "penalty": penalties.l1(1e-5), "solver": solver}
    found, wanted = (jaxreg.fit(x, **options).history for x in (X, X.toarray()))
    assert_allclose(found.params, wanted.params, atol=1e-10)
    assert found.params[-1].any()


@pytest.fixture
def classes(rng):
    X = rng.normal(1, 1, (200, 3))
    return X, (X + rng.gumbel(size=(200, 3))).argmax(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [GradientDescent(), optax.adam(0.05)], ids=["gd", "adam"])
def test_classes_match_scikit_learn(classes, solver):
    fit = jaxreg.fit(*classes, loss=losses.multinomial, penalty=penalties.l2(1 / 200), solver=solver)
    expected = LogisticRegression(solver="newton-cg", tol=1e-12).fit(*classes)
    assert fit.converged
    assert_allclose(fit.coef, expected.coef_, rtol=1e-6)
    assert_allclose(fit.intercept, expected.intercept_, rtol=1e-6)


def test_proximal_gradient_descent_on_classes(classes, rng):
    options = {"loss": losses.multinomial, "penalty": penalties.l1(0.05), "offset": rng.normal(size=(200, 3))}
    fit = jaxreg.fit(*classes, solver=GradientDescent(), **options)
    assert fit.converged and (fit.coef == 0).any()
    assert_allclose(fit.params, jaxreg.fit(*classes, **options).params, rtol=1e-6)


def test_an_explicit_step_on_classes_runs_the_textbook_iteration(classes):
    X, y = classes
    A, w = np.column_stack([np.ones(200), X]), np.zeros((3, 4))
    history = jaxreg.fit(
        X, y, loss=losses.multinomial, solver=GradientDescent(0.5, max_steps=5, tol=0)
    ).history
    for step in range(6):
        logs = scipy.special.log_softmax(A @ w.T, axis=1)
        gradient = (np.exp(logs) - np.eye(3)[y]).T @ A / 200
        assert_allclose(history.params[step], w, atol=1e-12)
        assert_allclose(history.values[step], -logs[np.arange(200), y].mean())
        assert_allclose(history.grad_norms[step], np.linalg.norm(gradient))
        w -= 0.5 * gradient


@pytest.mark.slow
@pytest.mark.parametrize("solver", [GradientDescent(), optax.lbfgs()], ids=["gd", "lbfgs"])
def test_separated_classes_have_no_minimum_under_a_first_order_solver(solver):
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(np.arange(9.0), np.arange(9) // 3, loss=losses.multinomial, solver=solver)


@pytest.mark.slow
def test_sparse_classes_take_the_steps_of_dense_ones(rng):
    X = scipy.sparse.random_array((3000, 1500), density=2e-3, rng=rng, format="csr")
    solver = GradientDescent(batch_size=200, max_steps=5, tol=0)
    options = {"y": rng.integers(0, 3, 3000), "loss": losses.multinomial, "penalty": penalties.l2(1e-3)}
    found, wanted = (jaxreg.fit(x, solver=solver, **options).history for x in (X, X.toarray()))
    assert_allclose(found.params, wanted.params, atol=1e-8)
    assert found.params[-1].any()
