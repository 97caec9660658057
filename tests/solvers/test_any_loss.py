"""Every convex loss with every penalty, against statsmodels and a conic solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties, solvers
from tests.support import conic_minimum, design, targets


def signs(rng, signal):
    return np.sign(signal + rng.standard_normal(len(signal)))


CONIC = {
    "squared": (losses.squared, lambda cp, p, y: cp.square(p - y) / 2),
    "absolute": (losses.absolute, lambda cp, p, y: cp.abs(p - y)),
    "quantile": (losses.quantile(0.9), lambda cp, p, y: cp.maximum(0.1 * (p - y), 0.9 * (y - p))),
    "huber": (losses.huber(0.5), lambda cp, p, y: cp.huber(p - y, 0.5) / 2),
    "log_cosh": (losses.log_cosh, lambda cp, p, y: cp.logistic(2 * (p - y)) - (p - y) - np.log(2)),
    "logistic": (losses.logistic, lambda cp, p, y: cp.logistic(p) - cp.multiply(y, p)),
    "poisson": (losses.poisson, lambda cp, p, y: cp.exp(p) - cp.multiply(y, p)),
    "gamma": (losses.gamma, lambda cp, p, y: cp.multiply(y, cp.exp(-p)) + p),
    "own abs": (lambda p, y: jnp.abs(p - y), lambda cp, p, y: cp.abs(p - y)),
    "own hinge": (lambda p, y: jnp.maximum(0, 1 - y * p), lambda cp, p, y: cp.pos(1 - cp.multiply(y, p))),
    "own tube": (
        lambda p, y: jnp.maximum(jnp.abs(p - y) - 0.3, 0),
        lambda cp, p, y: cp.pos(cp.abs(p - y) - 0.3),
    ),
    "own power": (lambda p, y: jnp.abs(p - y) ** 1.5, lambda cp, p, y: cp.power(cp.abs(p - y), 1.5)),
}
TERMS = {
    "none": {},
    "l2": {"l2": 0.1},
    "l1": {"l1": 0.03},
    "mixed": {"l1": 0.03, "l2": 0.05, "some free": True},
    "bounds": {"low": -0.05, "high": 0.2},
    "all": {"l1": 0.02, "l2": 0.02, "low": 0.0, "high": 0.5},
}


def check_against_conic(seed, name, terms, n, d):
    rng, (loss, conic) = np.random.default_rng(seed), CONIC[name]
    X, signal = design(rng, n, d)
    y = signs(rng, signal) if name == "own hinge" else targets(rng, loss, signal)
    weights, offset, terms = rng.uniform(0.2, 3, n), rng.normal(0, 0.2, n), dict(terms)
    charged = np.arange(d) > 1 if terms.pop("some free", False) else np.ones(d)
    l1, l2 = (terms.pop(part, 0) * charged for part in ("l1", "l2"))
    options = {"weights": weights, "offset": offset, "penalty": penalties.Penalty(l1, l2)}
    fit = jaxreg.fit(X, y, loss=loss, bounds=(terms.get("low"), terms.get("high")), **options)
    with jax.enable_x64(True):
        value = float(jaxreg.objective(X, y, loss=loss, **options)(fit.params))
    assert fit.converged
    assert fit.value == pytest.approx(value, rel=1e-9, abs=1e-12)
    assert value == pytest.approx(
        conic_minimum(conic, X, y, weights, offset, l1, l2, **terms), rel=2e-7, abs=2e-8
    )
    assert np.all((fit.coef >= terms.get("low", -np.inf)) & (fit.coef <= terms.get("high", np.inf)))


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("name", CONIC)
def test_tall_problems_match_a_conic_solver(name, terms):
    check_against_conic(0, name, TERMS[terms], 150, 6)


@pytest.mark.parametrize("terms", ["l2", "l1", "mixed", "all"])
@pytest.mark.parametrize("name", CONIC)
def test_wide_problems_match_a_conic_solver(name, terms):
    check_against_conic(1, name, TERMS[terms], 40, 160)


@pytest.mark.parametrize("name", ["logistic", "quantile"])
def test_large_wide_ridge_problems_match_a_conic_solver(name):
    check_against_conic(2, name, TERMS["l2"], 60, 600)


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        (losses.logistic, sm.families.Binomial()),
        (losses.probit, sm.families.Binomial(sm.families.links.Probit())),
        (losses.poisson, sm.families.Poisson()),
        (losses.gamma, sm.families.Gamma(sm.families.links.Log())),
        (losses.tweedie(1.3), sm.families.Tweedie(var_power=1.3)),
        (losses.negative_binomial(0.7), sm.families.NegativeBinomial(alpha=0.7)),
    ],
)
@pytest.mark.parametrize("n", [300, 30_000])
def test_glms_match_statsmodels(rng, loss, family, n):
    X, signal = design(rng, n, 4)
    y, weights, offset = targets(rng, loss, signal), rng.integers(1, 4, n), rng.normal(0, 0.3, n)
    peer = sm.GLM(y, sm.add_constant(X), family, offset=offset, freq_weights=weights)
    peer = peer.fit(tol=1e-12, tol_criterion="params")
    fit = jaxreg.fit(X, y, loss=loss, weights=weights, offset=offset)
    assert_allclose(fit.params, peer.params, rtol=1e-7)
    assert_allclose(fit.predict(X, offset), peer.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize(
    ("loss", "norm"),
    [(losses.huber(), sm.robust.norms.HuberT()), (losses.tukey(), sm.robust.norms.TukeyBiweight())],
)
@pytest.mark.parametrize("n", [101, 20_000])
def test_estimated_scales_match_statsmodels(rng, loss, norm, n):
    X, signal = design(rng, n, 3)
    y = 1e6 * targets(rng, loss, signal)
    peer = sm.RLM(y, sm.add_constant(X), norm).fit(conv="coefs", tol=1e-7, maxiter=300)
    fit = jaxreg.fit(X, y, loss=loss)
    assert_allclose(fit.params, peer.params, rtol=1e-6)
    assert fit.loss.parameters[0] == pytest.approx(loss.family.tuning * peer.scale, rel=1e-6)
    assert ("local" in fit.message) == ("local" in repr(fit)) == (loss.family.name == "tukey")


def test_published_answers():
    stack, engel, rand = (
        data.load_pandas() for data in (sm.datasets.stackloss, sm.datasets.engel, sm.datasets.randhie)
    )
    fit = jaxreg.fit(stack.exog, stack.endog, loss=losses.absolute)
    assert_allclose(fit.params, [-39.68985507, 0.83188406, 0.57391304, -0.06086957], atol=1e-8)
    assert fit.gap < 1e-10
    fit = jaxreg.fit(stack.exog, stack.endog, loss=losses.huber())
    assert_allclose(fit.params, [-41.0265, 0.8294, 0.9261, -0.1278], atol=1e-4)
    for level, params in {
        0.25: (95.48354, 0.47410),
        0.5: (81.48225, 0.56018),
        0.75: (62.39659, 0.64401),
    }.items():
        fit = jaxreg.fit(engel.data["income"], engel.data["foodexp"], loss=losses.quantile(level))
        assert_allclose(fit.params, params, atol=1e-5)
    fit = jaxreg.fit(rand.exog, rand.endog, loss=losses.poisson)
    assert_allclose(fit.params[:3], [0.7003529, -0.0525351, -0.2470868], atol=1e-7)


def test_heights_and_weights(reference_data):
    table = np.genfromtxt(
        reference_data / "heights_weights_genders.csv", delimiter=",", skip_header=1, dtype=str
    )
    X, male = table[:, 1:].astype(float), table[:, 0] == '"Male"'
    assert_allclose(jaxreg.fit(X[:, 0], X[:, 1]).params, [-350.737192, 7.717288], atol=1e-6)
    assert_allclose(
        jaxreg.fit(X, male, loss=losses.logistic).params, [0.692543, -0.492620, 0.198340], atol=1e-6
    )


@jax.custom_vjp
def reverse_only_softplus(p):
    return jax.nn.softplus(p)


reverse_only_softplus.defvjp(lambda p: (jax.nn.softplus(p), p), lambda p, g: (g * jax.nn.sigmoid(p),))

NAIVE = [
    (losses.logistic, lambda p, y: jnp.log(1 + jnp.exp(p)) - y * p),
    (
        losses.logistic,
        lambda p, y: -y * jnp.log(jax.nn.sigmoid(p)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(p)),
    ),
    (losses.logistic, lambda p, y: reverse_only_softplus(p) - y * p),
    (losses.logistic, optax.sigmoid_binary_cross_entropy),
    (losses.log_cosh, lambda p, y: jnp.log(jnp.cosh(p - y))),
    (losses.poisson, lambda p, y: jnp.where(y > 0, y * jnp.log(y / jnp.exp(p)), 0) - y + jnp.exp(p)),
    (losses.gamma, lambda p, y: y / jnp.exp(p) + p),
    (losses.huber(1), optax.huber_loss),
]


@pytest.mark.parametrize(("built_in", "naive"), NAIVE)
@pytest.mark.parametrize("extreme", [False, True])
def test_naively_written_losses(rng, built_in, naive, extreme):
    X = rng.standard_normal((300, 2))
    if extreme and built_in is losses.logistic:
        X[:4, 0] = [400, -600, 3000, 1e5]
    y = targets(rng, built_in, np.clip(X.sum(axis=1), -50, 50))
    y *= 1e5 if extreme and built_in is not losses.logistic else 1
    fit = jaxreg.fit(X, y, loss=naive)
    assert fit.converged
    assert_allclose(fit.params, jaxreg.fit(X, y, loss=built_in).params, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [lambda p, y: jnp.log1p((p - y) ** 2), lambda p, y: -jnp.exp(-((p - y) ** 2)), losses.tukey(3)]
)
def test_non_convex_losses_reach_a_local_minimum(rng, loss):
    X = rng.standard_normal((200, 3))
    y = X @ [1, 2, 3] + rng.standard_cauchy(200)
    fit = jaxreg.fit(X, y, loss=loss)
    with jax.enable_x64(True):
        f = jaxreg.objective(X, y, loss=loss)
        assert np.abs(jax.grad(f)(fit.params)).max() < 1e-9
        assert np.linalg.eigvalsh(jax.hessian(f)(fit.params))[0] > 0
    assert "local" in fit.message


def test_a_start_on_a_maximum_moves_off():
    fit = jaxreg.fit(np.empty((2, 0)), [-3, 3], loss=lambda p, y: jnp.log1p((p - y) ** 2), start=[0])
    assert abs(fit.intercept) == pytest.approx(np.sqrt(8))


def test_a_loss_with_a_restricted_domain(rng):
    x = rng.uniform(0, 5, 200)
    y = rng.poisson(1 + 3 * x)
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        peer = sm.GLM(y, sm.add_constant(x), sm.families.Poisson(sm.families.links.Identity())).fit(tol=1e-14)
    assert_allclose(jaxreg.fit(x, y, loss=lambda p, y: p - y * jnp.log(p)).params, peer.params, rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.quantile(0.3), CONIC["own abs"][0]])
def test_l1_gives_exact_zeros(rng, loss):
    X = rng.standard_normal((400, 12))
    y = 2 * X[:, 0] - 2 * X[:, 5] + rng.standard_normal(400)
    fit = jaxreg.fit(X, y > 0 if loss is losses.logistic else y, loss=loss, penalty=penalties.l1(0.15))
    assert list(np.flatnonzero(fit.coef)) == [0, 5]


@pytest.mark.parametrize("penalty", [penalties.l1, penalties.l2, penalties.elastic_net])
def test_standardised_penalties_equal_standardised_columns(rng, penalty):
    X, y = design(rng, 80, 5)
    plain = jaxreg.fit(X / X.std(axis=0), y, penalty=penalty(0.1))
    assert_allclose(jaxreg.fit(X, y, penalty=penalty(0.1, standardize=True)).coef * X.std(axis=0), plain.coef)


def test_dependent_columns_under_l1_and_bounds_give_the_shortest_answer(rng):
    x = rng.standard_normal(50)
    X = np.column_stack([x, x])
    with pytest.warns(jaxreg.RankWarning):
        assert_allclose(jaxreg.fit(X, 4 * x, penalty=penalties.l1(0.1)).coef, (4 - 0.1 / x.var()) / 2)
    with pytest.warns(jaxreg.RankWarning):
        assert_allclose(jaxreg.fit(X, 4 * x, bounds=(None, [1, None])).coef, [1, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss": losses.logistic, "solver": solvers.ClosedForm()},
            "ClosedForm cannot handle logistic.*Newton",
        ),
        ({"loss": losses.absolute, "solver": solvers.ClosedForm()}, "InteriorPoint"),
        ({"penalty": penalties.l1(1), "solver": solvers.ClosedForm()}, "l1 penalty.*Newton"),
        ({"penalty": penalties.l1(1), "solver": optax.adam(0.1)}, "Optax cannot handle an l1"),
        ({"solver": solvers.InteriorPoint()}, "squared.*ClosedForm"),
    ],
)
def test_unsuitable_solvers_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit([1, 2, 3, 4], [0, 1, 0, 1], **options)


@pytest.mark.parametrize(
    ("loss", "solver"),
    [(losses.logistic, solvers.Newton(max_steps=1)), (losses.absolute, solvers.InteriorPoint(1))],
)
def test_running_out_of_steps_is_not_convergence(rng, loss, solver):
    X, signal = design(rng, 100, 3)
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_steps"):
        assert not jaxreg.fit(X, targets(rng, loss, signal), loss=loss, solver=solver).converged


@pytest.mark.parametrize("loss", [losses.huber(), losses.tukey()], ids=repr)
def test_a_scale_of_zero_gives_the_absolute_fit(rng, loss):
    X = rng.standard_normal((2000, 3))
    y = np.maximum(X.sum(axis=1) + rng.standard_normal(2000) - 3, 0)
    fit = jaxreg.fit(X, y, loss=loss)
    assert fit.loss == losses.absolute
    assert fit.value == pytest.approx(y.mean())


@pytest.mark.parametrize(
    ("loss", "level"), [(losses.probit, 1e12), (losses.poisson, 400), (losses.absolute, -1e9)], ids=repr
)
def test_a_wild_start_changes_nothing(rng, loss, level):
    X, signal = design(rng, 200, 2)
    y = targets(rng, loss, signal)
    fit = jaxreg.fit(X, y, loss=loss, start=[level, 0, 0])
    assert_allclose(fit.params, jaxreg.fit(X, y, loss=loss).params, rtol=1e-8)
    assert fit.history.params[0, 0] == level


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_rare_events_under_a_loss_that_saturates(rng, solver):
    def clipped(p, y):
        return -y * jnp.log(jax.nn.sigmoid(p) + 1e-12) - (1 - y) * jnp.log(jax.nn.sigmoid(-p) + 1e-12)

    X = rng.standard_normal((20_000, 2))
    y = targets(rng, losses.logistic, X[:, 0] - 7)
    expected = jaxreg.fit(X, y, loss=losses.logistic).params
    assert_allclose(jaxreg.fit(X, y, loss=clipped, solver=solver).params, expected, rtol=1e-5)
