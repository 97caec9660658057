"""JAX functions whose code is a numerical device, and the mathematics that each one stands for.

A call's name only says which one to try. It is replaced when its body gives the very same graph as
JAX's own function, so a user's function that merely shares the name is read as written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.proof.graph import Graph, Node, rows_matrix, spell

Meaning = Callable[..., Sequence[Node] | None]


def _logaddexp(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("log", g.add(g.apply("exp", u), g.apply("exp", v)))]


def _hypot(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("pow", g.add(g.mul(u, u), g.mul(v, v)), 0.5)]


def _xlogy(g: Graph, u: Node, v: Node) -> list[Node] | None:
    # With a fixed first argument the body is already plain, and it alone knows that 0 log 0 is 0.
    return None if u.is_const else [g.mul(u, g.apply("log", v))]


def log_determinant(g: Graph, matrix: Node) -> Node:
    order = round(matrix.size**0.5)
    return g.take([g.node("logdets", [matrix], order)], [order - 1])


def _slogdet(g: Graph, matrix: Node) -> list[Node]:
    # The logarithm counts as defined only for a positive definite matrix, and then the sign is 1.
    g.assumed_finite.append(log_determinant(g, matrix))
    return [g.const(1.0), log_determinant(g, matrix)]


def _solve(g: Graph, matrix: Node, right: Node) -> list[Node] | None:
    if not (matrix.varies and right.is_const and right.size**2 == matrix.size):
        return None
    lanes = np.arange(matrix.size).reshape(right.size, right.size)
    weights = rows_matrix(np.broadcast_to(right.data, lanes.shape), lanes, matrix.size)
    return [g.linear(weights, g.node("inverse", [matrix], matrix.size))]


def _special(name: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        import jax.scipy.special

        return getattr(jax.scipy.special, name)(*operands)

    return function


ELEMENTWISE: dict[str, tuple[Callable[..., Any], int, Meaning]] = {
    "logaddexp": (jnp.logaddexp, 2, _logaddexp),
    "hypot": (jnp.hypot, 2, _hypot),
    "xlogy": (_special("xlogy"), 2, _xlogy),
    "xlog1py": (_special("xlog1py"), 2, lambda g, u, v: _xlogy(g, u, g.add(1, v))),
    "log_ndtr": (_special("log_ndtr"), 1, lambda g, u: [g.apply("log_ndtr", u)]),
}
OF_A_MATRIX: dict[str, tuple[Callable[..., Any], int, Meaning]] = {
    "slogdet": (lambda m: tuple(jnp.linalg.slogdet(m)), 1, _slogdet),
    "det": (jnp.linalg.det, 1, lambda g, m: [g.apply("exp", log_determinant(g, m))]),
    "solve": (jnp.linalg.solve, 2, _solve),
    "inv": (jnp.linalg.inv, 1, lambda g, m: [g.node("inverse", [m], m.size)]),
}
# Calls that are read as written, but that a report is clearer for naming.
NAMED = ("softplus", "log_sigmoid", "logsumexp_impl", "log_softmax", "norm", "relu", "var", "std")


def named(node: Node, name: str, operands: Sequence[Node]) -> Node:
    """Spell a call's result by the call's name."""
    node.spelling = None if all(u.index < node.index for u in operands) else node.spelling
    return spell(node, f"{name}({', '.join('{}' for _ in operands)})", *operands)
