"""JAX functions whose code is a numerical device, and the mathematics that each one stands for.

A call's name only says which one to try. It is replaced when its body gives the very same graph as
JAX's own function, so a user's function that merely shares the name is read as written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxreg.convexity.proof.graph import Graph, Node, rows_matrix, spell

Meaning = Callable[..., Sequence[Node] | None]


def _logaddexp(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("log", g.add(g.apply("exp", u), g.apply("exp", v)))]


def _hypot(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("pow", g.add(g.mul(u, u), g.mul(v, v)), 0.5)]


def _xlogy(g: Graph, u: Node, v: Node) -> list[Node] | None:
    # With a fixed first argument the body is already plain, and it alone knows that 0 log 0 is 0.
    return None if u.is_const else [g.mul(u, g.apply("log", v))]


def _rel_entr(g: Graph, u: Node, v: Node) -> list[Node] | None:
    if not u.is_const:
        return [g.mul(u, g.sub(g.apply("log", u), g.apply("log", v)))]
    if np.any(u.data < 0):
        return None
    own = g.const(u.data * np.log(np.where(u.data > 0, u.data, 1.0)))
    return [g.sub(own, g.mul(u, g.apply("log", v)))]


def _kl_div(g: Graph, u: Node, v: Node) -> list[Node] | None:
    relative = _rel_entr(g, u, v)
    return [g.add(relative[0], g.sub(v, u))] if relative else None


def _log_determinant(g: Graph, matrix: Node) -> Node:
    order = round(matrix.size**0.5)
    return g.take([g.node("logdets", [matrix], order)], [order - 1])


def _slogdet(g: Graph, matrix: Node) -> list[Node]:
    # The logarithm counts as defined only for a positive definite matrix, and then the sign is 1.
    g.assumed_finite.append(_log_determinant(g, matrix))
    return [g.const(1.0), _log_determinant(g, matrix)]


def _solve(g: Graph, matrix: Node, right: Node) -> list[Node] | None:
    if not (matrix.varies and right.is_const and right.size**2 == matrix.size):
        return None
    lanes = np.arange(matrix.size).reshape(right.size, right.size)
    weights = rows_matrix(np.broadcast_to(right.data, lanes.shape), lanes, matrix.size)
    return [g.linear(weights, g.node("inverse", [matrix], matrix.size))]


# Each entry is the name of a call, JAX's function, and its meaning.
ELEMENTWISE: list[tuple[str, Callable[..., Any], Meaning]] = [
    ("logaddexp", jnp.logaddexp, _logaddexp),
    ("hypot", jnp.hypot, _hypot),
    ("xlogy", special.xlogy, _xlogy),
    ("xlog1py", special.xlog1py, lambda g, u, v: _xlogy(g, u, g.add(1, v))),
    ("rel_entr", special.rel_entr, _rel_entr),
    ("rel_entr", special.kl_div, _kl_div),
    ("log_ndtr", special.log_ndtr, lambda g, u: [g.apply("log_ndtr", u)]),
    ("ndtr", special.ndtr, lambda g, u: [g.mul(0.5, g.add(1, g.apply("erf", g.mul(0.5**0.5, u))))]),
]
OF_A_MATRIX: list[tuple[str, Callable[..., Any], Meaning]] = [
    ("slogdet", lambda m: tuple(jnp.linalg.slogdet(m)), _slogdet),
    ("det", jnp.linalg.det, lambda g, m: [g.apply("exp", _log_determinant(g, m))]),
    ("solve", jnp.linalg.solve, _solve),
    ("inv", jnp.linalg.inv, lambda g, m: [g.node("inverse", [m], m.size)]),
]
# Calls that are read as written, but that a report is clearer for naming.
NAMED = ("softplus", "log_sigmoid", "logsumexp_impl", "log_softmax", "norm", "relu", "var", "std")


def named(node: Node, name: str, operands: Sequence[Node]) -> Node:
    """Spell a call's result by the call's name."""
    node.spelling = None if all(u.index < node.index for u in operands) else node.spelling
    return spell(node, f"{name}({', '.join('{}' for _ in operands)})", *operands)
