"""Every primitive that has a rule, given to the prover alone, and its claims checked on chords."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.numpy import linalg, log, where
from jax.scipy.special import xlogy

from jaxreg.convexity import Box
from jaxreg.convexity.lowering import arrays, complex_numbers, primitives
from jaxreg.jaxprs import traced
from tests.convexity.proving import attempt

inf, PLACES = np.inf, np.array([2, 0, 2])
WEIGHTS = np.array([[2.0, 0.5, 0], [0.5, 3, 1], [0, 1, 4]])
UNARY = (
    "abs exp log sin cos atan asinh erf lgamma digamma neg square sqrt rsqrt cbrt exp2 expm1 log1p logistic "
    "cosh sinh tanh atanh acosh tan asin acos erfc bessel_i0e bessel_i1e sign"
)
# Functions of three numbers. Between them they use every rule.
USES = {
    **{name: getattr(lax, name) for name in UNARY.split()},
    "log2": jnp.log2,
    "polygamma": lambda x: lax.polygamma(1.0, x),
    "arithmetic": lambda x: (x + 1) * (x - 2) / 3 + 2**x + x**3,
    "extremes": lambda x: lax.clamp(0.3, lax.max(x, 2 * x - 0.5), 9.0) - lax.min(x, 0.4),
    "comparisons": lambda x: where(
        ((x > 0.5) | ~(x <= 2)) & (x != 0.5), x**2, where((x < 9) & (x >= -9), x - 0.25, 1.0)
    ),
    "finite": lambda x: where(jnp.isfinite(x) | (x == 7), x**2, 0),
    "moves": lambda x: jnp.tile(jnp.stack(jnp.unstack(jnp.pad(x, 1)[::-1])), 2).reshape(2, 5).T[1:4, 0] ** 3,
    "pieces": lambda x: jnp.concatenate(jnp.split(x, 3)[::-1]) ** 3 * PLACES,
    "indexing": lambda x: x[PLACES].at[1].set(x[1]).at[PLACES].add(x) ** 3,
    "windows": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (9,), (2,)), (0,)) ** 3,
    "filters": lambda x: (
        lax.reduce_window(jnp.convolve(x, WEIGHTS[1]), 0.0, lax.add, (2,), (2,), "SAME") ** 2
    ),
    "running": lambda x: (
        lax.cumsum(x, reverse=True) ** 2 + lax.cummax(x) - lax.cummin(x) + lax.cumlogsumexp(x)
    ),
    "reductions": lambda x: x.max() - x.min() - x.prod() ** (1 / 3) + (x > 20).any() + (x > -20).all(),
    "positions": lambda x: x**2 * (jnp.argmax(x + 9 * np.arange(3)) - jnp.argmin(x + 9 * np.arange(3))),
    "order": lambda x: jnp.sort(x)[1:].sum() + lax.top_k(x, 2)[0].sum(),
    "spectra": lambda x: linalg.eigvalsh(WEIGHTS * x)[-1] + linalg.svdvals(WEIGHTS[:2] * x).sum(),
    "factors": lambda x: (
        jax.scipy.linalg.solve_triangular(linalg.cholesky(WEIGHTS + jnp.diag(x)), x, lower=True) ** 2
    ),
    "triangle": lambda x: jax.scipy.linalg.solve_triangular(WEIGHTS, x @ WEIGHTS, trans=1) ** 2,
    "complex": lambda x: (
        abs(jnp.fft.fft(jnp.conj(lax.complex(x, x[::-1])) / (1 + 2j)) + 1) + (x * 1j).imag ** 2
    ),
    "real part": lambda x: (
        jnp.fft.irfft(jnp.fft.rfft(x) * np.array([2, 1j]), 3) ** 2 + jnp.fft.ifft(x + 0j).real ** 2
    ),
}
ENDS = [(-inf, inf), (0.1, 0.9), (1.1, 3)]
# JAX writes these only in its own functions, or in some versions.
INTERNAL = {"add_any", "fma", "fmuladd", "one_minus_square", "polynomial", "log2"}


def test_every_rule_is_used():
    with jax.enable_x64(True):
        used = set().union(*(traced(fn, (3,)).primitives for fn in USES.values()))
    assert {*primitives.RULES, *arrays.RULES, *complex_numbers.RULES} - INTERNAL <= used


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_verdicts_and_constants_agree_with_chords(name, rng):
    fn, proofs = USES[name], 0
    with jax.enable_x64(True):
        total = jax.jit(
            jax.vmap(lambda x: jnp.sum(fn(x))), compiler_options={"xla_backend_optimization_level": 0}
        )
    for low, high in ENDS:
        a, b = rng.uniform(max(low, -4), min(high, 4), (2, 200, 3))
        b = a + (b - a) * np.resize([1, 0.1], (200, 1))
        with jax.enable_x64(True):
            fa, fb, middle = (np.array(total(points)) for points in (a, b, (a + b) / 2))
        for sign in (1, -1):
            found = attempt(lambda x, sign=sign: sign * fn(x), Box(np.full(3, low), high))
            if found.proved:
                proofs += 1
                curvature = 8 * sign * ((fa + fb) / 2 - middle) / ((a - b) ** 2).sum(axis=1)
                assert curvature.min() >= (found.constants.strong_convexity or 0) - 1e-7
                assert (
                    found.constants.smoothness is None or curvature.max() <= found.constants.smoothness + 1e-7
                )
                assert not found.constants.strict or curvature.min() > 0
    assert proofs or name in ("bessel_i0e", "bessel_i1e")


def mutated(x):
    cell = jax.new_ref(x)
    cell[0] = -(cell[0] ** 2)
    return cell[...]


WIDE = np.random.default_rng(0).normal(size=(20, 24))
SPACE, CUBE = Box(np.full(3, -inf)), Box(np.zeros(5), 1)
TRAPS = {
    "applied function": (lambda x: x.at[0].apply(jnp.sin) ** 2, SPACE),
    "mutable array": (mutated, SPACE),
    "integer product": (lambda x: lax.dot(x, np.ones(3), preferred_element_type=jnp.int32), SPACE),
    "coarse product": (lambda x: lax.dot(x, np.ones(3), precision="BF16_BF16_F32"), SPACE),
    "singular face": (lambda x: where((d := linalg.det(jnp.diag(x))) > 0, -log(d), 100.0), CUBE),
    "face of a product": (lambda x: where(x.prod() > 0, -log(x.prod()), 100.0), CUBE),
    "sign of a product": (lambda x: jnp.sign(x.prod()), CUBE),
    "jump beside 0 log 0": (lambda x: 2 * xlogy(x, x) + (x > 0), Box(0)),
    "jump beside 0 ** 0": (lambda x: x**x + (x > 0), Box(0)),
    "swallowed guard": (lambda x: jnp.exp(where(x > 0, x, -inf)), Box(0)),
    "lost weight": (lambda x: np.array([1e17, -1, -1e17]) * x**2, Box()),
    "rounded twin": (
        lambda x: jnp.sum((WIDE @ x) ** 2) - jnp.sum((WIDE.astype("float32") @ x) ** 2) / 2,
        Box(np.full(24, -inf)),
    ),
}


@pytest.mark.filterwarnings("ignore:Input type is incompatible")
@pytest.mark.parametrize("name", TRAPS)
def test_what_only_looks_convex_is_not_proved(name):
    assert not attempt(*TRAPS[name]).proved


def test_constants_of_nearly_singular_forms_are_true_or_absent():
    def constants(order):
        return attempt(lambda w: w @ scipy.linalg.hilbert(order) @ w / 2, Box(np.full(order, -inf))).constants

    least = 1 / np.linalg.eigvalsh(scipy.linalg.invhilbert(10))[-1]
    assert least / 2 < constants(10).strong_convexity <= least * (1 - 1e-3)
    assert constants(11).strict is None
    vandermonde = np.vander(np.linspace(1, 2, 50), 25)
    assert attempt(lambda w: (vandermonde @ w) ** 2, Box(np.full(25, -inf))).constants.strict is None
