"""`python -m experiments.benchmarks [headline | module | module.case ...]`: every case by default.

A module lists its cases in `CASES`, a mapping from names to functions that record rows through the harness.
Rows go to standard error as they are measured, and the sorted tables to standard output at the end.
The headline also draws its chart, in `figures/headline.png`.
"""

import importlib
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path

from experiments import benchmarks
from experiments.benchmarks import harness, headline
from experiments.benchmarks.report import report

_WITHOUT_CASES = ("__main__", "external", "harness", "headline", "report")


def chosen(arguments: list[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    """The cases that the command line names."""
    found = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    modules = [name for name in found if name not in _WITHOUT_CASES]
    for wanted in arguments or modules:
        if wanted == "headline":
            yield from chosen(list(chain(*headline.JOBS.values())))
            continue
        module, _, case = wanted.partition(".")
        if module not in modules:
            sys.exit(f"No benchmark is called {module!r}. Choose from: headline, {', '.join(modules)}.")
        cases = importlib.import_module(f"experiments.benchmarks.{module}").CASES
        if case and case not in cases:
            sys.exit(f"{module} has no case {case!r}. Choose from: {', '.join(cases)}.")
        yield from ((f"{module}.{name}", cases[name]) for name in ([case] if case else cases))


def main(arguments: list[str]) -> None:
    rows, failed = {}, []
    with redirect_stdout(sys.stderr):
        for name, case in dict(chosen(arguments)).items():
            began, earlier = time.perf_counter(), len(harness.ROWS)
            try:
                case()
            except Exception:  # One broken case must not cost the others' minutes.
                traceback.print_exc()
                failed.append(name)
            rows[name] = harness.ROWS[earlier:]
            print(f"{name} took {time.perf_counter() - began:.0f} s", flush=True)
    print(report(rows, harness.NOTES))
    if len(votes := headline.votes(rows)) == len(headline.JOBS):
        Path("figures").mkdir(exist_ok=True)
        headline.chart(votes).savefig("figures/headline.png")
    if failed:
        sys.exit(f"These cases failed, so the tables are incomplete: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
