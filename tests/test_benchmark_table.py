"""The table that the benchmark command ends in."""

from experiments.benchmarks import harness
from experiments.benchmarks.harness import Row


def test_rows_are_ranked_and_only_large_ones_against_peers_are_averaged(monkeypatch):
    rows = [
        Row("quick", 0.1, 32, "", large=True, own=False),
        Row("itself", 0.1, 0.01, "", large=True, own=True),
        Row("small", 0.001, 0.7, "", large=False, own=False),
        Row("slow", 0.1, 0.5, "", large=True, own=False),
    ]
    monkeypatch.setattr(harness, "ROWS", rows)
    report = harness.report()
    places = [report.index(f"| {work} |") for work in ("itself", "slow", "small", "quick")]
    assert places == sorted(places)
    assert "2 large rows, the geometric mean is 4.0x" in report and "1 are behind" in report
