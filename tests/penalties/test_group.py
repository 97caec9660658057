"""The group lasso, against a conic solver and against the properties of its proximal map."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxreg
from jaxreg import losses, penalties, solvers
from jaxreg.penalties.arguments import regularizer_of
from jaxreg.penalties.coefficients import Coefficients

LABELS = np.array([7, 2, 7, 2, 9, 9, 9, 4, 7, 5, 5, 2])


def sample(n=80, p=12, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, X[:, :4] @ [1.5, -1, 1, 0.5] + rng.normal(size=n)


def conic_minimum(X, y, loss, strength, labels, l1=0.0, l2=0.0, weights=None):
    """The least objective, and its coefficients."""
    cp = pytest.importorskip("cvxpy")
    count = 3 if loss == "multinomial" else 1
    coef, intercept = cp.Variable((X.shape[1], count)), cp.Variable((1, count))
    scores = X @ coef + np.ones((len(y), 1)) @ intercept
    eta = scores[:, 0]
    rows = {
        "squared": lambda: cp.square(eta - y) / 2,
        "logistic": lambda: cp.logistic(eta) - cp.multiply(y, eta),
        "poisson": lambda: cp.exp(eta) - cp.multiply(y, eta),
        "absolute": lambda: cp.abs(eta - y),
        "hinge": lambda: cp.pos(1 - cp.multiply(2 * y - 1, eta)),
        "multinomial": lambda: cp.log_sum_exp(scores, 1) - cp.sum(cp.multiply(np.eye(3)[y], scores), 1),
    }[loss]()
    weights = np.ones(len(y)) if weights is None else weights
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    norms = sum(np.sqrt(len(among)) * cp.sum(cp.norm(coef[among], axis=0)) for among in members)
    penalty = strength * norms + l1 * cp.sum(cp.abs(coef)) + l2 * cp.sum_squares(coef) / 2
    problem = cp.Problem(cp.Minimize(weights @ rows / weights.sum() + penalty))
    problem.solve(solver="CLARABEL")

    def objective_at(fit):
        coef.value, intercept.value = np.atleast_2d(fit.coef).T, np.reshape(fit.intercept, (1, count))
        return problem.objective.value

    return problem.value, coef.value.T.squeeze(), objective_at


def assert_is_minimum(fit, *problem, **keywords):
    least, coef, objective_at = conic_minimum(*problem, **keywords)
    assert fit.converged
    assert objective_at(fit) <= least + 1e-8 * abs(least)
    return coef


def hinge(prediction, target):
    return jnp.maximum(0, 1 - (2 * target - 1) * prediction)


def targets(loss, y):
    if loss == "multinomial":
        return np.digitize(y, [-1, 1])
    return {"logistic": y > 0, "hinge": y > 0, "poisson": np.round(np.exp(y / 3))}.get(loss, y) * 1.0


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "absolute", "hinge", "multinomial"])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.03, 0.01)])
def test_every_loss_reaches_the_conic_minimum_with_exact_zeros(loss, l1, l2):
    X, y = sample()
    y, weights = targets(loss, y), np.random.default_rng(1).uniform(0.5, 2, len(y))
    penalty = penalties.group(0.08, LABELS) + penalties.l1(l1) + penalties.l2(l2)
    own = hinge if loss == "hinge" else getattr(losses, loss)
    fit = jaxreg.fit(X, y, loss=own, penalty=penalty, weights=weights)
    coef = assert_is_minimum(fit, X, y, loss, 0.08, LABELS, l1, l2, weights)
    assert np.array_equal(fit.coef == 0, abs(coef) < 1e-5) and not fit.coef.all()


@pytest.mark.parametrize("loss", ["squared", "logistic", "absolute"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_wide_data(loss, form):
    X, y = sample(30, 240)
    X, y, labels = X * (abs(X) > 1), targets(loss, y), np.arange(240) % 60
    fit = jaxreg.fit(form(X), y, loss=getattr(losses, loss), penalty=penalties.group(0.02, labels))
    assert_is_minimum(fit, X, y, loss, 0.02, labels)


@pytest.mark.parametrize("loss", ["squared", "logistic", "absolute"])
def test_copies_constants_and_units_a_million_apart_within_a_group(loss):
    X, y = sample()
    X[:, 4:7], X[:, 8], y = X[:, [0, 1, 1]], 3, targets(loss, y)
    X *= 10.0 ** np.resize([3, 0, -3, 1], 12)
    fit = jaxreg.fit(X, y, loss=getattr(losses, loss), penalty=penalties.group(0.05, LABELS))
    assert_is_minimum(fit, X, y, loss, 0.05, LABELS)


def test_powers_of_years_that_float64_cannot_resolve_do_not_pass_for_converged():
    years = np.linspace(1950, 2020, 100)
    powers, y = years[:, None] ** np.arange(1, 8), np.sin(years / 8)
    with pytest.warns(jaxreg.ConvergenceWarning, match="too nearly dependent"):
        assert not jaxreg.fit(powers, y, penalty=penalties.group(1e-4)).converged
    assert jaxreg.fit(powers, y, penalty=penalties.group(1e-4, [0] * 7, standardize=True)).converged


def test_standardized_groups_ignore_units():
    X, y = sample()
    units = np.geomspace(1e-6, 1e6, 12)
    fit = jaxreg.fit((X + 100) * units, y, penalty=penalties.group(0.2, LABELS, standardize=True))
    plain = jaxreg.fit(X / X.std(axis=0), y, penalty=penalties.group(0.2, LABELS))
    np.testing.assert_allclose(fit.coef * units * X.std(axis=0), plain.coef, rtol=1e-9)


def test_groups_of_one_are_the_lasso():
    X, y = sample()
    lasso = jaxreg.fit(X, y, penalty=penalties.l1(0.1))
    np.testing.assert_allclose(
        jaxreg.fit(X, y, penalty=penalties.group(0.1)).params, lasso.params, rtol=1e-10
    )


def test_terms_are_the_default_groups_and_have_every_level():
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=90), "a": list("pqr") * 30, "b": rng.choice(list("uvw"), 90)})
    frame["y"] = frame.x + 2 * (frame.a == "p") + rng.normal(size=90) / 3
    fit = jaxreg.fit("y ~ x + a + b", frame, penalty=penalties.group(0.1))
    X = pd.get_dummies(frame[["x", "a", "b"]]).to_numpy(float)
    assert_is_minimum(fit, X, frame.y.to_numpy(), "squared", 0.1, np.repeat([0, 1, 2], [1, 3, 3]))
    assert fit.coef[:4].all() and not fit.coef[4:].any()
    named = jaxreg.fit("y ~ x + a + b", frame, penalty=penalties.group({"b": 1.0}))
    np.testing.assert_allclose(named.params[:4], jaxreg.fit("y ~ x + a", frame).params)


def test_unnamed_groups_are_free_and_may_be_redundant_or_bounded():
    X, y = sample(p=5)
    X[:, 2] = X[:, 0]
    penalty = penalties.group({"rest": 10.0}, ["free"] * 3 + ["rest"] * 2)
    fit = jaxreg.fit(X, y, penalty=penalty)
    np.testing.assert_allclose(fit.predict(X), jaxreg.fit(X[:, :2], y).predict(X[:, :2]))
    bounded = jaxreg.fit(X, y, penalty=penalty, bounds={1: (0, None)})
    np.testing.assert_allclose(bounded.predict(X), jaxreg.fit(X[:, 0], y).predict(X[:, 0]))


def test_gradient_descent_agrees_with_newton():
    X, y = sample()
    X, penalty = X * np.geomspace(0.1, 10, 12), penalties.group(0.2, LABELS) + penalties.l1(0.02)
    fit, newton = (jaxreg.fit(X, y, penalty=penalty, solver=s) for s in (solvers.GradientDescent(), None))
    assert fit.converged and np.array_equal(fit.coef == 0, newton.coef == 0)
    np.testing.assert_allclose(fit.params, newton.params, atol=1e-5)


def sparse_group_regularizer(scale):
    penalty = penalties.group(0.5, LABELS) + penalties.l1(0.2)
    return regularizer_of(penalty, None, Coefficients.of(np.ones(12), True)).rescaled(scale)


@pytest.mark.parametrize("seed", range(5))
def test_prox_is_exact_for_a_step_per_coordinate(seed):
    rng = np.random.default_rng(seed)
    regularizer = sparse_group_regularizer(10 ** rng.uniform(-3, 3, 13))
    point, steps = rng.normal(size=13), 10 ** rng.uniform(-2, 1, 13)
    found = regularizer.prox(point, steps)
    np.testing.assert_allclose(regularizer.kkt_residual(found, (found - point) / steps), 0, atol=1e-11)
    np.testing.assert_allclose(
        found, regularizer.minimize_model(np.diag(1 / steps), 0 * point, point), rtol=1e-9
    )
    differences = [
        regularizer.prox(point + h, steps) - regularizer.prox(point - h, steps) for h in 1e-6 * np.eye(13)
    ]
    jacobian = regularizer.prox_jacobian(point, steps).toarray()
    np.testing.assert_allclose(jacobian, np.transpose(differences) / 2e-6, atol=1e-6)


@pytest.mark.parametrize("stiffness", [0, 1e6, 1e12])
def test_models_with_singular_or_stiff_hessians_are_solved_to_rounding(stiffness):
    rng = np.random.default_rng(0)
    regularizer = sparse_group_regularizer(np.full(13, 20.0))
    for start in rng.normal(size=(10, 13)):
        rows = rng.normal(size=(5, 13))
        hessian = rows.T @ rows + stiffness * rows[:2].T @ rows[:2]
        hessian += np.diag(1e-14 * hessian.diagonal())
        gradient = rng.normal(size=5) @ rows
        found = regularizer.minimize_model(hessian, gradient, start)
        residual = regularizer.kkt_residual(found, gradient + hessian @ (found - start))
        assert abs(residual).max() < 1e-13 * hessian.max()


def test_derivatives_trace_and_are_finite_at_groups_of_zeros():
    point = np.append(1, np.where(LABELS == 9, 0, np.arange(1.0, 13)))

    def gradient(point, strength, deviations):
        penalty = penalties.group({7: strength, 9: 1.0, 2: 2.0}, LABELS, standardize=True)
        regularizer = penalty.regularizer(Coefficients.of(deviations, True)).tiled(2).take(slice(13))
        return regularizer.times(2.0).nonsmooth_gradient(point)

    with jax.enable_x64(True):
        traced = np.asarray(jax.jit(jax.jacrev(gradient))(point, 0.5, jnp.ones(12)))
    host = penalties.group({7: 1.0, 9: 2.0, 2: 4.0}, LABELS).regularizer(Coefficients.of(np.ones(12), True))
    np.testing.assert_allclose(traced, host.hessian(point), atol=1e-14)


def test_value_prox_and_pickling():
    penalty = pickle.loads(pickle.dumps(penalties.group(2.0, ["a", ("b", 1), "a"]).scaled(0.5)))
    coef = np.array([3.0, -0.5, 4.0])
    assert penalty(coef) == pytest.approx(5 * 2**0.5 + 0.5)
    np.testing.assert_allclose(penalty.prox(coef, 2**-0.5), [2.4, 0, 3.2])


@pytest.mark.parametrize(
    ("strength", "groups", "error", "message"),
    [
        (0.1, [0, 0], ValueError, "2 labels; pass 3"),
        (0.1, [[0, 1], [2]], TypeError, "one label for each"),
        (0.1, 3, TypeError, "one label for each"),
        (0.1, [0, np.nan, 1], ValueError, "missing label"),
        (-1, None, ValueError, "not negative"),
        ([1, 2, 3], None, ValueError, "one number, or a dict"),
        ({"x0": 1}, ["a", "a", "b"], ValueError, "'x0' and 'x1' are in one group"),
        ({"c": 1}, ["a", "a", "b"], ValueError, "no column"),
    ],
)
def test_bad_arguments_are_named(strength, groups, error, message):
    with pytest.raises(error, match=message):
        jaxreg.fit(np.eye(3), [1, 2, 3], penalty=penalties.group(strength, groups))
