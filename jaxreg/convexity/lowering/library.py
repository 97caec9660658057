"""JAX functions whose code is a numerical device, and the mathematics that each one stands for.

A call's name only says which one to try. It is replaced when its body gives the very same graph as
JAX's own function, so a user's function that merely shares the name is read as written.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special

from jaxreg.convexity.lowering.graph import Graph, Node, below
from jaxreg.convexity.lowering.linear_algebra import (
    exponential,
    inverse,
    log_determinant,
    solve,
    solve_rows,
    trace,
)

Meaning = Callable[..., Sequence[Node] | None]


def _logaddexp(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("log", g.add(g.apply("exp", u), g.apply("exp", v)))]


def _hypot(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.apply("pow", g.add(g.mul(u, u), g.mul(v, v)), 0.5)]


def _xlogy(g: Graph, u: Node, v: Node) -> list[Node] | None:
    # With a fixed first argument the body is already plain, and it alone knows that 0 log 0 is 0.
    return None if u.is_const else [g.by_continuity(g.mul(u, g.apply("log", v)))]


def _rel_entr(g: Graph, u: Node, v: Node) -> list[Node] | None:
    if not u.is_const:
        return [g.by_continuity(g.mul(u, g.sub(g.apply("log", u), g.apply("log", v))))]
    if np.any(u.data < 0):
        return None
    own = g.const(u.data * np.log(np.where(u.data > 0, u.data, 1.0)))
    return [g.sub(own, g.by_continuity(g.mul(u, g.apply("log", v))))]


def _kl_div(g: Graph, u: Node, v: Node) -> list[Node] | None:
    relative = _rel_entr(g, u, v)
    return [g.add(relative[0], g.sub(v, u))] if relative else None


def _betaln(g: Graph, u: Node, v: Node) -> list[Node]:
    return [g.sub(g.add(g.apply("lgamma", u), g.apply("lgamma", v)), g.apply("lgamma", g.add(u, v)))]


def _ndtr(g: Graph, u: Node) -> list[Node]:
    return [g.mul(0.5, g.add(1, g.apply("erf", g.mul(0.5**0.5, u))))]


def _i0(g: Graph, u: Node) -> list[Node]:
    return [g.apply("exp", g.apply("log_i0", u))]


def _gamma(g: Graph, u: Node) -> list[Node]:
    return [g.apply("exp", g.apply("lgamma", u))]


def _logit(g: Graph, u: Node) -> list[Node]:
    return [g.sub(g.apply("log", u), g.apply("log", g.sub(1, u)))]


def _gammasgn(g: Graph, u: Node) -> list[Node]:
    # The logarithm counts as defined only for a positive argument, and then the sign is 1.
    g.assumed_finite.append(g.apply("lgamma", u))
    return [g.const(np.ones(u.size))]


def _slogdet(g: Graph, matrix: Node) -> list[Node]:
    # Likewise, for a positive definite matrix.
    g.assumed_finite.append(log_determinant(g, matrix))
    return [g.const(1.0), log_determinant(g, matrix)]


def _det(g: Graph, matrix: Node) -> list[Node]:
    return [g.by_continuity(g.apply("exp", log_determinant(g, matrix)))]


def _arguments_of_betaln(g: Graph, node: Node) -> Sequence[Node]:
    """It chooses its method by the larger of them."""
    is_choice = node.op == "select" and "lgamma" in g.ops
    parts = below(node.args[:1], lambda part: part.op != "max") if is_choice else []
    return next((part.args for part in parts if part.op == "max"), ())


def _argument_of_ndtr(g: Graph, node: Node) -> Sequence[Node]:
    """Near zero it is half of `1 + erf(u / sqrt(2))`."""
    choice = node.args[-1] if node.op == "mul" else node
    near = choice.args[1] if choice.op == "select" else choice
    if near.op != "add" or near.args[1].op != "erf":
        return ()
    scaled = near.args[1].args[0]
    is_scaled = scaled.op == "mul" and scaled.is_linear
    return [g.mul(g.const(np.sign(scaled.args[0].data)), scaled.args[1])] if is_scaled else ()


class Known(NamedTuple):
    """What a report calls it, JAX's function, and its meaning."""

    title: str
    reference: Callable[..., Any]
    meaning: Meaning


# Each is under the name of its call, which may differ between versions of JAX.
ELEMENTWISE: dict[str, list[Known]] = {
    "logaddexp": [Known("logaddexp", jnp.logaddexp, _logaddexp)],
    "hypot": [Known("hypot", jnp.hypot, _hypot)],
    "xlogy": [Known("xlogy", special.xlogy, _xlogy)],
    "xlog1py": [Known("xlog1py", special.xlog1py, lambda g, u, v: _xlogy(g, u, g.add(1, v)))],
    "rel_entr": [Known("rel_entr", special.rel_entr, _rel_entr), Known("kl_div", special.kl_div, _kl_div)],
    "log_ndtr": [Known("log_ndtr", special.log_ndtr, lambda g, u: [g.apply("log_ndtr", u)])],
    "ndtr": [Known("ndtr", special.ndtr, _ndtr)],
    "logit": [Known("logit", special.logit, _logit)],
    "betaln": [Known("betaln", special.betaln, _betaln)],
    "gammasgn": [Known("gammasgn", special.gammasgn, _gammasgn)],
    "gamma_real": [Known("gamma", special.gamma, _gamma)],
    "i0": [Known("i0", jnp.i0, _i0)],
    "i0_impl": [Known("i0", special.i0, _i0)],
}
OF_A_MATRIX: dict[str, list[Known]] = {
    "slogdet": [Known("logdet", lambda m: tuple(jnp.linalg.slogdet(m)), _slogdet)],
    "det": [Known("det", jnp.linalg.det, _det)],
    "solve": [
        Known("solve", jnp.linalg.solve, lambda g, m, right: [solve(g, m, right)]),
        Known(
            "solve_each",
            jax.vmap(jnp.linalg.solve, (None, 0)),
            lambda g, m, rows: [solve_rows(g, m, rows)],
        ),
    ],
    "inv": [Known("inv", jnp.linalg.inv, lambda g, m: [inverse(g, m)])],
    "trace": [Known("trace", jnp.trace, lambda g, m: [trace(g, m)])],
    "expm": [Known("expm", linalg.expm, lambda g, m: [exponential(g, m)])],
}
# JAX 0.10 writes these without a call. Each is under its last primitive, with a guess at its arguments.
INLINE: dict[str, tuple[Known, Callable[[Graph, Node], Sequence[Node]]]] = {
    "select_n": (ELEMENTWISE["betaln"][0], _arguments_of_betaln),
    "mul": (ELEMENTWISE["ndtr"][0], _argument_of_ndtr),
}
# Calls that are read as written, but that a report is clearer for naming.
NAMED = ("softplus", "log_sigmoid", "relu", "diag", "diagonal", "eigvalsh", "cholesky", "clip", "pad")
