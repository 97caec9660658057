"""`python -m experiments.benchmarks [module | module.case ...]`: every case of every module by default.

A module lists its cases in `CASES`, a mapping from names to functions that record rows through the harness.
Rows go to standard error as they are measured, and the sorted tables to standard output at the end.
"""

import importlib
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout

from experiments import benchmarks
from experiments.benchmarks import harness


def chosen(arguments: list[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    """The cases that the command line names."""
    found = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    modules = [name for name in found if name not in ("__main__", "harness", "external")]
    for wanted in arguments or modules:
        module, _, case = wanted.partition(".")
        if module not in modules:
            sys.exit(f"No benchmark is called {module!r}. Choose from: {', '.join(modules)}.")
        cases = importlib.import_module(f"experiments.benchmarks.{module}").CASES
        if case and case not in cases:
            sys.exit(f"{module} has no case {case!r}. Choose from: {', '.join(cases)}.")
        yield from ((f"{module}.{name}", cases[name]) for name in ([case] if case else cases))


def main(arguments: list[str]) -> None:
    failed = []
    with redirect_stdout(sys.stderr):
        for name, case in list(chosen(arguments)):
            began = time.perf_counter()
            try:
                case()
            except Exception:  # One broken case must not cost the others' minutes.
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.perf_counter() - began:.0f} s", flush=True)
    print(harness.report())
    if failed:
        sys.exit(f"These cases failed, so the tables are incomplete: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
