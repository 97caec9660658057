"""A loss of several predictors gives on a stream the fit of its rows in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxreg
from jaxreg import fit_batches, losses, penalties
from tests.rows.test_streams import assert_same, batches_of

NAMES = np.array(["oak", "elm", "ash"])


def sample(rng, count):
    """Sorted by class, so that the first in alphabetical order comes last."""
    X = rng.standard_normal((count, 3))
    codes = np.argmax(X @ rng.standard_normal((3, 3)) + rng.gumbel(size=(count, 3)), axis=1)
    order = np.argsort(codes)
    return X[order], codes[order]


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_late_classes_match_scikit_learn_in_few_passes(rng):
    X, codes = sample(rng, 90_000)
    fit = fit_batches(batches_of(X, NAMES[codes]), loss=losses.multinomial)
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, NAMES[codes])
    assert fit.converged and fit.classes == ("ash", "elm", "oak") and fit.n_passes <= 6
    assert_allclose(fit.predict(X[::99]), peer.predict_proba(X[::99]), atol=1e-8)


@pytest.mark.parametrize("form", ["labels", "counts", "sparse"])
@pytest.mark.parametrize("penalty", [None, penalties.elastic_net(0.02)], ids=["free", "net"])
def test_weights_and_offsets(rng, form, penalty):
    X, codes = sample(rng, 2000)
    weights, offset = rng.integers(0, 3, 2000), rng.normal(size=(2000, 3))
    y = np.eye(3)[codes] + rng.poisson(0.3, (2000, 3)) if form == "counts" else 10 - codes
    X, offset[weights == 0] = scipy.sparse.csr_array(X) if form == "sparse" else X, np.nan
    options = {"loss": losses.multinomial, "penalty": penalty}
    wanted = jaxreg.fit(X, y, weights=weights, offset=offset, **options)
    spans = [slice(start, start + 500) for start in range(0, 2000, 500)]
    own = fit_batches(lambda: [(X[s], y[s], weights[s], offset[s]) for s in spans], **options)
    shared = fit_batches(lambda: [(X[s], y[s]) for s in spans], weights=weights, offset=offset, **options)
    for fit in (own, shared):
        assert_same(fit, wanted, 1e-8)
        assert fit.classes == wanted.classes


def test_formulas_learn_levels_and_classes_in_one_pass(rng):
    X, codes = sample(rng, 900)
    frame = pd.DataFrame({"a": X[:, 0], "g": rng.choice(["u", "v"], 900), "tree": NAMES[codes]})
    frame.loc[[3, 500], "tree"] = None
    options = {"loss": losses.multinomial, "missing": "drop"}
    for table in (frame, frame.assign(tree=pd.Categorical(frame.tree, [*NAMES, "yew"]))):
        parts = [table[:1], table[1:400], table[400:]]
        fit = fit_batches("tree ~ a + g", parts.copy, **options)
        wanted = jaxreg.fit("tree ~ a + g", table, **options)
        assert_same(fit, wanted)
        assert fit.classes == wanted.classes and fit.dropped.rows.tolist() == [3, 500]
        assert fit.n_passes <= fit_batches("tree ~ a", parts.copy, **options).n_passes + 1


def test_columns_of_counts_are_matched_by_name(rng):
    X, counts = rng.normal(size=(200, 2)), pd.DataFrame(rng.poisson(2, (200, 3)), columns=NAMES)
    parts = [(X[:90], counts[:90]), (X[90:], counts[90:][NAMES[::-1]])]
    wanted = jaxreg.fit(X, counts, loss=losses.multinomial)
    assert_same(fit_batches(parts.copy, loss=losses.multinomial), wanted)
    with pytest.raises(ValueError, match="batch 2: y has the columns 'oak' and 'elm'"):
        fit_batches(lambda: [*parts, (X, counts[NAMES[:2]])], loss=losses.multinomial)


def test_losses_of_ones_own(rng):
    X, codes = sample(rng, 1000)
    y = X[:, 0] + np.exp(X[:, 1] / 2) * rng.normal(size=1000)
    normal = losses.vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
    softmax = losses.vector(lambda p, label: jax.nn.logsumexp(p) - p[label])
    for loss, targets in ((normal, y), (softmax, NAMES[codes])):
        assert_same(fit_batches(batches_of(X, targets), loss=loss), jaxreg.fit(X, targets, loss=loss), 1e-8)
    offset = np.tile([3.0, -1], (1000, 1))
    shifted = fit_batches(batches_of(X, y), offset=offset, loss=normal)
    assert_same(shifted, jaxreg.fit(X, y, offset=offset, loss=normal), 1e-8)
    assert_allclose(shifted.intercept + np.array([3, -1]), jaxreg.fit(X, y, loss=normal).intercept, atol=1e-8)


def test_faults_are_named(rng):
    X, counts, zeros = rng.normal(size=(30, 2)), rng.poisson(3, (30, 3)), np.zeros((30, 3))
    gap = np.where(np.arange(90).reshape(30, 3) == 14, np.nan, 0)
    for batches, message in (
        ([(X, counts), (X, counts - 9)], "not negative, but row 0 of batch 1"),
        ([(X, counts, None, zeros), (X, counts, None, gap)], "NaN in row 4 of batch 1, column 2"),
        ([(X, counts, None, zeros[:, 0])], "offset must have 3 columns"),
        ([(X, ["a"] * 30)] * 2, "at least two classes"),
        ([(X, X[:, 0]), (X, X[:, 1])], "looks like measurements"),
        ([(X, ["a", "b"] * 15), (X, ["a", None] * 15)], "batch 1: Values are missing"),
        ([(X, ["1", "2"] * 15), (X, [1, 2] * 15)], "both '1' and 1"),
        ([(X, counts * [1, 1, 0])], "No minimum"),
    ):
        with pytest.raises(ValueError, match=message):
            fit_batches(batches.copy, loss=losses.multinomial)
