"""Whatever is done to a saved fit, `load` gives a fit that works, or one ValueError."""

import copy
import json
import pickle
import re
from collections.abc import Sequence

import numpy as np
import pytest

import jaxreg
from jaxreg import features, losses, penalties

JUNK = [
    None,
    True,
    -1,
    0,
    1,
    2,
    0.5,
    10**4,
    10**12,
    10**400,
    1e30,
    "",
    "a",
    "log(",
    [],
    [[]],
    [0],
    ["a"],
    [[0, 1]],
]
JUNK += [{}, {"$float": "nan"}, {"$float": "-inf"}, {"$float": []}, [None], [[[1.0]]]]
# What a whole fit may still refuse: errors that it lacks, and input that is not the one its file names.
REFUSALS = "has no rows|missing column|needs one too|never saw|not seen|unknown level|say how|X has infinity"


def examples():
    """Fits of every kind, and input that each can predict."""
    rng = np.random.default_rng(0)
    frame = {"a": rng.uniform(1, 2, 40), "b": rng.uniform(1, 2, 40), "g": rng.choice(["u", "v", "w"], 40)}
    frame["y"], years = rng.poisson(3, 40) * 1.0, np.arange(1980, 2020)
    X, y, gaps = np.column_stack([frame["a"], frame["b"]]), frame["y"], np.append(np.nan, frame["a"][1:])
    formula = "y ~ bs(a, df=4) + poly(b, 2) + scale(log(a)):g + I(b > 1.5)"
    expanded = features.splines(2, columns=0) + features.log.then(features.polynomial(2))
    return {
        "formula": (
            jaxreg.fit(formula, frame | {"a": gaps}, loss=losses.poisson, missing="drop"),
            frame | {"a": np.full(40, 1.5)},
        ),
        "features": (jaxreg.fit(X, y + X[:, 0], features=expanded, loss=losses.huber()), X),
        "ridge": (jaxreg.fit(years, y, features=features.polynomial(5), penalty=penalties.l2(1)), years),
        "classes": (jaxreg.fit(X, frame["g"], loss=losses.multinomial), X),
        "many": (jaxreg.fit(X, np.column_stack([y, y**2])), X),
    }


def places(node, path=()):
    """The path to every value, but only to the ends of a long list."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    plain = isinstance(node, list) and not any(isinstance(item, dict) for item in node)
    for key in {0, len(node) - 1} if plain and node else keys:
        yield (*path, key)
        yield from places(node[key], (*path, key))


def damaged(record, path, change):
    """With the value at `path` replaced by some junk or, past the end of those, removed or repeated."""
    record = parent = copy.deepcopy(record)
    for key in path[:-1]:
        parent = parent[key]
    if change < len(JUNK):
        parent[path[-1]] = JUNK[change]
    elif change == len(JUNK) or isinstance(parent, dict):
        del parent[path[-1]]
    else:
        parent.append(parent[path[-1]])
    return record


def use(path, X):
    """Load the file, and if that works, use all that a loaded fit has."""
    try:
        fit = jaxreg.load(path)
    except ValueError as error:
        assert path.name in str(error) or "Pass it again" in str(error)
        return False
    for one in fit if isinstance(fit, Sequence) else [fit]:
        assert repr(pickle.loads(pickle.dumps(one))) == repr(one)
        assert np.isfinite(one.params).all() and one.history.params.shape[1:] == one.params.shape
        calls = [lambda one=one: np.testing.assert_equal(len(one.predict(X)), 40)]
        if isinstance(one, jaxreg.Fit):
            calls += [
                lambda one=one: str(one.summary()),
                one.conf_int,
                lambda one=one: one.predict_interval(X),
            ]
        for call in calls:
            try:
                call()
            except ValueError as error:
                assert type(error).__name__ == "NoErrorsError" or re.search(REFUSALS, str(error)), error
    return True


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    found = {}
    for name, (fit, X) in examples().items():
        fit.save(path := tmp_path_factory.mktemp("saved") / "fit.json")
        found[name] = path.read_text(), X
    return found


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("name", ["formula", "features", "ridge", "classes", "many"])
def test_a_value_that_is_replaced_removed_or_repeated(saved, name, rng, tmp_path):
    (text, X), path = saved[name], tmp_path / "damaged.json"
    record, opened = json.loads(text), []
    for place in places(record):
        path.write_text(json.dumps(damaged(record, place, rng.integers(len(JUNK) + 2))))
        opened.append(use(path, X))
    assert any(opened) and not all(opened)


def test_a_file_cut_short_anywhere(saved, tmp_path):
    text, path = saved["formula"][0].rstrip(), tmp_path / "cut.json"
    for length in range(0, len(text), 97):
        path.write_text(text[:length])
        with pytest.raises(ValueError, match="truncated"):
            jaxreg.load(path)


@pytest.mark.parametrize("depth", [50, 900, 100_000])
@pytest.mark.parametrize("key", ["params", "names", "inference", "loss"])
def test_deep_nesting(saved, key, depth, tmp_path):
    text = json.dumps(json.loads(saved["ridge"][0]) | {key: "HERE"})
    (tmp_path / "deep.json").write_text(text.replace('"HERE"', "[" * depth + "]" * depth))
    with pytest.raises(ValueError, match=r"deep\.json"):
        jaxreg.load(tmp_path / "deep.json")


def crossed(count):
    """One product of many inputs with nodes, which would multiply out to `2**count` monomials."""
    expansion = {"names": ["p"], "terms": [[[j, 1] for j in range(count)]], "derived": []}
    return [f"x{j}" for j in range(count)], expansion | {"nodes": [[j, [[1.0, 1.0]]] for j in range(count)]}


def powers(count, degree):
    """High powers of many inputs, each of which needs all lower ones."""
    inputs, terms = [f"x{j}" for j in range(count)], [[[j, degree]] for j in range(count)]
    return inputs, {"names": inputs, "terms": terms, "derived": [], "nodes": []}


@pytest.mark.parametrize("parts", [crossed(60), powers(5000, 20_000)], ids=["crossed", "powers"])
def test_a_small_file_that_declares_a_huge_expansion(saved, parts, tmp_path):
    record = json.loads(saved["ridge"][0])
    record["encoder"] |= {"inputs": parts[0], "expansion": parts[1]}
    (tmp_path / "huge.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"nodes do not suit|too many factors"):
        jaxreg.load(tmp_path / "huge.json")
