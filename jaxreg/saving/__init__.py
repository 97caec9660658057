"""Fits as JSON files and as pickles. Both hold the same record, and neither holds the rows."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxreg.saving import files, records
from jaxreg.saving import renamed as renamed  # Importing it lets older pickles open.


class Saving:
    """The methods with which every kind of fit is stored and copied."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, without its rows, as a JSON file.

        >>> import jaxreg, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreg.fit([1, 2, 3], [3, 5, 7]).save(f"{folder}/line.json")
        ...     jaxreg.load(f"{folder}/line.json").coef
        array([2.])
        """
        files.write(path, records.to_record(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(self), (tuple(self),)) if isinstance(self, Sequence) else records.pickled(self)

    def __copy__(self) -> Self:
        # A copy keeps the rows, which going through `__reduce__` would drop.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        twin = self.__copy__()
        vars(twin).update(
            {name: part.copy() for name, part in vars(self).items() if type(part) is np.ndarray}
        )
        return twin
