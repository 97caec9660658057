"""Each row's loss, slope and curvature in its prediction, by autodiff."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.losses.replay import on_rows

if TYPE_CHECKING:
    from jaxreg.losses.base import Loss

RowLoss = Callable[[Array, Array], Array]

_EDGE_ACCURACY = 1 / 64  # Of the way to where a formula overflows. Its tail begins well before that.
_MOST_HALVINGS = 100


def row_terms(
    loss: "Loss", predictions: Array, targets: Array, width: Scalar | None = None
) -> tuple[Array, ...]:
    """Values, slopes and curvatures. With a `width` the last two are secants, and `slack` follows them."""
    if namespace(predictions) is not np:
        return (_terms_with_linear_tails if loss.is_custom else _terms)(predictions, targets, loss, width)
    if width is not None and loss.slopes:
        return _two_lines(*loss.slopes, predictions - targets, width)
    terms = on_rows(_terms, predictions, targets, loss, width)
    if loss.is_custom and not np.isfinite(terms[0] @ terms[1]):
        return on_rows(_terms_with_linear_tails, predictions, targets, loss, width)
    return terms


def row_slopes(loss: "Loss", predictions: Array, targets: Array) -> Array:
    """The slopes of `row_terms` alone."""
    if namespace(predictions) is np:
        slopes = on_rows(_slopes, predictions, targets, loss)[0]
        if not loss.is_custom or np.isfinite(slopes.sum()):
            return slopes
    return row_terms(loss, predictions, targets)[1]


def row_third_derivatives(loss: "Loss", predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The slopes of the curvatures; zero where a formula overflows."""
    thirds = on_rows(_thirds, predictions, targets, loss)[0]
    return np.where(np.isfinite(thirds), thirds, 0)


def exact_terms(loss: RowLoss, predictions: Array, targets: Array) -> tuple[Array, ...]:
    """The value and two derivatives: the `g` of `X' g`, and the `h` of `X' diag(h) X`."""
    (values, slopes), (_, curvatures) = _with_slope(lambda p: _with_slope(loss, p, targets), predictions)
    return values, slopes, curvatures


def secant_terms(loss: RowLoss, predictions: Array, targets: Array, width: Scalar) -> tuple[Array, ...]:
    """The true value, the derivatives of the loss averaged over `predictions ± width`, and the slack.

    For a convex loss, the line through the value with that slope lies at most `slack` above the loss
    anywhere. So where the slopes balance, the mean slack bounds the distance to the least objective.
    """
    values = loss(predictions, targets)
    left, left_slopes = _with_slope(loss, predictions - width, targets)
    right, right_slopes = _with_slope(loss, predictions + width, targets)
    slope_change = right_slopes - left_slopes
    # The ends' slopes bracket the secant, which removes the rounding of a difference of large values.
    steepest, flattest = jnp.maximum(left_slopes, right_slopes), jnp.minimum(left_slopes, right_slopes)
    slopes = jnp.clip((right - left) / (2 * width), flattest, steepest)
    # The loss lies above the two ends' tangents, which cross this far below the chord between the ends.
    sag = 2 * width * (slopes - left_slopes) * (right_slopes - slopes)
    sag = sag / jnp.where(slope_change == 0, 1, slope_change)
    slack = jnp.clip(values - (left + right) / 2 + sag, 0, width * jnp.abs(slope_change))
    return values, slopes, slope_change / (2 * width), slack


