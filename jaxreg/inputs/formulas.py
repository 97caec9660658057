"""Parse a formula with formulaic, and refuse one that would silently mean something other than it says."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jaxreg.inputs import expressions, smooths
from jaxreg.inputs.absorbed import has_bar
from jaxreg.inputs.design import Factor
from jaxreg.inputs.quoting import Placeholders

MAX_TERMS = 20_000
_COLUMN_ONE = "`1`"  # formulaic cannot tell a column named 1 from the intercept.


class Formula(NamedTuple):
    text: str
    target: Factor
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool
    nests: tuple[tuple[Factor, ...], ...]
    """The left side of each `/`, which means nesting and so must hold a category."""
    offsets: tuple[str, ...] = ()
    """The terms `offset(...)`, which have no coefficient and so are not among `terms`."""
    other_targets: tuple[Factor, ...] = ()
    """After `target`, in `time + event ~ age`."""
    sides: tuple["Formula", ...] = ()
    """Where each predictor has a formula, those. `terms` are then any predictor's."""

    @property
    def targets(self) -> tuple[Factor, ...]:
        return self.target, *self.other_targets

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that the right side reads."""
        of_terms = [name for term in self.terms for factor in term for name in factor.inputs]
        of_offsets = [name for term in self.offsets for name in expressions.inputs(term)]
        return tuple(dict.fromkeys(of_terms + of_offsets))


@lru_cache(128)
def parse(text: str, available: Sequence[str]) -> Formula:
    """The formula's terms, in order of degree. `.` stands for the `available` columns less the target's."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if has_bar(text):
        raise ValueError(
            f"Only jaxreg.fit absorbs the factors after the bar in {text!r}, and only for one predictor. "
            "Here, write them as terms, as in C(firm)."
        )
    parser = DefaultFormulaParser(feature_flags={"twosided"})
    context: dict[str, Any] = {"__formulaic_variables_available__": list(map(_disguised, available))}
    try:
        tokens = _tokens(parser, text, context)
        tree = parser.get_ast_from_tokens(tokens, context=context)
        if _symbol(tree) != "~" or len(tree.args) != 2:
            raise ValueError(f"A formula has the form 'y ~ a + b', but this is {text!r}.")
        walk = _Walk(text, context)
        left = walk.terms(tree.args[0])
        if len(left) != 1 or len(left[0]) != 1:
            walk.refuse("its left side must be one target", "a + b")
        context["__formulaic_variables_used_lhs__"] = list(map(_disguised, left[0][0].inputs))
        right = walk.terms(tree.args[1], outermost=True)
    except RecursionError:
        raise ValueError(
            f"The formula {text[:40]}... is nested too deeply. Add its long terms to the frame instead."
        ) from None
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"Cannot read the formula {text!r}: {_diagnosis(text, error)}") from error
    (target,), terms = left[0], sorted(smooths.with_by([*filter(None, right)]), key=len)
    if any(target in term for term in terms):
        raise ValueError(f"The formula {text!r} has its target {target.name!r} on both sides.")
    offsets = [term for term in terms if any(map(_is_offset, term))]
    if _is_offset(target) or any(len(term) > 1 for term in offsets):
        raise ValueError(
            f"In the formula {text!r}, offset(...) must be a term of its own on the right side, as in "
            "y ~ x + offset(log(t))."
        )
    fitted = tuple(term for term in terms if term not in offsets)
    return Formula(text, target, fitted, () in right, tuple(walk.nests), tuple(f.name for (f,) in offsets))


def _diagnosis(text: str, error: Exception) -> str:
    """The parser's complaint, and what the user may have meant."""
    reason = f"{error.msg}." if isinstance(error, SyntaxError) else str(error).splitlines()[0]
    if re.search(r"\([^()]*\|[^()]*\)", text) and "`|`" in reason:
        return f"{reason} Write lme4's (1 | g) as re(g), and its (0 + x | g) as re(g):x."
    if re.search(r"\bre\([^()]*:", text):
        return f"{reason} {smooths.NESTING}"
    if "as.factor(" in text:
        return f"{reason} For a category, write C(column)."
    return (
        f"{reason} Put arithmetic in I(...), and a column name with spaces or symbols in backticks, "
        "as in `fixed acidity`."
    )


def _is_offset(factor: Factor) -> bool:
    return factor.is_expression and expressions.is_offset(factor.name)


def _tokens(parser: Any, text: str, context: dict[str, Any]) -> list[Any]:
    """formulaic's tokens, with each name and label as the user wrote it."""
    placeholders = Placeholders(text)
    tokens = list(parser.get_tokens_from_formula(placeholders.text, context=context))
    for token in tokens:
        if token.kind is token.Kind.NAME:
            token.token = _disguised(placeholders.name(token.token))
        else:
            token.token = placeholders.restored(token.token)
    return tokens


