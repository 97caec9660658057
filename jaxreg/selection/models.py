"""Candidate models, in groups that share their columns and so can share work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg import features, losses
from jaxreg.features.expansion import degree
from jaxreg.fitting.linear.fit import any_basis_will_do
from jaxreg.fitting.linear.monomials import in_ridge_basis
from jaxreg.fitting.linear.predictors import settled_for
from jaxreg.fitting.linear.setup import set_up
from jaxreg.inputs.data import Data
from jaxreg.linalg.dense import cholesky
from jaxreg.losses import Loss, as_loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.ragged import problem_class
from jaxreg.penalties import Penalty, l2
from jaxreg.penalties.arguments import as_penalty, regularizer_of, wants_every_level, with_constraints
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.l1_l2 import ElasticNet
from jaxreg.penalties.regularizer import Regularizer

CLEAR_CURVATURE = 1e-6
"""A standardised curvature above this leaves the Gram matrix ten digits."""
FEWEST_IN_PATH = 4
"""Fewer models lie too far apart to gain from being followed as a path."""
_LEAST_CURVATURE = 1e-10  # Below this, it leaves too few.
_SAMPLE_ROWS = 2048  # So many show whether powers are nearly dependent.


@dataclass(frozen=True)
class Model:
    """The keywords of `fit` that candidates may differ in."""

    features: Any = None
    loss: Any = losses.squared
    penalty: Penalty | None = None
    bounds: Any = None
    solver: Any = None
    degree: int | None = None
    """Short for `features=features.polynomial(degree)`."""

    @classmethod
    def of(cls, penalty: Any = None, constraints: Any = None, **others: Any) -> "Model":
        """From the user's keywords. The penalty then holds the constraints."""
        penalty = with_constraints(penalty, constraints)
        return cls(penalty=None if penalty is None else as_penalty(penalty), **others)

    def expand(self, data: Data) -> Data:
        if self.degree is not None and self.features is not None:
            raise ValueError("degree stands for features=features.polynomial(degree); pass only one of them.")
        wanted = self.features if self.degree is None else features.polynomial(self.degree)
        return data.with_columns(wanted, wants_every_level(self.penalty, self.bounds))

    @property
    def polynomial_degree(self) -> int | None:
        """None unless its features are a plain polynomial."""
        recipe = self.features
        if recipe is None:
            return self.degree
        if not (isinstance(recipe, features.Features) and recipe.kind == "polynomial"):
            return None
        return recipe.arguments[0] if recipe.columns is None and self.degree is None else None

    @property
    def group_key(self) -> tuple[Any, ...]:
        """Equal for models with the same columns, and for least squares on the degrees of one polynomial."""
        is_plain = self.loss is losses.squared and self.solver is None and self.bounds is None
        columns: tuple[Any, ...] = (self.degree, id(self.features))
        # A lower degree is a higher one with some coefficients at zero, if each is penalised on its own.
        penalty = as_penalty(self.penalty)
        is_nestable = isinstance(penalty, ElasticNet) and not penalty.is_by_position
        if is_plain and is_nestable and self.polynomial_degree is not None:
            columns = ("nested", self.penalty is None)
        every_level = wants_every_level(self.penalty, self.bounds)
        return (*columns, every_level, id(self.loss), id(self.bounds), id(self.solver))


