"""A multi-class fit, or one of another vector loss, has the inference of any other fit."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import NoErrorsError, losses, penalties

AGAINST_FIRST = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(3))


@pytest.fixture
def sample(rng):
    X = rng.normal(size=(300, 2))
    return X, np.argmax(X @ rng.normal(size=(2, 3)) / 2 + rng.gumbel(size=(300, 3)), axis=1)


def fit(X, y, **keywords):
    return jaxreg.fit(X, y, loss=losses.multinomial, **keywords)


def test_measures_and_tests_match_statsmodels(sample):
    X, y = sample
    ours, peer = fit(X, y), sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    measures = [ours.log_likelihood, ours.aic, ours.bic, ours.pseudo_r2, ours.deviance]
    assert_allclose(measures, [peer.llf, peer.aic, peer.bic, peer.prsquared, -2 * peer.llf], rtol=1e-6)
    assert ours.wald_test("`2:x1` = `0:x1`").p_value == pytest.approx(peer.pvalues[2, 1])
    slopes, covariance = peer.params[1], np.asarray(peer.cov_params())[1::3, 1::3]
    found = ours.wald_test("x0")
    assert (found.statistic, found.dof) == (pytest.approx(slopes @ np.linalg.solve(covariance, slopes)), 2)
    assert_allclose(ours.p_values(), 2 * stats.norm.sf(abs(ours.params / ours.stderr())))


def test_a_clustered_test_of_a_column_is_that_of_its_contrasts(sample):
    found, groups = fit(*sample), np.arange(300) % 30
    by_name, by_matrix = (found.wald_test(one, groups=groups) for one in ("x0", AGAINST_FIRST[1::3]))
    assert (by_name.statistic, by_name.dof) == (pytest.approx(by_matrix.statistic), 2)


def test_an_offset_enters_the_errors_and_the_null_model(rng):
    x, offset = rng.normal(size=(2, 300))
    y = (x + offset + rng.logistic(size=300) > 0).astype(int)
    ours = fit(x, y, offset=np.outer(offset, [0, 1]))
    peer = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), offset=offset).fit(tol=1e-12)
    assert_allclose(2 * ours.stderr()[1], peer.bse, rtol=1e-6)
    assert_allclose([ours.aic, ours.pseudo_r2], [peer.aic, 1 - peer.deviance / peer.null_deviance])


def test_counts_have_the_multinomial_likelihood_and_shares_have_none(rng):
    x, counts = rng.normal(size=50), rng.poisson(3, (50, 2)) + np.array([1, 0])
    ours = fit(x, counts)
    peer = sm.GLM(counts, sm.add_constant(x), sm.families.Binomial()).fit(tol=1e-12)
    assert_allclose([ours.log_likelihood, ours.deviance], [peer.llf, peer.deviance])
    assert fit(x, counts / counts.sum(axis=1, keepdims=True)).log_likelihood is None


def test_frequencies_give_the_summary_of_repeated_rows(rng, sample):
    (X, y), counts = sample, rng.integers(0, 3, 300)
    short, long = fit(X, y, frequencies=counts), fit(X.repeat(counts, 0), y.repeat(counts))
    assert str(short.summary()) == str(long.summary())


@pytest.mark.parametrize("kind", [None, "sandwich", "HC1"])
def test_a_stream_has_the_errors_of_its_rows(sample, kind):
    X, y = sample
    batches = [(X[:100], y[:100]), (X[100:], y[100:])]
    streamed, whole = jaxreg.fit_batches(lambda: batches, loss=losses.multinomial), fit(X, y)
    assert_allclose(streamed.conf_int(kind), whole.conf_int(kind), rtol=1e-6)
    assert_allclose([streamed.aic, streamed.pseudo_r2], [whole.aic, whole.pseudo_r2])


def test_your_own_loss_has_the_errors_of_its_hessian_and_no_likelihood(rng):
    def normal(p, y):
        return ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1]

    x = rng.normal(size=200)
    y = x + np.exp(x / 2) * rng.normal(size=200)
    ours = jaxreg.fit(x, y, loss=losses.vector(normal, size=2))
    with jax.enable_x64(True):
        hessian = jax.jit(jax.hessian(lambda b: normal(b[:, :1] + b[:, 1:] * x[None], y).sum()))(ours.params)
        expected = np.linalg.inv(np.reshape(hessian, (4, 4)))
    assert_allclose(ours.covariance("classical"), expected, rtol=1e-7)
    assert ours.wald_test("x0").dof == 2 and "All slopes zero" in ours.summary().facts
    assert ours.log_likelihood is None and ours.aic is None
    with pytest.raises(ValueError, match="no residuals"):
        _ = ours.residuals


def test_the_summary_names_the_classes_and_keeps_their_text_as_text(sample):
    X, y = sample
    found = fit(X, np.array(["<b>", "a\nb", "oak"])[y])
    summary = found.summary()
    assert "<b>:" not in summary._repr_html_() and "&lt;b&gt;:x0" in summary._repr_html_()
    assert "a\\nb:intercept" in str(summary) and summary.facts["All slopes zero"].startswith("chi2(4)")
    frame = summary.to_frame()
    assert_allclose(frame[frame["class"] == "oak"].stderr, found.stderr()[2])
    axes = found.plot_coefficients(matplotlib.figure.Figure().subplots())
    assert len(axes.get_yticklabels()) == 6


def test_a_saved_fit_keeps_its_summary_and_the_errors_asked_for(rng, sample, tmp_path):
    X, y = sample
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "g": np.arange(300) % 30})
    live = fit("y ~ a + b", frame, offset=rng.normal(size=(300, 3)))
    clustered = live.conf_int(groups="g")
    live.save(tmp_path / "fit.json")
    for back in (jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(live))):
        assert str(back.summary()) == str(live.summary())
        assert_allclose(back.conf_int(groups="g"), clustered)
        with pytest.raises(ValueError, match="had an offset"):
            back.predict(frame)


def test_changed_counts_are_noticed(rng):
    counts = rng.poisson(3, (50, 3)) * 1.0
    found = fit(rng.normal(size=50), counts)
    counts[0] += [3, -1, 0]
    with pytest.raises(ValueError, match="has changed"):
        found.stderr()


def test_what_has_no_meaning_is_refused_by_name_or_absent(sample):
    found = fit(*sample)
    assert not any(hasattr(found, name) for name in ("r2", "influence", "predict_interval", "plot_qq"))
    with pytest.raises(ValueError, match="no HC3 errors"):
        found.stderr("HC3")
    with pytest.raises(NoErrorsError, match="sum over all classes"):
        found.wald_test("`0:x0` + `1:x0` + `2:x0` = 0")
    with pytest.raises(NoErrorsError, match="bounds"):
        fit(*sample, bounds=(-50, 50)).stderr()
    assert "l1 penalty" in fit(*sample, penalty=penalties.l1(0.01)).summary().notes[0]
