"""Rows that lie close together: what their residuals share is bias, and how they differ is noise."""

import numpy as np

from jaxreg.rows import collect
from jaxreg.selection.study import Study

_NEIGHBOURS, _CELLS = 2000, 2**24  # The nearest are sought among so many rows, which are made dense.


def neighbours(study: Study, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some indices into `rows`, and for each the nearest other one, by the standardised columns as given."""
    rng = np.random.default_rng(study.scheme.seed)
    chosen = rng.permutation(len(rows))[: np.clip(_CELLS // (study.data.rows.n_columns + 1), 20, _NEIGHBOURS)]
    x = collect(study.data.take(rows[chosen], like=study.data.encoder).rows).x
    z = (x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
    # The jitter breaks ties, or all equal rows would choose the same neighbour.
    distances = np.vecdot(z, z) - 2 * z @ z.T + 1e-9 * rng.random((len(z), len(z)))
    np.fill_diagonal(distances, np.inf)
    return chosen, chosen[distances.argmin(axis=1)]
