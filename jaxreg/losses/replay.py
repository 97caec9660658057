"""Run an elementwise JAX function on NumPy rows, by replaying its jaxpr as NumPy calls.

Autodiff still writes the formulas. For the few dozen operations of a usual loss, NumPy's vector loops beat
a call into XLA, and a new loss costs a trace instead of a compile. Any other function goes to XLA.
"""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.jaxprs import Traced, Walker
from jaxreg.runtime import host_device, own_settings, using_xla, without_mesh
from jaxreg.tracing import compiled

Kernel = Callable[..., tuple[Any, ...]]

_MOST_STEPS = 100  # For each vector after the first. Beyond, XLA's fused loop is faster.
_MOST_ROWS = 65536
_ROWS = 1009  # In the trace: a length that no constant is likely to have.
_CONTROL = {"cond", "scan", "while", "custom_linear_solve"}
_RENAMED = {"add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}
_RENAMED |= {"max": "maximum", "min": "minimum", "and": "bitwise_and", "or": "bitwise_or", "not": "invert"}
_RENAMED |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_RENAMED |= {"eq": "equal", "ne": "not_equal", "is_finite": "isfinite"}
_SAME = "add abs sign floor ceil square sqrt pow exp exp2 expm1 log log1p sinh cosh tanh asinh sin cos atan"
_UFUNCS = {name: getattr(np, _RENAMED.get(name, name)) for name in (*_RENAMED, *_SAME.split())}


def on_rows(kernel: Kernel, p: Any, y: Any, *args: Any) -> tuple[np.ndarray, ...]:
    """`kernel(p, y, *args)` in float64, for a module-level kernel that treats each row alone.

    `p` and `y` are each a vector with an entry for every row, or a tuple of such vectors.
    """
    vectors, form = jax.tree.flatten((p, y))
    if (count := len(vectors[0])) > _MOST_ROWS:
        spans = (slice(start, start + _MOST_ROWS) for start in range(0, count, _MOST_ROWS))
        parts = [on_rows(kernel, *jax.tree.map(itemgetter(span), (p, y)), *args) for span in spans]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    leaves, tree = jax.tree.flatten(args)
    leaves = [np.asarray(leaf) for leaf in leaves]
    recipe = _recipe(kernel, form, tree, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))
    if recipe is not None:
        return recipe.run(*[np.asarray(vector, np.float64) for vector in vectors], *leaves)
    # Padded to a few standard sizes, so that a new row count seldom compiles.
    padded = np.empty((len(vectors), max(1024, 1 << (count - 1).bit_length())))
    for own, vector in zip(padded, vectors, strict=True):
        own[:count], own[count:] = vector, vector[0]
    p, y = jax.tree.unflatten(form, padded)
    with using_xla():
        results = compiled(kernel, p, y, *args, device=host_device())(p, y, *args)
    return tuple([np.asarray(part)[:count] for part in results])


def _whole_log_ndtr(z: Array) -> Array:
    """Under `jit` it is one equation with this name, by which a replay knows it."""
    return jax.scipy.special.log_ndtr(z)


@jax.custom_jvp
def log_ndtr(z: Array) -> Array:
    """The logarithm of the normal distribution function, which a replay takes from SciPy in one step."""
    return jax.jit(_whole_log_ndtr)(z)


log_ndtr.defjvps(lambda tangent, value, z: tangent * jnp.exp(jax.scipy.stats.norm.logpdf(z) - value))


class _Step(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]
    output: int
    reuses: int | None = None
    """An input that is no longer needed, and can take the output."""
    spent: tuple[int, ...] = ()


class _Recipe(NamedTuple):
    """Steps over numbered values. The first values are the arguments."""

    values: list[Any]
    steps: list[_Step]
    outputs: list[int]

    def run(self, *args: np.ndarray) -> tuple[np.ndarray, ...]:
        values, shape = [*args, *self.values[len(args) :]], args[0].shape
        with np.errstate(all="ignore"):
            for function, inputs, output, reuses, spent in self.steps:
                operands = [values[i] for i in inputs]
                if reuses is None:
                    values[output] = function(*operands)
                else:
                    values[output] = function(*operands, out=values[reuses])
                for i in spent:
                    values[i] = None
        return tuple([values[i] if values[i].shape else np.full(shape, values[i]) for i in self.outputs])


@lru_cache(128)
def _recipe(kernel: Kernel, form: Any, tree: Any, types: tuple[Any, ...]) -> _Recipe | None:
    vectors = form.unflatten([jax.ShapeDtypeStruct((_ROWS,), np.float64)] * form.num_leaves)
    with own_settings(), without_mesh():
        closed, _ = fresh_jaxpr(kernel, *vectors, *tree.unflatten(jax.ShapeDtypeStruct(*t) for t in types))
    writer = _Writer(form.num_leaves, len(types))
    try:
        recipe = writer.finished(writer.run(Traced.of(closed), range(form.num_leaves + len(types))))
    except NotImplementedError:
        return None
    return recipe if len(recipe.steps) <= _MOST_STEPS * (form.num_leaves - 1) else None


