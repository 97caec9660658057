import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.numpy import exp, log, where

from jaxreg import convexity
from jaxreg.convexity import Box, assert_convex, check, check_set, hessian_eigenvalues
from jaxreg.plots.convexity import plot_min_eigenvalue

inf = np.inf
LINE, PLANE = Box(), Box([-inf, -inf], inf)
X = np.array([[1.0, 1, 2], [2, 2, -1], [3, 3, 0], [4, 4, 1]])

CONVEX = {
    "duplicated column": (lambda w: jnp.sum((X @ w - 1) ** 2), Box(np.full(3, -inf), inf)),
    "kinks": (lambda x: jnp.maximum(0.9 * x, -0.1 * x) + jnp.maximum(0, 1 - x) + abs(x) ** 1.5, LINE),
    "norm": (jnp.linalg.norm, PLANE),
    "smooth": (
        lambda x: exp(x) - 3 * x + log(1 + exp(x)) + jnp.sqrt(1 + x**2) + log(jnp.cosh(x)) + x * x,
        LINE,
    ),
    "log-sum-exp": (lambda x: log(jnp.sum(exp(x))), Box(np.full(3, -inf), inf)),
    "x log x": (lambda x: x * log(x), Box(0, inf)),
    "Huber": (lambda x: jnp.minimum(abs(x), 1) * (abs(x) - jnp.minimum(abs(x), 1) / 2), LINE),
    "x exp x": (lambda x: x * exp(x), Box(-2, inf)),
    "quad over lin": (lambda x: x[0] ** 2 / x[1], Box([-inf, 0], inf)),
}
NOT_CONVEX = {
    "x exp x": (lambda x: x * exp(x), LINE),
    "Cauchy": (lambda x: log(1 + x**2), LINE),
    "Tukey": (lambda x: 1 - jnp.maximum(1 - x**2, 0) ** 3, LINE),
    "squared sigmoid": (lambda x: (jax.nn.sigmoid(x) - 1) ** 2, LINE),
    "narrow bump": (lambda x: x**2 + 1e-3 * exp(-(((x - 3) / 0.01) ** 2)), Box(-10, 10)),
    "far out": (lambda x: x**2 - 1e-8 * x**4, LINE),
    "capped": (lambda x: jnp.minimum(abs(x), 1), LINE),
    "slope falls": (lambda x: where(abs(x) <= 1, x**2, abs(x)), LINE),
    "jump": (lambda x: x**2 + (x > 0), LINE),
    "jump at an end": (lambda x: x**2 + (x > 0), Box(0, 1)),
    "peak": (lambda x: -abs(x), LINE),
    "product": (lambda x: x[0] ** 2 * x[1] ** 2, PLANE),
    "badly scaled": (lambda x: 1e12 * x[0] ** 2 - 1e-6 * x[1] ** 2, PLANE),
    "faint kink among many": (lambda x: x @ x - 1e-3 * abs(x[7] - 3), Box(np.full(20, -inf), inf)),
    "one direction in a thousand": (lambda x: x @ x - 1.001 * x[500] ** 2, Box(np.full(1000, -inf), inf)),
    "while loop": (lambda x: jax.lax.while_loop(lambda v: v < 10, lambda v: v + 1, x), Box(0, 20)),
}


@pytest.mark.parametrize("name", CONVEX)
def test_convex_functions_are_proved(name):
    report = check(*CONVEX[name])
    assert (report.verdict, report.witness) == ("convex", None)
    assert report.min_eigenvalue >= 0


@pytest.mark.parametrize("name", NOT_CONVEX)
def test_a_witness_lies_in_the_box_and_breaks_jensens_inequality(name):
    fn, box = NOT_CONVEX[name]
    report = check(fn, box)
    assert report.verdict == "not convex"
    a, b, t = report.witness
    low, high, _ = box.flatten()
    assert np.all((low <= np.minimum(a, b)) & (np.maximum(a, b) <= high))
    with jax.enable_x64(True):
        fa, fb, between = map(float, map(jax.jit(fn), (a, b, t * a + (1 - t) * b)))
    assert between - (t * fa + (1 - t) * fb) > 1e-12 * (abs(fa) + abs(fb))


