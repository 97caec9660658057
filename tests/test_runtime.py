"""A fit works whatever state JAX, BLAS and the process are in, and leaves that state as it was."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import jaxreg
from jaxreg import losses
from jaxreg.rows.threads import one_blas_thread

X = np.linspace(-1, 1, 40)
Y = np.cos(40 * X) > X


def run_alone(*arguments, **environment):
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment, "timeout": 200}
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_functions_that_close_over_placed_arrays():
    flags = "--xla_force_host_platform_device_count=2"
    run_alone("-m", "pytest", "-q", "tests/on_two_devices.py", JAX_PLATFORMS="cpu", XLA_FLAGS=flags)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_runs_or_says_to_use_spawn():
    run_alone("-m", "tests.in_forked_children")


@pytest.mark.parametrize(
    "setting",
    [jax.disable_jit, lambda: jax.debug_nans(True), lambda: jax.numpy_rank_promotion("raise")],
    ids=["disable_jit", "debug_nans", "rank_promotion"],
)
def test_debugging_settings_change_no_result(setting):
    def results():
        return [
            *jaxreg.fit(X, Y, loss=losses.probit).params,
            *jaxreg.fit(X, Y, features=lambda x: x**3).params,
            *jaxreg.minimize(lambda w: jnp.sum(w - jnp.log(w)), np.full(2, 9.0)).params,
            *jaxreg.fit_curve(lambda p, x: jnp.exp(p[0] * x), X, np.exp(2 * X), np.ones(1)).params,
            *jaxreg.convexity.hessian_eigenvalues(lambda w: w**4, 1.0),
        ]

    with setting():
        before = dict(jax.config.values)
        found = results()
        assert jax.config.values == before
    assert_allclose(found, results(), rtol=1e-12)


def blas_threads():
    """Of the libraries that have threads: cvxpy's solvers bring one that has none."""
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    return {library["num_threads"] for library in libraries if library.get("threading_layer") != "disabled"}


@pytest.fixture
def three_blas_threads():
    """Set in a thread that then ends, as by `OMP_NUM_THREADS`: no living thread has a claim to the count."""

    def set_threads(count):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, count, "blas").result()

    before = max(blas_threads(), default=None)
    if before is None:
        pytest.skip("threadpoolctl finds no BLAS")
    set_threads(3)
    yield
    set_threads(before)


def test_blas_is_restored_when_the_first_holder_leaves_first(three_blas_threads):
    entered, may_leave = ([threading.Event() for _ in range(2)] for _ in range(2))

    def hold(number):
        with one_blas_thread() as cores:
            entered[number].set()
            may_leave[number].wait(20)
        return cores

    with ThreadPoolExecutor(2) as pool:
        holds = []
        for number in range(2):
            holds.append(pool.submit(hold, number))
            entered[number].wait(20)
        assert blas_threads() == {1}
        for number in range(2):
            may_leave[number].set()
            assert holds[number].result() == 3
        assert blas_threads() == {3}


def test_the_users_limits_work_after_fits_on_a_pool(three_blas_threads):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: jaxreg.fit(X, Y, loss=losses.logistic), range(6)))
        assert blas_threads() == {3}
        with threadpool_limits(2, "blas"):
            pool.submit(jaxreg.fit, X, Y).result()
            jaxreg.fit(X, Y)
            assert blas_threads() == {2}
        assert blas_threads() == {3}
