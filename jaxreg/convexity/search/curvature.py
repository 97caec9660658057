"""The direction in which a function curves least, and points where it curves less still."""

from dataclasses import dataclass

import numpy as np

from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.search.probes import Probes
from jaxreg.convexity.search.sampling import Sampler, unit
from jaxreg.convexity.spectra import equilibrate

MOST_FOR_HESSIANS = 40
_LANCZOS_STEPS = 40


@dataclass(frozen=True)
class Curvatures:
    """For each point: the least eigenvalue, its direction, and a unit-free score of it."""

    points: np.ndarray
    eigenvalues: np.ndarray
    directions: np.ndarray
    scores: np.ndarray

    def lowest(self, count: int) -> "Curvatures":
        """By each measure in turn, since the score saturates and the eigenvalue depends on units."""
        ranks = np.column_stack([np.argsort(self.scores, kind="stable"), np.argsort(self.eigenvalues)])
        order = np.array(list(dict.fromkeys(ranks.ravel().tolist()))[:count], dtype=int)
        return Curvatures(
            self.points[order], self.eigenvalues[order], self.directions[order], self.scores[order]
        )


def cost(size: int) -> int:
    """About how many evaluations of the function one point's curvature is worth."""
    return 4 * (size if size <= MOST_FOR_HESSIANS else _LANCZOS_STEPS)


def by_hessian(probes: Probes, feasible: FeasibleSet, points: np.ndarray) -> Curvatures:
    count, size, tangents = len(points), feasible.dimension, feasible.tangents
    hessians = probes.hessian_products(np.repeat(points, size, axis=0), np.tile(tangents.T, (count, 1)))
    hessians = (hessians if feasible.is_box else hessians @ tangents).reshape(count, size, size)
    hessians = hessians / 2 + hessians.swapaxes(1, 2) / 2
    # Scaling to a unit diagonal keeps the eigenvalues' signs, and shows a small one beside a large one.
    scaled, scales = equilibrate(hessians)
    finite = np.isfinite(scaled).all(axis=(1, 2))
    values, vectors = np.linalg.eigh(scaled[finite])
    scores = values[:, 0] / np.maximum(np.abs(values).max(axis=1), 1e-300)
    least = np.linalg.eigvalsh(hessians[finite])[:, 0]
    return Curvatures(points[finite], least, vectors[:, :, 0] / scales[finite] @ tangents.T, scores)


def by_lanczos(probes: Probes, sampler: Sampler, points: np.ndarray) -> Curvatures:
    """It works in variables multiplied by `lengths`, in which distance is that between inputs."""
    count, size = points.shape
    rng, lengths, normals = sampler.rng, sampler.feasible.lengths, sampler.feasible.normals
    basis, images = np.zeros((2, count, _LANCZOS_STEPS, size))
    vectors = rng.normal(size=(count, size))
    for step in range(_LANCZOS_STEPS):
        # A little chance keeps the basis growing once the Hessian's own directions are used up.
        vectors = unit(vectors) + 1e-10 * rng.normal(size=(count, size))
        for _ in range(2):
            vectors = vectors - vectors @ normals @ normals.T
            vectors = vectors - (basis.swapaxes(1, 2) @ (basis @ vectors[:, :, None]))[:, :, 0]
        basis[:, step] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = images[:, step] = probes.hessian_products(points, basis[:, step] / lengths) / lengths
    projected = basis @ images.swapaxes(1, 2)
    finite = np.isfinite(projected).all(axis=(1, 2))
    values, mixes = np.linalg.eigh(projected[finite])
    scores = values[:, 0] / np.maximum(np.abs(values).max(axis=1), 1e-300)
    directions = np.einsum("pk,pkn->pn", mixes[:, :, 0], basis[finite]) / lengths
    return Curvatures(points[finite], values[:, 0], directions, scores)


def measure(probes: Probes, sampler: Sampler, points: np.ndarray) -> Curvatures:
    if sampler.feasible.dimension <= MOST_FOR_HESSIANS:
        return by_hessian(probes, sampler.feasible, points)
    return by_lanczos(probes, sampler, points)


def downhill(probes: Probes, sampler: Sampler, start: Curvatures, rungs: int) -> np.ndarray:
    """Steps against the gradient of `v' H(x) v`, which is the change in `H(x) v` along `v`."""
    points, v = start.points, unit(start.directions)
    reach = sampler.reach(points)
    ahead, behind = (
        probes.hessian_products(sampler.clip(points + side * 1e-4 * reach * v), v) for side in (1, -1)
    )
    lengths = np.geomspace(1e-3, 3, rungs)[:, None, None] * reach
    trials = sampler.clip(points - lengths * unit(ahead - behind))
    along = np.broadcast_to(v, trials.shape)
    bends = probes.hessian_products(trials.reshape(-1, sampler.size), along.reshape(-1, sampler.size))
    heights = np.nan_to_num((bends.reshape(trials.shape) * along).sum(axis=2), nan=np.inf)
    return trials[np.argmin(heights, axis=0), np.arange(len(points))]
