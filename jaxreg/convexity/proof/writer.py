"""Nodes as formulas in the user's own names. Nothing is left out: a long part gets a name of its own."""

import itertools

import numpy as np

from jaxreg.convexity.lowering.graph import Node, source_of
from jaxreg.convexity.lowering.notation import (
    ATOM,
    PRODUCT,
    SUM,
    Constant,
    Expression,
    Notation,
    Term,
    number,
    operation,
    suffixed,
)
from jaxreg.convexity.names import Names

_WIDTH = 80
_MOST_SHOWN = 4  # Entries of a vector without a name.
_MOST_ENTRIES = 10**6  # Of a matrix that is made dense to see whether it has a name.
_CALLS = {"inverse": "inv", "factor": "cholesky", "select": "where"}


class Writer:
    def __init__(self, notation: Notation, names: Names) -> None:
        self._spellings, self._names = notation.spellings, names
        self._arrays = {name: np.asarray(value) for name, value in names.data.items()}
        self._texts: dict[Term, tuple[str, int]] = {}
        self._expressions: dict[Term, Expression] = {}
        self._abbreviations: dict[str, str] = {}
        self._new: list[str] = []

    def text(self, term: Term) -> str:
        pending = [term]
        while pending:
            current = pending[-1]
            if current not in self._expressions:
                self._expressions[current] = self._expression(current)
            expression = self._expressions[current]
            if missing := [part for part in expression.operands if part not in self._texts]:
                pending += missing[::-1]
            elif pending.pop() not in self._texts:
                self._texts[current] = self._filled(expression)
        return self._texts[term][0]

    def definitions(self) -> list[str]:
        """The abbreviations that were made since this was last asked."""
        new, self._new = self._new, []
        return new

    def whole(self, sentence: str) -> str:
        """A sentence with the abbreviations that it needs."""
        new = self.definitions()
        return f"{sentence}, where {'; '.join(new)}" if new else sentence

    def _filled(self, expression: Expression) -> tuple[str, int]:
        parts = [self._texts[operand] for operand in expression.operands]
        if expression.template == "{}":
            return parts[0]
        for k in sorted(range(len(parts)), key=lambda k: -len(parts[k][0])):
            is_long = len(expression.template) + sum(len(text) for text, _ in parts) > _WIDTH
            if is_long and len(parts[k][0]) > _WIDTH // 4:
                parts[k] = self._abbreviated(parts[k][0]), ATOM
        needs = itertools.chain(expression.needs, itertools.repeat(0))
        texts = [
            text if binds >= need else f"({text})" for (text, binds), need in zip(parts, needs, strict=False)
        ]
        return expression.template.format(*texts).replace("+ -", "- "), expression.binds

    def _abbreviated(self, text: str) -> str:
        if text not in self._abbreviations:
            self._abbreviations[text] = f"u{len(self._abbreviations) + 1}"
            self._new.append(f"{self._abbreviations[text]} = {text}")
        return self._abbreviations[text]

    def _expression(self, term: Term) -> Expression:
        if isinstance(term, Expression):
            return term
        if isinstance(term, Constant):
            return self._constant(term)
        if term in self._spellings and not term.is_const:
            return Expression("{}", (self._spellings[term][0],))
        return self._unspelled(term)

    def _constant(self, constant: Constant) -> Expression:
        value = constant.value
        if plain := self._in_own_names(value):
            return plain
        if constant.origin and self._is_in_own_names(constant, depth=_MOST_SHOWN):
            return constant.origin
        if value.size <= _MOST_SHOWN:
            return Expression(f"[{', '.join(f'{entry:.6g}' for entry in value.ravel().tolist())}]")
        letter = "A" if np.squeeze(value).ndim > 1 else "c" if value.dtype.kind in "fc" else "k"
        numbered = (f"{letter}{count if count > 1 else ''}" for count in itertools.count(1))
        name = next(name for name in numbered if name not in (*self._arrays, self._names.variable))
        self._arrays[name] = value
        return Expression(name)

    def _in_own_names(self, value: np.ndarray) -> Expression | None:
        """One number, or an array that has a name, perhaps transposed."""
        if value.size and np.array_equal(value, np.broadcast_to(value.flat[0], value.shape), equal_nan=True):
            return _number(value.flat[0].item())
        for suffix, array in (("", np.squeeze(value)), (".T", np.squeeze(value).T)):
            for name, own in self._arrays.items():
                if own.size == array.size and np.array_equal(np.squeeze(own), array):
                    return Expression(name.replace("{", "{{").replace("}", "}}") + suffix)
        return None

    def _is_in_own_names(self, term: Term, depth: int) -> bool:
        """Whether a constant comes from the user's arrays in a few steps."""
        if isinstance(term, Constant):
            if self._in_own_names(term.value):
                return True
            return term.origin is not None and self._is_in_own_names(term.origin, depth - 1)
        operands = term.operands if isinstance(term, Expression) and depth > 0 else ()
        return bool(operands) and all(self._is_in_own_names(operand, depth) for operand in operands)

    def _unspelled(self, node: Node) -> Expression:
        """A node that the prover made, or one from inside a primitive."""
        match node.op:
            case "input":
                return Expression(self._names.variable)
            case "const":
                return self._constant(Constant(node.data))
            case "take":
                return self._taken(node)
            case "linear" if (
                node.size == 1 and node.data.nnz == node.args[0].size and np.all(node.data.data == 1)
            ):
                return operation("sum", *node.args)
            case "linear":
                if node.data.shape[0] * node.data.shape[1] > _MOST_ENTRIES:
                    return Expression("linear({})", node.args)
                return operation("matmul", Constant(node.data.toarray()), *node.args)
            case "mul" if node.is_linear and np.all(node.args[0].data == -1):
                return operation("neg", node.args[1])
            case "step":
                return operation("gt", node.args[0], number(0))
            case "spectrum":
                return operation(node.data[0], *node.args)
            case "top" if node.data[0] == "sorted" and node.data[2] == 1:
                return Expression("max({})", node.args)
            case "top":
                return Expression(f"cumsum(descending({node.data[0]}({{}})))", node.args)
            case "whiten":
                return Expression("solve(cholesky({}), {})", node.args)
            case "opaque":
                return operation(node.data[0], *node.args)
        return operation(_CALLS.get(node.op, node.op), *node.args)

    def _taken(self, node: Node) -> Expression:
        if len(node.args) > 1:
            joined = operation("concatenate", *node.args)
            is_whole = np.array_equal(node.data, np.arange(sum(arg.size for arg in node.args)))
            return joined if is_whole else suffixed(joined, "[{}]", Constant(node.data))
        source, lanes = source_of(node)
        if source.op == "input":
            # The variables are not the user's to know of: find the leaf that holds these.
            for leaf, (term, shape) in itertools.islice(self._spellings.items(), len(self._names.leaves)):
                own = source_of(leaf)
                if own[0] is source and np.isin(lanes, own[1]).all():
                    order = np.argsort(own[1], kind="stable")
                    return _indexed(term, shape, order[np.searchsorted(own[1][order], lanes)])
        return _indexed(source, self._spellings.get(source, (None, (source.size,)))[1], lanes)


def _number(value: complex) -> Expression:
    text = f"{value + 0:.6g}".removeprefix("0+")
    if isinstance(value, complex) and value.real:
        return Expression(text, binds=SUM)
    return Expression(text, binds=PRODUCT if text.startswith("-") else ATOM)


def _indexed(term: Term, shape: tuple[int, ...], lanes: np.ndarray) -> Expression:
    """These entries of an array. To repeat them, as broadcasting does, needs no notation."""
    lanes = lanes[np.sort(np.unique(lanes, return_index=True)[1])]
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if np.array_equal(lanes, whole.ravel()):
        return Expression("{}", (term,))
    if np.array_equal(lanes, whole.T.ravel()):
        return suffixed(term, ".T")
    if len(lanes) == 1:
        return suffixed(term, str([int(k) for k in np.unravel_index(lanes[0], shape)]))
    flat = term if len(shape) == 1 else suffixed(term, ".ravel()")
    if np.all(np.diff(lanes) == 1):
        return suffixed(flat, f"[{lanes[0]}:{lanes[-1] + 1}]")
    return suffixed(flat, "[{}]", Constant(lanes))
