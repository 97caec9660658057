import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import jaxreg
from jaxreg import losses, penalties, selection
from jaxreg.sklearn import Regressor

CALLS = {
    "fit": lambda X, y, **keywords: jaxreg.fit(X, y, **keywords).coef,
    "many": lambda X, y, **keywords: jaxreg.fit(X, np.column_stack([y, -y]), **keywords).coef,
    "classes": lambda X, y, **keywords: jaxreg.fit(X, y // 1 % 3, loss=losses.multinomial, **keywords).coef,
    "batches": lambda X, y, **keywords: jaxreg.fit_batches(lambda: [(X, y)], **keywords).coef,
    "solve": lambda X, y, **keywords: jaxreg.solve(X, y, **keywords).coef,
    "bootstrap": lambda X, y, **keywords: jaxreg.bootstrap(X, y, draws=3, **keywords).params,
    "folds": lambda X, y, **keywords: selection.cross_validate(X, y, **keywords).scores,
    "path": lambda X, y, **keywords: selection.path(X, y, strengths=3, **keywords).coefs,
    "estimator": lambda X, y, **keywords: Regressor(**keywords).fit(X, y).coef_,
}


@pytest.fixture
def data(rng):
    X = rng.normal(size=(60, 3))
    return X, X @ [2, -1, 3] + rng.normal(size=60)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_list_of_pairs_has_one_for_each_coefficient(data, call):
    X, y = data[0][:, :2], data[1]
    assert_allclose(call(X, y, bounds=[(0, 10), (-0.5, None)]), call(X, y, bounds=([0, -0.5], [10, None])))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_pairs_match_scipy(data, width):
    X, y = data[0][:, :width], data[1]
    fit = jaxreg.fit(X, y, bounds=[(0, 2.5)] * width, intercept=False)
    assert_allclose(fit.coef, lsq_linear(X, y, (0, 2.5), "bvls").x, atol=1e-12)


def test_a_tuple_is_low_and_high_and_an_unclear_list_is_refused(data):
    X, y = data
    assert_allclose(jaxreg.fit(X[:, :2], y, bounds=((0, 10), (0, 10))).coef, [0, 10])
    assert jaxreg.fit(X, y, bounds=[[0, 0, 0], None]).coef[1] == 0
    for bounds in ([[0, 10], [0, 10]], [np.zeros(2), np.ones(2)], [(0, 10), None]):
        with pytest.raises(ValueError, match="two ways"):
            jaxreg.fit(X[:, :2], y, bounds=bounds)
    with pytest.raises(ValueError, match="a pair for each of 3 coefficients"):
        jaxreg.fit(X, y, bounds=[(0, 1)] * 2)


class Quartic(penalties.Penalty):
    def __call__(self, coef):
        return (coef**4).sum()


@pytest.mark.parametrize("call", [*CALLS.values(), jaxreg.compare, jaxreg.objective])
def test_a_penalty_without_a_proximal_map_is_refused(data, call):
    with pytest.raises(TypeError, match=r"Quartic must define both __call__\(coef\) and prox"):
        call(*data, penalty=Quartic())
