"""From a user's function, start, bounds, penalty and constraints to a problem over one vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.backend import Array, is_traced, namespace
from jaxreg.fitting.parameters import Layout, Unknowns, is_numbers, named_leaves
from jaxreg.inputs import arrays
from jaxreg.jaxprs import Traced, primitives
from jaxreg.objectives.derivatives import MAX_DENSE
from jaxreg.objectives.differentiable import Differentiable
from jaxreg.objectives.function import Function, FunctionProblem
from jaxreg.objectives.indexing import check_indices
from jaxreg.objectives.lagrangian import ConstraintRows
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, with_constraints
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import total
from jaxreg.penalties.constraint import Constraint, Limits, Nonlinear, check_feasible
from jaxreg.penalties.custom import Custom, CustomWithProx
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.sums import parts_of
from jaxreg.tracing import Program, trace

_INSIDE = 1e-2  # Of the way by which a start missed its only bound.
_LONG = 300  # Equations. Beyond them, compiling costs more than rolling.
_MOST_PASSED = 2**12  # Numbers in an array that is cheaper to pass at each call than to place once.


@dataclass(frozen=True)
class Posed:
    """A call of `minimize`, checked and traced."""

    unknowns: Unknowns
    function: Function
    """The objective, with those penalties that are plain functions."""
    problem: FunctionProblem
    aux: Callable[[Array], Any] | None
    constraints: Sequence[Constraint]
    sizes: Sequence[int]
    """Each constraint's number of rows."""
    in_range: Array
    """Whether any traced indices are."""

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        unknowns: Unknowns,
        args: Any,
        dtype: Any,
        xp: Any,
        penalty: Any = None,
        constraints: Any = None,
        has_aux: bool = False,
    ) -> "Posed":
        """`xp` is NumPy for work on the host, which needs 64-bit mode, and `jax.numpy` inside a trace."""
        start, layout = xp.asarray(unknowns.start, dtype), unknowns.layout
        is_held = np.ones(len(start), bool)
        is_held[unknowns.free] = False

        def unravel(point: Array) -> Any:
            return layout.structured(jnp.where(is_held, start, point) if is_held.any() else point)

        parts = parts_of(as_penalty(with_constraints(penalty, constraints)))
        limits = [part for part in parts if isinstance(part, Constraint)]
        penalties = [part for part in parts if not (isinstance(part, Constraint) or part.is_zero)]
        if any(part.standardize for part in penalties):
            raise ValueError(
                "A function has no columns to standardise. Leave standardize out of its penalty."
            )
        call, data = _with_args(fn, args, dtype)

        def flat(point: Array, data: list[Array]) -> Array:
            params = unravel(point)
            value = _value(call(params, data), has_aux)
            for part in filter(_is_plain, penalties):
                value += _number(
                    "penalty", part(params if isinstance(part, Custom | CustomWithProx) else point)
                )
            return value.astype(dtype)

        function = Function(data, flat, layout.structured)
        objective, in_range = _checked("fn", function, start, xp)
        coefficients = Coefficients.of(xp.ones_like(start), False, layout)
        linear = {
            k: each.limits(coefficients) for k, each in enumerate(limits) if not isinstance(each, Nonlinear)
        }
        rows, sizes = _rows(limits, linear, unravel, start, xp)
        own = [part.regularizer(coefficients) for part in penalties if not _is_plain(part)]
        box = _box(
            unknowns, start, is_held, [each.floor for each in linear.values() if each.floor is not None]
        )
        problem = FunctionProblem(objective, _regularizer(own + box), rows)
        aux = (lambda point: call(unravel(point), data)[1]) if has_aux else None
        return cls(unknowns, function, problem, aux, limits, sizes, in_range)

    @property
    def layout(self) -> Layout:
        return self.unknowns.layout

    @property
    def box(self) -> tuple[Any, Any]:
        penalty = self.problem.penalty
        return (-np.inf, np.inf) if penalty is None else (penalty.low, penalty.high)

    def inside(self, point: Array) -> Array:
        """The point, with any parameter that is outside its bounds moved inside.

        Between two it is mirrored, as far as their middle: the farther out, the less its start says.
        """
        if self.problem.penalty is None:
            return point
        xp, (low, high) = namespace(self.problem.penalty.low), self.box
        nearest = xp.clip(point, low, high)
        room, miss = (high - low) / 2, nearest - point
        return nearest + xp.where(room < np.inf, xp.clip(miss, -room, room), _INSIDE * miss)

    def by_constraint(self, multipliers: Array | None) -> tuple[Array, ...]:
        """From those of all rows, end to end. A run that was stopped early has none."""
        multipliers = np.full(sum(self.sizes), np.nan) if multipliers is None else multipliers
        edges = np.cumsum([0, *self.sizes])
        return tuple(multipliers[start:stop] for start, stop in pairwise(edges))

    def name_row(self, row: int) -> str:
        k = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        label = f"constraint {k} ({self.constraints[k]!r})"
        return label if self.sizes[k] == 1 else f"row {row - sum(self.sizes[:k])} of {label}"

    def check_linear_constraints(self) -> None:
        """Raise if they cannot hold within the bounds."""
        ones = np.ones(len(self.unknowns.start))
        low, high = (ones * side for side in self.box)
        check_feasible(self.constraints, low, high, Coefficients.of(ones, False, self.layout))


