"""Primitives on complex arrays, as JAX functions of their real and imaginary parts."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering.arrays import MOVES
from jaxreg.convexity.lowering.graph import MOST_LANES
from jaxreg.convexity.lowering.tensors import Complex
from jaxreg.jaxprs import bind

# A rule takes the equation and its operands, and gives its results. A complex array is a `Complex`.
Rule = Callable[..., list[Any]]


def _parts(value: Any) -> tuple[Any, Any]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value, jnp.zeros(value.shape))


def _linear(eqn: Any, *operands: Any) -> list[Complex]:
    """A map with real coefficients acts on each part alone."""
    if eqn.params.get("fill_value") is not None:
        raise GiveUp("a complex array is indexed with a fill value")
    real = bind(eqn, [u.real if isinstance(u, Complex) else u for u in operands])
    imag = bind(eqn, [u.imag if isinstance(u, Complex) else u for u in operands])
    return list(map(Complex, real, imag))


def _bilinear(eqn: Any, u: Any, v: Any) -> list[Complex]:
    """`(a + ib)(c + id) = (ac - bd) + i(ad + bc)`."""
    if "preferred_element_type" in eqn.params:
        eqn = eqn.replace(params={**eqn.params, "preferred_element_type": None})
    (a, b), (c, d) = _parts(u), _parts(v)
    ac, bd, ad, bc = (bind(eqn, pair)[0] for pair in ((a, c), (b, d), (a, d), (b, c)))
    return [Complex(ac - bd, ad + bc)]


def _divide(eqn: Any, u: Complex, v: Complex) -> list[Complex]:
    square = v.real**2 + v.imag**2
    real, imag = v.real / square, -v.imag / square
    return [Complex(u.real * real - u.imag * imag, u.real * imag + u.imag * real)]


def _convert(eqn: Any, u: Any) -> list[Any]:
    wanted = eqn.outvars[0].aval.dtype
    if wanted.kind == "b":
        raise GiveUp("a complex array is used as a truth value")
    return [Complex(*_parts(u)) if wanted.kind == "c" else u.real]


def _fourier(eqn: Any, u: Any) -> list[Any]:
    """The transform is linear over the reals, so its matrices are its values on 1 and on i in each place."""
    rank = len(eqn.params["fft_lengths"])
    core = u.shape[-rank:]
    if math.prod(u.shape) * math.prod(core) > MOST_LANES:
        raise GiveUp("a Fourier transform is too large to follow")
    basis = np.eye(math.prod(core)).reshape(-1, *core)
    inputs = [(u.real, basis + 0j), (u.imag, basis * 1j)] if isinstance(u, Complex) else [(u, basis)]
    real, imag = jnp.zeros(()), jnp.zeros(())
    for part, units in inputs:
        images = _transformed(eqn, units).reshape(*core, *eqn.outvars[0].aval.shape[-rank:])
        real = real + jnp.tensordot(part, _without_rounding(images.real, images), rank)
        imag = imag + jnp.tensordot(part, _without_rounding(images.imag, images), rank)
    return [Complex(real, imag) if eqn.outvars[0].aval.dtype.kind == "c" else real]


def _transformed(eqn: Any, units: np.ndarray) -> np.ndarray:
    lengths = eqn.params["fft_lengths"]
    transform = getattr(np.fft, eqn.params["fft_type"].name.lower() + "n")
    return transform(units, lengths, range(-len(lengths), 0))


def _without_rounding(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A sine that should be zero is a few roundings of the transform's largest entry."""
    return np.where(np.abs(part) > 16 * EPS * np.abs(whole).max(), part, 0.0)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*MOVES, "add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n"), _linear),
    **dict.fromkeys(("mul", "dot_general", "conv_general_dilated"), _bilinear),
    "div": _divide,
    "convert_element_type": _convert,
    "fft": _fourier,
    "complex": lambda _, real, imag: [Complex(*jnp.broadcast_arrays(real, imag))],
    "real": lambda _, u: [u.real],
    "imag": lambda _, u: [u.imag],
    "conj": lambda _, u: [Complex(u.real, -u.imag)],
    "abs": lambda _, u: [jnp.sqrt(u.real**2 + u.imag**2)],
}
