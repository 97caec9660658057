"""A fit's rows as cases with weights and leverages: what inference can know without the loss."""

from functools import cached_property

import numpy as np

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.inference.coordinates import Whitened
from jaxreg.inference.meat import leverage
from jaxreg.inference.reference import Support
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.objectives.rereading import reread
from jaxreg.rows import Block, Rows
from jaxreg.rows.host import ShortBlocks

_SHORT_BLOCK = 16384  # Rows. In shorter blocks the calls of NumPy cost more than the cache saves.


class Cases:
    """A row stands for as many identical cases as its frequency. Each pass checks that no row has changed."""

    def __init__(self, problem: LinearProblem, frequencies: np.ndarray | None, n_rows: int) -> None:
        """`frequencies` go by position, and are None for one case to a row. `n_rows` counts the cases."""
        self.problem, self.rows, self.frequencies = problem, reread(problem).rows, frequencies
        self.n_rows = n_rows

    @property
    def short_rows(self) -> Rows:
        """For a pass that holds dozens of numbers for each row, which would outweigh a few columns."""
        return self.rows if self.rows.sparse else ShortBlocks(self.rows, _SHORT_BLOCK)

    def cases(self, block: Block) -> np.ndarray:
        """How many identical cases each row stands for."""
        return np.ones(len(block.y)) if self.frequencies is None else self.frequencies[positions(block)]

    def case_weights(self, block: Block) -> np.ndarray:
        """The weight of one of a row's cases. The block's own weights are those of all together."""
        return block.weights if self.frequencies is None else block.weights / self.cases(block)

    @cached_property
    def whitened(self) -> Whitened:
        problem = self.problem.union if isinstance(self.problem, RaggedProblem) else self.problem
        refuse_if_too_wide(min(problem.width, problem.n_rows))
        return Whitened.of(problem)

    def design_leverage(self, block: Block) -> np.ndarray:
        """A case's leverage under least squares."""
        return self.whitened.squared_lengths(block) * self._information(block)

    def row_support(self) -> Support:
        """Of errors that take each case's residual as it is."""

        def sums(block: Block) -> leverage.Concentration:
            return self.concentration(block, self.design_leverage(block))

        found = self.rows.reduce(self.whitened.sparingly(sums))
        return found.support(self.whitened, self.n_rows, is_corrected=False)

    def concentration(self, block: Block, leverages: np.ndarray) -> leverage.Concentration:
        """Under least squares, given the `design_leverage`."""
        information = self._information(block)
        return leverage.Concentration.of(self.whitened, block, information, leverages, self.cases(block))

    def _information(self, block: Block) -> np.ndarray:
        return self.case_weights(block) / self.problem.weight


def positions(block: Block) -> np.ndarray:
    """Where each of a block's rows stands among all rows."""
    return block.position(np.arange(len(block.y)))
