import copy
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import features, losses, penalties
from tests.support import targets

VERSION_1 = Path(__file__).with_name("fit_version_1.json")
FORMULA = (
    "y ~ g*log(x) + C(k, Treatment(2)) + bs(z, df=4) + center(w) + poly(v, 2) + ns(u, df=2) + year + flag"
)
SHIFT = 0.0


def sample():
    """The rows behind the version 1 file. They use no generator, whose stream could change."""
    i = np.arange(60)
    frame = pd.DataFrame({name: np.sin(i * (j + 1.3)) + 2 for j, name in enumerate("xzwvu")})
    frame = frame.assign(
        g=np.array(["süd", "nord", "<b>"])[i % 3], k=i % 4, year=1990 + i // 2, flag=i % 5 < 2
    )
    return frame.assign(y=np.where(i == 7, np.nan, np.cos(i) + i / 9))


def sample_fit():
    recipe = [
        features.polynomial(4, "year"),
        features.splines(1, 2, "center(w)"),
        features.apply(jnp.sin, "log(x)"),
    ]
    return jaxreg.fit(FORMULA, sample(), features=recipe, missing="drop")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


@pytest.fixture(params=["file", "pickle"])
def round_trip(request, path):
    def through_file(fit):
        fit.save(path)
        return jaxreg.load(path)

    return through_file if request.param == "file" else lambda fit: pickle.loads(pickle.dumps(fit))


def assert_same(back, fit, X):
    assert_array_equal(back.predict(X), fit.predict(X))
    assert_array_equal(back.params, fit.params)
    assert_array_equal(back.stderr(), fit.stderr())
    assert (back.names, back.rank, back.r2, back.value) == (fit.names, fit.rank, fit.r2, fit.value)
    assert (repr(back), str(back.summary())) == (repr(fit), str(fit.summary()))


def test_a_formula_with_features_comes_back_whole(round_trip):
    fit, frame = sample_fit(), sample()
    robust = fit.stderr("HC3")
    back = round_trip(fit)
    assert_same(back, fit, frame)
    assert_array_equal(back.stderr("HC3"), robust)
    assert_array_equal(back.predict_interval(frame), fit.predict_interval(frame))
    assert_array_equal(round_trip(back).predict(frame), fit.predict(frame))
    assert back.score(frame, missing="drop") == fit.score(frame, missing="drop")
    assert (back.dropped.rows.tolist(), back.dropped.counts) == ([7], {"y": 1})
    for needs_rows in (lambda: back.residuals, back.convexity, lambda: back.stderr("HC0")):
        with pytest.raises(ValueError, match="saved or pickled fit"):
            needs_rows()


OF_SEVERAL_PREDICTORS = {"multinomial", "ordinal", "tobit", "weibull", "zero_inflated_poisson"}


@pytest.mark.parametrize("name", [name for name in losses.FAMILIES if name not in OF_SEVERAL_PREDICTORS])
def test_every_built_in_loss_of_one_predictor_comes_back(round_trip, rng, name):
    loss = getattr(losses, name)
    loss = loss if isinstance(loss, losses.Loss) else loss(*[0.3] * (name == "quantile"))
    X = rng.standard_normal((200, 2))
    y = targets(rng, loss, X[:, 0])
    fit = jaxreg.fit(X, y, loss=loss)
    back = round_trip(fit)
    assert back.loss == fit.loss
    assert_same(back, fit, X)


@pytest.mark.parametrize(
    "loss",
    [losses.multinomial, losses.vector(lambda p, y: (p - y) @ (p - y), 2), [losses.squared, losses.absolute]],
    ids=["classes", "own vector", "many"],
)
def test_vector_fits_and_many_fits_come_back(round_trip, loss):
    frame = sample()
    fit = jaxreg.fit("k ~ x + g", frame, loss=loss, features=features.polynomial(2) + features.sin)
    back = round_trip(fit)
    assert (type(back), repr(back)) == (type(fit), repr(fit))
    assert_array_equal(back.predict(frame), fit.predict(frame))


def test_fits_without_errors_or_columns_are_strict_json(round_trip, path):
    X, y = np.arange(6.0)[:, None] * [1, 1], [1, 3, 2, 5, 4, 7]
    with pytest.warns(jaxreg.RankWarning):
        aliased = jaxreg.fit(X, y)
    others = [{"penalty": penalties.l1(0.1)}, {"features": features.polynomial(0), "intercept": False}]
    for fit in [
        aliased,
        jaxreg.fit(X, [2] * 6, penalty=penalties.l2(1)),
        *(jaxreg.fit(X[:, 0], y, **k) for k in others),
    ]:
        new = X[:, : len(fit.encoder.inputs)]
        assert_array_equal(round_trip(fit).predict(new), fit.predict(new))
        fit.save(path)
        json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_a_new_process_predicts_identically_without_formulaic(path):
    fit, row = sample_fit(), sample()[:3].to_dict("list")
    fit.save(path)
    code = "import jaxreg, json, sys; print(jaxreg.load(sys.argv[1]).predict(json.load(sys.stdin)).tolist())"
    code += "; assert 'formulaic' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(Path(jaxreg.__file__).parents[1])}
    command = [sys.executable, "-c", code, path]
    printed = subprocess.check_output(command, input=json.dumps(row), text=True, env=environment)
    assert json.loads(printed) == fit.predict(row).tolist()


