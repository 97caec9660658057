"""The working basis of a polynomial is a change of coordinates, for one predictor or several."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses
from jaxreg.features.basis import Conversion
from jaxreg.fitting.linear.monomials import reported
from jaxreg.fitting.linear.setup import set_up
from jaxreg.inputs.data import read
from jaxreg.solvers.pipeline import find_minimum


@pytest.mark.parametrize("ridge", [None, np.ones(9)], ids=["plain", "mixed"])
def test_the_conversion_keeps_predictions_and_slopes(rng, ridge):
    data = read(rng.uniform(1, 2, (30, 2)), np.zeros(30), features=features.polynomial(3))
    expansion = data.conditioned(ridge).encoder.expansion
    conversion, x = Conversion(expansion, True), rng.uniform(1, 2, (5, 2))
    points, gradients = rng.normal(size=(2, 3, 10))
    params = conversion.to_outer(points)
    assert_allclose(
        params[:, :1] + params[:, 1:] @ expansion.plain()(x).T, points[:, :1] + points[:, 1:] @ expansion(x).T
    )
    assert_allclose(conversion.to_outer_exactly(points), params)
    assert_allclose(conversion.to_inner(params), points)
    assert_allclose(conversion.gradient_to_outer(gradients) @ params.T, gradients @ points.T)
    assert_allclose(conversion.gradient_to_inner(conversion.gradient_to_outer(gradients)), gradients)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("n_values", [3, 20], ids=["dependent", "independent"])
def test_several_predictors_are_reported_in_monomials(rng, n_values):
    x, y = 1 + rng.integers(0, n_values, 300) / n_values, rng.integers(0, 3, 300)
    data = read(x, y, features=features.polynomial(3), targets="labels").conditioned()
    problem = set_up(data, losses.multinomial, None, None, True)
    found = reported(find_minimum(problem, None, None, data.encoder.names), data)
    wanted = jaxreg.fit(x[:, None] ** [1, 2, 3], y, loss=losses.multinomial)
    assert_allclose(found.params, wanted.params, rtol=1e-6)
    assert_allclose(found.basis @ found.working_params.ravel(), found.params.ravel(), rtol=1e-6)
    assert found.history.params.shape[1:] == (3, 4)
