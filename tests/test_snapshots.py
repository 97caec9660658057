"""A fit keeps a user's function as it was, also through a pickle."""

import pickle
import tracemalloc
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import snapshots
from jaxreg.losses import Family, Loss
from jaxreg.snapshots import snapshot

X, Y = np.linspace(1, 2, 30), np.cos(np.arange(30))
LEVEL = 0.1


def expectile(p, y, level):
    return jnp.where(y > p, level, 1 - level) * (p - y) ** 2


def global_expectile(p, y):
    return expectile(p, y, LEVEL)


class Expectile:
    level = 0.1

    def __call__(self, p, y):
        return expectile(p, y, self.level)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_a_pickled_fit_has_its_loss_as_it_was_fitted(monkeypatch):
    level, array, settings, instance = 0.1, np.array([0.1]), SimpleNamespace(level=0.1), Expectile()
    instance.level = 0.1
    own = [
        lambda p, y: expectile(p, y, level),
        jax.jit(lambda p, y: expectile(p, y, level)),
        lambda p, y: expectile(p, y, jnp.sum(array)),
        partial(lambda p, y, settings: expectile(p, y, settings.level), settings=settings),
        instance,
        global_expectile,
        lambda p, y: global_expectile(p, y),
        Loss(Family("expectile", lambda p, y: expectile(p, y, level))),
    ]
    fits = [jaxreg.fit(X, Y, loss=loss) for loss in own]
    level = array[0] = settings.level = instance.level = 0.9
    monkeypatch.setitem(globals(), "LEVEL", 0.9)
    for fit in fits:
        assert_allclose(through_pickle(through_pickle(fit)).score(X, Y, "loss"), fit.value)


def test_a_loss_that_changed_beyond_the_snapshot_is_left_out(monkeypatch):
    fit = jaxreg.fit(X, Y, loss=Expectile())
    monkeypatch.setattr(Expectile, "level", 0.9)
    loaded = through_pickle(fit)
    assert_allclose(loaded.predict(X), fit.predict(X))
    with pytest.raises(ValueError, match="your own loss"):
        loaded.score(X, Y, "loss")


def test_another_python_runs_no_stored_bytecode(monkeypatch):
    fit = jaxreg.fit(X, Y, loss=Loss(Family("own", lambda p, y: (p - y) ** 4, mean=np.exp)))
    featured = jaxreg.fit(X, Y, features=lambda x: 1 / x)
    pickles = [pickle.dumps(value) for value in (fit, featured, snapshot(partial(np.power, 2)))]
    monkeypatch.setattr(snapshots, "_PYTHON", "cpython 3.99")
    loaded = through_pickle(pickle.loads(pickles[0]))
    assert_allclose(loaded.predict(X), fit.predict(X))
    assert_allclose(loaded.stderr(), fit.stderr())
    with pytest.raises(ValueError, match="your own loss"):
        loaded.score(X, Y, "loss")
    with pytest.raises(ValueError, match=r"this is cpython 3\.99"):
        pickle.loads(pickles[1])
    assert pickle.loads(pickles[2])(3) == 8


def test_float64_jax_arrays_survive_a_pickle_in_32_bit_mode():
    with jax.enable_x64(True):
        third = jnp.array(1 / 3)
    assert through_pickle(snapshot(lambda: third))().dtype == np.float64


def test_large_arrays_are_not_copied():
    large = np.ones(2_000_000)
    tracemalloc.start()
    kept = snapshot(lambda: large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept() is large and peak < large.nbytes / 10


def test_snapshots_are_equal_when_code_and_variables_are():
    def scaling(factor):
        return snapshot(lambda x: factor * x)

    assert scaling(2) == scaling(2) != scaling(3)


def test_a_recursive_function_calls_its_own_copy():
    def total(n):
        return step + total(n - 1) if n else 0

    step = 1
    kept = snapshot(total)
    step = 2
    assert (kept(3), through_pickle(kept)(3), total(3)) == (3, 3, 6)
