"""Which columns a path works on next: those in use, and those whose gradients are about to release them."""

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.path.model import TIED

_VIOLATION = 1e-9  # Of the rows' typical slope.
_WEAKER = 0.92  # A column is a candidate if it would move under this share of the penalty.
_FEWEST_ADDED = 120  # Otherwise a set at most doubles, since most violators of a far start never move.
_NEARLY_ALL = 0.7  # From this share of the columns, screening costs more than it saves.


class Screen:
    """Its sets are flags for one predictor's parameters, and hold whole blocks of the penalty."""

    def __init__(self, problem: LinearProblem) -> None:
        penalty, self.width = problem.predictor_penalty, problem.width
        self.blocks = penalty.blocks
        self.never_rests = ~penalty.constrained | (penalty.rest != 0)
        self.never_rests[0] = True  # A working set must not be empty.
        self.allowances = np.where(problem.units > 0, _VIOLATION * np.sqrt(problem.units), np.inf)

    def in_use(self, point: np.ndarray) -> np.ndarray:
        return self._whole_blocks(self.never_rests | self._in_any_predictor(point != 0))

    def violators(
        self, penalty: Regularizer, gradient: np.ndarray, slope: float, among: np.ndarray
    ) -> np.ndarray:
        """Which of some columns would leave zero, or are tied for it. `slope` is the rows' typical one."""
        if penalty.piecewise_linear:
            among = among & self._in_any_predictor(abs(gradient) > (1 - TIED) * penalty.threshold)
        if not among.any():
            return among
        residual = penalty.times(1 - TIED).kkt_residual(penalty.rest, gradient)
        return among & self._in_any_predictor(abs(residual) > slope * self.allowances)

    def widened(
        self, kept: np.ndarray, violators: np.ndarray, penalty: Regularizer, gradient: np.ndarray
    ) -> np.ndarray:
        """A set with the known `violators`, and with those that are likely under this penalty and gradient.

        It is the sequential strong rule of Tibshirani and others (2012), with a forecast gradient.
        """
        excess = penalty.times(_WEAKER).kkt_residual(penalty.rest, gradient)
        shares = self._block_squares(excess) / (self._block_squares(gradient) + np.finfo(float).tiny)
        promise = np.where(kept, 0, shares[self.blocks] + violators)
        candidates, most = np.flatnonzero(promise), _FEWEST_ADDED + np.count_nonzero(kept)
        if len(candidates) > most:
            candidates = candidates[np.argpartition(-promise[candidates], most)[:most]]
        chosen = kept.copy()
        chosen[candidates] = True
        return self._whole_blocks(chosen) | (chosen.mean() > _NEARLY_ALL)

    def _in_any_predictor(self, flags: np.ndarray) -> np.ndarray:
        return np.asarray(flags.reshape(-1, self.width).any(axis=0))

    def _block_squares(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.blocks, (values**2).reshape(-1, self.width).max(axis=0))

    def _whole_blocks(self, chosen: np.ndarray) -> np.ndarray:
        is_chosen = np.zeros(self.width, bool)
        is_chosen[self.blocks[chosen]] = True
        return is_chosen[self.blocks]