@pytest.mark.parametrize(
    ("fn", "box"),
    [
        (lambda x: (x[0] + 1e8) ** 2 - 2e8 * x[0] - 1e16, PLANE),
        (lambda x: log(exp(x[0]) + exp(x[1])), PLANE),
        (lambda x: x[0].astype(jnp.float32) ** 2, PLANE),
    ],
    ids=["cancellation", "underflow", "float32"],
)
def test_rounding_is_neither_a_witness_nor_an_undefined_point(fn, box):
    report = check(lambda x: fn(x) + 0 * jnp.floor(x[0]), box)
    assert (report.verdict, report.undefined_at) == ("unknown", None)
    assert "'floor'" in str(report) and f"{report.chords:,} chords" in str(report)


def test_an_undefined_point_is_reported():
    report = check(lambda x: -log(x), Box(-1, 1))
    assert report.verdict == "unknown" and -1 < report.undefined_at <= 0
    assert "undefined" in str(report)


def test_pytrees_and_args():
    def saddle(params, strength):
        return jnp.sum(params["w"] ** 2) + strength * params["b"] ** 2

    like = {"w": np.zeros((2, 2)), "b": 0.0}
    assert check(saddle, like=like, args=(1.0,)).strong_convexity == 2
    report = check(saddle, Box(-1, 1), args=(-1.0,), like=like)
    assert report.witness[0]["w"].shape == (2, 2) and report.min_eigenvalue == pytest.approx(-2)
    assert not jax.config.jax_enable_x64


def test_a_variable_with_equal_ends_is_a_constant():
    assert check(lambda x: x[0] ** 2 * x[1], Box([-inf, 2], [inf, 2])).strong_convexity == 4


def test_a_changed_global_is_read_afresh():
    sign = [1.0]

    def fn(x):
        return sign[0] * x**2

    assert_convex(fn, LINE)
    sign[0] = -1.0
    with pytest.raises(AssertionError, match="above one of its chords"):
        assert_convex(fn, LINE, allow_unknown=True)


def test_an_unproved_function_fails_the_assertion_unless_allowed():
    with pytest.raises(AssertionError, match="unknown"):
        assert_convex(lambda x: 0 * jnp.floor(x), LINE)
    assert assert_convex(lambda x: 0 * jnp.floor(x), LINE, allow_unknown=True).verdict == "unknown"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: check(abs), TypeError, "like="),
        (lambda: check(abs, (0, 1)), TypeError, "must be a Box"),
        (lambda: check(3, LINE), TypeError, "must be a function"),
        (lambda: check(abs, PLANE), ValueError, "one number"),
        (lambda: check(abs, LINE, args=np.ones(2)), TypeError, "tuple"),
        (lambda: check(lambda x: x if x > 0 else 0, LINE), TypeError, "jnp.where"),
        (lambda: check(abs, Box(1, 1)), ValueError, "single point"),
        (lambda: check(jnp.sum, PLANE, like=np.ones(3)), ValueError, "shape"),
        (lambda: Box(1, 0), ValueError, "empty"),
        (lambda: Box(np.nan, 1), ValueError, "NaN"),
        (lambda: Box("a", 1), TypeError, "real numbers"),
        (lambda: Box({"a": 0}, {"b": 1}), ValueError, "shape"),
        (lambda: check_set(lambda x: x, PLANE), ValueError, "truth value"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "contains",
    [
        lambda x: jnp.sum(jnp.sqrt(abs(x))) <= 1,
        lambda x: (x @ x <= 1) & (jnp.sum((x - jnp.array([1.05, 0])) ** 2) >= 0.01),
        lambda x: x[0] < 0 or x[1] < 0,
    ],
    ids=["star", "dented disc", "plain Python"],
)
def test_a_segment_leaves_a_set_that_is_not_convex(contains):
    a, b, t = check_set(contains, Box([-2, -2], 2)).witness
    with jax.enable_x64(True):
        assert contains(a) and contains(b) and not contains(t * a + (1 - t) * b)


@pytest.mark.parametrize(
    ("contains", "verdict"),
    [
        (lambda x: x @ x <= 1, "convex"),
        (lambda x: 0.1 * x[0] + 0.7 * x[1] <= 0.3, "convex"),
        (lambda x: jnp.all(x > 0) & (jnp.logaddexp(*x) < 3) & (x[0] == 2 * x[1]), "convex"),
        (lambda x: x[0] != x[0], "unknown"),
        (lambda x: x[0] < 0 and x[1] < 0, "unknown"),
    ],
)
def test_no_segment_leaves_a_convex_set(contains, verdict):
    assert check_set(contains, PLANE).verdict == verdict