def _with_args(
    fn: Callable[..., Any], args: Any, dtype: Any
) -> tuple[Callable[[Any, list[Array]], Any], list[Array]]:
    """`fn` as a function of the parameters and of the arrays in `args`, and those arrays."""
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(params, *args), not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(X, y), not {type(args).__name__}.")
    check_aligned(named_leaves("args", tuple(args)))
    leaves, tree = jax.tree.flatten(tuple(args), is_leaf=is_numbers)
    places = [i for i, leaf in enumerate(leaves) if np.ndim(leaf) or isinstance(leaf, np.ndarray | jax.Array)]

    def as_array(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) and (
            is_traced(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        ):
            return leaf
        array = arrays.numbers("args", leaf)
        if array.dtype.kind in "iub":
            # Indices that are known stay known in a trace, so that they can be checked.
            with jax.ensure_compile_time_eval():
                return jnp.asarray(array)
        return jnp.asarray(array.astype(dtype))

    def call(params: Any, data: list[Array]) -> Any:
        given = dict(zip(places, data, strict=True))
        return fn(params, *jax.tree.unflatten(tree, (given.get(i, leaf) for i, leaf in enumerate(leaves))))

    return call, [as_array(leaves[i]) for i in places]


def _value(result: Any, has_aux: bool) -> Array:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"With has_aux=True, fn must return a pair (value, aux), not {type(result).__name__}."
        )
    if isinstance(result, tuple) and is_pair and not has_aux:
        raise ValueError("fn must return one real number, not a pair. For (value, aux), pass has_aux=True.")
    return _number("fn", result[0] if has_aux else result)


def _number(subject: str, value: Any) -> Array:
    value = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"{subject} must return one real number, not {value.dtype} of shape {value.shape}.")
    return value


def _checked(
    subject: str, fn: Callable[[Array], Array], like: Array, xp: Any
) -> tuple[Differentiable, Array]:
    """The traced function, and whether any traced indices are in range."""
    program, constants = trace(fn, jax.ShapeDtypeStruct(like.shape, like.dtype))
    in_range = check_indices(subject, program.jaxpr, [*constants, None])
    if xp is np and not is_traced(constants):
        program, constants = _rolled_if_long(program, constants, like)
        constants = tuple(jax.device_put(c) if np.size(c) > _MOST_PASSED else c for c in constants)
    return Differentiable(program, constants), in_range