def _disguised(name: str) -> str:
    return _COLUMN_ONE if name == "1" else name


def refuse_division(formula: Formula, categorical: Sequence[str]) -> None:
    """Refuse `a/b` where `a` is a number."""
    for factors in formula.nests:
        if not any(factor.name in categorical for factor in factors):
            _Walk(formula.text, {}).refuse(
                f"'/' nests terms within a category, and does not divide {factors[0].name!r}", "a/b"
            )


class _Walk:
    """Checks each operator against the terms on its two sides."""

    def __init__(self, text: str, context: dict[str, Any]) -> None:
        self.text, self.context = text, context
        self.nests: list[tuple[Factor, ...]] = []

    def terms(self, node: Any, outermost: bool = False) -> list[tuple[Factor, ...]]:
        return [_factors(term) for term in self._expanded(node, outermost)]

    def refuse(self, reason: str, example: str) -> None:
        raise ValueError(
            f"The formula {self.text!r} may not mean what it says: {reason}. "
            f"For arithmetic, use I(...), as in I({example})."
        )

    def _expanded(self, node: Any, outermost: bool = False) -> Any:
        """Only in the `outermost` sum of the right side does a 1 stand for the intercept."""
        # A long sum is a deep tree, so follow its left edge in a loop.
        spine = []
        while len(getattr(node, "args", ())) == 2:
            spine.append(node)
            node = node.args[0]
        if getattr(node, "args", None):
            terms = self._applied(node, outermost, self._expanded(node.args[0]))
        else:
            terms = node.to_terms(context=self.context)
        for parent in reversed(spine):
            terms = self._applied(parent, outermost, terms, self._expanded(parent.args[1]))
        return terms

    def _applied(self, node: Any, outermost: bool, *sides: Any) -> Any:
        symbol, left, right = _symbol(node), list(sides[0]) if len(sides) == 2 else [], list(sides[-1])
        numbers = [str(term) for term in left[:1] + right if not _factors(term)]
        if symbol in ("**", "^"):
            if len(left) == 1:
                self.refuse(
                    f"{symbol!r} crosses terms, and leaves {left[0]} as it is", f"{left[0]}**{right[0]}"
                )
            count = len(left) ** min(int(numbers[-1]), 64) if numbers and numbers[-1].isdigit() else 0
        elif set(numbers) - {"1"} or (numbers and not (outermost and symbol in "+-")):
            self.refuse(f"{numbers[-1]} is not a term", f"x {symbol} {numbers[-1]}")
        else:
            count = _most_terms(symbol, len(left), len(right))
        if symbol == "-" and (absent := [term for term in right if term not in left and _factors(term)]):
            self.refuse(f"'-' removes a term, and {absent[0]} is not there to remove", "a - b")
        if symbol in ("*", ":") and len(left) == 1 and left == right:
            self.refuse(f"a term crossed with itself, {left[0]}, stays as it is", f"{left[0]}**2")
        if symbol in ("/", "in"):
            outer = left if symbol == "/" else right
            self.nests.append(tuple(factor for term in outer for factor in _factors(term)))
        if count > MAX_TERMS:
            self._refuse_count(count)
        terms = node.operator.to_terms(*sides, context=self.context)
        # Crossings that each keep within the limit may pass it together.
        if len(terms) > MAX_TERMS and (count := sum(len(term.factors) > 1 for term in terms)) > MAX_TERMS:
            self._refuse_count(count)
        return terms

    def _refuse_count(self, count: int) -> None:
        raise ValueError(f"The formula {self.text!r} crosses {count:,} terms; the limit is {MAX_TERMS:,}.")


def _most_terms(symbol: str, left: int, right: int) -> int:
    """How many terms an operator can make by crossing sides with these many."""
    if symbol in ("+", "-"):
        return 0
    return left * right + (left + right if symbol == "*" else 0)


def _symbol(node: Any) -> str:
    return node.operator.symbol if hasattr(node, "operator") else ""


def _factors(term: Any) -> tuple[Factor, ...]:
    """A term's factors; none for a number."""
    factors = []
    for factor in term.factors:
        if factor.eval_method.value == "python":
            if (kind := smooths.kind_of(factor.expr)) is Factor:
                expressions.inputs(factor.expr)
            factors.append(kind(factor.expr, is_expression=True))
        elif factor.eval_method.value != "literal":
            factors.append(Factor("1" if factor.expr == _COLUMN_ONE else factor.expr))
    return tuple(factors)
