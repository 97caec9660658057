"""Expand the columns of a fit: `jaxreg.fit(X, y, features=...)`. The fit's `predict` takes raw inputs.

Features combine: `a + b` (or a list) sets them side by side, `a * b` gives every product of one column from
each, and `a.then(b)` applies `b` to the columns of `a`. A bare function, such as `jnp.sin`, is `apply(fn)`.

Each takes `columns`: names or positions, by default every column but the indicators of categories and
booleans. A column that no feature uses stays as it is, after the expanded ones.

>>> import jaxreg
>>> jaxreg.fit([0, 1, 2, 3, 4], [1, 2, 5, 10, 17], features=polynomial(2) + apply(np.sin)).names
['intercept', 'x0', 'x0^2', 'sin(x0)']
"""

import numpy as np

from jaxreg.features.recipes import MAX_COLUMNS, Features, apply, crosses, identity, polynomial, splines

__all__ = [
    "MAX_COLUMNS",
    "Features",
    "apply",
    "cos",
    "crosses",
    "exp",
    "identity",
    "log",
    "polynomial",
    "sin",
    "splines",
    "sqrt",
]

sin, cos, exp, log, sqrt = (apply(fn) for fn in (np.sin, np.cos, np.exp, np.log, np.sqrt))
