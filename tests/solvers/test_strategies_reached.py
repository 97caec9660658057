"""The judge's large suites reach the strategies that they are named for.

The judge knows only the public API. This is the one place that ties its sizes to the solvers' thresholds.
"""

import pkgutil

import jax
import pytest

from tests.judge import calls, functions, suites

pytestmark = pytest.mark.slow

STRATEGIES = {
    "sampling": "Cholesky, from the fit to a sample",
    "band": "the rows near the plane",
    "working_set": "a working set",
    "conjugate_gradients": "conjugate gradients",
    "sparse_conjugate_gradients": "conjugate gradients",
    "vector_sampling": "Cholesky, from the fit to a sample",
    "vector_conjugate_gradients": "conjugate gradients",
    "vector_l1_conjugate_gradients": "conjugate gradients",
}


def results_of(name, monkeypatch):
    """A list that gathers what the function of this name returns from now on."""
    function, results = pkgutil.resolve_name(name), []

    def recording(*args, **keywords):
        results.append(function(*args, **keywords))
        return results[-1]

    monkeypatch.setattr(name, recording)
    return results


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suite", STRATEGIES)
def test_a_large_case_reaches_its_strategy(monkeypatch, suite, seed):
    # A fit's own plan is that of its last run, which may be a fallback.
    runs = results_of("jaxreg.solvers.pipeline.certify", monkeypatch)
    tries = results_of("jaxreg.solvers.newton.truncated.TruncatedNewton.run", monkeypatch)
    calls.ask(suites.SUITES[suite](seed))
    if "conjugate_gradients" in suite:
        assert tries
    else:
        assert any(STRATEGIES[suite] in str(run.plan) for run in runs)


def test_ridge_within_bounds_steps_over_the_rows_unless_few_columns_are_free(monkeypatch):
    runs = results_of("jaxreg.solvers.pipeline.certify", monkeypatch)
    for seed in range(4):
        calls.ask(suites.row_steps(seed))
    assert sum("working set" in str(run.plan) and "over the rows" in str(run.plan) for run in runs) >= 2


@pytest.mark.parametrize("seed", range(4))
def test_a_large_function_is_minimized_by_products(monkeypatch, seed):
    # The descent is compiled, and takes this choice by the same threshold as its test.
    steps = results_of("jaxreg.objectives.derivatives.Derivatives.run", monkeypatch)
    functions.ask(suites.SUITES["function_conjugate_gradients"](seed))
    assert steps


def test_a_large_solve_starts_on_every_sixteenth_row():
    case = suites.solve_sampling(0)
    with jax.enable_x64(case.x64):
        program = jax.make_jaxpr(lambda: calls.solved(case))()
    n_rows, n_columns = case.X.shape
    assert f"[{n_rows // 16},{n_columns}]" in str(program)
