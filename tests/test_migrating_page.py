"""The calls in each row of docs/migrating.md give the same numbers.

R's are kept in migrating_in_r.json. `python -m tests.test_migrating_page` runs R, and writes them again.
"""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
IN_R = Path(__file__).with_name("migrating_in_r.json")
# The peers' iterative solvers stop at about four digits by default, and marginaleffects takes differences.
ITERATIVE = r"Lasso|Elastic|Logistic|\w+Regressor|quantreg|regularized|glmnet|confint\(logit|gam\("
DIFFERENCES = r"avg_slopes|hypotheses"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def rows(heading):
    """The code in each cell of the table with this first line."""
    lines = PAGE.partition(f"{heading}\n")[2].partition("\n\n")[0].splitlines()[1:]
    cells = [re.split(r"(?<!\\)\|", line)[1:-1] for line in lines]
    return [[cell.strip(" `").replace(r"\|", "|") for cell in row] for row in cells]


MODELS = rows("| Model | R | statsmodels | jaxreg |")
ANSWERS = rows("| You want | R | statsmodels | jaxreg |")
ESTIMATORS = rows("| scikit-learn | jaxreg |")
SLOW = r"zero_inflated|ordinal|tobit|weibull|firth"


def cases(table):
    return [
        pytest.param(
            *row[1:],
            id=re.sub(r"\[(.*)\].*", r"\1", row[0]),
            marks=[pytest.mark.slow] * bool(re.search(SLOW, row[-1])),
        )
        for row in table
    ]


def page_scope():
    names = {}
    for code in blocks("python"):
        exec(code, names)
    return names


@pytest.fixture(scope="module")
def scope():
    return page_scope()


@pytest.fixture(scope="module")
def in_r():
    return json.loads(IN_R.read_text(encoding="utf-8"))


def assert_agree(ours, theirs, call):
    tolerance = {"rtol": 1e-4 if re.search(DIFFERENCES, call) else 1e-6}
    assert_allclose(ours, theirs, **({"atol": 1e-3} if re.search(ITERATIVE, call) else tolerance))


def test_no_row_is_left_out():
    calls = re.findall(r"\| `(?:fit\(|ours|logistic\.)[^`]+` \|$", PAGE, re.MULTILINE)
    assert len(MODELS + ANSWERS + ESTIMATORS) == len(calls) > 60
    assert all(r or theirs for _, r, theirs, _ in MODELS + ANSWERS)


@pytest.mark.parametrize(("r", "theirs", "ours"), cases(MODELS))
def test_models_agree(scope, in_r, r, theirs, ours):
    fit = eval(ours, scope)
    found = [fit["x"], fit.stderr("classical")[fit.names.index("x")]]
    if r:
        assert_allclose(found, in_r[r], rtol=2e-4)
    if theirs:
        result = eval(theirs, scope)
        assert_allclose(found[0], result.params["x"], rtol=2e-4)
        if not re.search("negativebinomial|ZeroInflated", theirs):  # The page lists these differences.
            assert_allclose(found[1], result.bse["x"], rtol=2e-4)


@pytest.mark.parametrize(("r", "theirs", "ours"), cases(ANSWERS))
def test_answers_agree(scope, in_r, r, theirs, ours):
    found = eval(ours, scope)
    if r:
        assert_agree(np.ravel(found, "F"), in_r[r], r)
    if theirs:
        assert_agree(found, eval(theirs, scope), theirs)


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
@pytest.mark.parametrize(("theirs", "ours"), ESTIMATORS, ids=[theirs for theirs, _ in ESTIMATORS])
def test_estimators_agree(scope, theirs, ours):
    assert_agree(eval(ours, scope), eval(theirs, scope), theirs)


def run_r():
    script = [
        'd <- read.csv(file("stdin"))',
        *blocks("r"),
        'show <- function(numbers) cat(sprintf("%.12g", as.numeric(numbers)), "\\n")',
        "of_x <- function(m) { j <- grep('^(count_)?x$', names(coef(m))); c(coef(m)[j], se(vcov(m))[j]) }",
        *(f"show(of_x({r}))" for _, r, *_ in MODELS if r),
        *(f"show({r})" for _, r, *_ in ANSWERS if r),
    ]
    command = ["Rscript", *(part for line in "\n".join(script).splitlines() for part in ("-e", line) if line)]
    lines = subprocess.check_output(command, input=page_scope()["d"].to_csv(), text=True).splitlines()
    calls = [r for _, r, *_ in MODELS + ANSWERS if r]
    entries = (f"{json.dumps(r)}: [{', '.join(line.split())}]" for r, line in zip(calls, lines, strict=True))
    IN_R.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    run_r()
