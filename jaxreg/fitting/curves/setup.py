"""From a model and its data to a problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.alignment import Indexes, check_aligned
from jaxreg.backend import Array, is_traced, namespace
from jaxreg.fitting.curves.gaps import completed, count_rows, gaps_as_nan
from jaxreg.fitting.parameters import Unknowns, as_arrays, named_leaves
from jaxreg.inference.traced import Noise
from jaxreg.inputs import arrays, frames
from jaxreg.inputs.missing import Dropped, drops_rows
from jaxreg.jaxprs import primitives
from jaxreg.losses import Loss
from jaxreg.objectives.curve import FEW, Curve, CurveProblem
from jaxreg.objectives.indexing import check_indices
from jaxreg.objectives.rewriting import STEEP
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.tracing import trace

_MOST_PARAMETERS = 5000
_MOST_CELLS = 2**27
"""Of a stored Jacobian. That is 1 GB, and a fit with its errors holds it several times over."""
_INFINITELY_STEEP = STEEP | {"rsqrt", "log", "log1p", "asin", "acos", "acosh", "atanh"}
"""These have an infinite slope somewhere in their domains."""


def _input_arrays(x: Any) -> Any:
    """A pytree of arrays. A frame becomes a dict of its columns."""
    if frames.is_frame(x) and not isinstance(x, dict):
        x = {name: x[name] for name in frames.Sheet(x).names}
    return as_arrays("x", x)


def model_input(x: Any, dtype: Any) -> Any:
    """A copy of `x` as JAX arrays of this dtype. In a container, integers stay so: they may be indices."""
    x = _input_arrays(x)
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
    has_sigma: bool = False
    """Whether the targets' errors are known. The weights are then their inverse squares."""
    dropped: Dropped | None = None
    """None unless missing values were looked for. Their targets have a frequency of zero."""

    @classmethod
    def of(
        cls, x: Any, y: Any, per_target: dict[str, Any], missing: str, unknowns: Unknowns, dtype: Any
    ) -> "CurveData":
        """`per_target` has those of `weights`, `frequencies` and `sigma` that were given."""
        indexes = check_aligned(named_leaves("x", x) | {"y": y} | per_target)
        if drops_rows(missing):
            x, y, per_target = gaps_as_nan((x, y, per_target))
        x, y = _input_arrays(x), as_array("y", y)
        _check_size(y.size, len(unknowns.free))
        flat = {name: for_each_target(name, values, y) for name, values in per_target.items()}
        dropped = None
        if drops_rows(missing):
            x, flat, dropped = _without_gaps(x, y, flat)
        weights, frequencies = flat.get("weights"), flat.get("frequencies")
        if frequencies is not None and not is_traced(frequencies):
            arrays.check_frequencies(frequencies, _row_of_target(y))
        if "sigma" in flat:
            weights = precisions(flat["sigma"], _row_of_target(y))
        y, weights, frequencies = jax.tree.map(partial(jnp.array, dtype=dtype), (y, weights, frequencies))
        return cls(
            model_input(x, dtype), y, weights, frequencies, unknowns, indexes, "sigma" in flat, dropped
        )

    @property
    def total_weights(self) -> Array | None:
        """The weight of all the cases that each target stands for; None if all count alike."""
        if self.weights is None or self.frequencies is None:
            return self.frequencies if self.weights is None else self.weights
        return namespace(self.weights).where(self.frequencies > 0, self.weights * self.frequencies, 0)

    @property
    def noise(self) -> Noise:
        if self.has_sigma:
            return "known"
        return "equal" if self.weights is None else "weighted"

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


def for_each_target(name: str, values: Any, y: Array) -> Array:
    """Flat, from numbers for each target or for each row of targets. One sigma may serve all."""
    values, shape = as_array(name, values), y.squeeze().shape
    shapes = [shape, shape[:1], ()] if name == "sigma" else [shape, shape[:1]]
    if values.squeeze().shape not in shapes:
        raise ValueError(f"{name} has shape {values.shape}, but y has shape {y.shape}.")
    return values.ravel().repeat(y.size // values.size)


def precisions(sigma: Array, position: Callable[[Any], int] = int) -> Array:
    """The weights for known errors. `position` gives a target's row. In a trace, a bad error gives NaN."""
    if is_traced(sigma):
        return jnp.where(sigma > 0, (1 / sigma) ** 2, jnp.nan)
    for target in np.flatnonzero(~(sigma > 0))[:1]:
        raise ValueError(f"sigma must be above zero, but row {position(target)} has {sigma[target]}.")
    return (1 / sigma.astype(np.float64)) ** 2


def _row_of_target(y: Array) -> Callable[[Any], int]:
    return lambda target: int(target) * count_rows(y) // y.size


def _without_gaps(x: Any, y: Array, flat: dict[str, Array]) -> tuple[Any, dict[str, Array], Dropped]:
    """The inputs and the numbers for each target, with a frequency of zero where anything is missing."""
    x, is_whole, dropped = completed(x, y, flat)
    xp = namespace(is_whole)
    if xp is np and is_whole.all():
        return x, flat, dropped
    if xp is np and not is_whole.any():
        raise ValueError(f"Every row has a missing value: {dropped.tally}.")
    filled = {name: xp.where(is_whole, values, 1) for name, values in flat.items()}
    return x, filled | {"frequencies": xp.where(is_whole, flat.get("frequencies", 1), 0)}, dropped


def _check_size(n_targets: int, n_parameters: int) -> None:
    if not n_targets:
        raise ValueError("y has no values.")
    if n_parameters > _MOST_PARAMETERS or (n_parameters > FEW and n_targets * n_parameters > _MOST_CELLS):
        raise ValueError(
            f"The Jacobian would hold {n_targets:,} x {n_parameters:,} numbers, and the limit is "
            f"{_MOST_CELLS:,} in all, for {_MOST_PARAMETERS:,} parameters at most. Write the objective for "
            "jaxreg.minimize, which needs no matrix."
        )
