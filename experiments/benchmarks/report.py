"""What was measured, as the Markdown tables of the benchmarks page."""

import re
from collections.abc import Mapping

from experiments.benchmarks import headline
from experiments.benchmarks.harness import Row, times

_FORMS = "interfaces."
"""The cases that repeat one job through many forms of input."""
_JOB_AND_FORM = re.compile(r"(.* x [\d,]+), (.*)")


def report(rows: Mapping[str, list[Row]], notes: list[str]) -> str:
    """From each case's rows. Sections with nothing to show are left out."""
    forms = [row for case in rows if case.startswith(_FORMS) for row in rows[case]]
    others = [row for case in rows if not case.startswith(_FORMS) for row in rows[case]]
    against_peers, own = [row for row in others if not row.own], [row for row in others if row.own]
    votes = headline.votes(rows)
    sections = {
        "Headline": votes and headline.table(votes),
        "Against peers": against_peers and _ranked(against_peers, "the fastest peer", "Peers"),
        "Forms of input": forms and _by_form(forms),
        "Against jaxreg itself": own and _ranked(own, "the other way", "The other way"),
        "Without a rival": notes and ["| Work | Found |", "|---|---|", *notes],
    }
    return "\n\n".join("\n".join([f"## {title}", "", *lines]) for title, lines in sections.items() if lines)


def _ranked(rows: list[Row], rival: str, rivals: str) -> list[str]:
    """The worst row comes first."""
    head = [f"| Work | jaxreg, ms | Against {rival} | {rivals}, ms |", "|---|--:|--:|---|"]
    return [*head, *map(str, sorted(rows, key=lambda row: row.ratio))]


def _by_form(rows: list[Row]) -> list[str]:
    """The ratios alone, with a line for each form and a column for each job."""
    ratios = {tuple(_JOB_AND_FORM.findall(row.work)[0]): times(row.ratio) for row in rows}
    jobs, forms = (list(dict.fromkeys(names)) for names in zip(*ratios, strict=True))
    lines = [["Form", *jobs], *([form, *(ratios.get((job, form), "") for job in jobs)] for form in forms)]
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return [head, "|---|" + "--:|" * len(jobs), *body]
