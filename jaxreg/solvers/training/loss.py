"""A user's `loss(params, *batch)`, called on a model's parts."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array
from jaxreg.models import Join, Parts, for_inference, held_after_call
from jaxreg.rows.datasets import Batch
from jaxreg.solvers.training.placement import Placement


class Score(NamedTuple):
    """What the loss returns on a batch, in JAX's widest float; or the means of that over many."""

    value: Array
    aux: Any


@dataclass(frozen=True)
class BatchLoss:
    fn: Callable[..., Any]
    join: Join
    has_aux: bool
    placement: Placement

    def in_training(
        self, trained: Any, held: Any, batch: Batch, key: Array
    ) -> tuple[Array, tuple[Score, Any]]:
        """The value to differentiate; then the score, and the held arrays as the call leaves them."""
        model = self.join(Parts(trained, held))
        value, aux = self._call(model, batch, key)
        return value, (_widened(Score(value, aux)), held_after_call(model, held))

    def in_inference(self, parts: Parts, batch: Batch) -> Score:
        """Its key is always the same, so that one epoch's score can be compared with another's."""
        model = for_inference(self.join(parts))
        return _widened(Score(*self._call(model, batch, jax.random.key(0))))

    def _call(self, model: Any, batch: Batch, key: Array) -> tuple[Array, Any]:
        keywords = {"key": key} if _wants_key(self.fn, 1 + len(batch)) else {}
        result = self.fn(model, *self.placement.shard(batch), **keywords)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.has_aux and not is_pair:
            raise TypeError(
                f"With has_aux=True, loss must return a pair (value, aux), not {type(result).__name__}."
            )
        if is_pair and not self.has_aux:
            raise ValueError(
                "loss must return one real number, not a pair. For (value, aux), pass has_aux=True."
            )
        value, aux = result if self.has_aux else (result, None)
        value = jnp.asarray(value)
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"loss must return one real number, such as a mean over the batch, not {value.dtype} of "
                f"shape {value.shape}."
            )
        # An array with an entry for each row would mean nothing once averaged over shuffled batches.
        return value, jax.tree.map(jnp.mean, _widened(aux))


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(float)), tree)


def _wants_key(fn: Callable[..., Any], n_positional: int) -> bool:
    """Whether it has a parameter `key` that the positional arguments do not fill."""
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:  # A built-in.
        return False
    if "key" not in parameters:
        return False
    is_keyword_only = parameters["key"].kind is inspect.Parameter.KEYWORD_ONLY
    return is_keyword_only or list(parameters).index("key") >= n_positional
