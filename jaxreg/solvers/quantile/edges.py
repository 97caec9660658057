"""The last steps to a vertex of a sum of kinks, which the interior point method cannot take in float32.

Its normal equations lose a direction once the other rows are pinned, and it then stops on an edge.
"""

from jaxreg.backend import Array, epsilon, namespace, while_loop
from jaxreg.linalg.dense import least_norm_where

_MOST_EDGES = 8


def down_edges(
    normals: Array, targets: Array, left: Array, point: Array, on_kink: Array, going: Array
) -> tuple[Array, Array, Array]:
    """Walk downhill along the kinks that hold, taking on each one that is met.

    The objective is that of `InteriorMethod` without an l2 term. Returns the point, its kinks, and whether
    it moved.
    """
    xp = namespace(point)
    lengths = xp.linalg.norm(normals, axis=0)
    rows, noise = (
        normals.T / (lengths + (lengths == 0))[:, None],
        30 * epsilon(point) * xp.linalg.norm(lengths),
    )

    def walk(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        point, on_kink, _, count = carry
        residuals = point @ normals - targets
        slope = normals @ ((left + (residuals > 0)) * ~on_kink)
        direction = least_norm_where(rows, rows @ slope, on_kink) - slope
        rates = direction @ normals
        stops = xp.where(~on_kink & (residuals * rates < 0), -residuals / (rates + (rates == 0)), xp.inf)
        moves = (xp.linalg.norm(direction) > noise) & xp.isfinite(stops.min())
        met = moves & (xp.arange(len(stops)) == stops.argmin())
        return point + xp.where(moves, stops.min(), 0) * direction, on_kink | met, moves, count + moves

    first = point, on_kink, going, xp.asarray(0)
    point, on_kink, _, count = while_loop(lambda carry: carry[2] & (carry[3] < _MOST_EDGES), walk, first)
    return point, on_kink, count > 0
