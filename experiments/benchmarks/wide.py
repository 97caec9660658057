"""Single fits under l1 terms and bounds that leave many coefficients in use."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import logsumexp
from sklearn import linear_model as sk

import jaxreg
from experiments.benchmarks import external
from experiments.benchmarks.harness import contest, linear
from jaxreg import losses, penalties


def _columns(kind: str, n: int, d: int, rng: np.random.Generator) -> Any:
    if kind == "word counts":
        shares = 1 / (5 + np.arange(d))
        places = np.repeat(np.arange(n), 60), rng.choice(d, 60 * n, p=shares / shares.sum())
        cells = np.ones(60 * n), tuple(part.astype(np.int32) for part in places)
        return scipy.sparse.csr_array(cells, (n, d))
    X = rng.standard_normal((n, d))
    return X + 0.7 * rng.standard_normal((n, 1)) if kind == "correlated" else X


def squared(
    l1: float, l2: float, positive: bool, n: int = 500, d: int = 5000, kind: str = "independent"
) -> None:
    """Twenty columns have an effect."""
    rng = np.random.default_rng(0)
    X = _columns(kind, n, d, rng)
    y = X[:, :20] @ rng.standard_normal(20) + rng.standard_normal(n)
    if l1:
        name, peer = "elastic net", sk.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), positive=positive)
    elif l2:
        name, peer = f"ridge of {l2:g}", sk.Ridge(n * l2, positive=positive)
    else:
        name, peer = "least squares", sk.LinearRegression(positive=positive)

    def objective(fit: Any) -> float:
        """Without a penalty every contender fits exactly, and the shortest answer is the right one."""
        predictions, coef = linear(fit, X)
        return np.mean((predictions - y) ** 2) / 2 + l1 * abs(coef).sum() + (l2 or 1e-12) * coef @ coef / 2

    contest(
        f"{'non-negative ' * positive}{name}, {kind}, {n:,} x {d:,}",
        partial(jaxreg.fit, X, y, penalty=penalties.Penalty(l1, l2), bounds=(0, None) if positive else None),
        {type(peer).__name__: partial(peer.fit, X, y)},
        objective,
    )


def multinomial(strength: float, with_glmnet: bool, n: int = 20_000, d: int = 300, count: int = 10) -> None:
    """Twenty columns have an effect. Under a weak penalty, glmnet takes minutes for one strength."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    y = (X[:, :20] @ rng.normal(0, 0.4, (20, count)) + rng.gumbel(size=(n, count))).argmax(axis=1)
    X /= X.std(axis=0)  # As glmnet would.

    def objective(fit: Any) -> float:
        if isinstance(fit, external.PeerPath):
            intercept, coef = fit.intercepts[0], fit.coefs[0]
        else:
            intercept, coef = (
                (fit.intercept_, fit.coef_) if hasattr(fit, "coef_") else (fit.intercept, fit.coef)
            )
        margins = X @ coef.T + intercept
        return np.mean(logsumexp(margins, axis=1) - margins[np.arange(n), y]) + strength * abs(coef).sum()

    saga = sk.LogisticRegression(C=1 / (n * strength), l1_ratio=1, solver="saga", random_state=0)
    peers: dict[str, Any] = {"scikit-learn saga": partial(saga.fit, X, y)}
    if with_glmnet:
        peers |= external.glmnet("multinomial", X, y, strength)
    ours = partial(jaxreg.fit, X, y, loss=losses.multinomial, penalty=penalties.l1(strength))
    contest(f"multinomial with l1 of {strength:g}, {n:,} x {d:,}, {count} classes", ours, peers, objective)


_ELASTIC_NET = partial(squared, 0.002, 0.098)
CASES = {
    "elastic_net": partial(_ELASTIC_NET, False),
    "elastic_net_correlated": partial(_ELASTIC_NET, False, kind="correlated"),
    "elastic_net_wider": partial(_ELASTIC_NET, False, 200, 20_000),
    "elastic_net_larger": partial(_ELASTIC_NET, False, 2000, 10_000),
    "elastic_net_words": partial(squared, 2e-4, 2e-3, False, 2000, 20_000, "word counts"),
    "positive": partial(squared, 0, 0, True),
    "positive_ridge": partial(squared, 0, 0.002, True),
    "positive_strong_ridge": partial(squared, 0, 0.1, True),
    "positive_elastic_net": partial(_ELASTIC_NET, True),
    "multinomial_strong": partial(multinomial, 1e-2, True),
    "multinomial_weak": partial(multinomial, 1e-3, False),
}
