"""Whether counts vary as their loss says, by White's (1982) information matrix test on the trace.

If they do, each row's squared slope has its curvature for a mean. Pearson's statistic is the same comparison,
but gives rows of tiny means, which hardly move the estimates, a say that is mostly noise.
"""

import numpy as np

from jaxreg.inference.bread.curvature import Optimum
from jaxreg.objectives.linear import row_sizes
from jaxreg.rows import Block, sparse_safe

_CRITICAL = 3.0  # Standard errors. An excess that goes unnoticed is too small to raise a test's size by much.
_MOST_ERROR = 0.15  # Of the dispersion. Beyond it, a few wild rows would excuse their own excess.


def varies_as_assumed(optimum: Optimum) -> bool:
    @sparse_safe
    def sums(block: Block) -> tuple[np.ndarray, np.ndarray]:
        slopes, curvatures = optimum.derivatives(block, expected=True)
        weights, cases = optimum.case_weights(block), optimum.cases(block)
        traces = curvatures.traces() if optimum.loss.is_vector else curvatures
        pair = np.array([(weights * row_sizes(slopes)) ** 2, weights * traces])
        return pair @ cases, (pair * cases) @ pair.T

    (seen, assumed), products = optimum.rows.reduce(sums)
    dof = optimum.expected.residual_dof
    if dof <= 0 or seen == 0:
        return True
    dispersion = seen / assumed * optimum.n_rows / dof
    contrast = np.array([1 / seen, -1 / assumed])
    # Few rows cannot show their own kurtosis, so the error is at least that of normal ones.
    variance = max(min(contrast @ products @ contrast, _MOST_ERROR**2), 2 / dof)
    return bool(abs(dispersion - 1) <= _CRITICAL * np.sqrt(variance))
