"""Seeded problems, and a judge of jaxreg's answers that shares no code with it and uses only its public API.

| File | Job |
|---|---|
| `suites` | Named kinds of problem, small and large, and `trial`, which judges one case. Start here. |
| `cases`, `calls` | Draw a linear problem; put it to `fit`, `fit_batches` or `solve`. |
| `formulas`, `objective`, `derivatives` | The losses, the objective and its derivatives, written out again. |
| `rivals` | SciPy's and cvxpy's solvers. |
| `verdicts`, `outcomes` | Whether a reply to a linear problem is right; how a trial can end. |
| `structured` | Problems and verdicts for sums of penalties and linear constraints. |
| `curves`, `functions` | Problems and verdicts for `fit_curve` and `minimize`. |

`python -m tests.judge --help` tells how to try more seeds than the tests do.
"""
