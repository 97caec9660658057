"""The methods that read the same on every result with errors."""

import math
from typing import Any

import numpy as np

from jaxreg.design.columns import refuse_if_too_wide


class WaldMethods:
    """For a result with `names`, whose `_estimates(kind, groups, times, lags)` are its `Estimates`."""

    def covariance(
        self: Any, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> np.ndarray:
        """The covariance matrix of the parameters in `names`; with classes, of `params.ravel()`.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).covariance().round(3)
        array([[ 0.587, -0.16 ],
               [-0.16 ,  0.053]])
        """
        refuse_if_too_wide(math.prod(self._estimates_shape))
        root = self._estimates(kind, groups, times, lags, for_tests=False).root
        return root @ root.T

    def p_values(
        self: Any, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> np.ndarray:
        """For each parameter in `names`, the two-sided test that it is zero. Classes add a first axis.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).p_values().round(3)
        array([0.128, 0.004])
        """
        return self._estimates(kind, groups, times, lags).p_values.reshape(self._estimates_shape)

    @property
    def _estimates_shape(self: Any) -> tuple[int, ...]:
        """That of an array with an entry for each estimate."""
        return (len(self.names),)
