"""Each pair of calls in docs/migrating.md gives the same numbers."""

import re
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
PAIRS = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|$", PAGE, re.MULTILINE)


@pytest.fixture(scope="module")
def scope():
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        exec(code, names)
    return names


def test_no_row_is_left_out():
    assert len(PAIRS) == len(re.findall(r"\| `(?:fit\(|ours\.)", PAGE)) > 40


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
@pytest.mark.parametrize(("theirs", "ours"), PAIRS, ids=[theirs for theirs, _ in PAIRS])
def test_both_sides_agree(scope, theirs, ours):
    # The peers' iterative solvers stop at about four digits by default.
    iterative = re.match(r"Lasso|Elastic|Logistic|\w+Regressor|sm\.(QuantReg|GLM)|.*regularized", theirs)
    tolerance = {"atol": 1e-3} if iterative else {"rtol": 1e-6}
    assert_allclose(eval(ours, scope), eval(theirs, scope), **tolerance)
