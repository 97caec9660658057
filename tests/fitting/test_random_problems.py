"""The first seeds of each of the judge's suites. Each case is a test of its own."""

import pytest

from tests.judge.cases import draw
from tests.judge.outcomes import Outcome
from tests.judge.suites import CASES_PER_PROGRAM, LARGE, SUITES, trial

QUICK = {
    "every_form": range(240),
    "chosen_solver": range(12),
    "vector": range(32),
    "solve": range(2 * CASES_PER_PROGRAM),
    "structure": range(2),
    "curve": range(7),
    "function": range(10),
}
SLOW = {
    "anything": range(100),
    "chosen_solver": range(12, 36),
    "solve": range(2 * CASES_PER_PROGRAM, 4 * CASES_PER_PROGRAM),
    "structure": range(27, 45),
    "program": range(5),
    "curve": range(7, 35),
    "function": range(10, 40),
    **{suite.__name__: range(6) for suite in LARGE},
}

# Cases that once found a fault.
MENDED = {
    "anything": [1390, 2712, 5446],
    "function": [58, 177, 348],
    "sampling": [43],
    "solve": [83, 193],
    "vector": [107, 150, 232, 329, 368, 479, 542, 1070, 1305, 1425, 1755],
}


def pairs(seeds_by_suite):
    return [(suite, seed) for suite, seeds in seeds_by_suite.items() for seed in seeds]


def cases():
    quick = pairs(QUICK)
    for pair in dict.fromkeys([*quick, *pairs(SLOW), *pairs(MENDED)]):
        yield pytest.param(*pair, marks=[] if pair in quick else [pytest.mark.slow])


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
