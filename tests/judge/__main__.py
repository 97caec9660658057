"""Try suites over a range of seeds, and print each case that fails.

python -m tests.judge 0 200                 # every suite
python -m tests.judge 0 1000 vector band
"""

import argparse
import sys
import time
from collections import Counter

from tests.judge.suites import SUITES, trial


def run(name, seeds):
    """The number of failures."""
    tally, failures, began = Counter(), 0, time.perf_counter()
    for seed in seeds:
        case = SUITES[name](seed)
        try:
            tally[trial(case)] += 1
        except Exception as error:
            failures += 1
            print(f"{name} {seed}: {case}\n    {type(error).__name__}: {error}", flush=True)
    outcomes = "".join(f", {count} {outcome}" for outcome, count in tally.items())
    print(f"{name}: {failures} failed{outcomes}, in {time.perf_counter() - began:.0f} s", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser("python -m tests.judge", description="Judge jaxreg on seeded problems.")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    seeds = range(arguments.start, arguments.stop)
    failures = sum(run(name, seeds) for name in arguments.suites or SUITES)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
