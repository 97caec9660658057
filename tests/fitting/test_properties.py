"""Things that must not change a fit."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties
from tests.judge.calls import fitted
from tests.judge.cases import draw
from tests.support import design, targets

LOSSES = [
    *(
        losses.squared,
        losses.quantile(0.37),
        losses.huber(),
        losses.huber(0.7),
        losses.log_cosh,
        losses.logistic,
    ),
    *(losses.probit, losses.poisson, losses.gamma, losses.tweedie(1.5), losses.negative_binomial(2)),
]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=repr)
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def problem(seed, loss):
    rng = np.random.default_rng(seed)
    X, signal = design(rng, 120, 3)
    return rng, X, targets(rng, loss, signal)


@every_loss
@quick
@given(seeds, st.floats(-12, 12), st.floats(0, 6))
def test_rescaling_and_shifting_a_column(loss, seed, scale, shift):
    _, X, y = problem(seed, loss)
    moved = (X + np.eye(3)[0] * X[:, 0].std() * 10**shift) * [10**scale, -1, 1]
    expected = jaxreg.fit(X, y, loss=loss).predict(X, scale="linear")
    assert_allclose(jaxreg.fit(moved, y, loss=loss).predict(moved, scale="linear"), expected, atol=1e-7)


@every_loss
@quick
@given(seeds, st.sampled_from([None, penalties.l2(0.1), penalties.elastic_net(0.05, standardize=True)]))
def test_integer_weights_equal_repeated_rows_in_any_order(loss, seed, penalty):
    rng, X, y = problem(seed, loss)
    counts = rng.integers(0, 4, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    weighted = jaxreg.fit(X, y, loss=loss, penalty=penalty, weights=counts)
    repeated = jaxreg.fit(X[rows], y[rows], loss=loss, penalty=penalty)
    assert weighted.value == pytest.approx(repeated.value, rel=1e-7)
    if not loss.slopes:
        assert_allclose(weighted.predict(X), repeated.predict(X), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute, losses.huber(), losses.tukey()], ids=repr)
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_targets_units(loss, unit):
    _, X, y = problem(0, loss)
    assert_allclose(
        jaxreg.fit(X, y * unit, loss=loss).params / unit, jaxreg.fit(X, y, loss=loss).params, rtol=1e-7
    )


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute, losses.poisson], ids=repr)
@pytest.mark.parametrize("n", [50, 40_000])
def test_the_form_of_the_arrays(rng, loss, n):
    X = rng.integers(0, 100, (n, 3))
    y = rng.poisson(5 + X[:, 0])
    expected, frozen = jaxreg.fit(X * 1.0, y * 1.0, loss=loss).value, X * 1.0
    frozen.flags.writeable = False
    forms = [X.astype(np.uint8), X.astype(np.float32), np.asfortranarray(frozen), frozen, X.tolist()]
    for form in [*forms, np.repeat(frozen, 2, axis=1)[:, ::2], jnp.asarray(X), np.ma.array(X)]:
        assert jaxreg.fit(form, y[:, None].astype(np.uint8), loss=loss).value == pytest.approx(
            expected, rel=1e-12
        )


def test_fits_in_several_threads(rng):
    X, signal = design(rng, 40_000, 3)
    y = targets(rng, losses.logistic, signal)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: jaxreg.fit(X, y, loss=losses.logistic).params, range(4)))
    assert_allclose(results, [jaxreg.fit(X, y, loss=losses.logistic).params] * 4, rtol=1e-13)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_different_fits_at_once_in_both_precision_modes():
    kinds = ["squared", "quantile", "scaled huber", "gamma", "own expectile"] * 4
    cases = [draw(seed, loss=loss, solver="default", n=200, d=5) for seed, loss in enumerate(kinds)]
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(fitted, cases))
    for case, fit in zip(cases, fits, strict=True):
        assert_allclose(fit.params, fitted(case).params, rtol=1e-12)
    assert {case.x64 for case in cases} == {False, True} and not jax.config.jax_enable_x64


def test_a_ridge_makes_a_quantile_fit_exact_in_any_order(rng):
    X, signal = design(rng, 300, 4)
    y, order = targets(rng, losses.absolute, signal), rng.permutation(300)
    keywords = {"loss": losses.quantile(0.9), "penalty": penalties.l2(0.01)}
    assert_allclose(
        jaxreg.fit(X[order], y[order], **keywords).params, jaxreg.fit(X, y, **keywords).params, rtol=1e-10
    )
