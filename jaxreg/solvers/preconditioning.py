"""A linear problem restated on columns that are well conditioned, with its l2 penalty still diagonal."""

from dataclasses import replace

import numpy as np
from jax.tree_util import Partial
from scipy.linalg import solve_triangular

from jaxreg.backend import Array
from jaxreg.design.reparam import Basis
from jaxreg.design.standardization import Standardization
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.kernel import kernel
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.penalties.l1_l2 import ridge_regularizer
from jaxreg.rows import Block, HostRows, Rows, collect, sparse_safe
from jaxreg.rows.sparse import SparseMatrix

# Variance inflation factors that leave enough digits: each one's among all columns, and the sum of the
# well-filled ones'.
_MOST_INFLATION = 1e7
_MOST_FILLED_INFLATION = 1e5


def whitened(problem: LinearProblem) -> LinearProblem:
    """On orthogonal columns with the same span."""
    if isinstance(problem, RaggedProblem):
        return problem.on_bases({k: whitening_basis(part) for k, part in problem.parts.items()})
    basis, strengths = whitening_basis(problem)
    rows = problem.rows.map(Partial(_in_basis, problem.scaling, basis.vectors), len(strengths))
    return _under_ridge(problem, basis, rows if problem.columns.full else HostRows(collect(rows)), strengths)


def row_space(problem: LinearProblem) -> LinearProblem | None:
    """On a basis of the rows' span, where their kernel's factor is the design. None if that is singular."""
    if (wide := kernel(problem, least_squares=False)) is None:
        return None
    span = solve_triangular(wide.root, wide.rows, trans="T", check_finite=False).T
    basis = Basis(span / wide.lengths[:, None], span * wide.lengths[:, None], problem.scaling.intercept)
    # The factor includes the kernel's constant column, which shifts every row alike.
    centred = wide.root.T - (wide.root.T[0] - wide.rows[0] @ span)
    return _under_ridge(problem, basis, HostRows(wide.block._replace(x=centred)), np.ones(len(wide.root)))


def partly_whitened(problem: LinearProblem) -> LinearProblem | None:
    """For sparse rows, with the well-filled columns alone whitened; None where they will do as they are.

    Numbers such as a start and an end time can be nearly dependent, while indicators and counts are not.
    """
    from scipy.sparse import block_diag, eye_array

    among = None if problem.loss.has_layout else _ill_conditioned_filled_columns(problem)
    if among is None:
        return None
    scaling, penalty, skip = problem.scaling, problem.predictor_penalty, int(problem.scaling.intercept)
    others = np.setdiff1d(np.arange(problem.rows.n_columns), among)
    own_penalty = problem.user_penalty.take(np.append(np.arange(skip), skip + among))
    own, strengths = whitening_basis(
        LinearProblem.with_penalty(problem.columns.subset(among), problem.loss, own_penalty)
    )

    @sparse_safe
    def in_basis(block: Block) -> Block:
        x = scaling.standardized_lazily(
            block.x if isinstance(block.x, SparseMatrix) else SparseMatrix.of(block.x)
        )
        numbers = scaling.subset(among).standardized(block.x[:, among])
        return block._replace(x=x.subset(others).beside(numbers @ own.vectors))

    def whole(matrix: np.ndarray) -> Array:
        return block_diag([eye_array(len(others)), matrix], "csr")[np.argsort(np.append(others, among))]

    # The whitened columns come last. They are unconstrained, as the ones that they replace were.
    order = np.concatenate([np.arange(skip), skip + others, skip + among[: len(strengths)]])
    penalty = penalty.take(order)
    penalty = penalty.with_curvature(np.append(penalty.curvature[: skip + len(others)], strengths))
    basis = Basis(whole(own.vectors), whole(own.duals), scaling.intercept)
    return problem.reparameterized(
        basis, problem.rows.map(in_basis, len(order) - skip), penalty, problem.columns.full
    )


def pinned(problem: LinearProblem) -> LinearProblem:
    """With bounds that hold at rest the constant columns, and the unpenalised ones that others span."""
    if isinstance(problem, RaggedProblem):
        held = problem.joined({k: _redundant(part) for k, part in problem.parts.items()}, False)
    else:
        held = _redundant(problem)[problem.places]
    if not held.any():
        return problem
    penalty = problem.penalty
    low, high = (np.where(held, penalty.rest, bound) for bound in (penalty.low, penalty.high))
    return replace(problem, penalty=penalty.with_bounds(low, high), constrained=True)


def _redundant(problem: LinearProblem) -> np.ndarray:
    """Which of one predictor's parameters to hold."""
    columns, own = problem.columns, problem.column_penalty
    # Under a penalty that ties coefficients together, even a constant column's has a best value.
    redundant = (columns.spreads <= columns.noise) & (problem.penalty.piecewise_linear | ~own.constrained)
    redundant[columns.dependence(np.flatnonzero(~own.constrained & ~own.penalized)).dropped] = True
    return problem.scaling.padded(redundant, False)


def whitening_basis(problem: LinearProblem) -> tuple[Basis, np.ndarray]:
    """A basis that whitens the columns and diagonalises the l2 penalty, and that diagonal."""
    vectors, root, ridge = whitening(problem), problem.columns.factor.root, problem.column_penalty.curvature
    strengths = np.zeros(vectors.shape[1])
    if ridge.any() and vectors.size:
        rank = len(problem.columns.dependence(np.flatnonzero(ridge)).kept)
        charged = np.sqrt(ridge)[ridge > 0, None] * vectors[ridge > 0]
        _, sizes, rotation = np.linalg.svd(np.linalg.qr(charged, mode="r"))
        vectors = vectors @ rotation.T
        strengths[:rank] = sizes[:rank] ** 2
    duals = root.T @ (root @ vectors) + ridge[:, None] * vectors
    return Basis(vectors, duals, problem.scaling.intercept), strengths


def _ill_conditioned_filled_columns(problem: LinearProblem) -> np.ndarray | None:
    whitener = problem.columns.whitener
    if whitener is not None and np.all(np.einsum("ij,ij->i", whitener, whitener) < _MOST_INFLATION):
        return None
    filled_of = sparse_safe(lambda block: getattr(block.x, "filled", np.zeros(0, int)))
    filled: np.ndarray = problem.rows.reduce(filled_of, merge=np.union1d)
    among = np.sort(filled[~problem.column_penalty.constrained[filled]])
    if not 1 < len(among) < problem.n_rows:
        return None
    whitener = problem.columns.subset(among).whitener
    return None if whitener is not None and np.sum(whitener**2) < _MOST_FILLED_INFLATION else among


def _under_ridge(problem: LinearProblem, basis: Basis, rows: Rows, strengths: np.ndarray) -> LinearProblem:
    return problem.reparameterized(basis, rows, ridge_regularizer(problem.scaling.padded(strengths, 0)))


def _in_basis(scaling: Standardization, vectors: np.ndarray, block: Block) -> Block:
    return block._replace(x=scaling.standardized(block.x) @ vectors)
