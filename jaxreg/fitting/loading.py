"""`load`: read a saved fit."""

import os
from typing import Any

from jaxreg.features.recipes import as_features
from jaxreg.fitting.result import Fit
from jaxreg.fitting.saving import files, records
from jaxreg.fitting.saving.encoders import FunctionNeededError


def load(path: str | os.PathLike[str], *, loss: Any = None, features: Any = None) -> Fit:
    """The fit that `Fit.save` wrote. Nothing in the file is run as code.

    Args:
        loss: Your own loss, if the fit had one. Only `score(metric="loss")` needs it.
        features: Your own feature functions, if the fit had any: alone, in a list, or as given to `fit`.

    Raises:
        ValueError: The file is truncated, damaged or of a newer version, or a function is lacking.

    >>> import jaxreg, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxreg.fit([1, 2, 3], [3, 5, 7]).save(f"{folder}/line.json")
    ...     load(f"{folder}/line.json").predict([10])
    array([21.])
    """
    record, functions = files.read(path), [] if features is None else as_features(features).functions
    try:
        fit = records.from_record(Fit, record, loss, functions)
        fit._analysis  # noqa: B018  (a damaged covariance should be refused now, and not at its first use)
    except FunctionNeededError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{os.fspath(path)!r} is not a valid saved fit: {fault}.") from error
    return fit