class _Writer(Walker):
    """Flattens a jaxpr to steps, with constants folded and each repeated step taken once."""

    def __init__(self, n_vectors: int, n_numbers: int) -> None:
        self.values: list[Any] = [None] * (n_vectors + n_numbers)
        self.rows = dict.fromkeys(range(n_vectors), np.dtype(np.float64))
        """The dtype of each value that has an entry for every row."""
        self.steps: list[_Step] = []
        self.known: dict[Hashable, int] = {}
        self.opposites: dict[int, int] = {}
        """For each value that is minus another, that other."""

    def equation(self, eqn: Any, operands: list[int]) -> list[int]:
        plain = (
            var.aval.shape in ((), (_ROWS,)) and var.aval.dtype in (float, bool, np.int32, np.int64)
            for var in (*eqn.invars, *eqn.outvars)
        )
        if eqn.primitive.name in _CONTROL or not eqn.outvars or not all(plain):
            raise NotImplementedError
        if eqn.params.get("name") == _whole_log_ndtr.__name__:
            import scipy.special

            return [self.step(np.dtype(np.float64), scipy.special.log_ndtr, *operands)]
        return super().equation(eqn, operands)

    def primitive(self, eqn: Any, operands: list[int]) -> list[int]:
        return [self.translated(eqn.primitive.name, operands, eqn.params, eqn.outvars[0].aval.dtype)]

    def translated(self, name: str, inputs: list[int], params: Any, dtype: np.dtype) -> int:
        first = inputs[0] if inputs else 0
        one, step = self.constant(np.float64(1)), partial(self.step, dtype)
        if name == "broadcast_in_dim":  # NumPy broadcasts by itself.
            return first
        if (simpler := self.simplified(name, inputs, dtype)) is not None:
            return simpler
        if name in _UFUNCS and (name != "div" or dtype.kind == "f"):
            return step(_UFUNCS[name], *inputs)
        if name == "select_n" and len(inputs) == 3:
            return step(np.where, first, inputs[2], inputs[1])
        if name == "convert_element_type":
            is_already = first in self.rows and self.rows[first] == dtype
            return first if is_already else step(_converter(dtype), first)
        if name == "integer_pow":
            size = abs(params["y"])
            if size == 1:
                power = first
            elif size == 2:
                power = step(np.square, first)
            else:
                power = step(np.pow, first, self.constant(dtype.type(size)))
            return power if params["y"] >= 0 else step(np.divide, one, power)
        if name == "rsqrt":
            return step(np.divide, one, step(np.sqrt, first))
        if name == "logistic":
            negative = self.translated("neg", inputs, None, dtype)
            return step(np.divide, one, step(np.add, one, step(np.exp, negative)))
        raise NotImplementedError

    def simplified(self, name: str, inputs: list[int], dtype: np.dtype) -> int | None:
        """By identities that rounding keeps. They let `softplus(p)` and `softplus(-p)` share a logarithm."""
        zero, one, minus_one = (self.constant(np.float64(number)) for number in (0, 1, -1))
        if name == "mul" and one in inputs:
            return inputs[inputs[0] == one]
        if name == "mul" and minus_one in inputs:
            return self.translated("neg", [inputs[inputs[0] == minus_one]], None, dtype)
        if name == "sub" and inputs[1] == zero:
            return inputs[0]
        if name in ("neg", "abs") and (opposite := self.opposites.get(inputs[0])) is not None:
            return opposite if name == "neg" else self.step(dtype, np.abs, opposite)
        if name == "neg":
            self.opposites[negative := self.step(dtype, np.negative, *inputs)] = inputs[0]
            return negative
        return None

    def constant(self, value: Any) -> int:
        if (value := np.asarray(value, getattr(value, "dtype", None))).shape:
            raise NotImplementedError
        return self._place((value.dtype, value.tobytes()), value[()])

    def step(self, dtype: np.dtype, function: Callable[..., Any], *inputs: int) -> int:
        operands = [self.values[i] for i in inputs]
        if all(operand is not None for operand in operands):
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(function(*operands), dtype))
        if (function, inputs) not in self.known:
            self.steps.append(_Step(function, inputs, self._place((function, inputs), None)))
            if any(i in self.rows for i in inputs):
                self.rows[self.steps[-1].output] = dtype
        return self.known[function, inputs]

    def finished(self, outputs: list[int]) -> _Recipe:
        """Only the steps that the outputs need, each freeing what it is the last to use."""
        needed, steps = set(outputs), []
        own = {step.output for step in self.steps} & self.rows.keys()
        for step in reversed(self.steps):
            if step.output in needed:
                spent = tuple(own.intersection(step.inputs) - needed)
                fitting = (i for i in spent if self.rows[i] == self.rows[step.output])
                reuses = next(fitting, None) if isinstance(step.function, np.ufunc) else None
                steps.append(step._replace(reuses=reuses, spent=spent))
                needed.update(step.inputs)
        return _Recipe(self.values, steps[::-1], outputs)

    def _place(self, key: Hashable, value: Any) -> int:
        if key not in self.known:
            self.known[key] = len(self.values)
            self.values.append(value)
        return self.known[key]


@cache
def _converter(dtype: np.dtype) -> Callable[[Any], Any]:
    return lambda values: values.astype(dtype)
