"""Whether the derivatives that a solver follows are those of the values that a proof is about."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.jaxprs import Traced, Walker

_OWN_DERIVATIVES = {"stop_gradient", "custom_jvp_call", "custom_vjp_call"}
_AGREEMENT = 1e-5  # Library functions such as `log_ndtr` have values and slopes that agree only to 1e-7.


def slopes_match_values(fn: Callable[..., Any], program: Traced, *samples: np.ndarray) -> bool:
    """Compare both gradients in the first argument, at each row of the samples. `program` is `fn` traced."""
    if not program.primitives & _OWN_DERIVATIVES:
        return True

    def both(*point: Any) -> tuple[Any, Any, Any]:
        value, plain = jax.value_and_grad(lambda *xs: Walker().run(program, xs)[0])(*point)
        return value, plain, jax.grad(fn)(*point)

    try:
        values, plain, given = map(np.asarray, jax.jit(jax.vmap(both))(*samples))
    except (ValueError, NotImplementedError):  # The body has no derivative, as a while loop has none.
        return False
    # Where a slope is far below its value, it is lost in that value's rounding.
    allowed = _AGREEMENT * (np.abs(plain) + np.abs(given) + _AGREEMENT * (1 + np.abs(values)[:, None]))
    return not np.any(np.abs(plain - given) > allowed)
