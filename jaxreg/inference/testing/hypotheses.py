"""Wald tests of linear hypotheses."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.errors import listed
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inputs import arrays
from jaxreg.linalg.dense import power_of_two

_IDENTITY = 1e-12
"""A combination whose error is this small, relative to the largest, varies by rounding alone."""
_MET = 1e-6
"""Relative to the parameters. A weak penalty settles such a combination to about this."""
_SINGULAR = 1e-14
"""Relative to the largest. A smaller error of a combination is lost in the others' rounding."""
_LEAST_P = 1e-300
"""A smaller p-value may have underflowed."""
UNMEASURED = (
    "It rests on too few clusters or rows for their residuals to show its variance, as does a cluster's own "
    "level, or a treatment given to one cluster."
)


@dataclass(frozen=True)
class WaldTest:
    """An F test where the noise was estimated, and otherwise a chi-squared test.

    >>> print(WaldTest(statistic=4.2, p_value=0.03, dof=2, residual_dof=17.0))
    F(2, 17) = 4.2, p = 0.03
    """

    statistic: float
    """F, or chi-squared."""
    p_value: float
    """The chance of a statistic this large if the hypothesis holds."""
    dof: int
    """The number of restrictions."""
    residual_dof: float | None
    """None for a chi-squared test."""

    def __str__(self) -> str:
        return described(self)


def described(test: Any) -> str:
    """A Wald or likelihood-ratio test as one line."""
    name = f"chi2({test.dof})"
    if test.residual_dof is not None:
        name = f"F({test.dof}, {round(test.residual_dof, 1):.10g})"
    chance = f"< {_LEAST_P:g}" if test.p_value < _LEAST_P else f"= {test.p_value:.3g}"
    return f"{name} = {test.statistic:.5g}, p {chance}"


def wald(
    contrasts: np.ndarray, values: np.ndarray, point: np.ndarray, covariance: Covariance, is_vector: bool
) -> WaldTest:
    """The test that `contrasts @ point = values`, for independent contrasts of the standardised point."""
    from scipy.special import chdtrc, fdtrc

    # The same hypothesis in orthonormal form: the coefficients of powers of x are almost collinear.
    used = contrasts.any(axis=0)
    axes, triangle = np.linalg.qr(contrasts[:, used].T)
    departures = point[used] @ axes - scipy.linalg.solve_triangular(triangle, values, trans="T")
    root: Any = covariance.root[used].T @ axes
    if is_vector and abs(root).max() < _IDENTITY * abs(covariance.root[used]).max():
        raise NoErrorsError("This hypothesis cannot be tested: a sum over all classes is zero in every fit.")
    if covariance.n_groups is None or is_vector:
        root, departures = _without_identities(root, departures, float(np.linalg.norm(point[used])))
    count, root = len(departures), np.linalg.qr(root, mode="r")
    spreads = np.abs(root.diagonal())
    most_rank = min(len(root), (covariance.n_groups or np.inf) - 1)
    if most_rank < count or spreads.min() <= _SINGULAR * spreads.max():
        raise NoErrorsError(
            f"These {count} restrictions cannot be tested together, since their covariance is singular: "
            "there are too few clusters or rows, or the fit is perfect."
        )
    reference = covariance.reference(contrasts, jointly=True)
    if np.isnan(reference.scale).any():
        raise NoErrorsError(f"This hypothesis cannot be tested. {UNMEASURED}")
    squares = np.sum(scipy.linalg.solve_triangular(root, departures, trans="T") ** 2)
    squares = float(squares / np.mean(np.square(reference.scale)))
    if np.min(reference.dof) == np.inf:
        return WaldTest(squares, float(chdtrc(count, squares)), count, None)
    statistic, dof = squares / count, joint_dof(reference.dof)
    return WaldTest(statistic, float(fdtrc(count, dof, statistic)), count, dof)


