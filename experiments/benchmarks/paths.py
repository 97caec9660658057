"""Cross-validated sparse paths against glmnet, adelie and skglm: 100 strengths and 5 folds, the same for all.

The strengths are those that glmnet would choose. Peers keep their default tolerances, which are looser than
ours. Each is scored by the sum of its objectives over the strengths, on all rows.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from experiments.benchmarks import external
from experiments.benchmarks.external import PeerPath
from experiments.benchmarks.harness import SelfTimed, contest, labels
from jaxreg import losses, penalties, selection

STRENGTHS, GROUP_SIZE = 100, 5
_FAMILIES = {"gaussian": losses.squared, "binomial": losses.logistic}
_NAMES = {"gaussian": "lasso", "binomial": "l1 logistic"}


def dense(n: int, d: int, family: str) -> tuple[np.ndarray, np.ndarray]:
    """Standardised columns that share a factor, of which the first 20 matter."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d)) + 0.3 * rng.standard_normal((n, 1))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    return X, _targets(X[:, :20] @ rng.standard_normal(20), family, rng)


def word_counts(n: int, d: int, family: str, length: int = 100) -> tuple[Any, np.ndarray]:
    """Documents drawn by Zipf's law, in which 200 of the 2,000 commonest words matter."""
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, d + 1)
    words = rng.choice(d, n * length, p=frequencies / frequencies.sum())
    X = scipy.sparse.csr_array((np.ones(n * length), (np.repeat(np.arange(n), length), words)), (n, d))
    coef = np.zeros(d)
    coef[rng.choice(2000, 200, replace=False)] = rng.standard_normal(200)
    return X, _targets(X @ coef, family, rng)


def _targets(signal: np.ndarray, family: str, rng: np.random.Generator) -> np.ndarray:
    signal = 2 * (signal - signal.mean()) / signal.std()
    return labels(signal, rng) if family == "binomial" else signal + rng.standard_normal(len(signal))


def race(
    work: str,
    X: Any,
    y: np.ndarray,
    family: str,
    penalty: penalties.Penalty,
    peers: Callable[..., dict[str, Any]],
    group_size: int = 1,
) -> None:
    """`peers(family, X, y, strengths, folds)` gives calls that return the fits to all rows."""
    n, d = X.shape
    units = np.sqrt((X * X).mean(axis=0) - X.mean(axis=0) ** 2) if penalty.standardize else np.ones(d)
    pulls = (y - y.mean()) @ X / n / np.where(units > 0, units, 1)
    top = np.sqrt(np.mean(pulls.reshape(-1, group_size) ** 2, axis=1)).max()
    strengths, folds = top * np.geomspace(1, 1e-2 if n < d else 1e-4, STRENGTHS), selection.k_fold(n)

    def objective(found: Any) -> float:
        if len(found.coefs) < STRENGTHS:
            return np.inf
        linear = (X @ found.coefs.T).T + found.intercepts[:, None]
        rows = np.logaddexp(0, linear) - y * linear if family == "binomial" else (linear - y) ** 2 / 2
        norms = np.linalg.norm((found.coefs * units).reshape(STRENGTHS, -1, group_size), axis=2)
        return rows.mean(axis=1).sum() + np.sqrt(group_size) * strengths @ norms.sum(axis=1)

    ours = partial(selection.path, X, y, penalty, strengths, folds, loss=_FAMILIES[family])
    work = f"{work} path, 5 folds, {STRENGTHS} strengths, {n:,} x {d:,}"
    contest(work, ours, peers(family, X, y, strengths, folds), objective)


def lasso(n: int, d: int, family: str) -> None:
    def peers(*arguments: Any) -> dict[str, Any]:
        return external.glmnet(*arguments) | external.adelie(*arguments)

    X, y = dense(n, d, family)
    race(_NAMES[family].capitalize(), X, y, family, penalties.l1(1), peers)


def words(family: str, standardize: bool) -> None:
    """Standardised, rare words cost so little that the weakest fits use nearly as many as there are rows."""
    X, y = word_counts(5000, 20_000, family)
    work = f"{'Standardised' if standardize else 'Raw'} word counts, {_NAMES[family]}"
    peers = partial(external.glmnet, options="" if standardize else "standardize = FALSE")
    race(work, X, y, family, penalties.l1(1, standardize=standardize), peers)


def groups(n: int, d: int) -> None:
    def peers(*arguments: Any) -> dict[str, Any]:
        return external.adelie(*arguments, GROUP_SIZE) | {"skglm": partial(_by_skglm, *arguments[1:])}

    X, y = dense(n, d, "gaussian")
    penalty = penalties.group(1, np.arange(d) // GROUP_SIZE)
    race("Group lasso", X, y, "gaussian", penalty, peers, group_size=GROUP_SIZE)


def _by_skglm(X: np.ndarray, y: np.ndarray, strengths: np.ndarray, folds: Any) -> SelfTimed:
    """It has no path for groups, so each fit starts from the last. Its compilation does not count."""
    from skglm import GroupLasso

    def fits(train: Any, strengths: np.ndarray) -> np.ndarray:
        weights = np.full(X.shape[1] // GROUP_SIZE, np.sqrt(GROUP_SIZE))
        rows, model = np.asfortranarray(X[train]), GroupLasso(GROUP_SIZE, weights=weights, warm_start=True)
        fitted = (model.set_params(alpha=strength).fit(rows, y[train]) for strength in strengths)
        return np.array([np.append(each.intercept_, each.coef_) for each in fitted])

    fits(slice(None), strengths[:3])
    began = time.perf_counter()
    for train, _ in folds:
        fits(train, strengths)
    found = fits(slice(None), strengths)
    return SelfTimed(time.perf_counter() - began, PeerPath(found[:, 0], found[:, 1:]))


CASES = {
    "wide_lasso": partial(lasso, 500, 20_000, "gaussian"),
    "wide_logistic": partial(lasso, 500, 20_000, "binomial"),
    "smaller_lasso": partial(lasso, 200, 5000, "gaussian"),
    "tall_logistic": partial(lasso, 5000, 500, "binomial"),
    "words_lasso": partial(words, "gaussian", standardize=False),
    "words_logistic": partial(words, "binomial", standardize=False),
    "standardized_words_lasso": partial(words, "gaussian", standardize=True),
    "standardized_words_logistic": partial(words, "binomial", standardize=True),
    "tall_groups": partial(groups, 5000, 500),
    "wide_groups": partial(groups, 300, 5000),
}
