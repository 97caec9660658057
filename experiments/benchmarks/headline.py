"""The headline: each distinct job has one vote, against its fastest peer in any language.

A job's vote is the geometric mean of its rows, so further shapes of one job add no weight.
"""

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from experiments.benchmarks.harness import Row, times

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JOBS = {
    "Least squares": ["squared.1Mx10", "squared.1Mx50", "squared.100kx500"],
    "Logistic": ["losses.logistic_500kx50", "losses.logistic_2Mx10"],
    "Poisson": ["losses.poisson_500kx50"],
    "Gamma, Tweedie and other GLMs": ["families.positive"],
    "A user's own loss": ["losses.own_500kx50"],
    "Multinomial": ["many_fits.classes"],
    "Quantile": ["losses.quantile50_1M"],
    "Huber": ["losses.huber"],
    "Hinge": ["kinks.hinge_tall_strong", "kinks.hinge_tfidf"],
    "Binomial shares": ["counts.binomial"],
    "Negative binomial": ["counts.negative_binomial"],
    "Ordinal": ["distributions.ordinal"],
    "Tobit and Weibull": ["distributions.tobit", "distributions.weibull"],
    "Zero-inflated Poisson": ["distributions.zero_inflated_poisson"],
    "Absorbed effects, least squares": ["panels.feols_freely", "panels.feols_seldom"],
    "Absorbed effects, Poisson": ["panels.fepois_freely", "panels.fepois_seldom"],
    "Smooths": ["smooths.gaussian", "smooths.logistic"],
    "Ridge on wide or sparse data": ["columns.wide_ridge", "columns.wide_logistic", "columns.words_l2"],
    "Lasso, one strength": ["losses.lasso_tall", "losses.lasso_wide", "columns.words_l1"],
    "Lasso on many levels": ["columns.levels_l1"],
    "Lasso path, dense": ["paths.wide_lasso", "paths.wide_logistic", "paths.tall_logistic"],
    "Lasso path, sparse": ["paths.words_lasso", "paths.standardized_words_lasso"],
    "Group lasso path": ["paths.tall_groups", "paths.wide_groups"],
    "Marginal effects": ["effects.plain"],
    "Bootstrap": ["many_fits.bootstrap_logistic"],
    "Curve fitting": ["curves.large", "curves.many"],
    "Minimising a function": ["cutest.warm_large"],
    "Training a network": ["training.small_for_longer"],
    "A Hessian's eigenvalues": ["spectra.small"],
}
"""Each job's cases."""


class Vote(NamedTuple):
    job: str
    ratio: float
    least: float
    """The ratio of its worst row."""
    peers: list[str]
    """The fastest of each row."""


def votes(rows: Mapping[str, list[Row]]) -> list[Vote]:
    """From each case's rows, the best job first. A job with a case that did not run has no vote."""
    found = []
    for job, cases in JOBS.items():
        if all(rows.get(case) for case in cases):
            own = [row for case in cases for row in rows[case]]
            ratios, peers = [row.ratio for row in own], dict.fromkeys(row.fastest for row in own)
            found.append(Vote(job, statistics.geometric_mean(ratios), min(ratios), list(peers)))
    return sorted(found, key=lambda vote: -vote.ratio)


def table(votes: list[Vote]) -> list[str]:
    ratios = [vote.ratio for vote in votes]
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return [
        f"Over {len(votes)} of {len(JOBS)} jobs, the geometric mean is {times(mean)} and the median "
        f"{times(median)}; {sum(ratio < 1 for ratio in ratios)} are behind.",
        "",
        "| Job | Against the fastest peer | Worst row | Fastest peers |",
        "|---|--:|--:|---|",
        *(
            f"| {job} | {times(ratio)} | {times(least)} | {'; '.join(peers)} |"
            for job, ratio, least, peers in votes
        ),
    ]


def chart(votes: list[Vote]) -> "Figure":
    """A bar from parity to each job's ratio."""
    from matplotlib.figure import Figure

    figure = Figure((7, 0.8 + 0.22 * len(votes)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [vote.job for vote in votes],
        [vote.ratio - 1 for vote in votes],
        left=1,
        color=["C0" if vote.ratio >= 1 else "C1" for vote in votes],
    )
    axes.bar_label(bars, [times(vote.ratio) for vote in votes], padding=3, fontsize="small")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="The fastest peer's time over jaxreg's", ylim=(len(votes) - 0.3, -0.7))
    axes.set_xlim(min(1, votes[-1].ratio) / 2, max(1, votes[0].ratio) * 2)
    axes.xaxis.set_major_formatter("{x:g}x")
    return figure
