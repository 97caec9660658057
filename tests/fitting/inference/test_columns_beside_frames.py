import numpy as np
import pandas as pd
import pytest

import jaxreg


@pytest.fixture
def frame(rng):
    columns = {"x": rng.normal(size=40), "y": rng.normal(size=40), "w": rng.uniform(1, 3, 40)}
    return pd.DataFrame(columns | {"site": np.arange(40) % 8}, index=rng.permutation(40))


def test_the_weights_of_new_rows_may_be_named(frame):
    fit = jaxreg.fit("y ~ x", frame, weights="w")
    named = fit.predict_interval(frame, weights="w")
    np.testing.assert_array_equal(named, fit.predict_interval(frame, weights=frame["w"].to_numpy()))
    np.testing.assert_array_equal(named, fit.predict_interval(frame))
    assert np.all(np.diff(named) < np.diff(fit.predict_interval(frame, weights=1)))


def test_groups_for_the_kept_rows_must_be_in_their_order(frame):
    frame.iloc[3, 0] = np.nan
    fit, sites = jaxreg.fit("y ~ x", frame, missing="drop"), frame.dropna()["site"]
    np.testing.assert_array_equal(fit.stderr(groups=sites), fit.stderr(groups="site"))
    with pytest.raises(ValueError, match="in another order"):
        fit.stderr(groups=sites.sort_index())


@pytest.mark.parametrize("kind", ["dict", "records", "pandas"])
def test_groups_are_read_as_they_were_at_the_fit(rng, kind):
    columns = {"x": rng.normal(size=60), "y": rng.normal(size=60), "site": np.arange(60) // 6}
    expected = jaxreg.fit("y ~ x", columns).stderr(groups="site")
    frame = {"dict": columns, "records": pd.DataFrame(columns).to_records(), "pandas": pd.DataFrame(columns)}[
        kind
    ]
    fit = jaxreg.fit("y ~ x", frame)
    if kind == "pandas":
        frame.loc[:, "site"] = np.arange(60) % 10
    else:
        frame["site"][:] = np.arange(60) % 10
    np.testing.assert_array_equal(fit.stderr(groups="site"), expected)
