"""Which levels of each category get a column. Factors are known by their positions."""

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple, TypeAlias


class FactorUse(NamedTuple):
    """A factor's place in a term."""

    factor: int
    full: bool
    """Whether a category has a column for its reference level too."""


Term: TypeAlias = tuple[FactorUse, ...]


def flags_without_margins(
    terms: Sequence[Sequence[int]], categories: Set[int], flags: Set[int], intercept: bool
) -> set[int]:
    """The booleans for which a column of 0 and 1 would give a smaller model than a category does.

    That is so where a term lacks its margin, the same term without the boolean: `x:t` alone leaves the False
    rows no slope, and `x + x:t` does not.
    """
    # A term also spans the ones that have only some of its categories.
    spans: dict[frozenset[int], list[frozenset[int]]] = {frozenset(): [frozenset()]} if intercept else {}
    for factors in map(frozenset, terms):
        spans.setdefault(factors - categories, []).append(factors & categories)

    def is_spanned(margin: frozenset[int]) -> bool:
        return any(margin & categories <= among for among in spans.get(margin - categories, []))

    found: set[int] = set()
    for factors in map(frozenset, terms):
        if not all(is_spanned(factors - {flag}) for flag in factors & flags):
            found |= factors & flags
    return found


def parts(
    terms: Sequence[Sequence[int]], categories: Set[int], intercept: bool, always_full: Sequence[Set[int]]
) -> Iterator[Term]:
    """Leave out the reference levels that earlier terms already span, by patsy's rule.

    A term spans one piece for each subset of its categories. The new pieces are kept, and two that differ by
    one category join into one where that category has all its levels. `always_full` gives, for each term,
    the categories that keep every level regardless.
    """
    spanned = {frozenset[int]()} if intercept else set()
    for term, full in zip(terms, always_full, strict=True):
        reducible = [i for i in term if i in categories and i not in full]
        rest = frozenset(term) - set(reducible)
        pieces = [
            dict.fromkeys(subset, False)
            for subset in _subsets(reducible)
            if rest.union(subset) not in spanned
        ]
        numbers = frozenset(term) - categories
        spanned.update(numbers.union(subset) for subset in _subsets([i for i in term if i in categories]))
        for piece in _joined(pieces, reducible):
            yield tuple(FactorUse(i, piece.get(i, True)) for i in term if i in piece or i in rest)


def _subsets(factors: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """From the smallest to the largest."""
    for size in range(len(factors) + 1):
        yield from itertools.combinations(factors, size)


def _joined(pieces: list[dict[int, bool]], categories: Sequence[int]) -> list[dict[int, bool]]:
    """Join a piece into one that is the same with one more category, earliest first, until none is left."""
    left = {frozenset(piece): piece for piece in pieces}

    def joinable() -> Iterator[tuple[frozenset[int], int]]:
        for among, short in left.items():
            for extra in categories:
                long = left.get(among | {extra})
                if extra not in among and long is not None and short.items() <= long.items():
                    yield among, extra

    while join := next(joinable(), None):
        among, extra = join
        left[among | {extra}][extra] = True
        del left[among]
    return list(left.values())
