"""The tables that the benchmark command ends in."""

from experiments.benchmarks import headline
from experiments.benchmarks.harness import Row
from experiments.benchmarks.report import report


def row(work, ratio, own=False):
    return Row(work, 0.1, ratio, "", "peer", own)


def test_rows_are_ranked_and_those_against_jaxreg_stand_apart():
    rows = [row("quick", 32), row("itself", 0.01, own=True), row("small", 0.7), row("slow", 0.5)]
    text = report({"module.case": rows}, [])
    places = [text.index(f"| {work} |") for work in ("slow", "small", "quick", "itself")]
    assert places == sorted(places)


def test_each_job_has_one_vote_and_only_if_all_its_cases_ran(monkeypatch):
    monkeypatch.setattr(headline, "JOBS", {"Many": ["a", "b"], "One": ["c"], "Part": ["c", "missing"]})
    rows = {"a": [row("", 16), row("", 32)], "b": [row("", 64)], "c": [row("", 0.5)]}
    text = report(rows, [])
    assert "2 of 3 jobs, the geometric mean is 4.0x" in text and "1 are behind" in text
    assert "| Many | 32.0x | 16.0x | peer |" in text
    (axes,) = headline.chart(headline.votes(rows)).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Many", "One"]


def test_forms_of_input_make_one_table():
    rows = [row("squared, 1,000 x 6, pandas", 2), row("predict 300 x 6, pandas", 3)]
    text = report({"interfaces.forms": [*rows, row("predict 300 x 6, int32", 4)]}, [])
    assert "| pandas | 2.0x | 3.0x |\n| int32 |  | 4.0x |" in text and "Against peers" not in text
