"""Whether a linear model's minimum is global and unique."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.convexity.domain import Box
from jaxreg.convexity.spectra import eigenvalues


@dataclass(frozen=True, eq=False)
class ModelReport:
    """What is established about a fitted model's objective."""

    verdict: str
    witness: tuple[Any, Any, float] | None
    eigenvalues: np.ndarray
    unique: bool | None
    is_global: bool | None

    @property
    def min_eigenvalue(self) -> float:
        return float(self.eigenvalues[0])

    @property
    def condition_number(self) -> float:
        sizes = np.abs(self.eigenvalues)
        return float(sizes.max() / sizes.min()) if sizes.min() > 0 else np.inf


def check_linear_model(
    loss: Callable[[Any, Any], Any],
    targets: np.ndarray | Box,
    hessian: np.ndarray,
    *,
    determined: bool,
    ridge: bool,
    objective: Callable[..., Any] | None = None,
    params: np.ndarray | None = None,
) -> ModelReport:
    """Report the spectrum at the minimum. No proof is attempted, so the verdict is "unknown"."""
    return ModelReport("unknown", None, eigenvalues(hessian), None if determined else False, None)
