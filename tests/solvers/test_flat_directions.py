"""A direction without curvature is neither followed unchecked, nor taken for separation, nor hides it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses


@pytest.mark.slow
def test_the_last_step_does_not_leave_a_flat_valley(rng):
    X = rng.normal(size=(200, 3))
    y = 1e4 * (X.sum(axis=1) + rng.normal(size=200))
    with jax.enable_x64(True):
        coef, intercept, converged = jaxreg.solve(X, y, loss=losses.log_cosh, bounds=(-0.1, 0.1))
        value = float(losses.log_cosh(intercept + X @ coef, y).mean())
    assert converged
    assert_allclose(value, jaxreg.fit(X, y, loss=losses.log_cosh, bounds=(-0.1, 0.1)).value, rtol=1e-10)


@pytest.mark.parametrize("bounds", [(None, 100), (-100, None)])
def test_a_one_sided_bound_does_not_stop_separation(bounds):
    with pytest.raises(jaxreg.NoMinimumError, match="'x0'"):
        jaxreg.fit(np.arange(6.0), [0, 0, 0, 1, 1, 1], loss=losses.multinomial, bounds=bounds)


@pytest.mark.parametrize("bounds", [(-100, None), (0, None), (None, 5)])
def test_overlapping_classes_fit_beside_a_one_sided_bound(rng, bounds):
    for _ in range(10):
        X, y = rng.normal(size=(40, 2)), rng.integers(3, size=40)
        fit = jaxreg.fit(X, y, loss=losses.multinomial, bounds=bounds)
        assert_allclose(fit.value, jaxreg.fit(X, y, loss=losses.multinomial).value, rtol=1e-10)


@pytest.mark.slow
def test_solve_tells_a_shift_of_all_classes_from_separation():
    overlapping, separated = [0, 1, 0, 1, 2, 1, 2, 0, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2]
    options = {"loss": losses.multinomial, "bounds": (-100, None)}
    assert jaxreg.solve(np.arange(9.0), np.array(overlapping), **options).converged
    assert not jaxreg.solve(np.arange(9.0), np.array(separated), **options).converged


@pytest.mark.parametrize("weight", [1e-9, 1e-12, 1e-30])
def test_a_separated_group_of_tiny_weight_leaves_no_minimum(rng, weight):
    in_group, y = np.arange(200) < 12, np.arange(200) % 3
    X, weights = np.column_stack([rng.normal(size=200), in_group]), np.where(in_group, weight, 1)
    assert jaxreg.fit(X, y, loss=losses.multinomial, weights=weights).converged
    with pytest.raises(jaxreg.NoMinimumError, match="column 'x1'"):
        jaxreg.fit(X, np.where(in_group, 1, y), loss=losses.multinomial, weights=weights)
