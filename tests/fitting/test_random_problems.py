"""The first seeds of each of the judge's suites. Each case is a test of its own."""

import pytest

from tests.judge.cases import draw
from tests.judge.outcomes import Outcome, WrongAnswerError
from tests.judge.suites import CASES_PER_PROGRAM, LARGE, SUITES, trial

QUICK = {
    "every_form": range(240),
    "chosen_solver": range(12),
    "vector": range(32),
    "solve": range(2 * CASES_PER_PROGRAM),
}
SLOW = {
    "anything": range(100),
    "chosen_solver": range(12, 36),
    "solve": range(2 * CASES_PER_PROGRAM, 4 * CASES_PER_PROGRAM),
    **{suite.__name__: range(6) for suite in LARGE[:-1]},
}

# Faults in jaxreg. Each of these cases must fail until its fault is mended, and then leave this table.
KNOWN_FAULTS = {
    ("every_form", 64): "moving to the shortest coefficients costs digits that `value` does not show",
    ("anything", 2712): "on wide data with one-sided bounds, the interior point method runs off",
    ("anything", 5446): "far columns without an intercept hide that classes are separated",
    ("vector", 107): "a vector loss that bends sharply beside its targets stalls above the minimum",
    ("vector", 150): "a one-sided bound hides that classes are separated",
    ("vector", 368): "classes that are separated but for ties are called converged",
    ("vector", 479): "a vector loss with straight tails is said to have no minimum",
}
# Cases that once found a fault.
MENDED = [("solve", 83), ("solve", 193), ("vector", 232), ("sampling", 43)]


def pairs(seeds_by_suite):
    return [(suite, seed) for suite, seeds in seeds_by_suite.items() for seed in seeds]


def cases():
    quick = pairs(QUICK)
    for pair in dict.fromkeys([*quick, *pairs(SLOW), *MENDED, *KNOWN_FAULTS]):
        marks = [] if pair in quick else [pytest.mark.slow]
        if pair in KNOWN_FAULTS:
            marks.append(pytest.mark.xfail(reason=KNOWN_FAULTS[pair], raises=WrongAnswerError, strict=True))
        yield pytest.param(*pair, marks=marks)


@pytest.mark.parametrize(("suite", "seed"), list(cases()))
def test_the_judge_confirms_the_reply(suite, seed):
    outcome = trial(SUITES[suite](seed))
    # Only this suite may pair a solver with a problem that it does not suit.
    assert outcome != Outcome.REFUSED or suite == "anything"


@pytest.mark.parametrize("seed", [20104, 21000, 22400, 23927, 24278, 26198, 27663, 28144, 29769, 30790])
def test_degenerate_linear_programmes(seed):
    """Wide data under l1 or one-sided bounds, and far columns without an intercept."""
    case = draw(seed, loss=["absolute", "quantile"][seed % 2], solver="default", form="array")
    assert trial(case) == Outcome.OPTIMUM
