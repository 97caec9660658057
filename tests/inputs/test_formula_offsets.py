"""`offset(...)` in a formula gives what `offset=` gives, and is remembered."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, selection

FORMULA = "n ~ x + g + offset(log(t))"


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x, t, u = rng.normal(size=80), rng.uniform(1, 9, 80), rng.normal(size=80) / 5
    columns = {"x": x, "t": t, "u": u, "g": rng.choice(["a", "b"], 80), "log_t": np.log(t)}
    return pd.DataFrame(columns | {"n": rng.poisson(t * np.exp(x / 2))})


def counts(formula, frame, **options):
    return jaxreg.fit(formula, frame, loss=losses.poisson, **options)


def test_the_offset_is_remembered_by_the_fit_its_file_and_its_pickle(frame, tmp_path):
    fit, given, new = counts(FORMULA, frame[:60]), counts("n ~ x + g", frame[:60], offset="log_t"), frame[60:]
    fit.save(tmp_path / "fit.json")
    for each in (fit, jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert each.names == given.names
        assert_allclose(each.stderr(), given.stderr())
        assert_allclose(each.aic, given.aic)
        assert_allclose(each.predict(new), given.predict(new, "log_t"))
        assert_allclose(each.predict_interval(new), given.predict_interval(new, offset="log_t"))
        assert_allclose(each.score(new, metric="loss"), given.score(new, metric="loss", offset="log_t"))


def test_offsets_add_up(frame):
    fit = counts(FORMULA + " + offset(u)", frame, offset=frame.x / 3)
    total = frame.log_t + frame.u + frame.x / 3
    assert_allclose(
        fit.predict(frame, frame.x / 3), counts("n ~ x + g", frame, offset=total).predict(frame, total)
    )
    with pytest.raises(ValueError, match="had an offset"):
        fit.predict(frame)


def test_an_offset_alone_gives_the_overall_rate(frame):
    assert_allclose(counts("n ~ offset(log(t))", frame).predict([1.0]), frame.n.sum() / frame.t.sum())


def test_streams_read_the_offset_from_each_batch(frame):
    streamed = jaxreg.fit_batches(FORMULA, lambda: [frame[:30], frame[30:]], loss=losses.poisson)
    assert_allclose(streamed.predict(frame), counts(FORMULA, frame).predict(frame))


@pytest.mark.parametrize("options", [{"loss": losses.poisson}, {"metric": "r2"}])
def test_cross_validation_holds_out_the_offset_too(frame, options):
    found = selection.cross_validate(FORMULA, frame, **options)
    assert_allclose(
        found.scores, selection.cross_validate("n ~ x + g", frame, offset="log_t", **options).scores
    )


def test_a_missing_exposure_is_named_or_dropped(frame):
    frame.loc[5, "t"] = np.nan
    with pytest.raises(ValueError, match="1 in 't'; the first is in row 5"):
        counts(FORMULA, frame)
    assert_allclose(counts(FORMULA, frame, missing="drop").params, counts(FORMULA, frame.drop(5)).params)


def test_an_exposure_of_zero_names_its_term_and_row(frame):
    fit = counts(FORMULA, frame)
    frame.loc[7, "t"], frame.loc[2, "x"] = 0, np.nan
    message = r"'offset\(log\(t\)\)' has infinity in row "
    with pytest.raises(ValueError, match=message + "7"):
        counts(FORMULA, frame, missing="drop")
    for method in (fit.predict, fit.score):
        with pytest.raises(ValueError, match=message + "4"):
            method(frame[3:])
    assert counts(FORMULA, frame, weights=np.arange(80) > 7).converged


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("n ~ x*offset(t)", "a term of its own"),
        ("offset(n) ~ x", "a term of its own"),
        ("n ~ offset(t, u)", "one argument"),
        ("n ~ offset(center(t))", "elementwise"),
        ("n ~ offset(g)", r"offset\(g\)"),
        ("n ~ offset(years)", "missing column 'years'"),
    ],
)
def test_what_is_no_offset_is_refused(frame, formula, message):
    with pytest.raises(ValueError, match=message):
        counts(formula, frame)
