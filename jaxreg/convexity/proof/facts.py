"""What is known of each lane of a node, and how it passes through each operation.

Besides curvature, a lane carries two exponents that grade it. `|f|` is *a-convex* when `|f|^a / a` is
convex, with `log |f|` standing in at `a = 0`. A smaller `a` says more, and powers, sums and products
change it by simple rules. So one calculus covers norms (a sum of squares is 1/2-convex), log-sum-exp (a
sum of exponentials is 0-convex), quad-over-lin and geometric means.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.intervals import ENCLOSURES, Interval
from jaxreg.convexity.algebra.polynomials import NEEDS_POSITIVE

# Exponents such as 3 and 1/3 cancel only to within rounding.
_SLACK = 64 * EPS


@dataclass(frozen=True)
class Facts:
    """Each field has one entry per lane, and is a claim about the interior of the box."""

    defined: Any
    lo: Any
    hi: Any
    above: Any  # The value never reaches `lo`.
    below: Any  # The value never reaches `hi`.
    convex: Any
    concave: Any
    alpha: Any  # The absolute value is alpha-convex; inf says nothing, and -inf that it is constant.
    beta: Any  # It is beta-concave; -inf says nothing.

    @property
    def range(self) -> Interval:
        return Interval(self.lo, self.hi)

    @cached_property
    def positive(self) -> Any:
        return (self.lo > 0) | ((self.lo == 0) & self.above)

    @cached_property
    def negative(self) -> Any:
        return (self.hi < 0) | ((self.hi == 0) & self.below)

    @property
    def nonzero(self) -> Any:
        return self.positive | self.negative

    @property
    def affine(self) -> Any:
        return self.convex & self.concave

    @property
    def constant(self) -> Any:
        return self.affine & (self.alpha == -np.inf) & (self.beta == np.inf)

    @cached_property
    def settled(self) -> bool:
        return bool(np.all(self.convex | self.concave))

    def values(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def __neg__(self) -> "Facts":
        return Facts(
            self.defined,
            -self.hi,
            -self.lo,
            self.below,
            self.above,
            self.concave,
            self.convex,
            self.alpha,
            self.beta,
        )


def conclude(
    defined: Any,
    bounds: Interval,
    above: Any = False,
    below: Any = False,
    convex: Any = False,
    concave: Any = False,
    alpha: Any = np.inf,
    beta: Any = -np.inf,
    constant: Any = False,
) -> Facts:
    """Facts with all that follows from them. Nothing is claimed of a lane that may be undefined."""
    defined = np.broadcast_to(defined, np.shape(bounds.lo))
    lo = np.where(defined & (bounds.lo < np.inf), bounds.lo, -np.inf)
    hi = np.where(defined & (bounds.hi > -np.inf), bounds.hi, np.inf)
    up, down, constant = lo >= 0, hi <= 0, defined & (constant | (lo == hi))
    bowl, cap = alpha <= 1 + _SLACK, beta >= 1 - _SLACK
    convex = defined & (convex | (up & bowl) | (down & cap) | constant)
    concave = defined & (concave | (up & cap) | (down & bowl) | constant)
    alpha = np.fmin(
        np.where(defined, alpha, np.inf), np.where((convex & (up | concave)) | (down & concave), 1.0, np.inf)
    )
    beta = np.fmax(np.where(defined, beta, -np.inf), np.where((up & concave) | (down & convex), 1.0, -np.inf))
    alpha, beta = np.where(constant, -np.inf, alpha), np.where(constant, np.inf, beta)
    return Facts(defined, lo, hi, defined & above, defined & below, convex, concave, alpha, beta)


def fixed(values: np.ndarray) -> Facts:
    return conclude(np.isfinite(values), Interval(values, values))


def whole_line(size: int) -> Interval:
    return Interval(np.full(size, -np.inf), np.full(size, np.inf))


def both(u: Facts, v: Facts) -> Facts:
    """Two sets of facts about the same node."""
    lo, hi = np.maximum(u.lo, v.lo), np.minimum(u.hi, v.hi)
    above = (u.above & (u.lo == lo)) | (v.above & (v.lo == lo))
    below = (u.below & (u.hi == hi)) | (v.below & (v.hi == hi))
    curvature = (
        u.convex | v.convex,
        u.concave | v.concave,
        np.minimum(u.alpha, v.alpha),
        np.maximum(u.beta, v.beta),
    )
    return conclude(u.defined | v.defined, Interval(lo, hi), above, below, *curvature)


def choose(mask: Any, u: Facts, v: Facts) -> Facts:
    return Facts(*(np.where(mask, a, b) for a, b in zip(u.values(), v.values(), strict=True)))


def take(parts: Sequence[Facts], lanes: np.ndarray) -> Facts:
    return Facts(
        *(np.concatenate(column)[lanes] for column in zip(*(p.values() for p in parts), strict=True))
    )


def sum_exponents(same_sign: Any, alpha: Any, beta: Any) -> tuple[Any, Any]:
    """Minkowski's inequality and its reverse, given the weakest exponents among a sum's terms."""
    return np.where(same_sign & (alpha <= 1), alpha, np.inf), np.where(same_sign & (beta >= 1), beta, -np.inf)


def add(u: Facts, v: Facts) -> Facts:
    same_sign = ((u.lo >= 0) & (v.lo >= 0)) | ((u.hi <= 0) & (v.hi <= 0))
    exponents = sum_exponents(same_sign, np.maximum(u.alpha, v.alpha), np.minimum(u.beta, v.beta))
    curvature = u.convex & v.convex, u.concave & v.concave
    reach = u.above | v.above, u.below | v.below
    return conclude(
        u.defined & v.defined, u.range + v.range, *reach, *curvature, *exponents, u.constant & v.constant
    )


def product_exponents(alphas: np.ndarray, betas: np.ndarray, rows: np.ndarray, size: int) -> tuple[Any, Any]:
    """The exponents of products, where `rows` says to which product each factor belongs."""
    return _holder(alphas, rows, size), -_holder(-betas, rows, size)


def _holder(alphas: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Hölder's inequality: the degrees `1 / alpha` add, if none is positive or one outweighs the rest."""
    degree = np.bincount(rows, np.where(alphas == 0, -np.inf, 1 / alphas), size)
    rising = np.bincount(rows, alphas > 0, size)
    return np.where(
        rising == 0, -1 / np.abs(degree), np.where((rising == 1) & (degree > 0), 1 / degree, np.inf)
    )


