"""Several targets or losses in one call."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties
from tests.support import design


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("loss", [losses.squared, losses.poisson], ids=str)
def test_each_target_gets_its_own_fit(rng, loss, extras):
    X, signal = design(rng, 40_000, 4)
    Y = rng.poisson(np.exp(signal / 2)[:, None] * [1, 5, 1000])
    keywords = {"loss": loss}
    if extras:
        keywords |= {
            "weights": rng.integers(0, 3, len(X)),
            "offset": signal / 4,
            "penalty": penalties.l1(0.01),
        }
    fits, singles = jaxreg.fit(X, Y, **keywords), [jaxreg.fit(X, y, **keywords) for y in Y.T]
    assert fits.converged and len(fits) == 3
    assert_allclose(fits.params, [single.params for single in singles], rtol=1e-8)
    assert_allclose(fits.value, [single.value for single in singles], rtol=1e-10)
    assert_allclose(fits.predict(X[:2], 0).T, [single.predict(X[:2], 0) for single in singles], rtol=1e-8)
    if not extras:
        assert_allclose(fits.stderr("HC1"), [single.stderr("HC1") for single in singles], rtol=1e-7)


def test_engel_quantiles_in_one_call():
    from statsmodels.datasets import engel

    fits = jaxreg.fit("foodexp ~ income", engel.load().data, loss=losses.quantile([0.25, 0.5, 0.75]))
    assert_allclose(fits.params, [[95.48354, 0.47410], [81.48225, 0.56018], [62.39659, 0.64401]], rtol=2e-5)


def test_a_fault_names_its_target():
    Y = pd.DataFrame({"a": [1.0, 2, 4], "b": [1, np.nan, 3]})
    with pytest.raises(ValueError, match=r"(?s)row 1.*'b'|b.*row 1"):
        jaxreg.fit([1, 2, 3], Y)
    with pytest.raises(ValueError, match="row 2 has -1"):
        jaxreg.fit([1, 2, 3], [[1, 1], [2, 2], [3, -1]], loss=losses.poisson)
    with pytest.raises(ValueError, match="one for each of 2"):
        jaxreg.fit([1, 2, 3], np.ones((3, 2)), loss=[losses.squared] * 3)
