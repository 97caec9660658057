import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties
from tests.support import design, targets

BINARY = [
    losses.logistic,
    losses.probit,
    optax.sigmoid_binary_cross_entropy,
    lambda p, y: jnp.log(1 + jnp.exp(p)) - y * p,
    lambda p, y: jnp.exp((1 - 2 * y) * p),
]


def culprits(*args, **options):
    with pytest.raises(jaxreg.NoMinimumError) as caught:
        jaxreg.fit(*args, **options)
    return caught.value.columns


@pytest.mark.slow
@pytest.mark.parametrize("loss", BINARY)
@pytest.mark.parametrize("n", [200, 30_000])
def test_separation_names_only_its_columns(rng, loss, n):
    X, signal = design(rng, n, 5)
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    assert culprits(X, z[:, 2] > 0.3, loss=loss) == ("x2",)
    assert culprits(X, z[:, 1] > z[:, 4], loss=loss) == ("x1", "x4")
    y, X[:, 3] = targets(rng, losses.logistic, signal), 7
    X[:3, 3], y[:3] = 8, 1
    assert culprits(X, y, loss=loss) == ("x3",)


@pytest.mark.parametrize("loss", [losses.poisson, losses.tweedie(1.5), losses.negative_binomial(1)], ids=repr)
@pytest.mark.parametrize(
    ("empty", "named"), [([1], ("x0",)), ([1, 3], ("x0", "x2")), ([0], ("x0", "x1", "x2"))]
)
def test_groups_of_zero_counts(rng, loss, empty, named):
    groups = np.arange(200) % 4
    y = np.where(np.isin(groups, empty), 0, rng.poisson(1000, 200))
    assert culprits(np.column_stack([np.eye(4)[groups, 1:], rng.random(200)]), y, loss=loss) == named


@pytest.mark.parametrize(("loss", "target"), [(losses.logistic, 1), (losses.poisson, 0)])
def test_one_valued_targets_blame_the_intercept(rng, loss, target):
    assert culprits(rng.random((20, 2)), np.full(20, target), loss=loss, penalty=penalties.l2(1)) == (
        "intercept",
    )


def test_wide_and_duplicated_columns_separate(rng):
    assert culprits(rng.standard_normal((20, 150)), np.arange(20) % 2, loss=losses.logistic)
    x = np.array([0, 0, 0, 0, 1, 1, 1])
    assert culprits(np.column_stack([x, x]), [0, 1, 0, 1, 1, 1, 1], loss=losses.logistic)


def test_a_loss_without_a_lower_bound(rng):
    X = rng.standard_normal((200, 3))
    assert culprits(X, X[:, 0] + rng.standard_normal(200) + 0.3, loss=lambda p, y: jnp.exp(p) - y * p)
    assert culprits(rng.random((20, 1)), rng.random(20), loss=lambda p, y: -y * p)


def test_only_a_penalty_or_bound_in_the_way_restores_the_minimum(rng):
    X, y = np.column_stack([np.arange(6), rng.random(6)]), [0, 0, 0, 1, 1, 1]
    for options in ({"penalty": penalties.l2(1e-10)}, {"penalty": penalties.l1(1e-6)}, {"bounds": (-3, 3)}):
        assert jaxreg.fit(X, y, loss=losses.logistic, **options).converged
    assert culprits(X, y, loss=losses.logistic, penalty=penalties.l2([0, 1])) == ("x0",)
    assert culprits(X, y, loss=losses.logistic, bounds=(0, None)) == ("x0",)


@pytest.mark.parametrize("overlap", [1e-2, 1e-5, 1e-9])
def test_nearly_separated_data_fits(overlap):
    x, y = np.array([1, 2, 3, 3.5 + overlap, 3.5, 4, 5, 6]), np.repeat([0, 1], 4)
    fit = jaxreg.fit(x, y, loss=losses.logistic)
    # The two nearest rows on either side balance the overlap: exp(-slope / 2) = overlap / 2.
    assert fit.coef[0] == pytest.approx(-2 * np.log(overlap / 2), rel=0.02)


@pytest.mark.parametrize("far", [1e4, 1e7, 1e10, 1e14, 1e30])
def test_one_distant_row_is_not_separation(rng, far):
    x = rng.standard_normal(200)
    y = targets(rng, losses.logistic, x)
    fit = jaxreg.fit(np.append(x, far), np.append(y, 1), loss=losses.logistic)
    assert_allclose(fit.params, sm.Logit(y, sm.add_constant(x)).fit(disp=False, tol=1e-12).params, rtol=1e-6)


@pytest.mark.parametrize("power", [1, 2])
def test_hinges_reach_their_floor_on_separated_data(rng, power):
    X = rng.standard_normal((100, 3))
    fit = jaxreg.fit(X, np.sign(X[:, 0]), loss=lambda p, y: jnp.maximum(0, 1 - y * p) ** power)
    assert fit.converged
    assert fit.value < 1e-12


@pytest.mark.parametrize("loss", BINARY[2:4])
@pytest.mark.parametrize("labels", [(1, 2), (-1, 1)])
def test_a_log_loss_on_other_labels_has_no_lower_bound(rng, loss, labels):
    X = rng.standard_normal((200, 2))
    y = np.where(X[:, 0] + rng.standard_normal(200) > 0, labels[1], labels[0])
    with pytest.raises(jaxreg.NoMinimumError, match="no lower bound"):
        jaxreg.fit(X, y, loss=loss)
