"""From a jaxpr to a graph."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering import arrays, complex_numbers, library, primitives
from jaxreg.convexity.lowering.graph import Graph, Node
from jaxreg.convexity.lowering.notation import Notation, operation
from jaxreg.convexity.lowering.parameters import is_understood, kind
from jaxreg.convexity.lowering.tensors import Complex, Tensor, Value, is_symbolic, node_of
from jaxreg.jaxprs import Scan, Traced, Walker, traced
from jaxreg.tracing import params_key

_MOST_EQUATIONS = 20_000
_MAY_WRAP = {
    *("add", "sub", "mul", "neg", "abs", "convert_element_type"),
    *("reduce_sum", "reduce_prod", "cumsum", "dot_general"),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": np.divide,
    "sqrt": np.sqrt,
    "square": np.square,
}
_COMPARISONS = {"lt": np.less, "gt": np.greater}
_FEW_ROUNDINGS = 4


class Lowering(Walker):
    """Evaluates what does not depend on the input, and builds nodes for the rest."""

    def __init__(self, graph: Graph, notation: Notation, recognising: bool = True) -> None:
        self.graph, self.notation, self._count, self._recognising = graph, notation, 0, recognising

    def constant(self, value: Any) -> Any:
        return arrays.plain(value)

    def primitive(self, eqn: Any, operands: list[Value]) -> list[Value]:
        self._count += 1
        if self._count > _MOST_EQUATIONS:
            raise GiveUp("the computation is too long to follow")
        if not eqn.outvars:
            return []
        if not any(map(is_symbolic, operands)):
            results = _evaluate(eqn, operands)
        elif not any(var.aval.size for var in eqn.outvars):
            results = [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        elif any(kind(var.aval.dtype) == "c" for var in (*eqn.invars, *eqn.outvars)):
            results = self._complex(eqn, operands)
        else:
            results = self._real(eqn, operands)
        self.notation.record(eqn, operands, results)
        return results

    def _real(self, eqn: Any, operands: list[Value]) -> list[Value]:
        known, results = self._rule(eqn, operands) if is_understood(eqn) else None, []
        for position, (var, node) in enumerate(itertools.zip_longest(eqn.outvars, known or ())):
            if node is None:
                node = self._opaque(eqn, operands, position)
            elif eqn.primitive.name in _MAY_WRAP and var.aval.dtype.kind in "iub":
                self._assume_fits(node, var.aval.dtype)
            results.append(self._inline_function(eqn, node) or _value(node, var.aval))
        return results

    def _inline_function(self, eqn: Any, node: Node) -> Tensor | None:
        """The meaning of a library function that ends here, if its code on some arguments gives this node."""
        if not self._recognising or eqn.primitive.name not in library.INLINE:
            return None
        known, guess = library.INLINE[eqn.primitive.name]
        if not (arguments := guess(self.graph, node)):
            return None
        operands = [u.data if u.is_const else Tensor(u, (u.size,)) for u in arguments]
        program = traced(known.reference, *(u.shape for u in operands))
        assumed = len(self.graph.assumed_finite)
        (result,) = Lowering(self.graph, Notation(), recognising=False).run(program, operands)
        del self.graph.assumed_finite[assumed:]
        if node_of(self.graph, result) is not node or not (meaning := known.meaning(self.graph, *arguments)):
            return None
        value = Tensor(meaning[0], eqn.outvars[0].aval.shape)
        self.notation.name(value, operation(known.title, *map(self.notation.term, operands)))
        return value

    def _complex(self, eqn: Any, operands: list[Value]) -> list[Value]:
        """Trace the rule for it on the parts that vary, and read that."""
        rule = complex_numbers.RULES.get(eqn.primitive.name)
        varying = {
            kind(var.aval.dtype) for u, var in zip(operands, eqn.invars, strict=True) if is_symbolic(u)
        }
        if rule is None or not is_understood(eqn) or not varying <= {"f", "c"}:
            raise GiveUp(f"there is no rule for the primitive '{eqn.primitive.name}' on complex numbers")
        parts, structure = jax.tree.flatten([_in_parts(operand) for operand in operands])
        tensors = [part for part in parts if isinstance(part, Tensor)]

        def in_real_terms(*traced_parts: Any) -> list[Any]:
            given = iter(traced_parts)
            leaves = [next(given) if isinstance(part, Tensor) else part for part in parts]
            return rule(eqn, *jax.tree.unflatten(structure, leaves))

        program = traced(in_real_terms, *(tensor.shape for tensor in tensors))
        found = iter(Lowering(self.graph, Notation()).run(program, tensors))
        return [
            _joined(next(found), next(found)) if v.aval.dtype.kind == "c" else next(found)
            for v in eqn.outvars
        ]

    def _opaque(self, eqn: Any, operands: list[Value], position: int) -> Node:
        """Two results are the same node only if the same things went into them, in the same order."""
        readable = [isinstance(u, Tensor) or kind(u.dtype) is not None for u in operands]
        args = [node_of(self.graph, u) for u in itertools.compress(operands, readable)]
        types = tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
        details = (params_key(eqn), types) if all(readable) else object()
        size = eqn.outvars[position].aval.size
        return self.graph.node("opaque", args, size, (eqn.primitive.name, details, position))

    def _rule(self, eqn: Any, operands: list[Value]) -> Sequence[Node | None] | None:
        name, aval, graph = eqn.primitive.name, eqn.outvars[0].aval, self.graph
        source, result = kind(eqn.invars[0].aval.dtype), kind(aval.dtype)
        if name in arrays.RULES:
            works_on_bits = name in ("reduce_or", "reduce_and") and source != "b"
            return None if works_on_bits else arrays.RULES[name](graph, eqn, *operands)
        if name == "convert_element_type":
            node = node_of(graph, operands[0])
            is_test = result == "b" and source != "b"
            return [
                primitives.RULES["ne"](graph, node, graph.const(np.zeros(aval.size))) if is_test else node
            ]
        if name == "integer_pow" and result == "f":
            return [graph.apply("pow", node_of(graph, operands[0]), eqn.params["y"])]
        if primitives.has_rule(name, aval.dtype):
            return [primitives.RULES[name](graph, *(node_of(graph, u, aval.shape) for u in operands))]
        return None

    def _assume_fits(self, node: Node, dtype: np.dtype) -> None:
        """Integer arithmetic is real arithmetic only within its type's range, where these roots exist."""
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for room in (self.graph.sub(float(most), node), self.graph.add(node, -float(least))):
            root = self.graph.apply("pow", room, 0.5)
            self.graph.assumed_finite.append(root)
            self.notation.name(Tensor(root, (root.size,)), operation(str(dtype), node))

    def call(self, eqn: Any, body: Traced, operands: list[Value]) -> list[Value]:
        terms = [self.notation.term(operand) for operand in operands]
        spelled = len(self.notation.spellings)
        title, results = self._recognize(eqn, body, operands) or (None, self.run(body, operands))
        if title or body.name in library.NAMED:
            # A node that had a spelling before the call keeps it.
            fresh = itertools.islice(
                reversed(self.notation.spellings), len(self.notation.spellings) - spelled
            )
            is_fresh = isinstance(results[-1], Tensor) and results[-1].node in fresh
            self.notation.name(results[-1], operation(title or body.name, *terms), overrule=is_fresh)
        return results

    def _recognize(self, eqn: Any, body: Traced, operands: list[Value]) -> tuple[str, list[Value]] | None:
        """The name and the results of a library function."""
        is_real = all(kind(var.aval.dtype) == "f" for var in eqn.outvars) and all(
            kind(var.aval.dtype) in ("f", "i") for var in eqn.invars
        )
        if not (self._recognising and is_real and any(map(is_symbolic, operands))):
            return None
        first, outputs = operands[0], [var.aval for var in eqn.outvars]
        is_square = isinstance(first, Tensor) and len(first.shape) == 2 and first.shape[0] == first.shape[1]
        of_a_matrix = is_square and body.name in library.OF_A_MATRIX and len(operands[-1].shape) <= 2
        for known in (library.OF_A_MATRIX if of_a_matrix else library.ELEMENTWISE).get(body.name, ()):
            if _reads_alike(body, known.reference, [u.shape for u in operands]):
                nodes = [node_of(self.graph, u, None if of_a_matrix else outputs[0].shape) for u in operands]
                if results := known.meaning(self.graph, *nodes):
                    return known.title, list(map(_value, results, outputs))
        return None

    def cond(self, eqn: Any, index: Value, branches: list[Traced], operands: list[Value]) -> list[Value]:
        if not isinstance(index, Tensor):
            return self.run(branches[int(np.clip(index, 0, len(branches) - 1))], operands)
        results = []
        for var, *cases in zip(
            eqn.outvars, *(self.run(branch, operands) for branch in branches), strict=True
        ):
            nodes = [node_of(self.graph, u, var.aval.shape) for u in (index, *cases)]
            results.append(_value(primitives.select(self.graph, *nodes), var.aval))
        return results

    def loop(self, eqn: Any, operands: list[Value]) -> list[Value]:
        return self.primitive(eqn, operands)

    def scan(self, eqn: Any, loop: Scan) -> list[Value]:
        operands = [*loop.fixed, *loop.carry, *loop.sliced]
        if (
            not loop.length
            or not any(map(is_symbolic, operands))
            or any(isinstance(u, Complex) for u in operands)
        ):
            return self.primitive(eqn, operands)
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
    results = (Lowering(graph, Notation(), recognising=False).run(program, stand_ins) for program in programs)
    ours, theirs = ([graph.spread(node_of(graph, value)) for value in values] for values in results)
    return ours == theirs


