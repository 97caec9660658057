"""How Levenberg and Marquardt's damping follows the gain ratio: a step's actual over predicted decrease."""

from jaxreg.backend import Array, namespace

MEASURABLE = 100
"""In roundings: a smaller predicted decrease says nothing of the model."""
ACCURATE = 0.1
"""At a gain ratio this near 1, the damping may fade faster than by Nielsen's rule."""


def nielsen_factor(gain: Array) -> Array:
    """What multiplies the damping after an accepted step (Nielsen, 1999): from 2 at no gain, to 1/3."""
    xp = namespace(gain)
    return xp.maximum(1 - (2 * xp.maximum(gain, 0) - 1) ** 3, 1 / 3)
