"""`python -m experiments`: run the race, and write its figure."""

from pathlib import Path

from experiments import race

Path("figures").mkdir(exist_ok=True)
race.run()[1].savefig("figures/race.png", dpi=130)
print("\nWrote figures/race.png")
