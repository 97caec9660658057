"""Anderson acceleration (Walker and Ni, 2011) of several fixed-point iterations at once."""

import numpy as np

_DEPTH = 5  # Past steps that are combined. More seldom help.
_RIDGE = 1e-10  # Of the diagonal, since the last few differences are often nearly dependent.


class Anderson:
    """Each row of the arrays is one iteration, which maps a point to a target."""

    def __init__(self, count: int, size: int) -> None:
        self.move_changes, self.target_changes = np.zeros((2, count, _DEPTH, size))
        self.moves, self.targets = np.zeros((2, count, size))
        self.has_past, self.calls = np.zeros(count, bool), 0

    def forget(self, which: np.ndarray) -> None:
        self.has_past[which], self.move_changes[which] = False, 0

    def extrapolated(self, which: np.ndarray, moves: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The affine combination of recent targets whose moves, combined alike, are shortest."""
        slot, self.calls = self.calls % _DEPTH, self.calls + 1
        self.move_changes[which, slot] = (moves - self.moves[which]) * self.has_past[which, None]
        self.target_changes[which, slot] = targets - self.targets[which]
        self.moves[which], self.targets[which], self.has_past[which] = moves, targets, True
        changes = self.move_changes[which]
        products = changes @ changes.swapaxes(1, 2)
        diagonals = np.einsum("ijj->ij", products)
        diagonals += np.where(diagonals > 0, _RIDGE * diagonals, 1)
        weights = np.linalg.solve(products, changes @ moves[..., None])
        return targets - (weights.swapaxes(1, 2) @ self.target_changes[which])[:, 0]
