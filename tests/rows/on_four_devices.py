"""Checks that need several devices. JAX fixes their number at its start, so they get their own process."""

import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, penalties, selection, solvers
from jaxreg.rows import placement
from jaxreg.rows.shards import ShardedRows
from jaxreg.rows.window import Window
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


@pytest.fixture
def fetches(monkeypatch):
    """The size of each array that the host reads, and the waits that it makes for them."""
    seen, kind = SimpleNamespace(sizes=[], waits=0), type(jax.device_put(0))
    to_numpy, device_get = kind.__array__, jax.device_get

    def read(array, *args, **keywords):
        seen.sizes.append(array.size)
        seen.waits += 1
        return to_numpy(array, *args, **keywords)

    def read_together(tree):
        before, values = seen.waits, device_get(tree)
        seen.waits = before + 1
        return values

    monkeypatch.setattr(kind, "__array__", read)
    monkeypatch.setattr(jax, "device_get", read_together)
    return seen


def test_the_host_waits_as_often_for_few_steps_as_for_many(rng, fetches):
    loss, solver = losses.logistic, solvers.Newton
    X, signal = design(rng, 20_000, 4)
    X[:, 0], y = X[:, 0] + 1e4, targets(rng, loss, signal)
    X, y, waits, values = sharded(X), sharded(y), [], []
    for tol in (0.03, None):
        fetches.waits = 0
        values.append(jaxreg.fit(X, y, loss=loss, solver=solver(tol=tol)).value)
        waits.append(fetches.waits)
    assert values[1] < values[0]
    assert 0 < waits[0] == waits[1] <= 6
    assert max(fetches.sizes) < len(y) / 10


def test_a_quantile_fit_brings_few_rows_to_the_host(rng, monkeypatch):
    X, signal = design(rng, 100_000, 4)
    y, loss = targets(rng, losses.squared, signal), losses.quantile(0.8)
    copies, dense, rows = [], Window.dense, Window.rows
    monkeypatch.setattr(Window, "dense", lambda *args: copies.append(dense(*args)) or copies[-1])
    monkeypatch.setattr(Window, "rows", lambda *args: copies.append(rows(*args)) or copies[-1])
    assert_same(jaxreg.fit(sharded(X), sharded(y), loss=loss), jaxreg.fit(X, y, loss=loss))
    assert 0 < sum(map(len, copies)) < len(y) / 10


def test_history_checks_and_vectors_under_l1_and_bounds(rng, fetches):
    X, signal = design(rng, 3000, 4)
    y, weights = targets(rng, losses.poisson, signal), rng.integers(0, 3, 3000)
    weights[:800] = 0
    X[weights == 0] = np.nan
    vectors = {"y": y, "weights": weights, "offset": rng.normal(size=3000).astype(np.float32) / 9}
    options = {"loss": losses.poisson, "penalty": penalties.elastic_net(0.01), "bounds": (-0.05, None)}
    there = jax.tree.map(sharded, vectors | {"X": X})
    fit = jaxreg.fit(**there, **options)
    assert fetches.waits <= 4 and max(fetches.sizes) < len(y) / 2
    wanted = jaxreg.fit(X, **vectors, **options)
    assert_same(fit, wanted)
    assert len(fit.history) > 4
    assert_allclose(fit.history.params, wanted.history.params, rtol=1e-9, atol=1e-12)
    assert_allclose(fit.history.values, wanted.history.values, rtol=1e-12)
    assert_allclose(fit.residuals, wanted.residuals, atol=1e-9)
    for bad in (-1, np.nan):
        with pytest.raises(ValueError, match="weights must be finite and not negative, but row 2999"):
            jaxreg.fit(**there | {"weights": sharded(np.append(weights[1:], bad))}, **options)


def test_a_rare_column_and_ties_under_quantile_loss(rng):
    X, signal = design(rng, 20_000, 4)
    X[:, 0], X[:, 1] = X[:, 0] + 1e4, np.arange(20_000) // 21 == 7
    y, loss = targets(rng, losses.squared, signal), losses.quantile(0.8)
    assert_same(jaxreg.fit(sharded(X), sharded(y), loss=loss), jaxreg.fit(X, y, loss=loss))
    fit, wanted = (jaxreg.fit(x, np.round(y / 4), loss=loss) for x in (sharded(X), X))
    assert fit.converged
    assert_allclose(fit.value, wanted.value, rtol=1e-9)


@pytest.mark.parametrize("shift", [0, 1e6])
def test_a_large_gram_matrix_is_accurate_near_zero_and_far_from_it(rng, fetches, shift):
    X = rng.normal(3, 1, (100_000, 42))
    y = X @ rng.normal(size=42) + rng.normal(size=100_000)
    fit = jaxreg.fit(sharded(X + shift), sharded(y))
    assert fetches.waits <= (3 if shift else 1)
    assert_allclose(fit.coef, jaxreg.fit(X + shift, y).coef, rtol=1e-10)


def test_dependent_columns_and_gradient_descent_stay_on_the_devices(rng, fetches):
    X, signal = design(rng, 12_000, 4)
    X[:, 3], y = X[:, 0], targets(rng, losses.gamma, signal)
    for solver in (None, solvers.GradientDescent(batch_size=500, max_steps=40, tol=0)):
        options = {"loss": losses.gamma, "solver": solver, "start": np.zeros(5)}
        with pytest.warns(jaxreg.RankWarning):
            fit = jaxreg.fit(sharded(X), sharded(y), **options)
        assert max(fetches.sizes) < len(y)
        with pytest.warns(jaxreg.RankWarning):
            assert_allclose(fit.params, jaxreg.fit(X, y, **options).params, rtol=1e-8)
        fetches.sizes.clear()


@pytest.mark.parametrize("loss", [losses.huber(), lambda p, y: (p - y) ** 4], ids=["huber", "own"])
def test_other_losses(rng, loss):
    X, y = design(rng, 400, 4)
    y += rng.normal(size=400)
    assert_same(jaxreg.fit(X, y, loss=loss, device=jax.devices()[:2]), jaxreg.fit(X, y, loss=loss))


def test_rows_that_do_not_divide_evenly_among_listed_devices(rng, tmp_path):
    X, signal = design(rng, 1001, 4)
    y, weights = targets(rng, losses.poisson, signal), rng.integers(0, 3, 1001)
    weights[:300] = 0
    X[weights == 0] = np.nan
    options = {"loss": losses.poisson, "weights": weights, "offset": rng.normal(size=1001) / 9}
    fit, wanted = jaxreg.fit(X, y, device=jax.devices(), **options), jaxreg.fit(X, y, **options)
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


def test_solve_takes_rows_on_explicit_axes(rng):
    X = rng.normal(size=(400, 3)).astype(np.float32)
    y, rows = X @ np.float32([1, 2, 3]), NamedSharding(jax.make_mesh((4,), ("rows",)), P("rows"))
    assert_allclose(jaxreg.solve(*jax.device_put((X, y), rows)).coef, [1, 2, 3], rtol=1e-5)


def test_one_device_alone_serves_as_a_gpu_would(rng, monkeypatch):
    monkeypatch.setattr(placement, "_is_host", lambda devices: False)
    X = rng.normal(size=(500, 3))
    y = X[:, 0] + rng.logistic(size=500) > 0
    wanted = jaxreg.fit(X, y, loss=losses.logistic)
    assert_same(jaxreg.fit(X, y, loss=losses.logistic, device=jax.devices()[1]), wanted)