def test_the_version_1_file_still_loads():
    old, new = jaxreg.load(VERSION_1), sample_fit()
    assert old.names == new.names
    assert_allclose(old.predict(sample()), new.predict(sample()), atol=1e-9)
    assert_allclose(old.stderr(), new.stderr(), rtol=1e-7)
    assert_allclose(old.predict_interval(sample()), new.predict_interval(sample()), atol=1e-8)
    assert str(old.summary()) == str(new.summary())


def test_a_pickle_drops_the_rows_and_a_copy_keeps_them(rng):
    fit = jaxreg.fit(rng.random((50_000, 3)), rng.random(50_000))
    assert len(fit.residuals) == 50_000 and len(pickle.dumps(fit)) < 10_000
    for twin in (copy.copy(fit), copy.deepcopy(fit)):
        assert_array_equal(twin.stderr("HC1"), fit.stderr("HC1"))


def test_lambdas_pickle_for_joblib(path):
    x, y, lock = np.linspace(1, 2, 30), np.cos(np.arange(30)), threading.Lock()
    fit = jaxreg.fit(x, y, loss=lambda p, y: (p - y) ** 4, features=lambda x: 1 / x)
    joblib.dump(fit, path)
    assert_same(joblib.load(path), fit, x)
    assert joblib.load(path).score(x, y, "loss") == pytest.approx(fit.value)
    unpicklable = jaxreg.fit(x, y, loss=lambda p, y: (p - y) ** 4 + lock.locked())
    assert_same(pickle.loads(pickle.dumps(unpicklable)), unpicklable, x)


def test_own_functions_are_passed_again_and_checked(path, monkeypatch):
    def quartic(p, y):
        return (p - y) ** 4

    x, y, own = np.linspace(1, 2, 30), np.cos(np.arange(30)), [lambda x: 1 / (x + SHIFT), lambda x: x**3]
    fit = jaxreg.fit(x, y, loss=quartic, features=own)
    fit.save(path)
    with pytest.raises(ValueError, match=r"your own function 'f'.*features=\.\.\."):
        jaxreg.load(path)
    assert_same(jaxreg.load(path, features=own[::-1]), fit, x)
    with pytest.raises(ValueError, match=r"loss=\.\.\."):
        jaxreg.load(path, features=own).score(x, y, "loss")
    assert jaxreg.load(path, features=own, loss=quartic).score(x, y, "loss") == pytest.approx(fit.value)
    monkeypatch.setitem(globals(), "SHIFT", 1e-6)
    with pytest.raises(ValueError, match="None of the functions given"):
        jaxreg.load(path, features=own)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[1, 2]", "not a saved fit"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3.*upgrade"),
        (lambda text: text.replace('"params": [', '"params": [1, ', 1), "shape"),
        (lambda text: re.sub(r'"params": \[[^,]*', '"params": [NaN', text, count=1), "should be finite"),
        (lambda text: text.replace('"encoder"', '"other"'), "lacks 'encoder'"),
        (lambda text: text.replace('"results"', '"other"'), "lacks 'results'"),
        (lambda text: text.replace('"squared"', '"as_loss"'), "not a known loss"),
        (lambda text: text.replace('"function": "sin"', '"function": "load"'), "not a valid saved fit"),
        (lambda text: text.replace('"name": "log(x)"', '"name": "np.save(\'made\', x)"'), "not allowed"),
        (lambda text: text.replace('"name": "log(x)"', "\"name\": \"open('made', 'w')\""), "not allowed"),
    ],
)
def test_damaged_files_are_refused_and_run_nothing(path, monkeypatch, edit, words):
    monkeypatch.chdir(path.parent)
    path.write_text(edit(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=f"fit.json.*{words}"):
        jaxreg.load(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    jaxreg.fit([1, 2, 3], [3, 5, 7]).save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxreg.fit([1, 2, 3], [0, 0, 1]).save(path)
    assert jaxreg.load(path).params.tolist() == [1, 2]
    assert list(path.parent.iterdir()) == [path]


def test_a_fit_too_wide_for_a_covariance_is_saved_without_one(round_trip, rng):
    frame = {"id": np.arange(42_000) % 21_000, "y": rng.normal(size=42_000)}
    fit = jaxreg.fit("y ~ C(id)", frame, penalty=jaxreg.penalties.l2(0.1))
    loaded = round_trip(fit)
    assert_array_equal(loaded.predict(frame), fit.predict(frame))
    with pytest.raises(ValueError, match="computed before saving"):
        loaded.stderr()
