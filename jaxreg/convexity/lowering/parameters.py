"""Which equations the rules may read: those with no parameter or dtype that a rule has not allowed for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# These say where or how fast a result is computed, or repeat its dtype.
_HARMLESS = {"sharding", "out_sharding", "weak_type", "unroll", "new_dtype", "input_dtype", "index_dtype"}
_INDEXING = "dimension_numbers mode indices_are_sorted unique_indices"
_PRODUCT = "dimension_numbers precision preferred_element_type"
# For each primitive, the parameters that its rule reads or hands back to JAX. Any other must be unset.
_READ = {
    "integer_pow": "y",
    "broadcast_in_dim": "shape broadcast_dimensions",
    "slice": "start_indices limit_indices strides",
    "reshape": "new_sizes dimensions",
    "transpose": "permutation",
    "concatenate": "dimension",
    "pad": "padding_config",
    "split": "sizes axis",
    "tile": "reps",
    "dynamic_slice": "slice_sizes",
    "gather": f"{_INDEXING} slice_sizes fill_value",
    "scatter": _INDEXING,
    "scatter-add": f"{_INDEXING} update_jaxpr",
    "dot_general": _PRODUCT,
    "conv_general_dilated": (
        f"{_PRODUCT} window_strides padding lhs_dilation rhs_dilation feature_group_count batch_group_count"
    ),
    "reduce_window_sum": "window_dimensions window_strides padding base_dilation window_dilation",
    "sort": "dimension is_stable num_keys",
    "top_k": "k axis is_stable",
    "eigh": "lower sort_eigenvalues algorithm",
    "svd": "full_matrices compute_uv algorithm",
    "triangular_solve": "left_side lower transpose_a conjugate_a unit_diagonal",
    "fft": "fft_type fft_lengths",
    **dict.fromkeys(("squeeze", "rev"), "dimensions"),
    **dict.fromkeys(("stack", "unstack"), "axis"),
    **dict.fromkeys(("cumsum", "cummax", "cummin", "cumlogsumexp"), "axis reverse"),
    **dict.fromkeys(("argmax", "argmin", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min"), "axes"),
    **dict.fromkeys(("reduce_or", "reduce_and"), "axes"),
}
_FROM_FLOATS_TO_INTEGERS = {"argmax", "argmin", "top_k"}


def is_understood(eqn: Any) -> bool:
    """Whether a rule for its primitive, if there is one, says all that the equation does."""
    name = eqn.primitive.name
    known = _HARMLESS.union(_READ.get(name, "").split())
    if not all(key in known or _is_unset(value) for key, value in eqn.params.items()):
        return False
    # An algorithm for a product, unlike a precision, may round its operands to a few bits.
    precision = eqn.params.get("precision") or ()
    if not (isinstance(precision, tuple) and all(isinstance(each, jax.lax.Precision) for each in precision)):
        return False
    inputs, outputs = ({kind(var.aval.dtype) for var in side} for side in (eqn.invars, eqn.outvars))
    if None in inputs | outputs:
        return False
    rounds = bool(inputs & {"f", "c"}) and ("i" in outputs or ("b" in outputs and name == "dot_general"))
    return name in _FROM_FLOATS_TO_INTEGERS or not rounds


def kind(dtype: Any) -> str | None:
    """One of "bifc". None is a key, or a number of so few bits that its arithmetic is a staircase."""
    if not isinstance(dtype, np.dtype):
        return None
    if jnp.issubdtype(dtype, jnp.floating):
        return "f" if dtype.itemsize > 1 else None
    return {"b": "b", "i": "i", "u": "i", "c": "c"}.get(dtype.kind)


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)