@dataclass(frozen=True)
class ModelGroup:
    """Models with one loss, on one set of columns. `penalties` run from strongest to weakest."""

    data: Data
    loss: Loss
    penalties: list[Penalty]
    bounds: Any = None
    solver: Any = None
    nested: list[Data] | None = None
    """Each model's own data, where its columns are only some of these. Only for least squares."""
    factors: np.ndarray | None = None
    """Where the penalties are known to be multiples of one, those multiples."""
    is_path: bool = False
    """Whether a penalty that is not convex starts from the fit before. Otherwise it starts as in `fit`."""

    def __len__(self) -> int:
        return len(self.penalties)

    @property
    def predictor_shape(self) -> tuple[int, ...]:
        """That of one row's prediction."""
        return (self.loss.n_predictors,) if self.loss.is_vector else ()

    @property
    def is_least_squares(self) -> bool:
        return self.loss.is_squared and self.solver is None

    @property
    def may_change_basis(self) -> bool:
        """Whether nothing refers to the coefficients themselves."""
        if self.loss.has_layout:
            return False
        return all(any_basis_will_do(penalty, self.bounds, self.solver) for penalty in self.penalties)

    @cached_property
    def has_powers(self) -> bool:
        expansion = self.data.encoder.expansion
        return expansion is not None and any(degree(term) > 1 for term in expansion.terms)

    @cached_property
    def subsets(self) -> list[np.ndarray]:
        """Each model's columns."""
        if self.nested is None:
            return [np.arange(self.data.rows.n_columns)] * len(self)
        places = {name: j for j, name in enumerate(self.data.encoder.names)}
        return [np.array([places[name] for name in own.encoder.names], int) for own in self.nested]

    def strongest(self, count: int) -> "ModelGroup":
        """The first few models of a path."""
        factors = None if self.factors is None else self.factors[:count]
        return replace(self, penalties=self.penalties[:count], factors=factors)

    def may_start_warm(self, problem: LinearProblem) -> bool:
        """Whether another model's fit may be the start. Where that picks the minimum, it must be `fit`'s."""
        if self.nested is not None or problem.loss.family.convex is False:
            return False
        return self.is_path or problem.penalty.is_convex

    def in_ridge_basis(self) -> "ModelGroup":
        """Ridges on polynomials in the basis that `fit` would take for the weakest; otherwise unchanged."""
        data, count = self.data, len(self.data.y)
        if (
            not self.has_powers
            or self.loss.has_layout
            or data.encoder.learns
            or not any_basis_will_do(None, self.bounds, self.solver)
        ):
            return self
        if any(not p.is_quadratic or p.is_by_position or p.standardize for p in self.penalties):
            return self
        if not (ridges := [_ridge_strength(p) for p in self.penalties if not p.is_zero]):
            return self
        sample = data.take(np.arange(0, count, 1 + count // _SAMPLE_ROWS), like=data.encoder)
        with self.naming_bad_rows():
            weakest = set_up(sample, self.loss, l2(min(ridges)), None, data.intercept)
        if in_ridge_basis(sample, weakest)[0] is sample:
            return self
        mixed = replace(self, data=data.conditioned(np.ones(data.rows.n_columns)))
        is_usable = mixed._ridge_units is not None and np.isfinite(max(ridges) * mixed._ridge_units).all()
        return mixed if is_usable else self

    def columns(self, data: Data) -> Columns:
        """The first pass over some of the rows, with a Gram matrix if any of the penalties needs one."""
        neediest = min(self._shared_penalties, key=lambda penalty: penalty.has_blocks)
        return set_up(data, self.loss, neediest, self.bounds, data.intercept).columns

    def problem(self, columns: Columns, j: int) -> LinearProblem:
        """One model on these rows of the shared columns."""
        return problem_class(self.loss).of(
            columns, self.loss, self._shared_penalties[j], self.bounds, self.data.naming
        )

    def problems(self, columns: Columns) -> Iterator[LinearProblem]:
        """Multiples of a penalty are scaled from the first, so that a user's own is compiled only once."""
        yield (first := self.problem(columns, 0))
        for j in range(1, len(self)):
            if self._is_multiple(j):
                yield replace(first, penalty=self.penalty_beside(first, j))
            else:
                yield self.problem(columns, j)

    def penalty_beside(self, first: LinearProblem, j: int) -> Regularizer:
        """One model's penalty, in the coordinates of the first model's problem."""
        if self.factors is not None and self._is_multiple(j):
            return first.penalty.times(self.factors[j] / self.factors[0])
        return self.problem(first.columns, j).penalty

    def _is_multiple(self, j: int) -> bool:
        return self.factors is not None and bool(self.factors[j])

    def lacks_digits(self, problem: LinearProblem, j: int) -> bool:
        """Whether powers that no penalty holds are nearly dependent. With kinks or bounds it shows later."""
        columns, among = problem.columns, self.subsets[j]
        if not self.has_powers or self._ridge_units is not None:
            return False
        if problem.constrained or columns.whitener is not None:
            return False
        is_weak = (problem.column_penalty.curvature <= _LEAST_CURVATURE) & (columns.spreads > columns.noise)
        if not len(among := among[is_weak[among]]) or len(among) >= columns.n_rows:
            return len(among) > 0
        gram = columns.gram[np.ix_(among, among)] if columns.full else columns.subset(among).gram
        return not np.isfinite(cholesky(gram - _LEAST_CURVATURE * np.eye(len(among))).sum())

    def is_dependent_by_coding_alone(self, columns: Columns) -> bool:
        """Whether the only dependence is that every level has a column. All minimisers then predict alike."""
        if not (self.data.every_level and columns.full):
            return False
        rank = scipy.linalg.lapack.dpstrf(columns.gram, tol=CLEAR_CURVATURE)[2]  # By pivoted Cholesky.
        return bool(rank == self._rank_of_terms)

    @contextmanager
    def naming_bad_rows(self) -> Iterator[None]:
        """Work on some of the rows. A bad one is then named as `fit` would, by the user's own numbering."""
        try:
            yield
        except ValueError:
            try:
                self.columns(self.data)
            except ValueError as error:
                raise error from None
            raise

    @cached_property
    def _shared_penalties(self) -> list[Penalty]:
        """On the coefficients of the shared columns."""
        if self._ridge_units is None:
            return self.penalties
        return [l2(_ridge_strength(penalty) * self._ridge_units) for penalty in self.penalties]

    @property
    def _ridge_units(self) -> np.ndarray | None:
        """In a ridge's basis, the strengths that stand for a strength of 1 on the monomials."""
        expansion = self.data.encoder.expansion
        return expansion.mixing.strengths if expansion and expansion.mixing else None

    @cached_property
    def _rank_of_terms(self) -> int | None:
        """The number of columns with reference levels; None where features pick a level by its own name."""
        with suppress(ValueError):
            return self.data.with_columns(self.data.features, False).rows.n_columns
        return None


Groups = Iterator[tuple[list[int], ModelGroup]]
"""Each group with its members' positions."""


def grouped(data: Data, models: Sequence[Model]) -> Groups:
    """Call it inside `working`."""
    members: dict[Any, list[int]] = {}
    for position, model in enumerate(models):
        members.setdefault(model.group_key, []).append(position)
    for positions in members.values():
        yield from _groups(data, models, positions)


def _groups(data: Data, models: Sequence[Model], positions: list[int]) -> Groups:
    """Of models with one `group_key`."""
    top = max((models[i] for i in positions), key=lambda model: model.polynomial_degree or 0)
    expanded, loss = top.expand(data), as_loss(top.loss)
    if isinstance(loss, VectorLoss):
        loss = settled_for(loss, expanded)
    if len(positions) > 1 and not loss.has_layout:
        positions = sorted(positions, key=lambda i: -_strength(models[i].penalty, expanded))
    penalties = [as_penalty(models[i].penalty) for i in positions]
    group = ModelGroup(expanded, loss, penalties, top.bounds, top.solver)
    mixed = group.in_ridge_basis()
    highest = [i for i in positions if models[i].polynomial_degree == top.polynomial_degree]
    if highest == positions:
        yield positions, mixed
    elif mixed is group:
        yield positions, replace(group, nested=[models[i].expand(data) for i in positions])
    else:
        # A ridge's basis mixes the degrees, so the lower ones are no subsets of it.
        yield from _groups(data, models, highest)
        yield from _groups(data, models, [i for i in positions if i not in highest])


def _strength(penalty: Penalty | None, data: Data) -> float:
    """Its value at coefficients of alternating sign, where a penalty on differences is not zero either."""
    n_columns = data.rows.n_columns
    regularizer = regularizer_of(penalty, None, Coefficients(np.ones(n_columns), False, data.naming))
    return float(regularizer.value((-1.0) ** np.arange(n_columns)))


def _ridge_strength(penalty: Penalty) -> float:
    """Of a quadratic penalty that treats all coefficients alike."""
    return 2 * float(penalty(np.ones(1)))
