"""Random expressions, given to the prover alone so that the search cannot cover for it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.proof.attempt import prove
from jaxreg.jaxprs import traced

NUMBERS = ["-2", "-1", "-0.5", "0.1", "0.5", "1", "1", "2", "3"]
UNARY = [
    *(
        "exp({0})",
        "log({0})",
        "sqrt({0})",
        "abs({0})",
        "-{0}",
        "-{0}",
        "{0}**2",
        "{0}**2",
        "{0}**3",
        "{0}**4",
        "1/{0}",
    ),
    *(
        "{0}**-2",
        "{0}**1.5",
        "{0}**0.3",
        "{0}**-0.5",
        "cosh({0})",
        "tanh({0})",
        "sin({0})",
        "arctan({0})",
        "sign({0})",
    ),
    *(
        "{c}*{0}",
        "{0}+{c}",
        "{0}+{c}",
        "maximum({0},{c})",
        "minimum({0},{c})",
        "log1p(exp({0}))",
        "{0}*log({0})",
    ),
    *(
        "{0}*exp({0})",
        "sqrt(1+{0}**2)",
        "{0}*abs({0})",
        "where({0}>{c},{0},{c})",
        "where(abs({0})<1,{0}**2,{c}*abs({0})-1)",
    ),
    *(
        "where({0}>0,{0}**2,{c}*{0})",
        "where({0}**2<=2,{0}**2,{c}*{0}**2-2)",
        "{0}**2+{c}*cos({0})",
        "{0}+({0}>={c})",
    ),
    *(
        "sum({0})",
        "sum({0})",
        "max({0})",
        "min({0})",
        "prod({0})",
        "ravel({0})[-1]",
        "flip(ravel({0}))",
        "cumsum({0})",
    ),
    *("sort(ravel({0}))", "log(sum(exp({0}-max({0}))))", "sum(w*{0})"),
]
BINARY = [
    *(
        "{0}+{1}",
        "{0}+{1}",
        "{0}+{c}*{1}",
        "{0}-{1}",
        "{0}*{1}",
        "{0}/{1}",
        "maximum({0},{1})",
        "minimum({0},{1})",
    ),
    *(
        "logaddexp({0},{1})",
        "hypot({0},{1})",
        "where({0}>{c},{0},{1})",
        "{0}**2+{c}*{0}*{1}+{1}**2",
        "{0}**2/{1}",
    ),
    *("sqrt({0}*{1})", "{0}*log({0}/{1})"),
]
ENDS = [
    (-np.inf, np.inf),
    (-np.inf, np.inf),
    (0, np.inf),
    (0, np.inf),
    (-np.inf, 0),
    (0, 1),
    (-1, 1),
    (0.5, 3),
    (-2, np.inf),
]
NAMES = {name for rule in UNARY + BINARY for name in re.findall(r"(\w+)\(", rule)}


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return str(rng.choice(["x", "x", "x", "x[0]", "x[-1]", "(w*x)", "(x-w)"]))
    rule = str(rng.choice(UNARY if rng.random() < 0.65 else BINARY))
    if "{1}" in rule and rng.random() < 0.15:
        return "(x[-1]*" + re.sub(r"\bx\b", "(x/x[-1])", expression(rng, depth - 1)) + ")"
    return (
        "("
        + rule.format(expression(rng, depth - 1), expression(rng, depth - 1), c=f"({rng.choice(NUMBERS)})")
        + ")"
    )


def compiled(text, xp, w):
    names = {name: getattr(xp, name) for name in NAMES}
    return eval(f"lambda x: sum({text})", {**names, "w": w})


def faults(seed):
    """None if a random function was not proved convex, or else the claims that its chords contradict."""
    rng = np.random.default_rng(seed)
    size, text = rng.choice([1, 1, 2, 3]), expression(rng, rng.integers(1, 4))
    w = rng.choice([-1.0, 0.5, 1.0, 2.0], size)
    low, high = np.array(ENDS, dtype=float)[
        np.resize(rng.integers(len(ENDS), size=rng.choice([1, size])), size)
    ].T
    fn = compiled(text, jnp, w)
    with jax.enable_x64(True):
        attempt = prove(traced(lambda x: 1.0 * fn(x), (size,)), FeasibleSet.box(low, high))
    if not attempt.proved:
        return None
    scales = 10 ** rng.uniform(-1.5, 1, (120, 1))
    a, b = (
        rng.uniform(
            np.maximum(low, np.minimum(high, 0) - scales), np.minimum(high, np.maximum(low, 0) + scales)
        )
        for _ in range(2)
    )
    b = a + (b - a) * np.where(rng.random((120, 1)) < 0.6, 1, 0.05)
    plain = compiled(text, np, w)
    with np.errstate(all="ignore"):
        points = np.array([a, b], dtype=np.longdouble)
        fa, fb, fm = (
            np.array([plain(x) for x in row], dtype=np.longdouble) for row in (*points, points.mean(axis=0))
        )
        sag, noise = (fa + fb) / 2 - fm, 1e-11 * (1 + abs(fa) + abs(fb))
        bowl = ((a - b) ** 2).sum(axis=1) / 8
        constants = attempt.constants
        found = {
            "convex": np.any(sag < -noise),
            "defined": np.isnan(fm).mean() > 0.2 and "exp" not in text,
            "strong": np.any(sag < (constants.strong_convexity or 0) * bowl - noise),
            "smooth": constants.smoothness is not None and np.any(sag > constants.smoothness * bowl + noise),
        }
    return [f"{claim}: {text} on {low}, {high} with w = {w}" for claim, broken in found.items() if broken]


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1000])
def test_no_proof_is_contradicted_by_chords(first):
    results = [found for seed in range(first, first + 60) if (found := faults(seed)) is not None]
    assert len(results) >= 10
    assert not any(results)
