"""Groups that hardly move the objective still get their own coefficients."""

import numpy as np
import pytest

import jaxreg
from jaxreg import losses


def groups(count, n=600):
    rng = np.random.default_rng(count)
    group = np.arange(n) % count
    return group, np.eye(count)[group][:, 1:], rng


@pytest.mark.parametrize(
    "means", [(1, 3e-7), (1, 1e-9), (1, 1e-14), (1e-14, 1), (1e-30, 1, 3), (1e15, 1, 1e-12, 2)]
)
@pytest.mark.parametrize("form", ["array", "stream"])
def test_poisson_fits_each_group_its_mean_however_small(means, form):
    group, X, rng = groups(len(means))
    y = np.array(means)[group] * rng.poisson(3, len(group))
    if form == "array":
        fit = jaxreg.fit(X, y, loss=losses.poisson)
    else:
        fit = jaxreg.fit_batches(lambda: [(X[:200], y[:200]), (X[200:], y[200:])], loss=losses.poisson)
    assert fit.converged
    np.testing.assert_allclose(fit.predict(X), (np.bincount(group, y) / np.bincount(group))[group], rtol=1e-8)


@pytest.mark.parametrize("light", [0, 2])
@pytest.mark.parametrize("weight", [1e-8, 1e-14, 1e-20])
@pytest.mark.parametrize("loss", [losses.logistic, losses.huber(0.3), losses.quantile(0.3)], ids=str)
def test_a_group_with_its_own_coefficient_ignores_its_weight(loss, weight, light):
    group, X, rng = groups(3, n=603)
    y = rng.random(len(group)) < 0.2 + 0.3 * group if loss is losses.logistic else rng.normal(group)
    fit = jaxreg.fit(X, y, loss=loss, weights=np.where(group == light, weight, 1))
    assert fit.converged
    np.testing.assert_allclose(fit.params, jaxreg.fit(X, y, loss=loss).params, atol=1e-7)


def test_separation_is_found_in_a_group_of_tiny_weight():
    group, X, rng = groups(3)
    y = (rng.random(len(group)) < 0.5) | (group == 2)
    with pytest.raises(jaxreg.NoMinimumError, match="'x1'"):
        jaxreg.fit(X, y, loss=losses.logistic, weights=np.where(group == 2, 1e-14, 1))
