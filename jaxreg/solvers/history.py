"""The record of a solver's run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.solvers.base import Solution


@dataclass(frozen=True, eq=False)
class History:
    """One row per step, in the user's units. Row 0 is the start.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 3], [2, 4, 6]).history.params
    array([[0., 0.],
           [0., 2.]])
    """

    values: np.ndarray
    """The objective."""
    params: Any
    """The parameters; for a pytree of them, each leaf gains a first axis."""
    grad_norms: np.ndarray
    """The gradient's length; with l1 or bounds, that of the shortest subgradient."""
    steps: np.ndarray
    """Each row's step number: 0, 1, 2, ..., unless a very large run kept fewer rows."""

    @classmethod
    def of(cls, solution: Solution, params: Any, gradients: np.ndarray) -> "History":
        """:meta private:"""
        values = solution.history.value
        steps = np.arange(len(values)) if solution.steps is None else solution.steps
        return cls(values, params, np.sqrt(np.einsum("ij,ij->i", gradients, gradients)), steps)

    def __len__(self) -> int:
        return len(self.values)
