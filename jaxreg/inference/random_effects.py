"""What random effects do to intervals: few levels leave their variance uncertain, and few rows bias the mode.

The estimates are the posterior's mode, and intervals are centred on its mean. That rests on Laplace's
approximation, which on labels understates the levels' variance (Breslow and Lin, 1995): by about half where
they come in pairs. More levels shrink the errors but not that bias, so past a point no interval holds.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.design.products import ImplicitDesign
from jaxreg.inference.coordinates import lengths
from jaxreg.inference.covariance import MOST_BIAS, MOST_REMAINDER, Covariance
from jaxreg.inference.reference import VarianceComponent
from jaxreg.inference.smooths import SmoothedOptimum
from jaxreg.inputs.smooths import RandomEffect, ridges
from jaxreg.objectives.smoothed import RandomPrior
from jaxreg.rows import Block, sparse_safe

_MANY_LEVELS = 100  # With more, Student's t is within about 1% of the normal distribution.
# The next four come from simulated logits and counts, whose levels had deviations from 0.5 to 2.
_USEFUL_DOF = 0.5  # Of those that a normal model gives the learned variance. Labels and low counts show less.
_NEXT_TERM = 3.0  # Over the square of a level's labels: the share of a bias that its correction leaves.
_WORST_BIAS = 0.1  # Of the mode, in standard errors, for each root of the number of levels.
_HALF_SHRUNK = 5  # A level with this many labels keeps half of its own estimate.

_REFUSAL = (
    "The random effects have so few labels to a level that their variance is understated, by more than can "
    "be corrected. So intervals and tests would not hold, and stderr() gives only the spread. For effects "
    "averaged over the levels, drop re(...) and cluster the errors with groups=."
)


def with_random_effects(covariance: Covariance, optimum: SmoothedOptimum, kind: str) -> Covariance:
    if not optimum.problem.random_priors:
        return covariance
    return _with_corrected_mode(_with_uncertain_variances(covariance, optimum, kind), optimum)


def _with_uncertain_variances(covariance: Covariance, optimum: SmoothedOptimum, kind: str) -> Covariance:
    priors = optimum.problem.random_priors
    basis = (optimum.expected if kind == "classical" else optimum.observed).whitened.basis
    roots = [basis @ basis[prior.columns].T * np.sqrt(prior.variances) for prior in priors]
    errors, support = lengths(covariance.root), covariance.support
    if support is not None:
        shares = (lengths(np.hstack(roots)) / np.where(errors > 0, errors, 1)) ** 2
        support = support.beside(np.minimum(shares, 1))
    components = tuple(
        VarianceComponent(root, prior.dof)
        for root, prior in zip(roots, priors, strict=True)
        if len(prior.columns) <= _MANY_LEVELS and prior.dof > 0
    )
    return replace(covariance, support=support, components=components)


def _with_corrected_mode(covariance: Covariance, optimum: SmoothedOptimum) -> Covariance:
    """With a correction where the bias matters, or with a refusal where that too would leave much."""
    priors, shift = optimum.problem.random_priors, optimum.problem.mean_shift
    is_approximate = shift.any() and optimum.has_labels  # Under a quadratic loss there is no shift.
    if is_approximate and any(_remainder(optimum, prior) > MOST_REMAINDER for prior in priors):
        return replace(covariance, bias=shift, cause=_REFUSAL)
    levels = np.concatenate([prior.columns for prior in priors])
    if not np.delete(abs(shift) > MOST_BIAS * lengths(covariance.root), levels).any():
        return covariance
    # The shift is about proportional to the levels' variance, and so shares its relative error.
    relative_error = np.sqrt(2 / (_USEFUL_DOF * max(sum(prior.dof for prior in priors), 1)))
    root = np.column_stack([covariance.root, relative_error * shift])
    return replace(covariance, root=root, correction=shift)


def _remainder(optimum: SmoothedOptimum, prior: RandomPrior) -> float:
    """A bound on the bias that a correction leaves, in standard errors.

    It follows from the design alone. The fit's own bias is least where its variance is most understated, so
    a rule on that would let just the worst intervals through.
    """
    sizes = _labels_by_level(optimum, prior)
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return 0.0
    # Each level counts by what it shows of the variance.
    information = (sizes / (sizes + _HALF_SHRUNK)) ** 2
    n_levels = information.sum() ** 2 / (information @ information)
    inverse_size = np.average(1 / np.maximum(sizes, 1), weights=information)
    return float(_NEXT_TERM * inverse_size**2 * _WORST_BIAS * np.sqrt(n_levels))


def _labels_by_level(optimum: SmoothedOptimum, prior: RandomPrior) -> np.ndarray:
    """A share counts as many as it has trials."""
    width, columns = optimum.rows.n_columns, prior.columns - optimum.problem.scaling.intercept
    is_own = np.isin(np.arange(width), columns)

    @sparse_safe
    def sums(block: Block) -> np.ndarray:
        design = ImplicitDesign(block.x, np.zeros(width), np.ones(width), False)
        labels = block.weights if optimum.loss.is_share else optimum.cases(block)
        # A row has an entry in one level's column: 1 for a random intercept, and any number for a slope.
        entries = design.matvec(is_own.astype(float))
        return design.rmatvec(labels / np.where(entries == 0, np.inf, entries))

    return optimum.rows.reduce(sums)[columns]


def new_level_variances(fit: Any, X: Any) -> Iterator[tuple[np.ndarray, int]]:
    """For each random effect, its variance in the rows whose level is new, and its degrees of freedom."""
    design = fit.encoder.design
    random = [ridge for ridge in ridges(design) if isinstance(ridge.factor, RandomEffect)]
    if not random:
        return
    table = fit.encoder.read(X)
    for ridge in random:
        if (is_new := ridge.factor.codes(table) < 0).any():
            multiples = ridge.multiples(design, table)
            yield (
                is_new * (multiples * fit.smooths[ridge.name].deviation) ** 2,
                max(len(ridge.columns) - 1, 1),
            )
