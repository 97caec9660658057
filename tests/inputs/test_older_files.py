"""Fits that release 0.2.0 saved give what that release gave, whatever the defaults are now."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jaxreg

FOLDER = Path(__file__).with_name("saved_by_0_2_0")
RESULTS = json.loads((FOLDER / "expected.json").read_text())
NEW = RESULTS.pop("new")


@pytest.mark.parametrize("name", RESULTS)
def test_predictions_and_errors_are_kept_through_loading_and_saving_again(name, tmp_path):
    old, expected = jaxreg.load(FOLDER / f"{name}.json"), RESULTS[name]
    old.save(tmp_path / "again.json")
    for fit in (old, jaxreg.load(tmp_path / "again.json")):
        assert_allclose(fit.predict(NEW), expected["predict"], rtol=1e-12)
        assert_allclose(fit.stderr(), expected["stderr"], rtol=1e-12)
        assert_allclose(fit.conf_int(), expected["conf_int"], rtol=1e-9)
        assert_allclose(fit.predict_interval(NEW), expected["predict_interval"], rtol=1e-9)
        assert fit.aic == expected["aic"]


def test_a_multi_class_file_that_holds_no_errors_still_predicts(tmp_path):
    old = jaxreg.load(FOLDER.with_name("classes_version_2.json"))
    old.save(tmp_path / "again.json")
    for fit in (old, jaxreg.load(tmp_path / "again.json")):
        assert fit.classes == ("a", "b", "c")
        assert_allclose(fit.predict([0, 1]), [[1 / 2, 1 / 4, 1 / 4], [1 / 3] * 3], rtol=1e-8)
        with pytest.raises(ValueError, match="has no rows"):
            fit.stderr()
