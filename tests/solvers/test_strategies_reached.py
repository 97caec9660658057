"""The judge's large suites reach the strategies that they are named for.

The judge knows only the public API. This is the one place that ties its sizes to the solvers' thresholds.
"""

import pkgutil

import jax
import pytest

from tests.judge import calls, functions, suites

pytestmark = pytest.mark.slow

# For each suite, a function that runs only under its strategy, and returns None only if that is abandoned.
WITNESSES = {
    "sampling": "jaxreg.solvers.newton.cholesky._from_sample",
    "band": "jaxreg.solvers.quantile.preprocessing._in_band",
    "working_set": "jaxreg.solvers.working_set._working_set",
    "conjugate_gradients": "jaxreg.solvers.newton.truncated.Truncated.run",
    "sparse_conjugate_gradients": "jaxreg.solvers.newton.truncated.Truncated.run",
    "vector_sampling": "jaxreg.solvers.host.vector._from_sample",
    "vector_conjugate_gradients": "jaxreg.solvers.newton.truncated.Truncated.run",
    "function_conjugate_gradients": "jaxreg.solvers.nonlinear.function.conjugate_gradients",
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
@pytest.mark.parametrize("suite", WITNESSES)
def test_a_large_case_reaches_its_strategy(monkeypatch, suite, seed):
    results = results_of(WITNESSES[suite], monkeypatch)
    case = suites.SUITES[suite](seed)
    (functions.ask if isinstance(case, functions.Function) else calls.ask)(case)
    assert any(result is not None for result in results)


def test_a_large_solve_starts_on_every_sixteenth_row():
    case = suites.solve_sampling(0)
    with jax.enable_x64(case.x64):
        program = jax.make_jaxpr(lambda: calls.solved(case))()
    n_rows, n_columns = case.X.shape
    assert f"[{n_rows // 16},{n_columns}]" in str(program)
