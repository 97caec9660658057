"""`check` under constraints, and witnesses that rest on nothing but the function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr

import jaxreg
from jaxreg.constraints import function, increasing, linear, positive_definite, simplex
from jaxreg.convexity import Box, check, check_set

ROWS = np.random.default_rng(0).normal(size=(30, 3)) + np.array([3, 0, 0])


def is_definite(matrix):
    return np.array_equal(matrix, matrix.T) and np.linalg.eigvalsh(matrix)[0] > 0


@pytest.mark.parametrize(
    ("fn", "like", "constraints", "is_inside"),
    [
        (
            lambda x: x @ x - 0.505 * (x[0] - x[1]) ** 2,
            np.zeros(60),
            [simplex()],
            lambda x: x.min() >= 0 and abs(x.sum() - 1) < 1e-14,
        ),
        (
            lambda x: jnp.sum(jnp.log(ROWS @ x)),
            np.zeros(3),
            [linear(ROWS, 0)],
            lambda x: (ROWS @ x).min() >= 0,
        ),
        (lambda X: -(jnp.linalg.det(X) ** 0.34), np.eye(3), [positive_definite()], is_definite),
        (
            lambda p: -(p["S"][0, 1] ** 2),
            {"S": np.eye(2), "w": np.zeros(2)},
            [
                positive_definite("S"),
                linear([{"S[0, 0]": 1}, {"S[1, 1]": 1}], 1, 1),
                linear({"S[0, 1]": 1}, 0.9),
            ],
            lambda p: (
                is_definite(p["S"]) and p["S"][0, 1] >= 0.9 and abs(p["S"].diagonal() - 1).max() < 1e-14
            ),
        ),
    ],
    ids=["simplex", "cone of rows", "definite", "correlation"],
)
def test_a_witness_meets_the_constraints(fn, like, constraints, is_inside):
    report = check(fn, like=like, constraints=constraints)
    a, b, t = report.witness
    assert is_inside(a) and is_inside(b) and report.undefined_at is None
    with jax.enable_x64(True):
        assert fn(jax.tree.map(lambda u, v: t * u + (1 - t) * v, a, b)) > t * fn(a) + (1 - t) * fn(b)


def test_curvature_is_measured_along_the_constraints():
    report = check(lambda w: -w[0] * w[1], like=np.zeros(2), constraints=[simplex()])
    assert (report.verdict, report.strong_convexity) == (
        "convex",
        1,
    ) and report.min_eigenvalue == pytest.approx(1)


def test_no_witness_rests_on_missing_an_equality_by_a_rounding():
    def zero_on_the_plane(x):
        return 0 * jnp.floor(x[0]) + jnp.sqrt(abs(x[0] + x[1] - 3 * x[2]))

    assert (
        check(zero_on_the_plane, like=np.zeros(3), constraints=[linear([1, 1, -3], 0, 0)]).verdict
        == "unknown"
    )


def test_a_set_may_be_convex_only_under_constraints():
    def above_a_hyperbola(x):
        return jnp.sqrt(x[0] * x[1]) >= 0.1

    assert check_set(above_a_hyperbola, like=np.zeros(3), constraints=[simplex()]).verdict == "convex"
    assert check_set(above_a_hyperbola, like=np.zeros(3)).verdict == "not convex"


@pytest.mark.parametrize(
    ("constraints", "error", "words"),
    [
        ([simplex(), linear([1, 1], high=0.5)], ValueError, "no point"),
        ([linear([[1, 1], [1, 1]], [0, 1], [0, 1])], ValueError, "cannot all hold"),
        ([simplex(), linear([1, 0], low=1)], ValueError, "single point"),
        ([linear([1, 1, 1], 0)], ValueError, "3 columns"),
        ([simplex("weights")], ValueError, "'weights'"),
        ([positive_definite()], ValueError, "square matrix"),
        ([function(jnp.sum, 0)], ValueError, "constraints.function"),
        ([(0, 1)], TypeError, "jaxreg.constraints"),
    ],
)
def test_bad_constraints_are_refused(constraints, error, words):
    with pytest.raises(error, match=words):
        check(jnp.sum, like=np.zeros(2), constraints=constraints)


def test_a_fit_refuses_the_cone_by_name():
    with pytest.raises(ValueError, match="positive_definite"):
        jaxreg.fit(ROWS, ROWS[:, 0], constraints=[positive_definite()])
    with pytest.raises(ValueError, match="positive_definite"):
        jaxreg.minimize(lambda X: jnp.sum(X**2), np.eye(2), constraints=[positive_definite()])


def huber(r, delta):
    return jnp.where(abs(r) <= delta, 0.5 * r**2, delta * abs(r) - 0.5 * delta**2)


SINGLE, GRAM = jnp.float32(1.345), (ROWS[:2].T @ ROWS[:2] - 1e-9 * np.eye(3)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "box", "verdicts"),
    [
        (lambda x: -(jnp.prod(x) ** (1 / 50)), Box(np.zeros(50), 1), ["convex"]),
        (lambda x: -(jnp.cumprod(x)[-1] ** (1 / 50)), Box(np.zeros(50), 1), ["convex", "unknown"]),
        (lambda x: huber(x, SINGLE), Box(), ["convex"]),
        (lambda x: huber(x, np.float32(1.345)), Box(), ["unknown"]),
        (lambda x: x @ GRAM @ x, Box(np.full(3, -np.inf)), ["convex", "unknown"]),
    ],
    ids=["product", "running product", "float32", "rounded before tracing", "float32 Gram matrix"],
)
def test_no_witness_rests_on_underflow_or_a_constants_rounding(fn, box, verdicts):
    assert check(fn, box).verdict in verdicts


def test_a_float_of_eight_bits_gives_no_proof_and_no_crash():
    assert check(lambda x: x.astype(jnp.float8_e4m3fn).astype(float), like=0.0).verdict != "convex"


def test_a_mutable_array_is_searched():
    def mutated(x):
        cell = jax.new_ref(x)
        cell[0] = -(cell[0] ** 2)
        return cell[...].sum()

    assert check(mutated, like=np.zeros(2)).verdict == "not convex"


@pytest.mark.slow
def test_an_eigenvalue_that_is_rounding_is_not_reported():
    report = check(
        lambda c: 0 * jnp.floor(c[0]) - jnp.log(ndtr(c[1]) - ndtr(c[0])),
        like=np.zeros(2),
        constraints=[increasing()],
    )
    assert (report.verdict, report.undefined_at) == ("unknown", None)
    assert report.min_eigenvalue >= 0 and "eigenvalue" not in str(report)
