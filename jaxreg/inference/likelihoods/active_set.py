"""The constraints that hold an estimate, linearised there."""

from typing import NamedTuple

import numpy as np

from jaxreg.inference import equalities


class ActiveSet(NamedTuple):
    """Their gradients, as rows."""

    equalities: np.ndarray
    inequalities: np.ndarray
    """Of those that are at a limit, and of such bounds."""

    @property
    def is_fixed(self) -> np.ndarray:
        """For each parameter, whether the equalities leave it no freedom."""
        return fixed_by(self.equalities)

    @property
    def on_limit(self) -> np.ndarray:
        """Whether an inequality holds it, as that of one share also does the other if the two sum to 1."""
        return (self.inequalities.any(axis=0) | fixed_by(np.vstack(self))) & ~self.is_fixed


def tangents(rows: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the directions that keep these constraints."""
    return equalities.within(rows, np.eye(rows.shape[1]))


def fixed_by(rows: np.ndarray) -> np.ndarray:
    """Which parameters these constraints leave no freedom."""
    return equalities.fixed(rows) if len(rows) else np.zeros(rows.shape[1], bool)
