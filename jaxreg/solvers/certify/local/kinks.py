"""Where a model has a kink, as `minimum` gives it, Newton's steps cross it to and fro and stall."""

from jaxreg.backend import Array, namespace


def least_on_segment(near: Array, far: Array) -> Array:
    """The shortest weighted mean of the gradients on the two sides of a kink: Clarke's least subgradient.

    Give them in coordinates where the Hessian is the identity. Its negative is then Newton's step along the
    kink, and it is zero at a minimum there. Where there is no kink it is about `near`.
    """
    xp, jump = namespace(near), near - far
    squared = jump @ jump
    share = xp.clip(near @ jump / xp.where(squared > 0, squared, 1), 0, 1)
    return xp.where(xp.isfinite(squared), near - share * jump, near)