def power_exponents(u: Facts, k: Any) -> tuple[Any, Any]:
    return np.where(k > 0, u.alpha, u.beta) / k, np.where(k > 0, u.beta, u.alpha) / k


def mul(u: Facts, v: Facts) -> Facts:
    size, bounds = len(u.lo), u.range * v.range
    alpha, beta = product_exponents(
        np.append(u.alpha, v.alpha), np.append(u.beta, v.beta), np.tile(np.arange(size), 2), size
    )
    above, below = (u.nonzero & v.nonzero & (end == 0) for end in (bounds.lo, bounds.hi))
    convex = concave = np.zeros(size, dtype=bool)
    for scale, f in ((u, v), (v, u)):
        steady, up, down = scale.constant, scale.lo >= 0, scale.hi <= 0
        convex = convex | (steady & ((up & f.convex) | (down & f.concave) | f.affine))
        concave = concave | (steady & ((up & f.concave) | (down & f.convex) | f.affine))
        above = above | (
            steady & ((scale.positive & f.above) | (scale.negative & f.below)) & (scale.lo == scale.hi)
        )
        below = below | (
            steady & ((scale.positive & f.below) | (scale.negative & f.above)) & (scale.lo == scale.hi)
        )
    return conclude(
        u.defined & v.defined, bounds, above, below, convex, concave, alpha, beta, u.constant & v.constant
    )