def _evaluate(eqn: Any, operands: list[Any]) -> list[Any]:
    """An equation on constants. Arithmetic keeps the digits that a narrow float would round away."""
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    typed = [
        np.asarray(u, var.aval.dtype) if isinstance(u, np.ndarray) else u
        for u, var in zip(operands, eqn.invars, strict=True)
    ]
    arithmetic = (lambda u: u ** eqn.params["y"]) if name == "integer_pow" else _ARITHMETIC.get(name)
    if not is_understood(eqn):
        return arrays.evaluate(eqn, typed)
    if name in _COMPARISONS:
        return [np.asarray(_COMPARISONS[name](*typed))]
    if name == "convert_element_type" and dtype == np.float64 and operands[0].dtype.kind != "c":
        return [operands[0].astype(np.float64)]
    if arithmetic is None or (kind(dtype) != "f" and name not in _MAY_WRAP):
        return arrays.evaluate(eqn, typed)
    rounded = np.asarray(arithmetic(*typed), dtype)
    if kind(dtype) != "f" or dtype == np.float64:
        return [rounded]
    exact = np.asarray(arithmetic(*(np.asarray(u, np.float64) for u in operands)))
    error = np.abs(exact - rounded.astype(np.float64))
    return [np.where(error <= _FEW_ROUNDINGS * float(jnp.finfo(dtype).eps) * np.abs(exact), exact, rounded)]


def _in_parts(value: Any) -> Value:
    """With constants in double precision, and a complex one as a `Complex`."""
    if is_symbolic(value) or value.dtype.kind in "iub":
        return value
    wide = np.asarray(value, np.complex128)
    return Complex(wide.real.copy(), wide.imag.copy()) if value.dtype.kind == "c" else wide.real.copy()


def _joined(real: Any, imag: Any) -> Value:
    return Complex(real, imag) if is_symbolic(real) or is_symbolic(imag) else np.asarray(real + 1j * imag)


def _value(node: Node, aval: Any) -> Value:
    return node.data.reshape(aval.shape).astype(aval.dtype) if node.is_const else Tensor(node, aval.shape)
