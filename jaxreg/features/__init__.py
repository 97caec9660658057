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

sin = apply(np.sin)
"""The sine of each column.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=jaxreg.features.sin).names
['intercept', 'sin(x0)']
"""

cos = apply(np.cos)
"""The cosine of each column.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=jaxreg.features.cos).names
['intercept', 'cos(x0)']
"""

exp = apply(np.exp)
"""The exponential of each column.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=jaxreg.features.exp).names
['intercept', 'exp(x0)']
"""

log = apply(np.log)
"""The natural logarithm of each column.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=jaxreg.features.log).names
['intercept', 'log(x0)']
"""

sqrt = apply(np.sqrt)
"""The square root of each column.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=jaxreg.features.sqrt).names
['intercept', 'sqrt(x0)']
"""