def with_linear_tails(loss: RowLoss) -> RowLoss:
    """The loss, continued as a straight line where a naive formula overflows in a straight tail.

    `log(1 + exp(p))` and `log(cosh(r))` are infinite in floating point long after they became linear. A loss
    that is not linear where it ends, such as `exp(p)` or `-log(p)`, is left as it is.
    """

    def works(points: Array, targets: Array) -> Array:
        values, slopes = _with_slope(loss, points, targets)
        return jnp.isfinite(values) & jnp.isfinite(slopes)

    def last_good(predictions: Array, targets: Array) -> Array:
        anchor = jnp.where(works(targets, targets), targets, 0)
        anchor = jnp.where(works(predictions, targets), predictions, anchor)

        def halve(span: tuple[Any, ...]) -> tuple[Any, ...]:
            good, bad, count = span
            middle = (good + bad) / 2
            fine = works(middle, targets)
            return jnp.where(fine, middle, good), jnp.where(fine, bad, middle), count + 1

        def loose(span: tuple[Any, ...]) -> Array:
            good, bad, count = span
            is_wide = jnp.abs(bad - good) > _EDGE_ACCURACY * jnp.abs(good - anchor)
            return is_wide.any() & (count < _MOST_HALVINGS)

        edge = jax.lax.while_loop(loose, halve, (anchor, predictions, 0))[0]
        inner = edge + (anchor - edge) / 5
        slopes = [_with_slope(loss, point, targets)[1] for point in (anchor, inner, edge)]
        size = jnp.maximum(jnp.abs(slopes[0]), jnp.abs(slopes[2]))
        straight = jnp.abs(slopes[2] - slopes[1]) <= epsilon(edge) ** 0.6 * size
        # An infinity that the user wrote on purpose has a finite slope.
        overflowed = ~jnp.isfinite(_with_slope(loss, predictions, targets)[1])
        return jnp.where(straight & overflowed & (edge != anchor), inner, predictions)

    def continued(predictions: Array, targets: Array) -> Array:
        fixed = jax.lax.stop_gradient(predictions)
        base = jax.lax.stop_gradient(last_good(fixed, jax.lax.stop_gradient(targets)))
        beyond = base != fixed
        values, slopes = _with_slope(loss, jnp.where(beyond, base, predictions), targets)
        return values + jnp.where(beyond, jax.lax.stop_gradient(slopes), 0) * (predictions - base)

    return continued


def differentiable_values(loss: "Loss", predictions: Array, targets: Array) -> Array:
    """The rows' values, in a form on which `jax.grad` gives the slopes of `row_terms`."""
    fixed = jax.lax.stop_gradient(predictions)
    at = off_kinks(fixed, abs(fixed)) if loss.is_custom else fixed
    values, slopes = _with_slope(with_linear_tails(loss) if loss.is_custom else loss, at, targets)
    return values + slopes * (predictions - fixed)


def off_kinks(predictions: Array, size: Scalar) -> Array:
    """Predictions moved by a rounding error. Autodiff is wrong right on a kink, where round numbers land."""
    return predictions + (2 * epsilon(predictions) * size + float(np.finfo(predictions.dtype).tiny) ** 0.25)


def _with_slope(fn: Callable[..., Any], points: Array, *args: Array) -> tuple[Any, Any]:
    """An elementwise function's values and slopes."""
    # Forward mode: in reverse mode, a NaN in the unused branch of a `where` would reach the slope.
    return jax.jvp(lambda p: fn(p, *args), (points,), (jnp.ones_like(points),))


def _terms(predictions: Array, targets: Array, loss: RowLoss, width: Scalar | None) -> tuple[Array, ...]:
    if width is None:
        return exact_terms(loss, predictions, targets)
    return secant_terms(loss, predictions, targets, width)


def _two_lines(left: float, right: float, residuals: np.ndarray, width: float) -> tuple[Array, ...]:
    """`secant_terms` in closed form for absolute and quantile loss, whose fits then compile nothing."""
    values, steepness = np.maximum(left * residuals, right * residuals), (right - left) / (2 * width)
    slopes = np.clip(residuals * steepness + (left + right) / 2, left, right)
    return values, slopes, (abs(residuals) < width) * steepness, values - slopes * residuals


def _slopes(predictions: Array, targets: Array, loss: RowLoss) -> tuple[Array, ...]:
    return _with_slope(loss, predictions, targets)[1:]


def _thirds(predictions: Array, targets: Array, loss: RowLoss) -> tuple[Array, ...]:
    return _with_slope(lambda p: exact_terms(loss, p, targets)[2], predictions)[1:]


def _terms_with_linear_tails(
    predictions: Array, targets: Array, loss: RowLoss, width: Scalar | None
) -> tuple[Array, ...]:
    return _terms(predictions, targets, with_linear_tails(loss), width)
