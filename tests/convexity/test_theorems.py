"""Each theorem proves its kind of function, and not the nearest one that breaks a condition."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn, vmap
from jax.numpy import exp, fft, linalg, log, sqrt, where
from jax.scipy import stats
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from jax.scipy.special import betaln, digamma, gammaln, i0, i0e, i1e, multigammaln, ndtr, polygamma

from jaxreg.constraints import increasing, linear, positive_definite, simplex
from jaxreg.convexity import Box
from tests.convexity.proving import attempt

inf, rng = np.inf, np.random.default_rng(0)
A, v, labels = rng.normal(size=(8, 3)), np.array([1.0, 2, -1]), np.arange(8) % 4
ROWS, GRAM = A + np.array([3, 0, 0]), A.T @ A


def free(*shape):
    return np.full(shape, -inf)


LINE, HALF, SPACE, ORTHANT = (Box(),), (Box(0),), (Box(free(3)),), (Box(np.zeros(3)),)
MATRICES, SIGNALS = (Box(free(3, 3)),), (Box(free(6)),)
CONE, SIMPLEX = (Box(free(3, 3)), positive_definite()), (Box(free(3)), simplex())
PAIRS = Box({"b": free(3), "Y": free(3, 3)}), positive_definite("Y")
ORDINAL = Box({"w": free(3), "cuts": free(3)}), increasing("cuts")
ORDERED = Box(free(4)), increasing()


def by_ends(params, cdf):
    cuts, scores = jnp.concatenate([np.array([-inf]), params["cuts"], np.array([inf])]), A @ params["w"]
    return -log(cdf(cuts[labels + 1] - scores) - cdf(cuts[labels] - scores))


def by_differences(params, cdf, last=1.0):
    below = cdf(params["cuts"] - (A @ params["w"])[:, None])
    return -log(jnp.diff(below, prepend=0.0, append=last)[np.arange(8), labels])


def on_segment(x, c):
    return linalg.norm(x - jnp.clip(c * (x - A[0]) @ v / (v @ v), 0, 1) * v - A[0])


# Each entry is a family of functions, a domain, a member that is convex, and one that is not.
FAMILIES = {
    "gamma": (lambda x, c: gammaln(x[0]) - c * x[0] * log(x[1]), ORTHANT, 1, 1.01),
    "Stirling": (lambda x, c: gammaln(x) - c * x * log(x), HALF, 1, 1.01),
    "digamma": (lambda x, c: c * log(x) - digamma(x), HALF, 1, 1.01),
    "polygamma": (lambda x, n: polygamma(n, x), HALF, 1, 0),
    "Dirichlet": (lambda x, c: gammaln(x).sum() - c * gammaln(x.sum()), ORTHANT, 1, 1.01),
    "a part is missing": (lambda x, k: gammaln(x[:k]).sum() - gammaln(x.sum()), ORTHANT, 3, 2),
    "beta": (lambda x, c: gammaln(x[0] + 1) + gammaln(x[1]) - gammaln(x[0] + x[1] + c), ORTHANT, 1, 0.5),
    "powers of parts": (lambda x, p: p * (p - 1) * ((x**p).sum() - x.sum() ** p), ORTHANT, 0.5, 1.5),
    "Wishart": (
        lambda p, c: multigammaln(p["a"], 2) - c * p["a"] * linalg.slogdet(p["Y"])[1],
        (Box({"a": 0.5, "Y": free(2, 2)}), positive_definite()),
        1,
        1.1,
    ),
    "von Mises": (lambda x, c: log(i0(linalg.norm(x) + c)), SPACE, 0, -1),
    "Bessel ratio": (lambda x, c: -i1e(x + c) / i0e(x + c), HALF, 0, -1),
    "ordinal logit": (by_ends, ORDINAL, nn.sigmoid, stats.cauchy.cdf),
    "ordinal probit": (lambda p, c: by_differences(p, ndtr, c), ORDINAL, 1.0, 1 + 1e-15),
    "proportional hazards": (lambda p, c: by_differences(p, lambda t: 1 - exp(-exp(t)) + c), ORDINAL, 0, 0.1),
    "interval": (lambda x, c: -log(nn.sigmoid(x + 1) - nn.sigmoid(x) + c), LINE, 0, 1e-30),
    "tail": (lambda x, c: -log(ndtr(x) + c), LINE, 0, 1e-20),
    "ends in order": (lambda x, k: -log(jnp.tanh(x[k]) - jnp.tanh(x[1])), ORDERED, 3, 0),
    "fraction": (lambda p, c: p["b"] @ linalg.solve(p["Y"], p["b"] + c), PAIRS, 0, 1),
    "fraction of each row": (
        lambda p, c: vmap(lambda r: r @ linalg.solve(p["Y"], r + c))(A - p["b"]),
        PAIRS,
        0,
        1,
    ),
    "fraction by inverse": (lambda p, c: c * p["b"] @ linalg.inv(p["Y"]) @ p["b"], PAIRS, 1, -1),
    "fraction by factor": (
        lambda p, w: w * solve_triangular(linalg.cholesky(p["Y"]), p["b"], lower=True) ** 2,
        PAIRS,
        2.0,
        np.array([0, 0, 1.0]),
    ),
    "fraction by two solves": (
        lambda p, w: (w * p["b"]) @ cho_solve(cho_factor(p["Y"]), p["b"]),
        PAIRS,
        2,
        abs(v),
    ),
    "root of a determinant": (lambda X, p: -(linalg.det(X) ** p), CONE, 1 / 3, 0.34),
    "congruence": (lambda X, c: -linalg.slogdet(c * np.eye(8) + A @ X @ A.T)[1], CONE, 1, -1),
    "entries of a cone": (lambda X, u: -log(v @ X @ u), CONE, v, abs(v)),
    "von Neumann": (
        lambda X, w: w * linalg.eigvalsh(X) * log(linalg.eigvalsh(X)),
        CONE,
        1,
        np.array([1, 9, 1]),
    ),
    "softmax of eigenvalues": (lambda X, k: nn.logsumexp(linalg.eigvalsh(X)[:k]), MATRICES, 3, 2),
    "matrix polynomial": (lambda X, c: jnp.trace(X @ X @ (X - c * np.eye(3))), CONE, 0, 1),
    "eigenvalue of an inverse": (lambda X, k: linalg.eigvalsh(linalg.inv(X))[k], CONE, 2, 1),
    "eigenvalue of a Gram matrix": (lambda X, k: linalg.eigvalsh(X.T @ X)[k], MATRICES, 2, 0),
    "no symmetry": (lambda X, f: jnp.trace((X @ f(X)) @ (X @ f(X))), MATRICES, jnp.transpose, lambda X: X),
    "betaln": (lambda x, c: betaln(x[0], x[1]) - c * gammaln(x[0]), ORTHANT, 0, 0.01),
    "Schatten": (lambda X, c: jnp.sum((linalg.svdvals(X) - c) ** 4) ** 0.25, MATRICES, 0, 1),
    "ball": (lambda x, c: linalg.norm(x - x * jnp.minimum(c, 2 / linalg.norm(x))), SPACE, 1, 2),
    "ball by where": (
        lambda x, c: (x - where(linalg.norm(x) > 1, c * x / linalg.norm(x), x)) ** 2,
        SPACE,
        1,
        2,
    ),
    "segment": (on_segment, SPACE, 1, 3),
    "Fourier": (lambda x, p: abs(fft.fft(x)) ** p, SIGNALS, 1, 0.9),
    "Parseval": (lambda x, c: jnp.sum(abs(fft.fft(x)) ** 2) - c * x @ x, SIGNALS, 6, 6.01),
    "round trip": (lambda x, c: fft.irfft(fft.rfft(x) * 1j * 1j) * x * c, SIGNALS, -1, 1),
    "complex matrix": (lambda x, f: jnp.real(f(z := (A + 1j * ROWS) @ x) * z), SPACE, jnp.conj, lambda z: z),
    "log of rows": (lambda x, c: -log(ROWS @ x + c), (Box(free(3)), linear(ROWS, 0)), 0, -1e-9),
    "form on the simplex": (lambda x, c: x @ (GRAM - 50) @ x - c * x[0] ** 2, SIMPLEX, 0, 50),
    "part of the simplex": (lambda x, k: -(x[:k].sum() ** 2), SIMPLEX, 3, 2),
    "below one": (lambda x, c: -sqrt(c - x), SIMPLEX, 1, 0.99),
    "a chain of constraints": (lambda x, c: -log(x[3] - x[0] + c), ORDERED, 0, -1e-9),
    "jump on a constraint": (lambda x, c: where(x[1] > x[0], (x[1] - x[0]) ** 2, c), ORDERED, 0.0, -1.0),
    "guarded density": (lambda x, a: -stats.dirichlet.logpdf(x, np.array([2, 3, a])), SIMPLEX, 1.5, 0.5),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prover_tells_neighbours_apart(name):
    fn, domain, good, bad = FAMILIES[name]
    assert attempt(lambda x: fn(x, good), *domain).obstacle is None
    assert not attempt(lambda x: fn(x, bad), *domain).proved


def test_constants_are_those_along_the_constraints():
    basis = np.linalg.svd(np.ones((1, 3)))[2][1:]
    least, most = np.linalg.eigvalsh(basis @ GRAM @ basis.T)
    constants = attempt(lambda x: x @ (GRAM - 50) @ x / 2, *SIMPLEX).constants
    assert least * (1 - 1e-5) <= constants.strong_convexity <= least
    assert most <= constants.smoothness <= most * (1 + 1e-5)
    frobenius = attempt(lambda X: X**2, *CONE).constants
    assert (frobenius.strong_convexity, frobenius.smoothness) == (2, 2)


def test_an_equality_in_disguise_is_not_taken_for_an_interior():
    box, hidden = Box(np.zeros(3)), linear([1, 1, 0], high=0)
    assert not attempt(lambda x: -log(x[0]), box, hidden).proved
    assert attempt(lambda x: x[2] ** 2 - x[0] ** 2, box, hidden).proved


def test_steps_are_in_the_users_own_names():
    def objective(params):
        return (
            jnp.sum(abs(A.T @ params["u"] - v))
            + jnp.trace(linalg.inv(params["Y"]))
            + exp(params["Y"].T[0, 1])
        )

    steps = attempt(objective, Box({"u": free(8), "Y": free(3, 3)}), positive_definite()).steps
    text = " ".join(steps)
    assert "|A.T @ params['u'] - v| is convex" in text and "trace(inv(params['Y']))" in text
    assert "params['Y'] is affine, symmetric and positive definite" in text and "..." not in text


def test_a_step_names_the_theorem_that_holds():
    steps = attempt(lambda x: -(jnp.sum(sqrt(x)) ** 2), *ORTHANT).steps
    assert steps[1].startswith("sum(sqrt(x))^2 is concave: by the reverse of Minkowski's inequality")


def test_a_long_formula_gets_names_for_its_parts():
    steps = attempt(lambda x: sum(exp(k * x) for k in range(1, 20)), *LINE).steps
    assert any(step.startswith("Let u1 = ") for step in steps) and max(map(len, steps)) < 160