def _rolled_if_long(program: Program, constants: Any, like: Array) -> tuple[Program, Any]:
    """A Python loop over many terms would take minutes to compile. Rolling loses derivative rules."""
    written = Traced(program.jaxpr, constants)
    if written.length <= _LONG:
        return program, constants
    if any(name.startswith(("custom_", "stop_gradient")) for name in primitives(program.jaxpr)):
        return program, constants
    from jaxreg.convexity.rolling import rolled

    short = rolled(written)
    if short is written:
        return program, constants
    return trace(lambda point: jax.core.eval_jaxpr(short.jaxpr, short.consts, point)[0], like)


def _is_plain(part: Penalty) -> bool:
    """Whether it is added to the objective as a function. The others solve their own subproblems."""
    return part.is_smooth or isinstance(part, Custom) or type(part).regularizer is Penalty.regularizer


def _box(
    unknowns: Unknowns, start: Array, is_held: np.ndarray, floors: list[np.ndarray]
) -> list[Regularizer]:
    """The bounds, if there are any. Those of a fixed parameter are its start."""
    if not (unknowns.bounded or is_held.any() or floors):
        return []
    xp, places = namespace(start), np.maximum(np.cumsum(~is_held) - 1, 0)
    low, high = (
        xp.where(is_held, start, side[places]).astype(start.dtype) for side in (unknowns.low, unknowns.high)
    )
    for floor in floors:
        low = xp.maximum(low, floor.astype(start.dtype))
    return [box_regularizer(low, high)]


def _regularizer(parts: list[Regularizer]) -> Regularizer | None:
    if not parts:
        return None
    found = total(parts)
    if not found.piecewise_linear and found.size > MAX_DENSE:
        raise ValueError(
            f"This penalty needs the whole Hessian, and the limit is {MAX_DENSE:,} parameters, not "
            f"{found.size:,}. Only l1 and l2 penalties and bounds need none."
        )
    # It is passed to compiled code, which takes no SciPy matrix.
    return jax.tree.map(lambda leaf: leaf.toarray() if hasattr(leaf, "tocsr") else leaf, found)


def _rows(
    constraints: Sequence[Constraint],
    linear: dict[int, Limits],
    unravel: Callable[[Array], Any],
    like: Array,
    xp: Any,
) -> tuple[ConstraintRows | None, list[int]]:
    """All constraints as one function, and the number of rows of each."""
    if not constraints:
        return None, []
    sizes: list[int] = []

    def values(point: Array) -> Array:
        params = unravel(point)
        parts = [
            _flat(each.g(params)) if isinstance(each, Nonlinear) else _product(linear[k].matrix, point)
            for k, each in enumerate(constraints)
        ]
        sizes[:] = map(len, parts)
        return jnp.concatenate([part.astype(like.dtype) for part in parts])

    function, _ = _checked("A constraint", values, like, xp)
    ends = []
    for k, (constraint, size) in enumerate(zip(constraints, sizes, strict=True)):
        limits = constraint if isinstance(constraint, Nonlinear) else linear[k]
        if np.size(limits.low) not in (1, size):
            raise ValueError(
                f"Constraint {k} has {size} values, but {np.size(limits.low)} entries in its limits."
            )
        ends.append(
            [xp.broadcast_to(xp.asarray(side, like.dtype), (size,)) for side in (limits.low, limits.high)]
        )
    low, high = (xp.concatenate(side) for side in zip(*ends, strict=True))
    return ConstraintRows(function, low, high) if sum(sizes) else None, sizes


def _flat(values: Any) -> Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(values)])


def _product(matrix: Any, point: Array) -> Array:
    """With a dense or a SciPy matrix."""
    if not hasattr(matrix, "tocoo"):
        return jnp.asarray(matrix, point.dtype) @ point
    cells = matrix.tocoo()
    return jax.ops.segment_sum(cells.data.astype(point.dtype) * point[cells.col], cells.row, matrix.shape[0])
