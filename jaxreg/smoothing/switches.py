"""Whether a `where`, or a product with a mask, has a kink. Its code does not say, so it is tried."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon
from jaxreg.smoothing import formulas

_TRIAL_SIZES = np.logspace(-15, 15, 121)  # A switch may lie at any distance from zero.
_BRANCH_ROUNDING = 16  # In rounding units.
_SAME_SLOPE = 1e-4


class Switch(NamedTuple):
    """The arrays of one evaluation, all of one shape."""

    taken: Array
    if_false: Array
    if_true: Array
    """Of a product, these are the mask and the other factor."""
    margin: Array
    """By how much its comparison holds; NaN if its test is no comparison."""


class Rule(NamedTuple):
    """How to smooth each entry of a switch. With a `sense` and a `jump` of zero it is left as it is."""

    sense: Array
    """1 where it always takes the greater branch, and -1 where the lesser."""
    jump: Array
    """Otherwise, if its branches meet at the origin, their difference in slope per unit of margin."""
    low: Array
    high: Array
    """The two values of a mask."""

    def smoothed(self, switch: Switch, is_product: bool, holds: Array, width: Array) -> Array:
        """`holds` is the result of the comparison."""
        branches = self.branches(switch, is_product)
        first, second = (self.sense * jnp.where(self.sense == 0, 0, branch) for branch in branches)
        extreme = self.sense * formulas.maximum(first, second, width)
        margin = jnp.where(self.jump == 0, 0, switch.margin)
        rounded = switch.taken + self.jump * (
            formulas.maximum(margin, 0, width) - jnp.where(holds, margin, 0)
        )
        return jnp.where(self.sense == 0, rounded, extreme)

    def branches(self, switch: Switch, is_product: bool) -> tuple[Array, Array]:
        if is_product:
            return self.low * switch.if_true, self.high * switch.if_true
        return switch.if_false, switch.if_true


def rules(record: Callable[[Array], list[Switch]], products: list[bool], like: Array) -> list[Rule]:
    """A rule for each switch that `record` sees, on vectors like this one."""
    directions = np.random.default_rng(0).standard_normal((len(_TRIAL_SIZES), like.size))
    sized = _TRIAL_SIZES[:, None] * directions
    # The origin comes first, and then ever larger points in opposite pairs.
    points = np.vstack([0 * sized[0], np.stack([sized, -sized], axis=1).reshape(-1, like.size)])
    tangent = jnp.asarray(directions[0], like.dtype)
    values, slopes = jax.vmap(lambda point: jax.jvp(record, (point,), (tangent,)))(points.astype(like.dtype))
    return [_rule(*parts) for parts in zip(values, slopes, products, strict=True)]


def _rule(trials: Switch, slopes: Switch, is_product: bool) -> Rule:
    taken, zeros = trials.taken, jnp.zeros_like(trials.taken[0])
    ends = (jnp.nan_to_num(extreme(trials.if_false, axis=0)) for extreme in (jnp.nanmin, jnp.nanmax))
    rule = Rule(zeros, zeros, *(ends if is_product else (zeros, zeros)))
    first, second = rule.branches(trials, is_product)

    lead, noise = 2 * taken - first - second, _BRANCH_ROUNDING * epsilon(taken) * abs(taken)
    is_on_branch = ~(jnp.minimum(abs(taken - first), abs(taken - second)) > noise)
    # A branch may be undefined where it is not taken, as a logarithm is.
    is_defined = ~jnp.isnan(lead) | ~jnp.isfinite(taken)
    sense = (lead > noise).any(axis=0).astype(taken.dtype) - (lead < -noise).any(axis=0)
    sense = jnp.where((is_on_branch & is_defined).all(axis=0), sense, 0)

    ahead, behind = ((slopes.if_true - slopes.if_false) / slopes.margin)[1:3]
    meet_at_origin = (trials.margin[0] == 0) & (first[0] == second[0])
    has_jump = (sense == 0) & meet_at_origin & (abs(ahead - behind) < _SAME_SLOPE * abs(ahead))
    return rule._replace(sense=sense, jump=jnp.where(has_jump, (ahead + behind) / 2, 0))
