"""Time adelie for external.py. Arguments: the family, the size of a group, and a folder of arrays.

`adelie.cv_grpnet` takes neither folds nor strengths, so this does as it does: a fold is a weight of zero.
"""

import sys
import time
from pathlib import Path

import adelie
import numpy as np
import scipy.sparse

family, group_size, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
y, strengths, folds, cells = (np.fromfile(folder / name) for name in ("y", "strengths", "folds", "x"))
n_rows, n_columns = np.fromfile(folder / "shape").astype(int)
if (folder / "indptr").exists():
    structure = (np.fromfile(folder / name).astype(np.int32) for name in ("indices", "indptr"))
    X = scipy.sparse.csc_matrix((cells, *structure), (n_rows, n_columns))
    matrix = adelie.matrix.sparse(X)
else:
    X = matrix = cells.reshape(n_columns, n_rows).T
groups = np.arange(0, n_columns, group_size)

began = time.perf_counter()
for number in [*range(1, int(folds.max()) + 1), -1]:  # The last holds out no row.
    glm = getattr(adelie.glm, family)(y, weights=(folds != number) / np.sum(folds != number))
    fit = adelie.grpnet(matrix, glm, groups=groups, lmda_path=strengths, early_exit=False, progress_bar=False)
    held_out = fit.betas @ X[folds == number].T
np.array(time.perf_counter() - began).tofile(folder / "seconds")
np.asarray(fit.intercepts, np.float64).tofile(folder / "a0")
fit.betas.toarray().tofile(folder / "beta")
