"""Rows on several devices, or in several processes, give the fit of all rows in one place."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg.rows import Block, HostRows, placement

ROOT = Path(__file__).parents[2]
CPU = os.environ | {"JAX_PLATFORMS": "cpu"}


@pytest.mark.slow
def test_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/rows/on_four_devices.py"]
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4 " + os.environ.get("XLA_FLAGS", "")}
    run = subprocess.run(command, cwd=ROOT, env=CPU | flags, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_two_processes_agree_share_faults_and_notice_a_death():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "tests.rows.one_of_two", str(free.getsockname()[1])]
    options = {"cwd": ROOT, "env": CPU, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, number], **options) for number in "01"]
    try:
        outputs = [process.communicate(timeout=90)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 3], "\n".join(outputs)
    assert "passed death" in outputs[0] and "passed shared_faults" in outputs[1]
    first, second = ([line for line in text.splitlines() if line.startswith("params")] for text in outputs)
    assert len(first) == 4 and first == second


def test_an_array_on_one_cpu_device_is_not_copied(rng):
    X, y = jnp.asarray(rng.normal(size=(100, 3))), rng.normal(size=100)
    assert jaxreg.fit(X, y).problem.rows.data.x.ctypes.data == X.unsafe_buffer_pointer()


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="device is 'abacus'"):
        jaxreg.fit([1, 2, 3], [1, 2, 4], device="abacus")
    with pytest.raises(TypeError, match="device must be"):
        jaxreg.fit([1, 2, 3], [1, 2, 4], device=0)


def test_large_host_rows_stay_on_the_host_beside_a_gpu(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 80e9, "bytes_in_use": 0})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    rows = HostRows(Block(np.broadcast_to(0.0, (10**6, 2000)), np.broadcast_to(0.0, 10**6)))
    assert placement.placed(rows, None) is rows


def test_no_cpu_backend_is_needed(rng, monkeypatch):
    def only_default(process_index=None, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return jax.devices()

    x = rng.normal(size=100)
    y = x + rng.normal(size=100) > 0
    expected = jaxreg.fit(x, y, loss=jaxreg.losses.probit).params
    monkeypatch.setattr(jax, "local_devices", only_default)
    for device in (None, "cpu"):
        fit = jaxreg.fit(x, y, loss=jaxreg.losses.probit, device=device)
        np.testing.assert_allclose(fit.params, expected, rtol=1e-12)
