"""Changes of basis that leave the columns well conditioned, and the l2 penalty diagonal."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from scipy.linalg import solve_triangular

from jaxreg.backend import Array
from jaxreg.penalties import Terms
from jaxreg.problem import Columns, Problem
from jaxreg.problem.kernel import Kernel
from jaxreg.problem.whitening import whitening
from jaxreg.rows import Block, HostRows, Rows, collect, thrifty
from jaxreg.rows.products import Frame
from jaxreg.rows.sparse import SparseMatrix
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.skeleton import Solution, Start, Visit, nothing_to_fit

Engine = Callable[[Problem, Start | None, Lookout], Solution]


class Basis(NamedTuple):
    """Other coordinates for the coefficients, in which the l2 penalty is still diagonal."""

    vectors: Array
    duals: Array
    """This takes a gradient out of the basis, and its transpose takes a point into it."""
    terms: Terms
    rows: Rows
    full: bool = True
    """Whether a Gram matrix over the new columns is wanted."""


def whitened(problem: Problem) -> Basis:
    """A basis in which the columns are well conditioned."""
    vectors, duals, terms = _whitening(problem)
    rows = problem.rows.map(Partial(_turned, problem.frame, vectors), vectors.shape[1])
    return Basis(vectors, duals, terms, rows if problem.columns.full else HostRows(collect(rows)))


def partly_whitened(problem: Problem) -> Basis | None:
    """For sparse rows, the same among the well-filled columns alone; None where they are fit as they are.

    Numbers such as a start and an end time can be nearly dependent, while indicators and counts are not.
    """
    from scipy.sparse import block_diag, eye_array

    columns, frame, skip = problem.columns, problem.frame, int(problem.frame.intercept)
    if (whitener := columns.whitener) is not None and np.all(np.einsum("ij,ij->i", whitener, whitener) < 1e7):
        return None
    filled: np.ndarray = problem.rows.reduce(
        thrifty(lambda block: getattr(block.x, "filled", np.zeros(0, int))), merge=np.union1d
    )
    among = np.sort(filled[~problem.penalty.constrained[skip + filled]])
    if not 1 < len(among) < problem.n_rows:
        return None
    own = columns.subset(among)
    if own.whitener is not None and np.sum(own.whitener**2) < 1e5:
        return None
    terms = problem.penalty.take(np.append(np.arange(skip), skip + among))
    part = replace(Problem.of(own, problem.loss), penalty=terms)
    (vectors, duals, new), others = _whitening(part), np.setdiff1d(np.arange(problem.size - skip), among)

    @thrifty
    def turned(block: Block) -> Block:
        x = frame.lightly(block.x if isinstance(block.x, SparseMatrix) else SparseMatrix.of(block.x))
        numbers = frame.subset(among).standardized(np.asarray(block.x[:, among]))
        return block._replace(x=x.subset(others).beside(numbers @ vectors))

    def whole(matrix: np.ndarray) -> Array:
        return block_diag([eye_array(len(others)), matrix], "csr")[np.argsort(np.append(others, among))]

    both = Terms(*map(np.append, problem.penalty.take(skip + others), new))
    return Basis(whole(vectors), whole(duals), both, problem.rows.map(turned, len(both.l1)), columns.full)


def _whitening(problem: Problem) -> tuple[np.ndarray, np.ndarray, Terms]:
    frame, basis, root = problem.frame, whitening(problem), problem.columns.factor.root
    ridge, strengths = problem.penalty.l2[frame.intercept :], np.zeros(basis.shape[1])
    if ridge.any() and basis.size:
        penalised = len(problem.columns.dependence(np.flatnonzero(ridge)).kept)
        charged = np.sqrt(ridge)[ridge > 0, None] * basis[ridge > 0]
        _, sizes, turn = np.linalg.svd(np.linalg.qr(charged, mode="r"))
        basis, strengths[:penalised] = basis @ turn.T, sizes[:penalised] ** 2
    return basis, root.T @ (root @ basis) + ridge[:, None] * basis, _ridge(strengths)


def _ridge(strengths: np.ndarray) -> Terms:
    zeros = np.zeros(len(strengths))
    return Terms(zeros, strengths, zeros - np.inf, zeros + np.inf)


def _turned(frame: Frame, basis: np.ndarray, block: Block) -> Block:
    return block._replace(x=frame.standardized(block.x) @ basis)


def row_space(wide: Kernel) -> Basis:
    """A basis of the rows' span, in which the kernel's factor is the design."""
    span, lengths = (
        solve_triangular(wide.root, wide.rows, trans="T", check_finite=False).T,
        wide.lengths[:, None],
    )
    # The factor includes the kernel's constant column, which shifts every row alike.
    centred = wide.root.T - (wide.root.T[0] - wide.rows[0] @ span)
    return Basis(
        span / lengths,
        span * lengths,
        _ridge(np.ones(len(wide.root))),
        HostRows(wide.block._replace(x=centred)),
    )


def in_basis(
    problem: Problem, basis: Basis, start: Start | None, engine: Engine, lookout: Lookout
) -> Solution:
    """The engine's solution in the basis, brought back to the problem's own coordinates."""
    skip = int(problem.frame.intercept)
    terms = Terms(*map(np.append, _ridge(np.zeros(skip)), basis.terms))
    inner = Problem.with_terms(Columns(basis.rows, problem.frame.intercept, basis.full), problem.loss, terms)

    def mapped(vectors: np.ndarray, matrix: Array) -> np.ndarray:
        *many, _ = vectors.shape
        coefs = vectors[..., skip:].reshape(math.prod(many), matrix.shape[0]) @ matrix
        return np.concatenate([vectors[..., :skip], coefs.reshape(*many, matrix.shape[1])], axis=-1)

    def lift(points: np.ndarray) -> np.ndarray:
        return mapped(inner.frame.to_user(points), basis.vectors.T)

    start = start and Start(inner.frame.from_user(mapped(start.point, basis.duals)))
    found = engine(inner, start, lookout.through(problem, lift)) if inner.size else nothing_to_fit(inner)
    slopes = mapped(inner.frame.gradient_to_user(found.trail.gradient), basis.duals.T)
    trail = Visit(lift(found.trail.point), found.trail.value, slopes)
    return replace(found, point=lift(found.point), trail=trail, params=None, gradient=None, hessian=None)
