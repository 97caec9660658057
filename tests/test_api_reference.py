"""Every public name is documented, and docs/api.md says what the docstrings say."""

import doctest
import importlib
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

api = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "api.py")))


@pytest.fixture(scope="module")
def sections():
    return api.public_names()


@pytest.fixture(scope="module")
def items(sections):
    return [item for section in sections.values() for item in section.values()]


def examples(item):
    found = doctest.DocTestParser().get_examples(api.docstring(item))
    return [example for example in found if not example.options.get(doctest.SKIP)]


def test_every_public_name_has_an_example(items):
    methods = [member for item in items for member in api.members(item) if member.is_function]
    bare = sorted({item.canonical_path for item in items + methods if not examples(item)})
    assert not bare, "\n".join(bare)


def test_every_attribute_has_a_docstring_or_is_named_in_that_of_its_class(items):
    bare = {
        member.canonical_path
        for item in items
        for member in api.members(item)
        if not api.docstring(member) and not re.search(rf"`{member.name}\b", api.docstring(item))
        if member.is_attribute
    }
    assert not bare, "\n".join(sorted(bare))


def test_the_examples_of_constants_run(items):
    # pytest runs the others, but Python keeps no docstring for an assignment.
    runner = doctest.DocTestRunner()
    for item in (item for item in items if item.is_attribute):
        scope = vars(importlib.import_module(item.canonical_path.rpartition(".")[0]))
        runner.run(doctest.DocTestParser().get_doctest(api.docstring(item), scope, item.path, None, None))
    assert runner.tries
    assert not runner.failures


def test_the_reference_is_up_to_date(sections):
    current = api.page(sections) == api.PAGE.read_text(encoding="utf-8")
    assert current, "Run `python docs/api.py`."
