"""Fits that earlier releases saved give what they gave then, whatever the defaults are now."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jaxreg

HERE = Path(__file__).parent
FILES = sorted(path for path in HERE.glob("saved_by_*/*.json") if path.stem != "expected")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_predictions_and_errors_are_kept_through_loading_and_saving_again(path, tmp_path):
    results = json.loads(path.with_stem("expected").read_text())
    old, new, expected = jaxreg.load(path), results["new"], results[path.stem]
    old.save(tmp_path / "again.json")
    for fit in (old, jaxreg.load(tmp_path / "again.json")):
        assert_allclose(fit.predict(new), expected["predict"], rtol=1e-12)
        assert_allclose(fit.stderr(), expected["stderr"], rtol=1e-12)
        assert_allclose(fit.conf_int(), expected["conf_int"], rtol=1e-9)
        assert_allclose(fit.predict_interval(new), expected["predict_interval"], rtol=1e-9)
        assert fit.aic == expected["aic"]


def test_a_multi_class_file_that_holds_no_errors_still_predicts(tmp_path):
    old = jaxreg.load(HERE / "classes_version_2.json")
    old.save(tmp_path / "again.json")
    for fit in (old, jaxreg.load(tmp_path / "again.json")):
        assert fit.classes == ("a", "b", "c")
        assert_allclose(fit.predict([0, 1]), [[1 / 2, 1 / 4, 1 / 4], [1 / 3] * 3], rtol=1e-8)
        with pytest.raises(ValueError, match="has no rows"):
            fit.stderr()