@pytest.mark.parametrize(
    "contains",
    [lambda x: x @ x == 1e40, lambda x: (x[0] < 1e40) | (x[0] > 2e40), lambda x: ~(x @ x <= 1e40)],
    ids=["sphere", "union", "complement"],
)
def test_a_set_whose_gap_the_search_cannot_reach_is_not_proved(contains):
    assert check_set(contains, PLANE).verdict == "unknown"


def test_plots_draw_the_chord_and_the_eigenvalues():
    _, (left, right) = plt.subplots(1, 2)
    report = check(lambda x: -(x**2), Box(-1, 1))
    assert report.plot(left) is left
    function, chord = left.lines[:2]
    np.testing.assert_allclose(function.get_ydata(), -(function.get_xdata() ** 2), atol=1e-15)
    assert chord.get_xdata() == pytest.approx(report.witness[:2])
    box = Box({"$a^$": 0, "b": 0}, 1)
    assert (
        plot_min_eigenvalue(lambda p: p["$a^$"] * p["b"], box, resolution=4, ax=right, title="$_$") is right
    )
    np.testing.assert_allclose(right.collections[0].get_array(), -1)
    right.figure.canvas.draw()
    plt.close(right.figure)


@pytest.mark.slow
def test_importing_loads_nothing_slow():
    slow = "{'matplotlib', 'scipy.stats', 'jaxreg.convexity.proof'}"
    code = f"import sys, jaxreg.convexity; print({slow} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_too_many_variables_are_refused():
    with pytest.raises(ValueError, match="limit here is 2,097,152"):
        check(jnp.sum, like=np.zeros(2**21 + 1))
    with pytest.raises(ValueError, match="limit here is 131,072"):
        check_set(lambda x: x[0] > 0, like=np.zeros(2**17 + 1))
    with pytest.raises(ValueError, match="limit here is 10,000"):
        hessian_eigenvalues(jnp.sum, np.zeros(100_000))


def test_a_long_witness_shows_the_entry_that_moves():
    assert "at [37]" in str(check(lambda x: x @ x - 1.001 * x[37] ** 2, like=np.zeros(60)))


@pytest.mark.slow
def test_a_python_loop_is_searched_like_an_array():
    def loop(x):
        return sum(jnp.logaddexp(x[k % 3], -k) + abs(x[0] - k) for k in range(60))

    report = check(loop, like=np.zeros(3))
    assert report.verdict == "convex" and report.hessians > 0
    a, b, _ = check(lambda x: loop(x) - 1.5 * abs(x[0] - 7), like=np.zeros(3)).witness
    assert min(a[0], b[0]) < 7 < max(a[0], b[0])


def test_a_long_recurrence_is_proved_without_compiling_its_hessian():
    def recurrence(x):
        return functools.reduce(lambda state, k: jnp.maximum(state / 2, k * x), range(150), x)

    report = check(recurrence, like=0.0)
    assert (report.verdict, report.hessians) == ("convex", 0)


@pytest.mark.slow
def test_a_loop_that_need_not_stop_neither_hangs_nor_misleads():
    def halves(x):
        # Twice the ceiling of x / 2, less the part that overshoots: x itself, found slowly.
        top = jax.lax.while_loop(lambda z: z < x, lambda z: z + 2, 0.0)
        return jnp.minimum(top, x)

    report = check(halves, Box(0, inf))
    assert (report.verdict, report.undefined_at) == ("unknown", None)
    a, b, _ = check(lambda x: jnp.sqrt(jax.vmap(halves)(x)).sum(), Box([0, 0], inf)).witness
    assert np.sqrt((a + b) / 2).sum() > (np.sqrt(a) + np.sqrt(b)).sum() / 2


def test_the_packages_modules_import_in_one_direction():
    root, needs = Path(convexity.__file__).parents[2], {}
    for path in (root / "jaxreg" / "convexity").rglob("[!_]*.py"):
        statements = [
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        modules = {
            name
            for node in statements
            for alias in node.names
            for name in (node.module, f"{node.module}.{alias.name}")
        }
        needs[".".join(path.relative_to(root).with_suffix("").parts)] = modules
    assert "jaxreg.convexity.proof.prover" in graphlib.TopologicalSorter(needs).static_order()
