"""From a jaxpr to a graph."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.proof import arrays, library, primitives
from jaxreg.convexity.proof.arrays import Tensor, Value, node_of
from jaxreg.convexity.proof.graph import Graph, Node, spell
from jaxreg.jaxprs import Scan, Traced, Walker, traced

_MOST_EQUATIONS = 20_000
_MAY_WRAP = {
    *("add", "sub", "mul", "neg", "abs", "convert_element_type"),
    *("reduce_sum", "reduce_prod", "cumsum", "dot_general"),
}
_IN_NUMPY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "lt": np.less,
    "gt": np.greater,
}


class Lowering(Walker):
    """Evaluates what does not depend on the input, and builds nodes for the rest."""

    def __init__(self, graph: Graph, recognising: bool = True) -> None:
        self.graph, self._count, self._recognising = graph, 0, recognising

    def constant(self, value: Any) -> Any:
        return arrays.plain(value)

    def primitive(self, eqn: Any, operands: list[Value]) -> list[Value]:
        self._count += 1
        if self._count > _MOST_EQUATIONS:
            raise GiveUp("the computation is too long to follow")
        name, outputs = eqn.primitive.name, [var.aval for var in eqn.outvars]
        if not outputs:
            return []
        if not any(isinstance(u, Tensor) for u in operands):
            return self._evaluate(eqn, operands)
        known = (
            self._rule(eqn, operands) if all(_is_real(v.aval) for v in (*eqn.invars, *eqn.outvars)) else None
        )
        results = []
        for position, (aval, node) in enumerate(itertools.zip_longest(outputs, known or ())):
            if node is None:
                node = self._opaque(eqn, operands, position)
            elif name in _MAY_WRAP and aval.dtype.kind in "iub":
                _assume_fits(self.graph, node, aval.dtype)
            results.append(_value(node, aval))
        return results

    def _opaque(self, eqn: Any, operands: list[Value], position: int) -> Node:
        """Two results are the same node only if the same things went into them, in the same order."""
        readable = [isinstance(u, Tensor) or (isinstance(u, np.ndarray) and _is_real(u)) for u in operands]
        args = [node_of(self.graph, u) for u in itertools.compress(operands, readable)]
        details = str((eqn.params, [v.aval.shape for v in eqn.invars])) if all(readable) else object()
        size = eqn.outvars[position].aval.size
        return self.graph.node("opaque", args, size, (eqn.primitive.name, details, position))

    def _evaluate(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        if name in _IN_NUMPY:
            return [np.asarray(_IN_NUMPY[name](*operands), dtype=aval.dtype)]
        if name == "convert_element_type" and aval.dtype == np.float64 and _is_real(operands[0]):
            return [operands[0].astype(np.float64)]
        typed = [
            np.asarray(u, v.aval.dtype) if isinstance(u, np.ndarray) else u
            for u, v in zip(operands, eqn.invars, strict=True)
        ]
        return arrays.evaluate(eqn, typed)

    def _rule(self, eqn: Any, operands: list[Value]) -> Sequence[Node | None] | None:
        name, aval, graph = eqn.primitive.name, eqn.outvars[0].aval, self.graph
        source = eqn.invars[0].aval.dtype
        if name == "convert_element_type":
            if aval.dtype == bool and source != np.bool_:
                return [
                    primitives.elementwise(graph, "ne", operands[0].node, graph.const(np.zeros(aval.size)))
                ]
            # A cast to an integer, or to a float of a few bits, is a staircase and no mere rounding.
            is_fine = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize > 1
            return [operands[0].node] if is_fine or {source.kind, aval.dtype.kind} <= set("iub") else None
        if name == "integer_pow":
            return (
                [graph.apply("pow", operands[0].node, eqn.params["y"])]
                if aval.dtype.kind not in "iu"
                else None
            )
        if name in arrays.RULES:
            works_on_bits = name in ("reduce_or", "reduce_and") and source != np.bool_
            return None if works_on_bits else arrays.RULES[name](graph, eqn, *operands)
        if primitives.has_rule(name, aval.dtype):
            return [primitives.elementwise(graph, name, *(node_of(graph, u, aval.shape) for u in operands))]
        return None

    def call(self, eqn: Any, body: Traced, operands: list[Value]) -> list[Value]:
        name = body.name
        if self._recognising and any(isinstance(u, Tensor) for u in operands):
            meaning = self._recognise(eqn, body, operands)
            if meaning is not None:
                return meaning
        results = self.run(body, operands)
        varying = [u.node for u in operands if isinstance(u, Tensor)]
        if name in library.NAMED and len(varying) == 1 and isinstance(results[0], Tensor):
            library.named(results[0].node, name.removesuffix("_impl"), varying)
        return results

    def _recognise(self, eqn: Any, body: Traced, operands: list[Value]) -> list[Value] | None:
        outputs, first = [var.aval for var in eqn.outvars], operands[0]
        is_square = isinstance(first, Tensor) and len(first.shape) == 2 and len(set(first.shape)) == 1
        for table in (library.ELEMENTWISE, *([library.OF_A_MATRIX] if is_square else [])):
            for name, reference, meaning in table:
                if name == body.name and _reads_alike(body, reference, [u.shape for u in operands]):
                    shape = outputs[0].shape if table is library.ELEMENTWISE else None
                    nodes = [node_of(self.graph, u, shape) for u in operands]
                    if results := meaning(self.graph, *nodes):
                        library.named(results[-1], name, nodes)
                        return [_value(node, aval) for node, aval in zip(results, outputs, strict=True)]
        return None

    def cond(self, eqn: Any, index: Value, branches: list[Traced], operands: list[Value]) -> list[Value]:
        if not isinstance(index, Tensor):
            return self.run(branches[int(np.clip(index, 0, len(branches) - 1))], operands)
        results = []
        for var, *cases in zip(
            eqn.outvars, *(self.run(branch, operands) for branch in branches), strict=True
        ):
            nodes = [node_of(self.graph, u, var.aval.shape) for u in (index, *cases)]
            results.append(_value(primitives.elementwise(self.graph, "select_n", *nodes), var.aval))
        return results

    def loop(self, eqn: Any, operands: list[Value]) -> list[Value]:
        return self.primitive(eqn, operands)

    def scan(self, eqn: Any, loop: Scan) -> list[Value]:
        if not loop.length or not any(
            isinstance(u, Tensor) for u in (*loop.fixed, *loop.carry, *loop.sliced)
        ):
            return self.primitive(eqn, [*loop.fixed, *loop.carry, *loop.sliced])
        carry, rows = loop.carry, {}
        for i in range(loop.length)[:: -1 if loop.reverse else 1]:
            slices = [
                Tensor(self.graph.take([u.node], u.lanes[i]), u.shape[1:])
                if isinstance(u, Tensor)
                else arrays.plain(u[i])
                for u in loop.sliced
            ]
            results = self.run(loop.body, [*loop.fixed, *carry, *slices])
            carry, rows[i] = results[: len(carry)], results[len(carry) :]
        stacked = []
        for k, var in enumerate(eqn.outvars[len(carry) :]):
            parts = [node_of(self.graph, rows[i][k]) for i in range(loop.length)]
            stacked.append(_value(self.graph.take(parts, np.arange(var.aval.size)), var.aval))
        return [*carry, *stacked]


def _reads_alike(body: Traced, reference: Callable[..., Any], shapes: list[tuple[int, ...]]) -> bool:
    """Compare on stand-ins, so that neither reading leaves a trace in the real graph."""
    try:
        programs = body, traced(reference, *shapes)
    except (TypeError, ValueError):
        return False
    graph = Graph()
    stand_ins = [
        Tensor(graph.node("input", (), math.prod(shape), k), shape) for k, shape in enumerate(shapes)
    ]
    results = (Lowering(graph, recognising=False).run(program, stand_ins) for program in programs)
    ours, theirs = ([graph.spread(node_of(graph, value)) for value in values] for values in results)
    return ours == theirs


def _assume_fits(graph: Graph, node: Node, dtype: np.dtype) -> None:
    """Integer arithmetic is real arithmetic only within its type's range, where these roots are defined."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for room in (graph.sub(float(most), node), graph.add(node, -float(least))):
        graph.assumed_finite.append(spell(graph.apply("pow", room, 0.5), f"{dtype}({{}})", node))


def _is_real(aval: Any) -> bool:
    return any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _value(node: Node, aval: Any) -> Value:
    return node.data.reshape(aval.shape).astype(aval.dtype) if node.is_const else Tensor(node, aval.shape)
