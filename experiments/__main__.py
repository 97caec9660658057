"""`python -m experiments [NAME ... | all]`: run experiments, print their tables and write their figures.

With no name, it runs the race and lists the others.
"""

import importlib
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from experiments import QUESTIONS


def main(names: list[str]) -> None:
    listing = "\n".join(f"  {name:<12} {question}" for name, question in QUESTIONS.items())
    for name in set(names) - {*QUESTIONS, "all"}:
        sys.exit(f"No experiment is called {name!r}. Choose from these, or all:\n{listing}")
    Path("figures").mkdir(exist_ok=True)
    for name in QUESTIONS if "all" in names else names or ["race"]:
        print(f"== {name}: {QUESTIONS[name]}\n")
        figure = importlib.import_module(f"experiments.{name}").run()[1]
        figure.savefig(f"figures/{name}.png", dpi=110)
        plt.close(figure)
        print(f"\nWrote figures/{name}.png\n")
    if not names:
        print(f"Run any of these with `python -m experiments NAME`, or every one with `all`:\n{listing}")


if __name__ == "__main__":
    main(sys.argv[1:])
