"""Symmetric functions of sorted entries, eigenvalues or singular values.

A symmetric convex function of a symmetric matrix's eigenvalues is convex in the matrix (Davis, 1957). So is
one of any matrix's singular values, if it also rises in each (Lewis, 1995).
"""

import zlib

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.lowering.graph import ELEMENTWISE, Node, below
from jaxreg.convexity.proof.facts import conclude, whole_line
from jaxreg.convexity.proof.prover import Finding, Prover

_THEOREMS = {
    "sorted": "it is a symmetric {shape} function of sorted entries, so their order does not matter",
    "eigvalsh": "it is a symmetric {shape} function of an affine matrix's eigenvalues (Davis)",
    "svdvals": "it is a symmetric monotone {shape} function of an affine matrix's singular values (Lewis)",
}


def by_symmetry(prover: Prover, node: Node) -> Finding | None:
    """What holds for it as a function of free values holds as one of the matrix."""
    spectrum = spectrum_under(prover, node)
    if (
        spectrum is None
        or not prover.best(spectrum.args[0]).affine.all()
        or not _is_symmetric(node, spectrum)
    ):
        return None
    kind, known = spectrum.data[0], prover.facts(spectrum)
    hull = Interval(np.full(spectrum.size, known.lo.min()), np.full(spectrum.size, known.hi.max()))
    above = known.positive.all() and known.lo.min() == 0
    # To suppose that singular values are convex, and not affine, makes the rules demand monotony.
    as_variables = conclude(known.defined, hull, above, convex=True, concave=kind != "svdvals")
    unusable = conclude(False, whole_line(prover.input.size))
    supposing = prover.supposing({spectrum: as_variables, prover.input: unusable})
    known = supposing.best(node)
    return Finding(known, _THEOREMS[kind], [], supposing=supposing)


def spectrum_under(prover: Prover, node: Node) -> Node | None:
    """The one whole spectrum through which alone a node depends on the input."""
    if "spectrum" not in prover.graph.ops:
        return None
    sources = [part for part in below([node], _is_inside) if part.op in ("spectrum", "input")]
    if len(sources) != 1 or sources[0] in prover.given or sources[0] is node:
        return None
    kind, width, count = sources[0].data
    return sources[0] if sources[0].size == count and (kind != "sorted" or count == width) else None


def _is_inside(node: Node) -> bool:
    return node.op != "spectrum"


def _is_symmetric(node: Node, spectrum: Node) -> bool:
    """Whether its formula stays the same under a swap and a rotation, which make up every permutation."""
    lanes = np.arange(spectrum.size)
    swapped = np.concatenate([lanes[:2][::-1], lanes[2:]])
    first, *others = (_hashes(node, spectrum, order) for order in (lanes, swapped, np.roll(lanes, 1)))
    return all(np.array_equal(first, other) for other in others)


def _hashes(root: Node, spectrum: Node, order: np.ndarray) -> np.ndarray:
    """64 bits for each lane's formula, which ignore the order of a sum, a product or a maximum."""
    hashes = {spectrum: _mixed(order.astype(np.uint64) + np.uint64(1))}
    for node in below([root], _is_inside):
        if node is not spectrum:
            hashes[node] = _hash(node, [hashes[arg] for arg in node.args])
    return hashes[root]


def _hash(node: Node, args: list[np.ndarray]) -> np.ndarray:
    label = np.uint64(zlib.crc32(node.op.encode()))
    match node.op:
        case "const":
            return _mixed(node.data.view(np.uint64) + label)
        case "take":
            return np.concatenate(args)[node.data]
        case "add":
            return args[0] + args[1]
        case "mul":
            return args[0] * args[1]
        case "linear":
            terms = _mixed(node.data.data.view(np.uint64) + label) * args[0][node.data.indices]
            return np.diff(np.append(np.uint64(0), np.cumsum(terms))[node.data.indptr])
        case "top" if node.data[0] == "sorted":
            rows = _mixed(args[0]).reshape(-1, node.data[1]).sum(axis=1, keepdims=True)
            return _mixed(rows + label + np.arange(node.data[2], dtype=np.uint64)).ravel()
    result = np.full(node.size, label)
    if node.op not in ELEMENTWISE:
        # Any other operation is taken to tell its lanes, and its arguments' lanes, apart.
        result += _mixed(np.arange(node.size, dtype=np.uint64) + np.uint64(node.index * node.size))
        args = [_mixed(arg + np.arange(len(arg), dtype=np.uint64)).sum(keepdims=True) for arg in args]
    for arg in args:
        result = _mixed(result + arg)
    return result


def _mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, made odd so that no product of hashes vanishes."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (words ^ words >> np.uint64(31)) | np.uint64(1)
