"""`python -m experiments.benchmarks [module | module.case ...]`: every case of every module by default.

A module lists its cases in `CASES`, a mapping from names to functions that print rows.
"""

import importlib
import pkgutil
import sys

from experiments import benchmarks

modules = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name not in ("__main__", "harness")]
print("| Work | jaxreg, ms | Against the fastest peer | Peers, ms |\n|---|--:|--:|---|")
for wanted in sys.argv[1:] or modules:
    module, _, case = wanted.partition(".")
    if module not in modules:
        sys.exit(f"No benchmark is called {module!r}. Choose from: {', '.join(modules)}.")
    cases = importlib.import_module(f"experiments.benchmarks.{module}").CASES
    if case and case not in cases:
        sys.exit(f"{module} has no case {case!r}. Choose from: {', '.join(cases)}.")
    for name in [case] if case else cases:
        cases[name]()