def power(u: Facts, exponent: Facts) -> Facts:
    k = exponent.lo
    allowed = np.where(k == np.round(k), (k >= 0) | u.nonzero, np.where(k > 0, u.lo >= 0, u.positive))
    bounds = u.range**k
    above = (u.nonzero & (bounds.lo == 0)) | ((u.lo >= 0) & (k != 0) & np.where(k > 0, u.above, u.below))
    below = (u.nonzero & (bounds.hi == 0)) | ((u.lo >= 0) & (k != 0) & np.where(k > 0, u.below, u.above))
    alpha, beta = power_exponents(u, k)
    defined = u.defined & exponent.defined & allowed
    return conclude(defined, bounds, above, below, alpha=alpha, beta=beta, constant=u.constant | (k == 0))


def absolute(u: Facts) -> Facts:
    crossing = conclude(u.defined, abs(u.range), alpha=u.alpha, beta=u.beta, constant=u.constant)
    return choose(u.lo >= 0, u, choose(u.hi <= 0, -u, crossing))


def maximum(u: Facts, v: Facts) -> Facts:
    lo, hi = np.maximum(u.lo, v.lo), np.maximum(u.hi, v.hi)
    result = conclude(
        u.defined & v.defined,
        Interval(lo, hi),
        above=(u.above & (u.lo == lo)) | (v.above & (v.lo == lo)),
        below=(u.below | (u.hi < hi)) & (v.below | (v.hi < hi)),
        convex=u.convex & v.convex,
        alpha=np.where((u.lo >= 0) & (v.lo >= 0), np.maximum(u.alpha, v.alpha), np.inf),
        beta=np.where((u.hi <= 0) & (v.hi <= 0), np.minimum(u.beta, v.beta), -np.inf),
        constant=u.constant & v.constant,
    )
    return choose(result.defined & (u.lo >= v.hi), u, choose(result.defined & (v.lo >= u.hi), v, result))


def step(u: Facts) -> Facts:
    # Open ends are not used here: a branch taken only on a face of the box could break convexity there.
    return conclude(u.defined, Interval(1.0 * (u.lo > 0), 1.0 * (u.hi > 0)), constant=u.constant)


def select(which: Facts, u: Facts, v: Facts) -> Facts:
    steady = which.constant
    either = conclude(
        which.defined & u.defined & v.defined,
        Interval(np.minimum(u.lo, v.lo), np.maximum(u.hi, v.hi)),
        u.above & v.above,
        u.below & v.below,
        steady & u.convex & v.convex,
        steady & u.concave & v.concave,
        np.where(steady, np.maximum(u.alpha, v.alpha), np.inf),
        np.where(steady, np.minimum(u.beta, v.beta), -np.inf),
        steady & u.constant & v.constant,
    )
    return choose(which.lo > 0, u, choose(which.hi < 1, v, either))


def function(name: str, u: Facts) -> Facts:
    """Any curvature that these rules miss is found from the second derivative."""
    bounds = ENCLOSURES[name](u.range)
    defined = u.defined & u.positive if name in NEEDS_POSITIVE else u.defined
    rising = name not in ("sin", "cos", "lgamma", "trigamma", "log_i0")
    reach = (rising & (u.above | (u.lo == -np.inf)), rising & (u.below | (u.hi == np.inf)))
    result = conclude(defined, bounds, *reach, constant=u.constant)
    if name == "exp":
        found = {
            "alpha": np.where(u.convex, 0.0, np.inf),
            "beta": np.where(u.concave, 0.0, -np.inf),
            "above": bounds.lo == 0,
        }
    elif name == "log":
        found = {"convex": u.alpha <= 0, "concave": u.beta >= 0}
    elif name == "log_i0":
        # It is even and convex, so it needs only a convex absolute value.
        found = {"convex": u.alpha <= 1}
    else:
        found = {"concave": u.concave & (name == "log_ndtr")}
    return both(result, conclude(defined, bounds, **found))


def learn(u: Facts, **found: Any) -> Facts:
    """Add to what is known of the lanes that are defined."""
    return both(u, conclude(u.defined, found.pop("bounds", u.range), **found))


RULES: dict[str, Callable[..., Facts]] = {
    "add": add,
    "mul": mul,
    "pow": power,
    "abs": absolute,
    "max": maximum,
    "step": step,
    "select": select,
}
