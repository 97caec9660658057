"""What leverage does to a sandwich: a row's residual understates its noise, and few rows may carry an error.

Rows are seen in coordinates `z` where the Hessian is the identity. A row's `information` is its weight times
its curvature, and its leverage is that times `z @ z`.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.inference.coordinates import Whitened, lengths
from jaxreg.inference.reference import Support
from jaxreg.rows import Block
from jaxreg.rows.host import even_spans

_LEAST_RESIDUAL = 1e-3
"""A residual that keeps less of its row's variance than this shows only other rows' noise, and rounding."""
_NEGLIGIBLE = 1 / 200
"""All rows of less leverage together leave 200 degrees of freedom, where t is within 1% of normal."""
_CELLS = 2**20


def is_absorbed(leverage: np.ndarray) -> np.ndarray:
    """Whether the fit passes through the row, as it does through the only one of a level."""
    return leverage > 1 - _LEAST_RESIDUAL


def residual_share(leverage: Array, relative_weight: Array) -> Array:
    """The share of a row's variance that its residual keeps; 1 for an absorbed row, which has none to scale.

    Among equal weights it is `1 - leverage`, as in HC2. A row that outweighs the others without being more
    precise keeps only the square of that, as in HC3. Between the two, the part of the residual that comes
    from other rows' noise falls with the row's weight relative to theirs.
    """
    xp, rest = namespace(leverage), 1 - leverage
    share = rest * (rest + leverage / xp.maximum(relative_weight, 1))
    return xp.where(is_absorbed(leverage), 1, share)


class Concentration(NamedTuple):
    """How far each parameter's variance comes from rows of high leverage. It adds up over blocks."""

    absorbed: np.ndarray
    """The share of it that the fit absorbs."""
    inverse_dof: np.ndarray
    """The sum of the rows' squared shares of it, each over `1 - leverage`.

    That bounds Bell and McCaffrey's figure with no products of pairs of rows. For a group's mean it is exact.
    """

    @classmethod
    def of(
        cls,
        whitened: Whitened,
        block: Block,
        information: np.ndarray,
        leverage: np.ndarray,
        cases: np.ndarray,
    ) -> "Concentration":
        size = len(whitened.basis)
        absorbed, inverse_dof = np.zeros(size), np.zeros(size)
        rows = np.flatnonzero(leverage > _NEGLIGIBLE)
        for span in even_spans(len(rows), _CELLS // max(size, 1) + 1):
            some = rows[span]
            shares = information[some, None] * whitened.influences.rows(block.take(some)) ** 2
            absorbed += (cases[some] * leverage[some]) @ shares
            # An absorbed row is given the variance of all the others, which is well known.
            rest = np.where(is_absorbed(leverage[some]), np.inf, 1 - leverage[some])
            inverse_dof += (cases[some] / rest) @ shares**2
        return cls(absorbed, inverse_dof)

    def support(self, whitened: Whitened, n_rows: int, is_corrected: bool) -> Support:
        """A sandwich that is corrected for leverage retains every variance whole."""
        retained = np.ones(len(self.absorbed)) if is_corrected else 1 - self.absorbed
        return Support(lengths(whitened.basis) ** 2, retained, 1 / np.maximum(self.inverse_dof, 1 / n_rows))
