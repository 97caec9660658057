"""Offsets under a loss of several predictors."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxreg
from jaxreg import losses


@pytest.fixture
def sample(rng):
    X, offset = rng.standard_normal((200, 2)), rng.standard_normal((200, 3)) + np.array([40, 0, -5])
    scores = X @ rng.standard_normal((2, 3)) + offset - offset.mean(axis=0)
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1), offset


def fit(X, y, **keywords):
    return jaxreg.fit(X, y, loss=losses.multinomial, **keywords)


@pytest.mark.parametrize("form", ["labels", "counts", "frame", "sparse"])
def test_the_score_equations_hold_with_an_offset(sample, form):
    X, y, offset = sample
    found = fit(
        scipy.sparse.csr_array(X) if form == "sparse" else X,
        np.eye(3)[y] if form == "counts" else y,
        offset=pd.DataFrame(offset) if form == "frame" else offset,
    )
    misses = softmax(found.intercept + X @ found.coef.T + offset, axis=1) - np.eye(3)[y]
    assert found.converged
    assert_allclose(np.column_stack([np.ones(200), X]).T @ misses, 0, atol=1e-8)


def test_rows_that_are_dropped_or_weightless_may_hold_any_offset(sample):
    X, y, offset = sample
    wanted = fit(X[1:], y[1:], offset=offset[1:]).params
    offset[0, 2] = np.nan
    assert_allclose(fit(X, y, offset=offset, missing="drop").params, wanted, atol=1e-9)
    assert_allclose(fit(X, y, offset=offset, weights=np.arange(200) > 0).params, wanted, atol=1e-9)
    with pytest.raises(ValueError, match="offset has NaN in row 0, column 2"):
        fit(X, y, offset=offset)


def test_an_offset_of_the_wrong_shape_is_refused(sample):
    X, y, offset = sample
    for wrong in (offset[:, 0], offset[:, :2], 1.0):
        with pytest.raises(ValueError, match="offset must have 3 columns"):
            fit(X, y, offset=wrong)
    with pytest.raises(ValueError, match="offset has 199 rows"):
        fit(X, y, offset=offset[1:])
    for targets in (y, np.eye(3)[y]):
        with pytest.raises(ValueError, match="offset must have one value per row"):
            jaxreg.fit(X, targets, offset=offset)
    with pytest.raises(ValueError, match="offset must have one value per row"):
        jaxreg.fit(X, y, offset=offset[:, 0]).predict(X, offset)
