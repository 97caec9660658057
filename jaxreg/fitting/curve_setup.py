"""From a model and its data to a problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.alignment import Indexes, check_aligned
from jaxreg.backend import Array, is_traced, namespace
from jaxreg.fitting.parameters import Unknowns, as_arrays, named_leaves
from jaxreg.inputs import arrays, frames
from jaxreg.losses import Loss
from jaxreg.objectives.curve import FEW, Curve, CurveProblem
from jaxreg.objectives.indexing import check_indices
from jaxreg.objectives.rewriting import STEEP, primitives
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.tracing import trace

_MOST_PARAMETERS = 5000
_MOST_CELLS = 2**27
"""Of a stored Jacobian. That is 1 GB, and a fit with its errors holds it several times over."""
_INFINITELY_STEEP = STEEP | {"rsqrt", "log", "log1p", "asin", "acos", "acosh", "atanh"}
"""These have an infinite slope somewhere in their domains."""


def model_input(x: Any, dtype: Any) -> Any:
    """A copy of `x` as JAX arrays of this dtype. In a container, integers stay so: they may be indices."""
    if frames.is_frame(x) and not isinstance(x, dict):
        x = {name: x[name] for name in frames.Sheet(x).names}
    x = as_arrays("x", x)
    if isinstance(x, np.ndarray | jax.Array):
        return jnp.array(x, dtype)

    def converted(leaf: Array) -> Array:
        if leaf.dtype.kind not in "iub":
            return jnp.array(leaf, dtype)
        # Indices that are known stay known in a trace, so that they can be checked.
        with jax.ensure_compile_time_eval():
            return jnp.array(leaf)

    return jax.tree.map(converted, x)


def as_array(name: str, values: Any) -> Array:
    return jnp.asarray(values) if is_traced(values) else arrays.numbers(name, values)


@dataclass(frozen=True)
class CurveData:
    """The arguments of a fit, checked and copied, so that the user's later changes do not reach them."""

    x: Any
    y: Array
    weights: Array | None
    frequencies: Array | None
    """Both are flat, with one for each target."""
    unknowns: Unknowns
    indexes: Indexes
    """Those of pandas arguments, with which later ones must line up."""

    @classmethod
    def of(
        cls, x: Any, y: Any, weights: Any, frequencies: Any, unknowns: Unknowns, dtype: Any
    ) -> "CurveData":
        indexes = check_aligned(
            named_leaves("x", x) | {"y": y, "weights": weights, "frequencies": frequencies}
        )
        y = as_array("y", y)
        _check_size(y.size, len(unknowns.free))
        if frequencies is not None and not is_traced(frequencies):
            arrays.check_frequencies(as_array("frequencies", frequencies).ravel())
        weights = _for_each_target("weights", weights, y, dtype)
        frequencies = _for_each_target("frequencies", frequencies, y, dtype)
        return cls(model_input(x, dtype), jnp.array(y, dtype), weights, frequencies, unknowns, indexes)

    @property
    def total_weights(self) -> Array | None:
        """The weight of all the cases that each target stands for; None if all count alike."""
        if self.weights is None or self.frequencies is None:
            return self.frequencies if self.weights is None else self.weights
        return namespace(self.weights).where(self.frequencies > 0, self.weights * self.frequencies, 0)

    def on_host(self) -> "CurveData":
        """With NumPy arrays. Outside a fit, JAX would round its own to float32 as they are read."""
        parts = {name: getattr(self, name) for name in ("x", "y", "weights", "frequencies")}
        return replace(self, **jax.tree.map(np.asarray, parts))

    def problem_of(self, model: Callable[[Any, Any], Array], loss: Loss) -> tuple[CurveProblem, Array]:
        """The problem, with the model as it behaves now, and whether any traced indices are in range."""
        unknowns, y, dtype = self.unknowns, self.y, self.y.dtype
        x, held = jax.tree.map(jnp.asarray, self.x), jnp.asarray(unknowns.start, dtype)

        def predict(point: Array) -> Array:
            predictions = jnp.asarray(model(unknowns.params(point, held), x))
            if predictions.squeeze().shape != shape or jnp.iscomplexobj(predictions):
                raise ValueError(
                    f"model returns {predictions.dtype} of shape {predictions.shape}, but y has shape "
                    f"{y.shape}. It must return one real prediction for each value of y."
                )
            return predictions.ravel().astype(dtype)

        shape = tuple(length for length in y.shape if length != 1)
        try:
            program, constants = trace(predict, jax.ShapeDtypeStruct(unknowns.free.shape, dtype))
        except (TypeError, KeyError, IndexError) as error:
            error.add_note("model(params, x) gets params in the structure of start, and must use jax.numpy.")
            raise
        in_range = check_indices("model", program.jaxpr, [*constants, None])
        # On a CPU, JAX shares memory with the NumPy arrays that it is given.
        constants = jax.device_put(tuple(np.array(c) if isinstance(c, np.ndarray) else c for c in constants))
        weights = jax.tree.map(jnp.asarray, self.total_weights)
        stand_in = None if weights is None else weights.argmax()
        curve = Curve(program, constants, jnp.ravel(y), weights, stand_in)
        guards = bool(primitives(program.jaxpr) & _INFINITELY_STEEP)
        bounds = box_regularizer(unknowns.low, unknowns.high)
        return CurveProblem(curve, loss, bounds, unknowns.bounded, guards), in_range


def _for_each_target(name: str, values: Any, y: Array, dtype: Any) -> Array | None:
    """A flat copy of numbers that were given for each target, or for each row of targets."""
    if values is None:
        return None
    values, shape = as_array(name, values), y.squeeze().shape
    if values.squeeze().shape not in (shape, shape[:1]):
        raise ValueError(f"{name} has shape {values.shape}, but y has shape {y.shape}.")
    return jnp.array(values.ravel().repeat(y.size // values.size), dtype)


def _check_size(n_targets: int, n_parameters: int) -> None:
    if not n_targets:
        raise ValueError("y has no values.")
    if n_parameters > _MOST_PARAMETERS or (n_parameters > FEW and n_targets * n_parameters > _MOST_CELLS):
        raise ValueError(
            f"The Jacobian would hold {n_targets:,} x {n_parameters:,} numbers, and the limit is "
            f"{_MOST_CELLS:,} in all, for {_MOST_PARAMETERS:,} parameters at most. Write the objective for "
            "jaxreg.minimize, which needs no matrix."
        )
