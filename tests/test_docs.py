"""The Python examples of each page run, in order. A block marked `python no-run` needs another machine."""

import re
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_TO_COMPILE = {"curves.md", "jax.md", "likelihood.md", "minimize.md", "races.md"}


def marked(page):
    return pytest.param(page, marks=[pytest.mark.slow] if page.name in SLOW_TO_COMPILE else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), scope)
    plt.close("all")


def outside_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", outside_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    known = {page.resolve(): anchors(page) for page in [*PAGES, ROOT / "CHANGELOG.md"]}
    broken = []
    for page in known:
        prose = re.sub(r"`.*?`", "", outside_code_blocks(page), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in known[target]):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    text = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []


def test_the_docs_name_the_oldest_versions_that_the_project_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (project["optional-dependencies"][name] for name in ("plot", "sklearn", "experiments"))
    allowed = dict(re.findall(r"([\w-]+)>=([\d.]+)", str([project["dependencies"], *extras])))
    text = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    named = dict(re.findall(r"^\| ([\w-]+) \| ([\d.]+) \|", text, re.MULTILINE))
    assert named == allowed | {"Python": project["requires-python"].removeprefix(">=")}
