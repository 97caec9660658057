"""Data and independent answers that several test files use."""

import numpy as np

from jaxreg import losses


def design(rng, n, d):
    """Correlated, uncentred columns of mixed scale, and a linear signal of about unit size."""
    z = rng.standard_normal((n, d)) + 0.7 * rng.standard_normal((n, 1))
    return (z + rng.uniform(-3, 3, d)) * 10 ** rng.uniform(-2, 2, d), z @ rng.standard_normal(d) / np.sqrt(d)


def targets(rng, loss, signal):
    """Noisy targets in the loss's range."""
    name = loss.family.name if isinstance(loss, losses.Loss) else ""
    if name in ("logistic", "probit", "binomial", "firth", "firth_binomial"):
        return (rng.random(len(signal)) < 1 / (1 + np.exp(-signal))).astype(float)
    if name in ("poisson", "tweedie", "negative_binomial"):
        return rng.poisson(np.exp(signal / 2)).astype(float)
    if name == "gamma":
        return rng.gamma(2, np.exp(signal / 2))
    return signal + rng.standard_t(3, len(signal))


def conic_minimum(row_losses, X, y, weights=None, offset=0, l1=0, l2=0, low=None, high=None, intercept=True):
    """The least objective by cvxpy, for `row_losses(cp, prediction, y)`."""
    import cvxpy as cp

    scale = X.std(axis=0)
    weights = np.ones(len(y)) if weights is None else weights
    u, b = cp.Variable(X.shape[1]), cp.Variable()
    coef = cp.multiply(u, 1 / scale)
    predictions = (X - intercept * X.mean(axis=0)) / scale @ u + intercept * b + offset
    value = row_losses(cp, predictions, y) @ weights / weights.sum()
    value += cp.sum(cp.multiply(l1, cp.abs(coef))) + cp.sum(cp.multiply(l2, cp.square(coef))) / 2
    limits = ([] if low is None else [u >= low * scale]) + ([] if high is None else [u <= high * scale])
    return cp.Problem(cp.Minimize(value), limits).solve("CLARABEL")


def nist_linear(folder, name):
    """The certified coefficients and standard errors, the predictors and y of a NIST linear set."""
    lines = (folder / "nist_lls" / f"{name}.dat").read_text().splitlines()
    certified = np.array(
        [line.split()[1:3] for line in lines[30:60] if line.strip()[:2] in _PARAMETERS], float
    )
    table = np.loadtxt(lines[60:])
    return certified[:, 0], certified[:, 1], table[:, 1:], table[:, 0]


def digits(found, certified):
    """The fewest correct digits in any entry."""
    return -np.log10(max(np.max(np.abs(found - certified) / np.abs(certified)), 1e-17))


_PARAMETERS = {f"B{i}" for i in range(10)}
