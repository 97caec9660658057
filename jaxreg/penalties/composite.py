"""`Composite`: any sum of regularizers, linear constraints, and penalties on linear combinations."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any

import jax
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.penalties import augmented_lagrangian
from jaxreg.penalties.augmented_lagrangian import Outcome, Split
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.faces import nearest_on_face
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer, box_regularizer
from jaxreg.penalties.on_host import on_host, scalar_on_host
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.substitution import Substitution, substitution

_STATIC = {"static": True}
_ROW_ROUNDING = 64  # In rounding units of a row's terms: nearer than this, it is on its kink or limit.
_MOST_DENSE = 150  # Parameters, up to which dense products beat the overhead of sparse ones.
_FILLED = 0.1  # Likewise a matrix with more than this share of entries.
_SPARSE_ROW = 10  # With up to so many entries in each row, the rows' products are sparse too.
_PARAMETERS_PER_ROW = 10  # Beside so few rows, l1 terms and bounds are left to their own active set.
_MOST_SETTLINGS = 8
_ALONG_A_ROW = 1e-6  # The cosine between a row and a direction that is known only roughly to lie along it.
_TINY = 1e-30


def total(parts: list[Regularizer]) -> Regularizer:
    """The sum: of one part's kind where that can hold the others, and else a `Composite`."""

    def plus(first: Regularizer, second: Regularizer) -> Regularizer:
        merged = first.absorbing(second) or second.absorbing(first)
        return merged or Composite.of(first).joined(Composite.of(second))

    return reduce(plus, parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Composite(Regularizer):
    """Its nonsmooth term is `l1 @ abs(point)`, plus the parts, plus for each predictor

        rows(matrix @ params) + params @ quadratic @ params / 2,    where params = point / scale.

    The l1 term of `rows` makes a generalised lasso, and its bounds are linear constraints.
    """

    l1: Array
    parts: tuple[Regularizer, ...]
    """Without bounds or curvature of their own."""
    matrix: Any
    """Over one predictor's parameters. On the host, a wide one is sparse."""
    rows: ElasticNetRegularizer
    quadratic: Array | None
    scale: Array
    spans: tuple[tuple[int, int], ...] = field(default=(), metadata=_STATIC)
    """Each constraint's rows."""
    eps: float = field(default=float(np.finfo(float).eps), metadata=_STATIC)
    """The rounding unit of the caller's points."""

    @classmethod
    def of(cls, other: Regularizer) -> "Composite":
        if isinstance(other, Composite):
            return other
        xp, zeros = namespace(other.low), 0 * other.curvature
        is_plain = type(other) is ElasticNetRegularizer
        bare = other.with_bounds(zeros - np.inf, zeros + np.inf).with_curvature(zeros)
        return cls(
            other.curvature,
            other.low,
            other.high,
            other.threshold if is_plain else zeros,
            () if is_plain else (bare,),
            xp.zeros((0, other.size), zeros.dtype),
            box_regularizer(zeros[:0], zeros[:0]),
            None,
            zeros + 1,
            eps=epsilon(zeros),
        )

    @classmethod
    def empty(cls, coefficients: Coefficients) -> "Composite":
        unbounded = coefficients.per_parameter("", None, np.inf)
        return cls.of(box_regularizer(-unbounded, unbounded))

    @classmethod
    def on_rows(cls, coefficients: Coefficients, matrix: Any, rows: ElasticNetRegularizer) -> "Composite":
        """`rows(matrix @ coef)`, for a dense or sparse matrix."""
        xp, dtype = namespace(coefficients.deviations), coefficients.deviations.dtype
        if xp is np and coefficients.size > _MOST_DENSE:
            from scipy.sparse import csr_array, hstack

            matrix = hstack([csr_array((rows.size, int(coefficients.intercept))), csr_array(matrix)], "csr")
        else:
            matrix = xp.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, dtype)
            matrix = xp.pad(matrix, [(0, 0), (int(coefficients.intercept), 0)])
        return replace(cls.empty(coefficients), matrix=matrix, rows=rows)

    def joined(self, other: "Composite") -> "Composite":
        """The sum of two that are still in the user's units."""
        xp, count = namespace(self.low), self.rows.size
        if isinstance(self.matrix, np.ndarray | jax.Array) and isinstance(
            other.matrix, np.ndarray | jax.Array
        ):
            matrix = xp.concatenate([self.matrix, other.matrix])
        else:
            from scipy.sparse import csr_array, vstack

            matrix = vstack([csr_array(self.matrix), csr_array(other.matrix)], "csr")
        quadratics = [each for each in (self.quadratic, other.quadratic) if each is not None]
        return replace(
            self.with_box_of(other),
            l1=self.l1 + other.l1,
            parts=self.parts + other.parts,
            matrix=matrix,
            rows=self.rows.beside(other.rows),
            quadratic=sum(quadratics) if quadratics else None,
            spans=self.spans + tuple((start + count, stop + count) for start, stop in other.spans),
        )

    # What it is.

    @property
    def is_separable(self) -> bool:
        return False

    @property
    def is_smooth(self) -> bool:
        return all(part.is_smooth for part in (self._base, self.rows, *self.parts))

    @property
    def is_convex(self) -> bool:
        return all(part.is_convex for part in self.parts)

    @property
    def is_polyhedral(self) -> bool:
        return not self.parts and self.quadratic is None

    def as_term_of_images(self) -> tuple[np.ndarray, ElasticNetRegularizer]:
        """If it is polyhedral: a dense matrix, and one term of the parameters and then their images."""
        matrix, term = self._whole_matrix, self._base.beside(self._whole_rows)
        return matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), term

    @property
    def has_constraints(self) -> bool:
        return bool(self.spans)

    @property
    def has_inequalities(self) -> bool:
        return self._base.has_inequalities or bool(
            np.any(self.rows.bounded & (self.rows.low < self.rows.high))
        )

    @property
    def threshold(self) -> Array:
        of_rows = self._tiled(self.rows.threshold @ abs(self.matrix)) / self.scale
        return sum((part.threshold for part in self.parts), self.l1 + of_rows)

    @cached_property
    def in_nonsmooth_term(self) -> Array:
        found = (self.l1 > 0) | self._in_rows(self.rows.in_nonsmooth_term)
        if self.quadratic is not None:
            found |= self._tiled(self.quadratic.diagonal() > 0)
        return reduce(lambda found, part: found | part.in_nonsmooth_term, self.parts, found)

    @property
    def coercive(self) -> Array:
        return reduce(lambda found, part: found | part.coercive, self.parts, self._base.coercive)

    @cached_property
    def bounded(self) -> Array:
        return self._base.bounded | self._in_rows(self.rows.bounded)

    # At a point.

    def nonsmooth_value(self, points: Array) -> Array:
        params = self._params(points)
        value = self.rows.nonsmooth_value(self._images(params)).sum(axis=-1)
        if self.quadratic is not None:
            value = value + (params @ self.quadratic * params).sum(axis=(-2, -1)) / 2
        return sum((part.nonsmooth_value(points) for part in (self._base, *self.parts)), value)

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        xp, move = namespace(before), self._params(after - before)
        old, new = (self._snapped_images(point) for point in (before, after))
        # The image of the move keeps the digits of a small step.
        changes = xp.where(old * new > 0, xp.sign(old) * self._images(move), abs(new) - abs(old))
        change = (changes @ self.rows.threshold).sum()
        if self.quadratic is not None:
            change += (move @ self.quadratic * self._params(before + after)).sum() / 2
        return sum((part.nonsmooth_change(before, after) for part in (self._base, *self.parts)), change)

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        xp = namespace(point)
        leaving = self._snapped_images(toward + 0 * point, against=abs(point))
        slopes = self.rows.nonsmooth_gradient(self._snapped_images(point), leaving)
        gradient = slopes @ self.matrix
        if self.quadratic is not None:
            gradient = gradient + self._params(point) @ self.quadratic
        gradient = xp.ravel(gradient) / self.scale
        return sum((part.nonsmooth_gradient(point, toward) for part in (self._base, *self.parts)), gradient)

    def majorizer(self, point: Array) -> "Composite":
        return replace(self, parts=tuple(part.majorizer(point) for part in self.parts))

    def hessian(self, point: np.ndarray) -> np.ndarray:
        own = super().hessian(point) + (0 if self.quadratic is None else self._quadratic_hessian)
        return sum((part.hessian(point) for part in self.parts), own)

    def is_free(self, point: Array) -> Array:
        return reduce(lambda free, part: free & part.is_free(point), self.parts, self._base.is_free(point))

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        return self._base.face(point, residual)

    def on_face_of(self, other: np.ndarray, point: np.ndarray) -> np.ndarray:
        return self.on_face(np.where(self.is_free(other), point, other), self._snapped_images(other).ravel())

    def on_face(self, point: np.ndarray, images: np.ndarray) -> np.ndarray:
        """The nearest point whose rows are on the kinks and limits that these images are on."""
        return self._settled(self._base, [], np.ones(self.size), point, [images])

    def held_rows(self, point: Array) -> tuple[Array, Array] | None:
        if not self.rows.size:
            return None
        xp, images = namespace(point), self._snapped_images(jax.lax.stop_gradient(point))
        is_held, rows = ~self.rows.is_free(images), self.rows
        values = xp.where(images <= rows.low, rows.low, xp.where(images >= rows.high, rows.high, 0))
        own = self.matrix.toarray() if hasattr(self.matrix, "toarray") else self.matrix
        matrix = xp.kron(xp.eye(self._count, dtype=point.dtype), own) / self.scale
        return matrix * is_held.reshape(-1, 1), xp.ravel(values)

    def is_feasible(self, point: Array) -> Array:
        images = self._snapped_images(point)
        return ((self.rows.low <= images) & (images <= self.rows.high)).all()

    def allows(self, direction: np.ndarray) -> bool:
        changes = self._whole_matrix @ direction
        noise = _ALONG_A_ROW * (abs(self._whole_matrix) @ abs(direction))
        rows = self._whole_rows
        return not np.any(
            (changes > noise) & (rows.high < np.inf) | (changes < -noise) & (rows.low > -np.inf)
        )

    def equalities(self) -> np.ndarray:
        matrix = self._whole_matrix[np.flatnonzero(self._whole_rows.low == self._whole_rows.high)]
        return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()

    def binding(self, point: np.ndarray) -> list[int]:
        images, rows = self._snapped_images(point), self.rows
        binds = ((images <= rows.low) | (images >= rows.high)).any(axis=0) & (rows.low < rows.high)
        return [k for k, span in enumerate(self.spans) if binds[slice(*span)].any()]

    def multipliers(self, point: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
        found = self._solved(self._natural_stiffness(point, gradient), gradient, point).multipliers[0]
        return [found.reshape(self._count, -1)[:, slice(*span)] for span in self.spans]

    # Subproblems.

    @on_host
    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        found = self._solved(hessian, gradient, point).point
        # A move within rounding would show the constraints' multipliers as a slope.
        is_still = np.abs(found - point).max() <= _ROW_ROUNDING * self.eps * np.abs(point).max() / 16
        return point if is_still and np.array_equal(found == 0, point == 0) else found

    @on_host
    def prox(self, point: Array, step: Array) -> Array:
        return self._by_multipliers(1 / step + 0 * point, 0 * point, point).point

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        raise NotImplementedError("Composites are joined, and never a part of another.")

    @on_host
    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        """A short subgradient, or the gradient mapping. Each is zero where the least-norm one is."""
        if self._substitution is not None and self.is_feasible(point):
            unknowns = self._substitution.unknowns(point, self._snapped_images(point).ravel())
            return self._substitution.subgradient(unknowns, gradient + self._quadratic_times(point))
        stiffness = self._natural_stiffness(point, gradient)
        return stiffness * (point - self._solved(stiffness, gradient, point).point)

    @scalar_on_host
    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        if not self.is_feasible(point):
            return np.inf
        found = self._solved(stiffness, gradient, point).point
        move, rounding = found - point, _ROW_ROUNDING * self.eps * (abs(gradient) @ abs(point))
        gain = -(gradient @ move + self.nonsmooth_change(point, found)) - rounding
        return np.maximum(gain, move @ (stiffness * move))

    @on_host
    def project(self, points: Array) -> Array:
        if points.ndim > 1:
            return np.array([self.project(point) for point in points])
        points = self._base.project(points)
        if self.is_feasible(points):
            return points
        limits = replace(self.times(0.0), parts=(), quadratic=None)
        return limits.prox(points, np.ones_like(points))

    def _solved(self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> Outcome:
        """The subproblem, in which a vector stands for a diagonal Hessian."""
        return self._by_substitution(hessian, gradient, point) or self._by_multipliers(
            hessian, gradient, point
        )

    def _by_substitution(
        self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray
    ) -> Outcome | None:
        if self._substitution is None or not np.isfinite(hessian.sum() + gradient.sum() + point.sum()):
            return None
        hessian = np.diag(hessian) if hessian.ndim == 1 else hessian
        if self.quadratic is not None:
            hessian, gradient = hessian + self._quadratic_hessian, gradient + self._quadratic_times(point)
        start = self._substitution.unknowns(point, self._snapped_images(point).ravel())
        if (found := self._substitution.minimize_model(hessian, gradient, point, start)) is None:
            return None
        rows = self._whole_rows
        images, slopes = found.unknowns[: rows.size], found.slopes[: rows.size]
        multipliers = np.where(rows.is_free(images), rows.nonsmooth_gradient(images), -slopes)
        return Outcome(
            self._settled(self._base, [], hessian.diagonal(), found.point, [images]), [multipliers]
        )

    def _by_multipliers(self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> Outcome:
        from scipy.sparse import diags_array, eye_array

        if not np.isfinite(hessian.sum() + gradient.sum() + point.sum()):
            return Outcome(np.nan * point, [np.nan * self._whole_rows.low])
        base: Regularizer = self._base
        parts = []
        for part in (part.majorizer(point) for part in self.parts):
            if merged := base.absorbing(part):
                base = merged
            else:
                parts.append(part)
        identity = np.eye(self.size) if self.size <= _MOST_DENSE else eye_array(self.size, format="csr")
        is_exact = not parts and _PARAMETERS_PER_ROW * self._whole_rows.size <= self.size
        if base.constrained.any() and not is_exact:
            parts.append(base)
        splits = [Split(self._whole_matrix, self._whole_rows)] * bool(self.rows.size)
        splits += [Split(identity, part) for part in parts]

        if hessian.ndim == 1:
            is_sparse = self._is_sparse and not is_exact
            hessian = diags_array(hessian, format="csr") if is_sparse else np.diag(hessian)
        if self.quadratic is not None:
            hessian, gradient = hessian + self._quadratic_hessian, gradient + self._quadratic_times(point)
        if not splits:
            return Outcome(base.minimize_model(hessian, gradient, point), [])
        exact = base if base.constrained.any() and is_exact else None
        settle = partial(self._settled, base, parts, hessian.diagonal())
        return augmented_lagrangian.minimize(hessian, gradient, point, exact, splits, settle)

    def _settled(
        self,
        base: Regularizer,
        parts: list[Regularizer],
        metric: np.ndarray,
        point: np.ndarray,
        images: list[np.ndarray],
    ) -> np.ndarray:
        """The nearest point on the kinks and limits that these proximal points are on."""
        rows, matrix = self._whole_rows, self._whole_matrix
        targets = images.pop(0) if rows.size else rows.low
        is_held, is_fixed = ~rows.is_free(targets), ~base.is_free(point)
        for part, image in zip(parts, images, strict=True):
            is_kink = ~part.is_free(image)
            point, is_fixed = np.where(is_kink, image, point), is_fixed | is_kink
        for _ in range(_MOST_SETTLINGS):
            held = np.flatnonzero(is_held)
            found = nearest_on_face(base.project(point), is_fixed, matrix[held], targets[held], metric)
            point, images_found = base.project(found), self._snapped_images(found).ravel()
            crossed = (rows.project(images_found) != images_found) & ~is_held
            if not crossed.any() and np.array_equal(point, found):
                break
            targets = np.where(crossed, rows.project(images_found), targets)
            is_held, is_fixed = is_held | crossed, is_fixed | (point != found)
        return point

    def _natural_stiffness(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """That of a step which moves the point by about its own size, and so loses no digits."""
        size = abs(point).max() or 1.0
        slope = abs(gradient).max() + abs(self.nonsmooth_change(0 * point, point)) / size
        return np.full(self.size, (slope + _TINY) / size)

    # In other coordinates.

    def rescaled(self, scale: Array) -> "Composite":
        parts = tuple(part.rescaled(scale) for part in self.parts)
        return self._with(self._base.rescaled(scale), parts=parts, scale=self.scale * scale)

    def take(self, indices: Array) -> "Composite":
        """Only from the first predictor."""
        quadratic = None if self.quadratic is None else self.quadratic[indices][:, indices]
        return self._with(
            self._base.take(indices),
            parts=tuple(part.take(indices) for part in self.parts),
            matrix=self.matrix[:, indices],
            quadratic=quadratic,
            scale=self.scale[indices],
        )

    def tiled(self, count: int) -> "Composite":
        parts, scale = (
            tuple(part.tiled(count) for part in self.parts),
            namespace(self.low).tile(self.scale, count),
        )
        return self._with(self._base.tiled(count), parts=parts, scale=scale)

    def times(self, factor: Array) -> "Composite":
        return self._with(
            self._base.times(factor),
            parts=tuple(part.times(factor) for part in self.parts),
            rows=self.rows.times(factor),
            quadratic=None if self.quadratic is None else factor * self.quadratic,
        )

    def _with(self, base: ElasticNetRegularizer, **changes: Any) -> "Composite":
        return replace(self, **vars(base), **changes)

    @property
    def _base(self) -> ElasticNetRegularizer:
        return ElasticNetRegularizer(self.curvature, self.low, self.high, self.l1)

    @property
    def _count(self) -> int:
        """The number of predictors."""
        return self.size // self.matrix.shape[1] if self.size else 1

    def _tiled(self, values: Array) -> Array:
        return namespace(values).tile(values, self._count)

    def _in_rows(self, chosen: Array) -> Array:
        return self._tiled(chosen.astype(self.scale.dtype) @ abs(self.matrix) > 0)

    def _params(self, points: Array) -> Array:
        """In the user's units, with a row for each predictor."""
        return (points / self.scale).reshape(*points.shape[:-1], self._count, self.matrix.shape[1])

    def _images(self, params: Array) -> Array:
        if params.ndim > 2:
            return namespace(params).stack([self._images(one) for one in params])
        return (self.matrix @ params.T).T

    def _snapped_images(self, point: Array, against: Array = 0) -> Array:
        """The rows' values, those within rounding of a kink or a limit exactly on it."""
        xp, images = namespace(point), self._images(self._params(point))
        noise = _ROW_ROUNDING * self.eps * (abs(self.matrix) @ self._params(abs(point) + against).T).T
        for mark in (0, self.rows.low, self.rows.high):
            images = xp.where(abs(images - mark) <= noise, mark, images)
        return images

    @cached_property
    def _whole_matrix(self) -> Any:
        """Of whole points."""
        if isinstance(self.matrix, np.ndarray) and self.size <= _MOST_DENSE:
            return np.kron(np.eye(self._count), self.matrix) / self.scale
        from scipy.sparse import block_diag, csr_array, diags_array

        whole = csr_array(block_diag([csr_array(self.matrix)] * self._count) @ diags_array(1 / self.scale))
        return whole.toarray() if whole.nnz > _FILLED * np.prod(whole.shape) else whole.sorted_indices()

    @cached_property
    def _whole_rows(self) -> ElasticNetRegularizer:
        return self.rows.tiled(self._count)

    @cached_property
    def _quadratic_hessian(self) -> np.ndarray:
        assert self.quadratic is not None
        return np.kron(np.eye(self._count), self.quadratic) / np.outer(self.scale, self.scale)

    def _quadratic_times(self, point: np.ndarray) -> Array:
        return 0 if self.quadratic is None else self._quadratic_hessian @ point

    @cached_property
    def _substitution(self) -> Substitution | None:
        if self.parts or not self.rows.size:
            return None
        return substitution(self._whole_matrix, self._whole_rows, self._base)

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether under a diagonal Hessian, the Newton systems are worth a sparse factorisation."""
        if isinstance(self._whole_matrix, np.ndarray) or self.quadratic is not None or not self.rows.size:
            return False
        return bool(np.diff(self._whole_matrix.indptr).max() <= _SPARSE_ROW)
