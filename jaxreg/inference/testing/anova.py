"""A test of each term, after all others but those that contain it: Fox and Weisberg's (2019) type II."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.design.layout import PredictorLayout
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.testing.hypotheses import rows_named
from jaxreg.inference.testing.likelihood_ratio import LikelihoodRatioTest
from jaxreg.inference.testing.submodels import Restriction, Submodels
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.naming import ColumnNames

_UNTESTED = LikelihoodRatioTest(np.nan, np.nan, 0)
_SCALED = (
    "These errors find each statistic too large by its scale, and the p-values allow for that. "
    "kind='classical' gives the textbook's test."
)


@dataclass(frozen=True, eq=False, repr=False)
class Anova:
    """A likelihood-ratio test for each term. Indexing by a term's name gives its test.

    >>> import jaxreg
    >>> found = jaxreg.fit({"dose": [1, 2, 3, 4, 5]}, [3, 5, 8, 9, 10]).anova()
    >>> found.names, found.statistic.round(2), str(found["dose"])
    (['dose'], array([60.75]), 'F(1, 3) = 60.75, p = 0.0044')
    """

    names: list[str]
    """The terms."""
    tests: list[LikelihoodRatioTest]
    """One for each of `names`. A term that adds nothing to the others' columns has NaN, on no `dof`."""
    title: str
    """:meta private:"""
    facts: dict[str, str]
    """:meta private:"""

    @property
    def statistic(self) -> np.ndarray:
        """F where the dispersion is estimated, and otherwise twice the gain in log-likelihood."""
        return np.array([test.statistic for test in self.tests])

    @property
    def p_value(self) -> np.ndarray:
        """The chance of each statistic if its term has no effect."""
        return np.array([test.p_value for test in self.tests])

    @property
    def dof(self) -> np.ndarray:
        """The independent parameters of each term."""
        return np.array([test.dof for test in self.tests], int)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """The table as a dataframe of `"pandas"`, `"polars"` or `"pyarrow"`.

        >>> import jaxreg
        >>> list(jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).anova().to_frame().columns)
        ['name', 'dof', 'statistic', 'p_value']
        """
        return self._summary.to_frame(backend)

    def __getitem__(self, name: str) -> LikelihoodRatioTest:
        return self.tests[np.ravel(rows_named({"name": self.names}, name))[0]]

    def __repr__(self) -> str:
        return repr(self._summary)

    def _repr_html_(self) -> str:
        return self._summary._repr_html_()

    @property
    def _summary(self) -> Summary:
        table = {"name": self.names, "dof": self.dof, "statistic": self.statistic, "p_value": self.p_value}
        notes = []
        if any(test.scale is not None for test in self.tests):
            table["scale"] = np.array([test.scale for test in self.tests], float)
            notes.append(_SCALED)
        is_f = any(test.residual_dof is not None for test in self.tests)
        return Summary(self.title, self.facts, table, notes, 0.95, "F" if is_f else "chi2")


@dataclass(frozen=True)
class ModelTerm:
    name: str
    factors: Counter[Any]
    """With their powers."""
    parameters: tuple[int, ...]
    """Their positions in `params.ravel()`."""


def terms_of(
    encoder: Encoder, shape: tuple[int, ...], layout: PredictorLayout | None = None
) -> list[ModelTerm]:
    """For parameters of this shape. Without a layout, a term has parameters in every predictor."""
    if layout is not None:
        return _by_predictor(terms_of(encoder, (layout.n_columns,)), layout, layout.prefixes(encoder.names))
    design, expansion, naming = encoder.design, encoder.expansion, ColumnNames(encoder)
    places = np.arange(np.prod(shape)).reshape(-1, shape[-1])[:, shape[-1] - len(encoder.names) :]
    numbers = naming.term_numbers()
    if design is None:
        names, factors = list(encoder.inputs), [Counter([j]) for j in range(len(encoder.inputs))]
    else:
        names = [design.term_names(term)[0] for term in design.terms]
        factors = [Counter(i for i, _ in term) for term in design.terms]
    terms = []
    for number in np.unique(numbers):
        columns = np.flatnonzero(numbers == number)
        if expansion is None or (design is not None and expansion.names == design.names):
            name, own = names[number], factors[number]
        else:
            name, own = _shared_name([encoder.names[j] for j in columns]), Counter()
            for variable, power in expansion.terms[columns[0]]:
                source = naming.variable_terms[variable]
                parts = factors[source] if source < len(factors) else Counter([("derived", source)])
                own.update(list(parts.elements()) * power)
        terms.append(ModelTerm(name, own, tuple(places[:, columns].ravel().tolist())))
    return terms


def _by_predictor(union: list[ModelTerm], layout: PredictorLayout, prefixes: list[str]) -> list[ModelTerm]:
    """A term of one predictor contains none of another's."""
    terms = []
    for (k, prefix), term in itertools.product(enumerate(prefixes), union):
        is_own = (layout.owners == k) & np.isin(layout.places - 1, term.parameters)
        if is_own.any():
            factors = term.factors + Counter([("predictor", k)])
            terms.append(ModelTerm(prefix + term.name, factors, tuple(np.flatnonzero(is_own).tolist())))
    return sorted(terms, key=lambda term: term.parameters)


def _shared_name(names: list[str]) -> str:
    """That of one column; of several, what is left without their levels and numbers."""
    return names[0] if len(names) == 1 else re.sub(r"\[.*?\]", "", names[0])


def type_two_tests(terms: list[ModelTerm], submodels: Submodels) -> list[LikelihoodRatioTest]:
    @cache
    def without(parameters: frozenset[int]) -> tuple[Restriction, float]:
        held = submodels.zeros(np.array(sorted(parameters), int))
        return held, submodels.rise(held) if held.distances.size else 0.0

    tests = []
    for term in terms:
        relatives = (other.parameters for other in terms if term.factors < other.factors)
        above = frozenset(itertools.chain(*relatives))
        (larger, larger_rise), (smaller, smaller_rise) = without(above), without(above | set(term.parameters))
        if len(smaller.distances) == len(larger.distances):
            tests.append(_UNTESTED)
            continue
        axes = smaller.axes @ scipy.linalg.null_space(larger.axes.T @ smaller.axes)
        tests.append(submodels.test(smaller_rise - larger_rise, axes))
    return tests
