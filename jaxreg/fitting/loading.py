"""`load`: read a saved fit."""

import os
from typing import Any

from jaxreg.features.recipes import as_features
from jaxreg.fitting.curves.loaded import LoadedCurve
from jaxreg.fitting.linear.many import Fits
from jaxreg.fitting.results.absorbed_fit import AbsorbedFit
from jaxreg.fitting.results.distributional_fit import DistributionalFit
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.fitting.results.vector_fit import VectorFit
from jaxreg.saving import files, records, schema
from jaxreg.saving.encoders import FunctionNeededError

_KINDS = {"scalar": Fit, "vector": VectorFit, "absorbed": AbsorbedFit, "distributional": DistributionalFit}


def load(
    path: str | os.PathLike[str], *, loss: Any = None, features: Any = None, model: Any = None
) -> Fit | Any:
    """The fit, of any kind, that `save` wrote. Nothing in the file is run as code.

    Args:
        loss: Your own loss, if the fit had one. Only `score(metric="loss")` needs it.
        features: Your own feature functions, if the fit had any: alone, in a list, or as given to `fit`.
        model: A curve's function `model(params, x)`. It is checked against values in the file.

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
        if record["kind"] == "curve":
            return LoadedCurve.of(record, model, loss)
        if record["kind"] != "many":
            return _one(record, tuple(_KINDS), loss, functions)
        schema.conform(record, {"fits": [dict]})
        fits = tuple(_one(one, ("scalar",), loss, functions) for one in record["fits"])
        schema.check(len({tuple(fit.names) for fit in fits}) == 1, "its fits should have the same names")
        return Fits(fits)
    except FunctionNeededError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{os.fspath(path)!r} is not a valid saved fit: {fault:.300}.") from error


def _one(record: dict[str, Any], kinds: tuple[str, ...], loss: Any, functions: list[Any]) -> Any:
    schema.check(record["kind"] in kinds, f"kind should be {' or '.join(kinds)}")
    record = records.completed(record)
    schema.conform(record, schema.FIT)
    return records.from_record(_KINDS[record["kind"]], record, loss, functions)
