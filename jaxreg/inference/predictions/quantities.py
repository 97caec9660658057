"""Functions of a fit's parameters, with errors by the delta method."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.reports.markup import first_few
from jaxreg.inference.reports.report import error_columns
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.testing.hypotheses import rows_named
from jaxreg.inference.wald_methods import WaldMethods


@dataclass(frozen=True, eq=False, repr=False)
class Quantities(WaldMethods):
    """What `estimate` and `effects` return. Its errors take the arguments of `Fit.stderr`.

    Indexing by a name gives that value, and by a variable an array of all its values.

    >>> import jaxreg
    >>> root = jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).estimate(lambda p: {"root": -p[0] / p[1]})
    >>> root.names, round(float(root["root"]), 3), root.stderr().round(3)
    (['root'], -0.889, array([0.531]))
    """

    params: np.ndarray
    """The values, as a vector."""
    names: list[str]
    """One for each of `params`."""
    title: str
    """:meta private:"""
    fit: Any
    """:meta private:"""
    jacobian: np.ndarray
    """A row for each value.

    :meta private:
    """
    is_undetermined: np.ndarray
    """Marks values that the data is known to leave open, whatever their derivatives say.

    :meta private:
    """
    is_of_working_params: bool = False
    """Whether the Jacobian is in the fit's `working_params`.

    :meta private:
    """
    labels: dict[str, list[str]] = field(default_factory=dict)
    """Further columns of the summary's table.

    :meta private:
    """
    notes: tuple[str, ...] = ()
    """:meta private:"""

    def stderr(
        self, kind: str | None = None, groups: Any = None, *, times: Any = None, lags: int | None = None
    ) -> np.ndarray:
        """The standard error of each of `params`; NaN for one that the data does not determine.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).estimate(lambda p: 2 * p[1]).stderr("HC0").round(3)
        array([0.294])
        """
        return self._estimates(kind, groups, times, lags).errors

    def conf_int(
        self,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
    ) -> np.ndarray:
        """A row `(low, high)` for each of `params`.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 8, 9, 10]).estimate(lambda p: 2 * p[1]).conf_int().round(2)
        array([[2.13, 5.07]])
        """
        return self._estimates(kind, groups, times, lags).intervals(level)

    def summary(
        self,
        kind: str | None = None,
        groups: Any = None,
        *,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
        hide: Any = None,
    ) -> Summary:
        """The values with their errors, tests and intervals, or the reason that there are none.

        >>> import jaxreg
        >>> effects = jaxreg.fit({"age": [1, 2, 3, 4, 5]}, [3, 5, 8, 9, 10]).effects()
        >>> round(effects.summary("HC0")["age"]["stderr"], 3)
        0.147
        """
        table: dict[str, Any] = {"name": list(self.names), "estimate": self.params.copy(), **self.labels}
        try:
            estimates = self._estimates(kind, groups, times, lags)
        except NoErrorsError as error:
            label, statistic, notes = "none", "z", [*self.notes, str(error)]
        else:
            covariance = estimates.covariance
            table |= error_columns(estimates, level)
            notes = [*self.notes, *([covariance.cause] if covariance.is_biased else self._blanks(table))]
            label = f"{covariance.label}, by the delta method"
            statistic = covariance.statistic
        facts = {"Standard errors": label}
        summary = Summary(self.title, facts, table, notes, level, statistic, warnings=tuple(notes))
        return summary.hiding(hide)

    def __getitem__(self, name: str) -> Any:
        return self.params[rows_named({"name": self.names, **self.labels}, name)]

    def __repr__(self) -> str:
        return f"Quantities({first_few(self.names, self.params)})"

    def _estimates(
        self, kind: str | None, groups: Any, times: Any, lags: int | None, *, for_tests: bool = True
    ) -> Estimates:
        own = self.fit._estimates(kind, groups, times, lags, for_tests=for_tests)
        derived = own.of_function(self.params, self.jacobian, self.is_of_working_params)
        return derived.without(self.is_undetermined)

    def _blanks(self, table: dict[str, Any]) -> list[str]:
        blank = list(compress(self.names, np.isnan(table["low"]) & ~np.isnan(self.params)))
        if not blank:
            return []
        return [
            f"No intervals are given for {listed(blank)}: other values would fit the data equally well, or "
            "they rest on a limit, or on too few clusters or rows."
        ]
