"""The Hessian's trace and spectral density, estimated from products with random vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.convexity.hessian_products import hessian_operator
from jaxreg.errors import whole


class Trace(NamedTuple):
    """What `hessian_trace` returns. `float` of it is its value.

    >>> float(hessian_trace(lambda w: w @ w, np.zeros(3)))
    6.0
    """

    value: float
    """The estimate of the eigenvalues' sum."""
    stderr: float
    """Its standard error; 0 if it is exact."""

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True, eq=False)
class SpectralDensity:
    """What `spectral_density` returns: the eigenvalues' distribution, as weights on a few nodes.

    `weights @ f(nodes)` estimates the mean of a smooth `f` over the eigenvalues.

    >>> density = spectral_density(lambda w: w @ w, np.zeros(500))
    >>> round(float(density.weights @ density.nodes), 6), density.size
    (2.0, 500)
    """

    nodes: np.ndarray
    """Ascending. The first and the last estimate the extreme eigenvalues."""
    weights: np.ndarray
    """The share of the eigenvalues that each node stands for. They sum to 1."""
    size: int
    """The number of eigenvalues."""

    def plot(self, ax: Any = None, width: float | None = None) -> Any:
        """Draw the density, smoothed over `width`, on a logarithmic axis; return the axes. Needs matplotlib.

        >>> spectral_density(lambda w: w @ w, np.zeros(500)).plot().get_xlabel()
        'eigenvalue'
        """
        from jaxreg.plots.spectra import density

        if width is not None and not 0 < width < np.inf:
            raise ValueError(f"width must be a finite number above zero, not {width!r}.")
        return density(self.nodes, self.weights, self.size, width, ax)


def hessian_trace(
    fn: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    probes: int = 100,
    batch_size: int | None = None,
    batches: Any = None,
    seed: int = 0,
) -> Trace:
    """The trace of the Hessian of `fn(x, *args)`: Hutchinson's mean of `v' H v` over vectors of random signs.

    It takes one product for each of `probes`, and is exact if there are no more parameters than that. The
    other arguments are those of `hessian_eigenvalues`.

    >>> hessian_trace(lambda w: w[0] ** 2 + 3 * w[1] ** 2, [0.0, 0.0])
    Trace(value=8.0, stderr=0.0)
    """
    probes = whole("probes", probes, least=2)
    with hessian_operator(fn, x, args, batch_size, batches, seed) as hessian:
        if hessian.size <= probes:
            units = np.eye(hessian.size, dtype=hessian.dtype)
            return Trace(float(sum(unit @ hessian.times(unit) for unit in units)), 0.0)
        signs = np.array([-1, 1], hessian.dtype)
        vectors = (hessian.rng.choice(signs, hessian.size) for _ in range(probes))
        samples = np.array([np.sum(vector * hessian.times(vector), dtype=float) for vector in vectors])
    return Trace(float(samples.mean()), float(samples.std(ddof=1) / np.sqrt(probes)))


def spectral_density(
    fn: Callable[..., Any],
    x: Any,
    args: tuple[Any, ...] = (),
    *,
    steps: int = 80,
    probes: int = 8,
    batch_size: int | None = None,
    batches: Any = None,
    seed: int = 0,
) -> SpectralDensity:
    """The distribution of the eigenvalues of the Hessian of `fn(x, *args)`, by stochastic Lanczos quadrature.

    It takes `steps` products for each of `probes` random vectors, in the memory of a few. More steps resolve
    finer detail, and more probes steady the weights. The other arguments are those of `hessian_eigenvalues`.

    >>> curvatures = np.linspace(-1, 3, 2000)
    >>> density = spectral_density(lambda w: curvatures @ w**2 / 2, np.zeros(2000))
    >>> round(float(density.weights[density.nodes < 0].sum()) * 4)  # A quarter are negative.
    1
    """
    steps, probes = whole("steps", steps, least=1), whole("probes", probes, least=1)
    with hessian_operator(fn, x, args, batch_size, batches, seed) as hessian:
        rules = [hessian.quadrature(min(steps, hessian.size)) for _ in range(probes)]
    nodes, weights = map(np.concatenate, zip(*rules, strict=True))
    order = np.argsort(nodes)
    return SpectralDensity(nodes[order], weights[order] / probes, hessian.size)
