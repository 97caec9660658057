"""One of two processes on this machine: `python -m tests.rows.one_of_two PORT NUMBER`."""

import os
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties
from tests.support import design, targets


def same_fits(me, rng):
    X, signal = design(rng, 30_000, 4)
    own = slice(7001, None) if me else slice(7001)
    for loss in (losses.squared, losses.logistic, losses.quantile(0.8), losses.huber()):
        y, groups = targets(rng, loss, signal), np.arange(30_000) // 400
        fit, alone = jaxreg.fit(X[own], y[own], loss=loss), jaxreg.fit(X, y, loss=loss, distributed=False)
        assert fit.converged and fit.n_rows == 30_000
        assert_allclose(fit.params, alone.params, rtol=1e-9, atol=1e-9)
        assert_allclose(fit.stderr(groups=groups[own]), alone.stderr(groups=groups), rtol=1e-6)
        assert_allclose(fit.residuals, alone.residuals[own], atol=1e-7)
        if me == 0:
            assert str(fit.summary()) == str(alone.summary())
        print("params", fit.params.tobytes().hex())

    options = {"loss": losses.log_cosh, "penalty": penalties.l1(0.01)}
    wanted = jaxreg.fit(X, y, distributed=False, **options).params
    with jax.enable_x64(True):
        rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
        spanning = [jax.make_array_from_process_local_data(rows, np.split(a, 2)[me]) for a in (X, y)]
    for fit in (
        jaxreg.fit(*spanning, **options),
        jaxreg.fit(X[: 30_000 * me], y[: 30_000 * me], **options),
        jaxreg.fit(scipy.sparse.csr_array(X[own]), y[own], **options),
        jaxreg.fit_batches(
            lambda: zip(*(np.array_split(a[own], 3 + me) for a in (X, y)), strict=True), **options
        ),
    ):
        assert_allclose(fit.params, wanted, rtol=1e-8, atol=1e-9)

    frame = pd.DataFrame({"x": X[:, 0], "g": np.repeat(["c", "a", "b"], 10_000), "y": y})
    fit, alone = jaxreg.fit("y ~ x + g", frame[own]), jaxreg.fit("y ~ x + g", frame, distributed=False)
    assert fit.names == alone.names
    assert_allclose(fit.params, alone.params, rtol=1e-9)

    # Only the second process has the class that comes first in sorted order.
    labels = np.array(["c", "b", "a"])[rng.integers(0, 2 + (np.arange(30_000) > 7001))]
    options = {"loss": losses.multinomial, "penalty": penalties.l2(0.01)}
    fit = jaxreg.fit(X[own], labels[own], **options)
    assert fit.converged and fit.classes == ("a", "b", "c")
    assert_allclose(fit.params, jaxreg.fit(X, labels, distributed=False, **options).params, atol=1e-8)


def shared_faults(me, rng):
    X, y = rng.normal(size=(50, 2)), rng.integers(0, 2, 50)
    gap = np.where(np.arange(50)[:, None] == 7, np.nan, X)
    for bad, message in (
        ({"X": gap}, "NaN in row 7"),
        ({"y": y[1:]}, "y has 49 rows"),
        ({"y": 2 * y}, "must be 0 or 1"),
        ({"X": X[:, :1]}, "same columns"),
        ({"penalty": penalties.l2(1)}, "differ in their penalty"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxreg.fit(**{"X": X, "y": y, "loss": losses.logistic} | (bad if me else {}))
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(X, X[:, 0] > 0, loss=losses.logistic)
    assert jaxreg.fit(X, y).n_rows == 100


def death(me, rng):
    batch, passes = (rng.normal(size=(50, 2)), rng.integers(0, 2, 50)), []

    def batches():
        passes.append(1)
        if me and len(passes) == 3:
            os._exit(3)
        return [batch]

    with pytest.raises(RuntimeError, match="Lost contact"):
        jaxreg.fit_batches(batches, loss=losses.logistic)


if __name__ == "__main__":
    address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(
        address,
        2,
        number,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    for check in (same_fits, shared_faults, death):
        check(number, np.random.default_rng(0))
        print("passed", check.__name__, flush=True)
    os._exit(0)  # An orderly exit would wait for the dead process.
