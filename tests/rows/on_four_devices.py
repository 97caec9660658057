"""Checks that need several devices. JAX fixes their number at its start, so they get their own process."""

import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, penalties, selection, solvers
from jaxreg.rows.shards import ShardedRows
from tests.support import design, targets

BY_ROWS = P(("a", "b"))


def sharded(array, spec=BY_ROWS):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(mesh, spec))


def assert_same(fit, wanted):
    assert isinstance(fit.problem.rows, ShardedRows)
    assert fit.converged and fit.n_rows == wanted.n_rows and type(fit.params) is np.ndarray
    assert_allclose(fit.value, wanted.value, rtol=1e-9)
    assert_allclose(fit.params, wanted.params, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.quantile(0.8)], ids=str)
def test_sharded_rows_give_the_single_device_fit(rng, loss):
    X, signal = design(rng, 20_000, 4)
    X[:, 0], y = X[:, 0] + 1e4, targets(rng, loss, signal)
    fit, wanted = jaxreg.fit(sharded(X), sharded(y), loss=loss), jaxreg.fit(X, y, loss=loss)
    assert_same(fit, wanted)
    for kind in () if loss.slopes else ({"kind": "HC3"}, {"groups": np.arange(len(y)) % 50}):
        assert_allclose(fit.stderr(**kind), wanted.stderr(**kind), rtol=1e-6)
    assert_allclose(fit.predict(sharded(X)), wanted.predict(X), atol=1e-7)


@pytest.mark.parametrize("loss", [losses.huber(), lambda p, y: (p - y) ** 4], ids=["huber", "own"])
def test_other_losses(rng, loss):
    X, y = design(rng, 400, 4)
    y += rng.normal(size=400)
    assert_same(jaxreg.fit(X, y, loss=loss, device=jax.devices()[:2]), jaxreg.fit(X, y, loss=loss))


def test_weights_offsets_and_penalties_on_listed_devices(rng, tmp_path):
    X, signal = design(rng, 1001, 4)
    y, weights = targets(rng, losses.poisson, signal), rng.integers(0, 3, 1001)
    weights[:300] = 0
    X[weights == 0] = np.nan
    options = {"loss": losses.poisson, "weights": weights, "offset": rng.normal(size=1001) / 9}
    for penalty in (penalties.elastic_net(0.01), None):
        fit = jaxreg.fit(X, y, device=jax.devices(), penalty=penalty, **options)
        wanted = jaxreg.fit(X, y, penalty=penalty, **options)
        assert_same(fit, wanted)
    assert [piece.device for piece in fit.problem.rows.data.x.pieces] == jax.devices()
    assert_allclose(fit.stderr("HC1"), wanted.stderr("HC1"), rtol=1e-7)
    fit.save(tmp_path / "fit.json")


def test_float32_rows_are_neither_gathered_nor_multiplied_in_float32(rng):
    X, signal = design(rng, 400_000, 30)
    X, y = X.astype(np.float32), targets(rng, losses.logistic, signal)
    there = sharded(X)
    for loss in (losses.squared, losses.logistic):
        wanted = jaxreg.fit(X, y, loss=loss)
        tracemalloc.start()
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            fit = jaxreg.fit(there, y, loss=loss)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < X.nbytes / 2
        assert_same(fit, wanted)


@pytest.mark.parametrize("spec", [P("a", "b"), P("a"), P()], ids=str)
def test_other_layouts(rng, spec):
    X, y = design(rng, 400, 4)
    y += rng.normal(size=400)
    assert_same(jaxreg.fit(sharded(X, spec), y), jaxreg.fit(X, y))


def test_everything_else_takes_sharded_rows(rng):
    X, y = design(rng, 400, 4)
    y += rng.normal(size=400)
    for options in (
        {"features": features.polynomial(2)},
        {"solver": solvers.GradientDescent()},
        {"device": "cpu"},
    ):
        assert_allclose(jaxreg.fit(sharded(X), y, **options).value, jaxreg.fit(X, y, **options).value)
    found, wanted = (selection.path(x, y).cv_error for x in (sharded(X), X))
    assert_allclose(found, wanted)
    streamed = jaxreg.fit_batches(
        lambda: [(sharded(X[:200]), y[:200]), (X[200:], y[200:])], device=jax.devices()
    )
    assert_allclose(streamed.params, jaxreg.fit(X, y).params)


def test_faults_are_named(rng):
    X, signal = design(rng, 400, 4)
    y = (signal > 0) * 1.0
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(sharded(X), y, loss=losses.logistic)
    y[333] = 2
    with pytest.raises(ValueError, match="row 333 has 2"):
        jaxreg.fit(sharded(X), y, loss=losses.logistic)
    X[250, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 250, column 1"):
        jaxreg.fit(sharded(X), y)