def _without_identities(
    root: np.ndarray, departures: np.ndarray, size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Leave out the restrictions that every fit meets, such as a zero sum over classes or levels."""
    _, spreads, axes = np.linalg.svd(root, full_matrices=len(root) < len(departures))
    varying = axes[: np.count_nonzero(spreads > _IDENTITY * spreads.max(initial=0))]
    is_met = np.linalg.norm(departures - varying.T @ (varying @ departures)) <= _MET * size
    if is_met and 0 < len(varying) < len(departures):
        return root @ varying.T, varying @ departures
    return root, departures


def joint_dof(dofs: Any) -> float:
    """The harmonic mean, which the least supported restrictions govern; exact where all are equal."""
    least = np.min(dofs)
    return float(least / np.mean(least / dofs))


def restrictions(
    hypothesis: Any, value: Any, names: list[str], columns: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The `R` and `q` of `R @ params.ravel() = q`. `columns` are the `names` of one predictor."""
    matrix, values = _written(hypothesis, value, names, columns)
    if np.linalg.matrix_rank(matrix / power_of_two(np.abs(matrix).max(axis=0))) < len(matrix):
        raise ValueError("The restrictions must be independent, but one is empty or follows from the others.")
    return matrix, np.broadcast_to(values, len(matrix))


def _written(
    hypothesis: Any, value: Any, names: list[str], columns: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    def chosen_by(term: str) -> list[int]:
        """A column's name stands for its parameter in every predictor."""
        return _term(term, columns * (len(names) // max(len(columns), 1))) or _term(term, names)

    if isinstance(hypothesis, str) and "=" in hypothesis and not chosen_by(hypothesis):
        matrix, values = _equations(hypothesis, names)
        return matrix, values + _values(value, len(matrix))
    if isinstance(hypothesis, Mapping):
        matrix = np.array([[hypothesis.get(name, 0) for name in names]], float)
        for name in hypothesis.keys() - set(names):
            raise unknown_name(name, names)
    elif isinstance(hypothesis, str) or (
        np.ndim(hypothesis) == 1 and all(isinstance(t, str) for t in hypothesis)
    ):
        chosen: dict[int, None] = {}
        for term in [hypothesis] if isinstance(hypothesis, str) else hypothesis:
            if not (found := chosen_by(term)):
                raise unknown_name(term, names)
            chosen |= dict.fromkeys(found)
        matrix = (np.array([*chosen])[:, None] == np.arange(len(names))).astype(float)
    else:
        matrix = np.atleast_2d(arrays.numbers("hypothesis", hypothesis)).astype(float)
    if matrix.shape[1:] != (len(names),) or not len(matrix) or not np.isfinite(matrix).all():
        raise ValueError(
            f"hypothesis must be names, equations, or rows of {len(names)} finite numbers that follow "
            f"params; it has shape {matrix.shape}."
        )
    return matrix, _values(value, len(matrix))


def parameters_named(wanted: Any, names: list[str], columns: list[str]) -> np.ndarray:
    """The positions of a parameter or a term, or of a list of them, in rising order."""
    wanted = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
    if not wanted or not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"names must be a parameter's or a term's name, or a list of them, not {wanted!r}.")
    return np.flatnonzero(_written(wanted, 0, names, columns)[0].any(axis=0))


def _values(value: Any, count: int) -> np.ndarray:
    values = np.ravel(arrays.numbers("value", value))
    if len(values) not in (1, count) or not np.isfinite(values).all():
        raise ValueError(f"value must be one finite number, or one for each of {count} restrictions.")
    return values


def rows_named(table: Mapping[str, Any], key: str) -> int | list[int]:
    """The row of a summary's table that has this name, or the rows of a term in every class and group."""
    names = table["name"]
    if not isinstance(key, str):
        raise TypeError(f"Rows are looked up by name, not by {key!r}.")
    if key in names:
        return names.index(key)
    blanks = [""] * len(names)
    classes, groups = table.get("class", blanks), table.get("group", blanks)
    in_class = [name.removesuffix(f" | {group}") for name, group in zip(names, groups, strict=True)]
    bare = [name.removeprefix(f"{label}:") for name, label in zip(in_class, classes, strict=True)]
    if found := _term(key, table.get("variable", ())) or _term(key, bare) or _term(key, in_class):
        return found
    raise KeyError(str(unknown_name(key, names)))


def _term(term: str, names: Sequence[str]) -> list[int]:
    """The parameter of this name, or all the levels of a categorical term."""
    exact = [j for j, name in enumerate(names) if name == term]
    levels = re.compile(r"\[.*?\](?=:|$)")
    return exact or [
        j for j, name in enumerate(names) if levels.sub("", name) in (term, f"C({term})", f"re({term})")
    ]


def _equations(text: str, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    try:
        parsed = LinearConstraints.from_spec(text, names)
    except KeyError as error:
        raise unknown_name(error.args[0], names) from None
    except (FormulaicError, RuntimeError) as error:
        raise ValueError(
            f"{text!r} is not a list of linear equations, such as 'a = b, `c[T.x]` = 1': {error}"
        ) from None
    return np.array(parsed.constraint_matrix, float), np.array(parsed.constraint_values, float)


def unknown_name(name: Any, names: list[str]) -> ValueError:
    if not names:
        return ValueError(f"No parameter or term is called {name!r}: there are none.")
    near = difflib.get_close_matches(str(name), names, 3)
    hint = f"The nearest are {listed(near)}" if near else f"The parameters are {listed(names)}"
    return ValueError(f"No parameter or term is called {name!r}. {hint}.")
