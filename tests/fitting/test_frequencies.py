"""With `frequencies`, every result is that of the repeated rows."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg import features, losses, penalties, selection
from tests.support import targets

LOSSES = [
    losses.squared,
    losses.logistic,
    losses.poisson,
    losses.gamma,
    losses.huber(),
    losses.quantile(0.3),
    lambda p, y: jnp.sqrt(1 + (p - y) ** 2),
]
KINDS = [{}, {"groups": "g"}, *({"kind": kind} for kind in ("sandwich", "HC0", "HC1", "HC2", "HC3"))]


def table(rng, loss=losses.squared, n=150):
    """Rows with frequencies `n`, and the same rows repeated."""
    frame = pd.DataFrame({"a": rng.normal(size=n), "b": rng.uniform(size=n), "w": rng.uniform(0.5, 2, n)})
    frame["g"], frame["n"] = rng.integers(12, size=n), rng.integers(0, 4, n)
    frame["y"] = targets(
        rng, loss if isinstance(loss, losses.Loss) else losses.squared, frame.a.to_numpy() / 2
    )
    return frame, frame.loc[frame.index.repeat(frame.n)].reset_index(drop=True)


def assert_same(short, long, frame, kinds=KINDS):
    assert short.n_rows == long.n_rows
    assert_allclose(short.params, long.params, rtol=1e-6)
    for options in kinds:
        assert_allclose(short.conf_int(**options), long.conf_int(**options), rtol=1e-5, atol=1e-7)
    mean = short.loss.is_custom
    assert_allclose(short.predict_interval(frame, mean=mean), long.predict_interval(frame, mean=mean), 1e-5)
    assert short.summary().facts == long.summary().facts


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: str(loss)[:9])
def test_errors_of_each_kind_and_measures_of_fit(rng, loss, weights):
    frame, repeated = table(rng, loss)
    short = jaxreg.fit("y ~ a + b", frame, loss=loss, weights=weights, frequencies="n")
    long = jaxreg.fit("y ~ a + b", repeated, loss=loss, weights=weights)
    assert_same(short, long, frame, KINDS + [{"kind": "classical"}] * (weights is None))
    found = short.influence()
    assert_allclose(found.leverage.repeat(frame.n[found.rows]), long.influence().leverage, rtol=1e-5)


@pytest.mark.parametrize("term", ["scale(a)", "center(a)", "poly(a, 3)", "bs(a, df=6)", "ns(a, df=4)"])
def test_transforms_learn_from_the_cases(rng, term):
    frame, repeated = table(rng)
    short = jaxreg.fit(f"y ~ {term}", frame, frequencies=frame.n)
    assert_allclose(short.params, jaxreg.fit(f"y ~ {term}", repeated).params, rtol=1e-9)


def test_features_and_standardised_penalties_learn_from_the_cases(rng):
    frame, repeated = table(rng)
    options = {"features": features.splines(5), "penalty": penalties.l2(0.1, standardize=True)}
    short = jaxreg.fit(frame.a, frame.y, frequencies=frame.n.tolist(), **options)
    assert_allclose(short.stderr(), jaxreg.fit(repeated.a, repeated.y, **options).stderr(), rtol=1e-9)


def test_streams_sparse_rows_missing_values_and_saved_fits(rng, tmp_path):
    frame, repeated = table(rng, losses.poisson)
    long = jaxreg.fit("y ~ a + b", repeated, loss=losses.poisson)
    spoiled = pd.concat([frame, frame[:2].assign(n=[np.nan, 2], a=[1, np.nan])], ignore_index=True)
    options = {"loss": losses.poisson, "frequencies": "n", "missing": "drop"}
    streamed = jaxreg.fit_batches("y ~ a + b", lambda: [spoiled[:7], spoiled[7:]], **options)
    assert_same(streamed, long, frame)
    jaxreg.fit("y ~ a + b", spoiled, **options).save(tmp_path / "fit.json")
    assert_same(jaxreg.load(tmp_path / "fit.json"), long, frame, [{}])
    X = sparse.csr_array(frame[["a", "b"]].to_numpy())
    assert_allclose(jaxreg.fit(X, frame.y, loss=losses.poisson, frequencies=frame.n).stderr(), long.stderr())


@pytest.mark.parametrize("options", [{}, {"kind": "sandwich"}, {"kind": "HC1"}, {"groups": "g"}], ids=str)
def test_classes(rng, options):
    frame, repeated = (part.assign(y=np.digitize(part.y, [-0.5, 0.5])) for part in table(rng))
    short = jaxreg.fit("y ~ a + b", frame, loss=losses.multinomial, frequencies="n")
    long = jaxreg.fit("y ~ a + b", repeated, loss=losses.multinomial)
    assert short.n_rows == long.n_rows
    assert_allclose(short.conf_int(**options), long.conf_int(**options), rtol=1e-6)


@pytest.mark.parametrize("groups", [None, "g"])
def test_the_bootstrap_makes_the_same_draws(rng, groups):
    frame, repeated = table(rng)
    short = jaxreg.bootstrap("y ~ a + b", frame, frequencies="n", groups=groups, draws=20)
    long = jaxreg.bootstrap("y ~ a + b", repeated, groups=groups, draws=20)
    assert_allclose(short.params, long.params)
    assert_allclose(short.conf_int(), long.conf_int())


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"groups": "g"}, {"folds": "loo"}], ids=str)
def test_folds_part_the_cases(rng, options):
    frame, repeated = table(rng)
    short = selection.cross_validate("y ~ a + b", frame, frequencies="n", **options)
    assert_allclose(short.scores, selection.cross_validate("y ~ a + b", repeated, **options).scores)


def test_listed_folds_hold_all_cases_of_their_rows(rng):
    frame, repeated = table(rng)
    short, long = ([(part.a.to_numpy() < 0, part.a.to_numpy() >= 0)] for part in (frame, repeated))
    found = selection.cross_validate("y ~ bs(b, df=4)", frame, short, frequencies="n")
    assert_allclose(found.scores, selection.cross_validate("y ~ bs(b, df=4)", repeated, long).scores)


@pytest.mark.parametrize("folds", [5, None])
def test_paths_and_scores(rng, folds):
    frame, repeated = table(rng)
    short = selection.path("y ~ scale(a) + b", frame, folds=folds, frequencies="n")
    long = selection.path("y ~ scale(a) + b", repeated, folds=folds)
    assert_allclose(short.strengths, long.strengths)
    assert_allclose(short.coefs, long.coefs, atol=1e-9)
    if folds:
        assert_allclose(short.cv_error, long.cv_error)
        assert_allclose(
            short.best.score(frame, metric="r2", frequencies="n"), long.best.score(repeated, metric="r2")
        )


def test_billions_of_cases_are_not_repeated():
    x, y, cells = [0, 0, 1, 1], [0, 1, 0, 1], [4e9, 1e9, 2e9, 3e9]
    assert selection.path(x, y, folds=None, frequencies=cells).coefs[-1] == pytest.approx(0.4, rel=0.01)
    with pytest.raises(ValueError, match="10,000,000,000 cases are too many"):
        selection.cross_validate(x, y, frequencies=cells)


def test_a_table_of_billions_costs_no_more_than_its_cells():
    x, y, cells = [0, 0, 1, 1], [0, 1, 0, 1], np.array([4e9, 1e9, 2e9, 3e9])
    fit = jaxreg.fit(x, y, loss=losses.logistic, frequencies=cells)
    woolf = np.sqrt(np.sum(1 / cells))  # The standard error of a log odds ratio.
    assert fit.n_rows == 10**10
    assert_allclose([fit.stderr()[1], fit.stderr("sandwich")[1]], woolf)
    draws = jaxreg.bootstrap(x, y, loss=losses.logistic, frequencies=cells, draws=400)
    assert draws.stderr()[1] == pytest.approx(woolf, rel=0.12)


@pytest.mark.parametrize("bad", [0.5, -1, np.nan, np.inf])
def test_a_frequency_that_is_no_count_is_named(bad):
    with pytest.raises(ValueError, match=r"frequencies.* row 2"):
        jaxreg.fit([1, 2, 3, 4], [1, 3, 2, 5], frequencies=[1, 2, bad, 1])


def test_a_table_with_a_row_for_each_level_is_no_identifier():
    table = {"g": [f"level {j}" for j in range(12)], "y": np.arange(12), "cases": np.full(12, 5)}
    assert jaxreg.fit("y ~ g", table, frequencies="cases").n_rows == 60
